"""From a runner's options to its setup: our own launcher on a catalog, or hipdnn_bench on an engine."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kernelrank.backends import lookup
from kernelrank.backends.compiled.builtin import builtin_names
from kernelrank.backends.compiled.lookup import open_built
from kernelrank.backends.joining import AnyCatalog, Member, joint
from kernelrank.collector.device_runner import DeviceSetup
from kernelrank.collector.joined_runner import JoinedSetup
from kernelrank.collector.options import BENCH, RunnerOptions
from kernelrank.collector.runner import Setup
from kernelrank.core.errors import InputError
from kernelrank.core.records.operation import Operation
from kernelrank.core.records.problem import Problem
from kernelrank.core.store.graphs import GraphFiles
from kernelrank.devices.discovery import find_cards
from kernelrank.ops.parse import has_parser


def absolute(options: RunnerOptions) -> RunnerOptions:
    """With paths that hold in any working folder."""

    def whole(path: str) -> str:
        return str(Path(path).absolute())

    return replace(
        options,
        catalog=options.catalog and lookup.absolute(options.catalog),
        bench=whole(options.bench) if "/" in options.bench else options.bench,
        descriptors=options.descriptors and whole(options.descriptors),
        plugin_dir=tuple(map(whole, options.plugin_dir)),
    )


def operation_of(catalog: AnyCatalog) -> Operation:
    """Its name and the fields that it is known to have, which reading its shapes needs. No device is opened."""
    if isinstance(catalog, str) and catalog in builtin_names():
        return Operation(catalog)
    found = lookup.read_catalog(catalog, "cpu")  # only built-in catalogs differ by architecture
    return found.operation if found.operation and not has_parser(found.op) else Operation(found.op)


def check(options: RunnerOptions) -> None:
    """What can be refused without a device."""
    if options.runner != BENCH:
        if options.catalog is None:
            raise InputError(f"--catalog is missing: name one, such as {builtin_names()[0]}")
        lookup.check_exists(options.catalog)
    elif options.cache != "warm":
        raise InputError("hipdnn_bench times with warm caches only: leave --cache out")
    elif options.catalog is not None:
        raise InputError("the engine is the catalog: use --engine and --descriptors in place of --catalog")


def _member_setup(member: Member, options: RunnerOptions, problems: Sequence[Problem]) -> Setup:
    if not isinstance(member, str):
        from kernelrank.collector.python_setup import python_setup

        return python_setup(member, options, problems)
    cards = find_cards(options.device)
    built = open_built(member, cards[0].info.arch)
    return DeviceSetup(built.folder, cards, options.cache == "cold", options.seed, options.max_modules)


def catalog_setup(catalog: AnyCatalog, options: RunnerOptions, problems: Sequence[Problem]) -> Setup:
    members = lookup.members(catalog)
    setups = [_member_setup(member, options, problems) for member in members]
    return (
        JoinedSetup(setups, joint(members, [s.revision.catalog for s in setups])) if setups[1:] else setups[0]
    )


def make_setup(options: RunnerOptions, problems: Sequence[Problem]) -> Setup:
    """`problems` are those of all shards, so that every shard arrives at the same revision."""
    check(options)
    if options.catalog is not None:
        return catalog_setup(options.catalog, options, problems)
    from kernelrank.hipdnn.bench import discovery

    bench, engine = discovery.find_bench(*_bench_paths(options), options.timeout, options.slot)
    bench = replace(bench, graphs=GraphFiles(Path(options.graphs)) if options.graphs else None)
    return discovery.make_setup(bench, engine, options.device, problems)


def _bench_paths(options: RunnerOptions) -> tuple[str, str | None, Path | None, list[Path]]:
    tree = Path(options.descriptors) if options.descriptors else None
    return options.bench, options.engine, tree, [*map(Path, options.plugin_dir)]


def for_each_slot(options: RunnerOptions) -> list[RunnerOptions]:
    """The options for each slot of a slotted hipDNN engine, unless they name one. Otherwise these alone."""
    if options.runner != BENCH or options.slot:
        return [options]
    from kernelrank.hipdnn.bench import discovery

    return [replace(options, slot=slot) for slot in discovery.find_slots(*_bench_paths(options))] or [options]
