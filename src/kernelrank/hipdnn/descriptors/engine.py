"""An engine of a descriptor tree, with its kernels. Whatever hipDNN would drop in silence is refused."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from kernelrank.core.errors import InputError, brief
from kernelrank.core.files import canonical_json
from kernelrank.core.records.problem import Scalar
from kernelrank.hipdnn.descriptors.dvc import require_pulled
from kernelrank.hipdnn.descriptors.tree import (
    RANKER_ROLE,
    Descriptor,
    Tree,
    describe,
    is_uuid,
    parse,
    single,
    text_list,
    unknown_keys,
)

DEFAULT_ARCH = "default"
GENERIC_TARGETS = {
    "gfx11-generic": tuple(f"gfx11{family}{number}" for family in "05" for number in range(4)),
    "gfx12-generic": ("gfx1200", "gfx1201"),
}

_TYPES = {"bool": "bool", "int": "int", "float": "float", "string": "str", "int_list": "list"}
# The first pattern that a name has decides. A fused operation is none of ours.
_OP_WORDS = {
    "bias|fused|moe|groupedmatmul|groupedgemm": None,
    "wgrad|wrw|conv.*(bwd|backward)(weight|filter)": "conv_wgrad",
    "dgrad|conv.*(bwd|backward)|(bwd|backward).*conv": "conv_dgrad",
    "conv(?!ert)": "conv_fwd",
    "gemm|matmul": "gemm",
}
_SLOT_KEYS = ("metadata", "knobs", RANKER_ROLE)
_DIRECT_FAMILY = 1  # in AMD's engines: kernels that are no implicit GEMM
_HELPER_FAMILY = 2  # in AMD's dgrad and wgrad engines: steps that other kernels launch


@dataclass(frozen=True)
class Pack:
    descriptor: Descriptor
    arches: frozenset[str]
    matchers: tuple[Descriptor, ...]


@dataclass(frozen=True)
class Kernel:
    """`metadata` is completed with the KMD's defaults. No `arches` means any. `targets` may be generic."""

    id: str
    name: str
    priority: int
    metadata: Mapping[str, Any]
    sources: Mapping[str, Any]
    arches: frozenset[str]
    pack: Pack
    path: Path
    helper: bool
    targets: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Engine:
    """A slotted engine runs one kernel from each of its `slots` in turn. This is then one `slot` of it."""

    tree: Tree
    ued: Descriptor
    kmd: Descriptor
    types: Mapping[str, str]
    defaults: Mapping[str, Any]
    knobs: tuple[str, ...]
    packs: tuple[Pack, ...]
    kernels: tuple[Kernel, ...]
    slot: str = ""
    slots: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"slot {self.slot} of {self.name}" if self.slot else self.name

    @property
    def name(self) -> str:
        return self.ued.name

    @property
    def op(self) -> str | None:
        """Descriptors do not state the operation, but the engine's name often does."""
        name = re.sub("[^a-z]", "", self.name.rpartition(":")[2].lower())
        return next((op for words, op in _OP_WORDS.items() if re.search(words, name)), None)

    @cached_property
    def arches(self) -> list[str]:
        """Every architecture that a pack or a kernel names."""
        return sorted({arch for kernel in self.kernels for arch in kernel.arches})

    def selectable(self, arch: str = DEFAULT_ARCH) -> list[Kernel]:
        return [kernel for kernel in self.kernels if not kernel.helper and admits(kernel.arches, arch)]

    def fp32_dw_kernels(self, arch: str = DEFAULT_ARCH) -> list[Kernel]:
        """The direct kernels of AMD's wgrad engine. They serve only an fp32 dW, and no other kernel does."""
        kernels = self.selectable(arch) if self.op == "conv_wgrad" else []
        return [kernel for kernel in kernels if kernel.metadata.get("kernel_family") == _DIRECT_FAMILY]

    def matchers(self, arch: str = DEFAULT_ARCH) -> dict[str, Descriptor]:
        return {m.id: m for pack in self.packs if admits(pack.arches, arch) for m in pack.matchers}

    def knob_values(self, kernel: Kernel) -> dict[str, Scalar]:
        """What a ranker may read of `kernel`."""
        return flatten({name: kernel.metadata[name] for name in self.knobs})

    def list_path(self, role: str) -> tuple[str | int, ...]:
        """Where the UED lists the models of `role`. Only rankers belong to a slot."""
        return ("slots", self.slots.index(self.slot), role) if self.slot and role == RANKER_ROLE else (role,)

    def bindings(self, role: str) -> dict[str, list[str]]:
        """The UHD ids that the UED lists for `role`, by architecture."""
        holder: Any = self.ued.data
        for step in self.list_path(role)[:-1]:
            holder = holder[step]
        stated = holder.get(role, {})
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


def load_engine(tree: Tree, name: str | None = None, slot: str | None = None) -> Engine:
    """The engine with this name or id, or the tree's only one. `slot` may be left out if one alone has knobs."""
    return choose_slot(load_slots(tree, name), slot)


def choose_slot(slots: Sequence[Engine], slot: str | None) -> Engine:
    first = slots[0]
    found = [e for e in slots if e.slot == slot.lower()] if slot else [e for e in slots if e.knobs] or slots
    if len(found) != 1:
        fix = f"name one of {', '.join(first.slots)} with --slot" if first.slots else "leave --slot out"
        cause = f"has no slot {brief(slot)}" if slot else "has a ranker for each of its slots"
        raise InputError(f"{first.name} {cause}: {fix}", "slot")
    return found[0]


def load_slots(tree: Tree, name: str | None = None) -> list[Engine]:
    """Each slot of an engine, in order. An engine without slots counts as one."""
    ued = _choose(tree, name)
    require_pulled(ued.path.parent, models=False)
    slots, packs = _slots(ued), _pack_files(tree, ued)
    names = tuple(filter(None, slots))
    for pack in packs:
        if pack.data.get("slot", "") not in list(slots):
            fix = f"give it one of {', '.join(names)}" if names else "remove it, since the engine has none"
            raise InputError(
                f"{pack.path} has the slot {brief(pack.data.get('slot'))}, so hipDNN drops it: {fix}"
            )
    return [
        _slot(tree, ued, stated, [pack for pack in packs if pack.data.get("slot", "") == slot], slot, names)
        for slot, stated in slots.items()
    ]


def ranked_slots(tree: Tree, name: str | None = None) -> list[str]:
    """The slots that have knobs, which are those that a ranker can order. No pack is read."""
    return [slot for slot, stated in _slots(_choose(tree, name)).items() if slot and stated.get("knobs")]


def _slots(ued: Descriptor) -> dict[str, Mapping[str, Any]]:
    """What each slot states in place of the engine. Without slots, the engine's own under an empty name."""
    if "slots" not in ued.data:
        return {"": ued.data}
    if misplaced := [key for key in (*_SLOT_KEYS, "predict_applicable_kernels") if key in ued.data]:
        raise InputError(
            f"{ued.path} is slotted, so hipDNN refuses its own {misplaced[0]}: move it into a slot"
        )
    listed = ued.data["slots"] if isinstance(ued.data["slots"], list) else []
    slots: dict[str, Mapping[str, Any]] = {
        slot["name"]: slot
        for slot in listed
        if isinstance(slot, dict)
        and re.fullmatch("(?!global$)[a-z][a-z0-9_]*", str(slot.get("name")))
        and "metadata" in slot
        and not unknown_keys(slot, ("name", *_SLOT_KEYS))
    }
    if not 0 < len(slots) == len(listed):
        raise InputError(
            f"{ued.path}: slots must list objects, each with a lowercase name of its own, "
            f"its metadata, and at most knobs and {RANKER_ROLE}"
        )
    return slots


def _slot(
    tree: Tree,
    ued: Descriptor,
    stated: Mapping[str, Any],
    pack_files: Sequence[Descriptor],
    slot: str,
    slots: tuple[str, ...],
) -> Engine:
    kmd = tree.find("kmd", stated["metadata"], ued)
    types, defaults = _fields(kmd)
    knobs = tuple(text_list(replace(ued, data=stated), "knobs"))
    if unknown := [knob for knob in knobs if knob not in types]:
        raise InputError(
            f"{ued.path} lists the knob {brief(unknown[0])}, which {kmd.path} lacks: add it there"
        )
    packs = tuple(_pack(tree, descriptor) for descriptor in pack_files)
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
    engine = Engine(tree, ued, kmd, types, defaults, knobs, packs, kernels, slot, slots)
    if not engine.selectable():
        raise InputError(
            f"no pack under {tree.root} has kernels for {engine}: "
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


def _arches(descriptor: Descriptor) -> frozenset[str]:
    """The devices' own names, which are all that a ranker's key can match."""
    named = text_list(descriptor, "arch")
    return frozenset(arch for name in named for arch in GENERIC_TARGETS.get(name, (name,)))


def _pack(tree: Tree, kdp: Descriptor) -> Pack:
    tree.find("udd", kdp.data["dispatch"], kdp)
    if not isinstance(kdp.data["kernelDescriptors"], list):
        raise InputError(f"{kdp.path}: kernelDescriptors must be a list")
    matchers = tuple(tree.find("umd", wanted, kdp) for wanted in text_list(kdp, "matchers"))
    return Pack(kdp, _arches(kdp), matchers)


def _ukd(tree: Tree, pack: Pack, entry: object, standalone: Mapping[str, list[Descriptor]]) -> Descriptor:
    if not isinstance(entry, str):
        return describe("ukd", pack.descriptor.path, entry).checked()
    # A packaged tree repeats a kernel's id for each architecture.
    copies = [
        ukd
        for ukd in standalone.get(entry.lower(), [])
        if not pack.arches or any(admits(_arches(ukd), arch) for arch in pack.arches)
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
    arches = _arches(ukd) or pack.arches
    targets = frozenset(text_list(ukd, "arch") or text_list(pack.descriptor, "arch"))
    return Kernel(
        ukd.id, ukd.name, priority, metadata, sources, arches, pack, ukd.path, helper is True, targets
    )


def _refuse_repeats(kernels: tuple[Kernel, ...]) -> None:
    for what, keys in (
        ("id", [kernel.id for kernel in kernels]),
        ("metadata", [canonical_json(kernel.metadata) for kernel in kernels]),
    ):
        uses, seen = Counter(keys), dict[str, list[Kernel]]()
        for key, kernel in zip(keys, kernels, strict=True):
            for other in seen.setdefault(key, []) if uses[key] > 1 else ():
                # A kernel for one device may repeat one for a generic target, whose place it takes there.
                if not kernel.targets or not other.targets or kernel.targets & other.targets:
                    raise InputError(
                        f"{kernel.path}: kernels {brief(other.name, 100)} and {brief(kernel.name, 100)} have "
                        f"the same {what}, which hipDNN refuses: remove or change one"
                    )
            seen.setdefault(key, []).append(kernel)
