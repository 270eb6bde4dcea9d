"""Expressions as people write them, for showing what training has found."""

from typing import Any, cast

from kernelrank.core.expr.expressions import KERNEL, Expr, literal_value, reference, split
from kernelrank.features.definitions import node_count

_LONG = 30  # characters
_BINDING = {"if": 0, "or": 1, "and": 2, "+": 4, "-": 4, "*": 5, "/": 5, "//": 5, "%": 5}
_BINDING |= dict.fromkeys(("<", "<=", ">", ">=", "==", "!=", "in"), 3)


def _bare(expr: Expr) -> Expr:
    """Without the guards against a knob that is null or 0, and without factors of 1."""
    if not isinstance(expr, dict) or reference(expr) is not None:
        return expr
    match expr:
        case {"-": [{"ceil_div": [{"-": [size]}, by]}]}:
            return {"//": [_bare(size), _bare(by)]}
    op, given = split(expr)
    args = [_bare(arg) for arg in given]
    if op == "value_or_default" or (
        op == "max" and args[1:] == [1] and args[0] != given[0] and reference(args[0])
    ):
        return args[0]
    if op == "*":
        args = [
            x for arg in args for x in (arg["*"] if isinstance(arg, dict) and "*" in arg else [arg]) if x != 1
        ]
        return {op: args} if len(args) > 1 else args[0] if args else 1
    return args[0] if op in ("/", "ceil_div") and args[1] == 1 else {op: args}


def _written(expr: Expr, within: int = -1) -> str:
    if (name := reference(expr)) is not None:
        return name.removeprefix(KERNEL)
    if isinstance(expr, list):
        return f"[{', '.join(map(_written, expr))}]"
    if not isinstance(expr, dict):
        return repr(literal_value(expr))
    op, args = split(expr)
    if op == "!" or (op == "-" and len(args) == 1):
        return f"(not {_written(args[0], 2)})" if op == "!" else f"-{_written(args[0], 5)}"
    if op not in _BINDING:
        return f"{op}({', '.join(map(_written, args))})"
    binding = _BINDING[op]
    if op == "if":
        parts = [_written(arg, binding) for arg in args]
        cases = [f"{value} if {test}" for test, value in zip(parts[::2], parts[1::2], strict=False)]
        text = " else ".join(cases + parts[len(cases) * 2 :])
    else:
        first = _written(args[0], binding - (binding > 3))
        text = f" {op} ".join([first, *(_written(arg, binding) for arg in args[1:])])
    return f"({text})" if binding <= within else text


def _calls(expr: Expr) -> list[Expr]:
    if not isinstance(expr, dict) or reference(expr) is not None:
        return []
    return [expr, *(call for arg in split(expr)[1] for call in _calls(arg))]


def _replaced(expr: Expr, old: Expr, new: Expr) -> Expr:
    if expr == old or not _calls(expr):
        return new if expr == old else expr
    op, args = split(cast(dict[str, Any], expr))
    return {op: [_replaced(arg, old, new) for arg in args]}


def show(expr: Expr) -> str:
    """A long part that occurs twice is given a name."""
    calls = _calls(expr)
    repeated = max((call for call in calls if calls.count(call) > 1), key=node_count, default=0)
    if len(part := _written(_bare(repeated))) < _LONG:
        return _written(_bare(expr))
    return f"{_written(_bare(_replaced(expr, repeated, '$X')))}, where X = {part}"
