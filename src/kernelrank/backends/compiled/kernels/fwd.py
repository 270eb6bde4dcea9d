"""Forward convolution as an implicit GEMM, on channels-last tensors, with fp32 accumulation.

M is the output's pixels, N a group's filters, and K its taps and input channels. Channel counts arrive divided
by their vector width, as in dgrad.py. Offsets are 32-bit from a block's first image.
"""

import triton
import triton.language as tl

from kernelrank.backends.compiled.kernels.tiles import finish, locate, share, within


@triton.jit
def igemm_fwd(
    source, w, target, parts, part_lines, n, groups, cg, kg, di, hi, wi, do, ho, wo, z, y, x,
    stride_d, stride_h, stride_w, pad_d, pad_h, pad_w, dilation_d, dilation_h, dilation_w, by_d, by_h, by_w,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr, VECTOR: tl.constexpr,
    VECTOR_OUT: tl.constexpr, FILTER: tl.constexpr, VOLUME: tl.constexpr,
):  # fmt: skip
    """Each step along K stays within one tap. FILTER > 0 fixes a square filter, and VOLUME allows 3-D."""
    cg, kg = cg * VECTOR, kg * VECTOR_OUT
    c, k = groups * cg, groups * kg
    if FILTER:
        y, x = FILTER, FILTER
    if not VOLUME:
        di, do, z, stride_d, pad_d = 1, 1, 1, 1, 0
    tiles_n = tl.cdiv(kg, TILE_N)
    columns = tl.program_id(0) % tiles_n * TILE_N + tl.arange(0, TILE_N)
    group = tl.program_id(0) // tiles_n % groups
    top = tl.program_id(0) // tiles_n // groups * TILE_M
    first_image = locate(top, do, ho, wo, by_d, by_h, by_w, VOLUME)[0]
    source += first_image.to(tl.int64) * (di * hi * wi) * c + group * cg
    rows, lanes = tl.arange(0, TILE_M)[:, None], tl.arange(0, TILE_K)
    live = rows < n * do * ho * wo - top
    image, at_d, at_h, at_w = locate(top + rows, do, ho, wo, by_d, by_h, by_w, VOLUME)
    at_d, at_h, at_w = at_d * stride_d - pad_d, at_h * stride_h - pad_h, at_w * stride_w - pad_w
    a_offsets = ((((image - first_image) * di + at_d) * hi + at_h) * wi + at_w) * c + lanes[None, :]
    at_w = tl.where(live, at_w, wi)  # which saves the loop a test
    b_offsets = (group * kg + columns[None, :]) * (z * y * x * cg) + lanes[:, None]

    k_steps = tl.cdiv(cg, TILE_K)
    k_step, steps = share(z * y * x * k_steps)
    tap_d, tap_h, tap_w = 0, 0, 0
    if FILTER != 1:
        k_step, tap = k_step % k_steps, k_step // k_steps
        tap_d, tap_h, tap_w = tap // x // y, tap // x % y, tap % x

    # Taps and channels are one loop, so that the pipeline does not drain between taps.
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for _ in range(steps):
        h, v = tap_h * dilation_h, tap_w * dilation_w
        inside = within(at_h + h, hi) & within(at_w + v, wi)
        pixel, tap_index = h * wi + v, tap_h * x + tap_w
        if VOLUME:
            inside &= within(at_d + tap_d * dilation_d, di)
            pixel += tap_d * dilation_d * hi * wi
            tap_index += tap_d * y * x
        in_k = lanes < cg - k_step * TILE_K
        used = in_k[:, None] & (columns < kg)[None, :]
        a = tl.load(source + (pixel * c + k_step * TILE_K) + a_offsets, inside & in_k[None, :], 0.0)
        b = tl.load(w + (tap_index * cg + k_step * TILE_K) + b_offsets, used, 0.0)
        total = tl.dot(a, b, total)
        k_step += 1
        if FILTER != 1:
            next_tap = k_step == k_steps
            next_row = next_tap & (tap_w + 1 == x)
            k_step = tl.where(next_tap, 0, k_step)
            tap_w = tl.where(next_row, 0, tap_w + next_tap.to(tl.int32))
            tap_h += next_row.to(tl.int32)
            if VOLUME:
                tap_d += (tap_h == y).to(tl.int32)
                tap_h = tl.where(tap_h == y, 0, tap_h)

    start, offsets = top.to(tl.int64) * k + group * kg, rows * k + columns[None, :]
    finish(target, parts, part_lines, start, offsets, total, live & (columns < kg)[None, :])
