"""The actions of `revisions`. Each returns its result as JSON and as text."""

import argparse
import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from kernelrank.collector import inventory, withdrawing
from kernelrank.core.errors import InputError
from kernelrank.core.records.differences import differences
from kernelrank.core.records.revision import Revision
from kernelrank.core.store.store import Store
from kernelrank.core.store.withdrawal import Withdrawal
from kernelrank.core.terminal import printable, table

Result = tuple[dict[str, Any], str]

_FAILURES_SHOWN = 20
_LABELS_SHOWN = 6

log = logging.getLogger(__name__)


def _cell(value: object) -> str:
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:.1%}"
    return printable(str(value or "-"))


def _table(headings: Sequence[str], rows: Sequence[Sequence[object]], align: str) -> str:
    return table([headings, *([*map(_cell, row)] for row in rows)], align)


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
    text = _table(["revision", "catalog", "device", "cache", *counts], rows, "<<<<>") if rows else empty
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
    lines = [table([[name, _cell(value)] for name, value in facts.items() if value], "<")]
    if failures:
        rows = [[f.instance, f.status, f.rows, f.row_id, f.reason] for f in failures[:_FAILURES_SHOWN]]
        lines += ["", _table(["instance", "status", "rows", "one row", "its reason"], rows, "<<><")]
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
        f"withdrawn: {_cell(withdrawing.scope(what))}: {_cell(what.reason or 'no reason given')}"
        for what in withdrawals
    ]
    result = {"runs": [asdict(run) for run in runs], "withdrawals": [asdict(what) for what in withdrawals]}
    return result, "\n".join(
        [_table(headings, rows, "<<<>"), *notes]
    ) if runs else f"no run has rows in {store.root}"


def _withdraw(store: Store, args: argparse.Namespace) -> Result:
    what = Withdrawal(args.run, args.reason, args.host, args.card)
    if args.undo:
        run, counts = withdrawing.restore(store, what)
        return {"run": run, "restored": counts}, f"run {_cell(run)} is no longer withdrawn"
    run, counts = withdrawing.withdraw(store, what)
    models = withdrawing.models_trained_on(store, run)
    lines = [f"withdrew {count:,} rows of run {_cell(run)} from revision {i}" for i, count in counts.items()]
    lines.append(
        "these models were trained on that run:" if models else "no model in the store was trained on it"
    )
    lines += [f"  {m.file}" + "".join(f", promoted as {name}" for name in m.promoted) for m in models]
    lines.append("`kernelrank collect` times those pairs again")
    return {"run": run, "withdrawn": counts, "models": [*map(asdict, models)]}, "\n".join(lines)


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
