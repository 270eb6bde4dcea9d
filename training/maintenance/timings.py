"""What a round learns from: the timings of today's catalog, and those that the promoted model learned from."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kernelrank.core.records.revision import Revision
from kernelrank.core.store.store import Store
from kernelrank.models.model import Model
from kernelrank.serving.traffic.rows import trusted_rows
from kernelrank.training.data.dataset import Dataset
from kernelrank.training.data.loading import COLUMNS, from_rows


def earlier_revisions(store: Store, revision: Revision, model: Model | None) -> list[Revision]:
    """The model's own revisions that are in the store, and of this device and cache mode."""
    stored, ours = set(store.ids()) - {revision.id}, revision.conditions
    found = [store.revision(name) for name in (model.revisions if model else ()) if name in stored]
    return [
        other
        for other in found
        if other.conditions.device.identity == ours.device.identity
        and len({other.conditions.cache, ours.cache} - {""}) < 2
    ]


def gather(
    store: Store, revision: Revision, model: Model | None, with_reported: bool = False
) -> Dataset | None:
    """A problem is taken from the newest revision that times it in full, and otherwise from all that time it.

    `with_reported` adds the timings on which several clients agree.
    """
    catalog, names = revision.catalog, [revision.id]
    sources = [(revision, store.read(revision.id, COLUMNS))]
    for older in earlier_revisions(store, revision, model):
        rows, name = store.read(older.id, COLUMNS), older.id
        if catalog.checked:  # an instance that has left the catalog must not be picked
            if not (kept := [label for label in older.catalog.labels if label in catalog.index]):
                continue
            rows = rows.filter(pc.is_in(rows["instance"], pa.array(kept)))
            older = replace(older, catalog=older.catalog.subset(kept))
        if newer := _dataset(sources):
            superseded = [problem.key for problem in newer.cases(newer.complete).problems]
            rows = rows.filter(pc.invert(pc.is_in(rows["problem"], pa.array(superseded, pa.string()))))
        if len(rows):
            sources.append((older, rows))
            names.append(name)
    data = _dataset(sources + (trusted_rows(store.root, revision) if with_reported else []))
    return (
        None
        if data is None
        else replace(
            data,
            catalog=replace(data.catalog, checked=data.catalog.checked or catalog.checked),
            revisions=tuple(names),
        )
    )


def _dataset(sources: list[tuple[Revision, pa.Table]]) -> Dataset | None:
    ran = any(np.any(pc.equal(rows["status"], "ok").to_numpy()) for _, rows in sources if len(rows))
    return from_rows(sources, pool=True, winners=True) if ran else None
