"""How well a model ranks problems that it has not seen, beside other rankers on the same problems."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kernelrank.core.errors import InputError
from kernelrank.core.expr.program import Floats
from kernelrank.core.records.problem import Problem
from kernelrank.models.model import Model
from kernelrank.models.policy import Policy
from kernelrank.models.targets import resolve
from kernelrank.training.data import splits
from kernelrank.training.data.dataset import Dataset, Mask
from kernelrank.training.evaluation import metrics

_WORST_SHOWN = 10


@dataclass(frozen=True, eq=False)
class Comparison:
    """A model's test cases, and each ranker's score for their rows. The model's is `model`.

    `unseen` has, for each ranker, the cases that it did not train on.
    """

    model: Model
    data: Dataset
    test: Dataset
    scores: dict[str, Floats]
    unseen: dict[str, Mask]
    left_out: Mapping[str, int]
    ids: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def regret(self, name: str = "model") -> Floats:
        """On the cases that `name` did not train on."""
        return self.test.regret(self.scores[name])[self.unseen[name]]


class NoTestProblems(InputError):
    """No test problem is left."""


def _left_out(data: Dataset, seen: Mask, only: Mask) -> dict[str, int]:
    open_ = only & ~seen
    return {
        "trained_on": int((only & seen).sum()),
        "not_selected": int((~only).sum()),
        "partial": int((open_ & ~data.complete).sum()),
        "one_candidate": int((open_ & data.complete & (data.sizes == 1)).sum()),
        "all_failed": int(data.counts.get("all_failed", 0)),
    }


def describe_left_out(left_out: Mapping[str, int]) -> str:
    words = {
        "trained_on": "trained on",
        "not_selected": "not selected",
        "partial": "partly timed",
        "one_candidate": "with one candidate",
        "all_failed": "on which everything failed",
    }
    return ", ".join(f"{left_out[key]:,} {text}" for key, text in words.items() if left_out[key])


def compare(
    model: Model,
    data: Dataset,
    baselines: Mapping[str, Model] | None = None,
    only: Mask | None = None,
    policy: Policy | None = None,
) -> Comparison:
    """Score `model`, the best fixed order and `baselines` on the unseen, fully timed cases among `only`."""
    if model.catalog.op != data.catalog.op:
        raise InputError(
            f"the model ranks {model.catalog.op} and the revision holds {data.catalog.op}: name another"
        )
    seen, only = data.seen_by(model), np.ones(len(data), bool) if only is None else only
    left_out, tested = _left_out(data, seen, only), only & ~seen & data.testable
    if not tested.any():
        raise NoTestProblems(
            f"no unseen problem is left to test on ({describe_left_out(left_out)}): "
            "time other problems in full, or train with --holdout above 0"
        )
    test, notes = data.cases(tested), []
    everywhere = np.ones(len(test), bool)
    if not (earlier := seen & data.testable).any():
        notes.append("the fixed order was chosen on these very problems, which flatters it")
    fixed = metrics.fixed_order(data.cases(earlier) if earlier.any() else test)
    scores = {"model": test.scores(model), "fixed_order": fixed[test.instance]}
    if policy is not None:
        scores["with_policy"] = test.scores(model, policy)
    comparison = Comparison(
        model, data, test, scores, dict.fromkeys(scores, everywhere), left_out, notes=notes
    )
    notes += filter(None, (resolve(device, model.devices)[2] for device in test.devices))
    for name, ranker in {"model": model, **(baselines or {})}.items():
        title = "the model" if name == "model" else f"the {name} model"
        if ranker.trained_on is None:
            notes.append(f"the overlap with {title}'s training problems is unknown: it may have seen these")
        if name == "model":
            continue
        unseen = ~test.seen_by(ranker)
        if not unseen.any():
            notes.append(f"{title} trained on all of these problems, so it is not compared")
            continue
        if not unseen.all():
            notes.append(f"{title} trained on {(~unseen).sum():,} of these, so it is compared on the others")
        scores[name], comparison.unseen[name], comparison.ids[name] = test.scores(ranker), unseen, ranker.id
    return comparison


def _figures(test: Dataset, scores: Floats, workload: Mapping[Problem, int] | None) -> dict[str, Any]:
    regret = test.regret(scores)
    calls = np.array([1 if workload is None else workload.get(p, 0) for p in test.problems], dtype=np.float64)
    return {
        "problems": len(test),
        "regret": metrics.summary(regret),
        "above_5_percent": float((regret > metrics.TAIL).mean()),
        "within_1_percent": float((regret <= metrics.NEAR).mean()),
        "failed_picks": int((regret == 1).sum()),
        "top_k": metrics.top_k(test, scores),
        "workload_regret": metrics.workload_regret(test, scores, calls),
        "regimes": {
            name: {"problems": int(kind.sum()), "mean": float(regret[kind].mean())}
            for name, kind in metrics.regimes(test).items()
        },
    }


def _calibration(model: Model, test: Dataset, scores: Floats) -> dict[str, float] | None:
    picks = test.picks(scores)
    measured = test.variable("flops") / test.time_us[picks] / 1e6
    if not model.calibrated or not (ran := measured > 0).any():
        return None
    predicted = np.exp(np.minimum(scores[picks], 700)) if model.transform == "log" else scores[picks]
    error = np.abs(predicted[ran] / measured[ran] - 1)
    return {"median_error": float(np.median(error)), "p95_error": float(np.quantile(error, 0.95))}


def _shortlist(model: Model, test: Dataset, scores: Floats) -> dict[str, float] | None:
    if (gap := model.shortlist_gap) is None:
        return None
    return {
        "coverage": float((metrics.needed_gap(test, scores) <= gap).mean()),
        "mean_length": float((metrics.gaps(test, scores) <= gap).sum() / len(test)),
    }


def _worst(test: Dataset, scores: Floats) -> list[dict[str, Any]]:
    regret, picks, best = test.regret(scores), test.picks(scores), test.picks(test.speed)
    places, labels = test.places(scores), test.catalog.labels
    return [
        {
            "problem": test.problems[case].to_json(),
            "regret": float(regret[case]),
            "picked": labels[test.instance[picks[case]]],
            "picked_us": float(test.time_us[picks[case]]) if regret[case] < 1 else None,
            "best": labels[test.instance[best[case]]],
            "best_us": float(test.best_us[case]),
            "best_ranked": int(places[best[case]]) + 1,
        }
        for case in np.argsort(-regret, kind="stable")[:_WORST_SHOWN]
        if regret[case] > 0
    ]


def results(comparison: Comparison, workload: Mapping[Problem, int] | None = None) -> dict[str, Any]:
    """What `evaluate --json` prints. `workload` gives the calls of each problem, or each counts once."""
    model, test, scores = comparison.model, comparison.test, comparison.scores["model"]
    regret, beside, notes = test.regret(scores), {}, list(comparison.notes)
    for name, theirs in comparison.scores.items():
        if name != "model":
            unseen = comparison.unseen[name]
            lead = comparison.regret(name) - regret[unseen]
            beside[name] = _figures(test.cases(unseen), theirs[unseen[test.case]], workload) | {
                "id": comparison.ids.get(name),
                "behind": {"mean": float(lead.mean()), "interval": metrics.interval(lead)},
            }
    if workload is not None:
        found = sum(problem in workload for problem in set(test.problems))
        notes.append(f"{found:,} of the workload's {len(workload):,} problems are among the test problems")
    if (region := model.training.get("holdout_region")) and (
        inside := splits.region(test, region, False)
    ).any():
        notes.append(
            f"in the held-out region {region}: mean regret {regret[inside].mean():.4f} on {inside.sum():,} problems"
        )
    return _figures(test, scores, workload) | {
        "beside": beside,
        "noise_floor": metrics.noise_floor(comparison.data),
        "calibration": _calibration(model, test, scores),
        "shortlist": _shortlist(model, test, scores),
        "worst": _worst(test, scores),
        "left_out": dict(comparison.left_out),
        "rows": dict(test.counts.get("rows", {})),
        "revisions": list(test.revisions),
        "notes": notes,
    }


def headline(result: Mapping[str, Any]) -> dict[str, float]:
    """A few of `results`, flat, for tools that put runs side by side."""
    figures = {f"regret_{name}": result["regret"][name] for name in ("mean", "p95", "max")}
    figures |= {f"{name}_regret_mean": other["regret"]["mean"] for name, other in result["beside"].items()}
    return {"problems": result["problems"], **figures}


def evaluate(
    model: Model, data: Dataset, baselines: Mapping[str, Model] | None = None, only: Mask | None = None
) -> dict[str, Any]:
    return results(compare(model, data, baselines, only))
