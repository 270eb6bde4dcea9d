"""Rules over a problem alone, such as `quant == 'fp8'`, for the instances whose knobs do not explain their gaps.

Each instance gets the tightest test that its own rows allow. One with few rows proves little, but many that are
limited by the same field support each other, so the share of such instances is estimated first.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from kernelrank.core.expr.program import Floats, Indices
from kernelrank.training.data.dataset import Mask
from kernelrank.training.rules.by_knobs import BREAKS
from kernelrank.training.rules.pairs import MARGIN, Found, Gaps, Pairs
from kernelrank.training.rules.terms import FEW_VALUES, Term, Terms, requirement

MOST_CHOICES = 32
MANY = 0.3
_MOST_SHARED, _HOLES = 16, 2.0  # thresholds that others may take, and the log odds that each may give up
_PRIORITY = 0.7  # a rule over knobs that explains nearly as much goes first: it is shorter, and holds for new instances
# The odds that an instance is limited, above which it gets the rule. Where most are, a wrong pick is the greater risk.
_SURE, _LIKELY = math.log(20), math.log(2)


class _Test(NamedTuple):
    """`bounds` has each instance's own bound, or NaN, and `cost` is the logarithm of how many it could have had.

    `breaks` says for some bounds which of the field's distinct values they exclude.
    """

    bounds: Floats
    cost: Floats | float
    breaks: Callable[[Floats], Mask]
    write: Callable[[float], str]
    sign: str = ""


def is_choice(field: Term) -> bool:
    """Whether it is a type or a flag."""
    return field.kind == "text" or len(field.distinct) == 2


class InstanceRules:
    """`plain` allows only a field that has a single value within every instance.

    With `where`, the rules hold only among those problems, and `unless` says which the others are.
    """

    def __init__(
        self,
        terms: Terms,
        pairs: Pairs,
        gaps: Gaps,
        plain: bool = False,
        where: Mask | None = None,
        unless: Term | None = None,
        cost: float = 0,
    ) -> None:
        self._terms, self._gaps, self._plain, self._unless, self._cost = terms, gaps, plain, unless, cost
        self._pairs = pairs if where is None else pairs.among(where)
        self._where = np.ones(len(pairs.sample), bool) if where is None else where[pairs.sample]

    def _equality(self, field: Term, value: float, sign: str = "==") -> str:
        if field.kind != "truth" or len(field.names) == 1:
            return f"{field.text} {sign} {self._terms.literal(field, value)}"
        return field.text if bool(value) == (sign == "==") else field.text.replace(" == ", " != ")

    def _choices(self, field: Term) -> _Test:
        """A bound has a bit for each value at which the instance ran."""
        values, bits = field.distinct, 2 ** np.arange(len(field.distinct))

        def breaks(bounds: Floats) -> Mask:
            return np.asarray(bounds[:, None] // bits % 2 == 0)

        def write(bound: float) -> str:
            absent = breaks(np.array([bound]))[0]
            if absent.sum() == 1:
                return self._equality(field, values[absent][0], "!=")
            return f"{field.text} in [{', '.join(self._terms.literal(field, v) for v in values[~absent])}]"

        seen = self._pairs.ran_at(field)
        return _Test(
            np.where(seen.sum(axis=1) > 1, seen @ bits, np.nan), len(bits) * math.log(2), breaks, write
        )

    def _tests(self, field: Term) -> Iterator[_Test]:
        values, (low, high) = field.distinct, self._pairs.extremes(field)

        def relation(sign: str) -> Callable[[Floats], Mask]:
            return lambda bounds: BREAKS[sign](values, bounds[:, None])

        def limit(sign: str) -> Callable[[float], str]:
            def write(bound: float) -> str:
                if sign == "<=" and bound == values[0] and bound in (0, 1):
                    return self._equality(field, bound)
                return f"{field.text} {sign} {self._terms.literal(field, bound)}"

            return write

        if field.kind != "number" or (len(values) <= FEW_VALUES and len(field.names) == 1):
            uses = np.bincount(np.searchsorted(values, field.values), minlength=len(values) + 1)
            share = uses[np.searchsorted(values, low)].clip(1) / len(field.values)
            bounds = np.where(low == high, low, np.nan)
            yield _Test(bounds, -np.log(share), relation("=="), lambda v: self._equality(field, v), "==")
        if self._plain:
            return
        if field.kind == "text" and 2 < len(values) <= MOST_CHOICES:
            yield self._choices(field)
        if field.kind == "number" and np.abs(values).max() < 1e14:
            for sign, bounds in ((">=", low), ("<=", high)):
                bounds = np.where(low <= high, (np.floor if sign == ">=" else np.ceil)(bounds), np.nan)
                yield _Test(bounds, math.log(len(values)), relation(sign), limit(sign), sign)
            if field.whole and "*" not in field.text:
                divisor = self._pairs.divisor(field).astype(np.int64)
                bounds = np.where(divisor > 0, divisor & -divisor, np.nan)  # its greatest power of two
                yield _Test(bounds, math.log(8), relation("%"), lambda v: f"divisible({field.text}, {v:.0f})")

    def _limited(self, log_odds: Floats, weight: Floats) -> tuple[float, Mask]:
        """The evidence that some share of the instances is limited, and which ones."""
        if self._plain:
            return float(weight @ log_odds), np.ones(len(weight), bool)
        shares = np.array([min(0.5, 0.2 / weight.sum()), 0.1, 0.5, 0.9])[:, None]
        totals = np.logaddexp(np.log1p(-shares), np.log(shares) + log_odds) @ weight
        share = shares[totals.argmax(), 0]
        return float(totals.max()), log_odds + math.log(share / (1 - share)) > (
            _SURE if share < 0.5 else _LIKELY
        )

    def _shared(self, sign: str, rows: Indices, bound: Indices, excludes: Mask) -> Indices:
        """Each instance takes another's looser threshold, if its few gaps between the two could be random holes."""
        gaps, result = self._gaps, bound.copy()
        open_ = gaps.open[rows]
        own = np.count_nonzero(open_ & excludes[bound], axis=1)
        least = gaps.evidence(own, rows) - math.log(len(rows)) - _HOLES
        used, uses = np.unique(bound, return_counts=True)
        common = np.sort(used[np.argsort(-uses, kind="stable")[:_MOST_SHARED]])
        for number in (common if sign == "<=" else common[::-1]).tolist():
            looser = bound < number if sign == "<=" else bound > number
            covered = np.count_nonzero(open_ & excludes[number], axis=1)
            near = (gaps.evidence(covered, rows) > least) & (2 * covered > own)
            result[looser & near & (gaps.left[rows] > own)] = number
        return result

    def _span(self, field: Term, sign: str, bound: float, text: str) -> tuple[float, float] | None:
        if self._unless or not sign or not field.whole:
            return None
        low, high = (
            bound if " == " in text or sign == s else end for s, end in ((">=", -np.inf), ("<=", np.inf))
        )
        return float(low), float(high)

    def as_seen(self, field: Term) -> Iterator[Found]:
        """Rules that limit every instance to the values of this type or flag at which it ran."""
        seen, test = self._pairs.ran_at(field), self._choices(field)
        place = np.searchsorted(field.distinct, field.values[self._pairs.sample])
        for values in np.unique(seen[seen.any(axis=1) & ~seen.all(axis=1)], axis=0):
            members, only = np.flatnonzero((seen == values).all(axis=1)), field.distinct[values]
            bits = float(values @ 2 ** np.arange(len(values)))
            text = self._equality(field, only[0]) if len(only) == 1 else test.write(bits)
            excludes = np.broadcast_to(np.append(~values, False)[place], (len(members), len(place)))
            yield Found(requirement(text, [field]), members, excludes, True, ~(seen & ~values).any(axis=1))

    def best(self, field: Term) -> tuple[float, list[Found]]:
        """The rules of the one kind of test on this field that gains most, if any gains."""
        gaps, ran = self._gaps, self._pairs.extremes(field)[0] < np.inf
        if not len(rows := np.flatnonzero(ran & ((gaps.left > 0) | self._plain))):
            return 0, []
        place = np.searchsorted(field.distinct, field.values[self._pairs.sample])
        open_, best = gaps.open[rows], (0.0, list[Found]())
        for test in self._tests(field):
            if np.isnan(test.bounds[rows]).all() or (self._plain and np.isnan(test.bounds[rows]).any()):
                continue
            bounds, bound = np.unique(test.bounds[rows], return_inverse=True)
            broken = np.pad(test.breaks(bounds), ((0, 0), (0, 1)))
            excludes = broken[:, place] & self._where
            covered = np.count_nonzero(open_ & excludes[bound], axis=1)
            cost = test.cost if isinstance(test.cost, float) else test.cost[rows]
            log_odds = np.where(
                covered > 0, gaps.evidence(covered, rows) - cost, 0 if self._plain else -np.inf
            )
            evidence, limited = self._limited(log_odds, gaps.weight[rows])
            gain = evidence - MARGIN - self._cost - len(field.names) * math.log(len(self._terms.single))
            if gain > best[0] and (limited := limited & (covered > 0)).any():
                typed = is_choice(field) and limited.mean() >= MANY
                found, ran_at = [], self._pairs.ran_at(field)
                if test.sign in ("<=", ">="):
                    bound[limited] = self._shared(test.sign, rows[limited], bound[limited], excludes)
                for number in np.unique(bound[limited]).tolist():
                    members, text = rows[limited & (bound == number)], test.write(bounds[number])
                    span = self._span(field, test.sign, bounds[number], text)
                    if self._unless:
                        text = f"{self._unless.text} or {text}"
                    text = requirement(text, (field, *([self._unless] if self._unless else ())))
                    valid = (ran_at & broken[number, :-1]).sum(axis=1) == 0
                    own = np.broadcast_to(excludes[number], (len(members), len(place)))
                    plain = not self._unless and (test.sign == "==" or " == " in text)
                    about = (False, "") if self._unless else (typed, field.text)
                    found.append(Found(text, members, own, True, valid, plain, *about, span))
                best = gain, found
        return _PRIORITY * best[0], best[1]
