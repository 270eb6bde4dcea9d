"""The flags of `collect` that describe its runner."""

import argparse

from kernelrank.cli import bench_options, options
from kernelrank.collector.options import BENCH, RunnerOptions


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--catalog",
        metavar="NAME|PATH",
        help="the kernels to time: a built-in name, a catalog file, a folder from `build`, or FILE.py:NAME for"
        " a Python catalog. A+B joins two",
    )
    parser.add_argument(
        "--runner",
        choices=("device", BENCH),
        default="device",
        help="what launches the kernels: kernelrank itself (device, the default) or hipDNN's bench",
    )
    options.add_device(parser)
    how = parser.add_argument_group("how to time")
    how.add_argument(
        "--cache",
        choices=("warm", "cold"),
        default="warm",
        help="cold evicts the caches before each launch (default: warm)",
    )
    how.add_argument(
        "--seed",
        type=options.seed,
        default=RunnerOptions.seed,
        metavar="N",
        help="the seed of the inputs and of the order of launches (default: 0)",
    )
    how.add_argument(
        "--timeout",
        type=options.seconds,
        default=RunnerOptions.timeout,
        metavar="S",
        help="count a kernel as hung after S seconds (default: 30)",
    )
    how.add_argument(
        "--max-modules",
        type=options.positive,
        default=RunnerOptions.max_modules,
        metavar="N",
        help="replace a worker once it has loaded N kernels (default: 900)",
    )
    bench_options.configure(parser)
