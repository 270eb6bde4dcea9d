"""Depthwise wgrad with unit stride and dilation, in which a thread keeps a patch of dy in registers.

A loaded pixel of x then feeds taps both across and down, where wgrad_sliding.py's feeds only those down.
"""

import triton
import triton.language as tl

from kernelrank.backends.compiled.kernels.tiles import finish, locate, share, within


@triton.jit
def column(corner, offsets, pitch, top, height, live, ROWS: tl.constexpr):
    values = ()
    for row in tl.static_range(ROWS):
        at = corner + (offsets + row * pitch)
        values += (tl.load(at, live & within(top + row, height), 0.0).to(tl.float32),)
    return values


@triton.jit
def add_products(totals, gradients, values):
    """One column of dy and one of x, into the taps of one column of the filter."""
    updated = ()
    for tap in tl.static_range(len(totals)):
        total = totals[tap]
        for row in tl.static_range(len(gradients)):
            total += gradients[row] * values[row + tap]
        updated += (total,)
    return updated


@triton.jit
def patch_wgrad(
    source, dy, dw, parts, part_lines, n, c, hi, wi, ho, wo, y, x, pad_h, pad_w, by_strips, by_across,
    TILE_M: tl.constexpr, PATCHES: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
    VECTOR: tl.constexpr, TAPS: tl.constexpr,
):  # fmt: skip
    """A block sums TAPS by TAPS taps of TILE_M channels, over PATCHES patches of ROWS by WIDTH pixels a step."""
    c *= VECTOR
    tiles_m, tiles_w = tl.cdiv(c, TILE_M), tl.cdiv(x, TAPS)
    strips, across = tl.cdiv(ho, ROWS), tl.cdiv(wo, WIDTH)
    channels = (tl.program_id(0) % tiles_m * TILE_M + tl.arange(0, TILE_M))[None, :]
    first_w = tl.program_id(0) // tiles_m % tiles_w * TAPS
    first_h = tl.program_id(0) // tiles_m // tiles_w * TAPS

    first, steps = share(tl.cdiv(n * strips * across, PATCHES))
    totals = ((tl.zeros((PATCHES, TILE_M), tl.float32),) * TAPS,) * TAPS
    for step in range(steps):
        patch = (first + step) * PATCHES
        first_image = locate(patch, 1, strips, across, by_across, by_strips, by_across, False)[0]
        image, _, top, left = locate(
            patch + tl.arange(0, PATCHES)[:, None], 1, strips, across, by_across, by_strips, by_across, False
        )
        live = (image < n) & (channels < c)
        image, top, left = image - first_image, top * ROWS, left * WIDTH
        corner = dy + first_image.to(tl.int64) * (ho * wo * c)
        offsets = ((image * ho + top) * wo + left) * c + channels
        gradients = ()
        for v in tl.static_range(WIDTH):
            gradients += (column(corner, offsets + v * c, wo * c, top, ho, live & (left + v < wo), ROWS),)

        top, left = top + (first_h - pad_h), left + (first_w - pad_w)
        corner = source + first_image.to(tl.int64) * (hi * wi * c)
        offsets = ((image * hi + top) * wi + left) * c + channels
        for v in tl.static_range(WIDTH + TAPS - 1):
            inside = live & within(left + v, wi)
            values = column(corner, offsets + v * c, wi * c, top, hi, inside, ROWS + TAPS - 1)
            updated = ()
            for tap in tl.static_range(TAPS):
                if tap <= v and v - tap < WIDTH:
                    updated += (add_products(totals[tap], gradients[v - tap], values),)
                else:
                    updated += (totals[tap],)
            totals = updated

    sums = tl.zeros((triton.next_power_of_2(TAPS * TAPS), TILE_M), tl.float32)
    taps = tl.arange(0, sums.shape[0])[:, None]
    for tap in tl.static_range(TAPS * TAPS):
        sums = tl.where(taps == tap, tl.sum(totals[tap // TAPS][tap % TAPS], 0, keep_dims=True), sums)
    tap_h, tap_w = first_h + taps % TAPS, first_w + taps // TAPS
    kept = (taps < TAPS * TAPS) & (tap_h < y) & (tap_w < x) & (channels < c)
    finish(dw, parts, part_lines, 0, (channels * y + tap_h) * x + tap_w, sums, kept)
