"""A model as the flat tables of the native scorer, which machine.h describes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelrank.core.expr.program import Floats, Indices
from kernelrank.core.records.signature import GIVEN
from kernelrank.core.records.trees import Ensemble
from kernelrank.models.model import Model
from kernelrank.models.native import extension
from kernelrank.models.native.lowered import LoweredModel, When, ranks, thresholds
from kernelrank.models.native.lowering import Graph, Unsupported
from kernelrank.models.native.paging import paginate
from kernelrank.models.native.scorer import Ranked
from kernelrank.models.ranking import Ranking

_CUTS_PER_COLUMN = 255  # a byte tells 256 ranks apart
_KINDS = ("whole", "flag", "text", "anything")  # of a Field of extension.c

Code = list[tuple[int, ...]]


class _Assembler:
    """Turns graph nodes into instructions: scalar ones that run once a query, and routines over lanes."""

    def __init__(
        self, graph: Graph, inputs: Sequence[float], cuts: Sequence[Floats], columns: Sequence[Sequence[int]]
    ) -> None:
        self._graph, self._cuts, self._columns = graph, cuts, columns
        self.cuts: list[int] = []
        self.buckets: list[bytes] = []
        self.scalars = list(inputs)
        self._scalar_code: list[tuple[int, tuple[int, ...]]] = []  # each with the length of its longest chain
        self._depth = Counter[int]()
        self.lane_code: Code = []
        self.tables: dict[int, int] = {}
        self.register_count = 1
        self._scalar_of: dict[int, int] = {}

    def scalar(self, root: int) -> int:
        """The scalar register that will hold a problem-only node."""
        for index in self._graph.under([root], self._scalar_of):
            node = self._graph.nodes[index]
            self._scalar_of[index] = node.extra[0] if node.op == "input" else len(self.scalars)
            if node.op != "input":
                self.scalars.append(self._graph.constants.get(index, np.nan))
            if node.args:
                operands = [self._scalar_of[arg] for arg in node.args]
                self.compute(node.op, self._scalar_of[index], *operands)
        return self._scalar_of[root]

    def compute(self, op: str, to: int, *operands: int) -> None:
        self._scalar_code.append(
            (1 + max(self._depth[operand] for operand in operands), _instruction(op, to, *operands))
        )
        self._depth[to] = self._scalar_code[-1][0]

    def close_section(self) -> Code:
        """The scalar code so far. No later code relies on its having run."""
        # Like operations go together, since each change is a branch that a cold CPU mispredicts.
        code = [step for _, step in sorted(self._scalar_code)]
        self._scalar_code, self._scalar_of, self._depth = [], {}, Counter()
        return code

    def routine(self, roots: Iterable[int]) -> int:
        """Append the code for `roots`, and return the register of the last. Registers are reused early."""
        nodes = self._graph.nodes
        order: dict[int, None] = {}
        for root in roots:
            order |= dict.fromkeys(self._graph.under([root], order, lanes_only=True))
        last_use = {arg: index for index in order if nodes[index].per_lane for arg in nodes[index].args}
        register_of: dict[int, int] = {}
        free: list[int] = []
        used = register = 0
        for index in order:
            node = nodes[index]
            args = node.args if node.per_lane else ()
            operands = [register_of[arg] for arg in args]
            if node.op == "RANK":
                self.rank("RANK", operands[0], *node.extra)
            else:
                register_of[index] = register = free.pop() if free else used
                used = max(used, register + 1)
                if not node.per_lane:
                    step = _instruction("SPREAD", register, self.scalar(index))
                elif node.op == "table":
                    step = _instruction("GATHER", register, self.tables.setdefault(index, len(self.tables)))
                else:
                    step = _instruction(node.op, register, *operands)
                self.lane_code.append(step)
            free += {register_of[arg] for arg in args if last_use[arg] == index}
        self.register_count = max(self.register_count, used)
        return register

    def rank(self, op: str, source: int, feature: int) -> None:
        """Find a feature's ranks, and write them into its columns."""
        keys = _keys(self._cuts[feature][: 0 if op == "RECALL" else None])
        window, place = len(keys), len(self.buckets)
        if op == "RANK":
            window, buckets = _buckets(keys)
            self.buckets.append(buckets)
        self.lane_code.append(_instruction(op, place, source, len(self.cuts), window))
        self.cuts += keys.tolist()
        store = "FILL" if op == "RANK_SCALAR" else "STORE"
        for i, column in enumerate(self._columns[feature]):
            self.lane_code.append(_instruction(store, column, i * _CUTS_PER_COLUMN))

    def features(self, nodes: Sequence[int]) -> list[Indices]:
        """Append the code that fills the columns, and return the ranks of the knob-only features.

        A feature that no tree reads is computed all the same: its being null decides the order.
        """
        graph, known, roots = self._graph, list[Indices](), []
        for feature, node in enumerate(nodes):
            if (values := graph.tables.get(node)) is not None and not np.isnan(values).any():
                self.rank("RECALL", len(known), feature)
                known.append(ranks(self._cuts[feature], values))
            elif graph.nodes[node].per_lane:
                roots.append(graph("RANK", node, extra=(feature,)))
            else:
                self.rank("RANK_SCALAR", self.scalar(node), feature)
        self.routine(roots)
        return known


def _instruction(op: str, *operands: int) -> tuple[int, ...]:
    return (extension.OPS.index(op), *operands, *[0] * (4 - len(operands)))


def _columns(trees: Ensemble, cuts: Sequence[Floats], places: Indices) -> tuple[list[list[int]], Indices]:
    """Each feature's byte columns, and each node's. The most used come first, since only the first ones prune."""
    counts = [-(-len(some) // _CUTS_PER_COLUMN) for some in cuts]
    firsts, splits = np.cumsum([0, *counts]), trees.feature >= 0
    if firsts[-1] > 2**16:
        raise Unsupported("more features than the native scorer can number")
    of_split = firsts[trees.feature[splits]] + places[splits] // _CUTS_PER_COLUMN
    renumbered = np.argsort(np.argsort(-np.bincount(of_split, minlength=firsts[-1]), kind="stable"))
    of_node = np.zeros_like(places)
    of_node[splits] = renumbered[of_split]
    return [renumbered[start:end].tolist() for start, end in pairwise(firsts)], of_node


def _keys(cuts: Floats) -> NDArray[np.int64]:
    """The thresholds as integers in the same order, as `ordered` in machine.c makes them."""
    bits = (cuts + 0.0).view(np.int64)
    return bits ^ (bits >> 63 & 2**63 - 1)


def _buckets(keys: NDArray[np.int64]) -> tuple[int, bytes]:
    """The most cuts in any bucket, and the Buckets of machine.h that make it least.

    The first and the last bucket have no end, so a few outlying cuts need not stretch the others.
    """
    halves, options = keys >> 32 if len(keys) else np.zeros(1, np.int64), []
    for outliers in {min(count, len(halves) // 2) for count in (0, 3, 7)}:
        low, span = int(halves[outliers]), max(int(halves[-1 - outliers] - halves[outliers]), 0)
        shift = (span // extension.BUCKETS).bit_length()
        ends = np.searchsorted(keys >> 32, low + (np.arange(1, extension.BUCKETS) << shift))
        starts = np.append(0, ends).clip(max=2**16 - 1)
        window = int((np.append(ends, len(keys)) - starts).max())
        head = _bytes([low, min(low + (extension.BUCKETS << shift) - 1, 2**31 - 1), shift], np.int32)
        options.append((window, head + _bytes(starts.clip(max=len(keys) - window), np.uint16)))
    return min(options)


def _fields(model: Model, lowered: LoweredModel) -> dict[str, Any]:
    """How `Machine.sort_usual` reads a problem. It leaves text that is not `usual` to the parser."""
    signature, lowering, rows, texts = lowered.signature, lowered.lowering, [], []
    replaced = {(name, fnuz) for name, fnuz, _ in model.stand_ins}
    for field in signature.fields:
        for name in field.inputs:
            lowering.name(name)
        places = [lowering.places[name] for name in field.inputs]
        kind = _KINDS.index(field.kind if signature.built_in else "anything")
        rows.append((kind, field.least or 0, field.axes, *places, *[0] * (3 - len(places))))
        texts.append(
            {text: int(lowering.kind(text)) for text in field.usual if (field.name, text) not in replaced}
        )
    keys = {name: i for i, name in enumerate([*(field.name for field in signature.fields), "op"])}
    words = [model.candidate_index, keys, {signature.op: 0}, *texts]
    return {"words": words, "fields": _bytes(rows, np.int32), "field_count": len(rows)}


def pack(model: Model) -> dict[str, object]:
    """The keyword arguments of `native.Machine` that describe the model."""
    lowered, catalog, trees = LoweredModel(model), model.catalog, model.trees
    graph, names, device = lowered.graph, lowered.lowering.places, model.devices[0].variables
    variables = [name for name in names if not name.startswith(GIVEN)]
    derivations = {names[name]: lowered.derivation(name) for name in variables if name not in device}
    fields = _fields(model, lowered)
    limit_scalar = 2 * len(names)
    inputs = [x for name in names for x in ((device[name], 0) if name in device else (np.nan, np.nan))]
    cuts, places = thresholds(trees, len(model.features))
    feature_columns, node_columns = _columns(trees, cuts, places)
    assembler = _Assembler(graph, [*inputs, np.nan], cuts, feature_columns)

    for place, derivation in derivations.items():
        for target, source in enumerate(map(assembler.scalar, derivation), place):
            assembler.compute("DEFAULT", target, source, source)
    usual_scalar = assembler.scalar(graph("MUL", lowered.valid, lowered.familiar))
    deriving = assembler.close_section()

    known_ranks = assembler.features(lowered.features)
    features_end = len(assembler.lane_code)

    rules, first = [], 0
    for node, members, when in lowered.conditions:
        holds = graph("LE", node, graph.input(limit_scalar)) if when == When.LIMITED_WORKSPACE else node
        start = len(assembler.lane_code)
        result = assembler.routine([holds]) if graph.nodes[holds].per_lane else assembler.scalar(holds)
        rules.append((start, len(assembler.lane_code), result, first, first + len(members), when))
        first += len(members)
    # Rules that read only the problem go first: they cost nothing, and leave the others fewer lanes.
    rules.sort(key=lambda rule: rule[0] != rule[1])
    scalar_code = deriving + assembler.close_section()
    shift = len(scalar_code)

    shared = np.array([not graph.nodes[node].per_lane for node in lowered.features], dtype=bool)
    return {
        **paginate(trees, node_columns, places % _CUTS_PER_COLUMN, shared),
        **fields,
        "scalars": _bytes(assembler.scalars, np.float64),
        "tables": _bytes([graph.tables[index] for index in assembler.tables], np.float64),
        "known_ranks": _bytes(known_ranks, np.int32),
        "buckets": b"".join(assembler.buckets),
        "cuts": _bytes(assembler.cuts, np.int64),
        "code": _bytes(scalar_code + assembler.lane_code, np.int32),
        "rules": _bytes([(start + shift, end + shift, *rest) for start, end, *rest in rules], np.int32),
        "members": _bytes([i for condition in lowered.conditions for i in condition.members], np.int32),
        "declared": _bytes(catalog.declared_order, np.int32),
        "names": tuple(None if name.startswith(GIVEN) else name for name in names),
        "texts": lowered.lowering.texts,
        "labels": catalog.labels,
        "record": Ranked,
        "ranking": Ranking,
        "register_count": assembler.register_count,
        "column_count": sum(map(len, feature_columns)),
        "problem_start": len(deriving),
        "problem_end": shift,
        "features_end": shift + features_end,
        "usual_scalar": usual_scalar,
        "limit_scalar": limit_scalar,
        "exponential": model.transform == "log",
        "has_shortlist": model.shortlist_gap is not None,
        "gap": model.shortlist_gap or 0,
        "base": trees.base,
    }


def _bytes(values: Any, kind: type[np.generic]) -> bytes:
    return np.array(values, dtype=kind).tobytes()
