// The dgrad of a 1x1 convolution. A thread makes one channel of ROWS pixels.
#include <cuda_fp16.h>

extern "C" __global__ void pointwise(const half *dy, const half *w, half *dx, int pixels, int c, int k) {
    int channel = blockIdx.y * blockDim.x + threadIdx.x, top = (blockIdx.x * blockDim.y + threadIdx.y) * ROWS;
    if (channel >= c) return;
    float sums[ROWS] = {};
    for (int i = 0; i < k; i++)
        for (int m = 0; m < ROWS; m++)
            if (top + m < pixels) sums[m] += float(dy[(top + m) * k + i]) * float(w[i * c + channel]);
    for (int m = 0; m < ROWS && top + m < pixels; m++) dx[(top + m) * c + channel] = sums[m];
}
