"""What a revision already holds for each problem, so that nothing is timed twice."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.catalog import Catalog
from kernelrank.core.records.measurement import Status
from kernelrank.core.records.problem import Problem
from kernelrank.core.store.columns import retried
from kernelrank.core.store.store import Store

# What is known of a pair. Of several rows, the highest counts.
ABSENT, SKIPPED, FAILED, MEASURED = range(4)


class Known(NamedTuple):
    """`states` has one for each instance of the catalog. `candidates` is 0 if no row states it.

    `due` marks the instances that a run should time: those never tried, and those that only failed to load.
    """

    states: NDArray[np.int8]
    best_us: float | None
    candidates: int
    rows: NDArray[np.intp]
    due: NDArray[np.bool_]

    @property
    def complete(self) -> bool:
        return 0 < self.candidates <= int(np.count_nonzero(~self.due))


def _codes(column: pa.ChunkedArray) -> tuple[NDArray[Any], list[str]]:
    array = column.combine_chunks()
    return array.indices.to_numpy(), array.dictionary.to_pylist()


class Coverage:
    """`problems`, `rows` and `failed` count the whole revision."""

    def __init__(self, store: Store, revision_id: str, catalog: Catalog) -> None:
        table = store.read(revision_id, ["problem", "instance", "status", "time_us", "candidates", "reason"])
        problems, keys = _codes(table["problem"])
        instances, labels = _codes(table["instance"])
        self._status, self._statuses = _codes(table["status"])
        self._reason, self._reasons = _codes(table["reason"])
        named = {Status.OK.value: MEASURED, Status.WINNER.value: MEASURED, Status.SKIPPED.value: SKIPPED}
        self._state = np.array([named.get(s, FAILED) for s in self._statuses], dtype=np.int8)[self._status]
        places = np.array([catalog.index.get(label, -1) for label in labels], dtype=np.intp)
        self._instance = places[instances]
        if (self._instance < 0).any():
            raise InputError(
                f"{store.folder(revision_id)} has rows of {brief(labels[instances[self._instance.argmin()]])}, which "
                "is not in its catalog: move out the parts that were copied from another revision"
            )
        self._time_us, self._candidates = table["time_us"].to_numpy(), table["candidates"].to_numpy()
        order = np.argsort(problems, kind="stable")
        groups = np.split(order, np.cumsum(np.bincount(problems, minlength=len(keys)))[:-1])
        self._rows = {key: rows for key, rows in zip(keys, groups, strict=False) if len(rows)}
        self._size = len(catalog.instances)
        self.problems, self.rows = len(self._rows), len(table)
        self._retried = retried(table)
        self._settled = (self._state > SKIPPED) & ~self._retried
        self.failed = int(np.count_nonzero(self._settled & (self._state == FAILED)))
        if self._retried.any():  # a pair that does not load counts once, and only until it does
            pairs = problems.astype(np.intp) * self._size + self._instance
            self.failed += len(np.setdiff1d(pairs[self._retried], pairs[self._settled]))

    @property
    def keys(self) -> list[str]:
        """Of the problems that have rows."""
        return list(self._rows)

    def __getitem__(self, problem: Problem) -> Known:
        rows = self._rows.get(problem.key, np.empty(0, dtype=np.intp))
        states = np.zeros(self._size, dtype=np.int8)
        np.maximum.at(states, self._instance[rows], self._state[rows])
        times = self._time_us[rows][self._state[rows] == MEASURED]
        best_us = float(times.min()) if len(times) else None
        due = np.ones(self._size, dtype=bool)
        due[self._instance[rows[self._settled[rows]]]] = False
        return Known(states, best_us, int(self._candidates[rows].max(initial=0)), rows, due)

    def reasons(self, known: Known, wanted: NDArray[np.bool_]) -> list[tuple[str, str]]:
        """The status and the reason of each `wanted` instance that has a row and no time."""
        rows = known.rows[self._state[known.rows] < MEASURED]
        rows = rows[wanted[self._instance[rows]] & (self._state[rows] == known.states[self._instance[rows]])]
        rows = rows[np.argsort(self._settled[rows], kind="stable")]  # any other failure outranks one to load
        one_each = {self._instance[row]: row for row in rows}.values()
        return [(self._statuses[self._status[row]], self._reasons[self._reason[row]]) for row in one_each]
