"""A kernel's launch, written as products and quotients of an operation's fields and a catalog's knobs.

It stands in for the declaration of an operation that nobody declared: it says how to view a problem as tiled matrix
products, from which `ops/tiling.py` derives occupancy, waves and each block's work.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kernelrank.core.expr.expressions import KERNEL, Expr, references, split
from kernelrank.features.definitions import guarded
from kernelrank.ops import tiling


def knob_value(knob: str) -> Expr:
    """Kernels without a tile or a split often state 0 for it, or nothing."""
    return {"max": [guarded(f"${KERNEL}{knob}"), 1]}


def product(factors: Iterable[Expr]) -> Expr:
    kept = [factor for factor in factors if factor != 1]
    return {"*": kept} if len(kept) > 1 else kept[0] if kept else 1


def quotient(size: Expr, by: Expr, op: str = "ceil_div") -> Expr:
    return size if by == 1 else {op: [size, by]}


class Cut(NamedTuple):
    """`extent` is cut into `pieces` of `tile`, and there are `copies` of it."""

    extent: Expr
    tile: Expr
    pieces: Expr
    copies: Expr = 1

    @property
    def total(self) -> Expr:
        return product([self.copies, self.pieces])

    @property
    def fill(self) -> Expr:
        return {"/": [self.extent, product([self.pieces, self.tile])]}


class Axis(NamedTuple):
    """The product of the fields `sizes`, over that of the fields `per`, cut by the knob `tile` or by a `fixed` size.

    With `groups`, the product is first shared out among as many groups as that field says, and each is cut alone.
    They get equal shares, as KV heads do of query heads, or `uneven` ones, as experts do of tokens.
    """

    sizes: tuple[str, ...]
    tile: str = ""
    fixed: int = 1
    per: tuple[str, ...] = ()
    groups: str = ""
    uneven: bool = False

    @property
    def fields(self) -> tuple[str, ...]:
        return (*self.sizes, *self.per, *filter(None, [self.groups]))

    @property
    def is_cut(self) -> bool:
        return bool(self.tile) or self.fixed > 1

    @property
    def cut(self) -> Cut:
        tile = knob_value(self.tile) if self.tile else self.fixed
        whole = quotient(product(f"${name}" for name in self.sizes), product(f"${name}" for name in self.per))
        groups: Expr = f"${self.groups}" if self.groups else 1
        if not self.uneven:
            extent = quotient(whole, groups, "/")
            return Cut(extent, tile, quotient(extent, tile), groups)
        # The expected number of groups that get anything. The last tile of each is half full on average.
        used: Expr = {"*": [groups, {"-": [1, {"pow": [{"-": [1, {"/": [1, groups]}]}, whole]}]}]}
        extent = {"/": [whole, used]}
        return Cut(extent, tile, {"max": [{"+": [{"/": [extent, tile]}, {"/": [1, 2]}]}, 1]}, used)


class Launch(NamedTuple):
    """There is a block for each piece of `grid`, and each takes a step for each piece of `loop`.

    The knob `split` shares the steps out among that many times as many blocks.
    """

    grid: tuple[Axis, ...] = ()
    loop: tuple[Axis, ...] = ()
    split: str = ""


def floored(size: Expr, by: Expr) -> Expr:
    """`size // by`, as the expression language stores it."""
    return {"-": [{"ceil_div": [{"-": [size]}, by]}]}


def _factors(expr: Expr) -> list[Expr]:
    return (
        [x for part in expr["*"] for x in _factors(part)]
        if isinstance(expr, dict) and "*" in expr
        else [expr]
    )


def _reads(expr: Expr) -> set[str]:
    return {"knobs" if name.startswith(KERNEL) else "fields" for name in references(expr)}


def _tilings(expr: Expr) -> list[Cut]:
    """Wherever a size of the problem is divided by knobs."""
    match expr:
        case {"ceil_div": [{"-": [size]}, tile]} | {"ceil_div": [size, tile]} if _reads(size) == {
            "fields"
        } and _reads(tile) == {"knobs"}:
            return [Cut(size, tile, quotient(size, tile))]
        case dict():
            found = [cut for arg in split(expr)[1] for cut in _tilings(arg)]
            return [cut for i, cut in enumerate(found) if cut not in found[:i]]
    return []


def stated_cuts(blocks: Expr) -> list[Cut]:
    return _tilings(blocks) + [Cut(size, 1, size) for size in _factors(blocks) if _reads(size) == {"fields"}]


def stated_factors(blocks: Expr, knobs: Sequence[str]) -> list[str]:
    """Those of `knobs` that a stated grid is multiplied by."""
    return [knob for knob in knobs if any(references(x) == {KERNEL + knob} for x in _factors(blocks))]


def view(launch: Launch, blocks: Expr | None = None) -> dict[str, Expr]:
    """The names that a declaration would define. `blocks` is the grid where it is stated, in place of `launch.grid`."""
    grid = [axis.cut for axis in launch.grid] if blocks is None else stated_cuts(blocks)
    loop = [axis.cut for axis in launch.loop]
    splits = knob_value(launch.split) if launch.split else 1
    whole = Cut(1, 1, 1)
    m, n, *others = [*(cut for cut in grid if cut.tile != 1), whole, whole]
    k = next((cut for cut in loop if cut.tile != 1), whole)
    others += [cut for cut in grid if cut.tile == 1]
    run = product(product([cut.copies, cut.extent]) for cut in loop)
    count = product([m.copies, n.copies, *(product([cut.copies, cut.extent]) for cut in others)])
    names = {
        **dict(zip(tiling.PRODUCTS, (m.extent, n.extent, run, count), strict=True)),
        "run_k": run if k is whole else k.extent,
        "tile_m": m.tile,
        "tile_n": n.tile,
        "step": k.tile,
        "tiles_m": m.pieces,
        "tiles_n": n.pieces,
        "splits": splits,
        "blocks": product([*(cut.total for cut in grid), splits]) if blocks is None else blocks,
        "k_steps": quotient(product(cut.total for cut in loop), splits),
        "k_per_split": quotient(run, splits, "/"),
    }
    return names | {f"fill_{i}": cut.fill for i, cut in enumerate(others, 3) if cut.tile != 1}
