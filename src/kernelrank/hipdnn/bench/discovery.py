"""Find hipdnn_bench, the engine's descriptors and the GPUs, and work out the revision that they make."""

import logging
import os
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from kernelrank.core.errors import InputError, KernelrankError, brief
from kernelrank.core.files import canonical_json
from kernelrank.core.progress import Progress
from kernelrank.core.records.catalog import Catalog, Instance
from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.records.operation import Operation
from kernelrank.core.records.problem import Problem
from kernelrank.core.records.revision import Conditions, Revision
from kernelrank.core.store.graphs import GraphFiles
from kernelrank.devices.base import Card
from kernelrank.devices.discovery import find_cards
from kernelrank.devices.hip import EVENTS
from kernelrank.devices.hip_runtime import mended_mask
from kernelrank.hipdnn.bench import trees
from kernelrank.hipdnn.bench.process import Bench, Candidate, Listing
from kernelrank.hipdnn.bench.requests import in_form
from kernelrank.hipdnn.bench.runner import BenchSetup, labels_of
from kernelrank.hipdnn.descriptors.catalog import engine_revision
from kernelrank.hipdnn.descriptors.engine import DEFAULT_ARCH, Engine, load_engine, ranked_slots
from kernelrank.hipdnn.descriptors.tree import Tree, is_uuid
from kernelrank.hipdnn.graphs.graph import DW_TYPE, as_graph, is_fused, matrix_order, with_fp32_dw
from kernelrank.hipdnn.graphs.schema import ANY_GRAPH, OPERATIONS
from kernelrank.hipdnn.graphs.view import matrix_view
from kernelrank.hipdnn.timings import outcomes

_MOST_TRIED = 50

log = logging.getLogger(__name__)


def find_bench(
    executable: str,
    name: str | None,
    root: Path | None,
    plugin_dirs: Sequence[Path] = (),
    timeout_s: float = 30.0,
    slot: str | None = None,
) -> tuple[Bench, Engine | None]:
    """The engine is None if no descriptors were named and none are installed beside the bench."""
    found, plugins = find_executable(executable), [folder.absolute() for folder in plugin_dirs]
    loaded = trees.loaded_tree(found, plugins)
    engine = load_engine(Tree(tree), name, slot) if (tree := root or loaded) else None
    if not (name := engine.name if engine else name):
        raise InputError("--engine is missing: give the `name` in its .ued.json file", "engine")
    bench = Bench(found, name, plugins, {}, timeout_s, slot=engine.slot if engine else slot or "")
    if engine:
        runnable, on_trial = trees.runnable_tree(engine, loaded)
        copy = trees.with_every_knob(runnable, name)
        bench = replace(bench, env=trees.only(copy.root if copy else runnable), tree=copy, on_trial=on_trial)
    return bench, engine


def find_executable(name: str) -> str:
    if (found := shutil.which(name)) is None:
        raise InputError(f"{name} is not an executable or not on PATH: name hipdnn_bench with --bench")
    return str(Path(found).absolute())


def find_slots(
    executable: str, name: str | None, root: Path | None, plugin_dirs: Sequence[Path]
) -> list[str]:
    """The engine's slots that can have a ranker. None are known where its descriptors are not."""
    tree = root or trees.loaded_tree(shutil.which(executable) or executable, plugin_dirs)
    return ranked_slots(Tree(tree), name) if tree and tree.is_dir() else []


def make_setup(bench: Bench, engine: Engine | None, device: str, problems: Sequence[Problem]) -> BenchSetup:
    cards, masks = _cards(device)
    on_cards = [
        replace(bench, env={**bench.env, "HIP_VISIBLE_DEVICES": masks[card.ordinal]}) for card in cards
    ]
    problems = [bench.graphs.attached(p) for p in problems] if bench.graphs else problems
    try:
        op, probe, listing = _served(on_cards, problems)
    except InputError:
        if not bench.on_trial:
            raise
        return make_setup(bench.on_own_tree(), engine, device, problems)
    known = cards[0].info if cards[0].runtime else None
    runtime = cards[0].runtime.removesuffix(EVENTS)  # the bench times with events of its own
    conditions = outcomes.conditions(info := _device(listing, known), op, runtime)
    for card, on_card in zip(cards[1:], on_cards[1:], strict=False):
        other = on_card.enumerate(probe)  # a card that fails here is left to its probe
        if other.candidates and _device(other, known and card.info).identity != info.identity:
            raise InputError(
                f"the cards differ, so their timings cannot be pooled: {card} is not a {info}. Choose with --device"
            )
    twin = with_fp32_dw(probe)
    twins_kernels = {c.id for c in on_cards[0].enumerate(twin).candidates} if twin else set()
    both_types = bool(twins_kernels - {c.id for c in listing.candidates}) or probe not in problems
    if engine is None:
        twins = filter(None, map(with_fp32_dw, problems if both_types else ()))
        revision = Revision(_listed_catalog(on_cards[0], op, [*problems, *twins]), conditions)
    else:
        revision = _engine_revision(engine, op, conditions, listing, bench.plugin_dirs)
        both_types = both_types or bool(engine.fp32_dw_kernels())
    if op not in OPERATIONS:
        operation = matrix_view(op, as_graph(probe))
    else:
        operation = Operation(op, [DW_TYPE]) if both_types else None
    revision = replace(revision, catalog=replace(revision.catalog, operation=operation))
    if bench.graphs and op not in OPERATIONS:
        _bind_names(on_cards[0], bench.graphs, revision, problems)
    return BenchSetup(bench, revision, [replace(card, info=info) for card in cards], masks, probe)


def _engine_revision(
    engine: Engine, op: str, conditions: Conditions, listing: Listing, plugin_dirs: Sequence[Path]
) -> Revision:
    loaded, arch = str(listing.page.get("engine_descriptor_id")).lower(), conditions.device.arch
    if is_uuid(loaded) and loaded != engine.ued.id:
        raise InputError(
            f"hipdnn_bench runs engine {loaded}, but {engine.ued.path} is {engine.ued.id}: "
            "build hipDNN again, or pass the tree that it loads as --descriptors"
        )
    revision = engine_revision(
        engine, op, arch if arch in engine.arches else DEFAULT_ARCH, conditions, plugin_dirs
    )
    _warn_of_twins(engine, listing, revision.catalog)
    if not revision.catalog.instances[0].digest:
        log.info(
            "no packaged code or no provider library was found, so a changed catalog will be timed afresh"
        )
    return revision


def _warn_of_twins(engine: Engine, listing: Listing, catalog: Catalog) -> None:
    labels, first = labels_of(listing, catalog), dict[str, Candidate]()
    pairs = [
        (first.setdefault(canonical_json(catalog[labels[k.id]].knobs), k), k) for k in listing.candidates
    ]
    if twins := [(one, other) for one, other in pairs if one != other]:
        fields = {
            name.partition("[")[0]
            for one, other in twins
            for name, _ in one.knobs.items() ^ other.knobs.items()
        }
        log.warning(
            "%s and %s serve the same graph and have the same knobs, so no ranker can tell them apart: "
            "list %s among the knobs in %s",
            *(labels[kernel.id] for kernel in twins[0]),
            ", ".join(sorted(fields)),
            engine.ued.path,
        )


def _bind_names(bench: Bench, files: GraphFiles, revision: Revision, problems: Sequence[Problem]) -> None:
    """Record what the build binds for each graph that it serves. The runner reports the other graphs."""
    forms = (in_form(problem, revision, files) for problem in problems)
    new = [p for p in forms if p.op == revision.catalog.op and p.graph and not files.names(revision, p.graph)]
    with Progress("asking hipDNN for features", len(new), "graphs") as progress:
        for problem, listing in zip(new, bench.listings(new), strict=True):
            if listing.names:
                files.record_names(revision, problem.graph, listing.names)
            progress.advance()


def _device(listing: Listing, known: DeviceInfo | None) -> DeviceInfo:
    return outcomes.device(
        {**listing.page.get("device_features", {}), "arch": listing.page.get("device_arch")}, known
    )


def _served(benches: Sequence[Bench], problems: Sequence[Problem]) -> tuple[str, Problem, Listing]:
    """The operation of the revision, and a small problem that the engine serves.

    An engine has one ranker, so if it serves several kinds of the user's graphs, they become one operation.
    """
    tried = [*problems, *filter(None, map(with_fp32_dw, problems))]
    groups: dict[str, list[Problem]] = {}
    if any(problem.graph or is_fused(problem) for problem in problems):
        for problem in tried:
            groups.setdefault(_graph_op(problem), []).append(problem)
    found = [_first_served(benches, group) for group in groups.values() or [tried]]
    if not (served := [(problem, listing) for problem, listing in found if problem]):
        cause = max((listing for _, listing in found), key=lambda listing: listing.failed)
        what = "hipdnn_bench lists no kernel for any" if cause.failed else f"{benches[0].engine} serves none"
        raise InputError(f"{what} of the problems tried: {cause.cause or 'it lists no candidates'}")
    ops = [_graph_op(problem) for problem, _ in served]
    if len(ops) > 1:
        log.info(
            "the engine serves %s, so these are timed as one operation, %s", " and ".join(ops), ANY_GRAPH
        )
    return ANY_GRAPH if len(ops) > 1 else ops[0], *served[0]


def _graph_op(problem: Problem) -> str:
    with suppress(InputError):  # the runner reports a shape that cannot be written as a graph
        return as_graph(problem).op if is_fused(problem) else problem.op
    return problem.op


def _first_served(benches: Sequence[Bench], problems: Sequence[Problem]) -> tuple[Problem | None, Listing]:
    """Each kind of problem is tried before a second of any kind. If none is served, a failure's listing comes first."""
    kinds: dict[object, list[Problem]] = {}
    for problem in sorted(problems, key=lambda p: (p.variables.get("flops", 0), p.key)):
        kind = map(problem.fields.get, ("op", "dtype", "layout", "graph.tensors[0].data_type", DW_TYPE))
        kinds.setdefault(tuple(kind), []).append(problem)
    # Spread over the sizes, since an engine may refuse all the smallest.
    spread = [same[:: len(same) // _MOST_TRIED + 1] for same in kinds.values()]
    turns = sorted(
        ((i, bool(p.options), p) for same in spread for i, p in enumerate(same)), key=lambda t: t[:2]
    )
    worst = Listing([], {}, cause="there are none")
    for bench in benches[:2]:  # in case the first card is the one at fault
        for *_, problem in turns:
            if (listing := bench.enumerate(problem)).candidates:
                return problem, listing
            worst = worst if worst.failed else listing
    return None, worst


def _listed_catalog(bench: Bench, op: str, problems: Sequence[Problem]) -> Catalog:
    log.warning(
        "no descriptors were found, so the catalog is what the bench lists for these shapes, and other shapes "
        "may start another revision: pass --descriptors"
    )
    instances = {}
    problems = [problem for problem in problems if op in (ANY_GRAPH, _graph_op(problem))]
    with Progress("listing kernels", len(problems), "graphs") as progress:
        for listing in bench.listings(problems):
            for candidate in listing.candidates:
                instances[candidate.id] = Instance(candidate.id, candidate.knobs, kernel_id=candidate.id)
            progress.advance()
    engine = {"name": bench.engine, "slot": bench.slot} if bench.slot else {}
    return Catalog(bench.engine, op, tuple(instances.values()), engine=engine | matrix_order(op))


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
