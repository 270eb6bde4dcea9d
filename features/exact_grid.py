"""The shortest expression of fields and knobs that gives a recorded grid exactly.

A side of a grid is a product, so each of its factors divides it in every record. Few candidates pass that test, and
their products can then be searched in full.
"""

from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import NamedTuple

import numpy as np

from kernelrank.core.expr.expressions import Expr
from kernelrank.core.expr.program import Floats
from kernelrank.features.launch import floored, knob_value, product, quotient

_FIXED_TILES = [2**power for power in range(1, 14)]
_MOST_FACTORS, _MOST_TRIED = 6, 3000


class Term(NamedTuple):
    """An expression, its value in each record, and a price for its length."""

    expr: Expr
    values: Floats
    price: float


def _products(terms: list[Term], most: int) -> list[Term]:
    """A product costs a little more than its factors apart, so that a tile cuts no more than it must."""
    return [
        Term(
            product(term.expr for term in some),
            np.prod([term.values for term in some], axis=0),
            sum(term.price + 0.1 for term in some) - 0.1,
        )
        for count in range(1, most + 1)
        for some in combinations(terms, count)
    ]


def _factors(target: Floats, fields: list[Term], knobs: list[Term]) -> list[Term]:
    """The distinct candidates that vary and that divide `target`, the cheapest first."""
    fixed = [Term(size, np.full(len(target), size), 1.5) for size in _FIXED_TILES]
    tiles, found = _products(knobs, 2) + fixed + fields, fields + knobs
    sizes = np.array([tile.values for tile in tiles])

    def dividing(values: Floats) -> list[int]:
        some = np.flatnonzero(values.min(axis=1) > 0)
        some = some[~(target[:8] % values[some, :8]).any(axis=1)]
        return [i for i in some.tolist() if not (target % values[i]).any() and np.ptp(values[i])]

    def cut(extent: Term, count: int) -> Iterator[Term]:
        pieces = np.ceil(extent.values / sizes[:count])
        for i in dividing(pieces):
            yield Term(quotient(extent.expr, tiles[i].expr), pieces[i], extent.price + tiles[i].price)

    def padded(extent: Term) -> Iterator[Term]:
        """Tiles with room for a partly filled one in each of several groups, in the ways that MoE kernels leave it."""
        used = [Term({"min": [g.expr, extent.expr]}, np.minimum(g.values, extent.values), 2) for g in fields]
        more = [*fields, *used, *(Term(n, np.full(len(target), n), 1.5) for n in (0, 1, -1))]
        added = np.array([term.values for term in more])
        for tile in knobs:
            ratio, price = extent.values / tile.values, extent.price + tile.price + 1
            for whole, divide in (np.ceil(ratio), quotient), (np.floor(ratio), floored):
                for i in dividing(values := whole + added):
                    tiles = divide(extent.expr, tile.expr)
                    expr: Expr = tiles if more[i].expr == 0 else {"+": [tiles, more[i].expr]}
                    yield Term(expr, values[i], price + more[i].price)
            for i in dividing(
                values := np.ceil((extent.values + added[: len(fields)] * (tile.values - 1)) / tile.values)
            ):
                room: Expr = {"+": [extent.expr, {"*": [fields[i].expr, {"-": [tile.expr, 1]}]}]}
                yield Term(quotient(room, tile.expr), values[i], price + 2)

    for extent in _products(fields, 3):
        found += cut(extent, len(tiles))
    for extent in _products(fields, 2):
        for by in fields:
            shared = np.ceil(extent.values / by.values)
            found += cut(
                Term(quotient(extent.expr, by.expr), shared, extent.price + 1), len(tiles) - len(fields)
            )
        found += padded(extent)
    found = sorted((found[i] for i in dividing(np.array([t.values for t in found]))), key=lambda t: t.price)
    return sorted({t.values.tobytes(): t for t in reversed(found)}.values(), key=lambda t: t.price)


def _exact_product(target: Floats, fields: list[Term], knobs: list[Term]) -> Expr | None:
    if not np.ptp(target):
        return int(target[0])
    factors = _factors(target, fields, knobs) if fields or knobs else []
    best: tuple[float, Expr | None] = np.inf, None
    pending: list[tuple[Floats, list[Term], list[Term]]] = [(target, [], factors)]
    for _ in range(_MOST_TRIED):
        if not pending:
            break
        rest, taken, left = pending.pop()
        price = sum(term.price for term in taken)
        if not np.ptp(rest):
            if (price := price + 1.5 * (rest[0] > 1)) < best[0]:
                best = price, product([*(term.expr for term in taken), int(rest[0])])
        elif len(taken) < _MOST_FACTORS:
            left = [term for term in left if price + term.price < best[0] and not (rest % term.values).any()]
            pending += reversed([(rest / t.values, [*taken, t], left[i:]) for i, t in enumerate(left)])
    return best[1]


def exact_side(target: Floats, fields: Mapping[str, Floats], knobs: Mapping[str, Floats]) -> Expr | None:
    """An expression that equals `target` in every record, or None. All values are whole numbers of 1 or more."""

    def among(rows: np.typing.NDArray[np.bool_]) -> Expr | None:
        sizes = [Term(f"${name}", values[rows], 1) for name, values in fields.items()]
        tiles = [Term(knob_value(name), values[rows], 1) for name, values in knobs.items()]
        return _exact_product(target[rows], sizes, tiles)

    if (found := among(target > 0)) is not None:
        return found
    # A persistent kernel launches no more than a fixed number of blocks, which a knob may multiply.
    for unit, values in [(1, np.ones(len(target))), *((knob_value(name), v) for name, v in knobs.items())]:
        below = target < (most := (target / values).max()) * values
        if (
            most.is_integer()
            and 8 <= below.sum() < 0.95 * len(target)
            and (found := among(below)) is not None
        ):
            return {"min": [found, product([int(most), unit])]}
    return None
