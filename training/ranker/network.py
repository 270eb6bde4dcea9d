"""A small neural network that predicts how far each instance is behind its problem's best.

Kernel time is smooth in the cross features, and a network learns that from fewer problems than trees do.
hipDNN loads only trees, so the network never leaves training: it is the trees' teacher.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csc_array

from kernelrank.core.expr.program import Floats, Indices
from kernelrank.training.data.dataset import Dataset, Singles
from kernelrank.training.ranker.leaders import best_first
from kernelrank.training.ranker.optimizers import Adam, Soap

# Chosen by held-out regret on the tables in benchmarks/data.
NARROW = 64
_LEARNING_RATE = 0.01
_WARM_UP_STEPS = 100
_WEIGHT_DECAY = 0.05
_TEMPERATURE = 0.04  # in log time: instances this close share the credit for winning
_HUBER_WIDTH = 0.05
_WINNER_WEIGHT, _GAP_WEIGHT, _LEVEL_WEIGHT = 0.5, 2, 0.3
_HALF = np.float32(0.5)

SLOWEST = 0.05  # a failure, or anything slower, counts as this share of the best speed


class Batch(NamedTuple):
    """A step learns from `rows` rows of each of `cases`. The more `bias`, the more of them are near the best."""

    cases: int
    rows: int
    bias: float


# Only the leaders' order decides regret. But where problems are few, the slower rows are worth learning from too.
LEADERS, BROAD = Batch(24, 16, 3), Batch(16, 32, 1.5)


def log_speed(data: Dataset) -> Floats:
    return np.log(np.maximum(data.speed, SLOWEST))


class Scaling:
    """Logarithms, then zero mean and unit variance: products of features become sums."""

    def __init__(self, sample: Singles) -> None:
        self._floor = sample.min(axis=0)
        self._offset = np.where(self._floor > 0, 0, 1 - self._floor).astype(np.float32)
        self._floor = np.where(self._floor > 0, self._floor / 4, self._floor)
        logs = np.log(sample + self._offset)
        self._mean, spread = logs.mean(axis=0), logs.std(axis=0)
        self._scale = np.where(spread > 1e-4, 1 / np.maximum(spread, 1e-4), 0).astype(np.float32)

    def __call__(self, matrix: Singles) -> Singles:
        """Overwrites `matrix`."""
        result: Singles = np.maximum(matrix, self._floor, out=matrix)
        result += self._offset
        np.log(np.maximum(result, np.float32(1e-30), out=result), out=result)
        result -= self._mean
        result *= self._scale
        np.clip(result, -6, 6, out=result)
        return result


def _softmax(values: Singles, present: NDArray[np.bool_]) -> Singles:
    values = np.where(present, values, -np.inf)
    # The floor keeps denormal numbers, which are slow, out of the gradients.
    shares: Singles = np.exp(np.maximum(values - values.max(axis=1, keepdims=True), -30)) * present
    shares /= shares.sum(axis=1, keepdims=True)
    return shares


def _loss_gradient(scores: Singles, target: Singles, level: Singles, present: NDArray[np.bool_]) -> Singles:
    """Cross-entropy on who wins, and robust regressions on the gaps and on the level, led by the leaders.

    The level changes no order. Learning it shows the network what makes a whole problem slow. NaN leaves it out.
    """
    leading = np.where(present, scores, -np.inf).max(axis=1, keepdims=True)
    weight = _softmax(2 * np.maximum(target, scores - leading), present)
    error = scores - target
    shift = (error * weight).sum(axis=1, keepdims=True)
    of_gaps = weight * np.clip((error - shift) / _HUBER_WIDTH, -1, 1)
    of_gaps -= weight * of_gaps.sum(axis=1, keepdims=True)
    of_level = weight * np.clip(np.nan_to_num(shift - level[:, None]) / (2 * _HUBER_WIDTH), -1, 1)
    cross_entropy = _softmax(scores / _TEMPERATURE, present) - _softmax(target / _TEMPERATURE, present)
    gradient: Singles = _WINNER_WEIGHT * cross_entropy + _GAP_WEIGHT * of_gaps + _LEVEL_WEIGHT * of_level
    return gradient


class Network:
    """SiLU layers. Each instance also has a learned offset to the first, for what its knobs do not say."""

    def __init__(self, inputs: int, instances: int, seed: list[int], width: int = NARROW) -> None:
        self._random, self._trained = np.random.default_rng(seed), False
        self._rate = _LEARNING_RATE * math.sqrt(NARROW / width)
        sizes = list(pairwise([inputs, width, width, NARROW, 1]))
        self._weights = [
            (self._random.normal(size=(a, b)) * math.sqrt((1.5 if b > 1 else 0.05) / a)).astype(np.float32)
            for a, b in sizes
        ]
        self._biases = [np.zeros(b, np.float32) for _, b in sizes]
        # In a huge catalog each instance is seen too rarely to learn one.
        self._offsets = np.zeros((instances if instances <= 1024 else 1, width), np.float32)

    def _forward(self, inputs: Singles, instance: Indices) -> tuple[Singles, list[tuple[Singles, Singles]]]:
        """SiLU of x is h (1 + tanh h) where h is x / 2. Halving the weights is cheaper than halving the values."""
        layers = []
        values: Singles = inputs @ (self._weights[0] * _HALF)
        values += ((self._offsets + self._biases[0]) / 2)[instance % len(self._offsets)]
        for weights, bias in zip(self._weights[1:], self._biases[1:], strict=True):
            gate = np.tanh(values)
            gate += 1
            values *= gate
            layers.append((values, gate))
            values = values @ (weights * _HALF)
            values += bias / 2
        return values[:, 0] / _HALF, layers

    def predict(self, inputs: Singles, instance: Indices) -> Floats:
        parts = [slice(start, start + 1024) for start in range(0, len(inputs), 1024)]
        return np.concatenate([self._forward(inputs[p], instance[p])[0] for p in parts], dtype=np.float64)

    def _gradients(
        self, inputs: Singles, instance: Indices, target: Singles, level: Singles, present: NDArray[np.bool_]
    ) -> list[Singles]:
        scores, layers = self._forward(inputs, instance)
        back: Singles = _loss_gradient(scores.reshape(target.shape), target, level, present).reshape(-1, 1)
        back /= len(target)
        of_weights, of_biases, ones = list[Singles](), list[Singles](), np.ones(len(back), np.float32)
        for weights, (values, gate) in zip(self._weights[:0:-1], reversed(layers), strict=True):
            of_weights.insert(0, values.T @ back)
            of_biases.insert(0, ones @ back)
            back = back @ (weights.T * _HALF) if weights.shape[1] > 1 else back * (weights.T * _HALF)
            values *= 2 - gate
            values += gate
            back *= values
        owners = csc_array(
            (ones, instance % len(self._offsets), np.arange(len(back) + 1)),
            shape=(len(self._offsets), len(back)),
        )
        return [inputs.T @ back, *of_weights, ones @ back, *of_biases, owners @ back]

    def learn(
        self,
        data: Dataset,
        inputs: Singles,
        efficiency: Floats,
        steps: int,
        tick: Callable[[], bool],
        size: Batch = LEADERS,
    ) -> None:
        """The rate falls to zero over the `steps`. `inputs` has a row for each row of `data`.

        `tick` is called after each step, and says whether to go on. A second call refines, at half the rate.
        """
        target, level = log_speed(data).astype(np.float32), np.log(efficiency).astype(np.float32)
        parameters = [*self._weights, *self._biases, self._offsets]
        optimizers = [Soap(p) if i < len(self._weights) - 1 else Adam(p) for i, p in enumerate(parameters)]
        places = np.arange(min(size.rows, int(data.sizes.max())))
        present, step = places < data.sizes[:, None], 0
        draws = max(2, int(data.sizes.mean()) // 60)  # passes for each draw of rows, which sorts them all
        peak, self._trained = self._rate / (2 if self._trained else 1), True
        while step < steps:
            noise = np.log(self._random.standard_exponential(len(target), np.float32) + np.float32(1e-20))
            order = best_first(data, size.bias * target - 0.5 * noise)
            drawn = order[data.starts[:, None] + places * present]
            cases = np.concatenate([self._random.permutation(len(data)) for _ in range(draws)])
            for batch in np.array_split(cases, max(1, len(cases) // size.cases))[: steps - step]:
                rows = drawn[batch]
                flat = rows.ravel()
                gradients = self._gradients(
                    inputs[flat], data.instance[flat], target[rows], level[batch], present[batch]
                )
                step += 1
                rate = peak * min(step / min(_WARM_UP_STEPS, steps / 5), 1.002 - step / steps)
                for parameter, gradient, optimizer in zip(parameters, gradients, optimizers, strict=True):
                    change = optimizer.step(gradient)
                    change *= rate
                    parameter *= 1 - rate * _WEIGHT_DECAY
                    parameter -= change
                if not tick():
                    return
