"""A trained ranker: from a problem to the catalog's instances, best first."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from kernelrank.core.catalog import Catalog
from kernelrank.core.device import DeviceInfo
from kernelrank.core.errors import InputError, brief
from kernelrank.core.expressions import Expr
from kernelrank.core.problem import Problem, parse_problem
from kernelrank.core.program import Floats, Indices, Program
from kernelrank.core.trees import Ensemble


class Ranked(NamedTuple):
    instance: str
    score: float


@dataclass(frozen=True, eq=False)
class Model:
    """`features` maps names to expressions, in the order that the trees index them.

    The score is the trees' raw sum, or its exponential if `transform` is `log`; it is TFLOPS if `calibrated`.
    `devices` are those of the training rows, and the first is assumed where a request names none.
    `trained_on` holds the id of every problem that it learned from, or is None if that is unknown.
    `ranges` gives the least and greatest training value of each numeric problem variable.
    `unmeasured` lists the instances that no training row timed.
    `shortlist_gap` is the distance in raw score from the top pick within which instances are worth timing.
    `id` is a hash of the file's content, set on saving and on loading.
    """

    catalog: Catalog
    features: Mapping[str, Expr]
    trees: Ensemble
    revisions: tuple[str, ...]
    devices: tuple[DeviceInfo, ...]
    transform: Literal["identity", "log"] = "identity"
    calibrated: bool = False
    trained_on: frozenset[str] | None = None
    ranges: Mapping[str, Sequence[float]] = field(default_factory=dict)
    unmeasured: tuple[str, ...] = ()
    shortlist_gap: float | None = None
    training: Mapping[str, Any] = field(default_factory=dict)
    evaluation: Mapping[str, Any] = field(default_factory=dict)
    id: str = ""

    @cached_property
    def _program(self) -> Program:
        return Program(self.features.values())

    def feature_rows(
        self,
        problems: Sequence[Problem],
        problem_index: Indices,
        instance_index: Indices,
        device: DeviceInfo | None = None,
    ) -> Floats:
        device_values = (device or self.devices[0]).variables
        values = [{**problem.variables, **device_values} for problem in problems]
        knobs = [instance.variables for instance in self.catalog.instances]
        return self._program.run(values, knobs, problem_index, instance_index)

    def raw_scores(
        self,
        problems: Sequence[Problem],
        problem_index: Indices,
        instance_index: Indices,
        device: DeviceInfo | None = None,
    ) -> Floats:
        """The raw score of each (problem, instance) pair. Equal scores go by the catalog's `tie_rank`."""
        return self.trees.predict(self.feature_rows(problems, problem_index, instance_index, device))

    def sort(
        self,
        problem: Mapping[str, Any] | Problem,
        candidates: Sequence[str] | None = None,
        limit: int | None = None,
    ) -> Sequence[Ranked]:
        """The instances that serve `problem`, or those among `candidates` that do, best first."""
        parsed = parse_problem(problem)
        if parsed.op != self.catalog.op:
            raise InputError(f"this model ranks {self.catalog.op}, not {brief(parsed.op)}", "op")
        served = self.catalog.serves([parsed])[0]
        if candidates is not None:
            served &= np.isin(self.catalog.labels, candidates)
        indices = np.flatnonzero(served)
        raw = self.raw_scores([parsed], np.zeros_like(indices), indices)
        order = np.lexsort((self.catalog.tie_rank[indices], -raw))[:limit]
        scores = np.exp(raw) if self.transform == "log" else raw
        return [Ranked(self.catalog.labels[indices[i]], float(scores[i])) for i in order]
