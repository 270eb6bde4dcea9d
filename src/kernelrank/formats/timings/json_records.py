"""Timings in JSON: a record for each measurement, alone or listed inside records that say what they share."""

from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from kernelrank.core.errors import InputError, brief
from kernelrank.formats.documents import MAX_DEPTH
from kernelrank.formats.tables import Sheet, from_arrow

# Keys whose object holds more columns, and the prefix that states the role of those.
_PREFIXES = {"problem": "problem.", "shape": "problem.", "knobs": "kernel.", "config": "kernel."}


def json_sheet(values: list[Any], source: str) -> Sheet:
    records: list[dict[str, Any]] = []
    for number, value in enumerate(values, 1):
        if not isinstance(value, dict):
            raise InputError(f"record {number} is {brief(value)}, not an object")
        records += _records(value, {}, 0)
    names = dict.fromkeys(name for record in records for name in record)
    table = pa.table({name: _array([r.get(name) for r in records]) for name in names})
    texts = {column.name for column in table.schema if column.type == pa.string()}  # which may spell numbers
    return Sheet(source, from_arrow(table), spelled=texts)


def _records(node: Mapping[str, Any], shared: Mapping[str, Any], depth: int) -> Iterator[dict[str, Any]]:
    if depth > MAX_DEPTH:
        raise InputError(f"the JSON nests over {MAX_DEPTH} deep: flatten it")
    record, lists = dict(shared), {}
    for name, item in node.items():
        if name in _PREFIXES and isinstance(item, dict):
            record |= {key if key == "op" else _PREFIXES[name] + key: v for key, v in item.items()}
        elif isinstance(item, list) and item and all(isinstance(inner, dict) for inner in item):
            lists[name] = item
        else:
            record[name] = item
    if len(lists) > 1:
        first, second, *_ = map(brief, lists)
        raise InputError(f"{first} and {second} may both list the measurements: remove one")
    if not lists:
        yield record
    for inner in next(iter(lists.values()), ()):
        yield from _records(inner, record, depth + 1)


def _array(cells: list[Any]) -> pa.Array:
    try:
        return pa.array(cells)
    except (pa.ArrowException, OverflowError):  # such as times with "failed" among them
        return pa.array([None if cell is None else str(cell) for cell in cells])
