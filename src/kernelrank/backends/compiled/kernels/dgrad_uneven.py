"""The implicit GEMM of dgrad.py, with one vector width for dy and another for w and dx."""

import triton
import triton.language as tl

from kernelrank.backends.compiled.kernels.dgrad import igemm


@triton.jit
def uneven(
    dy, w, dx, n, groups, cg, kg, di, hi, wi, do, ho, wo, z, y, x,
    stride_d, stride_h, stride_w, pad_d, pad_h, pad_w, dilation_d, dilation_h, dilation_w,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr, VECTOR: tl.constexpr,
    VECTOR_DY: tl.constexpr, VOLUME: tl.constexpr,
):  # fmt: skip
    igemm(
        dy, w, dx, n, groups, cg * VECTOR, kg * VECTOR_DY, di, hi, wi, do, ho, wo, z, y, x,
        stride_d, stride_h, stride_w, pad_d, pad_h, pad_w, dilation_d, dilation_h, dilation_w,
        TILE_M, TILE_N, TILE_K, VECTOR=1, FILTER=0, VOLUME=VOLUME, SPLIT=0,
    )  # fmt: skip
