"""The dgrad of a 1x1 convolution: a matrix product of dy and the filters."""

import triton
import triton.language as tl


@triton.jit
def pointwise(dy, w, dx, pixels, c, k, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr):
    rows = tl.program_id(0) * TILE_M + tl.arange(0, TILE_M)[:, None]
    columns = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)[None, :]
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for start in range(0, k, TILE_K):
        depth = start + tl.arange(0, TILE_K)
        a = tl.load(dy + rows * k + depth[None, :], (rows < pixels) & (depth[None, :] < k), 0.0)
        b = tl.load(w + depth[:, None] * c + columns, (depth[:, None] < k) & (columns < c), 0.0)
        total = tl.dot(a, b, total)
    tl.store(dx + rows * c + columns, total, (rows < pixels) & (columns < c))
