"""The flags that name the user's hipdnn_bench and an engine, for `collect` and `corpus`."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from kernelrank.core.errors import InputError

if TYPE_CHECKING:
    from kernelrank.collector.runner import Setup
    from kernelrank.core.records.problem import Problem
    from kernelrank.hipdnn.bench.process import Bench
    from kernelrank.hipdnn.descriptors.engine import Engine


def configure(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("through hipdnn_bench")
    group.add_argument("--engine", metavar="NAME", help="such as hipkernel:Gfx950ConvDgradAot")
    group.add_argument(
        "--descriptors",
        metavar="DIR",
        type=Path,
        help="default: $HIPDNN_DESCRIPTOR_DIR, else the installed tree",
    )
    group.add_argument("--bench", metavar="PATH", default="hipdnn_bench", help="default: from PATH")
    group.add_argument(
        "--plugin-dir",
        metavar="DIR",
        type=Path,
        action="append",
        default=[],
        help="passed to the bench (repeatable)",
    )


def find(args: argparse.Namespace) -> "tuple[Bench, Engine | None]":
    from kernelrank.hipdnn.bench.discovery import find_bench

    return find_bench(
        args.bench, args.engine, args.descriptors, args.plugin_dir, getattr(args, "timeout", 30.0)
    )


def make_setup(args: argparse.Namespace, problems: "Sequence[Problem]") -> "Setup":
    """`problems` are those of all shards, so that every shard arrives at the same revision."""
    from kernelrank.hipdnn.bench import discovery

    if args.cache != "warm":
        raise InputError("hipdnn_bench times with warm caches only: leave --cache out")
    if args.catalog is not None:
        raise InputError("the engine is the catalog: use --engine and --descriptors in place of --catalog")
    return discovery.make_setup(*find(args), args.device, problems)
