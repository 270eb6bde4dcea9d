"""What the fwd, wgrad and GEMM kernels share: quick division, and the two ends of a split along K."""

import triton
import triton.language as tl


@triton.jit
def divide(number, by):
    """The quotient of a number from 0 to 2^30. GPUs have no integer divider, so the catalog file works out `by`:
    a multiplier in its low word and a shift in its high one."""
    product = number.to(tl.uint32).to(tl.uint64) * by.to(tl.uint32).to(tl.uint64)
    return (product >> (by >> 32).to(tl.uint64)).to(tl.int32)


@triton.jit
def locate(pixel, depth, height, width, by_d, by_h, by_w, VOLUME: tl.constexpr):
    """From a pixel's number to its image and its place there."""
    row = divide(pixel, by_w)
    plane = divide(row, by_h)
    image = divide(plane, by_d) if VOLUME else plane
    return image, plane - image * depth, row - plane * height, pixel - row * width


@triton.jit
def within(at, size):
    return at.to(tl.uint32) < size.to(tl.uint32)


@triton.jit
def share(steps):
    """This block's first step and its count of steps. The grid's second axis shares them out evenly."""
    part, parts = tl.program_id(1), tl.num_programs(1)
    each, extra = steps // parts, steps % parts
    return part * each + tl.minimum(part, extra), each + (part < extra).to(tl.int32)


@triton.jit
def finish(target, parts, part_lines, start, offsets, total, live):
    """Store a tile. In a split it goes to this block's own fp32 copy of the output, of 16 * `part_lines`."""
    if tl.num_programs(1) > 1:
        tl.store(parts + (tl.program_id(1).to(tl.int64) * part_lines * 16 + start) + offsets, total, live)
    else:
        tl.store(target + start + offsets, total, live)


@triton.jit
def add_parts(target, parts, count, splits, PARTS: tl.constexpr, BLOCK: tl.constexpr):
    """The last step of a split. The order of the sum is fixed, so results repeat to the bit."""
    size = tl.cdiv(count, 16) * 16
    start = tl.program_id(0).to(tl.int64) * BLOCK
    index = start + tl.arange(0, BLOCK)
    sums = tl.zeros((PARTS, BLOCK), tl.float32)
    for first in tl.range(0, splits, PARTS, loop_unroll_factor=2):
        part = (first + tl.arange(0, PARTS))[:, None]
        sums += tl.load(
            parts + (part * size + index[None, :]), (part < splits) & (index < size)[None, :], 0.0
        )
    total = tl.sum(sums, 0)
    if start + BLOCK <= count:  # without a mask the store is a wide one
        tl.store(target + index, total)
    else:
        tl.store(target + index, total, index < count)
