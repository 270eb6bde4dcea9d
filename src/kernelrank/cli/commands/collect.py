"""Time each kernel of a catalog on every shape that it can run, and keep the timings in the store.

Each output is checked against a reference before its time counts. Run the same command again to continue
after any interruption: nothing is timed twice.
"""

import argparse
from pathlib import Path

from kernelrank.cli import budget_options, options, runner_options, slurm_options
from kernelrank.ops import EXAMPLE_OP

EXAMPLE = f"""kernelrank collect --catalog {EXAMPLE_OP} --shapes shapes.jsonl
kernelrank collect --catalog built/gfx950 --shapes shapes.jsonl --slurm --partition mi355x --gpus 38
kernelrank collect --runner hipdnn-bench --engine NAME --shapes shapes.jsonl --shard 2/8
kernelrank collect --row 5d41402abc4b2a76-17"""


def _shard(text: str) -> tuple[int, int]:
    which, _, count = text.partition("/")
    if not (which.isdecimal() and count.isdecimal() and int(which) < int(count)):
        raise argparse.ArgumentTypeError(f"expected K/N with K from 0 to N - 1, such as 0/8, not {text!r}")
    return int(which), int(count)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--shapes",
        type=Path,
        nargs="+",
        action="extend",
        metavar="FILE",
        help="the shapes to time, in any format that `kernelrank shapes` reads",
    )
    options.add_defaults(parser)
    runner_options.configure(parser)
    options.add_store(parser)
    options.add_json(parser)

    add = parser.add_argument_group("what to time").add_argument
    add(
        "--shard",
        type=_shard,
        metavar="K/N",
        help="split the shapes into N shares and time only share K, counted from 0",
    )
    add(
        "--instance",
        action="append",
        metavar="LABEL",
        help="time only this kernel configuration (repeatable)",
    )
    add("--again", action="store_true", help="also time what has been timed before, and keep both results")
    add(
        "--shape-seconds",
        type=options.seconds,
        metavar="S",
        help="stop work on a shape after S seconds; a later run completes it",
    )
    add(
        "--row",
        metavar="ID",
        help="run one stored row again with its original settings, and show both results",
    )
    add("--dry-run", action="store_true", help="estimate the cost, and time nothing")
    budget_options.configure(parser)
    slurm_options.configure(parser)


def run(args: argparse.Namespace) -> int:
    from kernelrank.cli import collecting

    return collecting.run(args)
