/* The collector's CPU kernels for any element type. typed_checks.py says what each does. */
#include <math.h>
#include <stdint.h>
#include <string.h>

#define EACH_BYTE 0x0101010101010101ull

static inline int64_t hashed(int64_t index, uint32_t seed) {
    uint32_t bits = (uint32_t)index * 0x2C1B3C6Du + (uint32_t)(index >> 32) + seed;
    bits = (bits ^ bits >> 15) * 0x297A2D39u;
    bits = (bits ^ bits >> 13) * 0x7FEB352Du;
    return bits ^ bits >> 16;
}

static inline int64_t ones(int bits) { return (int64_t)(~0ull >> (64 - bits)); }
static inline double as_double(int64_t bits) { return (union { int64_t bits; double value; }){bits}.value; }
static inline int64_t as_bits(double value) { return (union { double value; int64_t bits; }){value}.bits; }
static inline double power(int64_t exponent) { return as_double((exponent + 1023) << 52); }

static inline int64_t code_at(const uint64_t *data, int64_t index, int bits) {
    return (int64_t)(data[index * bits >> 6] << (64 - bits - (index * bits & 63))) >> (64 - bits);
}

static inline void set_code(uint64_t *data, int64_t index, int bits, int64_t code) {
    uint64_t *word = data + (index * bits >> 6), mask = (uint64_t)ones(bits) << (index * bits & 63);
    *word = (*word & ~mask) | ((uint64_t)code << (index * bits & 63) & mask);
}

static inline int64_t exponent_of(double magnitude, int bias) {
    int64_t exponent = (as_bits(magnitude) >> 52) - 1023;
    return exponent > 1 - bias ? exponent : 1 - bias;
}

static inline int64_t encode(double value, int bits, int mantissa, int bias) {
    if (bits == 64) return as_bits(value);
    int64_t exponent = exponent_of(fabs(value), bias);
    int64_t code = ((exponent + bias - 1) << mantissa) + (int64_t)(fabs(value) * power(mantissa - exponent) + 0.5);
    return value < 0 && code ? code | ~ones(bits - 1) : code;
}

static inline double decode(int64_t code, int bits, int mantissa, int bias) {
    if (!bias) return code;
    if (bits == 64) return as_double(code);
    int64_t magnitude = code & ones(bits - 1), field = magnitude >> mantissa ?: 1;
    double value = (magnitude - ((field - 1) << mantissa)) * power(field - bias - mantissa);
    return code < 0 ? -value : value;
}

static inline double expected_value(int64_t code, int wide) {
    return wide ? as_double(code) : (union { int32_t bits; float value; }){(int32_t)code}.value;
}

static inline double saturated(double value, int bits, int bias, double largest) {
    double least = -largest - !bias;
    return bits > 8 ? value : value < least ? least : value > largest ? largest : value;
}

static inline int passes(int64_t code, int64_t wanted, int bits, int mantissa, int bias, double largest, int wide,
                         int exact, double relative, double floor) {
    if (exact) return code == (bits > 8 ? wanted : (int64_t)saturated(wanted, bits, bias, largest));
    double got = decode(code, bits, mantissa, bias), want = saturated(expected_value(wanted, wide), bits, bias, largest);
    if (bias && (!(fabs(got) <= largest) || (bias % 2 == 0 && code == ~ones(bits - 1)))) return 0;
    double nearer = fabs(got) < fabs(want) ? fabs(got) : fabs(want);
    double rounding = bits > 8 ? 0 : bias ? 0.5 * power(exponent_of(nearer, bias) - mantissa) : 0.5;
    return fabs(got - want) <= rounding + relative * fabs(want) + floor;
}

static inline void typed_fill(uint64_t *data, int64_t count, uint32_t seed, int bits, int mantissa, int bias,
                              int uniform, double low, double high) {
    for (int64_t i = 0; i < count; i++) {
        int64_t first = hashed(i, seed), draw = first << 30 | hashed(first, seed) >> 2;
        int64_t total = (first & 255) + (first >> 8 & 255) + (first >> 16 & 255) + (first >> 24);
        double fraction = draw * 0x1p-62;
        double value = uniform ? fmin(low + fraction * (high - low), high) : (total + fraction - 510.5) / 147.8;
        set_code(data, i, bits,
                 bias ? encode(value, bits, mantissa, bias) : (int64_t)low + draw % ((int64_t)high - (int64_t)low + 1));
    }
}

static inline void typed_energy(const uint64_t *wanted, int64_t count, int unset, int bits, int bias, double largest,
                                int wide, int exact, double *result) {
    uint64_t pattern = unset * EACH_BYTE;
    uint32_t missed = 0;
    double sum = 0;
    for (int64_t i = 0; i < count; i++) {
        int64_t code = code_at(wanted, i, 32 << wide);
        double want = exact ? 0 : expected_value(code, wide);
        if (exact ? code == code_at(&pattern, 0, 32 << wide) : !isfinite(want)) missed++;
        else want = saturated(want, bits, bias, largest), sum += want * want;
    }
    if (count) *result += sum / count;
    memcpy(result + 1, &missed, sizeof missed);
}

static inline void typed_compare(uint64_t *data, const uint64_t *wanted, int64_t count, int64_t guard, int guard_byte,
                                 int bits, int mantissa, int bias, double largest, int wide, int exact,
                                 const double *mean_square, double relative, double absolute, int poison,
                                 uint32_t *result) {
    int64_t start = 8 * guard, end = start + (count * bits + 7) / 8, size = 16 * guard + (count * bits + 63) / 64 * 8;
    double floor = absolute * sqrt(*mean_square);
    uint32_t wrong = 0, unwritten = 0, stray = 0;
    if (poison) memset(data, guard_byte, size);
    for (int64_t i = 0; i < count; i++) {
        int64_t code = poison ? -1 : code_at(data + guard, i, bits), want = code_at(wanted, i, 32 << wide);
        int right = passes(code, want, bits, mantissa, bias, largest, wide, exact, relative, floor);
        if (poison) set_code(data + guard, i, bits, ones(bits - right));
        wrong += !right;
        unwritten += !right && (code == -1 || code == ones(bits - 1));
    }
    if (poison) return;
    for (int64_t i = 0; i < start; i++) stray += ((uint8_t *)data)[i] != guard_byte;
    for (int64_t i = end; i < size; i++) stray += ((uint8_t *)data)[i] != guard_byte;
    result[0] += wrong;
    result[1] += unwritten;
    result[2] += stray;
}
