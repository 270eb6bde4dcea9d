"""The shapes that were served, with counts, as the JSON Lines that `collect --shapes` reads."""

import fcntl
import logging
import threading
from collections import Counter
from pathlib import Path

from kernelrank.core.errors import InputError, KernelrankError
from kernelrank.core.files import read_bytes, write_bytes
from kernelrank.core.records.problem import OWN_COUNT, Problem

MAX_SHAPES = 20_000  # in the file, and in memory between two writes
_MAX_KEY_LENGTH = 4096
_PREFIX = '{"count":'

log = logging.getLogger(__name__)


def _kept(logged: Counter[str], new: Counter[str]) -> list[tuple[str, int]]:
    """The commonest shapes. A full log ends with the most recent others, or new traffic could never enter it."""
    counts = logged + new
    if len(counts) <= MAX_SHAPES:
        return counts.most_common()
    commonest = (key for key, _ in counts.most_common(MAX_SHAPES - MAX_SHAPES // 8))
    keys = dict.fromkeys([*commonest, *(key for key, _ in new.most_common()), *logged])
    return [(key, counts[key]) for key in keys][:MAX_SHAPES]


class ShapeLog:
    """Workers count in memory and merge into the one file under a lock."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._pending: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._merge(Counter())  # refuse now a file that is something else, or that cannot be written

    @property
    def filling(self) -> bool:
        return len(self._pending) > MAX_SHAPES // 2

    def add(self, problem: Problem) -> None:
        # A field named `count` would clash with the line's own.
        key = problem.key.replace('"count":', f'"{OWN_COUNT}":') if "count" in problem.fields else problem.key
        with self._lock:
            if key in self._pending or (len(self._pending) < MAX_SHAPES and len(key) <= _MAX_KEY_LENGTH):
                self._pending[key] += 1

    def flush(self) -> None:
        with self._lock:
            pending, self._pending = self._pending, Counter()
        if not pending:
            return
        try:
            self._merge(pending)
        except (KernelrankError, OSError) as error:
            log.warning("the shape log was not written, and will be tried again: %s", error)
            with self._lock:
                self._pending = Counter(dict((self._pending + pending).most_common(MAX_SHAPES)))

    def _merge(self, counts: Counter[str]) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.with_name(f".{self._path.name}.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            merged = _kept(self._read(), counts)
            write_bytes(self._path, "".join(f"{_PREFIX}{n},{key[1:]}\n" for key, n in merged).encode())

    def _read(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        data = read_bytes(self._path) if self._path.exists() else b""
        for line in filter(str.strip, data.decode(errors="replace").splitlines()):
            count, _, rest = line.removeprefix(_PREFIX).partition(",")
            if not (line.startswith(_PREFIX) and count.isdecimal() and rest.endswith("}")):
                raise InputError(
                    f"{self._path} is not a shape log, and would be overwritten: name a new file"
                )
            counts["{" + rest] += int(count)
        return counts
