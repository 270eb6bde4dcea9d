/* Convolution wgrad for one CPU core: fp32, channels-last. The sums over TILE_K pixels at a time are added to a
   zeroed dw. `table` has room for a pointer for each tap and each of those pixels. */
#include "window.h"

/* Sums of outer products: TILE_M taps and channels by TILE_N filters, with vectors along the filters. */
static inline void outer_wgrad(const float *source, const float *dy, float *dw, const float *zeros,
                               void *table, CONV_PARAMETERS) {
    const Conv p = CONV;
    const float *(*reads)[TILE_K] = table;
    const int64_t length = (int64_t)p.taps * cg, k = groups * kg;
    for (int64_t top = 0, pixels = (int64_t)n * do_ * ho * wo; top < pixels; top += TILE_K) {
        int count = least(TILE_K, pixels - top);
        for (int i = 0; i < count; i++) window(&p, source, zeros, top + i, &reads[0][i], TILE_K);
        for (int64_t g = 0; g < groups; g++)
            for (int64_t start = g * kg; start < (g + 1) * kg; start += TILE_N) {
                int width = least(TILE_N, (g + 1) * kg - start);
                float panel[TILE_K][TILE_N], tile[TILE_M][TILE_N];
                for (int i = 0; i < count; i++)
                    for (int j = 0; j < TILE_N; j++) panel[i][j] = j < width ? dy[(top + i) * k + start + j] : 0;
                for (int first = 0; first < length; first += TILE_M) {
                    int height = least(TILE_M, length - first), tap[TILE_M], channel[TILE_M];
                    for (int m = 0; m < TILE_M; m++) {
                        int column = first + least(m, height - 1);
                        tap[m] = column / cg, channel[m] = g * cg + column % cg;
                    }
                    Vector sums[TILE_M][VECTORS] = {0};
                    for (int i = 0; i < count; i++)
                        UNROLLED for (int m = 0; m < TILE_M; m++)
                            UNROLLED for (int v = 0; v < VECTORS; v++)
                                sums[m][v] += reads[tap[m]][i][channel[m]] * ((const Vector *)panel[i])[v];
                    UNROLLED for (int m = 0; m < TILE_M; m++)
                        UNROLLED for (int v = 0; v < VECTORS; v++) ((Vector *)tile[m])[v] = sums[m][v];
                    for (int j = 0; j < width; j++)
                        for (int m = 0; m < height; m++) dw[(start + j) * length + first + m] += tile[m][j];
                }
            }
    }
}

/* Depthwise, with at least TILE_N channels: TILE_M taps by TILE_N channels. */
static inline void depthwise_wgrad(const float *source, const float *dy, float *dw, const float *zeros,
                                   void *table, CONV_PARAMETERS) {
    const Conv p = CONV;
    const float *(*reads)[TILE_K] = table;
    for (int64_t top = 0, pixels = (int64_t)n * do_ * ho * wo; top < pixels; top += TILE_K) {
        int count = least(TILE_K, pixels - top);
        for (int i = 0; i < count; i++) window(&p, source, zeros, top + i, &reads[0][i], TILE_K);
        for (int64_t next = 0; next < groups; next += TILE_N)
            for (int first = 0; first < p.taps; first += TILE_M) {
                int64_t start = least(next, groups - TILE_N);
                Vector sums[TILE_M][VECTORS] = {0};
                for (int i = 0; i < count; i++)
                    UNROLLED for (int m = 0; m < TILE_M; m++) {
                        const Vector *a = (const Vector *)(reads[least(first + m, p.taps - 1)][i] + start);
                        const Vector *b = (const Vector *)(dy + (top + i) * groups + start);
                        UNROLLED for (int v = 0; v < VECTORS; v++) sums[m][v] += a[v] * b[v];
                    }
                float tile[TILE_M][TILE_N];
                memcpy(tile, sums, sizeof tile);
                for (int64_t j = next - start; j < TILE_N; j++) /* the last tile overlaps the one before */
                    for (int m = 0; m < TILE_M && first + m < p.taps; m++)
                        dw[(start + j) * p.taps + first + m] += tile[m][j];
            }
    }
}
