"""Imports from the timings that a known tool's reader has found."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.catalog import Catalog
from kernelrank.formats.categorical import as_floats, categorical, distinct, groups, map_cells
from kernelrank.formats.cells import squash
from kernelrank.formats.fields import Defaults
from kernelrank.formats.file import File
from kernelrank.formats.reading import Reading
from kernelrank.formats.text import about
from kernelrank.formats.timings import headings
from kernelrank.formats.timings.columns import CONDITIONS, Roles
from kernelrank.formats.timings.instances import of_one_kind
from kernelrank.formats.timings.long import LABEL, PROBLEM, catalog_name, measured
from kernelrank.formats.timings.parts import split
from kernelrank.formats.timings.record import Imported, Options
from kernelrank.formats.tools import Tool


def read_with(tool: Tool, source: str, files: Iterable[File], options: Options) -> list[Imported]:
    """Several files are those of one folder."""
    defaults = Defaults(options.op, options.dtype, options.layout, options.fields, options.own)
    units = filter(None, (headings.unit_of(role.removeprefix("time_")) for role in options.columns.values()))
    reading = Reading(source, defaults, next(units, options.unit or ""), options.columns)
    for file in files:
        try:
            tool.read(file, reading)
        except InputError as error:
            raise about(Path(file.source), error) from None
    if not reading.timings:
        if reading.unread:
            raise InputError(f"it is {tool.NAME}, but no timing could be read from {reading.unread[0]}")
        raise InputError(f"it is {tool.NAME}, but {reading.lacks}")
    taken = {squash(name): role for name, role in reading.columns.items()}
    for name, role in options.columns.items():
        if (how := taken.get(squash(name), role)) not in (role, f"time_{role}", "problem", "time"):
            defaults.notes[
                f"it is {tool.NAME}, whose {brief(name)} is taken as {how}, so --column was not used"
            ] += 1
    first, *others = _imports(reading, options)
    notes = [*first.notes, *defaults.remarks()]
    return [replace(first, columns=reading.columns, notes=notes, unread=reading.unread), *others]


def _imports(reading: Reading, options: Options) -> list[Imported]:
    every = np.arange(len(reading.timings))
    names = dict.fromkeys(name for timing in reading.timings for name in timing)
    columns = pd.DataFrame(
        {name: categorical(every, (t.get(name) for t in reading.timings)) for name in names}
    )
    labelled = reading.labelled()
    columns["instance"] = map_cells(columns["instance"], lambda key: labelled[key].label)
    by_label = {instance.label: instance for instance in labelled.values()}
    heading = next((name for name, how in reading.columns.items() if how.startswith("time")), "time")
    columns = columns.rename(columns={"problem": PROBLEM, "instance": LABEL, "time": heading})
    roles = Roles({name: name for name in columns} | {heading: "time"}, unit=reading.unit)
    imports = []
    for rows in split(
        groups(columns[roles.of(*CONDITIONS)], map_cells(columns[PROBLEM], lambda p: p.op).codes)
    ):
        some = columns[rows]
        instances = of_one_kind([by_label[label] for label in distinct(some[LABEL])], reading.defaults)
        catalog = Catalog(catalog_name(reading.source), some[PROBLEM].iloc[0].op, instances, ids=reading.ids)
        flops = as_floats(
            map_cells(
                some[PROBLEM], lambda p: reading.unit in headings.FLOPS_PER_US and p.variables.get("flops")
            )
        )
        imports.append(measured(some, roles, catalog, flops, reading.source, options))
    return imports
