"""The keys, and the choice for each, with the least total cost under a lookup.

Both searches are exact, except that among very many sizes only some are tried as nearest keys.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kernelrank.core.expr.program import Floats
from kernelrank.tables.lookups import FirstPresent, Key, Lookup

# Two columns follow those of the choices. `NOTHING` is a lookup that misses, or an entry that no choice can
# replace. `KEPT` is an entry that is not ours to change.
NOTHING, KEPT = -2, -1
_REWARD = 200  # in prices of a key
_MOST_CANDIDATES = 512  # the search for nearest keys takes time in the square of this


@dataclass(frozen=True)
class Task:
    """`cost` has a row for each of the ascending `sizes`, and is infinite where a choice must not serve one.

    `present` has the keys that the table has already, and whether each must keep its entry. A new key has a
    `price`, but those in `wanted` earn a reward.
    """

    lookup: Lookup
    sizes: Sequence[int]
    exact: Sequence[bool]
    cost: Floats
    present: Mapping[Key, bool]
    price: float
    wanted: Collection[Key] = ()

    def opening(self, key: Key) -> Floats:
        """The cost of having `key` at all, for each column."""
        cost = np.full(self.cost.shape[1], np.inf)
        if self.present.get(key):
            cost[KEPT] = 0
        elif key in self.present:
            cost[:KEPT] = 0
        else:
            cost[:NOTHING] = -_REWARD * self.price if key in self.wanted else self.price
        return cost


def search(task: Task, most_keys: int | None = None) -> dict[Key, int]:
    """Each key's column. The result is empty if the lookup must hit, and some size has no choice.

    For `most_keys`, the price of a key is raised until they fit, or no more can go.
    """

    def solve(task: Task) -> dict[Key, int]:
        found = _in_tree(task, task.lookup) if isinstance(task.lookup, FirstPresent) else _nearest(task)
        width = task.cost.shape[1]
        return {key: column - width if column - width >= NOTHING else column for key, column in found.items()}

    table = solve(task)
    if most_keys is None or len(table) <= most_keys:
        return table
    low, high = task.price, float(task.cost[:, NOTHING].max())
    table = solve(replace(task, price=high, wanted=()))
    while high > 1.02 * low and len(table) < most_keys:
        middle = (low * high) ** 0.5
        if len(found := solve(replace(task, price=middle, wanted=()))) <= most_keys:
            table, high = found, middle
        else:
            low = middle
    return table


def _in_tree(task: Task, lookup: FirstPresent) -> dict[Key, int]:
    """A key's parent is the one tried next. An absent key passes its sizes on to the parent's choice."""
    certain = {*task.present, *lookup.required(task.present)}
    own: dict[Key, Floats] = defaultdict(lambda: np.zeros(task.cost.shape[1]))
    barred: dict[Key, Floats] = defaultdict(lambda: np.zeros(task.cost.shape[1]))
    children: dict[Key | None, dict[Key, None]] = defaultdict(dict)
    for size, exact, row in zip(task.sizes, task.exact, task.cost, strict=True):
        keys = lookup.options(size, exact, task.present)
        own[keys[0]] += row
        for key, parent in zip(keys, [*keys[1:], None], strict=True):
            if lookup.fine_keys and not exact:  # its neighbours may reach this key, though it has a finer one
                barred[key][np.isinf(row)] = np.inf
            children[None if key in certain else parent][key] = None
            if key in certain:
                break
    choice: dict[Key, int] = {}
    written: dict[Key, np.typing.NDArray[np.bool_]] = {}

    def settle(key: Key) -> Floats:
        """The least cost of the sizes under `key`, for each column that they would otherwise inherit."""
        absent = sum(map(settle, children[key]), own[key])
        present = absent + task.opening(key) + barred[key]
        choice[key] = int(present.argmin())
        written[key] = (present[choice[key]] < absent) | (key in certain)
        return np.where(written[key], present[choice[key]], absent)

    table: dict[Key, int] = {}

    def assign(key: Key, inherited: int) -> None:
        if written[key][inherited]:
            inherited = table[key] = choice[key]
        for child in children[key]:
            assign(child, inherited)

    for root in list(children[None]):
        if np.isinf(settle(root)[NOTHING]):
            return {}
        assign(root, NOTHING)
    return table


def _nearest(task: Task) -> dict[Key, int]:
    """Walk up the candidate keys. Between two keys in a row, the sizes up to the midpoint take the lower."""
    sizes, barred = np.array(task.sizes), np.isinf(task.cost)
    keys = np.unique(sizes)
    if len(keys) > _MOST_CANDIDATES:  # half of them by weight, and half spread over the range
        heaviest = sizes[np.argsort(-task.cost[:, NOTHING], kind="stable")[: _MOST_CANDIDATES // 2]]
        spread = np.searchsorted(keys, np.geomspace(keys[0], keys[-1], _MOST_CANDIDATES // 2))
        keys = np.union1d(heaviest, keys[spread.clip(max=len(keys) - 1)])
    keys = np.array(sorted({*keys.tolist(), *map(int, task.present), *map(int, task.wanted)}))
    sums, bars = (
        np.pad(np.cumsum(a, axis=0), ((1, 0), (0, 0))) for a in (np.where(barred, 0, task.cost), barred)
    )

    def span(start: np.typing.ArrayLike, end: np.typing.ArrayLike) -> Floats:
        start, end = np.asarray(start), np.asarray(end)
        return np.where(bars[end] > bars[start], np.inf, sums[end] - sums[start])

    # `least[j, c]`: all sizes up to key j, if it is there and holds c.
    ends = np.searchsorted(sizes, keys, side="right")
    least = np.empty((len(keys), task.cost.shape[1]))
    came_from = np.full((2, *least.shape), -1, np.int32)
    last_present = -1
    for j, key in enumerate(keys.tolist()):
        least[j] = span(0, ends[j]) if last_present < 0 else np.inf
        if len(before := np.arange(max(last_present, 0), j)):
            middles = np.searchsorted(sizes, (keys[before] + key) // 2, side="right")
            lower = least[before] + span(ends[before], middles)
            both = lower.min(axis=1, keepdims=True) + span(middles, ends[j])
            best = both.argmin(axis=0)
            better = (lowest := both.min(axis=0)) < least[j]
            least[j, better] = lowest[better]
            came_from[:, j, better] = before[best[better]], lower.argmin(axis=1)[best[better]]
        least[j] += task.opening(key)
        last_present = j if key in task.present else last_present
    total = least + span(ends, len(sizes))
    total[: max(last_present, 0)] = np.inf
    j, column = divmod(int(total.argmin()), total.shape[1])
    table: dict[Key, int] = {}
    while j >= 0 and np.isfinite(total.min()):
        table[int(keys[j])] = column
        j, column = came_from[:, j, column].tolist()
    return table
