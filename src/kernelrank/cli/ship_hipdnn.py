"""`ship --descriptors`: put a model into a hipDNN engine's descriptors, or check the one that is there."""

import argparse
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from kernelrank.cli import options
from kernelrank.core.errors import InputError, KernelrankError

if TYPE_CHECKING:
    from kernelrank.core.records.problem import Problem

TARGETS = ("hipdnn",)
EXAMPLE = """kernelrank ship model.krm --descriptors DIR --dry-run
kernelrank ship model.krm --descriptors DIR
kernelrank ship --check DIR"""

log = logging.getLogger(__name__)


def configure(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("--descriptors", metavar="DIR", type=Path, help="the tree to ship into: --to hipdnn --out DIR")
    add("--engine", metavar="NAME", help="where the tree has several")
    add("--arch", help="the engine's key for the model; default: `default` where it covers all")


def run(args: argparse.Namespace) -> None:
    if args.descriptors and args.out:
        raise InputError("--descriptors, --out and --check each name the tree: give one of them")
    if args.name:
        raise InputError("hipDNN's rankers take their engine's name: leave --name out, or use --engine")
    args.descriptors = args.descriptors or args.out
    if (args.model is None) != args.check or not args.descriptors:
        raise InputError(
            "use `ship MODEL --descriptors DIR`, or `ship --check DIR` with no model, or name a target with --to"
        )
    problems: list[Problem] = []
    if args.shapes:
        from kernelrank.formats.shapes import read_shapes

        shapes = read_shapes([args.shapes])
        shapes.report()
        problems = list(shapes.counts)
    (_check if args.check else _ship)(args, problems)


def _check(args: argparse.Namespace, problems: "list[Problem]") -> None:
    from kernelrank.hipdnn.descriptors.tree import Tree
    from kernelrank.hipdnn.rankers.shipped import open_engine
    from kernelrank.hipdnn.shipping import report
    from kernelrank.hipdnn.shipping.check import check

    result = check(open_engine(Tree(args.descriptors), None, args.engine), problems)
    options.emit(args, report.check_json(result), report.check_text(result))
    if result.faults:
        raise KernelrankError(result.faults[0])


def _ship(args: argparse.Namespace, problems: "list[Problem]") -> None:
    from kernelrank.core.store.store import Store
    from kernelrank.hipdnn.shipping import report, ship
    from kernelrank.hipdnn.shipping.evidence import gather
    from kernelrank.models import load
    from kernelrank.training.registry import model_store

    store = Store(args.store)
    model = load(model_store.find(store, args.model))
    shipment = ship.prepare(model, args.descriptors, args.engine, args.arch, problems)
    evidence = gather(store, args.revision, args.descriptors, shipment)
    changed, diff = shipment.changes, report.diff(shipment) if args.dry_run else ""
    commands, text = report.dvc_commands(shipment), report.pull_request(shipment, evidence)
    if not args.dry_run:
        shipment.write()
    if shipment.outdated:
        log.warning(
            "a new ranker changes the engine's selector revision, which outdates its predict_engine models: "
            "retrain %s with uhd_gen",
            ", ".join(shipment.outdated),
        )
    verb = "would write" if args.dry_run else "wrote"
    sections = [
        diff,
        "\n".join(f"{verb if path in changed else 'unchanged'} {path}" for path in shipment.promotion.files),
        report.check_text(shipment.check),
        "\n  ".join(["DVC keeps these files. To publish them:", *commands]) if commands else "",
        f"For the pull request:\n\n{text}",
    ]
    result = {
        "files": [str(path) for path in shipment.promotion.files],
        "changed": [str(path) for path in changed],
        "dry_run": args.dry_run,
        "uhd": shipment.promotion.id,
        "replaces": shipment.promotion.replaces,
        "arch": shipment.ranker.arch,
        **report.cost(shipment.ranker),
        "pruned": shipment.pruned,
        "outdated": shipment.outdated,
        "evidence": evidence,
        "check": report.check_json(shipment.check),
        "dvc": commands,
        "pull_request": text,
    }
    options.emit(args, result | ({"diff": diff} if args.dry_run else {}), "\n\n".join(filter(None, sections)))
