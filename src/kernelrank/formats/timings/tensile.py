"""What a Tensile solution's name says: `Cijk_Ailk_Bjlk_SB_MT256x32x16_GRVW1_WG32_4_2_WGM8`."""

import re

from kernelrank.core.records.problem import Scalar

_HEAD = re.compile(r"(?:CUSTOM_)?CIJK?_A(IL|LI)K?_B(LJ|JL)K?_(F8|B8|I8|[SDHB])\w*?(?=_MT|$)")
_TYPES = {"S": "fp32", "D": "fp64", "H": "fp16", "B": "bf16", "I8": "int8", "F8": "fp8", "B8": "bf8"}
_SETTING = re.compile(r"_(1LDSB|[A-Z]+)(n?\d{1,9}(?:[x_]n?\d{1,9}(?![A-Z\d]))*)(?=_|$)")


def tensile_problem(label: str) -> dict[str, str]:
    """The `trans` and `dtype` in a solution's name. Empty for any other label."""
    if not (found := _HEAD.match(label.upper())):
        return {}
    return {"trans": "NT"[found[1] == "LI"] + "NT"[found[2] == "JL"], "dtype": _TYPES[found[3]]}


def tensile_knobs(label: str) -> dict[str, Scalar]:
    """Knobs keep Tensile's abbreviations: `MT256x32x16` is `mt0`, `mt1` and `mt2`."""
    head = _HEAD.match(label.upper())
    knobs: dict[str, Scalar] = {}
    for name, values in _SETTING.findall(label[head.end() :] if head else ""):
        numbers = [int(value.replace("n", "-")) for value in re.split("[x_]", values)]
        stem = name.lower().replace("1ldsb", "one_ldsb")
        knobs |= {stem + str(i) * (len(numbers) > 1): number for i, number in enumerate(numbers)}
    return knobs
