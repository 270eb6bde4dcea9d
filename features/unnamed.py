"""What to try when a catalog's knob names say nothing. Training keeps what lowers validation regret."""

from collections.abc import Callable, Mapping, Sequence
from statistics import median

from kernelrank.core.expr.expressions import KERNEL, Expr
from kernelrank.core.records.catalog import Catalog
from kernelrank.core.records.problem import Problem
from kernelrank.features.definitions import guarded
from kernelrank.features.generate import definitions, numeric_names, problem_values
from kernelrank.features.roles import numeric_knobs
from kernelrank.ops import lookup, tiling

_MOST_EXTENTS, _MOST_KNOBS = 8, 12


def _few(least: int, most: int) -> Callable[[list[float]], bool]:
    return lambda values: len(set(values)) <= 32 and least <= max(values) <= most


# Which sets of values a role can have. They only narrow the search, so they are generous.
_PLAUSIBLE: dict[str, Callable[[list[float]], bool]] = {
    "tile_m": _few(4, 4096),
    "tile_n": _few(4, 4096),
    "tile_k": _few(4, 4096),
    "split_k": lambda values: _few(2, 256)(values) and values.count(0) + values.count(1) >= len(values) / 5,
    "shared_bytes": lambda values: 2048 <= max(values) <= 2**19,
    "warps": lambda values: median(values) >= 2 and set(values) <= {0, 1, 2, 4, 8, 12, 16, 32},
    "stages": _few(2, 10),
    "registers": lambda values: len(set(values)) > 8 and 32 <= max(values) <= 512,
}
SEARCHED_ROLES = tuple(_PLAUSIBLE)

# What most kernels have. Small trial fits can hardly tell the lesser roles apart, so such knobs go before others.
_TYPICAL: dict[str, Callable[[list[float]], bool]] = {
    "tile_k": lambda values: median(values) >= 16,
    "warps": lambda values: median(values) <= 4,
    "stages": lambda values: max(values) - min(values) <= len(set(values)),  # a run, with at most one gap
}


def _whole_knobs(catalog: Catalog) -> dict[str, list[float]]:
    """The knobs that vary over whole numbers, with each instance's value."""
    found = {
        name: [float(i.knobs[name]) for i in catalog.instances if name in i.knobs]
        for name in numeric_knobs(catalog)
    }
    return {n: v for n, v in found.items() if len(set(v)) > 1 and all(x >= 0 and x.is_integer() for x in v)}


def plausible_knobs(catalog: Catalog) -> dict[str, list[str]]:
    """For each searched role, the knobs whose values could play it, those with the largest values first."""
    knobs = _whole_knobs(catalog)
    ordered = sorted(knobs, key=lambda name: (-max(knobs[name]), sorted(knobs[name])))
    return {role: [name for name in ordered if fits(knobs[name])] for role, fits in _PLAUSIBLE.items()}


def typical(catalog: Catalog, role: str, plausible: Sequence[str]) -> list[str]:
    """Those of `plausible` whose values are usual for `role`, or all if none is."""
    knobs = _whole_knobs(catalog)
    return [name for name in plausible if role in _TYPICAL and _TYPICAL[role](knobs[name])] or [*plausible]


def extents(catalog: Catalog, problems: Sequence[Problem]) -> dict[str, Expr]:
    """What a knob might cut up: the sides of the matrix product, or else any large whole number."""
    rows = problem_values(catalog, problems)
    names = numeric_names(rows)
    derived = definitions(catalog, rows).define(lookup.feature_formulas(catalog))
    sides = {name: derived[name] for name in tiling.SIDES if name in derived}
    if len(sides) == 3:
        return sides
    values = {name: {float(row[name]) for row in rows} for name in names if name not in ("flops", "bytes")}
    large = [n for n, v in values.items() if max(v) >= 16 and all(x >= 1 and x.is_integer() for x in v)]
    return {name: f"${name}" for name in sorted(large, key=lambda n: -len(values[n]))[:_MOST_EXTENTS]}


def quotients(catalog: Catalog, sides: Mapping[str, Expr]) -> list[dict[str, Expr]]:
    """For each extent and knob: how many pieces the knob cuts it into, and how full they are."""
    knobs = [name for name, values in _whole_knobs(catalog).items() if _few(4, 4096)(values)][:_MOST_KNOBS]
    groups = []
    for side, extent in sides.items():
        for knob in knobs:
            size = {"max": [guarded(f"${KERNEL}{knob}"), 1]}
            pieces = {"ceil_div": [extent, size]}
            groups.append(
                {
                    f"pieces({side}, {knob})": guarded(pieces),
                    f"fill({side}, {knob})": guarded({"/": [extent, {"*": [pieces, size]}]}),
                }
            )
    return groups
