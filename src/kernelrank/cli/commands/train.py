"""Fit a ranker to the timings of one or more revisions.

A share of the problems is held out to test it. The model goes into the store, and the run into MLflow:
$MLFLOW_TRACKING_URI, or else a database in the store.
"""

import argparse
from pathlib import Path

from kernelrank.cli import options

EXAMPLE = """kernelrank train --revision latest --out model.krm
kernelrank train --revision latest --warm-from mi300x.krm --max-nodes 20000"""


def share(text: str) -> float:
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = -1
    if not 0 <= share < 1:
        raise argparse.ArgumentTypeError(
            f"expected a share from 0 to below 1, such as 0.2 or 20%, not {text!r}"
        )
    return share


def _role(text: str) -> tuple[str, str]:
    role, _, knob = text.partition("=")
    if not (role and knob):
        raise argparse.ArgumentTypeError(f"expected ROLE=KNOB, such as tile_m=rows_per_block, not {text!r}")
    return role, knob


def add_recipe_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--recipe",
        choices=("default", "quick", "uhd_gen"),
        default="default",
        help="quick trains faster and picks a little worse; uhd_gen is the recipe of AMD's tool, as a baseline",
    )
    add(
        "--max-nodes",
        type=options.positive,
        metavar="N",
        help="limit the trees' nodes, for a smaller model that may pick worse",
    )
    add("--no-mlflow", action="store_true", help="record nothing in MLflow")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--revision",
        nargs="+",
        action="extend",
        required=True,
        metavar="R",
        help="the timings to train on: a revision's id, a unique prefix of it, or `latest`",
    )
    add("--out", type=Path, metavar="FILE", help="also write the model here")
    add(
        "--holdout",
        type=share,
        default=0.2,
        metavar="SHARE",
        help="the share of the problems to test on (default: 0.2); 0 trains on all of them",
    )
    add("--holdout-file", type=Path, metavar="FILE", help="also hold out the problems of this shape list")
    add("--holdout-region", metavar="EXPR", help="also hold out where this holds, such as 'n >= 128'")
    add_recipe_options(parser)
    add(
        "--max-terms",
        type=options.positive,
        metavar="N",
        help="limit the total size of the feature expressions (default: 4000 for a hipDNN engine's timings)",
    )
    add(
        "--max-trees",
        type=options.positive,
        metavar="N",
        help="limit the number of trees (default: 500 for a hipDNN engine's timings, else chosen from the data)",
    )
    add("--warm-from", metavar="MODEL|R", help="start from an older GPU's model or revision")
    add(
        "--role",
        type=_role,
        action="append",
        default=[],
        metavar="ROLE=KNOB",
        help="say what a knob means where its name does not, as in tile_m=rows_per_block (repeatable)",
    )
    rules = parser.add_mutually_exclusive_group().add_argument
    rules(
        "--rules",
        type=Path,
        metavar="FILE",
        help="use these in place of inferred rules; see `kernelrank rules`",
    )
    rules("--no-rules", action="store_true", help="do not infer which instances serve which problems")
    add("--pool", action="store_true", help="allow revisions of different devices or protocols")
    add("--seed", type=options.seed, default=0, help="default: 0; the same seed gives the same file")
    options.add_store(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from kernelrank.core.errors import InputError, KernelrankError
    from kernelrank.core.files import write_bytes
    from kernelrank.core.store.store import Store
    from kernelrank.training.data.loading import load_dataset
    from kernelrank.training.evaluation import text
    from kernelrank.training.ranker.cost import Limits
    from kernelrank.training.registry import tracking
    from kernelrank.training.train import Settings, train_on

    if args.out and args.out.is_dir():
        raise InputError(f"--out {args.out} is a folder: name a file, such as {args.out / 'model.krm'}")
    store = Store(args.store)
    data = load_dataset(store, args.revision, args.pool, winners=True)
    settings = Settings(
        recipe=args.recipe,
        seed=args.seed,
        holdout_file=args.holdout_file,
        holdout_region=args.holdout_region,
        max_nodes=args.max_nodes,
        warm_from=args.warm_from,
        roles=dict(args.role),
        pool=args.pool,
        limits=Limits(args.max_terms, args.max_trees),
        rules=args.rules or not args.no_rules,
    )
    model, path = train_on(store, data, args.holdout, settings)
    try:
        if args.out:
            write_bytes(args.out, path.read_bytes())
    except KernelrankError as error:
        raise KernelrankError(f"the model is kept as {path}, but {error}") from error
    run_id = None
    if not args.no_mlflow:
        from kernelrank.training.evaluation.report import training_page

        run_id = tracking.record_run(store, model, path, training_page(model, data))
    size = {"trees": len(model.trees.roots), "nodes": len(model.trees.feature), "bytes": path.stat().st_size}
    result = {"model": str(args.out or path), "id": model.id, "regret": None, **model.evaluation, **size}
    result |= {"features": list(model.features), "training": model.training, "mlflow_run": run_id}
    options.emit(args, result, text.training(result, len(model.trained_on or ())))
