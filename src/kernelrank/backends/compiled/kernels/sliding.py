"""Depthwise convolution in which a thread makes a column of pixels, so that a loaded value feeds several."""

import triton
import triton.language as tl

from kernelrank.backends.compiled.kernels.tiles import locate, within


@triton.jit
def taps_first(w, turned, c, taps, BLOCK: tl.constexpr):
    """From [channel][tap] to [tap][channel]."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = index < c * taps
    tl.store(turned + index, tl.load(w + (index % c * taps + index // c), live), live)


@triton.jit
def sliding(
    source, w, target, n, c, source_h, source_w, target_h, target_w, y, x, stride_w, pad_h, pad_w, dilation_w,
    by_strips, by_w,
    COLUMNS: tl.constexpr, ROWS: tl.constexpr, TILE_N: tl.constexpr, VECTOR: tl.constexpr,
    FILTER: tl.constexpr, TAPS: tl.constexpr, STRIDE: tl.constexpr, TURNED: tl.constexpr, FLIP: tl.constexpr,
):  # fmt: skip
    """A block makes COLUMNS columns of ROWS pixels by TILE_N channels, holding TAPS rows of the filter at a time.

    Columns run on across strips and images, so small images fill a block too. STRIDE is the vertical one.
    TURNED filters come from `taps_first`, and load as vectors. FLIP, with padding to match, is dgrad.
    """
    c *= VECTOR
    if FILTER:
        y, x = FILTER, FILTER
    tiles_n, strips = tl.cdiv(c, TILE_N), tl.cdiv(target_h, ROWS)
    channels = (tl.program_id(0) % tiles_n * TILE_N + tl.arange(0, TILE_N))[None, :]
    first = tl.program_id(0) // tiles_n * COLUMNS
    first_image = locate(first, 1, strips, target_w, by_w, by_strips, by_w, False)[0]
    source += first_image.to(tl.int64) * (source_h * source_w) * c
    target += first_image.to(tl.int64) * (target_h * target_w) * c
    columns = first + tl.arange(0, COLUMNS)[:, None]
    image, _, strip, at_w = locate(columns, 1, strips, target_w, by_w, by_strips, by_w, False)
    live = (image < n) & (channels < c)
    image -= first_image
    w += channels if TURNED else channels * (y * x)

    totals = (tl.zeros((COLUMNS, TILE_N), tl.float32),) * ROWS
    for first_tap in range(0, y, TAPS):
        from_h = strip * (ROWS * STRIDE) + (first_tap - pad_h)
        for tap_w in range(x):
            weights = ()
            for tap in tl.static_range(TAPS):
                index = (first_tap + tap) * x + tap_w
                index = y * x - 1 - index if FLIP else index
                used = channels < c if FILTER else (channels < c) & (first_tap + tap < y)
                weights += (tl.load(w + (index * c if TURNED else index), used, 0.0).to(tl.float32),)
            from_w = at_w * stride_w + (tap_w * dilation_w - pad_w)
            inside = live & within(from_w, source_w)
            offsets = ((image * source_h + from_h) * source_w + from_w) * c + channels
            values = ()
            for row in tl.static_range((ROWS - 1) * STRIDE + TAPS):
                at = source + (offsets + row * source_w * c)
                values += (tl.load(at, inside & within(from_h + row, source_h), 0.0).to(tl.float32),)
            updated = ()
            for row in tl.static_range(ROWS):
                total = totals[row]
                for tap in tl.static_range(TAPS):
                    total += values[row * STRIDE + tap] * weights[tap]
                updated += (total,)
            totals = updated
    for row in tl.static_range(ROWS):
        at_h = strip * ROWS + row
        at = target + (((image * target_h + at_h) * target_w + at_w) * c + channels)
        tl.store(at, totals[row], live & (at_h < target_h))
