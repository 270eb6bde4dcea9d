"""The promotion gate: whether a model is worse than the one that it would replace, beyond chance.

Both models pick on the same problems, so every test is on their paired differences.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.special import stdtrit

from kernelrank.core.expr.program import Floats
from kernelrank.core.records.problem import Problem
from kernelrank.core.terminal import printable, table
from kernelrank.models.model import Model
from kernelrank.models.ranking import range_notice
from kernelrank.training.data.dataset import Dataset, Mask
from kernelrank.training.evaluation import metrics, offers, text
from kernelrank.training.evaluation.evaluation import NoTestProblems, beats_fixed_order, compare

# `python benchmarks/gate.py` shows how often these refuse a better model and pass a worse one.
# The confidences are one-sided. That for means is low, since a worse model costs more than a delayed one.
_SURE, _VERY_SURE = 0.85, 0.975
_LARGE_LOSS = 0.03  # of mean regret, which is refused even where the problems are too few to be sure of it
_P95_ALLOWANCE = 0.005
_WORST_ALLOWANCE = 2.0  # the worst misses of two equally good models often differ by less
_EARLIER_ALLOWANCE = 0.002
_TRAINED_ALLOWANCE = 0.01  # a model of more kinds of problem fits its training problems less closely
_TRAFFIC_ALLOWANCE = 0.005  # about the noise of a timing
_TRAFFIC_GAIN = 0.02  # of all served time, which one bad test problem must not hold up
_FEW_EARLIER = 20


@dataclass(frozen=True)
class Traffic:
    """`time` is what each served problem cost in all, in any unit. `new` ones were timed for the new model."""

    time: Mapping[Problem, float] = field(default_factory=dict)
    new: Collection[Problem] = ()

    @classmethod
    def of(cls, launches: Mapping[Problem, int], data: Dataset) -> "Traffic":
        """An untimed problem is taken to last as long as the median of the timed ones."""
        best_us = dict(zip(data.problems, data.best_us.tolist(), strict=True))
        usual_us = float(np.median(data.best_us)) if best_us else 1.0  # winners have no times
        return cls({problem: count * best_us.get(problem, usual_us) for problem, count in launches.items()})


def _beyond_chance(loss: Floats, confidence: float) -> bool:
    """A one-sided t test that the mean of `loss` is above 0."""
    if (count := len(loss)) < 2:
        return False
    return bool(loss.mean() > stdtrit(count - 1, confidence) * loss.std(ddof=1) / np.sqrt(count) + 1e-12)


def _slowdown(regret: float) -> str:
    return "a failed pick" if regret == 1 else f"{1 / (1 - regret):.2f} times the best time"


def objections(ours: Floats, theirs: Floats, only_if_sure: bool = False) -> list[str]:
    """Why regrets `ours` may not replace `theirs`, which are for the same problems.

    `only_if_sure` leaves out the large losses that one or two problems can cause, except for failed picks.
    """
    found, loss = [], ours - theirs
    if _beyond_chance(loss, _SURE) or (loss.mean() > _LARGE_LOSS and not only_if_sure):
        low, high = metrics.interval(loss)
        found.append(
            f"its mean regret is worse, {ours.mean():.4f} against {theirs.mean():.4f} "
            f"(95% interval of the difference {low:+.4f} to {high:+.4f})"
        )
    our_p95, their_p95 = np.quantile([ours, theirs], 0.95, axis=1)
    tail = np.quantile([ours, theirs], 0.95)
    excess = (ours - tail).clip(0) - (theirs - tail).clip(0)
    if our_p95 > their_p95 + _P95_ALLOWANCE and _beyond_chance(excess, _VERY_SURE):
        found.append(f"its tail is worse, with a p95 regret of {our_p95:.4f} against {their_p95:.4f}")
    if (1 - ours.max()) * _WORST_ALLOWANCE < 1 - theirs.max() and not only_if_sure:
        found.append(f"its worst miss is worse, {_slowdown(ours.max())} against {_slowdown(theirs.max())}")
    elif (our_failures := (ours == 1).sum()) > (their_failures := (theirs == 1).sum()):
        found.append(f"it picks a failing instance more often, {our_failures} times against {their_failures}")
    return found


def outside_range(model: Model, problems: Sequence[Problem]) -> Mask:
    ranges = [(name, low, high) for name, (low, high) in model.ranges.items()]
    return np.array([range_notice(p, ranges, model.choices) is not None for p in problems], dtype=bool)


def _regrets(data: Dataset, *models: Model) -> list[Floats]:
    return [data.regret(offers.scores(model, data)) for model in models]


def _earlier(model: Model, current: Model, data: Dataset, new: Collection[Problem]) -> dict[str, Any] | None:
    """Both models on the kind of problem that `current` was made for, where gains elsewhere could hide a loss."""
    inside = data.testable & ~outside_range(current, data.problems) & ~data.among(p.id for p in new)
    ours_saw, they_saw = data.seen_by(model), data.seen_by(current)
    unseen, trained = inside & ~ours_saw & ~they_saw, inside & ours_saw & they_saw
    on_trained = bool(unseen.sum() < min(_FEW_EARLIER, trained.sum()))
    if not (chosen := trained if on_trained else unseen).any():
        return None
    ours, theirs = _regrets(data.cases(chosen), model, current)
    loss = ours - theirs - (_TRAINED_ALLOWANCE if on_trained else _EARLIER_ALLOWANCE)
    return {
        "problems": len(ours),
        "trained_on": on_trained,
        "regret": float(ours.mean()),
        "current_regret": float(theirs.mean()),
        "worse": bool(_beyond_chance(loss, _SURE) or loss.mean() > _LARGE_LOSS),
    }


def _weighted(
    model: Model, current: Model, data: Dataset, time: Mapping[Problem, float]
) -> dict[str, Any] | None:
    """Regret weighted by served time. Training problems count too, since those very problems are served."""
    weights = np.array([time.get(problem, 0.0) for problem in data.problems]) * data.testable
    if not weights.any():
        return None
    ours, theirs = _regrets(data.cases(weights > 0), model, current)
    weights, covered = (
        weights[weights > 0] / weights.sum(),
        min(1.0, float(weights.sum()) / sum(time.values())),
    )
    loss = float(weights @ (ours - theirs))
    return {
        "problems": len(ours),
        "share": covered,
        "regret": float(weights @ ours),
        "current_regret": float(weights @ theirs),
        "better": covered * loss < -_TRAFFIC_GAIN,
        # The loss on the timed problems is known. For the rest of the traffic they are only a sample.
        "worse": covered * loss > _TRAFFIC_ALLOWANCE
        or (loss > _TRAFFIC_ALLOWANCE and _beyond_chance(weights * (ours - theirs), _SURE)),
    }


def _on_unseen(model: Model, current: Model | None, data: Dataset, only: Mask, gains: bool) -> dict[str, Any]:
    """Both models on the problems that neither trained on. With no `current`, the best fixed order stands in."""
    fresh = ~data.seen_by(current) if current else True
    comparison = compare(model, data, {"current": current} if current else {}, only & fresh)
    if current and "current" not in comparison.scores:
        raise NoTestProblems("the current model trained on all of the winners")
    ours, theirs = comparison.regret(), comparison.regret("current" if current else "fixed_order")
    found = objections(ours, theirs, gains) if current and not comparison.of_winners else []
    if current and comparison.of_winners and _beyond_chance(ours - theirs, _SURE):
        found = [
            f"it misses the winner more often, on {ours.mean():.1%} of the shapes against {theirs.mean():.1%}"
        ]
    notes = [
        note for note in comparison.notes if "nearest" not in note and not (current and "fixed order" in note)
    ]
    if current and not found and ours.mean() > theirs.mean():
        notes.append(f"it does worse on average, but on {len(ours):,} problems that may be chance")
    if comparison.of_winners:
        agreement = {"agreement": 1 - float(ours.mean()), "current_agreement": 1 - float(theirs.mean())}
        return {"problems": len(ours), **agreement, "objections": found, "notes": notes}
    return {
        "problems": len(ours),
        "regret": metrics.summary(ours),
        "current_regret": metrics.summary(theirs),
        "objections": found,
        "notes": notes,
    }


def gate(
    model: Model,
    current: Model | None,
    data: Dataset,
    only: Mask | None = None,
    traffic: Traffic | None = None,
) -> dict[str, Any]:
    """Both models on unseen problems, on earlier problems and on the served ones."""
    only, traffic = np.ones(len(data), bool) if only is None else only, traffic or Traffic()
    earlier = served = None
    if current and (timed := data.cases(only)):
        earlier, served = (
            _earlier(model, current, timed, traffic.new),
            _weighted(model, current, timed, traffic.time),
        )
    outcome: dict[str, Any] = {
        "current": current and current.id,
        "problems": 0,
        "objections": [],
        "notes": [],
    }
    try:
        outcome |= _on_unseen(model, current, data, only, bool(served and served["better"]))
    except NoTestProblems:
        if current is None or current.id == model.id or served:
            outcome["notes"].append("no unseen problem is here, so its regret on new shapes was not checked")
        else:
            outcome["objections"].append(
                "every fully timed problem here was trained on by one of the two, so nothing can compare them"
            )
    for where, part in (
        ("in the current model's training range", None if outcome["objections"] else earlier),
        ("that were served, weighted by their time", served),
    ):
        if part and part["worse"]:
            outcome["objections"].append(
                f"it is worse on the {part['problems']:,} problems {where}, "
                f"with a regret of {part['regret']:.4f} against {part['current_regret']:.4f}"
            )
    if not outcome["objections"] and not (current and current.id == model.id):
        outcome["objections"] += ["it is no better than one fixed order of the instances"] * (
            beats_fixed_order(model, data, only) is False
        )
    if current and traffic.time and not served:
        outcome["notes"].append(
            "none of the served problems is timed in full, so the traffic was not weighed"
        )
    return outcome | {"earlier": earlier, "served": served}


def describe(name: str, outcome: Mapping[str, Any]) -> str:
    lines = [f"{name}: compared on {outcome['problems']:,} unseen problems" if outcome["problems"] else name]
    other = f"{outcome['against']} {outcome['current']}" if outcome["current"] else text.TITLES["fixed_order"]
    if "regret" in outcome:
        ours, theirs = text.regret_cells(outcome["regret"]), text.regret_cells(outcome["current_regret"])
        lines.append(
            table([["regret", *text.REGRET_HEADINGS], [text.TITLES["model"], *ours], [other, *theirs]])
        )
    elif "agreement" in outcome:
        lines.append(
            f"it picks the winner on {outcome['agreement']:.1%}, and the {other} on {outcome['current_agreement']:.1%}"
        )
    for key, title in ("earlier", "earlier problems"), ("served", "served problems, weighted by their time"):
        if part := outcome.get(key):
            lines.append(
                f"regret on {part['problems']:,} {title}: {part['regret']:.4f}, "
                f"against {part['current_regret']:.4f} for the {outcome['against']} model"
            )
    return "\n".join([*lines, *(f"note: {printable(note)}" for note in outcome["notes"])])
