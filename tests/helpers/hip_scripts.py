"""Scripts against the stand-in runtime. Each gets a process of its own, since HIP starts once in a process."""

import json
import os
import subprocess
import sys
import textwrap

_PRELUDE = """
import ctypes, json, os, sys
from pathlib import Path
from kernelrank.core.errors import KernelrankError
from kernelrank.devices.discovery import find_card, find_cards, open_device

def show(*values):
    print(json.dumps(values))

def runtime():
    return ctypes.CDLL(os.environ["ROCM_PATH"] + "/lib/libamdhip64.so")

def current_card():
    runtime().hipGetDevice(ctypes.byref(ordinal := ctypes.c_int()))
    return ordinal.value

def used_cards():
    return [i for i in range(64) if ctypes.c_ulong.in_dll(runtime(), "standin_used_cards").value >> i & 1]
"""


def run_script(env, script, *arguments):
    """What each `show` was given, and the standard error."""
    command = [sys.executable, "-c", _PRELUDE + textwrap.dedent(script), *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()], done.stderr
