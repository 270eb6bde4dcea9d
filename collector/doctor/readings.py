"""The readings that `doctor` takes on one card, in a process of their own, since a sick card may hang."""

import time
from dataclasses import dataclass
from functools import partial

from kernelrank.backends.compiled.timer import Shot
from kernelrank.collector.device_runner import DeviceRunner
from kernelrank.core.child import parent_connection
from kernelrank.core.errors import KernelrankError

HOST_DELAY_US = 500
WORK_RATIO = 4

_SHOTS = 16  # one overlapped batch, so that the host's delays fall before the first launch
_LEAST_PROBES = 12
# The smaller fill is far above a launch's own cost, and the larger one a small share of the memory.
_FILL_BYTES_PER_CU = 2**20
_LEAST_FILL_BYTES = 2**22
_MEMORY_SHARE = 64


@dataclass(frozen=True)
class Readings:
    """All in microseconds, by the device's timer except `wall_us`.

    `small` and `large` are fills that differ by WORK_RATIO. `wall_us` is the host's time around all of `large`.
    `delayed` is `small` again, with the host pausing before each launch. `probes` are in order of time.
    """

    small: list[float]
    large: list[float]
    delayed: list[float]
    wall_us: float
    probes: list[float]


def take_readings(runner: DeviceRunner, seconds: float) -> Readings:
    probes, deadline = list[float](), time.monotonic() + seconds
    while time.monotonic() < deadline or len(probes) < _LEAST_PROBES:
        probes.append(runner.rig.probe())

    info, device = runner.card.info, runner.launcher.device
    size = min(_FILL_BYTES_PER_CU * info.cu_count, info.total_global_mem // (_MEMORY_SHARE * WORK_RATIO))
    count = max(size, _LEAST_FILL_BYTES) // 4
    buffers = {"data": device.allocate(4 * WORK_RATIO * count)}

    def fills(count: int, delay_us: int = 0) -> list[float]:
        shot = Shot(
            runner.rig.helper("fill_fp32", count=count, seed=0), buffers, partial(time.sleep, delay_us / 1e6)
        )
        readings = runner.timer.time([shot] * _SHOTS, overlap=True)
        if refusal := next((reading for reading in readings if isinstance(reading, Exception)), None):
            raise refusal
        return [reading for reading in readings if isinstance(reading, float)]

    small, delayed, started = fills(count), fills(count, HOST_DELAY_US), time.perf_counter()
    large = fills(WORK_RATIO * count)
    return Readings(small, large, delayed, 1e6 * (time.perf_counter() - started), probes)


def main() -> None:
    connection = parent_connection()
    setup, card, seconds = connection.recv()
    try:
        connection.send(vars(take_readings(setup.open(card), seconds)))
    except KernelrankError as error:
        connection.send(error)


if __name__ == "__main__":
    main()
