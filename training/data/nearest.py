"""Which problems are most alike, by the distance between the logarithms of their fields."""

from collections.abc import Sequence

import numpy as np

from kernelrank.core.expr.program import Floats, Indices
from kernelrank.core.records.problem import Problem

_MISMATCH = 100.0  # another type or layout is further away than any size


def _coordinates(problems: Sequence[Problem]) -> Floats:
    rows = [
        {(name, place): item for name, value in problem.fields.items()
         for place, item in enumerate(value if isinstance(value, list) else [value])}
        for problem in problems
    ]  # fmt: skip
    columns = [np.zeros(len(rows))]
    for name in sorted({name for row in rows for name in row}):
        values = [row.get(name) for row in rows]
        if len(distinct := set(values)) == 1:
            continue
        if all(type(value) in (int, float) for value in distinct):
            numbers = np.array(values, dtype=float)
            columns.append(np.log2(numbers if numbers.min() > 0 else numbers - numbers.min() + 1))
        else:
            # Binary digits keep the columns few, and any two values still differ in one.
            code = {value: number for number, value in enumerate(sorted(distinct, key=repr))}
            codes = np.array([code[value] for value in values])
            columns += [_MISMATCH * (codes >> bit & 1) for bit in range((len(code) - 1).bit_length())]
    return np.stack(columns, axis=1)


def nearest(known: Sequence[Problem], asked: Sequence[Problem], count: int) -> Indices:
    """For each of `asked`, the indices of its `count` nearest among `known`, nearest first."""
    from scipy.spatial import KDTree

    points = _coordinates([*known, *asked])
    places = list(range(1, min(count, len(known)) + 1))
    return np.asarray(KDTree(points[: len(known)]).query(points[len(known) :], places)[1], dtype=np.intp)
