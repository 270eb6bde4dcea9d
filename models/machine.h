/* The scorer's tables and entry points. Nothing here touches Python, so all of it runs without the GIL.
 *
 * lowering.py and packing.py fill the tables, from trees that were validated first. Null is NaN throughout.
 */
#ifndef KERNELRANK_MACHINE_H
#define KERNELRANK_MACHINE_H

#include <stddef.h>
#include <stdint.h>

#define LANES 256 /* candidates in a block; so a tree reaches at most 256 leaves, and a byte can name each */
#define GROUP 16  /* trees walked together, so that one's cache misses overlap with another's work */
#define WIDEST 64 /* bytes in the widest vector */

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

/* A child is an index times 2 GROUP, plus twice its tree's place in the group, plus 1 if it is a leaf. */
typedef struct {
    uint32_t column;    /* offset of the byte column that it tests */
    uint32_t threshold; /* one byte, four times over: a broadcast is then a plain load */
    uint32_t child[2];
} Split;

typedef struct {
    const double *scalars; /* the constants, in their places among the scalar registers */
    const double *tables;  /* knob-only terms: a row each, with a value for each instance */
    const double *cuts;    /* each feature's thresholds, sorted, and padded with infinity to a power of two */
    const double *leaves;
    const Instruction *code;
    const Rule *rules;
    const Split *splits;
    const int32_t *members, *declared;
    const uint32_t *roots;
    int scalar_count, register_count, column_count, instance_count, tree_count;
    int problem_end, features_end; /* code[0..problem_end) runs once a query, the rest once a block */
    double base;
} Machine;

typedef struct {
    double score;
    int64_t instance;
} Scored;

/* One call's working memory. */
typedef struct {
    double *scalars, *registers, *scores, *reached;
    int8_t *columns, *masks[3];
    uint8_t *labels, *allowed;
    uint32_t *nodes[3];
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
