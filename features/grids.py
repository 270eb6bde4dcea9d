"""One expression for the blocks that any instance launches, from the grids that a catalog states.

The usual count is that of a tiled matrix product. It is wrong for a kernel that cuts an image into patches or
packs several groups into a block, and every feature about waves builds on it.
"""

import logging
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from kernelrank.core.errors import brief
from kernelrank.core.expr.expressions import KERNEL, Expr, literal
from kernelrank.core.expr.program import Program
from kernelrank.core.records.catalog import Catalog, Instance
from kernelrank.core.records.problem import Problem, Scalar

Fits = NDArray[np.bool_]  # a row for each instance: which of the counts are right for it

_SAMPLED_PAIRS = 1_000_000  # whose rules are evaluated
_COMPARED_PAIRS = 20_000  # for each grid
_MOST_TESTS = 6  # on the way to one count. Every feature about waves repeats the whole expression

log = logging.getLogger(__name__)


def _fitting(catalog: Catalog, problems: Sequence[Problem], usual: Expr) -> tuple[list[Expr], Fits]:
    """The counts, `usual` first. One fits an instance if it equals its grid wherever that grid is launched."""
    grids, indices = catalog.grids
    stated = {number: grid for number, grid in enumerate(grids) if grid is not None}
    counts = [usual, *stated.values()]
    fits = np.zeros((len(catalog.instances), len(counts)), dtype=bool)
    fits[:, 0] = True  # for those that state no grid
    program, served = Program(counts), catalog.serves(problems)
    values, knobs = [p.variables for p in problems], [i.variables for i in catalog.instances]
    for own, number in enumerate(stated, 1):
        some = np.flatnonzero(np.equal(indices, number))
        pairs = np.argwhere(served[:, some])
        rows, columns = pairs[:: len(pairs) // _COMPARED_PAIRS + 1].T
        found = program.run(values, knobs, rows, some[columns]).T
        fits[some] = [np.array_equal(found[own], count, equal_nan=True) for count in found]
    return counts, fits


def _best_test(instances: Sequence[Instance], fits: Fits) -> tuple[Expr, Fits] | None:
    """A `knob == value` after which one count on each side fits more instances, and where it holds."""
    holders: dict[tuple[str, Scalar], list[int]] = defaultdict(list)
    for index, instance in enumerate(instances):
        for setting in instance.knobs.items():
            holders[setting].append(index)
    total, ranked = fits.sum(axis=0), []
    for number, ((knob, value), some) in enumerate(holders.items()):
        inside = fits[some].sum(axis=0)
        if (right := inside.max() + (total - inside).max()) > total.max():
            # A name marks a family, and a number may do so by chance. A later family should get the usual count.
            ranked.append((not isinstance(value, str), -right, inside[0] - len(some), number, knob, value))
    if not ranked:
        return None
    *_, knob, value = min(ranked)
    test: Expr = {"value_or_default": [{"==": [f"${KERNEL}{knob}", literal(value)]}, False]}
    return test, np.isin(np.arange(len(instances)), holders[knob, value])


@lru_cache(maxsize=16)
def _warn_once(label: str) -> None:
    log.warning(
        "no knob tells %s and its family from the others, so features do not follow its grid: "
        "give each family a knob such as algorithm, with a value of its own",
        brief(label),
    )


def _choice(instances: Sequence[Instance], fits: Fits, counts: Sequence[Expr], tests: int) -> Expr:
    if tests and (split := _best_test(instances, fits)):
        test, holds = split
        sides = [
            _choice([*compress(instances, side)], fits[side], counts, tests - 1) for side in (holds, ~holds)
        ]
        return {"if": [test, *sides]}
    best = int(fits.sum(axis=0).argmax())
    if not fits[:, best].all():
        _warn_once(instances[int(fits[:, best].argmin())].label)
    return counts[best]


def launched_blocks(catalog: Catalog, problems: Sequence[Problem], usual: Expr | None) -> Expr | None:
    """`usual` wherever it is right. Tests of knobs choose the count, so it ships and serves later instances."""
    if all(instance.blocks is None for instance in catalog.instances):
        return usual
    step = len(problems) * len(catalog.instances) // _SAMPLED_PAIRS + 1
    counts, fits = _fitting(catalog, problems[::step], 1 if usual is None else usual)
    return _choice(catalog.instances, fits, counts, _MOST_TESTS)
