"""Expressions as a graph of the few float64 operations that the native scorer has.

Each value becomes two floats. Its `number` is NaN for null and for text. Its `kind` is NaN for null, 0 for a
number, 1 for a boolean, and for text a code of 2 or more that names the string. Most kinds are never read, and
what is not read is never run.
"""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from kernelrank.core.expr.operators import Value
from kernelrank.core.expr.program import Column, Floats, Program, Scope

_NUMBER, _BOOLEAN, _EMPTY_TEXT = 0, 1, 2

_FOLDS = {"+": "ADD", "*": "MUL", "min": "MIN", "max": "MAX"}
_DIRECT = {"/": "DIV", "%": "MOD", "abs": "ABS", "pow": "POW", "log2": "LOG2"}
_ORDERINGS = {"<": "LT", "<=": "LE", ">": "LT", ">=": "LE"}


class Unsupported(Exception):
    """The expressions need something that only the NumPy scorer has."""


class Node(NamedTuple):
    """`op` is one of the machine's, or `input`, `constant` or `table`. `extra` holds literal operands."""

    op: str
    args: tuple[int, ...]
    extra: tuple[int, ...]
    per_lane: bool


class Lowered(NamedTuple):
    number: int
    kind: int
    may_be_text: bool = False


class Graph:
    """Nodes come after their arguments, and equal nodes are one."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.constants: dict[int, float] = {}
        self.tables: dict[int, Floats] = {}
        self._known: dict[object, int] = {}

    def _intern(self, key: object, node: Node) -> int:
        index = self._known.setdefault(key, len(self.nodes))
        if index == len(self.nodes):
            self.nodes.append(node)
        return index

    def input(self, place: int) -> int:
        return self._intern(("input", place), Node("input", (), (place,), False))

    def constant(self, value: float) -> int:
        index = self._intern(float(value).hex(), Node("constant", (), (), False))
        self.constants[index] = value
        return index

    def table(self, values: Floats) -> int:
        """A value for each instance."""
        if (values == values[0]).all() or np.isnan(values).all():
            return self.constant(values[0])
        index = self._intern(values.tobytes(), Node("table", (), (), True))
        self.tables[index] = values
        return index

    def __call__(self, op: str, *args: int, extra: tuple[int, ...] = ()) -> int:
        node = Node(op, args, extra, any(self.nodes[arg].per_lane for arg in args))
        return self._intern(node, node)


class Lowering:
    """Knob-only terms are computed here, once. `names[i]` is read into the inputs 2i and 2i + 1."""

    def __init__(self, program: Program, knobs: Sequence[Mapping[str, Value]]) -> None:
        self.graph = Graph()
        self.texts = {"": _EMPTY_TEXT}
        self.names: list[str] = []
        self._terms = program.terms
        self._columns = program.columns(Scope.KNOB, knobs)
        self._done: dict[int, Lowered] = {}
        self._zero, self._one, self._null = map(self.graph.constant, (0, 1, math.nan))

    def term(self, index: int) -> Lowered:
        if index not in self._done:
            self._done[index] = self._lower(index)
        return self._done[index]

    def _lower(self, index: int) -> Lowered:
        term = self._terms[index]
        if index in self._columns:
            return self._known(self._columns[index])
        if term.op == "name":
            self.names.append(str(term.value))
            place = 2 * len(self.names) - 2
            return Lowered(self.graph.input(place), self.graph.input(place + 1), may_be_text=True)
        if term.op == "in" and self._terms[term.args[1]].op == "array":
            return self._member(self.term(term.args[0]), [*map(self.term, self._terms[term.args[1]].args)])
        if term.op == "array":
            raise Unsupported("an array anywhere but after `in`")
        return self._apply(term.op, [*map(self.term, term.args)])

    def _known(self, column: Column) -> Lowered:
        numbers = column.floats()
        if column.values.dtype != object:
            kinds = np.where(np.isnan(numbers), np.nan, float(column.boolean))
        else:
            kinds = np.array([self._kind(value) for value in column.values], dtype=np.float64)
        return Lowered(self.graph.table(numbers), self.graph.table(kinds), bool((kinds > _BOOLEAN).any()))

    def _kind(self, value: Value) -> float:
        if isinstance(value, list):
            raise Unsupported("an array anywhere but after `in`")
        if isinstance(value, str):
            return self.texts.setdefault(value, _EMPTY_TEXT + len(self.texts))
        return math.nan if value is None else _BOOLEAN if isinstance(value, bool) else _NUMBER

    def _apply(self, op: str, args: list[Lowered]) -> Lowered:
        g, numbers = self.graph, [arg.number for arg in args]
        if op in _FOLDS:
            return self._number(self._fold(_FOLDS[op], numbers))
        if op in _DIRECT:
            return self._number(g(_DIRECT[op], *numbers))
        if op in _ORDERINGS:
            chain = pairwise(numbers if op.startswith("<") else numbers[::-1])
            holds = self._fold("MUL", [g(_ORDERINGS[op], a, b) for a, b in chain])
            return self._boolean(self._unless_all_text(args, holds))
        match op:
            case "-":
                return self._number(g("SUB", *[self._zero, *numbers][-2:]))
            case "ceil_div":
                return self._number(g("CEIL", g("DIV", *numbers)))
            case "rsqrt":
                return self._number(g("DIV", self._one, g("SQRT", *numbers)))
            case "divisible":
                return self._boolean(self._not(g("MOD", *numbers)))
            case "==":
                return self._boolean(self._equal(*args))
            case "!=":
                return self._boolean(self._not(self._equal(*args)))
            case "!":
                return self._boolean(self._not(self._truth(args[0])))
            case "!!":
                return self._boolean(self._not(self._not(self._truth(args[0]))))
            case "in":
                never = g("MUL", g("MUL", args[0].kind, args[1].kind), self._zero)
                return self._boolean(self._unless_all_text(args, never))
            case "present" | "not_present":
                nulls = [self._is_null(arg) for arg in args]
                return self._boolean(
                    self._fold("MUL", [*map(self._not, nulls)] if op == "present" else nulls)
                )
        return self._choice(op, args)

    def _choice(self, op: str, args: list[Lowered]) -> Lowered:
        """The operators that give one of their operands."""
        g, null = self.graph, Lowered(self._null, self._null)
        if op == "value_or_default":
            chosen = self._select(self._is_null(args[0]), args[1], args[0])
            if args[0].may_be_text:
                return chosen
            return chosen._replace(number=g("DEFAULT", args[0].number, args[1].number))
        if op == "if":
            result = args[-1] if len(args) % 2 else null
            for condition, value in reversed(list(zip(args[::2], args[1::2], strict=False))):
                result = self._select(self._truth(condition), value, result)
            return result
        result = self._select(self._fold("MAX", [self._is_null(arg) for arg in args]), null, args[-1])
        for arg in reversed(args):
            decides = self._truth(arg) if op == "or" else self._not(self._truth(arg))
            result = self._select(g("DEFAULT", decides, self._zero), arg, result)
        return result

    def _fold(self, op: str, nodes: list[int]) -> int:
        return reduce(lambda a, b: self.graph(op, a, b), nodes)

    def _number(self, node: int) -> Lowered:
        return Lowered(node, self.graph("MUL", node, self._zero))

    def _boolean(self, node: int) -> Lowered:
        return Lowered(node, self.graph("EQ", node, node))

    def _not(self, node: int) -> int:
        return self.graph("EQ", node, self._zero)

    def _is_null(self, value: Lowered) -> int:
        return self.graph("IS_NULL", value.kind if value.may_be_text else value.number)

    def _is_text(self, value: Lowered) -> int:
        return self.graph("LT", self._one, value.kind)

    def _truth(self, value: Lowered) -> int:
        """Nonzero if `value` is true, and null if it is null."""
        if not value.may_be_text:
            return value.number
        filled = self.graph("LT", self.graph.constant(_EMPTY_TEXT), value.kind)
        return self.graph("DEFAULT", value.number, filled)

    def _select(self, condition: int, yes: Lowered, no: Lowered) -> Lowered:
        number, kind = (
            self.graph("SELECT", condition, *sides) for sides in zip(yes[:2], no[:2], strict=True)
        )
        return Lowered(number, kind, yes.may_be_text or no.may_be_text)

    def _equal(self, a: Lowered, b: Lowered) -> int:
        g = self.graph
        return g("MUL", g("EQ", a.kind, b.kind), g("DEFAULT", g("EQ", a.number, b.number), self._one))

    def _member(self, item: Lowered, members: list[Lowered]) -> Lowered:
        g = self.graph
        matches = [g("DEFAULT", self._equal(item, member), self._zero) for member in members]
        return self._boolean(self._fold("MAX", [g("MUL", item.kind, self._zero), *matches]))

    def _unless_all_text(self, args: list[Lowered], result: int) -> int:
        """Codes cannot order text or search in it, so a query that does is handed to the NumPy scorer."""
        if not all(arg.may_be_text for arg in args):
            return result
        return self.graph("GIVE_UP", self._fold("MUL", [self._is_text(arg) for arg in args]), result)
