"""One problem's arguments and expected outputs, and the verdict on a call's result."""

import random
import sys
from collections.abc import Iterable
from numbers import Number
from typing import Any

import numpy as np

from kernelrank.backends.python.arrays import (
    Array,
    Snapshot,
    arrays,
    copy,
    dtype_name,
    is_array,
    is_tensor,
    leaves,
)
from kernelrank.backends.python.catalog import Function, PythonCatalog, error_text
from kernelrank.backends.python.comparison import (
    TOLERANCES,
    QuickCheck,
    leaf_disagreement,
    working_tolerance,
)
from kernelrank.backends.python.memory import Guards, address, is_poison, poison, seeded
from kernelrank.backends.python.structure import Structure
from kernelrank.core.errors import InputError
from kernelrank.core.records.problem import Problem
from kernelrank.devices.base import DeviceError, OutOfMemory

_MOST_POINTERS = 4096
_SCALED = ("fp64", "fp32", "fp16", "bf16")


def wait_for_gpu() -> None:
    """Raises DeviceError if a kernel has left the GPU in an error state."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            raise DeviceError(str(error).partition("\n")[0]) from None


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"


def _user_call(name: str, function: Function, *arguments: Any, fields: Iterable[str] = ()) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        wait_for_gpu()
        kind = OutOfMemory if is_out_of_memory(error) else InputError
        has = ", ".join(fields) if isinstance(error, KeyError) else ""
        advice = has and f". The shape has {has}: spell its fields as the function does"
        raise kind(f"{name} raised {error_text(error)}{advice}") from None


def draw_arguments(catalog: PythonCatalog, problem: Problem, seed: int, guards: Guards) -> tuple[Any, ...]:
    with seeded(seed), guards.allocating():
        made = _user_call("inputs", catalog.inputs, problem.to_json(), fields=problem.fields)
    if is_array(made):
        return (made,)
    if not isinstance(made, tuple | list):
        raise InputError(f"inputs must return a tuple of arguments, not a {type(made).__name__}")
    return tuple(made)


def _values(result: object) -> dict[str, Any]:
    """Nothing, for what has no array or number: a Triton launch, for one, returns its binary."""
    found = dict(leaves(result, "result"))
    return found if any(is_array(x) or isinstance(x, Number) for x in found.values()) else {}


def _form(arguments: tuple[Any, ...]) -> list[object]:
    return [
        (path, (x.shape, x.dtype) if is_array(x) else x if isinstance(x, Number | str) else type(x))
        for path, x in leaves(arguments)
    ]


def _holds_addresses(array: Array, addresses: set[int]) -> bool:
    wide = dtype_name(array.dtype) in ("int64", "uint64") and array.ndim == 1
    return wide and len(array) <= _MOST_POINTERS and not addresses.isdisjoint(array.tolist())


def _scaled(array: Array, factor: float) -> Array:
    return array.detach() * factor if is_tensor(array) else np.asarray(array * factor, array.dtype)


class Case:
    """`arguments` are what every instance is called with. Those in `written` may change, and are put back."""

    def __init__(self, catalog: PythonCatalog, problem: Problem, seed: int) -> None:
        self._catalog, self._problem = catalog, problem
        self._found: list[str] = []
        self._adopt(seed)

    def _adopt(self, seed: int) -> None:
        self._guards = Guards()
        self.arguments = draw_arguments(self._catalog, self._problem, seed, self._guards)
        if max((*self._catalog.outputs, *self._catalog.restore), default=-1) >= len(self.arguments):
            raise InputError(
                f"outputs or restore names more than the {len(self.arguments)} arguments of inputs"
            )
        self._expect()

    def _named(self, arguments: tuple[Any, ...], positions: Iterable[int] | None = None) -> dict[str, Any]:
        names, among = self._catalog.parameters, range(len(arguments)) if positions is None else positions
        return {names[i] if i < len(names) else f"argument {i}": arguments[i] for i in among}

    def _arrays(self, arguments: tuple[Any, ...], positions: Iterable[int] | None = None) -> dict[str, Array]:
        return arrays(self._named(arguments, positions))

    def _reference(self) -> dict[str, Any]:
        with Guards().allocating():
            result = _user_call("reference", self._catalog.bind_reference(self._problem), *self.arguments)
        return {path: copy(x) if is_array(x) else x for path, x in _values(result).items()}

    def _expect(self) -> None:
        catalog, self._live = self._catalog, self._arrays(self.arguments)
        self._snapshot, self._structure = Snapshot(self._live), Structure(self._named(self.arguments))
        self._memories = set(map(_memory, self._live.values()))
        self._least = working_tolerance(self._live.values())
        self._wanted = self._reference()
        declared = self._named(self.arguments, (*catalog.outputs, *catalog.restore))
        self._rearranged = {*self._structure.restore(), *declared}
        changed, scratch = self._snapshot.changed(), self._arrays(self.arguments, catalog.restore)
        self._in_place = {name: copy(self._live[name]) for name in changed if name not in scratch}
        self._snapshot.restore(changed)
        if not self._wanted and not self._in_place:
            raise InputError("reference returned no array or number, and wrote into no argument")
        if any(map(_all_nan, [*self._wanted.values(), *self._in_place.values()])):
            raise InputError(
                "an output of reference is all NaN, so it can check nothing: fix reference() or inputs()"
            )
        self._outputs = list(self._arrays(self.arguments, catalog.outputs))
        self.written = list(
            dict.fromkeys([*changed, *scratch, *self._outputs, *(x for x in self._found if x in self._live)])
        )
        # Beside a returned result, what the reference overwrites may be its scratch memory. An instance may then
        # leave it alone, until another one has shown that it is an output.
        self._optional = set(self._in_place) - set(self._outputs) if self._wanted else set()
        self._read: set[str] = set()
        self._quick: dict[tuple[str, object], QuickCheck] = {}

    def other_values(self, seed: int, scale_if_same: bool) -> dict[str, Array] | None:
        """New contents for the arguments' arrays, or None if `inputs` gave other shapes or numbers.

        If it gave the same values again, there are none, or with `scale_if_same` the floats are scaled.
        """
        drawn = draw_arguments(self._catalog, self._problem, seed, Guards())
        if _form(drawn) != _form(self.arguments):
            return None
        found = self._arrays(drawn)
        addresses = set(map(address, found.values()))
        found = {name: array for name, array in found.items() if not _holds_addresses(array, addresses)}
        if not all(self._snapshot.had(name, array) for name, array in found.items()):
            return found
        factor = random.Random(seed).uniform(0.4, 0.8)
        floats = (name for name, x in found.items() if scale_if_same and dtype_name(x.dtype) in _SCALED)
        return {
            name: _scaled(found[name], factor)
            for name in floats
            if name not in self.written or not is_poison(found[name])
        }

    def overwrite(self, values: dict[str, Array]) -> None:
        for name, array in values.items():
            self._snapshot.overwrite(name, array)

    def redraw(self, seed: int, scale_if_same: bool) -> bool:
        """New values, in the same buffers where they fit, and the reference's result on them. False if none came."""
        if (values := self.other_values(seed, scale_if_same)) is None:
            self._adopt(seed)
        elif values:
            optional = self._optional
            self.restore()
            self.overwrite(values)
            self._expect()
            self._optional &= optional
        return values is None or bool(values)

    def reset(self) -> None:
        self._structure.restore(self._rearranged)
        self._snapshot.restore(self.written)

    def restore(self, keep_outputs: bool = False) -> None:
        """Put back every argument. With `keep_outputs`, those that `inputs` left uninitialised stay as they are."""
        self._structure.restore()
        kept = [x for x in self.written if keep_outputs and is_poison(self._snapshot.saved(x))]
        self._snapshot.restore([name for name in self._live if name not in kept])

    def damage(self) -> str:
        """What calls have done that they may not, which is then undone."""
        if not self._guards.intact():
            self._guards.repair()
            self.restore()
            return "it wrote outside an argument"
        changed = [name for name in self._structure.restore() if name not in self._rearranged]
        changed += self._snapshot.changed([x for x in self._live if x not in self.written])
        if not changed:
            return ""
        self.restore()
        return f"it wrote into an input: {changed[0]}. If it is meant to, list that in restore or outputs"

    def find_outputs(self) -> bool:
        """Whether the last call wrote into further arguments that the reference does not read, and so are outputs."""
        changed = self._snapshot.changed([x for x in self._live if x not in (*self.written, *self._read)])
        if not changed:
            return False
        shapes = {tuple(x.shape) for x in self._wanted.values() if is_array(x)}
        found = [
            name
            for name in changed
            if is_poison(self._snapshot.saved(name))
            or (tuple(self._live[name].shape) in shapes and not self._is_read(name))
        ]
        self.written += found
        self._found += found
        self._read.update(set(changed) - set(found))
        self.restore()
        return True

    def _is_read(self, name: str) -> bool:
        self.restore()
        poison(self._snapshot.arrays[name])
        try:
            again = self._reference()
        except InputError:
            return True
        return any(leaf_disagreement(again.get(path), x, self._least) for path, x in self._wanted.items())

    def _results(self, result: object) -> dict[str, Any]:
        got = _values(result)
        if self._outputs or not got:
            names = self._outputs or [x for x in self._live if x in self.written and x not in self._in_place]
            if len(names) == len(self._wanted):
                return {path: self._live[name] for path, name in zip(self._wanted, names, strict=True)}
        return got

    def fault(self, result: object) -> str:
        """Why the result of a call, with what it wrote in place, is wrong. It is empty for a right one."""
        got = self._results(result) if self._wanted else {}
        if got.keys() != self._wanted.keys():
            odd = min(got.keys() ^ self._wanted.keys())
            return f"its result differs from the reference: only one of them has {odd}"
        for path, wanted in self._wanted.items():
            if found := self._mismatch(path, got[path], wanted):
                return found
        for name, wanted in self._in_place.items():
            if not (found := self._mismatch(name, self._live[name], wanted)):
                self._optional.discard(name)
            elif name not in self._optional or self._snapshot.changed([name]):
                return found
        return ""

    def is_unchanged(self, result: object) -> bool:
        """Whether any output of a call on other values is right for the usual ones."""
        got = self._results(result) | self._live
        return any(
            self._passes_quickly(path, got[path], wanted)
            if is_tensor(got[path]) and is_tensor(wanted)
            else not self._mismatch(path, got[path], wanted)
            for path, wanted in (self._wanted | self._in_place).items()
            if path in got
        )

    def _passes_quickly(self, path: str, got: Any, wanted: Any) -> bool:
        if not (is_tensor(got) and is_tensor(wanted) and got.device == wanted.device):
            return False
        if (key := (path, got.dtype)) not in self._quick:
            self._quick[key] = QuickCheck(wanted, got.dtype, self._least, self._catalog.tolerance)
        return self._quick[key].passes(got)

    def _mismatch(self, path: str, got: Any, wanted: Any) -> str:
        stated = self._catalog.tolerance
        if is_array(got) and is_array(wanted) and got.dtype != wanted.dtype and not stated:
            own, theirs = (TOLERANCES.get(dtype_name(x.dtype)) for x in (got, wanted))
            if own and theirs and own > max(theirs, self._least):
                types = f"{path} is {dtype_name(got.dtype)}, not {dtype_name(wanted.dtype)}"
                return f"its type is narrower than the inputs' and the reference's: {types}"
        if self._passes_quickly(path, got, wanted):
            return ""
        if not (found := leaf_disagreement(got, wanted, self._least, stated=stated)):
            return ""
        unwritten = is_array(got) and is_poison(got)
        kind = "it left output unwritten" if unwritten else "its result differs from the reference"
        return f"{kind}: {path}: {found}"

    def discard(self, result: object) -> None:
        """Poison a result, since the next instance may be given its memory. A view of an argument is left alone."""
        for array in arrays(result).values():
            if _memory(array) not in self._memories and (not is_tensor(array) or 0 not in array.stride()):
                poison(array)


def _memory(array: Array) -> int:
    """The same number for all views of one allocation."""
    if is_tensor(array):
        return int(array.untyped_storage().data_ptr())
    while isinstance(array.base, np.ndarray):
        array = array.base
    return address(array)


def _all_nan(value: object) -> bool:
    if not is_array(value) or dtype_name(value.dtype) not in TOLERANCES:  # type: ignore[attr-defined]
        return False
    array: Array = value
    return 0 not in array.shape and bool((array != array).all())
