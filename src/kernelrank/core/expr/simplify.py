"""Expressions with the same values in fewer terms, for an evaluator that walks every term of every one."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from kernelrank.core.expr.expressions import MAX_LITERAL, Expr, literal, split
from kernelrank.core.expr.operators import Value
from kernelrank.core.expr.program import Program, Scope, Term

NULL: Expr = {"/": [1, 0]}  # the language has no literal for it

_TAKES_NULL = ("if", "and", "or", "value_or_default", "present", "not_present", "array")
_ARITHMETIC = ("+", "-", "*", "/", "%", "ceil_div", "min", "max", "abs", "pow", "log2", "rsqrt")
_NEUTRAL = {"+": 0, "-": 0, "*": 1, "/": 1}


def term_count(expr: Expr) -> int:
    """Operators and leaves, each as often as it is written."""
    children = split(expr)[1] if isinstance(expr, dict) else expr if isinstance(expr, list) else ()
    return 1 + sum(map(term_count, children))


class _Form(NamedTuple):
    """`number` says that it is never text, a boolean or an array. `values` has one for each instance, if known."""

    expr: Expr
    number: bool = False
    values: list[Value] | None = None


def simplified(
    exprs: Sequence[Expr], knobs: Sequence[Mapping[str, Value]], is_number: Callable[[str], bool]
) -> list[Expr]:
    """Each has the same value, to the last bit, for every problem and each of the instances in `knobs`.

    `is_number` tells the problem's names that are never bound to anything else.
    """
    program, forms = Program(exprs), list[_Form]()
    columns, bound = program.columns(Scope.KNOB, knobs), {name for values in knobs for name in values}
    for index, term in enumerate(program.terms):
        args = [forms[i] for i in term.args]
        form = _rewritten(term, args, is_number)
        known = term.value in bound if term.op == "name" else all(arg.values is not None for arg in args)
        if known and index in columns:
            values = columns[index].items()
            form = _by_values(form.expr, args, values * (len(knobs) // len(values)))
        forms.append(form)
    return [forms[index].expr for index in program.outputs]


def _by_values(expr: Expr, args: Sequence[_Form], values: list[Value]) -> _Form:
    """A term that reads only knobs may be the same for every instance, or the same as one of its operands."""

    def typed(items: Sequence[Value]) -> list[tuple[bool, Value]]:
        return [(isinstance(item, bool), item) for item in items]

    first, own = values[0], typed(values)
    if isinstance(first, float) and first.is_integer() and abs(first) < MAX_LITERAL:
        first = int(first)
    if isinstance(first, int | str | None) and own.count(own[0]) == len(own):
        if not isinstance(first, int) or abs(first) < MAX_LITERAL:
            expr = NULL if first is None else literal(first)
    elif not isinstance(first, list):
        expr = next((arg.expr for arg in args if typed(arg.values or ()) == own), expr)
    return _Form(expr, all(type(value) in (int, float, type(None)) for value in values), values)


def _rewritten(term: Term, args: list[_Form], is_number: Callable[[str], bool]) -> _Form:
    op, exprs = term.op, [arg.expr for arg in args]
    if op == "name":
        return _Form(f"${term.value}", is_number(str(term.value)))
    if op == "constant":
        assert isinstance(term.value, int | float | str)
        return _Form(literal(term.value))
    if op not in _TAKES_NULL and NULL in exprs:
        return _Form(NULL, True)
    if op in _ARITHMETIC:
        return _Form(_arithmetic(op, args), True)
    if op == "if":
        return _choice(args)
    if op == "value_or_default":
        if exprs[0] == NULL or (args[0].values and all(isinstance(v, int | float) for v in args[0].values)):
            return args[exprs[0] == NULL]
        return _Form({op: exprs}, all(arg.number for arg in args))
    return _Form(exprs if op == "array" else {op: exprs})


def _arithmetic(op: str, args: list[_Form]) -> Expr:
    if op in _NEUTRAL:
        fixed = int(op in "-/")  # their first operand is never neutral
        rest = [arg for arg in args[fixed:] if type(arg.expr) is not int or arg.expr != _NEUTRAL[op]]
        kept = args[:fixed] + rest
        if len(kept) == 1 and kept[0].number and (len(args) > 1 or op != "-"):
            return kept[0].expr
        args = kept if len(kept) > 1 else args
    exprs = [arg.expr for arg in args]
    # Only the first operand may be opened up: sums and products round from left to right.
    if op in ("+", "*", "min", "max") and exprs and isinstance(exprs[0], dict) and op in exprs[0]:
        exprs[:1] = exprs[0][op]
    return {op: exprs}


def _choice(args: list[_Form]) -> _Form:
    """Without the branches whose condition is a literal, and with an `if` in the last branch joined on."""
    kept, last = list[_Form](), args[-1] if len(args) % 2 else _Form(NULL, True)
    for condition, value in zip(args[::2], args[1::2], strict=False):
        if not isinstance(condition.expr, int):
            kept += [condition, value]
        elif condition.expr:
            last = value
            break
    if not kept:
        return last
    rest = (
        last.expr["if"]
        if isinstance(last.expr, dict) and "if" in last.expr
        else [last.expr] * (last.expr != NULL)
    )
    number = all(value.number for value in (*kept[1::2], last))
    return _Form({"if": [*(form.expr for form in kept), *rest]}, number)
