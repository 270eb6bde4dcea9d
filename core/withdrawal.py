"""Setting rows aside without touching the parts that hold them."""

from collections.abc import Iterable
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

FORMAT = "kernelrank-withdrawal"
VERSION = 1
COLUMNS = ("run", "host", "card", "measured_at")


@dataclass(frozen=True)
class Withdrawal:
    """The rows of one run, in every revision: all, or those of one host or card, or from a time on.

    `since_ms` counts from the epoch.
    """

    run: str
    reason: str
    host: str = ""
    card: str = ""
    since_ms: int = 0


def withdrawn(rows: pa.Table, withdrawals: Iterable[Withdrawal]) -> pa.ChunkedArray:
    """For each row, whether one of the withdrawals covers it."""
    covered = pa.chunked_array([pa.repeat(False, len(rows))])
    for withdrawal in withdrawals:
        matches = pc.equal(rows["run"], withdrawal.run)
        for column in ("host", "card"):
            if value := getattr(withdrawal, column):
                matches = pc.and_(matches, pc.equal(rows[column], value))
        if withdrawal.since_ms:
            matches = pc.and_(
                matches, pc.greater_equal(rows["measured_at"].cast(pa.int64()), withdrawal.since_ms)
            )
        covered = pc.or_(covered, matches.fill_null(False))
    return covered
