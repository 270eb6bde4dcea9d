"""How other libraries name and key their config tables, for the readers here and the writers in `tables/`."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from kernelrank.core.errors import InputError, brief

# vLLM and SGLang

_CONFIG_FILE = re.compile(
    r"(?:E=(?P<E>\d+),)?N=(?P<N>\d+)(?:,K=(?P<K>\d+))?,device_name=(?P<device_name>[^,]+?)"
    r"(?:,dtype=(?P<dtype>\w+?))?(?:,block_shape=(?P<block_shape>\[\d+, ?\d+\]))?"
    r"(?:,per_channel_quant=(?P<per_channel_quant>True))?(?P<down>_down)?\.json"
)


def config_file_parts(name: str) -> dict[str, str] | None:
    """What the name of a vLLM or SGLang file states, in its order. A MoE file has `E`, and a GEMM file `K`."""
    found = _CONFIG_FILE.fullmatch(name)
    if not found or bool(found["E"]) == bool(found["K"]):
        return None
    return {part: text for part, text in found.groupdict().items() if text}


def config_file_name(parts: Mapping[str, object]) -> str:
    """The reverse of `config_file_parts`. Empty parts are left out."""
    stated = ",".join(f"{part}={value}" for part, value in parts.items() if value and part != "down")
    return f"{stated}{parts.get('down', '')}.json"


# AITER


class AiterTable(NamedTuple):
    """The columns of a tuned CSV after `gfx` and `cu_num`, and the variable that names another file."""

    key: tuple[str, ...]
    choice: tuple[str, ...]
    variable: str


_MNK = ("M", "N", "K")
_CK = ("kernelId", "splitK", "kernelName")
AITER_GEMM_TABLES = {
    "a8w8_blockscale_tuned_gemm": AiterTable(_MNK, ("libtype", *_CK), "AITER_CONFIG_GEMM_A8W8_BLOCKSCALE"),
    "a8w8_blockscale_bpreshuffle_tuned_gemm": AiterTable(
        _MNK, ("libtype", *_CK), "AITER_CONFIG_GEMM_A8W8_BLOCKSCALE_BPRESHUFFLE"
    ),
    "a8w8_tuned_gemm": AiterTable((*_MNK, "q_dtype_w"), _CK, "AITER_CONFIG_GEMM_A8W8"),
    "a8w8_bpreshuffle_tuned_gemm": AiterTable(
        (*_MNK, "q_dtype_w"), ("libtype", *_CK), "AITER_CONFIG_GEMM_A8W8_BPRESHUFFLE"
    ),
    "a4w4_blockscale_tuned_gemm": AiterTable(_MNK, _CK, "AITER_CONFIG_GEMM_A4W4"),
    "bf16_tuned_gemm": AiterTable(
        (*_MNK, "bias", "dtype", "outdtype", "scaleAB", "bpreshuffle"),
        ("libtype", "solidx", "splitK", "kernelName"),
        "AITER_CONFIG_GEMM_BF16",
    ),
    "a8w8_tuned_batched_gemm": AiterTable(("B", *_MNK), _CK, "AITER_CONFIG_A8W8_BATCHED_GEMM"),
    "bf16_tuned_batched_gemm": AiterTable(("B", *_MNK), _CK, "AITER_CONFIG_BF16_BATCHED_GEMM"),
}
AITER_MOE_TABLE = AiterTable(
    (
        "token", "model_dim", "inter_dim", "expert", "topk", "act_type", "dtype", "q_dtype_a", "q_dtype_w", "q_type",
        "use_g1u1", "doweight_stage1",
    ),
    ("block_m", "ksplit", "kernelName"),
    "AITER_CONFIG_FMOE",
)  # fmt: skip
# What AITER takes the architecture to be in a file that has no `gfx` column.
AITER_ARCH_BY_CUS = {256: "gfx950", 80: "gfx942", 304: "gfx942"}

# PyTorch's TunableOp

_TORCH_TYPES = {
    "fp64": "double", "fp32": "float", "fp16": "Half", "bf16": "BFloat16", "fp8": "Float8_e4m3fn",
    "bf8": "Float8_e5m2", "fp8_fnuz": "Float8_e4m3fnuz", "bf8_fnuz": "Float8_e5m2fnuz",
}  # fmt: skip
_OUR_TYPES = {theirs: ours for ours, theirs in _TORCH_TYPES.items()}
_TYPE = "|".join(_OUR_TYPES)
_OPERATOR = re.compile(
    rf"(Gemm|GemmAndBias|GemmStridedBatched|ScaledGemm)TunableOp_({_TYPE})(?:_({_TYPE})_({_TYPE}))?_[NT]{{2}}"
)
_SIGNATURE = re.compile(
    r"(?P<trans>[nt]{2})_(?P<m>\d+)_(?P<n>\d+)_(?P<k>\d+)(?:_B_(?P<batch>\d+))?"
    r"(?:_ld_(?P<lda>\d+)_(?P<ldb>\d+)_(?P<ldc>\d+))?(?:_rw_(?P<rowwise>[01])_bias_(?P<bias>\w+))?"
)


def leading_dimensions(gemm: Mapping[str, Any]) -> dict[str, int]:
    """Those that a GEMM states, and otherwise the packed ones."""
    m, n, k, trans = (gemm[name] for name in ("m", "n", "k", "trans"))
    packed = {"lda": k if trans[0] == "T" else m, "ldb": n if trans[1] == "T" else k, "ldc": m, "ldd": m}
    return {name: gemm.get(name, value) for name, value in packed.items()}


def tunableop_fields(operator: str, signature: str) -> dict[str, Any]:
    """The fields of the GEMM that the first two cells of a line stand for, for `parse_problem`."""
    kind, sizes = _OPERATOR.fullmatch(operator), _SIGNATURE.fullmatch(signature)
    if not kind or not sizes:
        raise InputError(f"{brief(f'{operator},{signature}', 100)} is not a known GEMM of TunableOp")
    fields: dict[str, Any] = {"op": "gemm", "trans": sizes["trans"].upper()}
    fields |= {name: int(sizes[name]) for name in ("m", "n", "k", "batch") if sizes[name]}
    packed = leading_dimensions(fields)
    fields |= {
        ld: int(sizes[ld]) for ld in ("lda", "ldb", "ldc") if int(sizes[ld] or 0) not in (0, packed[ld])
    }
    types = zip(("dtype", "dtype_b", "dtype_c"), kind.groups()[1:], strict=True)
    fields |= {name: _OUR_TYPES[theirs] for name, theirs in types if theirs}
    if kind[1] == "ScaledGemm":
        fields["scaling"] = "row" if sizes["rowwise"] == "1" else "tensor"
    if kind[1] == "GemmAndBias" or sizes["bias"] not in (None, "None"):
        fields["bias"] = True
    return fields


def tunableop_key(gemm: Mapping[str, Any], short: bool = False) -> tuple[str, str]:
    """A GEMM's operator and signature. Older releases have `short` signatures, which end after the sizes."""
    types = [_TORCH_TYPES.get(gemm.get(name, gemm["dtype"]), "") for name in ("dtype", "dtype_b", "dtype_c")]
    scaled, batched = "scaling" in gemm or types[0].startswith("Float8"), gemm["batch"] > 1
    if not all(types) or (batched and (scaled or "bias" in gemm)) or (not scaled and len(set(types)) > 1):
        raise InputError("TunableOp has no GEMM of these types and options")
    kind = "GemmStridedBatched" if batched else "GemmAndBias" if "bias" in gemm else "Gemm"
    operator = f"ScaledGemmTunableOp_{'_'.join(types)}" if scaled else f"{kind}TunableOp_{types[0]}"
    parts = [gemm["trans"].lower(), gemm["m"], gemm["n"], gemm["k"], *["B", gemm["batch"]] * batched]
    if not short:
        parts += ["ld", *list(leading_dimensions(gemm).values())[:3]]
    if scaled and not short:
        bias = "None" if "bias" not in gemm else "Half" if types[2].startswith("Float8") else types[2]
        parts += ["rw", int(gemm.get("scaling") == "row"), "bias", bias]
    return f"{operator}_{gemm['trans']}", "_".join(map(str, parts))
