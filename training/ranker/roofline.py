"""A roofline fitted to the best times, which gives features their unit of time on any device."""

import numpy as np
from scipy.optimize import nnls

from kernelrank.core.expr.program import Floats
from kernelrank.features.generate import Roofline
from kernelrank.training.data.dataset import Dataset

_LARGEST = 10**14  # expressions allow literals below 1e15


def fit_roofline(data: Dataset) -> Roofline | None:
    """None where the operation has no count of FLOPs and bytes."""
    terms = np.stack([np.ones(len(data)), data.variable("flops"), data.variable("bytes")], axis=1)
    if not (terms > 0).all():
        return None
    relative = terms / data.best_us[:, None]
    scale = relative.mean(axis=0)
    launch_us, *costs_us = nnls(relative / scale, np.ones(len(data)))[0] / scale
    # Three digits: the last bits of a solver differ between machines.
    launch_ns, flops, traffic = (
        int(np.clip(float(f"{value:.3g}"), 1, _LARGEST))
        for value in (launch_us * 1000, *(1 / max(cost, 1 / _LARGEST) for cost in costs_us))
    )
    return Roofline(launch_ns, flops, traffic)


def efficiency(data: Dataset) -> Floats:
    """Each case's roofline time over its best time, or NaN where there is no roofline."""
    if (line := fit_roofline(data)) is None:
        return np.full(len(data), np.nan)
    work_us = data.variable("flops") / line.flops_per_us + data.variable("bytes") / line.bytes_per_us
    return (line.launch_ns / 1000 + work_us) / data.best_us
