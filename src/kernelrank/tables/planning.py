"""What one group of keys should hold, given the entries that are there."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kernelrank.core.errors import InputError
from kernelrank.core.expr.program import Floats
from kernelrank.tables import outcomes
from kernelrank.tables.choices import Choices
from kernelrank.tables.format import Entry, Format, Group, Layer, Table
from kernelrank.tables.lookups import FirstPresent, Key
from kernelrank.tables.search import Task, search
from kernelrank.tables.timings import UNPROVEN, Timings

# A role's weight, as a share of the lightest call of the role before. So samples decide only where timings do not.
_TIMED_SHARE, _SAMPLE_SHARE = 1e-2, 1e-4
_LEAST_COUNT = 1e-5  # as a share of the whole workload, below which sums would lose the samples
_LEAST_GAIN = 0.005  # of regret on one sample, for which a key is worth having
# The regret that is assumed where the library's default runs. For a named size, any kernel that may serve it is
# better. For a sample, only a proven one is.
_MISS = {"workload": 2.0, "timed": 2.0, "sample": UNPROVEN / 2, "guard": 0.0}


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


@dataclass(frozen=True)
class Plan:
    """`faults` are those of the entries that are there now, and `remaining` those that the changes leave."""

    keys: list[Written]
    changes: dict[Key, Entry | None]
    outcomes: list[outcomes.Outcome]
    faults: list[str]
    remaining: list[str]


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
        self.format, self.lookup = format, format.lookup(group)
        self.old, self.consulted = dict(table.groups[group]), format.consulted(table, group)
        roles = {
            layer: {size: "workload" if count else "timed" for size, count in sizes.items()}
            for layer, sizes in counts.items()
        }
        self.found = found = Choices(format, self.lookup, timings, roles, self.consulted.values())
        self.counts = np.array([counts[call.layer].get(call.size, 0) for call in found.calls], float)
        self.timed_keys = {self.lookup.own_key(found.calls[row].size) for row in np.flatnonzero(found.timed)}
        shares = (self.counts / max(self.counts.sum(), 1)).clip(_LEAST_COUNT)
        asked = self.counts > 0
        timed = shares[asked].min() * _TIMED_SHARE if asked.any() else 1 / len(shares)
        self.weights: Floats = np.where(asked, shares, np.where(found.named, timed, timed * _SAMPLE_SHARE))

    def _must_keep(self, key: Key, entry: Entry) -> bool:
        """Another tuner's winner gives way only to a measurement, and then not to a slower one."""
        if entry.elsewhere or self._is_wrong(key, entry):
            return bool(entry.elsewhere)
        known = self.found.column_of(entry) is not None
        if entry.times_us and not known:
            return not any(0 < self.found.best_us(row) <= sum(entry.times_us) for row in self.found.at(key))
        tuned = bool(entry.times_us) if self.format.TIMED else not known
        return tuned and key not in self.timed_keys

    def _is_wrong(self, key: Key, entry: Entry) -> bool:
        return isinstance(key, int) and any(
            self.found.condemns(entry, layer, key) for layer in self.found.layers
        )

    def _choose(
        self, old: Mapping[Key, Entry], kept: Mapping[Key, bool], most_keys: int | None
    ) -> dict[Key, int]:
        """The column of each key that gets one of our choices."""
        found = self.found
        miss = np.array([_MISS[call.role] for call in found.calls])
        task = Task(
            self.lookup,
            sizes=[call.size for call in found.calls],
            exact=[named or call.size in old for named, call in zip(found.named, found.calls, strict=True)],
            cost=np.column_stack([found.regret + found.risk, miss, miss * found.named])
            * self.weights[:, None],
            present=kept,
            price=self.weights[found.named].min() * _SAMPLE_SHARE * _LEAST_GAIN,
            # Then the file shows what was measured, even where another key would give the same.
            wanted=self.timed_keys,
        )
        ours = {key: column for key, column in search(task, most_keys).items() if column >= 0}
        needed = self.lookup.required(old) if isinstance(self.lookup, FirstPresent) else ()
        while True:
            landing = found.landing(sorted({*old, *ours}, key=self.lookup.place))
            # Where a key is missing, a lookup may reach another in a way that the search does not follow.
            useful = {
                key: column
                for key, column in ours.items()
                if (landing[key] or key in needed) and np.isfinite(found.risk[landing[key], column]).all()
            }
            if useful == ours:
                return ours
            ours = useful

    def plan(self, replace: bool = False, most_keys: int | None = None) -> Plan:
        """With `replace`, the entries that are there play no part. An InputError says why nothing can be written."""
        found = self.found
        old = {key: entry for key, entry in self.old.items() if entry.elsewhere or not replace}
        kept = {key: self._must_keep(key, entry) for key, entry in old.items()}
        ours = self._choose(old, kept, most_keys)
        if not ours and not old:
            size, layer, _ = found.calls[int(np.isinf(found.risk).all(axis=1).argmax())]
            raise InputError(
                f"no kernel is known to be right for {layer.stages[0][1].at(size)}, "
                "and for all else that would share its key"
            )
        if not self.lookup.must_hit:  # the library's default is better than a wrong kernel
            old = {key: entry for key, entry in old.items() if kept[key] or not self._is_wrong(key, entry)}
        new = old | {key: found.entry(column, found.at(key)) for key, column in ours.items()}
        new = {key: new[key] for key in sorted(new, key=self.lookup.place)}
        landing, keys = found.landing(new), []
        for key in sorted({*self.old, *new}, key=self.lookup.place):
            if key in ours:
                keys.append(self._written(key, new[key], ours[key], landing[key]))
            elif key in new:
                keys.append(Written(key, "kept", note=_why_kept(new[key], kept[key], bool(landing[key]))))
            else:
                keys.append(Written(key, "removed"))
        return Plan(
            keys,
            {
                written.key: new.get(written.key)
                for written in keys
                if written.action not in ("unchanged", "kept")
            },
            outcomes.outcomes(found, self.counts.tolist(), new, self.consulted),
            outcomes.faults(found, self.old),
            outcomes.faults(found, new),
        )

    def _written(self, key: Key, entry: Entry, column: int, rows: list[int]) -> Written:
        """A winner at the key's own size is measured. Otherwise the calls that weigh the most give the basis."""
        found, before, weights = self.found, self.old.get(key), defaultdict[str, float](float)
        for row in rows:
            weights[outcomes.basis(found.measured[row, column])] += self.weights[row]
        if any(found.measured[row, column] == 1 and not found.regret[row, column] for row in found.at(key)):
            weights[outcomes.basis(1)] = np.inf
        gains_a_time = self.format.TIMED and entry.times_us and before and not before.times_us
        same = before and found.column_of(before) == column and not gains_a_time
        return Written(
            key,
            "unchanged" if same else "replaced" if before else "added",
            max(weights, key=weights.__getitem__, default=outcomes.basis(0)),
            tuple(dict.fromkeys(self.format.instances[i].label for _, i in found.choices[column])),
            bool(found.risk[rows, column].any()),
        )


def _why_kept(entry: Entry, protected: bool, reached: bool) -> str:
    if entry.elsewhere:
        return f"it is in {entry.elsewhere.name}, which the library merges with this file"
    if protected and entry.times_us:
        return "it records a time that no timing of ours beats"
    return (
        "no kernel is known to be right for all its sizes"
        if reached and not protected
        else "its size was not timed"
    )
