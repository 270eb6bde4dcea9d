"""Tensile's results, with a column for each solution, and its client's log. The names give types and transposes."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.problem import Problem
from kernelrank.formats.cells import is_gap, squash
from kernelrank.formats.file import File
from kernelrank.formats.gemms import gemm_problem
from kernelrank.formats.reading import Reading
from kernelrank.formats.timings.headings import role_of, unit_of
from kernelrank.formats.tools.kernel_names import knobs_in_name, tensile_problem

NAME = "Tensile's results"

_SIZES = ("SizeI", "SizeJ", "SizeK", "SizeL")
_FIELDS = ("lda", "ldb", "ldc", "ldd", "dtype", "trans")
_OWN = re.compile(
    r"size[a-z]|ld[a-d]|totalflops|winner\w*|column\d+|[gt]flops|us|ms|ns|gbpsbw|tilespercu|totalgranularity"
)
_LOG = {"problem-sizes": "problem", "solution": "instance", "validation": "correct", "time-us": "time_us"}


def recognises(file: File) -> bool:
    return bool(file.header_with("sizei", "sizej", "sizek") or file.header_with("problemsizes", "solution"))


def _fields(sizes: Sequence[Any]) -> dict[str, Any]:
    """Free indices I and J, then the batch index K if there is a summation index L."""
    if len(sizes) not in (3, 4):
        raise InputError(f"{brief(sizes)} are not the sizes of a GEMM")
    return dict(zip(("m", "n", "batch", "k") if len(sizes) == 4 else "mnk", sizes, strict=True))


def read(file: File, reading: Reading) -> None:
    @lru_cache(64)
    def problem_of(*fields: tuple[str, Any]) -> Problem:
        return gemm_problem(dict(fields), reading.defaults)

    names, conditions = file.sheet.names, ("device", "arch", "cu_count")
    roles = {name: role_of(name) for name in names if role_of(name) in conditions}
    if file.header_with("problemsizes"):
        reading.unit, solutions = "us", []
        rows = reading.rows(file, roles | _LOG)
    elif file.header_with("sizem"):
        raise InputError("it is a contraction over more than four indices, not a GEMM")
    elif file.header_with("gflopspercu"):
        raise InputError(
            "its speeds are for each CU that a solution used, so they give no times: "
            "benchmark with PerformanceMetric: DeviceEfficiency"
        )
    else:  # the first heading is the unit of the table, above the rows' numbers
        reading.unit = reading.unit or next(filter(None, map(unit_of, names)), "")
        others = [n for n in names if not _OWN.fullmatch(squash(n)) and n not in (*roles, *_FIELDS)]
        solutions = [name for name in others if "cij" in name.lower()] or others
        timed = dict.fromkeys(solutions, f"timed ({reading.unit})")
        rows = reading.rows(file, roles | dict.fromkeys((*_SIZES, *_FIELDS), "problem") | timed)
    described = lru_cache(None)(lambda name: (tuple(tensile_problem(name).items()), knobs_in_name(name)))
    for place, row in rows:
        with reading.at(place):
            sizes = [row[n] for n in _SIZES if n in row] or str(row.get("problem-sizes")).strip("()").split(
                ","
            )
            fields = tuple((_fields(sizes) | {name: row[name] for name in _FIELDS if name in row}).items())
            stated = {role: row.get(name) for name, role in roles.items()}
            times = {name: row[name] for name in solutions if not is_gap(row.get(name))}
            if not solutions:
                times, stated["correct"] = (
                    {str(row.get("solution", "")): row.get("time-us")},
                    row.get("validation"),
                )
            for name, time in times.items():
                in_name, knobs = described(name)
                reading.time(problem_of(*in_name, *fields), name, time, knobs, **stated)
