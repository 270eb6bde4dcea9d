"""vLLM's and SGLang's tuned configs: for each token count the winning Triton config, with no time.

The rest of the problem, and the device, are in the file's name.
"""

import re
from typing import Any

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.measurement import Status
from kernelrank.core.records.problem import Problem
from kernelrank.formats.fields import Defaults
from kernelrank.formats.file import File
from kernelrank.formats.gemms import gemm_problem
from kernelrank.formats.layouts import config_file_parts
from kernelrank.formats.problems import scalar_problem
from kernelrank.formats.reading import Reading
from kernelrank.formats.timings.devices import parse_device

NAME = "a vLLM or SGLang config file"
MOE_OP = "fused_experts"

_START = re.compile(r'\s*\{\s*("triton_version"\s*:[^,]*,\s*)?"\d+"\s*:\s*\{[^{}]*"BLOCK_SIZE_M"')


def recognises(file: File) -> bool:
    return file.is_json and bool(_START.match(file.head) or config_file_parts(file.name))


def _problem(parts: dict[str, str], tokens: int, arch: str, defaults: Defaults) -> Problem:
    block = "x".join(re.findall(r"\d+", parts.get("block_shape", "")))
    if "E" in parts:
        if "dtype" not in parts and not defaults.dtype:
            defaults.notes["the name states no type, so bf16 was assumed: --dtype names another"] += 1
        fields = {
            "op": defaults.op or MOE_OP,
            "dtype": parts.get("dtype") or defaults.dtype or "bf16",
            "tokens": tokens,
            "experts": int(parts["E"]),
            "intermediate": int(parts["N"]),
            "block_shape": block,
            "per_channel_quant": "per_channel_quant" in parts,
            "stage": "down" * ("down" in parts),
        }
        return scalar_problem({name: value for name, value in fields.items() if value}, defaults)
    dtype = parts.get("dtype", "").removesuffix("_w8a8") or defaults.need_dtype()
    sizes = {"m": tokens, "n": int(parts["N"]), "k": int(parts["K"]), "trans": "TN"}
    types = {"dtype": "fp8_fnuz" if (dtype, arch) == ("fp8", "gfx942") else dtype, "dtype_c": "bf16"}
    scaling = f"1x{block.partition('x')[2]}/{block}" if block else "row"
    return gemm_problem({**sizes, **types, "scaling": scaling}, defaults)


def _knobs(config: Any) -> dict[str, Any]:
    if not isinstance(config, dict) or not config:
        raise InputError(f'expected a config, such as {{"BLOCK_SIZE_M": 16}}, not {brief(config)}')
    for name, value in config.items():
        if isinstance(value, dict | list) or (isinstance(value, float) and not value.is_integer()):
            raise InputError(f"{brief(name)} must be a whole number or text, not {brief(value)}")
    whole = {
        n: v for n, v in config.items() if isinstance(v, float) or (isinstance(v, str) and v.isdecimal())
    }
    config = config | {name: int(value) for name, value in whole.items()}
    return {name: value for name, value in sorted(config.items()) if value is not None}


def read(file: File, reading: Reading) -> None:
    if not (parts := config_file_parts(file.name)):
        raise InputError(
            f"it is {NAME}, whose name must state the layer and the device: "
            "give it back its name, such as E=8,N=14336,device_name=AMD_Instinct_MI300X.json"
        )
    if len(file.values) != 1 or not isinstance(file.values[0], dict):
        raise InputError(f"it is named like {NAME}, but is not one JSON object from token counts to configs")
    device, reading.unit = parts["device_name"].replace("_", " "), "us"
    arch = parse_device(device).arch
    for key, config in file.values[0].items():
        if key == "triton_version":
            continue
        with reading.at(f"key {brief(key)}"):
            if not re.fullmatch(r"\s*0*[1-9]\d{0,8}\s*", key):
                raise InputError("a key must be a token count of 1 or more")
            knobs, problem = _knobs(config), _problem(parts, int(key), arch, reading.defaults)
            label = ",".join(f"{name}={value}" for name, value in knobs.items())
            reading.time(problem, label, None, knobs, status=Status.WINNER, device=device)
