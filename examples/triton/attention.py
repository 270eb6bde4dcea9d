"""The forward pass of flash attention, with grouped queries. A causal mask is aligned to the last query.

Tensors are (batch, heads, sequence, head_dim). Only `head_dim`, a power of two, is compiled in.
"""

import itertools
import random

import torch
import triton
import triton.language as tl

KEY = ["batch", "heads", "kv_heads", "seq_q", "seq_k", "head_dim", "causal"]
CONFIGS = [
    {"BLOCK_M": m, "BLOCK_N": n, "num_warps": warps, "num_stages": stages}
    for m, n, warps, stages in itertools.product((16, 32, 64, 128), (16, 32, 64, 128), (2, 4, 8), (1, 2, 3))
    if m <= 16 * warps or (m, warps) == (128, 4)  # more rows a warp would spill registers
]


@triton.jit
def _attend(
    queries, k, v, total, top, weight, first, last, limit, seq_k, BLOCK_N: tl.constexpr, MASKED: tl.constexpr
):
    """Take in the keys from `first` to `last`. Where `MASKED`, each query sees those below its `limit`."""
    head_dim: tl.constexpr = queries.shape[1]
    depth = tl.arange(0, head_dim)
    for start in range(first, last, BLOCK_N):
        keys = start + tl.arange(0, BLOCK_N)
        read = tl.minimum(keys, seq_k - 1) if MASKED else keys
        scores = tl.dot(queries, tl.load(k + read[None, :] * head_dim + depth[:, None]))
        scores *= head_dim**-0.5 * 1.4426950408889634  # log2(e), for exp2
        if MASKED:
            scores = tl.where(keys[None, :] < limit[:, None], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        shares, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        values = tl.load(v + read[:, None] * head_dim + depth[None, :])
        total = tl.dot(shares.to(values.dtype), values, total * fade[:, None])
        top, weight = new_top, weight * fade + tl.sum(shares, 1)
    return total, top, weight


@triton.jit(do_not_specialize=["batch", "heads", "kv_heads", "seq_q", "seq_k", "causal"])
def attention(
    q, k, v, out, batch, heads, kv_heads, seq_q, seq_k, head_dim: tl.constexpr, causal,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    head, first_row = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK_M
    rows = first_row + tl.arange(0, BLOCK_M)
    places = (head * seq_q + rows[:, None]) * head_dim + tl.arange(0, head_dim)[None, :]
    queries = tl.load(q + places, rows[:, None] < seq_q, 0.0)
    k += head // (heads // kv_heads) * seq_k * head_dim
    v += head // (heads // kv_heads) * seq_k * head_dim

    ahead = tl.where(causal != 0, seq_k - seq_q + 1, seq_k)
    limit = tl.minimum(rows + ahead, seq_k)
    unmasked = tl.minimum(first_row + ahead, seq_k) // BLOCK_N * BLOCK_N
    last = tl.minimum(first_row + BLOCK_M - 1 + ahead, seq_k)
    total = tl.zeros((BLOCK_M, head_dim), tl.float32)
    top, weight = tl.full((BLOCK_M,), float("-inf"), tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    total, top, weight = _attend(queries, k, v, total, top, weight, 0, unmasked, limit, seq_k, BLOCK_N, False)
    total, top, weight = _attend(
        queries, k, v, total, top, weight, unmasked, last, limit, seq_k, BLOCK_N, True
    )
    tl.store(out + places, total / weight[:, None], rows[:, None] < seq_q)


def problems(count, seed=0):
    """Distinct prefill calls, some of which continue a cached prefix."""
    draw, found = random.Random(seed), {}
    while len(found) < count:
        heads, kv_heads = draw.choice([(4, 1), (8, 1), (8, 2), (16, 4), (16, 16), (28, 4), (32, 8)])
        seq_q = round(2 ** draw.uniform(4, 11))
        seq_k = seq_q + draw.choice([0, round(2 ** draw.uniform(5, 12))])
        values = round(2 ** draw.uniform(0, 3)), heads, kv_heads, seq_q, seq_k, 128, draw.choice([1, 1, 0])
        found[values] = dict(zip(KEY, values, strict=True))
    return list(found.values())


def inputs(problem, device=None):
    """`dtype` is bf16 unless it is fp16."""
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    like = {"device": device, "dtype": torch.float16 if problem.get("dtype") == "fp16" else torch.bfloat16}
    batch, heads, kv_heads, seq_q, seq_k, head_dim, causal = (problem[name] for name in KEY)
    k, v = (torch.randn(batch, kv_heads, seq_k, head_dim, **like) for _ in range(2))
    return torch.randn(batch, heads, seq_q, head_dim, **like), k, v, bool(causal)


def run(q, k, v, causal, kernel=attention, **config):
    """Give one of `CONFIGS`, or an autotuned `kernel` and no config."""
    (batch, heads, seq_q, head_dim), (_, kv_heads, seq_k, _) = q.shape, k.shape
    out = torch.empty_like(q)

    def grid(meta):
        return triton.cdiv(seq_q, meta["BLOCK_M"]), batch * heads

    kernel[grid](q, k, v, out, batch, heads, kv_heads, seq_q, seq_k, head_dim, int(causal), **config)
    return out


def reference(q, k, v, causal):
    seq_q, seq_k = q.shape[2], k.shape[2]
    seen = torch.ones(seq_q, seq_k, dtype=torch.bool, device=q.device).tril(
        seq_k - seq_q if causal else seq_k
    )
    k, v = (tensor.float().repeat_interleave(q.shape[1] // tensor.shape[1], 1) for tensor in (k, v))
    return torch.nn.functional.scaled_dot_product_attention(q.float(), k, v, seen).to(q.dtype)
