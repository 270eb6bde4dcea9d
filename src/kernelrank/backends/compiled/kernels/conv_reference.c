/* Fwd and wgrad from their definitions, in double precision. They share no index arithmetic with the ranked kernels. */
#include <stdlib.h>

#include "conv.h"

/* The pixel of x that a tap reads for an output pixel, or -1. */
static inline int64_t read_by(int64_t pixel, int tap, CONV_PARAMETERS) {
    int64_t d = pixel / wo / ho % do_ * stride_d + tap / x / y * dilation_d - pad_d;
    int64_t h = pixel / wo % ho * stride_h + tap / x % y * dilation_h - pad_h;
    int64_t v = pixel % wo * stride_w + tap % x * dilation_w - pad_w;
    if (d < 0 || d >= di || h < 0 || h >= hi || v < 0 || v >= wi) return -1;
    return ((pixel / wo / ho / do_ * di + d) * hi + h) * wi + v;
}

#define CONV_ARGUMENTS                                                                                    \
    n, groups, cg, kg, di, hi, wi, do_, ho, wo, z, y, x, stride_d, stride_h, stride_w, pad_d, pad_h, pad_w, \
        dilation_d, dilation_h, dilation_w

static inline void fwd_reference(const float *source, const float *w, float *expected, CONV_PARAMETERS) {
    const int64_t k = groups * kg, taps = z * y * x;
    double *sums = malloc(k * sizeof *sums);
    if (!sums) abort();
    for (int64_t pixel = 0; pixel < (int64_t)n * do_ * ho * wo; pixel++) {
        memset(sums, 0, k * sizeof *sums);
        for (int tap = 0; tap < taps; tap++) {
            int64_t at = read_by(pixel, tap, CONV_ARGUMENTS);
            for (int64_t g = 0; at >= 0 && g < groups; g++)
                for (int64_t out = g * kg; out < (g + 1) * kg; out++)
                    for (int i = 0; i < cg; i++)
                        sums[out] += (double)source[(at * groups + g) * cg + i] * w[(out * taps + tap) * cg + i];
        }
        for (int64_t out = 0; out < k; out++) *expected++ = sums[out];
    }
    free(sums);
}

static inline void wgrad_reference(const float *source, const float *dy, float *expected, CONV_PARAMETERS) {
    const int64_t k = groups * kg, taps = z * y * x;
    double *sums = calloc(k * taps * cg, sizeof *sums);
    if (!sums) abort();
    for (int64_t pixel = 0; pixel < (int64_t)n * do_ * ho * wo; pixel++, dy += k)
        for (int tap = 0; tap < taps; tap++) {
            int64_t at = read_by(pixel, tap, CONV_ARGUMENTS);
            for (int64_t g = 0; at >= 0 && g < groups; g++)
                for (int64_t out = g * kg; out < (g + 1) * kg; out++)
                    for (int i = 0; i < cg; i++)
                        sums[(out * taps + tap) * cg + i] += (double)dy[out] * source[(at * groups + g) * cg + i];
        }
    for (int64_t i = 0; i < k * taps * cg; i++) expected[i] = sums[i];
    free(sums);
}
