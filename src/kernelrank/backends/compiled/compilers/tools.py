"""Running a compiler."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from functools import cache

from kernelrank.backends.compiled.compilers.object_cache import CompileError
from kernelrank.backends.compiled.spec.catalog_kernels import Source
from kernelrank.core.errors import KernelrankError

COMPILE_SECONDS = 600

# What gcc, clang, hipcc and nvcc read that can change a binary.
_VARIABLES = (
    "CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "LD_RUN_PATH", "COMPILER_PATH",
    "GCC_EXEC_PREFIX", "CCC_OVERRIDE_OPTIONS", "HIPCC_COMPILE_FLAGS_APPEND", "HIPCC_LINK_FLAGS_APPEND",
    "HIP_CLANG_PATH", "HIP_DEVICE_LIB_PATH", "DEVICE_LIB_PATH", "HIP_PATH", "HIP_PLATFORM", "ROCM_PATH",
    "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN", "PTXAS_FLAGS", "NVVM_FLAGS",
)  # fmt: skip

_ERROR_LINE = re.compile(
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
        raise CompileError(next((line for line in lines if _ERROR_LINE.search(line)), lines[0]))
    return done.stdout


@cache
def version_text(command: tuple[str, ...]) -> str:
    return run_tool(*command, "--version")


def tool_identity(command: tuple[str, ...]) -> list[object]:
    """For cache keys. `command` may hold flags, as with CC="gcc -ffast-math"."""
    return [command, version_text(command), {name: os.environ.get(name) for name in _VARIABLES}]


def defines(source: Source) -> list[str]:
    return [f"-D{name}={int(v) if isinstance(v, bool) else v}" for name, v in source.constants.items()]
