"""Measurements as Arrow tables: the columns of the store's parquet parts."""

from collections.abc import Sequence
from dataclasses import fields

import pyarrow as pa

from kernelrank.core.records.measurement import Measurement

FORMAT = "kernelrank-rows"
VERSION = 2  # adds the status `winner`. A part that has none is still written as version 1

# Repeated text is dictionary-encoded, so that ten million rows fit in memory.
TEXT = pa.dictionary(pa.int32(), pa.string())

SCHEMA = pa.schema(
    [
        ("row_id", pa.string()),
        ("problem", TEXT),
        ("instance", TEXT),
        ("status", TEXT),
        ("time_us", pa.float64()),
        ("samples", pa.int32()),
        ("spread", pa.float32()),
        ("lower_bound", pa.bool_()),
        ("candidates", pa.int32()),
        ("reason", TEXT),
        ("flags", TEXT),
        ("run", TEXT),
        ("host", TEXT),
        ("card", TEXT),
        ("toolchain", TEXT),
        ("cache", TEXT),
        ("measured_at", pa.timestamp("ms", tz="UTC")),
    ],
    metadata={"format": FORMAT, "version": "1"},
)


def to_table(measurements: Sequence[Measurement], **shared: object) -> pa.Table:
    """`shared` gives further columns, such as `host`, one value for all rows."""
    names = [f.name for f in fields(Measurement) if f.name in SCHEMA.names]
    columns = {name: [getattr(m, name) for m in measurements] for name in names}
    columns["status"] = [str(status) for status in columns["status"]]
    return conform(pa.table(columns | {name: [value] * len(measurements) for name, value in shared.items()}))


def conform(table: pa.Table) -> pa.Table:
    """`table` with exactly the store's columns. An absent one is empty text, 0, false or null."""
    columns = []
    for column in SCHEMA:
        plain = pa.string() if column.type == TEXT else column.type
        if column.name in table.column_names:
            values = table[column.name]
        else:
            absent = {pa.string(): "", pa.int32(): 0, pa.bool_(): False}.get(plain)
            values = pa.repeat(pa.scalar(absent, plain), len(table))
        if values.type != column.type:
            values = values.cast(plain).dictionary_encode() if column.type == TEXT else values.cast(plain)
        columns.append(values)
    return pa.table(columns, schema=SCHEMA)
