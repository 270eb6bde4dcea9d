"""The training examples of the trees: the timings, smoothed by a teacher, and the teacher's neighbours."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from kernelrank.core.expr.expressions import Expr
from kernelrank.core.expr.program import Floats
from kernelrank.core.progress import Progress
from kernelrank.training.data.dataset import Dataset, Mask, Singles
from kernelrank.training.ranker import parallel
from kernelrank.training.ranker.leaders import leading
from kernelrank.training.ranker.network import LEADERS, NARROW, Batch, Network, Scaling, log_speed
from kernelrank.training.ranker.roofline import efficiency

# Gives each row's log speed, up to a constant for each case.
Predictor = Callable[[Dataset], Floats]

_SCALING_ROWS = 50_000


class Networks:
    """Several networks, averaged. BLAS gets one thread, so that the number of cores changes no result."""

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

    def _inputs(self, data: Dataset) -> Singles:
        return self._scaling(data.matrix(self._features))

    def learn(self, data: Dataset, steps: int, batch: Batch = LEADERS) -> None:
        inputs, level, wanted = parallel.by_chunk(self._inputs, data), efficiency(data, self._named), True

        def tick() -> bool:
            bar.advance()
            return wanted

        try:
            total = len(self._networks) * steps
            with threadpool_limits(1, "blas"), Progress("training the teacher", total, "steps") as bar:
                parallel.each(lambda one: one.learn(data, inputs, level, steps, tick, batch), self._networks)
        finally:
            wanted = False  # after Ctrl-C the threads would otherwise run to their end

    def __call__(self, data: Dataset) -> Floats:
        def predict(part: Dataset) -> Floats:
            inputs = self._inputs(part)
            return np.average([network.predict(inputs, part.instance) for network in self._networks], axis=0)

        with threadpool_limits(1, "blas"):
            return parallel.by_chunk(predict, data)


def labelled(data: Dataset, teacher: Predictor) -> Dataset:
    """`data` with the teacher's times. A failure stays one."""
    return replace(data, time_us=np.where(np.isinf(data.time_us), np.inf, np.exp(-teacher(data))))


def smoothed(data: Dataset, teacher: Predictor, trust: float) -> Dataset:
    """`data`, moved towards the teacher's prediction by the share `trust`."""
    return labelled(data, lambda rows: trust * teacher(rows) + (1 - trust) * log_speed(rows))


def rows_to_label(nearby: Dataset, scores: Floats, fewest: int, random: np.random.Generator) -> Mask:
    """The rows that `scores` put first, those that won on the neighbour's parent, and a few at random."""
    leaders = max(fewest, int(np.sqrt(nearby.sizes.mean())))
    sampled = random.random(len(scores)) * nearby.sizes[nearby.case] < leaders / 4
    is_best = np.isin(np.arange(len(scores)), nearby.picks(nearby.speed), kind="table")
    return sampled | leading(nearby, scores, leaders) | is_best
