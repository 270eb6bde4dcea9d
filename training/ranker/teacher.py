"""The training examples of the trees: the timings, smoothed by a teacher, and the teacher's neighbours."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

import numpy as np
from threadpoolctl import threadpool_limits

from kernelrank.core.expr.expressions import Expr
from kernelrank.core.expr.program import Floats
from kernelrank.core.progress import Progress
from kernelrank.training.data.dataset import Dataset, Mask
from kernelrank.training.ranker.boosting import cores
from kernelrank.training.ranker.network import LEADERS, NARROW, Batch, Network, Scaling, log_speed
from kernelrank.training.ranker.roofline import efficiency

Item = TypeVar("Item")
Result = TypeVar("Result")

# Gives each row's log speed, up to a constant for each case.
Predictor = Callable[[Dataset], Floats]

_CHUNK_ROWS = 100_000
_SCALING_ROWS = 50_000
_LEADERS = 14


def _in_parallel(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Each item on one thread, BLAS included, so that the number of cores changes no result."""
    with threadpool_limits(1, "blas"):
        pool = ThreadPoolExecutor(cores())
        try:
            return list(pool.map(work, items))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


class Networks:
    """Several networks, averaged."""

    def __init__(
        self, data: Dataset, features: Mapping[str, Expr], count: int, seed: int, width: int = NARROW
    ) -> None:
        self._named, self._features = features, list(features.values())
        sample = data.rows(
            np.random.default_rng(seed).random(len(data.case)) * len(data.case) < _SCALING_ROWS
        )
        self._scaling = Scaling(sample.matrix(self._features))
        self._networks = [
            Network(len(features), len(data.catalog.instances), [seed, i], width) for i in range(count)
        ]

    def learn(self, data: Dataset, steps: int, batch: Batch = LEADERS) -> None:
        inputs, wanted = self._scaling(data.matrix(self._features)), True
        level = efficiency(data, self._named)

        def tick() -> bool:
            bar.advance()
            return wanted

        try:
            with Progress("training the teacher", len(self._networks) * steps, "steps") as bar:
                _in_parallel(
                    lambda network: network.learn(data, inputs, level, steps, tick, batch), self._networks
                )
        finally:
            wanted = False  # after Ctrl-C the threads would otherwise run to their end

    def __call__(self, data: Dataset) -> Floats:
        def predict(part: Dataset) -> Floats:
            inputs = self._scaling(part.matrix(self._features))
            return np.average([network.predict(inputs, part.instance) for network in self._networks], axis=0)

        return np.concatenate(_in_parallel(predict, data.chunks(_CHUNK_ROWS)))


def labelled(data: Dataset, teacher: Predictor) -> Dataset:
    """`data` with the teacher's times. A failure stays one."""
    return replace(data, time_us=np.where(np.isinf(data.time_us), np.inf, np.exp(-teacher(data))))


def smoothed(data: Dataset, teacher: Predictor, trust: float) -> Dataset:
    """`data`, moved towards the teacher's prediction by the share `trust`."""
    return labelled(data, lambda rows: trust * teacher(rows) + (1 - trust) * log_speed(rows))


def rows_to_label(nearby: Dataset, scores: Floats, random: np.random.Generator) -> Mask:
    """The rows that `scores` put first, those that won on the neighbour's parent, and a few at random."""
    leaders = max(_LEADERS, int(np.sqrt(nearby.sizes.mean())))
    sampled = random.random(len(scores)) * nearby.sizes[nearby.case] < leaders / 4
    is_best = np.isin(np.arange(len(scores)), nearby.picks(nearby.speed), kind="table")
    return sampled | (nearby.places(scores) < leaders) | is_best
