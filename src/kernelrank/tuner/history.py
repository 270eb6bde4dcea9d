"""The timings of one revision: this process's own, and those that others have put in the store."""

import logging
import math
import os
import secrets
import socket
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache

import pyarrow as pa

from kernelrank.backends.python.launch_log import LaunchLog
from kernelrank.backends.python.launches import Launch
from kernelrank.core.errors import KernelrankError
from kernelrank.core.files import canonical_json
from kernelrank.core.records.measurement import Measurement, Status
from kernelrank.core.records.problem import Problem
from kernelrank.core.records.revision import Revision
from kernelrank.core.store import parts, withdrawal
from kernelrank.core.store.rows import to_table
from kernelrank.core.store.store import Store
from kernelrank.ops.parse import problem_from_key
from kernelrank.tuner.learner import Learner

_MOST_FILES = 256  # each key adds one, and a reader opens them all
_FEW_PARTS = 16  # are read one by one
_COLUMNS = ["problem", "instance", "status", "time_us", "run", "measured_at"]

log = logging.getLogger(__name__)

Times = dict[str, tuple[float, float]]  # by label: the time, which is infinite for a failure, and the blocks


@cache
def _run_of(process: int) -> str:
    return f"autotune-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(3)}"


class History:
    """`sizes` names the fields of a problem that are not part of the key. Without a store, it is all in memory."""

    def __init__(self, revision: Revision, store: Store | None, sizes: frozenset[str]) -> None:
        self.revision, self._store, self._sizes = revision, store, sizes
        self.learner = Learner(revision.catalog, revision.conditions.device)
        self.proven: set[str] = set()  # the labels that were right on some problem
        self._times: dict[str, tuple[Problem, Times]] = {}
        self._by_key: dict[str, Times] = {}
        self._barred: defaultdict[str, set[str]] = defaultdict(set)
        self._parts: set[str] = set()
        self._launches: dict[tuple[str, str], list[Launch]] = {}
        self._added, self._files = False, 0
        if store:
            self._folder = store.folder(revision.id)
            self._log = LaunchLog(self._folder)

    def _key(self, problem: Problem) -> str:
        return canonical_json(
            {name: value for name, value in problem.fields.items() if name not in self._sizes}
        )

    def barred(self, problem: Problem) -> set[str]:
        """The labels that were ever wrong, or crashed, with this problem's key."""
        return self._barred.get(self._key(problem), set())

    def times_us(self, problem: Problem) -> dict[str, float]:
        """Those of this problem, or else of the latest one with its key. A failure's is infinite."""
        own = self._times.get(problem.key)
        times = own[1] if own else self._by_key.get(self._key(problem), {})
        return {label: time_us for label, (time_us, _) in times.items()}

    def carry_over(self, earlier: "History") -> None:
        """From a revision that lacked some of the configs."""
        for problem, times in earlier._times.values():
            self._learn(problem, times)
        self._barred |= earlier._barred

    def _learn(self, problem: Problem, times: Times) -> None:
        """One run's times replace another's: sizes that the problem does not state may have differed."""
        index = self.revision.catalog.index
        if ran := [label for label, (time_us, _) in times.items() if math.isfinite(time_us)]:
            self.proven.update(ran)
            self._times[problem.key], self._by_key[self._key(problem)] = (problem, times), times
            self.learner.add(problem, {index[label]: row for label, row in times.items()})

    def _take(
        self,
        problem: Problem,
        rows: Iterable[tuple[str, str, float | None]],
        launches: Mapping[str, Sequence[Launch]],
    ) -> None:
        times = {}
        for label, status, time_us in rows:
            if status in (Status.WRONG, Status.CRASHED):
                self._barred[self._key(problem)].add(label)
            if status != Status.SKIPPED and label in self.revision.catalog.index:
                blocks = max((launch.blocks for launch in launches.get(label, ())), default=math.nan)
                times[label] = time_us or math.inf, blocks
        self._learn(problem, times)

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        """A store that cannot be used must not stop the user's program."""
        try:
            yield
        except (KernelrankError, OSError) as error:
            log.warning("the timings of %s now stay in memory only: %s", self.revision.catalog.op, error)
            self._store = None

    def refresh(self) -> None:
        """Take in the parts that others have written since the last time."""
        if not self._store:
            return
        with self._surviving():
            if (files := parts.count_files(self._folder)) > _MOST_FILES and os.access(self._folder, os.W_OK):
                files = self._store.compact(self.revision.id).files_after
            elif files == self._files:
                return
            self._files = files
            if not (new := parts.locate(self._folder).keys() - self._parts):
                return
            if len(new) > _FEW_PARTS:
                rows = self._store.read(self.revision.id, _COLUMNS)
            elif read := [rows for part in new if (rows := parts.read_part(self._folder, part)) is not None]:
                rows = pa.concat_tables(read)
                if withdrawals := self._store.withdrawals():
                    rows = rows.filter(~withdrawal.withdrawn(rows, withdrawals))
            else:
                return
            self._parts |= new
            self._launches |= self._log.read_new()
            self._take_table(rows.select(_COLUMNS))

    def _take_table(self, rows: pa.Table) -> None:
        groups = defaultdict(list)
        for key, *row, run in zip(
            *rows.sort_by("measured_at").select(_COLUMNS[:-1]).to_pydict().values(), strict=True
        ):
            groups[key, run].append(tuple(row))
        for (key, _), some in groups.items():
            launches = {label: self._launches.get((key, label), []) for label, *_ in some}
            self._take(problem_from_key(key), some, launches)

    def record(
        self,
        problem: Problem,
        rows: Sequence[Measurement],
        launches: Mapping[str, Sequence[Launch]],
        card: str,
    ) -> None:
        """They are in the store when this returns, so a process that is killed later loses nothing."""
        self._take(problem, [(row.instance, row.status, row.time_us) for row in rows], launches)
        if not self._store:
            return
        run, conditions = _run_of(os.getpid()), self.revision.conditions
        table = to_table(
            rows,
            run=run,
            host=socket.gethostname(),
            card=card,
            toolchain="; ".join(filter(None, [conditions.compiler, conditions.runtime])),
            cache=conditions.cache,
            measured_at=time.time_ns() // 10**6,
        )
        with self._surviving():
            if not self._added or not self._folder.is_dir():
                self._store.add(self.revision)
                self._added = True
            self._log.append(run, problem.key, launches)
            self._parts.add(part := secrets.token_hex(8))
            self._store.append(self.revision.id, table, part)
            self._files += 1
