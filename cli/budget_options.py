"""The flags of `collect` that make timing everything optional: budgets, replay, carry-over and the dry run."""

import argparse
import logging
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from kernelrank.core.errors import InputError

if TYPE_CHECKING:
    from kernelrank.collector.carry_over import Estate, Inheritance
    from kernelrank.collector.collect import Collector, Request, Summary
    from kernelrank.collector.replay import Replay
    from kernelrank.core.problem import Problem
    from kernelrank.training.budget.rounds import Report

_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "hr": 3600, "d": 86400}

log = logging.getLogger(__name__)


class Amount(NamedTuple):
    share: float | None = None
    seconds: float | None = None


def parse_budget(text: str) -> Amount:
    """A share, as `10%` or `0.1`, or a time, as `90s`, `45m` or `1h30m`."""
    number, spelled = r"(\d{1,9}(?:\.\d*)?|\.\d+)", text.lower().replace(" ", "")
    part = number + f"({'|'.join(sorted(_SECONDS, key=len, reverse=True))})"
    if match := re.fullmatch(number + "(%?)", spelled):
        share = float(match[1]) / (100 if match[2] else 1)
        # A bare 1 could be one per cent, one hour or everything.
        if share > 0 and (share <= 1 if match[2] else share < 1):
            return Amount(share=share)
    seconds = sum(float(value) * _SECONDS[unit] for value, unit in re.findall(part, spelled))
    if seconds and re.fullmatch(f"({part})+", spelled):
        return Amount(seconds=seconds)
    raise argparse.ArgumentTypeError(
        f"expected a share above 0 and up to 100%, such as 10%, or GPU time, such as 90s, 45m or 2h, not {text!r}"
    )


def configure(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("timing less")
    group.add_argument(
        "--budget",
        type=parse_budget,
        metavar="B",
        help="spend a share of the exhaustive cost (10%%) or GPU time over all cards (2h), where it helps most",
    )
    group.add_argument("--replay", type=Path, metavar="TABLE", help="recorded timings stand in for the GPU")
    group.add_argument("--dry-run", action="store_true", help="estimate the cost, and time nothing")
    group.add_argument(
        "--inherit",
        default="auto",
        metavar="FROM",
        help="auto (the default) keeps the rows of unchanged binaries; none; or a revision that you vouch for",
    )


def replay(args: argparse.Namespace, problems: "Sequence[Problem]") -> "tuple[Replay, list[Problem]]":
    from kernelrank.collector.replay import Replay
    from kernelrank.formats.text import report_unread
    from kernelrank.formats.timings.read import read_timings
    from kernelrank.formats.timings.record import Options

    for flag in ("catalog", "again", "instance"):
        if getattr(args, flag):
            raise InputError(f"--replay times its table's own instances, once: leave out --{flag}")
    tables = read_timings(args.replay, Options(None, args.op, args.dtype, args.layout))
    report_unread([entry for table in tables for entry in table.unread], limit=5)
    tables = [table for table in tables if table.revision.catalog.op == args.op] or tables
    if len(tables) > 1:
        kinds = ", ".join(f"{t.revision.catalog.op} on {t.revision.conditions.device}" for t in tables)
        raise InputError(f"{args.replay} holds {kinds}: choose one with --op, or split the table by device")
    for note in tables[0].notes:
        log.warning("%s: %s", args.replay, note)
    site = Replay(tables[0])
    if not problems:
        return site, site.problems
    recorded = set(site.problems)
    if not (found := [problem for problem in problems if problem in recorded]):
        raise InputError(f"{args.replay} has none of the {len(problems):,} shapes: leave out --shapes")
    if len(found) < len(problems):
        log.warning(
            "%d of the shapes are not in %s, and are left out", len(problems) - len(found), args.replay
        )
    return site, found


def _estate(args: argparse.Namespace, collector: "Collector") -> "Estate":
    from kernelrank.collector import carry_over

    store, revision, vouched = collector.store, collector.revision, args.inherit not in ("auto", "none")
    donors = list(carry_over.donors(store, revision)) if args.inherit == "auto" else []
    if vouched:
        donors = [carry_over.vouched_donor(store.revision(args.inherit), revision)]
    which, count = args.shard or (0, 1)  # shards run at once, so each inherits for its own problems
    return carry_over.estate(store, revision, donors, lambda p: int(p.id, 16) % count == which, vouched)


def prepare(args: argparse.Namespace, collector: "Collector", request: "Request") -> None:
    from kernelrank.collector import carry_over

    for flag in ("again", "instance") if args.budget else ():
        if getattr(args, flag):
            raise InputError(f"--budget chooses what to time by itself: leave out --{flag}")
    # Before the new revision is added, which would make it `latest`.
    args.estate, args.inheritance = _estate(args, collector), None

    def on_open() -> None:
        if len(args.estate.rows):
            doubt = args.estate.mixes or args.inherit != "auto"
            args.inheritance = carry_over.inherit(collector, args.estate, request, doubt)

    collector.on_open = on_open


def duration(seconds: float) -> str:
    for unit, size in (("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= (1.5 if size > 1 else 0.1) * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds * 1000:.3g} ms"


def _inheritance_lines(result: "Inheritance") -> list[str]:
    sources = ", ".join(result.sources)
    if result.refused:
        return [f"inherited nothing from {sources}: {result.sample}"]
    check = result.sample or "no instance is new, so nothing was timed to confirm them"
    return [f"inherited {result.rows:,} rows from {sources}: {check}"]


def _budget_lines(report: "Report") -> list[str]:
    about = "about " if report.estimated else ""
    return [
        f"spent {duration(report.spent_s)} of {duration(report.budget_s)} ({report.counts}): "
        f"{about}{report.share:.1%} of the exhaustive {duration(report.exhaustive_s)}",
        f"{report.complete:,} problems are timed in full, {report.judges:,} of them to judge by; "
        f"{report.partial:,} in part and {report.untimed:,} not at all",
    ]


def _dry_run(
    args: argparse.Namespace, collector: "Collector", request: "Request"
) -> tuple[dict[str, object], list[str]]:
    from kernelrank.collector import confirming
    from kernelrank.collector.estimate import estimate

    collector.check(request)
    offer, revision = args.estate, collector.revision
    cost = estimate(collector, request, offer.rows)
    sample = confirming.sample(offer.rows, request, revision.id) if offer.mixes else {}
    result: dict[str, object] = {"revision": revision.id, "dry_run": True, "timed": 0, **asdict(cost)}
    result |= {"inherited": len(offer.rows), "sample": len(sample)}
    lines = [
        f"revision {revision.id}: {'' if cost.exact else 'about '}{cost.pairs:,} pairs of {cost.problems:,} "
        "problems are left to time",
        f"that holds one card for about {duration(cost.card_s)}, {duration(cost.launch_s)} of it in launches",
        f"estimated from {cost.basis}",
    ]
    if len(offer.rows):
        check = f", if a sample of {len(sample)} pairs agrees" if sample else ""
        lines.append(f"{len(offer.rows):,} rows would be inherited from {', '.join(offer.sources)}{check}")
    if args.budget:
        share = args.budget.share or min(1, args.budget.seconds / max(cost.card_s, 1e-9))
        result["budget"] = {"share": share, "card_s": share * cost.card_s}
        lines.append(f"the budget would take {share:.1%} of that: about {duration(share * cost.card_s)}")
    return result, lines


def run(
    args: argparse.Namespace, collector: "Collector", request: "Request"
) -> "tuple[Summary | None, dict[str, object], list[str]]":
    if args.dry_run:
        return None, *_dry_run(args, collector, request)
    extra: dict[str, object] = {}
    lines: list[str] = []
    if args.budget and request:
        from kernelrank.training.budget.holdings import Budget
        from kernelrank.training.budget.rounds import Rounds

        rounds = Rounds(collector, list(request), Budget(*args.budget), args.seed)
        report = rounds.run()
        summary, extra["budget"], lines = (
            collector.summary(rounds.bought),
            asdict(report),
            _budget_lines(report),
        )
    else:
        summary = collector(request)
    extra["inherited"] = args.inheritance.rows if args.inheritance else 0
    if args.inheritance:
        extra["inheritance"], lines = asdict(args.inheritance), _inheritance_lines(args.inheritance) + lines
    return summary, extra, lines
