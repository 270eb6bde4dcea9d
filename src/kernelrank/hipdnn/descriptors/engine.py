"""An engine of a descriptor tree, with its kernels. Whatever hipDNN would drop in silence is refused."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from kernelrank.core.errors import InputError, brief
from kernelrank.core.files import canonical_json
from kernelrank.core.records.problem import Scalar
from kernelrank.hipdnn.descriptors.dvc import require_pulled
from kernelrank.hipdnn.descriptors.tree import Descriptor, Tree, describe, is_uuid, parse, single, text_list

DEFAULT_ARCH = "default"

_TYPES = {"bool": "bool", "int": "int", "float": "float", "string": "str", "int_list": "list"}
_OP_WORDS = {
    "dgrad": "conv_dgrad",
    "wgrad": "conv_wgrad",
    "conv": "conv_fwd",
    "gemm": "gemm",
    "matmul": "gemm",
}
_HELPER_FAMILY = 2  # in AMD's dgrad and wgrad engines: steps that other kernels launch


@dataclass(frozen=True)
class Pack:
    descriptor: Descriptor
    arches: frozenset[str]
    matchers: tuple[Descriptor, ...]


@dataclass(frozen=True)
class Kernel:
    """`metadata` is completed with the KMD's defaults. No `arches` means any."""

    id: str
    name: str
    priority: int
    metadata: Mapping[str, Any]
    sources: Mapping[str, Any]
    arches: frozenset[str]
    pack: Pack
    path: Path
    helper: bool


@dataclass(frozen=True)
class Engine:
    tree: Tree
    ued: Descriptor
    kmd: Descriptor
    types: Mapping[str, str]
    defaults: Mapping[str, Any]
    knobs: tuple[str, ...]
    packs: tuple[Pack, ...]
    kernels: tuple[Kernel, ...]

    @property
    def name(self) -> str:
        return self.ued.name

    @property
    def op(self) -> str | None:
        """Descriptors do not state the operation, but the engine's name often does."""
        return next((op for word, op in _OP_WORDS.items() if word in self.name.lower()), None)

    @cached_property
    def arches(self) -> list[str]:
        """Every architecture that a pack or a kernel names."""
        return sorted({arch for kernel in self.kernels for arch in kernel.arches})

    def selectable(self, arch: str = DEFAULT_ARCH) -> list[Kernel]:
        return [kernel for kernel in self.kernels if not kernel.helper and admits(kernel.arches, arch)]

    def matchers(self, arch: str = DEFAULT_ARCH) -> dict[str, Descriptor]:
        return {m.id: m for pack in self.packs if admits(pack.arches, arch) for m in pack.matchers}

    def knob_values(self, kernel: Kernel) -> dict[str, Scalar]:
        """What a ranker may read of `kernel`."""
        return flatten({name: kernel.metadata[name] for name in self.knobs})

    def bindings(self, role: str) -> dict[str, list[str]]:
        """The UHD ids that the UED lists for `role`, by architecture."""
        stated = self.ued.data.get(role, {})
        if isinstance(stated, dict):
            lists = {arch: ids if isinstance(ids, list) else [ids] for arch, ids in stated.items()}
            if all(is_uuid(item) for ids in lists.values() for item in ids):
                return {arch: [item.lower() for item in ids] for arch, ids in lists.items()}
        raise InputError(f"{self.ued.path}: {role} must map each arch to UHD ids, not {brief(stated)}")


def admits(arches: frozenset[str], arch: str) -> bool:
    return not arches or arch == DEFAULT_ARCH or arch in arches


def flatten(values: Mapping[str, Any]) -> dict[str, Scalar]:
    """A list becomes `name[0]`, `name[1]` and so on."""
    flat: dict[str, Scalar] = {}
    for name, value in values.items():
        listed = isinstance(value, list | tuple)
        flat |= {f"{name}[{i}]": item for i, item in enumerate(value)} if listed else {name: value}
    return flat


def load_engine(tree: Tree, name: str | None = None) -> Engine:
    """The engine with this name or id, or the tree's only one."""
    ued = _choose(tree, name)
    require_pulled(ued.path.parent, models=False)
    kmd = tree.find("kmd", ued.data["metadata"], ued)
    types, defaults = _fields(kmd)
    knobs = tuple(text_list(ued, "knobs"))
    if unknown := [knob for knob in knobs if knob not in types]:
        raise InputError(
            f"{ued.path} lists the knob {brief(unknown[0])}, which {kmd.path} lacks: add it there"
        )
    packs = tuple(_pack(tree, descriptor) for descriptor in _pack_files(tree, ued))
    standalone: dict[str, list[Descriptor]] = {}
    if any(isinstance(entry, str) for pack in packs for entry in pack.descriptor.data["kernelDescriptors"]):
        for ukd in tree.all("ukd"):
            standalone.setdefault(ukd.id, []).append(ukd)
    has_helpers = bool(re.search("dgrad|wgrad", f"{ued.name} {ued.data.get('graph_match')}", re.IGNORECASE))
    kernels = tuple(
        _kernel(_ukd(tree, pack, entry, standalone), pack, types, defaults, has_helpers)
        for pack in packs
        for entry in pack.descriptor.data["kernelDescriptors"]
    )
    engine = Engine(tree, ued, kmd, types, defaults, knobs, packs, kernels)
    if not engine.selectable():
        raise InputError(
            f"no pack under {tree.root} has kernels for {ued.name}: "
            f"each .kdp.json must give {ued.id} as its engine"
        )
    _refuse_repeats(kernels)
    return engine


def _choose(tree: Tree, name: str | None) -> Descriptor:
    every = tree.all("ued")
    if not every:
        require_pulled(tree.root)
        raise InputError(f"{tree.root} holds no .ued.json: name the folder of the engine's descriptors")
    found = [ued for ued in every if name is None or name.lower() in (ued.name.lower(), ued.id)]
    names = ", ".join(sorted({ued.name or ued.path.name for ued in every})[:8])
    if not found:
        next((ued for ued in every if not ued.data), every[0]).checked()
        raise InputError(f"{tree.root} has no engine {brief(name)}, only {names}", "engine")
    if len({ued.id for ued in found}) > 1:
        raise InputError(
            f"{tree.root} holds several engines ({names}): name the folder of one, or pass --engine", "engine"
        )
    return single(found)


def _typed(value: Any, kind: str) -> Any:
    """`value` as the KMD type `kind`, or None. Only int to float widens."""
    if kind == "float" and type(value) is int and abs(value) < 2**63:
        return float(value)
    if type(value).__name__ != _TYPES[kind] or value in (math.inf, -math.inf):
        return None
    whole = value if kind == "int_list" else [value] if kind == "int" else []
    return value if all(type(item) is int and abs(item) < 2**63 for item in whole) else None


def _fields(kmd: Descriptor) -> tuple[dict[str, str], dict[str, Any]]:
    types: dict[str, str] = {}
    defaults = {}
    for entry in kmd.data["fields"] if isinstance(kmd.data["fields"], list) else [kmd.data["fields"]]:
        name, kind = (entry.get("name"), entry.get("type")) if isinstance(entry, dict) else (None, None)
        if not isinstance(name, str) or name in types or not isinstance(kind, str) or kind not in _TYPES:
            raise InputError(
                f"{kmd.path}: the field {brief(entry)} needs a name of its own and one of the types "
                + ", ".join(_TYPES)
            )
        types[name] = kind
        if "default_value" in entry:
            defaults[name] = _typed(entry["default_value"], kind)
            if defaults[name] is None:
                raise InputError(
                    f"{kmd.path}: the default of {brief(name)} is not of type {kind}: correct it"
                )
    return types, defaults


def _pack_files(tree: Tree, ued: Descriptor) -> list[Descriptor]:
    copies: dict[tuple[str, str], list[Descriptor]] = {}
    engines = {other.id for other in tree.all("ued")}
    for path in tree.paths("kdp"):
        content, near = tree.read(path), path.is_relative_to(ued.path.parent)
        # Other engines' packs run to hundreds of megabytes, so they are not parsed.
        if not near and ued.id.encode() not in content.lower():
            continue
        pack = parse("kdp", path, content)
        owner = str(pack.data.get("engine")).lower()
        if owner == ued.id or not pack.data:
            copies.setdefault((pack.checked().id, str(pack.data.get("arch"))), []).append(pack)
        elif near and owner not in engines:
            tree.find("ued", pack.checked().data["engine"], pack)
    return [single(same) for same in copies.values()]


def _pack(tree: Tree, kdp: Descriptor) -> Pack:
    tree.find("udd", kdp.data["dispatch"], kdp)
    if not isinstance(kdp.data["kernelDescriptors"], list):
        raise InputError(f"{kdp.path}: kernelDescriptors must be a list")
    matchers = tuple(tree.find("umd", wanted, kdp) for wanted in text_list(kdp, "matchers"))
    return Pack(kdp, frozenset(text_list(kdp, "arch")), matchers)


def _ukd(tree: Tree, pack: Pack, entry: object, standalone: Mapping[str, list[Descriptor]]) -> Descriptor:
    if not isinstance(entry, str):
        return describe("ukd", pack.descriptor.path, entry).checked()
    # A packaged tree repeats a kernel's id for each architecture.
    copies = [
        ukd
        for ukd in standalone.get(entry.lower(), [])
        if not pack.arches or any(admits(frozenset(text_list(ukd, "arch")), arch) for arch in pack.arches)
    ]
    return single(copies) if copies else tree.find("ukd", entry, pack.descriptor)


def _kernel(
    ukd: Descriptor, pack: Pack, types: Mapping[str, str], defaults: Mapping[str, Any], has_helpers: bool
) -> Kernel:
    def fault(cause: str) -> InputError:
        return InputError(
            f"{ukd.path}: kernel {brief(ukd.name, 100)} {cause}, so hipDNN drops its whole pack"
        )

    stated, priority = ukd.data.get("metadata", {}), ukd.data.get("priority", 0)
    sources = ukd.data.get("sources") or {"": ukd.data.get("kernel_source")}
    if not isinstance(sources, dict) or not all(isinstance(source, dict) for source in sources.values()):
        raise fault("needs a kernel_source")
    if not isinstance(stated, dict) or _typed(priority, "int") is None:
        raise fault("needs an object as its metadata and a whole number as its priority")
    if unknown := [name for name in stated if name not in types]:
        raise fault(f"has the field {brief(unknown[0])}, which the KMD does not declare")
    metadata = {name: _typed(stated.get(name, defaults.get(name)), kind) for name, kind in types.items()}
    if wrong := next((name for name, value in metadata.items() if value is None), None):
        if wrong not in stated:
            raise fault(f"lacks the field {brief(wrong)}, which has no default")
        raise fault(f"has {brief(stated[wrong])} for the {types[wrong]} field {brief(wrong)}")
    helper = ukd.data.get("x-helper", has_helpers and metadata.get("kernel_family") == _HELPER_FAMILY)
    arches = frozenset(text_list(ukd, "arch")) or pack.arches
    return Kernel(ukd.id, ukd.name, priority, metadata, sources, arches, pack, ukd.path, helper is True)


def _refuse_repeats(kernels: tuple[Kernel, ...]) -> None:
    for what, keys in (
        ("id", [kernel.id for kernel in kernels]),
        ("metadata", [canonical_json(kernel.metadata) for kernel in kernels]),
    ):
        uses, seen = Counter(keys), dict[str, list[Kernel]]()
        for key, kernel in zip(keys, kernels, strict=True):
            for other in seen.setdefault(key, []) if uses[key] > 1 else ():
                if not kernel.arches or not other.arches or kernel.arches & other.arches:
                    raise InputError(
                        f"{kernel.path}: kernels {brief(other.name, 100)} and {brief(kernel.name, 100)} have "
                        f"the same {what}, which hipDNN refuses: remove or change one"
                    )
            seen.setdefault(key, []).append(kernel)
