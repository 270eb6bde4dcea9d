/* The sum of a batch's leaves, where they lie on a grid: each is its page's least plus a number of grid units.
 *
 * A batch has them only if they add up in 16 bits. `count` may be rounded up to whole vectors.
 */

static inline void add_units_portable(const uint16_t *restrict units, const uint8_t *restrict labels, int count,
                                      int32_t *restrict sums)
{
    for (int i = 0; i < count; i++) {
        int32_t sum = 0;
        for (int p = 0; p < BATCH; p++) sum += units[p * SLOTS + labels[p * LANES + i]];
        sums[i] += sum;
    }
}

#ifdef __x86_64__
/* For AVX2 a page's numbers become their low bytes, then their high ones, each 16 xor the 16 before: see prune.h. */
static void arrange_avx2(uint16_t *units, size_t pages)
{
    for (; pages--; units += SLOTS) {
        uint8_t bytes[2][SLOTS];
        for (int j = 0; j < SLOTS; j++) {
            const uint16_t step = units[j] ^ (j < 16 ? 0 : units[j - 16]);
            bytes[0][j] = step & 255, bytes[1][j] = step >> 8;
        }
        memcpy(units, bytes, sizeof bytes);
    }
}

__attribute__((target("avx2"))) static inline void add_units_avx2(const uint16_t *units, const uint8_t *labels,
                                                                  int count, int32_t *sums)
{
    for (int i = 0; i < count; i += 32) {
        __m256i first = _mm256_setzero_si256(), second = first;
        for (int p = 0; p < BATCH; p++) {
            const __m128i *tables = (const __m128i *)(units + p * SLOTS);
            __m256i label = _mm256_load_si256((const __m256i *)(labels + p * LANES + i));
            __m256i low = _mm256_setzero_si256(), high = low;
            for (int t = 0; t < 4; t++) {
                low ^= _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(tables[t]), label);
                high ^= _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(tables[4 + t]), label);
                label = _mm256_sub_epi8(label, _mm256_set1_epi8(16));
            }
            first = _mm256_add_epi16(first, _mm256_unpacklo_epi8(low, high));
            second = _mm256_add_epi16(second, _mm256_unpackhi_epi8(low, high));
        }
        const __m128i eights[4] = {_mm256_castsi256_si128(first), _mm256_castsi256_si128(second),
                                   _mm256_extracti128_si256(first, 1), _mm256_extracti128_si256(second, 1)};
        for (int k = 0; k < 4; k++) {
            __m256i *sum = (__m256i *)(sums + i) + k;
            _mm256_storeu_si256(sum, _mm256_add_epi32(_mm256_loadu_si256(sum), _mm256_cvtepu16_epi32(eights[k])));
        }
    }
}

/* One instruction looks up 32 candidates among all 64 leaves. */
__attribute__((target("avx512f,avx512bw"))) static inline void add_units_avx512(const uint16_t *units,
                                                                                const uint8_t *labels, int count,
                                                                                int32_t *sums)
{
    for (int i = 0; i < count; i += 32) {
        __m512i total = _mm512_setzero_si512();
        for (int p = 0; p < BATCH; p++) {
            const __m512i label = _mm512_cvtepu8_epi16(_mm256_load_si256((const __m256i *)(labels + p * LANES + i)));
            const uint16_t *own = units + p * SLOTS;
            total = _mm512_add_epi16(
                total, _mm512_permutex2var_epi16(_mm512_loadu_si512(own), label, _mm512_loadu_si512(own + 32)));
        }
        const __m256i halves[2] = {_mm512_castsi512_si256(total), _mm512_extracti64x4_epi64(total, 1)};
        for (int k = 0; k < 2; k++) {
            int32_t *sum = sums + i + 16 * k;
            _mm512_storeu_si512(sum, _mm512_add_epi32(_mm512_loadu_si512(sum), _mm512_cvtepu16_epi32(halves[k])));
        }
    }
}
#endif
