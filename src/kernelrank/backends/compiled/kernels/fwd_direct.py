"""Forward depthwise convolution of any geometry, a tap at a time."""

import triton
import triton.language as tl

from kernelrank.backends.compiled.kernels.tiles import locate, within


@triton.jit
def direct_fwd(
    source, w, target, n, c, k, di, hi, wi, do, ho, wo, z, y, x,
    stride_d, stride_h, stride_w, pad_d, pad_h, pad_w, dilation_d, dilation_h, dilation_w, by_d, by_h, by_w,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, VECTOR: tl.constexpr,
):  # fmt: skip
    """A tile of pixels by filters. With a VECTOR of 1, a channel may have several filters."""
    c, k = c * VECTOR, k * VECTOR
    tiles_n = tl.cdiv(k, TILE_N)
    filters = (tl.program_id(0) % tiles_n * TILE_N + tl.arange(0, TILE_N))[None, :]
    channels = filters // (k // c) if VECTOR == 1 else filters
    top = tl.program_id(0) // tiles_n * TILE_M
    first_image = locate(top, do, ho, wo, by_d, by_h, by_w, True)[0]
    source += first_image.to(tl.int64) * (di * hi * wi) * c
    rows = tl.arange(0, TILE_M)[:, None]
    live = (rows < n * do * ho * wo - top) & (filters < k)
    image, at_d, at_h, at_w = locate(top + rows, do, ho, wo, by_d, by_h, by_w, True)
    at_d, at_h, at_w = at_d * stride_d - pad_d, at_h * stride_h - pad_h, at_w * stride_w - pad_w
    offsets = ((((image - first_image) * di + at_d) * hi + at_h) * wi + at_w) * c + channels
    w += filters * (z * y * x)

    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for tap_d in range(z):
        for tap_h in range(y):
            d, h = tap_d * dilation_d, tap_h * dilation_h
            in_row = live & within(at_d + d, di) & within(at_h + h, hi)
            for tap_w in range(x):
                v = tap_w * dilation_w
                value = tl.load(
                    source + (offsets + ((d * hi + h) * wi + v) * c), in_row & within(at_w + v, wi), 0.0
                )
                weight = tl.load(w + ((tap_d * y + tap_h) * x + tap_w), filters < k, 0.0)
                total += value.to(tl.float32) * weight.to(tl.float32)
    tl.store(target + top.to(tl.int64) * k + (rows * k + filters), total, live)
