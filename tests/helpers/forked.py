"""Runs the command in a fork of a process that has the third-party libraries loaded, and none of our code.

Importing those libraries is most of the time of a short command, and the tests run hundreds.
"""

import atexit
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from multiprocessing import forkserver
from pathlib import Path

LIBRARIES = ["pandas", "pyarrow.parquet", "pyarrow.compute", "pyarrow.csv", "lightgbm", "scipy.stats", "tqdm"]
# The loader, the interpreter or one of those libraries reads these when it starts.
READ_AT_START = ("LD_", "PYTHON", "OMP_", "OPENBLAS_", "LC_", "LANG", "TZ")

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(LIBRARIES)


def _read_at_start(env):
    return {name: value for name, value in env.items() if name.startswith(READ_AT_START)}


_servers_settings = {}


def _command(args, cwd, env, outputs):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for number, path in enumerate(outputs, 1):
        with Path(path).open("wb") as file:
            os.dup2(file.fileno(), number)
    sys.argv = ["kernelrank", *args]
    try:
        runpy.run_module("kernelrank.cli", run_name="__main__")
    finally:
        atexit._run_exitfuncs()  # multiprocessing ends its children without them


def run(args, cwd, env, timeout):
    """Like `subprocess.run` of `python -m kernelrank.cli`, with its output captured as text."""
    if not _servers_settings:
        _servers_settings.update(_read_at_start(os.environ))
        forkserver.ensure_running()
    if _read_at_start(env) != _servers_settings:
        command = [sys.executable, "-m", "kernelrank.cli", *args]
        return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=timeout)
    with tempfile.NamedTemporaryFile("r") as stdout, tempfile.NamedTemporaryFile("r") as stderr:
        process = _context.Process(target=_command, args=(args, cwd, env, (stdout.name, stderr.name)))
        process.start()
        try:
            process.join(timeout)
        finally:
            process.kill()
            process.join()
        return subprocess.CompletedProcess(args, process.exitcode, stdout.read(), stderr.read())
