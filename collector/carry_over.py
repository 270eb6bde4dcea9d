"""A new revision inherits the rows of older ones that still hold, once a fresh sample has agreed with them."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kernelrank.backends.python.launch_log import LaunchLog
from kernelrank.backends.python.launches import Launch
from kernelrank.collector import confirming
from kernelrank.collector.collect import Collector
from kernelrank.collector.confirming import Agreement
from kernelrank.core.errors import InputError, counted
from kernelrank.core.expr.program import Indices
from kernelrank.core.files import digest, read_json, write_json
from kernelrank.core.records.catalog import Catalog, Instance
from kernelrank.core.records.differences import differences
from kernelrank.core.records.problem import Problem
from kernelrank.core.records.revision import Revision
from kernelrank.core.store.columns import numbered, retried, with_columns
from kernelrank.core.store.rows import SCHEMA
from kernelrank.core.store.store import Store
from kernelrank.ops.parse import problem_from_key

INHERITED = "inherited"

_REFUSED_FORMAT = "kernelrank-refused-runs"

log = logging.getLogger(__name__)


class Source(NamedTuple):
    """`labels` gives the new label of each instance whose rows still hold."""

    revision: Revision
    labels: Mapping[str, str]


@dataclass(frozen=True, eq=False)
class Offer:
    """The `rows` on offer, as the new revision would hold them, and how many come from each revision.

    `mixes` says that new timings will be ranked against them, because an instance is new or serves more.
    """

    rows: pa.Table
    sources: dict[str, int]
    mixes: bool
    part: str


@dataclass(frozen=True)
class Inheritance:
    """`rows` were inherited. `refused` were on offer, but the sample did not confirm them."""

    rows: int
    refused: int
    sources: dict[str, int]
    sample: Agreement | None


def _same_knobs(old: Instance, new: Instance) -> bool:
    return all(old.knobs[name] == new.knobs[name] for name in old.knobs.keys() & new.knobs.keys())


def _unchanged(old: Catalog, new: Catalog, vouched: bool) -> dict[str, str]:
    """By digest, so a renamed instance keeps its rows. With no digest, only if the user has `vouched`."""
    labels = {
        was.label: was.label
        for was in old.instances
        if was.label in new.index
        for now in [new[was.label]]
        if (was.digest == now.digest if was.digest and now.digest else vouched and _same_knobs(was, now))
    }
    gone, fresh = ([i for i in c.instances if i.digest and i.label not in labels] for c in (old, new))
    uses, successors = Counter(i.digest for i in [*gone, *fresh]), {i.digest: i.label for i in fresh}
    return labels | {
        i.label: successors[i.digest] for i in gone if i.digest in successors and uses[i.digest] == 2
    }


def _checks(revision: Revision) -> set[str]:
    cases = revision.check_cases.instances if revision.check_cases else ()
    return {revision.conditions.check, *(case.digest for case in cases)}


def _changes(old: Revision, new: Revision) -> dict[str, tuple[str, str]]:
    """The conditions that differ. The check is among them only if it can be the same for no problem."""
    changes = differences(old, new).conditions
    return {
        name: pair for name, pair in changes.items() if name != "check" or not _checks(old) & _checks(new)
    }


def _checked_alike(old: Revision, new: Revision, problems: Sequence[Problem]) -> NDArray[np.bool_]:
    """A revision that states no check is offered to one that does only if the user has vouched for it."""
    if old.conditions.check in ("", new.conditions.check):
        return np.ones(len(problems), dtype=bool)
    pairs = zip(old.checks_of(problems), new.checks_of(problems), strict=True)
    return np.array([was == now != "" for was, now in pairs], dtype=bool)


def matching_sources(store: Store, revision: Revision) -> Iterator[Source]:
    """The revisions with the same conditions and some of the same binaries, newest first."""
    if not any(instance.digest for instance in revision.catalog.instances):
        return
    for other in (store.revision(i) for i in reversed(store.ids()) if i != revision.id):
        if not _changes(other, revision) and (labels := _unchanged(other.catalog, revision.catalog, False)):
            yield Source(other, labels)


def _waivable(old: Revision, new: Revision) -> set[str]:
    """The conditions that a user may declare unchanged. A check that is known to differ is never one."""
    ours = all(revision.conditions.protocol.startswith("kernelrank-") for revision in (old, new))
    return {"compiler", "runtime", *["protocol"] * ours, *["check"] * (not old.conditions.check)}


def warn_of_fresh_start(store: Store, revision: Revision) -> None:
    """Say why everything is timed again although no kernel changed: after an upgrade, or under a new check."""
    for old in (store.revision(i) for i in reversed(store.ids())):
        changes, waivable = _changes(old, revision), _waivable(old, revision)
        related = old.catalog.index.keys() & revision.catalog.index.keys()
        if related and changes.keys() == {"runtime"}:
            log.warning(
                "revision %s was timed on the runtime %s and this is %s. Times from different runtimes cannot be "
                "compared, so that revision is kept as it is and everything is timed again in a new one",
                old.id,
                *changes["runtime"],
            )
            return
        if not related or not changes.keys() & {"protocol", "check"} or changes.keys() - waivable - {"check"}:
            continue
        if changes.keys() - waivable:
            log.warning(
                "the reference, the tolerance or the tensors have changed since revision %s, so every pair is "
                "checked and timed again. A model that was trained on it may pick kernels that now fail: train again",
                old.id,
            )
            return
        unstated = "check" in changes
        log.warning(
            "revision %s was timed by protocol %s and this is %s%s. It keeps its rows, but a new revision is timed "
            "from the start. To copy them %sinstead, stop and run again with --inherit %s",
            old.id,
            old.conditions.protocol,
            revision.conditions.protocol,
            ", and it does not say which reference and tolerance checked it" * unstated,
            "unchecked " * unstated,
            old.id,
        )
        return


def vouched_source(old: Revision, new: Revision) -> Source:
    """For a user who knows that the toolchain, or code that has no digest, changed in nothing that matters."""
    changes, waived = _changes(old, new), _waivable(old, new)
    if name := next((name for name in changes if name not in waived), None):
        was, now = (value or "unstated" for value in changes[name])
        meaning = " (the reference, the tolerance and the tensors)" * (name == "check")
        raise InputError(
            f"the timings of revision {old.id} do not compare with these: its {name}{meaning} is {was}, "
            f"not {now}. Leave out --inherit"
        )
    labels = _unchanged(old.catalog, new.catalog, vouched=True)
    before, after = (revision.catalog.engine.get("kernels", {}) for revision in (old, new))
    if all(before.get(a, {}).get("source") == after.get(b, {}).get("source") for a, b in labels.items()):
        labels = {
            a: b
            for a, b in labels.items()
            if before.get(a, {}).get("fingerprint") == after.get(b, {}).get("fingerprint")
        }
    return Source(old, labels)


def _refused_runs(store: Store) -> set[str]:
    paths = store.root.glob("datasets/revision=*/_refused-*.json")
    return {run for path in paths for run in read_json(path, _REFUSED_FORMAT, 1)["runs"]}


class _Pairs:
    """Numbers the pairs of several tables alike."""

    def __init__(self, catalog: Catalog) -> None:
        self.keys: dict[str, int] = {}
        self.catalog, self.width = catalog, len(catalog.instances)

    def __call__(self, rows: pa.Table, labels: Mapping[str, str] | None = None) -> tuple[Indices, Indices]:
        """Each row's problem, and its instance in the catalog or -1."""
        (keys, problem), (names, instance) = numbered(rows["problem"]), numbered(rows["instance"])
        problems = [self.keys.setdefault(key, len(self.keys)) for key in keys]
        instances = [self.catalog.index.get(n if labels is None else labels.get(n, ""), -1) for n in names]
        return np.array(problems, np.intp)[problem], np.array(instances, np.intp)[instance]


def _candidates(rows: pa.Table, problem: Indices, source: Source, catalog: Catalog) -> Indices:
    """For a catalog without rules: the old count less what is gone, or 0 if an instance has come."""
    if len(source.labels) < len(catalog.instances):
        return np.zeros(len(rows), np.intp)
    names, instance = numbered(rows["instance"])
    gone = np.array([name not in source.labels for name in names], dtype=bool)[instance]
    lost = np.unique(problem[gone] * len(names) + instance[gone]) // max(len(names), 1)
    left = rows["candidates"].to_numpy() - np.bincount(lost, minlength=problem.max(initial=0) + 1)[problem]
    return np.asarray(left).clip(0)


def inheritable(
    store: Store,
    revision: Revision,
    offered: Collection[Source],
    within: Callable[[Problem], bool] = lambda problem: True,
    vouched: bool = False,
) -> Offer:
    """A pair's rows come from the newest source that has any, and only if the revision has none itself.

    So nothing is inherited twice along a chain of revisions, or back into the revision that it came from.
    """
    catalog, pairs = revision.catalog, _Pairs(revision.catalog)
    refused = set() if vouched else _refused_runs(store)
    own = (
        store.read(revision.id, ["problem", "instance", "status", "reason"])
        if offered
        else SCHEMA.empty_table()
    )
    problem, instance = pairs(own)
    listed = problem * pairs.width + instance
    tried = listed[pc.not_equal(own["status"], "skipped").to_numpy() & ~retried(own)]
    tables, sources, mixes, content = [], dict[str, int](), False, []
    problems, outdated = list[Problem](), np.empty(0, np.intp)
    for source in offered:
        rows = store.read(source.revision.id)
        problem, instance = pairs(rows, source.labels)
        problems += map(problem_from_key, list(pairs.keys)[len(problems) :])
        runs, run = numbered(rows["run"])
        keep = (instance >= 0) & np.array([name not in refused for name in runs], dtype=bool)[run]
        keep &= np.array(list(map(within, problems)), dtype=bool)[problem] & ~retried(rows)
        skipped = pc.equal(rows["status"], "skipped").to_numpy()
        if catalog.checked:
            served = catalog.serves(problems)
            keep &= served[problem, instance] & ~skipped
            candidates = served.sum(axis=1)[problem]
        else:  # skipped rows are its only record of what else serves a problem
            candidates = _candidates(rows, problem, source, catalog)
        pair, alike = problem * pairs.width + instance, _checked_alike(source.revision, revision, problems)
        outdated = np.concatenate([outdated, pair[keep & ~alike[problem]]])
        keep &= alike[problem]
        content.append(
            [source.revision.id, digest(np.sort(pc.filter(rows["row_id"], keep).to_numpy()).tolist())]
        )
        keep &= ~np.isin(pair, tried) & ~(skipped & np.isin(pair, listed))
        if not keep.any():
            continue
        tried, listed = np.concatenate([tried, pair[keep & ~skipped]]), np.concatenate([listed, pair[keep]])
        labels = pa.DictionaryArray.from_arrays(instance[keep].astype(np.int32), catalog.labels)
        tables.append(_marked(with_columns(rows.filter(keep), instance=labels, candidates=candidates[keep])))
        changed = len(source.labels) < pairs.width or bool(differences(source.revision, revision).rules)
        mixes |= changed and not sources
        sources[source.revision.id] = int(keep.sum())
    if count := len(np.setdiff1d(outdated, tried)):
        log.warning("not inheriting %s whose reference or tolerance has changed", counted(count, "pair"))
    rows = pa.concat_tables(tables or [SCHEMA.empty_table()]).combine_chunks()
    return Offer(rows, sources, mixes, f"{INHERITED}-{digest(content)}")


def _marked(rows: pa.Table) -> pa.Table:
    texts, codes = numbered(rows["flags"])
    marked = [",".join(dict.fromkeys([*filter(None, text.split(",")), INHERITED])) for text in texts]
    return with_columns(rows, flags=pa.array(marked, pa.string()).take(codes))


def _inherit_launches(store: Store, revision: Revision, offer: Offer, run: str) -> None:
    by_problem: dict[str, dict[str, list[Launch]]] = {}
    for source in reversed(offer.sources):
        if recorded := LaunchLog(store.folder(source)).read_new():
            labels = _unchanged(store.revision(source).catalog, revision.catalog, False)
            for (problem, label), launches in recorded.items():
                if label in labels:
                    by_problem.setdefault(problem, {})[labels[label]] = launches
    for problem in by_problem.keys() & pc.unique(offer.rows["problem"]).to_pylist():
        LaunchLog(store.folder(revision.id)).append(run, problem, by_problem[problem])


def inherit(collector: Collector, offer: Offer, preferred: Collection[Problem], confirm: bool) -> Inheritance:
    """With `confirm`, time a sample again first, on `preferred` problems if there are any among the rows."""
    store, revision = collector.store, collector.revision
    agreement = confirming.confirm(collector, offer.rows, preferred) if confirm else None
    if agreement is None or agreement.agreed:
        store.append(revision.id, offer.rows, offer.part)
        _inherit_launches(store, revision, offer, collector.settings.run)
        return Inheritance(len(offer.rows), 0, offer.sources, agreement)
    if agreement.pairs:
        runs = sorted(set(pc.unique(offer.rows["run"]).to_pylist()))
        record = {"format": _REFUSED_FORMAT, "version": 1, "runs": runs, "shift": agreement.shift}
        write_json(store.folder(revision.id) / f"_refused-{digest(record)}.json", record)
    newest = next(iter(offer.sources))
    log.warning(
        "the timings of revision %s no longer hold (%s), so none is inherited and everything is timed again. "
        "If another job only disturbed the card, stop and run again with --inherit %s",
        newest,
        agreement,
        newest,
    )
    return Inheritance(0, len(offer.rows), offer.sources, agreement)


def without(store: Store, old: Revision, labels: Collection[str]) -> Revision:
    """Make the revision that lacks those instances. It needs no device, since nothing new is compared."""
    kept = [label for label in old.catalog.labels if label not in labels]
    catalog = old.catalog.subset(kept)
    if "kernels" in catalog.engine:
        kernels = {label: catalog.engine["kernels"][label] for label in kept}
        catalog = replace(catalog, engine={**catalog.engine, "kernels": kernels})
    new = replace(old, catalog=catalog)
    offer = inheritable(store, new, [Source(old, dict(zip(kept, kept, strict=True)))], vouched=True)
    store.add(new)
    if len(offer.rows):
        store.append(new.id, offer.rows, offer.part)
        _inherit_launches(store, new, offer, offer.part)
    return new
