"""An fp8 GEMM with block scales, as in DeepSeek-V3: out(m, n) = x(m, k) @ w(n, k).T.

`x` has a scale for each 1 x 128 block, and `w` for each 128 x 128 block. `n` and `k` are multiples of 128.
"""

import itertools
import random

import torch
import triton
import triton.language as tl

SCALE_BLOCK = tl.constexpr(128)
KEY = ["m", "n", "k"]
CONFIGS = [
    {"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k, "GROUP_M": group, "num_warps": warps, "num_stages": stages}
    for m, n, k, group, warps, stages in itertools.product(
        (16, 32, 64, 128), (32, 64, 128), (64, 128), (1, 8), (4, 8), (3, 4)
    )
    if m >= 64 or group == 1  # short tiles are for problems with too few rows to group
]


@triton.jit(do_not_specialize=["m"])
def block_scale_gemm(
    x, w, x_scale, w_scale, out, m, n, k,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr,
):  # fmt: skip
    tiles_m, tiles_n = tl.cdiv(m, BLOCK_M), n // BLOCK_N
    tile = tl.program_id(0)
    tile_m, tile_n = tl.swizzle2d(tile // tiles_n, tile % tiles_n, tiles_m, tiles_n, GROUP_M)
    rows = tile_m * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
    read_rows, depth = tl.minimum(rows, m - 1), tl.arange(0, BLOCK_K)
    x += read_rows[:, None] * k + depth[None, :]
    w += columns[None, :] * k + depth[:, None]
    x_scale += read_rows * (k // SCALE_BLOCK)
    w_scale += tile_n * BLOCK_N // SCALE_BLOCK * (k // SCALE_BLOCK)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, k, BLOCK_K):
        scale = tl.load(x_scale + start // SCALE_BLOCK) * tl.load(w_scale + start // SCALE_BLOCK)
        total += tl.dot(tl.load(x + start), tl.load(w + start)) * scale[:, None]
    tl.store(out + rows[:, None] * n + columns[None, :], total, rows[:, None] < m)


def problems(count, seed=0):
    """Distinct linear layers of language models, from decoding to prefill."""
    draw, found = random.Random(seed), {}
    widths = (512, 1024, 1536, 2048, 3072, 4096, 5120, 7168, 8192)
    while len(found) < count:
        problem = {"m": round(2 ** draw.uniform(0, 12)), "n": draw.choice(widths), "k": draw.choice(widths)}
        found[str(problem)] = problem
    return list(found.values())


def inputs(problem, device=None):
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    m, n, k = (problem[name] for name in KEY)
    x, w = (torch.randn(rows, k, device=device).to(torch.float8_e4m3fn) for rows in (m, n))
    x_scale, w_scale = (torch.rand(rows, k // 128, device=device) + 0.5 for rows in (m, n // 128))
    return x, w, x_scale, w_scale


def run(x, w, x_scale, w_scale, kernel=block_scale_gemm, **config):
    """Give one of `CONFIGS`, or an autotuned `kernel` and no config."""
    (m, k), n = x.shape, len(w)
    out = torch.empty(m, n, dtype=torch.bfloat16, device=x.device)

    def grid(meta):
        return (triton.cdiv(m, meta["BLOCK_M"]) * (n // meta["BLOCK_N"]),)

    kernel[grid](x, w, x_scale, w_scale, out, m, n, k, **config)
    return out


def reference(x, w, x_scale, w_scale):
    x = x.float() * x_scale.repeat_interleave(128, 1)
    w = w.float() * w_scale.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return (x @ w.T).to(torch.bfloat16)
