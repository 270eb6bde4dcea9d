"""Untimed problems among the timed ones, which the teacher labels as further examples for the trees.

They exist only inside a fit. No figure is ever measured on them.
"""

from dataclasses import replace
from operator import itemgetter

import numpy as np

from kernelrank.core.errors import InputError
from kernelrank.core.expr.program import Floats, Indices
from kernelrank.core.records.problem import Problem
from kernelrank.features.definitions import guarded
from kernelrank.models.model import Model
from kernelrank.ops import lookup
from kernelrank.ops.parse import parse_problem
from kernelrank.ops.sampling import ObservedSampler, Sampler
from kernelrank.training.data.dataset import Dataset
from kernelrank.training.ranker import boosting

_JITTERED = 0.4  # the chance that a neighbour's extents then move a little more
_REACH = 2  # no neighbour is more than this many times as large as the largest timed problem
_MOST_ROWS = 2_500_000
_UNTIMED_US = 1e12  # behind everything that ran on the parent


def neighbour(sampler: Sampler, parent: Problem, other: Problem, random: np.random.Generator) -> Problem:
    """`parent`'s kind of problem, with some of `other`'s sizes. Where no size may vary, `parent` itself."""
    if not sampler.varies:
        return parent
    fields = parent.to_json()
    sampler.blend(fields, other.to_json(), random.random() < _JITTERED, random)
    try:
        found = replace(parse_problem(fields), derive=parent.derive)
    except InputError:  # such as an image that shrank below the filter
        return parent
    return found if sampler.allows(found.fields) else parent


class Neighbourhood:
    """Draws neighbours of the cases of `data`, with their candidates."""

    def __init__(self, data: Dataset, random: np.random.Generator) -> None:
        self._data, self._random = data, random
        operation = lookup.describe(data.catalog.op, data.catalog.operation)
        self._sampler = lookup.sampler(operation)
        if not self._sampler.varies:
            self._sampler = ObservedSampler(operation, data.problems)
        self._most = {name: _REACH * data.variable(name).max() for name in ("flops", "bytes")}
        self._timed = {data.catalog.labels[i]: i for i in np.unique(data.instance).tolist()}
        # Where no rule is known, a parent's rows say what serves, unless every instance serves everything.
        dense = data.complete.any() and (data.sizes[data.complete] == len(self._timed)).all()
        self._by_rules = (
            data.catalog.checked or bool(data.catalog.inferred) or (dense and not data.complete.all())
        )
        # A model without trees applies the rules natively, many times faster than the catalog does.
        catalog = replace(data.catalog.presumed, checked=True)
        self._rules = Model(catalog, {"constant": guarded(0)}, boosting.constant(0), (), data.devices)

    def _near(self, parent: Problem) -> Problem:
        other = self._data.problems[self._random.integers(len(self._data))]
        found = neighbour(self._sampler, parent, other, self._random)
        if found is not parent and any(
            float(found.variables.get(n, 0)) > most for n, most in self._most.items()
        ):
            return neighbour(self._sampler, parent, parent, self._random)
        return found

    def _candidates(
        self, problem: Problem, parent: int, known: dict[tuple[str, ...], Indices]
    ) -> tuple[Indices, Floats]:
        """The timed instances whose rules accept it, or with no rules its parent's, and their times there."""
        data = self._data
        rows = slice(data.starts[parent], data.starts[parent] + data.sizes[parent])
        own, times = data.instance[rows], data.time_us[rows]
        if not self._by_rules:
            return own, times
        labels = tuple(map(itemgetter(0), self._rules.sort(problem)))
        if (served := known.get(labels)) is None:
            served = known[labels] = np.array(
                sorted(self._timed[x] for x in labels if x in self._timed), np.intp
            )
        at = np.minimum(own.searchsorted(served), len(own) - 1)
        return served, np.where(own[at] == served, times[at], _UNTIMED_US)

    def draw(self, count: int) -> Dataset:
        """Up to `count` cases. Rows hold their parent's time, so what fails there is assumed to fail here."""
        parents, problems, candidates, rows = [], [], [], 0
        known: dict[tuple[str, ...], Indices] = {}  # few sets of instances occur
        for parent in np.resize(self._random.permutation(len(self._data)), count).tolist():
            problem = self._near(self._data.problems[parent])
            instances, times = self._candidates(problem, parent, known)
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
