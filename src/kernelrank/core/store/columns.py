"""Reading and replacing the columns of a store's rows without a loop over them."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kernelrank.core.expr.program import Indices
from kernelrank.core.records.measurement import Status, is_retried
from kernelrank.core.store.rows import conform


def numbered(column: pa.ChunkedArray) -> tuple[list[str], Indices]:
    """A text column as its distinct values and each row's place among them."""
    encoded = column.dictionary_encode().unify_dictionaries().combine_chunks()
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy().astype(np.intp)


def with_columns(rows: pa.Table, **columns: object) -> pa.Table:
    return conform(pa.table({name: rows[name] for name in rows.column_names} | columns))


def retried(rows: pa.Table) -> NDArray[np.bool_]:
    """The `refused` rows whose pairs are to be timed again."""
    statuses, status = numbered(rows["status"])
    reasons, reason = numbered(rows["reason"])
    refused = np.array([name == Status.REFUSED for name in statuses], dtype=bool)[status]
    return np.asarray(refused & np.array(list(map(is_retried, reasons)), dtype=bool)[reason])


def flagged(rows: pa.Table, flag: str) -> NDArray[np.bool_]:
    texts, codes = numbered(rows["flags"])
    return np.array([flag in text.split(",") for text in texts], dtype=bool)[codes]
