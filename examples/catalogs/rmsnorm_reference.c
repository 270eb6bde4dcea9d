#include <math.h>
#include <stdint.h>

/* It leaves y unrounded: the check does the rounding to fp8. */
void rmsnorm_reference(const float *x, const float *weight, float *y, float *scales, int rows, int columns) {
    for (int64_t row = 0; row < rows; row++, x += columns, y += columns) {
        double sum = 0, peak = 1e-12;
        for (int i = 0; i < columns; i++) sum += (double)x[i] * x[i], peak = fmax(peak, fabs(x[i] * weight[i]));
        scales[row] = peak / 448 / sqrt(sum / columns + 1e-6);
        for (int i = 0; i < columns; i++) y[i] = x[i] * weight[i] * 448.0 / peak;
    }
}
