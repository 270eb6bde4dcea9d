"""`PythonCatalog`: a kernel as its owner calls it, with the configs to choose among."""

import importlib.metadata
import inspect
import math
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from numbers import Real
from pathlib import Path
from traceback import extract_tb
from typing import Any

from kernelrank.backends.python.comparison import Tolerance
from kernelrank.backends.python.configs import Config, check_config, knobs, label, settings
from kernelrank.backends.python.source import source_digest
from kernelrank.core.errors import InputError, brief
from kernelrank.core.expr.expressions import KERNEL, Expr
from kernelrank.core.expr.infix import parse
from kernelrank.core.files import digest
from kernelrank.core.records.catalog import Catalog, Instance, Rule
from kernelrank.core.records.operation import Operation
from kernelrank.core.records.problem import Problem
from kernelrank.core.toml_table import suggestion
from kernelrank.ops import lookup

Function = Callable[..., Any]

_PACKAGE = str(Path(__file__).parents[2]) + os.sep
_COMPARISON = "python-elementwise-1"  # raise it with any change that could alter a verdict


class PythonCatalog:
    """Each of `configs`, a dictionary or a `triton.Config`, is one instance. Its keys are its knobs.

    inputs(problem) gives a tuple of arguments.
    run(*arguments, **config) gives an array or a tensor, or a nest of them, or writes into its arguments.
    reference(*arguments) does the same, correctly.
    serves is a list of rules, such as `["columns % chunk == 0"]`, or a function `serves(problem, **config)`.
    prepare(problem, **config) is not timed, and gives further keywords for `run`, such as a table.
    `run` and `reference` are also given the problem if they have a keyword-only parameter `problem`.

    `outputs` names the arguments into which `run` writes what `reference` returns, and `restore` those that it may
    overwrite. `tolerance` is `(relative, absolute)`, the second in units of the output's root mean square.
    `synchronises` says whether `run` waits for the GPU, which is otherwise found by trying it. `version` stands
    for code that is not Python: changing it makes every timing stale.
    """

    def __init__(
        self,
        op: str | Operation,
        configs: Iterable[Config],
        inputs: Function,
        run: Function,
        reference: Function,
        *,
        serves: Function | str | Sequence[str] | None = None,
        prepare: Function | None = None,
        outputs: Sequence[str | int] = (),
        restore: Sequence[str | int] = (),
        tolerance: float | tuple[float, float] | None = None,
        synchronises: bool | None = None,
        deterministic: bool = True,
        version: str = "",
        name: str | None = None,
    ) -> None:
        if not isinstance(op, str | Operation) or not op:
            raise InputError(f"op must be a name or a kr.Operation, not {brief(op)}", "op")
        functions = {"inputs": inputs, "run": run, "reference": reference, "prepare": prepare or dict}
        for parameter, function in functions.items():
            if not callable(function):
                raise InputError(f"{parameter} must be a function, not {brief(function)}", parameter)
        self.op = op if isinstance(op, str) else op.name
        self.operation = None if isinstance(op, str) else op
        self.name, self.version = name or self.op, str(version)
        self.inputs, self.run, self.reference, self.prepare = inputs, run, reference, prepare
        self.configs = _by_label(configs)
        self.parameters = _parameters(run, {name for c in self.configs.values() for name in settings(c)})
        self._run_takes_problem = _takes_problem(run)
        self.outputs, self.restore = self._positions("outputs", outputs), self._positions("restore", restore)
        self.tolerance, self.synchronises = _tolerance(tolerance), synchronises
        self.deterministic = bool(deterministic)
        self.serves = serves if callable(serves) else None
        self._rules = () if serves is None or callable(serves) else self._parse_rules(serves)

    def __repr__(self) -> str:
        return f"PythonCatalog({self.op!r}, {len(self.configs)} configs)"

    def _positions(self, parameter: str, given: Sequence[str | int]) -> tuple[int, ...]:
        found = []
        for item in [given] if isinstance(given, str | int) else given:
            if item not in self.parameters and not (type(item) is int and item >= 0):
                fix = suggestion(str(item), self.parameters) if self.parameters else "give its position"
                raise InputError(f"{parameter}: run has no argument {brief(item)}: {fix}", parameter)
            found.append(item if isinstance(item, int) else self.parameters.index(item))
        return tuple(found)

    def _parse_rules(self, texts: str | Sequence[str]) -> tuple[Rule, ...]:
        own = {name for config in self.configs.values() for name in settings(config)}
        shorthands = lookup.shorthands(self.op, self.operation)

        def resolve(name: str) -> Expr:
            if name.removeprefix(KERNEL) in own:
                return f"${KERNEL}{name.removeprefix(KERNEL)}"
            name = name.removeprefix("problem.")
            return shorthands.get(name, f"${name}")

        listed = list(texts) if isinstance(texts, list | tuple) else [texts]
        if not all(isinstance(text, str) for text in listed):
            raise InputError(f"serves must be a function or rules in quotes, not {brief(texts)}", "serves")
        return tuple(Rule(parse(text, resolve), f"it needs {text}") for text in map(str, listed))

    def describe(self) -> Catalog:
        """The instances, with digests of the code as it is now. The first config has the highest priority."""
        shared = source_digest(self.run, self.prepare, self.serves), self.version
        instances = tuple(
            Instance(
                name,
                knobs(config),
                self._rules,
                deterministic=self.deterministic,
                priority=-place,
                digest=digest([shared, source_digest(sorted(settings(config).items()), _hook(config))]),
            )
            for place, (name, config) in enumerate(self.configs.items())
        )
        return Catalog(self.name, self.op, instances, checked=self.serves is None, operation=self.operation)

    def check_digest(self) -> str:
        stated = [self.tolerance, self.outputs, self.restore]
        return digest([_COMPARISON, source_digest(self.inputs, self.reference), *stated])

    def serving(self, problem: Problem) -> list[str]:
        """The labels that the `serves` function accepts. The rules are for `describe().serves`."""
        if self.serves is None:
            return list(self.configs)
        try:
            return [x for x, c in self.configs.items() if self.serves(problem.to_json(), **settings(c))]
        except Exception as error:
            raise InputError(f"serves(problem, **config) raised {error_text(error)}, on {problem}") from error

    def bind(self, instance: str, problem: Problem) -> Function:
        """`run` with this instance's config, and with what `prepare` adds to it."""
        config = self.configs[instance]
        keywords = dict(settings(config))
        if self.prepare:
            keywords |= self.prepare(problem.to_json(), **keywords) or {}
        if self._run_takes_problem:
            keywords.setdefault("problem", problem.to_json())
        if (hook := _hook(config)) is None:
            return partial(self.run, **keywords)

        def hooked(*arguments: Any) -> Any:
            hook(dict(zip(self.parameters, arguments, strict=False)) | keywords)
            return self.run(*arguments, **keywords)

        return hooked

    def bind_reference(self, problem: Problem) -> Function:
        return (
            partial(self.reference, problem=problem.to_json())
            if _takes_problem(self.reference)
            else self.reference
        )


def _takes_problem(function: Function) -> bool:
    with suppress(TypeError, ValueError, KeyError):
        return inspect.signature(function).parameters["problem"].kind == inspect.Parameter.KEYWORD_ONLY
    return False


def _hook(config: Config) -> Function | None:
    return getattr(config, "pre_hook", None)


def _by_label(configs: Iterable[Config]) -> dict[str, Config]:
    if not isinstance(configs, Iterable) or isinstance(configs, Mapping | str):
        raise InputError(f"configs must be a list of dictionaries, not {brief(configs)}", "configs")
    found = {}
    for config in configs:
        check_config(config)
        if (name := label(config)) in found:
            raise InputError(f"two configs are {name}: remove one", "configs")
        found[name] = dict(config) if isinstance(config, Mapping) else config
    if not found:
        raise InputError("configs is empty: give at least one, which may be {}", "configs")
    return found


def _parameters(run: Function, keys: set[str]) -> tuple[str, ...]:
    """The names of the arguments that come before the config."""
    names = []
    with suppress(TypeError, ValueError):  # a built-in function may have no signature
        for name, parameter in inspect.signature(run).parameters.items():
            if name in keys or parameter.kind > parameter.POSITIONAL_OR_KEYWORD:
                break
            names.append(name)
    return tuple(names)


def _tolerance(given: object) -> Tolerance | None:
    if given is None:
        return None
    pair: Any = given if isinstance(given, tuple | list) else (given, given)
    if len(pair) != 2 or not all(isinstance(x, Real) and 0 <= float(x) < math.inf for x in pair):
        raise InputError(
            f"tolerance must be a number or (relative, absolute), not {brief(given)}", "tolerance"
        )
    return Tolerance(*map(float, pair))


def error_text(error: BaseException) -> str:
    """An exception of the user's code on one line, with its place."""
    while (
        "CompilationError" in type(error).__name__ and error.__cause__
    ):  # Triton's has the source as its text
        error = error.__cause__
    text = getattr(error, "error_message", None) or str(error)
    line = " ".join(str(text).split())[:300]
    frames = extract_tb(error.__traceback__)
    own = [f for f in frames if "-packages/" not in f.filename and not f.filename.startswith(_PACKAGE)]
    place = f" ({Path(own[-1].filename).name}:{own[-1].lineno})" if own else ""
    return f"{type(error).__name__}{': ' * bool(line)}{line}{place}"


def toolchain() -> str:
    """What is installed counts, whether or not this process has imported it."""
    found = [f"python {sys.version_info.major}.{sys.version_info.minor}"]
    for package in ("numpy", "torch", "triton", "triton-rocm", "pytorch-triton-rocm"):
        with suppress(importlib.metadata.PackageNotFoundError):
            found.append(f"{package} {importlib.metadata.version(package)}")
    return ", ".join(found + ["interpreted"] * (os.environ.get("TRITON_INTERPRET") == "1"))
