"""Load a descriptor tree as hipDNN would, and score sample problems from its files alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kernelrank.core.errors import InputError, brief
from kernelrank.core.expr.program import Indices
from kernelrank.core.records.problem import Problem
from kernelrank.hipdnn.descriptors.catalog import labelled
from kernelrank.hipdnn.descriptors.dvc import require_pulled
from kernelrank.hipdnn.descriptors.engine import DEFAULT_ARCH, Engine, Kernel, choose_slot, load_slots
from kernelrank.hipdnn.descriptors.tree import RANKER_ROLE, Tree
from kernelrank.hipdnn.descriptors.uhd import TFLOPS
from kernelrank.hipdnn.graphs.graph import as_ranked
from kernelrank.hipdnn.rankers.provenance import rankers_estimated
from kernelrank.hipdnn.rankers.runtime import (
    ESTIMATOR_ROLE,
    TIME,
    Cause,
    Fault,
    Ranker,
    decide,
    is_generic,
    knobs_read,
    load_rankers,
)
from kernelrank.hipdnn.rankers.samples import sample_problems
from kernelrank.hipdnn.rankers.scoring import runtime_values
from kernelrank.hipdnn.rankers.shipped import ShippedModel, as_model
from kernelrank.hipdnn.shipping import loader, oracle
from kernelrank.hipdnn.shipping.oracle import Semantics
from kernelrank.hipdnn.timings.binding import baked_values, could_serve

_ORACLE_ROWS = 2000
_MOST_SAMPLES = 64


class Pairs(NamedTuple):
    problems: Sequence[Problem]
    problem_index: Indices
    instance_index: Indices


@dataclass
class Decision:
    """Which ranker decides for one architecture and metric. `picks` has each sample, its pick and any score."""

    arch: str
    metric: str
    ranker: Ranker | None
    why: str
    model: ShippedModel | None = None
    pairs: Pairs | None = None
    picks: list[tuple[Problem, str, float | None]] = field(default_factory=list)
    second_opinion: str = ""
    faults: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Check:
    engine: Engine
    rankers: Sequence[Ranker]
    decisions: Sequence[Decision]
    estimators: Sequence[Ranker]
    semantics: Semantics
    refusals: Sequence[str]

    @property
    def faults(self) -> list[str]:
        """Empty if the engine and its models load, a trained model decides, and it scores every sample."""
        models = [*self.rankers, *(found for found in self.estimators if found.metric is not None)]
        faults = [
            *self.refusals,
            *(f"hipDNN disables {r}: {fault.text}" for r in models for fault in r.faults),
        ]
        faults += [fault for decision in self.decisions for fault in decision.faults]
        has_choice = not self.engine.slot or (self.engine.knobs and len(self.engine.selectable()) > 1)
        if has_choice and not any(
            v.ranker and v.ranker.uhd and v.ranker.uhd.signature for v in self.decisions
        ):
            faults.append(f"no trained model decides for {self.engine}: ship one")
        return faults


def check(engine: Engine, problems: Sequence[Problem] = (), semantics: Semantics | None = None) -> Check:
    """Without `problems`, samples are made up, among them one for each geometry that a kernel bakes."""
    semantics = semantics or oracle.semantics()
    rankers = load_rankers(engine, semantics.revision)
    keys = {
        *engine.arches,
        *(r.arch for r in rankers if r.arch != DEFAULT_ARCH and engine.selectable(r.arch)),
    }
    named = sorted(key for key in keys if not is_generic(key))
    anywhere = any(not k.arches or any(map(is_generic, k.arches)) for k in engine.selectable())
    decisions = []
    for metric in (
        [""] if engine.slot else [TFLOPS, *[TIME] * any(ranker.metric == TIME for ranker in rankers)]
    ):
        for arch in [*named, *[DEFAULT_ARCH] * anywhere]:
            decisions.append(decision := Decision(arch, metric, *decide(rankers, arch, metric)))
            if decision.ranker and decision.ranker.model and engine.selectable(arch):
                decision.model = as_model(engine, decision.ranker, arch)
                _score(decision, decision.model, labelled(engine.selectable(arch)), problems, semantics)
    refusals = [*loader.engine_faults(engine), *loader.source_faults(engine)]
    return Check(engine, rankers, decisions, load_estimators(engine, semantics), semantics, refusals)


def check_tree(
    root: Path, name: str | None, slot: str | None, problems: Sequence[Problem], semantics: Semantics
) -> list[Check]:
    """Of the engine, or if it has slots, of `slot` or else of each."""
    slots = load_slots(Tree(root), name)
    require_pulled(slots[0].ued.path.parent)
    return [check(engine, problems, semantics) for engine in ([choose_slot(slots, slot)] if slot else slots)]


def load_estimators(engine: Engine, semantics: Semantics) -> list[Ranker]:
    """The engine's `predict_engine` models. Only a build can tell whether their selector revision is its own."""
    listed = load_rankers(engine, semantics.revision, ESTIMATOR_ROLE)
    return [replace(found, faults=(*found.faults, *_estimator_faults(engine, found))) for found in listed]


def _estimator_faults(engine: Engine, estimator: Ranker) -> Iterator[Fault]:
    if (uhd := estimator.uhd) is None or not uhd.signature:
        return
    if not uhd.calibrated or knobs_read(uhd.signature):
        yield Fault(Cause.FILE, "it must be calibrated and read no kernel field: ship again")
    if not uhd.trained_against.get("selector_revision"):
        yield Fault(Cause.SELECTOR, "it names no selector revision: ship again")
    elif rankers_estimated(uhd) not in (None, engine.bindings(RANKER_ROLE)):
        yield Fault(Cause.SELECTOR, "the engine's rankers have changed since it was trained: ship again")


def _score(
    decision: Decision,
    model: ShippedModel,
    kernels: dict[str, Kernel],
    given: Sequence[Problem],
    semantics: Semantics,
) -> None:
    catalog, scorer = model.catalog, model.hipdnn
    assert scorer is not None
    problems = [form for problem in given if (form := as_ranked(problem, catalog)).op == catalog.op]
    if given and not problems:
        raise InputError(f"{decision.ranker} ranks {catalog.op}, and no problem given is one: check --shapes")
    problems = problems or list(dict.fromkeys(sample_problems(model, list(kernels.values()))))[:_MOST_SAMPLES]
    fits = [[could_serve(kernels[k], baked) for k in catalog.labels] for baked in map(baked_values, problems)]
    if not any(map(any, fits)):
        return
    decision.pairs = pairs = Pairs(problems, *np.nonzero(np.array(fits)))
    rows, tie_rank = model.feature_rows(*pairs), catalog.tie_rank[pairs.instance_index]
    scores = scorer.scores(rows, pairs.problem_index, tie_rank)
    order = np.lexsort((tie_rank, -scorer.sign * scores.raw, -scores.tier, pairs.problem_index))
    for row in order[np.unique(pairs.problem_index[order], return_index=True)[1]]:
        score = None if np.isnan(scores.result[row]) else float(scores.result[row])
        decision.picks.append(
            (problems[pairs.problem_index[row]], catalog.labels[pairs.instance_index[row]], score)
        )
    if scores.fell_back.any():
        row, column = np.argwhere(np.isnan(rows))[0]
        decision.faults.append(
            f"feature {column}, {brief(scorer.uhd.signature[column], 80)}, has no value for "
            f"{catalog.labels[pairs.instance_index[row]]} on {problems[pairs.problem_index[row]]}, "
            "so hipDNN would use declared order there: train on the present catalog"
        )
    elif unscored := [problem for problem, _, score in decision.picks if score is None]:
        decision.faults.append(f"no kernel gets a usable score on {unscored[0]}: train the model again")
    elif tool := semantics.tool:
        decision.second_opinion, some = tool, slice(None, None, len(rows) // _ORACLE_ROWS + 1)
        graphs = [runtime_values(problem, model.devices[0]) for problem in problems]
        cases = list(zip(pairs.problem_index[some], pairs.instance_index[some], strict=True))
        bound = [{**graphs[problem], **model.knobs[instance]} for problem, instance in cases]
        if found := oracle.disagreement(tool, scorer.uhd, bound, rows[some], semantics):
            text, at = found
            decision.faults.append(text if at is None else f"{text}, on {problems[cases[at][0]]}")
