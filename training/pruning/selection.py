"""The smallest catalog within a limit on its loss, measured on problems that did not choose it.

A problem's loss is 1 - its best time / its best time among the instances kept.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from kernelrank.core.errors import InputError
from kernelrank.core.expr.program import Floats, Indices
from kernelrank.core.progress import Progress
from kernelrank.training.data import splits
from kernelrank.training.data.dataset import Mask, Singles
from kernelrank.training.pruning.constraints import kinds, matching, units
from kernelrank.training.pruning.search import Constraints, SubsetsBySize
from kernelrank.training.pruning.speeds import Speeds

FOLDS = 5

_CURVE_POINTS = 300
_ROUNDING = 1e-6  # speeds are in single precision


@dataclass(frozen=True)
class Requirements:
    """`names` gives the user's own label for an instance. `size` overrides the limits `mean` and `worst`."""

    mean: float = 0.003
    worst: float = 1.0
    size: int | None = None
    keep: Sequence[str] = ()
    keep_each: Sequence[str] = ()
    drop_untimed: bool = False
    names: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Pruning:
    """`kept` marks instances. `held_out` has each test problem's loss in the fold that left it out.

    `curve` has the held-out figures by `size`. `untimed` instances were kept because nothing is known of them.
    """

    kept: Mask
    held_out: Floats
    curve: dict[str, list[float]]
    untimed: int = 0


def figures(loss: Floats | Singles) -> dict[str, Any]:
    median, p90 = np.quantile(loss, [0.5, 0.9]).tolist()
    return {
        "problems": len(loss),
        "mean": float(loss.mean(dtype=np.float64)),
        "median": median,
        "p90": p90,
        "worst": float(loss.max()),
        "uncovered": int((loss == 1).sum()),
    }


def losses(speeds: Speeds, kept: Mask) -> Floats:
    """For each problem. It is 1 where no instance is left."""
    return 1 - np.asarray(speeds.speed.max(axis=0, where=kept[:, None], initial=0), dtype=np.float64)


def _by_unit(speed: Singles, unit: Indices) -> Singles:
    if np.array_equal(unit, np.arange(len(unit))):
        return speed
    merged = np.zeros((unit.max() + 1, speed.shape[1]), np.float32)
    for row, number in zip(speed, unit, strict=True):
        np.maximum(merged[number], row, out=merged[number])
    return merged


def _constraints(speeds: Speeds, requirements: Requirements, unit: Indices) -> tuple[Constraints, int]:
    size = np.bincount(unit)
    # An instance that never ran may be the only one for shapes that were not collected.
    untimed = (np.bincount(unit, speeds.timed) == 0) & (not requirements.drop_untimed)
    forced = np.bincount(unit, matching(speeds.catalog, requirements.keep, requirements.names)) > 0
    groups = kinds(speeds.catalog, requirements.keep_each)
    needs = np.zeros((len(size), len(groups)), bool)
    for column, members in enumerate(groups):
        needs[unit[members], column] = True
    return Constraints(size, forced | untimed, needs, requirements.worst), int(size[untimed & ~forced].sum())


def _folds(speeds: Speeds) -> Indices:
    """Each test problem's fold, the same on every device, and -1 for the partly timed."""
    draws = splits.draws(speeds.problems, "prune")
    distinct, place = np.unique(draws[speeds.complete], return_inverse=True)
    if len(distinct) < 2:
        raise InputError(
            f"pruning is measured on fully timed problems, and there are {len(distinct)}: collect more in full"
        )
    fold = np.full(len(draws), -1)
    fold[speeds.complete] = place % FOLDS
    return fold


def prune(speeds: Speeds, requirements: Requirements) -> Pruning:
    """Cross-validation finds how many instances the limits need, and all the problems then choose which."""
    unit = units(speeds.catalog, requirements.names)
    speed, (constraints, untimed), fold = (
        _by_unit(speeds.speed, unit),
        _constraints(speeds, requirements, unit),
        _folds(speeds),
    )
    test_fold = fold[speeds.complete]
    held_out = np.empty((len(unit) + 1, len(test_fold)), np.float32)
    with Progress("pruning", fold.max() + 2, "folds") as bar:
        for number in range(fold.max() + 1):
            seen, unseen = (np.compress(side, speed, axis=1) for side in (fold != number, fold == number))
            # The final list serves every known problem, so a fold knows what serves the others, but not how fast.
            subsets = SubsetsBySize(
                seen, replace(constraints, needs=np.hstack([constraints.needs, unseen > 0]))
            )
            held_out[:, test_fold == number] = subsets.losses(unseen)
            bar.advance()
        subsets = SubsetsBySize(speed, constraints)
    if requirements.size is not None and requirements.size < subsets.fewest:
        raise InputError(
            f"it takes {subsets.fewest} instances to serve every problem and keep what must stay: raise --size"
        )

    def kept_at(size: int) -> Mask:
        return np.isin(unit, subsets.units(size))

    def within(loss: Floats | Singles, errors: int) -> bool:
        mean = loss.mean(dtype=np.float64) + errors * loss.std(dtype=np.float64) / np.sqrt(len(loss))
        return bool(mean <= requirements.mean + _ROUNDING and loss.max() <= requirements.worst + _ROUNDING)

    if requirements.size is not None:
        size = min(requirements.size, len(unit))
    else:
        # A standard error is to spare, or new problems would exceed the limit half of the time. The whole
        # catalog loses nothing, so some size is always within it.
        size = next(
            size
            for size in range(subsets.fewest, len(unit) + 1)
            if within(held_out[size], 1) and within(losses(speeds, kept_at(size))[speeds.complete], 0)
        )
    shown = np.unique([size, *np.rint(np.geomspace(subsets.fewest, len(unit), _CURVE_POINTS)).astype(int)])
    points = [figures(held_out[at]) for at in shown]
    curve = {name: [point[name] for point in points] for name in ("mean", "median", "p90", "worst")}
    return Pruning(
        kept_at(size), held_out[size].astype(np.float64), {"size": shown.tolist(), **curve}, untimed
    )


def reasons(speeds: Speeds, kept: Mask) -> dict[str, str]:
    """Why each of the other instances can go, by label."""
    best_kept, labels, result = 1 - losses(speeds, kept), speeds.catalog.labels, {}
    for index in np.flatnonzero(~kept):
        speed = speeds.speed[index]
        ran = speed > 0
        lead = 1 - best_kept[ran] / speed[ran]
        if not speeds.timed[index]:
            reason = "it was never timed"
        elif not ran.any():
            reason = "it failed on every problem"
        elif ahead := int((lead > _ROUNDING).sum()):
            reason = f"it beats the kept instances on {ahead:,} of {ran.sum():,} problems, by {lead.max():.1%} at most"
        else:
            reason = f"a kept instance is at least as fast on all {ran.sum():,} of its problems"
        result[labels[index]] = reason
    return result
