"""`model.bin`, hipDNN's GbdtModel FlatBuffer. We write node arrays or compact trees, and read every form."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import Any

import flatbuffers
import numpy as np
from numpy.typing import NDArray

from kernelrank.core.errors import InputError
from kernelrank.core.flatbuffer import Buffer, Table
from kernelrank.core.records.trees import Ensemble, concatenate

IDENTIFIER = b"HGBM"
MAX_BYTES = 256 * 2**20
MAX_STAGES = 255

_NONE = np.zeros(0, np.int32)
NO_TREES = Ensemble(_NONE, _NONE, np.zeros(0), _NONE, _NONE)

_INTEGERS = {1: "i1", 2: "u1", 3: "<i2", 4: "<u2", 5: "<i4"}
_REALS = {1: "<f4", 2: "<f8"}


class _ModelSlot(IntEnum):
    TREES, FEATURE_COUNT, FEATURES_HASH, BASE, LEARNING_RATE, FRAMEWORK, DATE, SAMPLES = range(8)
    OBJECTIVE, ARCHES, VERSION, GROUP_FEATURE, GROUPS, THRESHOLD_TABLE = range(8, 14)
    EARLY_EXIT = 15


class _TreeSlot(IntEnum):
    """A union takes two slots, and is named by the first."""

    FEATURES, THRESHOLDS, LEFT, RIGHT, LEAVES, DEFAULT_LEFT, LTE = range(7)
    SPLIT_FEATURES, SPLIT_THRESHOLDS, SPLIT_LEFT, SPLIT_RIGHT = range(7, 15, 2)
    SPLIT_DEFAULT_LEFT, SPLIT_LTE, DEFAULT_LEFT_FILL, SPLIT_LEAVES = range(15, 19)


@dataclass(frozen=True, eq=False)
class Gbdt:
    """`groups` holds a second layer of trees for each value of feature `group_feature`.

    `early_exit` lists stages: after so many trees, so many candidates go on.
    """

    trees: Ensemble
    feature_count: int
    features_hash: str
    arches: Sequence[str] = ()
    group_feature: int = -1
    groups: Mapping[float, Ensemble] = field(default_factory=dict)
    early_exit: Sequence[tuple[int, int]] = ()

    @property
    def tree_count(self) -> int:
        return sum(len(layer.roots) for layer in (self.trees, *self.groups.values()))

    @property
    def node_count(self) -> int:
        return sum(len(layer.feature) for layer in (self.trees, *self.groups.values()))


class _Writer:
    def __init__(self, size: int) -> None:
        self.builder = flatbuffers.Builder(size)

    def table(
        self, offsets: Mapping[int, int], scalars: Mapping[int, tuple[str, float]] | None = None
    ) -> int:
        """Both are by slot. A scalar is its type's name in the FlatBuffers library, and its value."""
        self.builder.StartObject(max([*offsets, *(scalars or ())]) + 1)
        for slot, offset in offsets.items():
            self.builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
        for slot, (kind, value) in (scalars or {}).items():
            getattr(self.builder, f"Prepend{kind}Slot")(slot, value, 0)
        return int(self.builder.EndObject())

    def vector(self, offsets: Sequence[int]) -> int:
        self.builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            self.builder.PrependUOffsetTRelative(offset)
        return int(self.builder.EndVector())

    def union(self, values: NDArray[Any]) -> tuple[tuple[str, float], int]:
        """The tag and the table of the narrowest type that holds `values` exactly."""
        types = _REALS if values.dtype.kind == "f" else _INTEGERS
        with np.errstate(over="ignore"):
            tag = next(tag for tag, dtype in types.items() if (values.astype(dtype) == values).all())
        return ("Uint8", tag), self.table({0: self.builder.CreateNumpyVector(values.astype(types[tag]))})

    def node_arrays(self, tree: Ensemble) -> int:
        split = tree.feature >= 0
        left, right = (np.where(split, side, -1) for side in (tree.left, tree.right))
        arrays = (tree.feature, np.where(split, tree.value, 0), left, right, np.where(split, 0, tree.value))
        typed = (a.astype(t) for a, t in zip(arrays, ("<i4", "<f8", "<i4", "<i4", "<f8"), strict=True))
        return self.table(dict(enumerate(map(self.builder.CreateNumpyVector, typed))))

    def compact(self, tree: Ensemble, thresholds: NDArray[np.float64]) -> int:
        split = tree.feature >= 0
        child = np.where(
            split, np.cumsum(split) - 1, -np.cumsum(~split, dtype=np.int64)
        )  # split c is c, and leaf c is ~c
        arrays: dict[int, NDArray[Any]] = {
            _TreeSlot.SPLIT_LEAVES: tree.value[~split],
            _TreeSlot.SPLIT_FEATURES: tree.feature[split],
            _TreeSlot.SPLIT_THRESHOLDS: np.searchsorted(thresholds, tree.value[split]),
            _TreeSlot.SPLIT_LEFT: child[tree.left[split]],
            _TreeSlot.SPLIT_RIGHT: child[tree.right[split]],
        }
        # hipDNN refuses a lone leaf that has arrays of splits, even empty ones.
        unions = {slot: self.union(values) for slot, values in arrays.items() if len(values)}
        tags = {slot: tag for slot, (tag, _) in unions.items()}
        return self.table({slot + 1: offset for slot, (_, offset) in unions.items()}, tags)


def encode(
    trees: Ensemble, feature_count: int, features_hash: str, arches: Sequence[str], compact: bool = False
) -> bytes:
    """The same trees give the same bytes: no date is written. Both forms give the same scores."""
    writer, thresholds = _Writer(32 * len(trees.feature) + 1024), np.unique(trees.value[trees.feature >= 0])
    written = []
    for start, end in pairwise([*trees.roots.tolist(), len(trees.feature)]):
        left, right = (side[start:end] - start for side in (trees.left, trees.right))
        tree = Ensemble(_NONE, trees.feature[start:end], trees.value[start:end], left, right)
        written.append(writer.compact(tree, thresholds) if compact else writer.node_arrays(tree))
    offsets: dict[int, int] = {
        _ModelSlot.TREES: writer.vector(written),
        _ModelSlot.FEATURES_HASH: writer.builder.CreateString(features_hash),
        _ModelSlot.FRAMEWORK: writer.builder.CreateString("kernelrank"),
        _ModelSlot.ARCHES: writer.vector([writer.builder.CreateString(arch) for arch in arches]),
    }
    scalars: dict[int, tuple[str, float]] = {
        _ModelSlot.BASE: ("Float64", trees.base),
        _ModelSlot.FEATURE_COUNT: ("Int32", feature_count),
    }
    if compact and len(thresholds):
        scalars[_ModelSlot.THRESHOLD_TABLE], offsets[_ModelSlot.THRESHOLD_TABLE + 1] = writer.union(
            thresholds
        )
    writer.builder.Finish(writer.table(offsets, scalars), IDENTIFIER)
    return bytes(writer.builder.Output())


def decode(data: bytes) -> Gbdt:
    """Raises InputError, with a cause to follow the file's name, for whatever hipDNN would refuse."""
    if len(data) > MAX_BYTES:
        raise InputError(f"it is over hipDNN's limit of {MAX_BYTES >> 20} MiB")
    root = Buffer(data).root(IDENTIFIER)
    for slot in (_ModelSlot.FRAMEWORK, _ModelSlot.DATE, _ModelSlot.OBJECTIVE, _ModelSlot.VERSION):
        root.text(slot)  # unused, but hipDNN verifies every field
    root.scalar(_ModelSlot.LEARNING_RATE, "d"), root.scalar(_ModelSlot.SAMPLES, "q")
    count, base = root.scalar(_ModelSlot.FEATURE_COUNT, "i"), root.scalar(_ModelSlot.BASE, "d", 0.0)
    thresholds = _union(root, _ModelSlot.THRESHOLD_TABLE, _REALS)

    def layer(tables: list[Table]) -> Ensemble:
        ensemble = concatenate(
            [replace(NO_TREES, base=base), *(_tree(table, thresholds) for table in tables)]
        )
        ensemble.validate(count)
        return ensemble

    model = Gbdt(
        layer(root.tables(_ModelSlot.TREES)),
        count,
        root.text(_ModelSlot.FEATURES_HASH),
        root.texts(_ModelSlot.ARCHES),
    )
    stages = [(stage.scalar(0, "I"), stage.scalar(1, "I")) for stage in root.tables(_ModelSlot.EARLY_EXIT)]
    group_feature = root.scalar(_ModelSlot.GROUP_FEATURE, "i", -1)
    if tables := root.tables(_ModelSlot.GROUPS):  # hipDNN then ignores early exit
        groups = {group.scalar(0, "d", 0.0): layer(group.tables(1)) for group in tables}
        if not 0 <= group_feature < count or len(groups) < len(tables) or not all(map(math.isfinite, groups)):
            raise InputError("its groups need a feature of the model, and finite values that differ")
        return replace(model, group_feature=group_feature, groups=groups)
    in_range = all(1 <= trees < model.tree_count and keep >= 1 for trees, keep in stages)
    if (
        len(stages) > MAX_STAGES
        or not in_range
        or any(b[0] <= a[0] or b[1] >= a[1] for a, b in pairwise(stages))
    ):
        raise InputError("its early-exit stages must rise in trees, within the model, and fall in candidates")
    return replace(model, early_exit=stages)


def _union(table: Table, slot: int, types: Mapping[int, str]) -> NDArray[Any]:
    tag = table.scalar(slot, "B")
    if not tag:
        return np.zeros(0, dtype=types[1])
    member = table.table(slot + 1) if tag in types else None
    if member is None or (values := member.vector(0, types[tag])) is None:
        raise InputError("it holds an array of an unknown type, or one without values")
    with np.errstate(invalid="ignore"):  # a damaged float32 may be a signalling NaN
        return values.astype(np.float64 if types is _REALS else np.int64)


def _tree(table: Table, thresholds: NDArray[Any]) -> Ensemble:
    for slot in (_TreeSlot.DEFAULT_LEFT, _TreeSlot.SPLIT_DEFAULT_LEFT):
        table.vector(slot, "u1")  # verified only: no NaN reaches a tree
    compact = table.scalar(_TreeSlot.SPLIT_LEAVES, "B")
    feature, value, left, right, lte = _compact(table, thresholds) if compact else _node_arrays(table)
    split, count = left != -1, len(left)
    if ((np.minimum(left, right) < 0) | (np.maximum(left, right) >= count) | (feature < 0))[split].any():
        raise InputError("a tree has a child or a feature out of range")
    if not np.isfinite(value).all():
        raise InputError("a threshold or leaf is not finite")
    with np.errstate(over="ignore"):
        value = np.where(split & ~lte, np.nextafter(value, -np.inf), value)  # x < t is x <= the float below t
    order = _parents_first(split, left, right)
    place = np.zeros(count, dtype=np.int32)
    place[order] = np.arange(len(order))
    left, right = (np.where(split, place[side * split], -1)[order].astype(np.int32) for side in (left, right))
    return Ensemble(
        np.zeros(1, np.int32), np.where(split, feature, -1)[order].astype(np.int32), value[order], left, right
    )


def _parents_first(split: NDArray[np.bool_], left: NDArray[Any], right: NDArray[Any]) -> NDArray[Any]:
    nodes = np.arange(len(split))
    if (np.minimum(left, right) > nodes)[split].all():
        return nodes
    children = {n: (int(left[n]), int(right[n])) if split[n] else () for n in nodes.tolist()}
    try:
        order = list(TopologicalSorter(children).static_order())[::-1]
    except CycleError:
        raise InputError("a tree has a cycle") from None
    return np.array(order[order.index(0) :])  # what comes before the root cannot be reached from it


def _node_arrays(table: Table) -> tuple[NDArray[Any], ...]:
    slots = {
        _TreeSlot.FEATURES: "<i4",
        _TreeSlot.THRESHOLDS: "<f8",
        _TreeSlot.LEFT: "<i4",
        _TreeSlot.RIGHT: "<i4",
    }
    arrays = [a for slot, dtype in slots.items() if (a := table.vector(slot, dtype)) is not None]
    leaves, stated = table.vector(_TreeSlot.LEAVES, "<f8"), table.vector(_TreeSlot.LTE, "u1")
    if leaves is None or len(arrays) < len(slots) or len({len(a) for a in arrays}) > 1 or not len(arrays[0]):
        raise InputError("a tree is empty, or its arrays differ in length")
    feature, threshold, left, right = arrays
    count = len(left)
    leaves = np.append(leaves, np.full(count, np.nan))[:count]
    lte = np.ones(count) if stated is None or not len(stated) else np.append(stated, np.zeros(count))[:count]
    return feature, np.where(left == -1, leaves, threshold), left, right, lte != 0


def _compact(table: Table, thresholds: NDArray[Any]) -> tuple[NDArray[Any], ...]:
    """As node arrays: the splits, then the leaves."""
    leaves = _union(table, _TreeSlot.SPLIT_LEAVES, _REALS)
    slots = range(_TreeSlot.SPLIT_FEATURES, _TreeSlot.SPLIT_RIGHT + 1, 2)
    feature, index, left, right = (_union(table, slot, _INTEGERS).astype(np.int64) for slot in slots)
    stated, splits = table.vector(_TreeSlot.SPLIT_LTE, "u1"), len(leaves) - 1
    lte = np.ones(max(splits, 0)) if stated is None else stated
    if any(len(a) != splits for a in (feature, index, left, right, lte)):
        raise InputError("a tree is empty, or its arrays differ in length")
    if not splits and any(table.scalar(slot, "B") for slot in slots):
        raise InputError("a tree of one leaf has arrays of splits")
    if ((index < 0) | (index >= len(thresholds)) | (np.maximum(left, right) >= splits)).any():
        raise InputError("a tree has a child or a threshold out of range")
    none = np.full(len(leaves), -1)
    left, right = (np.append(np.where(side < 0, splits + ~side, side), none) for side in (left, right))
    return (
        np.append(feature, none),
        np.append(thresholds[index], leaves),
        left,
        right,
        np.append(lte, none) != 0,
    )
