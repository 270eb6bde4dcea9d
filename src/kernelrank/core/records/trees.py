"""Tree ensembles as plain arrays, scored as LightGBM and hipDNN score them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from kernelrank.core.errors import InputError

_CHUNK_CELLS = 2**18  # rows times trees walked at once


@dataclass(frozen=True, eq=False)
class Ensemble:
    """The nodes of all trees in one index space. Tree t starts, with its root, at `roots[t]`.

    A node whose `feature` is -1 is a leaf, and its `value` is the leaf's. At any other, a row goes `left` if
    its feature is at most `value`. Children come after their parent, inside its tree.
    The raw score is the sum of the leaves in tree order, in float64, and then `base`.
    """

    roots: NDArray[np.int32]
    feature: NDArray[np.int32]
    value: NDArray[np.float64]
    left: NDArray[np.int32]
    right: NDArray[np.int32]
    base: float = 0.0

    def validate(self, feature_count: int) -> None:
        """Refuse arrays that could send a walk out of bounds or into a loop."""
        count = self.feature.size
        nodes = (self.feature, self.value, self.left, self.right)
        if any(a.shape != (count,) for a in nodes) or self.roots.ndim != 1:
            raise InputError("the trees' arrays differ in length")
        if self.value.dtype != np.float64 or any(
            a.dtype != np.int32 for a in (self.roots, self.feature, self.left, self.right)
        ):
            raise InputError("the trees' arrays have the wrong types")
        bounds = np.append(self.roots, count)
        if bounds[0] != 0 or (np.diff(bounds) <= 0).any():
            raise InputError("a tree is empty")
        splits = np.flatnonzero(self.feature >= 0)
        ends = np.repeat(bounds[1:], np.diff(bounds))[splits]
        if any(((side[splits] <= splits) | (side[splits] >= ends)).any() for side in (self.left, self.right)):
            raise InputError("a tree has a child out of range")
        if ((self.feature < -1) | (self.feature >= feature_count)).any():
            raise InputError("a tree reads a feature that the model lacks")
        if not (np.isfinite(self.value).all() and np.isfinite(self.base)):
            raise InputError("a threshold or leaf is not finite")

    def rounded(self) -> "Ensemble":
        """With the leaves on a grid of a power of two, which a usual tree spans in 2,048 to 4,096 steps.

        Their sums are then exact in any order, which lets the native scorer add them as small integers.
        """
        leaves = np.where(self.feature < 0, self.value, np.nan)
        spans = np.fmax.reduceat(leaves, self.roots) - np.fmin.reduceat(leaves, self.roots)
        if not spans.any():
            return self
        unit = 2 ** np.floor(np.log2(np.median(spans[spans > 0]) / 2048))
        return replace(self, value=np.where(self.feature < 0, np.rint(self.value / unit) * unit, self.value))

    @cached_property
    def _children(self) -> NDArray[np.int32]:
        return np.stack([self.right, self.left], axis=1).ravel()

    def predict(self, rows: NDArray[np.float64]) -> NDArray[np.float64]:
        """The raw score of each row of features."""
        trees, scores = len(self.roots), np.zeros(len(rows))
        step = max(1, _CHUNK_CELLS // max(trees, 1))
        for start in range(0, len(rows) if trees else 0, step):
            chunk = np.ascontiguousarray(rows[start : start + step])
            nodes = np.repeat(self.roots, len(chunk))
            offsets = np.tile(np.arange(len(chunk)) * chunk.shape[1], trees)
            walking = np.flatnonzero(self.feature[nodes] >= 0)
            while len(walking):
                at = nodes[walking]
                goes_left = chunk.ravel()[offsets[walking] + self.feature[at]] <= self.value[at]
                nodes[walking] = at = self._children[2 * at + goes_left]
                walking = walking[self.feature[at] >= 0]
            # cumsum adds strictly in order, where sum may add in pairs.
            scores[start : start + step] = self.value[nodes].reshape(trees, -1).cumsum(axis=0)[-1]
        return scores + self.base


def concatenate(parts: Iterable[Ensemble]) -> Ensemble:
    """One ensemble whose score is the sum of the parts'."""
    ensembles = list(parts)
    starts = np.cumsum([0, *(len(e.feature) for e in ensembles[:-1])]).tolist()

    def shifted(name: str) -> NDArray[np.int32]:
        arrays = [getattr(e, name) for e in ensembles]
        return np.concatenate([np.where(a < 0, a, a + s) for a, s in zip(arrays, starts, strict=True)])

    return Ensemble(
        roots=shifted("roots"),
        feature=np.concatenate([e.feature for e in ensembles]),
        value=np.concatenate([e.value for e in ensembles]),
        left=shifted("left"),
        right=shifted("right"),
        base=sum(e.base for e in ensembles),
    )
