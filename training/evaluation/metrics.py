"""Measures of a ranking, as pure functions of a dataset and a score for each of its rows."""

from dataclasses import replace
from typing import Any

import numpy as np

from kernelrank.core.expr.program import Floats, Program
from kernelrank.ops import lookup
from kernelrank.training.data.dataset import Dataset, Mask

NEAR = 0.01  # an instance within this regret of the best is as good: uhd_gen's tie, and about our noise
TAIL = 0.05
TOP_K = (1, 2, 3, 5, 10)

_RESAMPLES = 2000
_FEWEST_REPEATED = 10
_SMALL_US, _LARGE_US = 20, 200  # a launch costs a few µs, which is much of a small kernel and none of a large


def interval(values: Floats) -> list[float]:
    """The 95% bootstrap interval of the mean."""
    values, random = np.sort(values), np.random.default_rng(0)
    means = [values[random.integers(len(values), size=len(values))].mean() for _ in range(_RESAMPLES)]
    return [float(bound) for bound in np.quantile(means, [0.025, 0.975])]


def summary(regret: Floats) -> dict[str, Any]:
    return {
        "mean": float(regret.mean()),
        "p95": float(np.quantile(regret, 0.95)),
        "max": float(regret.max()),
        "interval": interval(regret),
    }


def top_k(data: Dataset, scores: Floats) -> dict[str, float]:
    """Mean regret if the first k were timed and the fastest kept."""
    places, speed = data.places(scores), np.where(np.isneginf(scores), 0, data.speed)
    return {str(k): float(1 - np.maximum.reduceat(speed * (places < k), data.starts).mean()) for k in TOP_K}


def workload_regret(data: Dataset, scores: Floats, calls: Floats) -> float | None:
    """The share of the workload's time that is lost: 1 - best time / picked time, both summed over calls.

    A pick that failed counts as the slowest instance that ran.
    """
    slowest = np.maximum.reduceat(np.where(np.isinf(data.time_us), 0, data.time_us), data.starts)
    picked = np.where(data.regret(scores) == 1, slowest, data.time_us[data.picks(scores)])
    return float(1 - (calls * data.best_us).sum() / (calls * picked).sum()) if calls.any() else None


def gaps(data: Dataset, scores: Floats) -> Floats:
    """How far each row's score is behind the pick's."""
    best = np.maximum.reduceat(scores, data.starts)
    return np.where(np.isneginf(best), 0, best)[data.case] - scores


def needed_gap(data: Dataset, scores: Floats) -> Floats:
    """For each case, the least gap whose shortlist holds an instance near the best."""
    return np.minimum.reduceat(np.where(data.speed >= 1 - NEAR, gaps(data, scores), np.inf), data.starts)


def noise_floor(data: Dataset) -> dict[str, Any] | None:
    """The regret, in one timing of each problem, of the winner of another. None without enough repeats."""
    repeated = ~np.isnan(data.repeats_us[:, 0])
    # Only a problem whose contenders were all timed twice can show how often the winner changes.
    all_repeated = np.bincount(data.case, ~repeated & (data.speed > 1 - TAIL), len(data)) == 0
    twice = data.rows(repeated & (all_repeated & (np.bincount(data.case, repeated) > 1))[data.case])
    if len(twice) < _FEWEST_REPEATED:
        return None
    first, second = twice.repeats_us.T
    regret = replace(twice, time_us=first).regret(-second) + replace(twice, time_us=second).regret(-first)
    return {"mean": float(regret.mean() / 2), "problems": len(twice)}


def regimes(data: Dataset) -> dict[str, Mask]:
    """Named kinds of case, which overlap. Those that do not occur are left out."""
    operation, cases = lookup.describe(data.catalog.op, data.catalog.operation), np.arange(len(data))
    program = Program({"!!": [operation.expression(text)]} for text in operation.regimes.values())
    holds = program.run([p.variables for p in data.problems], [{}], cases, np.zeros_like(cases)) == 1
    kinds: dict[str, Mask] = dict(zip(operation.regimes, holds.T, strict=True))
    kinds.setdefault("small", data.best_us < _SMALL_US)
    kinds.setdefault("large", data.best_us >= _LARGE_US)
    dtypes = np.array([str(problem.variables.get("dtype")) for problem in data.problems])
    for labels in (dtypes, np.array([device.name for device in data.devices])[data.device]):
        if len(names := np.unique(labels).tolist()) > 1:
            kinds |= {name: labels == name for name in names}
    return {name: members for name, members in kinds.items() if members.any()}


def fixed_order(data: Dataset) -> Floats:
    """A score for each instance of the catalog: the one list that does best on `data`.

    A library without a model launches the first instance of such a list that serves the problem. Each place
    goes to the instance with the least mean regret on the problems that no earlier one serves.
    """
    count = len(data.catalog.instances)
    scores, case, instance, speed = np.zeros(count), data.case, data.instance, data.speed
    # One more problem at average regret, so that an instance does not lead on the luck of a few.
    prior = float(speed.mean())
    for place in range(count):
        if not len(case):
            break
        uses = np.bincount(instance, minlength=count)
        mean_speed = np.where(uses > 0, (np.bincount(instance, speed, count) + prior) / (uses + 1), -1)
        chosen = mean_speed.argmax()
        scores[chosen] = count - place
        still = ~np.isin(case, case[instance == chosen], kind="table")
        case, instance, speed = case[still], instance[still], speed[still]
    overall = np.bincount(data.instance, data.speed, count) / (
        np.bincount(data.instance, minlength=count) + 1
    )
    return np.where(scores > 0, scores, overall - 1)
