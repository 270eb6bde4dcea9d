"""Running one stored row again."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kernelrank.collector.collect import Collector, Local, Settings
from kernelrank.collector.runner import Setup
from kernelrank.core.errors import KernelrankError
from kernelrank.core.records.differences import differences
from kernelrank.core.store.store import Store
from kernelrank.ops.parse import problem_from_key

_SHOWN = ("status", "time_us", "samples", "reason", "run", "host", "card")


@dataclass(frozen=True)
class Rerun:
    """The new row is `kept` only if it belongs to the old one's revision. `differences` says why it does not."""

    revision: str
    instance: str
    before: dict[str, Any]
    now: dict[str, Any]
    kept: bool
    differences: str


def options_of(store: Store, revision_id: str, run: str) -> dict[str, Any]:
    """Those of the run, or else of the revision's newest: an inherited row's own run made another revision."""
    recorded = store.run_options(revision_id)
    own = [options for name, options in recorded.items() if run.startswith(name)]
    return (own or list(recorded.values()) or [{}])[-1]


def rerun(setup: Setup, store: Store, revision_id: str, row: Mapping[str, Any], settings: Settings) -> Rerun:
    """It is timed into a scratch store, so that trying a mended kernel leaves no revision of one row as `latest`."""
    problem, revision = problem_from_key(row["problem"]), setup.revision
    with tempfile.TemporaryDirectory(prefix="kernelrank-") as folder:
        collector = Collector(Local(setup), Store(folder), settings)
        collector({problem: [row["instance"]]})
        rows = collector.store.read(revision.id)
    if not len(rows):
        raise KernelrankError(f"{row['instance']} no longer serves {problem}: there is nothing to run")
    if kept := revision.id == revision_id:
        store.append(revision_id, rows)
    now = rows.to_pylist()[0]
    return Rerun(
        revision=revision.id,
        instance=row["instance"],
        before={name: row[name] for name in _SHOWN},
        now={name: now[name] for name in _SHOWN},
        kept=kept,
        differences="" if kept else str(differences(store.revision(revision_id), revision)),
    )
