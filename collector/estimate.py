"""What a collection would cost, from the timings that the store has for this device."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kernelrank.collector import cost
from kernelrank.collector.collect import Collector, Request
from kernelrank.collector.replay import Replay
from kernelrank.core.expr.program import Floats
from kernelrank.core.store.rows import SCHEMA
from kernelrank.ops import lookup


@dataclass(frozen=True)
class Estimate:
    """`pairs` of `problems` are left to time. Their launches take `launch_s`, and hold a card for `card_s`.

    `exact` is false where the catalog has no rules, so that `pairs` is itself a forecast.
    """

    problems: int
    pairs: int
    exact: bool
    launch_s: float
    card_s: float
    basis: str


def _past_rows(collector: Collector) -> tuple[pa.Table, cost.Visits, str]:
    """The rows of this revision, or else of the latest that timed the operation on this kind of device."""
    store, ours = collector.store, collector.revision
    known = store.ids()
    for name in [ours.id] * (ours.id in known) + known[::-1]:
        other = store.revision(name)
        if (other.catalog.op, other.conditions.device.identity) == (
            ours.catalog.op,
            ours.conditions.device.identity,
        ):
            rows = store.read(name, cost.COLUMNS)
            if rows["time_us"].null_count < len(rows):
                return rows, cost.Visits(rows, list(cost.recorded_rounds(store, name))), name
    rows = SCHEMA.empty_table()
    return rows, cost.Visits(rows), ""


def estimate(collector: Collector, request: Request, inherited: pa.Table) -> Estimate:
    """`inherited` are rows that the revision is about to get. Nothing is launched and nothing is written."""
    catalog, site = collector.revision.catalog, collector.site
    coming: dict[str, set[str]] = {}
    if not collector.settings.again:
        tried = inherited.filter(pc.not_equal(inherited["status"], "skipped"))
        for key, label in zip(tried["problem"].to_pylist(), tried["instance"].to_pylist(), strict=True):
            coming.setdefault(key, set()).add(label)
    stated = dict(zip(inherited["problem"].to_pylist(), inherited["candidates"].to_pylist(), strict=True))
    left = {
        task.problem: labels
        for task in (job.task for job in collector.jobs(request))
        if (labels := [label for label in task.labels if label not in coming.get(task.problem.key, ())])
        and not 0 < stated.get(task.problem.key, 0) <= len(coming.get(task.problem.key, ()))
    }
    if isinstance(site, Replay):
        pairs, total_us = site.price(left)
        return Estimate(len(left), pairs, True, total_us / 1e6, total_us / 1e6, "the table")
    rows, visits, source = _past_rows(collector)
    counts = np.array([len(labels) for labels in left.values()], dtype=np.float64)
    if not catalog.checked and source:
        counts = _served_counts(collector, rows, source, left)
    forecast = cost.forecast(rows, lookup.bind(catalog, list(left))[1], collector.revision.conditions.device)
    basis = f"{forecast.timed:,} problems timed in revision {source}"
    return Estimate(
        problems=len(left),
        pairs=round(counts.sum()),
        exact=catalog.checked or not left,
        launch_s=float(counts @ forecast.pair_us) / 1e6,
        card_s=float(visits.cost_model.problems(counts, forecast.pair_us).sum()) / 1e6,
        basis=basis if source else "a rule of thumb, since the store has no timings of this device",
    )


def _served_counts(collector: Collector, rows: pa.Table, source: str, left: Request) -> Floats:
    """Without rules: an instance is taken to serve as often as it did, and a new one as often as the average."""
    old = collector.store.revision(source).catalog
    pairs = rows.group_by(["problem", "instance"]).aggregate([])
    seen = set(pc.unique(pairs["problem"]).to_pylist())
    uses = {
        entry["values"]: entry["counts"] / len(seen)
        for entry in pc.value_counts(pairs["instance"]).to_pylist()
    }
    usual = len(pairs) / len(seen) / len(old.instances)
    listed = set(zip(pairs["problem"].to_pylist(), pairs["instance"].to_pylist(), strict=True))

    def chance(key: str, label: str) -> float:
        if label not in old.index:
            return usual
        return float((key, label) in listed) if key in seen else uses.get(label, 0.0)

    return np.array([sum(chance(p.key, label) for label in labels or ()) for p, labels in left.items()])
