"""A tree ranker's order, from its UHD and `model.bin` alone, as hipDNN computes it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernelrank.core.expr.expressions import DEVICE, Expr, evaluate, literal, substitute
from kernelrank.core.expr.operators import Value
from kernelrank.core.expr.program import Floats, Indices, Program
from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.records.problem import Problem, Scalar
from kernelrank.core.records.trees import Ensemble
from kernelrank.hipdnn.descriptors.uhd import Uhd
from kernelrank.hipdnn.graphs.graph import problem_variables
from kernelrank.hipdnn.rankers.gbdt import Gbdt
from kernelrank.hipdnn.timings.outcomes import DEVICE_FIELDS

Mask = NDArray[np.bool_]

LARGEST_RAW = 700  # a little further from 0, the exponential is infinite or 0

# hipDNN binds every device name, to 0 where it does not know the value.
_DEVICE_VALUES: dict[str, Expr] = {
    DEVICE + name: {"value_or_default": [f"${DEVICE}{name.replace('multi_processor', 'cu')}", 0]}
    for name in (*DEVICE_FIELDS, "peak_memory_bandwidth", "multi_processor_count")
}
_INVERSES = {
    "identity": lambda raw: raw,
    "log": np.exp,
    "log1p": np.expm1,
    "sqrt": lambda raw: np.where(raw < 0, np.nan, raw * raw),
    "exp": np.log,
}


class Scores(NamedTuple):
    """For each row. A higher `tier` ranks first, and within one the better `raw`; the rest is declared order.

    `result` is the score that hipDNN reports, or NaN where it reports none.
    `fell_back` marks the rows of problems with a null feature, which hipDNN gives declared order.
    """

    tier: Indices
    raw: Floats
    result: Floats
    fell_back: Mask


def reach(trees: Ensemble) -> float:
    """No raw score is further from 0 than this."""
    leaves = np.where(trees.feature >= 0, 0, np.abs(trees.value))
    return abs(trees.base) + (float(np.maximum.reduceat(leaves, trees.roots).sum()) if len(leaves) else 0)


def runtime_values(problem: Problem, device: DeviceInfo) -> dict[str, Value]:
    """All that hipDNN binds, but for the kernel."""
    stated = {name: evaluate(expr, device.variables) for name, expr in _DEVICE_VALUES.items()}
    return {**problem_variables(problem), **stated}


@dataclass(frozen=True, eq=False)
class Scorer:
    uhd: Uhd
    model: Gbdt

    @cached_property
    def features(self) -> list[Expr]:
        """The signature with its vocabularies written out. Text without a code stays text, which is null."""
        features = []
        for entry in self.uhd.signature:
            codes = self.uhd.encoding.get(entry, {}) if isinstance(entry, str) else {}
            branches = [
                part for text, code in codes.items() for part in ({"==": [entry, literal(text)]}, code)
            ]
            features.append({"if": [*branches, entry]} if codes else substitute(entry, _DEVICE_VALUES))
        return features

    @cached_property
    def _program(self) -> Program:
        return Program(self.features)

    @property
    def is_plain(self) -> bool:
        """Whether each score is the exponential of one sum of trees, whatever the other candidates."""
        staged = self.model.groups or self.model.early_exit
        return (
            not staged
            and self.sign == 1
            and self.uhd.transform == "log"
            and reach(self.model.trees) <= LARGEST_RAW
        )

    @property
    def sign(self) -> int:
        return 1 if self.uhd.objective == "max" else -1

    def rows(
        self,
        problems: Sequence[Problem],
        knobs: Sequence[Mapping[str, Scalar]],
        problem_index: Indices,
        instance_index: Indices,
        device: DeviceInfo,
    ) -> Floats:
        values = [{**problem_variables(problem), **device.variables} for problem in problems]
        return self._program.run(values, knobs, problem_index, instance_index)

    def scores(self, rows: Floats, problem: Indices, tie_rank: Indices) -> Scores:
        """`rows` must hold all the candidates of each `problem`, since they are scored against each other."""
        fell_back = np.isin(problem, problem[np.isnan(rows).any(axis=1)])
        raw, tier = np.zeros(len(rows)), np.zeros(len(rows), dtype=np.intp)
        alive = np.flatnonzero(~fell_back)
        for stage, (trees, keep) in enumerate(self.model.early_exit, 1):
            raw[alive], tier[alive] = _first(self.model.trees, trees).predict(rows[alive]), stage
            alive = _best(alive, problem, keep, -self.sign * raw, tie_rank)
        raw[alive] = self.model.trees.predict(rows[alive])
        if self.model.groups:
            alive = self._second_layer(rows, problem, raw, alive)
        result = np.full(len(rows), np.nan)
        result[alive] = self._result(raw[alive])
        tier[alive] = np.where(np.isnan(result[alive]), 0, len(self.model.early_exit) + 1)
        return Scores(tier, np.where(tier > 0, raw, 0), result, fell_back)

    def _result(self, raw: Floats) -> Floats:
        with np.errstate(all="ignore"):
            result = _INVERSES[self.uhd.transform](raw)  # type: ignore[operator]
        physical = self.uhd.metric or self.uhd.transform in ("log", "log1p", "sqrt")
        return np.where(np.isfinite(result) & ((result > 0) | (not physical)), result, np.nan)

    def _second_layer(self, rows: Floats, problem: Indices, raw: Floats, alive: Indices) -> Indices:
        """Rescore, in `raw`, the group that wins each problem's first layer, and return its rows."""
        value = rows[:, self.model.group_feature]
        leaders = _best(alive[~np.isnan(self._result(raw[alive]))], problem, 1, -self.sign * raw, value)
        chosen = np.full(problem.max(initial=0) + 1, np.nan)
        chosen[problem[leaders]] = value[leaders]
        inside = np.flatnonzero(value == chosen[problem])
        for group, trees in self.model.groups.items():
            if len(trees.roots):  # otherwise the first layer's scores stand
                members = inside[value[inside] == group]
                raw[members] = trees.predict(rows[members])
        return inside


def _first(trees: Ensemble, count: int) -> Ensemble:
    return replace(trees, roots=trees.roots[:count], base=0.0)


def _best(alive: Indices, problem: Indices, keep: int, cost: Floats, tie: Floats | Indices) -> Indices:
    """The `keep` rows of least cost of each problem, among `alive`."""
    order = alive[np.lexsort((tie[alive], cost[alive], problem[alive]))]
    place = np.arange(len(order)) - np.searchsorted(problem[order], problem[order])
    return order[place < keep]
