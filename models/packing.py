"""A model as the flat tables of the native scorer, which machine.h describes."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelrank.core.catalog import Catalog
from kernelrank.core.expressions import DEVICE, Expr, references, substitute
from kernelrank.core.files import canonical_json
from kernelrank.core.program import Floats, Program
from kernelrank.core.trees import Ensemble
from kernelrank.models import native
from kernelrank.models.lowering import Graph, Lowering, Unsupported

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
    return (native.OPS.index(op), *operands, *[0] * (4 - len(operands)))


def _cuts(trees: Ensemble, feature_count: int) -> tuple[list[Floats], NDArray[np.intp]]:
    """Each feature's distinct thresholds in order, and each node's place among those of its feature."""
    by_feature = np.argsort(trees.feature, kind="stable")
    bounds = np.searchsorted(trees.feature[by_feature], np.arange(feature_count + 1))
    cuts, places = [], np.zeros(len(trees.feature), dtype=np.intp)
    for feature in range(feature_count):
        nodes = by_feature[bounds[feature] : bounds[feature + 1]]
        distinct, places[nodes] = np.unique(trees.value[nodes], return_inverse=True)
        cuts.append(distinct)
    return cuts, places


def _forest(trees: Ensemble, first_columns: Sequence[int], places: NDArray[np.intp]) -> dict[str, bytes]:
    if len(trees.feature) >= 2**32 // (2 * native.GROUP):
        raise Unsupported("over a hundred million tree nodes")
    leaf = trees.feature < 0
    index = np.where(leaf, np.cumsum(leaf), np.cumsum(~leaf)) - 1
    tree = np.searchsorted(trees.roots, np.arange(len(leaf)), side="right") - 1
    child = (index * native.GROUP + tree % native.GROUP) * 2 + leaf
    further, place = np.divmod(places[~leaf], _CUTS_PER_COLUMN)
    column = np.array(first_columns, dtype=np.intp)[trees.feature[~leaf]] + further
    signed = place ^ 0x80  # vector instructions compare bytes as signed
    splits = [column * native.LANES, signed * 0x01010101, child[trees.left[~leaf]], child[trees.right[~leaf]]]
    return {
        "splits": np.stack(splits, axis=1).astype(np.uint32).tobytes(),
        "roots": child[trees.roots].astype(np.uint32).tobytes(),
        "leaves": trees.value[leaf].tobytes(),
    }


def _stores(
    graph: Graph, outputs: Sequence[int], cuts: Sequence[Floats]
) -> tuple[list[int], list[int], list[float]]:
    """The nodes that write each feature's rank among its cuts, its first byte column, and all the cuts."""
    stores: list[int] = []
    first_columns: list[int] = []
    padded: list[float] = []
    for output, some in zip(outputs, cuts, strict=True):
        if (values := graph.tables.get(output)) is not None:
            rank = graph.table(np.where(np.isnan(values), np.nan, np.searchsorted(some, values)))
        else:
            size = 2 ** len(some).bit_length()
            rank = graph("RANK", output, extra=(len(padded), size))
            padded += [*some.tolist(), *[np.inf] * (size - len(some))]
        first_columns.append(len(stores))
        # A feature that no tree reads still gets a column: its being null decides the order.
        for first in range(0, max(len(some), 1), _CUTS_PER_COLUMN):
            stores.append(graph("STORE", rank, extra=(len(stores), first)))
    return stores, first_columns, padded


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
    stores, first_columns, padded_cuts = _stores(graph, outputs[: len(features)], cuts)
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

    return _forest(trees, first_columns, places) | {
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
