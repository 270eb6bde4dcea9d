"""Show what dispatchers have reported: live regret, each source, the shapes and the timings.

With no action, it prints each model's figures in production, and each source with what it has sent.
"""

import argparse
import json
from collections.abc import Iterable
from typing import TYPE_CHECKING

from kernelrank.cli import options

if TYPE_CHECKING:
    from kernelrank.core.store.store import Store

EXAMPLE = """kernelrank traffic
kernelrank traffic shapes > served.jsonl
kernelrank traffic withdraw node4 --reason "its card was throttled\""""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action",
        metavar="ACTION",
        nargs="?",
        default="show",
        choices=["show", "shapes", "rows", "withdraw"],
        help="show (the default); shapes or rows, as JSON Lines; or withdraw, to set a source's reports aside",
    )
    parser.add_argument(
        "source", metavar="SOURCE", nargs="?", help="for withdraw, and for the rows of one source"
    )
    parser.add_argument("--days", metavar="N", type=options.positive, help="before today (default: 7)")
    parser.add_argument("--reason", default="", help="kept with a withdrawal")
    parser.add_argument("--undo", action="store_true", help="bring a withdrawn source back")
    options.add_store(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from kernelrank.core.errors import InputError
    from kernelrank.core.store.store import Store
    from kernelrank.serving.traffic.journal import DAYS, Journal
    from kernelrank.serving.traffic.rows import all_rows
    from kernelrank.serving.traffic.served import read_served

    store, days = Store(args.store), args.days or DAYS
    if args.action == "withdraw":
        if args.source is None:
            raise InputError("name the source, as in `kernelrank traffic withdraw node4`")
        return _withdraw(store, args)
    if args.undo or args.reason or (args.source and args.action != "rows"):
        raise InputError(f"`traffic {args.action}` takes no such argument: did you mean `traffic withdraw`?")
    if args.action == "show":
        return _show(store, days, args)
    if args.action == "shapes":
        lines: Iterable[object] = (
            entry.problem.listed(entry.launches) for entry in read_served(store.root, days=days)
        )
    else:
        lines = all_rows(Journal(store.root), days, args.source)
    for line in lines:
        print(json.dumps(line))
    return None


def _show(store: "Store", days: int, args: argparse.Namespace) -> None:
    from kernelrank.core.terminal import printable, table
    from kernelrank.serving.traffic import text
    from kernelrank.serving.traffic.journal import Journal
    from kernelrank.serving.traffic.production import Monitor
    from kernelrank.serving.traffic.served import sources

    journal = Journal(store.root)
    figures, senders = Monitor(journal, days).figures(), sources(journal, days)
    rows = [["source", "protocols", "last day", "launches", "rows", "withdrawn"]]
    for one in senders:
        withdrawn = "-" if one.withdrawn is None else one.withdrawn or "yes"
        rows.append(
            [
                one.source,
                ", ".join(one.protocols),
                one.last_day,
                f"{one.launches:,}",
                f"{one.rows:,}",
                withdrawn,
            ]
        )
    tables = [*text.tables(figures, days), text.Table("Sources", "", rows, "<<<>><")]
    shown = [f"{printable(t.title)}\n{table(t.rows, t.align)}" for t in tables]
    empty = f"no reports in {store.root}: give a dispatcher report=, or name another --store"
    result = {"production": [one.to_json() for one in figures], "sources": [one._asdict() for one in senders]}
    options.emit(args, result, "\n\n".join(shown) if senders else empty)


def _withdraw(store: "Store", args: argparse.Namespace) -> None:
    from dataclasses import asdict

    from kernelrank.collector.withdrawing import models_trained_on
    from kernelrank.serving.traffic.journal import Journal
    from kernelrank.serving.traffic.rows import run_of

    if args.undo:
        Journal(store.root).restore(args.source)
        return options.emit(args, {"restored": args.source}, f"source {args.source} is no longer withdrawn")
    Journal(store.root).withdraw(args.source, args.reason)
    models = models_trained_on(store, run_of(args.source))
    lines = [f"withdrew all that source {args.source} has sent, and all that it sends until --undo"]
    lines.append(
        "these models were trained on its rows:" if models else "no model in the store was trained on it"
    )
    lines += [f"  {m.file}" + "".join(f", promoted as {name}" for name in m.promoted) for m in models]
    return options.emit(args, {"withdrawn": args.source, "models": [*map(asdict, models)]}, "\n".join(lines))
