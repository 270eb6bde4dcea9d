"""From the store's rows to a dataset: what repeats, failures, skips and several revisions mean."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kernelrank.core.errors import InputError
from kernelrank.core.expr.program import Floats, Indices
from kernelrank.core.records.catalog import Catalog
from kernelrank.core.records.measurement import Status
from kernelrank.core.records.revision import Revision
from kernelrank.core.records.times import is_possible
from kernelrank.core.store.columns import numbered
from kernelrank.core.store.store import Store
from kernelrank.ops import lookup
from kernelrank.ops.parse import problem_from_key
from kernelrank.training.data.dataset import Dataset, Mask

log = logging.getLogger(__name__)

COLUMNS = ("problem", "instance", "status", "time_us", "lower_bound", "candidates", "run", "cache")

Source = tuple[Revision, pa.Table]


def load_dataset(store: Store, names: Sequence[str], pool: bool = False) -> Dataset:
    """The timings of the named revisions. `pool` allows different devices and timing protocols."""
    revisions = {revision.id: revision for revision in map(store.revision, names)}
    return from_rows([(revision, store.read(revision.id, COLUMNS)) for revision in revisions.values()], pool)


def mapped(column: pa.ChunkedArray, number: Callable[[str], int]) -> Indices:
    """A text column as numbers. `number` is called once for each distinct text."""
    texts, codes = numbered(column)
    return np.array([number(text) for text in texts], dtype=np.intp)[codes]


def _distinct(column: pa.ChunkedArray) -> set[str]:
    return set(pc.unique(column).to_pylist()) - {"", None}


def _refuse_mixtures(sources: Sequence[Source], pool: bool) -> None:
    conditions = [revision.conditions for revision, _ in sources]
    if len(ops := {revision.catalog.op for revision, _ in sources}) > 1:
        raise InputError(f"one model ranks one operation, not {' and '.join(sorted(ops))}: train on each")
    caches = ({c.cache for c in conditions} - {""}).union(*(_distinct(rows["cache"]) for _, rows in sources))
    if len(caches) > 1:
        raise InputError(
            f"these timings mix {' and '.join(sorted(caches))} caches, which have different winners: "
            "use revisions of one cache mode"
        )
    differences = {
        "devices": {str(c.device) for c in conditions},
        "timing protocols": {c.protocol or "unstated" for c in conditions},
        "cache modes": {c.cache or "unstated" for c in conditions},
        "input recipes": {c.inputs or "unstated" for c in conditions},
        "checks": {c.check or "unstated" for c in conditions},
        "compilers": {c.compiler or "unstated" for c in conditions},
        "runtimes": {c.runtime or "unstated" for c in conditions},
    }
    for what, values in differences.items():
        if len(values) > 1 and not pool:
            raise InputError(
                f"these revisions come from different {what} ({'; '.join(sorted(values))}): "
                "use one of them, or pass --pool to combine them all the same"
            )


def _merged_catalog(revisions: Sequence[Revision]) -> Catalog:
    """Every label, as the first revision to have it defines it.

    A model holds one value for each knob, so one that differs between devices, such as a register count,
    is left out.
    """
    first = revisions[0]
    if len(revisions) == 1:
        return first.catalog
    instances = {i.label: i for revision in reversed(revisions) for i in revision.catalog.instances}
    differing = {
        name
        for revision in revisions
        if revision.conditions.device.identity != first.conditions.device.identity
        for instance in revision.catalog.instances
        for name, _ in instance.knobs.items() ^ instances[instance.label].knobs.items()
    }
    if differing:
        log.warning("not using knobs that differ between the devices: %s", ", ".join(sorted(differing)))
    return replace(
        first.catalog,
        instances=tuple(
            replace(i, knobs={name: v for name, v in i.knobs.items() if name not in differing})
            for i in instances.values()
        ),
        checked=all(revision.catalog.checked for revision in revisions),
        roles={role: knob for role, knob in first.catalog.roles.items() if knob not in differing},
    )


class _Rows(NamedTuple):
    """Stored rows as numbers. `series` says which of the sets of comparable timings a row belongs to."""

    problem: Indices
    series: Indices
    instance: Indices
    status: Indices
    time_us: Floats
    probe: Mask
    candidates: Indices


_STATUSES = list(Status)


def _numbered(source: Source, series: int, keys: dict[str, int], instances: dict[str, int]) -> _Rows:
    rows = source[1]
    return _Rows(
        mapped(rows["problem"], lambda key: keys.setdefault(key, len(keys))),
        np.full(len(rows), series),
        mapped(rows["instance"], lambda label: instances.get(label, -1)),
        mapped(rows["status"], lambda s: _STATUSES.index(Status(s) if s in _STATUSES else Status.FAILED)),
        rows["time_us"].to_numpy(),
        rows["lower_bound"].fill_null(False).to_numpy(),
        rows["candidates"].fill_null(0).to_numpy().astype(np.intp),
    )


def _joined(parts: Sequence[_Rows]) -> _Rows:
    """A row that one revision inherited from another is in both, and is one measurement rather than a repeat."""
    rows = _Rows._make(map(np.concatenate, zip(*parts, strict=True)))
    if len(parts) == 1:
        return rows
    source = np.repeat(np.arange(len(parts)), [len(part.problem) for part in parts])
    content = np.stack(
        [rows.problem, rows.series, rows.instance, rows.status, np.nan_to_num(rows.time_us)], axis=1
    )
    _, first, same = np.unique(content, axis=0, return_index=True, return_inverse=True)
    return _Rows._make(np.compress(source == source[first][same.ravel()], column) for column in rows)


def _reduce_repeats(pair: Indices, rows: _Rows, count: int) -> tuple[Floats, Floats, Floats]:
    """For each of `count` pairs: its median time, its least, and two of its repeats."""
    ran = (rows.status == _STATUSES.index(Status.OK)) & is_possible(rows.time_us)
    # A kernel that was wrong once is never a winner. A crash or a time-out is overruled by a later success.
    ran &= np.bincount(pair[rows.status == _STATUSES.index(Status.WRONG)], minlength=count)[pair] == 0
    ran &= ~rows.probe | (np.bincount(pair[ran & ~rows.probe], minlength=count)[pair] == 0)
    pair, times = pair[ran], rows.time_us[ran]
    uses = np.bincount(pair, minlength=count)
    first, timed = np.cumsum(uses) - uses, uses > 0
    ordered = times[np.lexsort((times, pair))]
    median, fastest = np.full((2, count), np.inf)
    median[timed] = (ordered[(first + (uses - 1) // 2)[timed]] + ordered[(first + uses // 2)[timed]]) / 2
    fastest[timed] = ordered[first[timed]]
    # Which repeat is "the first" must depend neither on the order of rows nor on which was faster.
    scrambled = times[np.lexsort((times.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15), pair))]
    repeats = np.full((count, 2), np.nan)
    repeats[uses > 1] = scrambled[first[uses > 1, None] + [0, 1]]
    return median, fastest, repeats


def from_rows(sources: Sequence[Source], pool: bool = False) -> Dataset:
    """A dataset from revisions and their rows, which have at least `COLUMNS`."""
    _refuse_mixtures(sources, pool)
    revisions = [revision for revision, _ in sources]
    if not (sources := [source for source in sources if len(source[1])]):
        raise InputError(f"revision {revisions[0].id} has no timings: run `kernelrank collect` or `import`")
    catalog = _merged_catalog(revisions)
    cards = {r.conditions.device.identity: r.conditions.device for r in reversed(revisions)}
    devices = tuple(dict.fromkeys(cards[r.conditions.device.identity] for r in revisions))

    keys: dict[str, int] = {}
    series: dict[str, int] = {}
    series_device, parts, builds = list[int](), list[_Rows](), dict[tuple[int, str], object]()
    for source in sources:
        conditions = source[0].conditions
        number = series.setdefault(repr(conditions.key), len(series))
        if number == len(series_device):
            series_device.append(devices.index(cards[conditions.device.identity]))
        # Rows of an instance that an earlier-named revision has rebuilt describe another binary.
        current = {
            i.label: catalog.index[i.label]
            for i in source[0].catalog.instances
            if builds.setdefault((number, i.label), (i.digest, i.knobs)) == (i.digest, i.knobs)
        }
        parts.append(_numbered(source, number, keys, current))
    rows = _joined(parts)
    if stale := int((rows.instance < 0).sum()):
        log.warning("left out %d rows of instances that the first revision has rebuilt or lacks", stale)
        rows = _Rows._make(np.compress(rows.instance >= 0, column) for column in rows)

    catalog, parsed = lookup.bind(catalog, [problem_from_key(key) for key in keys])
    by_id = np.argsort([problem.id for problem in parsed])
    cases, case = np.unique(np.argsort(by_id)[rows.problem] * len(series) + rows.series, return_inverse=True)
    problems = tuple(parsed[i] for i in by_id[cases // len(series)])
    width = len(catalog.instances)
    pairs, pair = np.unique(case * width + rows.instance, return_inverse=True)
    tried = np.bincount(pair[rows.status != _STATUSES.index(Status.SKIPPED)], minlength=len(pairs)) > 0
    time_us, fastest_us, repeats_us = _reduce_repeats(pair, rows, len(pairs))

    pair_case, instance = np.divmod(pairs, width)
    if catalog.checked:
        served = catalog.serves(problems)
        tried &= served[pair_case, instance]
        expected = served.sum(axis=1)
    else:
        expected = np.bincount(pair_case, minlength=len(cases))
        np.maximum.at(expected, case, rows.candidates)
    ran = np.bincount(pair_case[tried & np.isfinite(time_us)], minlength=len(cases)) > 0
    statuses = Counter(dict(zip(_STATUSES, np.bincount(rows.status).tolist(), strict=False)))
    data = Dataset(
        catalog=catalog,
        devices=devices,
        problems=problems,
        device=np.array(series_device)[cases % len(series)],
        complete=np.bincount(pair_case[tried], minlength=len(cases)) >= expected,
        case=pair_case,
        instance=instance,
        time_us=time_us,
        fastest_us=fastest_us,
        repeats_us=repeats_us,
        revisions=tuple(revision.id for revision in revisions),
        runs=tuple(sorted(set().union(*(_distinct(table["run"]) for _, table in sources)))),
        counts={
            "rows": {str(status): uses for status, uses in statuses.items() if uses},
            "all_failed": int((~ran).sum()),
        },
    ).rows(tried & ran[pair_case])
    if not len(data):
        raise InputError(
            f"no instance ran on any problem of revision {revisions[0].id}: see its rows' reasons"
        )
    return data
