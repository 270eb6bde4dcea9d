"""The backend of Python catalogs."""

import importlib
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from kernelrank.backends.python.ahead import Compiler, Job
from kernelrank.backends.python.case import is_out_of_memory, wait_for_gpu
from kernelrank.backends.python.catalog import error_text
from kernelrank.backends.python.transport import Packed
from kernelrank.collector.backend import MAX_MODULES, Backend, Refuse, check_alike
from kernelrank.collector.python_rig import Candidate, PythonRig
from kernelrank.collector.runner import PREPARING, SEVERAL, Announce, Task
from kernelrank.core.records.measurement import RETRIED, Measurement
from kernelrank.core.records.problem import Problem
from kernelrank.core.records.revision import Revision
from kernelrank.devices.base import Card, OutOfMemory


@dataclass(frozen=True)
class PythonSetup:
    """With `synchronises`, calls on a GPU are timed by the wall clock."""

    catalog: Packed
    revision: Revision
    cards: Sequence[Card]
    synchronises: bool = False
    cold: bool = False
    seed: int = 0
    max_modules: int = MAX_MODULES

    def __post_init__(self) -> None:
        check_alike(self.cards)

    def open(self, card: Card) -> "PythonRunner":
        return PythonRunner(self, card)


class PythonRunner(Backend):
    rig: PythonRig

    def __init__(self, setup: PythonSetup, card: Card) -> None:
        super().__init__(card, setup.seed, setup.max_modules)
        if card.kind != "cpu":  # first, so that the catalog's file makes its own tensors on this card
            importlib.import_module("torch").cuda.set_device(card.ordinal)
        self._catalog, self.synchronous = setup.catalog.unpack(), card.kind == "cpu"
        self.rig = PythonRig(self._catalog, card, setup.seed, setup.cold, setup.synchronises)
        self._compiler = Compiler()
        self._candidates: dict[str, Candidate] = {}

    def modules(self, label: str) -> Iterable[str]:
        return [label]

    def serving(self, problem: Problem) -> list[str]:
        return self._catalog.serving(problem)

    def measure(self, task: Task, announce: Announce) -> list[Measurement]:
        if self._catalog.serves:
            announce(PREPARING)
            serving = set(self.serving(task.problem))
            task = replace(
                task, labels=tuple(x for x in task.labels if x in serving), candidates=len(serving)
            )
        self._candidates = {}
        try:
            rows = super().measure(task, announce) if task.labels else []
        except RuntimeError:
            wait_for_gpu()  # PyTorch reports a kernel's fault at some later call, which may be one of ours
            raise
        launches = {label: tuple(own.launches) for label, own in self._candidates.items() if own.launches}
        return [
            replace(row, launches=launches[row.instance]) if row.instance in launches else row for row in rows
        ]

    def stage(self, task: Task, announce: Announce, refuse: Refuse) -> Mapping[str, Candidate]:
        announce(PREPARING)
        try:
            self.rig.stage(task.problem)
        except Exception as error:
            if is_out_of_memory(error):
                raise OutOfMemory(error_text(error)) from None
            raise
        for label in task.labels:
            if self._catalog.prepare:
                announce(label)
            try:
                self._candidates[label] = Candidate(self._catalog.bind(label, task.problem))
            except Exception as error:
                wait_for_gpu()
                cause = RETRIED if is_out_of_memory(error) else "prepare raised an exception"
                refuse(label, f"{cause}: {error_text(error)}")
        if self.card.kind != "cpu" and "triton" in sys.modules:
            self._compile(task, announce)
        return self._candidates

    def _compile(self, task: Task, announce: Announce) -> None:
        def attempt(label: str, call: Job) -> None:
            if alone := label in task.suspects or label not in self.used:
                wait_for_gpu()
            if alone or announced != [SEVERAL]:
                announced[:] = [label if alone else SEVERAL]
                announce(announced[0])
            call()
            if alone:
                wait_for_gpu()

        def waiting() -> None:
            wait_for_gpu()
            announced.clear()
            announce(PREPARING)

        announced: list[str] = []
        case = self.rig.case
        calls = {label: partial(own.function, *case.arguments) for label, own in self._candidates.items()}
        self._compiler.compile(calls, attempt, waiting)
        waiting()
        case.damage()  # the check will name the instance
