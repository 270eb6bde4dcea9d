"""Work off the caller's thread, and models and policies that follow their files."""

import logging
import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Generic, TypeVar

from kernelrank.core.errors import InputError, brief
from kernelrank.models import load
from kernelrank.models.alias import Alias, first_line, is_alias
from kernelrank.models.model import Model
from kernelrank.models.policy import Policy, load_policy

REFRESH_S = 2.0

_SCAN_SHARE = 0.02  # of one core, which scanning a large tree of descriptors may take

T = TypeVar("T")

log = logging.getLogger(__name__)


def check_seconds(value: object, name: str) -> float:
    if isinstance(value, bool) or not (isinstance(value, int | float) and 0 < value <= 86_400):
        raise InputError(
            f"{name} must be a number of seconds above 0 and up to a day, not {brief(value)}", name
        )
    return float(value)


class _Signals:
    """What a `Periodic` shares with its thread."""

    def __init__(self) -> None:
        self.wake, self.stopped = threading.Event(), False
        self.waiters: list[threading.Event] = []

    def stop(self) -> None:
        self.stopped = True
        self.wake.set()


class Periodic:
    """Calls a method in a daemon thread every `interval_s`, or only when woken if that is None.

    The thread ends with the method's object. A forked child has none until it calls `start` or `wake`.
    """

    def __init__(self, method: Callable[[], None], interval_s: float | None) -> None:
        self._method, self._interval_s = weakref.WeakMethod(method), interval_s
        self._by_process: dict[int, _Signals] = {}

    def start(self) -> _Signals:
        if (signals := self._by_process.get(os.getpid())) is None:
            signals = self._by_process.setdefault(os.getpid(), new := _Signals())
            if signals is new:
                with suppress(RuntimeError):  # the interpreter is exiting
                    threading.Thread(target=self._run, args=(new,), name="kernelrank", daemon=True).start()
        return signals

    def wake(self) -> None:
        self.start().wake.set()

    def run_now(self, timeout_s: float) -> bool:
        """Whether a whole call began and ended in time."""
        self.start().waiters.append(done := threading.Event())
        self.wake()
        return done.wait(timeout_s)

    def stop(self) -> None:
        if signals := self._by_process.pop(os.getpid(), None):
            signals.stop()

    def _run(self, signals: _Signals) -> None:
        failed = False
        while True:
            woken = signals.wake.wait(self._interval_s or 60)
            signals.wake.clear()
            if signals.stopped or (method := self._method()) is None:
                return
            waiters = [signals.waiters.pop() for _ in signals.waiters[:]]
            try:
                if woken or self._interval_s:
                    method()
            except Exception:  # the user's program must go on, and so must the next call
                if not failed:
                    log.exception("kernelrank's background thread met an error, and goes on")
                failed = True
            del method
            for done in waiters:
                done.set()


def stamp(path: Path) -> object:
    """Changes whenever the file, or a file in the folder, does."""
    try:
        files = sorted(path.rglob("*")) if path.is_dir() else [path]
        return [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(Path.stat, files)]
    except OSError:
        return None


class Followed(Generic[T]):
    """`value` is what a file or an MLflow alias last held that would load. Given as an object, it never changes."""

    def __init__(self, given: T | str | PathLike[str] | None, read: Callable[[Path], T]) -> None:
        self.value: T | None
        self._read, self._fetcher, self._path, self._scan_at = read, None, None, 0.0
        if isinstance(given, str | PathLike):
            self._alias = Alias(given) if is_alias(given) else None
            path = self._alias.open() if self._alias else Path(given)
            if self._alias:  # in another thread, so that a registry that hangs holds up no ban
                self._fetcher = Periodic(self._alias.refresh, None)
            self._path, self._stamp = path.absolute(), stamp(path)
            self.value = read(path)
        else:
            self.value = given

    @property
    def follows(self) -> bool:
        return self._path is not None

    def refresh(self) -> bool:
        """Whether `value` changed."""
        if self._path is None or time.monotonic() < self._scan_at:
            return False
        if self._fetcher:
            self._fetcher.wake()
        started = time.thread_time()
        before, self._stamp = self._stamp, stamp(self._path)
        self._scan_at = time.monotonic() + (time.thread_time() - started) / _SCAN_SHARE
        if self._stamp == before:
            return False
        try:
            self.value = self._read(self._path)
        except Exception as error:  # whatever is wrong with a new file, the old one must go on
            log.warning("%s. What was loaded before is still used", first_line(error))
            return False
        return True


def follow_model(
    model: Model | str | PathLike[str] | None, check: Callable[[Model], object] = id
) -> Followed[Model]:
    """`check` raises for a model that the caller cannot use."""

    def checked(found: Model) -> Model:
        check(found)
        return found

    if not isinstance(model, Model | str | PathLike | None):
        raise InputError(f"model must be a model or the path of one, not {brief(model)}", "model")
    return Followed(checked(model) if isinstance(model, Model) else model, lambda path: checked(load(path)))


def follow_policy(path: str | PathLike[str] | None) -> Followed[Policy]:
    if not isinstance(path, str | PathLike | None):
        raise InputError(f"policy must be the path of a file, not {brief(path)}", "policy")
    return Followed(path, load_policy)
