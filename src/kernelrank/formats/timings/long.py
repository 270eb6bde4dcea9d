"""Long-form tables, a row for each measurement. Work is done on distinct values, never row by row."""

import math
import re
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from kernelrank.core.errors import InputError, brief
from kernelrank.core.progress import Progress
from kernelrank.core.records.catalog import Catalog, Instance
from kernelrank.core.records.problem import Problem, Scalar
from kernelrank.core.records.revision import Conditions, Revision
from kernelrank.core.store import rows as row_format
from kernelrank.formats import problems as problem_format
from kernelrank.formats import spellings
from kernelrank.formats.cells import squash
from kernelrank.formats.problems import Defaults
from kernelrank.formats.tables import Codes, Column, Sheet, group
from kernelrank.formats.text import Unread
from kernelrank.formats.timings import columns as column_roles
from kernelrank.formats.timings import headings
from kernelrank.formats.timings.columns import CARRIED, CONDITIONS, Roles
from kernelrank.formats.timings.devices import resolve_device
from kernelrank.formats.timings.outcomes import outcomes
from kernelrank.formats.timings.record import Imported, Options
from kernelrank.formats.timings.tensile import tensile_knobs
from kernelrank.ops import lookup
from kernelrank.ops.conv.problem import CONV_OPS
from kernelrank.ops.parse import parse_problem

MAX_LABEL = 4096  # Tensile's and Composable Kernel's names reach about a thousand characters
MAX_REVISIONS = 256
UNNAMED_OP = "custom"

_TEXT_ROLES = (
    "instance",
    "revision",
    "device",
    "compiler",
    "runtime",
    "reason",
    "flags",
    "run",
    "host",
    "card",
)


@dataclass(frozen=True)
class Part:
    """The `rows` of a table that are of one operation under one set of conditions."""

    sheet: Sheet
    rows: Codes
    family: str
    roles: Roles
    columns: Mapping[str, Column]

    def first(self, role: str) -> Any:
        return next((self.columns[name].values[0] for name in self.roles.of(role)), None)

    def stored_name(self, heading: str) -> str:
        """A knob's or a value's name: `Tile M` is `tile_m`, and so is `TILE_M` in a header all of capitals."""
        if heading != headings.bare(heading) or column_roles.is_export(self.sheet.names):
            return headings.bare(heading)
        name = re.sub(r"[\s-]+", "_", heading.strip())
        return (
            name
            if name == heading and any(other[:1].islower() for other in self.sheet.names)
            else name.lower()
        )

    def only(self, keep: Codes) -> "Part":
        columns = {name: column.take(keep) for name, column in self.columns.items()}
        return replace(self, rows=self.rows[keep], columns=columns)


def _column(sheet: Sheet, name: str, roles: Roles) -> Column:
    text = roles.role[name] in (*_TEXT_ROLES, "toolchain") or roles.field.get(name) in spellings.AXES
    return sheet.column(name, text)


def _split(*codes: Codes) -> list[Codes]:
    numbers, firsts = group(*codes)
    if len(firsts) > MAX_REVISIONS:
        raise InputError(
            f"it mixes over {MAX_REVISIONS} operations and devices: check those columns, or split it"
        )
    return [np.flatnonzero(numbers == number) for number in range(len(firsts))]


def parts(sheet: Sheet, options: Options) -> Iterator[Part]:
    """Split a table by operation and conditions, and settle each part's columns."""
    names = column_roles.renamed(sheet.names, options)
    everywhere = np.zeros(len(sheet), dtype=np.int32)
    named = [
        old
        for old, new in zip(sheet.names, names, strict=True)
        if spellings.fields_of((new,), "").get(new) == "op" and old == headings.bare(old)
    ]
    ops = sheet.column(named[0], text=True) if named else Column(everywhere, [None])
    defaults = Defaults(options.op)
    if column_roles.is_export(sheet.names):  # there, `matmul` is an operation of named scalars
        families = ops.map(lambda op: "conv" if op in CONV_OPS else op if op == "gemm" else ("", op))
    else:
        families = ops.map(lambda op: problem_format.family_of(names, op, defaults) or ("", op))
    for rows in _split(families.codes):
        (family,) = families.at(rows[:1])
        family = family if isinstance(family, str) else ""
        roles = column_roles.by_heading(sheet, family, options)
        column_roles.choose_time(sheet, roles, options)
        whole = {name: _column(sheet, name, roles) for name in sheet.names if roles.role[name] != "ignore"}
        whole = {name: column.take(rows) for name, column in whole.items()}
        keys = [whole[name].codes for name in roles.of(*CONDITIONS, "revision")]
        for some in _split(_directions(whole, roles, family, len(rows), options), *keys):
            part = Part(sheet, rows, family, deepcopy(roles), whole).only(some)
            column_roles.by_values(part.columns, part.roles, family)
            yield part


def _directions(
    columns: Mapping[str, Column], roles: Roles, family: str, count: int, options: Options
) -> Codes:
    """Rows that spell one direction in two ways get one code."""
    names = [
        n
        for n, field in roles.field.items()
        if field in ("op", "direction", "forw", "grads", "transposed", "variant")
    ]
    if family != "conv" or not names:
        return np.zeros(count, dtype=np.int32)
    numbers, firsts = group(*(columns[name].codes for name in names))
    found: list[Any] = []
    for values in zip(*(columns[name].at(firsts) for name in names), strict=True):
        fields = {roles.field[n]: value for n, value in zip(names, values, strict=True) if value is not None}
        try:
            found.append(problem_format.conv_ops(fields, Defaults(options.op))[0])
        except InputError:
            found.append(None)  # reported with its rows, when their problems are read
    return Column.of(numbers, found).codes


def read_problems(part: Part, defaults: Defaults) -> Column:
    """Each row's Problem, or the text of the reason why it has none."""
    names = part.roles.of("op", "problem")
    fields = [
        "op" if part.roles.role[n] == "op" else part.roles.field.get(n, part.stored_name(n)) for n in names
    ]
    for name, field in zip(names, fields, strict=True):
        twin = names[fields.index(field)]
        if twin != name and _differ(part.columns[twin], part.columns[name]):
            raise column_roles.needs_choice(
                name, f"and {brief(twin)} both give {field}, and differ", "ignore"
            )
    if not names:
        raise InputError(f"no column describes the {part.family}: name them, as in --column NAME=m")
    for name, field in zip(names, fields, strict=True):
        if part.family and None in part.columns[name].values:
            defaults.gap(field)
    numbers, firsts = group(*(part.columns[name].codes for name in names))
    found: list[Problem | str] = []
    with Progress("reading problems", len(firsts), "problems") as progress:
        for values in zip(*(part.columns[name].at(firsts) for name in names), strict=True):
            record = {field: value for field, value in zip(fields, values, strict=True) if value is not None}
            try:
                found.append(_problem(record, part.family, defaults))
            except InputError as error:
                found.append(str(error))
            progress.advance()
    return Column.of(numbers, found)


def _differ(one: Column, other: Column) -> bool:
    """A gap differs from nothing: in a table of convolutions and GEMMs, each leaves the other's columns empty."""
    firsts = group(one.codes, other.codes)[1]
    return any(a != b and None not in (a, b) for a, b in zip(one.at(firsts), other.at(firsts), strict=True))


def _problem(record: dict[str, Any], family: str, defaults: Defaults) -> Problem:
    if family == "gemm":
        return problem_format.gemm_problem(record, defaults)
    if family == "conv":
        problem, *others = problem_format.conv_problems(record, defaults)
        if others:
            raise InputError("it names several directions, but a time is for one: use fwd, dgrad or wgrad")
        return problem
    if "op" not in record and defaults.op is None:
        defaults.notes[f"no operation is named, so it is called {UNNAMED_OP}: --op names it"] += 1
    return parse_problem({"op": defaults.op or UNNAMED_OP, **record})


def _knob(value: Any) -> Scalar | None:
    """A float column is how pandas stores integers with gaps."""
    if isinstance(value, float):
        return None if not math.isfinite(value) else int(value) if value.is_integer() else value
    return value if value is None or isinstance(value, int | str) else str(value)


def _knob_values(column: Column) -> Column:
    column = column.map(_knob)
    if any(isinstance(value, str) for value in column.values):
        return column.map(lambda value: None if value is None else str(value))
    return column


def _spoiled_knobs(part: Part) -> Iterator[str]:
    for name in part.roles.of("knob"):
        values = part.columns[name].values
        texts = [value for value in values if isinstance(value, str)]
        if texts and any(type(value) in (int, float) for value in values):
            yield (
                f"the knob {brief(name)} is taken as text, because {brief(texts[0])} is not a number: "
                "if it is a size, write numbers alone, so that features can use it"
            )


def _passed_over_counts(part: Part) -> Iterator[str]:
    for name in part.roles.of("ignore") if not part.family else ():
        if spellings.names_count(name) and name in part.columns and len(part.columns[name].values) > 1:
            flag = brief(f"{name}=problem")
            yield f"{brief(name)} was taken as a repeat count: if it is a size, pass --column {flag}"


def _labels(part: Part) -> Column:
    """Each row's label, or None. Knobs make it up where the table has none, or where it hides a setting."""
    named = [
        part.columns[name].map(lambda value: None if value is None else str(_knob(value)).strip() or None)
        for name in part.roles.of("instance")
    ]
    pieces = named + [
        _settings(part, name) for name in (part.roles.in_label if named else part.roles.of("knob"))
    ]
    numbers, firsts = group(*(piece.codes for piece in pieces))
    rows = zip(*(piece.at(firsts) for piece in pieces), strict=True)
    return Column.of(
        numbers, [None if named and not row[0] else ",".join(filter(None, row)) or None for row in rows]
    )


def _settings(part: Part, name: str) -> Column:
    knob = part.stored_name(name)
    return _knob_values(part.columns[name]).map(lambda value: None if value is None else f"{knob}={value}")


def _instances(part: Part, labels: Column) -> tuple[Instance, ...]:
    firsts = group(labels.codes)[1]
    knobs = {
        part.stored_name(name): _knob_values(part.columns[name]).at(firsts) for name in part.roles.of("knob")
    }
    instances = []
    for index, label in enumerate(labels.at(firsts)):
        stated = {name: values[index] for name, values in knobs.items() if values[index] is not None}
        instances.append(Instance(label, stated if knobs else tensile_knobs(label)))
    return tuple(instances)


def _carried(part: Part) -> dict[str, pa.Array]:
    carried = {}
    for role in (*CARRIED, "cache"):
        for name in part.roles.of(role)[:1] if role != "reason" else ():
            column, kind = part.columns[name], row_format.SCHEMA.field(role).type
            if kind == row_format.TEXT:
                carried[role] = column.as_text()
                continue
            absent = {pa.int32(): 0, pa.bool_(): False}.get(kind)
            try:
                values = pa.array([absent if value is None else value for value in column.values]).cast(kind)
            except (pa.ArrowException, OverflowError):
                raise column_roles.needs_choice(
                    name, f"does not hold values of {role}. Correct it, or", "ignore"
                ) from None
            carried[role] = values.take(column.codes)
    return carried


def _flops(part: Part, problems: Column) -> Any:
    if part.roles.unit in headings.US_PER_UNIT:  # `variables` is dear for hundreds of thousands of problems
        return np.full(len(part.rows), np.nan)
    stated = [name for name in part.sheet.names if squash(name) in ("flops", "flop", "totalflops")]
    operation = lookup.settle(problems.values[0].op, None, problems.values)
    source = problems.map(lambda p: (operation.bind(p) if operation else p).variables.get("flops"))
    if stated and not part.family:
        source = part.sheet.column(stated[0]).take(part.rows)
    return np.array([v if type(v) in (int, float) else np.nan for v in source.values], float)[source.codes]


def read_long(sheet: Sheet, options: Options) -> list[Imported]:
    imports, unread = [], list(sheet.unread)
    for part in parts(sheet, options):
        defaults = Defaults(options.op, options.dtype, options.layout)
        problems, labels = read_problems(part, defaults), _labels(part)
        reasons = [
            problems.map(lambda problem: problem if isinstance(problem, str) else None),
            labels.map(_label_fault),
        ]
        faulty = np.any([np.array([*map(bool, r.values)])[r.codes] for r in reasons], axis=0)
        rows, keep = np.flatnonzero(faulty), np.flatnonzero(~faulty)
        for row, *why in zip(part.rows[rows].tolist(), *(r.at(rows) for r in reasons), strict=True):
            unread.append(Unread(sheet.source, sheet.place(row), why[0] or why[1]))
        if len(keep):
            imports.append(
                _imported(part.only(keep), problems.take(keep), labels.take(keep), defaults, options)
            )
    if not imports:
        raise InputError(f"no row could be read; {unread[0].place}: {unread[0].reason}")
    return [replace(imports[0], unread=list(dict.fromkeys(unread))), *imports[1:]]


def _label_fault(label: str | None) -> str | None:
    if label is None:
        return "it names no instance"
    return f"its label is over {MAX_LABEL} characters" if len(label) > MAX_LABEL else None


def _imported(part: Part, problems: Column, labels: Column, defaults: Defaults, options: Options) -> Imported:
    source, stated = part.sheet.source, {role: part.first(role) for role in CONDITIONS}
    device, notes = resolve_device(stated, options.device, source)
    conditions = Conditions(device, **{role: str(stated[role] or "") for role in CONDITIONS[4:]})
    catalog = Catalog(Path(source).name.partition(".")[0], problems.values[0].op, _instances(part, labels))
    rows = {
        "problem": problems.map(lambda problem: problem.key).as_text(),
        "instance": labels.as_text(),
        **outcomes(part.columns, part.roles, _flops(part, problems), options.max_error_pct),
        **_carried(part),
    }
    name = str(part.first("revision") or "")
    revision = Revision(catalog, conditions)
    notes = [*notes, *defaults.notes, *_spoiled_knobs(part), *_passed_over_counts(part)]
    return Imported(revision, pa.table(rows), source, name, part.roles.describe(), notes)
