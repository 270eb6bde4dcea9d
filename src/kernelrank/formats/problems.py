"""Problems from records in other tools' spellings: convolutions, GEMMs and named scalars."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.dtypes import canonical_dtype
from kernelrank.core.records.problem import Problem
from kernelrank.formats import spellings
from kernelrank.formats.cells import has_unit, squash
from kernelrank.formats.convolutions import conv_problems
from kernelrank.formats.fields import Defaults, Record, same, whole
from kernelrank.formats.gemms import gemm_problem
from kernelrank.formats.timings.headings import role_of
from kernelrank.ops import language_models
from kernelrank.ops.parse import has_parser, parse_problem

_SCALAR_NAME = re.compile(r"(?=.{1,64}$)[#\w][\w.()\[\]/%-]*( [\w.()\[\]/%-]+){0,4}")
_PROSE = re.compile(r"[{}<>]|='|^\[[{(']|(\S+\s+){6}|^[\d.]+ ?([mun]s|W|M[Hh]z)$")
_LOGGED = {"msg", "message", "levelname", "loglevel", "logger", "loss", "metricname"}
# What a profiler's summary of kernels, and its trace of their launches, have among their headings.
_PROFILED = (
    (re.compile("total(time|duration).*"), re.compile("(n|num|of)?calls|instances")),
    (re.compile("(start|begin)(timestamp|ns)"), re.compile("gri?d(size)?x?")),
)
_NOTE = re.compile("(note|remark|comment|description)s?")
_CONV_SIZES = {"input", "hi", "wi", "filter", "weight"}


class UnclearField(InputError):
    """A value that may change a problem, and is not understood."""


def family_of(names: tuple[str, ...], stated_op: object, defaults: Defaults) -> str:
    """`conv`, `gemm`, or empty for an operation of named scalars."""
    by_names = spellings.family_of_names(names)
    if (op := defaults.op if stated_op is None else str(stated_op)) and not has_parser(op):
        if op == defaults.op and (defaults.own or defaults.fields):
            return ""
        # Without a convolution's sizes, `forward` or `b` is the name of the user's own operation.
        sized = by_names or _CONV_SIZES.intersection(spellings.fields_of(names, "conv").values())
        if spellings.is_direction(op) and not sized:
            return ""
    if stated_op is not None:
        return spellings.parse_op(str(stated_op))[0]
    asked = spellings.parse_op(defaults.op)[0] if defaults.op else by_names
    return asked and (by_names or asked)


def key_for(record: Record, field: str) -> str:
    """The one key that gives `op` or `count`. Beside `count`, a `frequency` is a value of the problem."""
    if field in record:
        return field
    return next(
        (name for name, held in spellings.fields_of(tuple(record), "").items() if held == field), field
    )


def stated(record: Record, field: str) -> Any:
    return record.get(key_for(record, field))


def count_key(record: Record, defaults: Defaults) -> str | None:
    """The key that says how often the record occurs, if one does.

    An operation of the user's own may have a field of such a name. It is taken as one where the catalog has
    it, or where the problem would otherwise have no size at all.
    """
    if (key := key_for(record, "count")) not in record:
        return None
    if (
        record[key] is None
        or f"problem.{key}" in record
        or family_of(tuple(record), stated(record, "op"), defaults)
    ):
        return key
    if key in defaults.fields:
        return count_key({name: value for name, value in record.items() if name != key}, defaults)
    if not defaults.fields and not any(type(whole(v)) in (int, float) for n, v in record.items() if n != key):
        defaults.notes[f"{key} is the only number, so it was taken as a size and not as a repeat count"] += 1
        return None
    return key


def _own_name(key: str) -> str:
    bare = key.removeprefix("problem.")
    return bare if spellings.names_count(bare) else key


def _usual_type(name: str, value: Any) -> Any:
    typed = isinstance(value, str) and re.search("type|precision", name.lower())
    return (typed and canonical_dtype(value)) or value


def check_scalars(columns: Mapping[str, Sequence[Any]], headings: Sequence[str] = ()) -> None:
    """Refuse these columns as named scalars if they look like pieces of a log, or all the `headings` like a report."""
    keys = [*map(squash, headings)]
    if any(all(any(map(mark.fullmatch, keys)) for mark in marks) for marks in _PROFILED):
        raise InputError(
            "it looks like a profiler's report, which does not state the problems that the kernels ran: "
            "save a table with a plain heading for each size"
        )
    for name, values in columns.items():
        heading = _SCALAR_NAME.fullmatch(name) and squash(name) not in _LOGGED
        stray = next((v for v in values if _PROSE.search(str(v))), None) if heading else name
        if stray is not None:
            raise InputError(
                f"it looks like a log or a report, since {brief(stray)} would be part of a problem: "
                "save a table with a plain heading for each size"
            )


def check_sizes(columns: Mapping[str, Sequence[Any]], defaults: Defaults, needed: bool) -> None:
    """Warn of text among a field's numbers. If sizes are `needed`, a table without any is a report."""
    sized = [name for name, values in columns.items() if any(type(whole(v)) is int for v in values)]
    for name in sized:
        texts = (v for v in columns[name] if isinstance(whole(v), str) and not has_unit(v))
        if text := next(texts, None):
            defaults.notes[
                f"{brief(name)} holds numbers, but {brief(text)} is none, and is taken as text"
            ] += 1
    if (
        needed
        and columns
        and not any(isinstance(whole(v), int) for values in columns.values() for v in values)
    ):
        raise InputError(
            f"it looks like a report, since no whole number is among {brief(', '.join(columns))}: add the sizes"
        )


def known_fields(op: str, record: Record, defaults: Defaults) -> Collection[str]:
    """Those of the catalog or model, or of a built-in operation unless `record` shows that it is the user's own."""
    if defaults.fields and defaults.op in (None, op):
        return defaults.fields
    built_in = language_models.declared(op).fields if op in language_models.NAMES else ()
    return built_in if {*record, "dtype"} == {*built_in, "op"} else ()


def scalar_problem(record: Record, defaults: Defaults) -> Problem:
    """A problem of named scalars. A flag would change its key, so it adds a value only to a known field."""
    if not (defaults.own or defaults.fields):  # else a kernel or a rule may compare a type's own spelling
        record = {name: _usual_type(name, value) for name, value in record.items()}
        for name in (name for name, value in record.items() if has_unit(value)):
            defaults.notes[f"{brief(name)} is taken as text, because it has a unit: write numbers alone"] += 1
    problem = parse_problem(record)
    for name, given in (("dtype", defaults.dtype), ("layout", defaults.layout)):
        if given is None or stated(record, name) is not None:
            continue
        if name in known_fields(problem.op, record, defaults):
            problem = parse_problem({**problem.fields, name: given})
        else:
            defaults.notes[
                f"--{name} was not used, because these problems of {brief(problem.op)} are not known to have a "
                f"{name}: if they do, state it beside their other values"
            ] += 1
    return problem


def problems_from_record(record: Record, defaults: Defaults) -> list[Problem]:
    """One problem for each direction that `record` asks for."""
    op = stated(record, "op")
    family = family_of(tuple(record), op, defaults)
    if not family:
        if op is None and defaults.op is None:
            names = brief(", ".join(record))
            raise InputError(
                f"{names} is neither a convolution nor a GEMM: name its operation with --op", "op"
            )
        used = key_for(record, "op"), count_key(record, defaults)
        scalars = {_own_name(k): v for k, v in record.items() if v is not None and k not in used}
        if op is None and record and all(value is None for value in record.values()):
            raise InputError("it states no value")
        for name in (x for x in scalars if _NOTE.fullmatch(squash(x)) and x not in defaults.fields):
            defaults.notes[
                f"{brief(name)} is taken as part of the problem: remove it if it is only a note"
            ] += 1
        if op is None and not defaults.fields:
            check_scalars({name: () for name in scalars if squash(name) in _LOGGED})
        op = defaults.op if op is None else op
        if nested := [name for name, value in scalars.items() if isinstance(value, dict | list | tuple)]:
            raise InputError(
                f"{brief(op)} is not a convolution or a GEMM, so its values must be scalars, "
                f"and {brief(nested[0])} is not",
                nested[0],
            )
        return [scalar_problem({"op": op, **scalars}, defaults)]
    roles = spellings.fields_of(tuple(record), family)
    fields: dict[str, Any] = {}
    for name, value in record.items():
        value = value.strip() if isinstance(value, str) else value
        role = roles.get(name)
        if role is None and isinstance(value, str):
            role = spellings.field_by_value(name, value, family)
        if value is None:
            defaults.gap(role)
        elif role == "weight" and isinstance(value, int | float):  # a case's importance, not a tensor
            defaults.ignored[name] += 1
        elif role in fields and not same(role, fields[role], value):
            raise UnclearField(f"{brief(name)} gives {role} a second time, and they differ: remove one", name)
        elif role:
            fields[role] = value
        elif spellings.may_change(family, name, value, roles.values()) and role_of(name) != "bookkeeping":
            raise UnclearField(
                f"{brief(name)} may change the problem, but is not known: rename or remove it", name
            )
        else:
            defaults.ignored[name] += 1
    return conv_problems(fields, defaults) if family == "conv" else [gemm_problem(fields, defaults)]
