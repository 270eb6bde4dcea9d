"""A roofline fitted to the best times, which gives features their unit of time on any device."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.optimize import nnls

from kernelrank.core.expr.expressions import Expr
from kernelrank.core.expr.program import Floats
from kernelrank.features.generate import Roofline
from kernelrank.features.launch import product
from kernelrank.ops import tiling
from kernelrank.training.data.dataset import Dataset

_LARGEST = 10**14  # expressions allow literals below 1e15


def _rates(data: Dataset, terms: Floats) -> list[int]:
    """The fixed cost in ns, and how much of each of `terms` is done in a µs, that best give the best times."""
    relative = np.column_stack([np.ones(len(data)), terms]) / data.best_us[:, None]
    scale = relative.mean(axis=0)
    launch_us, *costs_us = nnls(relative / scale, np.ones(len(data)))[0] / scale
    # Three digits: the last bits of a solver differ between machines.
    return [
        int(np.clip(float(f"{value:.3g}"), 1, _LARGEST))
        for value in (launch_us * 1000, *(1 / max(cost, 1 / _LARGEST) for cost in costs_us))
    ]


def fit_roofline(data: Dataset) -> Roofline | None:
    """None where the operation has no count of FLOPs and bytes."""
    terms = np.stack([data.variable("flops"), data.variable("bytes")], axis=1)
    return Roofline(*_rates(data, terms)) if (terms > 0).all() else None


def _per_case(data: Dataset, exprs: Sequence[Expr]) -> Floats:
    return data.rows(np.isin(np.arange(len(data.case)), data.starts)).matrix(exprs).astype(np.float64)


def time_unit(data: Dataset, view: Mapping[str, Expr]) -> Expr:
    """What stands in for a roofline, in ns: from the products of a found launch, their sides, and its loop alone."""
    m, n, k, count = (view[name] for name in tiling.PRODUCTS)
    terms = [product(some) for some in ([count, m, n, k], [count, m, k], [count, n, k], [count, m, n], [k])]
    terms = [term for i, term in enumerate(terms) if term != 1 and term not in terms[:i]]
    # In thousandths, since a slow kernel does less than one of something in a µs.
    launch_ns, *rates = _rates(data, 1000 * _per_case(data, [*terms, 1])[:, :-1].clip(1))
    costs = [
        {"/": [product([t, 10**6]), rate]} for t, rate in zip(terms, rates, strict=True) if rate < _LARGEST
    ]
    return {"+": [launch_ns, *costs]}


def efficiency(data: Dataset, features: Mapping[str, Expr]) -> Floats:
    """Each case's roofline time over its best time, or NaN where there is no roofline."""
    if "roofline_ns" not in features:
        return np.full(len(data), np.nan)
    roofline_ns: Floats = _per_case(data, [features["roofline_ns"]])[:, 0].clip(1)
    return roofline_ns / 1000 / data.best_us
