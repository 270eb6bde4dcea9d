"""Running tasks on every card at once, with each problem's rows in the store as soon as they exist."""

import logging
import socket
import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import NamedTuple

from kernelrank.collector.runner import Setup, Task
from kernelrank.collector.supervisor import CardFailed, Supervisor
from kernelrank.core.errors import KernelrankError
from kernelrank.core.measurement import Measurement, Status
from kernelrank.core.progress import Progress
from kernelrank.core.rows import to_table
from kernelrank.core.store import Store
from kernelrank.core.withdrawal import Withdrawal

SLOW_DEVICE = "slow-device"

_PROBE_INTERVAL_S = 60  # so a failing card sets aside a minute of rows at most
_SLOW_RATIO = 1.3

log = logging.getLogger(__name__)


class Job(NamedTuple):
    """`skipped` are labels that the store already records as skipped, which need no second such row."""

    task: Task
    skipped: frozenset[str] = frozenset()


class Sweep:
    """`timed` counts the rows that it measured, failures included. `retired` gives each lost card's reason."""

    def __init__(self, setup: Setup, store: Store, run: str, timeout_s: float) -> None:
        self._store, self._run, self._revision = store, run, setup.revision
        self._supervisors = [Supervisor(setup, card, timeout_s) for card in setup.cards]
        self._pending: deque[Job] = deque()
        self._lock = threading.Lock()
        self._best_probe_us = store.best_probe_us(self._revision.id)
        self._slow: set[str] = set()
        self.timed = 0
        self.retired: dict[str, str] = {}

    def run(self, jobs: Iterable[Job]) -> None:
        self._pending.extend(jobs)
        with Progress(
            "timing", sum(len(job.task.labels) for job in self._pending), "pairs"
        ) as self._progress:
            while self._pending:  # again if a retired card gave work back after the others had finished
                healthy = [s for s in self._supervisors if str(s.card) not in self.retired]
                if not healthy:
                    causes = "; ".join(f"{card}: {reason}" for card, reason in self.retired.items())
                    raise KernelrankError(f"no card passes the probe ({causes}). Run `kernelrank doctor`")
                self._run_on(healthy[: len(self._pending)])

    def _run_on(self, supervisors: Sequence[Supervisor]) -> None:
        with ThreadPoolExecutor(len(supervisors)) as pool:
            try:
                futures = [pool.submit(self._work, supervisor) for supervisor in supervisors]
                for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                    future.result()
            except BaseException:
                for supervisor in supervisors:
                    supervisor.stop()
                raise

    def _work(self, supervisor: Supervisor) -> None:
        unconfirmed: list[tuple[Job, int]] = []  # since the last good probe, with the rows that each timed
        try:
            supervisor.probe()
            while job := self._take():
                unconfirmed.append((job, 0))
                probed_at = supervisor.probed_at
                rows = supervisor.measure(job.task)
                if supervisor.probed_at != probed_at:
                    del unconfirmed[:-1]
                unconfirmed[-1] = job, self._keep(job, rows, supervisor)
                if time.time() - supervisor.probed_at > _PROBE_INTERVAL_S:
                    supervisor.probe()
                    unconfirmed.clear()
            supervisor.probe()
        except CardFailed as error:
            self._retire(supervisor, str(error), unconfirmed)
        finally:
            supervisor.close()

    def _take(self) -> Job | None:
        with self._lock:
            return self._pending.popleft() if self._pending else None

    def _keep(self, job: Job, rows: list[Measurement], supervisor: Supervisor) -> int:
        rows = [row for row in rows if row.status != Status.SKIPPED or row.instance not in job.skipped]
        if self._is_slow(supervisor):
            rows = [replace(row, flags=",".join(filter(None, [row.flags, SLOW_DEVICE]))) for row in rows]
        if rows:
            conditions = self._revision.conditions
            table = to_table(
                rows,
                run=self._run,
                host=socket.gethostname(),
                card=supervisor.card.address,
                toolchain="; ".join(filter(None, [conditions.compiler, conditions.runtime])),
                cache=conditions.cache,
                measured_at=time.time_ns() // 10**6,
            )
            self._store.append(self._revision.id, table)
        timed = sum(row.status != Status.SKIPPED for row in rows)
        with self._lock:
            self.timed += timed
            self._progress.advance(len(job.task.labels))
        return timed

    def _is_slow(self, supervisor: Supervisor) -> bool:
        """Whether the card's last probe was well behind the best that any card of this revision has shown."""
        if (probe_us := supervisor.probe_us) is None:
            return False
        with self._lock:
            if probe_us < 0.98 * self._best_probe_us:
                self._best_probe_us = probe_us
                self._store.record_probe(self._revision.id, probe_us)
            ratio, card = probe_us / self._best_probe_us, str(supervisor.card)
            if ratio > _SLOW_RATIO and card not in self._slow:
                self._slow.add(card)
                log.warning(
                    "%s ran the probe %.1f times slower than the best seen: its rows are flagged", card, ratio
                )
        return ratio > _SLOW_RATIO

    def _retire(self, supervisor: Supervisor, reason: str, unconfirmed: list[tuple[Job, int]]) -> None:
        card = supervisor.card
        if unconfirmed:
            since_ms = int(1000 * supervisor.probed_at)
            self._store.withdraw(Withdrawal(self._run, reason, socket.gethostname(), card.address, since_ms))
        log.warning(
            "%s is retired (%s): %d problems are set aside for another card", card, reason, len(unconfirmed)
        )
        with self._lock:
            self.retired[str(card)] = reason
            self._pending.extend(job._replace(skipped=frozenset()) for job, _ in unconfirmed)
            self.timed -= sum(timed for _, timed in unconfirmed)
