"""A catalog: the instances of one operation, with their knobs and the rules for which problems they serve."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from kernelrank.core.errors import InputError, brief
from kernelrank.core.expr.expressions import KERNEL, Expr, evaluate, references, validate
from kernelrank.core.expr.program import Indices, Program
from kernelrank.core.files import canonical_json
from kernelrank.core.records.operation import Operation
from kernelrank.core.records.problem import Problem, Scalar


@dataclass(frozen=True)
class Rule:
    """An instance serves a problem only if `require` is true; null is not. `reason` says why it does not."""

    require: Expr
    reason: str

    @cached_property
    def key(self) -> str:
        return canonical_json([self.require, self.reason])


@dataclass(frozen=True)
class Instance:
    """One selectable kernel configuration.

    `digest` hashes what decides its speed, the binaries and the launch plan; it is empty where the source
    did not say. `workspace` is in bytes. `kernel_id` is hipDNN's id for it, if it has one.
    `blocks` is the size of its main kernel's grid, over the problem and the knobs, where that is known.
    `ids` are what another library needs to select it, such as `kernelId`, as the imported file spelled them.
    They are never features, and no part of a revision's id.
    `inferred` are rules that were learned from timings. Only `Catalog.presumed` applies them.
    """

    label: str
    knobs: Mapping[str, Scalar] = field(default_factory=dict)
    rules: tuple[Rule, ...] = ()
    workspace: Expr = 0
    deterministic: bool = True
    priority: int = 0
    digest: str = ""
    kernel_id: str = ""
    blocks: Expr | None = None
    ids: Mapping[str, str] = field(default_factory=dict)
    inferred: tuple[Rule, ...] = ()

    @cached_property
    def variables(self) -> dict[str, Scalar]:
        return {KERNEL + name: value for name, value in self.knobs.items()}

    def refusal(self, problem: Problem) -> str | None:
        """Why this instance does not serve `problem`, or None if it does."""
        values = {**problem.variables, **self.variables}
        for rule in self.rules:
            if not (holds := evaluate(rule.require, values)):
                lacking = (
                    sorted(n for n in references(rule.require) if n not in values) if holds is None else []
                )
                return f"a rule reads {', '.join(lacking)}, which is not stated" if lacking else rule.reason
        return None


@dataclass(frozen=True)
class Catalog:
    """`instances` are kept sorted by label.

    `checked` says that the rules are complete; imported timings and hipDNN descriptors have none.
    `roles` maps a role in feature generation, such as `tile_m`, to the knob that plays it.
    `engine` is what a hipDNN catalog remembers of its descriptors, and is otherwise empty.
    `operation` is the declaration that travels with it, or only the names of the fields that it knows.
    `ids` are those that hold for all instances, such as the version of the library that numbered them.
    """

    name: str
    op: str
    instances: tuple[Instance, ...]
    checked: bool = False
    roles: Mapping[str, str] = field(default_factory=dict)
    engine: Mapping[str, Any] = field(default_factory=dict)
    operation: Operation | None = None
    ids: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "instances", tuple(sorted(self.instances, key=lambda i: i.label)))
        if not self.instances:
            raise InputError(f"catalog {self.name} has no instances: add at least one")
        label, uses = Counter(self.labels).most_common(1)[0]
        if uses > 1:
            raise InputError(f"catalog {self.name} has {uses} instances labelled {brief(label)}: rename them")

    @cached_property
    def labels(self) -> tuple[str, ...]:
        return tuple(instance.label for instance in self.instances)

    @cached_property
    def index(self) -> dict[str, int]:
        return {label: i for i, label in enumerate(self.labels)}

    def __getitem__(self, label: str) -> Instance:
        return self.instances[self.index[label]]

    @cached_property
    def knob_names(self) -> tuple[str, ...]:
        """An instance may lack some of these; its value is then null."""
        return tuple(sorted({name for instance in self.instances for name in instance.knobs}))

    @cached_property
    def declared_order(self) -> Indices:
        """The one order that breaks ties everywhere, hipDNN's: priority descending, then id or label."""
        keys = [(-i.priority, i.kernel_id or i.label) for i in self.instances]
        return np.array(sorted(range(len(keys)), key=keys.__getitem__), dtype=np.intp)

    @cached_property
    def tie_rank(self) -> Indices:
        """Each instance's place in `declared_order`."""
        return np.argsort(self.declared_order)

    @cached_property
    def rules(self) -> tuple[Rule, ...]:
        """The distinct rules of all instances."""
        return tuple({rule.key: rule for instance in self.instances for rule in instance.rules}.values())

    @cached_property
    def inferred(self) -> tuple[Rule, ...]:
        """The distinct inferred rules of all instances."""
        return tuple({rule.key: rule for instance in self.instances for rule in instance.inferred}.values())

    @cached_property
    def presumed(self) -> "Catalog":
        """This catalog with its inferred rules in force, for a request that names no candidates.

        An inferred rule excludes an instance only where it is false, and not where it is null.
        """
        if not self.inferred:
            return self
        lenient = {r.key: Rule({"value_or_default": [r.require, True]}, r.reason) for r in self.inferred}
        instances = tuple(
            replace(i, rules=(*i.rules, *(lenient[rule.key] for rule in i.inferred)), inferred=())
            for i in self.instances
        )
        return replace(self, instances=instances)

    @cached_property
    def rule_indices(self) -> list[list[int]]:
        """For each instance, its rules as indices into `rules`."""
        place = {rule.key: i for i, rule in enumerate(self.rules)}
        return [[place[rule.key] for rule in instance.rules] for instance in self.instances]

    @cached_property
    def grids(self) -> tuple[list[Expr | None], list[int]]:
        """The distinct `blocks` of all instances, and for each instance the index of its own."""
        keys = [canonical_json(instance.blocks) for instance in self.instances]
        distinct = {key: instance.blocks for key, instance in zip(keys, self.instances, strict=True)}
        place = {key: i for i, key in enumerate(distinct)}
        return list(distinct.values()), [place[key] for key in keys]

    @cached_property
    def _rule_program(self) -> tuple[Program, NDArray[np.bool_]]:
        binds = np.zeros((len(self.instances), len(self.rules)), dtype=bool)
        for row, indices in zip(binds, self.rule_indices, strict=True):
            row[indices] = True
        return Program({"!!": [rule.require]} for rule in self.rules), binds

    def unknown_options(self, problem: Problem) -> list[str]:
        """Its kernels would leave these out of the result, a bias for example, and no rule says so."""
        known = self.operation.fields if self.operation else ()
        return [name for name in problem.options if name not in known]

    def serves(self, problems: Sequence[Problem]) -> NDArray[np.bool_]:
        """A row for each problem: which instances serve it."""
        program, binds = self._rule_program
        count, knobs = len(self.instances), [instance.variables for instance in self.instances]
        served = np.zeros((len(problems), count), dtype=bool)
        step = max(1, 2**18 // count)
        for start in range(0, len(problems), step):
            some = problems[start : start + step]
            rows, columns = np.divmod(np.arange(len(some) * count), count)
            holds = program.run([p.variables for p in some], knobs, rows, columns) == 1
            served[start : start + step] = (holds | ~binds[columns]).all(axis=1).reshape(-1, count)
        served[[p.op != self.op or bool(self.checked and self.unknown_options(p)) for p in problems]] = False
        return served

    def why_none(self, problem: Problem, labels: Iterable[str] | None = None) -> str:
        """The commonest reasons why the instances, or those of `labels`, refuse `problem`."""
        if problem.op != self.op:
            return f"the catalog is for {self.op}, not {problem.op}"
        if self.checked and (unknown := self.unknown_options(problem)):
            return f"the problem states {' and '.join(unknown)}, which the catalog does not list among its variables"
        reasons = Counter(self[label].refusal(problem) for label in labels or self.labels)
        return "; ".join([reason for reason, _ in reasons.most_common() if reason][:3])

    def subset(self, labels: Iterable[str]) -> "Catalog":
        return replace(self, instances=tuple(self[label] for label in labels))

    def to_json(self) -> dict[str, Any]:
        """The form inside revisions, built catalogs and models, whose versions cover it.

        The instances' ids stand apart from them, where a release that has none passes over them.
        """
        grids, grid_indices = self.grids
        ids = {instance.label: dict(instance.ids) for instance in self.instances if instance.ids}
        inferred = {r.key: {"require": r.require, "reason": r.reason, "instances": []} for r in self.inferred}
        for index, instance in enumerate(self.instances):
            for rule in instance.inferred:
                cast(list[int], inferred[rule.key]["instances"]).append(index)
        return {
            "name": self.name,
            "op": self.op,
            "checked": self.checked,
            "roles": dict(self.roles),
            "engine": dict(self.engine),
            **({"operation": self.operation.to_json()} if self.operation else {}),
            "rules": [{"require": rule.require, "reason": rule.reason} for rule in self.rules],
            **({"inferred": list(inferred.values())} if inferred else {}),
            "blocks": list(grids),
            **({"ids": dict(self.ids)} if self.ids else {}),
            **({"instance_ids": ids} if ids else {}),
            "instances": [
                {
                    "label": instance.label,
                    "knobs": dict(instance.knobs),
                    "rules": rules,
                    "workspace": instance.workspace,
                    "deterministic": instance.deterministic,
                    "priority": instance.priority,
                    "digest": instance.digest,
                    "kernel_id": instance.kernel_id,
                    "blocks": grid,
                }
                for instance, rules, grid in zip(self.instances, self.rule_indices, grid_indices, strict=True)
            ],
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Catalog":
        rules = [Rule(**rule) for rule in stored["rules"]]
        grids = stored.get("blocks", [None])
        for expr in [*(rule.require for rule in rules), *(grid for grid in grids if grid is not None)]:
            validate(expr)
        inferred: list[list[Rule]] = [[] for _ in stored["instances"]]
        for entry in stored.get("inferred", ()):
            validate(entry["require"])
            rule = Rule(entry["require"], entry["reason"])
            for index in entry["instances"]:
                inferred[index].append(rule)
        instances = tuple(
            Instance(
                **{
                    **entry,
                    "rules": tuple(rules[i] for i in entry["rules"]),
                    "blocks": grids[entry.get("blocks", 0)],
                    "ids": _texts(stored.get("instance_ids", {}).get(entry["label"], {})),
                    "inferred": tuple(own),
                }
            )
            for entry, own in zip(stored["instances"], inferred, strict=True)
        )
        operation = Operation.from_json(stored["operation"]) if "operation" in stored else None
        return cls(
            stored["name"],
            stored["op"],
            instances,
            stored["checked"],
            stored["roles"],
            stored["engine"],
            operation,
            _texts(stored.get("ids", {})),
        )


def _texts(stored: Mapping[str, Any]) -> dict[str, str]:
    return {name: str(value) for name, value in dict(stored).items()}
