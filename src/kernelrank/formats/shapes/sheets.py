"""Shapes in CSV and parquet. A timing table is a shape list too, in which each problem counts once."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.problem import Problem
from kernelrank.formats import spellings
from kernelrank.formats.categorical import first_rows, groups
from kernelrank.formats.problems import UNUSED_DTYPE, Defaults, family_of, problems_from_record, stated
from kernelrank.formats.reading import Reading
from kernelrank.formats.shapes.commands import read_line
from kernelrank.formats.tables import Sheet
from kernelrank.formats.timings import headings, wide
from kernelrank.formats.timings.read import read_sheet
from kernelrank.formats.timings.record import Options
from kernelrank.hipdnn.timings import read as hipdnn
from kernelrank.ops.parse import problem_from_key


def read_table(sheet: Sheet, reading: Reading) -> None:
    names = sheet.names if sheet.headed else _unheaded_names(sheet, reading.defaults)
    if not any(map(headings.is_known, names)) and not (reading.defaults.op and len(sheet)):
        raise InputError(
            "it holds no commands, JSON or YAML, and no header with a problem's fields, such as m,n,k. "
            "For a table of named scalars, pass --op"
        )
    roles = set(map(headings.role_of, names))
    timed = "time" in roles and ("instance" in roles or "knob" in map(headings.leaning, names))
    plain = bool(spellings.family_of_names(tuple(names)))
    if hipdnn.is_table(names) or wide.is_tensile(sheet) or (timed and not plain):
        _read_timings(sheet, reading)
        return
    columns = _columns(sheet, names, timed, reading.defaults)
    numbers, reasons = groups(columns), {}
    records = zip(np.bincount(numbers).tolist(), first_rows(columns, numbers), strict=True)
    for number, (repeats, record) in enumerate(records):
        try:
            problems = (
                problems_from_record(record, reading.defaults) if plain else _other(record, reading.defaults)
            )
            if plain or not any(map(spellings.names_commands, record)):
                reading.add(record, problems * repeats)
            else:
                reading.count(problems * repeats, stated(record, "count"))
        except InputError as error:
            reasons[number] = str(error)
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
            wanted = not timed or name in fields or spellings.is_vague(name)
        if wanted:
            columns[name] = sheet.column(own, text=fields.get(name) in spellings.AXES)
    return pd.DataFrame(columns, range(len(sheet)))


def _other(record: Mapping[str, Any], defaults: Defaults) -> list[Problem]:
    """A row that holds a command, or named scalars."""
    for name, value in record.items():
        if spellings.names_commands(name):
            if not (found := read_line(str(value), defaults)):
                raise InputError(f"{brief(value)} is not a command")
            return found[0]
    return problems_from_record(record, defaults)


def _read_timings(sheet: Sheet, reading: Reading) -> None:
    defaults = reading.defaults
    options = Options(None, defaults.op, defaults.dtype, defaults.layout, unit="us", fields=defaults.fields)
    for imported in read_sheet(sheet, options):
        keys = imported.rows["problem"].unique().to_pylist()
        reading.counts |= dict.fromkeys(map(problem_from_key, keys), 1)
        reading.unread += imported.unread
        defaults.notes.update(note for note in imported.notes if note.startswith(UNUSED_DTYPE))
