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
    const size_t stride = s->stride;
    for (int p = 0; p < count; p++) {
        const Page *page = m->pages + first + p;
        const Link link = m->links[first + p];
        uint64_t leaves = alive[p].leaves;
        Bytes labels[LANES / WIDTH];
        for (int v = 0; v < vectors; v++) labels[v] = SPREAD(slot_numbers[2 + __builtin_ctzll(leaves)]);
        if (link.parent >= 0)
            for (int v = 0; v < vectors; v++)
                labels[v] &= ((const Bytes *)label_row(m, s, link.parent))[v] == (int8_t)link.entry;
        for (uint64_t splits = alive[p].splits; splits; splits &= splits - 1) {
            const size_t j = __builtin_ctzll(splits);
            size_t number = page->column[j];
            if (__builtin_expect(number == 255, 0)) number = m->far_columns[(size_t)(first + p) * SLOTS + j];
            const Bytes *column = (const Bytes *)(columns + number * stride);
            const Bytes threshold = SPREAD(page->threshold[j]), before = SPREAD(page->before[j]);
            const Bytes to = SPREAD(slot_numbers[2 + (size_t)__builtin_ctzll(leaves &= leaves - 1)]);
            for (int v = 0; v < vectors; v++) labels[v] = MOVE(labels[v], before, to, column[v], threshold);
        }
        for (int v = 0; v < vectors; v++) ((Bytes *)label_row(m, s, first + p))[v] = labels[v];
    }
}

TARGET static void NAME(walk)(const Machine *m, Scratch *s, int count, int limit, double *scores)
{
    double sums[LANES] = {0}, shared = 0; /* on a grid, what all candidates get is added once */
    int32_t units[LANES] = {0};
    uint8_t origins[LANES];
    for (int i = 0; i < count; i++) origins[i] = i, scores[i] = -INFINITY;
    for (int first = 0; first < m->page_count; first += BATCH) {
        const int pages = m->page_count - first < BATCH ? m->page_count - first : BATCH;
        const Batch *batch = m->batches + first / BATCH;
        const double *leaves = m->leaves + (size_t)first * SLOTS;
        if (first % (8 * BATCH) == 0) {
            for (int i = 0; i < count; i++) sums[i] += units[i] * m->unit;
            memset(units, 0, sizeof units);
            /* Dropping takes time, so it waits until most can go. Those near one candidate rule out no other. */
            int far = 0;
            for (int i = 0; count >= 4 * limit && count > 32 && i < count; i++)
                far |= fabs(sums[i] - sums[0]) > batch->slack / 2;
            if (far) count = drop_candidates(m, s, sums, origins, count, limit, batch->slack);
        }

        Alive alive[BATCH];
        uint64_t parting = pages < BATCH || batch[1].slack == INFINITY;
        for (int p = 0; p < pages; p++) {
            const size_t ahead = first + p + 2 * BATCH;
            prefetch(m->pages + ahead, sizeof(Page));
            if (!isnan(batch[2].floor)) prefetch(m->units + ahead * SLOTS, SLOTS * sizeof *m->units);
            else if (batch[2].slack > batch[3].slack) prefetch(m->leaves + ahead * SLOTS, SLOTS * sizeof *m->leaves);
            alive[p] = PRUNE(m, s, m->pages + first + p);
            parting |= alive[p].splits | (m->links[first + p].parent >= 0);
        }
        if (!parting) { /* as in the trees that only calibrate the score */
            double same[BATCH];
            for (int p = 0; p < BATCH; p++) same[p] = leaves[p * SLOTS + __builtin_ctzll(alive[p].leaves)];
            for (int p = 0; m->unit && p < BATCH; p++) shared += same[p];
            for (int i = 0; !m->unit && i < count; i++)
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
        if (isnan(batch->floor)) {
            add_leaves(leaves, label_row(m, s, first), pages, count, sums);
        } else {
            ADD_UNITS(m->units + (size_t)first * SLOTS, label_row(m, s, first), count, units);
            shared += batch->floor;
        }
    }
    for (int i = 0; i < count; i++) scores[origins[i]] = sums[i] + units[i] * m->unit + shared + m->base;
}

static const Path NAME(path) = {
    LABEL, WIDTH < 32 ? 32 : WIDTH, 8 * WIDTH < LANES ? 8 * WIDTH : LANES, NAME(run), NAME(walk), ARRANGE};

#undef Bytes
#undef INLINE
#undef SPREAD
#undef MOVE
#undef PRUNE
#undef ADD_UNITS
#undef ARRANGE
#undef NAME
#undef LABEL
#undef TARGET
#undef WIDTH
