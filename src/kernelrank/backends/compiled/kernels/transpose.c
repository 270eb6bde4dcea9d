#include <stdint.h>

/* From [rows][columns] to [columns][rows]. */
static inline void transpose(const float *source, float *target, int rows, int columns) {
    for (int64_t row = 0; row < rows; row++)
        for (int64_t column = 0; column < columns; column++) target[column * rows + row] = source[row * columns + column];
}
