"""Times a shortlist on the caller's inputs. Results go to scratch memory, never to the caller's outputs."""

import math
import statistics
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

from kernelrank.backends.compiled.launcher import Launch, Launcher
from kernelrank.backends.compiled.timer import Shot, Timer
from kernelrank.core.errors import InputError
from kernelrank.core.records.plan import WORKSPACE, Values
from kernelrank.core.records.problem import Problem
from kernelrank.devices.base import DeviceError, OutOfMemory
from kernelrank.serving.tensors import Tensors

_BUDGET_US = 50_000  # short kernels are timed until about this much is spent
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 15
# Another thread that waits for the whole device holds up the timer, whose readings are then NaN.
_ATTEMPTS = 4
_FILLER, _OTHER_FILLER = 0xA5, 0x5A  # a short output may really repeat one of these bytes, but not both
_SAMPLE_BYTES = 65_536  # read from each end of an output


class Tuning(NamedTuple):
    """The median microseconds of each instance that ran, and the reason for each that must not be launched."""

    times_us: dict[str, float]
    rejected: dict[str, str]


class Tuner:
    """One thread may use it at a time."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher, self._device = launcher, launcher.device
        self._stream = self._device.create_stream()
        self._timer = Timer(launcher, self._stream)

    def time(
        self,
        problem: Problem,
        labels: Sequence[str],
        tensors: Tensors,
        addresses: Mapping[str, int],
        stream: int,
    ) -> Tuning:
        """Raises DeviceError if a passing condition, such as a full memory, kept any instance from being timed."""
        built, values = self._launcher.built, Values(problem.variables)
        outputs = {slot.name: slot.size for slot in tensors.slots if slot.output}
        # Zero may be outside a stated range, so such an input always keeps the caller's values.
        inputs = {s.name: s.size for s in tensors.slots if not s.output and not built.tensors[s.name].range}
        workspaces = {}
        for label in labels:
            with suppress(InputError):
                workspaces[label] = built.workspace_bytes(label, values)
        written = outputs | {WORKSPACE: max(workspaces.values(), default=0)}
        self._device.synchronize(stream)  # the inputs may still be on their way

        with ExitStack() as scratch:

            def allocate(size: int) -> int:
                address = self._device.allocate(max(size, 1))
                scratch.callback(self._device.free, address)
                return address

            buffers = {**addresses, **{name: allocate(size) for name, size in written.items()}}
            zeros = allocate(size := max(inputs.values(), default=1))
            self._device.fill(zeros, 0, size, self._stream)
            on_zeros = buffers | dict.fromkeys(inputs, zeros)
            shots, rejected = {}, {}
            for label, size in workspaces.items():
                try:
                    launch = self._launcher.prepare(built.plans[label], values)
                    reason = self._skipped_work(launch, buffers, on_zeros, outputs, size)
                except OutOfMemory:
                    raise
                except (InputError, DeviceError):  # it loses, and the walk says why if it gets that far
                    continue
                if reason:
                    rejected[label] = reason
                else:  # no timed launch finds what an earlier one left
                    shots[label] = Shot(
                        launch, buffers, partial(self._fill, buffers, outputs | {WORKSPACE: size})
                    )
            if not shots and not rejected:
                raise DeviceError("none of its instances would launch")
            return Tuning(self._medians(shots) if shots else {}, rejected)

    def _fill(self, buffers: Mapping[str, int], sizes: Mapping[str, int], byte: int = _FILLER) -> None:
        for name, size in sizes.items():
            if size:
                self._device.fill(buffers[name], byte, size, self._stream)

    def _skipped_work(
        self,
        launch: Launch,
        buffers: Mapping[str, int],
        on_zeros: Mapping[str, int],
        outputs: dict[str, int],
        workspace: int,
    ) -> str:
        """Why the launch cannot be trusted on memory that it used before, or nothing.

        There is no reference here. But an output that stays as it was when the inputs change was not computed.
        """

        def results(
            given: Mapping[str, int], filled: Mapping[str, int], byte: int = _FILLER
        ) -> dict[str, bytes]:
            self._fill(buffers, filled, byte)
            launch.run(given, self._stream)
            self._device.synchronize(self._stream)
            return {
                name: b"".join(
                    self._device.read(buffers[name] + start, min(size, _SAMPLE_BYTES))
                    for start in (0, max(size - _SAMPLE_BYTES, 0))
                )
                for name, size in outputs.items()
                if size
            }

        def unwritten(found: Mapping[str, bytes], filled: Mapping[str, int]) -> list[str]:
            names = [name for name, data in found.items() if set(data) == {_FILLER}]
            again = results(buffers, filled, _OTHER_FILLER) if names else {}
            return [name for name in names if set(again[name]) == {_OTHER_FILLER}]

        everything = outputs | {WORKSPACE: workspace}
        fresh = results(buffers, everything)
        if names := unwritten(fresh, everything):
            return f"it left its output {f'{names[0]} ' if len(outputs) > 1 else ''}unwritten"
        skips = unwritten(results(buffers, outputs), outputs)
        of_zeros, after_zeros = results(on_zeros, everything), results(buffers, {})
        if skips or any(after_zeros[name] == of_zeros[name] != fresh[name] for name in fresh):
            return "it skips its work when it finds what its last launch left"
        return ""

    def _medians(self, by_label: Mapping[str, Shot]) -> dict[str, float]:
        shots = list(by_label.values())
        warm_up_us = sum(_valid(self._timer.time(shots)))
        rounds = min(max(int(_BUDGET_US / (warm_up_us + 1)), _FEWEST_ROUNDS), _MOST_ROUNDS)
        samples: dict[str, list[float]] = {label: [] for label in by_label}
        for _ in range(_ATTEMPTS):
            readings = self._timer.time(shots * rounds)  # interleaved, so that clock drift hits all alike
            for number, own in enumerate(samples.values()):
                own += _valid(readings[number :: len(shots)])
            if not any(isinstance(reading, float) and math.isnan(reading) for reading in readings):
                break
            if min(map(len, samples.values())) >= _FEWEST_ROUNDS:
                break
        if untimed := [label for label, own in samples.items() if not own]:
            raise DeviceError(f"{untimed[0]} gave no reading")
        return {label: statistics.median(own) for label, own in samples.items()}


def _valid(readings: Sequence[float | DeviceError]) -> list[float]:
    return [reading for reading in readings if isinstance(reading, float) and reading > 0]
