/* Which of a page's splits can move a candidate, going by each column's least and greatest byte.
 *
 * A branch is dead if no candidate can take it, as one branch of every split on the problem alone is. A split is
 * needed if it is under no dead branch and its own right branch is alive. In preorder, a dead branch covers
 * the splits up to its `end`, so a running maximum finds them all.
 */

static inline void prune_portable(const Machine *m, const Scratch *s, const Page *page, uint64_t *needed)
{
    unsigned dead_until = 0;
    for (int c = 0; c * CHUNK < page->splits; c++) {
        const Chunk *chunk = m->chunks + page->first_chunk + c;
        const int count = page->splits - c * CHUNK < CHUNK ? page->splits - c * CHUNK : CHUNK;
        uint64_t bits = 0;
        for (int i = 0; i < count; i++) {
            const unsigned branch = chunk->branch[i], right = branch / TRACKED;
            const unsigned end = chunk->end[i] & -((s->bounds[branch] > chunk->branch_threshold[i]) ^ right);
            dead_until = end > dead_until ? end : dead_until;
            const int moves = s->bounds[TRACKED + chunk->tracked[i]] > chunk->threshold[i];
            bits |= (uint64_t)(moves & (dead_until <= (unsigned)(c * CHUNK + i))) << i;
        }
        needed[c] = bits;
    }
}

#ifdef __x86_64__
#define LOAD(address) _mm256_loadu_si256((const __m256i *)(address))
#define TABLE(address) _mm256_broadcastsi128_si256(_mm_load_si128((const __m128i *)(address)))

/* The same, 32 splits at a time. */
__attribute__((target("avx2"))) static void prune_avx2(const Machine *m, const Scratch *s, const Page *page,
                                                       uint64_t *needed)
{
    const __m256i zero = _mm256_setzero_si256(), sixteen = _mm256_set1_epi8(16);
    __m256i dead_until = zero;
    __m256i place = _mm256_setr_epi64x(0x0706050403020100, 0x0f0e0d0c0b0a0908, 0x1716151413121110, 0x1f1e1d1c1b1a1918);
    for (int start = 0; start < page->splits; start += 32) {
        const Chunk *chunk = m->chunks + page->first_chunk + start / CHUNK;
        const int i = start % CHUNK;
        const __m256i branch = LOAD(chunk->branch + i);
        __m256i outer = _mm256_and_si256(branch, _mm256_set1_epi8(TRACKED - 1)), own = LOAD(chunk->tracked + i);
        __m256i least = zero, greatest = zero, own_greatest = zero;
        /* A shuffle looks up 16 entries, and gives 0 once its index is negative. `steps` holds each 16 bounds
         * xor the 16 before, so the lookups so far add up to the bound itself. */
        for (int t = 0; t < m->tracked_count; t += 16) {
            const __m256i high = TABLE(s->steps + TRACKED + t);
            least = _mm256_xor_si256(least, _mm256_shuffle_epi8(TABLE(s->steps + t), outer));
            greatest = _mm256_xor_si256(greatest, _mm256_shuffle_epi8(high, outer));
            own_greatest = _mm256_xor_si256(own_greatest, _mm256_shuffle_epi8(high, own));
            outer = _mm256_sub_epi8(outer, sixteen);
            own = _mm256_sub_epi8(own, sixteen);
        }
        const __m256i bound = _mm256_blendv_epi8(least, greatest, branch);
        const __m256i above = _mm256_cmpgt_epi8(bound, LOAD(chunk->branch_threshold + i));
        __m256i end = _mm256_blendv_epi8(zero, LOAD(chunk->end + i), _mm256_xor_si256(above, branch));
        end = _mm256_max_epu8(end, _mm256_slli_si256(end, 1));
        end = _mm256_max_epu8(end, _mm256_slli_si256(end, 2));
        end = _mm256_max_epu8(end, _mm256_slli_si256(end, 4));
        end = _mm256_max_epu8(end, _mm256_slli_si256(end, 8));
        const __m256i lasts = _mm256_shuffle_epi8(end, _mm256_set1_epi8(15));
        end = _mm256_max_epu8(_mm256_max_epu8(end, _mm256_permute2x128_si256(lasts, lasts, 0x08)), dead_until);
        dead_until = _mm256_max_epu8(dead_until, _mm256_max_epu8(lasts, _mm256_permute2x128_si256(lasts, lasts, 0x01)));

        const __m256i alive = _mm256_cmpeq_epi8(_mm256_max_epu8(end, place), place);
        const __m256i moves = _mm256_cmpgt_epi8(own_greatest, LOAD(chunk->threshold + i));
        const uint64_t bits = (uint32_t)_mm256_movemask_epi8(_mm256_and_si256(alive, moves));
        needed[start / CHUNK] = i ? needed[start / CHUNK] | bits << 32 : bits;
        place = _mm256_add_epi8(place, _mm256_set1_epi8(32));
    }
}

#undef LOAD
#undef TABLE
#endif
