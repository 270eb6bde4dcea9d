"""A model as the flat tables of the native scorer, which machine.h describes."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from kernelrank.core.expr.expressions import DEVICE, Expr, references, substitute
from kernelrank.core.expr.program import Floats, Indices, Program
from kernelrank.core.files import canonical_json
from kernelrank.core.records.catalog import Catalog
from kernelrank.core.records.trees import Ensemble
from kernelrank.models.native import extension
from kernelrank.models.native.lowering import Graph, Lowering, Unsupported
from kernelrank.models.native.paging import paginate

_CUTS_PER_COLUMN = 255  # a byte tells 256 ranks apart
_UNBOUND = f"${DEVICE}unbound"


class _Assembler:
    """Turns graph nodes into instructions: scalar ones that run once a query, and routines over lanes."""

    def __init__(self, graph: Graph, inputs: int) -> None:
        self._graph = graph
        self.scalars = [np.nan] * inputs
        self.scalar_code: list[tuple[int, ...]] = []
        self.lane_code: list[tuple[int, ...]] = []
        self.tables: dict[int, int] = {}
        self.register_count = 1
        self._scalar_of: dict[int, int] = {}

    def _needed(self, root: int, done: Any, per_lane: bool) -> list[int]:
        """The nodes under `root` that are not `done`, in order. A routine stops at the scalars it reads."""
        found, pending = set(), [root]
        while pending:
            index = pending.pop()
            if index not in found and index not in done:
                found.add(index)
                if self._graph.nodes[index].per_lane == per_lane:
                    pending += self._graph.nodes[index].args
        return sorted(found)

    def scalar(self, root: int) -> int:
        """The scalar register that will hold a problem-only node."""
        for index in self._needed(root, self._scalar_of, per_lane=False):
            node = self._graph.nodes[index]
            self._scalar_of[index] = node.extra[0] if node.op == "input" else len(self.scalars)
            if node.op != "input":
                self.scalars.append(self._graph.constants.get(index, np.nan))
            if node.args:
                operands = [self._scalar_of[arg] for arg in node.args]
                self.scalar_code.append(_instruction(node.op, self._scalar_of[index], *operands, *node.extra))
        return self._scalar_of[root]

    def routine(self, roots: Iterable[int]) -> int:
        """Append the code for `roots`, and return the register of the last. Registers are reused early."""
        nodes = self._graph.nodes
        order: dict[int, None] = {}
        for root in roots:
            order |= dict.fromkeys(self._needed(root, order, per_lane=True))
        last_use = {arg: index for index in order if nodes[index].per_lane for arg in nodes[index].args}
        register_of: dict[int, int] = {}
        free: list[int] = []
        used = register = 0
        for index in order:
            node = nodes[index]
            args = node.args if node.per_lane else ()
            operands = [register_of[arg] for arg in args]
            if node.op == "STORE":
                column, first = node.extra
                source = operands[0] if node.per_lane else self.scalar(node.args[0])
                self.lane_code.append(
                    _instruction("STORE" if node.per_lane else "FILL", column, source, first)
                )
            else:
                register_of[index] = register = free.pop() if free else used
                used = max(used, register + 1)
                if not node.per_lane:
                    step = _instruction("SPREAD", register, self.scalar(index))
                elif node.op == "table":
                    step = _instruction("GATHER", register, self.tables.setdefault(index, len(self.tables)))
                else:
                    step = _instruction(node.op, register, *operands, *node.extra)
                self.lane_code.append(step)
            free += {register_of[arg] for arg in args if last_use[arg] == index}
        self.register_count = max(self.register_count, used)
        return register


def _instruction(op: str, *operands: int) -> tuple[int, ...]:
    return (extension.OPS.index(op), *operands, *[0] * (4 - len(operands)))


def _cuts(trees: Ensemble, feature_count: int) -> tuple[list[Floats], Indices]:
    """Each feature's distinct thresholds in order, and each node's place among those of its feature."""
    by_feature = np.argsort(trees.feature, kind="stable")
    bounds = np.searchsorted(trees.feature[by_feature], np.arange(feature_count + 1))
    cuts, places = [], np.zeros(len(trees.feature), dtype=np.intp)
    for feature in range(feature_count):
        nodes = by_feature[bounds[feature] : bounds[feature + 1]]
        distinct, places[nodes] = np.unique(trees.value[nodes], return_inverse=True)
        cuts.append(distinct)
    return cuts, places


def _columns(trees: Ensemble, cuts: Sequence[Floats], places: Indices) -> tuple[list[list[int]], Indices]:
    """Each feature's byte columns, and each node's. The most used come first, since only the first ones prune."""
    # A feature that no tree reads still gets a column: its being null decides the order.
    counts = [max(1, -(-len(some) // _CUTS_PER_COLUMN)) for some in cuts]
    firsts, splits = np.cumsum([0, *counts]), trees.feature >= 0
    of_split = firsts[trees.feature[splits]] + places[splits] // _CUTS_PER_COLUMN
    renumbered = np.argsort(np.argsort(-np.bincount(of_split, minlength=firsts[-1]), kind="stable"))
    of_node = np.zeros_like(places)
    of_node[splits] = renumbered[of_split]
    return [renumbered[start:end].tolist() for start, end in pairwise(firsts)], of_node


def _stores(
    graph: Graph, outputs: Sequence[int], cuts: Sequence[Floats], columns: Sequence[Sequence[int]]
) -> tuple[list[int], list[float]]:
    """The nodes that write each feature's rank among its cuts into its columns, and all the cuts end to end."""
    stores: list[int] = []
    padded: list[float] = []
    for output, some, own in zip(outputs, cuts, columns, strict=True):
        if (values := graph.tables.get(output)) is not None:
            rank = graph.table(np.where(np.isnan(values), np.nan, np.searchsorted(some, values)))
        else:
            size = len(some) // 16 * 16 + 16
            rank = graph("RANK", output, extra=(len(padded), size))
            padded += [*some.tolist(), *[np.inf] * (size - len(some))]
        stores += [graph("STORE", rank, extra=(column, i * _CUTS_PER_COLUMN)) for i, column in enumerate(own)]
    return stores, padded


def _conditions(catalog: Catalog) -> tuple[list[Expr], list[list[int]]]:
    """The distinct rules and then the distinct workspace sizes, each with the instances that it binds."""
    exprs: list[Expr] = [{"!!": [rule.require]} for rule in catalog.rules]
    members: list[list[int]] = [[] for _ in exprs]
    sizes: dict[str, int] = {}
    for i, (instance, rules) in enumerate(zip(catalog.instances, catalog.rule_indices, strict=True)):
        for rule in rules:
            members[rule].append(i)
        if instance.workspace != 0:
            place = sizes.setdefault(canonical_json(instance.workspace), len(exprs))
            if place == len(exprs):
                exprs.append(instance.workspace)
                members.append([])
            members[place].append(i)
    # Which problems an instance serves never depends on the device that a request names.
    hidden = {name: _UNBOUND for expr in exprs for name in references(expr) if name.startswith(DEVICE)}
    return [substitute(expr, hidden) for expr in exprs], members


def pack(catalog: Catalog, features: Sequence[Expr], trees: Ensemble) -> dict[str, object]:
    """The keyword arguments of `native.Machine` that describe the model."""
    conditions, members = _conditions(catalog)
    program = Program([*features, *conditions])
    lowering = Lowering(program, [instance.variables for instance in catalog.instances])
    outputs = [lowering.term(index).number for index in program.outputs]
    graph, limit_scalar = lowering.graph, 2 * len(lowering.names)

    cuts, places = _cuts(trees, len(features))
    feature_columns, node_columns = _columns(trees, cuts, places)
    stores, padded_cuts = _stores(graph, outputs[: len(features)], cuts, feature_columns)
    if len(stores) > 2**16:
        raise Unsupported("more features than the native scorer can number")
    assembler = _Assembler(graph, limit_scalar + 1)
    assembler.routine(stores)
    features_end = len(assembler.lane_code)

    rules, first = [], 0
    for number, (output, bound) in enumerate(zip(outputs[len(features) :], members, strict=True)):
        holds = output if number < len(catalog.rules) else graph("LE", output, graph.input(limit_scalar))
        start = len(assembler.lane_code)
        result = assembler.routine([holds]) if graph.nodes[holds].per_lane else assembler.scalar(holds)
        rules.append((start, len(assembler.lane_code), result, first, first + len(bound)))
        first += len(bound)
    # Rules that read only the problem go first: they cost nothing, and leave the others fewer lanes.
    rules[: len(catalog.rules)] = sorted(rules[: len(catalog.rules)], key=lambda rule: rule[0] != rule[1])
    shift = len(assembler.scalar_code)

    return paginate(trees, node_columns, places % _CUTS_PER_COLUMN) | {
        "scalars": _bytes(assembler.scalars, np.float64),
        "tables": _bytes([graph.tables[index] for index in assembler.tables], np.float64),
        "cuts": _bytes(padded_cuts, np.float64),
        "code": _bytes(assembler.scalar_code + assembler.lane_code, np.int32),
        "rules": _bytes([(start + shift, end + shift, *rest) for start, end, *rest in rules], np.int32),
        "members": _bytes([i for bound in members for i in bound], np.int32),
        "declared": _bytes(catalog.declared_order, np.int32),
        "names": tuple(lowering.names),
        "texts": lowering.texts,
        "labels": catalog.labels,
        "register_count": assembler.register_count,
        "column_count": len(stores),
        "problem_end": shift,
        "features_end": shift + features_end,
        "plain_rules": len(catalog.rules),
        "limit_scalar": limit_scalar,
        "base": trees.base,
    }


def _bytes(values: Any, kind: type[np.generic]) -> bytes:
    return np.array(values, dtype=kind).tobytes()
