"""A collection: work out what is missing, time it, and account for every pair that was asked for."""

import secrets
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from kernelrank.collector.coverage import ABSENT, FAILED, MEASURED, SKIPPED, Coverage
from kernelrank.collector.runner import Setup, Task
from kernelrank.collector.supervisor import TIMEOUT_S
from kernelrank.collector.sweep import Job, Sweep
from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.catalog import Catalog
from kernelrank.core.records.problem import Problem
from kernelrank.core.records.revision import Revision
from kernelrank.core.store.store import Store
from kernelrank.core.toml_table import suggestion
from kernelrank.devices.cpu import CPU_ARCHES

# The labels wanted for each problem, or None for all that serve it.
Request = Mapping[Problem, Collection[str] | None]


def new_run_id() -> str:
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"


@dataclass(frozen=True)
class Settings:
    """`again` times pairs that already have rows. `shape_seconds` cuts a problem short, to be completed later."""

    run: str = field(default_factory=new_run_id)
    timeout_s: float = TIMEOUT_S
    shape_seconds: float | None = None
    again: bool = False


@dataclass(frozen=True)
class Account:
    """What became of the pairs asked for: `pairs` is `measured` plus `failed` plus `skipped`.

    `reasons` counts the last two by `status: reason`, and `details` says more of one pair of each, where its row
    does. `unserved` counts the problems that no instance serves.
    """

    pairs: int
    measured: int
    failed: int
    skipped: int
    reasons: dict[str, int]
    details: dict[str, str]
    unserved: dict[str, int]


@dataclass(frozen=True)
class Summary:
    """`problems`, `rows` and `failed` count the whole revision, and `timed` the rows that this run measured."""

    revision: str
    run: str
    problems: int
    rows: int
    timed: int
    failed: int
    seconds: float
    requested: Account
    retired: dict[str, str]


class Outcome(NamedTuple):
    """`timed` counts the rows measured, failures included. `retired` gives each lost card's reason."""

    timed: int
    retired: dict[str, str]


class Site(Protocol):
    """Where timing happens: on this machine, or on a cluster."""

    @property
    def revision(self) -> Revision: ...

    def time(self, store: Store, jobs: Sequence[Job], settings: Settings) -> Outcome:
        """Return once the jobs' rows are in the store."""


@dataclass(frozen=True)
class Local:
    setup: Setup

    @property
    def revision(self) -> Revision:
        return self.setup.revision

    def time(self, store: Store, jobs: Sequence[Job], settings: Settings) -> Outcome:
        with Sweep(self.setup, store, settings.run, settings.timeout_s) as sweep:
            sweep.run(jobs)
        return Outcome(sweep.timed, sweep.retired)


class Collector:
    """Call it with a request, once or in rounds. All its rows belong to one run.

    `on_open` is called once, when the revision is in the store and before anything is looked up there. It may
    add rows, and may call the collector. `options` are kept with the run, to say how it was made.
    """

    def __init__(
        self,
        site: Site,
        store: Store,
        settings: Settings | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.site, self.store, self.settings, self._options = site, store, settings or Settings(), options
        self.on_open: Callable[[], None] | None = None
        self._opened = False
        self._started, self._timed = time.monotonic(), 0
        self._retired: dict[str, str] = {}

    @property
    def revision(self) -> Revision:
        return self.site.revision

    def open(self) -> None:
        if not self._opened:
            self._opened = True
            self.store.add(self.revision, self.revision.catalog.engine.get("slot", ""))
            if self._options:
                self.store.record_run(self.revision.id, self.settings.run, self._options)
            if self.on_open:
                self.on_open()

    @contextmanager
    def giving_each_shape(self, seconds: float | None) -> Iterator[None]:
        """Another `shape_seconds` within the block. With 0, a runner only lists the instances that serve."""
        usual, self.settings = self.settings, replace(self.settings, shape_seconds=seconds)
        try:
            yield
        finally:
            self.settings = usual

    def jobs(self, request: Request, again: bool = False) -> list[Job]:
        """What is left to time. This writes nothing."""
        catalog = self.revision.catalog
        served = catalog.serves(list(request))
        wanted, coverage = _wanted(catalog, request, served), Coverage(self.store, self.revision.id, catalog)
        settings = replace(self.settings, again=again or self.settings.again)
        return list(_jobs(catalog, request, served, wanted, coverage, settings))

    def check(self, request: Request) -> None:
        """Refuse a request that names an unknown instance, or of which nothing is served."""
        catalog = self.revision.catalog
        served = catalog.serves(list(request))
        if request and not served.any():
            first = next(iter(request))
            cause = f"{catalog.why_none(first)} ({first})"
            if self.revision.conditions.device.arch in CPU_ARCHES:
                cause += ". The kernels would run on the CPU: make shapes for it with `kernelrank corpus --arch cpu`"
            raise InputError(f"catalog {catalog.name} serves none of the {len(request)} problems: {cause}")
        _wanted(catalog, request, served)

    def __call__(self, request: Request, again: bool = False) -> Summary:
        """`again` also times pairs that have rows. `timed`, `seconds` and `retired` add up over the calls."""
        self.check(request)
        self.open()
        if jobs := self.jobs(request, again):
            outcome = self.site.time(self.store, jobs, self.settings)
            self._timed += outcome.timed
            self._retired |= outcome.retired
        return self.summary(request)

    def summary(self, request: Request) -> Summary:
        outcome, seconds = Outcome(self._timed, dict(self._retired)), time.monotonic() - self._started
        return summarise(self.store, self.revision, request, self.settings.run, outcome, seconds)


def summarise(
    store: Store, revision: Revision, request: Request, run: str, outcome: Outcome, seconds: float
) -> Summary:
    coverage = Coverage(store, revision.id, revision.catalog)
    return Summary(
        revision=revision.id,
        run=run,
        problems=coverage.problems,
        rows=coverage.rows,
        timed=outcome.timed,
        failed=coverage.failed,
        seconds=seconds,
        requested=account(revision.catalog, request, coverage),
        retired=outcome.retired,
    )


def collect(setup: Setup, store: Store, request: Request, settings: Settings | None = None) -> Summary:
    """One request, on this machine."""
    return Collector(Local(setup), store, settings)(request)


def _wanted(catalog: Catalog, request: Request, served: NDArray[np.bool_]) -> NDArray[np.bool_]:
    wanted = served.copy()
    for row, labels in zip(wanted, request.values(), strict=True):
        if labels is not None:
            if unknown := next((label for label in labels if label not in catalog.index), None):
                raise InputError(
                    f"no instance is labelled {brief(unknown)}: {suggestion(unknown, catalog.labels)}"
                )
            chosen = np.zeros_like(row)
            chosen[[catalog.index[label] for label in labels]] = True
            row &= chosen
    return wanted


def _jobs(
    catalog: Catalog,
    request: Request,
    served: NDArray[np.bool_],
    wanted: NDArray[np.bool_],
    coverage: Coverage,
    settings: Settings,
) -> Iterator[Job]:
    labels, order = np.array(catalog.labels, dtype=object), catalog.declared_order
    for problem, serving, asked in zip(request, served, wanted, strict=True):
        known = coverage[problem]
        missing = asked if settings.again else asked & known.due
        if missing.any() and (settings.again or catalog.checked or not known.complete):
            task = Task(
                problem=problem,
                labels=tuple(labels[order[missing[order]]]),
                candidates=int(serving.sum()) if catalog.checked else 0,
                best_us=None if settings.again else known.best_us,
                seconds=settings.shape_seconds,
            )
            yield Job(task, frozenset(labels[known.states >= SKIPPED]))


def account(catalog: Catalog, request: Request, coverage: Coverage) -> Account:
    served = catalog.serves(list(request))
    states, reasons, unserved = np.zeros(4, dtype=np.int64), Counter[str](), Counter[str]()
    details: dict[str, str] = {}
    for problem, serving, asked in zip(request, served, _wanted(catalog, request, served), strict=True):
        known = coverage[problem]
        if not catalog.checked:  # only the rows say which instances serve
            asked &= known.states > (SKIPPED if known.complete else ABSENT)
        if not serving.any() or not (catalog.checked or len(known.rows)):
            unserved[catalog.why_none(problem).partition("; ")[0] or "the runner found no instance"] += 1
        states += np.bincount(known.states[asked], minlength=4)
        for status, reason in coverage.reasons(known, asked):
            # What follows a colon differs from pair to pair, such as a count of elements.
            cause, _, detail = reason.partition(": ")
            reasons[f"{status}: {cause}"] += 1
            if detail:
                details.setdefault(f"{status}: {cause}", detail)
    if states[ABSENT]:
        reasons["skipped: not reached"] = int(states[ABSENT])
    return Account(
        pairs=int(states.sum()),
        measured=int(states[MEASURED]),
        failed=int(states[FAILED]),
        skipped=int(states[SKIPPED] + states[ABSENT]),
        reasons=dict(reasons.most_common()),
        details=details,
        unserved=dict(unserved.most_common()),
    )
