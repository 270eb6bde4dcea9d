"""What hipDNN does with FlatBuffers and expressions, for the stand-in bench: the standard library alone."""

import math
import operator
import struct
from functools import reduce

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


class Table:
    def __init__(self, data, pointer=0):
        self.data, self.at = data, pointer + struct.unpack_from("<I", data, pointer)[0]
        layout = self.at - struct.unpack_from("<i", data, self.at)[0]
        self.offsets = struct.unpack_from(
            f"<{struct.unpack_from('<H', data, layout)[0] // 2}H", data, layout
        )[2:]

    def place(self, slot):
        return self.at + self.offsets[slot] if slot < len(self.offsets) and self.offsets[slot] else None

    def scalar(self, slot, code, default=0):
        return struct.unpack_from("<" + code, self.data, self.place(slot))[0] if self.place(slot) else default

    def vector(self, slot, code):
        """Of numbers, or with the code `table`, of tables."""
        start = self.place(slot) + self.scalar(slot, "I") + 4
        (count,) = struct.unpack_from("<I", self.data, start - 4)
        if code == "table":
            return [Table(self.data, start + 4 * i) for i in range(count)]
        return list(struct.unpack_from(f"<{count}{code}", self.data, start))


def union(table, slot, codes):
    """The vector in a union, whose tag picks one of the type `codes`."""
    tag = table.scalar(slot, "B")
    return Table(table.data, table.place(slot + 1)).vector(0, codes[tag - 1]) if tag else []


def compact_tree(tree, shared_thresholds):
    """As node arrays, with the leaves after the splits."""
    features, places, left, right = (union(tree, slot, "bBhHi") for slot in (7, 9, 11, 13))
    leaves = union(tree, 18, "fd")
    left, right = (
        [c if c >= 0 else len(features) + ~c for c in side] + [-1] * len(leaves) for side in (left, right)
    )
    return features, [shared_thresholds[i] for i in places], left, right, [0.0] * len(features) + leaves


def tree_scores(data, rows):
    """The raw score of each row, by a `model.bin` of node arrays or compact trees."""
    model, totals = Table(data), [0.0] * len(rows)
    shared_thresholds = union(model, 13, "fd")
    for tree in model.vector(0, "table"):
        arrays = (
            compact_tree(tree, shared_thresholds) if tree.place(19) else map(tree.vector, range(5), "idiid")
        )
        features, thresholds, left, right, leaves = arrays
        for i, row in enumerate(rows):
            node = 0
            while left[node] != -1:
                node = left[node] if row[features[node]] <= thresholds[node] else right[node]
            totals[i] += leaves[node]
    return [total + model.scalar(3, "d") for total in totals]
