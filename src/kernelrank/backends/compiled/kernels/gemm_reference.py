"""GEMM from its definition, in plain fp32 with 64-bit strides. It shares no code with the ranked kernels."""

import triton
import triton.language as tl


@triton.jit
def gemm_reference(a, b, expected, m, n, k, a_item, a_row, a_column, b_item, b_row, b_column):
    block = tl.program_id(0).to(tl.int64)
    i = block % tl.cdiv(m, 64) * 64 + tl.arange(0, 64)[:, None]
    j = block // tl.cdiv(m, 64) % tl.cdiv(n, 64) * 64 + tl.arange(0, 64)[None, :]
    item = block // tl.cdiv(m, 64) // tl.cdiv(n, 64)
    total = tl.zeros((64, 64), tl.float32)
    for start in range(0, k, 16):
        p = start + tl.arange(0, 16)
        left = tl.load(a + item * a_item + i * a_row + p[None, :] * a_column, (i < m) & (p < k)[None, :], 0.0)
        right = tl.load(
            b + item * b_item + p[:, None] * b_row + j * b_column, (p < k)[:, None] & (j < n), 0.0
        )
        total = tl.dot(left.to(tl.float32), right.to(tl.float32), total, input_precision="ieee")
    tl.store(expected + (item * n + j) * m + i, total, (i < m) & (j < n))
