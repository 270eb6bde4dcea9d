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
    add("--slot", metavar="NAME", help="of a slotted engine; default: the model's, or with --check every one")
    add("--arch", help="the engine's key for the model; default: `default` where it covers all")
    add(
        "--metric",
        nargs="+",
        action="extend",
        type=str.lower,
        choices=("tflops", "time"),
        help="what the rankers order by; default: tflops, and time too if kernelrank shipped it before",
    )
    add("--compact", action="store_true", help="write compact trees, which older runtimes cannot read")
    add(
        "--semantics-revision",
        type=options.positive,
        metavar="N",
        help="the build's feature semantics revision; default: ask hipdnn_uhd_features, else 1",
    )
    add(
        "--predict-engine",
        action=argparse.BooleanOptionalAction,
        help="also ship the model of the engine's speed; default: where the engine has one",
    )
    add("--selector-revision", metavar="TEXT", help="what that model must name; default: ask hipdnn_bench")
    add(
        "--bench",
        metavar="PATH",
        help="the hipdnn_bench to validate with; default: from PATH, if it is there",
    )
    add("--plugin-dir", metavar="DIR", type=Path, action="append", help="passed to the bench (repeatable)")
    add("--no-validate", action="store_true", help="ship without running the model through the bench")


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
    from kernelrank.hipdnn.shipping import oracle, report
    from kernelrank.hipdnn.shipping.check import check_tree

    semantics = oracle.semantics(args.semantics_revision, args.bench)
    checks = check_tree(args.descriptors, args.engine, args.slot, problems, semantics)
    result = report.check_json(*checks)
    options.emit(args, result, "\n\n".join(map(report.check_text, checks)))
    if result["faults"]:
        raise KernelrankError(result["faults"][0])


def _ship(args: argparse.Namespace, problems: "list[Problem]") -> None:
    from kernelrank.core.store.store import Store
    from kernelrank.hipdnn.shipping import report, ship, validate
    from kernelrank.hipdnn.shipping.estimate import with_estimators
    from kernelrank.hipdnn.shipping.evidence import gather, timings
    from kernelrank.models import load
    from kernelrank.training.registry import model_store

    store = Store(args.store)
    model = load(model_store.find(store, args.model))
    shipment = ship.prepare(
        model,
        args.descriptors,
        args.engine,
        args.arch,
        problems,
        slot=args.slot,
        metrics=sorted(set(args.metric or ())),
        compact=args.compact,
        semantics_revision=args.semantics_revision,
        bench=args.bench,
    )
    data = timings(store, args.revision, shipment)
    wanted = True if args.selector_revision and args.predict_engine is None else args.predict_engine
    bench = validate.Options(args.bench, args.plugin_dir or (), not args.no_validate)
    validator = validate.Validator(bench, shipment, store.graphs, data, problems)
    shipment = with_estimators(
        shipment, data, lambda: args.selector_revision or validator.selector_revision(), wanted
    )
    validation = validator.validate(shipment)
    evidence = gather(store, data, args.descriptors, shipment)
    changed, diff = shipment.changes, report.diff(shipment) if args.dry_run else ""
    commands, text = (
        report.dvc_commands(shipment),
        f"{report.pull_request(shipment, evidence)}\n\n{validation}",
    )
    if not args.dry_run:
        shipment.write()
    if args.selector_revision and shipment.estimators and shipment.changes_rankers:
        log.warning(
            "this ranker changes the selector revision: unless --selector-revision came from a build that has it, "
            "hipDNN will ignore the predict_engine model. Rebuild, and ship again with the new revision"
        )
    if shipment.outdated:
        log.warning(
            "a new ranker changes the engine's selector revision, so hipDNN will ignore these predict_engine "
            "models until they are shipped again for their arch and --metric: %s",
            ", ".join(shipment.outdated),
        )
    verb = "would write" if args.dry_run else "wrote"
    sections = [
        diff,
        "\n".join(f"{verb if path in changed else 'unchanged'} {path}" for path in shipment.promotion.files),
        report.check_text(shipment.check),
        report.cost_section(shipment),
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
        "rankers": [{"uhd": ranker.id, "metric": ranker.metric or None} for ranker in shipment.rankers],
        "predict_engine": report.estimators_json(shipment),
        "compact": args.compact,
        "semantics_revision": shipment.form.semantics,
        "pruned": shipment.pruned,
        "outdated": shipment.outdated,
        "evidence": evidence,
        "validation": validation.to_json(),
        "check": report.check_json(shipment.check),
        "dvc": commands,
        "pull_request": text,
    }
    options.emit(args, result | ({"diff": diff} if args.dry_run else {}), "\n\n".join(filter(None, sections)))
