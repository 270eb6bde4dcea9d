"""Fwd and wgrad from their definitions, in plain fp32. They share no code with the ranked kernels."""

import triton
import triton.language as tl


@triton.jit
def reads(
    pixel, tap, n, di, hi, wi, do, ho, wo, y, x,
    stride_d, stride_h, stride_w, pad_d, pad_h, pad_w, dilation_d, dilation_h, dilation_w,
):  # fmt: skip
    """The input pixel that `tap` reads for an output pixel, and whether there is one."""
    image = pixel // (do * ho * wo)
    d = pixel // (ho * wo) % do * stride_d + tap // (y * x) * dilation_d - pad_d
    h = pixel // wo % ho * stride_h + tap // x % y * dilation_h - pad_h
    v = pixel % wo * stride_w + tap % x * dilation_w - pad_w
    exists = (image < n) & (d >= 0) & (d < di) & (h >= 0) & (h < hi) & (v >= 0) & (v < wi)
    return ((image.to(tl.int64) * di + d) * hi + h) * wi + v, exists


@triton.jit
def fwd_reference(
    source, w, expected, n, groups, cg, kg, di, hi, wi, do, ho, wo, z, y, x,
    stride_d, stride_h, stride_w, pad_d, pad_h, pad_w, dilation_d, dilation_h, dilation_w,
    WIDE: tl.constexpr,
):  # fmt: skip
    """64 pixels by 32 filters a block. WIDE keeps those within one group, which allows a matrix product."""
    c, k = groups * cg, groups * kg
    span = kg if WIDE else k
    tiles = tl.cdiv(span, 32) * (k // span)
    place = tl.program_id(0) % tl.cdiv(span, 32) * 32 + tl.arange(0, 32)[None, :]
    group = tl.program_id(0) % tiles // tl.cdiv(span, 32) if WIDE else place // kg
    out = group * kg + place % kg
    pixel = tl.program_id(0) // tiles * 64 + tl.arange(0, 64)[:, None]
    total = tl.zeros((64, 32), tl.float32)
    for tap in range(z * y * x):
        at, exists = reads(
            pixel, tap, n, di, hi, wi, do, ho, wo, y, x,
            stride_d, stride_h, stride_w, pad_d, pad_h, pad_w, dilation_d, dilation_h, dilation_w,
        )  # fmt: skip
        a_at, b_at = source + at * c + group * cg, w + (out * z * y * x + tap) * cg
        if WIDE:
            for start in range(0, cg, 16):
                ins = start + tl.arange(0, 16)
                a = tl.load(a_at + ins[None, :], exists & (ins < cg)[None, :], 0.0)
                b = tl.load(b_at + ins[:, None], (ins < cg)[:, None] & (place < span), 0.0)
                total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
        else:
            for channel in range(cg):
                a = tl.load(a_at + channel, exists & (place < span), 0.0)
                total += a.to(tl.float32) * tl.load(b_at + channel, place < span, 0.0).to(tl.float32)
    tl.store(expected + pixel.to(tl.int64) * k + out, total, (pixel < n * do * ho * wo) & (place < span))


@triton.jit
def wgrad_reference(
    source, dy, expected, stretch, n, groups, cg, kg, di, hi, wi, do, ho, wo, z, y, x,
    stride_d, stride_h, stride_w, pad_d, pad_h, pad_w, dilation_d, dilation_h, dilation_w,
    WIDE: tl.constexpr,
):  # fmt: skip
    """A block adds one tap's sums over a `stretch` of pixels to the zeroed output.

    It takes 32 filters by 32 channels of one group if WIDE, and else any 32 pairs of a filter and a channel.
    """
    c, k, taps, pixels = groups * cg, groups * kg, z * y * x, n * do * ho * wo
    tap, block, lanes = tl.program_id(0) % taps, tl.program_id(0) // taps, tl.arange(0, 32)
    if WIDE:
        group = block // tl.cdiv(cg, 32) // tl.cdiv(kg, 32)
        out = group * kg + block // tl.cdiv(cg, 32) % tl.cdiv(kg, 32) * 32 + lanes
        channel = block % tl.cdiv(cg, 32) * 32 + lanes
        has_out, has_channel = out < (group + 1) * kg, channel < cg
    else:
        out, channel = (block * 32 + lanes) // cg, (block * 32 + lanes) % cg
        group, has_out, has_channel = out // kg, out < k, out < k
    total = tl.zeros((32, 32), tl.float32)
    for start in range(0, stretch, 32):
        pixel = tl.program_id(1) * stretch + start + lanes[:, None]
        at, exists = reads(
            pixel, tap, n, di, hi, wi, do, ho, wo, y, x,
            stride_d, stride_h, stride_w, pad_d, pad_h, pad_w, dilation_d, dilation_h, dilation_w,
        )  # fmt: skip
        a = tl.load(dy + pixel.to(tl.int64) * k + out[None, :], (pixel < pixels) & has_out[None, :], 0.0)
        b = tl.load(source + at * c + (group * cg + channel)[None, :], exists & has_channel[None, :], 0.0)
        if WIDE:
            total = tl.dot(a.to(tl.float32).T, b.to(tl.float32), total, input_precision="ieee")
        else:
            total += a.to(tl.float32) * b.to(tl.float32)
    if WIDE:
        place = (out[:, None] * taps + tap) * cg + channel[None, :]
        tl.atomic_add(expected + place, total, has_out[:, None] & has_channel[None, :], sem="relaxed")
    else:
        tl.atomic_add(expected + (out * taps + tap) * cg + channel, tl.sum(total, 0), has_out, sem="relaxed")
