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
#define CHUNK 64      /* splits in a chunk: one for each bit of a word */
#define PAGE_CHUNKS 4 /* so a page has under 256 leaves */
#define TRACKED 128   /* columns whose bounds prune. The last stands for all further ones, and never prunes */
#define WIDEST 64     /* bytes in the widest vector */

#define OPS(X) \
    X(ADD) X(SUB) X(MUL) X(DIV) X(MOD) X(CEIL) X(MIN) X(MAX) X(ABS) X(POW) X(LOG2) X(SQRT) X(LT) X(LE) X(EQ) \
    X(IS_NULL) X(DEFAULT) X(SELECT) X(GIVE_UP) X(SPREAD) X(GATHER) X(RANK) X(STORE) X(FILL)
#define AS_ENUM(name) OP_##name,
enum { OPS(AS_ENUM) };

typedef struct {
    int32_t op, to, a, b, c;
} Instruction;

/* `result` is a scalar if the rule has no code. It binds the instances members[first..last). */
typedef struct {
    int32_t start, end, result, first, last;
} Rule;

/* A tree, or a part of a large one that candidates enter from the leaf `entry` of the page `parent`. */
typedef struct {
    int32_t splits, first_chunk, first_leaf, parent, entry;
} Page;

/* `branch` leads to the split: its parent's tracked column, plus TRACKED if it is the right one. */
typedef struct {
    uint8_t tracked[CHUNK];
    int8_t threshold[CHUNK];
    uint8_t branch[CHUNK];
    int8_t branch_threshold[CHUNK];
    uint8_t end[CHUNK]; /* the place after the last split under this one */
    int8_t from[CHUNK], to[CHUNK];
    uint16_t column[CHUNK];
} Chunk;

typedef struct {
    const double *scalars; /* the constants, in their places among the scalar registers */
    const double *tables;  /* knob-only terms: a row each, with a value for each instance */
    const double *cuts;    /* each feature's thresholds, sorted, and padded with infinity to a multiple of 16 */
    const double *leaves;
    const Instruction *code;
    const Rule *rules;
    const Page *pages;
    const Chunk *chunks;
    const int32_t *members, *declared;
    int scalar_count, register_count, column_count, tracked_count, instance_count, page_count;
    int label_rows;                /* a power of two: a page's labels are kept until its last child has run */
    int problem_end, features_end; /* code[0..problem_end) runs once a query, the rest once a block */
    double base;
} Machine;

typedef struct {
    double score;
    int64_t instance;
} Scored;

/* One call's working memory. */
typedef struct {
    int8_t bounds[2 * TRACKED]; /* each tracked column's least byte in this block, then its greatest */
    int8_t steps[2 * TRACKED];  /* the same, in the form that prune_avx2 reads */
    double *scalars, *registers, *scores;
    int8_t *columns; /* each feature's rank among its cuts, less 128, for each candidate */
    uint8_t *labels, *allowed;
    int32_t *selected;
    Scored *sorted, *spare;
    int saw_null, gave_up;
} Scratch;

typedef struct {
    const char *name;
    int block;
    void (*run)(const Machine *, Scratch *, int start, int end, const int32_t *instances, int count);
    void (*walk)(const Machine *, Scratch *, int count, double *scores);
} Path;

/* The paths that this CPU can run, fastest first. Returns how many. */
int machine_paths(const Path *paths[4]);

/* Release it with free(). */
Scratch *machine_scratch(const Machine *);

/* Compute the problem-only terms from the inputs in `scalars`. */
void machine_begin(const Machine *, Scratch *);

/* Put in `selected`, in declared order, the `allowed` instances that pass the first `rule_count` rules. */
int machine_select(const Machine *, const Path *, Scratch *, int rule_count);

void machine_score(const Machine *, const Path *, Scratch *, const int32_t *instances, size_t count, double *scores);

/* `selected` with its `scores`, best first. Ties keep their order. */
const Scored *machine_sort(Scratch *, int count);

#endif
