#include <math.h>
#include <stdint.h>

void softmax_reference(const float *x, float *expected, int rows, int columns) {
    for (int64_t row = 0; row < rows; row++, x += columns, expected += columns) {
        double sum = 0;
        for (int i = 0; i < columns; i++) sum += exp(x[i]);
        for (int i = 0; i < columns; i++) expected[i] = exp(x[i]) / sum;
    }
}
