"""Load a descriptor tree as hipDNN would, and score sample problems from its files alone."""

import json
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kernelrank.core.errors import InputError, brief
from kernelrank.core.expr.expressions import references
from kernelrank.core.expr.program import Floats, Indices
from kernelrank.core.records.problem import Problem
from kernelrank.hipdnn.descriptors.catalog import labelled
from kernelrank.hipdnn.descriptors.engine import DEFAULT_ARCH, Engine, Kernel
from kernelrank.hipdnn.rankers.runtime import Ranker, decide, load_rankers
from kernelrank.hipdnn.rankers.samples import sample_problems
from kernelrank.hipdnn.rankers.scoring import runtime_values
from kernelrank.hipdnn.rankers.shipped import ShippedModel, as_model
from kernelrank.hipdnn.timings.binding import baked_values, could_serve

ORACLE = "hipdnn_uhd_features"
_ORACLE_ROWS = 2000
_ORACLE_TIMEOUT_S = 120
_MOST_SAMPLES = 64


class Pairs(NamedTuple):
    problems: Sequence[Problem]
    problem_index: Indices
    instance_index: Indices


@dataclass
class Decision:
    """Which ranker decides on one architecture. `picks` has each sample, its first kernel, and any score."""

    arch: str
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

    @property
    def faults(self) -> list[str]:
        """Empty if every listed ranker loads, a trained model decides, and it scores every sample."""
        faults = [f"hipDNN disables {r}: {fault.text}" for r in self.rankers for fault in r.faults]
        faults += [fault for decision in self.decisions for fault in decision.faults]
        if not any(v.ranker and v.ranker.uhd and v.ranker.uhd.signature for v in self.decisions):
            faults.append(f"no trained model decides for {self.engine.name}: ship one")
        return faults


def check(engine: Engine, problems: Sequence[Problem] = ()) -> Check:
    """Without `problems`, samples are made up, among them one for each geometry that a kernel bakes."""
    rankers = load_rankers(engine)
    named = {
        *engine.arches,
        *(r.arch for r in rankers if r.arch != DEFAULT_ARCH and engine.selectable(r.arch)),
    }
    anywhere = any(not kernel.arches for kernel in engine.selectable())
    decisions = []
    for arch in [*sorted(named), *[DEFAULT_ARCH] * anywhere]:
        decisions.append(decision := Decision(arch, *decide(rankers, arch)))
        if decision.ranker and decision.ranker.model and engine.selectable(arch):
            decision.model = as_model(engine, decision.ranker, arch)
            _score(decision, decision.model, labelled(engine.selectable(arch)), problems)
    return Check(engine, rankers, decisions)


def _score(
    decision: Decision, model: ShippedModel, kernels: dict[str, Kernel], given: Sequence[Problem]
) -> None:
    catalog, scorer = model.catalog, model.hipdnn
    assert scorer is not None
    problems = [problem for problem in given if problem.op == catalog.op]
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
    elif oracle := shutil.which(ORACLE):
        decision.second_opinion = oracle
        decision.faults += _second_opinion(oracle, model, pairs, rows)


def _second_opinion(oracle: str, model: ShippedModel, pairs: Pairs, rows: Floats) -> list[str]:
    assert model.hipdnn is not None
    uhd, some = model.hipdnn.uhd, np.arange(len(rows))[:: len(rows) // _ORACLE_ROWS + 1]
    read = references(list(uhd.signature))
    problems = [runtime_values(problem, model.devices[0]) for problem in pairs.problems]
    bound = [
        {**problems[pairs.problem_index[row]], **model.catalog.instances[pairs.instance_index[row]].variables}
        for row in some
    ]
    request = {
        "signature": uhd.signature,
        **({"categorical_encoding": uhd.encoding} if uhd.encoding else {}),
        "rows": [{name: value for name, value in values.items() if name in read} for values in bound],
    }
    try:
        done = subprocess.run(
            [oracle],
            input=json.dumps(request),
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_ORACLE_TIMEOUT_S,
        )
        if done.returncode:
            return [f"{oracle} refuses the features: {done.stderr.strip()[-300:] or done.returncode}"]
        reply = json.loads(done.stdout)
        features_hash, values = reply["features_hash"], np.array(reply["values"], dtype=np.float64)
        differs = ~np.isclose(values.reshape(rows[some].shape), rows[some], rtol=1e-12, atol=0)
    except (OSError, subprocess.TimeoutExpired, ValueError, LookupError, TypeError) as error:
        return [f"{oracle} gave no usable answer ({error}): repair it, or take it off PATH"]
    if features_hash != uhd.descriptor.data["features_hash"]:
        return [f"{oracle} gives features_hash {features_hash}, not the UHD's, so that build would drop it"]
    if differs.any():
        row, column = np.argwhere(differs)[0]
        return [
            f"{oracle} gives {values.reshape(differs.shape)[row, column]} for feature {column} where we give "
            f"{rows[some[row], column]}, on {pairs.problems[pairs.problem_index[some[row]]]}"
        ]
    return []
