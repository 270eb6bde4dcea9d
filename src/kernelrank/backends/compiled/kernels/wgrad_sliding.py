"""Depthwise wgrad in which a thread reads columns of pixels, so that a loaded value feeds several taps."""

import triton
import triton.language as tl

from kernelrank.backends.compiled.kernels.tiles import finish, locate, share, within


@triton.jit
def sliding_wgrad(
    source, dy, dw, parts, part_lines, n, c, hi, wi, ho, wo, y, x, stride_w, pad_h, pad_w, dilation_w,
    by_strips, by_w,
    TILE_M: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr, VECTOR: tl.constexpr,
    TAPS_H: tl.constexpr, TAPS_W: tl.constexpr, STRIDE: tl.constexpr,
):  # fmt: skip
    """A block sums TAPS_H by TAPS_W taps of TILE_M channels, over COLUMNS columns of ROWS pixels a step.

    Columns run on across strips and images. STRIDE is the vertical one.
    """
    c *= VECTOR
    tiles_m, tiles_w, strips = tl.cdiv(c, TILE_M), tl.cdiv(x, TAPS_W), tl.cdiv(ho, ROWS)
    channels = (tl.program_id(0) % tiles_m * TILE_M + tl.arange(0, TILE_M))[None, :]
    first_w = tl.program_id(0) // tiles_m % tiles_w * TAPS_W
    first_h = tl.program_id(0) // tiles_m // tiles_w * TAPS_H

    first, steps = share(tl.cdiv(n * strips * wo, COLUMNS))
    totals = (tl.zeros((COLUMNS, TILE_M), tl.float32),) * (TAPS_H * TAPS_W)
    for step in range(steps):
        left = (first + step) * COLUMNS
        first_image = locate(left, 1, strips, wo, by_w, by_strips, by_w, False)[0]
        image, _, strip, at_w = locate(
            left + tl.arange(0, COLUMNS)[:, None], 1, strips, wo, by_w, by_strips, by_w, False
        )
        live = (image < n) & (channels < c)
        image -= first_image
        gradients = ()
        for row in tl.static_range(ROWS):
            at_h = strip * ROWS + row
            at = (
                dy
                + first_image.to(tl.int64) * (ho * wo * c)
                + (((image * ho + at_h) * wo + at_w) * c + channels)
            )
            gradients += (tl.load(at, live & (at_h < ho), 0.0).to(tl.float32),)
        corner = source + first_image.to(tl.int64) * (hi * wi * c)
        from_h = strip * (ROWS * STRIDE) + (first_h - pad_h)
        updated = ()
        for tap_w in tl.static_range(TAPS_W):
            from_w = at_w * stride_w + ((first_w + tap_w) * dilation_w - pad_w)
            inside = live & within(from_w, wi)
            offsets = ((image * hi + from_h) * wi + from_w) * c + channels
            values = ()
            for row in tl.static_range((ROWS - 1) * STRIDE + TAPS_H):
                at = corner + (offsets + row * wi * c)
                values += (tl.load(at, inside & within(from_h + row, hi), 0.0).to(tl.float32),)
            for tap_h in tl.static_range(TAPS_H):
                total = totals[tap_w * TAPS_H + tap_h]
                for row in tl.static_range(ROWS):
                    total += gradients[row] * values[row * STRIDE + tap_h]
                updated += (total,)
        totals = updated

    sums = tl.zeros((triton.next_power_of_2(TAPS_H * TAPS_W), TILE_M), tl.float32)
    taps = tl.arange(0, sums.shape[0])[:, None]
    for tap in tl.static_range(TAPS_H * TAPS_W):
        sums = tl.where(taps == tap, tl.sum(totals[tap], 0, keep_dims=True), sums)
    h, v = first_h + taps % TAPS_H, first_w + taps // TAPS_H
    kept = (taps < TAPS_H * TAPS_W) & (h < y) & (v < x) & (channels < c)
    finish(dw, parts, part_lines, 0, (channels * y + h) * x + v, sums, kept)
