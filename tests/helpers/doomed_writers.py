"""Runs a `collect` command as eight shards, kills them at random while they work, and starts them again.

It prints a line for each kill. Writers are forked, so that a hundred starts cost one round of imports.
"""

import importlib
import os
import random
import signal
import sys
import threading
import time

from kernelrank.cli.main import build_parser, main

KILLS = 100


def doom(choose):
    """Die within 25 ms of one of the first few parts, however slow the machine is."""
    fsync, parts_left = os.fsync, choose.randrange(3)

    def slow_fsync(descriptor):
        nonlocal parts_left
        if ".part-" in os.readlink(f"/proc/self/fd/{descriptor}"):  # noqa: PTH115
            if parts_left == 0:
                threading.Timer(choose.uniform(0, 0.025), os.kill, (os.getpid(), signal.SIGKILL)).start()
            parts_left -= 1
            time.sleep(0.01)  # between writing a file and renaming it
        fsync(descriptor)

    os.fsync = slow_fsync


def start(shard, seed):
    if pid := os.fork():
        return pid
    os.dup2(2, 1)
    if seed is not None:
        doom(random.Random(seed))
    os._exit(main([*sys.argv[1:], "--shard", f"{shard}/8"]))


for module in ("cli.collecting", "collector.carry_over", "collector.device_runner", "formats.shapes"):
    importlib.import_module(f"kernelrank.{module}")
importlib.import_module("pandas")  # pyarrow does on first use
build_parser()

shards, kills, failures = {start(shard, shard): shard for shard in range(8)}, 0, 0
while shards:
    pid, status = os.wait()
    shard = shards.pop(pid)
    if os.waitstatus_to_exitcode(status) == -signal.SIGKILL:
        kills += 1
        print("killed", shard, flush=True)
        shards[start(shard, 8 + kills if kills < KILLS else None)] = shard
    else:
        failures += status != 0
sys.exit(failures)
