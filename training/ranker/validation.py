"""Regret on validation problems, made steady enough to stop and to choose by."""

import numpy as np

from kernelrank.core.expr.program import Floats
from kernelrank.training.data.dataset import Dataset

_SUBSETS = 16
_SHARE = 0.6


class Validation:
    """Top-1 regret, averaged over the whole list of candidates and over random parts of it.

    Plain regret turns on one comparison for each problem. The parts bring the next few into play, so that two
    rankers can be told apart on a few hundred problems.
    """

    def __init__(self, data: Dataset) -> None:
        self.data = data
        random = np.random.default_rng(0)
        self._parts = [(np.ones(len(data.case), bool), data)]
        for _ in range(_SUBSETS):
            draws = random.random(len(data.case))
            keep = draws < _SHARE
            # Each case keeps a row that ran, so that its best is defined.
            keep[data.picks(np.where(data.speed > 0, -draws, -2.0))] = True
            self._parts.append((keep, data.rows(keep)))

    def losses(self, scores: Floats) -> Floats:
        """One for each case."""
        return np.average([part.regret(scores[keep]) for keep, part in self._parts], axis=0)


def clearly_worse(losses: Floats, than: Floats, errors: float = 1.0) -> bool:
    """Whether the paired difference is above that many standard errors."""
    excess = losses - than
    return bool(len(excess) > 1 and excess.mean() > errors * excess.std(ddof=1) / np.sqrt(len(excess)))
