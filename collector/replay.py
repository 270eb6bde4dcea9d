"""A recorded table that stands in for the GPU: its rows reach the store only as they are paid for."""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from time import time_ns

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from kernelrank.collector.collect import Outcome, Request, Settings
from kernelrank.collector.cost import launch_us
from kernelrank.collector.sweep import Job
from kernelrank.core.errors import InputError
from kernelrank.core.expr.program import Indices
from kernelrank.core.files import digest
from kernelrank.core.records.problem import Problem
from kernelrank.core.records.revision import Revision
from kernelrank.core.store.columns import numbered, with_columns
from kernelrank.core.store.rows import conform
from kernelrank.core.store.store import Store
from kernelrank.formats.timings.read import read_timings
from kernelrank.formats.timings.record import Imported, Options, report
from kernelrank.ops.parse import problem_from_key

log = logging.getLogger(__name__)


class Replay:
    """Free to know: the `problems`, which instances serve each, and the cost of the whole table.

    The `revision` is not the one that `import` makes of the same table, so neither sees the other's rows.
    """

    def __init__(self, table: Imported) -> None:
        rows, catalog = conform(table.rows), table.revision.catalog
        rows = rows.filter(pc.not_equal(rows["status"], "skipped"))
        keys, problem = numbered(rows["problem"])
        labels, instance = numbered(rows["instance"])
        present, problem = np.unique(problem, return_inverse=True)
        parsed = [problem_from_key(keys[i]) for i in present]
        by_id = np.argsort([p.id for p in parsed])  # the order of the file must not steer the rounds
        self.problems = [parsed[i] for i in by_id]
        self._place = {p: number for number, p in enumerate(self.problems)}
        problem = np.argsort(by_id)[problem]
        instance = np.array([catalog.index.get(label, 0) for label in labels], dtype=np.intp)[instance]
        self._served = np.zeros((len(parsed), len(catalog.instances)), bool)
        self._served[problem, instance] = True

        pair = problem * len(catalog.instances) + instance
        order = np.lexsort((rows["time_us"].fill_null(0).to_numpy(), pair))
        candidates = np.maximum(rows["candidates"].to_numpy(), self._served.sum(axis=1)[problem])
        self._rows = with_columns(rows, candidates=candidates).take(order)
        self._pair, self._running_us = pair[order], np.concatenate([[0], np.cumsum(launch_us(self._rows))])
        self.limit_us = math.inf
        if not self._running_us[-1]:
            raise InputError(f"{table.source} holds no time, so there is nothing to replay")
        content = digest(
            [[p.id for p in self.problems], digest(self._pair.tobytes() + self._running_us.tobytes())]
        )
        conditions = table.revision.conditions
        protocol = f"{conditions.protocol} replay of {content}".strip()
        self.revision = Revision(catalog, replace(conditions, protocol=protocol))

    def _pairs(self, problem: Problem, labels: Iterable[str] | None = None) -> Indices:
        index, number = self.revision.catalog.index, self._place[problem]
        columns = np.flatnonzero(self._served[number]) if labels is None else [index[x] for x in labels]
        return number * len(index) + np.asarray(columns, dtype=np.intp)

    def _spans(self, pairs: Iterable[Indices]) -> tuple[Indices, Indices]:
        joined = np.concatenate([np.empty(0, np.intp), *pairs])
        return np.searchsorted(self._pair, joined, "left"), np.searchsorted(self._pair, joined, "right")

    def serves(self, problems: Sequence[Problem]) -> NDArray[np.bool_]:
        return self._served[[self._place[problem] for problem in problems]]

    def price(self, request: Request) -> tuple[int, float]:
        """How many pairs that is, and their cost in all, of which a budget may be a share."""
        first, end = self._spans(self._pairs(problem, labels) for problem, labels in request.items())
        return int((end > first).sum()), float((self._running_us[end] - self._running_us[first]).sum())

    def time(self, store: Store, jobs: Sequence[Job], settings: Settings) -> Outcome:
        """Store the jobs' rows, in order, up to the first pair that would pass `limit_us`."""
        first, end = self._spans(self._pairs(job.task.problem, job.task.labels) for job in jobs)
        sizes = (end - first) * (np.cumsum(self._running_us[end] - self._running_us[first]) <= self.limit_us)
        taken = np.repeat(first - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())
        if len(taken):
            stamps = np.full(len(taken), time_ns() // 10**6)
            rows = with_columns(self._rows.take(taken), run=[settings.run] * len(taken), measured_at=stamps)
            store.append(self.revision.id, rows)
        return Outcome(len(taken), {})


def open_replay(path: Path, options: Options, wanted: Sequence[Problem]) -> tuple[Replay, list[Problem]]:
    """The table as a site, and those of the `wanted` problems that it holds. With none wanted, all of its own."""
    tables = read_timings(path, options)
    report(tables)
    tables = [table for table in tables if table.revision.catalog.op == options.op] or tables
    if len(tables) > 1:
        kinds = ", ".join(f"{t.revision.catalog.op} on {t.revision.conditions.device}" for t in tables)
        raise InputError(f"{path} holds {kinds}: choose one with --op, or split the table by device")
    site = Replay(tables[0])
    recorded = set(site.problems)
    if not (found := [problem for problem in wanted or site.problems if problem in recorded]):
        raise InputError(f"{path} has none of the {len(wanted):,} shapes: leave out --shapes")
    if len(found) < len(wanted):
        log.warning("%d of the shapes are not in %s, and are left out", len(wanted) - len(found), path)
    return site, found
