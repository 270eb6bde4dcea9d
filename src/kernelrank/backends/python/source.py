"""A digest of a function and of all that it calls, which changes with an edit and not with a comment or a move."""

import ast
import dataclasses
import dis
import enum
import functools
import importlib
import sys
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from inspect import ismemberdescriptor
from numbers import Number
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

from kernelrank.core.files import digest

# Their version stands for their code.
_FRAMEWORKS = {"kernelrank", "numpy", "scipy", "torch", "triton"}
_MUTATORS = {
    "add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop", "popitem", "remove",
    "setdefault", "update",
}  # fmt: skip
_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"}
_ATTRIBUTES = {"LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"}
_STORES_INSIDE = {"STORE_SUBSCR", "DELETE_SUBSCR", "STORE_ATTR"}
_CONSTRUCTORS = {"__init__", "__post_init__"}
_CONSTANTS = Number | str | bytes | range | slice | None
_DESCRIPTORS = (classmethod, property, functools.cached_property)
_MISSING = object()


def source_digest(*functions: object) -> str:
    """It covers the functions, Triton kernels, classes and constants that they reach by name, in any module.

    A variable that this code itself changes, such as a counter or a cache, is left out. An array counts by its
    type and shape. Python functions count by their bytecode, so another Python release may give another digest.
    """
    state: set[object] = set()
    _Walk(state).describe(functions)  # finds the state, which one function may read before another changes it
    return digest(_Walk(state).describe(functions))


def _library(module: object) -> str | None:
    """The name and version of a library that is not looked into."""
    top = str(module).partition(".")[0]
    if top in _FRAMEWORKS:
        return f"{top} {getattr(sys.modules.get(top), '__version__', '')}"
    if top in sys.stdlib_module_names and top != "__main__":
        path = getattr(sys.modules.get(top), "__file__", None)  # a user's file may have such a name too
        return top if path is None or path.startswith((sys.base_prefix, sys.base_exec_prefix)) else None
    return None


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _start(instruction: dis.Instruction) -> object:
    return instruction.positions and (instruction.positions.lineno, instruction.positions.col_offset)


def _kernel_text(source: str) -> str:
    (function,) = ast.parse(textwrap.dedent(source)).body
    assert isinstance(function, ast.FunctionDef)
    function.body = function.body[ast.get_docstring(function) is not None :] or [ast.Pass()]
    return ast.unparse(function)


class _Walk:
    def __init__(self, state: set[object]) -> None:
        self._state = state
        self._seen: dict[int, tuple[int, object]] = {}  # it holds each object, so that no id is used again

    def describe(self, value: Any) -> object:
        if isinstance(value, enum.Enum):
            return [value.name, self.describe(value.value)]
        if isinstance(value, _CONSTANTS):
            return repr(value)
        if isinstance(value, tuple):
            return [self.describe(item) for item in value]
        if id(value) in self._state:
            return ["state", self.describe(type(value))]
        if id(value) in self._seen:
            return self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value
        return self._object(value)

    def _object(self, value: Any) -> object:
        if isinstance(value, list):
            return [self.describe(item) for item in value]
        if isinstance(value, set | frozenset):  # their order differs from one process to the next
            return sorted(repr(_Walk(self._state).describe(item)) for item in value)
        if isinstance(value, dict | MappingProxyType):
            return [self.describe(item) for item in list(value.items())]
        if isinstance(value, ModuleType):
            return _library(value.__name__) or self._module(value)
        if isinstance(value, functools.partial):
            return self.describe((value.func, value.args, value.keywords))
        if isinstance(value, MethodType):
            return self.describe((value.__func__, value.__self__))
        if isinstance(value, staticmethod | classmethod):
            return self.describe(value.__func__)
        if isinstance(value, property):
            return self.describe(value.fget)
        if isinstance(value, functools.cached_property):
            return self.describe(value.func)
        if isinstance(value, FunctionType):
            if library := _library(value.__globals__.get("__name__")):
                inner = vars(value).get("__wrapped__"), vars(value).get("registry")  # singledispatch has both
                return [library, value.__qualname__, self.describe(inner)]
            return [self._code(value.__code__), self._references(value)]
        if isinstance(value, type):
            if library := _library(value.__module__):
                return [library, value.__qualname__]
            members = {n: v for n, v in vars(value).items() if (id(value), n) not in self._state}
            return [self.describe(value.__bases__), self._members(members)]
        return self._instance(value)

    def _module(self, module: ModuleType) -> object:
        """Any of its own functions may be reached, as through `getattr`."""
        own = (v for v in list(vars(module).values()) if callable(v))
        return self.describe(tuple(v for v in own if getattr(v, "__module__", None) == module.__name__))

    def _members(self, members: Mapping[str, object]) -> object:
        """A private one may be a cache, so it counts only if it is code, or a constant that no method assigns."""

        def counts(name: str, value: object) -> bool:
            if not name.startswith("_") or callable(value) or isinstance(value, _DESCRIPTORS):
                return True
            constant = isinstance(value, _CONSTANTS | tuple | enum.Enum)
            return constant and not name.endswith("__") and name not in self._state

        return self.describe({name: value for name, value in members.items() if counts(name, value)})

    def _instance(self, value: Any) -> object:
        own = getattr(value, "__dict__", {})
        kind = type(value)
        if any(base.__module__.startswith("triton.") for base in kind.__mro__):
            return self._triton(value, own)
        for name in ("__wrapped__", "pyfunc"):  # the second is np.vectorize's
            if name in own:
                return self.describe(own[name])
        if library := _library(kind.__module__):
            if kind.__module__.startswith(("numpy", "torch")) and not callable(value):
                if hasattr(value, "shape") and hasattr(value, "dtype") and value.shape:
                    return [str(value.dtype), list(value.shape)]
                if "dtype" in kind.__name__.lower() or hasattr(value, "item"):
                    return str(value)
            if kind.__name__ not in ("SimpleNamespace", "Namespace"):
                return [library, kind.__qualname__, str(getattr(value, "__name__", ""))]
        if dataclasses.is_dataclass(value):
            own = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        elif not own:
            slots = (n for base in kind.__mro__ for n, v in vars(base).items() if ismemberdescriptor(v))
            own = {name: getattr(value, name, None) for name in slots}
        return [self.describe(kind), self._members(own)]

    def _triton(self, value: Any, own: Mapping[str, Any]) -> object:
        """A kernel, an autotuner or heuristics around one, a config, a constexpr or a type."""
        function = own.get("fn")
        if isinstance(function, FunctionType):
            if library := _library(function.__module__):
                return [library, function.__qualname__]
            names = ("do_not_specialize", "do_not_specialize_on_alignment", "noinline", "debug", "kwargs")
            text = _kernel_text(value.src) if hasattr(value, "src") else self._code(function.__code__)
            return [text, self.describe(tuple(own.get(name) for name in names)), self._references(function)]
        if function is not None:
            return self.describe(tuple(own.get(name) for name in ("fn", "values", "configs", "keys")))
        return [type(value).__name__, self.describe(dict(own))]

    def _code(self, code: CodeType) -> object:
        """Constants count where they are loaded, which leaves out a docstring."""
        steps = []
        for step in dis.get_instructions(code):
            if step.opname in ("NOP", "EXTENDED_ARG"):
                continue
            argument: object = step.arg
            if step.opcode in dis.hasconst and step.arg is not None:
                constant = code.co_consts[step.arg]
                argument = (
                    self._code(constant) if isinstance(constant, CodeType) else self._constant(constant)
                )
            elif isinstance(step.argval, str):
                argument = step.argval
            steps.append([step.opname, argument])
        return steps

    def _constant(self, constant: object) -> str:
        return repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant)

    def _references(self, function: FunctionType) -> object:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        found = [self.describe((function.__defaults__, function.__kwdefaults__))]
        for code in _codes(function.__code__):
            steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
            stored_into = {_start(step) for step in steps if step.opname in _STORES_INSIDE}
            if code.co_name not in _CONSTRUCTORS:
                self._state.update(step.argval for step in steps if step.opname == "STORE_ATTR")
            for number, step in enumerate(steps):
                name, free = step.argval, step.opname.endswith("DEREF")
                if step.opname == "IMPORT_NAME":
                    found.append(self._imported(function, name, steps[number - 2].argval, code.co_names))
                if step.opname not in (*_LOADS, "STORE_GLOBAL", "STORE_DEREF") or (
                    free and name not in cells
                ):
                    continue
                variable = id(cells[name] if free else function.__globals__), name
                if step.opname.startswith("STORE"):
                    self._state.add(variable)
                if variable in self._state:
                    continue
                value = _MISSING
                with suppress(ValueError):  # an empty cell
                    value = cells[name].cell_contents if free else function.__globals__.get(name, _MISSING)
                value, method = _attribute(value, steps[number + 1 : number + 9])
                mutated = method in _MUTATORS and isinstance(value, list | dict | set)
                if not isinstance(value, ModuleType) and (mutated or _start(step) in stored_into):
                    # Of a function or a class, only that attribute is state: its code still counts.
                    code_too = isinstance(value, FunctionType | type) or hasattr(value, "__wrapped__")
                    self._state.add((id(value), method) if code_too else id(value))
                if value is not _MISSING:
                    found.append(self.describe(value))
        return found

    def _imported(self, function: FunctionType, name: str, level: object, used: tuple[str, ...]) -> object:
        """What the function uses of a module that it imports itself."""
        dots = "." * level if isinstance(level, int) else ""
        if not dots and name.partition(".")[0] in {*_FRAMEWORKS, *sys.stdlib_module_names}:
            return name
        try:
            module = importlib.import_module(dots + name, function.__globals__.get("__package__"))
        except ImportError:
            return name
        return self.describe(tuple(vars(module).get(member) for member in used))


def _attribute(value: object, following: list[dis.Instruction]) -> tuple[object, str]:
    """What `module.member.member` names, and the attribute that is read from that, if any."""
    for step in following:
        if step.opname == "COPY":  # as in `counter.calls += 1`
            value = _MISSING if isinstance(value, ModuleType) else value
            continue
        if step.opname not in _ATTRIBUTES:
            break
        if not isinstance(value, ModuleType) or _library(value.__name__):
            return value, step.argval
        if step.opname == "STORE_ATTR":
            return _MISSING, ""
        value = getattr(value, step.argval, _MISSING)
    return value, ""
