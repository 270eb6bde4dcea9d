"""A GPU, driven through a table of driver calls. HIP and CUDA differ only in that table."""

import ctypes
from collections.abc import Callable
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

    activate: Call  # ()
    load_module: Call  # (image)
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


def check(result: tuple[Any, ...], doing: str) -> Any:
    """What a driver call returned, or its error as an exception."""
    if result[0]:
        kind = OutOfMemory if result[0] == _OUT_OF_MEMORY else DeviceError
        raise kind(f"{getattr(result[0], 'name', result[0])} while {doing}")
    return result[1] if len(result) > 1 else None


class GpuDevice:
    synchronous = False

    def __init__(self, card: Card, calls: Calls) -> None:
        self.card, self._calls = card, calls
        self.activate()

    def activate(self) -> None:
        check(self._calls.activate(), "opening the card")

    def load(self, path: Path, kernel: Kernel) -> Function:
        module = check(self._calls.load_module(path.read_bytes()), "loading a code object")
        try:
            handle = check(self._calls.get_function(module, kernel.symbol.encode()), "finding the kernel")
            check(self._calls.allow_shared(handle, kernel.shared_bytes), "reserving shared memory")
        except DeviceError:
            self._calls.unload_module(module)
            raise
        return Function(handle, kernel)

    def launch(self, function: Function, grid: tuple[int, int, int], params: int, stream: int) -> None:
        calls, kernel = self._calls, function.kernel
        block = kernel.block, kernel.block_y, kernel.block_z
        result = calls.launch(
            function.handle, *grid, *block, kernel.shared_bytes, stream, params, calls.no_extra
        )
        if result[0]:
            check(result, "launching")

    def allocate(self, size: int) -> int:
        return int(check(self._calls.allocate(size), f"allocating {size:,} bytes"))

    def free(self, address: int) -> None:
        check(self._calls.free(address), "freeing memory")

    def allocate_shared(self, size: int) -> tuple[int, int]:
        host = int(check(self._calls.allocate_host(size), "allocating host memory"))
        return host, int(check(self._calls.map_host(host, 0), "mapping host memory"))

    def fill(self, address: int, byte: int, size: int, stream: int) -> None:
        check(self._calls.fill(address, byte, size, stream), "filling memory")

    def write(self, address: int, data: bytes) -> None:
        host = ctypes.create_string_buffer(data, len(data))
        check(self._calls.write(address, ctypes.addressof(host), len(data)), "copying to the device")
        self.synchronize(0)  # a copy from pageable memory may return before it lands

    def read(self, address: int, size: int) -> bytes:
        host = ctypes.create_string_buffer(size)
        check(self._calls.read(ctypes.addressof(host), address, size), "copying from the device")
        return host.raw

    def create_stream(self) -> int:
        return int(check(self._calls.create_stream(), "creating a stream"))

    def synchronize(self, stream: int) -> None:
        check(self._calls.synchronize(stream), "waiting for the device")

    def create_event(self) -> Any:
        return check(self._calls.create_event(), "creating an event")

    def record(self, event: Any, stream: int) -> None:
        check(self._calls.record(event, stream), "recording an event")

    def elapsed_us(self, start: Any, end: Any) -> float:
        return 1000 * float(check(self._calls.elapsed_ms(start, end), "reading an event"))
