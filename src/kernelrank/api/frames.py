"""Between pandas frames and the tables that the readers take and that `export` writes."""

import json
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from kernelrank.api.parameters import refused
from kernelrank.core.errors import InputError
from kernelrank.core.records.revision import Revision
from kernelrank.formats.tables import Column, Sheet, check_header
from kernelrank.formats.timings import export


def plain(cell: Any) -> Any:
    """A cell as one of the values that a file can hold."""
    cell = cell.tolist() if isinstance(cell, np.generic | np.ndarray) else cell
    if isinstance(cell, list | tuple):
        return tuple(map(plain, cell))
    if pd.isna(cell) is True:
        return None
    return cell if isinstance(cell, int | float | str) else str(cell)


def to_sheet(frame: pd.DataFrame, parameter: str) -> Sheet:
    """Named levels of the index count as columns. The frame is left as it is."""
    if not isinstance(frame, pd.DataFrame):
        raise refused(parameter, "a pandas DataFrame", frame)
    if not len(frame):
        raise InputError(f"{parameter} has no rows", parameter)
    levels = [(i, name) for i, name in enumerate(frame.index.names) if name is not None and name not in frame]
    columns = [(name, frame.index.get_level_values(i)) for i, name in levels] + list(frame.items())
    check_header([str(name) for name, _ in columns], len(frame), parameter)
    arrays, mixed = {}, {}
    for name, cells in columns:
        try:
            array = pa.array(cells, from_pandas=True)
            if isinstance(array.type, pa.ExtensionType) or pa.types.is_struct(array.type):
                raise TypeError(array.type)
        except (pa.ArrowException, TypeError, ValueError, OverflowError):  # Arrow has one type for a column
            array = pa.nulls(len(frame))
            mixed[str(name)] = Column.of(np.arange(len(frame)), [*map(plain, cells)])
        arrays[str(name)] = array
    manifest = frame.attrs.get(export.FORMAT)
    table = pa.table(arrays, metadata={export.FORMAT: manifest} if isinstance(manifest, str) else None)
    return Sheet(parameter, table, added=mixed)


def renamed(sheet: Sheet, names: dict[str, str]) -> Sheet:
    table = sheet.table.rename_columns([names.get(name, name) for name in sheet.names])
    added = {names.get(name, name): column for name, column in sheet.added.items()}
    return replace(sheet, table=table.replace_schema_metadata(sheet.table.schema.metadata), added=added)


def from_rows(revision: Revision, rows: pa.Table) -> pd.DataFrame:
    """The columns of an export. `attrs` holds what they do not, such as the catalog's rules and digests."""
    frame = export.flat_table(revision, rows).to_pandas()
    manifest = {
        "format": export.FORMAT,
        "version": export.VERSION,
        "names": [],
        "revision": revision.to_json(),
    }
    frame.attrs[export.FORMAT] = json.dumps(manifest)  # as text, since pandas copies `attrs` at every step
    return frame
