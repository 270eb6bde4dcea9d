"""The edge to LightGBM."""

from typing import Any

import lightgbm
import numpy as np

from kernelrank.core.trees import Ensemble

# With these LightGBM gives the same trees whatever the number of threads.
REPEATABLE: dict[str, Any] = {"deterministic": True, "force_col_wise": True, "verbose": -1}


def to_ensemble(booster: lightgbm.Booster, trees: int | None = None) -> Ensemble:
    """The first `trees` trees, each as its splits followed by its leaves."""
    roots, feature, value, left, right = [], list[int](), list[float](), list[int](), list[int]()
    for block in booster.model_to_string(num_iteration=trees or -1).split("\nTree=")[1:]:
        fields = dict(line.split("=", 1) for line in block.split("\n\n")[0].splitlines()[1:])
        root, leaves = len(feature), fields["leaf_value"].split()
        roots.append(root)
        feature += [*map(int, fields["split_feature"].split()), *[-1] * len(leaves)]
        value += map(float, [*fields["threshold"].split(), *leaves])
        for side, name in ((left, "left_child"), (right, "right_child")):
            side += [root + (c if c >= 0 else len(leaves) - 1 + ~c) for c in map(int, fields[name].split())]
            side += [-1] * len(leaves)
    return Ensemble(
        np.array(roots, dtype=np.int32),
        np.array(feature, dtype=np.int32),
        np.array(value, dtype=np.float64),
        np.array(left, dtype=np.int32),
        np.array(right, dtype=np.int32),
    )
