"""Compiling the Triton kernels that Python functions launch, on all cores, before any is timed.

A function is called until it reaches a kernel that is not compiled. Forked processes then compile all such kernels
into Triton's disk cache. Threads would share one interpreter lock, and one crash of the compiler would end them all.
"""

import multiprocessing
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import wait
from typing import Any

Job = Callable[[], object]

_PASSES = 8  # the kernels of one function that are compiled ahead
_COMPILE_SECONDS = 120


class _Stop(BaseException):
    """Passes through a function's own `except Exception`."""


class Compiler:
    """One for each worker process."""

    def __init__(self) -> None:
        self._handed_over: set[object] = set()
        self._without_kernels: set[str] = set()
        self._jobs: dict[object, Job] = {}
        self._deferred = False

    def compile(
        self, calls: Mapping[str, Job], attempt: Callable[[str, Job], None], waiting: Callable[[], None]
    ) -> None:
        """`attempt` makes one of the calls. `waiting` is called now and then while kernels compile."""
        if "triton.runtime.jit" not in sys.modules or os.environ.get("TRITON_INTERPRET") == "1":
            return
        pending = [label for label in calls if label not in self._without_kernels]
        for number in range(_PASSES):
            with self._deferring(launch=number > 0):
                pending = [x for x in pending if self._is_deferred(x, calls[x], attempt, first=not number)]
            if not pending:
                return
            _in_parallel(list(self._jobs.values()), waiting)
            self._handed_over.update(self._jobs)
            self._jobs.clear()

    def _is_deferred(self, label: str, call: Job, attempt: Callable[[str, Job], None], first: bool) -> bool:
        def until_stopped() -> None:
            with suppress(_Stop, Exception):  # the check meets the error again, and reports it
                call()
                if first:
                    self._without_kernels.add(label)

        self._deferred = False
        attempt(label, until_stopped)
        return self._deferred

    @contextmanager
    def _deferring(self, launch: bool) -> Iterator[None]:
        """Without `launch`, a function also stops at its first kernel if that is compiled, which is the usual case."""
        kind, compile_kernel = sys.modules["triton.runtime.jit"].JITFunction, sys.modules["triton"].compile
        run = kind.run

        def defer(source: Any, **options: Any) -> Any:
            if (key := (source.hash(), repr(options))) in self._handed_over:
                return compile_kernel(source, **options)
            self._jobs[key], self._deferred = partial(compile_kernel, source, **options), True
            raise _Stop

        def stop(kernel: Any, *args: Any, **kwargs: Any) -> None:
            run(kernel, *args, **kwargs | {"warmup": True})
            raise _Stop

        # Each kernel keeps the compiler in an attribute of its own, which only a property overrides.
        kind.compile = property(
            lambda kernel: defer, lambda kernel, value: vars(kernel).update(compile=value)
        )
        kind.run = run if launch else stop
        try:
            yield
        finally:
            del kind.compile
            kind.run = run


def _in_parallel(jobs: Sequence[Job], waiting: Callable[[], None]) -> None:
    """A job that fails, crashes or hangs costs only itself. The children never touch the GPU."""
    context = multiprocessing.get_context("fork")
    taken = context.Value("i", 0)

    def work() -> None:
        while True:
            with taken.get_lock():
                number, taken.value = taken.value, taken.value + 1
            if number >= len(jobs):
                return
            signal.alarm(_COMPILE_SECONDS)
            with suppress(Exception):
                jobs[number]()

    running: list[Any] = []
    spare = 2 * len(jobs)  # bounds the restarts, should every child die at once
    while (taken.value < len(jobs) and spare) or running:
        waiting()
        for _ in range(
            min(min(len(os.sched_getaffinity(0)), len(jobs)) - len(running), len(jobs) - taken.value, spare)
        ):
            running.append(context.Process(target=work))
            spare -= 1
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                running[-1].start()
        if running:
            wait([process.sentinel for process in running], timeout=1)
        running = [process for process in running if process.is_alive()]
