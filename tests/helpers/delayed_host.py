"""Prints the median times of a built faulty catalog's kernels while the host dawdles before every launch."""

import json
import statistics
import sys
import time
from pathlib import Path

from kernelrank.backends.compiled.lookup import open_built
from kernelrank.collector.device_runner import DeviceSetup
from kernelrank.core.records.plan import Values
from kernelrank.devices.discovery import find_cards
from kernelrank.ops.parse import parse_problem

catalog, device_name, problem = Path(sys.argv[1]), sys.argv[2], parse_problem(json.loads(sys.argv[3]))
cards = find_cards(device_name)
built = open_built(catalog, cards[0].info.arch)
runner = DeviceSetup(built.folder, cards).open(cards[0])
runner.rig.stage(problem, 64, 1)
launch = runner.launcher.device.launch


def late_launch(*args):
    until = time.perf_counter() + 50e-6
    while time.perf_counter() < until:
        pass
    launch(*args)


runner.launcher.device.launch = late_launch
if "--no-gate" in sys.argv:
    runner.launcher.device.synchronous = True  # the timer queues no gate on such a device
launches = [runner.launcher.prepare(plan, Values(problem.variables)) for plan in built.plans.values()]
readings = runner.rig.repeat(launches * 101)
print(
    json.dumps(
        {label: statistics.median(readings[i :: len(launches)]) for i, label in enumerate(built.plans)}
    )
)
