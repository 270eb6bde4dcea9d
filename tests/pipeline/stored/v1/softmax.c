#include <math.h>
#include <stdint.h>

/* Softmax of each row. LANES partial results run side by side; KEEP stores the exponentials for the last pass. */
void softmax(const float *x, float *y, int rows, int columns) {
    for (int64_t row = 0; row < rows; row++, x += columns, y += columns) {
        float peaks[LANES], peak = -INFINITY, sum = 0;
        for (int j = 0; j < LANES; j++) peaks[j] = x[j];
        for (int i = LANES; i < columns; i += LANES)
            for (int j = 0; j < LANES; j++) peaks[j] = x[i + j] > peaks[j] ? x[i + j] : peaks[j];
        for (int j = 0; j < LANES; j++) peak = fmaxf(peak, peaks[j]);
        for (int i = 0; i < columns; i++) sum += KEEP ? (y[i] = expf(x[i] - peak)) : expf(x[i] - peak);
        for (int i = 0; i < columns; i++) y[i] = (KEEP ? y[i] : expf(x[i] - peak)) / sum;
    }
}
