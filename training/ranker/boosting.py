"""Calls to LightGBM, and its trees in our own form."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import lightgbm
import numpy as np

from kernelrank.core.progress import Progress
from kernelrank.core.records.trees import Ensemble
from kernelrank.training.ranker import parallel

# Below this, waking another thread costs more than it saves.
_ROWS_PER_THREAD = 25_000


def parameters(rows: int, seed: int) -> dict[str, Any]:
    """With these LightGBM gives the same trees whatever the number of threads."""
    threads = max(1, min(parallel.cores(), rows // _ROWS_PER_THREAD))
    return {
        "deterministic": True,
        "force_col_wise": True,
        "verbose": -1,
        "seed": seed,
        "num_threads": threads,
    }


@contextmanager
def progress(label: str, rounds: int) -> Iterator[Callable[[Any], None]]:
    """A callback for LightGBM that reports each round."""
    with Progress(label, rounds, "trees") as bar:
        yield lambda _: bar.advance()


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


def constant(value: float) -> Ensemble:
    """One tree of one leaf."""
    none = np.array([-1], dtype=np.int32)
    return Ensemble(np.zeros(1, dtype=np.int32), none, np.array([float(value)]), none, none)


def scaled(trees: Ensemble, factor: float) -> Ensemble:
    value = np.where(trees.feature < 0, trees.value * factor, trees.value)
    return replace(trees, value=value, base=trees.base * factor)


def renumbered(trees: Ensemble, columns: Sequence[int]) -> Ensemble:
    """The same trees, reading column `columns[i]` where they read i."""
    return replace(trees, feature=np.array([*columns, -1], dtype=np.int32)[trees.feature])


def leading(trees: Ensemble, count: int) -> Ensemble:
    """The first `count` trees."""
    end = int(trees.roots[count]) if count < len(trees.roots) else len(trees.feature)
    return Ensemble(
        trees.roots[:count], trees.feature[:end], trees.value[:end], trees.left[:end], trees.right[:end]
    )
