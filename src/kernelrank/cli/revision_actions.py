"""The actions of `revisions`. Each returns its result as JSON and as text."""

import argparse
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace
from typing import Any

from kernelrank.collector import inventory
from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.differences import differences
from kernelrank.core.records.revision import Revision
from kernelrank.core.store import withdrawal
from kernelrank.core.store.store import Store
from kernelrank.core.store.withdrawal import Withdrawal

Result = tuple[dict[str, Any], str]

_FAILURES_SHOWN = 20
_LABELS_SHOWN = 6

log = logging.getLogger(__name__)


def _cell(value: object) -> str:
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:.1%}"
    text = str(value or "-")
    return text if text.isprintable() else repr(text)  # imported text may hold a terminal's control codes


def _table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [list(headings), *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    numeric = [any(isinstance(row[i], int | float) for row in rows) for i in range(len(headings))]
    return "\n".join(
        "  ".join(
            c.rjust(w) if n else c.ljust(w) for c, w, n in zip(row, widths, numeric, strict=True)
        ).rstrip()
        for row in cells
    )


def _ids(store: Store, name: str | None) -> list[str]:
    return store.ids() if name is None else [store.revision(name).id]


def _entry(store: Store, revision: Revision) -> dict[str, Any]:
    catalog = revision.catalog
    return {
        "revision": revision.id,
        "names": store.names(revision.id),
        "catalog": catalog.name,
        "op": catalog.op,
        "instances": len(catalog.instances),
        "conditions": asdict(revision.conditions),
        **asdict(inventory.holdings(store, revision)),
    }


def _list(store: Store, args: argparse.Namespace) -> Result:
    entries, damaged = [], {}
    for revision_id in store.ids():
        try:
            entries.append(_entry(store, store.revision(revision_id)))
        except InputError as error:
            damaged[revision_id] = str(error)
            log.warning("revision %s is left out: %s", revision_id, error)
    counts = ("instances", "problems", "rows", "coverage", "failed")
    rows = [
        [
            e["revision"],
            e["catalog"],
            e["conditions"]["device"]["name"],
            e["conditions"]["cache"],
            *map(e.get, counts),
        ]
        for e in entries
    ]
    empty = f"no revision in {store.root}: run `kernelrank collect` or `kernelrank import`, or name another --store"
    text = _table(["revision", "catalog", "device", "cache", *counts], rows) if rows else empty
    return {"revisions": entries, "damaged": damaged}, text


def _show(store: Store, args: argparse.Namespace) -> Result:
    revision = store.revision(args.revision)
    entry, failures = _entry(store, revision), inventory.failures(store, revision.id)
    facts = {
        "revision": " = ".join([revision.id, *entry["names"]]),
        "catalog": f"{entry['catalog']}: {entry['instances']:,} instances of {entry['op']}",
        **entry["conditions"],
        "device": str(revision.conditions.device),
        "problems": "{problems:,}, of which {complete:,} are complete".format(**entry),
        "pairs": "{pairs:,}: {measured:,} measured, {failed:,} failed, ".format(**entry)
        + f"{entry['pairs'] - entry['measured'] - entry['failed']:,} not tried",
    }
    lines = [f"{name:<9} {_cell(value)}" for name, value in facts.items() if value]
    if failures:
        rows = [[f.instance, f.status, f.rows, f.row_id, f.reason] for f in failures[:_FAILURES_SHOWN]]
        lines += ["", _table(["instance", "status", "rows", "one row", "its reason"], rows)]
        if len(failures) > len(rows):
            lines.append(f"and {len(failures) - len(rows):,} more, which --json lists")
        lines.append("`kernelrank collect --row ID` runs a row again")
    return entry | {"failures": [asdict(failure) for failure in failures]}, "\n".join(lines)


def _diff(store: Store, args: argparse.Namespace) -> Result:
    old, new = store.revision(args.old), store.revision(args.new)
    found = differences(old, new)
    lines = [
        f"  {name}: {_cell(a or 'unstated')} -> {_cell(b or 'unstated')}"
        for name, (a, b) in found.conditions.items()
    ]
    for kind, labels in found.instances.items():
        listed = ", ".join(map(_cell, labels[:_LABELS_SHOWN])) + ", ..." * (len(labels) > _LABELS_SHOWN)
        lines.append(f"  {len(labels):,} {kind}: {listed}")
    text = "\n".join([f"from {old.id} to {new.id}", *(lines or ["  nothing differs"])])
    return {"old": old.id, "new": new.id, **asdict(found)}, text


def _runs(store: Store, args: argparse.Namespace) -> Result:
    runs = [run for revision_id in _ids(store, args.revision) for run in inventory.runs(store, revision_id)]
    rows = [
        [
            r.run,
            r.revision,
            r.ended and r.ended[:16].replace("T", " "),
            len(r.hosts),
            r.cards,
            r.rows,
            r.failed,
            r.flagged,
            r.withdrawn,
        ]
        for r in runs
    ]
    headings = ["run", "revision", "ended (UTC)", "hosts", "cards", "rows", "failed", "flagged", "withdrawn"]
    withdrawals = [what for what in store.withdrawals() if what.run in {run.run for run in runs}]
    notes = [
        f"withdrawn: {_cell(_scope(what))}: {_cell(what.reason or 'no reason given')}" for what in withdrawals
    ]
    result = {"runs": [asdict(run) for run in runs], "withdrawals": [asdict(what) for what in withdrawals]}
    return result, "\n".join([_table(headings, rows), *notes]) if runs else f"no run has rows in {store.root}"


def _scope(what: Withdrawal) -> str:
    return " ".join(filter(None, [what.run, what.host, what.card]))


def _find_run(store: Store, name: str, known: Iterable[str]) -> str:
    runs = sorted(known)
    found = [name] if name in runs else [run for run in runs if run.startswith(name)]
    if len(found) != 1 or not name:
        choices = f"one of {', '.join(found[-5:])}" if found else "an id from `kernelrank revisions runs`"
        raise InputError(
            f"{'ambiguous' if found else 'unknown'} run {brief(name)} in {store.root}: use {choices}"
        )
    return found[0]


def _models_fed(store: Store, run: str) -> list[dict[str, Any]]:
    from kernelrank.models import load
    from kernelrank.models.file import SUFFIX

    fed: dict[str, dict[str, Any]] = {}
    for folder in ("models", "promoted"):
        for path in sorted(store.root.glob(f"{folder}/*{SUFFIX}")):
            try:
                model = load(path)
            except InputError as error:
                log.warning("one model could not be checked: %s", error)
                continue
            if run in model.training.get("runs", ()):
                entry = fed.setdefault(model.id, {"model": model.id, "file": str(path), "promoted": []})
                entry["promoted"] += [path.stem] * (folder == "promoted")
    return list(fed.values())


def _withdraw(store: Store, args: argparse.Namespace) -> Result:
    tables = {i: store.read(i, withdrawal.COLUMNS, withdrawn=True) for i in store.ids()}
    run = _find_run(
        store, args.run, {run for rows in tables.values() for run in rows["run"].unique().to_pylist()}
    )
    what = Withdrawal(run, args.reason, args.host, args.card)
    counts = {
        i: count for i, rows in tables.items() if (count := int(withdrawal.withdrawn(rows, [what]).sum()))
    }
    if not counts:
        raise InputError(
            f"run {run} has no rows from that host and card: `kernelrank export` shows where each ran"
        )
    if args.undo:
        same = [other for other in store.withdrawals() if replace(other, reason=args.reason) == what]
        if not same:
            raise InputError(
                f"{_scope(what)} was not withdrawn by this command: see `kernelrank revisions runs`"
            )
        for other in same:
            store.restore(other)
        return {"run": run, "restored": counts}, f"run {_cell(run)} is no longer withdrawn"
    store.withdraw(what)
    models = _models_fed(store, run)
    lines = [f"withdrew {count:,} rows of run {_cell(run)} from revision {i}" for i, count in counts.items()]
    lines.append(
        "these models were trained on that run:" if models else "no model in the store was trained on it"
    )
    lines += [f"  {m['file']}" + "".join(f", promoted as {name}" for name in m["promoted"]) for m in models]
    lines.append("`kernelrank collect` times those pairs again")
    return {"run": run, "withdrawn": counts, "models": models}, "\n".join(lines)


def _compact(store: Store, args: argparse.Namespace) -> Result:
    done = {revision_id: store.compact(revision_id) for revision_id in _ids(store, args.revision)}
    lines = [
        f"revision {i}: {c.files_before:,} files are now {c.files_after:,}"
        + (f", and {c.leftovers:,} half-written ones were removed" if c.leftovers else "")
        for i, c in done.items()
    ]
    text = "\n".join(lines) or f"no revision in {store.root}"
    return {"revisions": {i: asdict(c) for i, c in done.items()}}, text


ACTIONS: dict[str, Callable[[Store, argparse.Namespace], Result]] = {
    "list": _list,
    "show": _show,
    "diff": _diff,
    "runs": _runs,
    "withdraw": _withdraw,
    "compact": _compact,
}
