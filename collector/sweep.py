"""Running tasks on every card at once, with each problem's rows in the store as soon as they exist."""

import logging
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from kernelrank.backends.python.launch_log import LaunchLog
from kernelrank.collector.runner import Setup, Task
from kernelrank.collector.supervisor import CardFailed, Supervisor
from kernelrank.core.errors import KernelrankError
from kernelrank.core.progress import Progress
from kernelrank.core.records.measurement import Measurement, Status
from kernelrank.core.store.rows import to_table
from kernelrank.core.store.store import Store
from kernelrank.core.store.withdrawal import Withdrawal
from kernelrank.devices.base import Card

SLOW_DEVICE = "slow-device"

_PROBE_INTERVAL_S = 60  # so a failing card sets aside a minute of rows at most
SLOW_RATIO = 1.3

log = logging.getLogger(__name__)


class Job(NamedTuple):
    """`skipped` are labels that the store already records as skipped, which need no second such row."""

    task: Task
    skipped: frozenset[str] = frozenset()


class NoCardLeft(KernelrankError):
    pass


class _Kept(NamedTuple):
    job: Job
    timed: int
    at_ms: int


def _now_ms() -> int:
    return time.time_ns() // 10**6


class Sweep:
    """`timed` counts the rows that it measured, failures included. `retired` gives each lost card's reason.

    Its workers live from one `run` to the next, until the `with` block ends.
    """

    def __init__(self, setup: Setup, store: Store, run: str, timeout_s: float) -> None:
        self._store, self._run, self._revision = store, run, setup.revision
        # A worker dies with the thread that started it, so each card keeps one thread.
        self._threads = {Supervisor(setup, card, timeout_s): ThreadPoolExecutor(1) for card in setup.cards}
        self._pending: deque[Job] = deque()
        self._lock = threading.Lock()
        self._best_probe_us = store.best_probe_us(self._revision.id)
        self._slow: set[str] = set()
        self.timed = 0
        self.retired: dict[str, str] = {}

    def __enter__(self) -> "Sweep":
        return self

    def __exit__(self, *error: object) -> None:
        for supervisor in self._threads:
            supervisor.stop()
        for supervisor, thread in self._threads.items():
            thread.shutdown()
            supervisor.close()

    def probe(self) -> None:
        """Start every card's worker, and raise NoCardLeft unless one passes."""
        self._run_on(self._healthy())
        self._healthy()

    def run(self, jobs: Sequence[Job]) -> None:
        """Returns once every row is stored, and its card has passed a probe since."""
        self._pending.extend(jobs)
        with Progress("timing", sum(len(job.task.labels) for job in jobs), "pairs") as self._progress:
            while self._pending:  # again if a retired card gave work back after the others had finished
                self._run_on(self._healthy()[: len(self._pending)])

    def _healthy(self) -> list[Supervisor]:
        if healthy := [
            supervisor for supervisor in self._threads if str(supervisor.card) not in self.retired
        ]:
            return healthy
        causes = "; ".join(f"{card}: {reason}" for card, reason in self.retired.items())
        raise NoCardLeft(f"no card passes the probe, a small test kernel ({causes}). Run `kernelrank doctor`")

    def _run_on(self, supervisors: Sequence[Supervisor]) -> None:
        futures = [self._threads[supervisor].submit(self._work, supervisor) for supervisor in supervisors]
        for future in wait(futures, return_when=FIRST_EXCEPTION).done:
            future.result()

    def _work(self, supervisor: Supervisor) -> None:
        """A GPU times its next problem while the last one's rows are written. On a CPU that would disturb it."""
        kept: list[_Kept] = []
        unwritten: list[Callable[[], _Kept]] = []
        job = None

        def write() -> None:
            if unwritten:
                kept.append(unwritten.pop()())

        try:
            while True:
                if time.time() - supervisor.probed_at > _PROBE_INTERVAL_S:
                    write()
                    supervisor.probe()
                    kept.clear()
                if not (job := self._take()):
                    break
                rows = supervisor.measure(job.task, write)
                write()
                slow = self._is_slow(supervisor)
                unwritten.append(partial(self._keep, job, rows, supervisor.card, slow, _now_ms()))
                job = None
                if supervisor.card.kind == "cpu":
                    write()
            write()
            if kept:
                supervisor.probe()
        except CardFailed as error:
            write()
            self._retire(supervisor, str(error), kept, job)
        finally:
            write()

    def _take(self) -> Job | None:
        with self._lock:
            return self._pending.popleft() if self._pending else None

    def _keep(self, job: Job, rows: list[Measurement], card: Card, slow: bool, at_ms: int) -> _Kept:
        rows = [row for row in rows if row.status != Status.SKIPPED or row.instance not in job.skipped]
        kept = _Kept(job, sum(row.status != Status.SKIPPED for row in rows), at_ms)
        if slow:
            rows = [replace(row, flags=",".join(filter(None, [row.flags, SLOW_DEVICE]))) for row in rows]
        if rows:
            conditions = self._revision.conditions
            table = to_table(
                rows,
                run=self._run,
                host=socket.gethostname(),
                card=card.address,
                toolchain="; ".join(filter(None, [conditions.compiler, conditions.runtime])),
                cache=conditions.cache,
                measured_at=kept.at_ms,
            )
            self._store.append(self._revision.id, table)
        with self._lock:
            launches = {row.instance: row.launches for row in rows}
            LaunchLog(self._store.folder(self._revision.id)).append(self._run, job.task.problem.key, launches)
            self.timed += kept.timed
            self._progress.advance(len(job.task.labels))
        return kept

    def _is_slow(self, supervisor: Supervisor) -> bool:
        """Whether the card's last probe was well behind the best that any card of this revision has shown."""
        if (probe_us := supervisor.probe_us) is None:
            return False
        with self._lock:
            if probe_us < 0.98 * self._best_probe_us:
                self._best_probe_us = probe_us
                self._store.record_probe(self._revision.id, probe_us)
            ratio, card = probe_us / self._best_probe_us, str(supervisor.card)
            if ratio > SLOW_RATIO and card not in self._slow:
                self._slow.add(card)
                log.warning(
                    "%s ran the probe %.1f times slower than the best seen, so its rows are flagged slow-device: "
                    "check it with `kernelrank doctor`",
                    card,
                    ratio,
                )
        return ratio > SLOW_RATIO

    def _retire(self, supervisor: Supervisor, reason: str, kept: list[_Kept], in_hand: Job | None) -> None:
        card, since_ms = supervisor.card, int(1000 * supervisor.probed_at)
        unconfirmed = [entry for entry in kept if entry.at_ms >= since_ms]
        if unconfirmed:  # the span ends, since the card may pass a later probe of the same run
            host = socket.gethostname()
            self._store.withdraw(Withdrawal(self._run, reason, host, card.address, since_ms, _now_ms()))
        returned = [entry.job for entry in unconfirmed] + ([in_hand] if in_hand else [])
        log.warning(
            "%s is retired from this run (%s): its last %d problems are left for another card to time",
            card,
            reason,
            len(returned),
        )
        with self._lock:
            self.retired[str(card)] = reason
            self._pending.extend(returned)
            self.timed -= sum(entry.timed for entry in unconfirmed)
            for entry in unconfirmed:
                self._progress.advance(-len(entry.job.task.labels))
