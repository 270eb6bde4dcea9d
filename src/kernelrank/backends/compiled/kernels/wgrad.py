"""Convolution wgrad as an implicit GEMM, on channels-last tensors, with fp32 accumulation.

M is a group's filters, N its taps and input channels, and K the output's pixels. Channel counts arrive divided
by their vector width, as in dgrad.py. Offsets are 32-bit from each step's first image.
"""

import triton
import triton.language as tl

from kernelrank.backends.compiled.kernels.tiles import finish, locate, share, within


@triton.jit
def igemm_wgrad(
    source, dy, dw, parts, part_lines, n, c, k, span_c, span_k, cg, kg, di, hi, wi, do, ho, wo, z, y, x,
    stride_d, stride_h, stride_w, pad_d, pad_h, pad_w, dilation_d, dilation_h, dilation_w, by_d, by_h, by_w,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr, VECTOR: tl.constexpr,
    VECTOR_DY: tl.constexpr, POINTWISE: tl.constexpr, PACKED: tl.constexpr, VOLUME: tl.constexpr,
):  # fmt: skip
    """A block works within `span_c` channels and `span_k` filters. Those are one group's or, with PACKED, those
    of several neighbours, and then only the products within a group are kept.

    POINTWISE is for a 1x1 filter with unit stride and no padding.
    """
    c, k, span_k = c * VECTOR, k * VECTOR_DY, span_k * VECTOR_DY
    pixels, taps = n * do * ho * wo, z * y * x
    if not VOLUME:
        di, do = 1, 1
    tiles_m, tiles_n = tl.cdiv(span_k, TILE_M), tl.cdiv(taps * span_c, TILE_N // VECTOR)
    left = tl.program_id(0) % tiles_n * TILE_N
    filters = tl.program_id(0) // tiles_n % tiles_m * TILE_M + tl.arange(0, TILE_M)
    span = tl.program_id(0) // tiles_n // tiles_m
    first_c, first_k = span * span_c * VECTOR, span * span_k
    columns = left + tl.arange(0, TILE_N)[None, :]
    tap = columns // VECTOR // span_c
    channel = columns // VECTOR % span_c * VECTOR + columns % VECTOR
    in_m = filters < tl.minimum(span_k, k - first_k)
    in_n = (tap < taps) & (channel < c - first_c)
    d, h, v = (
        tap // x // y * dilation_d - pad_d,
        tap // x % y * dilation_h - pad_h,
        tap % x * dilation_w - pad_w,
    )
    lanes = tl.arange(0, TILE_K)[:, None]
    a_offsets = tl.arange(0, TILE_K)[None, :] * k + filters[:, None]

    first, steps = share(tl.cdiv(pixels, TILE_K))
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for step in range(steps):
        top = (first + step) * TILE_K
        in_k = lanes < pixels - top
        used = in_m[:, None] & (tl.arange(0, TILE_K)[None, :] < pixels - top)
        a = tl.load(dy + (top.to(tl.int64) * k + first_k) + a_offsets, used, 0.0)
        if POINTWISE:
            b = tl.load(source + (top.to(tl.int64) * c + first_c) + (lanes * c + channel), in_k & in_n, 0.0)
        else:
            first_image = locate(top, do, ho, wo, by_d, by_h, by_w, VOLUME)[0]
            rows = top - first_image * (do * ho * wo) + lanes
            plane, at_d, at_h, at_w = locate(rows, do, ho, wo, by_d, by_h, by_w, VOLUME)
            at_h, at_w = at_h * stride_h + h, at_w * stride_w + v
            inside = in_k & in_n & within(at_h, hi) & within(at_w, wi)
            if VOLUME:
                inside &= within(at_d * stride_d + d, di)
                plane = plane * di + at_d * stride_d + d
            corner = source + (first_image.to(tl.int64) * (di * hi * wi * c) + first_c)
            b = tl.load(corner + (((plane * hi + at_h) * wi + at_w) * c + channel), inside, 0.0)
        total = tl.dot(a, b, total)

    live = in_m[:, None] & in_n
    if PACKED:
        live &= channel // cg == (filters // kg)[:, None]
        offsets = ((first_k + filters[:, None]) * taps + tap) * cg + channel % cg
    else:
        offsets = (first_k + filters[:, None]) * (taps * span_c * VECTOR) + columns
    finish(dw, parts, part_lines, 0, offsets, total, live)
