"""Long-form tables, a row for each measurement. Work is done on distinct values, never row by row."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from kernelrank.core.errors import InputError, brief
from kernelrank.core.progress import Progress
from kernelrank.core.records.catalog import Catalog, Instance
from kernelrank.core.records.problem import Problem, Scalar
from kernelrank.core.records.revision import Conditions, Revision
from kernelrank.core.store import rows as row_format
from kernelrank.formats import problems as problem_format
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
from kernelrank.formats.cells import has_unit, squash
from kernelrank.formats.problems import Defaults
from kernelrank.formats.tables import Sheet
from kernelrank.formats.text import Unread
from kernelrank.formats.timings import columns as column_roles
from kernelrank.formats.timings import headings
from kernelrank.formats.timings.columns import CARRIED, CONDITIONS, Roles
from kernelrank.formats.timings.devices import resolve_device
from kernelrank.formats.timings.outcomes import Floats, outcomes
from kernelrank.formats.timings.record import Imported, Options
from kernelrank.formats.tools.kernel_names import knobs_in_name, spread
from kernelrank.ops import lookup
from kernelrank.ops.conv.problem import CONV_OPS

MAX_LABEL = 4096  # Tensile's and Composable Kernel's names reach about a thousand characters
MAX_REVISIONS = 256
UNNAMED_OP = "custom"
PROBLEM, LABEL = " problem", " label"  # no heading starts with a space

_LIST = re.compile(r"[\[(]?\d{1,9}( ?[x×,] ?(?!0\d)\d{1,9}){1,7}[\])]?")
_TEXT_ROLES = (
    "instance", "id", "revision", "device", "compiler", "runtime", "reason", "flags", "run", "host", "card", "toolchain"
)  # fmt: skip
# What AITER and hipBLASLt select a kernel by, whatever else these columns are taken for.
_LIBRARY_IDS = re.compile(
    "kernelName|kernel_name|kernelId|solidx|solution_index|libtype|splitK|block_m|ksplit"
)


@dataclass(frozen=True)
class Part:
    """The rows of a table that are of one operation under one set of conditions, indexed by their place in it."""

    sheet: Sheet
    family: str
    roles: Roles
    columns: pd.DataFrame

    def first(self, role: str) -> Any:
        return next((distinct(self.columns[name])[0] for name in self.roles.of(role)), None)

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


def _is_text(sheet: Sheet, name: str, roles: Roles) -> bool:
    tiles = re.search(
        "tile|block|warp|wave|cluster", name.lower()
    )  # where 128,256 is a list, and not thousands
    if tiles and all(_LIST.fullmatch(str(cell)) for cell in sheet.values(name, text=True)):
        return True
    return roles.role[name] in _TEXT_ROLES or roles.field.get(name) in spellings.AXES


def split(numbers: Codes) -> Iterator[NDArray[np.bool_]]:
    if numbers.max() >= MAX_REVISIONS:
        raise InputError(
            f"it mixes over {MAX_REVISIONS} operations and devices: check those columns, or split it"
        )
    return (numbers == number for number in range(numbers.max() + 1))


def parts(sheet: Sheet, options: Options) -> Iterator[Part]:
    """Split a table by operation and conditions, and settle each part's columns."""
    names = column_roles.renamed(sheet.names, options)
    named = [
        old
        for old, new in zip(sheet.names, names, strict=True)
        if spellings.fields_of((new,), "").get(new) == "op" and old == headings.bare(old)
    ]
    exported = column_roles.is_export(sheet.names)

    def family_in(row: dict[str, Any]) -> str | tuple[object]:
        """Operations of named scalars have no family, and are told apart by their names."""
        op = row[named[0]] if named else None
        if exported:  # there, `matmul` is an operation of named scalars
            return "conv" if op in CONV_OPS else "gemm" if op == "gemm" else (op,)
        return problem_format.family_of(names, op, Defaults(options.op)) or (op,)

    numbers, families = factorized(map_rows(sheet.frame(named[:1], text=named), family_in))
    for found, rows in zip(families, split(numbers), strict=True):
        family = found if isinstance(found, str) else ""
        roles = column_roles.by_heading(sheet, family, options)
        column_roles.choose_time(sheet, roles, options)
        used = [name for name in sheet.names if roles.role[name] != "ignore"]
        whole = sheet.frame(used, text={name for name in used if _is_text(sheet, name, roles)})[rows]
        directions = _directions(whole, roles, family, options)
        for some in split(groups(whole[roles.of(*CONDITIONS, "revision")], directions.codes)):
            part = Part(sheet, family, deepcopy(roles), whole[some])
            column_roles.by_values(part.columns, part.roles, family, options.winners or exported)
            yield part


def _directions(columns: pd.DataFrame, roles: Roles, family: str, options: Options) -> pd.Categorical:
    """Rows that spell one direction in two ways get one value."""
    telling = ("op", "direction", "forw", "grads", "transposed", "variant") if family == "conv" else ()

    def direction(row: dict[str, Any]) -> tuple[str, ...] | None:
        fields = {roles.field[name]: value for name, value in row.items() if value is not None}
        try:
            return problem_format.conv_ops(fields, Defaults(options.op))[0]
        except InputError:
            return None  # reported with its rows, when their problems are read

    return map_rows(columns[[name for name, field in roles.field.items() if field in telling]], direction)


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
    if not part.family and not defaults.own:
        problem_format.check_scalars(
            {name: distinct(part.columns[name]) for name in part.roles.of("problem")}
        )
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
    return None not in row.values() and not problem_format.same(field, *row.values())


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
    return problem_format.scalar_problem({"op": defaults.op or UNNAMED_OP, **record}, defaults)


def _knob(value: Any) -> Scalar | None:
    """A float column is how pandas stores integers with gaps."""
    if isinstance(value, float):
        return None if not math.isfinite(value) else int(value) if value.is_integer() else value
    return value if value is None or isinstance(value, int | str) else str(value)


def of_one_kind(instances: list[Instance], defaults: Defaults) -> tuple[Instance, ...]:
    """A knob that is text in one instance is text in all."""
    texts = {name: value for i in instances for name, value in i.knobs.items() if isinstance(value, str)}
    mixed = {
        name for i in instances for name in texts.keys() & i.knobs if type(i.knobs[name]) in (int, float)
    }
    for name in sorted(mixed.union(name for name in texts if has_unit(texts[name]))):
        defaults.notes[
            f"the knob {brief(name)} is taken as text, because {brief(texts[name])} is not a number: "
            "if it is a size, write numbers alone, so that features can use it"
        ] += 1
    return tuple(
        replace(i, knobs={n: str(v) if n in texts else v for n, v in i.knobs.items()}) for i in instances
    )


def _passed_over_counts(part: Part) -> Iterator[str]:
    for name in part.roles.of("ignore") if not part.family else ():
        if spellings.names_count(name) and name in part.columns and len(part.columns[name].unique()) > 1:
            flag = brief(f"{name}=problem")
            yield f"{brief(name)} was taken as a repeat count: if it is a size, pass --column {flag}"


def _knobs(part: Part, names: list[str]) -> pd.DataFrame:
    return pd.DataFrame({name: map_cells(part.columns[name], _knob) for name in names}, part.columns.index)


def _labels(part: Part) -> pd.Categorical:
    """Each row's label, or None. Knobs make it up where the table has none, or where it hides a setting."""
    named = part.roles.of("instance")
    knobs = {
        name: part.stored_name(name) for name in (part.roles.in_label if named else part.roles.of("knob"))
    }

    def label(row: dict[str, Any]) -> str | None:
        given = ["" if row[name] is None else str(_knob(row[name])).strip() for name in named]
        settings = [f"{knob}={row[name]}" for name, knob in knobs.items() if row[name] is not None]
        return None if "" in given else ",".join(given + settings) or None

    return map_rows(_knobs(part, [*knobs]).join(part.columns[named]), label)


def _listed_knobs(knobs: dict[str, Any]) -> dict[str, Scalar]:
    """A list, such as `128x64` or `[128, 64]`, is a knob for each of its places."""
    flat: dict[str, Scalar] = {}
    for name, value in knobs.items():
        listed = isinstance(value, str) and _LIST.fullmatch(value)
        flat |= spread(name, [*map(int, re.findall(r"\d+", value))]) if listed else {name: value}
    return flat


def _instances(part: Part, labels: pd.Categorical) -> list[Instance]:
    """Knobs in a kernel's name add to those in columns. Beside those, only the ones that vary do."""
    knobs = {name: part.stored_name(name) for name in part.roles.of("knob")}
    numbers, found = factorized(labels)
    stated = [
        {knobs[n]: v for n, v in row.items() if v is not None}
        for row in first_rows(_knobs(part, [*knobs]), numbers)
    ]
    if not column_roles.is_export(part.sheet.names):
        named = [knobs_in_name(label) for label in found]
        uses = Counter(item for some in named for item in some.items()) if knobs else Counter()
        stated = [
            {n: v for n, v in some.items() if n not in knobs.values() and uses[n, v] < len(found)}
            | _listed_knobs(row)
            for some, row in zip(named, stated, strict=True)
        ]
    names = [n for n in part.columns if part.roles.role[n] == "id" or _LIBRARY_IDS.fullmatch(n)]
    ids = first_rows(
        part.columns[[name for name in names if constant_within(part.columns[name], numbers)]], numbers
    )
    return [
        Instance(label, some, ids={headings.bare(n): str(_knob(v)) for n, v in row.items() if v is not None})
        for label, some, row in zip(found, stated, ids, strict=True)
    ]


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
    if part.roles.unit in headings.US_PER_UNIT or not part.roles.of(
        "time"
    ):  # `variables` is dear for hundreds of thousands of problems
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
        problems, labels = read_problems(part, defaults), _labels(part)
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
    stated = {role: next((distinct(columns[n])[0] for n in roles.of(role)), None) for role in CONDITIONS}
    device, notes = resolve_device(stated, options.device, source)
    conditions = Conditions(device, **{role: str(stated[role] or "") for role in CONDITIONS[4:]})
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
    return Imported(Revision(catalog, conditions), pa.table(rows), source, notes=notes)


def _imported(
    part: Part, problems: pd.Categorical, labels: pd.Categorical, defaults: Defaults, options: Options
) -> Imported:
    source, columns = part.sheet.source, part.columns.assign(**{PROBLEM: problems, LABEL: labels})
    catalog = Catalog(catalog_name(source), problems[0].op, of_one_kind(_instances(part, labels), defaults))
    imported = measured(columns, part.roles, catalog, _flops(part, problems), source, options)
    name = str(part.first("revision") or "")
    notes = [*imported.notes, *defaults.notes, *_passed_over_counts(part)]
    unnamed = catalog.op == UNNAMED_OP != options.op and not (options.winners or defaults.own)
    if unnamed and groups(columns[[PROBLEM, LABEL]]).max() == groups(columns[[PROBLEM]]).max() > 0:
        raise InputError(
            "it looks like a profiler's report, since no problem has two instances to compare: "
            "if it is a table of timings, name its operation with --op"
        )
    statuses = set(imported.rows["status"].unique().to_pylist())
    if (
        not statuses & {"ok", "winner"}
        and len(columns) == len(part.sheet) > 1
        and not part.roles.of("status")
    ):
        reason = imported.rows["reason"][0].as_py()
        raise InputError(
            f"every row would be a failure ({reason}): correct that column, or pass --column NAME=ignore"
        )
    return replace(imported, name=name, columns=part.roles.describe(), notes=notes)
