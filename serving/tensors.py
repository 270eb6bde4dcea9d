"""From the caller's tensors and streams to addresses and handles, with the checks that a kernel cannot make."""

import ctypes
import logging
import math
import struct
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from kernelrank.backends.compiled.built import ALIGNMENT, BuiltCatalog
from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.dtypes import ELEMENT_BITS, OCP_FORMS, PACKED, canonical_dtype, size_in_bytes
from kernelrank.core.records.problem import Problem
from kernelrank.devices.base import Device
from kernelrank.ops.tensors import framework_view
from kernelrank.ops.view import View
from kernelrank.serving import dlpack
from kernelrank.serving.strides import AxisOrder, axis_order, check_agreement

_HOST, _ANY_GPU = -1, -2  # where a tensor lives, if not on the card with that ordinal

# The plain arrays that stand in for the types which NumPy lacks.
_NUMPY_STORAGE = {"bf16": "uint16"} | dict.fromkeys([*OCP_FORMS, *OCP_FORMS.values()], "uint8")

# An array's data pointer follows its object header, as NumPy's ABI fixes. `.ctypes.data` is ten times slower.
_array_data = struct.Struct(f"{object.__basicsize__}xP").unpack_from

log = logging.getLogger(__name__)


class _Layout(NamedTuple):
    """`strides` are in elements, and None for a packed array."""

    dtype: str
    shape: Sequence[int]
    strides: Sequence[float] | None
    place: int
    writable: bool = True


class Slot:
    """One tensor of one problem. It remembers the last layout that passed, so a repeat costs a comparison."""

    def __init__(
        self, name: str, dtype: str, shape: tuple[int, ...], output: bool, view: View, device: Device
    ) -> None:
        self.name, self.output = name, output
        self.size = size_in_bytes(dtype if dtype in ELEMENT_BITS else "int8", math.prod(shape))
        if dtype in PACKED:  # the caller's tensor counts bytes, and rows of an odd length share some
            shape = (*shape[:-1], shape[-1] // 2) if shape and shape[-1] % 2 == 0 else (self.size,)
        self._dtype, self._shape, self._view, self._device = dtype, shape, view, device
        self.passed: object = None
        self.torch_type: object = None
        self.order: AxisOrder | None = None
        self.changed = False  # since the call's tensors were last checked together

    def address(self, tensor: Any, stream: int) -> int:
        seen: Any
        if isinstance(tensor, np.ndarray):
            seen = (tensor.shape, tensor.strides, tensor.dtype, not self.output or tensor.flags.writeable)
            if seen != self.passed:
                strides = [stride / (tensor.itemsize or 1) for stride in tensor.strides]
                dtype = (
                    self._dtype if str(tensor.dtype) == _NUMPY_STORAGE.get(self._dtype) else str(tensor.dtype)
                )
                layout = _Layout(dtype, tensor.shape, strides, _HOST, tensor.flags.writeable)
                self.order, self.passed, self.changed = self._check(layout), seen, True
            return _array_data(dlpack.MEMORY, id(tensor))[0]  # type: ignore[no-any-return]
        try:
            if hasattr(tensor, "get_device") and hasattr(tensor, "data_ptr"):  # PyTorch, without importing it
                address: int = tensor.data_ptr()
                seen = (tensor.dtype, tensor.shape, tensor.stride(), tensor.get_device())
                self.torch_type = type(tensor)
            elif hasattr(tensor, "__dlpack__"):
                address, seen = self._from_dlpack(tensor, stream)
            else:
                address, seen = self._from_interface(tensor, stream)
        except InputError:
            raise
        except (BufferError, RuntimeError, LookupError, TypeError, ValueError) as error:
            raise self._refusal(f"would not share its memory ({error}): pass a plain tensor") from error
        if seen != self.passed:
            order = None if seen is None else self._check(_Layout(str(seen[0]), *seen[1:]))
            self.order, self.passed, self.changed = order, seen, True
        return address

    def _from_dlpack(self, tensor: Any, stream: int) -> tuple[int, tuple[Any, ...]]:
        kind, place = tensor.__dlpack_device__()
        if kind in dlpack.HOSTS:
            place, waiting = _HOST, None
        elif kind in (dlpack.CUDA, dlpack.ROCM, dlpack.MANAGED):
            # The producer makes this stream wait for its own work. DLPack calls CUDA's default stream 1.
            place, waiting = _ANY_GPU if kind == dlpack.MANAGED else place, stream or int(kind != dlpack.ROCM)
        else:
            raise self._refusal(f"is on a DLPack device of type {kind}: move it to {self._device.card}")
        address, dtype, shape, strides, writable = dlpack.describe(tensor, waiting)
        return address, (dtype, shape, strides, place, writable)

    def _from_interface(self, tensor: Any, stream: int) -> tuple[int, _Layout | None]:
        for attribute, place in (("__cuda_array_interface__", _ANY_GPU), ("__array_interface__", _HOST)):
            if (stated := getattr(tensor, attribute, None)) is not None:
                dtype, (address, read_only) = np.dtype(stated["typestr"]), stated["data"]
                strides = stated.get("strides") and [stride / dtype.itemsize for stride in stated["strides"]]
                if stated.get("stream") not in (None, stream or 1):
                    self._device.synchronize(0 if stated["stream"] == 1 else stated["stream"])
                # The interface has no bfloat16, and libraries pass it as two opaque bytes.
                name = "bf16" if dtype == np.dtype("V2") else str(dtype)
                return address, _Layout(name, stated["shape"], strides, place, not read_only)
        if isinstance(tensor, ctypes.c_void_p):
            return tensor.value or 0, None
        if hasattr(tensor, "__int__") and not isinstance(tensor, bool | float | np.floating):
            return int(tensor), None  # a driver's pointer object
        raise self._refusal(f"is {brief(tensor)}: pass a tensor, an array or a device pointer")

    def _refusal(self, text: str) -> InputError:
        return InputError(f"{self.name} {text}", self.name)

    def _check(self, layout: _Layout) -> AxisOrder | None:
        card = self._device.card
        if layout.place not in ((_HOST,) if card.kind == "cpu" else (card.ordinal, _ANY_GPU)):
            where = {_HOST: "in host memory", _ANY_GPU: "on a GPU"}.get(
                layout.place, f"on GPU {layout.place}"
            )
            raise self._refusal(
                f"is {where} and the dispatcher is on {card.kind}:{card.ordinal}: "
                "move it, or make a Dispatcher with that device"
            )
        if self._dtype in PACKED:
            pairs = layout.dtype.endswith("x2") and canonical_dtype(layout.dtype) == self._dtype
            if not pairs and layout.dtype.removeprefix("torch.") != "uint8":
                raise self._refusal(
                    f"has type {layout.dtype} and the problem needs {self._dtype}: "
                    "pack it two to a byte, as uint8"
                )
        elif canonical_dtype(layout.dtype) != self._dtype:
            raise self._refusal(f"has type {layout.dtype} and the problem needs {self._dtype}: convert it")
        if self.output and not layout.writable:
            raise self._refusal("is read-only, and the kernel writes it: pass a writable tensor")
        return axis_order(self.name, self._shape, self._view, layout.shape, layout.strides)


class Tensors:
    """The tensors of one problem. One thread may use it at a time."""

    def __init__(self, built: BuiltCatalog, problem: Problem, device: Device) -> None:
        self._view = framework_view(problem)
        self.slots = [
            Slot(name, dtype, shape, built.tensors[name].output, self._view, device)
            for name, (dtype, shape) in built.buffers(problem).items()
        ]
        self._names = set(built.tensors)
        self._leading: dict[str, object] = {name: tensor.shape[:1] for name, tensor in built.tensors.items()}
        self._apart = [(a, b) for a in self.slots for b in self.slots if a.output and a is not b]

    def addresses(self, buffers: Mapping[str, Any], stream: int) -> dict[str, int]:
        """This runs on every launch, so a PyTorch tensor like the last one is taken without a call."""
        if buffers.keys() != self._names:
            names, given = ", ".join(slot.name for slot in self.slots), ", ".join(buffers) or "nothing"
            raise InputError(f"the kernels take {names}, not {given}: pass each by name")
        found, changed = {}, False
        for slot in self.slots:
            t = buffers[slot.name]
            if type(t) is slot.torch_type and (t.dtype, t.shape, t.stride(), t.get_device()) == slot.passed:
                address = t.data_ptr()
            else:
                address = t if type(t) is int and slot.passed is None else slot.address(t, stream)
            if slot.changed:
                changed = True
            found[slot.name] = address
            if address % ALIGNMENT or not 0 < address < 2**64:
                raise InputError(
                    f"{slot.name} is at {address:#x}, and the kernels need an address that is a multiple of "
                    f"{ALIGNMENT} and not null: copy it to a buffer of its own",
                    slot.name,
                )
        if changed:
            self._check_together()
        for a, b in self._apart:
            if -b.size < found[b.name] - found[a.name] < a.size:
                raise InputError(
                    f"{a.name} overlaps {b.name}, and is written: give it its own memory", a.name
                )
        return found

    def _check_together(self) -> None:
        orders = {slot.name: slot.order for slot in self.slots if slot.order}
        check_agreement(orders, self._leading, self._view)
        if not self._view.customary and set(orders.values()) == {AxisOrder(viewed=True, certain=False)}:
            _warn_of_view(", ".join(orders), self._view.name)
        for slot in self.slots:
            slot.changed = False


@cache  # so that it is said once
def _warn_of_view(names: str, view: str) -> None:
    log.warning(
        "the tensors with equal extents (%s) are all %s, so the kernels take their axes in the order of "
        "their strides, not of their shapes: pass contiguous copies if that is not meant",
        *(names, view),
    )


def current_stream(buffers: Mapping[str, Any], ordinal: int) -> int:
    """PyTorch's current stream if a buffer is a tensor of its own on a GPU, and otherwise the default stream."""
    if (torch := sys.modules.get("torch")) is None:
        return 0
    for tensor in buffers.values():
        if getattr(tensor, "is_cuda", False):
            break
    else:
        return 0
    try:
        return torch._C._cuda_getCurrentRawStream(ordinal)  # type: ignore[no-any-return]
    except AttributeError:  # the public way builds a Stream object, which takes several microseconds
        return int(torch.cuda.current_stream(ordinal).cuda_stream)


def stream_handle(stream: Any) -> int:
    """From a handle, or a stream of PyTorch, CuPy, hip-python or cuda-bindings."""
    handle = getattr(stream, "cuda_stream", None)
    if handle is None:
        handle = (
            stream.__cuda_stream__()[1]
            if hasattr(stream, "__cuda_stream__")
            else getattr(stream, "ptr", stream)
        )
    if isinstance(handle, Integral) or not isinstance(handle, float | str | bytes):
        with suppress(TypeError, ValueError):
            if 0 <= int(handle) < 2**64:
                return int(handle)
    raise InputError(f"stream is {brief(stream)}: pass a stream object or its handle", "stream")
