"""Each instance's time on any size: measured where it was, and otherwise predicted, with whether it may serve."""

import logging
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kernelrank.core.errors import InputError
from kernelrank.core.expr.program import Floats, Indices
from kernelrank.core.records.measurement import Status
from kernelrank.core.records.problem import Problem
from kernelrank.core.store.store import Store
from kernelrank.models.model import Model
from kernelrank.models.targets import resolve
from kernelrank.ops.parse import problem_from_key
from kernelrank.tables.format import Series
from kernelrank.training.data.dataset import Mask
from kernelrank.training.data.loading import load_dataset

log = logging.getLogger(__name__)

# What an instance's risk is if nothing shows that it serves a problem. It is 0 where something does, and
# infinite where it must not be written.
UNPROVEN = 1.0
# The share of a prediction between timed sizes that comes from their times, and not from the model.
_INTERPOLATED = 0.25
BEHIND = 1.02  # an untimed instance is taken to be at least this much slower than the measured best
_TIE_BREAK = 1e-4  # scales the scores of a model of winners, which are too weak to move a tuned table's keys
_NONE = np.zeros(0, np.intp)


@dataclass(frozen=True)
class _Case:
    """One timed problem. A time is infinite for a failure, and NaN for a winner whose source gave none.

    `untimed` lists the other instances that serve it, or is None where that is not known.
    """

    instances: Indices
    times_us: Floats
    untimed: Indices | None = None

    def absent(self, width: int) -> Mask:
        """The instances that failed on the problem, or are known not to serve it."""
        absent = np.full(width, self.untimed is not None)
        absent[_NONE if self.untimed is None else self.untimed] = False
        absent[self.instances] = np.isinf(self.times_us)
        return absent


class Estimate(NamedTuple):
    """A row for each size and a column for each instance. A time is `relative` to the row's best, `best_us`."""

    relative: Floats
    best_us: Floats
    measured: Mask
    recorded: Mask  # measured, with a time
    risk: Floats
    octaves: Floats  # from each size to the nearest that was timed, or NaN


class _Record(NamedTuple):
    """What each instance did on the problems of one kind, and the least and greatest size that it may serve."""

    failed: Mask
    wrong: Mask
    ever_ran: Mask
    always_ran: Mask
    least: Floats
    most: Floats


class Timings:
    """The model, with the timings of its first device, or of the first of the `named` revisions."""

    def __init__(self, model: Model, store: Store, named: Sequence[str] | None = None) -> None:
        self.model, self.device, self.preshuffled = model, model.devices[0], False
        self.cases: dict[Problem, _Case] = {}
        self.wrong: dict[Problem, set[int]] = defaultdict(set)
        self._by_size: dict[str, tuple[dict[Series, dict[int, Problem]], dict[Hashable, list[Problem]]]] = {}
        self._records: dict[tuple[str, Hashable], _Record] = {}
        try:
            self._load(store, named or model.revisions)
        except InputError as error:
            if named:
                raise
            if model.training.get("wrong_rows") != 0:
                raise InputError(
                    f"only the model's timings show which kernels gave wrong results, and they are not at hand: {error}"
                ) from None
            log.warning("without the model's timings, every entry is a prediction: %s", error)
        self.catalog = self.model.catalog
        self._width = len(self.catalog.instances)

    def _load(self, store: Store, names: Sequence[str]) -> None:
        data = load_dataset(store, names, pool=True, winners=True)
        self.model, self.device = self.model.with_catalog(data.catalog), data.devices[0]
        if len(data.devices) > 1:
            log.warning("the tables are for %s: --revision names the timings of another device", self.device)
        for number in np.flatnonzero(data.device == 0).tolist():
            problem, start = data.problems[number], data.starts[number]
            rows = slice(start, start + data.sizes[number])
            untimed = _NONE if data.complete[number] else data.skipped.get(problem.id)
            self.cases[problem] = _Case(data.instance[rows], data.time_us[rows], untimed)
        winners: dict[Problem, int] = {}
        if data.winners:
            found = zip(data.winners.problems, data.winners.instance, data.winners.device, strict=True)
            winners = {problem: int(instance) for problem, instance, device in found if device == 0}
        labels = {problem.key: data.catalog.labels[instance] for problem, instance in winners.items()}
        winner_us = dict.fromkeys(labels, np.nan)
        # A dataset tells no wrong result from a crash, lacks a problem on which all failed, and has no winner's time.
        for revision in map(store.revision, data.revisions):
            if revision.conditions.device.identity != self.device.identity:
                continue
            self.preshuffled |= "preshuffled" in revision.conditions.inputs
            table = store.read(revision.id, ("problem", "instance", "status", "time_us"))
            status = table["status"].cast(pa.string())
            for row in table.filter(pc.equal(status, Status.WRONG)).to_pylist():
                if row["instance"] in data.catalog.index:
                    self.wrong[problem_from_key(row["problem"])].add(data.catalog.index[row["instance"]])
            won = pc.is_in(table["problem"].cast(pa.string()), pa.array([*labels], pa.string()))
            for row in table.filter(won).to_pylist():
                key, unmarked = row["problem"], (Status.OK, labels[row["problem"]])
                if row["time_us"] and (
                    row["status"] == Status.WINNER or (row["status"], row["instance"]) == unmarked
                ):
                    winner_us[key] = np.fmin(winner_us[key], row["time_us"])
        for problem, instance in winners.items():
            known = self.cases.get(problem, _Case(_NONE, np.zeros(0)))
            if instance not in known.instances and instance not in self.wrong.get(problem, ()):
                times = np.append(known.times_us, winner_us[problem.key])
                self.cases[problem] = _Case(np.append(known.instances, instance), times)

    @cached_property
    def only_winners(self) -> bool:
        """Then the model gives an order, but nothing says how far behind an instance is."""
        return bool(self.cases) and all(len(case.instances) == 1 for case in self.cases.values())

    @cached_property
    def _flags(self) -> set[str]:
        return {name for name, ends in self.model.ranges.items() if {*ends} <= {0, 1}}

    def _kind(self, fields: Mapping[str, Any], size: str) -> Hashable:
        """A problem without its sizes. A kernel is often built for one type, activation or stage."""
        telling = (name for name, v in fields.items() if isinstance(v, str | bool) or name in self._flags)
        return frozenset((name, fields[name]) for name in telling if name != size)

    def _indexed(self, size: str) -> tuple[dict[Series, dict[int, Problem]], dict[Hashable, list[Problem]]]:
        if size not in self._by_size:
            series, kinds = self._by_size[size] = defaultdict(dict), defaultdict(list)
            for problem in {*self.cases, *self.wrong}:
                if type(problem.fields.get(size)) is int:
                    series[Series.of(problem.fields, size)][problem.fields[size]] = problem
                    kinds[self._kind(problem.fields, size)].append(problem)
        return self._by_size[size]

    def _record(self, series: Series) -> _Record:
        kind = self._kind(series.fields, series.size)
        if (series.size, kind) not in self._records:
            failed, wrong, ever = np.zeros((3, self._width), bool)
            always, (least, most) = np.ones(self._width, bool), np.full((2, self._width), np.nan)
            for problem in self._indexed(series.size)[1][kind]:
                wrong[[*self.wrong.get(problem, ())]] = True
                if case := self.cases.get(problem):
                    absent, size = case.absent(self._width), problem.fields[series.size]
                    listed = np.bincount(case.instances, minlength=self._width) > 0
                    failed |= listed & absent
                    ever |= listed & ~absent
                    always &= listed & ~absent
                    possible = np.where(absent, np.nan, size)
                    least, most = np.fmin(least, possible), np.fmax(most, possible)
            self._records[series.size, kind] = _Record(failed, wrong, ever, always, least, most)
        return self._records[series.size, kind]

    def of(self, series: Series) -> "SeriesTimings":
        known = self._indexed(series.size)[0].get(series, {})
        cases = {size: self.cases[known[size]] for size in sorted(known) if known[size] in self.cases}
        wrong = np.zeros(self._width, bool)
        wrong[[index for problem in known.values() for index in self.wrong.get(problem, ())]] = True
        return SeriesTimings(self, series, cases, wrong, self._record(series))

    def problems(self, series: Series, sizes: Sequence[int]) -> list[Problem]:
        operation = self.catalog.operation
        return [operation.bind(p) if operation else p for p in map(series.at, sizes)]

    def scores(self, problems: Sequence[Problem]) -> Floats:
        """The logarithm of each instance's predicted speed, give or take a constant for each problem."""
        rows, columns = np.divmod(np.arange(len(problems) * self._width), self._width)
        card = resolve(self.device, self.model.devices)[0]
        return np.nan_to_num(self.model.raw_scores(problems, rows, columns, card)).reshape(-1, self._width)


class SeriesTimings:
    """The timed `sizes` of one series, and what follows from them for the others."""

    def __init__(
        self, timings: Timings, series: Series, cases: Mapping[int, _Case], wrong: Mask, record: _Record
    ) -> None:
        self._timings, self._series, self._wrong, self._record = timings, series, wrong, record
        self.sizes = np.array([*cases], dtype=np.int64)
        self._absent = np.array([case.absent(len(wrong)) for case in cases.values()])
        self._times = np.full((len(cases), len(wrong)), np.nan)
        self._ran = np.zeros(self._times.shape, bool)
        for row, case in enumerate(cases.values()):
            self._times[row, case.instances] = case.times_us
            self._ran[row, case.instances] = ~np.isinf(case.times_us)
        self._best = np.fmin.reduce(self._times, axis=1)

    def _around(self, sizes: Sequence[int]) -> tuple[Any, Any]:
        """The timed sizes at or below and at or above each size, by index. Past either end, both are the end."""
        last = len(self.sizes) - 1
        below = np.searchsorted(self.sizes, sizes, side="right") - 1
        return below.clip(0, last), np.searchsorted(self.sizes, sizes).clip(0, last)

    def condemns(self, instance: int, size: int) -> bool:
        """Whether a timing or a stated rule shows that the instance must not serve this size."""
        here, catalog = self.sizes == size, self._timings.catalog
        if self._ran[here, instance].any():
            return False
        if self._wrong[instance] or np.isinf(self._times[here, instance]).any():
            return True
        return bool(
            catalog.rules
            and catalog.instances[instance].refusal(*self._timings.problems(self._series, [size]))
        )

    def risk(self, sizes: Sequence[int]) -> Floats:
        """For each size and instance: 0, `UNPROVEN` or infinity."""
        catalog, record, shape = self._timings.catalog, self._record, (len(sizes), len(self._wrong))
        barred = np.zeros(shape, bool) | self._wrong | (record.wrong & ~self._ran.any(axis=0))
        if catalog.presumed.rules:
            barred |= ~catalog.presumed.serves(self._timings.problems(self._series, sizes))
        if catalog.checked:
            proven = np.ones(shape, bool) & (record.ever_ran | ~record.ever_ran.any())
        else:
            barred |= ~record.ever_ran & bool(self._timings.cases)
            within = np.clip(
                sizes, *np.nan_to_num([np.fmin.reduce(record.least), np.fmax.reduce(record.most)])
            )
            proven = (record.least <= within[:, None]) & (within[:, None] <= record.most)
        if not len(self.sizes):
            proven &= ~record.failed & (record.always_ran | bool(catalog.checked or catalog.inferred))
            return np.where(barred, np.inf, np.where(proven, 0, UNPROVEN))
        below, above = self._around(sizes)
        barred |= np.isinf(self._times[below]) | np.isinf(self._times[above])
        if not catalog.checked:
            proven &= (self._ran[below] | self._ran[above]) & ~self._absent[below] & ~self._absent[above]
        timed = (self.sizes[below] == sizes)[:, None]
        barred |= timed & self._absent[below]
        return np.where(timed & self._ran[below], 0, np.where(barred, np.inf, np.where(proven, 0, UNPROVEN)))

    def estimate(self, sizes: Sequence[int]) -> Estimate:
        risk, problems = self.risk(sizes), self._timings.problems(self._series, sizes)
        scores = self._timings.scores(problems)
        top = np.where(risk <= risk.min(axis=1, keepdims=True), scores, -np.inf).max(axis=1)
        behind = (top[:, None] - scores).clip(0, 20)
        flops = np.array([problem.variables.get("flops") for problem in problems], float)
        best_us = flops / np.exp(top.clip(-50, 50)) / 1e6 if self._timings.model.calibrated else top * np.nan
        measured = recorded = np.zeros(risk.shape, bool)
        octaves = np.full(len(sizes), np.nan)
        if len(self.sizes):
            below, above = self._around(sizes)
            low, high = np.log(self.sizes[below]), np.log(self.sizes[above])
            share = np.divide(np.log(sizes) - low, high - low, out=np.zeros(len(sizes)), where=high > low)
            octaves = np.abs(np.log2(self.sizes[np.array([below, above])] / sizes)).min(axis=0)
            lags = np.log(np.where(self._ran, self._times, np.nan) / self._best[:, None])
            between = lags[below] * (1 - share[:, None]) + lags[above] * share[:, None]
            inside = (self.sizes[0] <= sizes) & (sizes <= self.sizes[-1])
            behind *= _TIE_BREAK if self._timings.only_winners else 1
            behind += _INTERPOLATED * np.nan_to_num(between - behind) * inside[:, None]
            level = self._best[below] ** (1 - share) * self._best[above] ** share
            best_us = np.where(inside & ~np.isnan(level) | np.isnan(best_us), level, best_us)
            timed = (self.sizes[below] == sizes)[:, None]
            measured = timed & self._ran[below]
            recorded = measured & ~np.isnan(self._times[below])
            behind = np.where(measured, np.nan_to_num(lags[below]), behind + timed * np.log(BEHIND))
        return Estimate(np.exp(behind), best_us, measured, recorded, risk, octaves)
