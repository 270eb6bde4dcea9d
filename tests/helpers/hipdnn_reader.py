"""Ranks kernels from a descriptor tree's files as hipDNN does, one value at a time, with none of our code."""

import hashlib
import json
import math
import operator
from functools import reduce
from pathlib import Path

from flatbuffers import encode, number_types, packer
from flatbuffers.table import Table

from helpers import hipdnn_bench

NUMERIC = {
    "+": lambda *a: reduce(operator.add, a, 0.0),
    "*": lambda *a: reduce(operator.mul, a, 1.0),
    "-": lambda *a: -a[0] if len(a) == 1 else a[0] - a[1],
    "/": lambda a, b: a / b,
    "%": math.fmod,
    "ceil_div": lambda a, b: float(math.ceil(a / b)),
    "divisible": lambda a, b: math.fmod(a, b) == 0,
    "min": lambda *a: min(a),
    "max": lambda *a: max(a),
    "abs": abs,
    "pow": math.pow,
    "log2": math.log2,
    "rsqrt": lambda a: 1 / math.sqrt(a),
    "<": lambda *a: all(map(operator.lt, a, a[1:])),
    "<=": lambda *a: all(map(operator.le, a, a[1:])),
    ">": operator.gt,
    ">=": operator.ge,
}


def same(a, b):
    return (type(a) is bool) == (type(b) is bool) and a == b


OTHERS = {
    "==": same,
    "!=": lambda a, b: not same(a, b),
    "!": lambda a: not a,
    "!!": bool,
    "in": lambda a, b: a in b if type(b) is str else any(same(a, item) for item in b),
}


def evaluate(node, names):
    """`names` also keeps the value of each call, since a signature repeats its terms many times."""
    if isinstance(node, str):
        return node[1:] if node.startswith("$$") else names.get(node[1:]) if node.startswith("$") else node
    if isinstance(node, list):
        return [evaluate(item, names) for item in node]
    if not isinstance(node, dict):
        assert not isinstance(node, float), "hipDNN would print this literal, and so hash it, differently"
        return node
    if id(node) not in names:
        names[id(node)] = call(node, names)
    return names[id(node)]


def call(node, names):
    ((op, args),) = node.items()
    args = args if isinstance(args, list) else [args]
    if op == "if":
        while len(args) > 1:
            condition = evaluate(args[0], names)
            if condition is None or condition:
                return None if condition is None else evaluate(args[1], names)
            args = args[2:]
        return evaluate(args[0], names) if args else None
    values = evaluate(args, names)
    if op == "value_or_default":
        return values[1] if values[0] is None else values[0]
    if op in ("and", "or"):
        deciding = [v for v in values if v is not None and bool(v) == (op == "or")]
        return deciding[0] if deciding else None if None in values else values[-1]
    if op in ("present", "not_present"):
        return all((value is None) == (op == "not_present") for value in values)
    if None in values:
        return None
    if op in OTHERS:
        return OTHERS[op](*values)
    try:
        result = NUMERIC[op](*map(float, values))
    except (ArithmeticError, ValueError):
        return None
    return result if math.isfinite(result) else None


def field(table, slot):
    return table.Offset(4 + 2 * slot)


def vector(table, slot, flags):
    return table.GetVectorAsNumpy(flags, field(table, slot)).tolist()


class Reader:
    def __init__(self, root):
        self.ued, self.kernels = hipdnn_bench.engine(root)
        listed = [i for ids in self.ued["sort_kernel_catalog"].values() for i in ids]
        found = {path: json.loads(path.read_text()) for path in Path(root).rglob("*.uhd.json")}
        ((path, self.uhd),) = [(p, u) for p, u in found.items() if u["id"] in listed and "tree_data" in u]
        assert self.uhd["trained_against"]["ued"]["id"] == self.ued["id"]
        assert (self.uhd["objective"], self.uhd["score"]["transform"]) == ("max", "log")
        data = (path.parent / self.uhd["tree_data"]["artifact"]).read_bytes()
        assert data[4:8] == b"HGBM" and hashlib.sha256(data).hexdigest() == self.uhd["tree_data"]["hash"]
        terms = {}
        text = json.dumps(self.uhd["features_signature"])
        self.signature = json.loads(text, object_hook=lambda term: terms.setdefault(json.dumps(term), term))
        text = json.dumps(self.signature, separators=(",", ":"), sort_keys=True, ensure_ascii=False)
        model = Table(data, encode.Get(packer.uoffset, data, 0))
        hashed = "sha256:" + hashlib.sha256(text.encode()).hexdigest()[:16]
        assert hashed == self.uhd["features_hash"] == model.String(model.Pos + field(model, 2)).decode()
        assert model.GetSlot(6, 0, number_types.Int32Flags) == len(self.signature)
        self.base = model.GetSlot(10, 0.0, number_types.Float64Flags)
        start, count = model.Vector(field(model, 0)), model.VectorLen(field(model, 0))
        tables = [Table(data, model.Indirect(start + 4 * i)) for i in range(count)]
        whole, real = number_types.Int32Flags, number_types.Float64Flags
        kinds = list(enumerate((whole, real, whole, whole, real)))
        assert all(table.Vector(field(table, slot)) % 8 == 0 for table in tables for slot in (1, 4))
        self.trees = [[vector(table, slot, flags) for slot, flags in kinds] for table in tables]

    def raw(self, row):
        total = 0.0
        for features, thresholds, left, right, leaves in self.trees:
            node = 0
            while left[node] != -1:
                node = left[node] if row[features[node]] <= thresholds[node] else right[node]
            total += leaves[node]
        return total + self.base

    def rank(self, graph, candidates, device):
        """The names of `candidates`, best first. `device` has hipDNN's names, without their prefix."""
        shared = hipdnn_bench.graph_features(graph) | {f"device.{k}": v for k, v in device.items()}
        scored = []
        for kernel in self.kernels:
            if kernel["name"] in candidates:
                names = shared | {f"kernel.{knob}": kernel["metadata"][knob] for knob in self.ued["knobs"]}
                row = evaluate(self.signature, names)
                assert all(isinstance(value, int | float) for value in row), (
                    f"a null feature for {kernel['name']}"
                )
                result = math.exp(self.raw(row))
                assert 0 < result < math.inf
                scored.append((kernel["name"], result))
        return [
            name for name, _ in sorted(scored, key=lambda entry: -entry[1])
        ]  # ties stay in declared order
