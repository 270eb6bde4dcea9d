/* The scorer's tables and entry points. Nothing here touches Python, so all of it runs without the GIL.
 *
 * packing.py and paging.py fill the tables, from trees that were validated first. Null is NaN throughout.
 */
#ifndef KERNELRANK_MACHINE_H
#define KERNELRANK_MACHINE_H

#include <stddef.h>
#include <stdint.h>

#define LANES 256     /* candidates in a block */
#define BATCH 8       /* pages whose leaves are added in one pass */
#define SLOTS 64      /* leaves in a page: one for each bit of a word */
#define TRACKED 128   /* columns whose bounds prune. The last stands for all further ones, and never prunes */
#define CUTS_AHEAD 1024 /* thresholds are searched in the order of `cuts`, and fetched this far ahead */
#define BUCKETS 256
#define WIDEST 64     /* bytes in the widest vector */

#define OPS(X) \
    X(ADD) X(SUB) X(MUL) X(DIV) X(MOD) X(CEIL) X(MIN) X(MAX) X(ABS) X(POW) X(LOG2) X(SQRT) X(LT) X(LE) X(EQ) \
    X(IS_NULL) X(DEFAULT) X(SELECT) X(GIVE_UP) X(TEXT_NUMBER) X(TEXT_LT) X(TEXT_IN) X(SPREAD) X(GATHER) \
    X(RANK) X(RANK_SCALAR) X(RECALL) X(STORE) X(FILL)
#define AS_ENUM(name) OP_##name,
enum { OPS(AS_ENUM) };

typedef struct {
    int32_t op, to, a, b, c;
} Instruction;

/* What a request must be for a rule to apply. */
enum { NO_CANDIDATES = 1, LIMITED_WORKSPACE = 2 };

/* `result` is a scalar if the rule has no code. It binds the instances members[first..last). */
typedef struct {
    int32_t start, end, result, first, last, when;
} Rule;

/* A tree, or a part of a large one. Its leaves are numbered from 1, and leaf 0 is for those who never enter it.
 * Slot j holds the split between leaves j - 1 and j, whose own leaves lie between `before` and `end`. */
typedef struct {
    uint8_t column[SLOTS]; /* or 255, and then it is in `far_columns` */
    int8_t threshold[SLOTS];
    uint8_t before[SLOTS], end[SLOTS];
} Page;

/* Candidates enter a page from the leaf `entry` of the page `parent`, unless that is negative. */
typedef struct {
    int32_t parent, entry;
} Link;

/* `slack` is the most that a candidate can gain on another from this batch on, or infinity inside a tree.
 * `floor` is the sum of its pages' least leaves if they are in `units`, and else null. */
typedef struct {
    double slack, floor;
} Batch;

/* The splits of a page that can part a block's candidates, and the leaves that they can reach: one more. */
typedef struct {
    uint64_t splits, leaves;
} Alive;

/* Where to look among a feature's cuts. A value's bucket goes by the high half of its key. */
typedef struct {
    int32_t low, high, shift;
    uint16_t start[BUCKETS];
} Buckets;

/* In the order in which a call reads them. */
#define ARRAYS(X) \
    X(double, scalars) /* the constants and the first device's values, among the scalar registers */ \
    X(Instruction, code) \
    X(Rule, rules) \
    X(int32_t, members) \
    X(int32_t, declared) \
    X(int32_t, known_ranks) /* knob-only features: a row each, with a rank for each instance */ \
    X(double, tables)       /* the same for the values of knob-only terms */ \
    X(Buckets, buckets) \
    X(int64_t, cuts) /* each feature's thresholds, sorted, as `ordered` gives them */ \
    X(Batch, batches) /* and some more, for what looks ahead */ \
    X(Link, links) \
    X(Page, pages) \
    X(double, leaves) /* SLOTS for each page */ \
    X(uint16_t, units) /* the same as grid.h has them, if they lie on a grid */ \
    X(uint16_t, far_columns) /* SLOTS for each page, if there are over 255 columns */

typedef struct {
#define AS_MEMBER(type, name) const type *name;
    ARRAYS(AS_MEMBER)
    int scalar_count, register_count, column_count, tracked_count, instance_count, page_count, rule_count;
    int label_rows; /* a power of two: a page's labels are kept until its last child has run */
    /* The code derives a problem's variables from its fields, then has the problem-only terms, then a block's. */
    int problem_start, problem_end, features_end;
    double base, gap;
    double unit; /* of the leaves' grid, on which every sum is exact. It is 0 if there is none */
} Machine;

typedef struct {
    double score;
    int64_t instance;
} Scored;

/* One call's working memory. */
typedef struct {
    int8_t bounds[2 * TRACKED]; /* each tracked column's least byte in this block, then its greatest */
    int8_t steps[2 * TRACKED];  /* the same, in the form that vector shuffles read */
    int32_t ranks[LANES];       /* of the feature that is being stored */
    int32_t least_rank, greatest_rank;
    size_t stride; /* of `columns`: no more than the block needs, so that all of them stay in the first cache */
    double *scalars, *registers, *scores;
    int8_t *columns; /* each feature's rank among its cuts, less 128, for each candidate */
    uint8_t *labels, *allowed;
    int32_t *selected;
    Scored *sorted, *spare;
    int saw_null, gave_up;
} Scratch;

typedef struct {
    const char *name;
    int width, block; /* the candidates by which a column grows, and the most that are scored together */
    void (*run)(const Machine *, Scratch *, int start, int end, const int32_t *instances, int count);
    void (*walk)(const Machine *, Scratch *, int count, int limit, double *scores);
    void (*arrange)(uint16_t *units, size_t pages); /* into the form that `walk` reads, unless it is null */
} Path;

/* Other work between two calls leaves the caches cold, so every table is asked for before it is needed. */
static inline void prefetch(const void *start, size_t size)
{
    for (size_t i = 0; i < size; i += 64) __builtin_prefetch((const char *)start + i);
}

/* The paths that this CPU can run, fastest first. Returns how many. */
int machine_paths(const Path *paths[4]);

size_t machine_scratch_size(const Machine *);

/* Working memory in `memory`, which is aligned to WIDEST. */
Scratch *machine_scratch(const Machine *, void *memory);

/* Run code[start..end) on the scalars. */
void machine_compute(const Machine *, Scratch *, int start, int end);

/* Put in `selected`, in declared order, the `allowed` instances that pass the rules of such a `request`. */
int machine_select(const Machine *, const Path *, Scratch *, int request);

/* An instance may get minus infinity if it is neither among the first `limit` nor within `gap` of the first. */
void machine_score(const Machine *, const Path *, Scratch *, const int32_t *instances, size_t count, size_t limit,
                   double *scores);

/* `selected` with its `scores`, best first, but for those at minus infinity. Ties keep their order. */
const Scored *machine_sort(Scratch *, int *count);

#endif
