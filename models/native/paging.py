"""Trees as the native scorer's pages: splits in preorder, few enough that a byte can name each leaf.

A tree is one page, unless it has over 253 splits. Then subtrees become pages of their own. A candidate that
leaves a page for another, or that never enters one, takes a leaf of 0 there, which changes no sum.
"""

import numpy as np
from numpy.typing import NDArray

from kernelrank.core.expr.program import Indices
from kernelrank.core.records.trees import Ensemble
from kernelrank.models.native import extension
from kernelrank.models.native.lowering import Unsupported

_MAX_SPLITS = 253
_NEVER_ABOVE = 127

# Page and Chunk of machine.h.
_PAGE = np.dtype([(name, "i4") for name in ("splits", "first_chunk", "first_leaf", "parent", "entry")])
_BYTE_FIELDS = ("tracked", "threshold", "branch", "branch_threshold", "end", "from", "to")
_CHUNK = np.dtype(
    [*((name, "u1", extension.CHUNK) for name in _BYTE_FIELDS), ("column", "u2", extension.CHUNK)]
)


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
            starts[side] = crowded & (sizes[side] > _MAX_SPLITS // 2)
            sizes[splits] += sizes[side] * ~starts[side]
    return sizes, starts


def paginate(trees: Ensemble, columns: Indices, thresholds: Indices) -> dict[str, object]:
    """`columns` and `thresholds` give each split's byte column, and its threshold there from 0 to 254."""
    levels = _levels(trees)
    sizes, starts = _cut(trees, levels)
    heads = np.flatnonzero(starts)  # children come after their parents, and trees in order
    pages = np.zeros(len(heads), dtype=_PAGE)
    pages["splits"], pages["parent"] = sizes[heads], -1
    chunk_counts = -(-sizes[heads] // extension.CHUNK)
    leaf_counts = sizes[heads] + 2  # one more than it has, for the candidates that never enter the page
    pages["first_chunk"] = np.cumsum(chunk_counts) - chunk_counts
    pages["first_leaf"] = np.cumsum(leaf_counts) - leaf_counts
    leaves = np.zeros(leaf_counts.sum())
    stumps = trees.feature[heads] < 0
    leaves[pages["first_leaf"][stumps]] = trees.value[heads[stumps]]

    signed = thresholds ^ 0x80  # vector instructions compare bytes as signed
    tracked = np.minimum(columns, extension.TRACKED - 1)
    chunks = np.zeros(chunk_counts.sum(), dtype=_CHUNK)
    chunks["threshold"] = chunks["branch_threshold"] = _NEVER_ABOVE
    page, place, label = np.cumsum(starts) - 1, np.zeros_like(sizes), np.zeros_like(sizes)

    def put(nodes: Indices, **fields: Indices) -> None:
        chunk, slot = np.divmod(place[nodes], extension.CHUNK)
        for name, values in fields.items():
            chunks[name.rstrip("_")][pages["first_chunk"][page[nodes]] + chunk, slot] = values

    for splits in levels:
        left, right = trees.left[splits], trees.right[splits]
        skipped = sizes[left] * ~starts[left]
        first, second = label[splits], label[splits] + skipped + 1
        put(
            splits,
            column=columns[splits],
            tracked=tracked[splits],
            threshold=signed[splits],
            from_=first,
            to=second,
        )
        for is_right, (children, labels) in enumerate([(left, first), (right, second)]):
            ends, leaving = trees.feature[children] < 0, starts[children]
            leaves[(pages["first_leaf"][page[splits]] + labels)[ends]] = trees.value[children[ends]]
            pages["parent"][page[children[leaving]]] = page[splits[leaving]]
            pages["entry"][page[children[leaving]]] = labels[leaving]
            inner = ~ends & ~leaving
            nodes, parents = children[inner].astype(np.intp), splits[inner]
            page[nodes], label[nodes] = page[parents], labels[inner]
            place[nodes] = place[parents] + 1 + is_right * skipped[inner]
            branch = tracked[parents] + is_right * extension.TRACKED
            put(nodes, branch=branch, branch_threshold=signed[parents], end=place[nodes] + sizes[nodes])

    nested = np.flatnonzero(pages["parent"] >= 0)
    reach = int((nested - pages["parent"][nested]).max(initial=0))
    return {
        "pages": pages.tobytes(),
        "chunks": chunks.tobytes(),
        "leaves": leaves.tobytes(),
        "label_rows": max(extension.BATCH, 2 ** reach.bit_length()),
    }
