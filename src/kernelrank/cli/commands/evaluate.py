"""Measure a model's regret on problems that it did not train on.

Regret is the share of a pick's time that the fastest kernel would have saved. It is shown beside that of the best
fixed order of kernels, of the promoted model, and of a model fitted with the recipe of AMD's tool uhd_gen.
"""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from kernelrank.cli import options

if TYPE_CHECKING:
    from kernelrank.training.evaluation.inputs import EvaluationInputs

EXAMPLE = """kernelrank evaluate model.krm --revision latest
kernelrank evaluate model.krm --revision latest --against descriptors/ --holdout-file holdout.jsonl"""


def add_test_options(parser: argparse.ArgumentParser) -> None:
    """The flags that say which problems test a model, and what it is compared with."""
    parser.add_argument(
        "--revision", nargs="+", action="extend", metavar="R", help="the timings (default: the model's own)"
    )
    parser.add_argument(
        "--pool", action="store_true", help="allow revisions of different devices or protocols"
    )
    parser.add_argument("--holdout-file", type=Path, metavar="FILE", help="test only on this shape list")
    parser.add_argument("--region", metavar="EXPR", help="test only where this holds, such as 'n >= 128'")
    parser.add_argument(
        "--against",
        type=Path,
        metavar="DIR",
        help="also compare with the model that is shipped in this folder of hipDNN descriptors",
    )


def add_comparing(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model file, a model's id in the store, or `latest`")
    add_test_options(parser)
    parser.add_argument(
        "--shapes",
        type=Path,
        metavar="FILE",
        help="a list of shapes with their call counts, which weigh the figure `by time`",
    )
    parser.add_argument("--policy", type=Path, metavar="FILE", help="also show what these bans and pins cost")
    parser.add_argument(
        "--no-baseline",
        action="store_true",
        help="skip the baseline that is fitted with the recipe of uhd_gen, AMD's training tool",
    )


def read_inputs(args: argparse.Namespace) -> "EvaluationInputs":
    from kernelrank.core.store.store import Store
    from kernelrank.training.evaluation.inputs import EvaluationInputs

    return EvaluationInputs.open(
        Store(args.store), args.model, args.revision, args.pool, args.holdout_file, args.region
    )


def configure(parser: argparse.ArgumentParser) -> None:
    add_comparing(parser)
    options.add_store(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from kernelrank.training.evaluation import text
    from kernelrank.training.evaluation.evaluation import results

    inputs = read_inputs(args)
    workload = inputs.workload(args.shapes)
    result = results(inputs.compare(args.against, args.policy, not args.no_baseline), workload)
    options.emit(args, {"model": inputs.model.id, **result}, text.evaluation(result))
