"""Run a program with kernelrank's autotuner in place of Triton's, in its child processes too.

The program and its libraries stay unedited, and their timings go into the store. The program takes this
command's place, so its exit code, signals and output are its own.
"""

import argparse
import os
import signal
import sys
from pathlib import Path

from kernelrank.cli import options
from kernelrank.core.errors import InputError, brief
from kernelrank.tuner import startup

EXAMPLE = """kernelrank run -- python train.py
kernelrank run --store /shared/store -- torchrun --nproc-per-node 8 train.py"""


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_store(parser)
    parser.add_argument("command", metavar="-- COMMAND", nargs=argparse.REMAINDER, help="and its arguments")


def run(args: argparse.Namespace) -> None:
    command = args.command[args.command[:1] == ["--"] :]
    if not command or not command[0]:
        raise InputError("there is no command to run: give one, as in `kernelrank run -- python train.py`")
    store = Path(args.store or os.environ.get("KERNELRANK_STORE") or "kernelrank-store").absolute()
    if store.exists() and not store.is_dir():
        raise InputError(f"the store {store} is not a folder: name another with --store")
    paths = [str(Path(startup.__file__).parent), os.environ.get("PYTHONPATH")]
    changes = {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "KERNELRANK_STORE": str(store)}
    sys.stdout.flush()
    for number in signal.SIGPIPE, signal.SIGXFSZ:  # Python ignores these, and the program would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, os.environ | changes)
    except OSError as error:
        fix = "Put `python` before it" if command[0].endswith(".py") else "Check its name and PATH"
        raise InputError(f"cannot run {brief(command[0])}: {error.strerror}. {fix}") from error
