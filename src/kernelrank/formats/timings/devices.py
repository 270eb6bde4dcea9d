"""The device of imported timings: what the table states, else `--device`, else what the file's name says."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.device import PRODUCTS, DeviceInfo, is_generic

_ARCH = r"gfx(?:9[0-9][0-9a-c]|1[0-9]{3})|sm_[0-9]{2,3}"


def parse_device(text: str) -> DeviceInfo:
    """A name, an architecture and a CU count, or some of them, with commas between: `MI355X`, `gfx942,304`."""
    name, arch, cu_count = "", "", 0
    for part in filter(None, map(str.strip, text.split(","))):
        if re.fullmatch(f"({_ARCH})(:.*)?", part.lower()):
            arch = part.lower().partition(":")[0]
        elif part.isdecimal() and len(part) < 6:
            cu_count = int(part)
        else:
            name = f"{name}, {part}" if name else part
    if not name and not arch:
        raise InputError(f"--device {brief(text)} names no device: use, for example, MI355X or gfx942,304")
    known_arch, known_count = PRODUCTS.get((name.upper().split() or [""])[-1], ("", 0))
    return DeviceInfo(name or arch, arch or known_arch, cu_count or known_count)


def resolve_device(
    stated: Mapping[str, Any], given: DeviceInfo | None, source: str
) -> tuple[DeviceInfo, list[str]]:
    """The device and notes on it. `stated` has the table's `device`, `arch`, `cu_count` and `partition`."""
    notes = []
    name, arch, partition = (
        " ".join(str(stated.get(key) or "").split()) for key in ("device", "arch", "partition")
    )
    arch, cu_count = arch.partition(":")[0], stated.get("cu_count") or 0
    if type(cu_count) not in (int, float) or not 0 <= cu_count < 100_000 or cu_count % 1:
        raise InputError(f"the CU count {brief(cu_count)} is not a whole number: correct it", "cu_count")
    if is_generic(name) and not given:
        notes.append(
            f"ROCm calls many products {brief(name)}: pass --device, so that their timings are kept apart"
        )
    if name and not (is_generic(name) and given):
        device = DeviceInfo(name) if arch or "," in name or name.isdecimal() else parse_device(name)
        if given and given.name.lower() not in f"{name} {arch}".lower():
            notes.append(f"the table states the device {brief(name)}, so --device was not used")
        elif given:
            device = replace(
                device, arch=device.arch or given.arch, cu_count=device.cu_count or given.cu_count
            )
    elif given and arch and given.arch not in ("", arch):
        raise InputError(
            f"the table is for {brief(arch)}, but --device is {given}: correct the flag", "device"
        )
    elif given or arch:
        device = given or DeviceInfo(arch)
    elif found := re.search(f"({_ARCH})(?:([0-9a-f]{{2,3}})\\.)?", Path(source).name.lower()):
        # MIOpen names its databases for the architecture and the CU count in hex, or in decimal after `_`.
        device = DeviceInfo(found[1], found[1], int(found[2] or "0", 16))
        notes.append(
            f"no device is stated, so {found[1]} was taken from the file's name: --device names another"
        )
    else:
        device = DeviceInfo("unknown")
        notes.append("no device is stated: pass --device, so that timings from different GPUs are kept apart")
    count = int(cu_count) or device.cu_count
    return replace(device, arch=arch or device.arch, cu_count=count, partition=partition), notes
