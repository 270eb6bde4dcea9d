/* What the CPU convolutions share: their arguments, and vectors as wide as the processor's. */
#include <stdint.h>
#include <string.h>

#define CONV_PARAMETERS                                                                                   \
    int n, int groups, int cg, int kg, int di, int hi, int wi, int do_, int ho, int wo, int z, int y, int x, \
        int stride_d, int stride_h, int stride_w, int pad_d, int pad_h, int pad_w, int dilation_d,          \
        int dilation_h, int dilation_w

/* Axes run depth, height, width. */
typedef struct {
    int n, groups, cg, kg, in[3], out[3], filter[3], stride[3], pad[3], dilation[3], taps;
} Conv;

#define CONV                                                                                               \
    {n, groups, cg, kg, {di, hi, wi}, {do_, ho, wo}, {z, y, x}, {stride_d, stride_h, stride_w},            \
     {pad_d, pad_h, pad_w}, {dilation_d, dilation_h, dilation_w}, z * y * x}

#if defined(__AVX512F__) && TILE_N % 16 == 0
#define LANES 16
#elif defined(__AVX__) && TILE_N % 8 == 0
#define LANES 8
#else
#define LANES 4
#endif
#define VECTORS (TILE_N / LANES)
#define UNROLLED _Pragma("GCC unroll 16")

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float Eight __attribute__((vector_size(32), aligned(4), may_alias));
