"""What one group of keys should hold, given the entries that are there, and what that costs."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kernelrank.core.errors import InputError
from kernelrank.core.expr.program import Floats
from kernelrank.tables.choices import Choices
from kernelrank.tables.format import Entry, Format, Group, Layer, Table
from kernelrank.tables.lookups import FirstPresent, Key
from kernelrank.tables.search import KEPT, NOTHING, Task, search
from kernelrank.tables.timings import UNPROVEN, Timings

# A role's weight, as a share of the lightest call of the role before. So samples decide only where timings do not.
_TIMED_SHARE, _SAMPLE_SHARE = 1e-2, 1e-4
_LEAST_COUNT = 1e-5  # as a share of the whole workload, below which sums would lose the samples
_LEAST_GAIN = 0.02  # of regret on one sample, for which a key is worth having
# The regret that is assumed where the library's default runs. For a named size, any kernel that may serve it is
# better. For a sample, only a proven one is.
_MISS = {"workload": 2.0, "timed": 2.0, "sample": UNPROVEN / 2, "guard": 0.0}
BASES = ("predicted", "partly measured", "measured")


class Written(NamedTuple):
    """One key of the result. `action` is `added`, `replaced`, `unchanged`, `kept` or `removed`.

    `basis` says what chose its `instances`, and is empty for an entry that is not ours. It is `unproven` if
    nothing shows that they serve every size that lands on it.
    """

    key: Key
    action: str
    basis: str = ""
    instances: tuple[str, ...] = ()
    unproven: bool = False
    note: str = ""


class Outcome(NamedTuple):
    """One call under the library's lookup. A regret is None for a miss, and NaN for a config that is not ours."""

    role: str
    basis: str
    weight: float
    new: float | None
    old: float | None


@dataclass
class Plan:
    """`faults` are those of the entries that are there now, and `remaining` those that the changes leave."""

    changes: dict[Key, Entry | None] = field(default_factory=dict)
    keys: list[Written] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    remaining: list[str] = field(default_factory=list)


def _basis(share: float) -> str:
    return BASES[int(share > 0) + int(share == 1)]


class Planner:
    """`counts` gives each layer's sizes: with how often the workload has them, or 0 for one that is only timed."""

    def __init__(
        self,
        format: Format,
        timings: Timings,
        table: Table,
        group: Group,
        counts: Mapping[Layer, Mapping[int, int]],
    ) -> None:
        self.format, self.timings, self.lookup = format, timings, format.lookup(group)
        self.old, self.consulted = dict(table.groups[group]), format.consulted(table, group)
        roles = {
            layer: {size: "workload" if count else "timed" for size, count in sizes.items()}
            for layer, sizes in counts.items()
        }
        self.found = Choices(format, self.lookup, timings, roles, self.consulted.values())
        self.calls = self.found.calls
        self.counts = np.array([counts[call.layer].get(call.size, 0) for call in self.calls], float)
        self.named = np.array([call.role in ("workload", "timed") for call in self.calls])
        self.timed = self.found.measured.any(axis=1)

    def _column(self, entry: Entry) -> int | None:
        return self.found.column.get(self.found.identify(entry) or ())

    def _landing(self, entries: Mapping[Key, Entry]) -> dict[Key | None, list[int]]:
        """The calls that each key serves, by row."""
        keys = {size: self.lookup.find(size, entries) for size in {call.size for call in self.calls}}
        rows = defaultdict(list)
        for row, call in enumerate(self.calls):
            rows[keys[call.size]].append(row)
        return rows

    def _at(self, key: Key) -> list[int]:
        return [row for row, call in enumerate(self.calls) if call.size == key]

    def _barred_at(self, key: Key, entry: Entry) -> bool:
        """Whether the entry's kernels must not serve the key's own size."""
        choice = self.found.identify(entry)
        if not choice or not isinstance(key, int):
            return False
        stages = [dict(layer.stages) for layer in dict.fromkeys(call.layer for call in self.calls)]
        return any(
            np.isinf(self.timings.of(s[stage]).risk([key])[0, i]) for s in stages for stage, i in choice
        )

    def _must_keep(self, key: Key, entry: Entry) -> bool:
        """Another tuner's winner gives way only to a measurement, and then not to a slower one."""
        if entry.elsewhere:
            return True
        own = [
            r for r in np.flatnonzero(self.timed).tolist() if self.lookup.own_key(self.calls[r].size) == key
        ]
        if self._column(entry) is not None:
            return bool(entry.times_us) and not own and not self._barred_at(key, entry)
        if not entry.times_us:
            return not own and not self.format.TIMED
        ours = [
            self.found.entry(int(self.found.regret[row].argmin()), [row])
            for row in self._at(key)
            if row in own
        ]
        return not any(sum(entry.times_us) >= sum(best.times_us) > 0 for best in ours)

    def _weights(self) -> Floats:
        counts = np.where(
            self.counts > 0, (self.counts / max(self.counts.sum(), 1)).clip(_LEAST_COUNT), np.inf
        )
        timed = counts.min() * _TIMED_SHARE if self.counts.any() else 1 / len(counts)
        return np.where(self.counts > 0, counts, np.where(self.named, timed, timed * _SAMPLE_SHARE))

    def _task(self, old: Mapping[Key, Entry]) -> Task:
        weights, miss = self._weights(), np.array([_MISS[call.role] for call in self.calls])
        cost = np.column_stack([self.found.regret + self.found.risk, miss, miss * self.named])
        present = {key: self._must_keep(key, entry) for key, entry in old.items()}
        # A row that records a time is worth having even where a rounder key holds the same.
        wanted = {
            self.lookup.own_key(self.calls[r].size) for r in np.flatnonzero(self.timed & self.format.TIMED)
        }
        sizes, price = (
            [call.size for call in self.calls],
            weights[self.named].min() * _SAMPLE_SHARE * _LEAST_GAIN,
        )
        exact = [named or size in old for named, size in zip(self.named.tolist(), sizes, strict=True)]
        return Task(self.lookup, sizes, exact, cost * weights[:, None], present, price, wanted)

    def plan(self, replace: bool = False, most_keys: int | None = None) -> Plan:
        """With `replace`, the entries that are there play no part. An InputError says why nothing can be written."""
        old = {key: entry for key, entry in self.old.items() if entry.elsewhere or not replace}
        task = self._task(old)
        columns = search(task, most_keys) if self.found.choices else {}
        if not columns and not old:
            stuck = self.calls[int(np.isinf(self.found.risk).all(axis=1).argmax())]
            raise InputError(
                f"no kernel is known to be right for {stuck.layer.stages[0][1].at(stuck.size)}, "
                "and for all else that would share its key"
            )
        needed = self.lookup.required(old) if isinstance(self.lookup, FirstPresent) else ()
        ours = {key: column for key, column in columns.items() if column >= 0}
        while True:
            new = self._ordered(old | {key: self.found.entry(c, self._at(key)) for key, c in ours.items()})
            landing = self._landing(new)
            idle = [key for key in ours if not landing[key] and key not in needed]
            # A lookup may reach a key in a way that the search does not follow, where another key is missing.
            unsafe = [
                key for key, column in ours.items() if np.isinf(self.found.risk[landing[key], column]).any()
            ]
            if not idle and not unsafe:
                break
            ours = {key: column for key, column in ours.items() if key not in (*idle, *unsafe)}
        if not self.lookup.must_hit:  # the library's default is better than a wrong kernel
            wrong = [k for k, e in old.items() if k not in ours and not e.elsewhere and self._barred_at(k, e)]
            new = {key: entry for key, entry in new.items() if key not in wrong}
            landing = self._landing(new)
        plan = Plan(outcomes=self._outcomes(new, landing), faults=self._faults(self.old))
        plan.remaining = self._faults(new)
        for key in self._ordered(self.old | new):
            before, after = self.old.get(key), new.get(key)
            if after and key in ours:
                same = (
                    before and self._column(before) == ours[key] and (before.times_us or not after.times_us)
                )
                action = "unchanged" if same else "replaced" if before else "added"
                plan.keys.append(self._written(key, action, ours[key], landing[key], task))
            elif after:
                plan.keys.append(Written(key, "kept", note=self._why_kept(after, columns.get(key, KEPT))))
            else:
                plan.keys.append(Written(key, "removed"))
            if plan.keys[-1].action not in ("unchanged", "kept"):
                plan.changes[key] = after
        return plan

    def _ordered(self, entries: Mapping[Key, Entry]) -> dict[Key, Entry]:
        return dict(sorted(entries.items(), key=lambda item: self.lookup.place(item[0])))

    def _written(self, key: Key, action: str, column: int, rows: list[int], task: Task) -> Written:
        """The basis is that of the calls that weigh the most in the choice."""
        weights = defaultdict[str, float](float)
        for row in rows:
            weights[_basis(self.found.measured[row, column])] += task.cost[row, NOTHING]
        labels = dict.fromkeys(self.format.instances[i].label for _, i in self.found.choices[column])
        basis = max(weights, key=weights.__getitem__, default=BASES[0])
        return Written(key, action, basis, tuple(labels), bool(self.found.risk[rows, column].any()))

    def _why_kept(self, entry: Entry, column: int) -> str:
        if entry.elsewhere:
            return f"it is in {entry.elsewhere.name}, which the library merges with this file"
        if column == NOTHING:
            return "no kernel is known to be right for every size that lands on it"
        return (
            "it has a measured time that we do not beat"
            if entry.times_us
            else "we have no timing of this size"
        )

    def _faults(self, entries: Mapping[Key, Entry]) -> list[str]:
        faults = []
        for key, rows in self._landing(entries).items():
            if key is not None and (column := self._column(entries[key])) is not None:
                barred = [r for r in rows if self.named[r] and np.isinf(self.found.risk[r, column])]
                faults += [
                    f"key {key} gives {self.calls[row].layer.size} = {self.calls[row].size} a kernel that was "
                    "wrong, failed or does not serve it"
                    for row in barred[:1]
                ]
        return faults

    def _outcomes(self, new: Mapping[Key, Entry], landing: Mapping[Key | None, list[int]]) -> list[Outcome]:
        def regrets(
            entries: Mapping[Key, Entry], served: Mapping[Key | None, list[int]]
        ) -> list[float | None]:
            """An estimate is not given as the regret of a call that was measured."""
            found: list[float | None] = [None] * len(self.calls)
            for key, rows in served.items():
                column = None if key is None else self._column(entries[key])
                for row in rows if key is not None else ():
                    judged = column is not None and (
                        self.found.measured[row, column] == shares[row]
                        or np.isinf(self.found.risk[row, column])
                    )
                    found[row] = float(self.found.regret[row, column]) if judged else np.nan
            return found

        shares = self.found.measured.max(axis=1, initial=0)
        pairs = zip(
            regrets(new, landing), regrets(self.consulted, self._landing(self.consulted)), strict=True
        )
        return [
            Outcome(call.role, _basis(share), count or 1, *pair)
            for call, share, count, pair in zip(self.calls, shares, self.counts.tolist(), pairs, strict=True)
            if call.role != "guard"
        ]
