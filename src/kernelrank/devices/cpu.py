"""One CPU core as a device. Its kernels are C functions that return how long they ran."""

import ctypes
import mmap
import platform
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.records.plan import Kernel
from kernelrank.devices.base import Card, DeviceError, Function, OutOfMemory

# Each level of the x86-64 ABI with the flags that it adds, best first.
_LEVELS = {
    "x86-64-v4": {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"},
    "x86-64-v3": {"avx2", "fma", "bmi2", "f16c", "movbe"},
    "x86-64": set[str](),
}
CPU_ARCHES = (*_LEVELS, "aarch64", "ppc64le", "riscv64")

_ASSUMED_CACHE_BYTES = 64 * 2**20  # where the system does not say


@cache
def _cpuinfo() -> dict[str, str]:
    first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    return {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in first.splitlines())}


def host_arch() -> str:
    if platform.machine() != "x86_64":
        return platform.machine()
    flags = set(_cpuinfo().get("flags", "").split())
    return next(level for level, needed in _LEVELS.items() if needed <= flags)


def cards() -> list[Card]:
    cache_bytes = 0
    with suppress(OSError, ValueError):
        sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        cache_bytes = sum(1024 * int(size.read_text().strip().removesuffix("K")) for size in sizes)
    info = DeviceInfo(_cpuinfo().get("model name") or f"{platform.machine()} CPU", host_arch(), cu_count=1)
    return [Card("cpu", 0, "cpu", info, " ".join(platform.libc_ver()), cache_bytes or _ASSUMED_CACHE_BYTES)]


def current_ordinal() -> int:
    return 0


class CpuDevice:
    """Events read a clock that runs only inside kernels and fills, as a GPU's would with its queue full."""

    synchronous = True

    def __init__(self, card: Card) -> None:
        self.card = card
        self._clock_ns = 0
        self._blocks: dict[int, mmap.mmap] = {}

    def activate(self) -> None:
        pass

    def restore(self, previous: None) -> None:
        pass

    def load(self, path: Path, kernel: Kernel) -> Function:
        try:
            library = ctypes.CDLL(str(path))
            handle = library[kernel.symbol]
        except (OSError, AttributeError) as error:
            raise DeviceError(f"{error} while loading a kernel") from error
        handle.argtypes, handle.restype = [ctypes.c_void_p], ctypes.c_int64
        return Function(handle, kernel)

    def launch(self, function: Function, grid: tuple[int, int, int], params: int, stream: int) -> None:
        elapsed_ns = function.handle(params)
        self._clock_ns += elapsed_ns

    def allocate(self, size: int) -> int:
        try:
            block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        except (OSError, OverflowError) as error:
            raise OutOfMemory(f"out of memory while allocating {size:,} bytes") from error
        address = ctypes.addressof(ctypes.c_char.from_buffer(block))
        self._blocks[address] = block
        return address

    def free(self, address: int) -> None:
        self._blocks.pop(address).close()

    def allocate_shared(self, size: int) -> tuple[int, int]:
        address = self.allocate(size)
        return address, address

    def fill(self, address: int, byte: int, size: int, stream: int) -> None:
        start = time.perf_counter_ns()
        ctypes.memset(address, byte, size)
        self._clock_ns += time.perf_counter_ns() - start

    def write(self, address: int, data: bytes) -> None:
        ctypes.memmove(address, data, len(data))

    def read(self, address: int, size: int) -> bytes:
        return bytes((ctypes.c_char * size).from_address(address))

    def create_stream(self) -> int:
        return 0

    def synchronize(self, stream: int) -> None:
        pass

    def create_event(self) -> list[int]:
        return [0]

    def record(self, event: list[int], stream: int) -> None:
        event[0] = self._clock_ns

    def elapsed_us(self, start: list[int], end: list[int]) -> float:
        return (end[0] - start[0]) / 1000


def open_card(card: Card) -> CpuDevice:
    return CpuDevice(card)
