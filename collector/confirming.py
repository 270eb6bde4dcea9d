"""A small sample of old timings, taken again, to see whether anything changed that no digest shows."""

import math
import random
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kernelrank.collector.collect import Collector
from kernelrank.core.records.problem import Problem
from kernelrank.core.store.columns import numbered
from kernelrank.devices.cpu import CPU_ARCHES
from kernelrank.ops.parse import problem_from_key

Pair = tuple[str, str]

_SHARE_OF_ROWS = 0.02
_FEWEST_PROBLEMS, _MOST_PROBLEMS = 3, 24
_LEADERS = 4  # of each problem: they have the most samples, and they are what a new instance must beat
_TRIES = 2

# How far the median may move. A mismatched compiler cost 30% in the field, and cards of one kind differ by a
# few per cent. A CPU is shared with other programs.
_GPU_TOLERANCE, _CPU_TOLERANCE = 1.08, 1.4
_MOST_STRAYS = 1 / 3  # the share of pairs that may each be off by twice the tolerance


@dataclass(frozen=True)
class Agreement:
    """`shift` is the median of new time over old. `strays` of the `pairs` were far off, or failed this time."""

    agreed: bool
    pairs: int
    strays: int
    shift: float | None

    def __str__(self) -> str:
        if self.shift is None:
            return f"none of a sample of {self.pairs} pairs ran" if self.pairs else "no sample could be timed"
        return f"a sample of {self.pairs} pairs took {self.shift:.2f} times as long, {self.strays} of them far off"


def sample(rows: pa.Table, preferred: Collection[Problem], seed: str) -> dict[Pair, float]:
    """The leaders of a few random problems, with their old times."""
    trusted = rows.filter(pc.and_(pc.is_valid(rows["time_us"]), pc.invert(rows["lower_bound"])))
    keys, owner = numbered(trusted["problem"])
    present = sorted(keys[i] for i in np.unique(owner))
    wanted = {problem.key for problem in preferred}
    present = [key for key in present if key in wanted] or present
    count = min(max(round(_SHARE_OF_ROWS * len(rows) / _LEADERS), _FEWEST_PROBLEMS), _MOST_PROBLEMS)
    chosen = random.Random(seed).sample(present, min(count, len(present)))
    times = _medians(trusted, chosen)
    ranked = sorted(times, key=lambda pair: (times[pair], pair))
    return {p: times[p] for key in chosen for p in [pair for pair in ranked if pair[0] == key][:_LEADERS]}


def _medians(rows: pa.Table, keys: Collection[str]) -> dict[Pair, float]:
    """Infinite for a pair that only failed."""
    rows = rows.filter(pc.is_in(rows["problem"], pa.array(list(keys), pa.string())))
    repeats: dict[Pair, list[float]] = {}
    for row in rows.select(["problem", "instance", "status", "time_us"]).to_pylist():
        if row["status"] != "skipped":
            repeats.setdefault((row["problem"], row["instance"]), []).extend(filter(None, [row["time_us"]]))
    return {pair: float(np.median(times)) if times else math.inf for pair, times in repeats.items()}


def compare(old: dict[Pair, float], new: dict[Pair, float], tolerance: float) -> Agreement:
    moves = np.log([new[pair] / old[pair] for pair in old if pair in new])
    strays, ran = int((np.abs(moves) > 2 * math.log(tolerance)).sum()), moves[np.isfinite(moves)]
    if not len(ran):
        return Agreement(False, len(moves), strays, None)
    shift = math.exp(np.median(ran))
    agreed = 1 / tolerance <= shift <= tolerance and strays <= _MOST_STRAYS * len(moves)
    return Agreement(agreed, len(moves), strays, shift)


def confirm(collector: Collector, rows: pa.Table, preferred: Collection[Problem]) -> Agreement | None:
    """None if no row has a time to confirm. One disturbed moment must not cost a sweep, so it tries twice."""
    revision = collector.revision
    if not (old := sample(rows, preferred, revision.id)):
        return None
    request: dict[Problem, list[str]] = {}
    for key, label in old:
        request.setdefault(problem_from_key(key), []).append(label)
    tolerance = _CPU_TOLERANCE if revision.conditions.device.arch in CPU_ARCHES else _GPU_TOLERANCE
    with collector.giving_each_shape(None):
        for _ in range(_TRIES):
            before = collector.store.read(revision.id, ["row_id"])["row_id"].combine_chunks()
            collector(request, again=True)
            now = collector.store.read(revision.id)
            fresh = now.filter(pc.invert(pc.is_in(now["row_id"], before)))
            agreement = compare(old, _medians(fresh, [problem.key for problem in request]), tolerance)
            if agreement.agreed:
                break
    return agreement
