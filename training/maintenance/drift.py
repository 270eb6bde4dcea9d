"""Which served shapes the promoted model may be picking badly for. Nothing is timed to tell."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from kernelrank.core.expr.program import Floats
from kernelrank.core.records.catalog import Catalog
from kernelrank.core.records.problem import Problem
from kernelrank.models.model import Model
from kernelrank.training.data import splits
from kernelrank.training.data.dataset import Dataset, Mask
from kernelrank.training.evaluation.metrics import TAIL
from kernelrank.training.registry.gate import outside_range

THRESHOLD = 0.1  # of the served time

_FAR = 0.99  # the quantile of the training problems' distances to their own nearest neighbours
_DOMINANT = 0.1  # of the served time, in one shape
_GROWTH = 4  # of a shape's share since a round took it up, after which it is taken up again
_BUSY = 0.01


@dataclass(frozen=True)
class Drift:
    """`share` of the served time has drifted, mostly for `reason`. A round would take up the `open` shapes."""

    share: float
    reason: str
    open: dict[Problem, float]


def _points(problems: Sequence[Problem], names: Sequence[str]) -> Floats:
    values = [[p.variables.get(name) for name in names] for p in problems]
    return np.arcsinh([[v if isinstance(v, int | float) else 0.0 for v in row] for row in values])


def _far(model: Model, trained: Sequence[Problem], problems: Sequence[Problem]) -> Mask:
    """A range for each variable says nothing of their combinations, so distances in log space do."""
    names = [name for name, (low, high) in model.ranges.items() if low < high]
    if len(trained) < 2 or not names:
        return np.zeros(len(problems), bool)
    tree = KDTree(known := _points(trained, names))
    usual = np.quantile(tree.query(known[:2000], 2)[0][:, 1], _FAR)
    return np.asarray(tree.query(_points(problems, names))[0] > usual)


def has_new_instances(model: Model, catalog: Catalog) -> bool:
    """Whether the catalog has an instance that was added or rebuilt since the model was trained."""
    known = {instance.label: instance.digest for instance in model.catalog.instances}
    return any(
        it.digest and (it.label not in known or known[it.label] not in ("", it.digest))
        for it in catalog.instances
    )


def measure(
    shares: Mapping[Problem, float],
    model: Model | None,
    catalog: Catalog,
    data: Dataset | None,
    taken_up: Mapping[str, float],
    live_regret: Mapping[Problem, float],
) -> Drift:
    """`data` has the timings that are at hand, and `taken_up` each shape's share when a round last took it up."""
    problems, share = list(shares), np.array([*shares.values()])
    earlier = np.array([taken_up.get(problem.key, -1.0) for problem in problems])
    open_ = (earlier < 0) | ((share >= _BUSY) & (share > _GROWTH * earlier))
    if model is None:
        causes = {"shapes that no promoted model ranks": open_}
    elif has_new_instances(model, catalog):
        causes = {"shapes for which the catalog has new or rebuilt instances": open_}
    else:
        trained = list(set(data.cases(data.seen_by(model)).problems)) if data else []
        trained.sort(key=lambda problem: problem.id)
        complete = set(data.cases(data.complete).problems) if data else set()
        seen = np.array([*map(model.has_seen, problems)])
        timed = np.array([problem in complete for problem in problems])
        tested = timed & (splits.draws(problems, "holdout") < model.training.get("holdout", 0))
        unknown = open_ & ~seen & ~tested
        losing = open_ & np.array([live_regret.get(problem, 0) > TAIL for problem in problems])
        causes = {
            "shapes outside the training range": unknown & outside_range(model, problems),
            "shapes far from every training problem": unknown & _far(model, trained, problems),
            "single shapes that the model has not trained on": unknown & (share >= _DOMINANT),
            "shapes on which clients measured a faster instance than the pick": losing & ~(timed & seen),
        }
        open_ &= ~(timed & (seen | tested))
    drifted = np.any([*causes.values()], axis=0)
    return Drift(
        float(share[drifted].sum()),
        max(causes, key=lambda cause: share[causes[cause]].sum()),
        {problems[i]: float(share[i]) for i in np.argsort(-share, kind="stable") if open_[i]},
    )
