"""The flags of `collect` that describe its runner, in a form that a node or a later rerun can use."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernelrank.cli import bench_options, options
from kernelrank.core.errors import InputError

if TYPE_CHECKING:
    from kernelrank.collector.runner import Setup
    from kernelrank.core.records.problem import Problem

BENCH = "hipdnn-bench"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--catalog", metavar="NAME|PATH", help="a built-in name, a catalog file or a built folder"
    )
    parser.add_argument(
        "--runner", choices=("device", BENCH), default="device", help="what launches the kernels (device)"
    )
    options.add_device(parser)
    how = parser.add_argument_group("how to time")
    how.add_argument(
        "--cache", choices=("warm", "cold"), default="warm", help="cold evicts before each launch"
    )
    how.add_argument(
        "--seed",
        type=options.seed,
        default=0,
        metavar="N",
        help="for the inputs and the order of launches (0)",
    )
    how.add_argument(
        "--timeout",
        type=options.seconds,
        default=30.0,
        metavar="S",
        help="until a kernel counts as hung (30)",
    )
    how.add_argument(
        "--max-modules",
        type=options.positive,
        default=900,
        metavar="N",
        help="kernels a worker may load (900)",
    )
    bench_options.configure(parser)


def defaults() -> dict[str, Any]:
    parser = argparse.ArgumentParser()
    configure(parser)
    return vars(parser.parse_args([]))


def gather(args: argparse.Namespace) -> dict[str, Any]:
    """As JSON, with paths that hold in any working folder."""
    from kernelrank.backends.compiled.builtin import builtin_names

    stated = {name: getattr(args, name) for name in defaults()}
    if args.runner != BENCH and (args.engine or args.descriptors or args.plugin_dir):
        raise InputError(f"--engine, --descriptors and --plugin-dir need --runner {BENCH}: add it")
    if args.catalog not in (None, *builtin_names()) and Path(args.catalog).exists():
        stated["catalog"] = str(Path(args.catalog).absolute())
    return stated | {
        "bench": str(Path(args.bench).absolute()) if "/" in args.bench else args.bench,
        "descriptors": args.descriptors and str(args.descriptors.absolute()),
        "plugin_dir": [str(folder.absolute()) for folder in args.plugin_dir],
    }


def check(stated: Mapping[str, Any]) -> None:
    """What can be refused without a device."""
    from kernelrank.backends.compiled.lookup import check_exists

    if stated["runner"] != BENCH:
        if stated["catalog"] is None:
            raise InputError("--catalog is missing: name one, such as conv_dgrad")
        check_exists(stated["catalog"])


def make_setup(stated: Mapping[str, Any], problems: "Sequence[Problem]") -> "Setup":
    """`problems` are those of all shards."""
    from kernelrank.backends.compiled.lookup import open_built
    from kernelrank.collector.device_runner import DeviceSetup
    from kernelrank.devices.discovery import find_cards

    args = argparse.Namespace(**defaults() | dict(stated))
    check(vars(args))
    if args.runner == BENCH:
        args.descriptors = args.descriptors and Path(args.descriptors)
        args.plugin_dir = [Path(folder) for folder in args.plugin_dir]
        return bench_options.make_setup(args, problems)
    cards = find_cards(args.device)
    built = open_built(args.catalog, cards[0].info.arch)
    return DeviceSetup(built.folder, cards, args.cache == "cold", args.seed, args.max_modules)
