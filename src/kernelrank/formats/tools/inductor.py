"""What torch.compile's autotuner logs: `AUTOTUNE mm(...)`, perhaps strides and types, then its ten fastest choices."""

import re

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.problem import Problem
from kernelrank.formats.cells import unquoted
from kernelrank.formats.fields import Defaults
from kernelrank.formats.file import File
from kernelrank.formats.gemms import gemm_problem, strided_operands
from kernelrank.formats.reading import Reading
from kernelrank.formats.tools.torch_calls import literal

NAME = "a log of Inductor's autotuner"

_START = re.compile(r"AUTOTUNE (\w+)\(([\dx, ]*)\)")
_STATED = re.compile(r"(strides|dtypes): (.+)")
_CHOICE = re.compile(r"(.*) (\d+\.\d+|inf) ms +[\d.]+%(.*)")
_FIRST_OPERAND = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1, "int_mm": 0}


def recognises(file: File) -> bool:
    return not file.is_json and "AUTOTUNE " in file.text and bool(_START.search(file.text))


def _problem(operator: str, shapes: str, stated: dict[str, str], defaults: Defaults) -> Problem:
    if operator not in _FIRST_OPERAND:
        raise InputError(
            f"{brief(operator)} is not a plain GEMM, and the log does not give all of its settings"
        )
    first = _FIRST_OPERAND[operator]
    try:
        (*batch, m, k), (*_, n) = (shape.split("x") for shape in shapes.split(", ")[first:])
        strides = literal(stated["strides"] + ",") if "strides" in stated else [()] * 3
        fields = strided_operands((m, n, k), [some[-2:] for some in strides[first : first + 2]], defaults)
        fields |= zip(
            ("dtype", "dtype_b"),
            stated["dtypes"].split(", ")[first:] if "dtypes" in stated else (),
            strict=False,
        )
        fields |= {
            "batch": (batch or ["1"])[0],
            "bias": operator == "addmm" and list(strides[0][:1]) in ([], [0]),
        }
    except (ValueError, TypeError):
        raise InputError(f"{brief(shapes)} are not the operands of {operator}") from None
    return gemm_problem(fields | ({"dtype_c": "int32"} if operator == "int_mm" else {}), defaults)


def read(file: File, reading: Reading) -> None:
    reading.unit = "ms"
    blocks: list[tuple[str, re.Match[str], dict[str, str], list[re.Match[str]]]] = []
    for place, line in file.lines():
        if start := _START.search(line):
            blocks.append((place, start, {}, []))
        elif blocks and (setting := _STATED.fullmatch(line)):
            blocks[-1][2][setting[1]] = setting[2]
        elif blocks and len(line) < 2000 and (choice := _CHOICE.fullmatch(line)):
            blocks[-1][3].append(choice)
    for place, start, stated, choices in blocks:
        with reading.at(place):
            problem = _problem(start[1], start[2], stated, reading.defaults)
            reading.count([problem])
            for choice in choices:
                settings = re.findall(r"(\w+)='?([\w.]+)", choice[1] + choice[3])
                knobs = {name: unquoted(value) for name, value in settings if name != "EVEN_K"}
                # The number in `triton_mm_12` only counts the kernels of one process.
                if label := ",".join(f"{name}={value}" for name, value in knobs.items()) or choice[1] * (
                    "triton" not in choice[1]
                ):
                    reading.time(problem, label, choice[2], knobs)
