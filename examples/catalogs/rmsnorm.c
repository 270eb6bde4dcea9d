#include <math.h>
#include <stdint.h>

/* The nearest OCP E4M3 value, saturating at 448. */
static inline uint8_t to_fp8(float value) {
    float magnitude = fminf(fabsf(value), 448);
    int exponent = ilogbf(fmaxf(magnitude, 0x1p-6f));
    return (value < 0) << 7 | (((exponent + 6) << 3) + (int)rintf(ldexpf(magnitude, 3 - exponent)));
}

/* A row of y times its scale is that row of x, normalised and weighted. LANES partial sums run side by side. */
void rmsnorm(const float *x, const float *weight, uint8_t *y, float *scales, int rows, int columns) {
    for (int64_t row = 0; row < rows; row++, x += columns, y += columns) {
        float sums[LANES] = {0}, sum = 0, peak = 1e-12f;
        for (int i = 0; i < columns; i += LANES)
            for (int j = 0; j < LANES; j++) sums[j] += x[i + j] * x[i + j];
        for (int j = 0; j < LANES; j++) sum += sums[j];
        for (int i = 0; i < columns; i++) peak = fmaxf(peak, fabsf(x[i] * weight[i]));
        scales[row] = peak / 448 / sqrtf(sum / columns + 1e-6f);
        for (int i = 0; i < columns; i++) y[i] = to_fp8(x[i] * weight[i] * (448 / peak));
    }
}
