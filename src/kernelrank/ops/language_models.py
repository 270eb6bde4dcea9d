"""Attention, mixture-of-experts and RMSNorm, declared as a user would, with the layers of open models."""

from collections.abc import Collection
from functools import cache
from typing import NamedTuple

from kernelrank.core.records.operation import Operation


class _Model(NamedTuple):
    """Sizes from each model's published configuration. `expert_width` is one expert's intermediate size."""

    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    experts: int = 0
    topk: int = 0
    expert_width: int = 0


_MODELS = {
    "gpt2-large": _Model(1280, 20, 20, 64),
    "llama2-7b": _Model(4096, 32, 32, 128),
    "llama2-13b": _Model(5120, 40, 40, 128),
    "llama3.2-1b": _Model(2048, 32, 8, 64),
    "llama3.2-3b": _Model(3072, 24, 8, 128),
    "llama3-8b": _Model(4096, 32, 8, 128),
    "llama3-70b": _Model(8192, 64, 8, 128),
    "llama3.1-405b": _Model(16384, 128, 8, 128),
    "llama4-scout": _Model(5120, 40, 8, 128, 16, 1, 8192),
    "qwen2.5-0.5b": _Model(896, 14, 2, 64),
    "qwen2.5-7b": _Model(3584, 28, 4, 128),
    "qwen3-32b": _Model(5120, 64, 8, 128),
    "qwen1.5-moe": _Model(2048, 16, 16, 128, 60, 4, 1408),
    "qwen3-30b-a3b": _Model(2048, 32, 4, 128, 128, 8, 768),
    "qwen3-235b-a22b": _Model(4096, 64, 4, 128, 128, 8, 1536),
    "gemma-7b": _Model(3072, 16, 16, 256),
    "gemma2-9b": _Model(3584, 16, 8, 256),
    "gemma2-27b": _Model(4608, 32, 16, 128),
    "mistral-large": _Model(12288, 96, 8, 128),
    "mixtral-8x7b": _Model(4096, 32, 8, 128, 8, 2, 14336),
    "mixtral-8x22b": _Model(6144, 48, 8, 128, 8, 2, 16384),
    "olmoe": _Model(2048, 16, 16, 128, 64, 8, 1024),
    "gpt-oss-20b": _Model(2880, 64, 8, 64, 32, 4, 2880),
    "gpt-oss-120b": _Model(2880, 64, 8, 64, 128, 4, 2880),
    # DeepSeek's latent attention is another operation, so only its experts and norms count.
    "deepseek-v2-lite": _Model(2048, 0, 0, 0, 64, 6, 1408),
    "deepseek-v3": _Model(7168, 0, 0, 0, 256, 8, 2048),
}
_WAYS = (1, 2, 4, 8)  # of tensor parallelism
NAMES = ("attention_prefill", "attention_decode", "moe_gemm", "rmsnorm")


def _layers(names: str, values: Collection[tuple[int, ...]]) -> list[dict[str, int]]:
    return [dict(zip(names.split(), layer, strict=True)) for layer in sorted(values)]


def _attention_layers() -> list[dict[str, int]]:
    """KV heads are shared out among the GPUs, or copied where there are fewer of them than GPUs."""
    shards = {
        (m.heads // ways, max(m.kv_heads // ways, 1), m.head_dim)
        for m in _MODELS.values()
        for ways in _WAYS
        if m.heads and m.heads % ways == 0 and max(m.kv_heads, ways) % min(m.kv_heads, ways) == 0
    }
    return _layers("heads kv_heads head_dim", shards)


def _expert_layers() -> list[dict[str, int]]:
    """A layer's two grouped products: the gate and up projections together, and then the down projection."""
    shards = {
        (m.experts, m.topk, n, k)
        for m in _MODELS.values()
        for width in (m.expert_width // ways for ways in _WAYS if m.experts)
        for n, k in ((2 * width, m.hidden), (m.hidden, width))
    }
    return _layers("experts topk n k", shards)


def _sizes(names: str) -> dict[str, str]:
    return {"dtype": "type"} | dict.fromkeys(names.split(), "size")


_HALVES = {"values": ["bf16", "fp16"]}
# A block holds its queries, and steps through the keys and values `tile_n` at a time.
_KV_LOOP = {
    "gemm_n": "head_dim",
    "run_k": "seq_k",
    "step": "tile_n",
    "tiles_n": "1",
    "fill_n": "1",
    "step_bytes": "2 * tile_n * head_dim * element_bytes",
    "tile_area": "tile_m * head_dim",
    "score_area": "tile_m * tile_n",
}


def _prefill() -> Operation:
    return Operation(
        "attention_prefill",
        fields=_sizes("batch heads kv_heads seq_q seq_k head_dim") | {"causal": "flag"},
        derived={
            # A causal mask is aligned to the last query, so it hides a triangle at the end of the keys.
            "reach": "min(seq_q, seq_k)",
            "scores": "reach * (seq_k - (reach - 1) / 2) if causal else seq_q * seq_k",
            "flops": "4 * batch * heads * scores * head_dim",
            "bytes": "2 * batch * (heads * seq_q + kv_heads * seq_k) * head_dim * element_bytes",
        },
        features={
            "group": "heads / kv_heads",
            "gemm_m": "seq_q",
            "gemm_k": "scores / seq_q",
            "gemm_count": "batch * heads",
            **_KV_LOOP,
        },
        regimes={
            "causal": "causal",
            "not causal": "not causal",
            "under 256 queries": "seq_q < 256",
            "2,048 queries or more": "seq_q >= 2048",
            "more keys than queries": "seq_k > seq_q",
            "grouped queries": "heads > kv_heads",
        },
        vary={
            "dtype": _HALVES,
            "causal": {"values": [1, 1, 0]},
            "batch": [1, 64],
            "seq_q": [16, 16384],
            "seq_k": {"min": 16, "max": 32768, "often": "seq_q"},
        },
        layers=_attention_layers(),
        require=["divisible(heads, kv_heads)", "seq_q <= seq_k or not causal"],
    )


def _decode() -> Operation:
    return Operation(
        "attention_decode",
        fields=_sizes("batch heads kv_heads seq_k head_dim"),
        derived={
            "flops": "4 * batch * heads * seq_k * head_dim",
            "bytes": "2 * batch * (heads + kv_heads * seq_k) * head_dim * element_bytes",
        },
        features={
            "gemm_m": "heads / kv_heads",
            "tile_m": ("tile_m", "max(gemm_m, 16)"),  # a KV head's queries, padded for the matrix unit
            "gemm_k": "seq_k",
            "gemm_count": "batch * kv_heads",
            "keys_per_split": "seq_k / split_k",
            **_KV_LOOP,
        },
        regimes={
            "batch under 8": "batch < 8",
            "batch of 64 or more": "batch >= 64",
            "under 1,024 keys": "seq_k < 1024",
            "8,192 keys or more": "seq_k >= 8192",
            "grouped queries": "heads > kv_heads",
        },
        vary={"dtype": _HALVES, "batch": [1, 512], "seq_k": [64, 65536]},
        layers=_attention_layers(),
        require=["divisible(heads, kv_heads)"],
    )


def _moe() -> Operation:
    return Operation(
        "moe_gemm",
        fields=_sizes("tokens experts topk n k"),
        derived={
            # The expected number that get a token, if routing is even.
            "active_experts": "experts * (1 - pow(max(1 - topk / experts, 0), tokens))",
            "flops": "2 * tokens * topk * n * k",
            "activation_bytes": "tokens * (k * element_bytes + topk * n * max(element_bytes, 2))",
            "bytes": "active_experts * n * k * element_bytes + activation_bytes",
            "memory": "experts * n * k * element_bytes + activation_bytes",
        },
        features={
            "gemm_m": "tokens * topk / active_experts",
            "gemm_n": "n",
            "gemm_k": "k",
            "gemm_count": "active_experts",
            "run_k": "k",
            # Experts get unequal shares of the rows, so on average the last tile of each is half full.
            "tiles_m": "max(gemm_m / tile_m + 0.5, 1)",
        },
        regimes={
            "idle experts": "tokens * topk < experts",
            "under 16 rows an expert": "tokens * topk < 16 * experts",
            "128 rows an expert or more": "tokens * topk >= 128 * experts",
            "64 experts or more": "experts >= 64",
        },
        vary={"dtype": {"values": ["fp8", "bf16", "fp16"]}, "tokens": [1, 16384]},
        layers=_expert_layers(),
        require=["topk <= experts"],
    )


def _rmsnorm() -> Operation:
    widths = {(width,) for m in _MODELS.values() for width in (m.hidden, m.head_dim) if width}
    return Operation(
        "rmsnorm",
        fields=_sizes("rows columns"),
        derived={"flops": "4 * rows * columns", "bytes": "(2 * rows + 1) * columns * element_bytes"},
        features={"row_bytes": "columns * element_bytes", "columns_per_warp": "columns / warps"},
        regimes={
            "under 64 rows": "rows < 64",
            "4,096 rows or more": "rows >= 4096",
            "up to 256 columns": "columns <= 256",
            "8,192 columns or more": "columns >= 8192",
        },
        vary={"rows": [1, 65536], "columns": {"min": 64, "max": 16384, "multiple": 8}},
        layers=_layers("columns", widths),  # the narrow ones normalise each head's queries and keys
    )


@cache
def declared(name: str) -> Operation:
    return dict(zip(NAMES, (_prefill, _decode, _moe, _rmsnorm), strict=True))[name]()
