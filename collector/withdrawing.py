"""Setting a run's rows aside, bringing them back, and finding the models that were trained on them."""

import logging
from dataclasses import dataclass, replace

from kernelrank.core.errors import InputError, brief
from kernelrank.core.store import withdrawal
from kernelrank.core.store.store import Store
from kernelrank.core.store.withdrawal import Withdrawal
from kernelrank.models import load
from kernelrank.models.file import SUFFIX

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainedModel:
    """`promoted` has the names under which it is promoted."""

    model: str
    file: str
    promoted: list[str]


def scope(what: Withdrawal) -> str:
    return " ".join(filter(None, [what.run, what.host, what.card]))


def _resolve(store: Store, what: Withdrawal) -> tuple[Withdrawal, dict[str, int]]:
    """`what` with its run's whole id, and how many rows it covers in each revision."""
    tables = {i: store.read(i, withdrawal.COLUMNS, withdrawn=True) for i in store.ids()}
    runs = sorted({run for rows in tables.values() for run in rows["run"].unique().to_pylist()})
    found = [what.run] if what.run in runs else [run for run in runs if run.startswith(what.run)]
    if len(found) != 1 or not what.run:
        choices = f"one of {', '.join(found[-5:])}" if found else "an id from `kernelrank revisions runs`"
        cause = "ambiguous" if found else "unknown"
        raise InputError(f"{cause} run {brief(what.run)} in {store.root}: use {choices}")
    what = replace(what, run=found[0])
    counts = {i: n for i, rows in tables.items() if (n := int(withdrawal.withdrawn(rows, [what]).sum()))}
    if not counts:
        raise InputError(
            f"run {what.run} has no rows from that host and card: `kernelrank export` shows where each ran"
        )
    return what, counts


def withdraw(store: Store, what: Withdrawal) -> tuple[str, dict[str, int]]:
    """Its run may be a unique prefix. Returns the run's id, and the rows withdrawn from each revision."""
    what, counts = _resolve(store, what)
    store.withdraw(what)
    return what.run, counts


def restore(store: Store, what: Withdrawal) -> tuple[str, dict[str, int]]:
    """Undo `withdraw`, whatever reason it gave."""
    what, counts = _resolve(store, what)
    if not (same := [other for other in store.withdrawals() if replace(other, reason=what.reason) == what]):
        raise InputError(f"{scope(what)} was not withdrawn by this command: see `kernelrank revisions runs`")
    for other in same:
        store.restore(other)
    return what.run, counts


def models_trained_on(store: Store, run: str) -> list[TrainedModel]:
    found: dict[str, TrainedModel] = {}
    for folder in ("models", "promoted"):
        for path in sorted(store.root.glob(f"{folder}/*{SUFFIX}")):
            try:
                model = load(path)
            except InputError as error:
                log.warning("one model could not be checked: %s", error)
                continue
            if run in model.training.get("runs", ()):
                entry = found.setdefault(model.id, TrainedModel(model.id, str(path), []))
                entry.promoted.extend([path.stem] * (folder == "promoted"))
    return list(found.values())
