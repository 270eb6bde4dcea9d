"""What each model costs in production, estimated from the audited shapes in the reports."""

import heapq
import json
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kernelrank.serving.traffic.journal import DAYS, Cursor, Journal, batches, device_of

if TYPE_CHECKING:
    from kernelrank.serving.traffic.schema import ShapeReport

WORST_SHAPES = 10

_TIMING_NOISE = 0.01  # the standard deviation of one audited regret
_UNSEEN_MISS = 0.5  # a few audits often show no miss at all, so the spread allows for one of this size
_Z = 1.96


def regret_of(shape: "ShapeReport") -> float:
    return max(1 - shape["best_us"] / shape["time_us"], 0.0)


class Loss(NamedTuple):
    """An audited shape. `lost_us` is over all its launches, against the fastest candidate."""

    problem: dict[str, Any]
    launches: int
    regret: float
    lost_us: float
    instance: str
    best: str


@dataclass(frozen=True)
class Production:
    """One model on one device. `model` is empty for launches that no model picked.

    `regret` is the mean over launches and `interval` its 95% interval. Both are None until a shape is audited.
    """

    op: str
    device: str
    model: str
    sources: int
    launches: int
    shapes: int
    out_of_range: float
    audited_shapes: int
    regret: float | None
    interval: tuple[float, float] | None
    worst: list[Loss]

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"worst": [loss._asdict() for loss in self.worst]}


@dataclass(slots=True)
class _Audit:
    """One source's launches of one shape. The sums are over launches."""

    launches: int = 0
    regret: float = 0.0
    lost_us: float = 0.0
    instance: str = ""
    best: str = ""


class _Totals:
    """The launches of one model. `launches` goes by a problem's hash, which takes less memory than its key."""

    def __init__(self) -> None:
        self.launches: dict[int, int] = {}
        self.outside, self.sources = 0, set[str]()
        self.audits: dict[str, dict[str, _Audit]] = {}  # by key and source
        self._typical: dict[str, _Audit] = {}

    def add(self, source: str, shape: "ShapeReport") -> None:
        key, count = str(shape["problem"]), shape["launches"]
        self.launches[hash(key)] = self.launches.get(hash(key), 0) + count
        self.sources.add(source)
        if shape.get("out_of_range"):
            self.outside += count
        if "best" in shape:
            regret = regret_of(shape)
            sums = count, count * regret, count * regret * shape["time_us"]
            self._add_audit(key, source, _Audit(*sums, shape.get("instance", ""), shape["best"]))

    def _add_audit(self, key: str, source: str, new: _Audit) -> None:
        audit = self.audits.setdefault(key, {}).setdefault(source, _Audit())
        audit.launches += new.launches
        audit.regret += new.regret
        audit.lost_us += new.lost_us
        audit.instance, audit.best = new.instance, new.best
        self._typical.pop(key, None)

    def merge(self, other: "_Totals") -> None:
        for shape, count in other.launches.items():
            self.launches[shape] = self.launches.get(shape, 0) + count
        self.outside += other.outside
        self.sources |= other.sources
        for key, by_source in other.audits.items():
            for source, audit in by_source.items():
                self._add_audit(key, source, audit)

    def typical(self, key: str) -> _Audit:
        """One launch of an audited shape: the median over the sources, so that two nodes outvote a bad one."""
        if key not in self._typical:
            audits = self.audits[key].values()
            regret = median(audit.regret / audit.launches for audit in audits)
            shown = sorted(audits, key=lambda audit: audit.regret / audit.launches)[len(audits) // 2]
            lost_us = median(audit.lost_us / audit.launches for audit in audits)
            self._typical[key] = _Audit(1, regret, lost_us, shown.instance, shown.best)
        return self._typical[key]


_Group = tuple[str, str, str]  # op, device and model
_Groups = defaultdict[_Group, _Totals]


def estimate(
    audited: Sequence[tuple[int, float]], counts: Collection[int]
) -> tuple[float, tuple[float, float]]:
    """The mean regret over all launches, and its interval, from each audited shape's launches and regret.

    `counts` are the launches of all shapes. Those that were not audited are taken to be like those that were, so
    the interval is wide while a much launched shape is among them.
    """
    weights, regrets = np.array(audited, dtype=float).T
    everything = np.fromiter(counts, float, len(counts))
    # There is no `@` here, since BLAS's threads would spin after each scrape for longer than it takes.
    known, squares, total = weights.sum(), np.square(weights).sum(), everything.sum()
    mean = float((weights * regrets).sum() / known)
    concentration = squares / known**2  # 1 over the effective sample size
    spread = (((regrets - mean) ** 2).sum() + _UNSEEN_MISS**2) / len(audited)
    unaudited = concentration * (total - known) ** 2 + max(np.square(everything).sum() - squares, 0)
    margin = _Z * math.sqrt(spread * unaudited / total**2 + concentration * _TIMING_NOISE**2)
    return mean, (max(mean - margin, 0.0), min(mean + margin, 1.0))


def _summary(group: _Group, totals: _Totals) -> Production:
    audited = [(key, totals.launches[hash(key)], totals.typical(key)) for key in sorted(totals.audits)]
    regret, interval, launches = None, None, sum(totals.launches.values())
    if audited:
        regret, interval = estimate(
            [(count, one.regret) for _, count, one in audited], totals.launches.values()
        )
    worst = heapq.nlargest(WORST_SHAPES, audited, key=lambda entry: entry[1] * entry[2].lost_us)
    return Production(
        *group,
        sources=len(totals.sources),
        launches=launches,
        shapes=len(totals.launches),
        out_of_range=totals.outside / launches,
        audited_shapes=len(audited),
        regret=regret,
        interval=interval,
        worst=[
            Loss(json.loads(key), count, one.regret, count * one.lost_us, one.instance, one.best)
            for key, count, one in worst
            if one.lost_us
        ],
    )


def _merge(into: _Groups, groups: _Groups) -> None:
    for group, totals in groups.items():
        into[group].merge(totals)


class Monitor:
    """Reads only what was appended since its last look. One thread may use it at a time."""

    def __init__(self, journal: Journal, days: int | None = DAYS) -> None:
        self._journal, self._days = journal, days
        self._files: dict[Path, tuple[Cursor, _Groups]] = {}
        self._all: _Groups | None = (
            None  # the files' sum, which is made again once a file is gone or replaced
        )

    def figures(self) -> list[Production]:
        """The most launched model comes first."""
        paths = self._journal.counted_files(self._days)
        if self._files.keys() - paths:
            self._all = None
        self._files = {path: self._files.get(path) or (Cursor(path), _Groups(_Totals)) for path in paths}
        for cursor, groups in self._files.values():
            with suppress(FileNotFoundError):
                self._read(cursor, groups)
        if self._all is None:
            self._all = _Groups(_Totals)
            for _, groups in self._files.values():
                _merge(self._all, groups)
        found = [_summary(group, totals) for group, totals in sorted(self._all.items())]
        return sorted(found, key=lambda entry: -entry.launches)

    def _read(self, cursor: Cursor, groups: _Groups) -> None:
        restarts, new = cursor.restarts, _Groups(_Totals)
        with cursor.new_lines() as lines:
            if restarts not in (0, cursor.restarts):
                groups.clear()
                self._all = None
            for batch in batches(lines, cursor.path):
                op, device, source = batch["op"], str(device_of(batch)), batch["source"]
                for shape in batch["shapes"]:
                    if shape["launches"]:
                        new[op, device, shape.get("model", "")].add(source, shape)
        _merge(groups, new)
        if self._all is not None:
            _merge(self._all, new)
