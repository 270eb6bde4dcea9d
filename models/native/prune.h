/* What is alive of a page, going by each column's least and greatest byte.
 *
 * If no candidate can go right at a split, as happens at half of those on the problem alone, the leaves from its
 * slot up to its `end` are dead. If none can go left, those between its `before` and its slot are. A running
 * maximum from each side finds them all, and with them the splits that have no living leaf on one side.
 */

/* Each slot less 2, and from the third entry on each slot. */
static const uint8_t slot_numbers[2 + SLOTS] = {
    0,  0,  0,  1,  2,  3,  4,  5,  6,  7,  8,  9,  10, 11, 12, 13, 14, 15, 16, 17, 18, 19,
    20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31, 32, 33, 34, 35, 36, 37, 38, 39, 40, 41,
    42, 43, 44, 45, 46, 47, 48, 49, 50, 51, 52, 53, 54, 55, 56, 57, 58, 59, 60, 61, 62, 63};

/* Bit j of `right`: leaf j is under a dead right branch. Of `left`: leaf j - 1 is under a dead left one. */
static inline Alive alive_outside(uint64_t right, uint64_t left)
{
    return (Alive){~(right | left | 3), ~(right | left >> 1)};
}

static inline int tracked(const Page *page, int slot)
{
    return page->column[slot] < TRACKED ? page->column[slot] : TRACKED - 1;
}

static inline Alive prune_portable(const Machine *m, const Scratch *s, const Page *page)
{
    (void)m;
    uint64_t right = 0, left = 0;
    unsigned until = 0, after = SLOTS;
    for (unsigned j = 0, k = SLOTS - 1; j < SLOTS; j++, k--) {
        const unsigned end = page->end[j] & -(s->bounds[TRACKED + tracked(page, j)] <= page->threshold[j]);
        const unsigned before = page->before[k] | -(s->bounds[tracked(page, k)] <= page->threshold[k]);
        until = end > until ? end : until, after = before < after ? before : after;
        right |= (uint64_t)(until > j) << j, left |= (uint64_t)(after + 1 < k) << k;
    }
    return alive_outside(right, left);
}

#ifdef __x86_64__
/* In vectors, a shuffle looks up 16 bounds, and gives 0 once its index is negative. `steps` holds each 16 bounds
 * xor the 16 before, so the lookups so far add up to the bound itself. The complement of `before` turns its
 * running minimum into a maximum. */
#define STEPS(offset) _mm_load_si128((const __m128i *)(s->steps + (offset)))
#define SCAN_16(x, max, shift) \
    x = max(x, shift(x, 1)), x = max(x, shift(x, 2)), x = max(x, shift(x, 4)), x = max(x, shift(x, 8))
#define HALF(array, h) _mm256_loadu_si256((const __m256i *)(array) + (h))

__attribute__((target("avx2"))) static inline Alive prune_avx2(const Machine *m, const Scratch *s, const Page *page)
{
    const __m256i zero = _mm256_setzero_si256(), ones = _mm256_set1_epi8(-1);
    const __m256i last = _mm256_set1_epi8(TRACKED - 1);
    __m256i column[2] = {_mm256_min_epu8(HALF(page->column, 0), last), _mm256_min_epu8(HALF(page->column, 1), last)};
    __m256i least[2] = {zero, zero}, greatest[2] = {zero, zero}, ends[2], starts[2], lasts[2], firsts[2];
    for (int t = 0; t < m->tracked_count; t += 16) {
        const __m256i low = _mm256_broadcastsi128_si256(STEPS(t));
        const __m256i high = _mm256_broadcastsi128_si256(STEPS(TRACKED + t));
        for (int h = 0; h < 2; h++) {
            least[h] = _mm256_xor_si256(least[h], _mm256_shuffle_epi8(low, column[h]));
            greatest[h] = _mm256_xor_si256(greatest[h], _mm256_shuffle_epi8(high, column[h]));
            column[h] = _mm256_sub_epi8(column[h], _mm256_set1_epi8(16));
        }
    }
    for (int h = 0; h < 2; h++) {
        const __m256i threshold = HALF(page->threshold, h);
        ends[h] = _mm256_andnot_si256(_mm256_cmpgt_epi8(greatest[h], threshold), HALF(page->end, h));
        starts[h] = _mm256_andnot_si256(HALF(page->before, h), _mm256_cmpgt_epi8(least[h], threshold));
        SCAN_16(ends[h], _mm256_max_epu8, _mm256_slli_si256);
        SCAN_16(starts[h], _mm256_max_epu8, _mm256_srli_si256);
        lasts[h] = _mm256_shuffle_epi8(ends[h], _mm256_set1_epi8(15));
        firsts[h] = _mm256_shuffle_epi8(starts[h], zero);
    }
    /* Each 16 slots take the maximum of the 16 before them, of those before that, and so on. */
    const __m256i one_back = _mm256_permute2x128_si256(lasts[0], lasts[0], 0x08);
    const __m256i one_on = _mm256_permute2x128_si256(firsts[1], firsts[1], 0x81);
    ends[0] = _mm256_max_epu8(ends[0], one_back);
    ends[1] = _mm256_max_epu8(_mm256_max_epu8(ends[1], _mm256_permute2x128_si256(lasts[0], lasts[1], 0x21)),
                              _mm256_max_epu8(lasts[0], one_back));
    starts[1] = _mm256_max_epu8(starts[1], one_on);
    starts[0] = _mm256_max_epu8(_mm256_max_epu8(starts[0], _mm256_permute2x128_si256(firsts[0], firsts[1], 0x21)),
                                _mm256_max_epu8(firsts[1], one_on));
    uint64_t right = 0, left = 0;
    for (int h = 0; h < 2; h++) {
        const __m256i reach = _mm256_adds_epu8(starts[h], HALF(slot_numbers, h));
        const __m256i covered = _mm256_cmpgt_epi8(ends[h], HALF(slot_numbers + 2, h));
        right |= (uint64_t)(uint32_t)_mm256_movemask_epi8(covered) << 32 * h;
        left |= (uint64_t)(uint32_t)_mm256_movemask_epi8(_mm256_cmpeq_epi8(reach, ones)) << 32 * h;
    }
    return alive_outside(right, left);
}

__attribute__((target("avx512f,avx512bw"))) static inline Alive prune_avx512(const Machine *m, const Scratch *s,
                                                                             const Page *page)
{
    const __m512i zero = _mm512_setzero_si512(), threshold = _mm512_loadu_si512(page->threshold);
    __m512i column = _mm512_min_epu8(_mm512_loadu_si512(page->column), _mm512_set1_epi8(TRACKED - 1));
    __m512i least = zero, greatest = zero;
    for (int t = 0; t < m->tracked_count; t += 16) {
        least = _mm512_xor_si512(least, _mm512_shuffle_epi8(_mm512_broadcast_i32x4(STEPS(t)), column));
        greatest = _mm512_xor_si512(greatest, _mm512_shuffle_epi8(_mm512_broadcast_i32x4(STEPS(TRACKED + t)), column));
        column = _mm512_sub_epi8(column, _mm512_set1_epi8(16));
    }
    __m512i ends = _mm512_maskz_mov_epi8(_mm512_cmple_epi8_mask(greatest, threshold), _mm512_loadu_si512(page->end));
    __m512i starts = _mm512_maskz_sub_epi8(_mm512_cmpgt_epi8_mask(least, threshold), _mm512_set1_epi8(-1),
                                           _mm512_loadu_si512(page->before));
    SCAN_16(ends, _mm512_max_epu8, _mm512_bslli_epi128);
    SCAN_16(starts, _mm512_max_epu8, _mm512_bsrli_epi128);
    __m512i lasts = _mm512_alignr_epi64(_mm512_shuffle_epi8(ends, _mm512_set1_epi8(15)), zero, 6);
    __m512i firsts = _mm512_alignr_epi64(zero, _mm512_shuffle_epi8(starts, zero), 2);
    lasts = _mm512_max_epu8(lasts, _mm512_alignr_epi64(lasts, zero, 6));
    firsts = _mm512_max_epu8(firsts, _mm512_alignr_epi64(zero, firsts, 2));
    ends = _mm512_max_epu8(_mm512_max_epu8(ends, lasts), _mm512_alignr_epi64(lasts, zero, 4));
    starts = _mm512_max_epu8(_mm512_max_epu8(starts, firsts), _mm512_alignr_epi64(zero, firsts, 4));
    const __m512i reach = _mm512_adds_epu8(starts, _mm512_loadu_si512(slot_numbers));
    return alive_outside(_mm512_cmpgt_epi8_mask(ends, _mm512_loadu_si512(slot_numbers + 2)),
                         _mm512_cmpeq_epi8_mask(reach, _mm512_set1_epi8(-1)));
}

#undef STEPS
#undef SCAN_16
#undef HALF
#endif
