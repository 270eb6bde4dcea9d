"""Dgrad from its definition, in plain fp32. It shares no index arithmetic with the ranked kernels."""

import triton
import triton.language as tl


@triton.jit
def source_of(at, pad, tap, dilation, stride, size):
    """The output position that `tap` links to input position `at`, and whether there is one."""
    reach = at + pad - tap * dilation
    return reach // stride, (reach >= 0) & (reach % stride == 0) & (reach // stride < size)


@triton.jit
def dgrad_reference(
    dy, w, expected, n, groups, cg, kg, di, hi, wi, do, ho, wo, z, y, x,
    stride_d, stride_h, stride_w, pad_d, pad_h, pad_w, dilation_d, dilation_h, dilation_w,
    WIDE: tl.constexpr,
):  # fmt: skip
    """64 pixels by 32 channels a block. WIDE keeps those within one group, which allows a matrix product."""
    c, k = groups * cg, groups * kg
    span = cg if WIDE else c
    tiles = tl.cdiv(span, 32) * (c // span)
    within = tl.program_id(0) % tl.cdiv(span, 32) * 32 + tl.arange(0, 32)[None, :]
    group = tl.program_id(0) % tiles // tl.cdiv(span, 32) if WIDE else within // cg
    channel = within % cg
    pixel = tl.program_id(0) // tiles * 64 + tl.arange(0, 64)[:, None]
    image, live = pixel // (di * hi * wi), pixel < n * di * hi * wi
    total = tl.zeros((64, 32), tl.float32)
    for tap in range(z * y * x):
        d, has_d = source_of(pixel // (hi * wi) % di, pad_d, tap // (y * x), dilation_d, stride_d, do)
        h, has_h = source_of(pixel // wi % hi, pad_h, tap // x % y, dilation_h, stride_h, ho)
        v, has_w = source_of(pixel % wi, pad_w, tap % x, dilation_w, stride_w, wo)
        linked = live & has_d & has_h & has_w
        a_at = dy + (((image.to(tl.int64) * do + d) * ho + h) * wo + v) * k + group * kg
        b_at = w + (group * kg * z * y * x + tap) * cg + channel
        terms = kg * tl.max(linked.to(tl.int32))  # under a long stride, most taps reach none of these pixels
        if WIDE:
            for start in range(0, terms, 16):
                outs = start + tl.arange(0, 16)
                a = tl.load(a_at + outs[None, :], linked & (outs < kg)[None, :], 0.0)
                b = tl.load(
                    b_at + outs[:, None] * (z * y * x * cg), (outs < kg)[:, None] & (within < span), 0.0
                )
                total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
        else:
            for out in range(terms):
                a = tl.load(a_at + out, linked & (within < span), 0.0)
                b = tl.load(b_at + out * (z * y * x * cg), within < span, 0.0)
                total += a.to(tl.float32) * b.to(tl.float32)
    tl.store(expected + pixel.to(tl.int64) * c + group * cg + channel, total, live & (within < span))
