"""Statistics of regret. Each takes one value for each case."""

from typing import Any

import numpy as np

from kernelrank.core.program import Floats
from kernelrank.training.dataset import Dataset

_RESAMPLES = 2000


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
        merit = np.where(uses > 0, (np.bincount(instance, speed, count) + prior) / (uses + 1), -1)
        chosen = merit.argmax()
        scores[chosen] = count - place
        still = ~np.isin(case, case[instance == chosen], kind="table")
        case, instance, speed = case[still], instance[still], speed[still]
    overall = np.bincount(data.instance, data.speed, count) / (
        np.bincount(data.instance, minlength=count) + 1
    )
    return np.where(scores > 0, scores, overall - 1)
