"""The features for a catalog and its problems, as expressions that hipDNN can evaluate."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kernelrank.core.expr.expressions import KERNEL, Expr, literal, references
from kernelrank.core.expr.program import Program
from kernelrank.core.records.catalog import Catalog
from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.records.problem import Problem, Scalar
from kernelrank.features.definitions import Definitions, guarded
from kernelrank.features.grids import launched_blocks
from kernelrank.features.views import view
from kernelrank.ops import tiling
from kernelrank.ops.conv.problem import CONV_OPS

# A text value is a feature of its own. A knob with more values than this is a name rather than a choice.
_MAX_CHOICES = 32


class Roofline(NamedTuple):
    """The time of a good kernel, in whole numbers: a fixed cost, plus its arithmetic, plus its traffic."""

    launch_ns: int
    flops_per_us: int
    bytes_per_us: int


def plain_features(rows: Iterable[Mapping[str, Scalar]]) -> dict[str, Expr]:
    """A feature for each name that varies over `rows`. Text gives a yes-or-no feature for each value."""
    values: dict[str, Counter[Scalar]] = {}
    count = 0
    for row in rows:
        count += 1
        for name, value in row.items():
            values.setdefault(name, Counter())[value] += 1
    features: dict[str, Expr] = {}
    for name, seen in sorted(values.items()):
        if len(seen) == 1 and seen.total() == count:
            continue
        texts = sorted((-uses, value) for value, uses in seen.items() if isinstance(value, str))
        if not texts:
            features[name] = guarded(f"${name}")
        elif len(texts) <= _MAX_CHOICES or -texts[0][0] > 1:
            for _, text in texts[:_MAX_CHOICES]:
                features[f"{name}={text}"] = guarded({"==": [f"${name}", literal(text)]})
    return features


def problem_values(op: str, problems: Sequence[Problem]) -> list[dict[str, Scalar]]:
    """What a ranker may read of each problem. Layouts and transpositions are there as booleans."""
    hidden = ("op", "layout", "trans") if op in (*CONV_OPS, "gemm") else ("op",)
    return [{n: v for n, v in problem.variables.items() if n not in hidden} for problem in problems]


def numeric_names(rows: Sequence[Mapping[str, Scalar]]) -> list[str]:
    """The names that every row gives a number."""
    return sorted(n for n in rows[0] if all(isinstance(row.get(n), int | float) for row in rows))


def _distinct(features: Mapping[str, Expr], rows: Sequence[Mapping[str, Scalar]]) -> dict[str, Expr]:
    """Without the problem features that are constant on `rows`, or equal to an earlier one."""
    own = [name for name, expr in features.items() if not any(n.startswith(KERNEL) for n in references(expr))]
    index = np.arange(len(rows))
    columns = Program(features[name] for name in own).run(rows, [{}], index, np.zeros_like(index)).T
    first = {c.tobytes(): name for name, c in reversed(list(zip(own, columns, strict=True))) if np.ptp(c)}
    idle = set(own) - set(first.values())
    return {name: expr for name, expr in features.items() if name not in idle} or {"constant": guarded(0)}


def generate(
    catalog: Catalog,
    problems: Sequence[Problem],
    devices: Sequence[DeviceInfo],
    roles: Mapping[str, str],
    roofline: Roofline | None = None,
) -> dict[str, Expr]:
    """Problem, device and knob values, then every cross feature that the knobs in `roles` allow."""
    rows = problem_values(catalog.op, problems)
    cards = [device.variables for device in devices]
    # Kernels without a tile or a split often state 0 for it.
    knobs: dict[str, Expr] = {
        role: {"max": [guarded(f"${KERNEL}{knob}"), 1]} for role, knob in sorted(roles.items())
    }
    names = Definitions([*numeric_names(rows), *numeric_names(cards)], knobs)
    features = plain_features(rows) | plain_features(cards)
    features |= plain_features(instance.variables for instance in catalog.instances)
    derived = names.define(view(catalog.op))
    names.define(tiling.assumed(devices[0].arch))
    time = "1"
    if roofline:
        launch, flops, traffic = roofline
        time = f"{launch} + flops * 1000 / {flops} + bytes * 1000 / {traffic}"
    derived |= names.define({"roofline_ns": (time, "1")} | tiling.PROBLEM | tiling.TILE | tiling.GRID)
    if (blocks := launched_blocks(catalog, problems, derived.get("blocks"))) is not None:
        derived["blocks"] = names.known["blocks"] = blocks
    derived |= names.define(tiling.PAIR)
    features |= {name: guarded(expr) for name, expr in derived.items()}
    # Many say the same on these problems, such as both paddings, and would crowd out the others.
    return _distinct(features, [{**row, **card} for row in rows for card in cards])
