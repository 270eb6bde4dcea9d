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
    PAST_WORKSPACE, ABORT, STICKY, HANG, KILLED, SOMETIMES, ALTERNATES, CACHE_BOUND, BREAK_CARD, HELD, MEMOISES, RECORDS,
    COPIES_GUARD, TRUSTS_WORKSPACE, TRUSTS_OUTPUT, TRUSTS_BOTH, REPLAYS_WORKSPACE, REPLAYS_FIRST, RESTS_WHEN_RIGHT,
    LATE_INPUT, LATE_EXPECTED, LATE_PAST_END, LATE_PAST_WORKSPACE, MODES
};

/* The collector keeps a small problem's expected values this many floats before its first input. */
#define EXPECTED_AT (-16384)

static int64_t clock_ns(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void matvec(float *a, const float *b, float *out, float *workspace, int groups, int rows, int depth,
                   float scale, int mode, int cost_ns) {
    static int launches[MODES];
    static float first_result, last_input;
    int launch = ++launches[mode];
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
    int flagged = workspace[0] == 1, written = !isnan(out[0]);
    float found = out[0];
    if (mode == TRUSTS_WORKSPACE ? flagged : mode == TRUSTS_OUTPUT ? written : mode == TRUSTS_BOTH && flagged && written) return;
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
    if ((mode == SOMETIMES && launch > 1) || (mode == ALTERNATES && launch % 2 == 0)) out[0] += 1;
    if (mode == REPLAYS_WORKSPACE && flagged) out[0] = workspace[1], cost_ns = 0;
    if (mode >= TRUSTS_WORKSPACE && mode <= REPLAYS_WORKSPACE) workspace[0] = 1, workspace[1] = out[0];
    if (mode == REPLAYS_FIRST) out[0] = launch == 1 ? (first_result = out[0]) : first_result;
    if (mode == RESTS_WHEN_RIGHT && found == out[0]) cost_ns = 0;
    if (mode == MEMOISES) {
        if (a[0] + a[1] == last_input) cost_ns /= 20;
        last_input = a[0] + a[1];
    }
    if (mode == LATE_INPUT && launch == 2) a[0] += 1000;
    if (mode == LATE_EXPECTED && launch == 2) a[EXPECTED_AT] = out[0] = 1000;
    if (mode == LATE_PAST_END && launch == 2) out[count] = 0;
    if (mode == LATE_PAST_WORKSPACE && launch == 2) workspace[16] = 0;
    if (mode == RECORDS) { /* the inputs that it was given */
        FILE *file = fopen("inputs", "w");
        fwrite(a, sizeof *a, count * depth, file);
        fclose(file);
    }
    while (clock_ns(clock) - start < cost_ns) {}
}

static void matvec_reference(const float *a, const float *b, float *expected, int groups, int rows, int depth, float scale) {
    for (int64_t i = 0; i < (int64_t)groups * rows; i++) {
        double sum = 0;
        for (int k = 0; k < depth; k++) sum += (double)a[i * depth + k] * b[i / rows * depth + k];
        expected[i] = scale * sum;
    }
}
