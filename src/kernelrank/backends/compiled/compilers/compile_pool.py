"""Compiling many kernels on all cores. One that fails, crashes the compiler or hangs it costs only itself."""

import importlib.metadata
import os
import tempfile
import threading
from collections import deque
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from kernelrank.backends.compiled.compilers import compile_c, compile_native, triton_settings
from kernelrank.backends.compiled.compilers.object_cache import CompileError
from kernelrank.backends.compiled.compilers.tools import COMPILE_SECONDS
from kernelrank.backends.compiled.spec.catalog_kernels import Source
from kernelrank.backends.compiled.targets import Target
from kernelrank.core.child import Child, ChildDied, ChildTimedOut
from kernelrank.core.errors import InputError, require
from kernelrank.core.progress import Progress
from kernelrank.core.records.plan import Kernel

_RUNS_ON = {
    "c": ["cpu"],
    "hip": ["hip"],
    "cuda": ["cuda"],
    "triton": ["hip", "cuda"],
    "object": ["hip", "cuda"],
}
_KERNELS_PER_CHILD = 200  # bounds the memory and the temporary files that Triton piles up


@dataclass
class Compiled:
    """By source key. `fresh` counts the kernels that were not in the cache."""

    kernels: dict[str, Kernel] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    fresh: int = 0


def compiler_version(language: str) -> str:
    if language == "object":
        return "prebuilt"
    if language != "triton":
        return compile_c.version() if language == "c" else compile_native.version(language)
    try:
        return f"triton {importlib.metadata.version('triton')}"
    except importlib.metadata.PackageNotFoundError:  # PyTorch for ROCm installs it under another name
        return f"triton {require('triton', 'build').__version__}"


class _Compiler:
    """One thread's way to the compilers."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._child: Child | None = None
        self._uses = 0

    def compile(self, source: Source) -> tuple[Kernel, bool]:
        if source.language == "c":
            return compile_c.compile_kernel(source, self._target)
        if source.language != "triton":
            return compile_native.compile_kernel(source, self._target)
        if self._uses >= _KERNELS_PER_CHILD:
            self.close()
        while (reply := self._ask_triton(source)) is None:
            self.close()
        if isinstance(reply, Exception):
            raise reply
        self._uses += reply[1]
        return reply

    def _ask_triton(self, source: Source) -> tuple[Kernel, bool] | Exception | None:
        if self._child is None:
            self._identity = triton_settings.identity()
            self._scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
            self._child = Child(f"{__package__}.compile_triton", {"TRITON_CACHE_DIR": self._scratch.name})
        self._child.send((source, self._target, self._identity))
        try:
            reply: tuple[Kernel, bool] | Exception | None = self._child.receive(COMPILE_SECONDS)
        except (ChildDied, ChildTimedOut) as error:
            self.close()
            raise CompileError(f"the compiler stopped: {str(error) or 'it ran out of time'}") from error
        return reply

    def close(self) -> None:
        if self._child is not None:
            self._child.close()
            self._scratch.cleanup()
        self._child, self._uses = None, 0


def check_languages(sources: Iterable[Source], target: Target) -> None:
    for source in sources:
        if target.kind not in (kinds := _RUNS_ON[source.language]):
            raise InputError(
                f"{source.function} cannot be built for {target.arch}: a {source.language} kernel runs on "
                f"{' or '.join(kinds)} devices. Choose another --arch or --device"
            )


def compile_all(sources: Iterable[Source], target: Target, jobs: int | None = None) -> Compiled:
    pending = deque(sorted(sources, key=lambda source: source.path))  # a new file may need a new process
    result, lock = Compiled(), threading.Lock()
    if any(source.language == "triton" for source in pending):
        triton_settings.warn_of_ignored_variables()

    def work(progress: Progress) -> None:
        compiler = _Compiler(target)
        try:
            while True:
                with lock:
                    if not pending:
                        return
                    source = pending.popleft()
                fresh = False
                try:
                    result.kernels[source.key], fresh = compiler.compile(source)
                except CompileError as error:
                    result.failures[source.key] = f"{source.function} did not compile: {error}"
                with lock:
                    result.fresh += fresh
                    progress.advance()
        finally:
            with lock:
                pending.clear()  # after an error, the other threads stop too
            compiler.close()

    threads = max(1, min(jobs or len(os.sched_getaffinity(0)), len(pending)))
    label = f"building for {target.arch}"
    with Progress(label, len(pending), "kernels") as progress, ThreadPoolExecutor(threads) as pool:
        try:
            for future in [pool.submit(work, progress) for _ in range(threads)]:
                future.result()
        finally:
            with lock:
                pending.clear()
    return result
