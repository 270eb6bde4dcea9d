"""Batched GEMM on column-major matrices, as in BLAS, with fp32 accumulation.

Extents that run along memory arrive divided by their vector width and are multiplied back here, which tells
the compiler that accesses may be that wide. Offsets are 32-bit from a tile's corner only.
"""

import triton
import triton.language as tl

from kernelrank.backends.compiled.kernels.tiles import finish, share

BAND = tl.constexpr(8)


@triton.jit
def panel(
    matrix, leading, top, size, first_k,
    TILE: tl.constexpr, TILE_K: tl.constexpr, K_MAJOR: tl.constexpr, K_AXIS: tl.constexpr,
):  # fmt: skip
    """A tile of an operand: its corner, its offsets, where it is live, its lanes of K, and the way to the next."""
    rows, lanes = tl.expand_dims(tl.arange(0, TILE), K_AXIS), tl.expand_dims(tl.arange(0, TILE_K), 1 - K_AXIS)
    if K_MAJOR:
        corner, offsets, advance = top.to(tl.int64) * leading + first_k, rows * leading + lanes, TILE_K
    else:
        corner, offsets, advance = (
            first_k.to(tl.int64) * leading + top,
            lanes * leading + rows,
            TILE_K * leading,
        )
    return matrix + corner, offsets, rows < size - top, lanes, advance


@triton.jit
def matmul(
    a, b, c, parts, part_lines, m, n, k, lda, ldb,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr, TRANS_A: tl.constexpr,
    TRANS_B: tl.constexpr, VECTOR: tl.constexpr, VECTOR_M: tl.constexpr, VECTOR_N: tl.constexpr,
    VECTOR_K: tl.constexpr,
):  # fmt: skip
    m, n, k, lda, ldb = m * VECTOR_M, n * VECTOR_N, k * VECTOR_K, lda * VECTOR, ldb * VECTOR
    tiles_m, tiles_n = tl.cdiv(m, TILE_M), tl.cdiv(n, TILE_N)
    item, tile = (
        (tl.program_id(0) // (tiles_m * tiles_n)).to(tl.int64),
        tl.program_id(0) % (tiles_m * tiles_n),
    )
    # Blocks that run together cover a band of a few tiles along n, so that they share operands in the cache.
    band, place = tile // (BAND * tiles_m) * BAND, tile % (BAND * tiles_m)
    width = tl.minimum(tiles_n - band, BAND)
    top_m, top_n = place // width * TILE_M, (band + place % width) * TILE_N

    first, steps = share(tl.cdiv(k, TILE_K))
    a += item * (m if TRANS_A else k) * lda
    b += item * (k if TRANS_B else n) * ldb
    # Matrix units want 64 rows or more. Given those, m goes last, where it runs along memory.
    M_LAST: tl.constexpr = 1 if TILE_N >= 64 else 0
    first *= TILE_K
    a, a_offsets, in_m, a_lanes, a_advance = panel(
        a, lda, top_m, m, first, TILE_M, TILE_K, TRANS_A, 1 - M_LAST
    )
    b, b_offsets, in_n, b_lanes, b_advance = panel(
        b, ldb, top_n, n, first, TILE_N, TILE_K, 1 - TRANS_B, M_LAST
    )

    total = tl.zeros((TILE_N, TILE_M) if M_LAST else (TILE_M, TILE_N), tl.float32)
    for step in range(steps):
        left = k - first - step * TILE_K
        a_tile = tl.load(a + a_offsets, in_m & (a_lanes < left), 0.0)
        b_tile = tl.load(b + b_offsets, in_n & (b_lanes < left), 0.0)
        total = tl.dot(b_tile, a_tile, total) if M_LAST else tl.dot(a_tile, b_tile, total)
        a += a_advance
        b += b_advance

    rows, columns = tl.arange(0, TILE_M)[None, :], tl.arange(0, TILE_N)[:, None]
    live = (rows < m - top_m) & (columns < n - top_n)
    start = (item * n + top_n) * m + top_m
    finish(c, parts, part_lines, start, columns * m + rows, total if M_LAST else total.T, live)
