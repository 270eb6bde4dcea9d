"""What each operator of the expression language means, as hipDNN defines it.

Arithmetic is float64, so there is no integer division. None is null: the result of an unbound name or of
anything not finite. It spreads through every operator but the last six.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import Any

Value = bool | int | float | str | list[Any] | None
UNLIMITED = 2**31


@dataclass(frozen=True)
class Operator:
    fewest: int
    most: int
    apply: Callable[..., Value]


def _numeric(function: Callable[..., float | bool]) -> Callable[..., Value]:
    def apply(*args: Value) -> Value:
        numbers = []
        for arg in args:
            if not isinstance(arg, int | float):
                return None
            numbers.append(float(arg))
        try:
            result = function(*numbers)
        except (ArithmeticError, ValueError):
            return None
        return result if math.isfinite(result) else None

    return apply


def _strict(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *args: None if None in args else function(*args)


def _ordering(compare: Callable[[Any, Any], bool]) -> Callable[..., Value]:
    def chain(*args: Any) -> bool:
        return all(compare(a, b) for a, b in pairwise(args))

    on_numbers = _numeric(chain)
    return lambda *args: chain(*args) if all(isinstance(a, str) for a in args) else on_numbers(*args)


def _equal(a: Value, b: Value) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_equal, a, b))
    return isinstance(a, bool) == isinstance(b, bool) and a == b


def _contains(item: Value, group: Value) -> Value:
    if isinstance(group, list):
        return any(_equal(item, member) for member in group)
    return isinstance(group, str) and isinstance(item, str) and item in group


def _choose(*args: Value) -> Value:
    for condition, value in zip(args[::2], args[1::2], strict=False):
        if condition is None:
            return None
        if condition:
            return value
    return args[-1] if len(args) % 2 else None


def _first(deciding: bool) -> Callable[..., Value]:
    def apply(*args: Value) -> Value:
        for arg in args:
            if arg is not None and bool(arg) == deciding:
                return arg
        return None if None in args else args[-1]

    return apply


OPERATORS = {
    # Not sum(): from Python 3.12 it compensates rounding, and hipDNN folds plainly.
    "+": Operator(0, UNLIMITED, _numeric(lambda *a: reduce(operator.add, a, 0.0))),
    "*": Operator(0, UNLIMITED, _numeric(lambda *a: reduce(operator.mul, a, 1.0))),
    "-": Operator(1, 2, _numeric(lambda a, b=None: -a if b is None else a - b)),
    "/": Operator(2, 2, _numeric(operator.truediv)),
    "%": Operator(2, 2, _numeric(math.fmod)),
    "ceil_div": Operator(2, 2, _numeric(lambda a, b: float(math.ceil(a / b)))),
    "divisible": Operator(2, 2, _numeric(lambda a, b: math.fmod(a, b) == 0)),
    "min": Operator(1, UNLIMITED, _numeric(lambda *a: min(a))),
    "max": Operator(1, UNLIMITED, _numeric(lambda *a: max(a))),
    "abs": Operator(1, 1, _numeric(abs)),
    "pow": Operator(2, 2, _numeric(math.pow)),
    "log2": Operator(1, 1, _numeric(math.log2)),
    "rsqrt": Operator(1, 1, _numeric(lambda a: 1 / math.sqrt(a))),
    "<": Operator(2, 3, _ordering(operator.lt)),
    "<=": Operator(2, 3, _ordering(operator.le)),
    ">": Operator(2, 2, _ordering(operator.gt)),
    ">=": Operator(2, 2, _ordering(operator.ge)),
    "==": Operator(2, 2, _strict(_equal)),
    "!=": Operator(2, 2, _strict(lambda a, b: not _equal(a, b))),
    "!": Operator(1, 1, _strict(operator.not_)),
    "!!": Operator(1, 1, _strict(bool)),
    "in": Operator(2, 2, _strict(_contains)),
    "if": Operator(2, UNLIMITED, _choose),
    "and": Operator(1, UNLIMITED, _first(False)),
    "or": Operator(1, UNLIMITED, _first(True)),
    "value_or_default": Operator(2, 2, lambda value, default: default if value is None else value),
    "present": Operator(1, UNLIMITED, lambda *a: None not in a),
    "not_present": Operator(1, UNLIMITED, lambda *a: all(v is None for v in a)),
}
