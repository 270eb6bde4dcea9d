"""What each operator of the expression language means, as hipDNN defines it.

Arithmetic is float64, so there is no integer division. None is null: the result of an unbound name or of
anything not finite. It spreads through every operator but the last six, also from inside an array.
"""

import math
import operator
import string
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


def to_number(value: Value) -> float:
    """What arithmetic takes `value` for. Text is read as C's strtod reads it, and NaN stands for no number."""
    if isinstance(value, list):
        return math.nan if len(value) > 1 else to_number(value[0]) if value else 0.0
    if not isinstance(value, str):
        return math.nan if value is None else float(value)
    text = value.strip(string.whitespace) or "0"
    try:
        if not text.isascii() or not text.isprintable() or "_" in text:  # Python's float takes more than C
            return math.nan
        return float.fromhex(text) if "x" in text.lower() else float(text)
    except (ValueError, OverflowError):
        return math.nan


def _is_null(value: Value) -> bool:
    return value is None or (isinstance(value, list) and any(map(_is_null, value)))


def _strict(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *args: None if any(map(_is_null, args)) else function(*args)


def _numeric(function: Callable[..., float | bool | None]) -> Callable[..., Value]:
    def apply(*args: Value) -> Value:
        numbers = []
        for arg in args:
            if isinstance(arg, int | float):
                numbers.append(float(arg))
            elif _is_null(arg):
                return None
            else:
                numbers.append(to_number(arg))
        try:
            result = function(*numbers)
        except (ArithmeticError, ValueError):
            return None
        return result if result is not None and math.isfinite(result) else None

    return apply


def _of_finite(function: Callable[..., float | bool]) -> Callable[..., Value]:
    """For the operators whose result would not show that an operand was no number."""
    return _numeric(lambda *numbers: function(*numbers) if all(map(math.isfinite, numbers)) else None)


def _ordering(compare: Callable[[Any, Any], bool]) -> Callable[..., Value]:
    on_numbers = _of_finite(compare)

    def chain(*args: Value) -> Value:
        links = [
            compare(a, b) if isinstance(a, str) and isinstance(b, str) else on_numbers(a, b)
            for a, b in pairwise(args)
        ]
        return None if None in links else all(links)

    return chain


def _equal(a: Value, b: Value) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_equal, a, b))
    return isinstance(a, bool) == isinstance(b, bool) and a == b


def _printed(value: Value) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_printed, value))}]"
    if isinstance(value, str):
        return f'"{value}"'
    return str(value).lower() if isinstance(value, bool) else f"{value:f}".removesuffix(".000000")


def _contains(item: Value, group: Value) -> Value:
    if isinstance(group, list):
        return any(_equal(item, member) for member in group)
    return isinstance(group, str) and (item if isinstance(item, str) else _printed(item)) in group


def _choose(*args: Value) -> Value:
    for condition, value in zip(args[::2], args[1::2], strict=False):
        if _is_null(condition):
            return None
        if condition:
            return value
    return args[-1] if len(args) % 2 else None


def _first(deciding: bool) -> Callable[..., Value]:
    def apply(*args: Value) -> Value:
        for arg in args:
            if not _is_null(arg) and bool(arg) == deciding:
                return arg
        return None if any(map(_is_null, args)) else args[-1]

    return apply


OPERATORS = {
    # Not sum(): from Python 3.12 it compensates rounding, and hipDNN folds plainly.
    "+": Operator(0, UNLIMITED, _numeric(lambda *a: reduce(operator.add, a, 0.0))),
    "*": Operator(0, UNLIMITED, _numeric(lambda *a: reduce(operator.mul, a, 1.0))),
    "-": Operator(1, 2, _numeric(lambda a, b=None: -a if b is None else a - b)),
    "/": Operator(2, 2, _numeric(operator.truediv)),
    "%": Operator(2, 2, _numeric(math.fmod)),
    "ceil_div": Operator(2, 2, _numeric(lambda a, b: float(math.ceil(a / b)))),
    "divisible": Operator(2, 2, _of_finite(lambda a, b: math.fmod(a, b) == 0)),
    "min": Operator(1, UNLIMITED, _of_finite(lambda *a: min(a))),
    "max": Operator(1, UNLIMITED, _of_finite(lambda *a: max(a))),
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
    "value_or_default": Operator(2, 2, lambda value, default: default if _is_null(value) else value),
    "present": Operator(1, UNLIMITED, lambda *a: not any(map(_is_null, a))),
    "not_present": Operator(1, UNLIMITED, lambda *a: all(v is None for v in a)),
}
