"""An operation as data: its fields, what follows from them, and what its problems look like."""

import keyword
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

from kernelrank.core.errors import InputError, brief
from kernelrank.core.expr.expressions import KERNEL, Evaluator, Expr, evaluator
from kernelrank.core.expr.infix import parse
from kernelrank.core.records.dtypes import ELEMENT_BITS, spellings_by_bits
from kernelrank.core.records.problem import MAX_EXTENT, MAX_FIELDS, Problem, Scalar
from kernelrank.core.toml_table import only, suggestion, within

# A feature's formula. Of several, the first whose names a catalog has is used.
Formulas = Mapping[str, str | Sequence[str]]

_TYPE_NAMES = {spelling for spellings in spellings_by_bits().values() for spelling in spellings}
# Each kind of field: what a value must be, in words, and the test of it.
_KINDS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "size": ("a whole number of 1 or more", lambda value: type(value) is int and value >= 1),
    "number": ("a number", lambda value: type(value) in (int, float)),
    "flag": ("true or false", lambda value: value in (0, 1)),
    "type": (f"one of {', '.join(ELEMENT_BITS)}", lambda value: value in _TYPE_NAMES),
    "text": ("text", lambda value: isinstance(value, str)),
    "any": ("", lambda value: True),
}
# What a feature may read beside the operation's own names, `kernel.<knob>` and `device.<name>`.
KNOB_ROLES = (
    "tile_m", "tile_n", "tile_k", "split_k", "warps", "warps_m", "warps_n", "threads", "threads_m",
    "threads_n", "stages", "shared_bytes", "registers",
)  # fmt: skip


@dataclass(frozen=True)
class Operation:
    """What kernelrank needs to know of an operation to generate its shapes, report on it and predict its TFLOPS.

    Expressions are text in the expression language. They are parsed, and never executed.

    `fields` gives each field's kind: `size`, `number`, `flag`, `type`, `text` or `any`. A list of names gives
    each the kind `any`, which a problem may leave out.
    `derived` names values that follow from the fields, in order. `flops` and `bytes` give the roofline, and
    `memory` is the size of the tensors where that is more than `bytes`. A `type` field `x` brings `x_bytes`,
    and `dtype` brings `element_bytes`.
    `features` are further inputs to the ranker, which may also read knobs. `regimes` are the conditions that
    reports break regret down by.
    `vary` says which fields generated shapes may change: `[least, most]`, or a table of `min`, `max`,
    `multiple` and `often` (an earlier field that it often equals), or of `values`.
    `layers` are real problems, which may leave out the fields that vary. `require` lists the conditions that a
    generated problem must meet.
    """

    name: str
    fields: Mapping[str, str] | Sequence[str] = ()
    derived: Mapping[str, str] = field(default_factory=dict)
    features: Formulas = field(default_factory=dict)
    regimes: Mapping[str, str] = field(default_factory=dict)
    vary: Mapping[str, Any] = field(default_factory=dict)
    layers: Sequence[Mapping[str, Scalar]] = ()
    require: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise InputError(f"an operation's name must be text, not {brief(self.name)}", "name")
        for part in fields(self)[1:]:
            try:
                with within(f"{part.name} of {self.name}"):
                    value = getattr(self, f"_checked_{part.name}")(getattr(self, part.name))
            except InputError as error:
                raise InputError(str(error), part.name) from None
            object.__setattr__(self, part.name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(
            getattr(self, part.name) for part in fields(self)
        )  # evaluators do not pickle

    @property
    def kinds(self) -> Mapping[str, str]:
        assert isinstance(self.fields, Mapping)
        return self.fields

    @cached_property
    def only_names(self) -> bool:
        """Whether it says no more than a catalog file's `variables` do."""
        return self == Operation(self.name, list(self.fields))

    @cached_property
    def expressions(self) -> dict[str, Expr]:
        """Each derived value over the fields alone, which is how rules, kernel arguments and features read it."""
        known = {
            "element_bytes" if name == "dtype" else f"{name}_bytes": _bytes_of(name)
            for name, kind in self.kinds.items()
            if kind == "type"
        }
        known = {name: expr for name, expr in known.items() if name not in self.kinds}
        for name, text in self.derived.items():
            with within(name):
                known[name] = self._parse(text, known)
        return known

    def expression(self, text: object) -> Expr:
        return self._parse(text, self.expressions)

    def _parse(self, text: object, derived: Mapping[str, Expr], others: Sequence[str] = ()) -> Expr:
        def resolve(name: str) -> Expr:
            if name in derived:
                return derived[name]
            if name in self.kinds or name in others or (others and name.startswith((KERNEL, "device."))):
                return f"${name}"
            fix = suggestion(name, [*self.kinds, *derived, *others])
            raise InputError(f"unknown name {name}: {fix}" + f"; a knob is kernel.{name}" * bool(others))

        if isinstance(text, bool) or not isinstance(text, str | int | float):
            raise InputError(f"expected an expression in quotes, not {brief(text)}")
        return parse(str(text), resolve)

    @cached_property
    def _evaluators(self) -> dict[str, Evaluator]:
        return {name: evaluator(expr) for name, expr in self.expressions.items()}

    def _variables(self, values: Mapping[str, Any]) -> dict[str, Scalar]:
        derived: dict[str, Any] = {name: compute(values) for name, compute in self._evaluators.items()}
        return {name: value for name, value in derived.items() if value is not None} | dict(values)

    def bind(self, problem: Problem) -> Problem:
        """The same problem, with the derived values among its variables."""
        return replace(problem, derive=self._variables) if self.expressions else problem

    def objection(self, values: Mapping[str, Any], partial: bool = False) -> str | None:
        """Why these are not the fields of one of its problems. With `partial`, some may be left out."""
        for name, kind in self.kinds.items():
            wanted, accepts = _KINDS[kind]
            if name not in values:
                if kind != "any" and not partial:
                    return f"it has no {name}"
            elif not accepts(values[name]):
                return f"{name} must be {wanted}, not {brief(values[name])}"
        return None

    def to_json(self) -> dict[str, Any]:
        """Tables whose order matters become lists of pairs, since stored JSON has its keys sorted."""
        parts = {part.name: getattr(self, part.name) for part in fields(self)}
        return {name: [*map(list, v.items())] if isinstance(v, dict) else v for name, v in parts.items() if v}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Operation":
        plain = ("name", "layers", "require")
        parts: dict[str, Any] = {name: v if name in plain else dict(v) for name, v in stored.items()}
        return cls(**parts)

    @classmethod
    def from_table(cls, name: str, table: object) -> "Operation":
        """From the `[operation]` of a user's file."""
        return cls(name, **only(table, *(part.name for part in fields(cls)[1:])))

    def _checked_fields(self, stated: object) -> dict[str, str]:
        kinds = _table(dict.fromkeys(map(str, stated), "any") if isinstance(stated, list | tuple) else stated)
        if len(kinds) > MAX_FIELDS:
            raise InputError(f"an operation may have up to {MAX_FIELDS} fields, not {len(kinds)}")
        for name, kind in kinds.items():
            if not isinstance(kind, str) or kind not in _KINDS:
                raise InputError(f"{brief(kind)} is not a kind of field: {suggestion(str(kind), _KINDS)}")
            if kind != "any":
                _check_name(name)
        return {name: kind for name, kind in kinds.items() if name != "op"}

    def _checked_derived(self, stated: object) -> dict[str, str]:
        texts = _table(stated)
        for name in texts:
            _check_name(name)
            if name in self.kinds:
                raise InputError(f"{name} is a field already: rename one of them")
        self.expressions  # noqa: B018 (parsing them is the check)
        return {name: str(text) for name, text in texts.items()}

    def _checked_features(self, stated: object) -> dict[str, list[str]]:
        checked: dict[str, list[str]] = {}
        for name, choices in _table(stated).items():
            _check_name(name)
            if name in self.kinds or name in self.expressions:
                raise InputError(f"{name} is a field or a derived value already: rename one of them")
            texts = choices if isinstance(choices, list | tuple) else [choices]
            with within(name):
                for text in texts:
                    self._parse(text, self.expressions, [*KNOB_ROLES, *checked])
            checked[name] = list(map(str, texts))
        return checked

    def _checked_regimes(self, stated: object) -> dict[str, str]:
        texts = _table(stated)
        for name, text in texts.items():
            with within(name):
                self.expression(text)
        return {name: str(text) for name, text in texts.items()}

    def _checked_vary(self, stated: object) -> dict[str, dict[str, Any]]:
        checked: dict[str, dict[str, Any]] = {}
        for name, entry in _table(stated).items():
            if name not in self.kinds:
                raise InputError(f"unknown field {brief(name)}: {suggestion(name, self.kinds)}")
            if isinstance(entry, list | tuple):
                if len(entry) != 2:
                    raise InputError(f"{name}: give [least, most], or list its choices as {{values = [...]}}")
                entry = {"min": entry[0], "max": entry[1]}
            with within(name):
                is_choice = isinstance(entry, dict) and "values" in entry
                checked[name] = self._choice(name, entry) if is_choice else self._range(name, entry, checked)
        return checked

    def _choice(self, name: str, entry: object) -> dict[str, Any]:
        values = only(entry, "values")["values"]
        if not isinstance(values, list | tuple) or not values:
            raise InputError(f"values must list at least one, not {brief(values)}")
        return {"values": [self._layer({name: value})[name] for value in values]}

    def _range(self, name: str, entry: object, earlier: Mapping[str, Any]) -> dict[str, Any]:
        table = {"min": 1, "multiple": 1} | only(entry, "min", "max", "multiple", "often")
        low, high, step = (table.get(key) for key in ("min", "max", "multiple"))
        if self.kinds[name] in ("flag", "type", "text"):
            raise InputError(f"a {self.kinds[name]} has no range: list its choices as {{values = [...]}}")
        if not (type(low) is type(high) is type(step) is int):
            raise InputError("min, max and multiple must be whole numbers")
        if not (low >= 1 <= step and low <= high // step * step <= MAX_EXTENT):
            raise InputError(f"no multiple of {step} from 1 to {MAX_EXTENT} lies between {low} and {high}")
        if "often" in table and not (isinstance(table["often"], str) and table["often"] in earlier):
            raise InputError(f"often must name a field that varies before it, not {brief(table['often'])}")
        return table

    def _layer(self, stated: object) -> dict[str, Scalar]:
        layer = only(stated, *self.kinds)
        if not all(isinstance(value, int | float | str) for value in layer.values()):
            raise InputError(f"a value must be a number, text or a boolean: {brief(stated)}")
        if objection := self.objection(layer, partial=True):
            raise InputError(objection)
        return dict(layer)

    def _checked_layers(self, stated: object) -> list[dict[str, Scalar]]:
        return [self._layer(layer) for layer in _list(stated)]

    def _checked_require(self, stated: object) -> list[str]:
        texts = _list([stated] if isinstance(stated, str) else stated)
        for text in texts:
            self.expression(text)
        return list(map(str, texts))


def _table(stated: object) -> dict[str, Any]:
    if not isinstance(stated, Mapping) or not all(isinstance(name, str) for name in stated):
        raise InputError(f"expected a table of names, not {brief(stated)}")
    return dict(stated)


def _list(stated: object) -> list[Any]:
    if not isinstance(stated, list | tuple):
        raise InputError(f"expected a list, not {brief(stated)}")
    return list(stated)


def _check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z_]\w*", name) or keyword.iskeyword(name) or name in ("true", "false", "op"):
        raise InputError(f"{brief(name)} cannot be written in an expression: use a plain word")


def _bytes_of(name: str) -> Expr:
    cases: list[Expr] = []
    for bits, spellings in spellings_by_bits().items():
        cases += [{"in": [f"${name}", spellings]}, bits // 8 or {"/": [bits, 8]}]
    return {"if": cases}
