"""A model's rules and features as one graph, from which the native scorer and generated code are both made."""

import math
from collections.abc import Iterator, Mapping, Sequence
from enum import IntFlag
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from kernelrank.core.expr.expressions import DEVICE, Expr, literal, references, substitute
from kernelrank.core.expr.program import Floats, Indices, Program
from kernelrank.core.expr.simplify import NULL
from kernelrank.core.files import canonical_json
from kernelrank.core.records.catalog import Catalog
from kernelrank.core.records.signature import GIVEN, Signature
from kernelrank.core.records.trees import Ensemble
from kernelrank.models.native.lowering import BOOLEAN, EMPTY_TEXT, NUMBER, Lowering
from kernelrank.models.ranking import accepted_range
from kernelrank.models.signature import signature_of

if TYPE_CHECKING:
    from kernelrank.models.model import Model

_KINDS = {"whole": NUMBER, "number": NUMBER, "flag": BOOLEAN, "text": EMPTY_TEXT}


class When(IntFlag):
    """What a request must be for a condition to apply. These are the bits of machine.h."""

    ALWAYS = 0
    NO_CANDIDATES = 1
    LIMITED_WORKSPACE = 2


class Condition(NamedTuple):
    """A rule, which holds where `node` is 1, or a workspace's size. It binds the instances `members`."""

    node: int
    members: list[int]
    when: When


def _conditions(catalog: Catalog) -> Iterator[tuple[Expr, list[int], When]]:
    found: dict[tuple[str, When], tuple[Expr, list[int]]] = {}
    for i, (instance, presumed) in enumerate(zip(catalog.instances, catalog.presumed.instances, strict=True)):
        for place, rule in enumerate(presumed.rules):
            when = When.ALWAYS if place < len(instance.rules) else When.NO_CANDIDATES
            found.setdefault((rule.key, when), ({"!!": [rule.require]}, []))[1].append(i)
        if instance.workspace != 0:
            key = canonical_json(instance.workspace), When.LIMITED_WORKSPACE
            found.setdefault(key, (instance.workspace, []))[1].append(i)
    for (_, when), (expr, members) in found.items():
        # Which problems an instance serves never depends on the device that a request names.
        hidden = {name: NULL for name in references(expr) if name.startswith(DEVICE)}
        yield substitute(expr, hidden), list(dict.fromkeys(members)), when


def _as_trained(model: "Model", signature: Signature) -> Mapping[str, Expr]:
    """The variables once each FNUZ type has become the OCP one that stands in for it, as in `Model.sort`."""
    if not model.stand_ins:
        return signature.variables
    texts = [field.name for field in signature.fields if field.kind in ("text", "mixed")]
    again = {GIVEN + name: signature.variables.get(name, NULL) for name in texts}
    for name, fnuz, ocp in model.stand_ins:
        if (before := again.get(GIVEN + name)) is not None:
            again[GIVEN + name] = {"if": [{"==": [before, fnuz]}, ocp, before]}
    return {name: substitute(expr, again) for name, expr in signature.variables.items()}


class LoweredModel:
    """The nodes of a model. Their inputs are a problem's variables and the device's.

    With `closed` they are the fields of its `signature` alone, and the device is the model's first. `typed` then
    takes each field to hold its own kind of value, as those of a built-in operation always do.

    `familiar` is 1 unless the problem is outside the training range or states an option that is `unknown`.
    """

    def __init__(self, model: "Model", closed: bool = False, typed: bool = False) -> None:
        catalog, conditions = model.catalog, list(_conditions(model.catalog))
        self.signature = signature = signature_of(model)
        variables = dict(_as_trained(model, signature) if closed else signature.variables)
        known = catalog.operation.fields if catalog.operation else ()
        unknown: Expr = {
            "!": [{"not_present": [NULL, *(f"${n}" for n in signature.options if n not in known)]}]
        }
        seen: list[Expr] = [{"in": [f"${n}", [*map(literal, texts)]]} for n, texts in model.choices.items()]
        exprs = [
            *model.features.values(),
            *(expr for expr, _, _ in conditions),
            unknown,
            signature.valid,
            *seen,
        ]

        if closed:
            variables |= model.devices[0].variables
        program = Program([*exprs, *variables.values()])
        self._terms = dict(zip(variables, program.outputs[len(exprs) :], strict=True))
        typed |= signature.built_in
        kinds = {
            n: _KINDS.get(field.kind) if typed else None for field in signature.fields for n in field.inputs
        }
        knobs = [instance.variables for instance in catalog.instances]
        self.lowering = lowering = Lowering(program, knobs, self._terms if closed else None, kinds)
        self.graph = graph = lowering.graph

        nodes = (lowering.term(index).number for index in program.outputs[: len(exprs)])
        self.features = [next(nodes) for _ in model.features]
        self.conditions = [Condition(next(nodes), members, when) for _, members, when in conditions]
        self.unknown, self.valid = next(nodes), next(nodes)
        checks = list(nodes)
        for name, trained in model.ranges.items():
            low, high = (graph.constant(end) for end in accepted_range(*trained))
            value = lowering.name(name).number
            checks += [graph("LE", low, value), graph("LE", value, high)]
        self.familiar = graph("EQ", self.unknown, graph.constant(0))
        for check in checks:
            self.familiar = graph("MUL", check, self.familiar)

    def derivation(self, name: str) -> tuple[int, int]:
        """The number and kind of a variable, from the fields."""
        if name not in self._terms:
            return self.graph.constant(math.nan), self.graph.constant(math.nan)
        return self.lowering.term(self._terms[name])[:2]


def thresholds(trees: Ensemble, feature_count: int) -> tuple[list[Floats], Indices]:
    """Each feature's distinct thresholds in order, and each node's place among those of its feature.

    A value's rank is how many thresholds of its feature lie below it. It goes right if that is above the place.
    """
    by_feature = np.argsort(trees.feature, kind="stable")
    bounds = np.searchsorted(trees.feature[by_feature], np.arange(feature_count + 1))
    cuts, places = [], np.zeros(len(trees.feature), dtype=np.intp)
    for feature in range(feature_count):
        nodes = by_feature[bounds[feature] : bounds[feature + 1]]
        distinct, places[nodes] = np.unique(trees.value[nodes], return_inverse=True)
        cuts.append(distinct)
    return cuts, places


def ranks(cuts: Floats, values: Floats | Sequence[float]) -> Indices:
    """Null ranks above every threshold."""
    return np.searchsorted(cuts, values)
