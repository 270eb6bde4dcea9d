"""Launches the best instance for each problem on the caller's buffers."""

import marshal
import math
import threading
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from kernelrank.backends.compiled.launcher import Launch, Launcher
from kernelrank.backends.compiled.lookup import open_built
from kernelrank.core.errors import InputError, brief
from kernelrank.core.files import cache_dir
from kernelrank.core.records.plan import WORKSPACE, Values
from kernelrank.core.records.problem import Problem
from kernelrank.core.records.revision import Conditions, Revision
from kernelrank.devices.base import DeviceError
from kernelrank.devices.discovery import find_cards, open_device
from kernelrank.models import load
from kernelrank.models.model import Model
from kernelrank.models.policy import load_policy
from kernelrank.models.ranking import Ranking, whole_number
from kernelrank.ops.parse import parse_problem
from kernelrank.serving.client import Client
from kernelrank.serving.ranker import RankedLabels, Ranker, Source
from kernelrank.serving.tensors import Tensors, current_stream, stream_handle
from kernelrank.serving.tuning import Tuner
from kernelrank.serving.winners import Winners
from kernelrank.serving.workspaces import Workspaces


class Dispatch(NamedTuple):
    """What was launched, and why. A repeated shape gets the record of its first launch.

    `source` is `endpoint`, `model`, `declared`, or `cache` for a winner from the disk.
    `timed` says that it won a timing of the shortlist. `skipped` has each instance that refused, and why.
    """

    instance: str
    source: Source
    model: str
    timed: bool
    skipped: tuple[tuple[str, str], ...]
    warnings: tuple[str, ...]


@dataclass
class _Choice:
    """A problem's ranking, shared by all threads. Instances that refuse move from `labels` to `skipped`."""

    ranking: RankedLabels
    labels: list[str]
    timed: bool
    skipped: tuple[tuple[str, str], ...] = ()


class _Ready(NamedTuple):
    """A choice, packed for one thread."""

    tensors: Tensors
    launch: Launch
    workspace_bytes: int
    record: Dispatch


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.ready: dict[object, _Ready] = {}


class Dispatcher:
    """`catalog` is a built-in name, a catalog file or a built folder. Safe across threads.

    The ranking comes from `endpoint`, else from `model`, else it is the catalog's declared order.
    `tune` times each new shape's shortlist once, and keeps the winner in the folder `cache`.
    `capacity` bounds the shapes kept in memory, and the winners kept on disk.
    """

    def __init__(
        self,
        catalog: str | PathLike[str],
        *,
        model: Model | str | PathLike[str] | None = None,
        endpoint: str | Client | None = None,
        device: str = "auto",
        timeout_s: float = 1.0,
        tune: bool = False,
        workspace_limit: int | None = None,
        deterministic: bool = False,
        policy: str | PathLike[str] | None = None,
        cache: str | PathLike[str] | None = None,
        capacity: int = 4096,
    ) -> None:
        self._capacity = whole_number(capacity, "capacity", 1)
        room = None if workspace_limit is None else whole_number(workspace_limit, "workspace_limit", 0)
        constraints = {"workspace_limit": room, "deterministic": bool(deterministic)}
        local = model if model is None or isinstance(model, Model) else load(model)
        rules = None if policy is None else load_policy(policy)
        client = Client(endpoint, timeout_s=timeout_s) if isinstance(endpoint, str) else endpoint
        card = find_cards(device)[0]
        self.built = open_built(catalog, card.info.arch)
        self.device = open_device(card)
        self._ranker = Ranker(self.built.catalog, card.info, local, client, rules, constraints)
        self._ranked = local is not None or client is not None
        self._winners = None
        if tune or cache is not None:
            revision = Revision(self.built.catalog, Conditions(card.info, self.built.compiler, card.runtime))
            folder = cache_dir() / "winners" if cache is None else Path(cache)
            self._winners = Winners(folder, revision.id, constraints, self._capacity)
        self._launcher = Launcher(self.built, self.device)
        self._tuner = Tuner(self._launcher) if tune else None
        self._workspaces = Workspaces(self.device)
        self._lock = threading.Lock()  # a repeated shape never takes it
        self._choices: OrderedDict[Problem, _Choice] = OrderedDict()
        self._thread = _PerThread()

    def launch(
        self, problem: Mapping[str, Any] | Problem, /, *, stream: Any = None, **buffers: Any
    ) -> Dispatch:
        """Queue the best instance on `stream`, and return without waiting for it.

        `buffers` are the catalog's tensors by name. `stream` defaults to PyTorch's current one for its
        tensors, and otherwise to the device's default stream.
        """
        try:
            # Many times quicker than parsing, and it tells 1 from true.
            key: object = marshal.dumps(problem, 2)  # type: ignore[arg-type]
        except ValueError:
            key = parse_problem(problem).key
        self.device.activate()
        if stream is None:
            stream = current_stream(buffers, self.device.card.ordinal)
        elif type(stream) is not int or stream < 0:
            stream = stream_handle(stream)
        if (ready := self._thread.ready.get(key)) is not None:
            try:
                return self._run(ready, ready.tensors.addresses(buffers, stream), stream)
            except DeviceError:
                del self._thread.ready[key]
        return self._walk(key, parse_problem(problem), buffers, stream)

    def _run(self, ready: _Ready, addresses: dict[str, int], stream: int) -> Dispatch:
        size = ready.workspace_bytes
        addresses[WORKSPACE] = self._workspaces.get(stream, size) if size else 0
        ready.launch.run(addresses, stream)
        return ready.record

    def _walk(self, key: object, problem: Problem, buffers: Mapping[str, Any], stream: int) -> Dispatch:
        """Go down the problem's ranking until an instance launches."""
        allowed = self._ranker.launchable(problem)
        tensors, values = Tensors(self.built, problem, self.device), Values(problem.variables)
        addresses = tensors.addresses(buffers, stream)
        choice, refused = None, []
        while True:
            with self._lock:
                choice = choice or self._choices.get(problem) or self._recall(problem, allowed)
                if choice is None or (not choice.labels and choice.ranking.source == "cache"):
                    skipped = choice.skipped if choice else ()
                    choice = self._decide(problem, allowed, tensors, addresses, stream, skipped)
                if not choice.labels:
                    self._choices.pop(problem, None)  # the fault may be the caller's, or may pass
                    label, reason = choice.skipped[0]
                    raise DeviceError(
                        f"all {len(choice.skipped)} instances refused {problem}. {label}: {reason}"
                    )
                self._keep(problem, choice)
                label, ranking = choice.labels[0], choice.ranking
                record = Dispatch(
                    label, ranking.source, ranking.model, choice.timed, choice.skipped, ranking.warnings
                )
            try:
                with self._lock:
                    launch = self._launcher.prepare(self.built.plans[label], values)
                ready = _Ready(tensors, launch, self.built.workspace_bytes(label, values), record)
                self._run(ready, addresses, stream)
                break
            except (InputError, DeviceError) as error:
                refused.append(f"{label} refused to launch, so the next instance was taken: {error}")
                with self._lock:
                    if label in choice.labels:
                        choice.labels.remove(label)
                        choice.skipped += ((label, str(error)),)
        for message in refused:
            self._ranker.warn(message)
        packed = self._thread.ready
        if len(packed) >= self._capacity:
            del packed[next(iter(packed))]
        packed[key] = ready
        return record

    def _keep(self, problem: Problem, choice: _Choice) -> None:
        self._choices[problem] = choice
        self._choices.move_to_end(problem)
        if len(self._choices) > self._capacity:
            self._choices.popitem(last=False)

    def _recall(self, problem: Problem, allowed: Ranking) -> _Choice | None:
        winner = self._winners.get(problem) if self._winners and not allowed.pinned else None
        if winner is None or (self._ranked and not winner.model):  # the best of a blind shortlist
            return None
        if all(entry.instance != winner.instance for entry in allowed):
            self._ranker.warn(
                f"{brief(winner.instance)} is a cached winner that may no longer run, and is skipped"
            )
            return None
        return _Choice(
            RankedLabels([winner.instance], "cache", model=winner.model), [winner.instance], winner.timed
        )

    def _decide(
        self,
        problem: Problem,
        allowed: Ranking,
        tensors: Tensors,
        addresses: dict[str, int],
        stream: int,
        skipped: tuple[tuple[str, str], ...],
    ) -> _Choice:
        epoch = self._ranker.epoch
        ranking = self._ranker.rank(problem, allowed)
        if self._ranker.epoch != epoch:
            self._choices.clear()
            self._thread = _PerThread()
        labels = [label for label in ranking.labels if label not in dict(skipped)]
        if self._tuner is None or self._winners is None or not labels or allowed.pinned:
            return _Choice(ranking, labels, False, skipped)
        times_us: dict[str, float] = {}
        try:
            if labels[1 : ranking.shortlist]:
                times_us = self._tuner.time(problem, labels[: ranking.shortlist], tensors, addresses, stream)
        except DeviceError as error:
            warning = self._ranker.warn(
                f"a shortlist could not be timed, so its first instance is used: {error}"
            )
            return _Choice(ranking._replace(warnings=(*ranking.warnings, warning)), labels, False, skipped)
        labels.sort(key=lambda label: times_us.get(label, math.inf))
        self._winners.put(problem, labels[0], ranking.model, times_us)
        return _Choice(ranking, labels, bool(times_us), skipped)

    def forget(self) -> None:
        """Rank every shape afresh from now on. This also removes this revision's winners from the disk."""
        with self._lock:
            self._choices.clear()
            self._thread = _PerThread()
            if self._winners is not None:
                self._winners.clear()

    def close(self) -> None:
        """Free the workspaces and the connection. No other thread may be launching."""
        self.device.activate()
        self._workspaces.close()
        self._ranker.close()

    def __enter__(self) -> "Dispatcher":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
