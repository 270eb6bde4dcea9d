"""What timing has cost, and what more of it will. Everything here is in microseconds of one card."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kernelrank.core.expr.program import Floats, Indices
from kernelrank.core.files import digest, read_json, write_json
from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.records.problem import Problem
from kernelrank.core.store.columns import numbered
from kernelrank.core.store.store import Store
from kernelrank.devices.cpu import CPU_ARCHES
from kernelrank.ops.parse import problem_from_key

COLUMNS = (
    "problem", "instance", "status", "time_us", "samples", "candidates", "flags", "run", "host", "card",
    "measured_at",
)  # fmt: skip

_ROUND_FORMAT = "kernelrank-round"
# Before anything is timed. On the H100 table a pair's launches take 8 times its problem's best time.
_USUAL_PAIR_RATIO = 8.0
_USUAL_CUS = 128
_PRIOR_WEIGHT = 0.1  # of the default cost model in a fitted one, where a visit weighs 1
_PAUSE_US = 600e6  # a card that was silent this much longer than its launches explain was not ours meanwhile
_TREES = 30
_MOST_EXAMPLES = 3000


def launch_us(rows: pa.Table) -> Floats:
    """Each row's time for each of its samples, and once more, for the warm-up, if it has several."""
    samples = np.maximum(rows["samples"].fill_null(0).to_numpy(), 1)
    return np.asarray(rows["time_us"].fill_null(0).to_numpy() * (samples + (samples > 1)))


class CostModel(NamedTuple):
    """What a visit to one problem costs: its launches, more for each pair, and the setting up of its tensors.

    `setup` is in units of one pair's launches, since filling and checking grow with the problem as they do.
    """

    launches: float = 1.0
    pair_us: float = 0.0
    visit_us: float = 0.0
    setup: float = 0.0

    def pairs(self, launches_us: Floats) -> Floats:
        return self.launches * launches_us + self.pair_us

    def visits(self, mean_pair_us: Floats) -> Floats:
        return self.visit_us + self.setup * mean_pair_us

    def problems(self, pairs: Indices | Floats, mean_pair_us: Floats) -> Floats:
        return pairs * self.pairs(mean_pair_us) + (pairs > 0) * self.visits(mean_pair_us)


LAUNCHES_ONLY = CostModel()
_DEFAULT_MODEL = CostModel(1.3, 100.0, 5000.0, 5.0)


class Visits:
    """The rows of one problem that one card wrote at once are a visit. It took the time since the last.

    `resumed_ms` are the moments at which timing went on after a pause, such as the training between rounds.
    """

    def __init__(self, rows: pa.Table, resumed_ms: Sequence[int] = ()) -> None:
        stamps = rows["measured_at"].cast(pa.int64()).fill_null(0).to_numpy()
        keys = [*(numbered(rows[name])[1] for name in ("run", "host", "card")), stamps]
        keys.append(numbered(rows["problem"])[1])
        order = np.lexsort(keys[::-1])
        changes = np.stack([np.diff(key[order], prepend=-1) != 0 for key in keys])
        starts = changes.any(axis=0)
        self._visit = np.empty(len(rows), np.intp)
        self._visit[order] = np.cumsum(starts) - 1
        tried = pc.not_equal(rows["status"], "skipped").to_numpy()
        launches, pairs = (np.bincount(self._visit, weights) for weights in (launch_us(rows), tried))
        self._design = np.stack([launches, pairs, np.ones(len(pairs)), launches / pairs.clip(1)], axis=1)
        ended = stamps[order][starts]
        self._took_us = 1000.0 * np.diff(ended, prepend=0)
        self._clocked = (ended > 0) & ~changes[:3, starts].any(axis=0)
        self._clocked &= np.diff(np.searchsorted(np.sort(resumed_ms), ended, "right"), prepend=-1) == 0
        self._clocked &= self._took_us < _PAUSE_US + 10 * launches

    @property
    def clocked(self) -> bool:
        return bool(self._took_us[self._clocked].any())

    @cached_property
    def cost_model(self) -> CostModel:
        from scipy.optimize import nnls

        if not self.clocked:
            return _DEFAULT_MODEL
        design, took = self._design[self._clocked], self._took_us[self._clocked]
        usual = np.array(_DEFAULT_MODEL)
        weight, scale = 1 / np.sqrt(design @ usual), design.mean(axis=0).clip(1e-9)
        fitted = usual
        if len(took) >= 2 * len(usual):
            # Where every visit had as many pairs, their cost and the visit's look alike. The usual split decides.
            pull, prior = _PRIOR_WEIGHT * weight.mean(), usual * scale * took.sum() / (design @ usual).sum()
            matrix = np.vstack([design * weight[:, None] / scale, pull * np.eye(len(usual))])
            fitted = nnls(matrix, np.concatenate([took * weight, pull * prior]))[0] / scale
        return CostModel(*(fitted * took.sum() / (design @ fitted).sum()).tolist())

    def held_us(self) -> Floats:
        """Each row's part of its visit's time. A card's first visit has no start, so it is estimated."""
        took = np.where(self._clocked, self._took_us, self._design @ np.array(self.cost_model))
        return np.asarray(took / np.bincount(self._visit).clip(1))[self._visit]


def record_round(store: Store, revision_id: str, run: str) -> None:
    """Say that `run` is paid from a budget, and is about to time again after a pause."""
    record = {"format": _ROUND_FORMAT, "version": 1, "run": run, "started_ms": time.time_ns() // 10**6}
    write_json(store.folder(revision_id) / f"_round-{digest(record)}.json", record)


def recorded_rounds(store: Store, revision_id: str) -> dict[int, str]:
    """The run of each round, by its start."""
    records = (read_json(path, _ROUND_FORMAT, 1) for path in store.folder(revision_id).glob("_round-*.json"))
    return {record["started_ms"]: record["run"] for record in records}


def _guess_us(problems: Sequence[Problem], device: DeviceInfo) -> Floats:
    """A good kernel's time by rule of thumb: the rates are what our own reach on an H100 and on a CPU core."""
    units = device.cu_count or _USUAL_CUS
    launch, flops, traffic = (2, 2e4, 5e3) if device.arch in CPU_ARCHES else (6, 2.5e6 * units, 1.2e4 * units)
    sizes = np.array([[_number(p, "flops"), _number(p, "bytes")] for p in problems]).reshape(-1, 2)
    return np.asarray(launch + sizes[:, 0] / flops + sizes[:, 1] / traffic)


def _number(problem: Problem, name: str) -> float:
    value = problem.variables.get(name, 0)
    return 0.0 if isinstance(value, str) else min(abs(float(value)), 1e30)


def _regress(inputs: Floats, values: Floats, usual: float, asked: Floats) -> Floats:
    """Positive `values` at `asked`, fitted in logarithms and then corrected so that sums come out right."""
    from sklearn.ensemble import ExtraTreesRegressor

    if len(values) < 4:
        return np.full(len(asked), values.mean() if len(values) else usual)
    some = slice(None, None, len(values) // _MOST_EXAMPLES + 1)
    trees = ExtraTreesRegressor(_TREES, min_samples_leaf=2, max_features=0.5, random_state=0)
    trees.fit(inputs[some], np.log(values[some]))
    predicted: Floats = np.exp(trees.predict(asked)) * np.mean(values / np.exp(trees.predict(inputs)))
    return predicted


@dataclass(frozen=True, eq=False)
class Forecast:
    """For each problem, its best time and the launches of an average pair, as far as `timed` problems tell."""

    best_us: Floats
    pair_us: Floats
    timed: int


def forecast(rows: pa.Table, problems: Sequence[Problem], device: DeviceInfo) -> Forecast:
    if not problems:
        return Forecast(np.empty(0), np.empty(0), 0)
    rows = rows.filter(pc.is_valid(rows["time_us"]))
    keys, owner = numbered(rows["problem"])
    present, owner = np.unique(owner, return_inverse=True)
    # The store's rows come in no set order, and the last bit of a sum can change the trees' splits. So the
    # problems go by key, and each sum runs from its least term.
    timed_keys, rank = np.unique(np.array(keys, dtype=object)[present], return_inverse=True)
    owner = rank[owner]
    given = {problem.key: problem for problem in problems}
    derive = problems[0].derive  # which gives `flops`, where the operation has it
    timed = [given.get(key) or replace(problem_from_key(key), derive=derive) for key in timed_keys]
    best, candidates = np.full(len(timed), np.inf), np.zeros(len(timed))
    np.minimum.at(best, owner, rows["time_us"].to_numpy())
    np.maximum.at(candidates, owner, rows["candidates"].to_numpy())
    counts = np.bincount(owner, minlength=len(timed))
    launches = launch_us(rows)
    rising = np.argsort(launches)
    ratio = np.bincount(owner[rising], launches[rising], len(timed)) / counts.clip(1) / best

    everything = [*timed, *problems]
    guess = _guess_us(everything, device)
    names = sorted({name for problem in everything for name in problem.variables})
    inputs = np.log1p(
        [[g, *(_number(p, name) for name in names)] for g, p in zip(guess, everything, strict=True)]
    )
    if "flops" not in names:  # the product of the sizes stands in for the work
        inputs = np.column_stack([inputs, inputs.sum(axis=1)])
    known, asked = inputs[: len(timed)], inputs[len(timed) :]
    best_us = guess[len(timed) :] * _regress(known, best / guess[: len(timed)], 1.0, asked)
    # Where only contenders were timed, the pairs cost more than the average.
    wide = counts >= 0.6 * candidates
    pair_ratio = _regress(known[wide], ratio[wide], _USUAL_PAIR_RATIO, asked)
    place = {problem.key: i for i, problem in enumerate(timed)}
    for number, problem in enumerate(problems):
        if (i := place.get(problem.key)) is not None:
            best_us[number] = best[i]
            pair_ratio[number] = ratio[i] if wide[i] else pair_ratio[number]
    return Forecast(best_us, best_us * pair_ratio, len(timed))
