"""Calling the instances of a Python catalog on the dispatcher's arguments."""

import statistics
import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np

from kernelrank.backends.compiled.built import BuiltCatalog
from kernelrank.backends.python.arrays import Array, Snapshot, arrays, dtype_name, is_array, is_tensor
from kernelrank.backends.python.cards import torch_card
from kernelrank.backends.python.catalog import Function, PythonCatalog, error_text
from kernelrank.backends.python.memory import address
from kernelrank.backends.python.timing import GatedTimer, Synchronises, Timer, WallTimer, capturing
from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.problem import Problem
from kernelrank.devices.base import Card, DeviceError
from kernelrank.devices.discovery import find_card
from kernelrank.serving.tensors import Tensors
from kernelrank.serving.tuning import Tuning

_GIVEN = "\ngiven"  # among the addresses, the caller's own arguments
_ROUNDS = 5


class Given(dict[str, Any]):
    """The arguments of `Dispatcher.call`, which takes a Python function's `result` instead of a copy of it."""

    positional: tuple[Any, ...] = ()
    result: Any = None
    returned = False


class Arguments:
    """A Python function checks its own arguments."""

    def addresses(self, buffers: Mapping[str, Any], stream: int) -> dict[str, Any]:
        return {_GIVEN: buffers}


class JoinedTensors(Tensors):
    def addresses(self, buffers: Mapping[str, Any], stream: int) -> dict[str, Any]:
        found: dict[str, Any] = super().addresses(buffers, stream)
        found[_GIVEN] = buffers
        return found


def python_card(choice: str) -> Card:
    """PyTorch's current GPU if the program has imported PyTorch and has one, and otherwise the CPU."""
    torch, (kind, _, ordinal) = sys.modules.get("torch"), choice.partition(":")
    if kind not in ("auto", "hip", "cuda") or not (ordinal or "0").isdecimal():
        return find_card(choice)
    if not (torch and torch.cuda.is_available()):
        return find_card("cpu" if kind == "auto" else choice)
    if int(ordinal or 0) >= torch.cuda.device_count():
        raise InputError(f"there is no {choice}: PyTorch sees {torch.cuda.device_count()} cards", "device")
    return torch_card(int(ordinal) if ordinal else torch.cuda.current_device())


def new_array(like: Array, shape: Sequence[int], dtype: str) -> Array:
    if is_array(like) and dtype_name(like.dtype) == dtype:
        return like.new_empty(shape) if is_tensor(like) else np.empty(shape, like.dtype)
    library = sys.modules["torch"] if is_tensor(like) else np
    names = (
        name for name in vars(library) if name.startswith(("float", "bfloat", "int")) and name[-1] != "t"
    )
    if not is_array(like) or (name := next((x for x in names if dtype_name(x) == dtype), None)) is None:
        raise InputError(f"an output of type {dtype} cannot be made beside {brief(like)}: pass it to launch")
    return library.empty(
        shape, dtype=getattr(library, name), **{"device": like.device} if is_tensor(like) else {}
    )


def _on_stream(card: Card, stream: int) -> AbstractContextManager[Any]:
    if card.kind == "cpu" or (torch := sys.modules.get("torch")) is None:
        return nullcontext()
    if torch._C._cuda_getCurrentRawStream(card.ordinal) == stream:
        return nullcontext()
    other = (
        torch.cuda.ExternalStream(stream, card.ordinal) if stream else torch.cuda.default_stream(card.ordinal)
    )
    context: AbstractContextManager[Any] = torch.cuda.stream(other)
    return context


def _in_memory_order(name: str, tensor: Any, shape: tuple[int, ...]) -> Array:
    """`Tensors` has checked that it is packed."""
    if is_tensor(tensor):
        if tensor.shape == shape and tensor.is_contiguous():
            return tensor
        return tensor.as_strided((tensor.numel(),), (1,)).view(shape)
    if isinstance(tensor, np.ndarray):
        return tensor.ravel("K").reshape(shape)
    raise TypeError(f"{name} is no PyTorch tensor or NumPy array")


class _Launch:
    """One instance on one problem. Beside a compiled catalog, `shapes` has its tensors."""

    def __init__(
        self,
        function: Function,
        owner: "Functions",
        shapes: Mapping[str, tuple[int, ...]],
        outputs: Sequence[str],
    ) -> None:
        self.function, self._owner, self._shapes, self._outputs = function, owner, shapes, outputs

    def arguments(self, given: Mapping[str, Any]) -> Sequence[Any]:
        if self._shapes:
            return [_in_memory_order(name, given[name], self._shapes[name]) for name in self._owner.tensors]
        first: tuple[Any, ...] = getattr(given, "positional", ())
        names = self._owner.catalog.parameters[len(first) :][: len(given)]
        if given.keys() != set(names):
            expected = ", ".join(self._owner.catalog.parameters) or "its arguments by position, through call"
            raise InputError(f"run takes {expected}, not {', '.join(given)}")
        return (*first, *(given[name] for name in names))

    def run(self, buffers: Mapping[str, Any], stream: int) -> None:
        given = buffers[_GIVEN]
        try:
            arguments = self.arguments(given)
            with _on_stream(self._owner.card, stream):
                result = self.function(*arguments)
                if self._shapes:
                    result = self._deliver(result, given)
        except InputError:
            raise
        except Exception as error:
            raise DeviceError(f"it raised {error_text(error)}") from error
        if isinstance(given, Given):
            given.result, given.returned = result, not self._shapes or result is not None

    def _deliver(self, result: object, given: Mapping[str, Any]) -> list[Array] | None:
        """The outputs in the catalog's shapes, or None once they are in the caller's buffers."""
        if not (returned := list(arrays(result).values())) and set(self._outputs) <= {*self._owner.tensors}:
            return None
        pairs = [
            (_in_memory_order(name, given[name], self._shapes[name]), array.reshape(self._shapes[name]))
            for name, array in zip(self._outputs, returned, strict=True)
        ]
        if isinstance(given, Given) and all(type(target) is type(array) for target, array in pairs):
            return [array for _, array in pairs]
        for target, array in pairs:
            if address(target) != address(array):
                target[...] = (
                    sys.modules["torch"].as_tensor(array) if is_tensor(target) else np.asarray(array)
                )
        return None


class Functions:
    """Beside a compiled catalog, `run` takes its `tensors`: by name if it uses their names, else the inputs first."""

    def __init__(self, catalog: PythonCatalog, built: BuiltCatalog | None, card: Card) -> None:
        self.catalog, self._built, self.card = catalog, built, card
        stated = built.tensors if built else {}
        self._outputs = [name for name, tensor in stated.items() if tensor.output]
        inputs, names = [name for name in stated if name not in self._outputs], catalog.parameters
        ordered = [*inputs, *self._outputs][: max(len(names), len(inputs))]
        self.tensors = list(names) if names and set(names) <= stated.keys() else ordered

    def prepare(self, label: str, problem: Problem) -> tuple[_Launch, int]:
        try:
            function = self.catalog.bind(label, problem)
        except Exception as error:
            raise DeviceError(f"prepare raised {error_text(error)}") from error
        shapes = (
            {name: shape for name, (_, shape) in self._built.buffers(problem).items()} if self._built else {}
        )
        return _Launch(function, self, shapes, self._outputs), 0

    def time(
        self, problem: Problem, labels: Sequence[str], tensors: object, addresses: dict[str, Any], stream: int
    ) -> Tuning:
        """On the caller's arguments, which are put back after each call."""
        if capturing():
            raise DeviceError("a graph is being captured")
        given, calls = addresses[_GIVEN], dict[str, Function]()
        with _on_stream(self.card, stream):
            snapshot = Snapshot(arrays([getattr(given, "positional", ()), dict(given)]))
            try:
                for label in labels:
                    try:
                        launch, _ = self.prepare(label, problem)
                        (call := partial(launch.function, *launch.arguments(given)))()
                    except InputError:
                        raise
                    except Exception:  # it loses, and the dispatcher says why if it gets that far
                        continue
                    finally:
                        snapshot.restore()
                    calls[label] = call
                return Tuning(self._medians(calls, snapshot), {})
            finally:
                snapshot.restore()

    def _medians(self, calls: Mapping[str, Function], snapshot: Snapshot) -> dict[str, float]:
        def medians(timer: Timer) -> dict[str, float]:
            rounds = [
                {x: timer.time(call, snapshot.restore) for x, call in calls.items()} for _ in range(_ROUNDS)
            ]
            return {label: statistics.median(readings[label] for readings in rounds) for label in calls}

        gpu = any(is_tensor(array) and array.is_cuda for array in snapshot.arrays.values())
        try:
            try:
                return medians(GatedTimer() if gpu and not self.catalog.synchronises else WallTimer(gpu))
            except Synchronises:
                return medians(WallTimer(gpu))
        except Exception as error:
            raise DeviceError(f"an instance raised {error_text(error)}") from error
