"""Wide tables, a row for each problem and a column for each instance, turned into long ones."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from kernelrank.core.errors import InputError, brief
from kernelrank.formats.categorical import as_floats, categorical
from kernelrank.formats.cells import is_gap, squash
from kernelrank.formats.fields import Defaults
from kernelrank.formats.problems import family_of
from kernelrank.formats.tables import Sheet
from kernelrank.formats.timings import headings
from kernelrank.formats.timings.columns import by_heading, chosen, needs_choice, renamed
from kernelrank.formats.timings.long import read_long
from kernelrank.formats.timings.record import Imported, Options

_UNIT_SUFFIX = re.compile(r"[\s_.]*[(\[]?(?:time[\s_]*)?(?<![^\W_])([^\W\d_]+(?:/s)?)[)\]]?$")
_SUMMARY = re.compile(
    r"(best|fastest|oracle|optimal|winner|worst|slowest|min|max|mean|avg|average|median)(time|of\w+)?"
)
_STATISTIC = re.compile(
    r"(time|latency|duration|elapsed|min|max|mean|avg|median|std|p\d+|kernel|gpu|device)+"
)


def _label_and_unit(name: str) -> tuple[str, str | None]:
    found = _UNIT_SUFFIX.search(name[-40:])
    unit = headings.unit_of(found[1]) if found and len(found[1]) > 1 else None
    return (name.removesuffix(found[0]), unit) if found and unit else (name, None)


def _without_summaries(names: list[str]) -> list[str]:
    return [name for name in names if not _SUMMARY.fullmatch(squash(_label_and_unit(name)[0]))]


def _numeric(values: list[Any]) -> bool:
    return any(type(value) in (int, float) for value in values) or all(map(is_gap, values))


def instance_columns(sheet: Sheet, options: Options) -> list[str]:
    """The columns that each hold one instance's times. Empty if the table is long."""
    stated = chosen(sheet.names, options)
    family = family_of(renamed(sheet.names, options), None, Defaults(options.op))
    roles = by_heading(sheet, family, options)
    if (
        options.winners
        or roles.of("chosen time", "knob")
        or any(squash(name) not in ("name", "label") or name in stated for name in roles.of("instance"))
    ):
        return []
    timed = roles.of("time")
    timed = _without_summaries(timed) if len(_without_summaries(timed)) > 1 else timed
    if timed:  # `naive_ms` and `tiled_ms` are instances; `min_ms` and `mean_ms` are one instance's times
        labels = [squash(_label_and_unit(name)[0]) for name in timed]
        statistics = any(not label or _STATISTIC.fullmatch(label) for label in labels)
        return timed if len(set(labels)) > 1 and not statistics else []
    names = [name for name in _without_summaries(roles.of("")) if _numeric(sheet.values(name))]
    if not family:
        names = [name for name in names if headings.leaning(name) != "problem"]
    return names if len(names) > 1 else []


def _check_times(sheet: Sheet, names: list[str]) -> None:
    whole = [name for name in names if all(isinstance(v, int) for v in sheet.values(name))]
    if 0 < len(whole) < len(names) and len(sheet) > 3:
        cause = "holds only whole numbers, unlike the instances' times"
        raise needs_choice(whole[0], cause, "problem", "ignore")
    if 2 < len(names) < 100 and len(sheet) > 2:
        times = pd.DataFrame({name: as_floats(sheet.column(name)) for name in names})
        least = times.eq(times.min(axis=1), axis=0)
        for name in least.columns[least.all()] if (least.sum(axis=1) > 1).all() else ():
            raise needs_choice(
                name, "always equals the least of the others, so it may be no instance", "ignore"
            )


def read_wide(sheet: Sheet, names: list[str], options: Options) -> list[Imported]:
    timed = dict.fromkeys(names)
    labels, units = zip(*map(_label_and_unit, names), strict=True)
    stated = dict.fromkeys({*sheet.names} - {*_without_summaries(sheet.names)}, "ignore") | dict(
        options.columns
    )
    unit = options.unit if None in units else units[0]
    _check_times(sheet, names)
    if not unit or len(set(units) - {None}) > 1:
        raise InputError(
            f"columns such as {brief(names[0])} seem to hold an instance's times each, but state no one unit: "
            "pass --unit, or if the table is long, --column NAME=us"
        )
    codes, values = zip(*map(sheet.parsed, names), strict=True)
    grid = np.stack(codes, axis=1) + np.cumsum([0, *map(len, values[:-1])])
    times = categorical(grid.ravel(), (None if is_gap(v) else v for some in values for v in some))
    rows, which = np.nonzero(times.notna().reshape(grid.shape))
    if not len(rows):
        raise InputError("every cell of its instances' columns is empty")

    added = {"instance": categorical(which, labels), f"time_{unit}": times.dropna()}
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
