"""Composable Kernel's ckProfiler: its command, whose numbers give the problem, then a line for each instance."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.measurement import Status
from kernelrank.core.records.problem import Problem
from kernelrank.formats.convolutions import conv_problems
from kernelrank.formats.fields import Defaults
from kernelrank.formats.file import File
from kernelrank.formats.gemms import gemm_problem, row_major, strided_operands
from kernelrank.formats.reading import Reading
from kernelrank.formats.tools.kernel_names import knobs_in_name

NAME = "ckProfiler's log"

_COMMAND = re.compile(r"(?i)ckProfiler(?:\.exe)?[\"']?[ \t]+(\w+)((?:[ \t]+-?\d{1,12}\b){6,})")
_PERF = re.compile(r"(?<!Best )Perf: *(\S+) ms, *\S+ TFlops, *\S+ GB/s, *(.+)")
_TENSOR = re.compile(r"\b([ab]|d\d?)_(?:g_)?(?:m_k|k_n|m_n): .*lengths \{([\d, ]+)\}, strides \{([\d, ]+)\}")
_BEST = re.compile(r"Best Perf.*?: (?P<ms>\S+) ms, \S+ TFlops(?:, \S+ GB/s, (?P<name>.+))?")
_BEST_FIELDS = {"M": "m", "N": "n", "K": "k", "StrideA": "lda", "StrideB": "ldb", "StrideC": "ldc"}
_BEST_FIELDS |= {"ALayout": "trans_a", "BLayout": "trans_b"}
_UNSUPPORTED = " does not support this problem"

# The types of A, B and the output, by their number. One that is given alone stands for all three.
_PLAIN = ("fp32", "fp16", "bf16", "int8")
_MIXED = (*_PLAIN, "fp8 fp16 fp16", "fp16 fp8 fp16", "", "fp8 fp8 bf16")
_SIZES = "type layout _ _ _ _ m n k lda ldb"
_GEMMS: dict[str, tuple[str, Sequence[str], dict[str, Any]]] = {
    "gemm": (f"{_SIZES} ldc", (*_PLAIN, "fp8"), {}),
    "gemm_splitk": (f"{_SIZES} ldc", _MIXED, {}),
    "gemm_streamk": (f"{_SIZES} ldc", _PLAIN, {}),
    "gemm_universal": (f"{_SIZES} ldc", _MIXED, {}),
    "gemm_universal_streamk": (f"{_SIZES} ldc", _MIXED, {}),
    "gemm_multiply_multiply": (f"{_SIZES} _ _ ldc", _MIXED, {"scaling": "row"}),
    "gemm_ab_scale": (_SIZES.replace("layout", "layout blocks") + " ldc", _MIXED, {}),
    "batched_gemm": (f"{_SIZES} ldc _ _ _ batch", _PLAIN, {}),
}
_CHECKED_TWICE = ("gemm_splitk", "gemm_multiply_multiply", "gemm_universal_streamk")
# How many arguments come before the rank, then the types and the layouts. In an empty one the groups lie apart.
_CONVS = {
    "conv_fwd": ("fwd", 6, _PLAIN, ("NCHW", "NHWC")),
    "grouped_conv_fwd": ("fwd", 7, (*_PLAIN, "fp8"), ("G", "NHWC", "", "NCHW")),
    "grouped_conv_bwd_data": ("dgrad", 6, _PLAIN[:3], ("G", "NHWC", "", "NCHW")),
    "grouped_conv_bwd_weight": (
        "wgrad",
        6,
        ("fp32", "fp16", "bf16 fp32", "", "int8", "bf16"),
        ("", "G", "NHWC", "", "NCHW"),
    ),
}


@dataclass
class _Run:
    """One start of the program.

    `timings` have a name and a time each. `errors` counts the failed checks that were printed before each of them.
    `best` is the closing line.
    """

    place: str
    operation: str = ""
    numbers: Sequence[int] = ()
    tensors: dict[str, list[list[int]]] = field(default_factory=dict)
    timings: list[tuple[str, str]] = field(default_factory=list)
    errors: Counter[int] = field(default_factory=Counter)
    names: Counter[str] = field(default_factory=Counter)
    best: re.Match[str] | None = None


def recognises(file: File) -> bool:
    named = "ckprofiler" in file.head.lower() and _COMMAND.search(file.head)
    return not file.is_json and bool(
        named or ("TFlops, " in file.head and (_PERF.search(file.head) or _BEST.search(file.head)))
    )


def _numbered(choices: Sequence[str], number: int, what: str) -> str:
    if not 0 <= number < len(choices) or not choices[number]:
        raise InputError(f"a problem cannot describe ckProfiler's {what} {number}")
    return choices[number]


def _conv(run: _Run, defaults: Defaults) -> Problem:
    direction, before, types, layouts = _CONVS[run.operation]
    before -= before == 7 and len(run.numbers) % 6 == 5  # it had no type of index in older releases
    rank, groups, n, k, c, *rest = run.numbers[before:]
    if rank not in (1, 2, 3) or len(rest) < 6 * rank:
        raise ValueError
    lists = ("filter", "input", "stride", "dilation", "pad", "pad_end")
    fields: dict[str, Any] = {name: rest[i * rank : (i + 1) * rank] for i, name in enumerate(lists)}
    fields |= zip(("dtype", "dtype_dw"), _numbered(types, run.numbers[0], "type").split(), strict=False)
    if (layout := _numbered(layouts, run.numbers[1], "layout")) == "G" and groups > 1:
        raise InputError(
            "a problem cannot describe the layout GNHWC, whose groups are apart from its channels"
        )
    fields |= {
        "n": n,
        "k": k * groups,
        "c": c * groups,
        "groups": groups,
        "layout": layout.replace("G", "NHWC"),
    }
    return conv_problems(fields | {"direction": direction}, defaults)[0]


def _gemm(run: _Run, defaults: Defaults) -> Problem:
    names, types, options = _GEMMS[run.operation]
    fields: dict[str, Any] = (
        dict(zip(names.split(), run.numbers[: len(names.split())], strict=True)) | options
    )
    fields |= zip(
        ("dtype", "dtype_b", "dtype_c"), _numbered(types, fields["type"], "type").split(), strict=False
    )
    if "blocks" in fields:
        fields["scaling"] = _numbered(("128x128", "1x128/128x128"), fields["blocks"], "scale block")
    order = _numbered(("NN", "NT", "TN", "TT"), fields["layout"], "layout")
    fields |= {"trans_a": row_major(order[0] == "T"), "trans_b": row_major(order[1] == "T")}
    return gemm_problem(fields | {"ldc": 0 if fields["ldc"] == fields["n"] else fields["ldc"]}, defaults)


def _printed(run: _Run) -> dict[str, Any]:
    """The fields of the GEMM that the output itself describes, in its tensors or in its closing line."""
    stated = dict(re.findall(r"(\w+) = +(-?\w+)", run.best[0] if run.best else ""))
    fields = {ours: stated[theirs] for theirs, ours in _BEST_FIELDS.items() if theirs in stated}
    if {"a", "b"} <= run.tensors.keys():
        ((*batch, m, k), a_strides), ((*_, n), b_strides) = run.tensors["a"], run.tensors["b"]
        fields = strided_operands((m, n, k), (a_strides[-2:], b_strides[-2:]), Defaults())
        fields["batch"] = (batch or [1])[0]
    elif not {"m", "n", "k", "trans_a"} <= fields.keys():
        return {}
    elif fields.get("ldc") == fields["n"]:
        del fields["ldc"]
    return fields | {"dtype": stated.get("datatype")}


def _problem(run: _Run, defaults: Defaults) -> Problem:
    try:
        printed = _printed(run)
        if run.operation in _CONVS:
            return _conv(run, defaults)
        if run.operation in _GEMMS:
            commanded = _gemm(run, defaults)
            # A script's commands may all stand above their outputs. `gemm_universal` may exchange m and n.
            if not printed or {int(printed[n]) for n in "mnk"} == {commanded.fields[n] for n in "mnk"}:
                return commanded
    except InputError:
        raise
    except ValueError:
        raise InputError("the command has too few numbers: is the line cut short?") from None
    if run.operation not in ("", *_GEMMS):
        raise InputError(
            f"ckProfiler's {brief(run.operation)} is not read: {', '.join([*_GEMMS, *_CONVS])} are"
        )
    if not printed or run.tensors.keys() - {"a", "b"}:  # further operands are those of a fused GEMM
        raise InputError("no command says what was timed: put each ckProfiler command above its output")
    return gemm_problem(printed, defaults)


def _runs(file: File) -> list[_Run]:
    runs, ended, previous = [], True, ""
    for place, line in File(file.source, file.text.replace("\\\n", " ")).lines():
        command, tensor, perf = _COMMAND.search(line), _TENSOR.search(line), _PERF.search(line)
        best = _BEST.search(line[:2000])
        if command:
            runs.append(_Run(place, command[1], [*map(int, command[2].split())]))
        elif (ended and (tensor or perf or best)) or (tensor and runs[-1].timings):
            runs.append(_Run(place))
        elif not runs:
            continue
        run = runs[-1]
        ended = bool(best) or line.startswith("Best ") or (ended and not (command or tensor or perf))
        if best:
            run.best = best
        elif tensor:
            run.tensors[tensor[1]] = [
                [*map(int, re.findall(r"\d{1,12}", part))] for part in tensor.groups()[1:]
            ]
        elif perf or line.endswith(_UNSUPPORTED):
            # Instances that differ may print one name, always in one order.
            run.names[name := perf[2].strip() if perf else line.removesuffix(_UNSUPPORTED)] += 1
            run.timings += [(name + f" #{run.names[name]}" * (run.names[name] > 1), perf[1])] if perf else []
        elif "Incorrect results" in line and "Incorrect results" not in previous:
            run.errors[len(run.timings)] += 1
        previous = line
    return runs


def _wrong(run: _Run) -> set[int]:
    """The places of the wrong timings. A GEMM that can split K is checked before it is timed, and others after."""
    if run.operation in _CHECKED_TWICE:  # some releases check it again afterwards, even with verification off
        if run.numbers[2] == 0:
            return set()
        before = list(
            accumulate(range(len(run.timings) + 1), lambda last, i: run.errors[i] - last, initial=0)
        )
        if {*before} <= {0, 1} and not before[-1]:
            return {place for place, failed in enumerate(before[1:]) if failed}
    splits = re.search("splitk|universal|multiply|ab_scale", run.operation)
    first = splits or (not run.operation and any("KBatch" in name for name, _ in run.timings))
    return {place - (not first) for place in run.errors}


def read(file: File, reading: Reading) -> None:
    reading.unit = "ms"
    for run in _runs(file):
        with reading.at(run.place):
            problem, wrong = _problem(run, reading.defaults), _wrong(run)
            reading.count([problem])
            for index, (name, time) in enumerate(run.timings):
                status = Status.WRONG if index in wrong else None
                reason = "ckProfiler found incorrect results" if status else ""
                reading.time(problem, name, time, knobs_in_name(name), status=status, reason=reason)
            if not run.timings and run.best and (name := run.best["name"]):
                reading.time(problem, name, run.best["ms"], knobs_in_name(name), status=Status.WINNER)
