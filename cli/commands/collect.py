"""Time every instance that serves each shape, and keep the timings in the store.

Each output is checked against a reference before its time counts. Run the same command again to continue
after any interruption: nothing is timed twice.
"""

import argparse
import importlib.util
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernelrank.cli import bench_options, options
from kernelrank.cli.commands.shapes import add_defaults
from kernelrank.core.errors import InputError

if TYPE_CHECKING:
    from kernelrank.collector.collect import Summary
    from kernelrank.collector.runner import Setup
    from kernelrank.core.problem import Problem

EXAMPLE = """kernelrank collect --catalog conv_dgrad --shapes shapes.jsonl
kernelrank collect --catalog built/dgrad-gfx950 --shapes shapes.jsonl --device hip:0,1 --shard 2/8"""

_REASONS_SHOWN = 8


def _shard(text: str) -> tuple[int, int]:
    which, _, count = text.partition("/")
    if not (which.isdecimal() and count.isdecimal() and int(which) < int(count)):
        raise argparse.ArgumentTypeError(f"expected K/N with K from 0 to N - 1, such as 0/8, not {text!r}")
    return int(which), int(count)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--catalog", metavar="NAME|PATH", help="a built-in name, a catalog file or a built folder"
    )
    parser.add_argument(
        "--shapes", type=Path, nargs="+", action="extend", metavar="FILE", help="as `shapes` reads"
    )
    parser.add_argument(
        "--runner", choices=("device", "hipdnn-bench"), default="device", help="what launches the kernels"
    )
    add_defaults(parser)
    options.add_device(parser)
    options.add_store(parser)
    options.add_json(parser)

    which = parser.add_argument_group("what to time")
    which.add_argument("--shard", type=_shard, metavar="K/N", help="only share K of N of the shapes, from 0")
    which.add_argument("--instance", action="append", metavar="LABEL", help="only this instance (repeatable)")
    which.add_argument("--again", action="store_true", help="also time pairs that have rows, and keep both")
    which.add_argument(
        "--shape-seconds",
        type=options.seconds,
        metavar="S",
        help="cut a shape short; a later run completes it",
    )

    how = parser.add_argument_group("how to time")
    how.add_argument(
        "--cache", choices=("warm", "cold"), default="warm", help="cold evicts before each launch"
    )
    how.add_argument("--seed", type=int, default=0, help="for the inputs and the order of launches")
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
    if budget_options := _budget_options():
        budget_options.configure(parser)


def _budget_options() -> "Any":
    name = "kernelrank.cli.budget_options"
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


def _setup(args: argparse.Namespace, problems: "list[Problem]") -> "Setup":
    if args.runner == "hipdnn-bench":
        return bench_options.make_setup(args, problems)

    from kernelrank.catalogs.lookup import open_built
    from kernelrank.collector.device_runner import DeviceSetup
    from kernelrank.devices.discovery import find_cards

    if args.catalog is None:
        raise InputError("--catalog is missing: name one, such as conv_dgrad")
    cards = find_cards(args.device)
    built = open_built(args.catalog, cards[0].info.arch)
    return DeviceSetup(built.folder, cards, args.cache == "cold", args.seed, args.max_modules)


def run(args: argparse.Namespace) -> int:
    from kernelrank.collector.collect import Collector, Local, Settings
    from kernelrank.core.store import Store
    from kernelrank.formats.shapes import read_shapes

    problems: list[Problem] = []
    if args.shapes:
        shapes = read_shapes(args.shapes, args.op, args.dtype, args.layout)
        shapes.report()
        problems = list(shapes.counts)
    budget_options = _budget_options()
    if getattr(args, "replay", None):
        site, problems = budget_options.replay(args, problems)
    elif not args.shapes:
        raise InputError("--shapes is missing: name a file of shapes, or make one with `kernelrank corpus`")
    else:
        site = Local(_setup(args, problems))
    if args.shard:  # by hash, so that a longer or reordered list moves no shape to another shard
        problems = [p for p in problems if int(p.id, 16) % args.shard[1] == args.shard[0]]
    settings = Settings(timeout_s=args.timeout, shape_seconds=args.shape_seconds, again=args.again)
    collector, request = Collector(site, Store(args.store), settings), dict.fromkeys(problems, args.instance)
    extra: dict[str, object] = {}
    lines: list[str] = []
    if budget_options:
        budget_options.prepare(args, collector, request)
        summary, extra, lines = budget_options.run(args, collector, request)
    else:
        summary = collector(request)
    if summary is None:
        options.emit(args, extra, "\n".join(lines))
        return 0
    options.emit(args, asdict(summary) | extra, "\n".join([describe(summary), *lines]))
    return int(summary.requested.pairs > 0 and summary.requested.measured == 0)


def describe(summary: "Summary") -> str:
    asked = summary.requested
    lines = [
        f"revision {summary.revision}: {summary.problems:,} problems, {summary.rows:,} rows",
        f"run {summary.run} timed {summary.timed:,} pairs in {summary.seconds:.1f} s",
        f"requested {asked.pairs:,} pairs: {asked.measured:,} measured, {asked.failed:,} failed, "
        f"{asked.skipped:,} skipped",
        *(f"  {count:>7,}  {reason}" for reason, count in list(asked.reasons.items())[:_REASONS_SHOWN]),
    ]
    if asked.unserved:
        lines.append(f"no instance serves {sum(asked.unserved.values()):,} problems:")
        lines += [f"  {count:>7,}  {why}" for why, count in list(asked.unserved.items())[:_REASONS_SHOWN]]
    return "\n".join(lines + [f"retired {card}: {reason}" for card, reason in summary.retired.items()])
