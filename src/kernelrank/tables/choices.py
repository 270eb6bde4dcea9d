"""The calls that one group of keys serves, what a key could hold, and each choice's regret on each call."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernelrank.core.expr.program import Floats
from kernelrank.tables.format import Entry, Format, Layer
from kernelrank.tables.lookups import Key, Lookup
from kernelrank.tables.timings import BEHIND, Estimate, Timings
from kernelrank.training.data.dataset import Mask

_PER_OCTAVE = 4
_BEYOND = 4  # how many times the greatest size a table is checked up to
_NEVER_TIMED = 100  # octaves, which is more than any two sizes are apart
_MOST_PAIRS = 64  # of two stages' instances with one `joint`, before they are narrowed down


class Call(NamedTuple):
    """`role` is `workload`, `timed`, `sample` or `guard`.

    Samples stand for the sizes that nobody named. A guard also answers for all sizes up to the next call.
    """

    size: int
    layer: Layer
    role: str


Choice = tuple[tuple[str, int], ...]  # the instance of each stage of a route


class Choices:
    """`regret`, `risk` and `measured` have a row for each of `calls`, and a column for each of `choices`.

    Regret is against the best choice that the format can hold. `measured` is the share of stages that were timed.
    """

    def __init__(
        self,
        format: Format,
        lookup: Lookup,
        timings: Timings,
        named: Mapping[Layer, Mapping[int, str]],
        entries: Iterable[Entry],
    ) -> None:
        """`named` gives each layer's sizes with their roles. What the `entries` hold is among the choices."""
        self._format, self._timings, self._lookup = format, timings, lookup
        self.layers = {layer: {s: timings.of(series) for s, series in layer.stages} for layer in named}
        self.only_winners = timings.only_winners
        calls, parts = list[Call](), defaultdict[str, list[Estimate]](list)
        for layer, roles in named.items():
            own, estimates = self._estimate(layer, roles)
            calls += own
            for stage, estimate in estimates.items():
                parts[stage].append(estimate)
        order = np.argsort([call.size for call in calls], kind="stable")
        self.calls = [calls[i] for i in order]
        self.named = np.array([call.role in ("workload", "timed") for call in self.calls])
        self._stages = {
            stage: Estimate(*(np.concatenate(arrays)[order] for arrays in zip(*found, strict=True)))
            for stage, found in parts.items()
        }
        self._routes = [route for route in format.ROUTES if {*route} <= self._stages.keys()]
        held = [choice for choice in map(self._identify, entries) if choice]
        self.choices = sorted({*held, *(choice for route in self._routes for choice in self._offered(route))})
        self._columns = {choice: column for column, choice in enumerate(self.choices)}
        time, self.risk, self.measured = np.zeros((3, len(calls), len(self.choices)))
        for stage, estimate in self._stages.items():
            columns, instances = self._using(stage)
            time[:, columns] += self._times_us[stage][:, instances]
            self.risk[:, columns] = np.maximum(self.risk[:, columns], estimate.risk[:, instances])
            self.measured[:, columns] += estimate.measured[:, instances]
        self.measured /= [len(choice) for choice in self.choices]
        self.timed: Mask = np.asarray(self.measured.any(axis=1))
        safest = self.risk <= self.risk.min(axis=1, keepdims=True, initial=np.inf)
        # A prediction never goes before a measurement, nor a route before one that was timed nearer to the size.
        evidence = np.where(safest, self.measured - self._octaves(), -np.inf)
        surest = evidence == evidence.max(axis=1, keepdims=True, initial=-np.inf)
        best = np.where(surest, time, np.inf).min(axis=1, keepdims=True, initial=np.inf)
        time = np.where(surest, time, np.maximum(time, best * BEHIND))
        self.regret: Floats = np.where(np.isinf(self.risk), 1, (1 - best / time).clip(0))

    def _estimate(self, layer: Layer, named: Mapping[int, str]) -> tuple[list[Call], dict[str, Estimate]]:
        stages = self.layers[layer]
        roles = dict.fromkeys(self._samples(layer, named), "sample") | dict(named)
        edges = [0, *sorted(roles), _BEYOND * max(roles) + 1] if self._lookup.rounds else []
        gaps = [(low + 1, high - 1) for low, high in pairwise(edges) if high - low > 1]
        # A rule on the size is a bound or a divisor, so two sizes at each end of a gap speak for all of it.
        probes = [size for a, b in gaps for size in (a, min(a + 1, b), max(b - 1, a), b)]
        ends = [size for a, b in gaps for size in (a - 1 or b + 1, b + 1 if b + 1 in roles else a - 1)]
        gap_risk: dict[str, Floats] = {}
        guarded: dict[int, int] = {}
        for stage, timed in stages.items() if gaps else ():
            risk = gap_risk[stage] = timed.risk(probes).reshape(len(gaps), 4, -1).max(axis=1)
            riskier = (risk > timed.risk(ends).reshape(len(gaps), 2, -1).min(axis=1)).any(axis=1)
            riskier[-1] &= np.isfinite(risk[-1]).any()  # where no kernel serves, no table can do better
            guarded |= {size: number for number in np.flatnonzero(riskier).tolist() for size in gaps[number]}
        roles |= dict.fromkeys(guarded, "guard")
        estimates = {stage: timed.estimate([*roles]) for stage, timed in stages.items()}
        for stage, risk in gap_risk.items():
            estimates[stage].risk[len(roles) - len(guarded) :] = risk[[*guarded.values()]]
        return [Call(size, layer, role) for size, role in roles.items()], estimates

    def _samples(self, layer: Layer, named: Iterable[int]) -> list[int]:
        """Evenly spaced in the logarithm, over the named sizes and the model's training range."""
        if not self._lookup.rounds:
            return []
        known = [*named, *self._timings.model.ranges.get(layer.size, ()), *self._lookup.landmarks]
        steps = {round(2 ** (step / _PER_OCTAVE)) for step in range(31 * _PER_OCTAVE)}
        return [
            *self._lookup.landmarks,
            *(size for size in sorted(steps) if min(known) <= size <= max(known)),
        ]

    @cached_property
    def _times_us(self) -> dict[str, Floats]:
        """A stage whose level is unknown is taken to be as long as the others."""
        levels = np.array([estimate.best_us for estimate in self._stages.values()])
        usual = np.nan_to_num(np.fmax.reduce(levels), nan=1)
        return {
            stage: estimate.relative * np.where(np.isnan(level), usual, level)[:, None]
            for (stage, estimate), level in zip(self._stages.items(), levels, strict=True)
        }

    def _octaves(self) -> Floats:
        """How far each call is from the timings of each choice's route. Of routes with none, the first leads."""
        octaves = np.zeros((len(self.calls), len(self.choices)))
        for number, route in enumerate(self._routes):
            farthest = np.max([self._stages[stage].octaves for stage in route], axis=0)
            octaves[:, self._using(route[0])[0]] = np.nan_to_num(farthest, nan=_NEVER_TIMED + number)[:, None]
        return octaves

    def _using(self, stage: str) -> tuple[list[int], list[int]]:
        """The columns that run `stage`, and their instances."""
        found = [(c, i) for c, choice in enumerate(self.choices) for name, i in choice if name == stage]
        return [column for column, _ in found], [instance for _, instance in found]

    def _offered(self, route: Sequence[str]) -> Iterable[Choice]:
        writable = np.array([*self._format.index.values()])
        usable = [
            writable[np.isfinite(self._stages[s].risk[:, writable]).any(axis=0)].tolist() for s in route
        ]
        if len(route) == 1:
            yield from (((route[0], instance),) for instance in usable[0])
            return
        firsts, seconds = defaultdict[Hashable, list[int]](list), defaultdict[Hashable, list[int]](list)
        for groups, instances in zip((firsts, seconds), usable, strict=True):
            for instance in instances:
                groups[self._format.joints[instance]].append(instance)
        for joint, ones in firsts.items():
            others = seconds.get(self._format.partner(joint, seconds), [])
            if len(ones) * len(others) > _MOST_PAIRS:
                ones, others = self._leaders(route[0], ones), self._leaders(route[1], others)
            yield from (((route[0], one), (route[1], other)) for one in ones for other in others)

    def _leaders(self, stage: str, instances: list[int]) -> list[int]:
        """Those that are the best on some run of 1, 2, 4, ... calls in a row, or on all of them."""
        estimate = self._stages[stage]
        cost = (
            1 - 1 / estimate.relative[:, instances] + np.minimum(estimate.risk[:, instances], len(self.calls))
        )
        sums = np.pad(np.cumsum(cost, axis=0), ((1, 0), (0, 0)))
        lengths = {len(cost), *(2**power for power in range(len(cost).bit_length()))}
        best: NDArray[np.intp] = np.concatenate([(sums[n:] - sums[:-n]).argmin(axis=1) for n in lengths])
        return [instances[i] for i in np.unique(best)]

    def _identify(self, entry: Entry) -> Choice | None:
        """The choice that an entry holds, if its configs are the catalog's and may run together."""
        format = self._format
        for route in (route for route in self._routes if {*route} <= entry.configs.keys()):
            found = [format.index.get(format.identity(entry.configs[stage]), -1) for stage in route]
            joints = [format.joints[instance] for instance in found if instance >= 0]
            if len(joints) == len(route) and format.partner(joints[0], joints[-1:]) == joints[-1]:
                return tuple(zip(route, found, strict=True))
        return None

    def column_of(self, entry: Entry) -> int | None:
        return self._columns.get(self._identify(entry) or ())

    def at(self, key: Key) -> range:
        """The calls of exactly this size, by row."""
        if not isinstance(key, int):
            return range(0)
        return range(
            *(side(self.calls, key, key=lambda call: call.size) for side in (bisect_left, bisect_right))
        )

    def landing(self, keys: Collection[Key]) -> dict[Key | None, list[int]]:
        """The calls that each key serves, by row. Those of None miss."""
        rows = defaultdict(list)
        for row, call in enumerate(self.calls):
            rows[self._lookup.find(call.size, keys)].append(row)
        return rows

    def condemns(self, entry: Entry, layer: Layer, size: int) -> bool:
        """Whether a kernel of the entry is known to be wrong or to fail there, though others may not be ours."""
        format = self._format
        return any(
            self.layers[layer][stage].condemns(instance, size)
            for stage, config in entry.configs.items()
            if stage in self.layers[layer]
            and (instance := format.index.get(format.identity(config))) is not None
        )

    def refuses(self, entry: Entry, row: int) -> bool:
        """The same for one call, of which a complete sweep may also show that the entry does not serve it."""
        column, (size, layer, _) = self.column_of(entry), self.calls[row]
        if column is None:
            return self.condemns(entry, layer, size)
        return bool(np.isinf(self.risk[row, column])) and (
            self.timed[row] or self.condemns(entry, layer, size)
        )

    def best_us(self, row: int) -> float:
        """The measured time of the call's best choice, or 0."""
        return sum(self.entry(int(self.regret[row].argmin()), [row]).times_us) if self.timed[row] else 0

    def entry(self, column: int, rows: Iterable[int]) -> Entry:
        """With the times of the first of these calls on which all its stages have one."""
        choice = self.choices[column]
        configs = {stage: self._format.configs[instance] or {} for stage, instance in choice}
        for row in rows:
            if all(self._stages[stage].recorded[row, instance] for stage, instance in choice):
                return Entry(configs, [float(self._times_us[stage][row, i]) for stage, i in choice])
        return Entry(configs)
