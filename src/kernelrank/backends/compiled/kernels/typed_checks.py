"""The collector's kernels for any element type. They work on bits, so they need no type of the architecture's.

A type is its `bits`, `mantissa` bits, exponent `bias` and `largest` finite value. An integer has a bias of 0.
Each lane takes one 64-bit word, whose lowest bits hold its first element.
"""

import triton
import triton.language as tl


@triton.jit
def _hash(index, seed):
    bits = index.to(tl.uint32) * 0x2C1B3C6D + (index >> 32).to(tl.uint32) + seed.to(tl.uint32)
    bits = (bits ^ (bits >> 15)) * 0x297A2D39
    bits = (bits ^ (bits >> 13)) * 0x7FEB352D
    return (bits ^ (bits >> 16)).to(tl.int64)


@triton.jit
def _ones(bits):
    """The lowest `bits` set, for 1 to 64."""
    return ~((tl.full([], -2, tl.int64)) << (bits - 1).to(tl.int64))


@triton.jit
def _signed(word, place, bits):
    """Element `place` of a word, with its top bit extended."""
    return (word << (64 - (place + 1) * bits).to(tl.int64)) >> (64 - bits).to(tl.int64)


@triton.jit
def _power(exponent):
    return ((exponent.to(tl.int64) + 1023) << 52).to(tl.float64, bitcast=True)


@triton.jit
def _exponent(magnitude, bias):
    return tl.maximum((magnitude.to(tl.int64, bitcast=True) >> 52) - 1023, 1 - bias)


@triton.jit
def _encode(value, bits, mantissa, bias):
    exponent = _exponent(tl.abs(value), bias)
    steps = (tl.abs(value) * _power(mantissa - exponent) + 0.5).to(tl.int64)
    code = ((exponent + bias - 1) << mantissa.to(tl.int64)) + steps
    code = tl.where((value < 0) & (code != 0), code | ~_ones(bits - 1), code)
    return tl.where(bits == 64, value.to(tl.int64, bitcast=True), code)


@triton.jit
def _decode(code, bits, mantissa, bias):
    magnitude = code & _ones(bits - 1)
    field = tl.maximum(magnitude >> mantissa.to(tl.int64), 1)
    steps = magnitude - ((field - 1) << mantissa.to(tl.int64))
    value = steps.to(tl.float64) * _power(field - bias - mantissa)
    value = tl.where(bits == 64, code.to(tl.float64, bitcast=True), tl.where(code < 0, -value, value))
    return tl.where(bias == 0, code.to(tl.float64), value)


@triton.jit
def _expected(wanted, index, inside, wide):
    """The bits of each expected value, and the float that they stand for."""
    code = _signed(tl.load(wanted + (index >> (1 - wide)), inside, 0), index & (1 - wide), 32 << wide)
    narrow = code.to(tl.int32).to(tl.float32, bitcast=True).to(tl.float64)
    return code, tl.where(wide == 1, code.to(tl.float64, bitcast=True), narrow)


@triton.jit
def _saturated(value, bits, bias, largest):
    least = tl.where(bias == 0, -largest - 1, -largest)
    return tl.where(bits <= 8, tl.minimum(tl.maximum(value, least), largest), value)


@triton.jit
def _passes(code, want_code, want, bits, mantissa, bias, largest, exact, relative, floor):
    got = _decode(code, bits, mantissa, bias)
    unsigned_zero = (bias > 0) & (bias % 2 == 0)  # these types spend the bits of -0 on their NaN
    finite = (bias == 0) | ((tl.abs(got) <= largest) & ~(unsigned_zero & (code == ~_ones(bits - 1))))
    want = _saturated(want, bits, bias, largest)
    step = _power(_exponent(tl.minimum(tl.abs(got), tl.abs(want)), bias) - mantissa)
    rounding = tl.where(bits > 8, 0.0, tl.where(bias == 0, 0.5, 0.5 * step))
    close = finite & (tl.abs(got - want) <= rounding + relative * tl.abs(want) + floor)
    whole = tl.minimum(tl.maximum(want_code, ~_ones(bits - 1)), _ones(bits - 1))
    return tl.where(exact == 1, code == tl.where(bits <= 8, whole, want_code), close)


@triton.jit
def typed_fill(data, count, seed, bits, mantissa, bias, uniform, low, high, BLOCK: tl.constexpr):
    """Seeded values: `uniform` from `low` to `high`, or else near-normal. The rest of the last word stays."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    per_word = 64 // bits
    word = tl.load(data + at, at * per_word < count, 0)
    for place in range(per_word):
        index = at * per_word + place
        first = _hash(index, seed)
        draw = first << 30 | _hash(first, seed) >> 2
        fraction = draw.to(tl.float64) / 2147483648.0 / 2147483648.0
        total = (first & 255) + (first >> 8 & 255) + (first >> 16 & 255) + (first >> 24)
        normal = (total.to(tl.float64) + fraction - 510.5) / 147.8
        value = tl.where(uniform == 1, tl.minimum(low + fraction * (high - low), high), normal)
        code = _encode(value, bits, mantissa, bias)
        if bias == 0:
            code = low.to(tl.int64) + draw % (high.to(tl.int64) - low.to(tl.int64) + 1)
        shift = (place * bits).to(tl.int64)
        word = tl.where(index < count, word & ~(_ones(bits) << shift) | (code & _ones(bits)) << shift, word)
    tl.store(data + at, word, at * per_word < count)


@triton.jit
def typed_energy(wanted, count, unset, bits, bias, largest, wide, exact, result, BLOCK: tl.constexpr):
    """Add the mean square to `result[0]`, and count in the next word the values that the reference missed.

    Those are the floats that are not finite, and the integers whose every byte is still `unset`.
    """
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    code, want = _expected(wanted, index, index < count, wide)
    pattern = _signed(unset.to(tl.int64) * 0x0101010101010101, 0, 32 << wide)
    missed = (index < count) & tl.where(exact == 1, code == pattern, ~(want - want == 0))
    want = tl.where((exact == 1) | missed, 0.0, _saturated(want, bits, bias, largest))
    tl.atomic_add(result, tl.sum(want * want) / count.to(tl.float64), sem="relaxed")
    tl.atomic_add((result + 1).to(tl.pointer_type(tl.int32)), tl.sum(missed.to(tl.int32)), sem="relaxed")


@triton.jit
def typed_compare(
    data, wanted, count, guard, guard_byte, bits, mantissa, bias, largest, wide, exact,
    mean_square, relative, absolute, poison, result, BLOCK: tl.constexpr,
):  # fmt: skip
    """Count as `compare` does, with `guard` words on each side. With `poison`, prepare `data` for a launch instead.

    An element's poison is all ones, without the top one where that would pass, so it is never a right result.
    """
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    per_word = 64 // bits
    held = at < 2 * guard + (count + per_word - 1) // per_word
    pattern = guard_byte.to(tl.int64) * 0x0101010101010101
    word = tl.where(poison == 1, pattern, tl.load(data + at, held & (poison == 0), 0))
    floor = absolute * tl.sqrt(tl.load(mean_square))
    wrong, unwritten, stray = (
        tl.zeros([BLOCK], tl.int32),
        tl.zeros([BLOCK], tl.int32),
        tl.zeros([BLOCK], tl.int32),
    )
    for place in range(per_word):
        index = (at - guard) * per_word + place
        inside = (index >= 0) & (index < count)
        spare = (bits == 4) & (index == count) & (count % 2 == 1)
        code = tl.where(poison == 1, -1, _signed(word, place, bits))
        want_code, want = _expected(wanted, index, inside, wide)
        passes = _passes(code, want_code, want, bits, mantissa, bias, largest, exact, relative, floor)
        wrong += (inside & ~passes).to(tl.int32)
        unwritten += (inside & ~passes & ((code == -1) | (code == _ones(bits - 1)))).to(tl.int32)
        stray += (held & ~inside & ~spare & (code != _signed(pattern, place, bits))).to(tl.int32)
        shift = (place * bits).to(tl.int64)
        poisoned = word & ~(_ones(bits) << shift) | tl.where(passes, _ones(bits - 1), _ones(bits)) << shift
        word = tl.where(inside & (poison == 1), poisoned, word)
    if poison == 1:
        tl.store(data + at, word, held)
    elif tl.max(wrong + stray) > 0:
        tl.atomic_add(result, tl.sum(wrong), sem="relaxed")
        tl.atomic_add(result + 1, tl.sum(unwritten), sem="relaxed")
        tl.atomic_add(result + 2, tl.sum(stray), sem="relaxed")
