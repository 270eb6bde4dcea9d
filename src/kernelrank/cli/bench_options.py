"""The flags that name the user's hipdnn_bench and an engine, for `collect` and `corpus`."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kernelrank.hipdnn.bench.process import Bench
    from kernelrank.hipdnn.descriptors.engine import Engine


def configure(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("through hipdnn_bench")
    group.add_argument(
        "--engine",
        metavar="NAME",
        help="the hipDNN engine (a set of kernels), by the name in its descriptor files",
    )
    group.add_argument(
        "--slot",
        metavar="NAME",
        type=str.lower,
        help="for an engine that runs several kernels in turn, which of its slots to time (default: each)",
    )
    group.add_argument(
        "--descriptors",
        metavar="DIR",
        type=Path,
        help="the folder of hipDNN's descriptor files (default: $HIPDNN_DESCRIPTOR_DIR, else the installed ones)",
    )
    group.add_argument(
        "--bench",
        metavar="PATH",
        default="hipdnn_bench",
        help="the hipdnn_bench program (default: the one on PATH)",
    )
    group.add_argument(
        "--plugin-dir",
        metavar="DIR",
        type=Path,
        action="append",
        default=[],
        help="a folder of hipDNN plugins, which is passed to the bench (repeatable)",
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
