"""C functions as kernels of the CPU device."""

import os
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from kernelrank.catalogs.object_cache import CompileError, cached, keep
from kernelrank.catalogs.targets import Target
from kernelrank.core.catalog_kernels import Source
from kernelrank.core.errors import KernelrankError
from kernelrank.core.plan import Kernel

_ENTRY = "kernelrank_entry"
_C_TYPES = {
    "pointer": "void *", "i32": "int32_t", "u32": "uint32_t", "i64": "int64_t", "u64": "uint64_t",
    "f32": "float", "f64": "double",
}  # fmt: skip
_FLAGS = ("-O3", "-std=gnu11", "-D_GNU_SOURCE", "-fPIC", "-ffp-contract=fast", "-fvisibility=hidden")
_STRICT = ("-Werror=implicit-function-declaration", "-Werror=int-conversion")

# The entry takes its arguments as the GPU drivers do, and reads the clock itself, so that the time it returns
# holds none of Python's. If the system gave the core to another process meanwhile, that stays out too.
_WRAPPER = """
#include <stdint.h>
#include <sys/resource.h>
#include <time.h>
static int64_t kernelrank_now(clockid_t clock) {{
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}}
__attribute__((visibility("default"))) int64_t {entry}(void **args) {{
    struct rusage before, after;
    getrusage(RUSAGE_THREAD, &before);
    int64_t busy = kernelrank_now(CLOCK_THREAD_CPUTIME_ID), wall = kernelrank_now(CLOCK_MONOTONIC);
    {function}({arguments});
    wall = kernelrank_now(CLOCK_MONOTONIC) - wall, busy = kernelrank_now(CLOCK_THREAD_CPUTIME_ID) - busy;
    getrusage(RUSAGE_THREAD, &after);
    int preempted = after.ru_nivcsw > before.ru_nivcsw && after.ru_nvcsw == before.ru_nvcsw;
    return preempted && busy < wall ? busy : wall;
}}
"""


def _cc(*args: str, text: str = "") -> str:
    command = shlex.split(os.environ.get("CC") or "cc")
    try:
        done = subprocess.run([*command, *args], input=text, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise KernelrankError(f"no C compiler named {command[0]}: install gcc or clang, or set CC") from error
    if done.returncode:
        lines = done.stderr.splitlines() or ["the compiler failed"]
        raise CompileError(next((line for line in lines if "error" in line or "undefined" in line), lines[0]))
    return done.stdout


@cache
def version() -> str:
    return _cc("--version").partition("\n")[0]


def compile_kernel(source: Source, target: Target) -> tuple[Kernel, bool]:
    arguments = ", ".join(f"*({_C_TYPES[t]} *)args[{i}]" for i, t in enumerate(source.argument_types))
    flags = [*_FLAGS, *([f"-march={target.arch}"] if target.arch.startswith("x86-64") else [])]
    defines = [f"-D{name}={int(v) if isinstance(v, bool) else v}" for name, v in source.constants.items()]
    wrapper = _WRAPPER.format(entry=_ENTRY, function=source.function, arguments=arguments)
    # The preprocessed text is the key, so that a changed header counts and a changed comment does not.
    text = _cc(*flags, *defines, "-include", source.path, "-E", "-P", "-x", "c", "-", text=wrapper)

    def compile_it() -> Kernel:
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder) / "kernel.so"
            link = ("-shared", "-s", "-Wl,--no-undefined", "-o", str(library))
            _cc(*flags, *_STRICT, *link, "-x", "cpp-output", "-", "-lm", text=text)
            return Kernel(keep(library.read_bytes(), ".so"), _ENTRY)

    return cached([version(), flags, text], compile_it)
