"""The flags that name the user's hipdnn_bench and an engine, for `collect` and `corpus`."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kernelrank.hipdnn.bench.process import Bench
    from kernelrank.hipdnn.descriptors.engine import Engine


def configure(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("through hipdnn_bench")
    group.add_argument("--engine", metavar="NAME", help="as its descriptors name it")
    group.add_argument(
        "--slot", metavar="NAME", type=str.lower, help="of a slotted engine; default: each in turn"
    )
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
        args.bench,
        args.engine,
        args.descriptors,
        args.plugin_dir,
        slot=args.slot,
    )
