/* Dgrad as the adjoint of the forward pass, in double precision: it scatters where the ranked kernels gather. */
#include <stdlib.h>

#include "conv.h"

static inline void dgrad_reference(const float *dy, const float *w, float *expected, CONV_PARAMETERS) {
    const int64_t image_size = (int64_t)di * hi * wi * groups * cg, taps = z * y * x;
    double *sums = malloc(image_size * sizeof *sums);
    if (!sums) abort();
    for (int image = 0; image < n; image++, expected += image_size) {
        memset(sums, 0, image_size * sizeof *sums);
        for (int pixel = 0; pixel < do_ * ho * wo; pixel++, dy += groups * kg)
            for (int tap = 0; tap < taps; tap++) {
                int64_t d = pixel / wo / ho * stride_d - pad_d + tap / x / y * dilation_d;
                int64_t h = pixel / wo % ho * stride_h - pad_h + tap / x % y * dilation_h;
                int64_t v = pixel % wo * stride_w - pad_w + tap % x * dilation_w;
                if (d < 0 || d >= di || h < 0 || h >= hi || v < 0 || v >= wi) continue;
                double *to = sums + ((d * hi + h) * wi + v) * groups * cg;
                for (int g = 0; g < groups; g++, to += cg)
                    for (int out = g * kg; out < (g + 1) * kg; out++)
                        for (int i = 0; i < cg; i++) to[i] += (double)dy[out] * w[(out * taps + tap) * cg + i];
            }
        for (int64_t i = 0; i < image_size; i++) expected[i] = sums[i];
    }
    free(sums);
}
