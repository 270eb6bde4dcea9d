"""One card's worker, seen from outside: it is replaced when it dies or hangs, and one instance is blamed."""

import logging
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kernelrank.collector.runner import HANGS_BEFORE_QUARANTINE, PREPARING, SEVERAL, Setup, Task
from kernelrank.core.child import Child, ChildDied, ChildTimedOut
from kernelrank.core.records.measurement import Measurement, Status
from kernelrank.devices.base import Card, DeviceError

TIMEOUT_S = 30.0

_PREPARING_FACTOR = 10
_START_SECONDS = 300  # a cold shared file system can take minutes to serve Python's imports
_TRIES = 3
# Or NumPy starts a thread for each of a node's cores, in each worker.
_WORKER_ENV = {"OPENBLAS_NUM_THREADS": "1"}

log = logging.getLogger(__name__)


class CardFailed(Exception):
    """The card failed a known-good probe."""


class Stopped(Exception):
    """The sweep was stopped from outside."""


class _Fault(Exception):
    """The worker is gone. `label` is what it last announced."""

    def __init__(self, status: Status, reason: str, label: str) -> None:
        super().__init__(reason)
        self.status, self.label = status, label


class Supervisor:
    """`probe_us` is the last good probe's time, and `probed_at` when it passed, in seconds since the epoch."""

    def __init__(self, setup: Setup, card: Card, timeout_s: float = TIMEOUT_S) -> None:
        self._setup, self.card, self._timeout_s = setup, card, timeout_s
        self._child: Child | None = None
        self._stopped = self._fresh = False
        self._suspects: set[str] = set()
        self._hangs: Counter[str] = Counter()
        self.probe_us: float | None = None
        self.probed_at = 0.0

    def stop(self) -> None:
        """Make the thread that uses this raise Stopped."""
        self._stopped = True
        if child := self._child:
            child.kill()

    def close(self) -> None:
        if self._child is not None:
            self._child.close()
        self._child = None

    def _ask(self, verb: str, argument: object, meanwhile: Callable[[], None] | None = None) -> Any:
        if self._stopped:
            raise Stopped
        label, least = PREPARING, 0.0
        if self._child is None:
            self._child, least = Child("kernelrank.collector.worker", _WORKER_ENV), _START_SECONDS
            self._child.send((self._setup, self.card))
            self._fresh = True
        self._child.send((verb, argument))
        if meanwhile:
            meanwhile()
        try:
            while True:
                seconds = self._timeout_s * (_PREPARING_FACTOR if label == PREPARING else 1)
                kind, content = self._child.receive(max(seconds, least))
                if kind == "reply":
                    return content
                if kind == "error":
                    raise content
                label = content
        except ChildTimedOut:
            fault = _Fault(Status.TIMEOUT, f"no answer in {seconds:g} s", label)
        except ChildDied as error:
            fault = _Fault(Status.KILLED if error.from_outside else Status.CRASHED, str(error), label)
        except DeviceError as error:
            fault = _Fault(Status.CRASHED, str(error), label)
        self.close()
        raise Stopped if self._stopped else fault

    def probe(self) -> None:
        """Start a worker if there is none, and have it run the known-good probe."""
        for tries in range(1, _TRIES + 1):
            try:
                self.probe_us = self._ask("probe", None)
            except _Fault as fault:
                if fault.status != Status.KILLED or tries == _TRIES:
                    raise CardFailed(str(fault)) from None
            else:
                self.probed_at = time.time()
                return

    def measure(self, task: Task, meanwhile: Callable[[], None] | None = None) -> list[Measurement]:
        """A row for each label, whatever the kernels do. Raises CardFailed if the card is at fault.

        `meanwhile` is called each time that the worker has been given something to time.
        """
        quarantined = [label for label in task.labels if self._hangs[label] >= HANGS_BEFORE_QUARANTINE]
        reason = f"it hung on {HANGS_BEFORE_QUARANTINE} problems in a row, so it was not tried"
        rows = [task.untimed(label, Status.SKIPPED, reason) for label in quarantined]
        pending = [label for label in task.labels if label not in quarantined]
        singly, faults = False, Counter[str]()
        while pending:
            if self._child is None:
                self.probe()
            known = [row.time_us for row in rows if row.time_us] + ([task.best_us] if task.best_us else [])
            try:
                room = self._ask("room_for", pending)
                if room < len(pending) and not self._fresh:  # a new process has room for more
                    self.close()
                    continue
                part = replace(
                    task,
                    labels=tuple(pending[:room]),
                    best_us=min(known, default=None),
                    suspects=frozenset(pending if singly else self._suspects),
                )
                rows += self._ask("measure", part, meanwhile)
                self._fresh, pending = False, pending[room:]
            except _Fault as fault:
                self.probe()  # first, since a card that fails it clears the kernel
                faults[fault.label] += 1
                culprit = fault.label not in (SEVERAL, PREPARING)
                if culprit and (fault.status != Status.KILLED or faults[fault.label] == _TRIES):
                    rows.append(self._blame(task, fault))
                    pending.remove(fault.label)
                    singly = False
                elif not culprit and faults[fault.label] >= _TRIES and (singly or fault.label == PREPARING):
                    reason = f"the worker failed outside any one instance: {fault}"
                    return rows + [task.untimed(label, Status.SKIPPED, reason) for label in pending]
                elif fault.label == SEVERAL:
                    singly = True
        for row in rows:
            if row.status == Status.OK:
                self._hangs.pop(row.instance, None)
        return rows

    def _blame(self, task: Task, fault: _Fault) -> Measurement:
        if fault.label not in self._suspects:
            log.warning("%s: %s (%s) on %s", fault.label, fault.status, fault, task.problem)
        self._suspects.add(fault.label)
        self._hangs[fault.label] += fault.status == Status.TIMEOUT
        return task.untimed(fault.label, fault.status, str(fault))
