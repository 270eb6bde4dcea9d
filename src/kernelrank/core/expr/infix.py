"""Expressions as people write them: `ceil_div(c, tile_n) * 2 if split_k > 1 else 1`.

The grammar is a subset of Python's, so Python's parser reads it. Nothing is ever executed.
"""

import ast
import warnings
from collections.abc import Callable
from fractions import Fraction

from kernelrank.core.errors import InputError, brief
from kernelrank.core.expr.expressions import MAX_LITERAL, Expr, literal, validate

MAX_LENGTH = 10_000

_ARITHMETIC = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Mod: "%", ast.Pow: "pow"}
_COMPARISONS = {
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.In: "in",
}

Resolver = Callable[[str], Expr]


def parse(text: str, resolve: Resolver = lambda name: f"${name}") -> Expr:
    """The stored form of `text`. `resolve` gives the expression for each name, or raises InputError."""
    try:
        if len(text) > MAX_LENGTH:
            raise InputError(f"it is longer than {MAX_LENGTH} characters")
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(f"({text}\n)", mode="eval")  # the brackets allow line breaks
        expr = _convert(tree.body, resolve)
        validate(expr)
    except (RecursionError, MemoryError):
        raise InputError(f"in the expression {brief(text)}: it nests too deeply") from None
    except (SyntaxError, ValueError) as error:
        cause = error.msg if isinstance(error, SyntaxError) else error
        raise InputError(f"in the expression {brief(text)}: {cause}") from None
    return expr


def _name(node: ast.expr) -> str:
    """A flat name, dots and indices included, such as `graph.nodes[0].w.dims[1]`."""
    match node:
        case ast.Name(name):
            return name
        case ast.Attribute(parent, name):
            return f"{_name(parent)}.{name}"
        case ast.Subscript(ast.Name("problem" | "kernel" as owner), ast.Constant(str(name))):
            return f"{owner}.{name}"  # for names that are no identifiers
        case ast.Subscript(parent, ast.Constant(int(index))):
            return f"{_name(parent)}[{index}]"
    raise InputError(f"{brief(ast.unparse(node))} is not part of the expression language")


def _decimal(value: float) -> Expr:
    """Decimals become a quotient of integers: hipDNN prints floats its own way, which changes their hash."""
    if not abs(value) < MAX_LITERAL:
        raise InputError("numbers must be below 1e15")
    ratio = Fraction(repr(value))
    if ratio.denominator == 1:
        return ratio.numerator
    if max(ratio.numerator, ratio.denominator) >= MAX_LITERAL:
        raise InputError(f"{value} has too many digits: round it to 14")
    return {"/": [ratio.numerator, ratio.denominator]}


def _comparison(op: ast.cmpop, left: Expr, right: Expr) -> Expr:
    if isinstance(op, ast.NotIn):
        return {"!": [{"in": [left, right]}]}
    if type(op) not in _COMPARISONS:
        raise InputError("compare with == or !=, not with `is`")
    return {_COMPARISONS[type(op)]: [left, right]}


def _convert(node: ast.expr, resolve: Resolver) -> Expr:
    def each(*nodes: ast.expr) -> list[Expr]:
        return [_convert(child, resolve) for child in nodes]

    match node:
        case ast.Name("true" | "false" as word):
            return word == "true"
        case ast.Constant(float(value)):
            return _decimal(value)
        case ast.Constant(int() | str() as value):
            return literal(value)
        case ast.List(items) | ast.Tuple(items) if items or isinstance(node, ast.List):
            return each(*items)
        case ast.UnaryOp(ast.USub(), operand):
            (inner,) = each(operand)
            return -inner if type(inner) is int else {"-": [inner]}
        case ast.UnaryOp(ast.Not(), operand):
            return {"!": each(operand)}
        case ast.BinOp(left, ast.FloorDiv(), right):
            return {"-": [{"ceil_div": [{"-": each(left)}, *each(right)]}]}
        case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
            return {_ARITHMETIC[type(op)]: each(left, right)}
        case ast.BoolOp(op, operands):
            return {"and" if isinstance(op, ast.And) else "or": each(*operands)}
        case ast.Compare(left, ops, others):
            terms = each(left, *others)
            links = [_comparison(op, terms[i], terms[i + 1]) for i, op in enumerate(ops)]
            return links[0] if len(links) == 1 else {"and": links}
        case ast.IfExp(condition, chosen, otherwise):
            return {"if": each(condition, chosen, otherwise)}
        case ast.Call(ast.Name(function), args, []):
            return {function: each(*args)}
    return resolve(_name(node))
