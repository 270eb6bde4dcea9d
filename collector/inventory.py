"""What a revision holds: how much of it is timed, what failed, and which runs made it."""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kernelrank.collector.coverage import FAILED, MEASURED, SKIPPED, Coverage
from kernelrank.core.records.measurement import Status
from kernelrank.core.records.revision import Revision
from kernelrank.core.store import withdrawal
from kernelrank.core.store.store import Store
from kernelrank.ops.parse import problem_from_key


@dataclass(frozen=True)
class Holdings:
    """`pairs` are those that its problems need, as far as that is known, and `coverage` the share that were tried.

    `complete` counts the problems with every pair tried.
    """

    problems: int
    complete: int
    rows: int
    pairs: int
    measured: int
    failed: int
    coverage: float | None


@dataclass(frozen=True)
class Failure:
    """The rows of one instance with one status. `reason` and `row_id` are those of one of them."""

    instance: str
    status: str
    rows: int
    reason: str
    row_id: str


@dataclass(frozen=True)
class Run:
    """`rows` includes those that are `withdrawn`. `flagged` rows carry a warning, such as a slow card."""

    run: str
    revision: str
    rows: int
    failed: int
    withdrawn: int
    flagged: int
    hosts: list[str]
    cards: int
    started: str | None
    ended: str | None


def holdings(store: Store, revision: Revision) -> Holdings:
    catalog = revision.catalog
    coverage = Coverage(store, revision.id, catalog)
    problems = [problem_from_key(key) for key in coverage.keys]
    served = catalog.serves(problems).sum(axis=1) if catalog.checked else np.zeros(len(problems))
    totals: Counter[str] = Counter()
    for problem, serving in zip(problems, served, strict=True):
        known = coverage[problem]
        states = np.bincount(known.states, minlength=4).tolist()
        pairs = max(int(serving), known.candidates, sum(states[SKIPPED:]))
        whole = states[MEASURED] + states[FAILED] >= pairs
        totals.update(pairs=pairs, measured=states[MEASURED], failed=states[FAILED], complete=int(whole))
    return Holdings(
        problems=coverage.problems,
        rows=coverage.rows,
        coverage=(totals["measured"] + totals["failed"]) / totals["pairs"] if totals["pairs"] else None,
        **{name: totals[name] for name in ("complete", "pairs", "measured", "failed")},
    )


def _failed(rows: pa.Table) -> pa.ChunkedArray:
    return pc.invert(
        pc.is_in(rows["status"], pa.array([Status.OK.value, Status.WINNER.value, Status.SKIPPED.value]))
    )


def failures(store: Store, revision_id: str) -> list[Failure]:
    """The commonest first."""
    rows = store.read(revision_id, ["instance", "status", "reason", "row_id"])
    rows = rows.filter(_failed(rows))
    rows = rows.append_column("place", pa.array(np.arange(len(rows))))
    groups = rows.group_by(["instance", "status"]).aggregate([("place", "min"), ("place", "count")])
    examples = rows.take(groups["place_min"]).drop_columns("place").to_pylist()
    found = [
        Failure(rows=n, **one) for one, n in zip(examples, groups["place_count"].to_pylist(), strict=True)
    ]
    return sorted(found, key=lambda failure: (-failure.rows, failure.instance, failure.status))


def _moment(times: list[datetime | None], pick: Any) -> str | None:
    known = [time for time in times if time]
    return pick(known).isoformat(timespec="seconds") if known else None


def runs(store: Store, revision_id: str) -> list[Run]:
    rows = store.read(revision_id, [*withdrawal.COLUMNS, "status", "flags"], withdrawn=True)
    counted = {
        "failed": _failed(rows),
        "withdrawn": pa.array(withdrawal.withdrawn(rows, store.withdrawals())),
        "flagged": pc.invert(pc.is_in(rows["flags"], pa.array(["", "inherited"]))),
    }
    for name, column in counted.items():
        rows = rows.append_column(name, column)
    sums = [
        *((name, "sum") for name in counted),
        ("measured_at", "min"),
        ("measured_at", "max"),
        ([], "count_all"),
    ]
    by_run: dict[str, list[dict[str, Any]]] = {}
    for card in rows.group_by(["run", "host", "card"]).aggregate(sums).to_pylist():
        by_run.setdefault(card["run"], []).append(card)
    return [
        Run(
            run=run,
            revision=revision_id,
            rows=sum(card["count_all"] for card in cards),
            hosts=sorted({card["host"] for card in cards} - {""}),
            cards=sum(bool(card["card"]) for card in cards),
            started=_moment([card["measured_at_min"] for card in cards], min),
            ended=_moment([card["measured_at_max"] for card in cards], max),
            **{name: sum(card[f"{name}_sum"] for card in cards) for name in counted},
        )
        for run, cards in sorted(by_run.items())
    ]
