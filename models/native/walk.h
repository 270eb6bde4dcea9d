/* The tree walk. machine.c includes this once for each path, with WIDTH bytes in a vector.
 *
 * Each candidate is one byte, its label: the leftmost leaf under the node that it has reached. A page's splits
 * run in preorder, and each moves the candidates that are at it and above its threshold to its right child's
 * label. Only the splits that PRUNE finds can move anyone are run, which is a quarter of a typical model.
 */

typedef int8_t NAME(Bytes) __attribute__((vector_size(WIDTH), may_alias));
#define Bytes NAME(Bytes)
#define INLINE TARGET static inline __attribute__((always_inline))

#ifndef MOVE
#define MOVE(labels, from, to, column, threshold) \
    ((labels) ^ (((labels) == (from)) & ((column) > (threshold)) & ((from) ^ (to))))
#endif

/* `vectors` is a constant in each copy, so the labels stay in registers. */
INLINE void NAME(descend)(const Machine *m, Scratch *s, int first, int count, const int vectors)
{
    const int8_t *const columns = s->columns;
    uint64_t needed[BATCH][PAGE_CHUNKS];
    for (int p = 0; p < count; p++) PRUNE(m, s, m->pages + first + p, needed[p]);

    for (int p = 0; p < count; p++) {
        const Page *page = m->pages + first + p;
        Bytes labels[LANES / WIDTH] = {{0}};
        if (page->parent >= 0) {
            const Bytes *outer = (const Bytes *)label_row(m, s, page->parent);
            for (int v = 0; v < vectors; v++)
                labels[v] = (outer[v] != (int8_t)page->entry) & (int8_t)(page->splits + 1);
        }
        for (int c = 0; c * CHUNK < page->splits; c++) {
            const Chunk *chunk = m->chunks + page->first_chunk + c;
            for (int i = 0; i < CHUNK; i += 8) __builtin_prefetch(m->leaves + page->first_leaf + c * CHUNK + i);
            for (uint64_t bits = needed[p][c]; bits; bits &= bits - 1) {
                const size_t i = __builtin_ctzll(bits);
                const Bytes *column = (const Bytes *)(columns + (size_t)chunk->column[i] * LANES);
                const Bytes threshold = (Bytes){0} + chunk->threshold[i];
                const Bytes from = (Bytes){0} + chunk->from[i], to = (Bytes){0} + chunk->to[i];
                for (int v = 0; v < vectors; v++) labels[v] = MOVE(labels[v], from, to, column[v], threshold);
            }
        }
        for (int v = 0; v < vectors; v++) ((Bytes *)label_row(m, s, first + p))[v] = labels[v];
    }
}

TARGET static void NAME(walk)(const Machine *m, Scratch *s, int count, double *scores)
{
    double sums[LANES] = {0};
    for (int first = 0; first < m->page_count; first += BATCH) {
        const int pages = m->page_count - first < BATCH ? m->page_count - first : BATCH;
        switch ((count + WIDTH - 1) / WIDTH) {
#define CASE(vectors) case vectors: NAME(descend)(m, s, first, pages, vectors); break;
            CASE(1) CASE(2) CASE(3) CASE(4)
#if WIDTH < 64
            CASE(5) CASE(6) CASE(7) CASE(8)
#endif
#undef CASE
        }
        add_leaves(m, label_row(m, s, first), m->pages + first, pages, count, sums);
    }
    for (int i = 0; i < count; i++) scores[i] = sums[i] + m->base;
}

static const Path NAME(path) = {LABEL, 8 * WIDTH < LANES ? 8 * WIDTH : LANES, NAME(run), NAME(walk)};

#undef Bytes
#undef INLINE
#undef MOVE
#undef PRUNE
#undef NAME
#undef LABEL
#undef TARGET
#undef WIDTH
