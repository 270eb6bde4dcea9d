"""The host's delays stay out of the timer's readings."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from helpers.faults import matvec


def times_under_delay(bench, *flags):
    instances = {"a": ("good", 3), "b": ("good", 4)}
    catalog = bench.built(bench.arguments(instances))[2]
    script = Path(__file__).parents[1] / "helpers" / "delayed_host.py"
    command = [sys.executable, script, catalog, bench.device, json.dumps(matvec(rows=1)), *flags]
    return json.loads(subprocess.check_output(command, env=os.environ | bench.env))


def test_short_kernels_keep_their_order_under_host_delay(bench):
    times = times_under_delay(bench)
    assert times["a"] < times["b"] < 25
    if bench.env:  # the stand-in's clock is exact
        assert times == pytest.approx({"a": 3, "b": 4})


def test_without_the_gate_the_stand_in_counts_the_delay(standin):
    assert min(times_under_delay(standin, "--no-gate").values()) >= 50
