"""A collection within a budget: some problems in full, then rounds of training and of timing what it doubts."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kernelrank.collector import cost
from kernelrank.collector.collect import Collector, Request
from kernelrank.collector.replay import Replay
from kernelrank.core.errors import InputError
from kernelrank.core.expr.program import Floats, Indices
from kernelrank.core.records.problem import Problem
from kernelrank.core.store.columns import numbered
from kernelrank.training.budget.choosing import Adviser, Offers, choose
from kernelrank.training.budget.holdings import Holdings
from kernelrank.training.data import splits
from kernelrank.training.data.dataset import Dataset, Mask
from kernelrank.training.data.loading import from_rows

log = logging.getLogger(__name__)

# Shares of the budget.
_JUDGES = 0.12
_JUDGES_AT_MOST = 0.35  # if the usual share pays for fewer than _FEWEST_JUDGES
_SEEDS = 0.1
_MILESTONES = (0.33, 0.47, 0.63, 0.81)  # short rounds first, while the networks know least
_SPENT = 0.98  # a real device cannot be stopped at the exact amount, so this counts as all

_FEWEST_JUDGES, _MOST_JUDGES = 5, 500
_PILOT_PROBLEMS = 12
_MOST_STEPS = 14
_MOST_OFFERS = 1_000_000  # pairs scored in a round. A larger collection scores other problems each round
_FEWEST_LESSONS, _MOST_LESSONS = 5, 400_000  # problems, and rows
_GAP_EDGES = np.log([1.1, 1.25, 1.5, 2, 3, 5])


@dataclass(frozen=True)
class Budget:
    """One of the two: a `share` of the exhaustive cost, which counts launches, or `seconds` of one card."""

    share: float | None = None
    seconds: float | None = None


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
    judges: int
    complete: int
    partial: int
    untimed: int
    steps: list[Step]


def _draws(problems: Sequence[Problem], purpose: str) -> Floats:
    return np.array([splits.draw(p, purpose) for p in problems])


def _prefix(order: Indices, cost_us: Floats, allowance_us: float) -> Indices:
    """The first of `order` that fit, so a random order gives a random set. Only giants are passed over."""
    order = order[cost_us[order] <= allowance_us]
    return order[np.cumsum(cost_us[order]) <= allowance_us]


class Rounds:
    """Judges come from the problems that `train` holds out, and nothing else is timed there.

    So no problem that the chooser picked can judge the model, and no purchase is wasted on one it never sees.
    """

    def __init__(
        self, collector: Collector, problems: Sequence[Problem], budget: Budget, seed: int = 0
    ) -> None:
        self._collector, self._budget, self._seed = collector, budget, seed
        self._problems = sorted(problems, key=lambda problem: problem.id)
        self._replay = collector.site if isinstance(collector.site, Replay) else None
        self._catalog = collector.revision.catalog
        self._held = _draws(self._problems, "holdout") < splits.HOLDOUT
        self._turn = np.argsort(_draws(self._problems, f"budget {seed}"))
        self._random = np.random.default_rng(seed)
        self._adviser: Adviser | None = None
        self._steps: list[Step] = []
        self._basket = np.zeros(0), np.zeros(0)  # the last round's forecast launches, by pair and by problem
        self._markup = 1.0  # what that round cost, over what today's tariff makes of its forecast

    def run(self) -> Report:
        self._collector.check(dict.fromkeys(self._problems))
        self._collector.open()
        self._read()
        self._served = self._find_served()
        self._asked = np.zeros_like(self._served)  # a pair that the runner skips is not asked for again
        self._reckon()
        if self._spent_us >= _SPENT * self._budget_us > 0 and not self._covers_all():
            log.info("earlier runs on these shapes have spent this budget: raise it to time more")
        for _ in range(_MOST_STEPS):
            if self._spent_us >= _SPENT * self._budget_us and not self._covers_all():
                break
            if not self._step():
                break
        report = self._report()
        if not report.judges and report.untimed + report.partial:
            log.warning("no held-out problem is timed in full, so `train` cannot judge: add shapes or budget")
        return report

    @property
    def bought(self) -> Request:
        """The pairs that have been asked for, in this run or before it."""
        labels = np.array(self._catalog.labels, dtype=object)
        asked = self._has.tried | (self._asked & self._has.listed)
        return {p: labels[row].tolist() for p, row in zip(self._problems, asked, strict=True) if row.any()}

    def _read(self) -> None:
        clocked = self._budget.seconds is not None and self._replay is None
        self._has = Holdings(self._collector.store, self._collector.revision, self._problems, clocked)
        self._spent_us = float(self._has.spent_us.sum())

    def _find_served(self) -> Mask:
        if self._replay:
            return self._replay.serves(self._problems)
        if self._catalog.checked:
            return self._catalog.serves(self._problems)
        has = self._has
        unknown = (has.candidates == 0) | (has.listed.sum(axis=1) < has.candidates)
        if unknown.any():
            log.info("asking the runner which instances serve %d problems", unknown.sum())
            with self._collector.giving_each_shape(0.0):
                self._time({self._problems[i]: None for i in np.flatnonzero(unknown)})
        return self._has.listed

    def _reckon(self) -> None:
        self._rest_us = self._has.rest_us(self._served)
        self._exhaustive_us = self._spent_us + float(self._rest_us.sum())
        self._scale = 1.0
        if self._replay:
            total_us = self._replay.price(dict.fromkeys(self._problems))[1]
            if self._budget.share is not None and not self._has.forecast.timed:
                self._scale = total_us / self._exhaustive_us
            self._exhaustive_us = total_us
        seconds, share = self._budget.seconds, self._budget.share
        self._budget_us = 1e6 * seconds if seconds is not None else (share or 0) * self._exhaustive_us

    def _covers_all(self) -> bool:
        if self._budget.share is not None:
            return self._budget.share >= 1
        known = self._has.forecast.timed >= min(_PILOT_PROBLEMS, len(self._problems) // 2 + 1)
        return known and self._budget_us >= self._spent_us + 1.1 * self._rest_us.sum()

    def _time(self, request: Request) -> None:
        collector = self._collector
        cost.record_round(collector.store, collector.revision.id, collector.settings.run)
        collector(request)
        self._read()

    def _step(self) -> bool:
        """Whether it timed anything."""
        open_ = self._served & ~self._has.tried & ~self._asked
        if not open_.any():
            return False
        purpose, problem, instance = self._plan(open_)
        if not len(problem):
            return False
        self._asked[problem, instance] = True
        request: dict[Problem, list[str]] = {}
        for p, i in zip(problem.tolist(), instance.tolist(), strict=True):
            request.setdefault(self._problems[p], []).append(self._catalog.labels[i])
        if self._replay and (self._budget.share or 0) < 1:
            self._replay.limit_us = self._budget_us - self._spent_us
        tried, spent_us = int(self._has.tried.sum()), self._spent_us
        self._time(request)
        self._reckon()
        step = Step(purpose, int(self._has.tried.sum()) - tried, (self._spent_us - spent_us) / 1e6)
        if purpose == "chosen pairs" and step.spent_s:
            tariff = self._has.tariff
            expected_us = tariff.pairs(self._basket[0]).sum() + tariff.visits(self._basket[1]).sum()
            self._markup = float(np.clip(1e6 * step.spent_s / expected_us, 0.5, 3))
        self._steps += [step] * bool(step.pairs)
        done = self._spent_us / self._budget_us if self._budget_us else 1
        log.info(
            "%s: timed %s pairs, and %.0f%% of the budget is spent", purpose, f"{step.pairs:,}", 100 * done
        )
        return step.pairs > 0

    def _plan(self, open_: Mask) -> tuple[str, Indices, Indices]:
        unfinished = np.asarray(open_.any(axis=1))

        def in_full(purpose: str, problems: Indices) -> tuple[str, Indices, Indices]:
            row, instance = np.nonzero(open_[problems])
            return purpose, problems[row], instance

        if self._covers_all():
            return in_full("all the rest", self._turn)
        if not self._has.forecast.timed and "flops" not in self._problems[0].variables:
            # Nothing tells a dear problem from a cheap one, and one timed in full might take the whole budget.
            count = np.clip(self._budget_us / self._exhaustive_us * open_.sum() / 20, 2, 2 * _PILOT_PROBLEMS)
            some = self._turn[(unfinished & ~self._held)[self._turn]][: int(count)]
            if len(some):
                return (
                    "single pairs, for the prices",
                    some,
                    (open_[some] * self._random.random(open_[some].shape)).argmax(axis=1),
                )
        left_us, rest_us = self._budget_us - self._spent_us, self._scale * self._rest_us
        judges, seeds = self._openers(open_)
        opening = np.concatenate([seeds, judges])
        opening = opening[unfinished[opening]]
        if self._has.forecast.timed < _PILOT_PROBLEMS and len(opening):
            # The prices are still guesses, so only a part of the money is risked on them.
            stake_us = left_us / (4 if self._has.forecast.timed else 16)
            pilot = _prefix(opening, rest_us, stake_us)[:_PILOT_PROBLEMS]
            opening = pilot if len(pilot) else opening[:1]
            return in_full("first problems in full", opening)
        opening = _prefix(opening, rest_us, left_us)
        # Prices move a little with every round. One more judge is not worth a round of its own.
        if (
            len(opening)
            and not self._adviser
            and not any(s.purpose == "problems in full" for s in self._steps)
        ):
            return in_full("problems in full", opening)
        done = self._spent_us / self._budget_us
        last = 1.0 if self._replay else (1 + _SPENT) / 2
        # A small budget's next round may not pay for a single pair, where all that is left does.
        for aim in dict.fromkeys([next((m for m in _MILESTONES if m > done + 0.05), last), last]):
            problem, instance = self._chosen(
                open_ & ~self._held[:, None], aim * self._budget_us - self._spent_us
            )
            if len(problem):
                return "chosen pairs", problem, instance
        return in_full("more judges", _prefix(self._turn[unfinished[self._turn]], rest_us, left_us))

    def _openers(self, open_: Mask) -> tuple[Indices, Indices]:
        """The judges, and the problems to time in full for the first training. Both are random."""
        whole_us = self._has.spent_us + self._scale * self._rest_us
        turn = self._turn[self._served[self._turn].sum(axis=1) > 1]
        held, others = turn[self._held[turn]], turn[~self._held[turn]]
        judges = _prefix(held, whole_us, _JUDGES * self._budget_us)[:_MOST_JUDGES]
        if len(judges) < _FEWEST_JUDGES:
            judges = _prefix(held, whole_us, _JUDGES_AT_MOST * self._budget_us)[:_FEWEST_JUDGES]
        seeds = _prefix(others, whole_us, _SEEDS * self._budget_us)
        if not len(seeds):
            seeds = _prefix(others, whole_us, _JUDGES_AT_MOST * self._budget_us)[:1]
        return judges, seeds

    def _lessons(self) -> Dataset | None:
        try:
            data = from_rows([(self._collector.revision, self._has.rows)])
        except InputError:  # nothing has run yet
            return None
        data = data.cases(~splits.holdout(data, splits.HOLDOUT) & (data.sizes > 1))
        if len(data.case) > _MOST_LESSONS:
            half = max(2, _MOST_LESSONS // len(data) // 2)
            data = data.thinned(half, half, self._random)
        return data if len(data) else None

    def _chosen(self, open_: Mask, allowance_us: float) -> tuple[Indices, Indices]:
        has, pool = self._has, np.flatnonzero(~self._held & self._served.any(axis=1))
        if not open_.any():
            return pool[:0], pool[:0]
        if (pairs := self._served[pool].sum()) > _MOST_OFFERS:
            pool = self._random.permutation(pool[open_[pool].any(axis=1)])
            pool = np.sort(pool[: math.ceil(len(pool) * _MOST_OFFERS / pairs)])
        best_us, mean_us = self._scale * has.forecast.best_us, self._scale * has.forecast.pair_us
        if (data := self._lessons()) is None:
            offers = self._blind_offers(open_, pool)
            launches_us = mean_us[offers.problem]
        else:
            self._adviser = self._adviser or Adviser(data, self._problems, self._served, self._seed)
            self._adviser.learn(data)
            offers = self._adviser.offers(pool, has.tried | self._asked, has.time_us)
            launches_us = best_us[offers.problem] * self._price_by_gap(offers.gap)
            if len(data) < _FEWEST_LESSONS:  # what it takes for contenders may be many times slower
                launches_us = np.maximum(launches_us, mean_us[offers.problem])
        pair_us, visit_us = has.tariff.pairs(launches_us), has.tariff.visits(mean_us)
        rows = has.tried.sum(axis=0)
        bought = choose(offers, pair_us, visit_us, allowance_us / self._markup, rows, self._random)
        self._basket = launches_us[bought], mean_us[np.unique(offers.problem[bought])]
        return offers.problem[bought], offers.instance[bought]

    def _blind_offers(self, open_: Mask, pool: Indices) -> Offers:
        """With nothing to learn from: a few pairs of each problem, at random."""
        row, instance = np.nonzero(open_[pool])
        merit = self._random.random(len(row)) * self._random.random(len(pool))[row] ** 0.1
        return Offers(pool[row], instance, np.zeros(len(row)), merit, np.zeros(len(row), bool))

    def _price_by_gap(self, gap: Floats) -> Floats:
        """A pair's launches in units of its problem's best time. Slow pairs take longer, but get fewer samples."""
        rows = self._has.rows
        times, owner = rows["time_us"].fill_null(np.inf).to_numpy(), numbered(rows["problem"])[1]
        best, ran = np.full(owner.max() + 1, np.inf), np.isfinite(times)
        np.minimum.at(best, owner, times)
        bins = np.searchsorted(_GAP_EDGES, np.log(times[ran] / best[owner[ran]]))
        ratio, size = cost.launch_us(rows)[ran] / best[owner[ran]], len(_GAP_EDGES) + 1
        price = (np.bincount(bins, ratio, size) + np.median(ratio)) / (np.bincount(bins, minlength=size) + 1)
        return np.asarray(price)[np.searchsorted(_GAP_EDGES, gap)]

    def _report(self) -> Report:
        serving, tried = self._served.any(axis=1), (self._served & self._has.tried).any(axis=1)
        complete = serving & ~(self._served & ~self._has.tried).any(axis=1)
        return Report(
            budget_s=self._budget_us / 1e6,
            spent_s=self._spent_us / 1e6,
            exhaustive_s=self._exhaustive_us / 1e6,
            share=self._spent_us / self._exhaustive_us if self._exhaustive_us else 0.0,
            estimated=self._replay is None and bool((serving & ~complete).any()),
            counts="launches" if self._has.tariff is cost.LAUNCHES_ONLY else "card time",
            judges=int((complete & self._held & (self._served.sum(axis=1) > 1)).sum()),
            complete=int(complete.sum()),
            partial=int((tried & ~complete).sum()),
            untimed=int((serving & ~tried).sum()),
            steps=self._steps,
        )
