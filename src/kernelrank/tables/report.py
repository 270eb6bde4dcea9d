"""What `ship` says of config tables, as JSON and as text."""

import difflib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelrank.core import terminal
from kernelrank.core.errors import counted
from kernelrank.tables.format import read_text
from kernelrank.tables.outcomes import BASES, Outcome
from kernelrank.tables.ship import Check, Shipment

_MOST_LISTED = 60  # keys, beyond which the text has only counts
_SHAPES = {"workload": "workload", "timed": "timed shapes", "sample": "other sizes"}


def _figures(outcomes: Sequence[Outcome], regrets: Sequence[float | None]) -> dict[str, Any]:
    values = np.array([np.nan if regret is None else regret for regret in regrets])
    judged, missed = ~np.isnan(values), sum(regret is None for regret in regrets)
    weights = np.array([outcome.weight for outcome in outcomes])
    return {
        "mean": float(np.average(values[judged], weights=weights[judged])) if judged.any() else None,
        "max": float(values[judged].max()) if judged.any() else None,
        "judged": int(judged.sum()),
        "missed": missed,
        "unknown": int((~judged).sum()) - missed,
    }


def regrets(shipment: Shipment) -> list[dict[str, Any]]:
    """By set of shapes and basis. `new_where_old_is_judged` is the figure to compare with the old table's."""
    outcomes, found = [outcome for plan in shipment.plans.values() for outcome in plan.outcomes], []
    for role, shapes in _SHAPES.items():
        for basis in reversed(BASES):
            if some := [o for o in outcomes if (o.role, o.basis) == (role, basis)]:
                alike = [o.new if o.old is not None and not np.isnan(o.old) else np.nan for o in some]
                found.append(
                    {
                        "shapes": shapes,
                        "basis": basis,
                        "count": len(some),
                        "new": _figures(some, [o.new for o in some]),
                        "old": _figures(some, [o.old for o in some]),
                        "new_where_old_is_judged": _figures(some, alike)["mean"],
                    }
                )
    return found


def faults(shipment: Shipment, after: bool = False) -> list[str]:
    """Those of the files as they are on disk, and of their entries before or `after` the changes."""
    found = [(path, fault) for path in shipment.tables for fault in shipment.format.read(path).faults]
    for (path, group), plan in shipment.plans.items():
        found += [(path, _in(group) + fault) for fault in (plan.remaining if after else plan.faults)]
    return [f"{path}: {fault}" for path, fault in found]


def _in(group: Sequence[tuple[str, str]]) -> str:
    return f"for {' '.join(f'{name}={value}' for name, value in group)}, " if group else ""


def as_json(shipment: Shipment) -> dict[str, Any]:
    entries = [
        {"file": str(path), "group": dict(group), **written._asdict()}
        for (path, group), plan in shipment.plans.items()
        for written in plan.keys
    ]
    return {
        "files": [str(path) for path in sorted({*shipment.tables, *shipment.texts})],
        "changed": [str(path) for path in shipment.texts],
        "entries": entries,
        "regret": regrets(shipment),
        "skipped": dict(shipment.skipped),
        "usage": shipment.format.usage(next(iter(shipment.tables))),
    }


def diff(shipment: Shipment) -> str:
    lines: list[str] = []
    for path, text in shipment.texts.items():
        old = read_text(path)
        names = str(path) if old else "/dev/null", str(path)
        lines += difflib.unified_diff(old.splitlines(), text.splitlines(), *names, lineterm="")
    return "\n".join(lines)


def _tally(entries: Sequence[dict[str, Any]]) -> str:
    bases, actions = (
        Counter(entry[name] for entry in entries if entry[name]) for name in ("basis", "action")
    )
    return "; ".join(", ".join(f"{n:,} {what}" for what, n in c.most_common()) for c in (bases, actions) if c)


def _listing(entries: Sequence[dict[str, Any]]) -> str:
    """Each key on a line, after the parts of its group that are not the same for all."""
    varied = [name for name in entries[0]["group"] if len({e["group"][name] for e in entries}) > 1]
    rows = [
        [
            *(entry["group"][name] for name in varied),
            *(str(entry["key"]), entry["action"], entry["basis"] + ", unproven" * entry["unproven"]),
            " + ".join(entry["instances"]) or entry["note"],
        ]
        for entry in entries
    ]
    lines = terminal.table([[*varied, "key", "action", "basis", "instances"], *rows], "<")
    return "  " + lines.replace("\n", "\n  ")


def _regret_text(rows: Sequence[dict[str, Any]]) -> str:
    def number(value: float | None) -> str:
        return "-" if value is None else f"{value:.4f}"

    def rest(figures: dict[str, Any]) -> str:
        reasons = {"missed": "have no entry", "unknown": "have a config that was not timed"}
        return ", ".join(f"{figures[key]:,} {text}" for key, text in reasons.items() if figures[key])

    if not rows:
        return "Regret is not known: these shapes were not timed, and a model of winners predicts no times."
    cells, notes = [["shapes", "basis", "count", "new", "new max", "old", "new on old's"]], []
    for row in rows:
        figures = row["new"]["mean"], row["new"]["max"], row["old"]["mean"], row["new_where_old_is_judged"]
        cells.append([row["shapes"], row["basis"], f"{row['count']:,}", *map(number, figures)])
    had_table = any(row["old"]["missed"] < row["count"] for row in rows)
    for row in (row for row in rows if row["shapes"] != _SHAPES["sample"]):
        for side in ("new", "old")[: 1 + had_table]:
            if left := rest(row[side]):
                notes.append(f"Left out of {side} ({row['shapes']}, {row['basis']}): {left}.")
    heading = "Regret under the library's lookup" + (
        "" if had_table else " (it had no entry for these shapes)"
    )
    shown = terminal.table([row[: None if had_table else 5] for row in cells], "<<>")
    return "\n".join([f"{heading}:", shown, *notes])


def as_text(result: dict[str, Any], verb: str) -> str:
    by_file: dict[str, list[dict[str, Any]]] = {path: [] for path in result["files"]}
    for entry in result["entries"]:
        by_file[entry["file"]].append(entry)
    lines, listed = [], len(result["entries"]) <= _MOST_LISTED
    for path, entries in by_file.items():
        summary = f": {counted(len(entries), 'key')} ({_tally(entries)})" if entries else ""
        lines.append(f"{verb if path in result['changed'] else 'unchanged'} {path}{summary}")
        lines += [_listing(entries)] if entries and listed else []
    lines += [] if listed else ["--json says of each key what it holds, and whether that was measured."]
    return "\n\n".join(["\n".join(lines), _regret_text(result["regret"]), result["usage"]])


def check_json(check: Check) -> dict[str, Any]:
    return {
        "files": [str(table.path) for table in check.tables],
        "keys": [
            sum(not e.elsewhere for es in table.groups.values() for e in es.values())
            for table in check.tables
        ],
        "faults": [f"{table.path}: {fault}" for table in check.tables for fault in table.faults],
        "unused": [f"{table.path}: {note}" for table in check.tables for note in table.unused],
        "shapes": [
            {"problem": p.to_json(), "file": str(path), "key": key} for p, path, key in check.landings
        ],
    }


def check_text(check: Check) -> str:
    result = check_json(check)
    lines = [f"{path}: {counted(n, 'key')}" for path, n in zip(result["files"], result["keys"], strict=True)]
    for problem, path, key in check.landings:
        lines.append(
            f"{problem}: " + ("the library's default" if key is None else f"key {key} of {path.name}")
        )
    return "\n".join(lines)
