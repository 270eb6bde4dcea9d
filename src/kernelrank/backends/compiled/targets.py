"""The architectures that a catalog can be built for."""

from dataclasses import dataclass

from kernelrank.core.errors import InputError, brief
from kernelrank.devices.cpu import CPU_ARCHES, host_arch


@dataclass(frozen=True)
class Target:
    """`kind` is the kind of device that runs it. `lds_bytes` is the most that one block may use."""

    arch: str
    kind: str
    warp_size: int = 1
    lds_bytes: int = 0

    @property
    def suffix(self) -> str:
        return {"hip": ".hsaco", "cuda": ".cubin", "cpu": ".so"}[self.kind]


_GPUS = (
    Target("gfx950", "hip", 64, 160 * 1024),
    Target("gfx942", "hip", 64, 64 * 1024),
    Target("sm_90", "cuda", 32, 227 * 1024),
)
_TARGETS = {t.arch: t for t in (*_GPUS, *(Target(arch, "cpu") for arch in CPU_ARCHES))}
ARCHES = tuple(_TARGETS)


def find_target(arch: str) -> Target:
    """`cpu` means this machine's processor."""
    if target := _TARGETS.get(host_arch() if arch == "cpu" else arch):
        return target
    raise InputError(f"cannot build for {brief(arch)}: use {', '.join(t.arch for t in _GPUS)} or cpu")
