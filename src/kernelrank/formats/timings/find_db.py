"""MIOpen's find-db text: a line for each problem, `key=Solver:ms,workspace,algorithm;...`."""

import re
from typing import Any

import pandas as pd

from kernelrank.core.errors import InputError, brief
from kernelrank.formats.spellings import AXES
from kernelrank.formats.tables import Sheet
from kernelrank.formats.text import Unread

_KEY = re.compile(
    r"(?P<sizes>\d[-\dx]{20,200})-(?P<layouts>[A-Z]\w{2,5}(?:-[A-Z]\w{2,5}-[A-Z]\w{2,5})?)-"
    r"(?P<types>[A-Z][A-Z\d]{2,20})-(?P<direction>[FBW])(?:_g(?P<groups>\d{1,9}))?",
    re.IGNORECASE,
)
_LINE = re.compile(r"^[ \t]*\d+-\d+-\d+-[-\dx]+-[A-Za-z][^=\n]{5,80}=[^:\n]{1,200}:", re.MULTILINE)
_DIRECTIONS = {"F": "fwd", "B": "dgrad", "W": "wgrad"}
_SIZES = ("n", "c", "k", "groups", "spatial_dims")
_LISTS = ("input", "output", "filter", "pad", "stride", "dilation")
_NUMBERS = (*_SIZES, *(flat for name in _LISTS for flat in AXES[name]))


def is_find_db(text: str) -> bool:
    return bool(_LINE.search(text, 0, 100_000))


def _problem(key: str) -> list[Any]:
    """Direction, type and layout, then `_NUMBERS`."""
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

    def extents() -> list[int | None]:
        return [*[None] * (3 - rank), *(next(values) for _ in range(rank))]

    c, source, window = next(values), extents(), extents()
    k, result, n = next(values), extents(), next(values)
    direction = found["direction"].upper()
    if direction != "F":  # the key of a gradient starts with dy
        c, k, source, result = k, c, result, source
    dtype = re.split(r"(?<=\d)(?=\D)", found["types"])[0]  # INT8INT8INT32 lists input, weights and output
    layout, groups = found["layouts"].partition("-")[0], int(found["groups"] or 1)
    head = [_DIRECTIONS[direction], dtype, layout, n, c, k, groups, rank]
    return [*head, *source, *result, *window, *extents(), *extents(), *extents()]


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


def read_find_db(text: str, source: str) -> Sheet:
    rows, lines, unread = [], [], []
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        key, _, values = line.strip().partition("=")
        try:
            problem, found = _problem(key.strip()), [_entry(entry) for entry in values.rstrip(";").split(";")]
        except InputError as error:
            unread.append(Unread(source, f"line {number}", str(error)))
            continue
        rows += [(*problem, *entry) for entry in found]
        lines += [number] * len(found)
    if not rows:
        raise InputError(f"no line could be read from {unread[0]}")
    names = ["direction", "dtype", "layout", *_NUMBERS, "instance", "kernel.algorithm", "time_ms"]
    return Sheet(source, pd.DataFrame(rows, pd.Index(lines, name="line"), names, object), unread=unread)
