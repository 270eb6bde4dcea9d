"""Sorting configs into groups that give the same result."""

import sys
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from numbers import Number
from typing import Any

import numpy as np

from kernelrank.backends.python.arrays import (
    Array,
    Snapshot,
    arrays,
    attribute_arrays,
    copy,
    dtype_name,
    is_array,
    is_tensor,
    leaves,
    library,
)
from kernelrank.backends.python.comparison import Tolerance, leaf_disagreement, working_tolerance

RESULT = "the result"
_MOST_KEPT = 8  # results, each as large as the outputs

Outputs = dict[str, Any]  # by path: the arguments that a run changed, and all that it returned


@dataclass(eq=False)
class Group:
    """`outputs` are those of the first member, or None where too many groups came before to keep them."""

    outputs: Outputs | None
    members: list[int]
    difference: str = ""


class Agreement:
    """`ignored` holds the paths that are not compared. `compared` says that there was something to compare."""

    def __init__(self, snapshot: Snapshot, tolerance: float | None, scratch: Collection[str]) -> None:
        self._snapshot, self._least = snapshot, working_tolerance(snapshot.arrays.values())
        self._stated = None if tolerance is None else Tolerance(tolerance, tolerance)
        self.ignored = {
            path for path in snapshot.arrays if path.partition("[")[0].partition(".")[0] in scratch
        }
        self.groups: list[Group] = []
        self.compared = False

    def outputs(self, changed: list[str], result: object) -> Outputs:
        """They are not copied, so they hold only until the next run."""
        returned = dict(leaves(result, RESULT)) | attribute_arrays(result, RESULT)
        return {path: self._snapshot.arrays[path] for path in changed} | returned

    def differences(self, got: Outputs, wanted: Outputs) -> dict[str, str]:
        found = {}
        for path in sorted((got.keys() | wanted.keys()) - self.ignored):
            before = self._snapshot.saved(path) if path in self._snapshot.arrays else None
            ours, theirs = got.get(path, before), wanted.get(path, before)
            how = leaf_disagreement(ours, theirs, self._least, stated=self._stated, before=before)
            if how and before is not None and dtype_name(before.dtype) in ("fp64", "fp32", "fp16", "bf16"):
                how = leaf_disagreement(*_bounded(ours, theirs, before), self._least, stated=self._stated)
            if how:
                found[path] = how
        return found

    def add(self, config: int, outputs: Outputs) -> None:
        self.compared |= any(
            is_array(leaf) or isinstance(leaf, Number | str | bytes | np.generic)
            for path, leaf in outputs.items()
            if path not in self.ignored
        )
        difference = ""
        for group in sorted(self.groups, key=lambda group: -len(group.members)):
            if group.outputs is not None:
                if not (found := self.differences(outputs, group.outputs)):
                    group.members.append(config)
                    return
                how = "{}: {}".format(*next(iter(found.items())))
                difference, group.difference = difference or how, group.difference or how
        kept = [group for group in self.groups if group.outputs is not None]
        if len(kept) == _MOST_KEPT:
            min(kept, key=lambda group: len(group.members)).outputs = None
        copied = {path: copy(leaf) if is_array(leaf) else leaf for path, leaf in outputs.items()}
        self.groups.append(Group(copied, [config], difference))

    def ignore(self, paths: Collection[str]) -> None:
        """Stop comparing these, and join the groups that then agree."""
        self.ignored |= set(paths)
        groups, self.groups = self.groups, []
        for group in groups:
            for config in group.members:
                self.add(config, group.outputs or {})


def _bounded(got: Array, wanted: Array, before: Array) -> tuple[Array, Array]:
    """Both, with the elements that neither changed limited to the size of those that they did.

    Such elements may be garbage, which must not widen the tolerance. But they may also be the answer, left in
    the buffer by an earlier call, and then the tolerance must not be taken from the few others alone.
    """
    xp = library(got)
    if is_tensor(got):
        got, wanted, before = (array.detach().to(got.device) for array in (got, wanted, before))
    untouched = (got == before) & (wanted == before)
    sizes = xp.minimum(abs(got), abs(wanted))
    most = xp.where(untouched | ~xp.isfinite(sizes), 0, sizes).max()
    kept = before.clip(-most, most)
    return xp.where(untouched, kept, got), xp.where(untouched, kept, wanted)


def count_invalid(group: Group) -> int:
    """The NaNs and infinities in its outputs."""
    count = 0
    for array in arrays(group.outputs).values():
        if is_tensor(array):
            count += int((~array.float().isfinite()).sum()) if array.is_floating_point() else 0
        elif array.dtype.kind in "fc":
            count += int((~np.isfinite(array)).sum())
    return count


def blank_makers(outputs: Outputs) -> list[Any]:
    """Functions that each allocate an array like one that was returned, and fill it with NaNs.

    An allocator hands the next config the memory that the last one freed, with the right answer still in it.
    Calling these in between keeps a config that leaves elements unwritten from passing.
    """
    makers = []
    for path, array in arrays(outputs).items():
        if path.startswith(RESULT):
            if is_tensor(array):
                full, like = (
                    sys.modules["torch"].full,
                    {"dtype": sys.modules["torch"].uint8, "device": array.device},
                )
            else:
                full, like = np.full, {"dtype": np.uint8}
            makers.append(partial(full, (array.nbytes,), 255, **like))
    return makers
