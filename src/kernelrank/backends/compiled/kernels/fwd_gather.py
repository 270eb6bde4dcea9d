"""Forward convolution for groups with few input channels, where a step along K covers several taps."""

import triton
import triton.language as tl

from kernelrank.backends.compiled.kernels.tiles import divide, locate, within


@triton.jit
def gather_fwd(
    source, w, target, n, c, k, span_c, span_k, cg, kg, di, hi, wi, do, ho, wo, z, y, x,
    stride_d, stride_h, stride_w, pad_d, pad_h, pad_w, dilation_d, dilation_h, dilation_w, by_d, by_h, by_w,
    by_span, by_y, by_x,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr, VECTOR: tl.constexpr,
    VECTOR_W: tl.constexpr, VECTOR_OUT: tl.constexpr, PACKED: tl.constexpr, VOLUME: tl.constexpr,
):  # fmt: skip
    """A block reads `span_c` channels for `span_k` filters. Those are one group's or, with PACKED, those of
    several neighbours, whose filters then make a block-diagonal matrix."""
    c, k, span_k, cg = c * VECTOR, k * VECTOR_OUT, span_k * VECTOR_OUT, cg * VECTOR_W
    if not VOLUME:
        di, do, z, stride_d, pad_d = 1, 1, 1, 1, 0
    tiles_n, spans, taps = tl.cdiv(span_k, TILE_N), tl.cdiv(k, span_k), z * y * x
    columns = tl.program_id(0) % tiles_n * TILE_N + tl.arange(0, TILE_N)
    span = tl.program_id(0) // tiles_n % spans
    top = tl.program_id(0) // tiles_n // spans * TILE_M
    first_c, first_k = span * span_c * VECTOR, span * span_k
    in_n = columns < tl.minimum(span_k, k - first_k)
    first_image = locate(top, do, ho, wo, by_d, by_h, by_w, VOLUME)[0]
    source += first_image.to(tl.int64) * (di * hi * wi) * c + first_c
    rows, lanes = tl.arange(0, TILE_M)[:, None], tl.arange(0, TILE_K)
    live = rows < n * do * ho * wo - top
    image, at_d, at_h, at_w = locate(top + rows, do, ho, wo, by_d, by_h, by_w, VOLUME)
    at_d, at_h, at_w = at_d * stride_d - pad_d, at_h * stride_h - pad_h, at_w * stride_w - pad_w
    a_offsets = ((((image - first_image) * di + at_d) * hi + at_h) * wi + at_w) * c
    at_w = tl.where(live, at_w, wi)  # which saves the loop a test
    b_offsets = (first_k + columns[None, :]) * (taps * cg)
    own_first = (columns // kg * cg)[None, :]

    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for step in range(tl.cdiv(taps * span_c, TILE_K // VECTOR)):
        vector = step * (TILE_K // VECTOR) + lanes // VECTOR
        tap = divide(vector, by_span)
        channel = (vector - tap * span_c) * VECTOR + lanes % VECTOR
        tap_d, _, tap_h, tap_w = locate(tap[None, :], 1, y, x, by_y, by_y, by_x, False)
        h, v = tap_h * dilation_h, tap_w * dilation_w
        inside = (
            ((tap < taps) & (channel < c - first_c))[None, :] & within(at_h + h, hi) & within(at_w + v, wi)
        )
        pixel = h * wi + v
        if VOLUME:
            inside &= within(at_d + tap_d * dilation_d, di)
            pixel += tap_d * dilation_d * hi * wi
        a = tl.load(source + (a_offsets + (pixel * c + channel[None, :])), inside, 0.0)
        used = (tap < taps)[:, None] & in_n[None, :]
        if PACKED:
            own = channel[:, None] - own_first
            b = tl.load(w + (b_offsets + tap[:, None] * cg + own), used & (own >= 0) & (own < cg), 0.0)
        else:
            b = tl.load(w + step * TILE_K + (b_offsets + lanes[:, None]), used, 0.0)
        total = tl.dot(a, b, total)
    tl.store(
        target + (top.to(tl.int64) * k + first_k) + (rows * k + columns[None, :]), total, live & in_n[None, :]
    )
