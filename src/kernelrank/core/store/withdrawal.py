"""Setting rows aside without touching the parts that hold them."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

FORMAT = "kernelrank-withdrawal"
VERSION = 1
COLUMNS = ("run", "host", "card", "measured_at")


@dataclass(frozen=True)
class Withdrawal:
    """The rows of one run, in every revision: all, or those of one host or card, or of a span of time.

    The span includes both ends, which count from the epoch on the host's own clock. 0 leaves an end open.
    """

    run: str
    reason: str
    host: str = ""
    card: str = ""
    since_ms: int = 0
    until_ms: int = 0


def withdrawn(rows: pa.Table, withdrawals: Iterable[Withdrawal]) -> NDArray[np.bool_]:
    """For each row, whether one of the withdrawals covers it."""
    texts = {name: rows[name].combine_chunks() for name in ("run", "host", "card")}
    codes = {name: column.indices.fill_null(-1).to_numpy() for name, column in texts.items()}
    known = {
        name: {t: i for i, t in enumerate(column.dictionary.to_pylist())} for name, column in texts.items()
    }
    times = rows["measured_at"].cast(pa.int64()).fill_null(0).to_numpy()
    covered = np.zeros(len(rows), dtype=bool)
    for what in withdrawals:
        if what.run not in known["run"]:
            continue
        matches = codes["run"] == known["run"][what.run]
        for name, value in (("host", what.host), ("card", what.card)):
            if value:
                matches &= codes[name] == known[name].get(value, -2)
        if what.since_ms:
            matches &= times >= what.since_ms
        if what.until_ms:
            matches &= times <= what.until_ms
        covered |= matches
    return covered
