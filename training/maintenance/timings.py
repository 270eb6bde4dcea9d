"""What a round learns from: the timings of today's catalog, and those that the promoted model learned from."""

import logging
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.records.revision import Revision
from kernelrank.core.store.store import Store
from kernelrank.models.model import Model
from kernelrank.models.targets import differences
from kernelrank.serving.traffic.rows import trusted_rows
from kernelrank.training.data.dataset import Dataset
from kernelrank.training.data.loading import COLUMNS, Source, from_rows
from kernelrank.training.maintenance.succession import with_statements

_CONTRADICTED = 0.1  # the mean regret, by collected times, of what a source reports as fastest

log = logging.getLogger(__name__)


def _device(revision: Revision, model: Model | None) -> DeviceInfo:
    """A recorded table that states no device is taken to be of the model's."""
    device = revision.conditions.device
    return model.devices[0] if model and device == DeviceInfo("unknown") else device


def earlier_revisions(store: Store, revision: Revision, model: Model | None) -> list[Revision]:
    """The model's own revisions that are in the store, and of this device and cache mode."""
    if model is None:
        return []
    stored, cache = set(store.ids()) - {revision.id}, revision.conditions.cache
    return [
        other
        for other in (store.revision(name) for name in model.revisions if name in stored)
        if not differences(_device(revision, model), other.conditions.device)
        and len({other.conditions.cache, cache} - {""}) < 2
    ]


def gather(
    store: Store, revision: Revision, model: Model | None, with_reported: bool = False
) -> Dataset | None:
    """A problem is taken from the newest revision that times it in full, and otherwise from all that time it.

    `with_reported` adds the timings on which several clients agree, unless the collected ones contradict them.
    """
    catalog, names, device = revision.catalog, [revision.id], _device(revision, model)

    def on_device(other: Revision) -> Revision:
        return replace(other, conditions=replace(other.conditions, device=device))

    newest = on_device(replace(revision, catalog=with_statements(catalog, model) if model else catalog))
    sources = [(newest, store.read(revision.id, COLUMNS))]
    for older in earlier_revisions(store, revision, model):
        rows, name = store.read(older.id, COLUMNS), older.id
        if catalog.checked:  # an instance that has left the catalog must not be picked
            if not (kept := [label for label in older.catalog.labels if label in catalog.index]):
                continue
            rows = rows.filter(pc.is_in(rows["instance"], pa.array(kept)))
            older = replace(older, catalog=older.catalog.subset(kept))
        if len(rows := _not_superseded(rows, _dataset(sources))):
            sources.append((on_device(older), rows))
            names.append(name)
    if (data := _dataset(sources)) is None:
        return None
    if with_reported and (reported := _confirmed(trusted_rows(store.root, newest), data)):
        data = _dataset(sources + reported) or data
    checked = data.catalog.checked or (newest.catalog.checked and data.catalog.labels == catalog.labels)
    return replace(data, catalog=replace(data.catalog, checked=checked), revisions=tuple(names))


def _not_superseded(rows: pa.Table, newer: Dataset | None) -> pa.Table:
    keys = [problem.key for problem in newer.cases(newer.complete).problems] if newer else []
    return rows.filter(pc.invert(pc.is_in(rows["problem"], pa.array(keys, pa.string()))))


def _confirmed(reported: list[Source], collected: Dataset) -> list[Source]:
    """The rows of the sources that are right wherever that can be checked, and that can be checked somewhere.

    Sources name themselves, so two that agree may be one node.
    """
    cases = {problem.key: case for case, problem in enumerate(collected.problems)}
    labels, found = collected.catalog.labels, []
    for revision, rows in reported:
        claims: defaultdict[tuple[str, str], dict[str, float]] = defaultdict(dict)
        for row in rows.select(["run", "problem", "instance", "time_us"]).to_pylist():
            if row["problem"] in cases:
                claims[row["run"], row["problem"]][row["instance"]] = row["time_us"]
        regrets: defaultdict[str, list[float]] = defaultdict(list)
        for (run, key), times in claims.items():
            start = collected.starts[cases[key]]
            span = slice(start, start + collected.sizes[cases[key]])
            speeds = dict(
                zip((labels[i] for i in collected.instance[span]), collected.speed[span], strict=True)
            )
            shared = [speeds[label] for label in sorted(times, key=times.__getitem__) if label in speeds]
            if len(shared) > 1 and max(shared):
                regrets[run].append(1 - shared[0] / max(shared))
        right = [run for run, own in regrets.items() if np.mean(own) <= _CONTRADICTED]
        if wrong := sorted(regrets.keys() - right):
            log.warning("the collected times contradict %s, whose times are left out", ", ".join(wrong[:8]))
        rows = rows.filter(pc.is_in(rows["run"], pa.array(right, pa.string())))
        if len(rows := _not_superseded(rows, collected)):
            found.append((revision, rows))
    return found


def _dataset(sources: list[Source]) -> Dataset | None:
    ran = any(np.any(pc.equal(rows["status"], "ok").to_numpy()) for _, rows in sources if len(rows))
    return from_rows(sources, pool=True, winners=True) if ran else None
