"""C functions as kernels of the CPU device."""

import re
import tempfile
from pathlib import Path

from kernelrank.backends.compiled.compilers.object_cache import Binary, CompileError, cached, keep
from kernelrank.backends.compiled.compilers.tools import (
    defines,
    find_tool,
    run_tool,
    tool_identity,
    version_text,
)
from kernelrank.backends.compiled.spec.catalog_kernels import Source
from kernelrank.backends.compiled.targets import Target
from kernelrank.core.errors import InputError
from kernelrank.core.records.plan import Kernel

_ENTRY = "kernelrank_entry"
_C_TYPES = {
    "i32": "int32_t", "u32": "uint32_t", "i64": "int64_t", "u64": "uint64_t",
    "f32": "float", "f64": "double", "*fp32": "float *", "*fp64": "double *",
}  # fmt: skip
_FLAGS = ("-O3", "-std=gnu11", "-D_GNU_SOURCE", "-fPIC", "-ffp-contract=fast", "-fvisibility=hidden")
_STRICT = (
    "-Werror=implicit-function-declaration",
    "-Werror=int-conversion",
    "-Werror=incompatible-pointer-types",
)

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

# Only the call is held to this, not the user's code. A change of sign is harmless for an extent.
_PROBE = """
#include <stdint.h>
#pragma GCC diagnostic error "-Wconversion"
#pragma GCC diagnostic ignored "-Wsign-conversion"
void {entry}(void **args) {{ {function}({arguments}); }}
"""


def compiler() -> tuple[str, ...]:
    return find_tool("CC", ["cc", "gcc", "clang"], "gcc or clang")


def _cc(*args: str, text: str = "") -> str:
    return run_tool(*compiler(), *args, text=text)


def version() -> str:
    return version_text(compiler()).partition("\n")[0]


def identity() -> list[object]:
    return tool_identity(compiler())


def _arguments(source: Source) -> str:
    return ", ".join(f"*({_C_TYPES.get(kind, 'void *')} *)args[{i}]" for i, kind in enumerate(source.types))


def narrowing(source: Source) -> str | None:
    """The compiler's words, if the call converts a number to a type that may not hold it."""
    probe = _PROBE.format(entry=_ENTRY, function=source.function, arguments=_arguments(source))
    try:
        _cc("-fsyntax-only", *_FLAGS, *defines(source), "-include", source.path, "-x", "c", "-", text=probe)
    except CompileError as error:  # the build reports any other error
        found = re.match(r"<stdin>:[\d:]+ error: (.*conversion.*?) \[-W", str(error))
        return found[1] if found else None
    return None


def compile_kernel(source: Source, target: Target) -> tuple[Kernel, bool]:
    if source.options:
        raise InputError(f"{source.function} is C, which takes no options: remove them")
    flags = [*_FLAGS, *([f"-march={target.arch}"] if target.arch.startswith("x86-64") else [])]
    wrapper = _WRAPPER.format(entry=_ENTRY, function=source.function, arguments=_arguments(source))
    original = [*flags, *defines(source), "-include", source.path, "-x", "c", "-"]
    # The preprocessed text is the key, so that a changed header counts and a changed comment does not.
    text = _cc("-E", "-P", *original, text=wrapper)
    command = [*flags, *_STRICT, "-shared", "-s", "-Wl,--no-undefined", "-x", "cpp-output", "-", "-lm"]

    def compile_it() -> Binary:
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder) / "kernel.so"
            _cc(*command, "-o", str(library), text=text)
            return keep(library.read_bytes(), target.suffix)

    try:
        binary, fresh = cached([identity(), target.arch, command, text], compile_it)
    except CompileError as error:
        raise CompileError(_placed(original, wrapper) or str(error)) from None
    return Kernel(binary.file, _ENTRY), fresh


def _placed(original: list[str], wrapper: str) -> str | None:
    """The compiler's error with the user's own file and line, which the preprocessed text has lost."""
    try:
        _cc("-fsyntax-only", *_STRICT, *original, text=wrapper)
    except CompileError as error:
        return re.sub(r"^<stdin>:[\d:]+", "the call that the catalog file describes:", str(error))
    return None
