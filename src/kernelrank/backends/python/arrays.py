"""Finding the NumPy arrays and PyTorch tensors in nested values, and saving and restoring their contents.

PyTorch is never imported here: a program that has a tensor has imported it already.
"""

import dataclasses
import math
import sys
from collections.abc import Hashable, Iterator, Mapping
from functools import lru_cache
from types import ModuleType
from typing import Any

import numpy as np

from kernelrank.core.records.dtypes import canonical_dtype

Array = Any  # a NumPy array or a PyTorch tensor

_CHUNK = 2**24  # elements. It bounds the temporary arrays of a comparison
_BY_ROW, _BY_COLUMN = ("values", "crow_indices", "col_indices"), ("values", "ccol_indices", "row_indices")
_SPARSE_PARTS = {
    "torch.sparse_coo": ("_values", "_indices"),
    **dict.fromkeys(("torch.sparse_csr", "torch.sparse_bsr"), _BY_ROW),
    **dict.fromkeys(("torch.sparse_csc", "torch.sparse_bsc"), _BY_COLUMN),
}


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value)


def library(array: Array) -> Any:
    return sys.modules["torch"] if is_tensor(array) else np


@lru_cache(maxsize=256)
def dtype_name(dtype: Hashable) -> str:
    """Our spelling, such as `bf16`, or else the library's own, such as `uint8`."""
    return canonical_dtype(str(dtype)) or str(dtype).removeprefix("torch.")


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """What tuples, lists, mappings, dataclasses and sparse tensors hold, each with a path like `out[0].scale`."""
    if is_array(value):
        parts = _SPARSE_PARTS.get(str(value.layout)) if is_tensor(value) else None
        yield from ((f"{path}.{x}", getattr(value, x)()) for x in parts) if parts else [(path, value)]
    elif type(value).__name__ in ("TensorWrapper", "TensorDescriptor") and is_array(value.base):  # Triton's
        yield path, value.base
    elif isinstance(value, Mapping):
        for name, item in value.items():
            yield from leaves(item, f"{path}[{name!r}]" if path else str(name))
    elif isinstance(value, tuple | list):
        for number, item in enumerate(value):
            yield from leaves(item, f"{path}[{number}]")
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield from leaves(getattr(value, field.name), f"{path}.{field.name}")
    else:
        yield path, value


def arrays(value: object, path: str = "") -> dict[str, Array]:
    return {name: leaf for name, leaf in leaves(value, path) if is_array(leaf)}


def attribute_arrays(value: object, path: str = "") -> dict[str, Array]:
    """The arrays that the other objects in `value` hold directly, as a method's `self` may, and a module's buffers."""
    found, torch = dict[str, Array](), sys.modules.get("torch")
    for place, leaf in leaves(value, path):
        if is_array(leaf) or isinstance(leaf, type | ModuleType):
            continue
        held = dict(getattr(leaf, "__dict__", {}))
        if torch and isinstance(leaf, torch.nn.Module):
            held.update(leaf.named_buffers())
        found |= {f"{place}.{name}": item for name, item in held.items() if _is_plain_memory(item)}
    return found


def _is_plain_memory(value: Any) -> bool:
    if is_tensor(value):
        return value.layout == sys.modules["torch"].strided and not value.is_meta
    return type(value) is np.ndarray and value.flags.writeable


def copy(array: Array) -> Array:
    return array.detach().clone() if is_tensor(array) else array.copy()


def chunks(*same_shape: Array) -> Iterator[tuple[Array, ...]]:
    """Matching views of arrays, a bounded number of elements at a time."""
    shape = same_shape[0].shape
    size = math.prod(shape)
    if size <= _CHUNK:
        yield same_shape
    elif shape[0] == 1:
        yield from chunks(*(array[0] for array in same_shape))
    else:
        step = max(1, _CHUNK * shape[0] // size)
        for start in range(0, shape[0], step):
            yield from chunks(*(array[start : start + step] for array in same_shape))


def bits(array: Array) -> Array:
    """The same memory as integers, in which a NaN equals itself. Autograd does not see writes through it."""
    if not is_tensor(array):
        plain = np.asarray(array)
        return (
            plain.view(f"i{plain.itemsize}")
            if plain.dtype.kind in "fV" and plain.itemsize in (1, 2, 4, 8)
            else plain
        )
    torch = sys.modules["torch"]
    if array.element_size() > 8:
        array = torch.view_as_real(array.detach())
    integers = torch.empty(0, dtype=getattr(torch, f"int{8 * array.element_size()}"), device=array.device)
    return integers.set_(array.untyped_storage(), array.storage_offset(), array.shape, array.stride())


def same_bits(first: Array, second: Array) -> bool:
    """Both come from `bits`."""
    if not is_tensor(first):
        return all(np.array_equal(a, b, equal_nan=a.dtype.kind in "fc") for a, b in chunks(first, second))
    return all(a.equal(b.to(a.device)) for a, b in chunks(first, second))


def _unexpanded(array: Array) -> Array:
    """Without the repeats of a broadcast, which cannot be written to."""
    strides = array.stride() if is_tensor(array) else array.strides
    return array[tuple(slice(None) if stride else slice(1) for stride in strides)] if 0 in strides else array


class Snapshot:
    """The contents of some arrays. A tensor whose copy does not fit on its GPU is kept on the host."""

    def __init__(self, named: Mapping[str, Array]) -> None:
        self.arrays = {name: _unexpanded(array) for name, array in named.items()}
        self._live = {name: bits(array) for name, array in self.arrays.items()}
        self._saved = {name: self._save(live) for name, live in self._live.items()}

    @staticmethod
    def _save(live: Array) -> Array:
        if not is_tensor(live):
            return live.copy()
        try:
            return live.clone()
        except sys.modules["torch"].OutOfMemoryError:
            return live.cpu()

    def saved(self, name: str) -> Array:
        """What the array held, in its own type."""
        return self._saved[name].view(self.arrays[name].dtype).reshape(self.arrays[name].shape)

    def changed(self, names: list[str] | None = None) -> list[str]:
        """Which of those arrays, or of all, no longer hold what they did."""
        among = self._live if names is None else names
        return [name for name in among if not same_bits(self._live[name], self._saved[name])]

    def had(self, name: str, values: Array) -> bool:
        other = bits(_unexpanded(values))
        return other.shape == self._saved[name].shape and same_bits(other, self._saved[name])

    def overwrite(self, name: str, values: Array) -> None:
        """Give the array other contents, until it is restored."""
        _assign(self._live[name], bits(_unexpanded(values)))

    def restore(self, names: list[str] | None = None) -> None:
        """Put back those arrays, or all that have changed. With `names`, it does not wait for the GPU."""
        for name in self.changed() if names is None else names:
            _assign(self._live[name], self._saved[name])


def _assign(target: Array, values: Array) -> None:
    if is_tensor(target):
        target.copy_(values)
    elif target.flags.writeable:
        target[...] = values
