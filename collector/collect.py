"""A collection: work out what is missing, time it, and account for every pair that was asked for."""

import secrets
import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime

import numpy as np
from numpy.typing import NDArray

from kernelrank.collector.coverage import ABSENT, FAILED, MEASURED, SKIPPED, Coverage
from kernelrank.collector.runner import Setup, Task
from kernelrank.collector.supervisor import TIMEOUT_S
from kernelrank.collector.sweep import Job, Sweep
from kernelrank.core.catalog import Catalog
from kernelrank.core.errors import InputError, brief
from kernelrank.core.problem import Problem
from kernelrank.core.store import Store
from kernelrank.core.toml_table import suggestion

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

    `reasons` counts the last two by `status: reason`, and `unserved` the problems that no instance serves.
    """

    pairs: int
    measured: int
    failed: int
    skipped: int
    reasons: dict[str, int]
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


def collect(setup: Setup, store: Store, request: Request, settings: Settings | None = None) -> Summary:
    settings, revision, started = settings or Settings(), setup.revision, time.monotonic()
    catalog = revision.catalog
    served = catalog.serves(list(request))
    if request and not served.any():
        first = next(iter(request))
        cause = f"{catalog.why_none(first)} ({first})"
        raise InputError(f"catalog {catalog.name} serves none of the {len(request)} problems: {cause}")
    wanted = _wanted(catalog, request, served)
    store.add(revision)
    sweep = Sweep(setup, store, settings.run, settings.timeout_s)
    sweep.run(_jobs(catalog, request, served, wanted, Coverage(store, revision.id, catalog), settings))
    coverage = Coverage(store, revision.id, catalog)
    return Summary(
        revision=revision.id,
        run=settings.run,
        problems=coverage.problems,
        rows=coverage.rows,
        timed=sweep.timed,
        failed=coverage.failed,
        seconds=time.monotonic() - started,
        requested=account(catalog, request, coverage),
        retired=sweep.retired,
    )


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
        missing = asked if settings.again else asked & (known.states <= SKIPPED)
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
    for problem, serving, asked in zip(request, served, _wanted(catalog, request, served), strict=True):
        known = coverage[problem]
        if not catalog.checked:  # only the rows say which instances serve
            asked &= known.states > ABSENT
        if not serving.any() or not (catalog.checked or len(known.rows)):
            unserved[catalog.why_none(problem).partition("; ")[0] or "the runner found no instance"] += 1
        states += np.bincount(known.states[asked], minlength=4)
        reasons.update({": ".join(key): count for key, count in coverage.reasons(known, asked).items()})
    if states[ABSENT]:
        reasons["skipped: not reached"] = int(states[ABSENT])
    return Account(
        pairs=int(states.sum()),
        measured=int(states[MEASURED]),
        failed=int(states[FAILED]),
        skipped=int(states[SKIPPED] + states[ABSENT]),
        reasons=dict(reasons.most_common()),
        unserved=dict(unserved.most_common()),
    )
