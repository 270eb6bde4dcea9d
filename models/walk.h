/* The tree walk. machine.c includes this once for each path, with WIDTH bytes in a vector.
 *
 * A set of candidates goes down a tree as one vector: bit 7 - v of byte j stands for candidate v WIDTH + j.
 * A split compares a column of bytes with its threshold and cuts the set in two, and an empty half is dropped.
 * So only the nodes that this query reaches are read: a quarter of them, in a typical model. The walk goes
 * level by level through queues, without a branch that depends on the data.
 */

typedef int8_t NAME(Bytes) __attribute__((vector_size(WIDTH), may_alias));
typedef uint32_t NAME(Words) __attribute__((vector_size(WIDTH), may_alias));
#define Bytes NAME(Bytes)
#define Words NAME(Words)
#define INLINE TARGET static inline __attribute__((always_inline))

#ifndef ANY
INLINE int NAME(any)(Bytes set)
{
    uint64_t parts[WIDTH / 8], all = 0;
    memcpy(parts, &set, WIDTH);
    for (int i = 0; i < WIDTH / 8; i++) all |= parts[i];
    return all != 0;
}
#define ANY(set) NAME(any)(set)
#endif
#ifndef BLEND /* `yes` where the top bit of `set` is on */
#define BLEND(set, yes, no) ((((set) < 0) & (yes)) | (((set) >= 0) & (no)))
#endif

/* The candidates whose byte in `column` is above `threshold`. */
INLINE Bytes NAME(above)(const Bytes *column, Bytes threshold, const int vectors)
{
    Bytes set = {0};
    for (int v = vectors - 1; v >= 0; v--) {
#ifdef SHIFT_IN
        set = SHIFT_IN(set, column[v] > threshold);
#else
        set |= (column[v] > threshold) & (int8_t)(0x80 >> v);
#endif
    }
    return set;
}

/* Walk `trees` trees. Leaves each candidate's leaf in `labels`, as an index into the tree's row of `reached`. */
INLINE void NAME(descend)(const Machine *m, Scratch *s, const uint32_t *roots, int trees, Bytes all, const int vectors)
{
    const Split *const splits = m->splits;
    const int8_t *const columns = s->columns;
    Bytes *sets = (Bytes *)s->masks[0], *next_sets = (Bytes *)s->masks[1], *const leaf_sets = (Bytes *)s->masks[2];
    uint32_t *nodes = s->nodes[0], *next_nodes = s->nodes[1], *const leaf_nodes = s->nodes[2];
    size_t queued = 0, ended = 0;

#define PUSH(node, set, live) \
    do { \
        const size_t leaf = (node) & (live); \
        next_nodes[queued] = leaf_nodes[ended] = (node); \
        next_sets[queued] = leaf_sets[ended] = (set); \
        ended += leaf; \
        queued += (live) - leaf; \
    } while (0)

    for (int t = 0; t < trees; t++) PUSH(roots[t], all, 1);
    while (queued) {
        const size_t count = queued;
        SWAP(sets, next_sets);
        SWAP(nodes, next_nodes);
        queued = 0;
        for (size_t i = 0; i < count; i++) {
            const Split *split = splits + nodes[i] / (2 * GROUP);
            const uint32_t low = split->child[0], high = split->child[1];
            const Bytes threshold = (Bytes)((Words){0} + split->threshold);
            const Bytes above = NAME(above)((const Bytes *)(columns + split->column), threshold, vectors);
            const Bytes left = sets[i] & ~above, right = sets[i] & above;
            const size_t any_left = ANY(left), any_right = ANY(right);
            PUSH(low, left, any_left);
            PUSH(high, right, any_right);
        }
    }
#undef PUSH

    uint32_t used[GROUP] = {0};
    for (size_t i = 0; i < ended; i++) {
        const size_t tree = leaf_nodes[i] / 2 % GROUP, label = used[tree]++;
        const Bytes spread = (Bytes){0} + (int8_t)label;
        Bytes set = leaf_sets[i], *labels = (Bytes *)(s->labels + tree * LANES);
        s->reached[tree * LANES + label] = m->leaves[leaf_nodes[i] / (2 * GROUP)];
        for (int v = 0; v < vectors; v++) {
            labels[v] = BLEND(set, spread, labels[v]);
            set = (Bytes)((Words)set << 1); /* bits that cross into the next byte never reach its top */
        }
    }
}

TARGET static void NAME(walk)(const Machine *m, Scratch *s, int count, double *scores)
{
    Bytes all = {0};
    for (int i = 0; i < count; i++) {
        all[i % WIDTH] |= (int8_t)(0x80 >> (i / WIDTH));
        scores[i] = 0;
    }
    for (int first = 0; first < m->tree_count; first += GROUP) {
        const int trees = m->tree_count - first < GROUP ? m->tree_count - first : GROUP;
        switch ((count + WIDTH - 1) / WIDTH) {
#define CASE(vectors) case vectors: NAME(descend)(m, s, m->roots + first, trees, all, vectors); break;
            CASE(1) CASE(2) CASE(3) CASE(4)
#if WIDTH < 64
            CASE(5) CASE(6) CASE(7) CASE(8)
#endif
#undef CASE
        }
        add_leaves(s->labels, s->reached, trees, count, scores);
    }
    for (int i = 0; i < count; i++) scores[i] += m->base;
}

static const Path NAME(path) = {LABEL, 8 * WIDTH < LANES ? 8 * WIDTH : LANES, NAME(run), NAME(walk)};

#undef Bytes
#undef Words
#undef INLINE
#undef ANY
#undef BLEND
#undef SHIFT_IN
#undef NAME
#undef LABEL
#undef TARGET
#undef WIDTH
