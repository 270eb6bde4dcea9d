"""A table's pairs as matrices: the searches for rules, and tests of what the remaining gaps look like."""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from kernelrank.core.expr.program import Indices
from kernelrank.training.data.dataset import Dataset, Mask
from kernelrank.training.data.nearest import nearest
from kernelrank.training.rules.by_instance import MANY, MOST_CHOICES, InstanceRules, is_choice
from kernelrank.training.rules.by_knobs import KnobRules
from kernelrank.training.rules.pairs import Found, Gaps, Pairs, excluded_by
from kernelrank.training.rules.terms import Term, Terms

Search = Callable[[], tuple[float, list[Found]]]

FEW_LEFT = 0.01  # a share of gaps that is too small to show how the rows were chosen
FEWEST_ROWS = 30

_MOST_CELLS, _MOST_PROBLEMS, _FEWEST_PROBLEMS = 1_500_000, 3000, 64
_MOST_STEPS = 40
_MOST_CONDITIONS, _COMMON = 24, 0.1  # a rule may hold only where a field has a value that is this common
_FEWEST_GAPS, _STRAY = 30, 0.05  # fewer gaps cannot be tested, and count as random if below this share
_RANDOM = 0.1  # the correlation between the gaps of neighbouring problems, below which they are random
_UNEVEN = 3  # times the variance that random gaps would give the problems' numbers of rows
_SLOW = 0.7  # a mean place among a problem's rows, from 0 for the fastest to 1
_FEWEST_RIVALS = 5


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


class Table:
    """Each matrix has a row for each instance, and a column for each of a sample of the problems.

    A pair is `known` if it has a row, or if its problem lists all its candidates and this is not one of them.
    """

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
        places = some.places(np.nan_to_num(some.speed)) + 0.5
        self._places[some.instance, some.case] = places / some.sizes[some.case]
        by_instance = np.flatnonzero(ran)[np.argsort(whole.instance[ran], kind="stable")]
        self.pairs = Pairs(whole.instance[by_instance], whole.case[by_instance], sample, did_run)
        self.terms, self.problems = Terms(data.catalog, whole.problems), some.problems
        self.failures = np.bincount(whole.instance[~ran], minlength=count)
        self.only_winners = not len(data)

    def allowed(self, rules: Sequence[Found]) -> Mask:
        return np.asarray(excluded_by(rules, self.known.shape) == 0)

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

    def only_as_seen(self, rules: Sequence[Found]) -> list[Found]:
        """Where a type or a flag limits many instances, it limits those too that have too few rows to show it."""
        finder, found = InstanceRules(self.terms, self.pairs, Gaps(self.pairs.ran, self.known)), list[Found]()
        for field in self.terms.single:
            ruled = {m for rule in rules if rule.field == field.text for m in rule.members.tolist()}
            many = len(ruled) >= MANY * self.pairs.ran.any(axis=1).sum()
            if many and is_choice(field) and len(field.distinct) <= MOST_CHOICES:
                found += finder.as_seen(field)
        return found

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
        """Whether most problems keep the same number of rows, or the absent instances are slow on similar ones."""
        absent, sizes = allowed & ~self.has_row, self.has_row[:, self.known.any(axis=0)].sum(axis=0)
        if absent.sum() <= max(FEW_LEFT * allowed.sum(), _FEWEST_GAPS):
            return False
        places = self._places[:, self._neighbour][absent & self.pairs.ran[:, self._neighbour]]
        return bool(
            (sizes == np.median(sizes)).mean() > 0.8
            or (len(places) >= _FEWEST_GAPS and places.mean() > _SLOW)
        )

    def misread_field(self, allowed: Mask) -> str | None:
        """A knob that has one value among the rows of each problem, where no rule says why."""
        busy = self.has_row.sum(axis=0) >= _FEWEST_RIVALS
        rows, absent = self.has_row[:, busy], (allowed & ~self.has_row)[:, busy]
        for knob in self.terms.knobs if busy.sum() >= FEWEST_ROWS else ():
            other = knob.values[:, None] != knob.values[rows.argmax(axis=0)]
            constant = (rows & other).any(axis=0).mean() < 2 * FEW_LEFT
            if constant and (absent & other).sum() > allowed.sum() / 4:
                return knob.text
        return None

    def filled(self, allowed: Mask) -> float:
        return float((allowed & self.has_row).sum() / allowed.sum()) if allowed.any() else 1.0


def _surprise(absent: Mask, allowed: Mask) -> NDArray[np.float32]:
    """Whether each allowed pair is absent, less the share of its instance's pairs that are."""
    rate = absent.sum(axis=1, keepdims=True) / allowed.sum(axis=1, keepdims=True).clip(1)
    return np.asarray((absent - rate.astype(np.float32)) * allowed, np.float32)
