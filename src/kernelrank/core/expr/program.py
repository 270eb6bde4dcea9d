"""Many expressions over many (problem, instance) pairs at once, with NumPy.

A term that several expressions share is computed once. One that reads only problems, or only knobs, is
computed once for each problem or instance and not once for each pair.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import IntFlag
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernelrank.core.expr.expressions import KERNEL, Expr, literal_value, reference, split
from kernelrank.core.expr.operators import OPERATORS, Value

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

_CHUNK_PAIRS = 16_384  # keeps the terms of one chunk in cache, and memory flat


class Scope(IntFlag):
    """What a term depends on. Device values count as part of the problem."""

    CONSTANT = 0
    PROBLEM = 1
    KNOB = 2
    PAIR = 3


class Term(NamedTuple):
    """`op` is an operator, `array`, `constant` (of `value`) or `name` (which reads the name `value`)."""

    op: str
    args: tuple[int, ...]
    value: Value
    scope: Scope


class Column(NamedTuple):
    """Float64 with NaN for null, or Python objects where text or mixed types occur."""

    values: NDArray[Any]
    boolean: bool = False

    @classmethod
    def of(cls, items: Sequence[Value]) -> "Column":
        kinds = set(map(type, items)) - {type(None)}
        if kinds <= {int, float} or kinds == {bool}:
            return cls(np.array(items, dtype=np.float64), kinds == {bool})
        return cls(np.fromiter(items, dtype=object, count=len(items)))

    def items(self) -> list[Value]:
        items: list[Value] = self.values.tolist()
        if self.values.dtype == object:
            return items
        return [None if v != v else bool(v) if self.boolean else v for v in items]

    def floats(self) -> Floats:
        """As numbers. Text and arrays are null."""
        if self.values.dtype != object:
            return self.values
        return np.array([v if isinstance(v, int | float) else None for v in self.values], dtype=np.float64)


class Program:
    """`terms` lists every distinct term after its arguments; `outputs` indexes one for each expression."""

    def __init__(self, exprs: Iterable[Expr]) -> None:
        self.terms: list[Term] = []
        self._known: dict[tuple[str, tuple[int, ...], str], int] = {}
        self.outputs = [self._add(expr) for expr in exprs]

    def _add(self, expr: Expr) -> int:
        if (name := reference(expr)) is not None:
            term = Term("name", (), name, Scope.KNOB if name.startswith(KERNEL) else Scope.PROBLEM)
        elif isinstance(expr, dict | list):
            op, children = split(expr) if isinstance(expr, dict) else ("array", expr)
            args = tuple(self._add(child) for child in children)
            term = Term(
                op, args, None, reduce(Scope.__or__, (self.terms[i].scope for i in args), Scope.CONSTANT)
            )
        else:
            term = Term("constant", (), literal_value(expr), Scope.CONSTANT)
        index = self._known.setdefault((term.op, term.args, repr(term.value)), len(self.terms))
        if index == len(self.terms):
            self.terms.append(term)
        return index

    def columns(self, scope: Scope, rows: Sequence[Mapping[str, Value]]) -> dict[int, Column]:
        """The constant terms, and the terms of `scope` for each of `rows`, by their index."""
        columns: dict[int, Column] = {}
        for index, term in enumerate(self.terms):
            if term.op == "constant":
                columns[index] = Column.of([term.value])
            elif term.op == "name" and term.scope == scope:
                columns[index] = Column.of([row.get(str(term.value)) for row in rows])
            elif term.scope in (scope, Scope.CONSTANT):
                columns[index] = _apply(term.op, [columns[i] for i in term.args])
        return columns

    def run(
        self,
        problems: Sequence[Mapping[str, Value]],
        knobs: Sequence[Mapping[str, Value]],
        problem_index: Indices,
        instance_index: Indices,
    ) -> Floats:
        """A row for each pair and a column for each expression, with NaN for null.

        `problems` holds problem and `device.` values, and `knobs` holds `kernel.` values.
        """
        known = self.columns(Scope.PROBLEM, problems) | self.columns(Scope.KNOB, knobs)
        result = np.empty((len(problem_index), len(self.outputs)))
        for start in range(0, len(result), _CHUNK_PAIRS):
            part = slice(start, start + _CHUNK_PAIRS)
            result[part] = self._chunk(known, problem_index[part], instance_index[part]).T
        return result

    def _chunk(self, known: dict[int, Column], problem_index: Indices, instance_index: Indices) -> Floats:
        paired: dict[int, Column] = {}

        def get(index: int) -> Column:
            if index not in paired:
                scope, column = self.terms[index].scope, known[index]
                if scope != Scope.CONSTANT:
                    rows = problem_index if scope == Scope.PROBLEM else instance_index
                    column = Column(column.values[rows], column.boolean)
                paired[index] = column
            return paired[index]

        for index, term in enumerate(self.terms):
            if term.scope == Scope.PAIR:
                paired[index] = _apply(term.op, [get(i) for i in term.args])
        result = np.empty((len(self.outputs), len(problem_index)))
        for row, index in zip(result, self.outputs, strict=True):
            row[:] = get(index).floats()
        return result


def _choose(*args: Floats) -> Floats:
    result = args[-1] if len(args) % 2 else np.array([np.nan])
    for condition, value in reversed(list(zip(args[::2], args[1::2], strict=False))):
        result = np.where(np.isnan(condition), np.nan, np.where(condition != 0, value, result))
    return result


def _first(deciding: bool) -> Callable[..., Floats]:
    def apply(*args: Floats) -> Floats:
        result = np.where(_any_null(args), np.nan, args[-1])
        for arg in reversed(args):
            result = np.where(((arg != 0) == deciding) & ~np.isnan(arg), arg, result)
        return result

    return apply


def _any_null(args: Iterable[Floats]) -> NDArray[np.bool_]:
    return reduce(np.logical_or, map(np.isnan, args))


# NumPy's pow and log2 can differ from C's in the last bit, which would move a value across a threshold.
# They are left to the exact path, like text.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "+": lambda *a: reduce(np.add, a),
    "*": lambda *a: reduce(np.multiply, a),
    "-": lambda a, b=None: -a if b is None else a - b,
    "/": np.divide,
    "%": np.fmod,
    "ceil_div": lambda a, b: np.ceil(a / b),
    "min": lambda *a: reduce(np.minimum, a),
    "max": lambda *a: reduce(np.maximum, a),
    "abs": np.abs,
    "rsqrt": lambda a: 1 / np.sqrt(a),
}
_TESTS: dict[str, Callable[..., Any]] = {
    "<": lambda a, b, c=None: a < b if c is None else (a < b) & (b < c),
    "<=": lambda a, b, c=None: a <= b if c is None else (a <= b) & (b <= c),
    ">": np.greater,
    ">=": np.greater_equal,
    "==": np.equal,
    "!=": np.not_equal,
    "!": lambda a: a == 0,
    "!!": lambda a: a != 0,
}
_SELECTIONS: dict[str, Callable[..., Any]] = {
    "if": _choose,
    "and": _first(False),
    "or": _first(True),
    "value_or_default": lambda value, default: np.where(np.isnan(value), default, value),
}


def _apply(op: str, args: list[Column]) -> Column:
    values = [arg.values for arg in args]
    if values and all(v.dtype != object for v in values):
        with np.errstate(all="ignore"):
            if op in _ARITHMETIC:
                result = _ARITHMETIC[op](*values)
                return Column(np.where(np.isinf(result), np.nan, result))
            if op == "divisible":
                return _apply("!", [_apply("%", args)])
            if op in _TESTS and (op not in ("==", "!=") or args[0].boolean == args[1].boolean):
                return Column(np.where(_any_null(values), np.nan, _TESTS[op](*values)), True)
        results = args[1::2] + args[-1:] if op == "if" else args
        if op in _SELECTIONS and len({arg.boolean for arg in results}) == 1:
            return Column(_SELECTIONS[op](*values), args[-1].boolean)
    return _apply_exactly(op, args)


def _apply_exactly(op: str, args: list[Column]) -> Column:
    """One value at a time, by the definitions in `operators`."""
    function = (lambda *items: list(items)) if op == "array" else OPERATORS[op].apply
    (count,) = np.broadcast_shapes((1,), *(arg.values.shape for arg in args))
    items = [arg.items() * (count if len(arg.values) == 1 else 1) for arg in args]
    return Column.of([function(*row) for row in zip(*items, strict=True)] if args else [function()])
