"""Poisoned memory with guards, for the arrays that a Python function allocates itself.

An allocator hands out the block that held the last instance's result, so a kernel that wrote nothing would pass.
"""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from kernelrank.backends.python.arrays import Array, bits, is_tensor

_POISON = 0xFF  # a NaN in most float types
_GUARD_BYTES = 4096


@contextmanager
def _wrapped(wrapper: Callable[..., Any], *places: tuple[Any, str]) -> Iterator[None]:
    """Within the block, each named function of a module or a class is called through `wrapper`."""

    def replacement(name: str, original: Any) -> Any:
        # A module that is first imported within the block may keep this function for good.
        return lambda *args, **kwargs: (partial(wrapper, name, original) if active else original)(
            *args, **kwargs
        )

    active = True
    originals = [(owner, name, getattr(owner, name)) for owner, names in places for name in names.split()]
    for owner, name, original in originals:
        setattr(owner, name, replacement(name, original))
    try:
        yield
    finally:
        active = False
        for owner, name, original in originals:
            setattr(owner, name, original)


class Guards:
    """Within `allocating`, what `empty` gives is poisoned, and it lies between guards, as does what `zeros` gives."""

    def __init__(self) -> None:
        self._guards: list[Array] = []

    def allocating(self) -> Any:
        places: list[tuple[Any, str]] = [(np, "empty empty_like zeros zeros_like")]
        if torch := sys.modules.get("torch"):
            places += [(torch, "empty empty_like empty_strided zeros zeros_like")]
            places += [(torch.Tensor, "new_empty new_zeros")]
        return _wrapped(self._allocate, *places)

    def _allocate(self, name: str, original: Callable[..., Array], /, *args: Any, **kwargs: Any) -> Array:
        made = original(*args, **kwargs)
        if type(made) is np.ndarray and made.size and not made.dtype.hasobject:
            raw = np.full(made.nbytes + 2 * _GUARD_BYTES, _POISON, np.uint8)
            self._guards += [raw[:_GUARD_BYTES], raw[-_GUARD_BYTES:]]
            guarded = np.ndarray(made.shape, made.dtype, raw.data, _GUARD_BYTES, made.strides)
            if "zeros" in name:
                guarded[...] = made
            return guarded
        torch = sys.modules.get("torch")
        if not torch or torch.compiler.is_compiling() or type(made) is not torch.Tensor:
            return made
        if made.requires_grad or made.is_meta or made.layout != torch.strided or not made.numel():
            return made
        if kwargs.get("pin_memory") or kwargs.get("out") is not None:
            return made
        size = made.untyped_storage().nbytes()
        block = torch.full((size + 2 * _GUARD_BYTES,), _POISON, dtype=torch.uint8, device=made.device)
        self._guards.append(block.as_strided((2, _GUARD_BYTES), (size + _GUARD_BYTES, 1)))
        if "zeros" in name:
            block[_GUARD_BYTES:-_GUARD_BYTES].zero_()
        return made.set_(
            block.untyped_storage(), _GUARD_BYTES // made.element_size(), made.shape, made.stride()
        )

    def intact(self) -> bool:
        return all(guard.min().item() == _POISON for guard in self._guards)

    def repair(self) -> None:
        for guard in self._guards:
            guard[...] = _POISON


def poison(array: Array) -> None:
    raw = bits(array)
    if is_tensor(raw):
        raw.fill_(-1)
    elif raw.flags.writeable and raw.dtype.kind in "iu":
        raw[...] = ~raw.dtype.type(0)


def is_poison(array: Array) -> bool:
    raw = bits(array)
    if is_tensor(raw):
        return bool(raw.numel() and (raw == -1).all())
    return bool(raw.size and raw.dtype.kind in "iu" and (raw == ~raw.dtype.type(0)).all())


def address(array: Array) -> int:
    return int(array.data_ptr() if is_tensor(array) else array.ctypes.data)


def _shifted_seed(shift: int, name: str, original: Callable[..., Any], /, seed: Any = None) -> Any:
    seed = 0 if seed is None else seed
    return original((int(seed) + shift) % 2**32 if isinstance(seed, int | np.integer) else seed)


def seeded(seed: int) -> Any:
    """Seed the global generators. Within the block, a seed that the code sets itself is offset by this one."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    places: list[tuple[Any, str]] = [(np.random, "default_rng seed")]
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(seed)
        places.append((torch, "manual_seed"))
    return _wrapped(partial(_shifted_seed, seed), *places)
