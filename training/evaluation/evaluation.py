"""How well a model ranks problems that it has not seen, beside other rankers on the same problems."""

from collections.abc import Mapping
from contextlib import suppress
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
from kernelrank.training.data.contests import contests
from kernelrank.training.data.dataset import Dataset, Mask
from kernelrank.training.data.preparation import TWIN, has_twins
from kernelrank.training.evaluation import metrics, offers
from kernelrank.training.evaluation.nearest_shape import nearest_shape

_WORST_SHOWN = 10
_FEWEST_TO_TELL = 10
_LARGE_LEAD, _SMALL_LEAD = 0.99, 1.75  # standard errors
_MOST_CONTEST_ROWS, _SAMPLE = 2_000_000, 200


@dataclass(frozen=True, eq=False)
class Comparison:
    """A model's test cases, and each ranker's score for their rows. The model's is `model`.

    `unseen` has, for each ranker, the cases that it did not train on. `test` is `timed` with a failed row wherever
    a model offers an instance that cannot run, and `missing` counts the model's picks that have no row.
    In a comparison `of_winners`, which `winners` is, regret is 0 where a ranker picks the winner and 1 elsewhere.
    """

    model: Model
    data: Dataset
    test: Dataset
    scores: dict[str, Floats]
    unseen: dict[str, Mask]
    left_out: Mapping[str, int]
    ids: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    timed: Dataset | None = None
    missing: Mapping[str, int] = field(default_factory=dict)
    winners: "Comparison | None" = None
    of_winners: bool = False

    def regret(self, name: str = "model") -> Floats:
        """On the cases that `name` did not train on."""
        return self.test.regret(self.scores[name])[self.unseen[name]]

    @property
    def beats_fixed_order(self) -> bool:
        """The fixed order is told which instances serve, so here the model is too.

        Where a few test problems show no clear difference, the training problems decide.
        """
        ours = self.regret("with_candidates" if "with_candidates" in self.scores else "model")
        theirs = self.regret("fixed_order")
        if len(ours) >= _FEWEST_TO_TELL or (len(ours) > 2 and beats(theirs, ours)):
            return beats(ours, theirs)
        if self.of_winners and len(ours) > 2 and ours.mean() >= theirs.mean() > 0:
            return False  # trees can always repeat a few winners that they were shown
        return fits_better_than_fixed_order(self.model, self.data)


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
    return ", ".join(f"{left_out[key]:,} {text}" for key, text in words.items() if left_out.get(key))


def _simple_scores(
    test: Dataset, earlier: Dataset | None, tuned: list[Dataset]
) -> tuple[dict[str, Floats], list[str]]:
    """The two rankers that need no model. Without the training problems they learn from the test problems."""
    notes = []
    if not earlier:
        notes.append("the fixed order was chosen on the test problems themselves, which favours it")
    if not (tuned := [part for part in tuned if len(part)]):
        notes.append("the nearest tuned shape was taken from the other test problems")
    fixed = metrics.fixed_order(earlier or test)
    return {
        "fixed_order": fixed[test.instance],
        "nearest_shape": nearest_shape(tuned or [test], test, fixed),
    }, notes


def _compare_winners(
    model: Model, data: Dataset, others: Mapping[str, Model], tuned: list[Dataset]
) -> Comparison | None:
    """On the winners that neither the model nor, if some are left, any of the `others` trained on."""
    if data.winners is None or (seen := data.winners.seen_by(model)).all():
        return None
    winners, fresh, compared = data.winners, ~seen, {"model": model}
    for name, other in others.items():
        if (left := fresh & ~winners.seen_by(other)).any():
            fresh, compared[name] = left, other
    most = max(_SAMPLE, _MOST_CONTEST_ROWS // len(data.catalog.instances))
    test = contests(winners.cases(splits.sample(winners, most, "test", fresh) & fresh), data.catalog)
    rules = model.with_catalog(data.catalog).catalog
    earlier = (
        contests(winners.cases(splits.sample(winners, most, "order", seen) & seen), rules)
        if seen.any()
        else None
    )
    simple, notes = _simple_scores(test, earlier, tuned)
    served = test.served_by(rules)
    scores = {name: offers.scores(ranker, test) for name, ranker in compared.items()}
    scores |= {name: np.where(served, values, -np.inf) for name, values in simple.items()}
    unseen, ids = dict.fromkeys(scores, np.ones(len(test), bool)), {n: m.id for n, m in compared.items()}
    return Comparison(
        model, data, test, scores, unseen, {"trained_on": int(seen.sum())}, ids, notes, of_winners=True
    )


def _compared(test: Dataset, rankers: Mapping[str, Model], notes: list[str]) -> dict[str, Mask]:
    """For each ranker that did not train on all the test cases, those that it did not."""
    compared = {}
    for name, ranker in rankers.items():
        title, unseen = "the model" if name == "model" else f"the {name} model", ~test.seen_by(ranker)
        if ranker.trained_on is None:
            notes.append(
                f"the overlap with {title}'s training problems is unknown: it may have trained on these"
            )
        if not unseen.any():
            notes.append(f"{title} trained on all of these problems, so it is not compared")
            continue
        if not unseen.all():
            notes.append(
                f"{title} trained on {(~unseen).sum():,} of these problems, so it is compared on the others"
            )
        compared[name] = unseen
    if (baseline := rankers.get("baseline")) and has_twins(test.catalog):
        notes.append(
            "some instances have the same knobs, so uhd_gen's recipe "
            + (
                "was also given their identity"
                if TWIN in baseline.catalog.knob_names
                else "cannot tell them apart"
            )
        )
    return compared


def compare(
    model: Model,
    data: Dataset,
    baselines: Mapping[str, Model] | None = None,
    only: Mask | None = None,
    policy: Policy | None = None,
    learned: Dataset | None = None,
) -> Comparison:
    """Score `model`, the simple rankers and `baselines` on the unseen, fully timed cases among `only`.

    If there are none, the comparison is of winners. `learned` has the model's training problems, if `data` lacks them.
    """
    if model.catalog.op != data.catalog.op:
        raise InputError(
            f"the model ranks {model.catalog.op} and the revision holds {data.catalog.op}: name another"
        )
    seen, only = data.seen_by(model), np.ones(len(data), bool) if only is None else only
    source = learned if learned is not None else data
    tuned = [part.cases(part.seen_by(model)) for part in (source, source.winners) if part]
    others = {name: other for name, other in (baselines or {}).items() if name != "baseline"}
    winners = _compare_winners(model, data, others, tuned)
    left_out, tested = _left_out(data, seen, only), only & ~seen & data.testable
    if not tested.any():
        if winners:
            return winners
        left_out["trained_on"] += len(data.winners or ())
        raise NoTestProblems(
            f"no unseen problem is left to test on ({describe_left_out(left_out)}): "
            "time other problems in full, or train with --holdout above 0"
        )

    timed, rankers = data.cases(tested), {"model": model, **(baselines or {})}
    simple, notes = _simple_scores(timed, data.cases(seen & data.testable), tuned)
    notes += filter(None, (resolve(device, model.devices)[2] for device in timed.devices))
    unseen = _compared(timed, rankers, notes)
    # Our own models are judged by what `sort` would answer. The baselines are told which instances have a row.
    alone = [n for n in unseen if n not in ("baseline", "shipped") and offers.decides_alone(rankers[n], data)]
    test, untimed = offers.with_offered(timed, data, [rankers[name] for name in alone])
    has_row = offers.among(test, timed)

    def among_rows(values: Floats) -> Floats:
        spread = np.full(len(test.case), -np.inf)
        spread[has_row] = values
        return spread

    def scored(name: str, bans: Policy | None = None) -> Floats:
        ranker = rankers[name]
        return offers.scores(ranker, test, bans) if name in alone else among_rows(timed.scores(ranker, bans))

    scores = {name: scored(name) for name in unseen} | {name: among_rows(s) for name, s in simple.items()}
    if policy is not None:
        scores["with_policy"] = scored("model", policy)
    if "model" in alone:
        told = among_rows(timed.scores(model))
        if (test.regret(told) != test.regret(scores["model"])).any():
            scores["with_candidates"] = told
    picks = test.picks(scores["model"])
    refused = int((~has_row[picks] | np.isneginf(scores["model"][picks])).sum())
    unseen = dict.fromkeys(scores, np.ones(len(test), bool)) | unseen
    ids = {name: ranker.id for name, ranker in rankers.items() if name != "model" and name in scores}
    missing = {"cannot_run": refused, "untimed": untimed if "model" in alone else 0}
    return Comparison(model, data, test, scores, unseen, left_out, ids, notes, timed, missing, winners)


def beats(ours: Floats, theirs: Floats) -> bool:
    """Whether the losses `ours` are lower beyond chance. A lead of a quarter needs less proof than a small one."""
    lead = theirs - ours
    errors = _LARGE_LEAD if lead.mean() >= theirs.mean() / 4 else _SMALL_LEAD
    return bool(lead.mean() > 1e-9 + (errors * lead.std(ddof=1) / np.sqrt(len(lead)) if len(lead) > 1 else 0))


def fits_better_than_fixed_order(model: Model, data: Dataset) -> bool:
    """On a sample of the problems of `data`, training problems included, for want of a test set."""
    some = data.cases(splits.sample(data, _SAMPLE, "fit", data.sizes > 1))
    if data.winners:
        winners = data.winners.cases(splits.sample(data.winners, _SAMPLE, "fit"))
        some = some.followed_by(contests(winners, model.with_catalog(data.catalog).catalog))
    if not some:
        return False
    return beats(some.regret(some.scores(model)), some.regret(metrics.fixed_order(some)[some.instance]))


def beats_fixed_order(model: Model, data: Dataset | None = None, only: Mask | None = None) -> bool | None:
    """On the unseen problems of `data`, or else as training recorded it. None if neither can say."""
    with suppress(NoTestProblems):
        if data is not None:
            return compare(model, data, only=only).beats_fixed_order
    recorded: bool | None = model.evaluation.get("beats_fixed_order", model.training.get("beats_fixed_order"))
    return recorded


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


def _agreement(comparison: Comparison) -> dict[str, Any]:
    """How often each ranker's first pick is the recorded winner, and how often its first k hold it."""

    def figures(name: str) -> dict[str, Any]:
        agrees, top_k = 1 - comparison.regret(name), metrics.top_k(comparison.test, comparison.scores[name])
        shares = {k: 1 - missed for k, missed in top_k.items()}
        return {"mean": float(agrees.mean()), "interval": metrics.interval(agrees), "top_k": shares}

    beside = {name: figures(name) for name in comparison.scores if name != "model"}
    return {"problems": len(comparison.test), **figures("model"), "beside": beside}


def results(comparison: Comparison, workload: Mapping[Problem, int] | None = None) -> dict[str, Any]:
    """What `evaluate --json` prints. `workload` gives the calls of each problem, or each counts once."""
    winners = comparison if comparison.of_winners else comparison.winners
    common = {
        "agreement": winners and _agreement(winners),
        "beats_fixed_order": comparison.beats_fixed_order,
        "left_out": dict(comparison.left_out),
        "rows": dict(comparison.data.counts.get("rows", {})),
        "revisions": list(comparison.data.revisions),
        "notes": list(comparison.notes),
    }
    if comparison.of_winners:
        return {"problems": len(comparison.test), "regret": None, "beside": {}, **common}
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
        "picks_without_a_row": dict(comparison.missing),
        **common,
        "notes": notes,
    }


def headline(result: Mapping[str, Any]) -> dict[str, float]:
    """A few of `results`, flat, for tools that put runs side by side."""
    figures = {
        f"regret_{name}": result["regret"][name] for name in ("mean", "p95", "max") if result["regret"]
    }
    figures |= {"agreement": result["agreement"]["mean"]} if result.get("agreement") else {}
    figures |= {f"{name}_regret_mean": other["regret"]["mean"] for name, other in result["beside"].items()}
    return {"problems": result["problems"], **figures}


def evaluate(
    model: Model, data: Dataset, baselines: Mapping[str, Model] | None = None, only: Mask | None = None
) -> dict[str, Any]:
    return results(compare(model, data, baselines, only))
