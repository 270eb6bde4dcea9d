"""Measure a model's regret on problems that it did not train on."""

import argparse

from kernelrank.cli import options

EXAMPLE = "kernelrank evaluate model.krm --revision latest"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--revision", nargs="+", action="extend", required=True, metavar="R")
    options.add_store(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from kernelrank.core.store import Store
    from kernelrank.models import load
    from kernelrank.training.evaluation import evaluate
    from kernelrank.training.loading import load_dataset

    result = evaluate(load(args.model), load_dataset(Store(args.store), args.revision))
    options.emit(args, result, f"regret {result['regret']}")
