"""The kind of device that timings were taken on."""

import re
from dataclasses import asdict, dataclass

from kernelrank.core.expr.expressions import DEVICE

ARCH = re.compile(r"(gfx[0-9a-f]+|sm_\d+[a-z]?)(:.*)?", re.IGNORECASE)

# The arch and CU count of products with one size. MI250 and MI250X count one die, which a process sees as a device.
PRODUCTS = {
    "MI355X": ("gfx950", 256),
    "MI350X": ("gfx950", 256),
    "MI325X": ("gfx942", 304),
    "MI300X": ("gfx942", 304),
    "MI300A": ("gfx942", 228),
    "MI250X": ("gfx90a", 110),
    "MI250": ("gfx90a", 104),
    "MI210": ("gfx90a", 104),
    "MI100": ("gfx908", 120),
}

GENERIC_NAME = "AMD Radeon Graphics"
_GENERIC = re.compile(r"\s*(AMD[ _]+)?Radeon ?(\(TM\))?[ _]*Graphics\s*", re.IGNORECASE)
_DESCRIPTION = "GPU with "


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


def is_generic(name: str) -> bool:
    """ROCm says `AMD Radeon Graphics` of any card that its libdrm does not know, which is often an MI355X."""
    return bool(_GENERIC.fullmatch(name))


def name_from_pci_id(pci_id: str) -> str:
    return f"{_DESCRIPTION}PCI id {pci_id}"


def name_from_memory(device: DeviceInfo) -> str:
    memory, clock = device.total_global_mem / 2**30, device.memory_clock_rate // 1000
    return f"{_DESCRIPTION}{memory:.0f} GiB at {clock} MHz" if memory else "unknown"


def is_description(name: str) -> bool:
    """One of the two names above, which keep the timings of unnamed AMD products apart."""
    return name.startswith(_DESCRIPTION)


def names_product(name: str) -> bool:
    """An imported table that states no product has its arch, or `unknown`, in that place."""
    return not (name in ("", "unknown") or ARCH.fullmatch(name) or is_generic(name) or is_description(name))
