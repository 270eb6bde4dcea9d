"""A collection with its ways of timing less: what it inherits, a budget, or only an estimate."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from kernelrank.collector import carry_over, confirming
from kernelrank.collector.carry_over import Inheritance
from kernelrank.collector.collect import Collector, Request, Summary
from kernelrank.collector.cost import recorded_rounds
from kernelrank.collector.estimate import Estimate, estimate
from kernelrank.core.records.problem import Problem
from kernelrank.training.budget.amount import Budget

if TYPE_CHECKING:
    from kernelrank.training.budget.rounds import Report


@dataclass(frozen=True)
class Collected:
    summary: Summary
    inheritance: Inheritance | None = None
    budget: "Report | None" = None

    def to_json(self) -> dict[str, Any]:
        result = asdict(self.summary)
        result["inherited"] = self.inheritance.rows if self.inheritance else 0
        if self.inheritance:
            result["inheritance"] = asdict(self.inheritance)
        if self.budget:
            figures = asdict(self.budget)
            figures["judges"] = figures.pop("test_problems")  # the key that scripts read
            result["budget"] = figures
        return result


@dataclass(frozen=True)
class DryRun:
    """`inherited` rows would come from the revisions `sources`, after a `sample` of pairs is timed again.

    `share` is the part of the `cost` that a budget would take. `spent_before` says that earlier budgets count.
    """

    revision: str
    cost: Estimate
    inherited: int
    sources: list[str]
    sample: int
    share: float | None
    spent_before: bool

    def to_json(self) -> dict[str, Any]:
        result = {"revision": self.revision, "dry_run": True, "timed": 0, **asdict(self.cost)}
        result |= {"inherited": self.inherited, "sample": self.sample}
        if self.share is not None:
            result["budget"] = {"share": self.share, "card_s": self.share * self.cost.card_s}
        return result


class Campaign:
    """`inherit` is `auto`, `none`, or a revision whose rows the user knows to hold.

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
        sources = list(carry_over.matching_sources(store, revision)) if inherit == "auto" else []
        if self._vouched:
            sources = [carry_over.vouched_source(store.revision(inherit), revision)]
        elif inherit == "auto" and not sources and revision.id not in store.ids():
            carry_over.warn_of_fresh_start(store, revision)
        self._offer = carry_over.inheritable(store, revision, sources, within, self._vouched)
        self._confirm = self._offer.mixes or self._vouched
        self._inheritance: Inheritance | None = None
        collector.on_open = self._inherit

    def _inherit(self) -> None:
        if len(self._offer.rows):
            self._inheritance = carry_over.inherit(self._collector, self._offer, self._request, self._confirm)

    def run(
        self, budget: Budget | None = None, seed: int = 0, traffic: Mapping[Problem, float] | None = None
    ) -> Collected:
        if not (budget and self._request):
            summary = self._collector(self._request)
            return Collected(summary, self._inheritance)
        from kernelrank.training.budget.rounds import Rounds  # which loads LightGBM

        rounds = Rounds(self._collector, list(self._request), budget, seed, traffic)
        report = rounds.run()
        return Collected(self._collector.summary(rounds.requested), self._inheritance, report)

    def dry_run(self, budget: Budget | None = None) -> DryRun:
        self._collector.check(self._request)
        rows, revision = self._offer.rows, self._collector.revision.id
        cost = estimate(self._collector, self._request, rows)
        sample = confirming.sample(rows, self._request, revision) if self._confirm else {}
        share = (budget.share or min(1, (budget.seconds or 0) / max(cost.card_s, 1e-9))) if budget else None
        spent_before = bool(budget and recorded_rounds(self._collector.store, revision))
        return DryRun(revision, cost, len(rows), list(self._offer.sources), len(sample), share, spent_before)
