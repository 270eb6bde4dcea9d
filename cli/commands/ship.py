"""Put a model into a hipDNN engine's descriptors, or check the one that is there.

Writes heuristic.uhd.json and model.bin and lists them in the UED, after loading the tree as hipDNN would.
"""

import argparse
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernelrank.cli import options
from kernelrank.core.errors import InputError, KernelrankError

if TYPE_CHECKING:
    from kernelrank.core.problem import Problem
    from kernelrank.models.shipping import Shipment
    from kernelrank.training.dataset import Dataset

EXAMPLE = """kernelrank ship model.krm --descriptors DIR --dry-run
kernelrank ship model.krm --descriptors DIR
kernelrank ship --check DIR"""

log = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", nargs="?", help="a file, or an id in the store, or latest")
    place = parser.add_mutually_exclusive_group(required=True)
    place.add_argument("--descriptors", metavar="DIR", type=Path, help="the tree to ship into")
    place.add_argument("--check", metavar="DIR", type=Path, help="say which ranker would decide, and why")
    parser.add_argument("--dry-run", action="store_true", help="show the diff and write nothing")
    parser.add_argument("--engine", metavar="NAME", help="where the tree has several")
    parser.add_argument("--arch", help="the UED's key for the model; default: `default` where it covers all")
    parser.add_argument("--shapes", metavar="FILE", type=Path, help="problems to score in the check")
    parser.add_argument(
        "--revision",
        metavar="R",
        nargs="+",
        action="extend",
        help="timings to measure regret on; default: the model's",
    )
    options.add_store(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> None:
    if (args.model is None) == (args.check is None):
        raise InputError("use `ship MODEL --descriptors DIR`, or `ship --check DIR` with no model")
    problems: list[Problem] = []
    if args.shapes:
        from kernelrank.formats.shapes import read_shapes

        shapes = read_shapes([args.shapes])
        shapes.report()
        problems = list(shapes.counts)
    (_check if args.check else _ship)(args, problems)


def _check(args: argparse.Namespace, problems: "list[Problem]") -> None:
    from kernelrank.formats.hipdnn.tree import Tree
    from kernelrank.models import ship_report
    from kernelrank.models.ship_check import check
    from kernelrank.models.shipped import open_engine

    result = check(open_engine(Tree(args.check), None, args.engine), problems)
    options.emit(args, ship_report.check_json(result), ship_report.check_text(result))
    if result.faults:
        raise KernelrankError(result.faults[0])


def _ship(args: argparse.Namespace, problems: "list[Problem]") -> None:
    from kernelrank.core.store import Store
    from kernelrank.models import load, ship_report, shipping
    from kernelrank.training import shelf

    model = load(shelf.find(Store(args.store), args.model))
    shipment = shipping.prepare(model, args.descriptors, args.engine, args.arch, problems)
    evidence = _evidence(args, shipment)
    changed, diff = shipment.changes, ship_report.diff(shipment) if args.dry_run else ""
    commands, text = ship_report.dvc_commands(shipment), ship_report.pull_request(shipment, evidence)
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
        ship_report.check_text(shipment.check),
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
        **ship_report.cost(shipment.ranker),
        "pruned": shipment.pruned,
        "outdated": shipment.outdated,
        "evidence": evidence,
        "check": ship_report.check_json(shipment.check),
        "dvc": commands,
        "pull_request": text,
    }
    options.emit(args, result | ({"diff": diff} if args.dry_run else {}), "\n\n".join(filter(None, sections)))


def _evidence(args: argparse.Namespace, shipment: "Shipment") -> dict[str, Any]:
    """What the store says of the model's timings, and its regret beside that of the one it replaces."""
    from kernelrank.core.store import Store
    from kernelrank.training.loading import load_dataset

    store, names = Store(args.store), args.revision or shipment.model.revisions
    try:
        data = load_dataset(store, names, pool=True)
    except InputError as error:
        if args.revision:
            raise
        what = "the pruned catalog was not re-evaluated" if shipment.pruned else "regret was not compared"
        log.warning("%s: %s", what, error)
        stored = shipment.model.evaluation
        known = {key: stored[key] for key in ("problems", "regret")} if stored.get("regret") else {}
        return known | {"held_out": True, "notes": [f"The timings were not at hand, so {what}."]}
    revisions = [store.revision(name) for name in data.revisions]
    columns = ["host", "card", "instance", "status"]
    rows = [
        row
        for r in revisions
        for row in store.read(r.id, columns).group_by(columns).aggregate([]).to_pylist()
    ]
    cards = {(row["host"], row["card"]) for row in rows if row["host"]}
    regret = _regret(args.descriptors, shipment, data)
    if wrong := sorted({row["instance"] for row in rows if row["status"] == "wrong"} - set(shipment.pruned)):
        regret["notes"].append(
            f"Kernels that gave wrong results are still in the catalog ({len(wrong)}, such as {wrong[0]}). "
            "A ranker can only put them last."
        )
        log.warning("%s", regret["notes"][-1])
    return {
        "gpus": len(cards),
        "hosts": len({host for host, _ in cards}),
        "toolchains": sorted(
            {t for r in revisions for t in (r.conditions.compiler, r.conditions.runtime) if t}
        ),
        **regret,
    }


def _regret(root: Path, shipment: "Shipment", data: "Dataset") -> dict[str, Any]:
    import numpy as np

    from kernelrank.models.shipped import load_shipped
    from kernelrank.training.metrics import summary

    model, notes = shipment.model, []
    unseen = data.judgeable & ~data.among(model.trained_on or ())
    whole = data.cases(unseen if unseen.any() else data.judgeable)
    offered = np.isin(whole.catalog.labels, [*shipment.labels, *shipment.labels.values()])[whole.instance]
    best_left = np.zeros(len(whole))
    np.maximum.at(best_left, whole.case[offered], whole.speed[offered])
    if uncovered := int((best_left == 0).sum()):
        notes.append(f"{uncovered:,} of these graphs have no kernel left that ran.")
        log.warning("%s", notes[-1])
    if uncovered == len(whole):
        return {"notes": [*notes, "No fully timed graph has a choice of kernels, so regret is unknown."]}
    test = whole.rows(offered & (best_left > 0)[whole.case])
    result: dict[str, Any] = {"problems": len(test), "held_out": bool(unseen.any()), "notes": notes}
    result["regret"] = summary(test.regret(test.scores(model)))
    if not unseen.any():
        notes.append("The model trained on every graph here, so its regret on new ones will be higher.")
    if shipment.pruned:
        result["pruning_loss"] = summary(1 - best_left)
    try:
        shipped = load_shipped(root, test.catalog, shipment.engine.ued.id)
    except InputError as error:
        log.warning("no comparison with the model shipped before: %s", error)
        notes.append("The model shipped before could not be loaded, so it is not compared.")
        return result
    result["shipped"] = "Shipped before" if shipped.hipdnn else "Declared order (no model before)"
    result["shipped_regret"] = summary(test.regret(test.scores(shipped)))
    if shipped.trained_on is None:
        notes.append("It is unknown which of these graphs the model shipped before trained on.")
    elif seen := int(test.among(shipped.trained_on).sum()):
        notes.append(f"The model shipped before trained on {seen:,} of these graphs, which flatters it.")
    if result["regret"]["mean"] > result["shipped_regret"]["mean"]:
        log.warning("this model's mean regret is higher than that of the ranking it replaces")
    return result
