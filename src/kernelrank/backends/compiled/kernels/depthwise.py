"""Depthwise convolution with a fixed square filter and unit stride, reusing each loaded row in registers."""

import triton
import triton.language as tl


@triton.jit
def strip(
    source, w, target, c, source_h, source_w, target_h, target_w, pad_h, pad_w,
    ROWS: tl.constexpr, TILE_W: tl.constexpr, TILE_N: tl.constexpr, VECTOR: tl.constexpr,
    FILTER: tl.constexpr, FLIP: tl.constexpr,
):  # fmt: skip
    """A block makes ROWS rows of TILE_W pixels by TILE_N channels. FLIP, with padding to match, is dgrad.

    One column of the filter is held at a time, so a loaded value feeds up to FILTER rows.
    """
    c *= VECTOR
    tiles_n, tiles_w, tiles_h = tl.cdiv(c, TILE_N), tl.cdiv(target_w, TILE_W), tl.cdiv(target_h, ROWS)
    block = tl.program_id(0)
    channels = (block % tiles_n * TILE_N + tl.arange(0, TILE_N))[None, :]
    at_w = (block // tiles_n % tiles_w * TILE_W + tl.arange(0, TILE_W))[:, None]
    top = block // tiles_n // tiles_w % tiles_h * ROWS
    image = (block // tiles_n // tiles_w // tiles_h).to(tl.int64)
    source += image * (source_h * source_w) * c
    target += image * (target_h * target_w) * c
    w += channels * (FILTER * FILTER)

    totals = (tl.zeros((TILE_W, TILE_N), tl.float32),) * ROWS
    for column in range(FILTER):
        weights = ()
        for tap in tl.static_range(FILTER):
            index = FILTER * FILTER - 1 - (tap * FILTER + column) if FLIP else tap * FILTER + column
            weights += (tl.load(w + index, channels < c, 0.0).to(tl.float32),)
        from_w = at_w + (column - pad_w)
        inside = (from_w >= 0) & (from_w < source_w) & (channels < c)
        values = ()
        for row in tl.static_range(ROWS + FILTER - 1):
            from_h = top + row - pad_h
            at = source + ((from_h * source_w + from_w) * c + channels)
            values += (tl.load(at, inside & (from_h >= 0) & (from_h < source_h), 0.0).to(tl.float32),)
        updated = ()
        for row in tl.static_range(ROWS):
            total = totals[row]
            for tap in tl.static_range(FILTER):
                total += values[row + tap] * weights[tap]
            updated += (total,)
        totals = updated
    for row in tl.static_range(ROWS):
        live = (at_w < target_w) & (channels < c) & (top + row < target_h)
        tl.store(target + (((top + row) * target_w + at_w) * c + channels), totals[row], live)
