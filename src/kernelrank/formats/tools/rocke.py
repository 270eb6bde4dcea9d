"""rocKE's convolution benchmarks: what they print, and their `--csv`. All tensors are channels-last."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.measurement import Status
from kernelrank.core.records.problem import Problem
from kernelrank.formats.convolutions import conv_problems, flatten
from kernelrank.formats.fields import Defaults
from kernelrank.formats.file import File
from kernelrank.formats.reading import Reading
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
_KNOBS = (
    "tile_m",
    "tile_n",
    "tile_k",
    "warp_m",
    "warp_n",
    "warp_tile_mn",
    "warp_tile_k",
    "pipeline",
    "epilogue",
    "split_k",
)
_ROLES = dict.fromkeys(("shape", "groups", "dtype", "direction", *_GEOMETRY), "problem") | dict.fromkeys(
    _KNOBS, "knob"
)
_ROLES |= {"rocke_ms": "time_ms", "passed": "correct"}
_CASE = re.compile(r"(# )?Case \d|Running \d|Sweeping ")
_SPEEDS = r"(?P<tflops>[\d.]+) TFLOPS +(?P<ms>[\d.]+) ms"
_TIMINGS = (
    re.compile(rf"\[ *\d+/\d+\][ *]*{_SPEEDS} +(?P<name>\S.*)"),
    re.compile(rf"(?P<name>tile=.*\S) +{_SPEEDS}"),
)
_VERDICT = re.compile(r"verify \S+: (PASS|FAIL)")


@dataclass
class _Case:
    """`command` is the last line above it that started a benchmark."""

    place: str
    heading: str
    command: str
    timings: list[tuple[re.Match[str], bool]] = field(default_factory=list)


def recognises(file: File) -> bool:
    printed = " TFLOPS " in file.text and not file.is_json and _SHAPE.search(file.text)
    return bool(printed or file.header_with("shape", "rockems"))


def _sizes(text: str) -> dict[str, int]:
    if not (shape := _SHAPE.search(text)):
        raise InputError(f"{brief(text)} is not a shape such as N8H56W56C64_K64Y3X3")
    return {name: int(size[:20]) for name, size in shape.groupdict().items() if size}


def _assumed(fields: Mapping[str, Any], tflops: float, ms: float, defaults: Defaults) -> Problem:
    """Stride 1 and the padding that keeps the size, if the FLOPs that a printed line implies bear that out."""
    pads = {
        f"pad_{axis}": fields[size] // 2 for axis, size in zip("dhw", "zyx", strict=True) if size in fields
    }
    problem = conv_problems({**fields, **pads}, defaults)[0]
    if (
        not (tflops - 0.05) * (ms - 5e-4)
        <= float(problem.variables["flops"]) / 1e9
        <= (tflops + 0.05) * (ms + 5e-4)
    ):
        raise InputError(
            "rocKE does not print the stride and padding: put the command above the output, or use --csv"
        )
    defaults.notes[
        "rocKE does not print the stride, padding and dilation, so 1, half the filter and 1 were taken, which the "
        "TFLOPS agree with: put the command above the output to state them"
    ] += 1
    return problem


def _problem(case: _Case, commanded: list[Problem], defaults: Defaults) -> Problem:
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
        for flat in map(flatten, commanded)
        if sizes <= flat.items()
    }
    if len(stated) == 1:
        fields |= {
            name: value
            for name, value in zip(_GEOMETRY.values(), stated.pop(), strict=True)
            if value is not None
        }
    elif case.command and not re.search("--(miopen|json)", case.command):
        flags = {"pH": "1", "pW": "1"} | dict(re.findall(r"--(\w+)[ =]+(\d+)", case.command))
        fields |= {ours: flags[theirs] for theirs, ours in _GEOMETRY.items() if theirs in flags}
    else:
        slowest = max(
            (found for found, _ in case.timings), key=lambda t: min(float(t["ms"]) * 100, float(t["tflops"]))
        )
        return _assumed(fields, float(slowest["tflops"]), float(slowest["ms"]), defaults)
    return conv_problems(fields, defaults)[0]


def _read_log(file: File, reading: Reading) -> None:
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
        elif verdict := _VERDICT.match(line):
            wrong = verdict[1] == "FAIL"
        elif _CASE.match(line) and _SHAPE.search(line):
            same = cases and not cases[-1].timings and _sizes(line) == _sizes(cases[-1].heading)
            cases.append(_Case(place, f"{line} {cases.pop().heading}" if same else line, command))
        elif line.startswith(("[skip]", "[early")):
            wrong = False
        else:
            if re.search(r"benchmark_\w+(\.py)? .*--", line):
                command, commanded = line, []
            with reading.at(place):
                driven = re.search(r"""\bconv(b?fp16)? -[^"']+""", line)
                commanded += (read_line(driven[0], Defaults()) or ([], 0))[0] if driven else []
    for case in filter(lambda case: case.timings, cases):
        with reading.at(case.place):
            problem, arch = (
                _problem(case, commanded, reading.defaults),
                re.search(r"gfx\w+", case.heading + case.command),
            )
            for timing, wrong in case.timings:
                name, status = " ".join(timing["name"].split()), Status.WRONG if wrong else None
                # Of a fast kernel, the TFLOPS have more digits than the ms.
                ms, tflops = float(timing["ms"]), float(timing["tflops"])
                ms = float(problem.variables["flops"]) / 1e9 / tflops if 0 < ms < 0.01 < tflops / 100 else ms
                reading.time(problem, name, ms, knobs_in_words(name), status=status, arch=arch and arch[0])


def read(file: File, reading: Reading) -> None:
    reading.unit = "ms"
    if not file.header_with("shape", "rockems"):
        return _read_log(file, reading)
    for place, row in reading.rows(file, _ROLES):
        with reading.at(place):
            if "sH" not in row:
                raise InputError("it does not state the stride and padding, as the CSV of a later rocKE does")
            fields = {_GEOMETRY.get(name, name): value for name, value in row.items()} | _sizes(
                str(row.get("shape"))
            )
            label, knobs = configured({name: row[name] for name in _KNOBS if name in row})
            problem = conv_problems(fields | {"layout": "NHWC"}, reading.defaults)[0]
            reading.time(problem, label, row.get("rocke_ms"), knobs, correct=row.get("passed"))
    return None
