"""What the amdgpu kernel driver says of a card, which does not depend on the ROCm that is installed."""

import platform
from pathlib import Path

SYSFS = Path("/sys")

# By PCI device id, spelled as in libdrm's amdgpu.ids. VF is a virtual function, as a virtual machine sees the card.
_INSTINCTS = {
    "738c": "MI100",
    "7408": "MI250X",
    "740c": "MI250X / MI250",
    "740f": "MI210",
    "74a0": "MI300A",
    "74a1": "MI300X",
    "74a2": "MI308X",
    "74a5": "MI325X",
    "74a8": "MI308X HF",
    "74a9": "MI300X HF",
    "74b5": "MI300X VF",
    "74b6": "MI308X",
    "74b9": "MI325X VF",
    "74bd": "MI300X HF",
    "75a0": "MI350X",
    "75a3": "MI355X",
    "75b0": "MI350X VF",
    "75b3": "MI355X VF",
}


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _folder(address: str) -> Path:
    """The driver numbers a card's partitions as PCI functions, which do not exist on the bus."""
    own = SYSFS / "bus/pci/devices" / address
    return own if own.is_dir() else own.with_suffix(".0")


def pci_id(address: str) -> str:
    return _read(_folder(address) / "device").removeprefix("0x")


def product(address: str) -> str:
    """Empty unless it is a known Instinct card."""
    model = _INSTINCTS.get(pci_id(address))
    return f"AMD Instinct {model}" if model else ""


def partition(address: str) -> str:
    """The compute and memory partition modes, such as `SPX/NPS1`."""
    modes = (_read(_folder(address) / f"current_{kind}_partition") for kind in ("compute", "memory"))
    return "/".join(filter(None, modes))


def version() -> str:
    """AMD's packaged driver states a version. The one that comes with Linux has none but the kernel's."""
    module = SYSFS / "module/amdgpu"
    return _read(module / "version") or (f"of Linux {platform.release()}" if module.is_dir() else "")
