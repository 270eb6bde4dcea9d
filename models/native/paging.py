"""Trees as the native scorer's pages, whose leaves and splits are numbered from left to right.

A tree is one page, unless it has over 62 splits. Then subtrees become pages of their own. A candidate that
leaves a page for another, or that never enters one, takes a leaf of 0 there, which changes no sum.
"""

import numpy as np
from numpy.typing import NDArray

from kernelrank.core.expr.program import Floats, Indices
from kernelrank.core.records.trees import Ensemble
from kernelrank.models.native import extension
from kernelrank.models.native.lowering import Unsupported

_MAX_SPLITS = extension.SLOTS - 2
_NEVER_ABOVE = 127

# Page and Link of machine.h.
_BYTE_FIELDS = ("tracked", "threshold", "before", "end")
_PAGE = np.dtype(
    [*((name, "u1", extension.SLOTS) for name in _BYTE_FIELDS), ("column", "u2", extension.SLOTS)]
)
_LINK = np.dtype([("parent", "i4"), ("entry", "i4")])


def _levels(trees: Ensemble) -> list[Indices]:
    """The splits at each depth."""
    children = np.concatenate([side[trees.feature >= 0] for side in (trees.left, trees.right)])
    if np.bincount(children).max(initial=0) > 1:
        raise Unsupported("trees in which a node has two parents")
    levels, nodes = [], trees.roots.astype(np.intp)
    while len(splits := nodes[trees.feature[nodes] >= 0]):
        levels.append(splits)
        nodes = np.concatenate([trees.left[splits], trees.right[splits]], dtype=np.intp)
    return levels


def _cut(trees: Ensemble, levels: list[Indices]) -> tuple[Indices, NDArray[np.bool_]]:
    """How many splits are at or under each node within its page, and which nodes start a page."""
    sizes, starts = np.zeros(len(trees.feature), dtype=np.intp), np.zeros(len(trees.feature), dtype=bool)
    starts[trees.roots] = True
    for splits in reversed(levels):
        sides = trees.left[splits], trees.right[splits]
        crowded = sizes[sides[0]] + sizes[sides[1]] >= _MAX_SPLITS
        sizes[splits] = 1
        for side in sides:
            starts[side] = crowded & (sizes[side] >= _MAX_SPLITS // 2)
            sizes[splits] += sizes[side] * ~starts[side]
    return sizes, starts


def _slack(trees: Ensemble, levels: list[Indices], shared: NDArray[np.bool_]) -> Floats:
    """For each tree, the most by which it and the later trees can narrow the gap between two candidates."""
    low, high, reach = trees.value.copy(), trees.value.copy(), np.zeros(len(trees.value))
    for splits in reversed(levels):
        left, right = trees.left[splits], trees.right[splits]
        low[splits], high[splits] = np.minimum(low[left], low[right]), np.maximum(high[left], high[right])
        # Two candidates that reach a split on the problem alone go the same way there.
        together = np.maximum(reach[left], reach[right])
        reach[splits] = np.where(shared[trees.feature[splits]], together, high[splits] - low[splits])
    largest = np.maximum(-low, high)[trees.roots].sum() + abs(trees.base)
    rounding = 8 * (len(trees.roots) + 2) * np.spacing(largest)  # each addition errs by half of a spacing
    slack: Floats = np.cumsum(reach[trees.roots][::-1])[::-1] + rounding
    return slack


def paginate(
    trees: Ensemble, columns: Indices, thresholds: Indices, shared: NDArray[np.bool_]
) -> dict[str, object]:
    """`columns` and `thresholds` give each split's byte column, and its threshold there from 0 to 254.

    `shared` says which features are the same for all of a problem's candidates.
    """
    levels = _levels(trees)
    sizes, starts = _cut(trees, levels)
    heads = np.flatnonzero(starts)  # children come after their parents, and trees in order
    pages, links = np.zeros(len(heads), dtype=_PAGE), np.zeros(len(heads), dtype=_LINK)
    links["parent"] = -1
    # A slot without a split never sends a candidate right, which rules out its leaf unless that is the first.
    slots = np.arange(extension.SLOTS)
    pages["threshold"], pages["end"] = _NEVER_ABOVE, (slots + 1) * (slots != 1)
    leaves = np.zeros((len(heads), extension.SLOTS))
    leaves[:, 1] = np.where(trees.feature[heads] < 0, trees.value[heads], 0)
    page, first = (
        np.cumsum(starts) - 1,
        np.ones_like(sizes),
    )  # of each node: its page, and its first leaf there

    for splits in levels:
        left, right = trees.left[splits], trees.right[splits]
        slot = first[splits] + sizes[left] * ~starts[left] + 1
        at = page[splits], slot
        pages["column"][at] = columns[splits]
        pages["tracked"][at] = np.minimum(columns[splits], extension.TRACKED - 1)
        pages["threshold"][at] = thresholds[splits] ^ 0x80  # vector instructions compare bytes as signed
        pages["before"][at], pages["end"][at] = first[splits] - 1, first[splits] + sizes[splits] + 1
        for children, labels in ((left, first[splits]), (right, slot)):
            ends, leaving = trees.feature[children] < 0, starts[children]
            leaves[page[splits], labels] = np.where(ends, trees.value[children], 0)
            links["parent"][page[children[leaving]]] = page[splits[leaving]]
            links["entry"][page[children[leaving]]] = labels[leaving]
            inner = ~ends & ~leaving
            page[children[inner]], first[children[inner]] = page[splits[inner]], labels[inner]

    # Candidates may be dropped only before a batch that starts a tree.
    slack = np.append(np.full(len(heads), np.inf), [0] * extension.BATCH)
    slack[np.flatnonzero(links["parent"] < 0)] = _slack(trees, levels, shared)
    nested = np.flatnonzero(links["parent"] >= 0)
    reach = int((nested - links["parent"][nested]).max(initial=0))
    return {
        "pages": pages.tobytes(),
        "links": links.tobytes(),
        "leaves": leaves.tobytes(),
        "slack": slack[:: extension.BATCH].tobytes(),
        "label_rows": max(extension.BATCH, 2 ** reach.bit_length()),
    }
