"""Random problems of an operation: layers of real networks, neighbours of a problem, and free draws.

Each draw is a problem's fields. A few draws are impossible, and the caller's parser refuses those.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import permutations
from random import Random
from typing import TYPE_CHECKING, Any

from kernelrank.core.expr.expressions import evaluator
from kernelrank.core.records.operation import Operation
from kernelrank.core.records.problem import MAX_EXTENT, Problem

if TYPE_CHECKING:  # the dispatcher imports this module, and numpy.random is slow to load
    from numpy.random import Generator

Fields = dict[str, Any]

FROM_OTHER = 0.6  # the chance for each extent of a blend that it comes from the other problem
_WIDEST_VECTOR = 8
_FEWEST_VALUES = 12  # of a field that is a size and not a kind of problem, as a head size is
_MOST_OBSERVED = 16


def between(random: Random, low: float, high: float) -> int:
    """Uniform in the logarithm."""
    return round(math.exp(random.uniform(math.log(low), math.log(high))))


def aligned(random: Random, value: float) -> int:
    """Mostly a multiple of 8 or more, as in real use, but often enough not, since kernels branch on it."""
    multiple = random.choices((1, 2, 4, 8, 16, 32, 64), (2, 1, 1, 5, 3, 3, 3))[0]
    return max(round(value / multiple) * multiple if value >= multiple else round(value), 1)


def scaled(random: Random, value: int) -> int:
    return aligned(random, value * 2 ** random.uniform(-1, 1))


def jitter(value: int, spread: float, random: "Generator") -> int:
    return max(1, round(value * 2 ** random.normal(0, spread)))


def _vector(extent: int) -> int:
    return min(extent & -extent, _WIDEST_VECTOR)


def blended(own: int, other: int, jittered: bool, random: "Generator") -> int:
    """`own`, or about `other`. The same vector widths divide it, so that the same instances serve it."""
    value, vector = own, _vector(own)
    odd = vector < _WIDEST_VECTOR
    if odd and own < 16:  # such as an image's three colours, which are a kind of problem and not a size
        return own
    if random.random() < FROM_OTHER:
        value = other if _vector(other) == vector else vector * (max(1, round(other / vector)) | odd)
    if jittered and random.random() < 0.6:
        unit = min(value & -value, 64 if random.random() < 0.6 else _WIDEST_VECTOR)
        value = unit * (jitter(value // unit, 0.5, random) | odd)
    return value


class Sampler(ABC):
    """A draw has no type or layout: the caller chooses among `dtypes` and `layouts`, where there are any.

    `lacks` names the fields that it cannot draw. With any, only a user's own problems can be varied.
    """

    dtypes: Sequence[str] = ("bf16", "fp16", "fp32")
    layouts: Sequence[str] = ()
    lacks: Sequence[str] = ()
    baked_fields: Sequence[str] = ()
    has_layers = True
    varies = True

    @abstractmethod
    def real(self, random: Random) -> Fields:
        """A layer of a real network."""

    @abstractmethod
    def neighbour(self, random: Random, fields: Mapping[str, Any]) -> Fields:
        """Sizes move by up to a factor of two."""

    @abstractmethod
    def free(self, random: Random) -> Fields: ...

    @abstractmethod
    def blend(self, fields: Fields, other: Fields, jittered: bool, random: "Generator") -> None:
        """Give `fields` some of `other`'s sizes, so that the same instances still serve it."""

    def baked(self, random: Random, geometry: Mapping[str, int]) -> Fields:
        """A layer with the geometry that some kernel is built for. Its keys are among `baked_fields`."""
        return self.real(random)

    def allows(self, fields: Mapping[str, Any]) -> bool:
        """Whether a draw that the parser accepts makes sense."""
        return True


class DeclaredSampler(Sampler):
    """It follows the declaration's `layers`, `vary` and `require`."""

    def __init__(self, operation: Operation) -> None:
        self._operation = operation
        self._vary = {name: entry for name, entry in operation.vary.items() if name != "dtype"}
        self._ranges = {name: entry for name, entry in self._vary.items() if "max" in entry}
        self._conditions = [evaluator(operation.expression(text)) for text in operation.require]
        self._layers = operation.layers or [{}]
        self.has_layers, self.varies = bool(operation.layers), bool(self._ranges)
        stated = {*self._vary, *(name for name in operation.fields if all(name in x for x in self._layers))}
        self.lacks = [name for name in operation.fields if name not in (*stated, "dtype")]
        if "dtype" in operation.vary:
            self.dtypes = operation.vary["dtype"].get("values", ())
        elif "dtype" in stated or "dtype" not in operation.fields:
            self.dtypes = ()

    def _within(self, name: str, value: float) -> int:
        low, high, step = (self._ranges[name][key] for key in ("min", "max", "multiple"))
        return int(min(max(round(value / step), -(-low // step)), high // step) * step)

    def _completed(self, random: Random, layer: Mapping[str, Any], powers_of_two: float) -> Fields:
        fields = dict(layer)
        for name, entry in self._vary.items():
            if name in fields:
                continue
            if "values" in entry:
                fields[name] = random.choice(entry["values"])
            elif entry.get("often") in fields and random.random() < 0.6:
                fields[name] = self._within(name, fields[entry["often"]])
            else:
                size = between(random, entry["min"], entry["max"])
                even = (
                    2 ** round(math.log2(size)) if random.random() < powers_of_two else aligned(random, size)
                )
                fields[name] = self._within(name, even)
        return fields

    def real(self, random: Random) -> Fields:
        return self._completed(random, random.choice(self._layers), 0.5)

    def free(self, random: Random) -> Fields:
        layer = {name: value for name, value in random.choice(self._layers).items() if name not in self._vary}
        return self._completed(random, layer, 0)

    def _keep_equal(self, before: Mapping[str, Any], after: Fields) -> None:
        for name, entry in self._ranges.items():
            if (other := entry.get("often")) in before and before.get(name) == before[other]:
                after[name] = self._within(name, after[other])

    def _sizes(self, fields: Mapping[str, Any]) -> list[str]:
        return [name for name in self._ranges if type(fields.get(name)) is int and fields[name] > 0]

    def neighbour(self, random: Random, fields: Mapping[str, Any]) -> Fields:
        moved, names = dict(fields), self._sizes(fields)
        for name in random.sample(names, random.randint(1, len(names))) if names else ():
            moved[name] = self._within(name, scaled(random, fields[name]))
        self._keep_equal(fields, moved)
        return moved

    def blend(self, fields: Fields, other: Fields, jittered: bool, random: "Generator") -> None:
        before = dict(fields)
        for name in self._sizes(fields):
            size = (
                blended(fields[name], other[name], jittered, random)
                if name in self._sizes(other)
                else fields[name]
            )
            step = self._ranges[name]["multiple"]
            fields[name] = size if fields[name] % step else max(round(size / step), 1) * step
        self._keep_equal(before, fields)

    def allows(self, fields: Mapping[str, Any]) -> bool:
        return all(holds(fields) for holds in self._conditions)


class ObservedSampler(DeclaredSampler):
    """For an operation that does not say what may vary: its own `problems` show which fields are free sizes.

    Those have many values, and neither divide another field nor are divided by one, as numbers of heads are.
    A draw keeps every order between two fields that always held, and is not much larger than the largest problem.
    """

    def __init__(self, operation: Operation, problems: Sequence[Problem]) -> None:
        rows = [problem.fields for problem in problems]
        columns = {name: [row.get(name, 0) for row in rows] for name in rows[0]}
        sizes = {
            name: values
            for name, values in columns.items()
            if len({*values}) > 1 and all(type(x) is int and 0 < x <= MAX_EXTENT for x in values)
        }
        sizes = dict(sorted(sizes.items(), key=lambda item: (-len({*item[1]}), item[0]))[:_MOST_OBSERVED])
        pairs = {(a, b): list(zip(sizes[a], sizes[b], strict=True)) for a, b in permutations(sizes, 2)}
        self._ordered = [names for names, both in pairs.items() if all(x <= y for x, y in both)]
        self._names, self._largest = (
            list(sizes),
            max(map(math.prod, zip(*sizes.values(), strict=True)), default=1),
        )
        linked = {
            name
            for (a, b), both in pairs.items()
            if all(y % x == 0 for x, y in both) and math.gcd(*sizes[b]) % math.lcm(*sizes[a])
            for name in (a, b)
        }
        vary: dict[str, dict[str, Any]] = {}
        for name, values in sizes.items():
            if name not in linked and len({*values}) >= min(_FEWEST_VALUES, max(len(rows) // 2, 4)):
                equal = [
                    other for other in vary if sum(x == y for x, y in pairs[name, other]) > len(rows) / 4
                ]
                vary[name] = {"max": MAX_EXTENT, "multiple": math.gcd(*values)}
                vary[name] |= {"often": equal[0]} if equal else {}
        super().__init__(Operation(operation.name, list(sizes), vary=vary))
        self._declared = DeclaredSampler(operation)

    def allows(self, fields: Mapping[str, Any]) -> bool:
        ordered = all(fields[a] <= fields[b] for a, b in self._ordered)
        small = math.prod(fields[name] for name in self._names) <= 2 * self._largest
        return ordered and small and self._declared.allows(fields)


def scalar_neighbour(random: Random, fields: Mapping[str, Any], examples: Sequence[Problem]) -> Fields:
    """For an operation that we know nothing of: move only what differs between two of the user's problems."""
    other, moved = random.choice(examples).fields, dict(fields)
    for name, value in fields.items():
        theirs = other.get(name, value)
        if theirs != value and random.random() < 0.5:
            sizes = type(value) is type(theirs) is int and min(value, theirs) > 0
            moved[name] = theirs
            if sizes and random.random() < 0.7:  # between the two, keeping their common alignment
                step = math.gcd(value, theirs)
                moved[name] = between(random, value / step, theirs / step) * step
    return moved
