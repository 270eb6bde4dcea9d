"""The collector's own GPU kernels: seeded inputs, the comparison with a reference, and the timer's gate."""

import triton
import triton.language as tl

# Each read of host memory takes a microsecond or two, so the gate gives up within about a second.
GATE_SPINS = tl.constexpr(500_000)


@triton.jit
def fill(data, count, seed, BLOCK: tl.constexpr):
    """Near-normal values of variance 1: the sum of the four bytes of a hash of the index."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    bits = index.to(tl.uint32) * 0x2C1B3C6D + (index >> 32).to(tl.uint32) + seed
    bits = (bits ^ (bits >> 15)) * 0x297A2D39
    bits = (bits ^ (bits >> 13)) * 0x7FEB352D
    bits ^= bits >> 16
    total = (bits & 255) + ((bits >> 8) & 255) + ((bits >> 16) & 255) + (bits >> 24)
    tl.store(data + index, (total.to(tl.float32) - 509.5) / 147.8, index < count)


@triton.jit
def energy(wanted, count, result, BLOCK: tl.constexpr):
    """Add the mean square of `wanted` to `result`."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(wanted + index, index < count, 0.0)
    tl.atomic_add(result, tl.sum(values * values) / count, sem="relaxed")


@triton.jit
def compare(data, wanted, count, guard, mean_square, relative, absolute, result, BLOCK: tl.constexpr):
    """Count wrong elements in `result[0]`, unwritten ones among them in `[1]`, and stray writes in `[2]`.

    `data` starts `guard` elements before the output and ends a whole block or more after it. All of it was
    set to ones, which is a NaN in every float type.
    """
    start = tl.program_id(0).to(tl.int64) * BLOCK
    lanes = tl.arange(0, BLOCK)
    got = tl.load(data + start + lanes)
    untouched = got.to(tl.core.get_int_dtype(got.dtype.primitive_bitwidth, True), bitcast=True) == -1
    first = start - guard // BLOCK * BLOCK
    inside = (first >= 0) & (lanes < tl.minimum(tl.maximum(count - first, 0), BLOCK).to(tl.int32))
    if (first >= 0) & (first + BLOCK <= count):
        want = tl.load(wanted + first + lanes)  # without a mask the load is a wide one
    else:
        want = tl.load(wanted + first + lanes, inside, 0.0)
    limit = relative * tl.abs(want) + absolute * tl.sqrt(tl.load(mean_square))
    close = tl.abs(got.to(tl.float32) - want) <= limit
    if tl.max(tl.where(inside, ~close, ~untouched).to(tl.int32)) > 0:
        tl.atomic_add(result, tl.sum((inside & ~close).to(tl.int32)), sem="relaxed")
        tl.atomic_add(result + 1, tl.sum((inside & untouched).to(tl.int32)), sem="relaxed")
        tl.atomic_add(result + 2, tl.sum((~inside & ~untouched).to(tl.int32)), sem="relaxed")


@triton.jit
def checksum(data, result, BLOCK: tl.constexpr):
    """Add a sum of whole blocks of words to `result`. The weights are odd, so any one changed word shows."""
    lanes = tl.arange(0, BLOCK)
    words = tl.load(data + tl.program_id(0).to(tl.int64) * BLOCK + lanes)
    weights = 2 * (tl.program_id(0) * BLOCK + lanes) + 1
    tl.atomic_add(result, tl.sum((words ^ (words >> 16 & 0xFFFF)) * weights), sem="relaxed")


@triton.jit
def gate(data, ticket):
    """Hold the stream until the host writes `ticket` to `data[0]`. On giving up, say so in `data[1]`."""
    spins = 0
    while (tl.load(data, cache_modifier=".cv", volatile=True) < ticket) & (spins < GATE_SPINS):
        spins += 1
    if spins == GATE_SPINS:
        tl.store(data + 1, ticket)
