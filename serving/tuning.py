"""Times a shortlist on the caller's inputs. Results go to scratch memory, never to the caller's output."""

import math
import statistics
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress

from kernelrank.backends.compiled.launcher import Launcher
from kernelrank.backends.compiled.timer import Shot, Timer
from kernelrank.core.errors import InputError
from kernelrank.core.records.plan import WORKSPACE, Values
from kernelrank.core.records.problem import Problem
from kernelrank.devices.base import DeviceError
from kernelrank.serving.tensors import Tensors

_BUDGET_US = 50_000  # short kernels are timed until about this much is spent
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 15
# Another thread that waits for the whole device holds up the timer, whose readings are then NaN.
_ATTEMPTS = 4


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
    ) -> dict[str, float]:
        """The median microseconds of each instance that ran. Raises DeviceError if none did."""
        built, values = self._launcher.built, Values(problem.variables)
        launches, workspace_bytes = {}, 0
        for label in labels:
            with suppress(InputError, DeviceError):  # it loses, and the walk says why if it gets that far
                workspace_bytes = max(workspace_bytes, built.workspace_bytes(label, values))
                launches[label] = self._launcher.prepare(built.plans[label], values)
        sizes = {slot.name: slot.size for slot in tensors.slots if slot.output} | {WORKSPACE: workspace_bytes}
        self._device.synchronize(stream)  # the inputs may still be on their way

        buffers = dict(addresses)
        with ExitStack() as scratch:
            for name, size in sizes.items():
                buffers[name] = self._device.allocate(max(size, 1))
                scratch.callback(self._device.free, buffers[name])
            shots = [Shot(launch, buffers) for launch in launches.values()]
            warm_up_us = sum(_valid(self._timer.time(shots)))
            rounds = min(max(int(_BUDGET_US / (warm_up_us + 1)), _FEWEST_ROUNDS), _MOST_ROUNDS)
            samples: dict[str, list[float]] = {label: [] for label in launches}
            for _ in range(_ATTEMPTS):
                readings = self._timer.time(shots * rounds)  # interleaved, so that clock drift hits all alike
                for number, own in enumerate(samples.values()):
                    own += _valid(readings[number :: len(shots)])
                if not any(isinstance(reading, float) and math.isnan(reading) for reading in readings):
                    break
                if min(map(len, samples.values())) >= _FEWEST_ROUNDS:
                    break

        times_us = {label: statistics.median(own) for label, own in samples.items() if own}
        if not times_us:
            raise DeviceError("none of its instances gave a reading")
        return times_us


def _valid(readings: Sequence[float | DeviceError]) -> list[float]:
    return [reading for reading in readings if isinstance(reading, float) and reading > 0]
