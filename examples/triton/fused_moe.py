"""A mixture-of-experts layer in one kernel: gate and up projections, SiLU, down projection and weighted sum.

A block takes some rows of one expert and a slice of its `width`, and adds its share to the fp32 output with atomics.
So an autotuner needs `reset_to_zero=["out"]`. `hidden` and `width` are multiples of 128.
"""

import itertools
import random

import torch
import triton
import triton.language as tl

MOST_EXPERTS = tl.constexpr(256)
KEY = ["tokens", "experts", "topk", "hidden", "width"]
CONFIGS = [
    {"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k, "num_warps": warps, "num_stages": stages}
    for m, n, k, warps, stages in itertools.product(
        (16, 32, 64), (32, 64, 128), (32, 64, 128), (4, 8), (2, 3, 4)
    )
    if (stages - 1) * k * (m + 2 * n) <= 2**16  # the rest would not fit in shared memory
]


@triton.jit(do_not_specialize=["tokens", "experts", "topk"])
def fused_moe(
    x, gate, up, down, weights, order, counts, out, tokens, experts, topk, hidden, width,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    # `order` lists the (token, choice) pairs expert by expert, and `counts` says how many each expert has.
    tile, each = tl.program_id(1), tl.arange(0, MOST_EXPERTS)
    count = tl.load(counts + each, each < experts, 0)
    tiles = tl.cdiv(count, BLOCK_M)
    earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32))
    if expert >= experts:
        return
    place = (tile - tl.sum(tl.where(earlier, tiles, 0))) * BLOCK_M + tl.arange(0, BLOCK_M)
    present = place < tl.load(counts + expert)
    pair = tl.load(order + tl.sum(tl.where(earlier, count, 0)) + place, present, 0)

    columns, depth = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    rows = (pair // topk)[:, None] * hidden + depth[None, :]
    first = expert.to(tl.int64) * width * hidden
    gate += first + columns[None, :] * hidden + depth[:, None]
    up += first + columns[None, :] * hidden + depth[:, None]
    gated, linear = tl.zeros((BLOCK_M, BLOCK_N), tl.float32), tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, hidden, BLOCK_K):
        values = tl.load(x + rows + start)
        gated = tl.dot(values, tl.load(gate + start), gated)
        linear = tl.dot(values, tl.load(up + start), linear)
    active = (gated * tl.sigmoid(gated) * linear).to(x.dtype.element_ty)

    weight = tl.load(weights + pair)
    down += first + columns[:, None] * hidden + depth[None, :]
    for start in range(0, hidden, BLOCK_K):
        share = tl.dot(active, tl.load(down + start)) * weight[:, None]
        tl.atomic_add(out + rows + start, share, present[:, None], sem="relaxed")


def problems(count, seed=0):
    """Distinct layers, as one of several GPUs would hold them, from decoding to prefill."""
    draw, found = random.Random(seed), {}
    while len(found) < count:
        experts, topk = draw.choice([(8, 2), (16, 1), (32, 4), (64, 6), (64, 8), (128, 8)])
        problem = {"tokens": round(2 ** draw.uniform(0, 11)), "experts": experts, "topk": topk}
        problem |= {"hidden": draw.choice((1024, 2048, 4096)), "width": draw.choice((128, 256, 384, 768))}
        found[str(problem)] = problem
    return list(found.values())


def inputs(problem, device=None):
    """The routing is done here, so that `run` is the layer alone. `dtype` is bf16 unless it is fp16."""
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    like = {"device": device, "dtype": torch.float16 if problem.get("dtype") == "fp16" else torch.bfloat16}
    tokens, experts, topk, hidden, width = (problem[name] for name in KEY)
    x = torch.randn(tokens, hidden, **like)
    gate, up, down = (torch.randn(experts, width, hidden, **like) * hidden**-0.5 for _ in range(3))
    scores, chosen = torch.randn(tokens, experts, device=device).topk(topk)
    order = chosen.flatten().argsort(stable=True).int()
    counts = torch.bincount(chosen.flatten(), minlength=experts).int()
    return x, gate, up, down, scores.softmax(1), order, counts


def run(x, gate, up, down, weights, order, counts, kernel=fused_moe, **config):
    """Give one of `CONFIGS`, or an autotuned `kernel` and no config."""
    (tokens, topk), (experts, width, hidden) = weights.shape, gate.shape
    out = torch.zeros(tokens, hidden, dtype=torch.float32, device=x.device)

    def grid(meta):
        # Each expert in use may have one partly filled tile. The blocks that are left over return at once.
        return width // meta["BLOCK_N"], tokens * topk // meta["BLOCK_M"] + min(experts, tokens * topk)

    kernel[grid](
        x, gate, up, down, weights, order, counts, out, tokens, experts, topk, hidden, width, **config
    )
    return out


def reference(x, gate, up, down, weights, order, counts):
    out = torch.zeros(x.shape, dtype=torch.float32, device=x.device)
    for expert, pairs in enumerate(order.long().split(counts.tolist())):
        rows = pairs // weights.shape[1]
        values = x[rows].float()
        active = torch.nn.functional.silu(values @ gate[expert].float().T) * (values @ up[expert].float().T)
        share = active.to(x.dtype).float() @ down[expert].float()
        out.index_add_(0, rows, share * weights.flatten()[pairs, None])
    return out
