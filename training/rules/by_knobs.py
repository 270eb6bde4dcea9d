"""Rules that compare a problem with knobs, such as `seq_k >= BLOCK_N * SPLITS`, so one binds many instances."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import permutations
from typing import NamedTuple

import numpy as np

from kernelrank.core.expr.program import Floats, Indices
from kernelrank.training.data.dataset import Mask
from kernelrank.training.rules.pairs import MARGIN, Found, Gaps, Pairs
from kernelrank.training.rules.terms import Scope, Term, Terms, requirement

_MOST_INSTANCES = 400  # that weigh a rule. The best is then checked on all
_TRIES = 4

# Where a field's value breaks each relation to a bound. Nothing is broken by NaN, which is null.
BREAKS: dict[str, Callable[[Floats, Floats], Mask]] = {
    "==": lambda value, bound: np.abs(value - bound) > 0,
    ">=": np.less,
    "<=": np.greater,
    "%": lambda value, bound: np.fmod(value, np.where(bound > 0, bound, np.nan)) > 0,
}


class _Form(NamedTuple):
    """A relation of a field to each of `knobs`, times the constant that `fit` gives from their values."""

    relation: str
    knobs: Sequence[Term]
    write: Callable[[str, Term, float], str]
    fit: Callable[[Floats], Floats] | None = None
    inverse: bool = False


def _times(factor: float, text: str) -> str:
    return f"{factor:.0f} * {text}" if factor > 1 else text


def _scaled(sign: str) -> Callable[[str, Term, float], str]:
    return lambda field, knob, c: f"{_times(1 / c, field)} {sign} {_times(c, knob.text)}"


class KnobRules:
    """`plain` allows only an equality that binds every instance which states the knob."""

    def __init__(self, terms: Terms, pairs: Pairs, gaps: Gaps, plain: bool) -> None:
        self._terms, self._pairs, self._gaps, self._plain = terms, pairs, gaps, plain
        count = len(pairs.ran)
        self._some = np.sort(np.random.default_rng(0).permutation(count)[:_MOST_INSTANCES])
        self._scopes = [terms.everyone] if plain else terms.scopes()
        self._members = np.array([scope.members[self._some] for scope in self._scopes], np.float32).T
        self._constants: dict[str, Mask] = {}
        self._numbers = [k for k in (*terms.knobs, *terms.knob_products) if k.kind == "number"]
        self._steps = [
            Term(f"{a.text}) >= {b.text}", np.where(a.values > 0, a.values * (b.values - 1) + 1e-6, np.nan), "number",
                 a.names + b.names, a.nullable + b.nullable)
            for a, b in permutations(terms.knob_factors, 2)
        ]  # fmt: skip

    def _forms(self, field: Term) -> Iterator[_Form]:
        knobs = self._terms.knobs
        alike = [k for k in knobs if (k.kind == "text") == (field.kind == "text")]

        def equal(text: str, knob: Term, _: float) -> str:
            """True equals no number, but it multiplies as 1."""
            one, other = (" * 1" * (t.kind == "truth" and field.kind != knob.kind) for t in (field, knob))
            return f"{text}{one} == {knob.text}{other}"

        if len(field.names) == 1 or (field.kind == "number" and not self._plain):
            yield _Form("==", alike, equal)
        if self._plain or field.kind != "number":
            return
        numbers, short = self._numbers, [k for k in self._numbers if len(k.names) < 3]
        low, high = self._pairs.extremes(field)
        yield _Form(">=", numbers, _scaled(">="))
        yield _Form("<=", numbers, _scaled("<="))
        yield _Form(">=", self._steps, lambda f, k, _: f"ceil_div({f}, {k.text}")
        if field.whole:
            yield _Form("%", [k for k in short if k.whole], lambda f, k, _: f"divisible({f}, {k.text})")
        if len(field.names) == 1 and field.distinct[0] > 0:
            low, high = low[self._some], high[self._some]
            yield _Form(
                ">=", short, _scaled(">="), lambda k: 2 ** np.floor(np.log2(np.fmin.reduce(low / k, axis=1)))
            )
            yield _Form(
                "<=", short, _scaled("<="), lambda k: 2 ** np.ceil(np.log2(np.fmax.reduce(high / k, axis=1)))
            )
            yield _Form(
                "<=",
                numbers,
                lambda f, k, c: f"{f} * {k.text} <= {c:.0f}",
                lambda k: np.ceil(np.fmax.reduce(high * k, axis=1)),
                inverse=True,
            )

    def _constant(self, knobs: Sequence[Term]) -> Mask:
        """Whether each has one value in each scope, where a rule that reads it would only disguise a constant."""
        for knob in (knob for knob in knobs if knob.text not in self._constants):
            values = np.where(self._members.T > 0, knob.values[self._some], np.nan)
            self._constants[knob.text] = ~(np.fmin.reduce(values, axis=1) < np.fmax.reduce(values, axis=1))
        return np.array([self._constants[knob.text] for knob in knobs])

    def _contradicted(self, field: Term, relation: str, bounds: Floats, rows: Indices | slice) -> Mask:
        """Whether each instance ran somewhere that its bound excludes."""
        if relation == "%":
            return BREAKS["%"](self._pairs.divisor(field)[rows], bounds)
        low, high = (extreme[rows] for extreme in self._pairs.extremes(field))
        return ((low < bounds) & (relation != "<=")) | ((high > bounds) & (relation != ">="))

    def _candidates(self, field: Term) -> Iterator[tuple[float, _Form, Term, float, Scope]]:
        """The best few of each form: the evidence less the cost, and what makes the rule."""
        values, distinct = field.values[self._pairs.sample], field.distinct
        order = np.argsort(values, kind="stable")
        present, starts = np.unique(values[order], return_index=True)
        gaps = np.add.reduceat(self._gaps.open[self._some][:, order], starts, axis=1, dtype=np.float32)
        below = np.concatenate([np.zeros((len(gaps), 1)), gaps.cumsum(axis=1)], axis=1)
        each, stated = np.arange(len(gaps)), np.searchsorted(present, np.inf)
        for form in (form for form in self._forms(field) if form.knobs):
            knobs = np.array([knob.values[self._some] for knob in form.knobs])
            factors = form.fit(knobs) if form.fit else np.ones(len(knobs))
            bounds = factors[:, None] / knobs if form.inverse else factors[:, None] * knobs
            bounds[~np.isfinite(bounds) | ~((factors > 1e-9) & (factors < 1e14))[:, None]] = np.nan
            if self._plain:  # kernels that have no such setting often state 0 for it
                bounds[(knobs == 0) & (field.kind == "number" and distinct[0] > 0)] = np.nan
            contradicted = self._contradicted(field, form.relation, bounds, self._some)
            barred = (contradicted.astype(np.float32) @ self._members > 0) | self._constant(form.knobs)
            if not len(left := np.flatnonzero(~barred.all(axis=1)).tolist()):
                continue
            bounds = np.where(contradicted, np.nan, bounds)[left]
            if form.relation == "%":
                sizes, size = np.unique(bounds, return_inverse=True)
                covered = (gaps @ BREAKS["%"](present[:, None], sizes).astype(np.float32))[each, size]
            else:
                covered = np.zeros(bounds.shape)
                if form.relation != "<=":
                    covered += below[each, np.searchsorted(present[:stated], bounds)]
                if form.relation != ">=":
                    covered += (
                        below[:, stated] - below[each, np.searchsorted(present[:stated], bounds, "right")]
                    )
            covered = np.where(np.isnan(bounds), 0, covered).astype(np.intp)
            evidence = self._gaps.evidence(covered, self._some) * self._gaps.weight[self._some]
            gains = np.where(barred[left], -np.inf, evidence @ self._members)
            gains[:, 1:] -= math.log(len(self._scopes)) + 1
            lengths = np.array([len(form.knobs[k].names) for k in left])[:, None]
            gains -= MARGIN + lengths * math.log(2 * len(self._terms.knobs)) + 2 * bool(form.fit)
            gains -= len(field.names) * math.log(len(self._terms.single))
            for place in np.argsort(-gains, axis=None, kind="stable")[:_TRIES].tolist():
                knob, scope = divmod(place, len(self._scopes))
                yield (
                    gains[knob, scope],
                    form,
                    form.knobs[left[knob]],
                    factors[left[knob]],
                    self._scopes[scope],
                )

    def best(self, field: Term) -> tuple[float, list[Found]]:
        """The rule over this field that gains most, if any gains."""
        with np.errstate(all="ignore"):
            for gain, form, knob, factor, scope in sorted(self._candidates(field), key=lambda c: -c[0]):
                if gain <= 0:
                    break
                bounds = factor / knob.values if form.inverse else factor * knob.values
                if self._plain and field.kind == "number" and field.distinct[0] > 0 and 0 in knob.values:
                    scope = Scope(knob.values != 0, f"{knob.text} == 0")
                members = np.flatnonzero(scope.members & np.isfinite(bounds))
                if self._plain and len(np.unique(bounds[members])) < 2:
                    continue
                if not self._contradicted(field, form.relation, bounds[members], members).any():
                    excludes = BREAKS[form.relation](field.values[self._pairs.sample], bounds[members, None])
                    text = requirement(form.write(field.text, knob, factor), (field, knob), scope)
                    plain = not form.fit and form.relation != "<=" and "*" not in field.text
                    return gain * len(knob.values) / len(self._some), [
                        Found(text, members, excludes, plain=plain)
                    ]
        return 0, []
