"""Finding a kernel's launch from its times alone.

An instance's time is a fixed cost, plus the steps of its blocks, which queue for the CUs in waves. With the right
counts of blocks and steps, three coefficients for each instance explain its times on every problem, and with wrong ones
they do not. The coefficients have a closed form, so thousands of launches can be tried in a few seconds.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce

import numpy as np

from kernelrank.core.expr.expressions import Expr
from kernelrank.core.expr.program import Indices
from kernelrank.features.launch import Axis, Launch, knob_value
from kernelrank.training.data import splits
from kernelrank.training.data.dataset import Dataset, Singles

_MOST_PROBLEMS, _MOST_SERIES, _MOST_ROWS = 500, 160, 6000
_FEWEST_ROWS = 6  # of a series: twice its coefficients
_RIDGE = 1e-4
_LEVEL_WEIGHT = 0.5  # of an error that a problem's instances share, which changes no order
_MOST_TILES, _LEAST_TILE = 6, 8
_TOLERATED = (
    1.04,
    1.1,
)  # the rise in error for which a spare knob is still taken as a tile, of the grid and of the loop
_UNEVEN_PRICE = 1.15  # uneven groups give a smooth curve, which fits almost anything a little better
_FIXED_TILES = (16, 32, 64, 128, 256, 1024)
_FINALISTS, _BEAM, _MOST_ROUNDS = 5, 3, 14
_MOST_CHANGES, _MOST_TRIED, _MOST_KEPT = (
    600,
    30_000,
    2000,
)  # which bound the time and memory of many fields and knobs

Placed = list[tuple[int, Axis]]  # each axis, after _GRID or _LOOP
_GRID, _LOOP = 0, 1


def _series(data: Dataset, random: np.random.Generator) -> list[Indices]:
    """The rows of some instances, each on one device and, where that leaves enough rows, one kind of problem."""
    kinds = [
        (device, *((name, v) for name, v in problem.fields.items() if isinstance(v, str) or v <= 0))
        for device, problem in zip(data.device.tolist(), data.problems, strict=True)
    ]
    place = {kind: i for i, kind in enumerate(dict.fromkeys(kinds))}
    ran = np.flatnonzero(np.isfinite(data.time_us))
    for kind, fewest in (np.array([place[k] for k in kinds]), 2 * _FEWEST_ROWS), (data.device, _FEWEST_ROWS):
        keys = (kind[data.case] * len(data.catalog.instances) + data.instance)[ran]
        _, owner, counts = np.unique(keys, return_inverse=True, return_counts=True)
        if counts[counts >= fewest].sum() > len(ran) / 2:
            break
    usable = np.flatnonzero(counts >= _FEWEST_ROWS)
    weight = np.bincount(owner, data.speed[ran])[usable]  # the instances that might win matter most
    order = usable[np.argsort(random.exponential(size=len(usable)) / weight)][:_MOST_SERIES]
    longest = _MOST_ROWS // min(max(len(order), 1), 40)
    order = order[np.cumsum(counts[order].clip(max=longest)) <= _MOST_ROWS]
    return [ran[owner == number][:longest] for number in order]


class CostModel:
    """How much of a sample of the times a launch leaves unexplained. Arrays have a row for each series."""

    def __init__(self, data: Dataset, series: Sequence[Indices], cus: Expr, occupancy: Expr) -> None:
        sizes = np.array([len(rows) for rows in series])
        self._present = np.arange(sizes.max()) < sizes[:, None]
        rows = np.stack([np.resize(rows, sizes.max()) for rows in series])
        wanted = np.isin(np.arange(len(data.case)), rows, kind="table")
        self.data, self._place = data.rows(wanted), (np.cumsum(wanted) - 1)[rows]
        self._weight = self._present / self.data.time_us[self._place]
        self._case = self.data.case[self._place][self._present]
        self._cus, self._occupancy, self.one = self.values([cus, occupancy, 1])

    @classmethod
    def of(cls, data: Dataset, cus: Expr, occupancy: Expr, seed: int) -> "CostModel | None":
        """None where too few instances have enough times."""
        data = data.cases(splits.sample(data, _MOST_PROBLEMS, "launch"))
        series = _series(data, np.random.default_rng(seed))
        return cls(data, series, cus, occupancy) if len(series) > 1 else None

    def values(self, exprs: Sequence[Expr]) -> list[Singles]:
        return [column[self._place] for column in np.ascontiguousarray(self.data.matrix(exprs).T)]

    def error(self, blocks: Singles, steps: Singles) -> float:
        """The mean error of log time."""
        with np.errstate(all="ignore"):
            per_cu = blocks / self._cus
            turns = np.ceil(per_cu)
            waves = np.ceil(turns / self._occupancy)
            queue = per_cu + turns + waves * np.sqrt(self._occupancy)
            terms = np.empty((len(blocks), 3, blocks.shape[1]))
            terms[:, 0] = self._weight
            np.multiply(queue, self._weight, out=terms[:, 1])
            np.multiply(steps, terms[:, 1], out=terms[:, 2])
            gram = terms @ terms.transpose(0, 2, 1)
            if not np.isfinite(gram).all():
                return np.inf
            gram.reshape(-1, 9)[:, ::4] *= 1 + _RIDGE
            coefficients = np.linalg.solve(gram, terms.sum(axis=2)[..., None]).transpose(0, 2, 1)
        errors = np.log((coefficients @ terms)[:, 0][self._present].clip(0.05).astype(np.float32))
        shared = (np.bincount(self._case, errors) / self.data.sizes)[self._case]
        return float(np.abs(errors - shared).mean() + _LEVEL_WEIGHT * np.abs(shared).mean())


def _placed(launch: Launch) -> Placed:
    return [(_GRID, axis) for axis in launch.grid] + [(_LOOP, axis) for axis in launch.loop]


def _without(axis: Axis, field: str) -> Axis:
    sizes, per = (tuple(name for name in names if name != field) for names in (axis.sizes, axis.per))
    return axis._replace(sizes=sizes, per=per, groups="" if axis.groups == field else axis.groups)


class Search:
    """A local search over launches of `fields`, and of the knobs that may be `tiles` or `shares`, where "" is no split.

    Where `blocks` is known, only the loop is sought.
    """

    def __init__(
        self,
        model: CostModel,
        fields: Sequence[str],
        tiles: Sequence[str],
        shares: Sequence[str],
        blocks: Expr | None = None,
    ) -> None:
        self._model, self._fields = model, fields
        self._stated = None if blocks is None else model.values([blocks])[0]
        self._parts = (_GRID, _LOOP) if blocks is None else (_LOOP,)
        self._shares = dict(
            zip(shares, model.values([knob_value(k) if k else 1 for k in shares]), strict=True)
        )
        sizes = dict(zip(fields, model.values([f"${name}" for name in fields]), strict=True))
        self._divides = {(a, b) for a in fields for b in fields if not (sizes[b] % sizes[a]).any()}
        # As a plain factor, a field that an instance never sees change would only rescale its coefficients.
        self._idle = {name for name in fields if not np.ptp(sizes[name], axis=1).any()}
        knobs = dict(zip(tiles, model.values([*map(knob_value, tiles)]), strict=True))
        self._tiles = [k for k in tiles if not any(np.array_equal(knobs[k], size) for size in sizes.values())]
        self._tiles = self._tiles[:_MOST_TILES]
        self._large = [knob for knob in self._tiles if knobs[knob].min() >= _LEAST_TILE]
        self._counts: dict[Axis, Singles] = {}
        self.errors: dict[Launch, float] = {}

    def _tidy(self, axes: Placed, split: str) -> Launch:
        """One spelling for each launch."""
        parts: tuple[list[Axis], list[Axis]] = [], []
        for part, (sizes, tile, fixed, per, groups, _) in axes:
            fixed = 1 if tile or part == _LOOP else fixed
            if not (len(sizes) == 1 and tile and part == _GRID):
                sizes = tuple(size for size in sizes if size not in self._idle)
            if not (tile or fixed > 1 or per):
                parts[part].extend(Axis((size,)) for size in sizes)
            elif sizes:
                groups = groups if part == _GRID and (tile or fixed > 1) else ""
                uneven = bool(groups) and not any((groups, size) in self._divides for size in sizes)
                parts[part].append(
                    Axis(tuple(sorted(sizes)), tile, fixed, tuple(sorted(per)), groups, uneven)
                )
        return Launch(tuple(sorted(parts[_GRID])), tuple(sorted(parts[_LOOP])), split)

    def _simple_changes(self, axes: Placed, free: Sequence[str]) -> Iterator[Placed]:
        """A field or an axis goes to another place or gets another tile."""
        for field in self._fields:
            moved = [(part, _without(axis, field)) for part, axis in axes]
            yield moved
            for part in self._parts:
                # A field may count in both parts, as the length of a sequence that attends to itself does.
                kept = [(p, _without(axis, field) if p == part else axis) for p, axis in axes]
                yield from ([*x, (part, Axis((field,), t))] for x in (moved, kept) for t in ("", *free))
        for i, (part, axis) in enumerate(axes):
            rest = axes[:i] + axes[i + 1 :]
            for new in self._parts:
                yield from ([*rest, (new, axis._replace(tile=t, fixed=1))] for t in ("", axis.tile, *free))
            for j, (p, other) in enumerate(rest[:i]):
                swapped = (part, axis._replace(tile=other.tile)), (p, other._replace(tile=axis.tile))
                yield [*rest[:j], *swapped, *rest[j + 1 :]]

    def _compound_changes(self, axes: Placed, free: Sequence[str]) -> Iterator[Placed]:
        """An axis gets a fixed tile or more fields."""
        for i, (part, axis) in enumerate(axes):
            rest = axes[:i] + axes[i + 1 :]
            yield from ([*rest, (part, axis._replace(tile="", fixed=size))] for size in _FIXED_TILES)
            others = [field for field in self._fields if field not in axis.fields]
            for field in others:
                taken = [(p, _without(x, field)) for p, x in rest]
                yield [*taken, (part, axis._replace(per=(*axis.per, field)))]
                for tile in [axis.tile] if axis.is_cut else free:
                    grouped = axis._replace(tile=tile, groups=field)
                    yield [*taken, (part, axis._replace(tile=tile, sizes=(*axis.sizes, field)))]
                    yield [*taken, (part, grouped)]
                    for more in others if part == _GRID else ():
                        longer = grouped._replace(sizes=(*axis.sizes, more))
                        if more != field:
                            yield [*((p, _without(x, more)) for p, x in taken), (part, longer)]

    def _next_to(self, launch: Launch, compound: bool) -> Iterator[Launch]:
        axes = _placed(launch)
        tiles = {axis.tile for _, axis in axes} - {""}
        free = [knob for knob in self._tiles if knob not in tiles and knob != launch.split]
        yield from (launch._replace(split=knob) for knob in self._shares if knob not in tiles)
        for changes in (self._simple_changes, self._compound_changes)[: 1 + compound]:
            some = list(changes(axes, free))
            yield from (
                self._tidy(changed, launch.split) for changed in some[:: len(some) // _MOST_CHANGES + 1]
            )

    @np.errstate(over="ignore")  # a product of too many axes is infinite, and so is then its error
    def _try(self, launches: Iterable[Launch]) -> None:
        new, model = {*launches} - self.errors.keys(), self._model
        if len(self._counts) > _MOST_KEPT:
            self._counts.clear()
        if axes := sorted(
            {axis for launch in new for axis in launch.grid + launch.loop} - self._counts.keys()
        ):
            self._counts |= zip(axes, model.values([axis.cut.total for axis in axes]), strict=True)
        for launch in new:
            grid, loop = (
                reduce(np.multiply, (self._counts[axis] for axis in x), model.one) for x in launch[:2]
            )
            shares = self._shares[launch.split]
            blocks = grid * shares if self._stated is None else self._stated
            self.errors[launch] = model.error(blocks, np.ceil(loop / shares))

    def _cost(self, launch: Launch) -> tuple[float, Launch]:
        """Each symbol must earn its place, and more clearly where a few problems may favour it by chance."""
        symbols = bool(launch.split) / 2 + sum(
            len(axis.fields) + (axis.tile not in ("", *self._large)) + 2 * (axis.fixed > 1) + len(axis.per)
            for axis in launch.grid + launch.loop
        )
        price = (1.01 + 0.75 / len(self._model.data)) ** symbols
        price *= _UNEVEN_PRICE ** sum(axis.uneven for axis in launch.grid)
        return (self.errors[launch] + 1e-3) * price, launch

    def _descend(self, starts: Sequence[Launch], width: int, compound: bool) -> Launch:
        seen, expanded = {*starts}, set[Launch]()
        for _ in range(_MOST_ROUNDS):
            self._try(seen)
            best = sorted(seen, key=self._cost)[:width]
            if not (beam := {*best} - expanded) or len(self.errors) > _MOST_TRIED:
                break
            expanded |= beam
            seen = {*best, *(near for launch in beam for near in self._next_to(launch, compound))}
        return best[0]

    def run(self) -> Launch:
        """Large problems show only the product of blocks and steps, so each field gets a start as the loop."""
        varying = [field for field in self._fields if field not in self._idle]
        starts = [
            self._tidy(
                [(int(f == looped), Axis((f,))) for f in varying if int(f == looped) in self._parts], share
            )
            for looped in ("", *varying)
            for share in self._shares
        ]
        self._try(starts)
        by_loop = {start.loop: start for start in sorted(starts, key=self._cost, reverse=True)}
        starts = sorted(by_loop.values(), key=self._cost)
        simple = sorted({self._descend([start], 1, False) for start in starts}, key=self._cost)
        found = {self._descend([start], 1, True) for start in simple[:_FINALISTS] + starts[:_FINALISTS]}
        return self._with_tiles(self._with_tiles(self._descend([*found], _BEAM, True), _GRID), _LOOP)

    def _with_tiles(self, launch: Launch, part: int) -> Launch:
        """Times hardly show a tile that divides its size. A spare large knob is taken for one, unless they deny it."""
        axes = _placed(launch)
        used = {launch.split, *(axis.tile for _, axis in axes)}
        options = [
            self._tidy([*axes[:i], (part, axis._replace(tile=knob)), *axes[i + 1 :]], launch.split)
            for i, (place, axis) in enumerate(axes)
            if place == part and not axis.is_cut and (part == _GRID or not any(x.is_cut for x in launch.loop))
            for knob in self._large
            if knob not in used
        ]
        self._try(options)
        best = min(options, key=self._cost, default=launch)
        return best if self.errors[best] <= _TOLERATED[part] * self.errors[launch] else launch
