"""The flags of `collect --slurm`."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from kernelrank.cli import options
from kernelrank.core.errors import InputError

if TYPE_CHECKING:
    from kernelrank.collector.slurm.resources import Resources

_RESOURCES = (
    "partition",
    "account",
    "constraint",
    "gpus",
    "gpus_per_task",
    "time",
    "retries",
    "setup",
    "sbatch",
)


def _sbatch_option(text: str) -> tuple[str, str | bool]:
    name, equals, value = text.partition("=")
    return name.removeprefix("--"), value if equals else True


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("on a Slurm cluster").add_argument
    add(
        "--slurm",
        nargs="?",
        const=True,
        metavar="FILE",
        help="time on the nodes; FILE has these flags as TOML",
    )
    add("--partition", metavar="NAME", help="as for sbatch")
    add("--account", metavar="NAME", help="as for sbatch")
    add("--constraint", metavar="FEATURES", help="as for sbatch; the nodes must be alike")
    add("--gpus", type=options.positive, metavar="N", help="how many to use at once (8)")
    add("--gpus-per-task", type=options.positive, metavar="N", help="8 where nodes are granted whole (1)")
    add("--time", metavar="H:MM:SS", help="each task's limit, at which it requeues itself (4:00:00)")
    add("--retries", type=int, metavar="N", help="for a chunk that was interrupted (3)")
    add(
        "--setup", action="append", metavar="LINE", help="a shell line that each task runs first (repeatable)"
    )
    add(
        "--sbatch",
        type=_sbatch_option,
        action="append",
        metavar="NAME=VALUE",
        help="such as mem=32G (repeatable)",
    )
    add("--detach", action="store_true", help="return once the array is submitted")
    add(
        "--attach",
        nargs="?",
        const="latest",
        metavar="RUN",
        help="follow a submitted run, by default the latest",
    )
    add("--cancel", nargs="?", const="latest", metavar="RUN", help="end its jobs, and keep what they timed")


def resources(args: argparse.Namespace) -> "Resources | None":
    """None without --slurm."""
    flags = {name: getattr(args, name) for name in _RESOURCES if getattr(args, name) is not None}
    if args.slurm is None:
        if stray := next(iter(flags), "detach" if args.detach else None):
            raise InputError(f"--{stray.replace('_', '-')} needs --slurm: add it")
        return None

    from kernelrank.collector.slurm.resources import read_resources

    if args.replay:
        raise InputError("--replay needs no cluster: leave --slurm out")
    if args.detach and (args.budget or args.dry_run):
        raise InputError("--budget and --dry-run do their planning in this process: leave --detach out")
    if ":" in args.device:
        raise InputError(
            f"Slurm chooses the cards: use --device {args.device.partition(':')[0]} and --gpus N"
        )
    path = None if args.slurm is True else Path(args.slurm)
    return read_resources(path, flags | {"sbatch": dict(flags.get("sbatch", ()))})
