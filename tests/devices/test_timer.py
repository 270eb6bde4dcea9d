"""How the timer queues its work, seen from a device that only keeps a log."""

import ctypes
import math
from unittest import mock

import pytest

from kernelrank.backends.compiled.timer import Shot, Timer


def timer_and_log(gives_up_at=0):
    """The log has a `g` for a gate, a `k` for a kernel and a `|` for a wait."""
    log, shared, launcher = [], (ctypes.c_int32 * 2)(), mock.Mock()

    def gate(buffers, stream):
        log.append("g")
        if log.count("g") == gives_up_at:
            shared[1] = gives_up_at

    launcher.prepare.return_value.run = gate
    launcher.device.configure_mock(synchronous=False, synchronize=lambda stream: log.append("|"))
    launcher.device.allocate_shared.return_value = ctypes.addressof(shared), 0
    launcher.device.elapsed_us.return_value = 5.0
    return Timer(launcher, 0), Shot(mock.Mock(run=lambda *_: log.append("k")), {}), log


def test_at_most_one_launch_waits_behind_a_sample():
    timer, shot, log = timer_and_log()
    assert timer.time([shot] * 5) == [5.0] * 5
    assert "".join(log) == "gkk|gkk|gk|"


def test_overlapped_batches_are_waited_for_once():
    timer, shot, log = timer_and_log()
    timer.time([shot] * 20, overlap=True)
    assert "".join(log) == f"g{'k' * 16}g{'k' * 4}|"


@pytest.mark.parametrize(("overlap", "doubtful"), [(False, 4), (True, 32)])
def test_readings_up_to_a_gate_that_gave_up_are_not_numbers(overlap, doubtful):
    timer, shot, _ = timer_and_log(gives_up_at=2)
    readings = timer.time([shot] * 40, overlap=overlap)
    assert list(map(math.isnan, readings)) == [i < doubtful for i in range(40)]
