"""A collection within a budget: some problems in full, then rounds that train and time what is most uncertain."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kernelrank.collector import cost
from kernelrank.collector.collect import Collector, Request
from kernelrank.collector.replay import Replay
from kernelrank.core.errors import InputError
from kernelrank.core.expr.program import Floats, Indices
from kernelrank.core.records.problem import Problem
from kernelrank.core.store.columns import numbered
from kernelrank.ops import lookup
from kernelrank.training.budget.acquisition import Surrogate, UntimedPairs, choose
from kernelrank.training.budget.amount import Budget
from kernelrank.training.budget.state import CollectionState
from kernelrank.training.data import splits
from kernelrank.training.data.dataset import Dataset, Mask
from kernelrank.training.data.loading import from_rows

log = logging.getLogger(__name__)

# Shares of the budget.
_TEST_SHARE = 0.12
_LARGEST_TEST_SHARE = 0.35  # if the usual share pays for fewer than _FEWEST_TESTS
_INITIAL_SHARE = 0.1
_BUSIEST_SHARE = 0.3
_MILESTONES = (0.33, 0.47, 0.63, 0.81)  # short rounds first, while the networks know least
# A real device cannot be stopped at the exact amount, so this counts as all: with a trusted forecast, and with none.
_SPENT, _SPENT_UNTRUSTED = 0.98, 0.9
_LEAST_STEP = 0.4  # of what is left: the most that one step may plan to spend on an untrusted forecast

# A served problem is timed in full if it has this much of the served time, and twice its share of the cost.
_BUSY = 0.01
_FEWEST_TESTS, _MOST_TESTS = 5, 500
_PILOT_PROBLEMS = 12
_FEW_PROBLEMS = 100  # up to here, a few pairs of each are timed first
_FEW_INSTANCES = 24  # of a problem
_MOST_SAMPLED = 6  # pairs of each
_MOST_STEPS = 24
_MOST_SCORED = 1_000_000  # pairs scored in a round. A larger collection scores other problems each round
_FEWEST_PROBLEMS, _MOST_ROWS = 5, 400_000  # problems, and rows
_GAP_EDGES = np.log([1.1, 1.25, 1.5, 2, 3, 5])


@dataclass(frozen=True)
class Step:
    purpose: str
    pairs: int
    spent_s: float


@dataclass(frozen=True)
class Report:
    """Seconds of one card. `spent_s` includes earlier runs of the same collection, and `steps` do not.

    `counts` is `launches`, or `card time` if all for which the cards were held is charged.
    """

    budget_s: float
    spent_s: float
    exhaustive_s: float
    share: float
    estimated: bool
    counts: str
    test_problems: int
    complete: int
    partial: int
    untimed: int
    steps: list[Step]


def _prefix(order: Indices, cost_us: Floats, allowance_us: float) -> Indices:
    """The first of `order` that fit, so a random order gives a random set. One too large alone is skipped."""
    order = order[cost_us[order] <= allowance_us]
    return order[np.cumsum(cost_us[order]) <= allowance_us]


class Rounds:
    """Test problems are drawn at random from those that `train` holds out, and nothing else is timed there.

    So the rounds' choices cannot bias the test set, and no budget goes to pairs that training never sees.
    `traffic` is the time that each problem costs in service, in any unit, and draws the budget to the costly ones.
    """

    def __init__(
        self,
        collector: Collector,
        problems: Sequence[Problem],
        budget: Budget,
        seed: int = 0,
        traffic: Mapping[Problem, float] | None = None,
    ) -> None:
        self._collector, self._budget, self._seed = collector, budget, seed
        self._problems = lookup.bind(
            collector.revision.catalog, sorted(problems, key=lambda problem: problem.id)
        )[1]
        weights = np.array([traffic.get(problem, 0.0) for problem in self._problems] if traffic else [])
        self._traffic = weights / weights.sum() if weights.any() else None
        self._replay = collector.site if isinstance(collector.site, Replay) else None
        self._catalog = collector.revision.catalog
        self._held = splits.draws(self._problems, "holdout") < splits.HOLDOUT
        self._held &= not self._held.all()  # or nothing could be timed in part
        self._shuffled = np.argsort(splits.draws(self._problems, f"budget {seed}"))
        self._random = np.random.default_rng(seed)
        self._surrogate: Surrogate | None = None
        self._steps: list[Step] = []
        self._last_forecast = np.zeros(0), np.zeros(0)  # the last round's launches, by pair and by problem
        self._correction = 1.0  # that round's real cost, divided by what the cost model now predicts for it

    def run(self) -> Report:
        self._collector.check(dict.fromkeys(self._problems))
        self._collector.open()
        self._read()
        self._served = self._find_served()
        # Any two pairs race each other to many samples. So a part of a problem with few instances costs nearly as
        # much as the whole, and few such problems are timed whole, from the cheapest up.
        sizes = self._served.sum(axis=1)
        self._is_small = (
            not self._replay and len(sizes) <= _FEW_PROBLEMS and np.median(sizes) <= _FEW_INSTANCES
        )
        self._asked = np.zeros_like(self._served)  # a pair that the runner skips is not asked for again
        self._update_estimates()
        if self._budget_us and self._is_spent():
            log.info("earlier runs on these shapes have spent this budget: raise it to time more")
        for _ in range(_MOST_STEPS):
            if self._is_spent() or not self._step():
                break
        report = self._report()
        if self._budget.share and report.estimated and self._trust < 0.5:
            log.info(
                "on so few problems the exhaustive cost is estimated low, to be sure of keeping to the share"
            )
        if not report.test_problems and report.untimed + report.partial:
            log.warning(
                "no held-out problem is timed in full, so `train` has no test set: add shapes or budget"
            )
        return report

    @property
    def requested(self) -> Request:
        """The pairs that have been requested, in this run or before it."""
        labels = np.array(self._catalog.labels, dtype=object)
        asked = self._state.tried | (self._asked & self._state.listed)
        return {p: labels[row].tolist() for p, row in zip(self._problems, asked, strict=True) if row.any()}

    def _read(self) -> None:
        clocked = self._budget.seconds is not None and self._replay is None
        self._state = CollectionState(
            self._collector.store, self._collector.revision, self._problems, clocked
        )
        self._spent_us = float(self._state.spent_us.sum())

    def _find_served(self) -> Mask:
        if self._replay:
            return self._replay.serves(self._problems)
        if self._catalog.checked:
            return self._catalog.serves(self._problems)
        state = self._state
        unknown = (state.candidates == 0) | (state.listed.sum(axis=1) < state.candidates)
        if unknown.any():
            log.info("asking the runner which instances serve %d problems", unknown.sum())
            with self._collector.giving_each_shape(0.0):
                self._time({self._problems[i]: None for i in np.flatnonzero(unknown)})
        return self._state.listed

    def _update_estimates(self) -> None:
        self._rest_us = self._state.rest_us(self._served)
        self._trust = 1.0 if self._replay else 0.0 if self._is_small else self._state.trust(self._served)
        rest_us = self._rest_us.sum()
        if self._budget.share is not None:  # a share of too high an estimate could not be taken back
            rest_us += (1 - self._trust) * (self._least_rest_us().sum() - rest_us)
        self._exhaustive_us = self._spent_us + float(rest_us)
        self._scale = 1.0
        if self._replay:
            total_us = self._replay.price(dict.fromkeys(self._problems))[1]
            if self._budget.share is not None and not self._state.forecast.timed:
                self._scale = total_us / self._exhaustive_us
            self._exhaustive_us = total_us
        seconds, share = self._budget.seconds, self._budget.share
        self._budget_us = 1e6 * seconds if seconds is not None else (share or 0) * self._exhaustive_us

    def _least_rest_us(self) -> Floats:
        state = self._state
        least_us, started = state.least_rest_us(self._served), state.tried.any(axis=1)
        if self._is_small and (complete := started & ~(self._served & ~state.tried).any(axis=1)).any():
            # The cheapest went first, so a problem that is left costs about as much as the dearer of those, or more.
            level_us = np.median(np.sort(state.spent_us[complete])[-5:])
            return np.where(started | ~self._served.any(axis=1), least_us, np.maximum(least_us, level_us))
        return least_us

    @property
    def _room_us(self) -> float:
        """What a step may plan to spend, so that one which costs more than its forecast still fits."""
        return (self._budget_us - self._spent_us) * (_LEAST_STEP + (1 - _LEAST_STEP) * self._trust)

    def _is_spent(self) -> bool:
        enough = _SPENT + (_SPENT_UNTRUSTED - _SPENT) * (1 - self._trust)
        return self._spent_us >= enough * self._budget_us and not self._covers_all()

    def _covers_all(self) -> bool:
        if self._budget.share is not None:
            return self._budget.share >= 1
        known = self._state.forecast.timed >= min(_PILOT_PROBLEMS, len(self._problems) // 2 + 1)
        return known and self._room_us >= 1.1 * self._rest_us.sum()

    def _time(self, request: Request) -> None:
        collector = self._collector
        cost.record_round(collector.store, collector.revision.id, collector.settings.run)
        collector(request)
        self._read()

    def _step(self) -> bool:
        """Whether another step may time more."""
        open_ = self._served & ~self._state.tried & ~self._asked
        if not open_.any():
            return False
        purpose, problem, instance = self._next_step(open_)
        if not len(problem):
            return False
        self._asked[problem, instance] = True
        request: dict[Problem, list[str]] = {}
        for p, i in zip(problem.tolist(), instance.tolist(), strict=True):
            request.setdefault(self._problems[p], []).append(self._catalog.labels[i])
        if self._replay and (self._budget.share or 0) < 1:
            self._replay.limit_us = self._budget_us - self._spent_us
        tried, spent_us = int(self._state.tried.sum()), self._spent_us
        self._time(request)
        self._update_estimates()
        step = Step(purpose, int(self._state.tried.sum()) - tried, (self._spent_us - spent_us) / 1e6)
        if purpose == "chosen pairs" and step.spent_s:
            cost_model = self._state.cost_model
            expected_us = (
                cost_model.pairs(self._last_forecast[0]).sum()
                + cost_model.visits(self._last_forecast[1]).sum()
            )
            self._correction = float(np.clip(1e6 * step.spent_s / expected_us, 0.5, 3))
        self._steps += [step] * bool(step.pairs)
        done = self._spent_us / self._budget_us if self._budget_us else 1
        log.info(
            "%s: timed %s pairs, and %.0f%% of the budget is spent", purpose, f"{step.pairs:,}", 100 * done
        )
        return step.pairs > 0 or not self._replay  # a runner skips a problem that it cannot set up

    def _next_step(self, open_: Mask) -> tuple[str, Indices, Indices]:
        unfinished = np.asarray(open_.any(axis=1))

        def in_full(purpose: str, problems: Indices) -> tuple[str, Indices, Indices]:
            row, instance = np.nonzero(open_[problems])
            return purpose, problems[row], instance

        if self._covers_all():
            return in_full("all the rest", self._shuffled)
        if len(cheapest := self._cheapest_problems(unfinished)):
            return in_full("the cheapest problems in full", cheapest)
        if (counts := self._pairs_to_price(open_)).any():
            some = np.flatnonzero(counts)
            places = np.argsort(np.argsort(-(open_[some] * self._random.random(open_[some].shape))))
            row, instance = np.nonzero(open_[some] & (places < counts[some, None]))
            return "single pairs, for the prices", some[row], instance
        left_us, rest_us = self._room_us, self._scale * self._rest_us
        test_problems, initial = self._initial_problems()
        opening = np.concatenate([self._busiest_problems(), initial, test_problems])
        opening = opening[np.sort(np.unique(opening, return_index=True)[1])]
        opening = opening[unfinished[opening]]
        if self._state.forecast.timed < _PILOT_PROBLEMS and len(opening):
            # The costs are still guesses, so only a part of the budget is risked on them.
            pilot_us = left_us / (4 if self._state.forecast.timed else 16)
            pilot = _prefix(opening, rest_us, pilot_us)[:_PILOT_PROBLEMS]
            if len(pilot) or self._replay or rest_us[opening[0]] <= left_us:
                return in_full("first problems in full", pilot if len(pilot) else opening[:1])
        opening = _prefix(opening, rest_us, left_us)
        # Cost estimates move a little with every round. One more test problem is not worth a round of its own.
        if (
            len(opening)
            and not self._surrogate
            and not any(s.purpose == "problems in full" for s in self._steps)
        ):
            return in_full("problems in full", opening)
        done = self._spent_us / self._budget_us
        last = 1.0 if self._replay else (1 + _SPENT) / 2
        # A small budget's next round may not pay for a single pair, where all that is left does.
        for aim in dict.fromkeys([next((m for m in _MILESTONES if m > done + 0.05), last), last]):
            allowance_us = min(aim * self._budget_us - self._spent_us, left_us)
            problem, instance = self._chosen(open_ & ~self._held[:, None], allowance_us)
            if len(problem):
                return "chosen pairs", problem, instance
        return in_full(
            "more test problems", _prefix(self._shuffled[unfinished[self._shuffled]], rest_us, left_us)
        )

    def _cheapest_problems(self, unfinished: Mask) -> Indices:
        if not self._is_small:
            return self._shuffled[:0]
        busiest, order = self._busiest_problems(), np.argsort(self._rest_us, kind="stable")
        order = np.concatenate([busiest, order[~np.isin(order, busiest)]])
        order = order[unfinished[order]]
        # The costs are known only for problems like those timed so far, so their number at most doubles.
        return _prefix(order, self._rest_us, self._room_us)[: max(1, self._state.forecast.timed)]

    def _pairs_to_price(self, open_: Mask) -> Indices:
        """How many random pairs each problem gets before any is timed in full, which might take the whole budget."""
        state, share = self._state, self._budget.share or self._budget_us / self._exhaustive_us
        counts, unfinished = np.zeros(len(open_), np.intp), np.asarray(open_.any(axis=1))
        if len(open_) <= _FEW_PROBLEMS and not self._replay:
            # One of few problems may hold most of the cost, which no forecast from the others would show.
            quarter = share * self._served.sum(axis=1) / 4
            wanted = quarter.clip(2, _MOST_SAMPLED).astype(np.intp)
            cost_us = state.sample_us(wanted)
            order = np.argsort(cost_us, kind="stable")
            order = order[(unfinished & ~(state.tried | self._asked).any(axis=1))[order]]
            # A share pays for a quarter of itself in any problem. Fewer than three pairs may all be slow ones.
            some = order[quarter[order] >= 3] if self._budget.share else order[:0]
            if not len(some) and not state.tried.any():  # the cheapest tell what the next will cost
                some = order[: len(order) // 4 + 1]
            elif not len(some):
                some = _prefix(order, cost_us, self._room_us)
            counts[some] = wanted[some]
        elif not state.forecast.timed and "flops" not in self._problems[0].variables:
            count = np.clip(share * open_.sum() / 20, 2, 2 * _PILOT_PROBLEMS)  # nothing else tells the sizes
            counts[self._shuffled[(unfinished & ~self._held)[self._shuffled]][: int(count)]] = 1
        return counts

    def _initial_problems(self) -> tuple[Indices, Indices]:
        """The test problems, and the problems to time in full for the first training. Both are random."""
        whole_us = self._state.spent_us + self._scale * self._rest_us
        shuffled = self._shuffled[self._served[self._shuffled].sum(axis=1) > 1]
        held, others = shuffled[self._held[shuffled]], shuffled[~self._held[shuffled]]
        test_problems = _prefix(held, whole_us, _TEST_SHARE * self._budget_us)[:_MOST_TESTS]
        if len(test_problems) < _FEWEST_TESTS:
            test_problems = _prefix(held, whole_us, _LARGEST_TEST_SHARE * self._budget_us)[:_FEWEST_TESTS]
        initial = _prefix(others, whole_us, _INITIAL_SHARE * self._budget_us)
        if not len(initial):
            initial = _prefix(others, whole_us, _LARGEST_TEST_SHARE * self._budget_us)[:1]
        return test_problems, initial

    def _busiest_problems(self) -> Indices:
        """The served problems on which knowing the best instance saves the most for what it costs to learn."""
        if (traffic := self._traffic) is None:
            return self._shuffled[:0]
        whole_us = self._state.spent_us + self._scale * self._rest_us
        busy = np.flatnonzero((traffic >= _BUSY) & (traffic * whole_us.sum() >= 2 * whole_us))
        order = busy[np.argsort(whole_us[busy] / traffic[busy], kind="stable")]
        return _prefix(order, whole_us, _BUSIEST_SHARE * self._budget_us)

    def _training_set(self) -> Dataset | None:
        try:
            data = from_rows([(self._collector.revision, self._state.rows)])
        except InputError:  # nothing has run yet
            return None
        data = data.cases(~splits.holdout(data, splits.HOLDOUT) & (data.sizes > 1))
        if len(data.case) > _MOST_ROWS:
            half = max(2, _MOST_ROWS // len(data) // 2)
            data = data.thinned(half, half, self._random)
        return data if len(data) else None

    def _chosen(self, open_: Mask, allowance_us: float) -> tuple[Indices, Indices]:
        state, pool = self._state, np.flatnonzero(~self._held & self._served.any(axis=1))
        if not open_.any():
            return pool[:0], pool[:0]
        if (pairs := self._served[pool].sum()) > _MOST_SCORED:
            pool = self._random.permutation(pool[open_[pool].any(axis=1)])
            pool = np.sort(pool[: math.ceil(len(pool) * _MOST_SCORED / pairs)])
        best_us, mean_us = self._scale * state.forecast.best_us, self._scale * state.forecast.pair_us
        if (data := self._training_set()) is None:
            untimed = self._random_pairs(open_, pool)
            launches_us = mean_us[untimed.problem]
        else:
            self._surrogate = self._surrogate or Surrogate(data, self._problems, self._served, self._seed)
            self._surrogate.learn(data)
            untimed = self._surrogate.untimed(pool, state.tried | self._asked, state.time_us)
            launches_us = best_us[untimed.problem] * self._cost_by_gap(untimed.gap)
            if len(data) < _FEWEST_PROBLEMS:  # what it takes for contenders may be many times slower
                launches_us = np.maximum(launches_us, mean_us[untimed.problem])
        if self._traffic is not None:  # the root, since a timing also teaches the model about other problems
            untimed = replace(
                untimed, improvement=untimed.improvement * self._traffic[untimed.problem] ** 0.5
            )
        pair_us, visit_us = state.cost_model.pairs(launches_us), state.cost_model.visits(mean_us)
        rows = state.tried.sum(axis=0)
        chosen = choose(untimed, pair_us, visit_us, allowance_us / self._correction, rows, self._random)
        self._last_forecast = launches_us[chosen], mean_us[np.unique(untimed.problem[chosen])]
        return untimed.problem[chosen], untimed.instance[chosen]

    def _random_pairs(self, open_: Mask, pool: Indices) -> UntimedPairs:
        """With nothing to learn from: a few pairs of each problem, at random."""
        row, instance = np.nonzero(open_[pool])
        improvement = self._random.random(len(row)) * self._random.random(len(pool))[row] ** 0.1
        return UntimedPairs(pool[row], instance, np.zeros(len(row)), improvement, np.zeros(len(row), bool))

    def _cost_by_gap(self, gap: Floats) -> Floats:
        """A pair's launches in units of its problem's best time. Slow pairs take longer, but get fewer samples."""
        rows = self._state.rows
        times, owner = rows["time_us"].fill_null(np.inf).to_numpy(), numbered(rows["problem"])[1]
        best, ran = np.full(owner.max() + 1, np.inf), np.isfinite(times)
        np.minimum.at(best, owner, times)
        bins = np.searchsorted(_GAP_EDGES, np.log(times[ran] / best[owner[ran]]))
        ratio, size = cost.launch_us(rows)[ran] / best[owner[ran]], len(_GAP_EDGES) + 1
        price = (np.bincount(bins, ratio, size) + np.median(ratio)) / (np.bincount(bins, minlength=size) + 1)
        return np.asarray(price)[np.searchsorted(_GAP_EDGES, gap)]

    def _report(self) -> Report:
        serving, tried = self._served.any(axis=1), (self._served & self._state.tried).any(axis=1)
        complete = serving & ~(self._served & ~self._state.tried).any(axis=1)
        return Report(
            budget_s=self._budget_us / 1e6,
            spent_s=self._spent_us / 1e6,
            exhaustive_s=self._exhaustive_us / 1e6,
            share=self._spent_us / self._exhaustive_us if self._exhaustive_us else 0.0,
            estimated=self._replay is None and bool((serving & ~complete).any()),
            counts="launches" if self._state.cost_model is cost.LAUNCHES_ONLY else "card time",
            test_problems=int((complete & self._held & (self._served.sum(axis=1) > 1)).sum()),
            complete=int(complete.sum()),
            partial=int((tried & ~complete).sum()),
            untimed=int((serving & ~tried).sum()),
            steps=self._steps,
        )
