"""The one timing loop: device time between two events, with the host's delays kept out.

A GPU that runs ahead of the host would count the wait for the next call. So launches are queued behind a gate,
a kernel that spins until the host has queued the whole batch.
"""

import ctypes
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from kernelrank.backends.compiled.launcher import Launch, Launcher
from kernelrank.core.records.plan import Values
from kernelrank.devices.base import DeviceError

# What waits behind a launch changes its reading: on an H100, nine or more queued kernels add almost 1 µs.
_SHOTS_PER_GATE = 2
# A shot is up to a dozen calls, and drivers block once about a thousand are queued.
_OVERLAPPED_SHOTS = 16
_TICKET_ARGUMENT = 1  # of the gate kernel


class Runnable(Protocol):
    def run(self, buffers: Mapping[str, int], stream: int) -> None: ...


class Shot(NamedTuple):
    """One timed launch. `before` and `after` queue work around it that is not timed."""

    launch: Runnable
    buffers: Mapping[str, int]
    before: Callable[[], None] | None = None
    after: Callable[[], None] | None = None


class Timer:
    """`launches` and `device_us` add up the shots so far."""

    def __init__(self, launcher: Launcher, stream: int) -> None:
        self._launcher, self._device, self._stream = launcher, launcher.device, stream
        self._events: list[tuple[Any, Any]] = []
        self._ticket = 0
        host, self._gate_address = self._device.allocate_shared(8)
        self._gate = (ctypes.c_int32 * 2).from_address(host)  # the last ticket opened, and the last given up
        self._gate[0] = self._gate[1] = 0
        self.launches, self.device_us = 0, 0.0

    def time(self, shots: Sequence[Shot], *, overlap: bool = False) -> list[float | DeviceError]:
        """Microseconds for each shot, or the error with which the driver refused it.

        A reading is NaN if the gate gave up before the host was ready: take it again. An error that a running
        kernel causes is raised, since it cannot be laid on one shot. `overlap` queues longer batches, each while
        the one before it runs. That is quicker, and its readings are rougher.
        """
        while len(self._events) < len(shots):
            self._events.append((self._device.create_event(), self._device.create_event()))
        first_ticket, refusals = self._ticket + 1, list[DeviceError | None]()
        if not overlap and any(shot.after for shot in shots):
            batch, refusals = 1, [self._run_alone(shot, i) for i, shot in enumerate(shots)]
        else:
            batch = _OVERLAPPED_SHOTS if overlap else _SHOTS_PER_GATE
            for start in range(0, len(shots), batch):
                if start and not overlap:
                    self._device.synchronize(self._stream)
                refusals += self._queue_batch(shots[start : start + batch], start)
        self._device.synchronize(self._stream)
        ungated = (self._gate[1] - first_ticket + 1) * batch
        readings: list[float | DeviceError] = []
        for i, refusal in enumerate(refusals):
            if refusal:
                readings.append(refusal)
                continue
            elapsed = self._device.elapsed_us(*self._events[i])
            self.launches += 1
            self.device_us += max(elapsed, 0.0)
            readings.append(math.nan if i < ungated else elapsed)
        return readings

    def _run_alone(self, shot: Shot, index: int) -> DeviceError | None:
        """The work after the launch is queued only once it has ended, so nothing waits behind it."""
        if shot.before:
            shot.before()
        (refusal,) = self._queue_batch([Shot(shot.launch, shot.buffers)], index)
        self._device.synchronize(self._stream)
        if shot.after:
            shot.after()
        return refusal

    @cached_property
    def _gate_kernel(self) -> Launch:
        return self._launcher.prepare(self._launcher.built.check("gate"), Values({"ticket": 0}))

    def _queue_batch(self, shots: Sequence[Shot], first: int) -> list[DeviceError | None]:
        self._ticket += 1
        if not self._device.synchronous:
            self._gate_kernel.set_argument(_TICKET_ARGUMENT, self._ticket)
            self._gate_kernel.run({"data": self._gate_address}, self._stream)
        try:
            return [self._queue(shot, *self._events[i]) for i, shot in enumerate(shots, first)]
        finally:
            self._gate[0] = self._ticket

    def _queue(self, shot: Shot, start: Any, end: Any) -> DeviceError | None:
        refusal = None
        if shot.before:
            shot.before()
        self._device.record(start, self._stream)
        try:
            shot.launch.run(shot.buffers, self._stream)
        except DeviceError as error:  # its earlier steps have run, so `after` still has work to do
            refusal = error
        self._device.record(end, self._stream)
        if shot.after:
            shot.after()
        return refusal
