"""A descriptor tree: its files by kind and id, each accepted or rejected as hipDNN's loader would."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from kernelrank.core.errors import InputError, brief
from kernelrank.core.files import read_bytes

ADAPTERS = ("tree_data", "native", "static_order", "table", "linear_data", "mlp_data", "custom_library")
RANKER_ROLE = "sort_kernel_catalog"
ROLES = (RANKER_ROLE, "predict_engine", "predict_applicable_kernels")

# For each kind: the keys that it must have, then those that it may have.
_KEYS = {
    "ued": (
        "",
        "metadata slots shared_workspace revision knobs graph_match sdk_version behavior_notes "
        f"numerical_notes {' '.join(ROLES)}",
    ),
    "kmd": ("fields", "revision"),
    "kdp": ("engine dispatch matchers kernelDescriptors", "arch slot"),
    "ukd": ("", "kernel_source sources metadata priority arch"),
    "umd": ("scope match_symbol", "revision"),
    "udd": ("dispatch_symbol", ""),
    "uhd": (
        "adapter",
        "features_signature features_hash categorical_encoding objective score trained_against "
        + " ".join(ADAPTERS),
    ),
}
_VERSIONS = dict.fromkeys(("ued", "kdp", "ukd"), ("1.0", "1.1")) | {"uhd": ("1.0", "1.1", "1.2")}
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_REVISION = re.compile(r"([0-9]{1,9})\.([0-9]{1,9})")


@dataclass(frozen=True)
class Descriptor:
    """`fault` says why hipDNN skips the file, if it does. `data` is empty if it is not a JSON object."""

    kind: str
    path: Path
    data: Mapping[str, Any]
    fault: str = ""

    @property
    def id(self) -> str:
        return str(self.data.get("id", "")).lower()

    @property
    def name(self) -> str:
        return str(self.data.get("name", ""))

    @property
    def revision(self) -> str:
        return str(self.data.get("revision", "1.0"))

    def checked(self) -> "Descriptor":
        if self.fault:
            raise InputError(f"{self.path}: {self.fault}")
        return self


@dataclass(frozen=True)
class Tree:
    """`pending` holds files that are about to be written. They are read in place of those on disk."""

    root: Path
    pending: Mapping[Path, bytes] = field(default_factory=dict)
    _parsed: dict[str, list[Descriptor]] = field(default_factory=dict, init=False, repr=False, compare=False)

    def read(self, path: Path) -> bytes:
        return self.pending[path] if path in self.pending else read_bytes(path)

    def exists(self, path: Path) -> bool:
        return path in self.pending or path.is_file()

    @cached_property
    def _paths(self) -> list[Path]:
        if not self.root.is_dir():
            raise InputError(f"{self.root} is not a folder: name the one that holds the engine's .ued.json")
        return sorted({*(path for path in self.root.rglob("*.json") if not path.is_dir()), *self.pending})

    def paths(self, kind: str) -> list[Path]:
        return [path for path in self._paths if path.name.endswith(f".{kind}.json")]

    def all(self, kind: str) -> list[Descriptor]:
        if kind not in self._parsed:
            self._parsed[kind] = [parse(kind, path, self.read(path)) for path in self.paths(kind)]
        return self._parsed[kind]

    def find(self, kind: str, wanted: object, user: Descriptor) -> Descriptor:
        """The descriptor that `user` links to. Copies may repeat an id; files that differ may not."""
        found = [d for d in self.all(kind) if d.id == str(wanted).lower()]
        if not found:
            broken = next((d for d in self.all(kind) if not d.data), None)
            fix = f"Is it {broken.path}? There, {broken.fault}" if broken else "Restore it, or correct the id"
            raise InputError(
                f"{user.path} has a dangling id: no .{kind}.json under {self.root} is {brief(wanted)}. {fix}"
            )
        return single(found)


def single(copies: list[Descriptor]) -> Descriptor:
    first = copies[0].checked()
    for other in copies:
        if other.data != first.data:
            raise InputError(
                f"{first.path} and {other.path} differ but share the id {first.id}, so hipDNN drops both: "
                "remove one"
            )
    return first


def parse(kind: str, path: Path, content: bytes) -> Descriptor:
    try:
        text = content.decode("utf-8-sig")
        data = json.loads(text, object_pairs_hook=_distinct if kind == "uhd" else None, parse_constant=_no)
    except (ValueError, RecursionError) as error:
        pointer = content.startswith(b"version https://git-lfs")
        fix = "run `git lfs pull`" if pointer else "correct or restore it"
        return Descriptor(kind, path, {}, f"hipDNN cannot read this as UTF-8 JSON ({error}): {fix}")
    return describe(kind, path, data)


def describe(kind: str, path: Path, data: object) -> Descriptor:
    if not isinstance(data, dict):
        return Descriptor(kind, path, {}, f"a {kind.upper()} must be a JSON object, not {brief(data)}")
    return Descriptor(kind, path, data, _fault(kind, data))


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError("an object repeats a key")
    return record


def _no(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


def _fault(kind: str, data: Mapping[str, Any]) -> str:
    required, optional = (keys.split() for keys in _KEYS[kind])
    required = ["version", "id", "name", *required, *["metadata"] * (kind == "ued" and "slots" not in data)]
    if missing := [key for key in required if key not in data]:
        return f"hipDNN skips a {kind.upper()} that has no {missing[0]}: add it"
    if data["version"] not in _VERSIONS.get(kind, ("1.0",)):
        return f'version {brief(data["version"])} is a file format that this release cannot read: use "1.0"'
    if unknown := unknown_keys(data, required + optional):
        return f"hipDNN skips a {kind.upper()} with the unknown key {brief(unknown[0])}: remove it"
    against = data.get("trained_against")
    slot_keys = {*data, *(against if isinstance(against, dict) else ())} & {"slots", "slot", "kmds"}
    if slot_keys and data["version"] == "1.0":
        return f'hipDNN skips a {kind.upper()} of version 1.0 that has {slot_keys.pop()}: use version "1.1"'
    if not is_uuid(data["id"]):
        return f"the id {brief(data['id'])} is not a UUID: correct it"
    if not isinstance(data["name"], str) or not data["name"]:
        return f"the name must be text, not {brief(data['name'])}"
    if parse_revision(data.get("revision", "1.0")) is None:
        return f'the revision must be "major.minor", not {brief(data["revision"])}'
    return ""


def unknown_keys(data: Iterable[str], known: Iterable[str]) -> list[str]:
    allowed = {"provenance", *known}
    return [key for key in data if key not in allowed and not key.startswith(("x-", "_"))]


def is_uuid(value: object) -> bool:
    return isinstance(value, str) and bool(_UUID.fullmatch(value))


def parse_revision(value: object) -> tuple[int, int] | None:
    match = _REVISION.fullmatch(value) if isinstance(value, str) else None
    return (int(match[1]), int(match[2])) if match else None


def text_list(owner: Descriptor, key: str) -> list[str]:
    values = owner.data.get(key, [])
    if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
        raise InputError(f"{owner.path}: {key} must be a list of text, not {brief(values)}")
    return values
