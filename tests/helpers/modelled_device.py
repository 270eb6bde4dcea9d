"""The CPU device with a clock and a cache that follow a model, so that tests of the protocol need no real clock."""

import ctypes
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

from helpers.faults import MODES
from kernelrank.backends.compiled.built import CHECK
from kernelrank.backends.compiled.timer import Timer
from kernelrank.collector.supervisor import Supervisor
from kernelrank.devices.cpu import CpuDevice

CACHE_BYTES = 2**20


class Call(NamedTuple):
    mode: str
    cost_us: float
    cached: bool


def _argument(params, position, kind):
    return kind.from_address((ctypes.c_void_p * (position + 1)).from_address(params)[position])


class ModelledDevice(CpuDevice):
    """Kernels really run. A faulty one takes its stated time, and `cache_bound` more if its input was evicted.

    The cache keeps the last CACHE_BYTES that were filled or read.
    """

    BYTES_PER_US, MISS_US = 10_000, 50

    def __init__(self, card):
        super().__init__(card)
        self.runner, self.matvecs, self._names, self._touched = None, 0, {}, []

    def matvec_us(self, call):
        return call.cost_us + self.MISS_US * (call.mode == "cache_bound" and not call.cached)

    def name_of(self, kernel):
        if not self._names:
            built = self.runner.launcher.built
            self._names = {
                built.kernels[p[0].kernel]: x.removeprefix(CHECK) for x, p in built.helpers.items()
            }
        return self._names.get(kernel, "matvec")

    def _is_cached(self, address):
        since = {}
        for start, size in reversed(self._touched):
            if start <= address < start + size:
                return sum(since.values()) + start + size - address <= CACHE_BYTES
            since[start] = size
        return False

    def launch(self, function, grid, params, stream):
        name, data = self.name_of(function.kernel), _argument(params, 0, ctypes.c_uint64).value
        if name != "matvec":
            function.handle(params)
            self._clock_ns += 1000
            if name in ("checksum", "fill_fp32"):
                self._touched.append((data, 4 * _argument(params, 1, ctypes.c_int64).value))
            return
        mode, cost = (_argument(params, position, ctypes.c_int32) for position in (8, 9))
        stated_ns, cost.value = cost.value, 0
        function.handle(params)
        cost.value = stated_ns
        elapsed_us = self.matvec_us(Call(MODES[mode.value], stated_ns / 1000, self._is_cached(data)))
        self._clock_ns += round(1000 * elapsed_us)
        self.matvecs += 1
        self._touched.append((data, 4))

    def fill(self, address, byte, size, stream):
        ctypes.memset(address, byte, size)
        self._clock_ns += round(1000 * size / self.BYTES_PER_US)
        self._touched.append((address, size))


@contextmanager
def in_process(device=ModelledDevice):
    """Within the block, `Bench` runs its worker in this process and on this device, which needs no gate."""
    runners = {}

    def ask(supervisor, verb, argument, meanwhile=None):
        if supervisor not in runners:
            runner = supervisor._setup.open(replace(supervisor.card, cache_bytes=CACHE_BYTES))
            runners[supervisor] = runner.launcher.device.runner = runner
        runner = runners[supervisor]
        if verb == "measure":
            return runner.measure(argument, lambda label: None)
        return 1.0 if verb == "probe" else runner.room_for(argument)

    with (
        mock.patch("kernelrank.collector.device_runner.open_device", device),
        mock.patch.object(Supervisor, "_ask", ask),
        mock.patch.object(Timer, "_gate_kernel", mock.Mock()),
    ):
        yield
