"""Fit a ranker to the timings of one or more revisions."""

import argparse
from pathlib import Path

from kernelrank.cli import options

EXAMPLE = "kernelrank train --revision latest --out model.krm"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--revision", nargs="+", action="extend", required=True, metavar="R")
    parser.add_argument("--holdout", type=float, default=0.2, metavar="SHARE")
    parser.add_argument("--out", type=Path, metavar="FILE")
    options.add_store(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from kernelrank.core.files import write_bytes
    from kernelrank.core.store import Store
    from kernelrank.training.train import train

    model, path = train(Store(args.store), args.revision, args.holdout)
    if args.out:
        write_bytes(args.out, path.read_bytes())
    result = {"model": str(args.out or path), "id": model.id, "regret": None, **model.evaluation}
    options.emit(args, result, f"model {result['model']}\nregret {result['regret']}")
