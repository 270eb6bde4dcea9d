"""Shapes in CSV and parquet. A timing table is a shape list too, in which each problem counts once."""

import numpy as np

from kernelrank.core.errors import InputError
from kernelrank.core.problem import problem_from_key
from kernelrank.formats import spellings
from kernelrank.formats.hipdnn import timings as hipdnn
from kernelrank.formats.problems import family_of, problems_from_record
from kernelrank.formats.shapes.record import Reading
from kernelrank.formats.tables import Sheet, group
from kernelrank.formats.timings import headings, wide
from kernelrank.formats.timings.read import read_sheet
from kernelrank.formats.timings.record import Imported, Options


def add_imports(imports: list[Imported], reading: Reading) -> None:
    for imported in imports:
        keys = imported.rows["problem"].unique().to_pylist()
        reading.counts |= dict.fromkeys(map(problem_from_key, keys), 1)
        reading.unread += imported.unread


def read_table(sheet: Sheet, reading: Reading) -> None:
    defaults, names = reading.defaults, sheet.names
    if not sheet.headed:
        if len(names) != 3 or (defaults.op and spellings.parse_op(defaults.op)[0] != "gemm"):
            raise InputError(
                "it holds no commands, and as a table it has no header: add one, such as m,n,k,batch"
            )
        defaults.notes["there is no header, so the three columns were taken as a GEMM's m, n and k"] += 1
        names = ["m", "n", "k"]
    roles = [headings.role_of(name) for name in names]
    timed = "time" in roles and ("instance" in roles or "knob" in map(headings.leaning, names))
    family = family_of(tuple(names), None, defaults)
    if (
        hipdnn.is_table(names)
        or wide.is_tensile(sheet)
        or (timed and not spellings.family_of_names(tuple(names)))
    ):
        add_imports(
            read_sheet(sheet, Options(None, defaults.op, defaults.dtype, defaults.layout, unit="us")), reading
        )
        return
    fields = spellings.fields_of(tuple(names), family or spellings.family_of_names(tuple(names)))
    has_filter = {"y", "x"} & set(fields.values())
    columns = {
        name: sheet.column(own, text=fields.get(name) in spellings.AXES)
        for name, own, role in zip(names, sheet.names, roles, strict=True)
        if (name in fields and not (role == "instance" and has_filter)) or not (timed or role == "instance")
    }
    weights = next((name for name, field in fields.items() if field == "count" and not timed), None)
    numbers, firsts = group(np.zeros(len(sheet), np.int32), *(column.codes for column in columns.values()))
    reasons = {}
    rows = zip(*(column.at(firsts) for column in columns.values()), strict=True)
    for number, (repeats, values) in enumerate(zip(np.bincount(numbers).tolist(), rows, strict=True)):
        record = dict(zip(columns, values, strict=True))
        try:
            problems = problems_from_record(record, defaults)
            reading.count(problems * (1 if timed else repeats), record[weights] if weights else None)
        except InputError as error:
            reasons[number] = str(error)
    if timed:
        reading.counts = dict.fromkeys(reading.counts, 1)
    for row in np.flatnonzero(np.isin(numbers, list(reasons))).tolist():
        reading.refuse(sheet.place(row), reasons[numbers[row]])
    reading.unread += sheet.unread
