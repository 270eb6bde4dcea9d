"""Launches the best instance for each problem on the caller's buffers."""

import marshal
import threading
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from kernelrank.backends.compiled.built import BuiltCatalog
from kernelrank.backends.compiled.timer import Runnable
from kernelrank.backends.joining import AnyCatalog
from kernelrank.core.errors import InputError
from kernelrank.core.files import cache_dir
from kernelrank.core.records.plan import WORKSPACE
from kernelrank.core.records.problem import Problem
from kernelrank.core.records.revision import Conditions, Revision
from kernelrank.devices.base import DeviceError
from kernelrank.models.model import Model
from kernelrank.models.ranking import whole_number
from kernelrank.ops.parse import parse_problem
from kernelrank.serving import forks
from kernelrank.serving.choices import Choice, Choices
from kernelrank.serving.client import Client
from kernelrank.serving.following import REFRESH_S, check_seconds
from kernelrank.serving.functions import Given
from kernelrank.serving.members import Buffers, Members
from kernelrank.serving.ranker import Ranker, Source
from kernelrank.serving.tensors import current_stream, stream_handle
from kernelrank.serving.traffic import audits
from kernelrank.serving.updates import Updates
from kernelrank.serving.winners import Winners
from kernelrank.serving.workspaces import Workspaces

if TYPE_CHECKING:
    from kernelrank.serving.traffic.reporter import Tally

_PROTOCOL = "dispatcher-1"  # names how `tuning` and `functions` time a shortlist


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


class _Ready(NamedTuple):
    """A choice, packed for one thread."""

    tensors: Buffers
    launch: Runnable
    workspace_bytes: int
    record: Dispatch
    choice: Choice
    tally: "Tally | None"


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.ready: dict[object, _Ready] = {}


class Dispatcher:
    """`catalog` is whatever `kernelrank.collect` takes as one. Safe across threads, and forks on the CPU.

    The ranking comes from `endpoint`, else from `model`, else it is the catalog's declared order.
    `device` is the calling thread's current card unless it numbers another. No call changes the current card.
    `tune` times each new shape's shortlist once, and keeps the winner in the folder `cache`.
    `capacity` bounds the shapes kept in memory, and the winners kept on disk.
    Every `refresh_s`, a thread looks for a new model or policy, in the files and on the endpoint.
    `report` sends launch counts and times every `report_s`, under the name `source`: to the endpoint if it is true,
    or else to a URL or a store's folder. On the share `audit` of the shapes, more candidates are timed for it.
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
        refresh_s: float | None = REFRESH_S,
        report: bool | str | PathLike[str] | Client | None = None,
        report_s: float = audits.REPORT_S,
        source: str | None = None,
        audit: float = 0.0,
    ) -> None:
        self._capacity = whole_number(capacity, "capacity", 1)
        room = None if workspace_limit is None else whole_number(workspace_limit, "workspace_limit", 0)
        constraints = {"workspace_limit": room, "deterministic": bool(deterministic)}
        refresh_s = None if refresh_s is None else check_seconds(refresh_s, "refresh_s")
        audit = audits.check_share(audit, bool(report))
        client = Client(endpoint, timeout_s=timeout_s) if isinstance(endpoint, str) else endpoint
        members = self._members = Members(catalog, device, tune or bool(audit))
        card, self.device, winners, self._reporter = members.card, members.device, None, None
        if tune or cache is not None:
            revision = Revision(members.catalog, Conditions(card.info, members.compiler, card.runtime))
            folder = cache_dir() / "winners" if cache is None else Path(cache)
            winners = Winners(folder, revision.id, constraints, self._capacity)
        if report:
            from kernelrank.serving.traffic.reporter import Origin, reporter_for

            if report is True and client is None:
                raise InputError(
                    "report=True needs an endpoint: give one, or name a store's folder", "report"
                )
            self._reporter = reporter_for(client if report is True else report, source, report_s)
            self._origin = Origin(members.catalog.op, card.info, _PROTOCOL, (members.compiler, card.runtime))
        updates = Updates(model, policy, client, members.catalog.op, card.info, winners)
        if refresh_s:
            updates.poll()  # so that no launch takes a winner that is banned, or is an earlier model's
        self._client, self._ranker = client, Ranker(members.catalog, card.info, updates, constraints)
        options: Any = {"tune": tune, "audit": audit, "capacity": self._capacity, "refresh_s": refresh_s}
        self._choices = Choices(members, self._ranker, updates, winners, **options)
        self._workspaces = Workspaces(self.device)
        self._thread, self._paused = _PerThread(), True
        forks.watch(self, uses_gpu=card.kind != "cpu")
        self._resume()

    @property
    def built(self) -> BuiltCatalog:
        if self._members.built is None:
            raise AttributeError("a dispatcher of Python catalogs has no built catalog")
        return self._members.built

    def _after_fork(self) -> None:
        self._choices.lock = threading.Lock()
        if self.device.card.kind != "cpu":
            self._paused = True
        elif not self._paused:
            self._resume()

    def _resume(self) -> None:
        """A dispatcher is paused after `close`, and for good in a forked child that has lost its GPU."""
        if self.device.card.kind != "cpu":
            forks.refuse_inherited_gpu()
        self._paused = False
        self._choices.resume()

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
        if self._paused:
            self._resume()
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
            if ready is not None and (
                not (ready.choice.retry_at or ready.choice.stale) or self._choices.still_holds(ready.choice)
            ):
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
        if ready.tally is not None:
            ready.tally.count()
        return ready.record

    def _walk(self, key: object, problem: Problem, buffers: Mapping[str, Any], stream: int) -> Dispatch:
        """Go down the problem's ranking until an instance launches."""
        allowed = self._choices.launchable(problem)
        tensors = self._members.buffers(problem)
        addresses = tensors.addresses(buffers, stream)
        choice, refused = None, []
        while True:
            with self._choices.lock:
                if choice is None or not choice.labels:
                    choice = self._choices.choose(problem, allowed, choice, tensors, addresses, stream)
                if not choice.labels:
                    self._choices.drop(choice)  # the fault may be the caller's, or may pass
                    label, reason = choice.skipped[0]
                    raise DeviceError(
                        f"all {len(choice.skipped)} instances refused {problem}. {label}: {reason}"
                    )
                self._choices.keep(choice)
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
                with self._choices.lock:
                    launch, workspace_bytes = self._members.prepare(label, problem)
                    ready = _Ready(
                        tensors, launch, workspace_bytes, record, choice, self._tally(choice, label)
                    )
                self._run(ready, addresses, stream)
                break
            except (InputError, DeviceError) as error:
                refused.append(f"{label} refused to launch, so the next instance was taken: {error}")
                with self._choices.lock:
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

    def _tally(self, choice: Choice, label: str) -> "Tally | None":
        if self._reporter and not (choice.tally and choice.tally.shape["instance"] == label):
            unsent = choice.new_times and not (choice.tally and choice.tally.launched)
            choice.tally = self._reporter.tally(
                *(self._origin, self._members.catalog, choice.problem, label),
                model=choice.ranking.model,
                out_of_range=choice.ranking.out_of_range,
                times_us=choice.times_us,
                new_times=unsent,
                audited=choice.audited,
            )
            choice.new_times = unsent
        return choice.tally

    def forget(self) -> None:
        """Rank every shape afresh from now on. This also removes this revision's winners from the disk."""
        self._choices.forget()

    def close(self) -> None:
        """Send the last reports, and free the workspaces and the connection. No other thread may be launching."""
        self._choices.pause()
        self._paused = True
        if self._reporter is not None:
            self._reporter.flush()
        self._workspaces.close()
        if self._client is not None:
            self._client.close()

    def __enter__(self) -> "Dispatcher":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
