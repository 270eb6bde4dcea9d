"""Further fits for the report: what more problems would buy, and what happens outside the training range."""

import logging
from typing import Any

import numpy as np

from kernelrank.core.progress import Progress
from kernelrank.core.store.store import Store
from kernelrank.training.data import splits
from kernelrank.training.data.dataset import Dataset
from kernelrank.training.evaluation import baselines, metrics
from kernelrank.training.evaluation.evaluation import Comparison
from kernelrank.training.ranker.fit import fit

_MOST_CASES = 4000
_FEWEST_CASES = 8

log = logging.getLogger(__name__)


def learning_curve(learned: Dataset, test: Dataset) -> list[dict[str, Any]]:
    """The regret on `test` of quick fits to nested samples of `learned`."""
    most = min(len(learned), _MOST_CASES)
    counts = [most // 3**power for power in (3, 2, 1, 0) if most // 3**power >= _FEWEST_CASES]
    points = []
    with Progress("learning curve", sum(counts), "problems") as bar:
        for count in counts:
            some = learned.cases(splits.sample(learned, count, "curve"))
            regret = test.regret(test.scores(fit(some, quick=True)))
            points.append({"problems": len(some), **metrics.summary(regret)})
            bar.advance(count)
    return points


def _size(data: Dataset) -> tuple[str, np.typing.NDArray[np.float64]] | None:
    """The FLOP count, or else the number that takes the most values."""
    columns = {name: data.variable(name) for name in data.problems[0].variables}
    whole = {name: values for name, values in columns.items() if not np.isnan(values).any()}
    name = "flops" if "flops" in whole else max(whole, key=lambda n: len(np.unique(whole[n])), default=None)
    return None if name is None else (name, whole[name])


def held_out_regions(learned: Dataset, test: Dataset) -> list[dict[str, Any]]:
    """Regret on the smallest and on the largest tenth of the problems, of a quick fit that saw neither.

    Its regret on unseen problems in between is the control.
    """
    if (size := _size(learned)) is None:
        return []
    name, values = size
    low, high = np.quantile(values, [0.1, 0.9])
    if (between := (low <= values) & (values <= high)).sum() < _FEWEST_CASES:
        return []
    model = fit(learned.cases(splits.sample(learned, _MOST_CASES, "region", between)), quick=True)
    seen = model.trained_on or frozenset()
    parts = [part.cases(part.testable & ~part.among(seen)) for part in (learned, test)]
    regret = np.concatenate([part.regret(part.scores(model)) for part in parts if len(part)])
    values = np.concatenate([part.variable(name) for part in parts])
    regions = {
        f"{name} below {low:.3g}": values < low,
        "in between (the control)": (low <= values) & (values <= high),
        f"{name} above {high:.3g}": values > high,
    }
    return [
        {"region": title, "problems": int(members.sum()), **metrics.summary(regret[members])}
        for title, members in regions.items()
        if members.any()
    ]


def refits(store: Store, comparison: Comparison) -> dict[str, list[dict[str, Any]]]:
    """Both studies under their keys in a report, if the store still has the model's training timings."""
    if not (test := comparison.timed):
        return {}
    if not (learned := baselines.training_data(store, comparison.model, comparison.data)):
        log.warning(
            "no learning curve or held-out regions: the model's training timings are not in %s", store.root
        )
        return {}
    log.info("fitting the learning curve and the held-out regions; --no-refits skips them")
    return {
        "learning_curve": learning_curve(learned, test),
        "held_out_regions": held_out_regions(learned, test),
    }
