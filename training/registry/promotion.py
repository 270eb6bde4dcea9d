"""Promotion: the swap of the file that `serve` watches once the gate is passed, and the way back."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from kernelrank.core.errors import InputError, brief
from kernelrank.core.files import digest, read_bytes, read_json, uninterrupted, write_bytes, write_json
from kernelrank.core.store.store import Store
from kernelrank.models import load
from kernelrank.models.file import SUFFIX
from kernelrank.models.model import Model
from kernelrank.models.targets import resolve
from kernelrank.training.evaluation import baselines
from kernelrank.training.evaluation.inputs import EvaluationInputs
from kernelrank.training.registry import model_store, tracking
from kernelrank.training.registry.gate import Traffic, gate

_FORMAT = "kernelrank-promotions"


def gate_all(
    inputs: EvaluationInputs, against: Path | None, traffic: Traffic | None = None, name: str | None = None
) -> dict[str, dict[str, Any]]:
    """The gate's outcome for each device of the timings, by slot. `against` is a hipDNN descriptor tree."""
    model, outcomes = inputs.model, dict[str, dict[str, Any]]()
    for number, device in enumerate(inputs.data.devices):
        if mismatch := resolve(device, model.devices)[2]:
            raise InputError(f"{mismatch}: train one for it, with --warm-from to start from this one")
        slot = name or model_store.slot(inputs.store, model.catalog.op, device)
        path, here = model_store.promoted_path(inputs.store, slot), inputs.data.device == number
        data = inputs.data.cases(here)
        if winners := data.winners:
            data = replace(data, winners=winners.cases(winners.device == number) or None)
        try:
            current = load(path) if path.exists() and not against else None
            current = current and current.with_catalog(data.catalog)
        except InputError as error:
            unusable = f"the promoted model cannot be compared ({error})"
            outcomes[slot] = {"current": None, "problems": 0, "objections": [unusable], "notes": []}
            continue
        incumbent = baselines.shipped(against, data) if against else current
        outcome = gate(model, incumbent, data, inputs.only[here], traffic)
        if current and (lost := set(current.choices.get("dtype", ())) - set(model.choices.get("dtype", ()))):
            outcome["objections"].append(f"the promoted model also covers {', '.join(sorted(lost))}")
        outcomes[slot] = outcome | {"against": "shipped" if against else "promoted"}
    return outcomes


def _history_path(store: Store, slot: str) -> Path:
    return store.root / "promotions" / f"{slot}.json"


class History(NamedTuple):
    """Both lists are oldest first. `models` were promoted and not rolled back, so a rollback steps back in it.

    `events` only grows. Each has the `model` that is in place after it, and its kind as `event`: `promoted`,
    `rolled_back` with the model that it `replaced`, or `copied` for a file that was put there by hand.
    """

    models: list[dict[str, Any]]
    events: list[dict[str, Any]]


def history(store: Store, slot: str) -> History:
    path = _history_path(store, slot)
    stored = read_json(path, _FORMAT, 1) if path.exists() else {"models": []}
    for entries, keys in (stored.get("models"), {"model"}), (stored.get("events", []), {"model", "event"}):
        if not isinstance(entries, list) or not all(
            isinstance(e, dict) and keys <= e.keys() for e in entries
        ):
            raise InputError(f"{path} is damaged: restore it, or delete it to start a new history")
    # A file without events has lost its rollbacks, and the rest follows from its models.
    known = [{"event": "promoted" if "at" in entry else "copied", **entry} for entry in stored["models"]]
    return History(stored["models"], stored.get("events", known))


def slots(store: Store) -> list[str]:
    return sorted(path.stem for path in store.root.glob(f"promoted/*{SUFFIX}"))


def _record(store: Store, slot: str, past: History) -> None:
    write_json(_history_path(store, slot), {"format": _FORMAT, "version": 1, **past._asdict()})


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@contextmanager
def exclusive(store: Store) -> Iterator[None]:
    """Two promotions at once would each be compared with a model that the other replaces."""
    folder = store.root / "promotions"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("w") as lock:
        with suppress(OSError):  # some cluster file systems have no locks, and the swap is atomic without
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _settled_history(store: Store, slot: str) -> History:
    """The history, ending with the model that is really in place: one may have been copied there."""
    past, path = history(store, slot), model_store.promoted_path(store, slot)
    content = path.read_bytes() if path.exists() else None
    if content is not None and (not past.models or past.models[-1]["model"] != digest(content)):
        try:
            load(path)
        except InputError:  # a damaged file is nothing to go back to
            return past
        write_bytes(model_store.model_path(store, digest(content)), content)
        past.models.append({"model": digest(content)})
        past.events.append({"event": "copied", "model": digest(content)})
    return past


def install(store: Store, slot: str, content: bytes, forced: bool) -> None:
    """Make the model file `content` the promoted one."""
    past, model_id = _settled_history(store, slot), digest(content)
    if not (kept := model_store.model_path(store, model_id)).exists():
        write_bytes(kept, content)
    if not past.models or past.models[-1]["model"] != model_id:
        past.models.append({"model": model_id, "at": _now(), "forced": forced})
        past.events.append({"event": "promoted", **past.models[-1]})
    with uninterrupted():
        write_bytes(model_store.promoted_path(store, slot), content)
        _record(store, slot, past)


@dataclass(frozen=True)
class Promotion:
    """`files` are those that now hold the model, and `comparisons` has the gate's outcome for each slot."""

    promoted: bool
    model: str
    files: list[str]
    objections: list[str]
    comparisons: dict[str, dict[str, Any]]


def promote(
    inputs: EvaluationInputs,
    against: Path | None = None,
    force: bool = False,
    dry_run: bool = False,
    mlflow: bool = True,
    traffic: Traffic | None = None,
    name: str | None = None,
) -> Promotion:
    """Promote the model for every device of the timings, or for none if the gate objects to one.

    `name` is the slot, for timings of one device whose model is not promoted under that device's own name.
    """
    store, model, content = inputs.store, inputs.model, read_bytes(inputs.path)
    if digest(content) != model.id:
        raise InputError(f"{inputs.path} changed while it was being read: run the command again")
    with exclusive(store):
        outcomes = gate_all(inputs, against, traffic, name)
        found = [objection for outcome in outcomes.values() for objection in outcome["objections"]]
        goes_ahead = (force or not found) and not dry_run
        chosen = list(outcomes) if goes_ahead else []
        for slot in chosen:
            install(store, slot, content, forced=bool(found))
        if mlflow:  # last, because it is slow and the files are what `serve` follows
            for slot in chosen:
                tracking.move_alias(store, slot, model)
    files = [str(model_store.promoted_path(store, slot)) for slot in chosen]
    return Promotion(goes_ahead, model.id, files, found, outcomes)


def align_alias(store: Store, slot: str) -> bool:
    """Point MLflow's alias at the slot's model, if it still has one. False if that failed."""
    with exclusive(store):
        path = model_store.promoted_path(store, slot)
        return not path.exists() or tracking.move_alias(store, slot, load(path)) is not None


def choose_slot(store: Store, name: str) -> str:
    """The one slot whose name holds `name`."""
    known = slots(store)
    found = [name] if name in known else [slot for slot in known if name.lower() in slot]
    if not known:
        raise InputError(f"nothing is promoted in {store.root}, so there is nothing to roll back")
    if len(found) != 1:
        cause = f"{brief(name)} does not name one promoted model" if name else "several models are promoted"
        raise InputError(f"{cause}: give --rollback one of {', '.join(found or known)}")
    return found[0]


def roll_back(store: Store, slot: str, dry_run: bool = False, mlflow: bool = True) -> tuple[Model, str]:
    """Put the previous model back. Returns it, and the id of the one that it replaces."""
    with exclusive(store):
        past = _settled_history(store, slot)
        if len(past.models) < 2:
            raise InputError(f"{slot} has no earlier model to roll back to: promote another with --force")
        replaced, restored = past.models.pop()["model"], past.models[-1]["model"]
        previous = load(path := model_store.model_path(store, restored))
        if not dry_run:
            past.events.append(
                {"event": "rolled_back", "model": restored, "at": _now(), "replaced": replaced}
            )
            with uninterrupted():
                write_bytes(model_store.promoted_path(store, slot), read_bytes(path))
                _record(store, slot, past)
            if mlflow:
                tracking.move_alias(store, slot, previous)
    return previous, replaced
