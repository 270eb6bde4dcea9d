"""The models in a store: all that were trained, and for each operation and device the promoted one."""

import re
from dataclasses import replace
from pathlib import Path

from kernelrank.core.errors import InputError, brief
from kernelrank.core.files import digest
from kernelrank.core.records.device import GENERIC_NAME, DeviceInfo
from kernelrank.core.store.store import Store
from kernelrank.models import load
from kernelrank.models.file import SUFFIX
from kernelrank.models.model import Model


def _slug(text: str) -> str:
    return re.sub("[^a-z0-9_]+", "-", text.lower()).strip("-")[:80] or digest(text)


def _slot_name(op: str, device: DeviceInfo) -> str:
    parts = [device.name, f"{device.cu_count}cu" if device.cu_count else "", device.partition]
    return f"{_slug(op)}.{_slug(' '.join(parts))}"


def slot(store: Store, op: str, device: DeviceInfo) -> str:
    """The name under which one model is promoted, such as `rmsnorm.amd-instinct-mi355x-256cu`.

    A model that was promoted under ROCm's generic name for the card keeps that name, and so do its successors.
    """
    own, generic = _slot_name(op, device), _slot_name(op, replace(device, name=GENERIC_NAME))
    if (
        device.arch.startswith("gfx")
        and not promoted_path(store, own).exists()
        and promoted_path(store, generic).exists()
    ):
        return generic
    return own


def model_path(store: Store, model_id: str) -> Path:
    return store.root / "models" / (model_id + SUFFIX)


def promoted_path(store: Store, name: str) -> Path:
    return store.root / "promoted" / (name + SUFFIX)


def find(store: Store, name: str) -> Path:
    """The file of that name, or else of the store's model with that id or id prefix, or `latest`."""
    if Path(name).exists() or not re.fullmatch("[0-9a-f]+|latest", name):
        return Path(name)
    paths = sorted(store.root.glob(f"models/*{SUFFIX}"), key=lambda path: path.stat().st_mtime_ns)
    found = paths[-1:] if name == "latest" else [path for path in paths if path.stem.startswith(name)]
    if len(found) != 1:
        cause = "ambiguous" if found else "unknown"
        raise InputError(f"{cause} model {brief(name)} in {store.root}: give a model's file or its whole id")
    return found[0]


def promoted(store: Store, op: str, device: DeviceInfo) -> Model | None:
    path = promoted_path(store, slot(store, op, device))
    return load(path) if path.exists() else None
