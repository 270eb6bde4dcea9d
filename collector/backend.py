"""What every kind of catalog shares: check each instance, race those near the lead, and check the best again."""

import math
import random
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from kernelrank.collector.race import Race
from kernelrank.collector.rig import Verdict
from kernelrank.collector.runner import PREPARING, SEVERAL, Announce, Task
from kernelrank.core.errors import InputError
from kernelrank.core.records.measurement import RETRIED, Measurement, Status
from kernelrank.core.records.problem import Problem
from kernelrank.devices.base import Card, DeviceError, OutOfMemory

MAX_MODULES = 900  # some drivers fail after a thousand loads in one process

_HELPER_MODULES = 16
_CHECKS_BETWEEN_CLOCK_READINGS = 8
_FINALISTS = 3  # the fastest of each problem, which always get the check on reused buffers

# A kernel that remembers its results is right, and quick only on inputs that it has seen. Caches and noise do not
# explain a gap this wide in every one of so many alternating pairs of launches.
_NEW_INPUTS_RATIO, _NEW_INPUTS_SLACK_US, _NEW_INPUTS_TRIES = 2, 20.0, 8

_LATER, _REUSED = "on a later launch ", "on buffers that its last launch had used "

# Twice or more what one CU of any current GPU, or one CPU core, does on one-byte elements.
_PEAK_FLOPS = {"hip": 4e13, "cuda": 4e13, "cpu": 8e12}

Refuse = Callable[[str, str], None]  # takes an instance's label, and why it cannot be launched


class Checker(Protocol):
    """Times launches on the staged problem and checks their results. `Rig` says what each method must do."""

    @property
    def inputs_changed(self) -> bool: ...

    def change_inputs(self) -> None: ...

    def check(self, launches: Sequence[Any]) -> list[Verdict]: ...

    def sample(self, launches: Sequence[Any]) -> list[Verdict]: ...

    def check_reuse(self, launches: Sequence[Any]) -> list[Verdict]: ...

    def probe(self) -> float: ...


def check_alike(cards: Sequence[Card]) -> None:
    kinds = {card.info.identity: card for card in cards}
    if len(kinds) > 1:
        listed = " and ".join(f"{card.kind}:{card.ordinal} is {card.info}" for card in kinds.values())
        raise InputError(
            f"the cards differ, so their timings cannot be pooled: {listed}. Choose with --device"
        )


class Backend(ABC):
    """A `Runner` for one kind of catalog, on one card. A `synchronous` one has one launch in flight at a time."""

    rig: Checker
    synchronous: bool

    def __init__(self, card: Card, seed: int, max_modules: int) -> None:
        self.card, self.seed, self._max_modules = card, seed, max_modules
        self.used: set[str] = set()
        # Whether each instance that was checked on reused buffers has passed every later check in this process.
        self.reliable: dict[str, bool] = {}
        self._loaded: set[str] = set()

    @abstractmethod
    def modules(self, label: str) -> Iterable[str]:
        """The names of what the driver must load for this instance."""

    @abstractmethod
    def stage(self, task: Task, announce: Announce, refuse: Refuse) -> Mapping[str, Any]:
        """Make the inputs, the reference's outputs and, for each instance that is not refused, a launch for `rig`."""

    def probe(self) -> float | None:
        elapsed = self.rig.probe()
        return None if math.isnan(elapsed) else elapsed

    def room_for(self, labels: Sequence[str]) -> int:
        modules = set(self._loaded)
        for count, label in enumerate(labels):
            modules.update(self.modules(label))
            if len(modules) + _HELPER_MODULES > self._max_modules and (count or self._loaded):
                return count
        return len(labels)

    def measure(self, task: Task, announce: Announce) -> list[Measurement]:
        self._loaded.update(name for label in task.labels for name in self.modules(label))
        return _TaskRun(self, task, announce).run()

    def floor_us(self, problem: Problem) -> float:
        """No kernel can be this quick."""
        variables = problem.variables
        flops, size = variables.get("flops", 0), variables.get("element_bytes", 1)
        if isinstance(flops, str) or isinstance(size, str):
            return 0.0
        return 1e6 * flops * size / (_PEAK_FLOPS[self.card.kind] * self.card.info.cu_count)


def _far_slower(new_us: float, repeated_us: float) -> bool:
    return new_us > _NEW_INPUTS_RATIO * repeated_us + _NEW_INPUTS_SLACK_US


class _TaskRun:
    def __init__(self, runner: Backend, task: Task, announce: Announce) -> None:
        self._runner, self._rig, self._task, self._announce = runner, runner.rig, task, announce
        self._race = Race(runner.floor_us(task.problem), task.best_us)
        self._random = random.Random(f"{runner.seed} {task.problem.id}")
        self._launches: Mapping[str, Any] = {}
        self._untimed: dict[str, Measurement] = {}

    def run(self) -> list[Measurement]:
        try:
            self._launches = self._runner.stage(self._task, self._announce, self._refuse)
            self._screen()
            self._settle()
        except (OutOfMemory, InputError) as error:
            for label in set(self._task.labels) - self._untimed.keys():
                self._drop(label, Status.SKIPPED, f"the problem could not be set up: {error}")
        return [self._untimed.get(label) or self._timed(label) for label in self._task.labels]

    def _refuse(self, label: str, reason: str) -> None:
        self._drop(label, Status.REFUSED, reason)

    def _drop(self, label: str, status: Status, reason: str) -> None:
        self._untimed[label] = self._task.untimed(label, status, reason)
        self._race.readings.pop(label, None)

    def _shuffled(self, labels: Sequence[str]) -> list[str]:
        return self._random.sample(sorted(labels), len(labels))

    def _groups(self, labels: Sequence[str], most: int = 2**31) -> Iterator[Sequence[str]]:
        """Announce and yield the labels, in order, in groups that may be in flight together."""
        suspects, start = self._task.suspects, 0
        while start < len(labels):
            stop = start + 1
            if not self._runner.synchronous and labels[start] not in suspects:
                while stop < min(len(labels), start + most) and labels[stop] not in suspects:
                    stop += 1
            self._announce(labels[start] if stop == start + 1 else SEVERAL)
            yield labels[start:stop]
            start = stop

    def _passing(
        self, group: Sequence[str], check: Callable[[list[Any]], list[Verdict]], when: str = ""
    ) -> dict[str, float]:
        """The reading of each instance that passes. The others are dropped, with `when` before the reason."""
        readings = {}
        for label, (reading, fault) in zip(group, check([self._launches[x] for x in group]), strict=True):
            if isinstance(reading, OutOfMemory):  # drivers load code and scratch memory at a first launch
                self._drop(label, Status.REFUSED, f"{RETRIED}: {reading}")
            elif isinstance(reading, DeviceError):
                self._drop(label, Status.REFUSED, str(reading))
            elif fault:
                self._drop(label, Status.WRONG, when + fault)
                self._runner.reliable[label] = False
            else:
                readings[label] = reading
        return readings

    def _screen(self) -> None:
        task, used = self._task, self._runner.used
        order = self._shuffled(list(self._launches))
        order.sort(key=lambda label: (label not in task.suspects, label != task.labels[0]))
        deadline = time.monotonic() + (task.seconds or math.inf)
        for group in self._groups(order, _CHECKS_BETWEEN_CLOCK_READINGS if task.seconds else len(order)):
            if time.monotonic() < deadline or task.labels[0] in group:
                for label, reading in self._passing(group, self._rig.check).items():
                    self._race.enter(label, reading, label not in used)
                used.update(group)
            else:
                for label in group:
                    self._drop(label, Status.SKIPPED, "the problem's time ran out")

    def _settle(self) -> None:
        """Race, then check the finalists. If one fails, the race goes on without it."""
        checked = set[str]()
        while True:
            while labels := self._race.next_round():
                for group in self._groups(self._shuffled(labels)):
                    for label, reading in self._passing(group, self._rig.sample, _LATER).items():
                        self._race.add(label, reading)
            if not (finalists := [label for label in self._finalists() if label not in checked]):
                return
            checked.update(finalists)
            self._check_finalists(finalists)

    def _finalists(self) -> list[str]:
        """The fastest few, and any other that this process has yet to check in this way, or has seen fail."""
        usable = self._race.usable()
        return usable[:_FINALISTS] + [x for x in usable[_FINALISTS:] if not self._runner.reliable.get(x)]

    def _check_finalists(self, labels: Sequence[str]) -> None:
        timed, on_new_inputs = self._race.readings, dict[str, float]()
        if not self._rig.inputs_changed and not all(map(self._runner.reliable.get, labels)):
            self._announce(PREPARING)
            self._rig.change_inputs()  # which shows a kernel that keeps any part of its first result
        for group in self._groups([label for label in labels if not timed[label].samples]):
            self._passing(group, self._rig.check, _LATER)
        for group in self._groups([label for label in labels if label in timed]):
            on_new_inputs |= self._passing(group, self._rig.check_reuse, _REUSED)
        for label, reading in on_new_inputs.items():
            self._runner.reliable.setdefault(label, True)
            if _far_slower(reading, timed[label].time_us):
                self._compare_new_with_repeated_inputs(label)

    def _compare_new_with_repeated_inputs(self, label: str) -> None:
        new, repeated, floor_us = list[float](), list[float](), self._runner.floor_us(self._task.problem)
        for _ in range(_NEW_INPUTS_TRIES):
            self._announce(label)
            new += self._passing([label], self._rig.check_reuse, _REUSED).values()
            if label in self._untimed or not _far_slower(new[-1], self._race.readings[label].time_us):
                return
            self._announce(label)
            repeated += self._passing([label], self._rig.sample, _LATER).values()
            if label in self._untimed or not repeated[-1] > floor_us:
                return
        slow_us, quick_us = min(new), sorted(repeated)[-2]  # one disturbed reading does not clear it
        if _far_slower(slow_us, quick_us):
            times = f"{quick_us:.1f} us, and {slow_us:.1f} us on new ones"
            self._drop(label, Status.INVALID, f"it is quick only on inputs that it has seen: {times}")
            self._runner.reliable[label] = False

    def _timed(self, label: str) -> Measurement:
        own, task = self._race.readings[label], self._task
        if own.time_us == math.inf:
            return task.untimed(
                label, Status.INVALID, "every reading was zero, negative or faster than the peak"
            )
        return Measurement(
            problem=task.problem.key,
            instance=label,
            status=Status.OK,
            time_us=own.time_us,
            samples=max(len(own.samples), 1),
            spread=own.spread,
            lower_bound=not own.samples,
            candidates=task.candidates,
        )
