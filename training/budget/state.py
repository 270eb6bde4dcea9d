"""What a revision holds for the problems of a budgeted collection, and what that has cost."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from kernelrank.collector import cost
from kernelrank.collector.carry_over import INHERITED
from kernelrank.core.expr.program import Floats, Indices
from kernelrank.core.records.problem import Problem
from kernelrank.core.records.revision import Revision
from kernelrank.core.store.columns import flagged, retried
from kernelrank.core.store.store import Store
from kernelrank.training.data import loading
from kernelrank.training.data.dataset import Mask

# These were set on made-up collections of 1 to 50 problems, like those in tests/budget/test_rounds.py.
_CAUTION, _FEW = 4.0, 50  # how far the forecast is distrusted, up to so many problems. Beyond them that fades
_SPREAD = 0.5  # of log time among one problem's pairs
_UNTIMED_SHARE = 0.4  # of its forecast, which is all that a problem with no time is sure to cost


class CollectionState:
    """Everything is read from the store, so an interrupted collection finds itself where it stopped.

    The matrices have a row for each problem and a column for each instance. `listed` pairs have a row of any
    status. With `clocked`, costs are the time for which a card was held, and otherwise only its launches.
    """

    def __init__(self, store: Store, revision: Revision, problems: Sequence[Problem], clocked: bool) -> None:
        self.rows = rows = store.read(
            revision.id, list(dict.fromkeys([*cost.COLUMNS, *loading.COLUMNS, "reason"]))
        )
        self._problems, self._device = problems, revision.conditions.device
        index, place = revision.catalog.index, {problem.key: i for i, problem in enumerate(problems)}
        rounds = cost.recorded_rounds(store, revision.id)

        def lookup(column: str, meaning: dict[str, int]) -> NDArray[np.intp]:
            return loading.mapped(rows[column], lambda text: meaning.get(text, -1))

        problem, instance = lookup("problem", place), lookup("instance", index)
        ours, tried = problem >= 0, lookup("status", {"skipped": 0}) < 0
        tried &= ~retried(rows)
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
        ran = ours & np.isfinite(times)
        self._timings = problem[ran], times[ran], launches[ran]

    @cached_property
    def forecast(self) -> cost.Forecast:
        return cost.forecast(self.rows, self._problems, self._device)

    def rest_us(self, served: Mask) -> Floats:
        """For each problem, the expected cost of completing it."""
        missing, mean_us = (served & ~self.tried).sum(axis=1), self.forecast.pair_us
        # The pairs that were timed first are the contenders, which take more launches than the rest will.
        left_us = (served.sum(axis=1) * mean_us - self._launched_us) / missing.clip(1)
        return self.cost_model.problems(missing, left_us.clip(mean_us / 2, mean_us * 1.5))

    def trust(self, served: Mask) -> float:
        """From 0 to 1: how far the errors of `rest_us` can be expected to cancel in its sum.

        They do where many problems were timed in full, and no few problems make up most of what is left.
        """
        rest_us, complete = self.rest_us(served), served.any(axis=1) & ~(served & ~self.tried).any(axis=1)
        variance = 1 / max(complete.sum(), 1) + np.square(rest_us / max(rest_us.sum(), 1e-9)).sum()
        return float(np.exp(-_CAUTION * variance * min(1, _FEW / len(served)) ** 3))

    def least_rest_us(self, served: Mask) -> Floats:
        """For each problem, a low estimate of the launches that would complete it, from its own times if it has any."""
        problem, times, launches = self._timings
        missing = (served & ~self.tried).sum(axis=1)
        if not len(problem):
            return _UNTIMED_SHARE * self.rest_us(served)
        counts = np.bincount(problem, minlength=len(missing))
        mean_log = np.bincount(problem, np.log(times), len(missing)) / counts.clip(1)
        # A problem's fastest pairs get many samples. Those that are left will mostly get what its slow ones got.
        slow = np.log(times) > mean_log[problem] + 0.1
        fewest = np.quantile((launches / times)[slow], 0.2) if slow.any() else 1
        pair_us = np.exp(mean_log - _SPREAD / np.sqrt(counts.clip(1))) * fewest
        untimed_us = _UNTIMED_SHARE * np.minimum(
            self.rest_us(served), 2 * missing * self.forecast.best_us * fewest
        )
        return np.asarray(np.where(counts > 0, missing * pair_us, untimed_us))

    def sample_us(self, pairs: Indices) -> Floats:
        """For each problem, a high estimate for that many random pairs, of which the fastest gets every sample."""
        _, times, launches = self._timings
        least, most = np.quantile(launches / times, [0.2, 0.8]) if len(times) else (1, 1)
        mean_us: Floats = self.forecast.best_us * (2 * least + most / pairs.clip(1))
        return self.cost_model.problems(pairs, mean_us)
