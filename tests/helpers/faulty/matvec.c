/* out[g][i] = sum of a[g][i][k] * b[g][k], in every way that a kernel can go wrong. helpers/faults.py numbers the modes. */
#include <math.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum {
    GOOD, REVERSED, ATOMIC, DROP_TAIL, FIRST_GROUP, BAD_ROW, ONE_NAN, FLUSH_TINY, NOTHING, PAST_END, INTO_INPUT,
    PAST_WORKSPACE, ABORT, STICKY, HANG, KILLED, SOMETIMES, DRIFTING, CACHE_BOUND, BREAK_CARD, HELD, NOISY, RECORDS,
    COPIES_GUARD,
};

static int64_t clock_ns(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static int64_t now_ns(void) { return clock_ns(CLOCK_MONOTONIC); }

static void matvec(float *a, const float *b, float *out, float *workspace, int groups, int rows, int depth,
                   float scale, int mode, int cost_ns) {
    static int drifting_launches, launches_of_sometimes;
    /* A long kernel spends its cost on the core, or losing the core would make it look quick. That clock is slow to read. */
    clockid_t clock = cost_ns < 10000 ? CLOCK_MONOTONIC : CLOCK_THREAD_CPUTIME_ID;
    int64_t start = clock_ns(clock), count = (int64_t)groups * rows;
    if (mode == ABORT) abort();
    if (mode == STICKY) *(volatile int *)8 = 1;
    if (mode == KILLED) raise(SIGKILL);
    while (mode == HANG) sleep(1);
    if (mode == HELD && !access("hold", F_OK)) { /* until the test removes that file */
        FILE *held = fopen("held", "a");
        fputc('.', held), fclose(held);
        while (!access("hold", F_OK)) usleep(20000);
        start = clock_ns(clock);
    }
    if (mode == CACHE_BOUND) { /* each read waits for the last, and lands on another line of `a` */
        uint32_t at = 0, lines = count * depth / 16;
        for (uint32_t i = 0; i < lines; i++) at = (at * 1664525 + 1013904223 + (a[at * 16] > 100)) % lines;
        *(volatile float *)workspace = at;
    }
    for (int64_t i = 0; i < count && mode != NOTHING; i++) {
        float sum = 0;
        for (int j = 0; j < depth - (mode == DROP_TAIL) && scale != 0; j++) {
            int k = mode == REVERSED ? depth - 1 - j : j;
            float term = scale * a[i * depth + k] * b[i / rows * depth + k];
            if (mode == ATOMIC && k % 2) out[i] += term;
            else sum += term;
        }
        if (mode == FIRST_GROUP && i >= rows) sum = 0;
        if (mode == BAD_ROW && i == count / 2) sum *= 1.05f;
        if (mode == ONE_NAN && i == count - 1) sum = NAN;
        if (mode == FLUSH_TINY && fabsf(sum) < 1e-3f) sum = 0;
        out[i] = mode == ATOMIC ? out[i] + sum : sum;
    }
    if (mode == PAST_END) out[count] = 0;
    if (mode == COPIES_GUARD) out[count] = a[count * depth];
    if (mode == INTO_INPUT) a[0] += 1000;
    if (mode == PAST_WORKSPACE) workspace[16] = 0;
    if (mode == SOMETIMES && launches_of_sometimes++) out[0] += 1;
    if (mode == NOISY) { /* 2% of noise, from a sequence of its own in each process */
        static unsigned state;
        state = state ?: getpid();
        cost_ns *= 1 + 0.07 * (rand_r(&state) / (double)RAND_MAX - 0.5);
    }
    if (mode == RECORDS) { /* the inputs that it was given */
        FILE *file = fopen("inputs", "w");
        fwrite(a, sizeof *a, count * depth, file);
        fclose(file);
    }
    if (mode == DRIFTING) cost_ns *= 1 + 0.15 * fmin(drifting_launches++ / 40.0, 1);
    while (clock_ns(clock) - start < cost_ns) {}
}

static void matvec_reference(const float *a, const float *b, float *expected, int groups, int rows, int depth, float scale) {
    for (int64_t i = 0; i < (int64_t)groups * rows; i++) {
        double sum = 0;
        for (int k = 0; k < depth; k++) sum += (double)a[i * depth + k] * b[i / rows * depth + k];
        expected[i] = scale * sum;
    }
}
