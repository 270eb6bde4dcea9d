"""Shapes in CSV and parquet. A timing table is a shape list too, in which each problem counts once."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from kernelrank.core.errors import InputError
from kernelrank.formats import spellings
from kernelrank.formats.categorical import distinct, first_rows, groups
from kernelrank.formats.fields import Defaults
from kernelrank.formats.problems import (
    UnclearField,
    check_scalars,
    check_sizes,
    family_of,
    problems_from_record,
    stated,
)
from kernelrank.formats.reading import Reading
from kernelrank.formats.tables import Sheet
from kernelrank.formats.timings import headings
from kernelrank.formats.timings.columns import is_export
from kernelrank.formats.timings.read import read_sheet
from kernelrank.formats.timings.record import Options
from kernelrank.formats.tools.commands import problems_in
from kernelrank.hipdnn.timings import read as hipdnn
from kernelrank.ops.parse import problem_from_key


def read_table(sheet: Sheet, reading: Reading) -> None:
    defaults = reading.defaults
    names = sheet.names if sheet.headed else _unheaded_names(sheet, defaults)
    if not any(map(headings.is_known, names)) and not (defaults.op and len(sheet)):
        raise InputError(
            "it holds no commands, JSON or YAML, and no header with a problem's fields, such as m,n,k. "
            "For a table of named scalars, pass --op"
        )
    roles = set(map(headings.role_of, names))
    timed = "time" in roles and ("instance" in roles or "knob" in map(headings.leaning, names))
    plain = bool(spellings.family_of_names(tuple(names)))
    if hipdnn.is_table(names) or is_export(names) or (timed and not plain):
        _read_timings(sheet, reading)
        return
    command = None if plain else next(filter(spellings.names_commands, names), None)
    columns = _columns(sheet, names, timed, defaults)
    named = command or "op" in spellings.fields_of(tuple(names), "").values()
    if defaults.op and not (named or defaults.fields or family_of(tuple(names), None, defaults)):
        values = {name: distinct(column) for name, column in columns.items()}
        check_scalars(values, names)
        check_sizes(values, defaults, needed=True)
    numbers, reasons = groups(columns), {}
    records = zip(np.bincount(numbers).tolist(), first_rows(columns, numbers), strict=True)
    for number, (repeats, record) in enumerate(records):
        try:
            if command:
                reading.count(problems_in(record.get(command), defaults) * repeats, stated(record, "count"))
            else:
                reading.add(record, problems_from_record(record, defaults) * repeats)
        except UnclearField:  # of the whole column, and not only of the rows where it is set
            raise
        except InputError as error:
            reasons[number] = error
    if timed:
        reading.counts = dict.fromkeys(reading.counts, 1)
    for row in np.flatnonzero(np.isin(numbers, list(reasons))).tolist():
        reading.refuse(sheet.place(row), reasons[numbers[row]])
    reading.unread += sheet.unread


def _unheaded_names(sheet: Sheet, defaults: Defaults) -> list[str]:
    if len(sheet.names) != 3 or (defaults.op and spellings.parse_op(defaults.op)[0] != "gemm"):
        raise InputError(
            "it holds no commands, and as a table it has no header: add one, such as m,n,k,batch"
        )
    defaults.notes["there is no header, so the three columns were taken as a GEMM's m, n and k"] += 1
    return ["m", "n", "k"]


def _columns(sheet: Sheet, names: Sequence[str], timed: bool, defaults: Defaults) -> pd.DataFrame:
    """Those that may describe a problem."""
    family = family_of(tuple(names), None, defaults) or spellings.family_of_names(tuple(names))
    fields = spellings.fields_of(tuple(names), family)
    columns = {}
    for name, own in zip(names, sheet.names, strict=True):
        if headings.role_of(name) == "instance":  # `kernel` is a label, unless nothing else gives the filter
            wanted = name in fields and not {"y", "x"} & set(fields.values())
        else:
            wanted = (
                not timed
                or name in fields
                or not headings.role_of(name) + headings.leaning(name).removesuffix("problem")
            )
        if (
            wanted
            and not family
            and name not in defaults.fields
            and (headings.time_heading(name) or "_")[0] in headings.UNITS
        ):
            defaults.ignored[name] += 1
        elif wanted:
            columns[name] = sheet.column(own, text=fields.get(name) in spellings.AXES)
    return pd.DataFrame(columns, range(len(sheet)))


def _read_timings(sheet: Sheet, reading: Reading) -> None:
    defaults = reading.defaults
    options = Options(None, defaults.op, defaults.dtype, defaults.layout, unit="us", fields=defaults.fields)
    for imported in read_sheet(sheet, options):
        keys = imported.rows["problem"].unique().to_pylist()
        reading.counts |= dict.fromkeys(map(problem_from_key, keys), 1)
        reading.unread += imported.unread
        defaults.notes.update(note for note in imported.notes if note.startswith("--"))
