"""Times kernels through hipdnn_bench, which can select them only by pinning knobs.

One process times all the candidates that share the pinned settings, and compares their outputs with each
other. So kernels run in groups as large as possible: pinning one more knob splits a group, and that is done
to leave out kernels that are not wanted, and after a crash, until the kernel to blame has run alone.
"""

import math
import re
import time
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from kernelrank.collector.runner import HANGS_BEFORE_QUARANTINE, PREPARING, UNLISTED, Announce, Task
from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.catalog import Catalog
from kernelrank.core.records.measurement import Measurement, Status
from kernelrank.core.records.problem import Problem
from kernelrank.core.records.revision import Revision
from kernelrank.devices.base import Card, DeviceError
from kernelrank.hipdnn.bench.process import Bench, BenchFailed, Candidate, Listing
from kernelrank.hipdnn.graphs.graph import passed_through
from kernelrank.hipdnn.timings import outcomes

_KERNELS_PER_TIMEOUT = 20  # a group's process gets one more time-out for so many kernels
_PROBE_KERNELS = 5
_ERRORS_BEFORE_GIVING_UP = 12
_MAJORITY = 3  # the fewest outputs among which a wrong one shows
_MOST_FOR_A_CHECK = 12  # kernels that may run, unrecorded, so that one more is compared with others


@dataclass(frozen=True)
class BenchSetup:
    """`probe` is a problem that the engine serves. `masks` gives each card's HIP_VISIBLE_DEVICES by ordinal."""

    bench: Bench
    revision: Revision
    cards: Sequence[Card]
    masks: Mapping[int, str]
    probe: Problem

    def open(self, card: Card) -> "BenchRunner":
        env = {**self.bench.env, "HIP_VISIBLE_DEVICES": self.masks[card.ordinal]}
        return BenchRunner(replace(self.bench, env=env), self.revision, self.probe)


class _Group(NamedTuple):
    pins: Mapping[str, int]
    members: Sequence[Candidate]

    def split(self) -> list["_Group"]:
        """By the knob with the fewest values, and of those the most even. Empty if no knob differs."""
        counts = {name: Counter(c.pins.get(name) for c in self.members) for name in self.members[0].pins}
        usable = [name for name, values in counts.items() if len(values) > 1 and None not in values]
        if not usable:
            return []
        knob = min(usable, key=lambda name: (len(counts[name]), max(counts[name].values())))
        parts: dict[int, list[Candidate]] = {}
        for candidate in self.members:
            parts.setdefault(candidate.pins[knob], []).append(candidate)
        return [
            _Group(p[0].pins if len(p) == 1 else {**self.pins, knob: value}, p) for value, p in parts.items()
        ]


def labels_of(listing: Listing, catalog: Catalog) -> dict[str, str]:
    """Each candidate's label by its id. Raises if the bench's engine is not the one in the descriptors."""
    instances = {instance.kernel_id: instance for instance in catalog.instances}
    for candidate in listing.candidates:
        instance = instances.get(candidate.id)
        if instance is None or any(instance.knobs.get(k, v) != v for k, v in candidate.knobs.items()):
            state = "has other knobs in" if instance else "is not a selectable kernel of"
            raise InputError(
                f"hipdnn_bench offers {brief(candidate.id)}, which {state} the descriptors of {catalog.name}: "
                "pass the tree that this build loads as --descriptors"
            )
    return {candidate.id: instances[candidate.id].label for candidate in listing.candidates}


class BenchRunner:
    def __init__(self, bench: Bench, revision: Revision, probe: Problem) -> None:
        self._bench, self._revision, self._catalog, self._probe = bench, revision, revision.catalog, probe
        self._probe_kernels: deque[Candidate] = deque()
        self._start_s = 0.0
        self._suspects: set[str] = set()  # they took a process down, so they run alone
        self._agreed: set[str] = set()  # their output was last seen to agree with others'
        self._hangs: Counter[str] = Counter()

    def room_for(self, labels: Sequence[str]) -> int:
        return len(labels)

    def probe(self) -> None:
        """No kernel is known to be good, so the card passes if any of a few runs."""
        cause = "the engine offers no kernel"
        if not self._probe_kernels:
            listing = self._list(self._probe)
            cause = listing.cause or cause
            step = math.ceil(len(listing.candidates) / _PROBE_KERNELS) or 1
            self._probe_kernels.extend(listing.candidates[::step])
        for _ in range(len(self._probe_kernels)):
            kernel = self._probe_kernels[0]
            try:
                status, cause, _ = outcomes.status_of(
                    self._run(self._probe, _Group(kernel.pins, [kernel]))[kernel.id]
                )
                if status == Status.OK:
                    return
            except BenchFailed as error:
                cause = str(error)
            self._probe_kernels.rotate(-1)
        raise DeviceError(f"hipdnn_bench runs no kernel on this card ({cause})")

    def _list(self, problem: Problem) -> Listing:
        listing = self._bench.enumerate(problem)
        self._start_s = listing.seconds or self._start_s
        return listing

    def _run(self, problem: Problem, group: _Group) -> dict[str, Mapping[str, Any]]:
        seconds = 2 * self._start_s + self._bench.timeout_s * (
            1 + (len(group.members) - 1) / _KERNELS_PER_TIMEOUT
        )
        results = self._bench.sweep(problem, group.pins, seconds)
        return {
            c.id: results.get(c.id, {"error": "hipdnn_bench gave no result for it"}) for c in group.members
        }

    def measure(self, task: Task, announce: Announce) -> list[Measurement]:
        self._bench = replace(self._bench, beat=lambda: announce(PREPARING))  # the time-outs are our own
        listing = self._list(task.problem)
        if listing.failed:
            self.probe()
        if cause := listing.cause if listing.failed else self._other_names(task.problem, listing):
            # One row stands for the graph, since nothing says which kernels serve it.
            kind = re.sub(r"^hipdnn_bench exited with \d+: (Candidate enumeration failed: )?", "", cause)
            kind = re.split(r"[:;'\"\d]", kind)[0].strip()[:80]
            return [
                task.untimed(task.labels[0], Status.SKIPPED, f"{UNLISTED} ({kind}): {task.problem}: {cause}")
            ]
        labels, asked = labels_of(listing, self._catalog), set(task.labels)
        task = replace(task, candidates=len(labels))
        wanted = {kernel: label for kernel, label in labels.items() if label in asked}
        if task.seconds == 0:  # a budget first asks only which kernels serve
            return [task.untimed(label, Status.SKIPPED, "listed, not timed") for label in wanted.values()]
        rows = [
            task.untimed(
                wanted.pop(kernel), Status.SKIPPED, f"it hung on {self._hangs[kernel]} problems in a row"
            )
            for kernel in list(wanted)
            if self._hangs[kernel] >= HANGS_BEFORE_QUARANTINE
        ]
        return rows + self._time(task, _Group(listing.pins, listing.candidates), wanted)

    def _other_names(self, problem: Problem, listing: Listing) -> str:
        """A graph's rows must have the names that this build binds. If they differ, the next run takes them."""
        files = self._bench.graphs
        if (
            not (files and problem.is_graph and listing.names)
            or passed_through(listing.names, problem.op) == problem
        ):
            return ""
        files.record_names(self._revision, files.attached(problem).graph, listing.names)
        return "hipDNN binds other names than were recorded: run this command again"

    def _time(self, task: Task, everything: _Group, wanted: dict[str, str]) -> list[Measurement]:
        rows: list[Measurement] = []
        errors: Counter[str] = Counter()
        pending, deadline, ran = deque([everything]), time.monotonic() + (task.seconds or math.inf), False
        while pending and not (ran and time.monotonic() > deadline):
            group = pending.popleft()
            if not (chosen := [c.id for c in group.members if c.id in wanted]):
                continue
            parts = group.split()
            if parts and not self._runs_whole(group, parts, chosen):
                pending += parts
                continue
            try:
                results = self._run(task.problem, group)
            except BenchFailed as error:
                errors[str(error)] += error.status == Status.REFUSED
                if parts:
                    pending += parts
                else:
                    self.probe()  # first, since a card that fails it clears the kernel
                    rows += [self._blame(task, kernel, wanted.pop(kernel), error) for kernel in chosen]
                if not ran and len(errors) == 1 and errors.total() >= _ERRORS_BEFORE_GIVING_UP:
                    break
                continue
            ran = True
            # After one kernel's fault the device may refuse all that follow, so these are tried apart.
            declined = {k for k, result in results.items() if outcomes.status_of(result)[0] == Status.REFUSED}
            again = declined if parts and len(declined) > 1 else set()
            rows += [self._row(task, k, wanted.pop(k), results[k]) for k in chosen if k not in again]
            pending += parts if again else []
        reason = "the problem's time ran out"
        if not ran and errors.total() > 1 and len(errors) == 1:  # as when its tensors do not fit in memory
            reason = f"the graph fails whatever the kernel: {next(iter(errors))}"
            blamed = {row.instance for row in rows}
            self._suspects -= {self._catalog[label].kernel_id for label in blamed}
            rows = [task.untimed(label, Status.SKIPPED, reason) for label in blamed]
        return rows + [task.untimed(label, Status.SKIPPED, reason) for label in wanted.values()]

    def _runs_whole(self, group: _Group, parts: Sequence[_Group], chosen: Sequence[str]) -> bool:
        if any(candidate.id in self._suspects for candidate in group.members):
            return False
        if len(chosen) == len(group.members):
            return True
        # Alone, a kernel's output is compared with nothing. Until it has agreed once, it keeps some company.
        lonely = {c.id for part in parts if len(part.members) < _MAJORITY for c in part.members}
        unproven = lonely.intersection(chosen) - self._agreed
        return bool(unproven) and _MAJORITY <= len(group.members) <= _MOST_FOR_A_CHECK

    def _blame(self, task: Task, kernel: str, label: str, error: BenchFailed) -> Measurement:
        self._suspects.add(kernel)
        self._hangs[kernel] += error.status == Status.TIMEOUT
        return task.untimed(label, error.status, str(error))

    def _row(self, task: Task, kernel: str, label: str, result: Mapping[str, Any]) -> Measurement:
        status, reason, flags = outcomes.status_of(result)
        time_ms, stddev_ms, samples = (outcomes.number(result.get(name)) for name in outcomes.CSV_NAMES)
        if status == Status.WRONG:
            self._agreed.discard(kernel)
        if status != Status.OK:
            return task.untimed(label, status, reason)
        if not time_ms > 0:
            return task.untimed(label, Status.INVALID, "its time is missing or not above 0")
        del self._hangs[kernel]
        self._suspects.discard(kernel)
        if outcomes.UNCHECKED not in flags:
            self._agreed.add(kernel)
        return Measurement(
            task.problem.key,
            label,
            status,
            1000 * time_ms,
            int(samples) if 0 < samples < 2**31 else 0,
            outcomes.MAD_PER_STDDEV * stddev_ms / time_ms if stddev_ms >= 0 else None,
            candidates=task.candidates,
            flags=flags,
        )
