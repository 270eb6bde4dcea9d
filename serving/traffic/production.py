"""What each model costs in production, estimated from the audited shapes in the reports."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any, NamedTuple

import orjson

from kernelrank.core.records.device import DeviceInfo
from kernelrank.serving.traffic.journal import DAYS, Cursor, Journal, batches

if TYPE_CHECKING:
    from kernelrank.serving.traffic.schema import Batch, ShapeReport

WORST_SHAPES = 10

_TIMING_NOISE = 0.01  # the standard deviation of one audited regret
_UNSEEN_MISS = 0.5  # a few audits often show no miss at all, so the spread allows for one of this size
_Z = 1.96


def regret_of(shape: "ShapeReport") -> float:
    return max(1 - shape["best"]["time_us"] / shape["time_us"], 0.0)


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


@dataclass
class _Audit:
    """One source's launches of one shape. The sums are over launches."""

    launches: int = 0
    regret: float = 0.0
    lost_us: float = 0.0
    instance: str = ""
    best: str = ""


@dataclass
class _Totals:
    """One file's launches of one model. `launches` goes by a problem's hash, which takes less memory than its key."""

    source: str
    launches: Counter[int] = field(default_factory=Counter)
    outside: int = 0
    audits: defaultdict[str, _Audit] = field(default_factory=lambda: defaultdict(_Audit))


_Group = tuple[str, str, str]  # op, device and model


def _add(groups: dict[_Group, _Totals], batch: "Batch") -> None:
    op, device = batch["op"], str(DeviceInfo(**batch["device"]))  # type: ignore[arg-type]
    for shape in batch["shapes"]:
        if not (count := shape["launches"]):
            continue
        group = op, device, shape.get("model", "")
        totals = groups.get(group) or groups.setdefault(group, _Totals(batch["source"]))
        totals.launches[hash(shape["problem"])] += count
        if shape.get("out_of_range"):
            totals.outside += count
        if "best" in shape:
            audit, regret = totals.audits[str(shape["problem"])], regret_of(shape)
            audit.launches += count
            audit.regret += count * regret
            audit.lost_us += count * regret * shape["time_us"]
            audit.instance, audit.best = shape.get("instance", ""), shape["best"]["instance"]


def estimate(
    audited: Sequence[tuple[int, float]], others: Iterable[int]
) -> tuple[float, tuple[float, float]]:
    """The mean regret over all launches, and its interval, from each audited shape's launches and regret.

    `others` are the launches of the shapes that were not audited. Those are taken to be like the audited ones, so
    the interval is wide while a much launched shape is among them.
    """
    counts = list(others)
    known, unknown = sum(count for count, _ in audited), sum(counts)
    mean = sum(count * regret for count, regret in audited) / known
    concentration = sum(count**2 for count, _ in audited) / known**2  # 1 over the effective sample size
    spread = (sum((regret - mean) ** 2 for _, regret in audited) + _UNSEEN_MISS**2) / len(audited)
    variance = (
        spread * (concentration * unknown**2 + sum(count**2 for count in counts)) / (known + unknown) ** 2
    )
    margin = _Z * math.sqrt(variance + concentration * _TIMING_NOISE**2)
    return mean, (max(mean - margin, 0.0), min(mean + margin, 1.0))


def _loss(key: str, launches: int, audits: Mapping[str, list[_Audit]]) -> Loss:
    """The median over the sources, so that one bad node among three changes nothing."""

    def per_launch(name: str) -> list[float]:
        return [sum(getattr(a, name) for a in own) / sum(a.launches for a in own) for own in audits.values()]

    regrets = per_launch("regret")
    regret = median(regrets)
    _, (*_, shown) = min(zip(regrets, audits.values(), strict=True), key=lambda pair: abs(pair[0] - regret))
    lost_us = launches * median(per_launch("lost_us"))
    return Loss(orjson.loads(key), launches, regret, lost_us, shown.instance, shown.best)


def _summary(group: _Group, parts: Sequence[_Totals]) -> Production:
    launches: Counter[int] = Counter()
    audits: defaultdict[str, defaultdict[str, list[_Audit]]] = defaultdict(lambda: defaultdict(list))
    for part in parts:
        launches.update(part.launches)
        for key, audit in part.audits.items():
            audits[key][part.source].append(audit)
    total, shapes = launches.total(), len(launches)
    losses = [_loss(key, launches.pop(hash(key)), own) for key, own in sorted(audits.items())]
    regret, interval = None, None
    if losses:
        regret, interval = estimate([(loss.launches, loss.regret) for loss in losses], launches.values())
    return Production(
        *group,
        sources=len({part.source for part in parts}),
        launches=total,
        shapes=shapes,
        out_of_range=sum(part.outside for part in parts) / total,
        audited_shapes=len(losses),
        regret=regret,
        interval=interval,
        worst=sorted((x for x in losses if x.lost_us), key=lambda x: -x.lost_us)[:WORST_SHAPES],
    )


class Monitor:
    """Reads only what was appended since its last look. One thread may use it at a time."""

    def __init__(self, journal: Journal, days: int | None = DAYS) -> None:
        self._journal, self._days = journal, days
        self._files: dict[Path, tuple[Cursor, dict[_Group, _Totals]]] = {}
        self._places: object = None
        self._latest: list[Production] = []

    def figures(self) -> list[Production]:
        """The most launched model comes first."""
        paths = self._journal.counted_files(self._days)
        self._files = {path: self._files.get(path) or (Cursor(path), {}) for path in paths}
        for cursor, groups in self._files.values():
            restarts = cursor.restarts
            with suppress(FileNotFoundError), cursor.new_lines() as lines:
                if restarts != cursor.restarts:
                    groups.clear()
                for batch in batches(lines, cursor.path):
                    _add(groups, batch)
        if (places := [(c.path, c.restarts, c.offset) for c, _ in self._files.values()]) != self._places:
            parts = defaultdict(list)
            for _, groups in self._files.values():
                for group, totals in groups.items():
                    parts[group].append(totals)
            found = [_summary(group, own) for group, own in sorted(parts.items())]
            self._places, self._latest = places, sorted(found, key=lambda entry: -entry.launches)
        return self._latest
