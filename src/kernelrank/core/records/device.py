"""The kind of device that timings were taken on."""

from dataclasses import asdict, dataclass

from kernelrank.core.expr.expressions import DEVICE


@dataclass(frozen=True)
class DeviceInfo:
    """Imported tables state only some of this: 0 and empty text mean unknown.

    The numbers have hipDNN's names and units: bytes, bits for the bus, and kHz for the clock.
    """

    name: str
    arch: str = ""
    cu_count: int = 0
    partition: str = ""
    warp_size: int = 0
    lds_size: int = 0
    total_global_mem: int = 0
    memory_bus_width: int = 0
    memory_clock_rate: int = 0

    @property
    def identity(self) -> tuple[str, str, int, str]:
        """What must match for timings to be comparable. H100 and H200 differ only in the name."""
        return self.name, self.arch, self.cu_count, self.partition

    @property
    def peak_memory_bandwidth(self) -> int:
        """Bytes a second."""
        return 2 * self.memory_clock_rate * 1000 * self.memory_bus_width // 8

    @property
    def variables(self) -> dict[str, int]:
        """The `device.` names that expressions may read. Unknown values stay unbound."""
        values = asdict(self) | {"peak_memory_bandwidth": self.peak_memory_bandwidth}
        return {DEVICE + name: value for name, value in values.items() if isinstance(value, int) and value}

    def __str__(self) -> str:
        units = f"{self.cu_count} CU{'s' * (self.cu_count > 1)}" if self.cu_count else ""
        details = [self.arch if self.arch != self.name else "", units, self.partition]
        return f"{self.name} ({', '.join(filter(None, details))})" if any(details) else self.name
