"""From the store's rows to a dataset: what repeats, failures, skips and several revisions mean."""

import logging
import re
from collections import defaultdict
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
from kernelrank.core.records.problem import Problem
from kernelrank.core.records.revision import Revision
from kernelrank.core.records.times import is_possible
from kernelrank.core.store.columns import numbered
from kernelrank.core.store.store import Store
from kernelrank.hipdnn.graphs.graph import is_row_major
from kernelrank.ops import lookup
from kernelrank.ops.parse import problem_from_key
from kernelrank.training.data.dataset import Dataset, Mask

log = logging.getLogger(__name__)

COLUMNS = ("problem", "instance", "status", "time_us", "lower_bound", "candidates", "run", "cache", "reason")

# How an import words a skipped row whose source says that the instance does not serve the problem.
_UNSUPPORTED = re.compile(r"(?i)\bunsupported|\bnot[ _-]?(supported|applicable)")
_FEWEST_RIVALS = 5

Source = tuple[Revision, pa.Table]


def load_dataset(store: Store, names: Sequence[str], pool: bool = False, winners: bool = False) -> Dataset:
    """The timings of the named revisions. `pool` allows different devices and timing protocols."""
    revisions = {revision.id: revision for revision in map(store.revision, names)}
    return from_rows(
        [(revision, store.read(revision.id, COLUMNS)) for revision in revisions.values()], pool, winners
    )


def mapped(column: pa.ChunkedArray, number: Callable[[str], int]) -> Indices:
    """A text column as numbers. `number` is called once for each distinct text."""
    texts, codes = numbered(column)
    return np.array([number(text) for text in texts], dtype=np.intp)[codes]


def _distinct(column: pa.ChunkedArray) -> set[str]:
    return set(pc.unique(column).to_pylist()) - {"", None}


def _refuse_mixtures(sources: Sequence[Source], winners: Sequence[Source], pool: bool) -> None:
    """Files of winners do not say how they were timed, so only their operation and device must agree."""
    conditions = [revision.conditions for revision, _ in sources]
    if len(ops := {revision.catalog.op for revision, _ in (*sources, *winners)}) > 1:
        raise InputError(f"one model ranks one operation, not {' and '.join(sorted(ops))}: train on each")
    if len({is_row_major(revision.catalog) for revision, _ in sources}) > 1:
        raise InputError(
            "an earlier release stored hipDNN's matmuls with m and n exchanged, so its revisions cannot be combined "
            "with these: use one kind, or import the earlier files again"
        )
    caches = ({c.cache for c in conditions} - {""}).union(*(_distinct(rows["cache"]) for _, rows in sources))
    if len(caches) > 1:
        raise InputError(
            f"these timings mix {' and '.join(sorted(caches))} caches, which have different winners: "
            "use revisions of one cache mode"
        )
    differences = {
        "devices": {str(revision.conditions.device) for revision, _ in (*sources, *winners)},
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
    unsupported: Mask


_STATUSES = list(Status)


def _numbered(source: Source, series: int, keys: dict[str, int], instances: dict[str, int]) -> _Rows:
    rows = source[1]
    status = mapped(rows["status"], lambda s: _STATUSES.index(Status(s) if s in _STATUSES else Status.FAILED))
    unsupported = status == _STATUSES.index(Status.SKIPPED)
    if unsupported.any():
        reasons = rows["reason"].fill_null("") if "reason" in rows.column_names else None
        unsupported &= (
            reasons is not None and mapped(reasons, lambda text: bool(_UNSUPPORTED.search(text))) > 0
        )
    return _Rows(
        mapped(rows["problem"], lambda key: keys.setdefault(key, len(keys))),
        np.full(len(rows), series),
        mapped(rows["instance"], lambda label: instances.get(label, -1)),
        status,
        rows["time_us"].to_numpy(),
        rows["lower_bound"].fill_null(False).to_numpy(),
        rows["candidates"].fill_null(0).to_numpy().astype(np.intp),
        unsupported,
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


def _is_winners(source: Source) -> bool:
    return _distinct(source[1]["status"]) & {Status.WINNER, Status.OK} == {Status.WINNER}


def _with_winners(catalog: Catalog, revisions: Sequence[Revision]) -> tuple[Catalog, list[dict[str, str]]]:
    """`catalog` with the instances of revisions of winners, and for each revision the labels that they have there.

    A winner is the timed instance of its label, or else the only one that has all of its knobs' values.
    """
    instances, renamed = {instance.label: instance for instance in catalog.instances}, []
    by_knobs: dict[tuple[str, ...], dict[tuple[object, ...], list[str]]] = {}
    for revision in revisions:
        labels = {}
        for instance in revision.catalog.instances:
            same = []
            if instance.label not in instances and (names := tuple(sorted(instance.knobs))):
                if names not in by_knobs:
                    by_knobs[names] = defaultdict(list)
                    for other in catalog.instances:
                        by_knobs[names][tuple(map(other.knobs.get, names))].append(other.label)
                same = by_knobs[names][tuple(map(instance.knobs.get, names))]
            is_timed = len(same) == 1 and instances[same[0]].ids.items() >= instance.ids.items()
            labels[instance.label] = same[0] if is_timed else instance.label
            instances.setdefault(labels[instance.label], instance)
        renamed.append(labels)
    if len(instances) > len(catalog.instances):
        catalog = replace(catalog, instances=tuple(instances.values()), checked=False)
    return catalog, renamed


def _unmarked_winners(rows: _Rows) -> Mask:
    """The rows of problems with one timed instance, where so many have just one that they must be winners."""
    ran = (rows.status == _STATUSES.index(Status.OK)) & (rows.candidates == 0)
    width = rows.instance.max(initial=0) + 1
    sizes = np.bincount(np.unique(rows.problem * width + rows.instance) // width)
    alone: Mask = ran & (sizes[rows.problem] == 1)
    others = sizes[sizes > 1]
    few = (sizes == 1).sum() < len(others) / 3 or len(np.unique(rows.instance[alone])) < 2
    if few or (len(others) and np.median(others) < _FEWEST_RIVALS):
        return np.zeros_like(alone)
    if len(others) and np.isin(rows.instance[alone], rows.instance[~alone]).mean() < 0.5:
        return np.zeros_like(alone)  # these instances serve problems that no other does
    count = len(np.unique(rows.problem[alone]))
    log.warning("%s problems have one timed instance each, which is taken as their winner", f"{count:,}")
    return alone


def _selected(rows: _Rows, keep: Mask) -> _Rows:
    return rows if keep.all() else _Rows._make(np.compress(keep, column) for column in rows)


def _timed(empty: Dataset, rows: _Rows, problems: Sequence[Problem], devices: Indices) -> Dataset:
    """`rows.problem` counts through `problems`, which are sorted by id. `devices` has that of each series."""
    catalog, width = empty.catalog, len(empty.catalog.instances)
    cases, case = np.unique(rows.problem * len(devices) + rows.series, return_inverse=True)
    problems = tuple(problems[i] for i in (cases // len(devices)).tolist())
    pairs, pair = np.unique(case * width + rows.instance, return_inverse=True)
    tried = np.bincount(pair[rows.status != _STATUSES.index(Status.SKIPPED)], minlength=len(pairs)) > 0
    time_us, fastest_us, repeats_us = _reduce_repeats(pair, rows, len(pairs))

    (pair_case, instance), skipped = np.divmod(pairs, width), {}
    if catalog.checked:
        served = catalog.serves(problems)
        tried &= served[pair_case, instance]
        expected = served.sum(axis=1)
    else:
        listed = np.bincount(pair_case, minlength=len(cases))
        np.maximum.at(expected := listed.copy(), case, rows.candidates)
        untimed = ~tried & (listed == expected)[pair_case]
        numbers, starts = np.unique(pair_case[untimed], return_index=True)
        skipped = dict(
            zip((problems[n].id for n in numbers), np.split(instance[untimed], starts[1:]), strict=False)
        )
    ran = np.bincount(pair_case[tried & np.isfinite(time_us)], minlength=len(cases)) > 0
    return replace(
        empty,
        problems=problems,
        device=devices[cases % len(devices)],
        complete=np.bincount(pair_case[tried], minlength=len(cases)) >= expected,
        case=pair_case,
        instance=instance,
        time_us=time_us,
        fastest_us=fastest_us,
        repeats_us=repeats_us,
        counts={**empty.counts, "all_failed": int((~ran).sum())},
        skipped=skipped,
    ).rows(tried & ran[pair_case])


def _winners(timed: Dataset, rows: _Rows, problems: Sequence[Problem], devices: Indices) -> Dataset | None:
    """One for each problem and device that is not timed in full. Of several, that with the least stated time."""
    count, full = len(timed.devices), timed.testable
    case = rows.problem * count + devices[rows.series]
    order = np.lexsort((rows.instance, rows.time_us, case))
    cases, first = np.unique(case[order], return_index=True)
    known = set(zip(timed.ids[full].tolist(), timed.device[full].tolist(), strict=True))
    keep = np.array([(problems[c // count].id, c % count) not in known for c in cases.tolist()], dtype=bool)
    cases, unknown = cases[keep], np.full(keep.sum(), np.nan)
    found = replace(
        timed,
        problems=tuple(problems[i] for i in (cases // count).tolist()),
        device=cases % count,
        complete=np.zeros(len(cases), bool),
        case=np.arange(len(cases)),
        instance=rows.instance[order[first[keep]]],
        time_us=unknown,
        fastest_us=unknown,
        repeats_us=np.stack([unknown, unknown], axis=1),
    )
    return found or None


def from_rows(sources: Sequence[Source], pool: bool = False, winners: bool = False) -> Dataset:
    """A dataset from revisions and their rows, which have at least `COLUMNS`, but for `reason`.

    With `winners` it has those too, and may then have no timed case.
    """
    named = [revision for revision, _ in sources]
    of_winners = [source for source in sources if _is_winners(source)]
    sources = [source for source in sources if not _is_winners(source)]
    _refuse_mixtures(sources, of_winners, pool)
    if not of_winners and not any(len(rows) for _, rows in sources):
        raise InputError(f"revision {named[0].id} has no timings: run `kernelrank collect` or `import`")
    catalog = _merged_catalog([revision for revision, _ in sources or of_winners])
    catalog, renamed = _with_winners(catalog, [revision for revision, _ in of_winners])
    revisions = [revision for revision, _ in sources + of_winners]
    cards = {r.conditions.device.identity: r.conditions.device for r in reversed(revisions)}
    devices = tuple(dict.fromkeys(cards[r.conditions.device.identity] for r in revisions))

    keys: dict[str, int] = {}
    series: dict[str, int] = {}
    series_device, parts, builds = list[int](), list[_Rows](), dict[tuple[int, str], object]()
    for source, labels in zip(sources + of_winners, [*[None] * len(sources), *renamed], strict=True):
        if not len(source[1]):
            continue
        conditions = source[0].conditions
        number = series.setdefault(repr(conditions.key), len(series))
        if number == len(series_device):
            series_device.append(devices.index(cards[conditions.device.identity]))
        # Rows of an instance that an earlier-named revision has rebuilt describe another binary.
        current = {
            i.label: catalog.index[labels[i.label] if labels else i.label]
            for i in source[0].catalog.instances
            if labels or builds.setdefault((number, i.label), (i.digest, i.knobs)) == (i.digest, i.knobs)
        }
        parts.append(_numbered(source, number, keys, current))
    rows = _joined(parts)
    if stale := int((rows.instance < 0).sum()):
        log.warning("left out %d rows of instances that the first revision has rebuilt or lacks", stale)
        rows = _selected(rows, rows.instance >= 0)
    statuses = zip(_STATUSES, np.bincount(rows.status).tolist(), strict=False)

    catalog, parsed = lookup.bind(catalog, [problem_from_key(key) for key in keys])
    by_id = np.argsort([problem.id for problem in parsed])
    rows = _selected(
        rows._replace(problem=np.argsort(by_id)[rows.problem]), catalog.checked | ~rows.unsupported
    )
    won = rows.status == _STATUSES.index(Status.WINNER)
    if winners and not catalog.checked and not catalog.engine:
        won[~won] = _unmarked_winners(_selected(rows, ~won))
    none = np.zeros(0, np.intp)
    empty = Dataset(
        *(catalog, devices, (), none, none > 0, none, none, np.zeros(0), np.zeros(0), np.zeros((0, 2))),
        revisions=tuple(revision.id for revision in named),
        runs=tuple(sorted(set().union(*(_distinct(table["run"]) for _, table in sources + of_winners)))),
        counts={"rows": {str(status): uses for status, uses in statuses if uses}},
    )
    places = [parsed[i] for i in by_id.tolist()], np.array(series_device)
    data = _timed(empty, _selected(rows, ~won), *places)
    if winners and won.any():
        return replace(data, winners=_winners(data, _selected(rows, won), *places))
    if won.any() and not len(data):
        raise InputError(
            f"revision {named[0].id} holds only each problem's winner, and this needs the other instances' times: "
            "collect or import those"
        )
    if not len(data):
        raise InputError(f"no instance ran on any problem of revision {named[0].id}: see its rows' reasons")
    return data
