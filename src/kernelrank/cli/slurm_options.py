"""The flags of `collect --slurm`."""

import argparse
from pathlib import Path

from kernelrank.cli import options


def _sbatch_option(text: str) -> tuple[str, str | bool]:
    name, equals, value = text.partition("=")
    return name.removeprefix("--"), value if equals else True


def configure(parser: argparse.ArgumentParser, detachable: bool = True) -> None:
    add = parser.add_argument_group("on a Slurm cluster").add_argument
    add(
        "--slurm",
        nargs="?",
        const=True,
        type=Path,
        metavar="FILE",
        help="time on the cluster's nodes; FILE may hold the flags below, as TOML",
    )
    add("--partition", metavar="NAME", help="as for sbatch")
    add("--account", metavar="NAME", help="as for sbatch")
    add(
        "--constraint",
        metavar="FEATURES",
        help="as for sbatch; the nodes must all have the same card and runtime",
    )
    add("--gpus", type=options.positive, metavar="N", help="how many GPUs to use at once (default: 8)")
    add(
        "--gpus-per-task",
        type=options.positive,
        metavar="N",
        help="set it to a node's count of GPUs where Slurm grants only whole nodes (default: 1)",
    )
    add(
        "--time",
        metavar="H:MM:SS",
        help="each task's time limit, at which it requeues itself (default: 4:00:00)",
    )
    add("--retries", type=int, metavar="N", help="how often interrupted work is tried again (default: 3)")
    add(
        "--setup", action="append", metavar="LINE", help="a shell line that each task runs first (repeatable)"
    )
    add(
        "--sbatch",
        type=_sbatch_option,
        action="append",
        metavar="NAME=VALUE",
        help="any other option of sbatch, such as mem=32G (repeatable)",
    )
    if not detachable:
        parser.set_defaults(detach=False)
        return
    add("--detach", action="store_true", help="return once the jobs are submitted")
    add(
        "--attach",
        nargs="?",
        const="latest",
        metavar="RUN",
        help="follow a submitted run, by default the latest",
    )
    add(
        "--cancel",
        nargs="?",
        const="latest",
        metavar="RUN",
        help="end a run's jobs, by default the latest's, and keep what they timed",
    )
