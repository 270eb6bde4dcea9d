"""Untimed problems among the timed ones, which the teacher labels as further examples for the trees.

They exist only inside a fit. No figure is ever measured on them.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from kernelrank.core.errors import InputError
from kernelrank.core.expr.program import Floats, Indices
from kernelrank.core.records.problem import Problem
from kernelrank.features.definitions import guarded
from kernelrank.models.model import Model
from kernelrank.ops.conv.problem import CONV_OPS
from kernelrank.ops.parse import parse_problem
from kernelrank.training.data.dataset import Dataset
from kernelrank.training.ranker import boosting

_FROM_OTHER = 0.6  # the chance for each extent that it comes from the other problem
_JITTERED = 0.4  # the chance that a neighbour's extents then move a little more
_REACH = 2  # no neighbour is more than this many times as large as the largest timed problem
_WIDEST_VECTOR = 8
_MOST_ROWS = 2_500_000
_UNTIMED_US = 1e12  # behind everything that ran on the parent

# For each leading dimension, the extent that it strides across: with N, with T, and which operand says so.
_ACROSS = {"lda": ("mk", 0), "ldb": ("kn", 1), "ldc": ("mm", 0), "ldd": ("mm", 0)}


def _scaled(value: int, spread: float, random: np.random.Generator) -> int:
    return max(1, round(value * 2 ** random.normal(0, spread)))


def _vector(extent: int) -> int:
    return min(extent & -extent, _WIDEST_VECTOR)


def _moved(own: int, other: int, jittered: bool, random: np.random.Generator) -> int:
    """`own`, or about `other`. The same vector widths divide it, so that the same instances serve it."""
    value, vector = own, _vector(own)
    odd = vector < _WIDEST_VECTOR
    if odd and own < 16:  # such as an image's three colours, which are a kind of problem and not a size
        return own
    if random.random() < _FROM_OTHER:
        value = other if _vector(other) == vector else vector * (max(1, round(other / vector)) | odd)
    if jittered and random.random() < 0.6:
        unit = min(value & -value, 64 if random.random() < 0.6 else _WIDEST_VECTOR)
        value = unit * (_scaled(value // unit, 0.5, random) | odd)
    return value


def _conv(fields: dict[str, Any], other: dict[str, Any], jittered: bool, random: np.random.Generator) -> None:
    fields["n"] = _scaled(other["n"], 0.6, random) if jittered else other["n"]
    if random.random() < _FROM_OTHER and len(other["input"]) == len(fields["input"]):
        fields["input"] = other["input"]
    if jittered and random.random() < 0.6:
        factor = 2 ** random.normal(0, 0.3)
        fields["input"] = [max(1, round(extent * factor)) for extent in fields["input"]]
    if (groups := fields["groups"]) > 1:
        fields["groups"] = max(
            2, _moved(groups, max(1, other["c"] * groups // fields["c"]), jittered, random)
        )
        fields |= {name: fields[name] // groups * fields["groups"] for name in "ck"}
    else:
        fields |= {name: _moved(fields[name], other[name], jittered, random) for name in "ck"}


def _gemm(fields: dict[str, Any], other: dict[str, Any], jittered: bool, random: np.random.Generator) -> None:
    moved = {name: _moved(fields[name], other[name], jittered, random) for name in "mnk"}
    for name, (extents, operand) in _ACROSS.items():
        if name in fields:  # it keeps its padding
            extent = extents[fields["trans"][operand] == "T"]
            fields[name] = max(1, fields[name] + moved[extent] - fields[extent])
    fields |= moved


def neighbour(parent: Problem, other: Problem, random: np.random.Generator) -> Problem:
    """`parent`'s kind of problem, with some of `other`'s sizes. Where the operation is unknown, `parent` itself."""
    if parent.op not in (*CONV_OPS, "gemm"):
        return parent
    fields = parent.to_json()
    (_gemm if parent.op == "gemm" else _conv)(fields, other.to_json(), random.random() < _JITTERED, random)
    try:
        return parse_problem(fields)
    except InputError:  # the input shrank below the filter
        return parent


class Neighbourhood:
    """Draws neighbours of the cases of `data`, with their candidates."""

    def __init__(self, data: Dataset, random: np.random.Generator) -> None:
        self._data, self._random = data, random
        self._most = {name: _REACH * data.variable(name).max() for name in ("flops", "bytes")}
        self._timed = {data.catalog.labels[i]: i for i in np.unique(data.instance).tolist()}
        # A model without trees applies the rules natively, many times faster than the catalog does.
        self._rules = Model(data.catalog, {"constant": guarded(0)}, boosting.constant(0), (), data.devices)

    def _near(self, parent: Problem) -> Problem:
        other = self._data.problems[self._random.integers(len(self._data))]
        found = neighbour(parent, other, self._random)
        if found is not parent and any(float(found.variables[n]) > most for n, most in self._most.items()):
            return neighbour(parent, parent, self._random)
        return found

    def _candidates(self, problem: Problem, parent: int) -> tuple[Indices, Floats]:
        """The timed instances whose rules accept it, or with no rules its parent's, and their times there."""
        data = self._data
        rows = slice(data.starts[parent], data.starts[parent] + data.sizes[parent])
        own, times = data.instance[rows], data.time_us[rows]
        if not data.catalog.checked:
            return own, times
        labels = (entry.instance for entry in self._rules.sort(problem))
        served = np.array(sorted(self._timed[label] for label in labels if label in self._timed), np.intp)
        at = np.searchsorted(own, served).clip(max=len(own) - 1)
        return served, np.where(own[at] == served, times[at], _UNTIMED_US)

    def draw(self, count: int) -> Dataset:
        """Up to `count` cases. Rows hold their parent's time, so what fails there is assumed to fail here."""
        parents, problems, candidates, rows = [], [], [], 0
        for parent in np.resize(self._random.permutation(len(self._data)), count).tolist():
            problem = self._near(self._data.problems[parent])
            instances, times = self._candidates(problem, parent)
            if np.isfinite(times).any():
                parents.append(parent)
                problems.append(problem)
                candidates.append((instances, times))
                if (rows := rows + len(times)) > _MOST_ROWS:
                    break
        if not parents:
            return self._data
        instance, time_us = map(np.concatenate, zip(*candidates, strict=True))
        return replace(
            self._data,
            problems=tuple(problems),
            device=self._data.device[parents],
            complete=self._data.complete[parents],
            case=np.repeat(np.arange(len(parents)), [len(times) for _, times in candidates]),
            instance=instance,
            time_us=time_us,
            fastest_us=time_us,
            repeats_us=np.full((len(instance), 2), np.nan),
        )
