"""Which untimed pairs are worth their cost.

A few small networks learn from the rows so far. A pair is worth the chance that it beats its
problem's leader, times the margin, and that chance grows where the networks disagree or an instance has
rarely been timed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr
from threadpoolctl import threadpool_limits

from kernelrank.core.expr.expressions import Expr
from kernelrank.core.expr.program import Floats, Indices
from kernelrank.core.records.problem import Problem
from kernelrank.features.roles import recognise
from kernelrank.training.data.dataset import Dataset, Singles
from kernelrank.training.ranker.network import Network, Scaling
from kernelrank.training.ranker.roofline import efficiency, fit_roofline
from kernelrank.training.ranker.search import choose_features

_NETWORKS = 3
_LEAST_UNCERTAINTY = 0.06  # in log time: the error that remains where the networks agree
_DISAGREEMENT = 1.5
_NOVELTY = 0.5  # the error for an instance that was never timed. It falls with the root of its rows
# The power of cost in a pair's worth. It is below 1, since regret counts as much on expensive problems.
_COST_POWER = 0.5
_EXPLORATION = 0.1  # of each round's budget
_MOST_LISTED, _MOST_SAMPLED = 400_000, 40_000  # pairs, for the scaling of the networks' inputs


@dataclass(frozen=True, eq=False)
class UntimedPairs:
    """Untimed pairs. `gap` is how far behind its problem's leader each is expected to be, in log time.

    `improvement` is the expected improvement from timing it. `leader` marks the pair that a problem with no
    time yet must have timed too, since one time alone ranks nothing.
    """

    problem: Indices
    instance: Indices
    gap: Floats
    improvement: Floats
    leader: NDArray[np.bool_]


class Surrogate:
    """Keeps its networks from round to round, so that each round only continues their training."""

    def __init__(
        self, data: Dataset, problems: Sequence[Problem], served: NDArray[np.bool_], seed: int
    ) -> None:
        self._problems, self._served, self._like = problems, served, data
        # The first few timed problems may all agree in a value that varies among the others.
        features = choose_features(data, recognise(data.catalog), fit_roofline(data), seed, problems).features
        self._named = features
        self._features: list[Expr] = list(features.values())
        stride = served.sum() // _MOST_LISTED + 1
        case, instance = np.nonzero(served[::stride])
        some = slice(None, None, len(case) // _MOST_SAMPLED + 1)
        sample = self._pairs(problems[::stride], case[some], instance[some])
        self._scaling = Scaling(sample.matrix(self._features))
        count = len(data.catalog.instances)
        self._networks = [Network(len(features), count, [seed, i]) for i in range(_NETWORKS)]
        self._cached: tuple[Indices, Singles] | None = None

    def _pairs(self, problems: Sequence[Problem], case: Indices, instance: Indices) -> Dataset:
        ones = np.ones(len(case))
        return replace(
            self._like,
            problems=tuple(problems),
            device=np.zeros(len(problems), np.intp),
            complete=np.zeros(len(problems), bool),
            case=case,
            instance=instance,
            time_us=ones,
            fastest_us=ones,
            repeats_us=ones[:, None],
        )

    def learn(self, data: Dataset) -> None:
        inputs = self._scaling(data.matrix(self._features))
        steps = int(np.clip(len(data.case) / 40, 60, 1500))
        with threadpool_limits(1, "blas"):
            for network in self._networks:
                network.learn(data, inputs, efficiency(data, self._named), steps, lambda: True)

    def untimed(
        self, chosen: Indices, tried: NDArray[np.bool_], time_us: NDArray[np.float32]
    ) -> UntimedPairs:
        """For the `chosen` problems. `time_us` is infinite where a pair failed or was not `tried`."""
        case, instance = np.nonzero(self._served[chosen])
        pairs = self._pairs([self._problems[i] for i in chosen], case, instance)
        if self._cached is None or not np.array_equal(self._cached[0], chosen):
            self._cached = chosen, self._scaling(pairs.matrix(self._features))
        with threadpool_limits(1, "blas"):
            predictions = np.stack([network.predict(self._cached[1], instance) for network in self._networks])
        problem, score = chosen[case], predictions.mean(axis=0)
        done, measured = tried[problem, instance], -np.log(time_us[problem, instance])
        ran = np.isfinite(measured)
        counts = np.bincount(case, ran, len(chosen))
        started = counts[case] > 0
        # Scores have no level of their own. A problem's timed pairs give it one.
        level = np.bincount(case, np.where(ran, measured - score, 0), len(chosen)) / counts.clip(1)
        speed = np.where(done, measured, score + level[case])
        leaders = pairs.picks(np.where(started & ~done, -np.inf, speed))
        with np.errstate(invalid="ignore"):  # where nothing ran, and so nothing is left to choose
            gap = speed[leaders][case] - speed
        spread = (predictions - predictions[:, leaders][:, case]).std(axis=0, ddof=1)
        rows = tried.sum(axis=0)[instance]
        uncertainty = np.sqrt(
            _LEAST_UNCERTAINTY**2 + (_DISAGREEMENT * spread) ** 2 + _NOVELTY**2 / (1 + rows)
        )
        leader = np.zeros(len(case), bool)
        leader[leaders] = True
        z = -gap[~done] / uncertainty[~done]
        improvement = uncertainty[~done] * (z * ndtr(z) + np.exp(-z * z / 2) / np.sqrt(2 * np.pi))
        return UntimedPairs(problem[~done], instance[~done], gap[~done], improvement, leader[~done])


def _affordable(order: Indices, cost_us: Floats, allowance_us: float) -> Indices:
    """The first of `order` that fit. One that would take half of the allowance by itself is passed over."""
    order = order[cost_us[order] <= allowance_us / 2]
    return order[np.cumsum(cost_us[order]) <= allowance_us]


def choose(
    untimed: UntimedPairs,
    pair_us: Floats,
    visit_us: Floats,
    allowance_us: float,
    rows: Indices,
    random: np.random.Generator,
) -> Indices:
    """Which of the `untimed` to time, the most wanted first.

    `pair_us` is for each offer, `visit_us` for each problem, and `rows` counts each instance's timings.
    """
    problem, leader = untimed.problem, untimed.leader
    entry_us = visit_us + np.bincount(problem, pair_us * leader, len(visit_us))
    # A problem's entry is paid once, and about three pairs share it.
    ceiling = np.zeros(len(visit_us))
    np.maximum.at(
        ceiling, problem, ~leader * untimed.improvement / (pair_us + entry_us[problem] / 3) ** _COST_POWER
    )
    worth = np.where(
        leader, ceiling[problem], np.minimum(untimed.improvement / pair_us**_COST_POWER, ceiling[problem])
    )
    order = np.lexsort((~leader, problem, -worth))
    cost_us = pair_us.copy()
    firsts = order[np.unique(problem[order], return_index=True)[1]]
    cost_us[firsts] += visit_us[problem[firsts]]
    wanted = _affordable(order, cost_us, (1 - _EXPLORATION) * allowance_us)

    # The networks may be sure of an instance and wrong. So some pairs are drawn at random, on problems that are
    # being visited anyway, and the instances with the fewest timings are the likeliest.
    open_ = np.isin(problem, problem[wanted], kind="table")
    open_[wanted] = False
    others = np.flatnonzero(open_)
    instance = untimed.instance[others]
    chance = 1 / (np.bincount(instance, minlength=len(rows))[instance] * np.sqrt(1 + rows[instance]))
    drawn = others[np.argsort(random.exponential(size=len(others)) / chance)]
    exploring = _affordable(drawn, pair_us, allowance_us - cost_us[wanted].sum())
    return np.concatenate([wanted, exploring])
