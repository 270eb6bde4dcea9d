"""What a revision holds for the problems of a budgeted collection, and what that has cost."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from kernelrank.collector import cost
from kernelrank.collector.carry_over import INHERITED
from kernelrank.core.expr.program import Floats
from kernelrank.core.records.problem import Problem
from kernelrank.core.records.revision import Revision
from kernelrank.core.store.columns import flagged
from kernelrank.core.store.store import Store
from kernelrank.training.data import loading
from kernelrank.training.data.dataset import Mask


class CollectionState:
    """Everything is read from the store, so an interrupted collection finds itself where it stopped.

    The matrices have a row for each problem and a column for each instance. `listed` pairs have a row of any
    status. With `clocked`, costs are the time for which a card was held, and otherwise only its launches.
    """

    def __init__(self, store: Store, revision: Revision, problems: Sequence[Problem], clocked: bool) -> None:
        self.rows = rows = store.read(revision.id, list(dict.fromkeys([*cost.COLUMNS, *loading.COLUMNS])))
        self._problems, self._device = problems, revision.conditions.device
        index, place = revision.catalog.index, {problem.key: i for i, problem in enumerate(problems)}
        rounds = cost.recorded_rounds(store, revision.id)

        def lookup(column: str, meaning: dict[str, int]) -> NDArray[np.intp]:
            return loading.mapped(rows[column], lambda text: meaning.get(text, -1))

        problem, instance = lookup("problem", place), lookup("instance", index)
        ours, tried = problem >= 0, lookup("status", {"skipped": 0}) < 0
        self.listed, self.tried = np.zeros((2, len(problems), len(index)), bool)
        self.listed[problem[ours], instance[ours]] = True
        self.tried[problem[ours & tried], instance[ours & tried]] = True
        times = rows["time_us"].fill_null(np.inf).to_numpy().astype(np.float32)
        self.time_us = np.full(self.tried.shape, np.inf, np.float32)
        np.minimum.at(self.time_us, (problem[ours], instance[ours]), times[ours])
        self.candidates = np.zeros(len(problems), np.intp)
        np.maximum.at(self.candidates, problem[ours], rows["candidates"].to_numpy()[ours])

        launches = charges = cost.launch_us(rows)
        self.cost_model = cost.LAUNCHES_ONLY
        if clocked:
            visits = cost.Visits(rows, list(rounds))
            self.cost_model, charges = visits.cost_model, visits.held_us()
        paid = ours & (lookup("run", dict.fromkeys(rounds.values(), 0)) == 0) & ~flagged(rows, INHERITED)
        self.spent_us = np.bincount(problem[paid], charges[paid], len(problems))
        self._launched_us = np.bincount(problem[ours], launches[ours], len(problems))

    @cached_property
    def forecast(self) -> cost.Forecast:
        return cost.forecast(self.rows, self._problems, self._device)

    def rest_us(self, served: Mask) -> Floats:
        """For each problem, the expected cost of completing it."""
        missing, mean_us = (served & ~self.tried).sum(axis=1), self.forecast.pair_us
        # The pairs that were timed first are the contenders, which take more launches than the rest will.
        left_us = (served.sum(axis=1) * mean_us - self._launched_us) / missing.clip(1)
        return self.cost_model.problems(missing, left_us.clip(mean_us / 2, mean_us * 1.5))
