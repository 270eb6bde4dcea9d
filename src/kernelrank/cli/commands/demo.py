"""Run the whole pipeline on this machine: time, train, serve, dispatch and check.

It times a built-in catalog of kernels, trains a ranker, starts the endpoint, and launches its picks for shapes that
it has not seen. On a GPU the shapes are layers of real networks. With no usable GPU they are small matrix products
on the CPU, which takes about a minute.
"""

import argparse
import tempfile
from dataclasses import asdict

from kernelrank.cli import options

EXAMPLE = "kernelrank demo\nkernelrank demo --device cpu --store demo-store"


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_device(parser)
    parser.add_argument(
        "--layers", type=options.positive, default=500, metavar="N", help="shapes to time (default: 500)"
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
        f"timed      {result.rows:,} pairs of a kernel and a shape, on {result.problems} shapes",
        f"dispatched {result.dispatched} unseen shapes through HTTP, to {result.instances_picked} different "
        "kernels; every result matches the reference",
        f"regret     {result.regret['mean']:.4f}: the picks lose that share of their time to the fastest kernel. "
        f"The best fixed order of kernels loses {result.fixed_order_regret['mean']:.4f}",
        f"speed-up   {result.speedup:.2f}x over that fixed order (measured, geometric mean), "
        f"and up to {result.best_speedup:.1f}x",
    ]
    if args.store:
        lines.append(f"model      {result.model}, from revision {result.revision}")
    options.emit(args, asdict(result) | ({} if args.store else {"model": None}), "\n".join(lines))
