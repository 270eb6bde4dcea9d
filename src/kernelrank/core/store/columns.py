"""Reading and replacing the columns of a store's rows without a loop over them."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kernelrank.core.expr.program import Indices
from kernelrank.core.store.rows import conform


def numbered(column: pa.ChunkedArray) -> tuple[list[str], Indices]:
    """A text column as its distinct values and each row's place among them."""
    encoded = column.dictionary_encode().unify_dictionaries().combine_chunks()
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy().astype(np.intp)


def with_columns(rows: pa.Table, **columns: object) -> pa.Table:
    return conform(pa.table({name: rows[name] for name in rows.column_names} | columns))


def flagged(rows: pa.Table, flag: str) -> NDArray[np.bool_]:
    texts, codes = numbered(rows["flags"])
    return np.array([flag in text.split(",") for text in texts], dtype=bool)[codes]
