"""Composable Kernel's ckProfiler: its command, whose numbers give the problem, then a line for each instance."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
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
_TENSOR = re.compile(r"([ab])_(?:g_)?(?:m_k|k_n): .*lengths \{([\d, ]+)\}, strides \{([\d, ]+)\}")
_BEST_TYPE = re.compile(r"Best Perf for datatype = (\w+)")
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
# How many arguments come before the rank, then the types and the layouts. In an empty one the groups lie apart.
_CONVS = {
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
    """One start of the program. `timings` have a name and a time each, and `wrong` their places in that list."""

    place: str
    operation: str = ""
    numbers: Sequence[int] = ()
    dtype: str | None = None
    tensors: dict[str, list[list[int]]] = field(default_factory=dict)
    timings: list[tuple[str, str]] = field(default_factory=list)
    wrong: set[int] = field(default_factory=set)
    names: Counter[str] = field(default_factory=Counter)


def recognises(file: File) -> bool:
    named = "ckprofiler" in file.head.lower() and _COMMAND.search(file.head)
    return not file.is_json and bool(named or ("TFlops, " in file.head and _PERF.search(file.head)))


def _numbered(choices: Sequence[str], number: int, what: str) -> str:
    if not 0 <= number < len(choices) or not choices[number]:
        raise InputError(f"a problem cannot describe ckProfiler's {what} {number}")
    return choices[number]


def _conv(run: _Run, defaults: Defaults) -> Problem:
    direction, before, types, layouts = _CONVS[run.operation]
    before -= direction == "fwd" and len(run.numbers) % 6 == 5  # it had no type of index in older releases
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


def _problem(run: _Run, defaults: Defaults) -> Problem:
    try:
        if run.operation in _CONVS or run.operation in _GEMMS:
            return (_conv if run.operation in _CONVS else _gemm)(run, defaults)
        if run.operation:
            raise InputError(
                f"ckProfiler's {brief(run.operation)} is not read: {', '.join([*_GEMMS, *_CONVS])} are"
            )
        ((*batch, m, k), a_strides), ((*_, n), b_strides) = run.tensors["a"], run.tensors["b"]
    except InputError:
        raise
    except ValueError:
        raise InputError("the command has too few numbers: is the line cut short?") from None
    except KeyError:
        raise InputError(
            "no command says what was timed: put each ckProfiler command above its output"
        ) from None
    fields = strided_operands((m, n, k), (a_strides[-2:], b_strides[-2:]), defaults)
    return gemm_problem(fields | {"batch": (batch or [1])[0], "dtype": run.dtype}, defaults)


def _runs(file: File) -> list[_Run]:
    runs, ended = [], True
    for place, line in file.lines():
        command, tensor, perf = _COMMAND.search(line), _TENSOR.match(line), _PERF.search(line)
        if command:
            runs.append(_Run(place, command[1], [*map(int, command[2].split())]))
        elif (ended and (tensor or perf)) or (tensor and runs[-1].timings):
            runs.append(_Run(place))
        elif not runs:
            continue
        run, ended = runs[-1], line.startswith("Best ") or (ended and not (command or tensor or perf))
        if tensor:
            run.tensors[tensor[1]] = [
                [*map(int, re.findall(r"\d{1,12}", part))] for part in tensor.groups()[1:]
            ]
        elif perf or line.endswith(
            _UNSUPPORTED
        ):  # instances that differ may print one name, always in one order
            run.names[name := perf[2].strip() if perf else line.removesuffix(_UNSUPPORTED)] += 1
            run.timings += [(name + f" #{run.names[name]}" * (run.names[name] > 1), perf[1])] if perf else []
        elif "Incorrect results" in line:  # those that can split K check an instance before they time it
            last = run.timings[-1][0] if run.timings else "KBatch"
            before = (
                re.search("splitk|universal|multiply|ab_scale", run.operation)
                if run.operation
                else "KBatch" in last
            )
            run.wrong.add(len(run.timings) - (not before))
        elif best := _BEST_TYPE.match(line):
            run.dtype = best[1]
    return runs


def read(file: File, reading: Reading) -> None:
    reading.unit = "ms"
    for run in _runs(file):
        with reading.at(run.place):
            problem = _problem(run, reading.defaults)
            reading.count([problem])
            for index, (name, time) in enumerate(run.timings):
                status = Status.WRONG if index in run.wrong else None
                reason = "ckProfiler found incorrect results" if status else ""
                reading.time(problem, name, time, knobs_in_name(name), status=status, reason=reason)
