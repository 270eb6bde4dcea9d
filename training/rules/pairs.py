"""The pairs of an instance and a problem that ran and the gaps between them, and how much a rule explains.

A rule may exclude no pair that ran. Its evidence is the logarithm of the odds against its excluding only gaps
by chance, were each instance's gaps scattered at random. It is kept if that exceeds the logarithm of the number
of rules like it that were tried, so random gaps give no rule.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from kernelrank.core.expr.program import Floats, Indices
from kernelrank.training.data.dataset import Mask
from kernelrank.training.rules.terms import Term

MARGIN = 6.0  # a chance of 1 in 400 that a table of random gaps gives a rule of one family


@dataclass
class Found:
    """A rule. `excludes` has a row for each of its `members`, over the sampled problems.

    One that is `listed` names its instances, and holds for all that are `valid`. Any other says which it binds.
    """

    text: str
    members: Indices
    excludes: Mask
    listed: bool = False
    valid: Mask | None = None
    plain: bool = False  # it is of a kind that choosing rows by speed seldom produces
    typed: bool = False  # the field is a choice, such as a type, and it limits many instances
    field: str = ""  # the only one that it reads, if it is listed
    span: tuple[float, float] | None = None  # the least and the greatest value that it allows


def excluded_by(rules: Sequence[Found], shape: tuple[int, ...]) -> NDArray[np.int16]:
    """How many rules exclude each pair."""
    count = np.zeros(shape, np.int16)
    for rule in rules:
        count[rule.members] += rule.excludes
    return count


@dataclass(eq=False)
class Pairs:
    """`instance` and `problem` list every pair that ran, sorted by instance.

    The matrices have a row for each instance and a column for each problem of `sample`.
    """

    instance: Indices
    problem: Indices
    sample: Indices
    ran: Mask
    _extremes: dict[str, tuple[Floats, Floats]] = field(default_factory=dict)
    _divisors: dict[str, Floats] = field(default_factory=dict)

    @cached_property
    def _groups(self) -> tuple[Indices, Indices]:
        return np.unique(self.instance, return_index=True)

    def _reduced(self, function: np.ufunc, values: NDArray[np.generic], absent: float) -> Floats:
        present, starts = self._groups
        result = np.full(len(self.ran), absent)
        result[present] = function.reduceat(values[self.problem], starts)
        return np.where(np.isnan(result), absent, result)

    def extremes(self, term: Term) -> tuple[Floats, Floats]:
        """For each instance, the least and the greatest value at which it ran."""
        if term.text not in self._extremes:
            low, high = (
                self._reduced(np.fmin, term.values, np.inf),
                self._reduced(np.fmax, term.values, -np.inf),
            )
            self._extremes[term.text] = low, high
        return self._extremes[term.text]

    def divisor(self, term: Term) -> Floats:
        """For each instance, the greatest common divisor of the values at which it ran."""
        if term.text not in self._divisors:
            self._divisors[term.text] = self._reduced(
                np.gcd, np.nan_to_num(term.values).astype(np.int64), 0.0
            )
        return self._divisors[term.text]

    def ran_at(self, term: Term) -> Mask:
        """For each instance and each of the term's distinct values, whether it ran there."""
        seen = np.zeros((len(self.ran), len(term.distinct) + 1), bool)
        seen[self.instance, np.searchsorted(term.distinct, term.values)[self.problem]] = True
        return seen[:, :-1]

    def among(self, problems: Mask) -> "Pairs":
        keep = problems[self.problem]
        return Pairs(self.instance[keep], self.problem[keep], self.sample, self.ran & problems[self.sample])


class Gaps:
    """The gaps that no rule has explained yet. Only pairs that are `known` count, as gaps or as having run."""

    def __init__(self, ran: Mask, known: Mask) -> None:
        self.open, self.hits = known & ~ran, (known & ran).sum(axis=1)
        self.left = self.open.sum(axis=1)
        # Instances with the very same gaps, such as those of one lost shard, are one observation.
        patterns = np.packbits(np.concatenate([self.open, known], axis=1), axis=1)
        _, pattern, uses = np.unique(
            patterns.view(f"V{patterns.shape[1]}"), return_inverse=True, return_counts=True
        )
        self.weight = 1 / uses[pattern.ravel()]
        self._log_factorial = np.cumsum(np.log(np.arange(ran.shape[1] + 1).clip(1)))

    def evidence(self, covered: Indices, rows: Indices) -> Floats:
        """For the instances `rows`, of rules that exclude `covered` of their gaps and nothing that ran."""
        log, left = self._log_factorial, self.left[rows]
        total = left + self.hits[rows]
        return np.asarray(log[total] - log[total - covered] - log[left] + log[left - covered])

    def explain(self, rules: Sequence[Found]) -> None:
        for rule in rules:
            self.open[rule.members] &= ~rule.excludes
        self.left = self.open.sum(axis=1)
