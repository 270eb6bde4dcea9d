"""Run the whole pipeline on this machine: time, train, serve, dispatch and check.

It times a built-in catalog on layers of real networks, trains a ranker, starts the endpoint, and launches its
picks for layers that it has not seen. With no usable GPU it runs on the CPU, in about a minute.
"""

import argparse
import tempfile
from dataclasses import asdict

from kernelrank.cli import options

EXAMPLE = "kernelrank demo\nkernelrank demo --device cpu --store demo-store"


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_device(parser)
    parser.add_argument(
        "--layers", type=options.positive, default=500, metavar="N", help="layers to time (default: 500)"
    )
    parser.add_argument("--store", metavar="DIR", help="keep the timings and the model here")
    options.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from kernelrank.api.demo import demo
    from kernelrank.core.store.store import Store

    with tempfile.TemporaryDirectory(prefix="kernelrank-demo-") as scratch:
        result = demo(args.device, args.layers, Store(args.store or scratch))
    lines = [
        f"device     {result.device}",
        f"timed      {result.rows:,} pairs on {result.problems} layers (revision {result.revision})",
        f"dispatched {result.dispatched} unseen layers through HTTP, with {result.instances_picked} different "
        "instances; every result matches the reference",
        f"regret     {result.regret['mean']:.4f} on those, against {result.fixed_order_regret['mean']:.4f} "
        "for the best fixed order",
        f"speed-up   {result.speedup:.3f}x over that order (geometric mean, measured), "
        f"and up to {result.best_speedup:.2f}x",
    ]
    if args.store:
        lines.append(f"model      {result.model}")
    options.emit(args, asdict(result) | ({} if args.store else {"model": None}), "\n".join(lines))
