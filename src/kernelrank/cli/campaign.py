"""A collection with its ways of timing less: what it inherits, a budget, or only an estimate."""

from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, NamedTuple

from kernelrank.collector import carry_over, confirming
from kernelrank.collector.carry_over import Inheritance
from kernelrank.collector.collect import Collector, Request, Summary
from kernelrank.collector.cost import recorded_rounds
from kernelrank.collector.estimate import estimate
from kernelrank.core.records.problem import Problem

if TYPE_CHECKING:
    from kernelrank.training.budget.rounds import Budget, Report


class Notes(NamedTuple):
    """What the command prints besides its summary: `fields` under --json, else `lines`."""

    fields: dict[str, object]
    lines: list[str]


class Campaign:
    """`inherit` is `auto`, `none`, or a revision that the user vouches for.

    Shards run at once, so each inherits only for the problems `within` it. That happens when the collector opens.
    """

    def __init__(
        self,
        collector: Collector,
        request: Request,
        inherit: str = "auto",
        within: Callable[[Problem], bool] = lambda problem: True,
    ) -> None:
        self._collector, self._request = collector, request
        self._vouched = inherit not in ("auto", "none")
        # Now, before the new revision is added and becomes `latest`.
        store, revision = collector.store, collector.revision
        donors = list(carry_over.donors(store, revision)) if inherit == "auto" else []
        if self._vouched:
            donors = [carry_over.vouched_donor(store.revision(inherit), revision)]
        elif inherit == "auto" and not donors and revision.id not in store.ids():
            carry_over.warn_of_protocol(store, revision)
        self._offer = carry_over.estate(store, revision, donors, within, self._vouched)
        self._confirm = self._offer.mixes or self._vouched
        self._inheritance: Inheritance | None = None
        collector.on_open = self._inherit

    def _inherit(self) -> None:
        if len(self._offer.rows):
            self._inheritance = carry_over.inherit(self._collector, self._offer, self._request, self._confirm)

    def run(self, budget: "Budget | None" = None, seed: int = 0) -> tuple[Summary, Notes]:
        fields: dict[str, object] = {}
        lines: list[str] = []
        if budget and self._request:
            from kernelrank.training.budget.rounds import Rounds

            rounds = Rounds(self._collector, list(self._request), budget, seed)
            report = rounds.run()
            summary = self._collector.summary(rounds.requested)
            figures = {"judges" if k == "test_problems" else k: v for k, v in asdict(report).items()}
            fields["budget"], lines = figures, _budget_lines(report)
        else:
            summary = self._collector(self._request)
        fields["inherited"] = self._inheritance.rows if self._inheritance else 0
        if self._inheritance:
            fields["inheritance"] = asdict(self._inheritance)
            lines = _inheritance_lines(self._inheritance) + lines
        return summary, Notes(fields, lines)

    def dry_run(self, budget: "Budget | None" = None) -> Notes:
        self._collector.check(self._request)
        offer, revision = self._offer, self._collector.revision
        cost = estimate(self._collector, self._request, offer.rows)
        sample = confirming.sample(offer.rows, self._request, revision.id) if self._confirm else {}
        fields: dict[str, object] = {"revision": revision.id, "dry_run": True, "timed": 0, **asdict(cost)}
        fields |= {"inherited": len(offer.rows), "sample": len(sample)}
        lines = [
            f"revision {revision.id}: {'' if cost.exact else 'about '}{cost.pairs:,} pairs of {cost.problems:,} "
            "problems are left to time",
            f"that holds one card for about {_duration(cost.card_s)}, {_duration(cost.launch_s)} of it in launches",
            f"estimated from {cost.basis}",
        ]
        if len(offer.rows):
            check = f", if a sample of {len(sample)} pairs agrees" if sample else ""
            lines.append(
                f"{len(offer.rows):,} rows would be inherited from {', '.join(offer.sources)}{check}"
            )
        if budget:
            share = budget.share or min(1, (budget.seconds or 0) / max(cost.card_s, 1e-9))
            fields["budget"] = {"share": share, "card_s": share * cost.card_s}
            lines.append(f"the budget would take {share:.1%} of that: about {_duration(share * cost.card_s)}")
            if recorded_rounds(self._collector.store, revision.id):
                lines[-1] += ", less what earlier budgets have spent on these shapes"
        return Notes(fields, lines)


def _duration(seconds: float) -> str:
    for unit, size in (("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= (1.5 if size > 1 else 0.1) * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds * 1000:.3g} ms"


def _inheritance_lines(result: Inheritance) -> list[str]:
    sources = ", ".join(result.sources)
    if result.refused:
        return [f"inherited nothing from {sources}: {result.sample}"]
    check = result.sample or "no instance is new, so nothing was timed to confirm them"
    return [f"inherited {result.rows:,} rows from {sources}: {check}"]


def _budget_lines(report: "Report") -> list[str]:
    about = "about " if report.estimated else ""
    return [
        f"spent {_duration(report.spent_s)} of {_duration(report.budget_s)} ({report.counts}): "
        f"{about}{report.share:.1%} of the exhaustive {_duration(report.exhaustive_s)}",
        f"{report.complete:,} problems are timed in full, {report.test_problems:,} of them as test problems; "
        f"{report.partial:,} in part and {report.untimed:,} not at all",
    ]
