"""What to try when a catalog's knob names say nothing. Training keeps what lowers validation regret."""

from collections.abc import Callable, Mapping, Sequence
from statistics import median

from kernelrank.core.expr.expressions import Expr
from kernelrank.core.records.catalog import Catalog
from kernelrank.core.records.problem import Problem
from kernelrank.features.definitions import guarded
from kernelrank.features.generate import definitions, numeric_names, problem_values
from kernelrank.features.launch import knob_value
from kernelrank.features.roles import numeric_knobs
from kernelrank.ops import lookup, tiling

_MOST_EXTENTS, _MOST_FIELDS, _MOST_KNOBS = 8, 10, 12
_READ_FROM_BINARIES = ("registers", "shared_bytes", "spill_bytes")


def _few(least: int, most: int) -> Callable[[list[float]], bool]:
    return lambda values: len(set(values)) <= 32 and least <= max(values) <= most


# Which sets of values a role can have. They only narrow the search, so they are generous.
_PLAUSIBLE: dict[str, Callable[[list[float]], bool]] = {
    "tile_m": _few(4, 4096),
    "tile_n": _few(4, 4096),
    "tile_k": _few(4, 4096),
    "split_k": lambda values: _few(2, 256)(values) and values.count(0) + values.count(1) >= len(values) / 10,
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


def _whole_knobs(catalog: Catalog, fewest: int = 2) -> dict[str, list[float]]:
    """The knobs with at least so many values, all whole numbers, and each instance's value."""
    found = {
        name: [float(i.knobs[name]) for i in catalog.instances if name in i.knobs]
        for name in numeric_knobs(catalog)
    }
    return {
        n: v for n, v in found.items() if len(set(v)) >= fewest and all(x >= 0 and x.is_integer() for x in v)
    }


def plausible_knobs(catalog: Catalog) -> dict[str, list[str]]:
    """For each searched role, the knobs whose values could play it, those with the largest values first."""
    knobs = _whole_knobs(catalog)
    ordered = sorted(knobs, key=lambda name: (-max(knobs[name]), sorted(knobs[name])))
    return {role: [name for name in ordered if fits(knobs[name])] for role, fits in _PLAUSIBLE.items()}


def typical(catalog: Catalog, role: str, plausible: Sequence[str]) -> list[str]:
    """Those of `plausible` whose values are usual for `role`, or all if none is."""
    knobs = _whole_knobs(catalog)
    return [name for name in plausible if role in _TYPICAL and _TYPICAL[role](knobs[name])] or [*plausible]


def _measured(values: list[float]) -> bool:
    """Whether they look read from binaries: nobody chooses so many values that are no powers of two."""
    return sum(int(value).bit_count() > 1 for value in set(values)) > 6


def with_resources(catalog: Catalog, roles: Mapping[str, str]) -> dict[str, str]:
    """`roles`, and for each part of occupancy that it lacks, a spare knob whose values are usual for that part."""
    knobs, plausible, found = _whole_knobs(catalog), plausible_knobs(catalog), dict(roles)
    looks_right: dict[str, Callable[[list[float]], bool]] = {
        "shared_bytes": lambda values: _measured(values) or (min(values) >= 2048 and max(values) > 2**15),
        "registers": lambda values: _measured(values) and min(values) > 0,
        "warps": lambda values: 4 in values and min(values) > 0 and max(values) <= 16,
        "stages": lambda values: 3 in values and _TYPICAL["stages"](values),
    }
    for role, fits in looks_right.items():
        spare = [name for name in plausible[role] if name not in found.values() and fits(knobs[name])]
        if spare and role not in found:
            found[role] = min(spare, key=lambda name: knobs[name].count(1))  # a split or a vector is often 1
    return found


def size_fields(catalog: Catalog, problems: Sequence[Problem]) -> list[str]:
    """The fields that may size a launch, those with the most values first. Of equal ones only one is kept."""
    rows = problem_values(catalog, problems)
    columns = {
        tuple(row[name] for row in rows): name
        for name in reversed(numeric_names(rows))
        if name not in ("flops", "bytes")
        and all(type(row[name]) is int and int(row[name]) > 0 for row in rows)
    }
    ranked = sorted(((-len({*values}), name) for values, name in columns.items() if {*values} != {1}))
    return [name for _, name in ranked[:_MOST_FIELDS]]


def tile_knobs(catalog: Catalog) -> list[str]:
    """The knobs that may cut up a size or share it out, those with the largest values first."""
    knobs = {
        name: values
        for name, values in _whole_knobs(catalog, 1).items()
        if _few(2, 2**20)(values) and not _measured(values) and not name.startswith(_READ_FROM_BINARIES)
    }
    return sorted(knobs, key=lambda name: (len({*knobs[name]}) == 1, -max(knobs[name]), name))[:_MOST_KNOBS]


def split_knobs(catalog: Catalog, among: Sequence[str]) -> list[str]:
    """A catalog that splits a loop also has instances that do not."""
    knobs = _whole_knobs(catalog)
    return [name for name in among if name in knobs and min(knobs[name]) <= 1]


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
            size = knob_value(knob)
            pieces = {"ceil_div": [extent, size]}
            groups.append(
                {
                    f"pieces({side}, {knob})": guarded(pieces),
                    f"fill({side}, {knob})": guarded({"/": [extent, {"*": [pieces, size]}]}),
                }
            )
    return groups
