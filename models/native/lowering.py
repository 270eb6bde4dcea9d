"""Expressions as a graph of the few float64 operations that the native scorer has.

Each value becomes two floats. Its `number` is NaN for null and for text. Its `kind` is NaN for null, 0 for a
number, 1 for a boolean, and for text a code of 2 or more that names the string. Most kinds are never read, and
what is not read is never run.

Codes cannot order text, search in it or read a number from it. The TEXT_ operations do, on kinds, and are null
unless their operands are text. A machine that meets text there and cannot do it gives up, as at GIVE_UP.
"""

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from kernelrank.core.expr.operators import OPERATORS, Value
from kernelrank.core.expr.program import Column, Floats, Program, Scope

NUMBER, BOOLEAN, EMPTY_TEXT = 0, 1, 2

_FOLDS = {"+": "ADD", "*": "MUL", "min": "MIN", "max": "MAX"}
_DIRECT = {"/": "DIV", "%": "MOD", "abs": "ABS", "pow": "POW", "log2": "LOG2"}
_ORDERINGS = {"<": "LT", "<=": "LE", ">": "LT", ">=": "LE"}
# The operations that mean what an operator does, and so are null wherever an operand is.
_STRICT = {op: name for name, op in (_FOLDS | _DIRECT).items()} | {
    "SUB": "-",
    "LT": "<",
    "LE": "<=",
    "EQ": "==",
}
_KEEP_VALUES = {"MIN", "MAX", "ABS", "CEIL", "LT", "LE", "EQ", "SELECT"}  # null only where an operand is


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
        self._never_null: set[int] = set()

    def _intern(self, key: object, node: Node) -> int:
        index = self._known.setdefault(key, len(self.nodes))
        if index == len(self.nodes):
            self.nodes.append(node)
        return index

    def input(self, place: int) -> int:
        return self._intern(("input", place), Node("input", (), (place,), False))

    def constant(self, value: float) -> int:
        index = self._intern(float(value).hex(), Node("constant", (), (), False))
        self.constants[index] = float(value)
        if not math.isnan(value):
            self._never_null.add(index)
        return index

    def table(self, values: Floats) -> int:
        """A value for each instance."""
        if (values == values[0]).all() or np.isnan(values).all():
            return self.constant(values[0])
        index = self._intern(values.tobytes(), Node("table", (), (), True))
        self.tables[index] = values
        if not np.isnan(values).any():
            self._never_null.add(index)
        return index

    def __call__(self, op: str, *args: int, extra: tuple[int, ...] = ()) -> int:
        if (simpler := self._simplify(op, args)) is not None:
            return simpler
        node = Node(op, args, extra, any(self.nodes[arg].per_lane for arg in args))
        index, sure = self._intern(node, node), [arg in self._never_null for arg in args]
        if op == "IS_NULL" or (op == "DEFAULT" and sure[1]) or (op in _KEEP_VALUES and all(sure)):
            self._never_null.add(index)
        return index

    def _simplify(self, op: str, args: tuple[int, ...]) -> int | None:
        """A node with the same value, if constants give one."""
        values = [self.constants.get(arg) for arg in args]
        nulls = [value is not None and math.isnan(value) for value in values]
        if op in _STRICT and any(nulls):
            return self.constant(math.nan)
        if op in _STRICT and None not in values:
            result = OPERATORS[_STRICT[op]].apply(*values)
            return self.constant(result if isinstance(result, int | float) else math.nan)
        if op in ("MUL", "DIV") and values[1] == 1:
            return args[0]
        if op == "MUL" and values[1] == 0 and args[0] in self._never_null:
            return args[1]  # no operation tells -0 from 0
        if op == "IS_NULL" and (nulls[0] or args[0] in self._never_null):
            return self.constant(nulls[0])
        if op == "DEFAULT" and (any(nulls) or args[0] in self._never_null):
            return args[nulls[0]]
        if op == "SELECT" and values[0] is not None:
            return args[0 if nulls[0] else 1 if values[0] else 2]
        if op == "SELECT" and args[1] == args[2] and (nulls[1] or args[0] in self._never_null):
            return args[1]
        if op == "GIVE_UP" and values[0] not in (None, 1):
            return args[1]
        return None

    def under(self, roots: Iterable[int], done: Container[int] = (), lanes_only: bool = False) -> list[int]:
        """The nodes that `roots` need and that are not `done`, in order. `lanes_only` stops at each scalar."""
        found, pending = set(), list(roots)
        while pending:
            index = pending.pop()
            if index not in found and index not in done:
                found.add(index)
                if self.nodes[index].per_lane or not lanes_only:
                    pending += self.nodes[index].args
        return sorted(found)


class Lowering:
    """Knob-only terms are computed here, once. A name is read into the input at its place and the next.

    A name in `kinds` is null or of that kind, where EMPTY_TEXT means any text, and None anything.
    With `bound`, only those are inputs: another name stands for that term of the program, or else is null.
    """

    def __init__(
        self,
        program: Program,
        knobs: Sequence[Mapping[str, Value]],
        bound: Mapping[str, int] | None = None,
        kinds: Mapping[str, int | None] | None = None,
    ) -> None:
        self.graph = Graph()
        self.texts = {"": EMPTY_TEXT}
        self.places: dict[str, int] = {}
        self._terms, self._bound, self._kinds = program.terms, bound, kinds or {}
        self._columns = program.columns(Scope.KNOB, knobs)
        self._done: dict[int, Lowered] = {}
        self._zero, self._one, self._null = map(self.graph.constant, (0, 1, math.nan))

    def term(self, index: int) -> Lowered:
        if index not in self._done:
            self._done[index] = self._lower(index)
        return self._done[index]

    def name(self, name: str) -> Lowered:
        if self._bound is not None and name not in self._kinds:
            return self.term(self._bound[name]) if name in self._bound else Lowered(self._null, self._null)
        place, known = self.places.setdefault(name, 2 * len(self.places)), self._kinds.get(name)
        number, kind = self.graph.input(place), self.graph.input(place + 1)
        if known in (NUMBER, BOOLEAN):
            return self._number(number) if known == NUMBER else self._boolean(number)
        return Lowered(self._null if known == EMPTY_TEXT else number, kind, may_be_text=True)

    def _lower(self, index: int) -> Lowered:
        term = self._terms[index]
        if index in self._columns:
            return self._known(self._columns[index])
        if term.op == "name":
            return self.name(str(term.value))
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
            kinds = np.array([self.kind(value) for value in column.values], dtype=np.float64)
        return Lowered(self.graph.table(numbers), self.graph.table(kinds), bool((kinds > BOOLEAN).any()))

    def kind(self, value: Value) -> float:
        if isinstance(value, list):
            raise Unsupported("an array anywhere but after `in`")
        if isinstance(value, str):
            return self.texts.setdefault(value, EMPTY_TEXT + len(self.texts))
        return math.nan if value is None else BOOLEAN if isinstance(value, bool) else NUMBER

    def _apply(self, op: str, args: list[Lowered]) -> Lowered:
        g = self.graph
        if op in _ORDERINGS:
            chain = pairwise(args if op.startswith("<") else args[::-1])
            return self._boolean(self._fold("MUL", [self._below(_ORDERINGS[op], a, b) for a, b in chain]))
        numbers = [*map(self._operand, args)]  # those of other operators are never read
        if op == "pow":  # pow(1, x) is 1 even if x is text that is no number
            for arg, number in zip(args, list(numbers), strict=True):
                numbers[0] = g("GIVE_UP", g("MUL", self._is_text(arg), g("IS_NULL", number)), numbers[0])
        if op in _FOLDS:
            return self._number(self._fold(_FOLDS[op], numbers))
        if op in _DIRECT:
            return self._number(g(_DIRECT[op], *numbers))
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
                return self._boolean(self._within(*args))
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
        return self.graph("LT", self._one, value.kind) if value.may_be_text else self._zero

    def _operand(self, value: Lowered) -> int:
        """What arithmetic takes `value` for."""
        if not value.may_be_text:
            return value.number
        return self.graph("DEFAULT", value.number, self.graph("TEXT_NUMBER", value.kind))

    def _truth(self, value: Lowered) -> int:
        """Nonzero if `value` is true, and null if it is null."""
        if not value.may_be_text:
            return value.number
        filled = self.graph("LT", self.graph.constant(EMPTY_TEXT), value.kind)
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
        matches = [self._equal(item, member) for member in members]
        return self._boolean(self._fold("MAX", matches or [self.graph("MUL", item.kind, self._zero)]))

    def _below(self, op: str, a: Lowered, b: Lowered) -> int:
        g = self.graph
        if not (a.may_be_text and b.may_be_text):
            return g(op, self._operand(a), self._operand(b))
        as_text = g("TEXT_LT", a.kind, b.kind) if op == "LT" else self._not(g("TEXT_LT", b.kind, a.kind))
        # Two texts are not read as numbers, which a machine might give up on.
        a, b = (x._replace(kind=g("SELECT", g("IS_NULL", as_text), x.kind, self._null)) for x in (a, b))
        return g("DEFAULT", as_text, g(op, self._operand(a), self._operand(b)))

    def _within(self, item: Lowered, group: Lowered) -> int:
        g = self.graph
        never = g("MUL", g("MUL", item.kind, group.kind), self._zero)
        if not group.may_be_text:
            return never
        # A number in text is a search for its printed form.
        printed = g("MUL", self._is_text(group), self._not(self._is_text(item)))
        return g("GIVE_UP", printed, g("DEFAULT", g("TEXT_IN", item.kind, group.kind), never))
