"""The record of each round, which is also what an interrupted round continues from."""

import errno
import fcntl
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from kernelrank.core.errors import InputError, KernelrankError
from kernelrank.core.files import digest, read_json, write_json
from kernelrank.core.store.store import Store

_FORMAT = "kernelrank-maintenance-round"
_SHAPES_FORMAT = "kernelrank-maintenance-shapes"
_ROUND_TAG = "kernelrank_round"

State = Literal["collecting", "training", "promoting", "promoted", "refused", "failed"]


@dataclass(frozen=True)
class Round:
    """`state` is the step that comes next, or how the round ended. `name` is that of the promoted model's file.

    `drift` is the share of the served time that had drifted, and `reason` says how. `objections` say why a
    round was refused or failed. `comparison` is the gate's outcome.
    """

    number: int
    name: str
    started: str
    reason: str
    drift: float
    shapes: int
    revision: str
    settings: str
    replaces: str | None
    state: State = "collecting"
    timed: int = 0
    spent_s: float | None = None
    model: str | None = None
    comparison: dict[str, Any] = field(default_factory=dict)
    objections: list[str] = field(default_factory=list)
    finished: str | None = None
    mlflow_run: str | None = None

    def save(self, store: Store) -> "Round":
        write_json(_path(store, "round", self.number), {"format": _FORMAT, "version": 1, **asdict(self)})
        return self

    def save_shapes(self, store: Store, shares: dict[str, float]) -> None:
        """`shares` has the key of each problem that the round takes up, and its share of the served time."""
        record = {"format": _SHAPES_FORMAT, "version": 1, "shares": shares}
        write_json(_path(store, "shapes", self.number), record)

    def read_shapes(self, store: Store) -> dict[str, float]:
        return dict(read_json(_path(store, "shapes", self.number), _SHAPES_FORMAT, 1)["shares"])


def folder(store: Store) -> Path:
    return store.root / "maintenance"


def _path(store: Store, kind: str, number: int) -> Path:
    return folder(store) / f"{kind}-{number:05}.json"


def _read(path: Path) -> Round:
    stored = read_json(path, _FORMAT, 1)
    try:
        return Round(**{key: value for key, value in stored.items() if key not in ("format", "version")})
    except TypeError:
        raise InputError(f"{path} was altered: restore it, or delete it to forget that round") from None


def rounds(store: Store) -> list[Round]:
    """Oldest first."""
    return [_read(path) for path in sorted(folder(store).glob("round-*.json"))]


def log_to_mlflow(store: Store, done: Round) -> str | None:
    """The id of the round's run, which is made once however often this is called. None if MLflow is down."""
    from kernelrank.training.registry import tracking

    with tracking.or_warn(f"round {done.number}"):
        tracker, key = tracking.Tracker(store), digest([done.number, done.name, done.started])
        client, experiment = tracker.client, tracker.experiment()
        found = client.search_runs([experiment], f"tags.{_ROUND_TAG} = '{key}'")
        run = (
            found[0]
            if found
            else client.create_run(experiment, tags={_ROUND_TAG: key}, run_name=f"round {done.number}")
        )
        for name, value in tracking.flat(asdict(done)).items():
            if isinstance(value, int | float):
                client.log_metric(run.info.run_id, name, value)
            elif value:
                client.log_param(run.info.run_id, name, str(value)[:500])
        client.set_terminated(run.info.run_id, "FAILED" if done.state == "failed" else "FINISHED")
        return str(run.info.run_id)
    return None


@contextmanager
def only_one(store: Store) -> Iterator[None]:
    """A POSIX lock, which holds across NFS clients and which the system releases however its process ends."""
    folder(store).mkdir(parents=True, exist_ok=True)
    with (folder(store) / ".lock").open("a+") as lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                raise KernelrankError(
                    f"cannot lock {lock.name} ({error.strerror}), so two runs could meet: "
                    "mount the file system with locks, such as Lustre's flock option"
                ) from None
            lock.seek(0)
            raise KernelrankError(
                f"maintain is already running on {store.root} ({lock.read(200) or 'starting'}): "
                "wait for it or stop it"
            ) from None
        lock.truncate(0)
        print(f"process {os.getpid()} on {socket.gethostname()}", end="", file=lock, flush=True)
        yield
