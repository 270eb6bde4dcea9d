/* The tree walk. machine.c includes this once for each path, with WIDTH bytes in a vector.
 *
 * Each candidate is one byte, its label, which starts at a page's first living leaf. The living splits run from
 * left to right. Each takes the candidates whose label is on its left side and who are above its threshold, and
 * moves them to the next living leaf. That is a fifth of a typical model's splits.
 */

typedef int8_t NAME(Bytes) __attribute__((vector_size(WIDTH), may_alias));
#define Bytes NAME(Bytes)
#define INLINE TARGET static inline __attribute__((always_inline))
#define SPREAD(byte) ((Bytes){0} + (int8_t)(byte))

#ifndef MOVE
#define MOVE(labels, before, to, column, threshold) \
    ((labels) ^ (((labels) > (before)) & ((column) > (threshold)) & ((labels) ^ (to))))
#endif

/* `vectors` is a constant in each copy, so the labels stay in registers. */
INLINE void NAME(descend)(const Machine *m, Scratch *s, const Alive *alive, int first, int count, const int vectors)
{
    const int8_t *const columns = s->columns;
    for (int p = 0; p < count; p++) {
        const Page *page = m->pages + first + p;
        const Link link = m->links[first + p];
        prefetch(m->leaves + (size_t)(first + p + BATCH) * SLOTS, SLOTS * sizeof *m->leaves);
        uint64_t leaves = alive[p].leaves;
        Bytes labels[LANES / WIDTH];
        for (int v = 0; v < vectors; v++) labels[v] = SPREAD(slot_numbers[2 + __builtin_ctzll(leaves)]);
        if (link.parent >= 0)
            for (int v = 0; v < vectors; v++)
                labels[v] &= ((const Bytes *)label_row(m, s, link.parent))[v] == (int8_t)link.entry;
        for (uint64_t splits = alive[p].splits; splits; splits &= splits - 1) {
            const size_t j = __builtin_ctzll(splits);
            const Bytes *column = (const Bytes *)(columns + (size_t)page->column[j] * LANES);
            const Bytes threshold = SPREAD(page->threshold[j]), before = SPREAD(page->before[j]);
            const Bytes to = SPREAD(slot_numbers[2 + (size_t)__builtin_ctzll(leaves &= leaves - 1)]);
            for (int v = 0; v < vectors; v++) labels[v] = MOVE(labels[v], before, to, column[v], threshold);
        }
        for (int v = 0; v < vectors; v++) ((Bytes *)label_row(m, s, first + p))[v] = labels[v];
    }
}

TARGET static void NAME(walk)(const Machine *m, Scratch *s, int count, int limit, double *scores)
{
    double sums[LANES] = {0};
    uint8_t origins[LANES];
    for (int i = 0; i < count; i++) origins[i] = i, scores[i] = -INFINITY;
    for (int first = 0; first < m->page_count; first += BATCH) {
        const int pages = m->page_count - first < BATCH ? m->page_count - first : BATCH;
        const double slack = m->slack[first / BATCH], *leaves = m->leaves + (size_t)first * SLOTS;
        /* Dropping takes time, so it waits until most can go, and the test is not made before every batch. */
        if (count >= 4 * limit && count > 32 && first % (4 * BATCH) == 0 && slack < INFINITY) {
            const double first_sum = sums[0];
            int far = 0; /* two candidates within slack / 2 of the first cannot rule each other out */
            for (int i = 0; i < count; i++) far |= fabs(sums[i] - first_sum) > slack / 2;
            if (far) count = drop_candidates(m, s, sums, origins, count, limit, slack);
        }

        Alive alive[BATCH];
        uint64_t parting = pages < BATCH || m->slack[first / BATCH + 1] == INFINITY;
        for (int p = 0; p < pages; p++) {
            prefetch(m->pages + first + p + BATCH, sizeof(Page));
            alive[p] = PRUNE(m, s, m->pages + first + p);
            parting |= alive[p].splits | (m->links[first + p].parent >= 0);
        }
        if (!parting) { /* as in the trees that only calibrate the score */
            double same[BATCH];
            for (int p = 0; p < BATCH; p++) same[p] = leaves[p * SLOTS + __builtin_ctzll(alive[p].leaves)];
            for (int i = 0; i < count; i++)
                for (int p = 0; p < BATCH; p++) sums[i] += same[p];
            continue;
        }
        switch ((count + WIDTH - 1) / WIDTH) {
#define CASE(vectors) case vectors: NAME(descend)(m, s, alive, first, pages, vectors); break;
            CASE(1) CASE(2) CASE(3) CASE(4)
#if WIDTH < 64
            CASE(5) CASE(6) CASE(7) CASE(8)
#endif
#undef CASE
        }
        add_leaves(leaves, label_row(m, s, first), pages, count, sums);
    }
    for (int i = 0; i < count; i++) scores[origins[i]] = sums[i] + m->base;
}

static const Path NAME(path) = {LABEL, 8 * WIDTH < LANES ? 8 * WIDTH : LANES, NAME(run), NAME(walk)};

#undef Bytes
#undef INLINE
#undef SPREAD
#undef MOVE
#undef PRUNE
#undef NAME
#undef LABEL
#undef TARGET
#undef WIDTH
