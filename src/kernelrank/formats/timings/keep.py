"""Put imports into the store, so that doing it twice adds nothing."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kernelrank.core.files import digest
from kernelrank.core.records.measurement import Status
from kernelrank.core.records.revision import Revision
from kernelrank.core.store import rows as row_format
from kernelrank.core.store.store import Store
from kernelrank.formats.timings.record import Imported

_CONTENT = ("problem", "instance", "status", "time_us", "samples", "run", "measured_at")


@dataclass(frozen=True)
class Kept:
    """What the imports held for one revision. `added` of the `rows` were new to the store."""

    revision: Revision
    problems: int
    rows: int
    added: int
    statuses: dict[str, int]


def _has_only_winners(imported: Imported) -> bool:
    statuses = set(pc.unique(imported.rows["status"]).to_pylist())
    return Status.WINNER in statuses and Status.OK not in statuses


def _joined(a: Revision, b: Revision, winners: bool) -> Revision | None:
    """One revision for two files that timed parts of one catalog, such as the shards of a sweep.

    Two files of `winners` need no instance in common.
    """
    if a.id == b.id:
        return a
    ours, theirs = a.catalog, b.catalog
    if (a.conditions.key, ours.op, ours.engine) != (b.conditions.key, theirs.op, theirs.engine):
        return None
    if {**ours.ids, **theirs.ids} != {**theirs.ids, **ours.ids}:
        return None
    if ours.checked or theirs.checked or (not winners and ours.index.keys().isdisjoint(theirs.index)):
        return None
    instances = {instance.label: instance for instance in ours.instances}
    for instance in theirs.instances:
        known = instances.get(instance.label, instance)
        knobs = {**known.knobs, **instance.knobs}
        if replace(known, knobs={**instance.knobs, **known.knobs}) != replace(instance, knobs=knobs):
            return None
        instances[instance.label] = replace(instance, knobs=knobs)
    return replace(a, catalog=replace(ours, instances=tuple(instances.values())))


def join(imports: Sequence[Imported]) -> list[tuple[Revision, list[Imported]]]:
    groups: list[tuple[Revision, list[Imported]]] = []
    for imported in imports:
        revision, members, apart = imported.revision, [imported], []
        for other, others in groups:
            if joined := _joined(
                other, revision, _has_only_winners(imported) and _has_only_winners(others[0])
            ):
                revision, members = joined, others + members
            else:
                apart.append((other, others))
        groups = [*apart, (revision, members)]
    return groups


def _row_hashes(rows: pa.Table) -> np.typing.NDArray[np.uint64]:
    """64 bits for each row's content. They name stored parts, so they must never change."""
    hashes = np.zeros(len(rows), dtype=np.uint64)
    for name in _CONTENT:
        column = rows[name].combine_chunks()
        if pa.types.is_dictionary(column.type):
            texts = [int(digest(text.encode()), 16) for text in column.dictionary.to_pylist()]
            values = np.array(texts, dtype=np.uint64)[column.indices.to_numpy()]
        elif name == "time_us":  # in float32, so that the same times in another unit are the same rows
            values = column.fill_null(0).to_numpy().astype(np.float32).view(np.uint32).astype(np.uint64)
        else:
            values = column.cast(pa.int64()).fill_null(0).to_numpy().astype(np.uint64)
        hashes = (hashes ^ values) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(32)
    return hashes


def _content_hash(rows: pa.Table) -> str:
    return hashlib.sha256(np.sort(_row_hashes(rows)).astype("<u8").tobytes()).hexdigest()[:16]


def with_run(table: pa.Table) -> pa.Table:
    """With the store's columns. Rows that name no run get one, named for their content."""
    rows = row_format.conform(table)
    if pc.unique(rows["run"]).dictionary_decode().to_pylist() != [""]:
        return rows
    run = pa.repeat(f"import-{_content_hash(rows)}", len(rows)).dictionary_encode()
    return rows.set_column(rows.schema.get_field_index("run"), "run", run)


def _append(store: Store, revision_id: str, tables: Iterable[pa.Table]) -> int:
    """Rows keep the name of their run through `export`, so the store knows them when they come back."""
    stored, added = pa.array(_row_hashes(store.read(revision_id, _CONTENT))), 0
    for table in map(row_format.conform, tables):
        rows = with_run(table)
        known = pc.or_(*(pc.is_in(_row_hashes(some), stored) for some in (table, rows)))
        rows = rows.filter(pc.invert(known))
        if len(rows) and store.append(revision_id, rows, _content_hash(rows)):
            stored = pa.concat_arrays([stored, pa.array(_row_hashes(rows))])
            added += len(rows)
    return added


def keep(store: Store, groups: Sequence[tuple[Revision, Sequence[Imported]]]) -> list[Kept]:
    """Store what `join` gave. The revision with the most rows comes last, and is then `latest`."""
    kept = []
    for revision, members in sorted(groups, key=lambda group: sum(len(member.rows) for member in group[1])):
        # Rows come first, so that an interrupted import leaves no empty revision as the latest.
        added = _append(store, revision.id, (member.rows for member in members))
        for name in dict.fromkeys(member.name for member in members):
            store.add(revision, "" if name == revision.id else name)
        problems: set[str] = set()
        statuses: Counter[str] = Counter()
        for member in members:
            problems.update(pc.unique(member.rows["problem"]).to_pylist())
            if member.graphs:
                store.graphs.unpack(member.graphs, problems)
            counts = pc.value_counts(member.rows["status"]).to_pylist()
            statuses.update({entry["values"]: entry["counts"] for entry in counts})
        kept.append(Kept(revision, len(problems), statuses.total(), added, dict(statuses.most_common())))
    return kept
