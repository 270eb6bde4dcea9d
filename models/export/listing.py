"""A lowered model as statements and arrays, which read the same in C and in Python but for their punctuation.

Names start with `N_`, for which each language puts its own prefix. `s` holds the terms that read only the
problem, `t` the others, and `i` is an instance.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from kernelrank.core.errors import InputError
from kernelrank.core.expr.program import Floats, Indices
from kernelrank.core.records.signature import Field
from kernelrank.core.records.trees import Ensemble
from kernelrank.models.export.small import BEHIND, KEPT, MOST_ACTIVATION, SmallModel
from kernelrank.models.model import Model
from kernelrank.models.native.lowered import Condition, LoweredModel, When, ranks, thresholds
from kernelrank.models.native.lowering import Graph, Unsupported
from kernelrank.models.ranking import UNCALIBRATED_SHORTLIST, WIDE_SHORTLIST

_DEEPEST = 4  # calls in one statement
_LANES = 8  # candidates that walk a tree together, so that none waits for a load
_NEED_QUERY = ("GIVE_UP", "TEXT_NUMBER", "TEXT_LT", "TEXT_IN")


def number(value: float) -> str:
    """The shortest spelling that reads back as the same float64."""
    if math.isnan(value):
        return "N_null"
    plain = str(int(value)) if value == int(value) and abs(value) < 2**31 else repr(float(value))
    return min(plain, np.format_float_scientific(value, trim="-", exp_digits=1).replace("+", ""), key=len)


class _Statements:
    """Spells the nodes of a graph. One that is used once stands where it is used."""

    def __init__(self, graph: Graph, inputs: int, roots: Sequence[int]) -> None:
        self._graph, nodes = graph, graph.nodes
        needed = graph.under(roots)
        self._uses = Counter([*roots, *(arg for index in needed for arg in nodes[index].args)])
        # What candidates share is computed once, however few its uses.
        self._shared = {*roots, *(arg for i in needed if nodes[i].per_lane for arg in nodes[i].args)}
        self._scalars: dict[int, str] = {}
        self.arrays: dict[str, Floats | Indices] = {}
        self.ops = {nodes[index].op for index in needed}
        self.scalar_count, self.temporary_count = inputs, 0
        self._tables = {i: self._table(graph.tables[i]) for i in needed if nodes[i].op == "table"}

    def _table(self, values: Floats) -> str:
        name = f"N_table{len(self.arrays)}"
        distinct, places = np.unique(values, return_inverse=True)
        if sum(len(number(value)) for value in values) <= 4 * len(values):
            self.arrays[name] = values
            return f"{name}[i]"
        self.arrays |= {name: distinct, f"{name}i": places}
        return f"{name}[{name}i[i]]"

    def of(self, roots: Sequence[int], per_lane: bool) -> tuple[list[str], list[str]]:
        """The statements of that kind which `roots` need, and each root's value. Scalars must come first."""
        graph, lines = self._graph, list[str]()
        spelled, depth = (dict(self._scalars) if per_lane else self._scalars), Counter[int]()
        for index in graph.under(roots, spelled):
            node = graph.nodes[index]
            if node.op == "constant":
                value = number(graph.constants[index])
                spelled[index] = f"{value}.0" if value.lstrip("-").isdigit() else value
            elif not node.args:
                spelled[index] = self._tables.get(index) or f"s[{node.extra[0]}]"
            elif node.per_lane == per_lane:
                args = ["q"] * (node.op in _NEED_QUERY) + [spelled[arg] for arg in node.args]
                spelled[index] = call = f"N_{node.op.lower().replace('_', '')}({', '.join(args)})"
                depth[index] = 1 + max(depth[arg] for arg in node.args)
                if (
                    self._uses[index] > 1
                    or depth[index] >= _DEEPEST
                    or (index in self._shared and not per_lane)
                ):
                    spelled[index] = (
                        f"t[{len(lines)}]" if per_lane else f"s[{self.scalar_count + len(lines)}]"
                    )
                    depth[index] = 0
                    lines.append(f"{spelled[index]} = {call}")
        if per_lane:
            self.temporary_count = max(self.temporary_count, len(lines))
        else:
            self.scalar_count += len(lines)
        return lines, [spelled.get(root, "") for root in roots]


class Listing:
    """Everything that a template is filled with.

    Features are numbered anew: those of the problem alone, those of the knobs alone, and then those of both.
    `sections` name the parts of a template that this model needs.
    """

    def __init__(self, model: Model, typed: bool) -> None:
        if not model.lowers and not isinstance(model, SmallModel):
            raise InputError(
                "code cannot be generated from a ranker that was read from descriptors: name a .krm file"
            )
        model.trees.validate(len(model.features))
        try:
            lowered = LoweredModel(model, closed=True, typed=typed)
        except Unsupported as error:
            raise InputError(f"generated code cannot hold {error}: rewrite that rule or feature") from None
        self.model, self.signature, graph = model, lowered.signature, lowered.graph
        self._places, self.texts = lowered.lowering.places, list(lowered.lowering.texts)
        self.arrays: dict[str, Floats | Indices] = {}

        def kind(feature: int) -> int:
            node = lowered.features[feature]
            known = node in graph.tables and not np.isnan(graph.tables[node]).any()
            return 1 if known else 2 * graph.nodes[node].per_lane

        shared, known, paired = ([f for f in range(len(model.features)) if kind(f) == k] for k in range(3))
        rules = [rule for rule in lowered.conditions if rule.when != When.LIMITED_WORKSPACE]
        served = (
            graph("EQ", lowered.unknown, graph.constant(0)) if model.catalog.checked else graph.constant(1)
        )
        flags = {"valid": lowered.valid, "familiar": lowered.familiar, "served": served}
        own, pairs = ([lowered.features[f] for f in some] for some in (shared, paired))
        roots = [*flags.values(), *own, *pairs, *(rule.node for rule in rules)]
        statements = _Statements(graph, 2 * len(self._places), roots)

        lines, values = statements.of(roots, per_lane=False)
        self.flags = dict(zip(flags, values, strict=False))
        self.problem_lines = lines + _stores(values[len(flags) :][: len(own)])
        lines, values = statements.of(pairs, per_lane=True)
        self.pair_lines = lines + _stores(values)
        self.rules = [
            (lines, value) for rule in rules for lines, (value,) in [statements.of([rule.node], True)]
        ]
        self.arrays |= statements.arrays
        self.sections = statements.ops | ({"BUILT_IN"} if self.signature.built_in else set())
        # The distinct tables of usual texts and spellings, and the number of each field's.
        spelled = {f.name: (f.usual, f.spellings) for f in self.signature.fields if f.spellings}
        self.spellings = list({repr(table): table for table in spelled.values()}.values())
        self.spelled = {name: self.spellings.index(table) for name, table in spelled.items()}
        self.sections |= {"SPELLINGS"} if spelled else set()
        self.constants: dict[str, float] = {
            "count": len(model.catalog.labels),
            "scalars": statements.scalar_count + 1,
            "temporaries": statements.temporary_count + 1,
            "shared": len(shared),
            "known": len(known),
            "paired": len(paired),
            "lanes": _LANES,
            "wide": WIDE_SHORTLIST,
            "unsure": UNCALIBRATED_SHORTLIST * (model.shortlist_gap is None),
            "gap": model.shortlist_gap or 0,
            "base": model.trees.base,
        }
        self.arrays["N_declared"] = model.catalog.declared_order
        self._rules(graph, rules)

        cuts, places = thresholds(model.trees, len(model.features))
        if isinstance(model, SmallModel):
            self._screen(model, cuts, places)
        ranked = [cuts[f] for f in shared + paired]
        self.arrays["N_cuts"] = np.concatenate([[], *ranked])
        self.arrays["N_firstcut"] = np.cumsum([0, *map(len, ranked)])
        knob_ranks = [ranks(cuts[f], graph.tables[lowered.features[f]]) for f in known]
        self.arrays["N_knobranks"] = np.array(knob_ranks, dtype=np.intp).T.ravel()
        self._trees(model.trees, np.argsort(shared + known + paired), places, max(map(len, cuts), default=0))

    def slots(self, field: Field) -> list[int]:
        """Where each of its inputs goes in `s`, with its kind after it. What nothing reads goes to the end."""
        spare = int(self.constants["scalars"]) - 1
        return [self._places.get(name, spare) for name in field.inputs]

    def _rules(self, graph: Graph, rules: Sequence[Condition]) -> None:
        """A test is a rule with the knobs that it reads. Instances that must pass the same tests are a group."""
        tests: dict[tuple[int, bytes], tuple[int, int]] = {}  # each one's number, and an instance that has it
        needs: list[list[int]] = [[] for _ in self.model.catalog.labels]
        for r, rule in enumerate(rules):
            read = [graph.tables[i] for i in graph.under([rule.node]) if i in graph.tables]
            knobs = np.array(read).reshape(len(read), len(needs)).T
            for i in rule.members:
                needs[i].append(tests.setdefault((r, knobs[i].tobytes()), (len(tests), i))[0])
        groups = {own: g for g, own in enumerate(dict.fromkeys(map(tuple, needs)))}
        self.constants |= {"tests": len(tests), "groups": len(groups)}
        self.arrays |= {
            "N_testrule": _whole(r for r, _ in tests),
            "N_testinstance": _whole(i for _, i in tests.values()),
            "N_inferred": _whole(rule.when == When.NO_CANDIDATES for rule in rules),
            "N_needs": _whole(test for own in groups for test in own),
            "N_firstneed": np.cumsum([0, *map(len, groups)]),
            "N_group": _whole(groups[tuple(own)] for own in needs),
        }

    def _screen(self, model: SmallModel, cuts: list[Floats], places: Indices) -> None:
        """Its inputs keep all their cuts, and not only those that the trees use."""
        screen, trees = model.screen, model.trees
        for feature, own in enumerate(screen.cuts):
            cuts[feature], splits = own, trees.feature == feature
            places[splits] = ranks(own, trees.value[splits])
        for n, (layer, shift) in enumerate(zip(screen.layers, screen.shifts, strict=True)):
            self.arrays |= {f"N_weights{n}": layer[:, :-1].ravel(), f"N_biases{n}": layer[:, -1]}
            self.constants |= {f"width{n}": layer.shape[1] - 1, f"shift{n}": shift}
        self.constants |= {"lanes": KEPT, "behind": BEHIND, "ceiling": MOST_ACTIVATION}
        self.sections.add("SMALL")

    def _trees(self, trees: Ensemble, columns: Indices, places: Indices, most_rank: int) -> None:
        """Each tree's nodes by depth, so that the two children of a split are neighbours."""
        feature, left, right = trees.feature.tolist(), trees.left.tolist(), trees.right.tolist()
        order, steps, depths, leaf_counts = list[int](), list[int](), [], []
        for root in trees.roots.tolist():
            queue = [(root, 0)]
            for place, (node, depth) in enumerate(queue):
                order.append(node)
                steps.append((len(queue) - place) * (feature[node] >= 0))
                if feature[node] >= 0:
                    queue += [(left[node], depth + 1), (right[node], depth + 1)]
                if len(queue) > len(feature):
                    raise InputError("a tree of this model has a node with two parents: train again")
            depths.append(queue[-1][1])
            leaf_counts.append(len(queue) // 2 + 1)
        nodes, counts = _whole(order), _whole(leaf_counts)
        is_leaf, first_leaf = trees.feature[nodes] < 0, np.cumsum(counts) - counts
        columns_used = max(len(columns), *leaf_counts, 1)
        low, middle = max(columns_used - 1, 1).bit_length(), max(most_rank, 1).bit_length()
        splits = nodes[~is_leaf]
        packed = np.empty(len(nodes), dtype=np.intp)
        packed[is_leaf] = np.arange(counts.sum()) - np.repeat(first_leaf, counts)
        headroom = 2**middle - 1 - places[splits]
        packed[~is_leaf] = (_whole(steps)[~is_leaf] << middle | headroom) << low | columns[
            trees.feature[splits]
        ]
        self.constants |= {"trees": len(counts), "columns": columns_used, "low": low, "high": low + middle}
        self.arrays |= {"N_nodes": packed, "N_leaves": trees.value[nodes[is_leaf]]}
        self.arrays |= {"N_sizes": counts, "N_depths": _whole(depths)}


def _whole(values: Iterable[int]) -> Indices:
    return np.fromiter(values, dtype=np.intp)


def _stores(values: Sequence[str]) -> list[str]:
    return [f"f[{i}] = {value}" for i, value in enumerate(values)]


def identifiers(model: Model) -> list[Mapping[str, str]]:
    """For each instance, what other libraries call it. Empty if none has such a name."""
    ids = [({"kernel_id": i.kernel_id} if i.kernel_id else {}) | dict(i.ids) for i in model.catalog.instances]
    return [*ids] if any(ids) else []
