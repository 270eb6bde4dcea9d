"""The command lines and YAML problem lists of hipblaslt-bench and rocblas-bench."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.problem import Problem
from kernelrank.formats.cells import squash
from kernelrank.formats.documents import Undefined
from kernelrank.formats.fields import Defaults
from kernelrank.formats.gemms import gemm_problem
from kernelrank.formats.spellings import fields_of, parse_dtype
from kernelrank.formats.tools.miopen import Flags

MAX_CASES = 100_000  # of one YAML entry, whose lists multiply

_SHORT = {"f": "function", "r": "precision", "rocblasfunction": "function", "dtype": "outtype"}  # that of D
_LETTERS = {"h": "fp16", "s": "fp32", "d": "fp64"}
_GEMM = re.compile(r"(?:rocblas_|hipblas_?)?([hsd]?)(?:gemm|matmul)(_strided|_batched)*(?:_ex\d?)?(?:_64)?")
_TYPE_IN_NAME = re.compile(r"bf16|fp?16|half|fp?32|single|fp?64|double|fp?8|bf8|i(?:nt)?8")
# Settings that a problem cannot describe unless they are off.
_UNDESCRIBED = {
    "groupedgemm": "a grouped GEMM",
    "gradient": "a gradient's epilogue",
    "usee": "a second output",
}
_LISTS = ("matrix_size", "transA_transB", "arguments")
_MARKS = {"function", "rocblas_function", "a_type", *_LISTS[:2]}


def read_bench(program: str, flags: Flags, defaults: Defaults) -> list[Problem]:
    settings: dict[str, Any] = {}
    for flag, value in flags:
        name = _named(flag)
        if settings.setdefault(name, value or "true") != (value or "true"):
            raise InputError(
                f"{brief(flag)} is given twice, as in a grouped GEMM, which a problem cannot describe"
            )
    if "yaml" in settings:
        raise InputError(f"it reads its problems from {brief(settings['yaml'])}: name that file instead")
    sizes = {name for name in "mnk" if name in settings or "size" + name in settings}
    if not sizes:
        raise InputError("the command has no sizes: is the line cut short?")
    settings.setdefault("function", "matmul" if program == "hipblaslt" else "gemv")
    _function(settings)
    standard: dict[str, Any] = {name: 128 for name in "mnk" if name not in sizes}
    if not {"atype", "precision"} & settings.keys() and not defaults.dtype:
        standard |= {"precision": "f16_r" if program == "hipblaslt" else "f32_r"}
    for name, value in standard.items():
        defaults.notes[f"a command gives no {name}, so {program}-bench's default of {value} was taken"] += 1
    return [_gemm(settings | standard, defaults)]


def _function(settings: Mapping[str, Any]) -> re.Match[str]:
    function = settings.get("function", "matmul")
    if not isinstance(function, str) or not (found := _GEMM.fullmatch(function.lower())):
        raise InputError(f"{brief(function)} is not a GEMM")
    return found


def _type(spelling: object) -> str:
    text = str(spelling).lower()
    return _LETTERS.get(text) or parse_dtype(text) or text


def _dtype(settings: Mapping[str, Any], letter: str, defaults: Defaults) -> str:
    stated = settings.get("atype") or settings.get("precision") or settings.get("<<") or letter
    if isinstance(stated, Undefined):
        found = _TYPE_IN_NAME.search(stated.name)
        dtype = defaults.dtype or (_type(found[0]) if found else defaults.need_dtype())
        how = "from --dtype" if defaults.dtype else "from its name: --dtype names another"
        defaults.notes[
            f"{brief('*' + stated.name)} is defined in another file, so {dtype} was taken {how}"
        ] += 1
        return dtype
    return _type(stated) if stated else defaults.need_dtype()


def _gemm(settings: Mapping[str, Any], defaults: Defaults) -> Problem:
    """`settings` has squashed names."""
    function = _function(settings)
    for name, what in _UNDESCRIBED.items():
        if str(settings.get(name, "0")).lower() not in ("0", "false"):
            raise InputError(f"a problem cannot describe {what}")
    # C is added, and D is the output.
    known = fields_of(
        tuple(n for n in settings if n != "b" and not (n == "ctype" and "outtype" in settings)), "gemm"
    )
    fields = {"trans_a": "N"} | {field: settings[name] for name, field in known.items()}
    fields |= {name: _type(fields[name]) for name in ("dtype_b", "dtype_c") if name in fields}
    if "matmul" not in function[0] and not function[2]:  # rocBLAS reads batch_count only in batched functions
        fields.pop("batch", None)
    return gemm_problem(fields | {"dtype": _dtype(settings, function[1], defaults)}, defaults)


def _named(key: str) -> str:
    return _SHORT.get(squash(key), squash(key) or key)


def bench_problem(record: Mapping[str, Any], defaults: Defaults) -> Problem:
    """From a line of values under the bench's own headings."""
    return _gemm({_named(key): value for key, value in record.items()}, defaults)


def is_entry(node: Mapping[str, Any]) -> bool:
    """Whether a YAML mapping is one of the benches' problems or tests."""
    return not _MARKS.isdisjoint(node) and "op" not in node


def _choices(name: str, value: Any) -> list[dict[str, Any]]:
    """The alternatives that one key stands for: a list, a range such as `32..256..32`, or nested settings."""
    if name == "function" and isinstance(value, dict):  # {matmul: precisions}
        return [{name: key} | more for key, types in value.items() for more in _choices("precision", types)]
    choices: list[dict[str, Any]] = []
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, Undefined) and name != "precision" and name != "<<":
            raise InputError(
                f"its {name} is {brief('*' + item.name)}, from another file: paste the definition here"
            )
        if isinstance(item, dict):
            choices.append({_named(key): v for key, v in item.items()})
        elif isinstance(item, str) and re.fullmatch(r"\d{1,10}\.\.\d{1,10}(\.\.[1-9]\d{0,9})?", item):
            first, last, *step = map(int, item.split(".."))
            choices += [{name: size} for size in range(first, last + 1, *step)[: MAX_CASES + 1]]
        else:
            choices.append({name: item})
        if len(choices) > MAX_CASES:
            break
    return choices


def expand(entry: Mapping[str, Any], defaults: Defaults) -> Iterator[tuple[Problem, Any]]:
    """Each problem of a YAML entry, with its count."""
    axes = []
    for key, value in entry.items():
        name = _named(key)
        if (
            name in ("function", "precision", "<<", *_UNDESCRIBED)
            or key in _LISTS
            or fields_of((name,), "gemm")
        ):
            axes.append(_choices(name, value))
    if math.prod(map(len, axes)) > MAX_CASES:
        raise InputError(f"its lists make over {MAX_CASES:,} problems: split it")
    for parts in itertools.product(*axes):
        settings = {name: value for part in parts for name, value in part.items() if value is not None}
        if any(isinstance(value, list | dict) for value in settings.values()):
            raise InputError("its lists are nested: give each size as a number")
        count = settings.get("callcount", settings.get("count"))
        yield _gemm(settings, defaults), count
