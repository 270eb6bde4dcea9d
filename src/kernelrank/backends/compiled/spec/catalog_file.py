"""The catalog file: TOML that describes instances as spaces of knobs, with their rules and launch plans."""

import itertools
import json
import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from kernelrank.backends.compiled.builtin import builtin_path
from kernelrank.backends.compiled.spec import buffer_limit
from kernelrank.backends.compiled.spec.catalog_kernels import Binder, Kernels, Source, pointer_types
from kernelrank.backends.compiled.spec.exclusions import parse_exclusions, read_exclusions
from kernelrank.backends.compiled.spec.tensor_types import expected_types
from kernelrank.backends.compiled.targets import ARCHES, find_target
from kernelrank.core.errors import InputError, brief
from kernelrank.core.expr.expressions import Expr
from kernelrank.core.expr.scope import Scope
from kernelrank.core.files import check_format
from kernelrank.core.records.catalog import Catalog, Instance, Rule
from kernelrank.core.records.dtypes import PACKED
from kernelrank.core.records.operation import Operation
from kernelrank.core.records.plan import EXPECTED, WORKSPACE, Plan, Tensor, expected_buffers
from kernelrank.core.records.problem import Scalar
from kernelrank.core.toml_table import get, only, read_toml, suggestion, within
from kernelrank.ops import lookup

FORMAT = "kernelrank-catalog"
VERSION = 1
MAX_COMBINATIONS = 1_000_000

_KEYS = (
    "format", "version", "name", "op", "variables", "roles", "define", "tensors", "rules", "kernels",
    "arguments", "families", "references", "tolerance", "exclude", "defaults", "operation",
)  # fmt: skip
_FAMILY_KEYS = (
    "label", "knobs", "where", "rules", "steps", "workspace", "deterministic", "priority", "archs", "variants",
)  # fmt: skip
_VARIANT_KEYS = ("suffix", "knobs", "where", "archs")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CatalogFile:
    """Steps name their kernels by keys of `sources`. `excluded` gives the reason for each label left out.

    `archs` has the patterns of the labels that exist for some architectures only.
    """

    catalog: Catalog
    references: Catalog | None
    tensors: Mapping[str, Tensor]
    plans: Mapping[str, Plan]
    sources: Mapping[str, Source]
    tolerance: Mapping[str, float]
    excluded: Mapping[str, str]
    archs: Mapping[str, list[str]]

    def for_arch(self, arch: str) -> "CatalogFile":
        """Without the families for other architectures, and with the 2 GiB rules on AMD GPUs only."""
        arch = find_target(arch).arch if arch == "cpu" else arch
        others = {label for label, patterns in self.archs.items() if not _matches(arch, patterns)}

        def narrowed(catalog: Catalog) -> Catalog:
            kept = [instance for instance in catalog.instances if instance.label not in others]
            if not kept:
                raise InputError(
                    f"catalog {self.catalog.name} has {'nothing' if catalog is self.catalog else 'no reference'} "
                    f"for {arch}: add it to archs, or choose another architecture"
                )
            if not arch.startswith("gfx"):
                kept = [
                    replace(i, rules=tuple(rule for rule in i.rules if rule.reason != buffer_limit.REASON))
                    for i in kept
                ]
            return replace(catalog, instances=tuple(kept))

        plans = {label: plan for label, plan in self.plans.items() if label not in others}
        catalog = narrowed(self.catalog)
        roles = {role: knob for role, knob in catalog.roles.items() if knob in catalog.knob_names}
        return replace(
            self,
            catalog=replace(catalog, roles=roles),
            references=self.references and narrowed(self.references),
            plans=plans,
            sources=_sources_of(plans, self.sources),
            excluded={label: reason for label, reason in self.excluded.items() if label not in others},
        )


def _matches(arch: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(arch, pattern) for pattern in patterns)


def _sources_of(plans: Mapping[str, Plan], sources: Mapping[str, Source]) -> dict[str, Source]:
    return {step.kernel: sources[step.kernel] for plan in plans.values() for step in plan if step.kernel}


def read_catalog_file(path: Path, exclude: Mapping[str, str] | None = None) -> CatalogFile:
    """The families of every architecture. `exclude` gives further labels to leave out, with their reasons."""
    document = read_toml(path)
    if "format" not in document:
        raise InputError(f'{path} must start with the lines format = "{FORMAT}" and version = {VERSION}')
    check_format(document, FORMAT, VERSION, path)
    with within(path):
        return _Reader(only(document, *_KEYS), path, exclude or {}).read()


def _operation(name: str, document: Mapping[str, Any]) -> Operation | None:
    listed = list(map(str, get(document, "variables", list, [])))
    if "operation" not in document:
        return Operation(name, listed) if listed else None
    if listed:
        raise InputError("[operation] names the fields: move the variables there, as its `fields`")
    with within("operation"):
        return lookup.declare(name, document["operation"])


class _Reader:
    def __init__(self, document: dict[str, Any], path: Path, exclude: Mapping[str, str]) -> None:
        self._document, self._folder, self._more_excluded = document, path.resolve().parent, exclude
        self._name, self._op = get(document, "name", str, path.stem), get(document, "op", str)
        self._operation = _operation(self._op, document)
        self._variables = lookup.standard_variables(self._op) | {
            *(self._operation.fields if self._operation else ())
        }
        self._shorthands = lookup.shorthands(self._op, self._operation)
        self._kernels = Kernels(document, self._folder)
        tensors = get(document, "tensors", dict, {} if lookup.standard_tensors(self._op) else None)
        self.tensors = dict(map(self._tensor, tensors.items()))
        self._plans: dict[str, Plan] = {}
        self._archs: dict[str, list[str]] = {}

    def read(self) -> CatalogFile:
        instances = self._families(
            "families", [*(self.tensors or lookup.standard_tensors(self._op)), WORKSPACE]
        )
        inputs = [name for name, tensor in self.tensors.items() if not tensor.output]
        taken = [n for n, t in self.tensors.items() if t.output and f"{EXPECTED}_{n}" in self.tensors]
        if taken and EXPECTED not in expected_buffers(self.tensors):
            raise InputError(f"{EXPECTED}_{taken[0]} is the references' buffer: rename that tensor")
        references = self._families("references", [*inputs, *(expected_buffers(self.tensors) or [EXPECTED])])
        excluded = self._excluded({instance.label for instance in instances})
        kept = tuple(instance for instance in instances if instance.label not in excluded)
        catalog = Catalog(
            self._name,
            self._op,
            kept,
            True,
            get(self._document, "roles", dict, {}),
            operation=self._operation,
        )
        for role, knob in catalog.roles.items():
            if knob not in catalog.knob_names:
                raise InputError(f"role {role}: unknown knob: {suggestion(str(knob), catalog.knob_names)}")
        plans = {label: plan for label, plan in self._plans.items() if label not in excluded}
        return CatalogFile(
            catalog=catalog,
            references=Catalog("references", self._op, tuple(references), True) if references else None,
            tensors=self.tensors,
            plans=plans,
            sources=_sources_of(plans, self._kernels.sources),
            tolerance=_tolerance(self._document),
            excluded=excluded,
            archs=self._archs,
        )

    def _scope(self, knobs: list[str]) -> Scope:
        defined, defaults = (get(self._document, key, dict, {}) for key in ("define", "defaults"))
        if both := defined.keys() & defaults.keys():
            raise InputError(f"{min(both)} is in both define and defaults: remove one")
        return Scope(
            self._variables,
            knobs,
            defined | {n: v for n, v in defaults.items() if n not in knobs},
            self._shorthands,
        )

    def _tensor(self, item: tuple[str, Any]) -> tuple[str, Tensor]:
        name, table = item
        with within(f"tensor {name}"):
            if name in (WORKSPACE, EXPECTED, "problem", "stream") or not name.isidentifier():
                raise InputError("that name is reserved or is not a plain word: choose another")
            only(table, "shape", "dtype", "output", "range", "tolerance")
            binder = Binder(self._scope([]), {})
            shape = tuple(map(binder.formula, get(table, "shape", list)))
            dtype = binder.formula(get(table, "dtype", str, "dtype"))
            output, ends = get(table, "output", bool, False), get(table, "range", list, [])
            if "range" in table and (output or len(ends) != 2):
                raise InputError("range is for an input, and lists its least and its greatest value")
            if "tolerance" in table and not output:
                raise InputError("tolerance is for an output: remove it, or add output = true")
            limits = tuple(binder.formula(repr(end) if isinstance(end, float) else end) for end in ends)
            return name, Tensor(shape, dtype, output, limits, _tolerance(table))

    def _excluded(self, labels: set[str]) -> dict[str, str]:
        listed = self._document.get("exclude", [])
        with within("exclude"):
            own = (
                read_exclusions(self._folder / listed)
                if isinstance(listed, str)
                else parse_exclusions(listed)
            )
        excluded = {**own, **self._more_excluded}
        if unknown := [label for label in excluded if label not in labels]:
            log.warning(
                "%d excluded labels are not in the catalog, such as %s", len(unknown), brief(unknown[0])
            )
        return {label: reason for label, reason in excluded.items() if label in labels}

    def _families(self, key: str, buffers: list[str]) -> list[Instance]:
        instances: list[Instance] = []
        for number, table in enumerate(get(self._document, key, list, []), 1):
            with within(f"[[{key}]] number {number}"):
                conditions = [only(table, *_FAMILY_KEYS).get("where", True)]
                instances += self._family(table, conditions, buffers)
                for place, variant in enumerate(get(table, "variants", list, []), 1):
                    with within(f"variant {place}"):
                        varied = _varied(table, only(variant, *_VARIANT_KEYS))
                        instances += self._family(varied, [*conditions, variant.get("where", True)], buffers)
        return instances

    def _buffer_rules(
        self, buffers: list[str], workspace: Expr, expected: Mapping[str, str], takes_packed: bool
    ) -> tuple[Rule, ...]:
        tensors = self.tensors or _builtin_tensors(self._op)
        if WORKSPACE not in buffers:  # a reference
            tensors = {
                name: replace(t, dtype=json.dumps(expected.get(name, "fp32"))) if t.output else t
                for name, t in tensors.items()
            }
        return buffer_limit.limit_rules(tensors.values(), workspace, takes_packed)

    def _family(
        self, table: dict[str, Any], conditions: list[object], buffers: list[str]
    ) -> Iterator[Instance]:
        axes = [_axis(names, values) for names, values in get(table, "knobs", dict, {}).items()]
        if math.prod(map(len, axes)) > MAX_COMBINATIONS:
            raise InputError(f"its knobs make over {MAX_COMBINATIONS:,} combinations: split or narrow it")
        scope = self._scope([name for axis in axes for name in axis[0]])
        rules = scope.rules(self._document) + scope.rules(table)
        steps = get(table, "steps", list)
        if not any(isinstance(entry, str) for entry in steps):
            raise InputError("steps must name at least one kernel")
        blocks = cache(lambda: self._kernels.blocks(steps, scope))  # only once the steps have been checked
        sources = self._kernels.sources

        @cache
        def buffer_rules(takes_packed: bool, *expected: tuple[str, str]) -> tuple[Rule, ...]:
            return self._buffer_rules(
                buffers, scope.parse(table.get("workspace", 0)), dict(expected), takes_packed
            )

        archs = _archs(table)
        for choice in itertools.product(*axes):
            knobs = {name: value for part in choice for name, value in part.items()}
            binder = Binder(scope, knobs)
            if not all(map(binder.constant, conditions)):
                continue
            label = binder.fill(get(table, "label", str))
            if not label or not label.isprintable():
                raise InputError(f"a label must be text on one line, not {brief(label)}")
            if label in self._plans:
                raise InputError(
                    f"two instances are labelled {brief(label)}: "
                    "put more knobs in the label, or remove a value that is listed twice"
                )
            plan = self._plans[label] = tuple(self._kernels.step(entry, binder, buffers) for entry in steps)
            if archs:
                self._archs[label] = archs
            priority = binder.constant(table.get("priority", 0))
            if not isinstance(priority, int):
                raise InputError(f"priority must be a whole number, not {brief(priority)}")
            workspace = binder.expr(table.get("workspace", 0))
            if not workspace and any(arg.buffer == WORKSPACE for s in plan for arg in s.args):
                raise InputError("its steps use the workspace: give its size, as workspace = bytes")
            deterministic = get(table, "deterministic", bool, True)
            expected = {} if WORKSPACE in buffers else expected_types(plan, sources, self.tensors)
            own_rules = rules
            if any(sources[step.kernel].buffer_loads for step in plan if step.kernel):
                takes_packed = any(dtype in PACKED for _, dtype in pointer_types(plan, sources))
                own_rules += buffer_rules(takes_packed, *expected.items())
            yield Instance(label, knobs, own_rules, workspace, deterministic, int(priority), blocks=blocks())


@cache
def _builtin_tensors(op: str) -> Mapping[str, Tensor]:
    if not lookup.standard_tensors(op):
        raise InputError("buffer loads need the sizes of the tensors: list them in [tensors]")
    path = builtin_path(op, find_target("gfx950"))
    return _Reader(read_toml(path), path, {}).tensors


def _tolerance(table: Mapping[str, Any]) -> dict[str, float]:
    limits = only(get(table, "tolerance", dict, {}), "relative", "absolute")
    if not all(type(limit) in (int, float) and 0 <= limit < 1 for limit in limits.values()):
        raise InputError("a tolerance must be a number from 0 to below 1")
    return limits


def _archs(table: Mapping[str, Any]) -> list[str]:
    patterns = get(table, "archs", list, [])
    if "archs" in table and not patterns:
        raise InputError("archs is empty: list at least one architecture, or remove it")
    for pattern in patterns:
        if not isinstance(pattern, str) or not any(fnmatchcase(arch, pattern) for arch in ARCHES):
            raise InputError(
                f"archs: {brief(pattern)} matches no architecture: {suggestion(str(pattern), ARCHES)}"
            )
    return patterns


def _varied(family: dict[str, Any], variant: dict[str, Any]) -> dict[str, Any]:
    """The family with a variant's suffix and architectures, and with its knobs in place of those of their names."""
    own, kept = get(variant, "knobs", dict), {}
    names = {name for key in own for name in _names(key)}
    for key, values in get(family, "knobs", dict, {}).items():
        if names.isdisjoint(_names(key)):
            kept[key] = values
        elif missing := [name for name in _names(key) if name not in names]:
            raise InputError(f"its knobs replace the family's {brief(key, 200)}, so give {missing[0]} too")
    label = get(family, "label", str) + get(variant, "suffix", str, "")
    archs = {"archs": variant["archs"]} if "archs" in variant else {}
    return family | archs | {"label": label, "knobs": kept | own}


def _names(key: str) -> list[str]:
    return [name.strip() for name in key.split(",")]


def _axis(key: str, values: Any) -> list[dict[str, Scalar]]:
    """`knob = value`, `knob = [values]`, or `"a, b" = [[1, 2], [3, 4]]` for knobs that vary together."""
    names = _names(key)
    if not all(name.isidentifier() for name in names):
        raise InputError(f"a knob's name must be a plain word, not {brief(key)}")
    if values == []:
        raise InputError(f"knob {key} has no values: list at least one")
    choices = values if isinstance(values, list) else [values]
    rows = [[choice] for choice in choices] if len(names) == 1 else choices
    for row in rows:
        if not (isinstance(row, list) and len(row) == len(names) and all(map(_is_knob_value, row))):
            if len(names) == 1:
                raise InputError(f"knob {key}: each value must be a number or a text, not {brief(row[0])}")
            raise InputError(
                f"knob {key}: each choice must be {len(names)} numbers or texts, not {brief(row)}"
            )
    return [dict(zip(names, row, strict=True)) for row in rows]


def _is_knob_value(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, int | float) and abs(value) < 1e15)
