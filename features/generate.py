"""The features for a catalog and its problems, as expressions that hipDNN can evaluate."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kernelrank.core.expr.expressions import KERNEL, Expr, literal, references
from kernelrank.core.expr.infix import parse
from kernelrank.core.expr.program import Program
from kernelrank.core.records.catalog import Catalog
from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.records.operation import Formulas
from kernelrank.core.records.problem import Problem, Scalar
from kernelrank.features.definitions import Definitions, guarded
from kernelrank.features.grids import launched_blocks
from kernelrank.features.launch import knob_value
from kernelrank.features.tokens import needless_tokens
from kernelrank.ops import lookup, tiling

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


def problem_values(catalog: Catalog, problems: Sequence[Problem]) -> list[dict[str, Scalar]]:
    """What a ranker may read of each problem by name. It reads derived values through their expressions."""
    hidden = lookup.unranked(catalog) | needless_tokens([problem.fields for problem in problems])
    return [{n: v for n, v in problem.variables.items() if n not in hidden} for problem in problems]


def numeric_names(rows: Sequence[Mapping[str, Scalar]]) -> list[str]:
    """The names that every row gives a number."""
    return sorted(n for n in rows[0] if all(isinstance(row.get(n), int | float) for row in rows))


def definitions(
    catalog: Catalog, rows: Sequence[Mapping[str, Scalar]], roles: Mapping[str, Expr] | None = None
) -> Definitions:
    """The names that a formula may read of a problem. A declared name goes before a knob's role."""
    names, operation = Definitions(numeric_names(rows), roles), catalog.operation
    if operation and not operation.only_names:
        names.known |= {name: f"${name}" for name in operation.fields} | operation.expressions
    return names


def unknown_knobs(catalog: Catalog) -> dict[str, str]:
    """The declared features that no formula gives because the catalog lacks a knob, each with such a knob."""
    found, have = {}, {KERNEL + knob for knob in catalog.knob_names}
    for name, texts in catalog.operation.features.items() if catalog.operation else ():
        lacking = [sorted(n for n in references(parse(t)) - have if n.startswith(KERNEL)) for t in texts]
        if all(lacking):
            found[name] = lacking[0][0]
    return found


def _distinct(features: Mapping[str, Expr], rows: Sequence[Mapping[str, Scalar]]) -> dict[str, Expr]:
    """Without the problem features that are constant on `rows`, or equal to an earlier one."""
    own = [name for name, expr in features.items() if not any(n.startswith(KERNEL) for n in references(expr))]
    index = np.arange(len(rows))
    columns = Program(features[name] for name in own).run(rows, [{}], index, np.zeros_like(index)).T
    first = {c.tobytes(): name for name, c in reversed(list(zip(own, columns, strict=True))) if np.ptp(c)}
    idle = set(own) - set(first.values())
    return {name: expr for name, expr in features.items() if name not in idle} or {"constant": guarded(0)}


def cross_features(
    catalog: Catalog,
    problems: Sequence[Problem],
    devices: Sequence[DeviceInfo],
    roles: Mapping[str, str],
    roofline: Roofline | None = None,
    view: Mapping[str, Expr] | None = None,
) -> dict[str, Expr]:
    """The operation's features, and those of tiled kernels that the knobs in `roles` allow.

    The names in `view` replace any others, and `cus` is among the result.
    """
    knobs = {role: knob_value(knob) for role, knob in sorted(roles.items())}
    names = definitions(catalog, problem_values(catalog, problems), knobs)
    cards = numeric_names([device.variables for device in devices])
    names.known |= {name: f"${name}" for name in [*cards, *(KERNEL + k for k in catalog.knob_names)]}
    own = dict(catalog.operation.expressions if catalog.operation else {})
    own |= names.define(lookup.feature_formulas(catalog)) | dict(view or {})
    names.known |= view or {}

    def define(formulas: Formulas) -> dict[str, Expr]:
        return names.define({name: text for name, text in formulas.items() if name not in own})

    define(tiling.assumed(devices[0].arch))
    time = "1"
    if roofline:
        launch, flops, traffic = roofline
        time = f"{launch} + flops * 1000 / {flops} + bytes * 1000 / {traffic}"
    derived = own | define({"roofline_ns": (time, "1"), **tiling.PROBLEM, **tiling.TILE, **tiling.GRID})
    if (blocks := launched_blocks(catalog, problems, derived.get("blocks"))) is not None:
        derived["blocks"] = names.known["blocks"] = blocks
    return derived | define(tiling.PAIR) | {"cus": names.known["cus"]}


def generate(
    catalog: Catalog,
    problems: Sequence[Problem],
    devices: Sequence[DeviceInfo],
    roles: Mapping[str, str],
    roofline: Roofline | None = None,
    view: Mapping[str, Expr] | None = None,
) -> dict[str, Expr]:
    """Problem, device and knob values, then the cross features."""
    rows, cards = problem_values(catalog, problems), [device.variables for device in devices]
    features = plain_features(rows) | plain_features(cards)
    features |= plain_features(instance.variables for instance in catalog.instances)
    for name, expr in cross_features(catalog, problems, devices, roles, roofline, view).items():
        # A field may have the name of a cross feature, such as `blocks`, and mean something else.
        features[f"{name} (derived)" if name in features else name] = guarded(expr)
    # Many say the same on these problems, such as both paddings, and would crowd out the others.
    return _distinct(features, [{**row, **card} for row in rows for card in cards])
