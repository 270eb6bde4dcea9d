"""How an operation's problems are read, as data, for the readers that cannot call its parser.

Those are the native scorer and generated code. tests/models/test_generated_code.py holds them to the parser.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from kernelrank.core.expr.expressions import DEVICE, Expr
from kernelrank.core.expr.infix import parse
from kernelrank.core.expr.simplify import NULL
from kernelrank.core.records.dtypes import ELEMENT_BITS, element_bytes

GIVEN = f"{DEVICE}given."  # no problem's own name starts so


@dataclass(frozen=True)
class Field:
    """A key of a problem. A `mixed` one holds text in some problems and a number in others.

    A whole number lies between `least` and MAX_EXTENT, if `least` is set. With `axes`, it lists up to so many.
    `usual` texts are right in any problem. Other text is looked up in the `spellings`, if there are any: in lower
    case, with no spaces around it and no `torch.` before it. What is not there is refused unless it is `open`.
    """

    name: str
    kind: Literal["whole", "number", "flag", "text", "mixed"]
    least: int | None = None
    axes: int = 0
    spellings: Mapping[str, str] = field(default_factory=dict)
    open: bool = False
    usual: Sequence[str] = ()
    note: str = ""

    @property
    def inputs(self) -> list[str]:
        """The names under which expressions read it. What a problem leaves out is null."""
        return [f"{GIVEN}{self.name}[{axis}]" for axis in range(self.axes)] or [GIVEN + self.name]


@dataclass(frozen=True)
class Signature:
    """`variables` and `valid` read the fields' inputs, and `options` are those of `Problem`.

    An operation that is not `built_in` has its fields as its variables, and they may hold any kind of value.
    """

    op: str
    fields: Sequence[Field]
    variables: Mapping[str, Expr]
    valid: Expr = True
    options: Sequence[str] = ()
    built_in: bool = True


def define(formulas: Mapping[str, str]) -> dict[str, Expr]:
    """Each formula over `null`, `given.<field>`, `given.<field>[axis]` and the formulas before it."""
    known: dict[str, Expr] = {"null": NULL}
    for name, text in formulas.items():
        known[name] = parse(
            text, lambda read: f"${DEVICE}{read}" if read.startswith("given.") else known[read]
        )
    return {name: known[name] for name in formulas}


def bytes_formula(dtype: str) -> str:
    """The size of an element of the type that the formula `dtype` gives."""
    by_size: dict[float, list[str]] = {}
    for name in ELEMENT_BITS:
        by_size.setdefault(element_bytes(name), []).append(name)
    *others, (last, _) = sorted(by_size.items(), key=lambda entry: len(entry[1]))
    return "".join(f"{size} if {dtype} in {names} else " for size, names in others) + str(last)
