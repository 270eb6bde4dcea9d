"""The `[kernels]` of a catalog file, and the steps that launch them, worked out for one instance's knobs."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from kernelrank.core.errors import InputError, brief
from kernelrank.core.expr.expressions import KERNEL, Expr, evaluate, literal, references, substitute
from kernelrank.core.expr.scope import Scope
from kernelrank.core.files import canonical_json, digest
from kernelrank.core.records.dtypes import ELEMENT_BITS, element_bytes
from kernelrank.core.records.plan import ARGUMENT_CODES, POINTER, Argument, Formula, Plan, Step
from kernelrank.core.records.problem import Scalar
from kernelrank.core.toml_table import get, only, suggestion, within

LANGUAGES = ("triton", "c", "hip", "cuda", "object")


@dataclass(frozen=True)
class Source:
    """One thing to compile. `types` has the declared arguments', with `*bf16` for a pointer to bf16."""

    language: str
    path: str
    function: str
    types: tuple[str, ...]
    constants: Mapping[str, Scalar]
    options: Mapping[str, Scalar]

    @cached_property
    def key(self) -> str:
        return digest(vars(self))

    @property
    def buffer_loads(self) -> bool:
        """Whether Triton is promised that every buffer is under 2 GiB."""
        return self.language == "triton" and bool(self.options.get("buffer_loads"))

    @property
    def argument_types(self) -> list[str]:
        return [POINTER if kind.startswith("*") else kind for kind in self.types]


class Binder:
    """Turns expressions into formulas and values for one set of knob values."""

    def __init__(self, scope: Scope, knobs: Mapping[str, Scalar]) -> None:
        self._scope, self.knobs = scope, knobs
        self._literals = {KERNEL + name: literal(value) for name, value in knobs.items()}

    def expr(self, text: object) -> Expr:
        return substitute(self._scope.parse(text), self._literals)

    def _key(self, text: object) -> str:
        """Most expressions depend on few knobs or none, so the instances of a family share the work."""
        return repr([text, *(self._literals[name] for name in self._scope.knobs_read(text))])

    def formula(self, text: object) -> Formula:
        if (key := self._key(text)) not in self._scope.formulas:
            self._scope.formulas[key] = canonical_json(self.expr(text))
        return self._scope.formulas[key]

    def fill(self, template: str, later: Collection[str] = ()) -> str:
        """`template` with each `{knob}` replaced. The names in `later` are left for the build."""

        def value(field: re.Match[str]) -> str:
            if field[1] not in later and field[1] not in self.knobs:
                raise InputError(
                    f"{brief(template)} names no knob {field[1]}: {suggestion(field[1], self.knobs)}"
                )
            return field[0] if field[1] in later else str(self.knobs[field[1]])

        return re.sub(r"\{([^{}]*)\}", value, template)

    def constant(self, text: object) -> Scalar:
        if (key := self._key(text)) not in self._scope.constants:
            self._scope.constants[key] = self._evaluated(text)
        return self._scope.constants[key]

    def _evaluated(self, text: object) -> Scalar:
        expr = self.expr(text)
        if names := references(expr):
            raise InputError(
                f"{brief(text)} is fixed at build time, so it may read knobs but not {min(names)}"
            )
        value = evaluate(expr, {})
        if value is None or isinstance(value, list):
            raise InputError(f"{brief(text)} has no value for the knobs {dict(self.knobs)}")
        return int(value) if isinstance(value, float) and value.is_integer() else value


class Kernels:
    """Collects, in `sources`, everything that the steps it has been asked for need compiled."""

    def __init__(self, document: Mapping[str, Any], folder: Path) -> None:
        self._tables, self._lists = get(document, "kernels", dict), get(document, "arguments", dict, {})
        self._folder = folder
        self._found: set[str] = set()
        self.sources: dict[str, Source] = {}

    def step(self, entry: object, binder: Binder, buffers: Collection[str]) -> Step:
        """A step is a kernel's name, or `{zero = buffer, bytes = expression}`."""
        if not isinstance(entry, str):
            table = only(entry, "zero", "bytes")
            target = Argument(POINTER, "0", _buffer(get(table, "zero", str), buffers))
            return Step("", (target, Argument("u64", binder.formula(get(table, "bytes", str)))))
        if entry not in self._tables:
            raise InputError(f"unknown kernel {brief(entry)}: {suggestion(entry, self._tables)}")
        with within(f"kernel {entry}"):
            table = only(self._tables[entry], *LANGUAGES, "args", "grid", "constants", "options")
            declared = [_argument(text, binder, buffers) for text in self._spread(get(table, "args", list))]
            source = self._source(table, tuple(kind for kind, _ in declared), binder)
            grid = get(table, "grid", list, [1] if source.language == "c" else None)
            if not 1 <= len(grid) <= 3:
                raise InputError("grid must list 1 to 3 expressions")
            self.sources[source.key] = source
            return Step(source.key, tuple(arg for _, arg in declared), tuple(map(binder.formula, grid)))

    def blocks(self, steps: Iterable[object], scope: Scope) -> Expr | None:
        """The size of the grid that reads the most knobs: helper kernels read few. None if no step has a grid."""
        grids = [self._tables[entry].get("grid") for entry in steps if isinstance(entry, str)]
        sizes: list[Expr] = [
            {"*": [*map(scope.parse, grid)]} if grid[1:] else scope.parse(grid[0]) for grid in grids if grid
        ]
        return max(sizes, key=lambda size: sum(n.startswith(KERNEL) for n in references(size)), default=None)

    def _spread(self, args: list[Any]) -> Iterator[Any]:
        """`...name` stands for the list of that name in `[arguments]`."""
        for text in args:
            if isinstance(text, str) and text.startswith("..."):
                with within("[arguments]"):
                    yield from get(self._lists, text[3:], list)
            else:
                yield text

    def _source(self, table: Mapping[str, Any], types: tuple[str, ...], binder: Binder) -> Source:
        languages = [name for name in LANGUAGES if name in table]
        if len(languages) != 1:
            raise InputError(f'give exactly one of {", ".join(LANGUAGES)}, as "file:function"')
        (language,) = languages
        place = get(table, language, str)
        file, _, function = binder.fill(place, ("arch", "suffix") if language == "object" else ()).rpartition(
            ":"
        )
        if not file or not function.isidentifier():
            raise InputError(f'{language} must be "file:function", not {brief(place)}')
        if language != "object" and file not in self._found and not (self._folder / file).is_file():
            raise InputError(f"there is no file {brief(file)} beside the catalog file")
        self._found.add(file)
        constants, options = (
            {name: binder.constant(text) for name, text in get(table, key, dict, {}).items()}
            for key in ("constants", "options")
        )
        if options.get("buffer_loads", 0) not in (0, 1):
            raise InputError(f"option buffer_loads comes to {brief(options['buffer_loads'])}: make it 0 or 1")
        return Source(language, str(self._folder / file), function, types, constants, options)


def pointer_types(plan: Plan, sources: Mapping[str, Source]) -> Iterator[tuple[str, str]]:
    """Each buffer that a kernel of the plan is given, with the element type that its argument states."""
    for step in plan:
        if step.kernel:
            for kind, arg in zip(sources[step.kernel].types, step.args, strict=True):
                if arg.buffer:
                    yield arg.buffer, kind[1:]


def _buffer(name: str, buffers: Collection[str]) -> str:
    if name not in buffers:
        raise InputError(f"unknown buffer {brief(name)}: {suggestion(name, buffers)}")
    return name


def _argument(text: object, binder: Binder, buffers: Collection[str]) -> tuple[str, Argument]:
    """`i32 expression`, `*fp32 buffer` or `*fp32 buffer + elements`. A knob may name the pointer's type."""
    kind, _, rest = str(text).strip().partition(" ")
    with within(f"argument {brief(text)}"):
        if not kind.startswith("*"):
            if kind not in ARGUMENT_CODES or kind == POINTER:
                scalars = ", ".join(list(ARGUMENT_CODES)[1:])
                raise InputError(f"it must start with a type: {scalars}, or a pointer such as *fp32")
            return kind, Argument(kind, binder.formula(rest))
        element = str(binder.knobs.get(kind[1:], kind[1:]))
        if element not in ELEMENT_BITS:
            raise InputError(f"unknown element type {brief(element)}: {suggestion(element, ELEMENT_BITS)}")
        name, _, offset = rest.partition("+")
        bytes_in = binder.formula(f"{element_bytes(element)} * ({offset})") if offset else "0"
        return f"*{element}", Argument(POINTER, bytes_in, _buffer(name.strip(), buffers))
