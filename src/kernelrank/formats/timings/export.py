"""A revision as one flat table, and the way back from it.

The columns run: the problem, `instance`, the knobs, `status` and the rest of the measurement, the conditions,
`revision`, and other libraries' ids. What no column holds, such as rules, digests and graph files, is in the
parquet file's metadata, or beside a CSV file in `NAME.csv.revision.json`.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from kernelrank.core.errors import InputError
from kernelrank.core.files import atomic_path, check_format, uninterrupted, write_json
from kernelrank.core.records import revision as revision_format
from kernelrank.core.records.problem import MAX_ELEMENTS, Problem
from kernelrank.core.records.revision import Conditions, Revision
from kernelrank.formats import spellings
from kernelrank.formats.cells import guard, spell
from kernelrank.formats.convolutions import flatten
from kernelrank.formats.tables import CELLS, PANDAS_ATTRS, Sheet, spelled_columns
from kernelrank.formats.text import parse_json, read_text
from kernelrank.formats.timings import headings
from kernelrank.formats.timings.columns import CARRIED, CONDITIONS
from kernelrank.formats.timings.record import Imported, Options
from kernelrank.ops.conv.problem import CONV_OPS
from kernelrank.ops.parse import problem_from_key

FORMAT = "kernelrank-export"
VERSION = 1

_MEASURED = ("status", "time_us", *CARRIED)
_RESERVED = {"instance", "revision", *_MEASURED, *CONDITIONS}


def _beside(path: Path) -> Path:
    return path.with_name(path.name + ".revision.json")


def _spread(name: str, values: Sequence[Any], codes: pa.Array, as_csv: bool) -> tuple[pa.Field, pa.Array]:
    """A column of `values[code]`. Parquet cannot mix text and numbers, so such a column is spelled as in CSV."""
    kinds = {type(value) for value in values if value is not None}
    huge = any(type(value) is int and abs(value) > MAX_ELEMENTS for value in values)
    mixed = huge or (len(kinds) > 1 and kinds != {int, float})
    if mixed or (as_csv and kinds == {str}):
        values = [None if value is None else spell(value) for value in values]
    array = pa.array(values).take(codes)
    return pa.field(name, array.type, metadata={CELLS: b""} if mixed else None), array


def _problem_columns(problems: Sequence[Problem], op: str) -> dict[str, list[Any]]:
    flat = [flatten(problem) for problem in problems]
    names = dict.fromkeys(
        ["op", *(name for fields in sorted(flat, key=len, reverse=True) for name in fields)]
    )
    plain = op in (*CONV_OPS, "gemm")
    return {
        name if plain or name == "op" or not _is_taken(name, "") else f"problem.{name}": [
            f.get(name) for f in flat
        ]
        for name in names
    }


def _is_taken(name: str, family: str) -> bool:
    """Whether `import` would take a column of this name for something else."""
    meaning = spellings.fields_of((name,), family).get(name, "dtype")
    return name in _RESERVED or bool(headings.role_of(name)) or meaning != "dtype"


def _in_columns(conditions: Conditions) -> Conditions:
    """The `protocol` column also names the check, so rows of two checks stay apart even without their revisions."""
    if not conditions.check:
        return conditions
    return replace(conditions, protocol=f"{conditions.protocol} check {conditions.check}".strip(), check="")


def flat_table(revision: Revision, rows: pa.Table, as_csv: bool = False) -> pa.Table:
    catalog, conditions = revision.catalog, _in_columns(revision.conditions)
    problems, labels = rows["problem"].combine_chunks(), rows["instance"].combine_chunks()
    described = _problem_columns([*map(problem_from_key, problems.dictionary.to_pylist())], catalog.op)
    columns = [_spread(name, values, problems.indices, as_csv) for name, values in described.items()]

    def add(name: str, array: Any) -> None:
        if pa.types.is_dictionary(array.type):
            texts = array.dictionary.to_pylist()
            array = pa.array([*map(guard, texts)] if as_csv else texts, pa.string()).take(array.indices)
        columns.append((pa.field(name, array.type), array))

    add("instance", labels)
    instances = [
        catalog[label].knobs if label in catalog.index else {} for label in labels.dictionary.to_pylist()
    ]
    for knob in catalog.knob_names:
        taken = knob in described or _is_taken(knob, "") or spellings.is_field(knob) or len(knob) == 1
        values = [knobs.get(knob) for knobs in instances]
        columns.append(_spread(f"kernel.{knob}" if taken else knob, values, labels.indices, as_csv))
    for name in _MEASURED:
        add(name, rows[name].combine_chunks())
    device = conditions.device
    stated = vars(conditions) | vars(device) | {"device": device.name, "revision": revision.id}
    for name in (*CONDITIONS, "revision"):
        value = guard(stated[name]) if as_csv and isinstance(stated[name], str) else stated[name]
        column = pa.repeat(value, len(rows))
        if name == "cache":  # a row states its own, so that a mix stays in sight
            own = rows["cache"].combine_chunks().cast(pa.string())
            column = pc.if_else(pc.equal(own, ""), column, own)
        add(name, column)
    for name in dict.fromkeys(name for instance in catalog.instances for name in instance.ids):
        ids = [
            catalog[label].ids.get(name, "") if label in catalog.index else ""
            for label in labels.dictionary.to_pylist()
        ]
        add(f"id.{name}", pa.DictionaryArray.from_arrays(labels.indices, pa.array(ids, pa.string())))
    fields = [field.with_name(guard(field.name)) if as_csv else field for field, _ in columns]
    return pa.table([array for _, array in columns], schema=pa.schema(fields))


def manifest_of(revision: Revision, names: Sequence[str] = ()) -> dict[str, Any]:
    """`names` are other tools' names for the revision."""
    return {"format": FORMAT, "version": VERSION, "names": list(names), "revision": revision.to_json()}


def attrs_of(table: pa.Table, manifest: Mapping[str, Any]) -> dict[str, Any]:
    """What pandas would drop of the metadata. The manifest is text, since pandas copies `attrs` at every step."""
    spelled = spelled_columns(table)
    return {FORMAT: json.dumps(manifest)} | ({CELLS: spelled} if spelled else {})


def write_export(
    path: Path, revision: Revision, rows: pa.Table, names: Sequence[str] = (), graphs: str = ""
) -> None:
    if path.suffix.lower() not in (".parquet", ".csv"):
        raise InputError(f"cannot tell a format from the name {path}: end it in .parquet or .csv", "out")
    as_csv = path.suffix.lower() == ".csv"
    table = flat_table(revision, rows, as_csv)
    manifest = manifest_of(revision, names)
    whole = manifest | ({"graphs": graphs} if graphs else {})
    with ExitStack() as until_renamed, atomic_path(path) as scratch:
        if as_csv:
            pyarrow.csv.write_csv(table, scratch)
            until_renamed.enter_context(uninterrupted())  # a table and its companion appear together
            write_json(_beside(path), whole)
        else:
            metadata = {FORMAT: json.dumps(whole), PANDAS_ATTRS: json.dumps(attrs_of(table, manifest))}
            pq.write_table(table.replace_schema_metadata(metadata), scratch, compression="zstd")


def _manifest(sheet: Sheet) -> tuple[Revision, str, str] | None:
    embedded, beside = sheet.metadata.get(FORMAT), _beside(Path(sheet.source))
    if not embedded and not beside.is_file():
        return None
    source = sheet.source if embedded else beside
    stored = parse_json(str(embedded) if embedded else read_text(beside))
    check_format(stored, FORMAT, VERSION, source)
    check_format(stored.get("revision"), revision_format.FORMAT, revision_format.VERSION, source)
    try:
        revision = Revision.from_json(stored["revision"])
        if revision.id == stored["revision"]["id"]:
            return revision, str([*stored["names"], ""][0]), str(stored.get("graphs", ""))
    except (LookupError, TypeError, ValueError):
        pass
    raise InputError(f"the revision recorded in {source} was altered: export it again")


def _plain(knobs: Mapping[str, Any]) -> dict[str, str]:
    return {
        name: str(int(v) if isinstance(v, float) and v.is_integer() else v)
        for name, v in knobs.items()
        if v != ""
    }


def _describes(whole: Revision, flat: Revision) -> bool:
    """Whether the columns still say what the recorded revision says."""
    conditions = _in_columns(whole.conditions)
    return (flat.catalog.op, flat.conditions.key) == (whole.catalog.op, conditions.key) and all(
        i.label in whole.catalog.index and _plain(i.knobs) == _plain(whole.catalog[i.label].knobs)
        for i in flat.catalog.instances
    )


def restore(sheet: Sheet, imports: Sequence[Imported], options: Options) -> list[Imported]:
    """Give the imports of an export their revision back, with its rules and digests."""
    recorded, restored = _manifest(sheet), []
    for imported in imports:
        stored = options.stored(imported.name)  # a copy under another name has no companion
        manifest = recorded or (stored and (stored, "", imported.graphs))
        if manifest and _describes(manifest[0], imported.revision):
            imported = replace(imported, revision=manifest[0], name=manifest[1], graphs=manifest[2])
        elif imported.name not in (imported.revision.id, ""):
            cause = (
                "its columns were edited" if manifest else f"{_beside(Path(sheet.source)).name} is missing"
            )
            note = f"{cause}, so it is a new revision, without the rules and digests of {imported.name}"
            imported = replace(imported, name="", notes=[*imported.notes, note])
        restored.append(imported)
    return restored
