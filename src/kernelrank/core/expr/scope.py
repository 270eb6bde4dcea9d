"""What the names in a catalog file's expressions mean."""

from collections.abc import Collection, Mapping
from typing import Any

from kernelrank.core.errors import InputError, brief
from kernelrank.core.expr.expressions import KERNEL, Expr, references, validate
from kernelrank.core.expr.infix import parse
from kernelrank.core.records.catalog import Rule
from kernelrank.core.records.dtypes import ELEMENT_BITS
from kernelrank.core.records.problem import Scalar
from kernelrank.core.toml_table import get, only, suggestion, within


class Scope:
    """A bare name is a definition, a knob or a problem's variable. `kernel.` or `problem.` says which.

    Where it is none of these, or a variable, it may be one of the operation's `shorthands`, such as `flops`.
    """

    def __init__(
        self,
        variables: Collection[str],
        knobs: Collection[str],
        definitions: Mapping[str, Any],
        shorthands: Mapping[str, Expr],
    ) -> None:
        self._variables, self._knobs, self._definitions = variables, knobs, definitions
        self._shorthands = shorthands
        self._parsed: dict[str, Expr] = {}
        self._expanding: list[str] = []
        self._knobs_read: dict[str, list[str]] = {}
        self.formulas: dict[str, str] = {}
        self.constants: dict[str, Scalar] = {}

    def parse(self, text: object) -> Expr:
        if isinstance(text, int):
            validate(text)
            return text
        if not isinstance(text, str):
            raise InputError(f"expected an expression in quotes, not {brief(text)}")
        if text not in self._parsed:
            self._parsed[text] = parse(text, self._resolve)
        return self._parsed[text]

    def knobs_read(self, text: object) -> list[str]:
        if repr(text) not in self._knobs_read:
            self._knobs_read[repr(text)] = sorted(
                n for n in references(self.parse(text)) if n.startswith(KERNEL)
            )
        return self._knobs_read[repr(text)]

    def rules(self, table: Mapping[str, Any]) -> tuple[Rule, ...]:
        """The `rules` of a table: a list of `{require = expression, reason = text}`."""
        rules = []
        for number, entry in enumerate(get(table, "rules", list, []), 1):
            with within(f"rule {number}"):
                only(entry, "require", "reason")
                rules.append(Rule(self.parse(get(entry, "require", str)), get(entry, "reason", str)))
        return tuple(rules)

    def _resolve(self, name: str) -> Expr:
        prefix, _, rest = name.partition(".")
        if prefix == "kernel" and rest in self._knobs:
            return f"${name}"
        if prefix == "problem" and (rest in self._variables or rest in self._shorthands):
            return self._shorthands.get(rest, f"${rest}")
        meanings = sum(name in names for names in (self._definitions, self._knobs, self._variables))
        if meanings > 1:
            raise InputError(f"{name} has two meanings: write kernel.{name} or problem.{name}, or rename one")
        if name in self._shorthands and name not in self._definitions and name not in self._knobs:
            return self._shorthands[name]
        if not meanings and name in ELEMENT_BITS:
            raise InputError(f"unknown name {name}: a type is text, so write '{name}' in quotes")
        if not meanings:
            known = {*self._variables, *self._knobs, *self._definitions, *self._shorthands}
            raise InputError(f"unknown name {name}: {suggestion(name, known)}")
        if name not in self._definitions:
            return f"${KERNEL}{name}" if name in self._knobs else f"${name}"
        if name in self._expanding:
            raise InputError(f"{name} is defined by way of itself")
        self._expanding.append(name)
        try:
            return self.parse(self._definitions[name])
        finally:
            self._expanding.pop()
