"""Fits the small form's screen: a network from a problem's features to a score for every instance."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from kernelrank.core.expr.program import Floats
from kernelrank.core.progress import Progress
from kernelrank.models.export.small import MOST_ACTIVATION, Screen
from kernelrank.training.data.dataset import Dataset, Singles
from kernelrank.training.ranker.optimizers import Adam, Soap

_WIDTHS = (48, 24)
_BATCH = 256
_RATE, _DECAY = 0.01, 0.02
_SOFTNESS = 0.04  # an instance that is this much slower is e times less wanted
_USUAL_WEIGHT, _MOST_WEIGHT = 12, 999  # so that most are two digits, and no sum passes 31 bits


def _forward(layers: Sequence[Singles], inputs: Singles) -> list[Singles]:
    """Each layer's inputs, and then the scores. A layer's last row is its bias."""
    values = [inputs]
    for layer in layers:
        sums = values[-1] @ layer[:-1] + layer[-1]
        values.append(sums if layer is layers[-1] else np.maximum(sums, 0))
    return values


def _learn(data: Dataset, inputs: Singles, random: np.random.Generator) -> list[Singles]:
    """By the cross-entropy of each problem's candidates, to shares that fall quickly with their time."""
    count, steps = len(data.catalog.labels), min(4000, 300 + len(data) // 10)
    sizes = pairwise([inputs.shape[1], *_WIDTHS, count])
    layers = [
        np.vstack([random.normal(0, a**-0.5, (a, b)), np.zeros(b)]).astype(np.float32) for a, b in sizes
    ]
    optimizers = [*map(Soap, layers[:-1]), Adam(layers[-1])]
    shares = data.speed ** (1 / _SOFTNESS)
    shares = (shares / np.bincount(data.case, shares)[data.case]).astype(np.float32)
    with Progress("training the screen", steps, "steps") as bar:
        for step in range(steps):
            cases = random.integers(len(data), size=_BATCH)
            own = data.sizes[cases]
            starts, case = np.cumsum(own) - own, np.repeat(np.arange(_BATCH), own)
            rows = np.arange(len(case)) + (data.starts[cases] - starts)[case]
            cells = case * count + data.instance[rows]
            *values, scores = _forward(layers, inputs[cases])
            offered = scores.ravel()[cells]
            odds = np.exp(np.maximum(offered - np.maximum.reduceat(offered, starts)[case], -30))
            error = np.zeros_like(scores)
            error.ravel()[cells] = odds / np.add.reduceat(odds, starts)[case] - np.maximum(
                shares[rows], 1e-13
            )
            error /= _BATCH
            rate = np.float32(_RATE * min(1, (step + 1) / 50, 1.5 * (1 - step / steps)))
            for layer, optimizer, below in reversed(list(zip(layers, optimizers, values, strict=True))):
                gradient = np.vstack([below.T @ error, error.sum(axis=0)], dtype=np.float32)
                error = (error @ layer[:-1].T) * (below > 0)
                layer -= rate * (optimizer.step(gradient) + np.float32(_DECAY) * layer)
            bar.advance()
    return layers


def fit_screen(data: Dataset, cuts: Sequence[Floats], ranks: Singles, unit: float, seed: int) -> Screen:
    """`ranks` has a row for each case. A score of `unit` more means e times the odds of being the best."""
    mean, spread = ranks.mean(axis=0), np.maximum(ranks.std(axis=0), 0.5)
    layers = _learn(data, (ranks - mean) / spread, np.random.default_rng([seed, 2]))
    layers[0][:-1] /= spread[:, None]
    layers[0][-1] -= mean @ layers[0][:-1]

    whole, shifts, scale = [], [], 1.0  # `scale` takes a layer's inputs from their real values to whole ones
    for layer, outputs in zip(layers, _forward(layers, ranks[:5000])[1:], strict=True):
        factor = _USUAL_WEIGHT / max(float(np.median(np.abs(layer[:-1]))), 1e-9)
        factor = min(factor, _MOST_WEIGHT / max(float(np.abs(layer[:-1]).max()), 1e-9))
        wanted = unit if layer is layers[-1] else MOST_ACTIVATION / 2 / max(float(outputs.max()), 1)
        shift = int(np.clip(np.floor(np.log2(factor * scale / wanted)), 0, 30))
        factor = min(factor, wanted * 2**shift / scale)
        weights, biases = layer[:-1].T * factor, np.clip(layer[-1] * factor * scale, -1e9, 1e9)
        whole.append(np.rint(np.column_stack([weights, biases])).astype(np.int64))
        shifts.append(shift)
        scale *= factor / 2**shift
    return Screen(cuts, whole, shifts)
