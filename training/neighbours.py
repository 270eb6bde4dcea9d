"""Untimed problems near the timed ones, on which the teacher shows the trees what it has learned.

They exist only inside a fit. No figure is ever measured on them.
"""

from typing import Any

import numpy as np

from kernelrank.core.errors import InputError
from kernelrank.core.problem import CONV_OPS, Problem, parse_problem


def _scaled(value: int, spread: float, random: np.random.Generator) -> int:
    return max(1, round(value * 2 ** random.normal(0, spread)))


def _aligned(value: int, random: np.random.Generator) -> int:
    """A nearby extent that the same vector widths divide, so that the same instances serve it."""
    unit = min(value & -value, 64 if random.random() < 0.6 else 8)
    if unit < 8:
        return value if value < 32 else unit * (_scaled(value // unit, 0.5, random) | 1)
    return unit * _scaled(value // unit, 0.5, random)


def _conv(fields: dict[str, Any], random: np.random.Generator) -> None:
    fields["n"] = _scaled(fields["n"], 0.6, random)
    if random.random() < 0.6:
        factor = 2 ** random.normal(0, 0.3)
        fields["input"] = [max(1, round(extent * factor)) for extent in fields["input"]]
    if (groups := fields["groups"]) > 1:
        fields["groups"] = max(2, _aligned(groups, random))
        fields |= {name: fields[name] // groups * fields["groups"] for name in "ck"}
    else:
        fields |= {name: _aligned(fields[name], random) for name in "ck" if random.random() < 0.6}


def _gemm(fields: dict[str, Any], random: np.random.Generator) -> None:
    moved = {name: _aligned(fields[name], random) for name in "mnk" if random.random() < 0.7}
    # A leading dimension keeps its padding over the extent that it strides across.
    across = {
        "lda": "mk"[fields["trans"][0] == "T"],
        "ldb": "kn"[fields["trans"][1] == "T"],
        "ldc": "m",
        "ldd": "m",
    }
    for name, extent in across.items():
        if name in fields and extent in moved:
            fields[name] = max(1, fields[name] + moved[extent] - fields[extent])
    fields |= moved


def neighbour(problem: Problem, random: np.random.Generator) -> Problem:
    """A problem of the same kind and a similar size. Where the operation is unknown, `problem` itself."""
    fields = problem.to_json()
    if problem.op in CONV_OPS:
        _conv(fields, random)
    elif problem.op == "gemm":
        _gemm(fields, random)
    try:
        return parse_problem(fields)
    except InputError:  # the input shrank below the filter
        return problem
