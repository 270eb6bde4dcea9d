"""Who else is using a card, as far as its driver says."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

from kernelrank.devices.base import Card

_KFD = Path("/sys/class/kfd/kfd")
_LEAST_BYTES = 2**24  # a process that has only listed the cards holds less on each
_ANSWER_S = 30


def other_users(card: Card, kfd: Path = _KFD) -> list[str] | None:
    """A few words on each other process that holds memory on the card, or None if that cannot be seen."""
    if card.kind == "cpu":
        load, cores = os.getloadavg()[0], os.cpu_count() or 1
        return [f"a load of {load:.1f} on {cores} cores"] if load > cores else []
    with suppress(OSError, ValueError, LookupError, subprocess.SubprocessError):
        held = _amd(card.address, kfd) if card.kind == "hip" else _nvidia(card.address)
        return [
            f"process {pid} holds {size / 2**20:,.0f} MiB"
            for pid, size in sorted(held.items())
            if size >= _LEAST_BYTES and pid != os.getpid()
        ]
    return None


def _amd(address: str, kfd: Path) -> dict[int, int]:
    """The kernel driver lists each GPU under its PCI location, and each process's memory under the GPU's id."""
    domain, bus, device, function = (int(text, 16) for text in address.replace(".", ":").split(":"))
    wanted = {"domain": str(domain), "location_id": str(bus << 8 | device << 3 | function)}
    for node in kfd.glob("topology/nodes/*"):
        try:
            properties = dict(
                line.split(maxsplit=1) for line in (node / "properties").read_text().splitlines()
            )
        except PermissionError:  # a card that was granted to another job
            continue
        if wanted.items() <= properties.items():
            held = {}
            for path in kfd.glob(f"proc/*/vram_{int((node / 'gpu_id').read_text())}"):
                with suppress(FileNotFoundError):  # it has just ended
                    held[int(path.parent.name)] = int(path.read_text())
            return held
    raise LookupError(address)


def _nvidia(address: str) -> dict[int, int]:
    command = ["nvidia-smi", "--query-compute-apps=gpu_uuid,pid,used_memory", "--format=csv,noheader,nounits"]
    listed = subprocess.run(command, capture_output=True, text=True, check=True, timeout=_ANSWER_S).stdout
    rows = [line.split(", ") for line in listed.splitlines() if line.startswith(address)]
    return {int(pid): int(mib) * 2**20 for _, pid, mib in rows}
