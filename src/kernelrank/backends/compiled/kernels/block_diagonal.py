"""The filters of several small groups as those of one large group, so that a dense kernel can serve them."""

import triton
import triton.language as tl


@triton.jit
def block_diagonal(w, wide, count, group_rows, cg, pack, BLOCK: tl.constexpr):
    """Each row of cg weights becomes one of pack * cg, which is zero outside its own group's channels."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row, live = index // cg // pack, index < count
    own = index // cg % pack == row // group_rows % pack
    tl.store(wide + index, tl.load(w + (row * cg + index % cg), live & own, 0.0), live)
