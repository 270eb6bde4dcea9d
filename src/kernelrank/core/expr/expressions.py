"""Expressions in their stored form, which is hipDNN's: a literal, an array, `"$name"` or `{"op": [args]}`.

Knobs are `$kernel.<knob>`, device values `$device.<name>`, and any other name is a problem's variable.
"""

from collections.abc import Callable, Mapping
from typing import Any

from kernelrank.core.errors import InputError, brief
from kernelrank.core.expr.operators import OPERATORS, Value

Expr = bool | int | float | str | list[Any] | dict[str, Any]
Evaluator = Callable[[Mapping[str, Value]], Value]

KERNEL = "kernel."
DEVICE = "device."

# hipDNN's own limits, so that whatever we accept can be shipped.
MAX_DEPTH = 64
MAX_NODES = 65_536
MAX_LITERAL = 1e15


def reference(expr: Expr) -> str | None:
    """The name that `expr` reads, if it is a bare reference."""
    if isinstance(expr, str) and expr.startswith("$") and not expr.startswith("$$"):
        return expr[1:]
    if isinstance(expr, dict):
        op, args = split(expr)
        if op in ("shape", "rank") and args and isinstance(args[0], str) and (tensor := reference(args[0])):
            if op == "rank" and len(args) == 1:
                return f"{tensor}.rank"
            if op == "shape" and len(args) == 2 and type(args[1]) is int:
                return f"{tensor}.dims[{args[1]}]"
    return None


def literal(value: bool | int | float | str) -> Expr:
    """The expression for a constant: text that starts with `$` doubles it."""
    return "$" + value if isinstance(value, str) and value.startswith("$") else value


def literal_value(expr: bool | int | float | str) -> Value:
    return expr[1:] if isinstance(expr, str) and expr.startswith("$$") else expr


def split(call: dict[str, Any]) -> tuple[str, list[Expr]]:
    """The operator and the arguments of a call."""
    ((op, args),) = call.items()
    return "if" if op == "?:" else op, args if isinstance(args, list) else [args]


def validate(expr: object) -> None:
    """Refuse anything that is not a well-formed expression within the limits."""
    pending, nodes = [(expr, 0)], 0
    while pending:
        node, depth = pending.pop()
        nodes += 1
        if depth > MAX_DEPTH or nodes > MAX_NODES:
            raise InputError(
                f"an expression may nest {MAX_DEPTH} deep and hold {MAX_NODES} terms: simplify it"
            )
        if isinstance(node, list):
            pending += [(item, depth + 1) for item in node]
        elif isinstance(node, dict) and len(node) == 1:
            if reference(node) is None:
                op, args = split(node)
                _check_call(op, len(args))
                pending += [(arg, depth + 1) for arg in args]
        elif not isinstance(node, str) and not (isinstance(node, int | float) and abs(node) < MAX_LITERAL):
            raise InputError(f"{brief(node)} is not an expression: use text, a call or a number below 1e15")


def _check_call(op: str, count: int) -> None:
    if op not in OPERATORS:
        named = ", ".join(name for name in OPERATORS if name.isidentifier())
        raise InputError(f"unknown operator {brief(op)}: the named ones are {named}")
    if not OPERATORS[op].fewest <= count <= OPERATORS[op].most:
        raise InputError(f"{op} cannot take {count} argument{'s' * (count != 1)}")


def references(expr: Expr) -> set[str]:
    """Every name that `expr` reads."""
    if (name := reference(expr)) is not None:
        return {name}
    children = split(expr)[1] if isinstance(expr, dict) else expr if isinstance(expr, list) else []
    return set().union(*map(references, children))


def substitute(expr: Expr, replacements: Mapping[str, Expr]) -> Expr:
    """`expr` with each reference that `replacements` names replaced."""
    if (name := reference(expr)) is not None:
        return replacements.get(name, expr)
    if isinstance(expr, dict):
        op, args = split(expr)
        return {op: [substitute(arg, replacements) for arg in args]}
    return [substitute(item, replacements) for item in expr] if isinstance(expr, list) else expr


def evaluator(expr: Expr) -> Evaluator:
    """A function from the values of names to the value of `expr`, for use many times."""
    if (name := reference(expr)) is not None:
        return lambda values: values.get(name)
    if isinstance(expr, list):
        items = [evaluator(item) for item in expr]
        return lambda values: [item(values) for item in items]
    if isinstance(expr, dict):
        op, args = split(expr)
        apply, parts = OPERATORS[op].apply, [evaluator(arg) for arg in args]
        return lambda values: apply(*[part(values) for part in parts])
    constant = literal_value(expr)
    return lambda values: constant


def evaluate(expr: Expr, values: Mapping[str, Value]) -> Value:
    return evaluator(expr)(values)
