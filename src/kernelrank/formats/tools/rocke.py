"""rocKE's convolution benchmarks: what they print, and their `--csv`. All tensors are channels-last."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.measurement import Status
from kernelrank.core.records.problem import Problem
from kernelrank.formats.cells import squash, words
from kernelrank.formats.convolutions import conv_problems, flatten
from kernelrank.formats.fields import Defaults
from kernelrank.formats.file import File
from kernelrank.formats.reading import Reading, expecting
from kernelrank.formats.timings.headings import role_of
from kernelrank.formats.tools.commands import read_line
from kernelrank.formats.tools.kernel_names import configured, knobs_in_words

NAME = "the output of rocKE's benchmark"

_SHAPE = re.compile(
    r"N(?P<n>\d+)(?:D(?P<di>\d+))?H(?P<hi>\d+)W(?P<wi>\d+)C(?P<c>\d+)_K(?P<k>\d+)(?:Z(?P<z>\d+))?"
    r"[YR](?P<y>\d+)[XS](?P<x>\d+)(?:G(?P<groups>\d+))?"
)
_GEOMETRY = {
    name[0] + axis: f"{name}_{axis.lower()}" for name in ("stride", "pad", "dilation") for axis in "DHW"
}
_ROLES = dict.fromkeys(("shape", "groups", "dtype", "direction", *_GEOMETRY), "problem")
_ROLES |= {"rocke_ms": "time_ms", "passed": "correct", "rocke_tflops": "ignore (outcome)"}
_CASE = re.compile(r"(# )?Case \d|Running \d|Sweeping ")
_TFLOPS, _MS = r"(?P<tflops>\d+\.\d+)", r"(?P<ms>\d+\.\d+)"
_TIMINGS = (
    re.compile(rf"\[ *\d+/\d+\][ *]*{_TFLOPS} TFLOPS +{_MS} ms +(?P<name>\S.*)"),
    re.compile(rf"(\[ *\d+\] +)?(?P<name>tile=.*\S) +{_TFLOPS} TFLOPS +{_MS} ms.*"),
)
_RANKED = re.compile(rf"\d+\*? +{_TFLOPS} +{_MS} +[\d.]+ +(?:(?P<verdict>PASS|FAIL|-) +)?(?P<name>\S.*)")
_VERDICT = re.compile(r"verify \S+: (PASS|FAIL)")

_Timing = re.Match[str] | Mapping[str, Any]


@dataclass
class _Case:
    """`command` is the last line above it that started a benchmark, and `commanded` has its MIOpenDriver problems.

    `timings` were printed as they were taken, and `ranked` in the closing table of the best. A wrong one has True.
    """

    place: str
    heading: str
    command: str
    commanded: list[Problem]
    ranked: list[tuple[re.Match[str], bool]] = field(default_factory=list)
    timings: list[tuple[re.Match[str], bool]] = field(default_factory=list)


def recognises(file: File) -> bool:
    printed = "TFLOPS " in file.text and not file.is_json and _SHAPE.search(file.text)
    return bool(printed or file.header_with("shape", "rockems"))


def _sizes(text: str) -> dict[str, int]:
    if not (shape := _SHAPE.search(text)):
        raise InputError(f"{brief(text)} is not a shape such as N8H56W56C64_K64Y3X3")
    return {name: int(size[:20]) for name, size in shape.groupdict().items() if size}


def _exact_ms(problem: Problem, timing: _Timing) -> float | None:
    """None if the line's TFLOPS cannot be this problem's. For a fast kernel, they have more digits than its ms."""
    tflops, ms, work = float(timing["tflops"]), float(timing["ms"]), float(problem.variables["flops"]) / 1e9
    agree = (tflops - 0.05) * (ms - 5e-4) <= work <= (tflops + 0.05) * (ms + 5e-4)
    return None if not agree else work / tflops if ms < 0.01 and tflops > 10 else ms


def _assumed(fields: Mapping[str, Any], timings: list[_Timing], defaults: Defaults) -> Problem:
    """Stride 1 and the padding that keeps the size, if the printed TFLOPS bear that out."""
    pads = {
        f"pad_{axis}": fields[size] // 2 for axis, size in zip("dhw", "zyx", strict=True) if size in fields
    }
    problem = conv_problems({**fields, **pads}, defaults)[0]
    if any(_exact_ms(problem, timing) is None for timing in timings):
        raise InputError(
            "rocKE does not print the stride and padding: give a log with the command above the output"
        )
    defaults.notes[
        "rocKE does not print the stride, padding and dilation, so 1, half the filter and 1 were taken, which the "
        "TFLOPS agree with: put the command above the output to state them"
    ] += 1
    return problem


def _problem(case: _Case, defaults: Defaults) -> Problem:
    fields: dict[str, Any] = _sizes(case.heading)
    dtype = re.search(r"\b(fp16|bf16|fp32)\b", case.heading)
    direction = re.search(r"\b(fwd|dgrad|wgrad)\b", f"{case.heading} {case.command}")
    fields |= {
        "layout": "NHWC",
        "dtype": dtype and dtype[1],
        "direction": direction[1] if direction else "fwd",
    }
    sizes = _sizes(case.heading).items()
    stated = {
        tuple(flat.get(name) for name in _GEOMETRY.values())
        for flat in map(flatten, case.commanded)
        if sizes <= flat.items()
    }
    if len(stated) == 1:
        fields |= {
            name: value
            for name, value in zip(_GEOMETRY.values(), stated.pop(), strict=True)
            if value is not None
        }
    elif case.command and not re.search(r"--(miopen|json)|--\w+[ =]+\W?\$", case.command):
        flags = {"pH": "1", "pW": "1"} | dict(re.findall(r"--(\w+)[ =]+(\d+)", case.command))
        fields |= {ours: flags[theirs] for theirs, ours in _GEOMETRY.items() if theirs in flags}
    else:
        return _assumed(fields, [timing for timing, _ in case.timings], defaults)
    return conv_problems(fields, defaults)[0]


def _cases(file: File, reading: Reading) -> list[_Case]:
    cases: list[_Case] = []
    commanded: list[Problem] = []
    command, wrong = "", False
    for place, line in File(file.source, file.text.replace("\\\n", " ")).lines():
        if timing := next(filter(None, (pattern.fullmatch(line[:2000]) for pattern in _TIMINGS)), None):
            if not cases:
                raise InputError(
                    f"no line above {place} names the case that was timed: include the start of the log"
                )
            cases[-1].timings.append((timing, wrong))
            wrong = False
        elif cases and (row := _RANKED.fullmatch(line[:2000])):
            cases[-1].ranked.append((row, row["verdict"] == "FAIL"))
        elif verdict := _VERDICT.match(line):
            wrong = verdict[1] == "FAIL"
        elif _CASE.match(line) and _SHAPE.search(line):
            same = (
                cases
                and not cases[-1].timings + cases[-1].ranked
                and _sizes(line) == _sizes(cases[-1].heading)
            )
            cases.append(_Case(place, f"{line} {cases.pop().heading}" if same else line, command, commanded))
        elif line.startswith(("[skip]", "[early")):
            wrong = False
        else:
            if re.search(r"benchmark_\w+(\.py)? .*--", line):
                command, commanded = line, []
            with reading.at(place):
                driven = re.search(r"""\bconv(b?fp16)? -[^"']+""", line)
                commanded += (read_line(driven[0], Defaults()) or ([], 0))[0] if driven else []
    for case in cases:
        case.timings = case.timings or case.ranked
    return [case for case in cases if case.timings]


def _read_log(file: File, reading: Reading) -> None:
    for case in _cases(file, reading):
        with reading.at(case.place):
            problem, arch = (
                _problem(case, reading.defaults),
                re.search(r"gfx\w+", case.heading + case.command),
            )
            for timing, wrong in case.timings:
                name, ms = " ".join(timing["name"].split()), _exact_ms(problem, timing) or timing["ms"]
                stated = {"status": Status.WRONG if wrong else None, "arch": arch and arch[0]}
                reading.time(problem, name, ms, knobs_in_words(name), None, **stated)


def read(file: File, reading: Reading) -> None:
    reading.unit = "ms"
    if not file.header_with("shape", "rockems"):
        return _read_log(file, reading)
    # The knobs differ from release to release.
    others = (name for name in file.sheet.names if squash(name) not in map(squash, _ROLES))
    knobs = sorted("_".join(words(name)) for name in others if not role_of(name))
    for place, row in reading.rows(file, _ROLES | dict.fromkeys(knobs, "knob")):
        with reading.at(place):
            fields = {_GEOMETRY.get(name, name): value for name, value in row.items() if name in _ROLES}
            fields |= {"layout": "NHWC", **_sizes(str(row.get("shape")))}
            if "sH" in row:
                problem = conv_problems(fields, reading.defaults)[0]
            else:
                with expecting("the stride and padding, or the time and the TFLOPS"):
                    timing = {"tflops": row["rocke_tflops"], "ms": row["rocke_ms"]}
                    problem = _assumed(fields, [timing], reading.defaults)
            label, values = configured({name: row[name] for name in knobs if name in row})
            reading.time(problem, label, row.get("rocke_ms"), values, correct=row.get("passed"))
    return None
