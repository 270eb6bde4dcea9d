"""The one interface to HIP, CUDA and the CPU. Memory, streams and events are plain handles."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from kernelrank.core.errors import KernelrankError
from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.records.plan import Kernel


class DeviceError(KernelrankError):
    """A driver call failed."""


class OutOfMemory(DeviceError):
    pass


class Unavailable(KernelrankError):
    """This machine has no such device. `expected` says that nothing suggests it should."""

    def __init__(self, message: str, expected: bool = False) -> None:
        super().__init__(message)
        self.expected = expected


@dataclass(frozen=True)
class Card:
    """One device of this machine.

    `ordinal` counts the cards that this process may see, and `address` names the card whatever the mask.
    `runtime` is the driver as loaded. `cache_bytes` adds up the last cache levels.
    """

    kind: str
    ordinal: int
    address: str
    info: DeviceInfo
    runtime: str
    cache_bytes: int

    def __str__(self) -> str:
        return f"{self.kind}:{self.ordinal} ({self.address})"


class Function(NamedTuple):
    handle: Any
    kernel: Kernel


class Device(Protocol):
    """Calls that take a stream (0 is the default one) only queue work, unless the device is `synchronous`.

    Each call acts on this card, and leaves the calling thread's current card, which is also PyTorch's, as it was.
    """

    card: Card
    synchronous: bool

    def activate(self) -> Any:
        """Make this the calling thread's current card, which saves later calls the switch.

        It returns what `restore` needs, or None if there is nothing to restore.
        """

    def restore(self, previous: Any) -> None: ...

    def load(self, path: Path, kernel: Kernel) -> Function: ...

    def launch(self, function: Function, grid: tuple[int, int, int], params: int, stream: int) -> None:
        """`params` is the address of an array of pointers, one to each argument."""

    def allocate(self, size: int) -> int: ...

    def free(self, address: int) -> None: ...

    def allocate_shared(self, size: int) -> tuple[int, int]:
        """Host memory that running kernels see: its address on the host, and on the device."""

    def fill(self, address: int, byte: int, size: int, stream: int) -> None: ...

    def write(self, address: int, data: bytes) -> None: ...

    def read(self, address: int, size: int) -> bytes:
        """Like `write`, this does not wait for a stream: synchronize first."""

    def create_stream(self) -> int: ...

    def synchronize(self, stream: int) -> None: ...

    def create_event(self) -> Any: ...

    def record(self, event: Any, stream: int) -> None: ...

    def elapsed_us(self, start: Any, end: Any) -> float: ...
