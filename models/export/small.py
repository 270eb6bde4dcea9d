"""The small form of a model: a network screens the candidates, and a few trees order the best of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from kernelrank.core.expr.program import Floats, Indices
from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.records.problem import Problem
from kernelrank.models.model import Model
from kernelrank.models.native.lowered import ranks

KEPT = 5  # candidates that reach the trees
BEHIND = 2**40  # how far the others' scores are set back
MOST_ACTIVATION = 4095


@dataclass(frozen=True, eq=False)
class Screen:
    """A network in whole numbers, so that every language computes the same scores.

    Its inputs are the ranks of the model's first features among `cuts`. A layer has a row for each output: its
    weights, and last its bias. A hidden layer's sums are shifted right and clipped to 0 to MOST_ACTIVATION.
    The last layer has a row for each instance, and its sums are divided by 2 to the power of the last shift.
    """

    cuts: Sequence[Floats] = ()
    layers: Sequence[NDArray[np.int64]] = ()
    shifts: Sequence[int] = ()

    def scores(self, rows: Floats) -> Floats:
        """For each row of features, a score for each instance. Float64 holds all these numbers exactly."""
        values = np.zeros((len(rows), len(self.cuts)))
        for i, cuts in enumerate(self.cuts):
            values[:, i] = ranks(cuts, rows[:, i])
        for layer, shift in zip(self.layers, self.shifts, strict=True):
            sums: Floats = (values @ layer[:, :-1].T + layer[:, -1]) / 2**shift
            values = np.floor(sums).clip(0, MOST_ACTIVATION) if layer is not self.layers[-1] else sums
        return values


@dataclass(frozen=True, eq=False)
class SmallModel(Model):
    """The screen's best KEPT candidates score its score plus the trees'. The rest follow in its order.

    No feature is ever null, and the trees split the screen's features only at its cuts. `id` is the full model's.
    """

    lowers: ClassVar[bool] = False

    screen: Screen = field(default_factory=Screen)

    def screened(
        self,
        problems: Sequence[Problem],
        problem_index: Indices,
        instance_index: Indices,
        device: DeviceInfo | None = None,
    ) -> tuple[Floats, NDArray[np.bool_]]:
        """The screen's score of each pair, and which are among the best KEPT that their problem has here."""
        each = np.arange(len(problems))
        rows = self.feature_rows(problems, each, np.zeros_like(each), device)
        scores = self.screen.scores(rows)[problem_index, instance_index]
        order = np.lexsort((self.catalog.tie_rank[instance_index], -scores, problem_index))
        grouped, kept = problem_index[order], np.empty(len(order), dtype=bool)
        kept[order] = np.arange(len(order)) - np.searchsorted(grouped, grouped) < KEPT
        return scores, kept

    def raw_scores(
        self,
        problems: Sequence[Problem],
        problem_index: Indices,
        instance_index: Indices,
        device: DeviceInfo | None = None,
    ) -> Floats:
        scores, kept = self.screened(problems, problem_index, instance_index, device)
        rows = self.feature_rows(problems, problem_index[kept], instance_index[kept], device)
        scores[kept] += self.trees.predict(rows)
        scores[~kept] -= BEHIND
        return scores
