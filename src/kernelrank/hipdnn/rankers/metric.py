"""A model's trees as hipDNN's two metrics want them: ln(TFLOPS), highest first, or ln(ms), lowest first."""

import math
from dataclasses import replace

import numpy as np

from kernelrank.core.expr.infix import parse
from kernelrank.core.records.trees import Ensemble, concatenate
from kernelrank.models.model import Model

# Trees cannot subtract, so two of them hold ln(flops) as a table: one by whole powers of two, and one by the rest.
_CLOCK = {
    "log2(flops)": (parse("value_or_default(log2(flops), 0)"), np.arange(65.0)),
    "fraction of log2(flops)": (parse("value_or_default(log2(flops) % 1, 0)"), np.arange(129) / 128),
}
CLOCK_TREES = len(_CLOCK)
CLOCK_TERMS = 22  # at most, once translated


def _table(
    column: int, edges: np.typing.NDArray[np.float64], values: np.typing.NDArray[np.float64]
) -> Ensemble:
    """A balanced tree that gives `values[i]` from `edges[i]` up to the next. Their number is a power of two."""
    splits = np.arange(len(values) - 1, dtype=np.int32)
    level = np.log2(splits + 1).astype(int)
    middle = (2 * (splits + 1 - 2**level) + 1) * (len(values) >> (level + 1))
    none = np.full(len(values), -1, dtype=np.int32)
    return Ensemble(
        np.zeros(1, np.int32),
        np.append(np.full_like(splits, column), none),
        np.append(np.nextafter(edges[middle], -np.inf), values),
        np.append(2 * splits + 1, none),
        np.append(2 * splits + 2, none),
    )


def per_millisecond(model: Model) -> Model:
    """From a model of ln(TFLOPS), one of -ln(ms), within 0.3%. All of a problem's kernels move alike."""
    (_, powers), (_, parts) = _CLOCK.values()
    steps = (powers[:-1] - math.log2(1e9), (parts[:-1] + parts[1:]) / 2)
    tables = [
        _table(len(model.features) + i, edges, -math.log(2) * step)
        for i, (edges, step) in enumerate(zip((powers, parts), steps, strict=True))
    ]
    features = {**model.features, **{f"{name} (time)": expr for name, (expr, _) in _CLOCK.items()}}
    return replace(model, features=features, trees=concatenate([model.trees, *tables]))
