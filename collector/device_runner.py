"""The backend of compiled catalogs: our own launcher, timer and checking kernels."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from kernelrank.backends.compiled.built import load_built
from kernelrank.backends.compiled.check_identity import check_cases
from kernelrank.backends.compiled.launcher import Blocks, Launcher
from kernelrank.backends.compiled.timer import Timer
from kernelrank.collector.backend import MAX_MODULES, Backend, Refuse, check_alike
from kernelrank.collector.rig import INPUTS, Candidate, Rig
from kernelrank.collector.runner import PREPARING, Announce, Task
from kernelrank.core.errors import InputError
from kernelrank.core.records.measurement import RETRIED
from kernelrank.core.records.plan import Values
from kernelrank.core.records.revision import Conditions, Revision, check_digest
from kernelrank.devices.base import Card, DeviceError, OutOfMemory
from kernelrank.devices.discovery import open_device

PROTOCOL = "kernelrank-3"  # raise it with any change to the timer, the rig or the race that moves times


@dataclass(frozen=True)
class DeviceSetup:
    """`catalog` is a built catalog's folder. `cold` evicts the caches before each launch."""

    catalog: Path
    cards: Sequence[Card]
    cold: bool = False
    seed: int = 0
    max_modules: int = MAX_MODULES

    def __post_init__(self) -> None:
        check_alike(self.cards)

    @cached_property
    def revision(self) -> Revision:
        built, card, cache = load_built(self.catalog), self.cards[0], "cold" if self.cold else "warm"
        cases = check_cases(built)
        conditions = Conditions(
            card.info, built.compiler, card.runtime, PROTOCOL, cache, INPUTS, check_digest(cases)
        )
        return Revision(built.catalog, conditions, cases)

    def open(self, card: Card) -> "DeviceRunner":
        return DeviceRunner(self, card)


class DeviceRunner(Backend):
    rig: Rig

    def __init__(self, setup: DeviceSetup, card: Card) -> None:
        super().__init__(card, setup.seed, setup.max_modules)
        device = open_device(card)
        device.activate()
        stream = device.create_stream()
        self.synchronous = device.synchronous
        self.launcher = Launcher(load_built(setup.catalog), device)
        self.timer = Timer(self.launcher, stream)
        self.rig = Rig(self.launcher, self.timer, stream, setup.seed, setup.cold)

    def modules(self, label: str) -> Iterable[str]:
        return (step.kernel for step in self.launcher.built.plans[label])

    def stage(self, task: Task, announce: Announce, refuse: Refuse) -> Mapping[str, Candidate]:
        values, launches = Values(task.problem.variables), dict[str, Candidate]()
        if not (workspaces := self._load(task.labels, values, announce, refuse)):
            return {}

        def prepare() -> None:
            blocks, plans = Blocks(), self.launcher.built.plans
            for label, size in workspaces.items():
                try:
                    launches[label] = self.launcher.prepare(plans[label], values, blocks), size
                except InputError as error:
                    refuse(label, str(error))

        announce(PREPARING)
        needs = task.problem, max(workspaces.values()), len(workspaces), prepare
        try:
            self.rig.stage(*needs)
        except OutOfMemory:  # earlier problems may have left their memory in the wrong regions
            self.rig.release()
            self.rig.stage(*needs)
        return launches

    def _load(
        self, labels: Sequence[str], values: Values, announce: Announce, refuse: Refuse
    ) -> dict[str, int]:
        """The bytes of workspace for each instance that loads."""
        launcher, workspaces = self.launcher, {}
        for label in labels:
            if label not in self.used:  # loading runs a library's constructors, which can crash
                announce(label)
                try:
                    launcher.load(launcher.built.plans[label])
                except (InputError, DeviceError) as error:
                    refuse(label, f"{RETRIED}: {error}")
                    continue
            try:
                workspaces[label] = launcher.built.workspace_bytes(label, values)
            except InputError as error:
                refuse(label, str(error))
        return workspaces
