"""Running a compiler."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence

from kernelrank.backends.compiled.compilers.object_cache import CompileError
from kernelrank.backends.compiled.spec.catalog_kernels import Source
from kernelrank.core.errors import KernelrankError

COMPILE_SECONDS = 600

_COMPLAINT = re.compile(
    r"\berror\s*[:#]|undefined (reference|symbol)"
)  # not the bare words: a path may hold them


def find_tool(variable: str, names: Sequence[str], advice: str) -> tuple[str, ...]:
    """The command in the environment's `variable`, else the first of `names` that is installed."""
    chosen = shlex.split(os.environ.get(variable, ""))
    for command in [chosen] if chosen else [[name] for name in names]:
        if shutil.which(command[0]):
            return tuple(command)
    raise KernelrankError(f"no compiler named {(chosen or names)[0]}: install {advice}, or set {variable}")


def run_tool(*command: str, text: str = "") -> str:
    """What it printed. A failure is reported by its first error."""
    try:
        done = subprocess.run(
            command, input=text, capture_output=True, text=True, errors="replace", timeout=COMPILE_SECONDS
        )
    except subprocess.TimeoutExpired as error:
        raise CompileError(f"{command[0]} took over {COMPILE_SECONDS} s") from error
    if done.returncode:
        lines = done.stderr.splitlines() or [f"{command[0]} failed"]
        raise CompileError(next((line for line in lines if _COMPLAINT.search(line)), lines[0]))
    return done.stdout


def defines(source: Source) -> list[str]:
    return [f"-D{name}={int(v) if isinstance(v, bool) else v}" for name, v in source.constants.items()]
