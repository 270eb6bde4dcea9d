"""Orders of a catalog whose every beginning is a good smaller catalog. Pure functions of a matrix.

A *unit* is a set of instances that stay or go together. `speed` has a row for each unit and a column for
each problem, and holds the unit's best speed as a share of the problem's best, or 0 where it cannot run.
"""

import heapq
from dataclasses import dataclass

import numpy as np

from kernelrank.core.expr.program import Floats, Indices
from kernelrank.training.data.dataset import Mask, Singles

_BLOCK = 256  # units at a time, so that no step copies the whole matrix
_EXCESS_WEIGHT = 30  # how much more a loss counts once it nears the limit on the worst
_NEAR_WORST = 0.5
_CLEARLY = 1.05


@dataclass(frozen=True, eq=False)
class Constraints:
    """`size` counts each unit's instances. `forced` units stay, and so does a unit of each column of `needs`."""

    size: Indices
    forced: Mask
    needs: Mask
    worst: float = 1.0

    def penalty(self, speed: Singles) -> Singles:
        """Convex in the loss, so a unit's worth can only fall as others are added."""
        loss = 1 - speed
        if self.worst >= 1:
            return loss
        excess: Singles = np.maximum(loss - np.float32(_NEAR_WORST * self.worst), 0)
        return loss + _EXCESS_WEIGHT * excess


@dataclass(frozen=True, eq=False)
class KeepOrder:
    """Every unit. The first `floor` are the fewest that serve every problem and meet the constraints."""

    units: Indices
    floor: int

    def lengths(self, constraints: Constraints) -> Indices:
        """For each number of instances from 0, how many units that allows."""
        running = np.cumsum(constraints.size[self.units])
        return np.maximum(np.searchsorted(running, np.arange(running[-1] + 1), "right"), self.floor)

    def speeds(self, speed: Singles) -> Singles:
        """Row i is each problem's best speed among the first i + 1 units."""
        result = speed[self.units]
        for row in range(1, len(result)):
            np.maximum(result[row - 1], result[row], out=result[row])
        return result


def _cover(speed: Singles, constraints: Constraints) -> list[int]:
    """The forced units, then each time the one that serves most of what is left, and of those the fastest."""
    chosen = np.flatnonzero(constraints.forced).tolist()
    mean_speed = speed.mean(axis=1)
    for matrix in (speed > 0, constraints.needs):
        open_ = matrix.any(axis=0) & ~matrix[chosen].any(axis=0)
        counts = np.count_nonzero(matrix & open_, axis=1)
        while open_.any():
            unit = int(np.argmax(counts / constraints.size + 1e-3 * mean_speed))
            chosen.append(unit)
            met = open_ & matrix[unit]
            counts -= np.count_nonzero(matrix[:, met], axis=1)
            open_ &= ~met
    return chosen


def _grow(speed: Singles, constraints: Constraints, start: list[int]) -> list[int]:
    """Add the unit that helps most for its size, until none helps. A stale gain is an upper bound."""
    chosen, penalty = list(start), constraints.penalty(speed[start].max(axis=0))

    def gains(units: slice) -> Floats:
        reduction: Floats = (
            np.maximum(penalty - constraints.penalty(speed[units]), 0).sum(axis=1) / constraints.size[units]
        )
        return reduction

    first = np.concatenate([gains(slice(at, at + _BLOCK)) for at in range(0, len(speed), _BLOCK)])
    heap = [(-gain, unit) for unit, gain in enumerate(first.tolist()) if gain > 0]
    heapq.heapify(heap)
    while heap:
        unit = heapq.heappop(heap)[1]
        gain = float(gains(slice(unit, unit + 1))[0])
        if gain > 0 and heap and (-gain, unit) > heap[0]:
            heapq.heappush(heap, (-gain, unit))
        elif gain > 0:
            chosen.append(unit)
            np.minimum(penalty, constraints.penalty(speed[unit]), out=penalty)
    return chosen


def _shrink(speed: Singles, constraints: Constraints, units: Indices) -> tuple[list[int], list[int]]:
    """Drop the unit that is missed least, until none may go. Returns those left, and the others, last first.

    This undoes the mistake of growing, which takes all-rounders early that later specialists make needless.
    """
    own, needs = np.ascontiguousarray(speed[units].T), constraints.needs[units]
    alive, count = np.ones(len(units), bool), len(units)

    def leaders(problems: Indices) -> tuple[Indices, Indices, Singles, Mask]:
        """The best two units of each problem, what losing the first would cost, and whether it is the last."""
        part, rows = own[problems] * alive, np.arange(len(problems))
        first = part.argmax(axis=1)
        best, part[rows, first] = part[rows, first], 0
        second = part.argmax(axis=1)
        return (
            first,
            second,
            constraints.penalty(part[rows, second]) - constraints.penalty(best),
            part[rows, second] == 0,
        )

    first, second, loss, last = leaders(np.arange(len(own)))
    bound, spare = constraints.forced[units].copy(), needs.sum(axis=0)
    bound |= needs[:, spare == 1].any(axis=1)
    dropped: list[int] = []
    while True:
        bound[first[last]] = True
        cost = np.where(alive & ~bound, np.bincount(first, loss, count) / constraints.size[units], np.inf)
        unit = count - 1 - int(np.argmin(cost[::-1]))  # of equals, the one that came last
        if np.isinf(cost[unit]):
            return units[alive].tolist(), dropped[::-1]
        alive[unit] = False
        dropped.append(int(units[unit]))
        spare -= needs[unit]
        bound |= needs[:, needs[unit] & (spare == 1)].any(axis=1)
        hit = np.flatnonzero((first == unit) | (second == unit))
        first[hit], second[hit], loss[hit], last[hit] = leaders(hit)


def orders(speed: Singles, constraints: Constraints) -> list[KeepOrder]:
    """One by growing and one by shrinking. Units that no problem needs follow, the nearest to winning first."""
    start = _cover(speed, constraints)
    grown = _grow(speed, constraints, start)
    left, dropped = _shrink(speed, constraints, np.array(grown))
    top_speed = np.concatenate([speed[at : at + _BLOCK].max(axis=1) for at in range(0, len(speed), _BLOCK)])
    rest = np.argsort(-top_speed, kind="stable")
    rest = rest[~np.isin(rest, grown)].tolist()
    return [
        KeepOrder(np.array(left + dropped + rest), len(left)),
        KeepOrder(np.array(grown + rest), len(start)),
    ]


class SubsetsBySize:
    """For each number of instances, the better of the two orders on the problems that it was given."""

    def __init__(self, speed: Singles, constraints: Constraints) -> None:
        self._orders = orders(speed, constraints)
        self._lengths = np.stack([order.lengths(constraints) for order in self._orders])
        sizes = np.stack([np.cumsum(constraints.size[order.units]) for order in self._orders])
        sizes = np.take_along_axis(sizes, self._lengths - 1, axis=1)
        penalties = np.stack([_penalties(speed, order, constraints) for order in self._orders])
        penalties[1] *= _CLEARLY  # changing orders for a small gain would only make the sizes disagree
        excess = np.maximum(sizes - np.arange(sizes.shape[1]), 0)
        self._choice = np.lexsort((np.take_along_axis(penalties, self._lengths - 1, axis=1), excess), axis=0)[
            0
        ]
        self.fewest = int(sizes[:, 0].min())

    def units(self, size: int) -> Indices:
        which = int(self._choice[size])
        return self._orders[which].units[: self._lengths[which, size]]

    def losses(self, speed: Singles) -> Singles:
        """A row for each number of instances from 0, and a column for each of `speed`'s problems."""
        result = np.empty((len(self._choice), speed.shape[1]), np.float32)
        for which, order in enumerate(self._orders):
            sizes = self._choice == which
            result[sizes] = order.speeds(speed)[self._lengths[which, sizes] - 1]
        return np.subtract(1, result, out=result)


def _penalties(speed: Singles, order: KeepOrder, constraints: Constraints) -> Floats:
    """The summed penalty after each unit."""
    best, result = np.zeros(speed.shape[1], np.float32), np.zeros(len(order.units))
    for place, unit in enumerate(order.units):
        result[place] = constraints.penalty(np.maximum(best, speed[unit], out=best)).sum(dtype=np.float64)
        if not result[place]:
            break
    return result
