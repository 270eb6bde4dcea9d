"""The last step of a split-K plan: from the fp32 sums to the output's type."""

import triton
import triton.language as tl


@triton.jit
def convert(target, source, count, BLOCK: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * BLOCK
    index = start + tl.arange(0, BLOCK)
    if start + BLOCK <= count:  # without a mask the accesses are wide ones
        tl.store(target + index, tl.load(source + index))
    else:
        tl.store(target + index, tl.load(source + index, index < count), index < count)
