"""A model as one C header."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

import numpy as np

from kernelrank.core.errors import InputError, brief
from kernelrank.core.expr.program import Floats, Indices
from kernelrank.core.records.problem import Scalar
from kernelrank.core.records.signature import Field
from kernelrank.models.export.listing import Listing, identifiers, number
from kernelrank.models.export.template import fill, indented, prefixed, wrapped
from kernelrank.models.model import Model

_LONGEST_TEXT = 4095  # bytes in a literal, by C99
_FLOAT_CONSTANTS = ("gap", "base", "behind")
_TYPES = {
    "whole": "long long ",
    "number": "double ",
    "flag": "int ",
    "text": "const char *",
    "mixed": "const char *",
}
# The keywords of C and C++, and the macros in lower case that compilers and the standard headers define.
_RESERVED = """
    alignas alignof and and_eq asm assert auto bitand bitor bool break case catch char char8_t char16_t char32_t
    class co_await co_return co_yield compl complex concept const const_cast consteval constexpr constinit continue
    decltype default delete do double dynamic_cast else enum errno explicit export extern false float for friend
    goto i386 if imaginary inline int linux long mutable namespace new noexcept noreturn not not_eq nullptr operator
    or or_eq private protected public register reinterpret_cast requires restrict return short signed sizeof static
    static_assert static_cast stderr stdin stdout struct switch template this thread_local throw true try typedef
    typeid typename typeof typeof_unqual union unix unsigned using virtual void volatile wchar_t while xor xor_eq
    I EOF INFINITY NAN NULL
"""


def quoted(text: str) -> str:
    """A literal of the text's UTF-8, in printable ASCII and with no trigraph."""
    data = text.encode(errors="surrogatepass")
    if b"\0" in data or len(data) > _LONGEST_TEXT:
        raise InputError(
            f"C cannot hold {brief(text)}, which has a NUL or over {_LONGEST_TEXT} bytes: rename it"
        )
    spelled = (f"\\{c:c}" if c in b'"\\?' else chr(c) if 32 <= c < 127 else f"\\{c:03o}" for c in data)
    return f'"{"".join(spelled)}"'


def _comment(text: str) -> str:
    return f" /* {re.sub(r'[^-A-Za-z0-9 _.,:()]', '_', text)} */" if text else ""


def member_names(names: Iterable[str], taken: Iterable[str] = ()) -> dict[str, str]:
    """A name that C or C++ cannot take gets `_` for each sign, and more at its end until it is free."""
    wanted, used = list(names), {*_RESERVED.split(), *taken}
    members = {n: n for n in wanted if re.fullmatch(r"[A-Za-z]\w*", n, re.ASCII) and n not in used}
    used |= set(members)
    for name in wanted:
        if name not in members:
            member = re.sub(r"\W+", "_", name, flags=re.ASCII)
            member = member if member[:1].isalpha() else f"x{member}"
            while member in used:
                member += "_"
            used.add(member)
            members[name] = member
    return members


def problem_members(fields: Sequence[Field]) -> list[tuple[Field, str, str]]:
    """Each field with its member, and if it is mixed, the member that holds it as a number."""
    names = member_names((field.name for field in fields), ["op"])
    numbers = member_names((f"{names[f.name]}_number" for f in fields if f.kind == "mixed"), names.values())
    return [
        (f, names[f.name], numbers.get(f"{names[f.name]}_number", "") * (f.kind == "mixed")) for f in fields
    ]


def _declarations(fields: Sequence[Field]) -> Iterable[str]:
    for field, member, as_number in problem_members(fields):
        note = field.note or f"the field {field.name}" * (member != field.name)
        yield f"{_TYPES[field.kind]}{member}{f'[{field.axes}]' * bool(field.axes)};{_comment(note)}"
        if as_number:
            yield f"double {as_number};{_comment(f'read if {member} is null')}"


def _reading(listing: Listing, prefix: str) -> Iterable[str]:
    """The statements that put each field's number, or its kind, into `s`."""
    longest = ""
    for field, member, as_number in problem_members(listing.signature.fields):
        for axis, slot in enumerate(listing.slots(field)):
            value = f"p->{member}[{axis}]" if field.axes else f"p->{member}"
            text = value
            if field.spellings:
                text = f"{prefix}spelled(q, {value}, {prefix}spellings{listing.spelled[field.name]}, {field.open:d})"
            if field.kind in ("text", "mixed"):
                yield f"s[{slot + 1}] = {prefix}kind(q, {text});"
            if as_number:
                yield f"s[{slot}] = {value} ? {prefix}null : {prefix}number(q, p->{as_number});"
                yield f"if (!{value}) s[{slot + 1}] = s[{slot}] * 0;"
            elif field.least is not None:
                longest = longest or member * bool(field.axes)
                read = f"{prefix}extent(q, {value}, {field.least})"
                yield f"s[{slot}] = {f'p->{longest}[{axis}] ? {read} : {prefix}null' if axis else read};"
            elif field.kind == "flag":
                yield f"s[{slot}] = {value} == {prefix}absent ? {prefix}null : {value} != 0;"
            elif field.kind != "text":
                yield f"s[{slot}] = {prefix}number(q, (double){value});"


def _column(values: Sequence[Scalar | None], prefix: str) -> tuple[str, list[str]]:
    """The type that holds all of a knob's values, and each of them in it."""
    stated = [value for value in values if value is not None]
    if any(isinstance(value, str) or (isinstance(value, int) and abs(value) >= 2**63) for value in stated):
        texts = (str(v).lower() if isinstance(v, bool) else v for v in values)
        return "const char *", ["0" if text is None else quoted(str(text)) for text in texts]
    if any(isinstance(value, float) for value in stated):
        return "double ", [f"{prefix}null" if v is None else repr(float(v)) for v in values]
    kind = "int " if all(abs(int(value)) < 2**31 for value in stated) else "long long "
    return kind, [f"{prefix}absent" if v is None else str(int(v)) for v in values]


def _records(rows: Sequence[Mapping[str, Scalar]], kind: str, array: str, prefix: str) -> str:
    """An array of structs, with one for each instance."""
    names = sorted({name for row in rows for name in row}) or ["none"]
    members, columns = member_names(names), [_column([row.get(n) for row in rows], prefix) for n in names]
    lines = [f"struct {prefix}{kind} {{"]
    for name, (held, _) in zip(names, columns, strict=True):
        lines.append(f"    {held}{members[name]};{_comment(name * (members[name] != name))}")
    lines += ["};", "", f"{prefix}local const struct {prefix}{kind} {prefix}{array}[{prefix}count] = {{"]
    lines += [f"{{{','.join(row)}}}," for row in zip(*(values for _, values in columns), strict=True)]
    return "\n".join([*lines, "};"])


def _element_type(values: Floats | Indices) -> str:
    if not len(values) or (np.abs(values).max() < 2**31 and (values == np.round(values)).all()):
        low, high = values.min(initial=0), values.max(initial=0)
        return "unsigned char" if low >= 0 and high < 256 else "short" if max(-low, high) < 2**15 else "int"
    return "double"


def _array(name: str, values: Floats | Indices, kind: str) -> str:
    spell = str if values.dtype.kind == "i" else number if kind == "double" else "{:.0f}".format
    spelled = map(spell, values.tolist() or [0])
    return f"N_local const {kind} {name}[] = {{\n{wrapped(spelled, ',')}\n}};"


def header(model: Model, name: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*(_[A-Za-z0-9]+)*", name):
        raise InputError(
            f"{brief(name)} cannot start the header's names: give --name letters, digits and single underscores",
            "name",
        )
    listing, prefix, catalog = Listing(model, typed=True), f"{name}_", model.catalog
    fields, arrays, constants = listing.signature.fields, listing.arrays, listing.constants
    types = {array: _element_type(values) for array, values in arrays.items()}
    types |= {
        "N_cuts": "double",
        "N_nodes": "unsigned" + " long long" * bool(arrays["N_nodes"].max(initial=0) >> 31),
    }
    types |= {array: "short" for array in arrays if array.startswith("N_weights")}  # for vector instructions
    whole = [
        f"N_{key} = {value}" for key, value in constants.items() if key not in ("count", *_FLOAT_CONSTANTS)
    ]
    floats = [f"N_{key} = {number(constants[key])}" for key in _FLOAT_CONSTANTS if key in constants]
    about = {
        "model": model.id,
        "revision": model.revisions[0],
        "op": catalog.op,
        "device": str(model.devices[0]),
    }
    records = [_records([i.knobs for i in catalog.instances], "config", "knobs", prefix)]
    records += [_records(ids, "identity", "ids", prefix)] if (ids := identifiers(model)) else []
    rules = [
        f"case {r}: {''.join(f'{line}; ' for line in lines)}return {value} == 1;"
        for r, (lines, value) in enumerate(listing.rules)
    ]
    code = {
        **listing.flags,
        "constants": f"enum {{\n{wrapped(whole, ', ')[:-1]}\n}};\nstatic const double {', '.join(floats)};",
        "arrays": "\n".join(_array(array, values, types[array]) for array, values in arrays.items()),
        "problem_lines": indented((f"{line};" for line in listing.problem_lines), 4),
        "pair_lines": indented((f"{line};" for line in listing.pair_lines), 4),
        "rules": indented(rules, 4),
        "each_lane": " ".join(f"X({lane})" for lane in range(int(constants["lanes"]))),
    }
    parts = {key: prefixed(text, prefix) for key, text in code.items()} | {
        "about": "\n".join(
            f"{prefix}local const char {prefix}{k}[] = {quoted(v)};" for k, v in about.items()
        ),
        "members": indented(_declarations(fields), 4),
        "count": str(len(catalog.labels)),
        "labels": "\n".join(f"{quoted(label)}," for label in catalog.labels),
        "records": "\n\n".join(records),
        "texts": wrapped(map(quoted, listing.texts), ", "),
        "spellings": "\n".join(
            f"static const char *const {prefix}spellings{n}[] = {{\n"
            f"{wrapped([*map(quoted, usual), '0', *map(quoted, chain(*table.items())), '0'], ',')}\n}};"
            for n, (usual, table) in enumerate(listing.spellings)
        ),
        "reading": indented(_reading(listing, prefix), 4),
        "text_fields": str(sum(field.kind in ("text", "mixed") for field in fields)),
        "built_in": f"{listing.signature.built_in:d}",
        "word": types["N_nodes"],
        "leaf_type": types["N_leaves"],
    }
    return fill("header.h.in", listing.sections, prefix, parts, model)
