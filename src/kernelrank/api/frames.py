"""Between pandas frames and the tables that the readers take and that `export` writes."""

import pandas as pd
import pyarrow as pa

from kernelrank.api.parameters import refused
from kernelrank.core.errors import InputError
from kernelrank.core.records.revision import Revision
from kernelrank.formats.tables import CELLS, Sheet, check_header
from kernelrank.formats.timings import export

LAUNCHES = "kernelrank-launches"  # in `attrs`: the folder with the recorded launches of a Python catalog


def to_sheet(frame: pd.DataFrame, parameter: str) -> Sheet:
    """Named levels of the index count as columns. The frame is left as it is."""
    if not isinstance(frame, pd.DataFrame):
        raise refused(parameter, "a pandas DataFrame", frame)
    if not len(frame):
        raise InputError(f"{parameter} has no rows", parameter)
    levels = [(i, name) for i, name in enumerate(frame.index.names) if name is not None and name not in frame]
    columns = [(name, frame.index.get_level_values(i)) for i, name in levels] + list(frame.items())
    check_header([str(name) for name, _ in columns], len(frame), parameter)
    index = pd.RangeIndex(1, len(frame) + 1, name="row")
    raw = pd.DataFrame({str(name): column.array for name, column in columns}, index, copy=False)
    return Sheet(parameter, raw, spelled={*frame.attrs.get(CELLS, ())}, metadata=frame.attrs)


def from_rows(revision: Revision, rows: pa.Table) -> pd.DataFrame:
    """The columns of an export. `attrs` holds what they do not, such as the catalog's rules and digests."""
    table = export.flat_table(revision, rows)
    frame = table.to_pandas()
    frame.attrs = export.attrs_of(table, export.manifest_of(revision))
    return frame
