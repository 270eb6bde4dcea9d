/* Forward convolution for one CPU core: fp32, channels-last. TILE_M pixels by TILE_N filters stay in registers. */
#include "window.h"

/* Fill `reads` and `out` for the tile that starts at pixel `top`. A short tile repeats the last pixel. */
static inline void start_tile(const Conv *p, const float *source, const float *zeros, float *target, int64_t top,
                              int64_t pixels, const float *reads[][TILE_M], float **out) {
    for (int m = 0; m < TILE_M; m++) {
        int64_t pixel = least(top + m, pixels - 1);
        window(p, source, zeros, pixel, &reads[0][m], TILE_M);
        out[m] = target + pixel * p->groups * p->kg;
    }
}

/* The filters as [group][tile of filters][tap and channel][TILE_N], padded with zeros. */
static inline void pack_filters(const float *w, float *packed, int groups, int kg, int length) {
    for (int64_t g = 0; g < groups; g++)
        for (int start = 0; start < kg; start += TILE_N)
            for (int i = 0; i < length; i++)
                for (int out = start; out < start + TILE_N; out++)
                    *packed++ = out < kg ? w[(g * kg + out) * length + i] : 0;
}

#if TILE_N % 4 == 0
/* Sums of outer products, with vectors along the filters, which come from `pack_filters`. */
static inline void outer_fwd(const float *source, const float *w, float *target, const float *zeros, CONV_PARAMETERS) {
    const Conv p = CONV;
    const float *reads[p.taps][TILE_M];
    float *out[TILE_M];
    for (int64_t top = 0, pixels = (int64_t)n * do_ * ho * wo; top < pixels; top += TILE_M) {
        start_tile(&p, source, zeros, target, top, pixels, reads, out);
        const Vector *b = (const Vector *)w;
        for (int64_t g = 0; g < groups; g++)
            for (int start = 0; start < kg; start += TILE_N) {
                Vector sums[TILE_M][VECTORS] = {0};
                for (int tap = 0; tap < p.taps; tap++)
                    for (int64_t i = g * cg; i < (g + 1) * cg; i++, b += VECTORS)
                        UNROLLED for (int m = 0; m < TILE_M; m++)
                            UNROLLED for (int v = 0; v < VECTORS; v++) sums[m][v] += reads[tap][m][i] * b[v];
                UNROLLED for (int m = 0; m < TILE_M; m++) {
                    float row[TILE_N];
                    UNROLLED for (int v = 0; v < VECTORS; v++) ((Vector *)row)[v] = sums[m][v];
                    if (start + TILE_N <= kg) memcpy(out[m] + g * kg + start, row, sizeof row);
                    else memcpy(out[m] + g * kg + start, row, 4 * (kg - start));
                }
            }
    }
}

/* Depthwise, with filters as [tap][channel] and at least TILE_N channels. */
static inline void depthwise_fwd(const float *source, const float *w, float *target, const float *zeros,
                                 CONV_PARAMETERS) {
    const Conv p = CONV;
    const float *reads[p.taps][TILE_M];
    float *out[TILE_M];
    for (int64_t top = 0, pixels = (int64_t)n * do_ * ho * wo; top < pixels; top += TILE_M) {
        start_tile(&p, source, zeros, target, top, pixels, reads, out);
        for (int next = 0; next < groups; next += TILE_N) {
            int start = least(next, groups - TILE_N);
            Vector sums[TILE_M][VECTORS] = {0};
            for (int64_t tap = 0; tap < p.taps; tap++) {
                const Vector *b = (const Vector *)(w + tap * groups + start);
                UNROLLED for (int m = 0; m < TILE_M; m++)
                    UNROLLED for (int v = 0; v < VECTORS; v++)
                        sums[m][v] += ((const Vector *)(reads[tap][m] + start))[v] * b[v];
            }
            UNROLLED for (int m = 0; m < TILE_M; m++)
                UNROLLED for (int v = 0; v < VECTORS; v++) ((Vector *)(out[m] + start))[v] = sums[m][v];
        }
    }
}
#endif

/* Dot products, with vectors along a group's channels, which 8 divides. It reads the filters where they lie. */
static inline void inner_fwd(const float *source, const float *w, float *target, const float *zeros, CONV_PARAMETERS) {
    const Conv p = CONV;
    const int64_t length = (int64_t)p.taps * cg;
    const float *reads[p.taps][TILE_M];
    float *out[TILE_M];
    for (int64_t top = 0, pixels = (int64_t)n * do_ * ho * wo; top < pixels; top += TILE_M) {
        start_tile(&p, source, zeros, target, top, pixels, reads, out);
        for (int64_t g = 0; g < groups; g++)
            for (int next = 0; next < kg; next += TILE_N) {
                int64_t start = g * kg + least(next, kg - TILE_N);
                const float *b = w + start * length;
                Eight sums[TILE_M][TILE_N] = {0};
                for (int tap = 0; tap < p.taps; tap++)
                    for (int64_t i = g * cg; i < (g + 1) * cg; i += 8, b += 8)
                        UNROLLED for (int m = 0; m < TILE_M; m++)
                            UNROLLED for (int j = 0; j < TILE_N; j++)
                                sums[m][j] += *(const Eight *)(reads[tap][m] + i) * *(const Eight *)(b + j * length);
                UNROLLED for (int m = 0; m < TILE_M; m++)
                    UNROLLED for (int j = 0; j < TILE_N; j++) {
                        float sum = 0;
                        UNROLLED for (int lane = 0; lane < 8; lane++) sum += sums[m][j][lane];
                        out[m][start + j] = sum;
                    }
            }
    }
}
