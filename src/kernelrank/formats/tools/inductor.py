"""What torch.compile's autotuner logs: `AUTOTUNE mm(...)`, perhaps strides and types, then its ten fastest choices."""

import re
from typing import Any

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.problem import Problem
from kernelrank.formats.cells import unquoted
from kernelrank.formats.fields import Defaults
from kernelrank.formats.file import File
from kernelrank.formats.gemms import gemm_problem, strided_operands
from kernelrank.formats.reading import Reading

NAME = "a log of Inductor's autotuner"

_START = re.compile(r"AUTOTUNE (\w+)\(([\dx, ]*)\)")
_STATED = re.compile(r"(strides|dtypes): (.+)")
_CHOICE = re.compile(r"(.*) (\d+\.\d+|inf)(?: m)?s +[\d.]+%(.*)")  # PyTorch 2.0 wrote `s` for milliseconds
# What a launcher or a CI job puts before each line: the time, and the process in brackets.
_PREFIX = re.compile(r"(?:\([^()]*\)|\[[^\[\]]*\]:?|\d[-\d:./TZ]*+|[#\s])*+")
_FIRST_OPERAND = {"mm": 0, "bmm": 0, "addmm": 1, "bias_addmm": 1, "baddbmm": 1, "int_mm": 0}

# Its place, its first line, its strides and types, and the places and lines of its choices.
_Block = tuple[str, re.Match[str], dict[str, str], list[tuple[str, re.Match[str]]]]


def recognises(file: File) -> bool:
    found = "AUTOTUNE " in file.text and _START.search(file.text)
    return bool(found) and (not file.is_json or "\nAUTOTUNE " in file.text)


def _strides(text: str) -> list[list[int]]:
    """One that depends on a dynamic size, such as `s0`, is taken as packed, which -1 stands for."""
    lists = (some.split(", ") for some in re.findall(r"\[([^\[\]]*)\]", text))
    return [[int(step) if step.isdecimal() else -1 for step in some] for some in lists]


def _problem(operator: str, shapes: str, stated: dict[str, str], defaults: Defaults) -> Problem:
    if operator not in _FIRST_OPERAND:
        raise InputError(
            f"{brief(operator)} is not a plain GEMM, and the log does not give all of its settings"
        )
    first = _FIRST_OPERAND[operator]
    try:
        (*batch, m, k), (*_, n) = (shape.split("x") for shape in shapes.split(", ")[first:])
        strides = _strides(stated["strides"]) if "strides" in stated else [[]] * 3
        fields = strided_operands((m, n, k), [some[-2:] for some in strides[first : first + 2]], defaults)
        fields |= zip(
            ("dtype", "dtype_b"),
            stated["dtypes"].split(", ")[first:] if "dtypes" in stated else (),
            strict=False,
        )
        fields |= {
            "batch": (batch or ["1"])[0],
            "bias": operator.endswith("addmm") and (len(strides[0]) < 2 or strides[0][0] == 0),
        }
    except (ValueError, IndexError):
        raise InputError(f"{brief(shapes)} are not the operands of {operator}") from None
    return gemm_problem(fields | ({"dtype_c": "int32"} if operator == "int_mm" else {}), defaults)


def _instance(text: str) -> tuple[str, dict[str, Any]]:
    """The number in `triton_mm_12` only counts the kernels of one process, so the settings make the label."""
    knobs = {
        name: unquoted(value) for name, value in re.findall(r"(\w+)='?([\w.]+)", text) if name != "EVEN_K"
    }
    name = re.sub(r"_\d+$", "", first) if "=" not in (first := text.split()[0]) else ""
    if name in ("triton_mm", "triton_bmm", ""):
        if not knobs:
            raise InputError(
                "it does not print the settings of its Triton kernels, as later releases of PyTorch do"
            )
        name = ""
    label = ",".join(filter(None, [name, *(f"{name}={value}" for name, value in knobs.items())]))
    return label, knobs | ({"template": name} if name and knobs else {})


def read(file: File, reading: Reading) -> None:
    reading.unit = "ms"
    blocks: list[_Block] = []
    latest: dict[str, _Block] = {}  # of each process, since their lines may alternate
    for place, whole in file.lines():
        line = _PREFIX.sub("", whole, count=1)
        process = "".join(re.findall(r"(?:pid=|rank ?)\d+", whole.removesuffix(line)))
        if start := _START.search(line):
            blocks.append((place, start, {}, []))
            latest[process] = latest[""] = blocks[-1]
        elif block := latest.get(process):
            if setting := _STATED.fullmatch(line):
                block[2][setting[1]] = setting[2]
            elif len(line) < 2000 and (choice := _CHOICE.fullmatch(line)):
                block[3].append((place, choice))
    for place, start, stated, choices in blocks:
        with reading.at(place):
            problem = _problem(start[1], start[2], stated, reading.defaults)
            reading.count([problem])
            for line, choice in choices:
                with reading.at(line):
                    label, knobs = _instance(choice[1] + choice[3])
                    reading.time(problem, label, choice[2], knobs)
