"""Find hipdnn_bench, the engine's descriptors and the GPUs, and work out the revision that they make."""

import logging
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kernelrank.core.errors import InputError, KernelrankError, brief
from kernelrank.core.progress import Progress
from kernelrank.core.records.catalog import Catalog, Instance
from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.records.problem import Problem
from kernelrank.core.records.revision import Revision
from kernelrank.devices.base import Card
from kernelrank.devices.discovery import find_cards
from kernelrank.devices.hip import EVENTS
from kernelrank.devices.hip_runtime import mended_mask
from kernelrank.hipdnn.bench.process import Bench, BenchFailed, Listing
from kernelrank.hipdnn.bench.runner import BenchSetup, labels_of
from kernelrank.hipdnn.descriptors.catalog import engine_revision, source_kind
from kernelrank.hipdnn.descriptors.engine import DEFAULT_ARCH, Engine, load_engine
from kernelrank.hipdnn.descriptors.tree import Tree, is_uuid
from kernelrank.hipdnn.timings import outcomes

TREE_VARIABLE = "HIPDNN_DESCRIPTOR_DIR"

_NEEDS_PACKAGING = {"rocke", "hip", "hsaco"}
_MOST_TRIED = 50

log = logging.getLogger(__name__)


def find_bench(
    executable: str,
    name: str | None,
    root: Path | None,
    plugin_dirs: Sequence[Path] = (),
    timeout_s: float = 30.0,
) -> tuple[Bench, Engine | None]:
    """The engine is None if no descriptors were named and none are installed beside the bench."""
    if (found := shutil.which(executable)) is None:
        raise InputError(f"{executable} is not an executable or not on PATH: name hipdnn_bench with --bench")
    plugins, loaded = [folder.absolute() for folder in plugin_dirs], os.environ.get(TREE_VARIABLE)
    env: dict[str, str | None] = {}
    engine: Engine | None
    if root is not None:
        engine = load_engine(Tree(root), name)
        # A source tree cannot be run: the bench keeps to its own package, and its kernels are compared.
        runnable = not any(source_kind(kernel) in _NEEDS_PACKAGING for kernel in engine.kernels)
        if runnable and not (loaded and root.resolve().is_relative_to(Path(loaded).resolve())):
            env = {
                TREE_VARIABLE: str(root.absolute()),
                "HIPDNN_DESCRIPTOR_RUNTIME_DIR": None,
                "HIPDNN_DESCRIPTOR_PATH": None,
            }
    else:
        installed = plugins or [Path(found).resolve().parents[1] / "lib" / "hipdnn_plugins"]
        trees = [Tree(Path(loaded))] if loaded else [Tree(p) for p in installed if any(p.rglob("*.ued.json"))]
        engine = load_engine(trees[0], name) if trees else None
    if not (name := engine.name if engine else name):
        raise InputError("--engine is missing: give the `name` in its .ued.json file", "engine")
    return Bench(str(Path(found).absolute()), name, plugins, env, timeout_s), engine


def make_setup(bench: Bench, engine: Engine | None, device: str, problems: Sequence[Problem]) -> BenchSetup:
    cards, masks = _cards(device)
    on_cards = [
        replace(bench, env={**bench.env, "HIP_VISIBLE_DEVICES": masks[card.ordinal]}) for card in cards
    ]
    probe, listing = _first_served(on_cards, problems)
    known = cards[0].info if cards[0].runtime else None
    runtime = cards[0].runtime.removesuffix(EVENTS)  # the bench times with events of its own
    conditions = outcomes.conditions(info := _device(listing, known), probe.op, runtime)
    for card, on_card in zip(cards[1:], on_cards[1:], strict=False):
        other = _listing(on_card, probe)
        if other.candidates and _device(other, known and card.info).identity != info.identity:
            raise InputError(
                f"the cards differ, so their timings cannot be pooled: {card} is not a {info}. Choose with --device"
            )
    if engine is None:
        revision = Revision(_listed_catalog(on_cards[0], probe.op, problems), conditions)
    else:
        loaded = str(listing.page.get("engine_descriptor_id")).lower()
        if is_uuid(loaded) and loaded != engine.ued.id:
            raise InputError(
                f"hipdnn_bench runs engine {loaded}, but {engine.ued.path} is {engine.ued.id}: "
                "build hipDNN again, or pass the tree that it loads as --descriptors"
            )
        revision = engine_revision(
            engine,
            probe.op,
            info.arch if info.arch in engine.arches else DEFAULT_ARCH,
            conditions,
            bench.plugin_dirs,
        )
        labels_of(listing, revision.catalog)
        if not revision.catalog.instances[0].digest:
            log.info(
                "no packaged code or no provider library was found, so a changed catalog will be timed afresh"
            )
    return BenchSetup(bench, revision, [replace(card, info=info) for card in cards], masks, probe)


def _device(listing: Listing, known: DeviceInfo | None) -> DeviceInfo:
    return outcomes.device(
        {**listing.page.get("device_features", {}), "arch": listing.page.get("device_arch")}, known
    )


def _listing(bench: Bench, problem: Problem) -> Listing:
    """A card that fails here is left to its probe."""
    try:
        return bench.enumerate(problem)
    except BenchFailed as error:
        return Listing([], {}, refusal=str(error))


def _first_served(benches: Sequence[Bench], problems: Sequence[Problem]) -> tuple[Problem, Listing]:
    """A small problem that the engine serves. Each kind of problem is tried before a second of any kind."""
    kinds: dict[object, list[Problem]] = {}
    for problem in sorted(problems, key=lambda p: (p.variables.get("flops", 0), p.key)):
        kinds.setdefault(tuple(map(problem.fields.get, ("op", "dtype", "layout"))), []).append(problem)
    # Spread over the sizes, since an engine may refuse all the smallest.
    spread = [same[:: len(same) // _MOST_TRIED + 1] for same in kinds.values()]
    turns = sorted(((i, p) for same in spread for i, p in enumerate(same)), key=lambda turn: turn[0])
    refusal = "there are none"
    for bench in benches[:2]:  # in case the first card is the one at fault
        for _, problem in turns:
            if (listing := _listing(bench, problem)).candidates:
                return problem, listing
            refusal = listing.refusal or "it lists no candidates"
    raise InputError(f"{benches[0].engine} serves none of the {len(turns)} problems tried: {refusal}")


def _listed_catalog(bench: Bench, op: str, problems: Sequence[Problem]) -> Catalog:
    log.warning(
        "no descriptors were found, so the catalog is what the bench lists for these shapes, and other shapes "
        "may start another revision: pass --descriptors"
    )
    instances = {}
    with Progress("listing kernels", len(problems), "graphs") as progress:
        for problem in problems:
            for candidate in _listing(bench, problem).candidates if problem.op == op else ():
                instances[candidate.id] = Instance(candidate.id, candidate.knobs, kernel_id=candidate.id)
            progress.advance()
    return Catalog(bench.engine, op, tuple(instances.values()))


def _cards(choice: str) -> tuple[list[Card], dict[int, str]]:
    """The cards, and by ordinal the HIP_VISIBLE_DEVICES that selects each within the masks we were given."""
    if not (match := re.fullmatch(r"auto|hip(?::(\d{1,4}(?:,\d{1,4})*))?", choice)):
        raise InputError(f"hipdnn_bench runs on HIP, not on {brief(choice)}: use hip, or cards as in hip:0,2")
    outer = _mask("ROCR_VISIBLE_DEVICES")
    inner = None if mended_mask() else _mask("HIP_VISIBLE_DEVICES")
    if not (inner or mended_mask()) and (not outer or os.environ.get("CUDA_VISIBLE_DEVICES")):
        inner = _mask("CUDA_VISIBLE_DEVICES")
    try:
        cards = find_cards(choice.replace("auto", "hip"))
    except InputError:
        raise
    except KernelrankError:  # the bench brings its own runtime, so hip-python is optional
        visible = inner or outer
        ordinals = (
            sorted({int(text) for text in match[1].split(",")}) if match[1] else range(len(visible or "0"))
        )
        if visible and ordinals[-1] >= len(visible):
            raise InputError(
                f"there is no hip:{ordinals[-1]}: the visible cards are 0 to {len(visible) - 1}"
            ) from None
        if not visible and not match[1]:
            log.warning("HIP does not list the GPUs here, so one is used: name more with --device hip:0,1,2")
        names = [inner[i] if inner else str(i) for i in ordinals]
        names = [
            outer[int(name)] if outer and name.isdecimal() and int(name) < len(outer) else name
            for name in names
        ]
        cards = [
            Card("hip", i, f"gpu-{name}", DeviceInfo(""), "", 0)
            for i, name in zip(ordinals, names, strict=True)
        ]
    return cards, {card.ordinal: inner[card.ordinal] if inner else str(card.ordinal) for card in cards}


def _mask(variable: str) -> list[str] | None:
    if (value := os.environ.get(variable)) is None:
        return None
    if not (entries := [entry.strip() for entry in value.split(",") if entry.strip() not in ("", "-1")]):
        raise KernelrankError(f"{variable}={value} leaves no GPU: unset it, or ask the scheduler for one")
    return entries
