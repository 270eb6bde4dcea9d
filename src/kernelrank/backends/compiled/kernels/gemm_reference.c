/* GEMM from its definition, in double precision. It takes BLAS's own arguments, where the ranked kernels take strides. */
#include <stdint.h>

static inline void gemm_reference(const float *a, const float *b, float *expected, int batch, int64_t m, int64_t n,
                                  int64_t k, int trans_a, int trans_b, int64_t lda, int64_t ldb) {
    for (int item = 0; item < batch; item++, a += lda * (trans_a ? m : k), b += ldb * (trans_b ? k : n))
        for (int64_t j = 0; j < n; j++)
            for (int64_t i = 0; i < m; i++) {
                double sum = 0;
                for (int64_t p = 0; p < k; p++)
                    sum += (double)a[trans_a ? i * lda + p : p * lda + i] * b[trans_b ? p * ldb + j : j * ldb + p];
                *expected++ = sum;
            }
}
