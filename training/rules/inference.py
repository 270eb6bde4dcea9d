"""From a table of timings to its rules, and to a verdict on the gaps that they leave.

A gap is a pair of an instance and a problem that failed or has no row. It may mean that the instance cannot
run there, or only that nobody timed it. So the search has two passes:

1. Equalities that hold for every instance. No way of choosing what to time produces those by accident, so all
   rows count, winners and partly timed problems included.
2. Every other kind, from the gaps of the problems that are not known to be partly timed. These rules are kept
   only if they leave few gaps, or random ones. Otherwise the rows were chosen by speed, and an instance that is
   missing from a region was merely slow there.
"""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from kernelrank.core.expr.program import Indices
from kernelrank.core.records.catalog import Catalog
from kernelrank.training.data.dataset import Dataset, Mask
from kernelrank.training.data.nearest import nearest
from kernelrank.training.rules.by_instance import InstanceRules
from kernelrank.training.rules.by_knobs import KnobRules
from kernelrank.training.rules.pairs import Found, Gaps, Pairs
from kernelrank.training.rules.terms import Scope, Term, Terms, requirement

# What the gaps mean that the rules leave: the instance cannot run, or at least is not known to;
# it was not timed, at random; or only the leading instances were timed.
Verdict = Literal["cannot_run", "random", "leaders"]
Search = Callable[[], tuple[float, list[Found]]]

_MOST_CELLS, _MOST_PROBLEMS, _FEWEST_PROBLEMS = 1_500_000, 3000, 64
_MOST_STEPS = 40
_MOST_CONDITIONS, _COMMON = 24, 0.1  # a rule may hold only where a field has a value that is this common
_FEWEST_GAPS, _STRAY = 30, 0.05  # fewer gaps cannot be tested, and count as random if below this share
_RANDOM = 0.1  # the correlation between the gaps of neighbouring problems, below which they are random
_FULL, _SPARSE = 0.9, 0.5  # shares of the allowed pairs that have a row
_UNEVEN = 3  # times the variance that random gaps would give the problems' numbers of rows
_FEW_LEFT = 0.01  # a share of gaps that is too small to show how the rows were chosen
_SLOW = 0.7  # a mean place among a problem's rows, from 0 for the fastest to 1
_FEWEST_ROWS = 30


@dataclass(frozen=True)
class Inference:
    """`rules` are entries of a rules file. `gaps` counts the allowed pairs without a row, of `pairs` looked at."""

    rules: list[dict[str, Any]]
    verdict: Verdict
    gaps: int
    pairs: int


_inferred = WeakKeyDictionary[Dataset, Inference]()


def _greedy(searches: Sequence[Search], gaps: Gaps) -> list[Found]:
    """Take the best rule until none gains. A search is repeated only when its last gain would lead."""
    rules, steps = list[Found](), 0
    while gaps.left.any() and steps < _MOST_STEPS:
        before, queue = steps, [(-math.inf, number, -1, list[Found]()) for number in range(len(searches))]
        while queue and gaps.left.any() and steps < _MOST_STEPS:
            _, number, step, found = heapq.heappop(queue)
            if step == steps:
                gaps.explain(found)
                rules, steps = rules + found, steps + 1
            gain, found = searches[number]()
            if found:
                heapq.heappush(queue, (-gain, number, steps, found))
        if steps == before:
            break
    return rules


def _excluded(rules: Sequence[Found], shape: tuple[int, ...]) -> NDArray[np.int16]:
    """How many rules exclude each pair."""
    count = np.zeros(shape, np.int16)
    for rule in rules:
        count[rule.members] += rule.excludes
    return count


def _needed(rules: Sequence[Found], shape: tuple[int, ...]) -> list[Found]:
    """Without the rules, and the listed instances, that only repeat what others exclude."""
    count, kept = _excluded(rules, shape), dict[int, Found]()
    for number, rule in sorted(enumerate(rules), key=lambda item: (item[1].excludes.sum(), -item[0])):
        alone = ((count[rule.members] == 1) & rule.excludes).any(axis=1)
        alone |= not rule.listed and alone.any()
        count[rule.members[~alone]] -= rule.excludes[~alone]
        if alone.any():
            kept[number] = replace(rule, members=rule.members[alone], excludes=rule.excludes[alone])
    return [kept[number] for number in sorted(kept)]


def _entries(rules: Sequence[Found], catalog: Catalog, terms: Terms, excluded: Mask) -> list[dict[str, Any]]:
    """A condition on one knob replaces a list of instances, where the two exclude the same pairs."""
    scopes = terms.scopes() if any(rule.listed for rule in rules) else []
    entries, lists = [], dict[str, list[int]]()

    def fits(scope: Scope, rule: Found) -> bool:
        if rule.valid is None or not scope.members[rule.members].all() or not rule.valid[scope.members].all():
            return False
        return len(rule.members) > 2 and bool(excluded[scope.members][:, rule.excludes[0]].all())

    for rule in rules:
        scope = next((scope for scope in scopes if rule.listed and fits(scope, rule)), None)
        if scope or not rule.listed:
            entries.append({"require": requirement(rule.text, (), scope)})
        else:
            lists.setdefault(rule.text, []).extend(rule.members.tolist())
    return entries + [
        {"require": text, "instances": [catalog.labels[i] for i in sorted(members)]}
        for text, members in sorted(lists.items(), key=lambda item: -len(item[1]))
    ]


class _Table:
    """The dataset as matrices over its instances and a sample of its problems."""

    def __init__(self, data: Dataset) -> None:
        whole = data.everything
        count, ran = len(data.catalog.instances), ~np.isinf(whole.time_us)
        listed = data.complete | data.among(data.skipped)
        listed = np.concatenate([listed, np.zeros(len(whole) - len(data), bool)])
        # Only a problem whose candidates are all listed has gaps that say much, so those are sampled first.
        order = np.random.default_rng(0).permutation(len(whole))
        size = min(_MOST_PROBLEMS, max(_FEWEST_PROBLEMS, _MOST_CELLS // count))
        sample = np.sort(order[np.argsort(~listed[order], kind="stable")][:size])
        some = whole.take(sample)
        has_row, did_run = np.zeros((2, count, len(sample)), bool)
        has_row[some.instance, some.case] = True
        did_run[some.instance, some.case] = ~np.isinf(some.time_us)
        self.has_row, self.known = has_row, has_row | listed[sample]
        for column, problem in enumerate(some.problems):
            if (skipped := data.skipped.get(problem.id)) is not None:
                self.known[skipped, column] = has_row[skipped, column]
        self.known[:, sample >= len(data)] = False
        self.known[~np.isin(np.arange(count), whole.instance[ran])] = False  # its gaps show no pattern
        self._places = np.zeros(has_row.shape, np.float32)
        self._places[some.instance, some.case] = (some.places(np.nan_to_num(some.speed)) + 0.5) / some.sizes[
            some.case
        ]
        by_instance = np.flatnonzero(ran)[np.argsort(whole.instance[ran], kind="stable")]
        self.pairs = Pairs(whole.instance[by_instance], whole.case[by_instance], sample, did_run)
        self.terms, self.problems = Terms(data.catalog, whole.problems), some.problems
        self.failures = np.bincount(whole.instance[~ran], minlength=count)
        self.only_winners = not len(data)

    def allowed(self, rules: Sequence[Found]) -> Mask:
        return np.asarray(_excluded(rules, self.known.shape) == 0)

    def equalities(self) -> list[Found]:
        terms, gaps = self.terms, Gaps(self.pairs.ran, np.ones_like(self.known))
        by_knobs, own = KnobRules(terms, self.pairs, gaps, True), InstanceRules(terms, self.pairs, gaps, True)
        rules = _greedy([partial(by_knobs.best, field) for field in terms.single], gaps)
        # Neighbouring sizes share their winners, so among winners a size can be constant by chance.
        fields = [field for field in terms.single if field.kind != "number" or not self.only_winners]
        return rules + _greedy([partial(own.best, field) for field in fields], gaps)

    def never_running(self, rules: Sequence[Found]) -> list[Found]:
        """Instances that only failed. Where most have rules of their own, also those with no row to show theirs."""
        ran = np.isin(np.arange(len(self.known)), self.pairs.instance)
        ruled = {member for rule in rules if rule.listed for member in rule.members.tolist()}
        members = np.flatnonzero(~ran & ((self.failures > 0) | (len(ruled) > ran.sum() / 2)))
        return [Found("false", members, np.ones_like(self.known[members]), True)] if len(members) else []

    def search(self, known: Mask, earlier: Sequence[Found]) -> list[Found]:
        """`earlier`, and the rules that explain the gaps among the `known` pairs."""
        terms, gaps = self.terms, Gaps(self.pairs.ran, known)
        gaps.explain(earlier)
        if not gaps.left.any():
            return [*earlier]
        finders = KnobRules(terms, self.pairs, gaps, False), InstanceRules(terms, self.pairs, gaps)
        rules = [*earlier, *_greedy([partial(f.best, t) for f in finders for t in terms.fields], gaps)]
        if gaps.left.any() and not self.is_random(known & self.allowed(rules), self.pairs.ran):
            conditions = list(self._conditions())[:_MOST_CONDITIONS]
            cost = math.log(len(conditions) or 1)
            within = [InstanceRules(terms, self.pairs, gaps, False, *c, cost) for c in conditions]
            fields = [field for field in terms.fields if "*" not in field.text]
            rules += _greedy([partial(f.best, field) for f in within for field in fields], gaps)
        return rules

    def _conditions(self) -> Iterator[tuple[Mask, Term]]:
        """Kinds of problem, each with the test that a problem is of another kind."""
        for term in sorted(self.terms.single, key=lambda term: (term.kind == "number", len(term.distinct))):
            values, uses = np.unique(term.values[~np.isnan(term.values)], return_counts=True)
            for value in values[uses >= _COMMON * len(term.values)].tolist():
                unless = term._replace(text=f"{term.text} != {self.terms.literal(term, value)}")
                yield term.values == value, unless

    @cached_property
    def _neighbour(self) -> Indices:
        """For each problem with known gaps, the most similar other one."""
        columns, result = np.flatnonzero(self.known.any(axis=0)), np.arange(self.known.shape[1])
        if len(columns) > 1:
            problems = [self.problems[column] for column in columns.tolist()]
            first, second = columns[nearest(problems, problems, 2)].T
            result[columns] = np.where(first == columns, second, first)
        return result

    def is_random(self, allowed: Mask, present: Mask) -> bool:
        """Whether a pair is no likelier to be absent where the most similar problem's is."""
        absent, other = allowed & ~present, self._neighbour
        if absent.sum() < _FEWEST_GAPS:
            return bool(0 < absent.sum() < _STRAY * allowed.sum())
        surprise = _surprise(absent, allowed)
        return bool((surprise * surprise[:, other]).sum() < _RANDOM * (surprise**2 * allowed[:, other]).sum())

    def is_uneven(self, allowed: Mask) -> bool:
        """Whether some problems have far more rows than others, which would make the rest look like a rule."""
        surprise = _surprise(allowed & ~self.has_row, allowed)
        return bool((surprise.sum(axis=0) ** 2).sum() > _UNEVEN * (surprise**2).sum())

    def lacks_the_slowest(self, allowed: Mask) -> bool:
        """Whether an instance that has no row is among the slowest on the most similar problem."""
        absent = allowed & ~self.has_row
        places = self._places[:, self._neighbour][absent & self.pairs.ran[:, self._neighbour]]
        return bool(
            absent.sum() > _FEW_LEFT * allowed.sum() and len(places) >= _FEWEST_GAPS and places.mean() > _SLOW
        )

    def filled(self, allowed: Mask) -> float:
        return float((allowed & self.has_row).sum() / allowed.sum()) if allowed.any() else 1.0


def _surprise(absent: Mask, allowed: Mask) -> NDArray[np.float32]:
    """Whether each allowed pair is absent, less the share of its instance's pairs that are."""
    rate = absent.sum(axis=1, keepdims=True) / allowed.sum(axis=1, keepdims=True).clip(1)
    return np.asarray((absent - rate.astype(np.float32)) * allowed, np.float32)


def _cautious(table: _Table, certain: list[Found], found: list[Found]) -> tuple[list[Found], Verdict]:
    """The rules of a table whose rows may have been chosen by speed. `found` are those that its gaps suggest."""
    known, has_row = table.known, table.has_row
    certain = certain + [rule for rule in found if rule.typed]
    allowed = known & table.allowed(certain)
    fuller = known & (has_row | ((allowed & has_row).sum(axis=0) >= _SPARSE * allowed.sum(axis=0)))
    if table.filled(allowed) < _SPARSE:  # a few problems may have been timed in full
        rules = table.search(fuller, certain)
        filled = table.filled(fuller & table.allowed(rules) & (fuller & ~has_row).any(axis=0))
        if filled > 1 - _FEW_LEFT and not any(rule.listed for rule in rules[len(certain) :]):
            return rules, "leaders"
    plain = certain + [
        r for r in found if r.plain and not r.typed and has_row[r.members].sum() >= _FEWEST_ROWS
    ]
    if table.filled(known & table.allowed(plain)) >= _SPARSE:
        return table.search(known & has_row, plain), "cannot_run"
    return table.search(known & has_row, certain), "leaders"


def _infer(table: _Table, catalog: Catalog) -> Inference:
    certain = table.equalities()
    rules = table.search(table.known, certain)
    allowed = table.known & table.allowed(rules)
    random, full = table.is_random(allowed, table.has_row), table.filled(allowed) >= _FULL
    verdict: Verdict = "cannot_run"
    if (not full and (not random or table.is_uneven(allowed))) or table.lacks_the_slowest(allowed):
        rules, verdict = _cautious(table, certain, rules[len(certain) :])
    rules = _needed(rules + table.never_running(rules), allowed.shape)
    allowed = table.allowed(rules)
    return Inference(
        _entries(rules, catalog, table.terms, ~allowed),
        "random" if random else verdict,
        int((table.known & allowed & ~table.has_row).sum()),
        int((table.known & allowed).sum()),
    )


def infer(data: Dataset) -> Inference:
    """The rules of an unchecked catalog's timings and winners. The same timings give the same rules."""
    if data not in _inferred:
        _inferred[data] = _infer(_Table(data), data.catalog)
    return _inferred[data]
