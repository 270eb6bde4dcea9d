/* Rules, features and trees for one query, on each vector path. */
#include "machine.h"

#include <math.h>
#include <string.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "grid.h"
#include "prune.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "add_leaves reads labels as little-endian words");

static inline double finite_or_null(double x) { return fabs(x) < INFINITY ? x : NAN; }
static inline double unless_null(double a, double b, double x) { return isunordered(a, b) ? NAN : x; }
static inline double choose(int yes, double a, double b) { return yes ? a : b; }

/* fmod takes a hundred cycles or more in some C libraries, and nearly every operand is a whole number. */
static inline double modulo(double a, double b)
{
    if (a >= 0 && a <= 0x1p53 && b >= 1 && b <= 0x1p53 && a == (double)(int64_t)a && b == (double)(int64_t)b)
        return (double)((int64_t)a % (int64_t)b);
    return fmod(a, b);
}

/* An integer that sorts as `x` does. Null is above every number, so it goes right. */
static inline int64_t ordered(double x)
{
    const double no_minus_zero = x + 0.0;
    int64_t bits;
    memcpy(&bits, &no_minus_zero, sizeof bits);
    return isnan(x) ? INT64_MAX : bits < 0 ? bits ^ INT64_MAX : bits;
}

/* A step of a binary search. Compilers would make it a branch, which is mispredicted half the time. */
static inline const int64_t *past_if_below(const int64_t *at, size_t half, int64_t key)
{
#ifdef __x86_64__
    __asm__("cmp %2, -8(%1); cmovl %1, %0" : "+r"(at) : "r"(at + half), "r"(key) : "cc");
    return at;
#else
    return at + (half & -(size_t)(at[half - 1] < key));
#endif
}

static inline int32_t rank_one(Scratch *s, double value, const int64_t *cuts, int size)
{
    const int64_t key = ordered(value), *at = cuts;
    prefetch(cuts + CUTS_AHEAD, size * sizeof *cuts);
    for (size_t left = size + 1, half; (half = left / 2); left -= half) at = past_if_below(at, half, key);
    s->saw_null |= key == INT64_MAX;
    return (int32_t)(at - cuts);
}

/* A column holds 255 of a feature's cuts, from number `first` on. */
static inline int8_t as_byte(int32_t rank, int first)
{
    const int32_t over = rank - first, raised = over > 0 ? over : 0;
    return (int8_t)((raised < 255 ? raised : 255) ^ 0x80);
}

static inline void track(Scratch *s, int column, int8_t least, int8_t greatest)
{
    if (column < TRACKED - 1) s->bounds[column] = least, s->bounds[TRACKED + column] = greatest;
}

static inline uint8_t *label_row(const Machine *m, const Scratch *s, int page)
{
    return s->labels + (size_t)(page & (m->label_rows - 1)) * LANES;
}

static void make_steps(Scratch *s)
{
    for (int side = 0; side < 2 * TRACKED; side += TRACKED) {
        memcpy(s->steps + side, s->bounds + side, 16);
        for (int i = side + 16; i < side + TRACKED; i++) s->steps[i] = s->bounds[i] ^ s->bounds[i - 16];
    }
}

/* In float64 and in tree order, so that the sum has the very bits of LightGBM's. */
__attribute__((noinline)) static void add_leaves(const double *restrict leaves, const uint8_t *restrict labels,
                                                 size_t page_count, size_t count, double *restrict sums)
{
    typedef double Pair __attribute__((vector_size(16), aligned(8), may_alias));
    if (page_count < BATCH) {
        for (size_t p = 0; p < page_count; p++)
            for (size_t i = 0; i < count; i++) sums[i] += leaves[p * SLOTS + labels[p * LANES + i]];
        return;
    }
    /* Loads are the limit, so one load fetches four labels; a gather is slower on most CPUs. The last four may
     * pass `count`, which is safe: spare lanes walk the trees too, and `sums` has a whole block. */
    for (size_t i = 0; i < count; i += 4) {
        Pair *pairs = (Pair *)(sums + i), low = pairs[0], high = pairs[1];
        for (size_t p = 0; p < BATCH; p++) {
            const double *own = leaves + p * SLOTS;
            uint32_t four;
            memcpy(&four, labels + p * LANES + i, sizeof four);
            low += (Pair){own[four & 255], own[four >> 8 & 255]};
            high += (Pair){own[four >> 16 & 255], own[four >> 24]};
        }
        pairs[0] = low, pairs[1] = high;
    }
}

/* The sum below which a candidate is behind the first `limit`, and more than `gap` behind the first. */
static double least_wanted(const double *sums, int count, int limit, double gap)
{
    double best[LANES];
    int held = 0;
    for (int i = 0; i < count; i++) {
        if (held == limit && sums[i] <= best[limit - 1]) continue;
        int place = held < limit ? held++ : limit - 1;
        for (; place && best[place - 1] < sums[i]; place--) best[place] = best[place - 1];
        best[place] = sums[i];
    }
    return fmin(best[limit - 1], best[0] - gap * (1 + 0x1p-40));
}

/* Drop those who are over `slack` short of that, if a quarter at most are left. Returns how many there now are. */
static int drop_candidates(const Machine *m, Scratch *s, double *sums, uint8_t *origins, int count, int limit,
                           double slack)
{
    const double least = least_wanted(sums, count, limit, m->gap) - slack;
    uint8_t kept[LANES];
    int left = 0;
    for (int i = 0; i < count; i++) kept[left] = i, left += sums[i] >= least;
    if (left > count / 4) return count;
    for (int i = 0; i < left; i++) sums[i] = sums[kept[i]], origins[i] = origins[kept[i]];
    for (int column = 0; column < m->column_count; column++) {
        if (column < TRACKED && s->bounds[column] == s->bounds[TRACKED + column]) continue;
        int8_t *bytes = s->columns + column * s->stride, low = INT8_MAX, high = INT8_MIN;
        for (int i = 0; i < left; i++) {
            const int8_t byte = bytes[i] = bytes[kept[i]];
            low = byte < low ? byte : low, high = byte > high ? byte : high;
        }
        track(s, column, low, high);
    }
    make_steps(s);
    return left;
}

#define NAME(name) name##_scalar
#define TARGET
#define STEP 1
#include "lanes.h"
#undef NAME
#undef STEP
#define STEP 8

#define NAME(name) name##_portable
#define LABEL "portable"
#define WIDTH 16
#define PRUNE prune_portable
#define ADD_UNITS add_units_portable
#define ARRANGE NULL
#include "lanes.h"
#include "walk.h"

/* The AVX-512 path's source and width in portable instructions, so that any machine can test it. */
#define NAME(name) name##_emulated
#define LABEL "avx512-emulated"
#define TARGET
#define WIDTH 64
#define PRUNE prune_portable
#define ADD_UNITS add_units_portable
#define ARRANGE NULL
#define run_emulated run_portable
#include "walk.h"

#ifdef __x86_64__
#define NAME(name) name##_avx2
#define LABEL "avx2"
#define TARGET __attribute__((target("avx2,bmi,bmi2")))
#define WIDTH 32
#define PRUNE prune_avx2
#define ADD_UNITS add_units_avx2
#define ARRANGE arrange_avx2
#define MOVE(labels, before, to, column, threshold) \
    (Bytes) _mm256_blendv_epi8((__m256i)(labels), (__m256i)(to), \
                               _mm256_and_si256(_mm256_cmpgt_epi8((__m256i)(labels), (__m256i)(before)), \
                                                _mm256_cmpgt_epi8((__m256i)(column), (__m256i)(threshold))))
#include "lanes.h"
#include "walk.h"

#define NAME(name) name##_avx512
#define LABEL "avx512"
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,bmi,bmi2")))
#define WIDTH 64
#define PRUNE prune_avx512
#define ADD_UNITS add_units_avx512
#define ARRANGE NULL
#define MOVE(labels, before, to, column, threshold) \
    (Bytes) _mm512_mask_mov_epi8( \
        (__m512i)(labels), \
        _mm512_mask_cmpgt_epi8_mask(_mm512_cmpgt_epi8_mask((__m512i)(column), (__m512i)(threshold)), \
                                    (__m512i)(labels), (__m512i)(before)), \
        (__m512i)(to))
#include "lanes.h"
#include "walk.h"
#endif

int machine_paths(const Path *paths[4])
{
    int count = 0;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        paths[count++] = &path_avx512;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2")) paths[count++] = &path_avx2;
#endif
    paths[count++] = &path_portable;
    paths[count++] = &path_emulated;
    return count;
}

/* Lay the arrays out from `base` on, and return the bytes used. */
static size_t lay_out(const Machine *m, Scratch *s, uintptr_t base)
{
    const size_t instances = m->instance_count;
    size_t used = (sizeof *s + WIDEST - 1) / WIDEST * WIDEST;
#define TAKE(field, count) \
    s->field = (void *)(base + used); \
    used += ((count) * sizeof *s->field + WIDEST - 1) / WIDEST * WIDEST
    TAKE(scalars, (size_t)m->scalar_count);
    TAKE(registers, (size_t)m->register_count * LANES);
    TAKE(columns, (size_t)m->column_count * LANES);
    TAKE(labels, (size_t)m->label_rows * LANES);
    TAKE(scores, instances);
    TAKE(allowed, instances);
    TAKE(selected, instances);
    TAKE(sorted, instances);
    TAKE(spare, instances);
#undef TAKE
    return used;
}

size_t machine_scratch_size(const Machine *m)
{
    Scratch sizing;
    return lay_out(m, &sizing, 0);
}

Scratch *machine_scratch(const Machine *m, void *memory)
{
    Scratch *s = memory;
    lay_out(m, s, (uintptr_t)s);
    memcpy(s->scalars, m->scalars, m->scalar_count * sizeof(double));
    memset(s->columns, 0, (size_t)m->column_count * LANES);
    memset(s->bounds, INT8_MIN, TRACKED);
    memset(s->bounds + TRACKED, INT8_MAX, TRACKED);
    return s;
}

void machine_compute(const Machine *m, Scratch *s, int start, int end) { run_scalar(m, s, start, end, NULL, 1); }

static void apply_rule(const Machine *m, const Path *path, Scratch *s, const Rule *rule)
{
    if (rule->start == rule->end) {
        if (s->scalars[rule->result] != 1)
            for (int i = rule->first; i < rule->last; i++) s->allowed[m->members[i]] = 0;
        return;
    }
    const double *holds = s->registers + (size_t)rule->result * LANES;
    for (int i = rule->first; i < rule->last;) {
        int32_t block[LANES];
        int count = 0;
        for (; i < rule->last && count < LANES; i++) {
            block[count] = m->members[i];
            count += s->allowed[m->members[i]];
        }
        if (count) path->run(m, s, rule->start, rule->end, block, count);
        for (int j = 0; j < count; j++) s->allowed[block[j]] = holds[j] == 1;
    }
}

int machine_select(const Machine *m, const Path *path, Scratch *s, int request)
{
    for (int r = 0; r < m->rule_count; r++)
        if (!(m->rules[r].when & ~request)) apply_rule(m, path, s, m->rules + r);
    int count = 0;
    for (int i = 0; i < m->instance_count; i++) {
        s->selected[count] = m->declared[i];
        count += s->allowed[m->declared[i]];
    }
    return count;
}

void machine_score(const Machine *m, const Path *path, Scratch *s, const int32_t *instances, size_t count,
                   size_t limit, double *scores)
{
    for (size_t done = 0; done < count; done += path->block) {
        const int some = count - done < (size_t)path->block ? (int)(count - done) : path->block;
        s->stride = (size_t)(some + path->width - 1) / path->width * path->width;
        prefetch(s->columns, m->column_count * s->stride);
        prefetch(m->cuts, CUTS_AHEAD * sizeof *m->cuts);
        path->run(m, s, m->problem_end, m->features_end, instances + done, some);
        make_steps(s);
        prefetch(m->pages, 2 * BATCH * sizeof(Page)), prefetch(m->leaves, 2 * BATCH * SLOTS * sizeof *m->leaves);
        path->walk(m, s, some, limit < (size_t)some ? (int)limit : some, scores + done);
    }
}

const Scored *machine_sort(Scratch *s, int *scored)
{
    Scored *from = s->sorted, *to = s->spare;
    int count = 0;
    for (int i = 0; i < *scored; i++) {
        from[count] = (Scored){s->scores[i], s->selected[i]};
        count += s->scores[i] != -INFINITY;
    }
    *scored = count;
    for (int run = 1; run < count; run *= 2) {
        for (int start = 0; start < count; start += 2 * run) {
            const int middle = start + run < count ? start + run : count;
            const int end = middle + run < count ? middle + run : count;
            int a = start, b = middle, out = start;
            while (a < middle && b < end) {
                const int second = from[b].score > from[a].score;
                to[out++] = from[second ? b : a];
                b += second;
                a += !second;
            }
            while (a < middle) to[out++] = from[a++];
            while (b < end) to[out++] = from[b++];
        }
        Scored *merged = to;
        to = from;
        from = merged;
    }
    return from;
}
