"""Convolution dgrad on channels-last tensors, with fp32 accumulation. Every extent is a run-time argument.

A strided dgrad is split into phases, one for each position within a stride, so that no tap is wasted. Channel
counts arrive divided by VECTOR and are multiplied back here, which tells the compiler that loads may be that
wide. Offsets are 32-bit from a block's first image, so the batch may be of any size.
"""

import triton
import triton.language as tl


@triton.jit
def taps(phase, pad, stride, dilation, size):
    """Along one axis, the taps that reach a phase: the first, their spacing and their count, then where the
    first reads in dy, and how much earlier each next one does."""
    first, spacing, count, origin, shift = 0, 1, size, pad, dilation
    if stride > 1:
        first = size
        hits = 0
        for tap in range(stride):
            hit = (phase + pad - tap * dilation) % stride == 0
            first = tl.where(hit & (hits == 0), tap, first)
            hits += hit.to(tl.int32)
        spacing = stride // tl.maximum(hits, 1)
        count = tl.cdiv(tl.maximum(size - first, 0), spacing)
        origin = (phase + pad - first * dilation) // stride
        shift = spacing * dilation // stride
    return first, spacing, count, origin, shift


@triton.jit
def igemm(
    dy, w, dx, n, groups, cg, kg, di, hi, wi, do, ho, wo, z, y, x,
    stride_d, stride_h, stride_w, pad_d, pad_h, pad_w, dilation_d, dilation_h, dilation_w,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr, VECTOR: tl.constexpr,
    FILTER: tl.constexpr, VOLUME: tl.constexpr, SPLIT: tl.constexpr,
):  # fmt: skip
    """Implicit GEMM: M is the pixels of a phase, N a group's input channels, K its taps and output channels.

    FILTER > 0 fixes a square filter with unit stride and dilation. VOLUME allows 3-D problems. With SPLIT,
    the grid's third axis shares out K, and `dx` is a zeroed fp32 buffer that the shares are added to.
    """
    cg, kg = cg * VECTOR, kg * VECTOR
    c, k = groups * cg, groups * kg
    if FILTER:
        y, x, stride_h, stride_w, dilation_h, dilation_w = FILTER, FILTER, 1, 1, 1, 1
    if not VOLUME:
        di, do, z, stride_d, pad_d, dilation_d = 1, 1, 1, 1, 0, 1
    phase = tl.program_id(1)
    phase_w, phase_h, phase_d = (
        phase % stride_w,
        phase // stride_w % stride_h,
        phase // stride_w // stride_h % stride_d,
    )
    first_d, spacing_d, taps_d, origin_d, shift_d = taps(phase_d, pad_d, stride_d, dilation_d, z)
    first_h, spacing_h, taps_h, origin_h, shift_h = taps(phase_h, pad_h, stride_h, dilation_h, y)
    first_w, spacing_w, taps_w, origin_w, shift_w = taps(phase_w, pad_w, stride_w, dilation_w, x)

    tiles_n = tl.cdiv(cg, TILE_N)
    columns = tl.program_id(0) % tiles_n * TILE_N + tl.arange(0, TILE_N)
    group = tl.program_id(0) // tiles_n % groups
    top = tl.program_id(0) // tiles_n // groups * TILE_M
    depth, height, width = tl.cdiv(di, stride_d), tl.cdiv(hi, stride_h), tl.cdiv(wi, stride_w)
    first_image = top // (depth * height * width)
    dy += first_image.to(tl.int64) * (do * ho * wo) * k + group * kg
    dx += first_image.to(tl.int64) * (di * hi * wi) * c + group * cg
    rows = top - first_image * (depth * height * width) + tl.arange(0, TILE_M)
    at_w, at_h, at_d = rows % width, rows // width % height, rows // width // height % depth
    image = rows // width // height // depth
    live = image < n - first_image

    lanes = tl.arange(0, TILE_K)
    filter_size = z * y * x * cg
    a_offsets = ((((image * do + at_d) * ho + at_h) * wo + at_w) * k)[:, None] + lanes[None, :]
    b_offsets = ((group * kg + lanes) * filter_size)[:, None] + columns[None, :]
    k_steps = tl.cdiv(kg, TILE_K)
    steps = taps_d * taps_h * taps_w * k_steps
    k_step, tap_w, tap_h, tap_d = 0, 0, 0, 0
    if SPLIT:
        share = tl.cdiv(steps, tl.num_programs(2))
        done = tl.program_id(2) * share
        steps = tl.minimum(share, steps - done)
        across, down = tl.maximum(taps_w, 1), tl.maximum(taps_h, 1)
        k_step, tap = done % k_steps, done // k_steps
        tap_w, tap_h, tap_d = tap % across, tap // across % down, tap // across // down

    # Taps and channels are one loop, so that the pipeline does not drain between taps.
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for _ in range(steps):
        d, h, v = origin_d - tap_d * shift_d, origin_h - tap_h * shift_h, origin_w - tap_w * shift_w
        inside = live & (at_h + h >= 0) & (at_h + h < ho) & (at_w + v >= 0) & (at_w + v < wo)
        tap_index = (first_h + tap_h * spacing_h) * x + first_w + tap_w * spacing_w
        pixel = h * wo + v
        if VOLUME:
            inside &= (at_d + d >= 0) & (at_d + d < do)
            tap_index += (first_d + tap_d * spacing_d) * y * x
            pixel += d * ho * wo
        in_k = lanes < kg - k_step * TILE_K
        a = tl.load(dy + (a_offsets + (pixel * k + k_step * TILE_K)), inside[:, None] & in_k[None, :], 0.0)
        b_start = k_step * TILE_K * filter_size + tap_index * cg
        b = tl.load(w + (b_offsets + b_start), in_k[:, None] & (columns < cg)[None, :], 0.0)
        total = tl.dot(a, b, total)
        next_tap = k_step + 1 == k_steps
        next_row = next_tap & (tap_w + 1 == taps_w)
        k_step = tl.where(next_tap, 0, k_step + 1)
        tap_w = tl.where(next_row, 0, tap_w + next_tap.to(tl.int32))
        tap_h += next_row.to(tl.int32)
        if VOLUME:
            tap_d += (tap_h == taps_h).to(tl.int32)
            tap_h = tl.where(tap_h == taps_h, 0, tap_h)

    at_d, at_h, at_w = at_d * stride_d + phase_d, at_h * stride_h + phase_h, at_w * stride_w + phase_w
    live &= (at_d < di) & (at_h < hi) & (at_w < wi)
    out = dx + (((((image * di + at_d) * hi + at_h) * wi + at_w) * c)[:, None] + columns[None, :])
    if SPLIT:
        tl.atomic_add(out, total, live[:, None] & (columns < cg)[None, :], sem="relaxed")
    else:
        tl.store(out, total, live[:, None] & (columns < cg)[None, :])


@triton.jit
def pointwise(
    dy, w, dx, pixels, groups, cg, kg,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr, VECTOR: tl.constexpr,
):  # fmt: skip
    """A 1x1 filter with unit stride and no padding is a plain GEMM for each group."""
    cg, kg = cg * VECTOR, kg * VECTOR
    c, k = groups * cg, groups * kg
    tiles_n = tl.cdiv(cg, TILE_N)
    columns = tl.program_id(0) % tiles_n * TILE_N + tl.arange(0, TILE_N)
    group = tl.program_id(0) // tiles_n % groups
    top = tl.program_id(0) // tiles_n // groups * TILE_M
    rows, lanes = tl.arange(0, TILE_M), tl.arange(0, TILE_K)
    live, in_n = (rows < pixels - top)[:, None], (columns < cg)[None, :]
    a_at = dy + (top.to(tl.int64) * k + group * kg) + (rows[:, None] * k + lanes[None, :])
    b_at = w + ((group * kg + lanes[:, None]) * cg + columns[None, :])
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for step in range(tl.cdiv(kg, TILE_K)):
        in_k = lanes < kg - step * TILE_K
        a = tl.load(a_at + step * TILE_K, live & in_k[None, :], 0.0)
        b = tl.load(b_at + step * TILE_K * cg, in_k[:, None] & in_n, 0.0)
        total = tl.dot(a, b, total)
    tl.store(
        dx + (top.to(tl.int64) * c + group * cg) + (rows[:, None] * c + columns[None, :]), total, live & in_n
    )


@triton.jit
def direct(
    dy, w, dx, n, c, di, hi, wi, do, ho, wo, z, y, x,
    stride_d, stride_h, stride_w, pad_d, pad_h, pad_w, dilation_d, dilation_h, dilation_w,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, VECTOR: tl.constexpr, VOLUME: tl.constexpr,
):  # fmt: skip
    """Depthwise with one filter a channel: a tile of a phase's pixels by channels, a tap at a time."""
    c *= VECTOR
    if not VOLUME:
        di, do, z, stride_d, pad_d, dilation_d = 1, 1, 1, 1, 0, 1
    phase = tl.program_id(1)
    phase_w, phase_h, phase_d = (
        phase % stride_w,
        phase // stride_w % stride_h,
        phase // stride_w // stride_h % stride_d,
    )
    first_d, spacing_d, taps_d, origin_d, shift_d = taps(phase_d, pad_d, stride_d, dilation_d, z)
    first_h, spacing_h, taps_h, origin_h, shift_h = taps(phase_h, pad_h, stride_h, dilation_h, y)
    first_w, spacing_w, taps_w, origin_w, shift_w = taps(phase_w, pad_w, stride_w, dilation_w, x)

    tiles_n = tl.cdiv(c, TILE_N)
    channels = (tl.program_id(0) % tiles_n * TILE_N + tl.arange(0, TILE_N))[None, :]
    top = tl.program_id(0) // tiles_n * TILE_M
    depth, height, width = tl.cdiv(di, stride_d), tl.cdiv(hi, stride_h), tl.cdiv(wi, stride_w)
    first_image = top // (depth * height * width)
    dy += first_image.to(tl.int64) * (do * ho * wo) * c
    dx += first_image.to(tl.int64) * (di * hi * wi) * c
    rows = (top - first_image * (depth * height * width) + tl.arange(0, TILE_M))[:, None]
    at_w, at_h, at_d = rows % width, rows // width % height, rows // width // height % depth
    image = rows // width // height // depth
    live = (image < n - first_image) & (channels < c)
    offsets = (((image * do + at_d) * ho + at_h) * wo + at_w) * c + channels
    w += channels * (z * y * x)

    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for tap_d in range(taps_d):
        d = origin_d - tap_d * shift_d
        for tap_h in range(taps_h):
            h = origin_h - tap_h * shift_h
            in_row = live & (at_d + d >= 0) & (at_d + d < do) & (at_h + h >= 0) & (at_h + h < ho)
            row = ((first_d + tap_d * spacing_d) * y + first_h + tap_h * spacing_h) * x + first_w
            for tap_w in range(taps_w):
                v = origin_w - tap_w * shift_w
                inside = in_row & (at_w + v >= 0) & (at_w + v < wo)
                value = tl.load(dy + (offsets + ((d * ho + h) * wo + v) * c), inside, 0.0)
                weight = tl.load(w + (row + tap_w * spacing_w), channels < c, 0.0)
                total += value.to(tl.float32) * weight.to(tl.float32)

    at_d, at_h, at_w = at_d * stride_d + phase_d, at_h * stride_h + phase_h, at_w * stride_w + phase_w
    live &= (at_d < di) & (at_h < hi) & (at_w < wi)
    tl.store(dx + ((((image * di + at_d) * hi + at_h) * wi + at_w) * c + channels), total, live)
