"""Trees as the native scorer's pages, whose leaves and splits are numbered from left to right.

A tree is one page, unless it has over 62 splits. Then subtrees become pages of their own. A candidate that
leaves a page for another, or that never enters one, takes a leaf of 0 there, which changes no sum.
"""

import math

import numpy as np
from numpy.typing import NDArray

from kernelrank.core.expr.program import Floats, Indices
from kernelrank.core.records.trees import Ensemble
from kernelrank.models.native import extension
from kernelrank.models.native.lowering import Unsupported

_MAX_SPLITS = extension.SLOTS - 2
_NEVER_ABOVE = 127
_MOST_UNITS = 2**16 - 1
_LOOKAHEAD = 3  # batches, in walk.h

# Page, Link and Batch of machine.h.
_PAGE = np.dtype([(name, "u1", extension.SLOTS) for name in ("column", "threshold", "before", "end")])
_LINK = np.dtype([("parent", "i4"), ("entry", "i4")])
_BATCH = np.dtype([("slack", "f8"), ("floor", "f8")])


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


def _unit(leaves: Floats) -> float:
    """The largest power of two that divides every leaf, if float64 then holds every sum exactly, and else 0."""
    with np.errstate(over="ignore"):
        reach = 4 * float(np.abs(leaves).max(axis=1, initial=0).sum())
    if not 1e-200 < reach < 1e200:
        return 0
    finest = 2.0 ** (math.frexp(reach)[1] - 53)
    if (np.rint(leaves / finest) * finest != leaves).any():
        return 0
    bits = int(np.bitwise_or.reduce((leaves / finest).astype(np.int64), axis=None))
    return finest * (bits & -bits)


def _batches(leaves: Floats, read: NDArray[np.bool_], slack: Floats) -> dict[str, object]:
    """The batches, and the leaves as grid.h has them. `read` marks the leaves that a candidate may get."""
    batches = np.zeros(len(slack) + _LOOKAHEAD, dtype=_BATCH)
    batches["slack"][: len(slack)], batches["floor"] = slack, np.nan
    if not (unit := _unit(leaves)):
        return {"batches": batches.tobytes(), "units": b"", "unit": 0.0}
    least, whole = leaves.min(axis=1, where=read, initial=np.inf), len(leaves) // extension.BATCH
    units = (leaves - least[:, None]) / unit * read
    most, floor = (
        each[: whole * extension.BATCH].reshape(whole, extension.BATCH).sum(axis=1)
        for each in (units.max(axis=1), least)
    )
    # A batch that gives all candidates the same needs only one leaf of each page.
    parting = (batches["slack"][:-1] != batches["slack"][1:]) | np.isinf(batches["slack"][1:])
    batches["floor"][:whole] = np.where((most <= _MOST_UNITS) & parting[:whole], floor, np.nan)
    units = units.clip(max=_MOST_UNITS).astype(np.uint16)
    return {"batches": batches.tobytes(), "units": units.tobytes(), "unit": unit}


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
    leaves, far_columns = (np.zeros((len(heads), extension.SLOTS), kind) for kind in (np.float64, np.uint16))
    leaves[:, 1] = np.where(trees.feature[heads] < 0, trees.value[heads], 0)
    page, first = (
        np.cumsum(starts) - 1,
        np.ones_like(sizes),
    )  # of each node: its page, and its first leaf there

    for splits in levels:
        left, right = trees.left[splits], trees.right[splits]
        slot = first[splits] + sizes[left] * ~starts[left] + 1
        at = page[splits], slot
        pages["column"][at], far_columns[at] = np.minimum(columns[splits], 255), columns[splits]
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
    slack = np.full(len(heads), np.inf)
    slack[links["parent"] < 0] = _slack(trees, levels, shared)
    # Slot 0 is read only in a page that has a parent, and the slots after the last leaf never.
    read = (slots <= sizes[heads, None] + 1) & ((slots > 0) | (links["parent"] >= 0)[:, None])
    nested = np.flatnonzero(links["parent"] >= 0)
    reach = int((nested - links["parent"][nested]).max(initial=0))
    return {
        "pages": pages.tobytes(),
        "far_columns": far_columns.tobytes() if far_columns.max(initial=0) >= 255 else b"",
        "links": links.tobytes(),
        "leaves": leaves.tobytes(),
        **_batches(leaves, read, slack[:: extension.BATCH]),
        "label_rows": max(extension.BATCH, 2 ** reach.bit_length()),
    }
