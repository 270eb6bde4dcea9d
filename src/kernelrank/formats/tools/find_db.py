"""MIOpen's find-db text: a line for each problem, `key=Solver:ms,workspace,algorithm;...`."""

import re
from typing import Any

from kernelrank.core.errors import InputError, brief
from kernelrank.formats.convolutions import conv_problems
from kernelrank.formats.file import File
from kernelrank.formats.reading import Reading

NAME = "MIOpen's find-db"

_KEY = re.compile(
    r"(?P<sizes>\d[-\dx]{20,200})-(?P<layouts>[A-Z]\w{2,5}(?:-[A-Z]\w{2,5}-[A-Z]\w{2,5})?)-"
    r"(?P<types>[A-Z][A-Z\d]{2,20})-(?P<direction>[FBW])(?:_g(?P<groups>\d{1,9}))?",
    re.IGNORECASE,
)
_LINE = re.compile(r"^[ \t]*\d+-\d+-\d+-[-\dx]+-[A-Za-z][^=\n]{5,80}=[^:\n]{1,200}:", re.MULTILINE)


def recognises(file: File) -> bool:
    return bool(_LINE.search(file.head))


def _fields(key: str) -> dict[str, Any]:
    found = _KEY.fullmatch(key)
    parts = found["sizes"].lower().split("-") if found else []
    rank = (len(parts) - 8) // 2
    numbers = [number for part in parts for number in part.split("x")]
    if (
        not found
        or rank not in (2, 3)
        or len(numbers) != 4 + 6 * rank
        or not all(0 < len(n) < 11 for n in numbers)
    ):
        raise InputError(f"{brief(key)} is not the key of a convolution")
    if len(set(found["layouts"].split("-"))) > 1:
        raise InputError(f"its tensors have different layouts ({found['layouts']}), and a problem has one")
    values = iter(map(int, numbers))

    def extents() -> list[int]:
        return [next(values) for _ in range(rank)]

    c, source, window = next(values), extents(), extents()
    k, result, n = next(values), extents(), next(values)
    direction = found["direction"].upper()
    if direction != "F":  # the key of a gradient starts with dy
        c, k, source, result = k, c, result, source
    dtype = re.split(r"(?<=\d)(?=\D)", found["types"])[0]  # INT8INT8INT32 lists input, weights and output
    fields: dict[str, Any] = {
        "direction": direction,
        "dtype": dtype,
        "layout": found["layouts"].partition("-")[0],
    }
    fields |= {"n": n, "c": c, "k": k, "groups": found["groups"] or 1, "input": source, "filter": window}
    return fields | {"output": result, "pad": extents(), "stride": extents(), "dilation": extents()}


def _entry(text: str) -> tuple[str, str, float]:
    """Solver, algorithm and time. Before ROCm 5.5 an entry was `algorithm:Solver,ms,workspace,...`."""
    solver, _, rest = text.strip().partition(":")
    fields = rest.split(",")
    if solver.startswith("miopen") and len(fields) > 2:
        solver, fields = fields[0], [fields[1], fields[2], solver]
    try:
        time_ms, _, algorithm = float(fields[0]), int(fields[1]), fields[2]
    except (ValueError, IndexError):
        raise InputError(f"{brief(text)} is not Solver:ms,workspace,algorithm") from None
    if not algorithm.startswith("miopen"):
        raise InputError("it names no algorithm: a perf-db holds tunings, and only a find-db holds times")
    return solver, algorithm.rpartition("Algo")[2], time_ms


def read(file: File, reading: Reading) -> None:
    reading.unit = "ms"
    for place, line in file.lines():
        if not line.startswith("#"):
            key, _, values = line.partition("=")
            with reading.at(place):
                fields, entries = _fields(key.strip()), [*map(_entry, values.rstrip(";").split(";"))]
                (problem,) = conv_problems(fields, reading.defaults)
                for solver, algorithm, time in entries:
                    reading.time(problem, solver, time, {"algorithm": algorithm})
