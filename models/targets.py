"""The device that a request or a policy names, set against the devices that a model was trained on."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, replace
from functools import lru_cache

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.device import (
    ARCH,
    PRODUCTS,
    DeviceInfo,
    is_description,
    is_generic,
    names_product,
)
from kernelrank.core.records.problem import MAX_ELEMENTS, MAX_TEXT

_AMD_WORD = re.compile(r"AMD|INSTINCT|RADEON|MI\d+\w*")
_FIELDS = {field.name: field.type for field in fields(DeviceInfo)}


def parse_device(raw: object) -> DeviceInfo | None:
    """A product name such as `MI355X`, an arch such as `gfx950`, or an object with keys of DeviceInfo."""
    if raw is None or isinstance(raw, DeviceInfo):
        return raw
    if isinstance(raw, str):
        raw = {"arch" if ARCH.fullmatch(raw) else "name": raw}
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


def product_arch(name: str) -> str:
    """The arch of an AMD product, as of `AMD Instinct MI355X VF`, or nothing if it is not a known one."""
    return next((PRODUCTS[word][0] for word in sorted(_words(name)) if word in PRODUCTS), "")


def may_be_amd(device: DeviceInfo) -> bool:
    if device.arch:
        return device.arch.lower().startswith("gfx")
    return not names_product(device.name) or any(map(_AMD_WORD.fullmatch, _words(device.name)))


def _words(name: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", name.upper()))


def _same_product(a: DeviceInfo, b: DeviceInfo) -> bool:
    """`H100` names `NVIDIA H100 80GB HBM3`, but `MI300` does not name `MI300X`."""
    if is_description(a.name) and is_description(b.name):
        return a.name == b.name
    if names_product(a.name) and names_product(b.name):
        first, second = _words(a.name), _words(b.name)
        return first <= second or second <= first
    named, unnamed = (a, b) if names_product(a.name) else (b, a)
    if not named.arch and unnamed.arch and (arch := product_arch(named.name)):
        return arch == _base_arch(unnamed.arch)
    return may_be_amd(named) or not (is_generic(unnamed.name) or is_description(unnamed.name))


def partition_modes(partition: str) -> dict[str, str]:
    """`SPX/NPS1` states both kinds of mode, and `SPX` or `NPS1` only one."""
    compute, _, memory = re.sub(r"[\W_]+", " ", partition.upper()).partition("NPS")
    memory, _, after = memory.strip().partition(" ")
    return {kind: mode for kind, mode in (("compute", compute.strip() or after), ("memory", memory)) if mode}


def _base_arch(arch: str) -> str:
    """Without a target's features, as in `gfx950:sramecc+` or `sm_90a`."""
    return re.sub(r"(?<=^sm_\d\d)[a-z]$|:.*", "", arch.lower())


@lru_cache(maxsize=256)
def differences(asked: DeviceInfo, known: DeviceInfo) -> tuple[str, ...]:
    """How the two differ, weightiest first. What either leaves unstated does not count."""
    found = []
    if asked.arch and known.arch and _base_arch(asked.arch) != _base_arch(known.arch):
        found.append(f"arch {asked.arch}, not {known.arch}")
    if not _same_product(asked, known):
        found.append(f"product {asked.name or asked.arch}, not {known.name or known.arch}")
    if asked.cu_count and known.cu_count and asked.cu_count != known.cu_count:
        found.append(f"{asked.cu_count} CUs, not {known.cu_count}")
    modes = partition_modes(known.partition)
    if any(modes.get(kind, mode) != mode for kind, mode in partition_modes(asked.partition).items()):
        found.append(f"partition {asked.partition}, not {known.partition}")
    return tuple(found)


def distance(asked: DeviceInfo, known: DeviceInfo) -> tuple[bool, int, bool]:
    """Smaller is nearer. Another arch is further away than any other difference, and a name settles a tie."""
    found = differences(asked, known)
    unconfirmed = bool(asked.name) and asked.name != known.name and not names_product(known.name)
    return any(text.startswith("arch") for text in found), len(found), unconfirmed


@lru_cache(maxsize=256)
def resolve(asked: DeviceInfo | None, known: Sequence[DeviceInfo]) -> tuple[DeviceInfo, dict[str, int], str]:
    """The nearest of `known` with what `asked` states laid over it, its variables, and how they differ."""
    if asked is None:
        return known[0], known[0].variables, ""
    nearest = min(known, key=lambda device: distance(asked, device))
    device = replace(nearest, **{name: value for name, value in asdict(asked).items() if value})
    found = differences(asked, nearest)
    if not found:  # the fuller statement of the two. A card that could not name itself stays unnamed
        device = replace(device, partition=max(asked.partition, nearest.partition, key=len))
        if names_product(asked.name) and names_product(nearest.name):
            device = replace(device, name=max(asked.name, nearest.name, key=len))
    elif not asked.name and found[0].startswith("arch"):
        device = replace(device, name=asked.arch)
    elif not asked.arch:
        device = replace(device, arch=product_arch(asked.name) or device.arch)
    mismatch = f"the model was trained on {nearest}, and this device has {'; '.join(found)}" if found else ""
    return device, device.variables, mismatch
