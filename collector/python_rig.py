"""The checks of `Rig` for Python functions: poisoned outputs, guards, intact inputs, reused buffers and new inputs."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernelrank.backends.python.arrays import arrays, is_tensor
from kernelrank.backends.python.case import Case, is_out_of_memory, wait_for_gpu
from kernelrank.backends.python.catalog import Function, PythonCatalog, error_text
from kernelrank.backends.python.launches import Launch, recorded_launches
from kernelrank.backends.python.memory import Guards
from kernelrank.backends.python.timing import Call, GatedTimer, Synchronises, Timer, WallTimer
from kernelrank.collector.rig import Verdict
from kernelrank.core.errors import InputError
from kernelrank.core.records.problem import Problem
from kernelrank.devices.base import Card, DeviceError, OutOfMemory

INPUTS = "python-seeded-1"

_PROBE_COUNT, _PROBE_SHOTS = 2**21, 9
_COMPILER_ERRORS = ("CompilationError", "CompileTimeAssertionFailure", "OutOfResources", "PTXASError")


@dataclass
class Candidate:
    """`launches` are those of its first call on the problem."""

    function: Function
    launches: Sequence[Launch] = ()


_Outcome = Verdict | Callable[[], float]  # the latter gives the reading of a call that has passed
_Shot = Callable[[Candidate, bool], _Outcome]


class _Raised(Exception):
    """The user's function raised, and left the device usable."""

    def __init__(self, error: Exception) -> None:
        compiling = any(kind.__name__ in _COMPILER_ERRORS for kind in type(error).__mro__)
        text = f"it {'did not compile' if compiling else 'raised an exception'}: {error_text(error)}"
        self.refusal = OutOfMemory(text) if is_out_of_memory(error) else DeviceError(text)


class PythonRig:
    """Call `stage` for a problem. Each result is checked at once, and the inputs after each batch."""

    def __init__(self, catalog: PythonCatalog, card: Card, seed: int, cold: bool, synchronises: bool) -> None:
        self._catalog, self._card, self._seed, self._gpu = catalog, card, seed, card.kind != "cpu"
        self._timer: Timer = GatedTimer() if self._gpu and not synchronises else WallTimer(self._gpu)
        self._evictor = self._ones(card.cache_bytes // 2) if cold else None  # twice what the caches hold
        self._case: Case | None = None
        self._draws = 0
        self.inputs_changed = False

    def _ones(self, count: int) -> Any:
        return sys.modules["torch"].ones(count, device="cuda") if self._gpu else np.ones(count, np.float32)

    @property
    def case(self) -> Case:
        assert self._case is not None
        return self._case

    def stage(self, problem: Problem) -> None:
        self._case, self._draws, self.inputs_changed = None, 0, False
        self._case = Case(self._catalog, problem, self._seed)
        for array in arrays(self.case.arguments).values():
            if (
                is_tensor(array)
                and array.is_cuda
                and (not self._gpu or array.device.index != self._card.ordinal)
            ):
                raise InputError(
                    f"inputs() made a tensor on {array.device}, and the timing is on {self._card}: "
                    "write device='cuda' with no number, and leave out --device cpu"
                )

    def _new_seed(self) -> int:
        self._draws += 1
        return self._seed + 7919 * self._draws

    def change_inputs(self, scale_if_same: bool = False) -> None:
        """Scaling can break what holds between inputs, so it is only for an instance that ignored it."""
        self.inputs_changed |= self.case.redraw(self._new_seed(), scale_if_same)

    def _call(self, candidate: Candidate) -> Any:
        try:
            return candidate.function(*self.case.arguments)
        except Exception as error:
            wait_for_gpu()
            raise _Raised(error) from None

    def _timed(
        self, candidate: Candidate, reset: Callable[[], None], inspect: Callable[[Any], str | None]
    ) -> Verdict:
        """The host inspects the result while the GPU is still at the gate. The timer may need several calls."""
        faults = list[str | None]()
        reading = self._timer.time(
            *self._steps(candidate, reset, lambda result: faults.append(inspect(result)))
        )
        return Verdict(reading, next(filter(None, faults), ""))

    def _steps(
        self, candidate: Candidate, reset: Call, take: Callable[[Any], object]
    ) -> tuple[Call, Call, Call]:
        """The call, and what comes before and after it, for a timer."""
        results = list[Any]()

        def before() -> None:
            reset()
            if self._evictor is not None:
                self._evictor.sum()

        return lambda: results.append(self._call(candidate)), before, lambda: take(results.pop())

    def _inspect(self, result: object, alone: bool) -> str:
        fault = self.case.fault(result)
        self.case.discard(result)
        return (self.case.damage() if alone else "") or fault

    def _first(self, candidate: Candidate, alone: bool) -> _Outcome:
        """Poisoning what the function allocates takes time, so the reading is of a second call.

        In a batch, the host goes on to the next candidate while the GPU runs that call.
        """
        for may_learn in (alone, False):
            self.case.reset()
            guards = Guards()
            with recorded_launches() as candidate.launches, guards.allocating():
                result = self._call(candidate)
            if not (may_learn and self.case.find_outputs()):
                break
        fault = self._inspect(result, alone)
        if fault := (fault if guards.intact() else "it wrote outside its output or its scratch memory"):
            return Verdict(math.nan, fault)
        del result, guards
        if not alone and isinstance(self._timer, GatedTimer):
            return self._timer.queue(*self._steps(candidate, self.case.reset, self.case.discard))
        reading, fault = self._later(candidate, alone)
        return Verdict(reading, fault and f"on a later launch {fault}")

    def _later(self, candidate: Candidate, alone: bool) -> Verdict:
        return self._timed(candidate, self.case.reset, lambda result: self._inspect(result, alone))

    def _verdicts(self, shot: _Shot, candidates: Sequence[Candidate], alone: bool) -> list[Verdict]:
        outcomes = [self._outcome(shot, candidate, alone) for candidate in candidates]
        return [one if isinstance(one, Verdict) else Verdict(one(), "") for one in outcomes]

    def _outcome(self, shot: _Shot, candidate: Candidate, alone: bool) -> _Outcome:
        try:
            return shot(candidate, alone)
        except _Raised as raised:
            refusal = raised.refusal
        except Synchronises:
            refusal = DeviceError(
                "it waits for the GPU, unlike other configs: give the catalog synchronises=True"
            )
        if alone:
            self.case.damage()
        return Verdict(refusal, "")

    def _checked(self, candidates: Sequence[Candidate], shot: _Shot) -> list[Verdict]:
        verdicts = self._verdicts(shot, candidates, alone=len(candidates) == 1)
        if len(candidates) == 1 or not self.case.damage():
            return verdicts
        # No verdict of this batch can be trusted. They run again singly, to find the one that wrote.
        return self._verdicts(shot, candidates, alone=True)

    def check(self, launches: Sequence[Candidate]) -> list[Verdict]:
        return self._checked(launches, self._first)

    def sample(self, launches: Sequence[Candidate]) -> list[Verdict]:
        return self._checked(launches, self._later)

    def check_reuse(self, launches: Sequence[Candidate]) -> list[Verdict]:
        """Time a call on inputs that it has not seen, and check the next one, which finds what that call left."""
        unseen = self.case.other_values(self._new_seed(), scale_if_same=True)

        def shot(candidate: Candidate, alone: bool) -> Verdict:
            case = self.case

            def fill() -> None:
                case.reset()
                case.overwrite(unseen or {})

            reading, unchanged = self._timed(
                candidate,
                fill,
                lambda result: (
                    "unchanged" * (bool(unseen) and not self.inputs_changed and case.is_unchanged(result))
                ),
            )
            if unchanged:
                # It gave the same result on other inputs, so only a new reference can tell.
                self.change_inputs(scale_if_same=True)
            case.restore(keep_outputs=True)
            return Verdict(reading, self._inspect(self._call(candidate), alone))

        verdicts = []
        for candidate in launches:
            verdicts += self._verdicts(shot, [candidate], alone=True)
            if isinstance(verdicts[-1].reading, DeviceError):
                self.case.restore()
        return verdicts

    def probe(self) -> float:
        """The quickest of several fills on a GPU. The wall clock of a CPU is too noisy to tell a slow one by."""
        if not self._gpu:
            return math.nan
        data, timer = self._ones(_PROBE_COUNT), GatedTimer()
        readings = [timer.time(lambda: data.fill_(2)) for _ in range(_PROBE_SHOTS)]
        if (mean := float(data.mean())) != 2:
            raise DeviceError(f"the probe kernel gave a mean of {mean:.3g}, not 2")
        return min(readings)
