"""What a group's entries give each call under the library's lookup: its regret, or a kernel that must not serve it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kernelrank.core.expr.program import Floats
from kernelrank.tables.choices import Choices
from kernelrank.tables.format import Entry
from kernelrank.tables.lookups import Key

BASES = ("predicted", "partly measured", "measured")


class Outcome(NamedTuple):
    """A regret is None where the lookup misses, and NaN where nothing gives the time of what it finds."""

    role: str
    basis: str
    weight: float
    new: float | None
    old: float | None


def basis(share: float) -> str:
    """From the share of a call's stages that were timed."""
    return BASES[int(share > 0) + int(share == 1)]


def _slowdowns(found: Choices, entries: Mapping[Key, Entry], shares: Floats) -> Floats:
    """Each call's time over that of our best choice: infinite for a failure, and 0 for a miss.

    A measured call is never judged by an estimate. A config that we did not time has the time that its row records.
    """
    slowdowns = np.zeros(len(found.calls))
    for key, rows in found.landing(entries).items():
        if key is None:
            continue
        column, recorded = found.column_of(entries[key]), sum(entries[key].times_us)
        for row in rows:
            if found.refuses(entries[key], row):
                slowdowns[row] = np.inf
            elif column is not None and found.measured[row, column] == shares[row]:
                slowdowns[row] = (
                    1 / (1 - found.regret[row, column]) if found.regret[row, column] < 1 else np.inf
                )
            else:
                best = found.best_us(row) if recorded and found.calls[row].size == key else 0
                slowdowns[row] = recorded / best if best else np.nan
    return slowdowns


def outcomes(
    found: Choices, counts: Sequence[float], new: Mapping[Key, Entry], old: Mapping[Key, Entry]
) -> list[Outcome]:
    """Regret is against our best choice, or against either table's entry where that records a lower time."""
    shares = found.measured.max(axis=1, initial=0)
    slowdowns = np.array([_slowdowns(found, entries, shares) for entries in (new, old)])
    best = np.where(slowdowns > 0, slowdowns, 1).min(axis=0, initial=1)
    return [
        Outcome(call.role, basis(share), count or 1, *(1 - least / s if s else None for s in pair))
        for call, share, count, least, pair in zip(
            found.calls, shares, counts, best.tolist(), slowdowns.T.tolist(), strict=True
        )
        if call.role != "guard" and (share or not found.only_winners)
    ]


def faults(found: Choices, entries: Mapping[Key, Entry]) -> list[str]:
    faults = []
    for key, rows in found.landing(entries).items():
        refused = (
            row for row in rows if key is not None and found.named[row] and found.refuses(entries[key], row)
        )
        if (row := next(refused, None)) is not None:
            size, layer, _ = found.calls[row]
            faults.append(
                f"key {key} gives {layer.size} = {size} a kernel that was wrong, failed or does not serve it"
            )
    return faults
