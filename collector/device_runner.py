"""Our own runner: it checks each instance once on the device, then races those that are near the lead."""

import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from kernelrank.backends.compiled.built import load_built
from kernelrank.backends.compiled.launcher import Launch, Launcher
from kernelrank.backends.compiled.timer import Timer
from kernelrank.collector.race import Race
from kernelrank.collector.rig import INPUTS, Rig
from kernelrank.collector.runner import PREPARING, SEVERAL, Announce, Task
from kernelrank.core.errors import InputError
from kernelrank.core.records.measurement import Measurement, Status
from kernelrank.core.records.plan import Values
from kernelrank.core.records.problem import Problem
from kernelrank.core.records.revision import Conditions, Revision
from kernelrank.devices.base import Card, DeviceError, OutOfMemory
from kernelrank.devices.discovery import open_device

PROTOCOL = "kernelrank-2"  # raise it with any change to the timer, the rig or the race that moves times
MAX_MODULES = 900  # some drivers fail after a thousand loads in one process

_HELPER_MODULES = 16
_CHECKS_BETWEEN_CLOCK_READINGS = 8

# Twice or more what one CU of any current GPU, or one CPU core, does on one-byte elements.
_PEAK_FLOPS = {"hip": 4e13, "cuda": 4e13, "cpu": 8e12}


@dataclass(frozen=True)
class DeviceSetup:
    """`catalog` is a built catalog's folder. `cold` evicts the caches before each launch."""

    catalog: Path
    cards: Sequence[Card]
    cold: bool = False
    seed: int = 0
    max_modules: int = MAX_MODULES

    def __post_init__(self) -> None:
        kinds = {card.info.identity: card for card in self.cards}
        if len(kinds) > 1:
            listed = " and ".join(f"{card.kind}:{card.ordinal} is {card.info}" for card in kinds.values())
            raise InputError(
                f"the cards differ, so their timings cannot be pooled: {listed}. Choose with --device"
            )

    @cached_property
    def revision(self) -> Revision:
        built, card, cache = load_built(self.catalog), self.cards[0], "cold" if self.cold else "warm"
        return Revision(
            built.catalog, Conditions(card.info, built.compiler, card.runtime, PROTOCOL, cache, INPUTS)
        )

    def open(self, card: Card) -> "DeviceRunner":
        return DeviceRunner(self, card)


class DeviceRunner:
    def __init__(self, setup: DeviceSetup, card: Card) -> None:
        self.setup, self.card = setup, card
        device = open_device(card)
        stream = device.create_stream()
        self.launcher = Launcher(load_built(setup.catalog), device)
        self.timer = Timer(self.launcher, stream)
        self.rig = Rig(self.launcher, self.timer, stream, setup.seed, setup.cold)
        self.used: set[str] = set()
        self._kernels: set[str] = set()

    def probe(self) -> float | None:
        elapsed = self.rig.probe()
        return None if math.isnan(elapsed) else elapsed

    def room_for(self, labels: Sequence[str]) -> int:
        kernels = set(self._kernels)
        for count, label in enumerate(labels):
            kernels.update(step.kernel for step in self.launcher.built.plans[label])
            if len(kernels) + _HELPER_MODULES > self.setup.max_modules and (count or self._kernels):
                return count
        return len(labels)

    def measure(self, task: Task, announce: Announce) -> list[Measurement]:
        self._kernels.update(
            step.kernel for label in task.labels for step in self.launcher.built.plans[label]
        )
        return _Heat(self, task, announce).run()

    def floor_us(self, problem: Problem) -> float:
        """No kernel can be this quick."""
        variables = problem.variables
        flops, size = variables.get("flops", 0), variables.get("element_bytes", 1)
        if isinstance(flops, str) or isinstance(size, str):
            return 0.0
        return 1e6 * flops * size / (_PEAK_FLOPS[self.card.kind] * self.card.info.cu_count)


class _Heat:
    """One task's run."""

    def __init__(self, runner: DeviceRunner, task: Task, announce: Announce) -> None:
        self._runner, self._rig, self._task, self._announce = runner, runner.rig, task, announce
        self._race = Race(runner.floor_us(task.problem), task.best_us)
        self._random = random.Random(f"{runner.setup.seed} {task.problem.id}")
        self._launches: dict[str, tuple[Launch, int]] = {}
        self._untimed: dict[str, Measurement] = {}

    def run(self) -> list[Measurement]:
        self._load()
        self._announce(PREPARING)
        try:
            self._stage()
        except (OutOfMemory, InputError) as error:
            for label in self._launches:
                self._drop(label, Status.SKIPPED, f"the problem could not be set up: {error}")
        else:
            self._screen()
            self._settle()
        return [self._untimed.get(label) or self._timed(label) for label in self._task.labels]

    def _load(self) -> None:
        launcher, values = self._runner.launcher, Values(self._task.problem.variables)
        for label in self._task.labels:
            if label not in self._runner.used:  # loading runs a library's constructors, which can crash
                self._announce(label)
            try:
                launch = launcher.prepare(launcher.built.plans[label], values)
                self._launches[label] = launch, launcher.built.workspace_bytes(label, values)
            except (InputError, DeviceError) as error:
                self._drop(label, Status.REFUSED, str(error))

    def _stage(self) -> None:
        needs = (
            self._task.problem,
            max([0, *(size for _, size in self._launches.values())]),
            len(self._launches),
        )
        try:
            self._rig.stage(*needs)
        except OutOfMemory:  # earlier problems may have left their memory in the wrong regions
            self._rig.release()
            self._rig.stage(*needs)

    def _drop(self, label: str, status: Status, reason: str) -> None:
        self._untimed[label] = self._task.untimed(label, status, reason)
        self._race.entrants.pop(label, None)

    def _shuffled(self, labels: Sequence[str]) -> list[str]:
        return self._random.sample(sorted(labels), len(labels))

    def _groups(self, labels: Sequence[str], most: int = 2**31) -> Iterator[Sequence[str]]:
        """Announce and yield the labels, in order, in groups that may be in flight together."""
        suspects, start = self._task.suspects, 0
        while start < len(labels):
            stop = start + 1
            if not self._runner.launcher.device.synchronous and labels[start] not in suspects:
                while stop < min(len(labels), start + most) and labels[stop] not in suspects:
                    stop += 1
            self._announce(labels[start] if stop == start + 1 else SEVERAL)
            yield labels[start:stop]
            start = stop

    def _check(self, group: Sequence[str], on_pass: Callable[[str, float], None]) -> None:
        verdicts = self._rig.check([self._launches[label] for label in group])
        for label, (reading, fault) in zip(group, verdicts, strict=True):
            if isinstance(reading, DeviceError):
                self._drop(label, Status.REFUSED, str(reading))
            elif fault:
                self._drop(label, Status.WRONG, fault)
            else:
                on_pass(label, reading)
            self._runner.used.add(label)

    def _screen(self) -> None:
        task, used = self._task, self._runner.used
        order = self._shuffled(list(self._launches))
        order.sort(key=lambda label: (label not in task.suspects, label != task.labels[0]))
        deadline = time.monotonic() + (task.seconds or math.inf)
        for group in self._groups(order, _CHECKS_BETWEEN_CLOCK_READINGS if task.seconds else len(order)):
            if time.monotonic() < deadline or task.labels[0] in group:
                self._check(group, lambda label, reading: self._race.enter(label, reading, label not in used))
            else:
                for label in group:
                    self._drop(label, Status.SKIPPED, "the problem's time ran out")

    def _settle(self) -> None:
        """Race, then check the winner once more: a kernel that is right only sometimes must not be the label."""
        while True:
            while labels := self._race.next_round():
                for group in self._groups(self._shuffled(labels)):
                    readings = self._rig.repeat([self._launches[label][0] for label in group])
                    for label, reading in zip(group, readings, strict=True):
                        if isinstance(reading, DeviceError):
                            self._drop(label, Status.REFUSED, str(reading))
                        else:
                            self._race.add(label, reading)
            if (winner := self._race.leader()) is None:
                return
            self._announce(winner)
            self._check([winner], lambda label, reading: None)
            if winner in self._race.entrants:
                return

    def _timed(self, label: str) -> Measurement:
        entrant, task = self._race.entrants[label], self._task
        if entrant.time_us == math.inf:
            return task.untimed(
                label, Status.INVALID, "every reading was zero, negative or faster than the peak"
            )
        return Measurement(
            problem=task.problem.key,
            instance=label,
            status=Status.OK,
            time_us=entrant.time_us,
            samples=max(len(entrant.samples), 1),
            spread=entrant.spread,
            lower_bound=not entrant.samples,
            candidates=task.candidates,
        )
