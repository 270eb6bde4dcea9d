"""Launches the best instance for each problem on the caller's buffers."""

import marshal
import math
import threading
import time
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from kernelrank.backends.compiled.built import BuiltCatalog
from kernelrank.backends.compiled.timer import Runnable
from kernelrank.backends.joining import AnyCatalog
from kernelrank.backends.python.catalog import toolchain
from kernelrank.core.errors import InputError, brief
from kernelrank.core.files import cache_dir
from kernelrank.core.records.plan import WORKSPACE
from kernelrank.core.records.problem import Problem
from kernelrank.core.records.revision import Conditions, Revision
from kernelrank.devices.base import DeviceError
from kernelrank.models import load
from kernelrank.models.model import Model
from kernelrank.models.policy import load_policy
from kernelrank.models.ranking import Ranking, whole_number
from kernelrank.ops.parse import parse_problem
from kernelrank.serving import forks
from kernelrank.serving.client import Client
from kernelrank.serving.functions import Given
from kernelrank.serving.members import Buffers, Members
from kernelrank.serving.ranker import RETRY_S, RankedLabels, Ranker, Source
from kernelrank.serving.tensors import current_stream, stream_handle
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
    """A problem's ranking, shared by all threads. Instances that refuse move from `labels` to `skipped`.

    A fallback whose cause may pass is reconsidered at `retry_at`. Once `stale`, it is made again on its next
    launch, and waits twice as long should it fall back again.
    """

    problem: Problem
    ranking: RankedLabels
    labels: list[str]
    timed: bool = False
    skipped: tuple[tuple[str, str], ...] = ()
    warnings: tuple[str, ...] = ()
    retry_at: float = 0.0
    retries: int = 0
    stale: bool = False

    def retry_later(self) -> None:
        self.retry_at = time.monotonic() + RETRY_S * (1 if self.ranking.provisional else 2**self.retries)


class _Ready(NamedTuple):
    """A choice, packed for one thread."""

    tensors: Buffers
    launch: Runnable
    workspace_bytes: int
    record: Dispatch
    choice: _Choice


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.ready: dict[object, _Ready] = {}


class Dispatcher:
    """`catalog` is whatever `kernelrank.collect` takes as one. Safe across threads, and forks on the CPU.

    The ranking comes from `endpoint`, else from `model`, else it is the catalog's declared order.
    `device` is the calling thread's current card unless it numbers another. No call changes the current card.
    `tune` times each new shape's shortlist once, and keeps the winner in the folder `cache`.
    `capacity` bounds the shapes kept in memory, and the winners kept on disk.
    """

    def __init__(
        self,
        catalog: AnyCatalog,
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
        members = self._members = Members(catalog, device, tune)
        card, self.device, self._tunes = members.card, members.device, tune
        self._ranker = Ranker(members.catalog, card.info, local, client, rules, constraints)
        self._ranked = local is not None or client is not None
        self._winners = None
        if tune or cache is not None:
            compiler = members.built.compiler if members.built else toolchain()
            revision = Revision(members.catalog, Conditions(card.info, compiler, card.runtime))
            folder = cache_dir() / "winners" if cache is None else Path(cache)
            self._winners = Winners(folder, revision.id, constraints, self._capacity)
        self._workspaces = Workspaces(self.device)
        self._lock = threading.Lock()  # a repeated shape never takes it
        self._choices: OrderedDict[Problem, _Choice] = OrderedDict()
        self._thread = _PerThread()
        self._fell_back = False  # whether any choice may be waiting for the endpoint
        self._asking = threading.Lock()  # held while the endpoint is asked in the background
        self._lost_gpu = False
        forks.watch(self, uses_gpu=card.kind != "cpu")

    @property
    def built(self) -> BuiltCatalog:
        if self._members.built is None:
            raise AttributeError("a dispatcher of Python catalogs has no built catalog")
        return self._members.built

    def _after_fork(self) -> None:
        self._lock, self._asking = threading.Lock(), threading.Lock()
        self._lost_gpu = self.device.card.kind != "cpu"

    def launch(
        self, problem: Mapping[str, Any] | Problem, /, *, stream: Any = None, **buffers: Any
    ) -> Dispatch:
        """Queue the best instance on `stream`, and return without waiting for it.

        `buffers` are the catalog's tensors by name. `stream` defaults to PyTorch's current one for its
        tensors, and otherwise to the device's default stream.
        """
        return self._launch(problem, stream, buffers)

    def call(
        self, problem: Mapping[str, Any] | Problem, /, *arguments: Any, stream: Any = None, **named: Any
    ) -> Any:
        """Like `launch`, but it returns the outputs: what a Python catalog's `run` returns for these arguments.

        With a compiled catalog the arguments are its inputs. Its output, or a tuple of several, is newly allocated.
        """
        given, built = Given(named), self._members.built
        if built is None:
            given.positional = arguments
            if stream is None:
                stream = current_stream(dict(enumerate(arguments)) | named, self.device.card.ordinal)  # type: ignore[arg-type]
            self._launch(problem, stream, given)
            return given.result
        inputs = [name for name, tensor in built.tensors.items() if not tensor.output]
        given.update(zip(inputs, arguments, strict=False))
        if len(arguments) + len(named) != len(inputs) or given.keys() != set(inputs):
            raise InputError(f"call takes the inputs {', '.join(inputs)}: to pass outputs too, use launch")
        outputs = self._members.new_outputs(problem := parse_problem(problem), given[inputs[0]])
        given.update(outputs)
        self._launch(problem, stream, given)
        results = given.result if given.returned else list(outputs.values())
        return tuple(results) if results[1:] else results[0]

    def _launch(
        self, problem: Mapping[str, Any] | Problem, stream: Any, buffers: Mapping[str, Any]
    ) -> Dispatch:
        if self._lost_gpu:
            forks.refuse_inherited_gpu()
        try:
            # Many times quicker than parsing, and it tells 1 from true.
            key: object = marshal.dumps(problem, 2)  # type: ignore[arg-type]
        except ValueError:
            key = parse_problem(problem).key
        if stream is None:
            stream = current_stream(buffers, self.device.card.ordinal)
        elif type(stream) is not int or stream < 0:
            stream = stream_handle(stream)
        previous = self.device.activate()  # for the whole call: DLPack's producers use the current card too
        try:
            ready = self._thread.ready.get(key)
            if ready is not None and (not ready.choice.retry_at or self._still_holds(ready.choice)):
                try:
                    return self._run(ready, ready.tensors.addresses(buffers, stream), stream)
                except DeviceError:
                    self._thread.ready.pop(key, None)
            return self._walk(key, parse_problem(problem), buffers, stream)
        finally:
            if previous is not None:
                self.device.restore(previous)

    def _run(self, ready: _Ready, addresses: dict[str, int], stream: int) -> Dispatch:
        size = ready.workspace_bytes
        addresses[WORKSPACE] = self._workspaces.get(stream, size) if size else 0
        ready.launch.run(addresses, stream)
        return ready.record

    def _launchable(self, problem: Problem) -> Ranking:
        own = problem.op == self._members.catalog.op
        return self._ranker.launchable(problem, self._members.serving(problem) if own else None)

    def _still_holds(self, fallback: _Choice) -> bool:
        """The endpoint is asked in another thread, so that a repeated shape never waits for it."""
        if not fallback.stale and time.monotonic() >= fallback.retry_at:
            if not fallback.ranking.provisional:
                fallback.stale = True
            elif not self._ranker.waiting and self._asking.acquire(blocking=False):
                fallback.retry_later()
                threading.Thread(target=self._ask_again, args=(fallback,), daemon=True).start()
                return True
        return not fallback.stale

    def _ask_again(self, fallback: _Choice) -> None:
        try:
            with self._lock:
                ranking = self._rank(fallback.problem, self._launchable(fallback.problem))
                if not ranking.provisional:
                    fallback.ranking, fallback.stale = ranking, True
        except InputError:  # the endpoint bans them all, which the next launch will say
            fallback.stale = True
        finally:
            self._asking.release()

    def _walk(self, key: object, problem: Problem, buffers: Mapping[str, Any], stream: int) -> Dispatch:
        """Go down the problem's ranking until an instance launches."""
        allowed = self._launchable(problem)
        tensors = self._members.buffers(problem)
        addresses = tensors.addresses(buffers, stream)
        choice, refused = None, []
        while True:
            with self._lock:
                if choice is None or not choice.labels:
                    choice = self._choose(problem, allowed, choice, tensors, addresses, stream)
                if not choice.labels:
                    self._choices.pop(problem, None)  # the fault may be the caller's, or may pass
                    label, reason = choice.skipped[0]
                    raise DeviceError(
                        f"all {len(choice.skipped)} instances refused {problem}. {label}: {reason}"
                    )
                self._keep(problem, choice)
                label, ranking = choice.labels[0], choice.ranking
                record = Dispatch(
                    label,
                    ranking.source,
                    ranking.model,
                    choice.timed,
                    choice.skipped,
                    ranking.warnings + choice.warnings,
                )
            try:
                with self._lock:
                    launch, workspace_bytes = self._members.prepare(label, problem)
                ready = _Ready(tensors, launch, workspace_bytes, record, choice)
                self._run(ready, addresses, stream)
                break
            except (InputError, DeviceError) as error:
                refused.append(f"{label} refused to launch, so the next instance was taken: {error}")
                with self._lock:
                    if label in choice.labels:
                        choice.labels.remove(label)
                        choice.skipped += ((label, str(error)),)
                        choice.retry_later()  # the device may only have been short of memory
        for message in refused:
            self._ranker.warn(message)
        packed = self._thread.ready
        if key not in packed and len(packed) >= self._capacity:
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
        ranking = RankedLabels([winner.instance], "cache", model=winner.model)
        return _Choice(problem, ranking, [winner.instance], winner.timed)

    def _choose(
        self,
        problem: Problem,
        allowed: Ranking,
        exhausted: _Choice | None,
        tensors: Buffers,
        addresses: dict[str, int],
        stream: int,
    ) -> _Choice:
        """The choice in memory, else the winner on disk, else a new one."""
        earlier = exhausted or self._choices.get(problem)
        if earlier and not earlier.stale and (earlier.labels or earlier.ranking.source != "cache"):
            return earlier
        retries = earlier.retries + earlier.stale if earlier else 0
        skipped = earlier.skipped if earlier and not earlier.stale else ()
        if not skipped and (winner := self._recall(problem, allowed)):
            winner.retries = retries
            return winner
        if earlier and not earlier.ranking.provisional and earlier.ranking.source != "cache":
            ranking = earlier.ranking
        else:
            ranking = self._rank(problem, allowed)
        labels = [label for label in ranking.labels if label not in dict(skipped)]
        choice = _Choice(problem, ranking, labels, skipped=skipped, retries=retries)
        if ranking.provisional or skipped:
            choice.retry_later()
        if not allowed.pinned:
            self._tune(choice, tensors, addresses, stream)
        return choice

    def _rank(self, problem: Problem, allowed: Ranking) -> RankedLabels:
        """An answer of the endpoint's also ends the other shapes' fallbacks, and a new model all choices."""
        epoch = self._ranker.epoch
        ranking = self._ranker.rank(problem, allowed)
        if self._ranker.epoch != epoch:
            self._choices.clear()
            self._thread = _PerThread()
        if ranking.provisional:
            self._fell_back = True
        elif self._fell_back:
            self._fell_back = False
            for choice in self._choices.values():
                choice.stale |= choice.ranking.provisional
        return ranking

    def _tune(self, choice: _Choice, tensors: Buffers, addresses: dict[str, int], stream: int) -> None:
        """Put the shortlist in the order of its times. The winner of a fallback is not kept on disk."""
        if not self._tunes or self._winners is None:
            return
        shortlist, times_us = choice.labels[: choice.ranking.shortlist], dict[str, float]()
        if shortlist[1:]:
            try:
                times_us, rejected = self._members.time(choice.problem, shortlist, tensors, addresses, stream)
            except DeviceError as error:
                message = f"a shortlist could not be timed, so its first instance is used: {error}"
                choice.warnings = (self._ranker.warn(message),)
                choice.retry_later()
                return
            for label, reason in rejected.items():
                self._ranker.warn(f"{label} is not launched: {reason}")
                choice.labels.remove(label)
                choice.skipped += ((label, reason),)
        choice.labels.sort(key=lambda label: times_us.get(label, math.inf))
        choice.timed = bool(times_us)
        if choice.labels and not choice.retry_at:
            self._winners.put(choice.problem, choice.labels[0], choice.ranking.model, times_us)

    def forget(self) -> None:
        """Rank every shape afresh from now on. This also removes this revision's winners from the disk."""
        with self._lock:
            self._choices.clear()
            self._thread = _PerThread()
            if self._winners is not None:
                self._winners.clear()

    def close(self) -> None:
        """Free the workspaces and the connection. No other thread may be launching."""
        self._workspaces.close()
        self._ranker.close()

    def __enter__(self) -> "Dispatcher":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
