"""Named expressions that build on one another, expanded into hipDNN's form, which has no names."""

from collections.abc import Iterable, Mapping

from kernelrank.core.expr.expressions import Expr
from kernelrank.core.expr.infix import parse
from kernelrank.core.records.operation import Formulas


class _Unavailable(Exception):
    pass


class Definitions:
    """A definition that reads a name which is not available is passed over, and so are those built on it.

    One list of formulas then serves every catalog: each gets the features that its knobs allow.
    """

    def __init__(self, variables: Iterable[str], known: Mapping[str, Expr] | None = None) -> None:
        self.known: dict[str, Expr] = {name: f"${name}" for name in variables} | dict(known or {})

    def _resolve(self, name: str) -> Expr:
        if name not in self.known:
            raise _Unavailable
        return self.known[name]

    def define(self, formulas: Formulas) -> dict[str, Expr]:
        """Add each formula that can be computed, and return those. Of several, the first that can counts."""
        added = {}
        for name, choices in formulas.items():
            for text in (choices,) if isinstance(choices, str) else choices:
                try:
                    added[name] = self.known[name] = parse(text, self._resolve)
                except _Unavailable:
                    continue
                break
        return added


def guarded(expr: Expr) -> Expr:
    """hipDNN discards a whole ranking if one feature is null, so null becomes -1."""
    return {"value_or_default": [expr, -1]}


def node_count(expr: Expr) -> int:
    """JSON nodes, as hipDNN counts them against its limit."""
    children = expr.values() if isinstance(expr, dict) else expr if isinstance(expr, list) else ()
    return 1 + sum(map(node_count, children))
