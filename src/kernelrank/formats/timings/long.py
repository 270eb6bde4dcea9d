"""Long-form tables, a row for each measurement. Work is done on distinct values, never row by row."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from kernelrank.core.errors import InputError, brief
from kernelrank.core.progress import Progress
from kernelrank.core.records.catalog import Catalog
from kernelrank.core.records.problem import Problem
from kernelrank.core.records.revision import Conditions, Revision
from kernelrank.core.store import rows as row_format
from kernelrank.formats import spellings
from kernelrank.formats.categorical import (
    Codes,
    as_floats,
    as_text,
    categorical,
    cells,
    constant_within,
    distinct,
    factorized,
    first_rows,
    groups,
    map_cells,
    map_rows,
)
from kernelrank.formats.cells import squash
from kernelrank.formats.convolutions import conv_problems
from kernelrank.formats.fields import Defaults, same
from kernelrank.formats.gemms import gemm_problem
from kernelrank.formats.problems import check_scalars, check_sizes, scalar_problem
from kernelrank.formats.tables import Sheet
from kernelrank.formats.text import Unread
from kernelrank.formats.timings import columns as column_roles
from kernelrank.formats.timings import headings
from kernelrank.formats.timings.columns import CARRIED, CONDITIONS, Roles
from kernelrank.formats.timings.devices import resolve_device
from kernelrank.formats.timings.instances import instances_of, labels_of, of_one_kind
from kernelrank.formats.timings.outcomes import Floats, outcomes
from kernelrank.formats.timings.parts import Part, parts
from kernelrank.formats.timings.record import Imported, Options
from kernelrank.ops import lookup

MAX_LABEL = 4096  # Tensile's and Composable Kernel's names reach about a thousand characters
UNNAMED_OP = "custom"
PROBLEM, LABEL = " problem", " label"  # no heading starts with a space
_CASE_NAMES = ("shape", "layer", "case", "problem", "problemname", "model", "network", "benchmark")


def read_problems(part: Part, defaults: Defaults) -> pd.Categorical:
    """Each row's Problem, or the text of the reason why it has none."""
    names = part.roles.of("op", "problem")
    fields = [
        "op" if part.roles.role[n] == "op" else part.roles.field.get(n, part.stored_name(n)) for n in names
    ]
    for name, field in zip(names, fields, strict=True):
        twin = names[fields.index(field)]
        if twin != name and True in map_rows(part.columns[[twin, name]], partial(_differ, field)):
            raise column_roles.needs_choice(
                name, f"and {brief(twin)} both give {field}, and differ", "ignore"
            )
    if not names:
        raise InputError(f"no column describes the {part.family}: name them, as in --column NAME=m")
    if not (part.family or defaults.own or "problem" in map(part.roles.role.get, part.roles.chosen)):
        values = {name: distinct(part.columns[name]) for name in part.roles.of("problem")}
        check_scalars(values, part.sheet.names)
        check_sizes(values, defaults, needed=defaults.op is None)
    for name, field in zip(names, fields, strict=True):
        if part.family and part.columns[name].hasnans:
            defaults.gap(field)
    numbers = groups(part.columns[names])
    found: list[Problem | str] = []
    with Progress("reading problems", int(numbers.max()) + 1, "problems") as progress:
        for row in first_rows(part.columns[names], numbers):
            record = {field: v for field, v in zip(fields, row.values(), strict=True) if v is not None}
            try:
                found.append(_problem(record, part.family, defaults))
            except InputError as error:
                found.append(str(error))
            progress.advance()
    return categorical(numbers, found)


def _differ(field: str, row: dict[str, Any]) -> bool:
    """A gap differs from nothing: in a table of convolutions and GEMMs, each leaves the other's columns empty."""
    return None not in row.values() and not same(field, *row.values())


def _problem(record: dict[str, Any], family: str, defaults: Defaults) -> Problem:
    if family == "gemm":
        return gemm_problem(record, defaults)
    if family == "conv":
        problem, *others = conv_problems(record, defaults)
        if others:
            raise InputError("it names several directions, but a time is for one: use fwd, dgrad or wgrad")
        return problem
    if "op" not in record and defaults.op is None:
        defaults.notes[f"no operation is named, so it is called {UNNAMED_OP}: --op names it"] += 1
    return scalar_problem({"op": defaults.op or UNNAMED_OP, **record}, defaults)


def _passed_over(part: Part, pairs: Codes) -> Iterator[str]:
    """Notes on columns that may belong to a problem of named scalars. `pairs` numbers each problem and instance."""
    for name in part.roles.of("ignore") if not part.family else ():
        flag = f"pass --column {brief(f'{name}=problem')}"
        if spellings.names_count(name) and name in part.columns and len(part.columns[name].unique()) > 1:
            yield f"{brief(name)} was taken as a repeat count: if it is a size, {flag}"
        elif (
            squash(name) in _CASE_NAMES
            and name not in part.roles.chosen
            and not constant_within(part.sheet.column(name)[part.columns.index], pairs)
        ):
            yield f"rows that differ only in {brief(name)} were taken as repeats: if they are not, {flag}"


def _carried(columns: pd.DataFrame, roles: Roles) -> dict[str, pa.Array]:
    carried = {}
    for role in (*CARRIED, "cache"):
        for name in roles.of(role)[:1] if role != "reason" else ():
            column, kind = columns[name], row_format.SCHEMA.field(role).type
            if kind == row_format.TEXT:
                carried[role] = as_text(column)
                continue
            absent = {pa.int32(): 0, pa.bool_(): False}.get(kind)
            codes, found = factorized(column)
            if role == "measured_at":  # a spreadsheet saves dates in its own way
                dates = pd.to_datetime(found, utc=True, format="mixed", errors="coerce").floor("ms")
                found = [None if date is pd.NaT else date for date in dates]
            try:
                values = pa.array([absent if value is None else value for value in found]).cast(kind)
            except (pa.ArrowException, OverflowError):
                raise column_roles.needs_choice(
                    name, f"does not hold values of {role}. Correct it, or", "ignore"
                ) from None
            carried[role] = values.take(codes)
    return carried


def _flops(part: Part, problems: pd.Categorical) -> NDArray[np.float64]:
    if part.roles.unit in headings.US_PER_UNIT or not part.roles.of("time"):  # `variables` is slow
        return np.full(len(problems), np.nan)
    stated = [name for name in part.sheet.names if squash(name) in ("flops", "flop", "totalflops")]
    if stated and not part.family:
        return as_floats(part.sheet.column(stated[0])[part.columns.index])
    operation = lookup.settle(problems[0].op, None, distinct(problems))
    return as_floats(
        map_cells(problems, lambda p: (operation.bind(p) if operation else p).variables.get("flops"))
    )


def read_long(sheet: Sheet, options: Options) -> list[Imported]:
    imports, unread = [], list(sheet.unread)
    own = options.own or column_roles.is_export(sheet.names)
    for part in parts(sheet, options):
        defaults = Defaults(options.op, options.dtype, options.layout, options.fields, own)
        problems, labels = read_problems(part, defaults), labels_of(part)
        no_problem = map_cells(problems, lambda problem: problem if isinstance(problem, str) else None)
        no_label = map_cells(labels, _label_fault)
        keep = no_problem.isna() & no_label.isna()
        faults = zip(part.columns.index[~keep], cells(no_problem[~keep]), cells(no_label[~keep]), strict=True)
        unread += [Unread(sheet.source, sheet.place(row), first or second) for row, first, second in faults]
        if keep.any():
            kept = replace(part, columns=part.columns[keep])
            imports.append(_imported(kept, problems[keep], labels[keep], defaults, options))
    if not imports:
        raise InputError(f"no row could be read; {unread[0].place}: {unread[0].reason}")
    return [replace(imports[0], unread=list(dict.fromkeys(unread))), *imports[1:]]


def catalog_name(source: str) -> str:
    return Path(source).name.partition(".")[0]


def _label_fault(label: str | None) -> str | None:
    if label is None:
        return "it names no instance"
    return f"its label is over {MAX_LABEL} characters" if len(label) > MAX_LABEL else None


def measured(
    columns: pd.DataFrame, roles: Roles, catalog: Catalog, flops: Floats, source: str, options: Options
) -> Imported:
    """The import of rows that share their conditions. `columns` has each one's `PROBLEM` and `LABEL` too."""
    stated = {roles.role[n]: distinct(columns[n])[0] for n in reversed(roles.of(*CONDITIONS, "revision"))}
    device, notes = resolve_device(stated, options.device, source)
    conditions = Conditions(device, **{role: str(stated.get(role) or "") for role in CONDITIONS[4:]})
    rows = {
        "problem": as_text(map_cells(columns[PROBLEM], lambda problem: problem.key)),
        "instance": as_text(columns[LABEL]),
        **outcomes(columns, roles, flops, options),
        **_carried(columns, roles),
    }
    if not {"ok", "winner"} & set(rows["status"].unique().to_pylist()):
        notes.append(
            f"every row of {catalog.op} on {device} is a failure, which is suspect: check how it was timed"
        )
    name = str(stated.get("revision") or "")
    return Imported(Revision(catalog, conditions), pa.table(rows), source, name, notes=notes)


def _imported(
    part: Part, problems: pd.Categorical, labels: pd.Categorical, defaults: Defaults, options: Options
) -> Imported:
    source, columns = part.sheet.source, part.columns.assign(**{PROBLEM: problems, LABEL: labels})
    catalog = Catalog(catalog_name(source), problems[0].op, of_one_kind(instances_of(part, labels), defaults))
    imported = measured(columns, part.roles, catalog, _flops(part, problems), source, options)
    pairs = groups(columns[[PROBLEM, LABEL]])
    notes = [*imported.notes, *defaults.notes, *_passed_over(part, pairs)]
    unnamed = catalog.op == UNNAMED_OP != options.op and not (options.winners or defaults.own)
    if unnamed and pairs.max() == groups(columns[[PROBLEM]]).max() > 0:
        raise InputError(
            "it looks like a profiler's report, since no problem has two instances to compare: "
            "if it is a table of timings, name its operation with --op"
        )
    whole_table = len(columns) == len(part.sheet) > 1
    if (
        imported.rows["time_us"].null_count == len(columns)
        and whole_table
        and not (options.winners or part.roles.of("status"))
    ):
        reason = imported.rows["reason"][0].as_py()
        raise InputError(
            f"every row would be a failure ({reason}): correct that column, or pass --column NAME=ignore"
        )
    return replace(imported, columns=part.roles.describe(), notes=notes)
