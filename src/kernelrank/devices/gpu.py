"""A GPU, driven through a table of driver calls. HIP and CUDA differ only in that table."""

import ctypes
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelrank.core.records.plan import Kernel
from kernelrank.devices.base import Card, DeviceError, Function, OutOfMemory

Call = Callable[..., tuple[Any, ...]]

_OUT_OF_MEMORY = 2  # the same code in both drivers


@dataclass(frozen=True)
class Calls:
    """Each returns `(error, *results)`, as both bindings do. The comments give the arguments."""

    context: int  # what makes this card current: its ordinal in HIP, and its primary context in CUDA
    get_context: Call  # ()
    set_context: Call  # (context)
    clear_error: Call | None  # ()
    load_module: Call  # (path)
    get_function: Call  # (module, name)
    allow_shared: Call  # (function, bytes)
    unload_module: Call  # (module)
    launch: Call  # (function, grid x, y, z, block x, y, z, shared bytes, stream, params, extra)
    no_extra: Any
    allocate: Call  # (bytes)
    free: Call  # (address)
    allocate_host: Call  # (bytes)
    map_host: Call  # (host address, flags)
    fill: Call  # (address, byte, count, stream)
    write: Call  # (address, host address, bytes)
    read: Call  # (host address, address, bytes)
    create_stream: Call  # ()
    synchronize: Call  # (stream)
    create_event: Call  # ()
    record: Call  # (event, stream)
    elapsed_ms: Call  # (start, end)


def check(result: tuple[Any, ...], doing: str, clear_error: Call | None = None) -> Any:
    """What a driver call returned, or its error as an exception.

    HIP keeps a thread's last error until it is read, and PyTorch would raise it after its own next launch.
    """
    if result[0]:
        if clear_error:
            clear_error()
        kind = OutOfMemory if result[0] == _OUT_OF_MEMORY else DeviceError
        raise kind(f"{getattr(result[0], 'name', result[0])} while {doing}")
    return result[1] if len(result) > 1 else None


class GpuDevice:
    synchronous = False

    def __init__(self, card: Card, calls: Calls) -> None:
        self.card, self._calls = card, calls

    def activate(self) -> int | None:
        calls = self._calls
        result = calls.get_context()
        if result[0]:
            check(result, "asking for the current card", calls.clear_error)
        if (previous := int(result[1])) == calls.context:
            return None
        check(calls.set_context(calls.context), "opening the card", calls.clear_error)
        # A CUDA thread without a context is on card 0 already, and CUDA's runtime would give it this one.
        return previous if previous or self.card.ordinal else None

    def restore(self, previous: int | None) -> None:
        if previous is not None:
            check(
                self._calls.set_context(previous), "returning to the caller's card", self._calls.clear_error
            )

    def _call(self, doing: str, call: Call, *arguments: Any) -> Any:
        previous = self.activate()
        try:
            return check(call(*arguments), doing, self._calls.clear_error)
        finally:
            self.restore(previous)

    def load(self, path: Path, kernel: Kernel) -> Function:
        calls = self._calls
        module = self._call("loading a code object", calls.load_module, path)
        try:
            handle = self._call("finding the kernel", calls.get_function, module, kernel.symbol.encode())
            self._call("reserving shared memory", calls.allow_shared, handle, kernel.shared_bytes)
        except DeviceError:
            with suppress(DeviceError):
                self._call("unloading a code object", calls.unload_module, module)
            raise
        return Function(handle, kernel)

    def launch(self, function: Function, grid: tuple[int, int, int], params: int, stream: int) -> None:
        """This is `_call` written out, since every dispatch pays for it."""
        calls, kernel = self._calls, function.kernel
        block = kernel.block, kernel.block_y, kernel.block_z
        previous = self.activate()
        try:
            result = calls.launch(
                function.handle, *grid, *block, kernel.shared_bytes, stream, params, calls.no_extra
            )
            if result[0]:
                check(result, "launching", calls.clear_error)
        finally:
            if previous is not None:
                self.restore(previous)

    def allocate(self, size: int) -> int:
        return int(self._call(f"allocating {size:,} bytes", self._calls.allocate, size))

    def free(self, address: int) -> None:
        self._call("freeing memory", self._calls.free, address)

    def allocate_shared(self, size: int) -> tuple[int, int]:
        host = int(self._call("allocating host memory", self._calls.allocate_host, size))
        return host, int(self._call("mapping host memory", self._calls.map_host, host, 0))

    def fill(self, address: int, byte: int, size: int, stream: int) -> None:
        self._call("filling memory", self._calls.fill, address, byte, size, stream)

    def write(self, address: int, data: bytes) -> None:
        host = ctypes.create_string_buffer(data, len(data))
        self._call("copying to the device", self._calls.write, address, ctypes.addressof(host), len(data))
        self.synchronize(0)  # a copy from pageable memory may return before it lands

    def read(self, address: int, size: int) -> bytes:
        host = ctypes.create_string_buffer(size)
        self._call("copying from the device", self._calls.read, ctypes.addressof(host), address, size)
        return host.raw

    def create_stream(self) -> int:
        return int(self._call("creating a stream", self._calls.create_stream))

    def synchronize(self, stream: int) -> None:
        self._call("waiting for the device", self._calls.synchronize, stream)

    def create_event(self) -> Any:
        return self._call("creating an event", self._calls.create_event)

    def record(self, event: Any, stream: int) -> None:
        self._call("recording an event", self._calls.record, event, stream)

    def elapsed_us(self, start: Any, end: Any) -> float:
        return 1000 * float(self._call("reading an event", self._calls.elapsed_ms, start, end))
