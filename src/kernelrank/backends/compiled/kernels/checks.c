/* The collector's own CPU kernels. checks.py says what each does. */
#include <math.h>
#include <stdint.h>
#include <string.h>

static inline void fill(float *data, int64_t count, uint32_t seed) {
    for (int64_t i = 0; i < count; i++) {
        uint32_t bits = (uint32_t)i * 0x2C1B3C6Du + (uint32_t)(i >> 32) + seed;
        bits = (bits ^ bits >> 15) * 0x297A2D39u;
        bits = (bits ^ bits >> 13) * 0x7FEB352Du;
        bits ^= bits >> 16;
        int32_t total = (bits & 255) + (bits >> 8 & 255) + (bits >> 16 & 255) + (bits >> 24);
        data[i] = (total - 509.5f) / 147.8f;
    }
}

static inline void energy(const float *wanted, int64_t count, float *result) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++) sum += (double)wanted[i] * wanted[i];
    *result += sum / count;
}

static inline int untouched(const float *value) {
    int32_t bits;
    memcpy(&bits, value, sizeof bits);
    return bits == -1;
}

static inline void compare(const float *data, const float *wanted, int64_t count, int64_t guard,
                           const float *mean_square, float relative, float absolute, uint32_t *result) {
    const float *got = data + guard, floor = absolute * sqrtf(*mean_square);
    uint32_t wrong = 0, unwritten = 0, stray = 0;
    for (int64_t i = 0; i < count; i++) {
        wrong += !(fabsf(got[i] - wanted[i]) <= relative * fabsf(wanted[i]) + floor);
        unwritten += untouched(got + i);
    }
    for (int64_t i = 0; i < guard; i++) stray += !untouched(data + i) + !untouched(got + count + i);
    result[0] += wrong;
    result[1] += unwritten;
    result[2] += stray;
}

static inline void checksum(const uint32_t *data, int64_t count, uint32_t *result) {
    uint32_t sum = 0;
    for (int64_t i = 0; i < count; i++) sum += (data[i] ^ data[i] >> 16) * (2 * (uint32_t)i + 1);
    *result += sum;
}
