"""The baseline that vLLM and AITER use: launch what won on the nearest tuned shape."""

import numpy as np

from kernelrank.core.expr.program import Floats
from kernelrank.training.data.dataset import Dataset
from kernelrank.training.data.nearest import nearest

_NEIGHBOURS = 64


def nearest_shape(tuned: list[Dataset], test: Dataset, otherwise: Floats) -> Floats:
    """A score for each row of `test`: the nearer a problem of `tuned` that its instance won, the higher.

    A problem is never its own neighbour. Instances that won nothing nearby follow by `otherwise`, a score for each.
    """
    problems = [problem for part in tuned for problem in part.problems]
    labels = [part.catalog.labels[i] for part in tuned for i in part.best_instances.tolist()]
    winner = np.array([test.catalog.index.get(label, -1) for label in labels])
    near, width = nearest(problems, test.problems, _NEIGHBOURS), len(test.catalog.instances)
    usable = (winner[near] >= 0) & (np.concatenate([part.ids for part in tuned])[near] != test.ids[:, None])
    case, place = np.nonzero(usable)
    pairs, first = np.unique(case * width + winner[near][usable], return_index=True)
    scores, rows = otherwise[test.instance] - otherwise.max() - _NEIGHBOURS, test.case * width + test.instance
    won = np.isin(rows, pairs)
    scores[won] = -place[first][np.searchsorted(pairs, rows[won])]
    return np.asarray(scores)
