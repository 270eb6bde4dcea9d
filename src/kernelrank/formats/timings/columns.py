"""Decide how each column of a long table is taken: by the user's word, by its heading, then by its values."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pandas as pd

from kernelrank.core.errors import InputError, brief
from kernelrank.formats import spellings
from kernelrank.formats.categorical import Codes, as_floats, cells, constant_within, distinct, groups
from kernelrank.formats.cells import squash
from kernelrank.formats.gemms import is_option_value
from kernelrank.formats.layouts import SOLUTION_NUMBERS
from kernelrank.formats.tables import Sheet
from kernelrank.formats.timings import headings
from kernelrank.formats.timings.record import Options

CONDITIONS = ("device", "arch", "cu_count", "partition", "compiler", "runtime", "protocol", "cache", "inputs")
STATUS_ROLES = ("status", "ran", "correct", "wrong", "failed", "err_pct", "err_ratio")
# What an export holds beside the above, under the store's own names.
CARRIED = (
    "samples", "spread", "lower_bound", "candidates", "reason", "flags", "run", "host", "card", "toolchain",
    "measured_at",
)  # fmt: skip
_VERDICTS = {"pass", "passed", "ok", "correct", "fail", "failed", "wrong", "mismatch", "skipped", "na", ""}
_CHECKS = ("pass", "match", "matches", "allclose", "correctness")
_ONLY_EXPORTED = {"lower_bound", "measured_at", "protocol", "inputs"}
_CHOICES = (
    "instance",
    "knob",
    "problem",
    "ignore",
    "id",
    *STATUS_ROLES,
    *CONDITIONS,
    "samples",
    "reason",
    "revision",
)


@dataclasses.dataclass
class Roles:
    """`role` has each column's role, `field` the problem's field for those that hold one, `why` any reason."""

    role: dict[str, str] = dataclasses.field(default_factory=dict)
    field: dict[str, str] = dataclasses.field(default_factory=dict)
    why: dict[str, str] = dataclasses.field(default_factory=dict)
    chosen: Collection[str] = ()
    unit: str = ""
    chosen_knobs: list[str] = dataclasses.field(default_factory=list)
    in_label: list[str] = dataclasses.field(default_factory=list)

    def of(self, *roles: str) -> list[str]:
        return [name for name, role in self.role.items() if role in roles]

    def ignore(self, name: str, why: str) -> None:
        self.role[name], self.why[name] = "ignore", why

    def describe(self) -> dict[str, str]:
        described = dict(self.role)
        for name, role in self.role.items():
            if role == "time":
                described[name] = (
                    self.unit if self.unit in headings.FLOPS_PER_US else f"time_{self.unit}".rstrip("_")
                )
            elif role == "problem" and self.field.get(name, name) != name:
                described[name] = f"problem ({self.field[name]})"
            elif name in self.why:
                described[name] = f"{role} ({self.why[name]})"
        return described


def needs_choice(name: str, cause: str, *choices: str) -> InputError:
    flags = " or ".join(f"--column {brief(f'{name}={choice}')}" for choice in choices)
    return InputError(f"column {brief(name)} {cause}: pass {flags}", name)


def chosen(names: Sequence[str], options: Options) -> dict[str, str]:
    """The user's choices, under the file's own spelling of each name."""
    spelled = {squash(name): name for name in names} | {name: name for name in names}
    found = {spelled.get(name, spelled.get(squash(name))): role for name, role in options.columns.items()}
    return {name: role for name, role in found.items() if name is not None}


def renamed(names: Sequence[str], options: Options) -> tuple[str, ...]:
    """The headings as the user's choices leave them, from which the operation is told."""
    stated = chosen(names, options)
    named = (name if stated.get(name) == "problem" else stated.get(name, name) for name in names)
    return tuple(name if headings.role_of(name) in ("knob", "id") else headings.bare(name) for name in named)


def is_export(names: Sequence[str]) -> bool:
    """Also once some of its columns have been removed."""
    return {"instance", "status", "time_us"} <= {*names} and len({*names} & _ONLY_EXPORTED) > 1


def by_heading(sheet: Sheet, family: str, options: Options) -> Roles:
    """Roles from flags and headings. Columns that neither settles have an empty role."""
    stated = chosen(sheet.names, options)
    roles = Roles(chosen=set(stated))
    if is_export(sheet.names):
        roles.role = {name: name for name in (*CONDITIONS, *CARRIED) if name in sheet.names}
        first, label, status = (
            sheet.names.index(n) if n in sheet.names else 99 for n in ("op", "instance", "status")
        )
        if first < min(label, status, 3):  # the order that `export` wrote, perhaps after pandas' index
            roles.role |= dict.fromkeys(sheet.names[label + 1 : status], "knob")
            roles.role |= dict.fromkeys(sheet.names[first + 1 : 0 if family else label], "problem")
    labelled = [name for name in sheet.names if squash(name) in headings.INSTANCE_NAMES]
    free = tuple(name for name in sheet.names if name not in stated and name not in roles.role)
    fields = spellings.fields_of(tuple(map(headings.bare, free)), family)
    own = {name for name in options.fields if name != "op" and f"problem.{name}" not in sheet.names}
    for name in sheet.names:
        role = roles.role.get(name) or headings.role_of(name)
        if name in stated:
            role = _choice(name, stated[name], family, roles)
        elif role == "problem" and not family:
            pass
        elif not family and name in own and name not in roles.role:
            role = "problem"
        elif not family and spellings.names_count(name):
            role = "count"
        elif family and not role and name not in fields and (held := _vague_field(name, sheet, family)):
            role, roles.field[name] = "problem", held
        elif not role and not _holds_field(sheet, name, fields.get(name, "")):
            pass
        elif role not in ("knob", "outcome", *CONDITIONS, *CARRIED) and (
            held := fields.get(headings.bare(name))
        ):
            # `kernel` is a filter's size only if another column labels the instances, and none gives the filter.
            if role != "instance" or (len(labelled) > 1 and not {"y", "x"} & set(fields.values())):
                role = "bookkeeping" if held == "count" else "problem" if held != "op" else "op"
                roles.field |= {name: held} if family or held == "op" else {}
        elif role in ("time", "device", "failed", "error_size", "") and name not in roles.role:
            role = _by_type(name, role, sheet)
        roles.role[name] = role
    roles.role = {name: roles.role[name] for name in sheet.names}
    for name in roles.of("outcome", "bookkeeping"):
        roles.ignore(name, roles.role[name])
    _keep_one(roles, "instance", [n for n in stated if roles.role[n] == "instance"])
    return roles


def _holds_field(sheet: Sheet, name: str, field: str) -> bool:
    """A table may mean a knob by the name of a GEMM's option, such as `scaling`."""
    return field not in spellings.GEMM_OPTIONS or all(is_option_value(field, v) for v in sheet.values(name))


def _choice(name: str, choice: str, family: str, roles: Roles) -> str:
    if unit := headings.unit_of(choice.removeprefix("time_")):
        roles.unit = unit
        return "chosen time"
    if choice in _CHOICES:
        if choice == "problem" and (held := spellings.fields_of((name,), family).get(name)) and family:
            roles.field[name] = held
        roles.chosen_knobs += [name] * (choice == "knob")
        return choice
    if held := spellings.fields_of((choice,), family).get(choice):
        roles.field[name] = held
        return "op" if held == "op" else "problem"
    known = ", ".join([*_CHOICES[:4], *headings.UNITS, *_CHOICES[4:]])
    raise InputError(
        f"--column cannot take {brief(name)} as {brief(choice)}: use a problem's field or {known}"
    )


def _vague_field(name: str, sheet: Sheet, family: str) -> str | None:
    if not spellings.is_vague(name):
        return None
    held = {
        spellings.field_by_value(name, str(value), family)
        for value in sheet.values(name)
        if value is not None
    }
    return held.pop() if len(held) == 1 else None


def _by_type(name: str, role: str, sheet: Sheet) -> str:
    """Headings that mean one thing over numbers and another over text."""
    key, values = squash(name), [value for value in sheet.values(name) if value is not None]
    numbers = any(type(value) in (int, float) for value in values)
    if key in ("unit", "units", "timeunit") and values and all(headings.unit_of(str(v)) for v in values):
        return "unit"
    if role == "":
        return _by_words(name, {squash(str(value)) for value in values[:20]})
    if role == "device":  # an ordinal, such as 0 or cuda:0, names no product
        return "bookkeeping" if numbers or any(str(v).startswith(("cuda:", "hip:")) for v in values) else role
    if role in ("failed", "error_size") and any(str(value).endswith("%") for value in values):
        return "err_pct"
    if role in ("failed", "error_size"):
        return "error_size" if any(isinstance(v, float) and not v.is_integer() for v in values) else role
    if numbers or not values or (headings.time_heading(name) or ("", 0))[0]:
        return role
    with_unit = any(headings.unit_of(str(value).lstrip("0123456789., ")) for value in values[:100])
    return role if with_unit else "runtime" if squash(name) == "runtime" else "bookkeeping"


def _by_words(name: str, found: set[str]) -> str:
    """The role of an unknown column that holds the `found` words, if they give it one."""
    key = squash(name)
    if key == "cache":
        return "cache" if found <= {"warm", "cold"} else ""
    if found & {"pass", "passed", "fail", "failed", "wrong"} and found <= _VERDICTS:
        return "correct"
    if key in _CHECKS and found <= {"true", "false", "yes", "no", "0", "1"}:
        if key == "pass" and "0" in found:
            raise needs_choice(name, "may mark wrong results, or number the runs", "correct", "ignore")
        return "correct"
    return "failed" if key in ("rc", "exitcode", "returncode", "oom", "timedout") else ""


def _keep_one(roles: Roles, role: str, preferred: list[str]) -> None:
    names = roles.of(role)
    if names:
        keep = (
            preferred[0] if preferred else min(names, key=lambda n: headings.INSTANCE_NAMES.index(squash(n)))
        )
        for name in names:
            if name != keep:
                roles.role[name] = "id"


def choose_time(sheet: Sheet, roles: Roles, options: Options) -> None:
    """Leave one column with the role `time`."""
    headed = {name: found for name in roles.of("time") if (found := headings.time_heading(name))}
    best = roles.of("chosen time")
    if not best:
        if not headed and (options.winners or any(sheet.values(n) == ["winner"] for n in roles.of("status"))):
            return
        if not headed:
            raise InputError(
                f"no column holds times ({brief(', '.join(sheet.names), 100)}): name one, as in --column NAME=us, "
                "or pass --winners if each row names the best instance of its problem"
            )
        first = min(rank for _, rank in headed.values())
        best = [name for name, (_, rank) in headed.items() if rank == first]
        best = best[:1] if all(_agree(sheet, headed, best[0], other) for other in best[1:]) else best
        roles.unit = headed[best[0]][0] or options.unit or ""
    if len(best) > 1:
        raise needs_choice(
            best[0], f"and {brief(best[1])} may both be the time", roles.unit or "us", "ignore"
        )
    for name in headed:
        roles.ignore(name, "another time")
    roles.role[best[0]] = "time"
    roles.why.pop(best[0], None)


def _agree(sheet: Sheet, headed: Mapping[str, tuple[str, int]], *names: str) -> bool:
    """Whether two columns are one measurement in two units, but for rounding."""
    scales = headings.US_PER_UNIT | headings.FLOPS_PER_US
    one, other = (as_floats(sheet.column(name)) * scales.get(headed[name][0], np.nan) for name in names)
    return bool(np.isclose(one, other, rtol=0.05, equal_nan=True).mean() > 0.9)


def _count(columns: pd.DataFrame, *more: Codes) -> int:
    """How many distinct rows there are."""
    return int(groups(columns, *more).max()) + 1


def _measured(column: pd.Series) -> bool:
    """Many distinct fractions are a reading of something, not a setting."""
    return sum(isinstance(value, float) and not value.is_integer() for value in distinct(column)) > 8


def by_values(columns: pd.DataFrame, roles: Roles, family: str, winners: bool) -> None:
    """Settle the remaining columns of one operation on one device. A knob is constant within an instance."""
    for name in roles.of("error_size"):
        if any(distinct(columns[name])):
            raise needs_choice(
                name, "may mark wrong results, in a unit it does not state", "err_pct", "err_ratio", "ignore"
            )
        roles.ignore(name, "outcome")
    if family and (extra := [name for name in roles.of("problem") if name not in roles.field]):
        raise InputError(
            f"a {family} has no field {brief(extra[0])}: rank it as named scalars, with --op NAME"
        )
    counts = roles.of("count")
    for name in counts:
        roles.ignore(name, "a repeat count")
    if not roles.of("instance"):
        _knobs_without_labels(columns, roles, family)
    labels = roles.of("instance") or roles.of("knob")
    # A row without a label is left out later. Until then it is an instance of its own, and varies no knob.
    apart = [gaps * gaps.cumsum() for gaps in columns[roles.of("instance")].isna().to_numpy().T]
    instances = groups(columns[labels], *apart)
    telling = [*roles.chosen_knobs, *(name for name in roles.of("id") if name in SOLUTION_NUMBERS)]
    roles.in_label = [name for name in telling if not constant_within(columns[name], instances)]
    if roles.in_label:
        roles.why |= dict.fromkeys(roles.in_label, "added to the label")
        instances = groups(columns[labels + roles.in_label], *apart)
    for name in _among_fields(columns, roles, instances) if not family and roles.of("instance") else ():
        roles.role[name], roles.why[name] = "problem", "it stands among the problem's columns"
    for name in roles.of("knob", ""):
        column, leans = columns[name], headings.leaning(name)
        if not constant_within(column, instances):
            if roles.role[name] == "knob" or (leans == "knob" and family):
                raise _varying_knob(name)
        elif roles.role[name] == "knob":
            continue
        elif column.isna().all():
            roles.ignore(name, "empty")
        elif leans == "knob" or (leans == "" and len(column.unique()) > 1):
            if family and not leans and all(spellings.tells_of_operands(name, v) for v in distinct(column)):
                raise needs_choice(name, "may change the problem", "FIELD", "knob", "ignore")
            roles.role[name] = "knob"
        elif family:
            _pass_over(
                column,
                roles,
                family,
                "constant" if len(column.cat.categories) == 1 else "describes the problem",
            )
        elif (
            squash(name) in ("type", "kind")
            and len(column.unique()) > 1
            and not spellings.parse_dtype(str(column.iloc[0]))
        ):
            raise needs_choice(
                name, "may be a family of instances, or part of the problem", "knob", "problem"
            )
        else:
            roles.role[name] = "problem"
    if family:
        _leftovers(columns, roles, instances, family)
    else:
        _named_scalars(columns, roles, instances, counts, winners)


def _among_fields(columns: pd.DataFrame, roles: Roles, instances: Codes) -> list[str]:
    """Fields of which each instance serves one value, such as a head size. Only their place tells them from knobs."""
    place = {name: number for number, name in enumerate(roles.role)}
    fixed = [n for n in roles.of("", "knob") if constant_within(columns[n], instances)]
    fields = [n for n in roles.of("", "problem") if n not in fixed and not _measured(columns[n])]
    if not fields:
        return []
    first, last, label = place[fields[0]], place[fields[-1]], place[roles.of("instance")[0]]

    def is_among(name: str) -> bool:
        if first < label < last:
            return False
        if first < place[name] < last:
            return True
        same_side = {other for other in fixed if (place[other] < label) == (first < label)}
        twins = [other for other in fixed if cells(columns[other]) == cells(columns[name])]
        nearest = len(twins) > 1 and name == min(twins, key=lambda other: abs(place[other] - first))
        return nearest or (name in same_side and len(same_side) < len(fixed))

    unsure = [n for n in fixed if not roles.role[n] + headings.leaning(n) and len(columns[n].unique()) > 1]
    # A knob that each problem was swept over would multiply the problems.
    few = [name for name in unsure if _count(columns[[*fields, name]]) < 1.3 * _count(columns[fields])]
    return list(filter(is_among, few))


def _pass_over(column: pd.Series, roles: Roles, family: str, why: str) -> None:
    name = str(column.name)
    if any(spellings.may_change(family, name, value, roles.field.values()) for value in distinct(column)):
        raise needs_choice(name, "may change the problem", "FIELD", "ignore")
    roles.ignore(name, why)


def _varying_knob(name: str, *other_choices: str) -> InputError:
    cause = "sounds like a knob, but varies within an instance. As a knob it would join the label"
    return needs_choice(name, cause, "knob", *other_choices, "ignore")


def _knobs_without_labels(columns: pd.DataFrame, roles: Roles, family: str) -> None:
    for name in roles.of(""):
        leans = headings.leaning(name)
        if leans == "knob" or (family and not leans and len(columns[name].unique()) > 1):
            if _measured(columns[name]):
                raise needs_choice(name, "may be a knob or an outcome", "knob", "ignore")
            roles.role[name] = "knob"
        elif not leans and len(columns[name].unique()) > 1:
            raise needs_choice(name, "may be a knob or part of the problem", "knob", "problem", "ignore")
    if not roles.of("knob"):
        raise InputError("no column labels the instances: name one, as in --column NAME=instance")


def _leftovers(columns: pd.DataFrame, roles: Roles, instances: Codes, family: str) -> None:
    """Columns of a convolution or a GEMM that are neither its fields nor knobs."""
    if not roles.of(""):
        return
    problems = groups(columns[roles.of("problem")])
    pairs = groups(columns[[]], problems, instances)
    for name in roles.of(""):
        if not constant_within(columns[name], pairs) and not _measured(columns[name]):
            cause = "tells apart rows of one problem and instance. If it belongs to the problem, add --op NAME and"
            raise needs_choice(name, cause, "problem", "ignore")
        if not constant_within(columns[name], problems):
            roles.ignore(name, "outcome")
        else:
            _pass_over(columns[name], roles, family, "describes the problem")


def _named_scalars(
    columns: pd.DataFrame, roles: Roles, instances: Codes, counts: list[str], winners: bool
) -> None:
    """A column belongs to the problem unless it varies among the instances of what the others call one.

    One of the `counts` does only where it tells apart whole sets of rows that would otherwise be one problem.
    """
    for name in counts:
        rest = [n for n in roles.of("problem", "") if not _measured(columns[n])]
        merged, apart = _count(columns[rest], instances), _count(columns[[*rest, name]], instances)
        rows_each = len(instances) / _count(columns[[*rest, name]])
        if apart > merged and (rows_each > 1.5 or instances.max() == 0):
            roles.role[name], roles.why[name] = "problem", "it tells problems apart"
    for name in roles.of(""):
        if headings.leaning(name) == "problem":
            roles.role[name] = "problem"
    settled, kept = roles.of("problem"), [name for name in roles.of("") if not _measured(columns[name])]
    pairs = _count(columns[settled + kept], instances)
    for name in sorted(kept, key=lambda name: -len(columns[name].unique())):
        others = [other for other in kept if other != name]
        if _count(columns[settled + others], instances) == pairs:
            kept = others
    problems = groups(columns[settled + kept])
    for name in roles.of(""):
        if name in kept and headings.leaning(name) == "knob":
            raise _varying_knob(name, "problem")
        if constant_within(columns[name], problems):
            roles.role[name] = "problem"
        else:
            roles.ignore(name, "outcome")
    if not roles.of("problem"):
        raise InputError("no column describes the problem: name those that do, as in --column NAME=problem")
    if kept and problems.max() + 1 > len(instances) / 1.5 and instances.max() > 0 and not winners:
        widest = max(kept, key=lambda name: len(columns[name].unique()))
        raise needs_choice(
            widest,
            "leaves most problems with one row. If each is the best, pass --winners. If it is an outcome",
            "ignore",
            "problem",
        )
