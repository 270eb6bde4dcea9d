"""Which configs to time on a new problem, from the timings of earlier ones. It knows nothing of devices."""

import math
import os
import threading
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr
from threadpoolctl import ThreadpoolController

from kernelrank.core.expr.program import Floats, Indices
from kernelrank.core.records.catalog import Catalog
from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.records.problem import Problem
from kernelrank.tuner.inputs import Features
from kernelrank.tuner.process import Belief, Inputs, Kind, Process

_MOST_ROWS = 500  # that the cost model is conditioned on. Its time grows with their cube
_MOST_PROBLEMS = 4096  # the latest, among which the nearest are sought
_MOST_CANDIDATES = 768  # whose covariance is kept. Of more, the most promising and a random share are taken
# The following were chosen on the decode and MoE tables of benchmarks/autotune_replay.py.
# How many configs are timed on the first problem, and on late ones: at least, and at most.
_FIRST_LEAST, _FIRST_MOST, _LATE_LEAST, _LATE_MOST = 16, 48, 3, 10
_WORTH_TIMING = 0.002  # the expected gain, as a share of the time
_KNEE = 0.25  # in log time. Configs further behind the best than this are all just slow
_FAILURE_GAP = 1.5  # how far behind a config counts where it failed on an earlier problem
_CAUTION = 1.3  # widens the predicted spread, since real errors have heavier tails than a normal distribution
_EAGER_STEPS, _LATER_INTERVAL = 48, 3

_limiting = threading.Lock()  # the limit is the whole process's, so two threads must not restore it crosswise
os.register_at_fork(
    before=_limiting.acquire, after_in_parent=_limiting.release, after_in_child=_limiting.release
)


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController()


@contextmanager
def _one_thread() -> Iterator[None]:
    """BLAS's threads would slow these small matrices, and then spin while a function on the CPU is being timed."""
    with _limiting, _libraries().limit(limits=1, user_api="blas"):
        yield


def _losses(times_us: Floats) -> Floats:
    """What the cost model predicts: 0 for the fastest of one problem's configs. A failure has an infinite time."""
    ran = np.isfinite(times_us)
    gaps = np.full(len(times_us), _FAILURE_GAP)
    gaps[ran] = np.log(times_us[ran] / times_us.min())
    return np.asarray(np.log1p(gaps / _KNEE))


class _Timed(NamedTuple):
    problem: Problem
    rows: Mapping[int, tuple[float, float]]


class Learner:
    """Configs are numbered as in the catalog."""

    def __init__(self, catalog: Catalog, device: DeviceInfo) -> None:
        self._catalog, self._device = catalog, device
        self._timed: dict[str, _Timed] = {}
        self._process, self._searches = Process(), 0
        self._features: Features | None = None
        self._features_for: object = None
        self._places: dict[str, Floats] = {}

    def add(self, problem: Problem, rows: Mapping[int, tuple[float, float]]) -> None:
        """Each config's time, which is infinite if it failed or was wrong, and the size of its grid, or NaN."""
        self._timed[problem.key] = _Timed(problem, rows)
        if len(self._timed) > _MOST_PROBLEMS:
            self._places.pop(oldest := next(iter(self._timed)), None)
            del self._timed[oldest]

    def search(self, problem: Problem, candidates: Indices, blocks: Floats) -> "Search":
        """`blocks` is the size of each candidate's grid, or NaN."""
        with _one_thread():
            features = self._current_features(problem, bool(np.isfinite(blocks).any()))
            near = self._nearest(problem, features)
            configs = np.array([config for timed in near for config in timed.rows], np.intp)
            times, grids = np.reshape([row for timed in near for row in timed.rows.values()], (-1, 2)).T
            owner = np.repeat(np.arange(len(near)), [len(timed.rows) for timed in near])
            losses = np.concatenate([[], *(_losses(times[owner == i]) for i in range(len(near)))])
            kept = self._shortened(candidates, configs[np.argsort(losses)])
            owner = np.concatenate([owner, np.full(len(kept), len(near))]).astype(np.intp)
            values = features.of_pairs(
                [*(timed.problem for timed in near), problem],
                owner,
                np.concatenate([configs, candidates[kept]]),
                np.concatenate([grids, blocks[kept]]),
            )
            values -= values.mean(axis=0)
            known, asked = (
                Inputs(values[s], owner[s]) for s in (slice(len(losses)), slice(len(losses), None))
            )
            self._searches += 1
            learn = self._searches <= _EAGER_STEPS or self._searches % _LATER_INTERVAL == 0
            belief = self._process.predict(known, losses, asked, learn)
        least = max(_LATE_LEAST, round(_FIRST_LEAST / (1 + len(self._timed)) ** 0.5))
        # Noisy readings keep every config worth a try. The limit then decides, so it follows the number of configs.
        late = min(max(_LATE_LEAST + 2, 1.25 * math.sqrt(len(candidates))), _LATE_MOST)
        most = round(max(late, min(_FIRST_MOST, len(candidates)) / (1 + len(self._timed)) ** 0.4))
        return Search(candidates[kept], features.settings[candidates[kept]], belief, least, most)

    def _shortened(self, candidates: Indices, best_first: Indices) -> Indices:
        """Places in `candidates`."""
        if len(candidates) <= _MOST_CANDIDATES:
            return np.arange(len(candidates))
        order = np.random.default_rng(self._searches).permutation(len(candidates))
        known = np.isin(candidates[order], best_first[: _MOST_CANDIDATES // 2])
        return np.sort(order[np.argsort(~known, kind="stable")][:_MOST_CANDIDATES])

    def _current_features(self, problem: Problem, grids: bool) -> Features:
        """They are made again whenever the problems have doubled, or a new one has other kinds of field."""
        kinds = {name: value if isinstance(value, str) else 0 for name, value in problem.fields.items()}
        purpose = len(self._timed).bit_length(), grids, kinds
        if self._features is None or purpose != self._features_for:
            problems = [problem, *(timed.problem for timed in self._timed.values())]
            self._features, self._features_for = (
                Features(self._catalog, problems, self._device, grids),
                purpose,
            )
            self._process.use(self._features.names, self._features.kinds)
            self._places.clear()
        return self._features

    def _nearest(self, problem: Problem, features: Features) -> list[_Timed]:
        new = {key: timed.problem for key, timed in self._timed.items() if key not in self._places}
        *places, here = features.of_problems([*new.values(), problem])
        self._places |= zip(new, places, strict=True)
        if not self._timed:
            return []
        scales = self._process.scales[1, np.equal(features.kinds, Kind.PROBLEM)]
        distances = (((np.array([self._places[key] for key in self._timed]) - here) * scales) ** 2).sum(
            axis=1
        )
        every, near, room = list(self._timed.values()), [], _MOST_ROWS
        for timed in (every[i] for i in np.argsort(distances, kind="stable")):
            rows = dict(sorted(timed.rows.items(), key=lambda row: row[1][0])[: min(room, _FIRST_MOST)])
            near.append(_Timed(timed.problem, rows))
            if (room := room - len(rows)) < 2:
                break
        return near


class Search:
    """The choice of configs on one problem, by their expected improvement on the fastest so far."""

    def __init__(self, candidates: Indices, settings: Floats, belief: Belief, least: int, most: int) -> None:
        self._candidates, self._settings, self._belief = candidates, settings, belief
        self._least, self._most = least, most
        self._place = {config: place for place, config in enumerate(candidates.tolist())}

    def _given(self, times_us: Mapping[int, float]) -> tuple[Belief, list[int]]:
        """The belief after these times, and the places of the configs that ran. A failure says nothing of speed."""
        times = {
            self._place[c]: time for c, time in times_us.items() if c in self._place and math.isfinite(time)
        }
        if not times:
            return self._belief, []
        return self._belief.given(np.array(list(times)), _losses(np.array(list(times.values())))), list(times)

    def ranking(self) -> list[int]:
        """Every candidate, the most promising first."""
        return list(self._candidates[np.argsort(self._belief.mean, kind="stable")].tolist())

    def next(self, times_us: Mapping[int, float]) -> list[int]:
        """The configs to time now, given those so far, or none to stop. They come in batches to compile together."""
        ran = sum(map(math.isfinite, times_us.values()))
        wanted = min(max(self._least - ran, len(times_us) // 4, 1), self._most - ran)
        chosen: list[int] = []
        with _one_thread():
            belief, seen = self._given(times_us)
            failed = [self._place[c] for c, time in times_us.items() if c in self._place and math.isinf(time)]
            while len(chosen) < wanted and len(seen) + len(failed) < len(self._candidates):
                gains = _gains(belief, seen)
                gains[seen + failed] = -np.inf
                best = int(gains.argmax())
                if ran + len(chosen) >= self._least and gains[best] * _KNEE < _WORTH_TIMING:
                    break
                chosen.append(int(self._candidates[best]))
                seen.append(best)
                if len(chosen) < wanted:  # the next is chosen as if this one had come out as predicted
                    belief = belief.given(np.array([best]), belief.mean[[best]])
        return chosen

    def contrast(self, times_us: Mapping[int, float], proven: Container[int]) -> int | None:
        """The config least like those that ran, to check their result against. None if they span every knob.

        Fast configs are alike, and so may all be wrong alike, as when their tiles all drop a remainder. One of
        the `proven` is preferred: it is known to compile.
        """
        ran = [self._place[c] for c, time in times_us.items() if math.isfinite(time) and c in self._place]
        if not ran:
            return None
        low, high = self._settings[ran].min(axis=0), self._settings[ran].max(axis=0)
        outside = np.maximum(low - self._settings, self._settings - high).clip(0)
        outside[[self._place[config] for config in times_us if config in self._place]] = 0
        distance, ready = outside.sum(axis=1), np.array([config in proven for config in self._place])
        unshared = (outside[:, low == high] > 0).sum(axis=1)
        best = np.lexsort((distance, ready & (distance > 0), unshared))[-1]
        return int(self._candidates[best]) if distance[best] else None


def _gains(belief: Belief, seen: list[int]) -> Floats:
    if not seen:
        return np.asarray(-belief.mean)
    leader = seen[int(belief.mean[seen].argmin())]
    covariance = belief.covariance
    spread = _CAUTION * np.sqrt(
        (covariance.diagonal() + covariance[leader, leader] - 2 * covariance[leader]).clip(1e-12)
    )
    z = (belief.mean[leader] - belief.mean) / spread
    return np.asarray(spread * (z * ndtr(z) + np.exp(-z * z / 2) / math.sqrt(2 * math.pi)))
