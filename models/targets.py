"""The device that a request or a policy names, set against the devices that a model was trained on."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, replace
from functools import lru_cache

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.records.problem import MAX_ELEMENTS, MAX_TEXT

_ARCH = re.compile(r"(gfx[0-9a-f]+|sm_\d+[a-z]?)(:.*)?", re.IGNORECASE)
_FIELDS = {field.name: field.type for field in fields(DeviceInfo)}


def parse_device(raw: object) -> DeviceInfo | None:
    """A product name such as `MI355X`, an arch such as `gfx950`, or an object with keys of DeviceInfo."""
    if raw is None or isinstance(raw, DeviceInfo):
        return raw
    if isinstance(raw, str):
        raw = {"arch" if _ARCH.fullmatch(raw) else "name": raw}
    if not isinstance(raw, Mapping):
        raise InputError(f"device must be a name, an arch or an object, not {brief(raw)}", "device")
    for name, value in raw.items():
        if name not in _FIELDS:
            raise InputError(
                f"a device has no key {brief(name)}: its keys are {', '.join(_FIELDS)}", "device"
            )
        if _FIELDS[name] is str:
            if not (isinstance(value, str) and len(value) <= MAX_TEXT and value.isprintable()):
                raise InputError(f"device.{name} must be short text, not {brief(value)}", f"device.{name}")
        elif type(value) is not int or not 0 <= value <= MAX_ELEMENTS:
            raise InputError(f"device.{name} must be a whole number, not {brief(value)}", f"device.{name}")
    return DeviceInfo(**{"name": "", **raw})


def names_product(name: str) -> bool:
    """An imported table that states no product has its arch, or `unknown`, in that place."""
    return name not in ("", "unknown") and not _ARCH.fullmatch(name)


def _same_product(a: str, b: str) -> bool:
    """`H100` names `NVIDIA H100 80GB HBM3`, but `MI300` does not name `MI300X`."""
    if not (names_product(a) and names_product(b)):
        return True
    first, second = (set(re.findall(r"[^\W_]+", name.lower())) for name in (a, b))
    return first <= second or second <= first


def _base_arch(arch: str) -> str:
    """Without a target's features, as in `gfx950:sramecc+` or `sm_90a`."""
    return re.sub(r"(?<=^sm_\d\d)[a-z]$|:.*", "", arch.lower())


@lru_cache(maxsize=256)
def differences(asked: DeviceInfo, known: DeviceInfo) -> tuple[str, ...]:
    """How the two differ, weightiest first. What either leaves unstated does not count."""
    found = []
    if asked.arch and known.arch and _base_arch(asked.arch) != _base_arch(known.arch):
        found.append(f"arch {asked.arch}, not {known.arch}")
    if not _same_product(asked.name, known.name):
        found.append(f"product {asked.name}, not {known.name}")
    if asked.cu_count and known.cu_count and asked.cu_count != known.cu_count:
        found.append(f"{asked.cu_count} CUs, not {known.cu_count}")
    if asked.partition and known.partition and asked.partition.lower() != known.partition.lower():
        found.append(f"partition {asked.partition}, not {known.partition}")
    return tuple(found)


def distance(asked: DeviceInfo, known: DeviceInfo) -> tuple[bool, int]:
    """Smaller is nearer. Another arch is further away than any other difference."""
    found = differences(asked, known)
    return any(text.startswith("arch") for text in found), len(found)


@lru_cache(maxsize=256)
def resolve(asked: DeviceInfo | None, known: Sequence[DeviceInfo]) -> tuple[DeviceInfo, dict[str, int], str]:
    """The nearest of `known` with what `asked` states laid over it, its variables, and how they differ."""
    if asked is None:
        return known[0], known[0].variables, ""
    nearest = min(known, key=lambda device: distance(asked, device))
    device = replace(nearest, **{name: value for name, value in asdict(asked).items() if value})
    found = differences(asked, nearest)
    if not found and names_product(nearest.name):
        device = replace(device, name=max(asked.name, nearest.name, key=len))
    mismatch = f"the model was trained on {nearest}, and this device has {'; '.join(found)}" if found else ""
    return device, device.variables, mismatch
