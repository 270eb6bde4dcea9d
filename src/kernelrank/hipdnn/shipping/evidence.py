"""For a pull request: where a model's timings came from, and its regret beside that of the model it replaces."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kernelrank.core.errors import InputError
from kernelrank.core.store.store import Store
from kernelrank.hipdnn.rankers.shipped import load_shipped
from kernelrank.hipdnn.shipping.ship import Shipment
from kernelrank.training.data.dataset import Dataset
from kernelrank.training.data.loading import load_dataset
from kernelrank.training.evaluation.metrics import summary

log = logging.getLogger(__name__)


def timings(store: Store, named: Sequence[str] | None, shipment: Shipment) -> Dataset | None:
    """The `named` revisions, or else the model's own if the store has them."""
    try:
        return load_dataset(store, named or shipment.model.revisions, pool=True)
    except InputError as error:
        if named:
            raise
        log.warning("%s: %s", _not_done(shipment), error)
        return None


def _not_done(shipment: Shipment) -> str:
    return "the pruned catalog was not re-evaluated" if shipment.pruned else "regret was not compared"


def gather(store: Store, data: Dataset | None, root: Path, shipment: Shipment) -> dict[str, Any]:
    """`data` is from `timings`, and `root` is the descriptor tree before shipping."""
    if data is None:
        stored = shipment.model.evaluation
        known = {key: stored[key] for key in ("problems", "regret")} if stored.get("regret") else {}
        return known | {
            "held_out": True,
            "notes": [f"The timings were not at hand, so {_not_done(shipment)}."],
        }
    revisions = [store.revision(name) for name in data.revisions]
    columns = ["host", "card", "instance", "status"]
    rows = [
        row
        for r in revisions
        for row in store.read(r.id, columns).group_by(columns).aggregate([]).to_pylist()
    ]
    cards = {(row["host"], row["card"]) for row in rows if row["host"]}
    regret = _regret(root, shipment, data)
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


def _regret(root: Path, shipment: Shipment, data: Dataset) -> dict[str, Any]:
    model, notes = shipment.model, []
    unseen = data.testable & ~data.seen_by(model)
    whole = data.cases(unseen if unseen.any() else data.testable)
    offered = shipment.offered(whole.catalog)[whole.instance]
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
