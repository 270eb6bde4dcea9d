"""Wide tables, a row for each problem and a column for each instance, turned into long ones."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from kernelrank.core.errors import InputError, brief
from kernelrank.formats import spellings
from kernelrank.formats.categorical import categorical
from kernelrank.formats.cells import MISSING, squash
from kernelrank.formats.problems import Defaults, family_of
from kernelrank.formats.tables import Sheet
from kernelrank.formats.timings import headings
from kernelrank.formats.timings.columns import CONDITIONS, by_heading, chosen, needs_choice, renamed
from kernelrank.formats.timings.long import read_long
from kernelrank.formats.timings.record import Imported, Options
from kernelrank.formats.tools.kernel_names import tensile_problem

_UNIT_SUFFIX = re.compile(r"[\s_.]*[(\[]?(?:time[\s_]*)?(?<![^\W_])([^\W\d_]+(?:/s)?)[)\]]?$")
_TENSILE_OWN = re.compile(
    r"size[a-z]|ld[a-d]|totalflops|winner\w*|column\d+|[gt]flops|us|ms|ns|gbpsbw|tilespercu|totalgranularity"
)
_STATISTIC = re.compile(
    r"(time|latency|duration|elapsed|min|max|mean|avg|median|std|p\d+|kernel|gpu|device)+"
)


def is_tensile(sheet: Sheet) -> bool:
    return {"sizei", "sizej", "sizek"} <= set(map(squash, sheet.names))


def _label_and_unit(name: str) -> tuple[str, str | None]:
    found = _UNIT_SUFFIX.search(name[-40:])
    unit = headings.unit_of(found[1]) if found and len(found[1]) > 1 else None
    return (name.removesuffix(found[0]), unit) if found and unit else (name, None)


def _numeric(values: list[Any]) -> bool:
    return any(type(value) in (int, float) for value in values) or all(map(_is_gap, values))


def _is_gap(value: object) -> bool:
    return value is None or str(value).lower() in MISSING


def instance_columns(sheet: Sheet, options: Options) -> list[str]:
    """The columns that each hold one instance's times. Empty if the table is long."""
    stated = chosen(sheet.names, options)
    if is_tensile(sheet):
        names = [
            name for name in sheet.names if name not in stated and not _TENSILE_OWN.fullmatch(squash(name))
        ]
        solutions = [name for name in names if "cij" in name.lower()]
        return [name for name in solutions or names if _numeric(sheet.values(name))]
    family = family_of(renamed(sheet.names, options), None, Defaults(options.op))
    roles = by_heading(sheet, family, options)
    if roles.of("chosen time", "knob") or any(
        squash(name) not in ("name", "label") or name in stated for name in roles.of("instance")
    ):
        return []
    timed = roles.of("time")
    if timed:  # `naive_ms` and `tiled_ms` are instances; `min_ms` and `mean_ms` are one instance's times
        labels = [squash(_label_and_unit(name)[0]) for name in timed]
        statistics = any(not label or _STATISTIC.fullmatch(label) for label in labels)
        return timed if len(set(labels)) > 1 and not statistics else []
    names = [name for name in roles.of("") if _numeric(sheet.values(name))]
    if not family:
        names = [name for name in names if headings.leaning(name) != "problem"]
    return names if len(names) > 1 else []


def _check_times(sheet: Sheet, names: list[str]) -> None:
    whole = [name for name in names if all(isinstance(v, int) for v in sheet.values(name))]
    if 0 < len(whole) < len(names) and len(sheet) > 3:
        cause = "holds only whole numbers, unlike the instances' times"
        raise needs_choice(whole[0], cause, "problem", "ignore")


def _tensile_columns(sheet: Sheet) -> dict[str, str]:
    """Free indices I and J, then the batch index K if there is a summation index L."""
    sizes = {"sizei": "m", "sizej": "n", "sizek": "batch", "sizel": "k"}
    names = {squash(name): name for name in sheet.names}
    if "sizem" in names:
        raise InputError("it is a contraction over more than four indices, not a GEMM")
    return {
        names[size]: field
        for size, field in (sizes | ({} if "sizel" in names else {"sizek": "k"})).items()
        if size in names
    }


def read_wide(sheet: Sheet, names: list[str], options: Options) -> list[Imported]:
    timed = dict.fromkeys(names)
    labels, units = zip(*map(_label_and_unit, names), strict=True)
    stated = dict(options.columns)
    unit = options.unit if None in units else units[0]
    if is_tensile(sheet):  # its first heading is the unit of the table, above the rows' numbers
        if "gflopspercu" in map(squash, sheet.names):
            raise InputError(
                "its speeds are for each CU that a solution used, so they give no times: "
                "benchmark with PerformanceMetric: DeviceEfficiency"
            )
        unit = options.unit or next(filter(None, map(headings.unit_of, sheet.names)), None)
        own = [name for name in sheet.names if name not in timed and not spellings.is_field(name)]
        own = [name for name in own if headings.role_of(name) not in CONDITIONS]
        stated = dict.fromkeys(own, "ignore") | _tensile_columns(sheet) | stated
    else:
        _check_times(sheet, names)
    if not unit or len(set(units) - {None}) > 1:
        raise InputError(
            f"columns such as {brief(names[0])} seem to hold an instance's times each, but state no one unit: "
            "pass --unit, or if the table is long, --column NAME=us"
        )
    codes, values = zip(*map(sheet.parsed, names), strict=True)
    grid = np.stack(codes, axis=1) + np.cumsum([0, *map(len, values[:-1])])
    times = categorical(grid.ravel(), (None if _is_gap(v) else v for some in values for v in some))
    rows, which = np.nonzero(times.notna().reshape(grid.shape))
    if not len(rows):
        raise InputError("every cell of its instances' columns is empty")

    added = {"instance": categorical(which, labels), f"time_{unit}": times.dropna()}
    for field in ("trans", "dtype") if all(map(tensile_problem, labels)) else ():
        if field not in spellings.fields_of(tuple(sheet.names), "gemm").values():
            added[field] = categorical(which, [tensile_problem(label)[field] for label in labels])
    others = [name for name in sheet.names if name not in timed]
    if not others:
        raise InputError("no column describes the problem: name those that do, as in --column NAME=problem")
    long = sheet.part(others, rows, added)
    stated |= {"instance": "instance", f"time_{unit}": unit}
    return [
        replace(
            one,
            columns={n: how for n, how in one.columns.items() if n not in added}
            | dict.fromkeys(timed, f"timed ({unit})"),
        )
        for one in read_long(long, replace(options, columns=stated))
    ]
