/* Batched GEMM for one CPU core, on column-major fp32 matrices. TILE_M by TILE_N of c stays in registers.
   An operand's `row` and `column` are the strides of the matrix after any transpose. */
#include <stdint.h>

#define GEMM_PARAMETERS                                                                                   \
    int batch, int m, int n, int k, int64_t a_item, int64_t a_row, int64_t a_column, int64_t b_item, int64_t b_row, \
        int64_t b_column

#if defined(__AVX512F__) && TILE_M % 16 == 0
#define LANES 16
#else
#define LANES 8
#endif
#define UNROLLED _Pragma("GCC unroll 16")
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#if TILE_M % 8 == 0
/* Sums of outer products, with vectors along m. TILE_M by TILE_K of a is copied to a panel and used for all of n. */
static inline void outer_gemm(const float *a, const float *b, float *c, GEMM_PARAMETERS) {
    for (int item = 0; item < batch; item++, a += a_item, b += b_item, c += (int64_t)m * n)
        for (int64_t first = 0; first < k; first += TILE_K)
            for (int64_t top = 0; top < m; top += TILE_M) {
                int depth = k - first < TILE_K ? k - first : TILE_K, height = m - top < TILE_M ? m - top : TILE_M;
                float panel[TILE_K][TILE_M], tile[TILE_N][TILE_M];
                for (int p = 0; p < depth; p++)
                    for (int i = 0; i < TILE_M; i++)
                        panel[p][i] = i < height ? a[(top + i) * a_row + (first + p) * a_column] : 0;
                for (int64_t left = 0; left < n; left += TILE_N) {
                    const float *columns[TILE_N];
                    for (int j = 0; j < TILE_N; j++)
                        columns[j] = b + first * b_row + (left + j < n ? left + j : left) * b_column;
                    Vector sums[TILE_N][TILE_M / LANES] = {0};
                    for (int p = 0; p < depth; p++)
                        UNROLLED for (int j = 0; j < TILE_N; j++)
                            UNROLLED for (int v = 0; v < TILE_M / LANES; v++)
                                sums[j][v] += columns[j][p * b_row] * ((const Vector *)panel[p])[v];
                    UNROLLED for (int j = 0; j < TILE_N; j++)
                        UNROLLED for (int v = 0; v < TILE_M / LANES; v++) ((Vector *)tile[j])[v] = sums[j][v];
                    for (int j = 0; j < TILE_N && left + j < n; j++) {
                        float *out = c + (left + j) * m + top;
                        for (int i = 0; i < height; i++) out[i] = first ? out[i] + tile[j][i] : tile[j][i];
                    }
                }
            }
}
#else
/* Dot products, for TN, where both operands run along k. m and n are at least their tiles. */
static inline void inner_gemm(const float *a, const float *b, float *c, GEMM_PARAMETERS) {
    for (int item = 0; item < batch; item++, a += a_item, b += b_item, c += (int64_t)m * n)
        for (int64_t next_m = 0; next_m < m; next_m += TILE_M)
            for (int64_t next_n = 0; next_n < n; next_n += TILE_N) {
                int64_t top = next_m + TILE_M <= m ? next_m : m - TILE_M;
                int64_t left = next_n + TILE_N <= n ? next_n : n - TILE_N;
                const float *rows = a + top * a_row, *columns = b + left * b_column;
                Vector sums[TILE_M][TILE_N] = {0};
                for (int p = 0; p + LANES <= k; p += LANES)
                    UNROLLED for (int i = 0; i < TILE_M; i++)
                        UNROLLED for (int j = 0; j < TILE_N; j++)
                            sums[i][j] += *(const Vector *)(rows + i * a_row + p) *
                                          *(const Vector *)(columns + j * b_column + p);
                UNROLLED for (int i = 0; i < TILE_M; i++)
                    UNROLLED for (int j = 0; j < TILE_N; j++) {
                        float sum = 0;
                        UNROLLED for (int lane = 0; lane < LANES; lane++) sum += sums[i][j][lane];
                        for (int p = k - k % LANES; p < k; p++) sum += rows[i * a_row + p] * columns[j * b_column + p];
                        c[(left + j) * m + top + i] = sum;
                    }
            }
}
#endif
