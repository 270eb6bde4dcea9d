"""How other libraries name and key their config tables, for the readers here and the writers in `tables/`."""

import re
from collections.abc import Mapping
from typing import NamedTuple

# The numbers that hipBLASLt and AITER select by. Several may go with one kernel's name, each with its own settings.
SOLUTION_NUMBERS = ("solution_index", "solidx", "kernelId")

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
