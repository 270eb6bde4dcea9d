"""What a frame's columns are, and the dataset that the reader of `import` then makes of it."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd
import pyarrow as pa

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.operation import Operation
from kernelrank.core.toml_table import suggestion
from kernelrank.formats import spellings
from kernelrank.formats.categorical import constant_within, groups
from kernelrank.formats.cells import squash, words
from kernelrank.formats.fields import Defaults
from kernelrank.formats.file import File
from kernelrank.formats.problems import family_of
from kernelrank.formats.tables import Sheet
from kernelrank.formats.text import about
from kernelrank.formats.timings import headings, wide
from kernelrank.formats.timings.columns import CARRIED, CONDITIONS, renamed
from kernelrank.formats.timings.keep import join, with_run
from kernelrank.formats.timings.known import read_with
from kernelrank.formats.timings.parts import parts
from kernelrank.formats.timings.read import read_sheet
from kernelrank.formats.timings.record import Options, report
from kernelrank.formats.tools import Tool, tool_of
from kernelrank.ops.parse import has_parser
from kernelrank.training.data.dataset import Dataset
from kernelrank.training.data.loading import from_rows

log = logging.getLogger(__name__)

_STAND_IN_LABEL = "instance of these knobs"


@dataclass(frozen=True)
class Columns:
    """The caller's word on a frame's columns. None leaves them to be recognised, and a list is the whole list.

    `other` gives any column any role that `import --column` can.
    """

    problem: Sequence[str] | None = None
    knobs: Sequence[str] | None = None
    instance: str | None = None
    time: str | None = None
    unit: str | None = None
    other: Mapping[str, str] = field(default_factory=dict)

    def stated(self, sheet: Sheet) -> dict[str, str]:
        """The role of each column that is named."""
        roles = {
            "problem": dict.fromkeys(self.problem or (), "problem"),
            "knobs": dict.fromkeys(self.knobs or (), "knob"),
            "instance": {} if self.instance is None else {self.instance: "instance"},
            "time": {} if self.time is None else {self.time: self.unit or _unit_in(self.time) or "us"},
            "columns": self.other,
        }
        named: dict[str, str] = {}
        for parameter, some in roles.items():
            for name in some:
                if name not in sheet.names:
                    cause = f"{parameter} names {brief(name)}, and the frame has no such column"
                    raise InputError(f"{cause}: {suggestion(name, sheet.names)}", parameter)
                if named.setdefault(name, parameter) != parameter:
                    raise InputError(
                        f"{named[name]} and {parameter} both name {brief(name)}: keep one", parameter
                    )
        return {name: role for some in roles.values() for name, role in some.items()}


def _unit_in(heading: str) -> str | None:
    stated = (headings.time_heading(heading) or ("", 0))[0]
    return stated or next(
        (unit for word in words(heading) if len(word) > 1 and (unit := headings.unit_of(word))), None
    )


def _label_column(names: Sequence[str]) -> str | None:
    labels = [name for name in names if squash(name) in headings.INSTANCE_NAMES]
    return min(labels, key=lambda name: headings.INSTANCE_NAMES.index(squash(name)), default=None)


def unrecognised(sheet: Sheet, columns: Columns) -> dict[str, str]:
    """What `columns` says that neither the headings nor a model's own names would tell again."""
    times = sorted(
        (found[1], name, found[0]) for name in sheet.names if (found := headings.time_heading(name))
    )
    evident = {(_label_column(sheet.names), "instance"), *((name, "knob") for name in sheet.names)}
    evident |= {(name, "problem") for name in sheet.names if headings.role_of(name) in ("", "problem")}
    evident |= {(name, unit) for rank, name, unit in times[:1] if all(rank < t[0] for t in times[1:])}
    return {name: role for name, role in columns.stated(sheet).items() if (name, role) not in evident}


def _is_setting(sheet: Sheet, name: str) -> bool:
    """Fractions are readings, such as a temperature."""
    return not any(isinstance(value, float) and not value.is_integer() for value in sheet.values(name))


def _problem_columns(sheet: Sheet, knobs: Sequence[str], options: Options) -> list[str]:
    """The reader finds these by what varies within an instance, so the knobs stand in for a label."""
    if "instance" not in options.columns.values():
        labels = pd.Categorical(groups(sheet.frame(knobs)))
        sheet = replace(sheet, raw=sheet.raw.assign(**{_STAND_IN_LABEL: labels}))
        options = replace(options, columns={**options.columns, _STAND_IN_LABEL: "instance"})
    return [name for part in parts(sheet, options) for name in part.roles.of("problem")]


def _complete(sheet: Sheet, columns: Columns, options: Options) -> dict[str, str]:
    """A role for each column that might be taken for a knob or for part of the problem, and was not listed."""
    roles, bare = dict(options.columns), tuple(map(headings.bare, sheet.names))
    ops = [name for name, held in spellings.fields_of(tuple(sheet.names), "").items() if held == "op"]
    op = sheet.values(ops[0])[0] if ops else None
    family = family_of(renamed(sheet.names, options), op, Defaults(options.op))
    known = spellings.fields_of(bare, family) if family else ops
    free = [name for name in sheet.names if name not in roles and name not in (*CONDITIONS, *CARRIED)]
    free = [name for name in free if headings.role_of(name) in ("", "knob", "problem")]
    fields = [name for name in free if headings.bare(name) in known or (family and spellings.is_vague(name))]
    if columns.problem is None and not family:
        roles |= dict.fromkeys(_problem_columns(sheet, columns.knobs or (), options), "problem")
    problem = fields + [name for name, role in roles.items() if role == "problem"]
    free = [name for name in free if name not in problem]
    problems = groups(sheet.frame(problem))

    label = columns.instance or _label_column([name for name in sheet.names if name not in roles])
    if label and columns.knobs and not columns.instance and constant_within(sheet.column(label), problems):
        roles[label], label = "ignore", None  # it names a layer, or the one kernel that the knobs configure
    if columns.knobs is None:
        instances = groups(sheet.frame([label] if label else []))
        for name in free:
            sounds = "knob" in (headings.leaning(name), headings.role_of(name))
            varies = not constant_within(sheet.column(name), problems)
            if sounds or (
                varies
                and (constant_within(sheet.column(name), instances) if label else _is_setting(sheet, name))
            ):
                roles[name] = "knob"
    knobs = [name for name in sheet.names if name == label or roles.get(name) == "knob"]
    pairs = groups(sheet.frame(knobs), problems)
    for name in free:
        if name not in roles and _is_setting(sheet, name) and not constant_within(sheet.column(name), pairs):
            log.warning(
                "rows that differ in %s are taken for repeats of one timing: if they are not, add it to "
                "problem= or knobs=",
                brief(name),
            )
    return dict.fromkeys(free, "ignore") | roles


def _with_numbers_for_durations(sheet: Sheet, columns: Columns) -> tuple[Sheet, Columns]:
    numbers = {}
    for name, column in sheet.raw.items():
        if column.dtype.kind == "m":
            unit = (columns.unit if name == columns.time else None) or _unit_in(name)
            if not unit and not columns.unit and columns.time in (None, name):
                columns = replace(columns, unit="us")
            scale = headings.US_PER_UNIT[column.dt.unit] / headings.US_PER_UNIT.get(
                unit or columns.unit or "", 1
            )
            numbers[name] = pa.array(column).cast(pa.int64()).to_numpy(zero_copy_only=False) * scale
    return replace(sheet, raw=sheet.raw.assign(**numbers)), columns


def frame_tool(sheet: Sheet, columns: Columns) -> Tool | None:
    """The tool whose table the frame holds, unless the caller says what its problems and instances are."""
    unstated = (columns.problem, columns.knobs, columns.instance) == (None, None, None)
    return tool_of(File(sheet.source, table=sheet)) if unstated else None


def read_frame(
    sheet: Sheet, columns: Columns, options: Options, pool: bool = False, operation: Operation | None = None
) -> Dataset:
    """The dataset that `train` would load after `import` of the same table, with `operation` as its declaration."""
    declared = operation if operation and operation.fields else None
    if declared and columns.problem is None and not has_parser(declared.name):
        columns = replace(columns, problem=[name for name in declared.fields if name in sheet.names] or None)
    sheet, columns = _with_numbers_for_durations(sheet, columns)
    options = replace(options, columns=columns.stated(sheet), unit=columns.unit)
    options = replace(options, fields=declared.fields) if declared else options
    if columns.time and not (columns.unit or _unit_in(columns.time)):
        log.warning(
            "%s states no unit, so it is taken as microseconds: unit= names another", brief(columns.time)
        )
    try:
        if tool := frame_tool(sheet, columns):
            imports = read_with(tool, sheet.source, [File(sheet.source, table=sheet)], options)
        else:
            if (columns.problem, columns.knobs) != (None, None) and not wide.instance_columns(sheet, options):
                options = replace(options, columns=_complete(sheet, columns, options))
            imports = read_sheet(*_keeping_names(sheet, columns, options))
    except InputError as error:
        raise about(Path(sheet.source), error) from None
    ops = sorted({one.revision.catalog.op for one in imports})
    if options.op not in ops and (options.op or len(ops) > 1):
        cause = f", not {brief(options.op)}" if options.op else ""
        raise InputError(f"{sheet.source} holds {' and '.join(ops)}{cause}: choose with op=", "op")
    report(imports)
    joined = join([one for one in imports if options.op in (None, one.revision.catalog.op)])
    if declared:
        joined = [
            (replace(r, catalog=replace(r.catalog, operation=declared)), members) for r, members in joined
        ]
    sources = [
        (revision, pa.concat_tables(with_run(m.rows) for m in members)) for revision, members in joined
    ]
    return from_rows(sorted(sources, key=lambda source: -len(source[1])), pool, winners=True)


def _keeping_names(sheet: Sheet, columns: Columns, options: Options) -> tuple[Sheet, Options]:
    """The reader would store `Tile M` as `tile_m`. A prefix keeps the name that the caller will use again."""
    capitals = not any(name[:1].islower() for name in sheet.names)
    fields = spellings.fields_of(
        tuple(sheet.names), family_of(tuple(sheet.names), None, Defaults(options.op))
    )
    names = {
        name: prefix + name
        for prefix, listed in (("problem.", columns.problem), ("kernel.", columns.knobs))
        for name in listed or ()
        if name == headings.bare(name) and name not in fields and (capitals or not name.isidentifier())
    }
    roles = {names.get(name, name): role for name, role in options.columns.items()}
    spelled = {names.get(name, name) for name in sheet.spelled}
    return replace(sheet, raw=sheet.raw.rename(columns=names), spelled=spelled), replace(
        options, columns=roles
    )
