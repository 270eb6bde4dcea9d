"""What a rule may compare: fields, knobs, and short products and quotients of them, each with its text."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import combinations, permutations
from typing import Literal, NamedTuple

import numpy as np

from kernelrank.core.errors import InputError
from kernelrank.core.expr.infix import parse
from kernelrank.core.expr.program import Floats
from kernelrank.core.records.catalog import Catalog
from kernelrank.core.records.problem import Problem, Scalar
from kernelrank.features.generate import problem_values
from kernelrank.training.data.dataset import Mask

FEW_VALUES = (
    8  # a number with no more values than this may be a choice, such as a head size, and not an extent
)

_MOST_SINGLE = 48
_MOST_FACTORS = 8
_MOST_DERIVED = 24
_MOST_SCOPE_VALUES = 16


class Term(NamedTuple):
    """`values` has one number for each problem or instance: NaN for null, and a code for text.

    `names` are the fields or knobs that it reads, and `nullable` those of them that are sometimes not stated.
    """

    text: str
    values: Floats
    kind: Literal["number", "text", "truth"]
    names: tuple[str, ...]
    nullable: tuple[str, ...] = ()

    @property
    def distinct(self) -> Floats:
        return np.unique(self.values[~np.isnan(self.values)])

    @property
    def whole(self) -> bool:
        return self.kind == "number" and not (self.distinct % 1).any()


class Scope(NamedTuple):
    """The instances that a rule binds. `unless` is the condition on a knob that frees the others."""

    members: Mask
    unless: str = ""
    nullable: tuple[str, ...] = ()


def _combined(text: str, values: Floats, *parts: Term, truth: bool = False) -> Term:
    names, nullable = (
        tuple(n for part in parts for n in getattr(part, key)) for key in ("names", "nullable")
    )
    return Term(text, values, "truth" if truth else "number", names, nullable)


def _product(*parts: Term) -> Term:
    return _combined(" * ".join(p.text for p in parts), np.prod([p.values for p in parts], axis=0), *parts)


def _unrepeated(terms: Iterable[Term]) -> list[Term]:
    """The first of each set of terms that have the same values, unless those are all one."""
    first: dict[tuple[str, bytes], Term] = {}
    for term in terms:
        if len(term.distinct) > 1 or (len(term.names) == 1 and term.nullable and len(term.distinct)):
            first.setdefault((term.kind, term.values.tobytes()), term)
    return list(first.values())


def _factors(terms: Sequence[Term]) -> list[Term]:
    """The whole numbers that vary most, which are the likeliest to be sizes."""
    sizes = [t for t in terms if t.whole and t.distinct[0] >= 0]
    kept = {
        t.text for t in sorted(sizes, key=lambda t: -t.distinct[-1] / max(t.distinct[0], 1))[:_MOST_FACTORS]
    }
    return [t for t in sizes if t.text in kept]


def _related(term: Term, same: Mask) -> bool:
    """Whether two fields are equal often, and at several values: two that are usually 1 are not related by that."""
    uses = np.unique(term.values[same], return_counts=True)[1]
    return bool(0.02 < same.mean() < 1 and uses.max() < 0.8 * uses.sum())


def _written(name: str, owner: str, clashes: bool) -> str:
    """`owner` is `problem` or `kernel`."""
    with suppress(InputError):
        if parse(name) == f"${name}":
            return f"{owner}.{name}" if clashes else name
    return f"{owner}[{name!r}]"


class Terms:
    """`fields` are the terms over problems, and `knobs` and `knob_products` those over instances."""

    def __init__(self, catalog: Catalog, problems: Sequence[Problem]) -> None:
        self._codes: dict[str, int] = {}
        rows, knob_rows = problem_values(catalog, problems), [i.knobs for i in catalog.instances]
        names = {name for row in rows for name in row} - {"flops", "bytes"}
        # A problem's own fields come first, so that a rule is written with them where it can be.
        ordered = sorted(names, key=lambda name: (name not in problems[0].fields, name))
        clashing = {*problems[0].variables, *names} & {*catalog.knob_names}
        single = list(self._single(rows, ordered, "problem", clashing))
        self.single = _unrepeated(single)[:_MOST_SINGLE]
        self.fields = _unrepeated([*self.single, *self._derived(self.single)])
        knobs = self._single(knob_rows, catalog.knob_names, "kernel", clashing)
        self.knobs = _unrepeated(knobs)[:_MOST_SINGLE]
        self.knob_factors = _factors(self.knobs)
        products = (_product(*parts) for count in (2, 3) for parts in combinations(self.knob_factors, count))
        self.knob_products = _unrepeated([*self.knobs, *products])[len(self.knobs) :]
        self.everyone = Scope(np.ones(len(knob_rows), bool))

    def _single(
        self, rows: Sequence[Mapping[str, Scalar]], names: Iterable[str], owner: str, clashing: set[str]
    ) -> Iterator[Term]:
        for name in names:
            found = [row.get(name) for row in rows]
            kinds, text = set(map(type, found)) - {type(None)}, _written(name, owner, name in clashing)
            nullable = (text,) * (None in found)
            if kinds == {str}:
                codes = [v if v is None else self._codes.setdefault(str(v), len(self._codes)) for v in found]
                yield Term(text, np.array(codes, dtype=float), "text", (text,), nullable)
            elif kinds == {bool}:
                yield Term(text, np.array(found, dtype=float), "truth", (text,), nullable)
            elif kinds <= {int, float}:
                yield Term(text, np.array(found, dtype=float), "number", (text,), nullable)

    @staticmethod
    def _derived(single: Sequence[Term]) -> Iterator[Term]:
        """Quotients that are always whole, tests of two fields that are often equal, and products."""
        sizes = [t for t in single if t.whole and t.distinct[0] >= 1]
        quotients = [
            _combined(f"{a.text} / {b.text}", a.values / b.values, a, b)
            for a, b in permutations(sizes, 2)
            if not (a.values % b.values > 0).any()
        ]
        yield from sorted(quotients, key=lambda t: -len(t.distinct))[:_MOST_DERIVED]
        tests = [
            _combined(f"{a.text} == {b.text}", np.where(np.isnan(a.values + b.values), np.nan, same), a, b, truth=True)
            for a, b in combinations(single, 2)
            if a.kind == b.kind != "truth" and _related(a, same := a.values == b.values)
        ]  # fmt: skip
        yield from sorted(tests, key=lambda t: -np.nanmean(t.values))[:_MOST_DERIVED]
        yield from (_product(a, b) for a, b in combinations(_factors(sizes), 2))

    def literal(self, term: Term, value: float) -> str:
        if term.kind == "text":
            return repr(list(self._codes)[int(value)])
        if term.kind == "truth":
            return "true" if value else "false"
        return f"{value:.14g}"

    def scopes(self) -> list[Scope]:
        """Every instance, then those at which one knob has, or lacks, one of its values."""
        found = {self.everyone.members.tobytes(): self.everyone}
        for knob in self.knobs:
            values = knob.distinct.tolist()
            for value in values if len(values) <= _MOST_SCOPE_VALUES else values[:1]:
                equal, stated = knob.values == value, ~np.isnan(knob.values)
                for members, sign in ((stated & ~equal, "=="), (equal, "!=")):
                    unless = f"{knob.text} {sign} {self.literal(knob, value)}"
                    found.setdefault(members.tobytes(), Scope(members, unless, knob.nullable))
        return [scope for scope in found.values() if scope.members.any()]


def requirement(test: str, terms: Iterable[Term], scope: Scope | None = None) -> str:
    """The text of a rule that passes wherever one of its names is not stated, and outside `scope`."""
    nullable = [*(name for term in terms for name in term.nullable), *(scope.nullable if scope else ())]
    excuses = [f"not_present({name})" for name in dict.fromkeys(nullable)]
    return " or ".join([*excuses, *([scope.unless] if scope and scope.unless else []), test])
