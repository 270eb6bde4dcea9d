"""The flags of `collect` that describe its runner."""

import argparse

from kernelrank.cli import bench_options, options
from kernelrank.collector.options import BENCH, RunnerOptions


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--catalog",
        metavar="NAME|PATH",
        help="a built-in name, a catalog file, a built folder or FILE.py:NAME. A+B joins two",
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
        default=RunnerOptions.seed,
        metavar="N",
        help="for the inputs and the order of launches (0)",
    )
    how.add_argument(
        "--timeout",
        type=options.seconds,
        default=RunnerOptions.timeout,
        metavar="S",
        help="until a kernel counts as hung (30)",
    )
    how.add_argument(
        "--max-modules",
        type=options.positive,
        default=RunnerOptions.max_modules,
        metavar="N",
        help="kernels a worker may load (900)",
    )
    bench_options.configure(parser)
