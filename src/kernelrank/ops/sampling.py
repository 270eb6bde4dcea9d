"""Random problems: layers of real networks, neighbours of a problem, and free draws.

Each function gives a problem's fields. A few draws are impossible, and the caller's parser refuses those.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from random import Random
from typing import Any

from kernelrank.core.records.problem import Problem
from kernelrank.ops.conv.networks import NETWORKS, linear_layers, network_layers
from kernelrank.ops.conv.problem import CONV_OPS

Fields = dict[str, Any]

# The fields in which AMD's engines record the geometry that a kernel is built for.
BAKED = (
    "cpg",
    "kpg",
    *(f"{name}_{axis}" for name in ("filter", "stride", "pad", "dilation") for axis in "dhw"),
)

_BATCHES = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_TOKENS = tuple(2**power for power in range(15))


@cache
def _linear_layers() -> list[tuple[int, int]]:
    return list(dict.fromkeys(linear_layers()))


def _between(random: Random, low: float, high: float) -> int:
    """Uniform in the logarithm."""
    return round(math.exp(random.uniform(math.log(low), math.log(high))))


def _aligned(random: Random, value: float) -> int:
    """Mostly a multiple of 8 or more, as in real use, but often enough not, since kernels branch on it."""
    multiple = random.choices((1, 2, 4, 8, 16, 32, 64), (2, 1, 1, 5, 3, 3, 3))[0]
    return max(round(value / multiple) * multiple if value >= multiple else round(value), 1)


def _scaled(random: Random, value: int) -> int:
    return _aligned(random, value * 2 ** random.uniform(-1, 1))


def _batch(random: Random) -> int:
    return random.choice(_BATCHES) if random.random() < 0.7 else _between(random, 1, 256)


def real(random: Random, op: str) -> Fields:
    if op == "gemm":
        (m, k), n = random.choice(_linear_layers()), random.choice(_TOKENS)
        # Column-major, a linear layer's forward pass, its data gradient and its weight gradient.
        trans, m, n, k = random.choices([("TN", m, n, k), ("NN", k, n, m), ("NT", k, m, n)], (2, 1, 1))[0]
        return {"m": m, "n": n, "k": k, "trans": trans}
    layers = network_layers(random.choice(NETWORKS))
    return vars(random.choice(layers)) | {"n": random.choice(_BATCHES)}


def neighbour(random: Random, fields: Mapping[str, Any], op: str) -> Fields:
    """Sizes move by up to a factor of two. Filter, stride, padding and the kind of grouping stay."""
    moved = {name: value for name, value in fields.items() if name not in ("lda", "ldb", "ldc", "ldd")}
    if op == "gemm":
        return moved | {
            name: _scaled(random, moved[name]) for name in random.sample("mnk", random.randint(1, 3))
        }
    changes = random.sample(("batch", "channels", "extents"), random.randint(1, 3))
    if "batch" in changes:
        moved["n"] = _batch(random)
    if "extents" in changes:
        scale, aspect = 2 ** random.uniform(-1, 1), random.choice((1, 1, 1, 0.75, 1.33, 2))
        *others, width = (extent * scale for extent in moved["input"])
        moved["input"] = [max(round(extent), 1) for extent in (*others, width * aspect)]
    if "channels" in changes:
        c, k, groups = moved["c"], moved["k"], moved["groups"]
        if groups > 1:
            more = max(_scaled(random, groups), 2)
            moved |= {"groups": more, "c": c // groups * more, "k": k // groups * more}
        else:  # an image's few channels are a fact of the input
            moved["c"] = c if c < 8 else _scaled(random, c)
            moved["k"] = moved["c"] if c == k and random.random() < 0.5 else _scaled(random, k)
    return moved


def scalar_neighbour(random: Random, fields: Mapping[str, Any], examples: Sequence[Problem]) -> Fields:
    """For an operation that we know nothing of: move only what differs between two of the user's problems."""
    other, moved = random.choice(examples).fields, dict(fields)
    for name, value in fields.items():
        theirs = other.get(name, value)
        if theirs != value and random.random() < 0.5:
            sizes = type(value) is type(theirs) is int and min(value, theirs) > 0
            moved[name] = theirs
            if sizes and random.random() < 0.7:  # between the two, keeping their common alignment
                step = math.gcd(value, theirs)
                moved[name] = _between(random, value / step, theirs / step) * step
    return moved


def free(random: Random, op: str) -> Fields:
    if op not in CONV_OPS:
        sizes = {name: _aligned(random, _between(random, 8, 16384)) for name in "mnk"}
        batch = 1 if random.random() < 0.8 else _between(random, 2, 256)
        return sizes | {"batch": batch, "trans": random.choice(("NN", "NT", "TN", "TT"))}
    rank = random.choices((1, 2, 3), (1, 18, 1))[0]
    side = _between(random, 4, (8192, 320, 96)[rank - 1])
    extents = [side if random.random() < 0.7 else _between(random, side / 2, side * 2) for _ in range(rank)]
    size = random.choices((1, 2, 3, 4, 5, 7, 9, 11), (30, 3, 35, 3, 12, 10, 4, 3))[0]
    window = [size if random.random() < 0.9 else random.choice((1, 3, 5, 7)) for _ in range(rank)]
    dilation = random.choices((1, 2, 3, 4), (88, 7, 2, 3))[0] if size > 1 else 1
    padded = random.random() < 0.8
    grouping = random.choices(("dense", "grouped", "depthwise"), (6, 2, 2))[0]
    c, k, groups = _aligned(random, _between(random, 3, 2048)), _aligned(random, _between(random, 8, 2048)), 1
    if grouping == "depthwise":
        groups = c = k
        k *= random.choices((1, 2), (19, 1))[0]
    elif grouping == "grouped":
        groups = random.choice((2, 3, 4, 8, 16, 32, 64))
        c, k = (groups * _aligned(random, max(total / groups, 2)) for total in (c, k))
    return {
        "n": _batch(random),
        "c": c,
        "k": k,
        "groups": groups,
        "input": extents,
        "filter": window,
        "stride": [random.choices((1, 2, 3, 4), (66, 28, 2, 4))[0]] * rank,
        "pad": [dilation * (f - 1) // 2 * padded for f in window],
        "dilation": [dilation] * rank,
    }


def baked(random: Random, op: str, geometry: Mapping[str, int]) -> Fields:
    """A real layer's sizes around a geometry that some kernel is built for. Its keys are among `BAKED`."""
    rank = 3 if geometry.get("filter_d", 1) > 1 else 2
    layer = real(random, op)
    while len(layer["input"]) != rank:
        layer = real(random, op)
    layer = neighbour(random, layer, op)
    for name in ("filter", "stride", "dilation", "pad"):
        if name == "pad":
            layer[name] = [d * (f - 1) // 2 for f, d in zip(layer["filter"], layer["dilation"], strict=True)]
        axes = zip("dhw"[-rank:], layer[name], strict=True)
        layer[name] = [geometry.get(f"{name}_{axis}", value) for axis, value in axes]
    if width := geometry.get("cpg") or geometry.get("kpg"):
        groups = max(max(layer["c"], layer["k"]) // width, 1)
        layer |= {"groups": groups} | {name: groups * geometry.get(f"{name}pg", width) for name in "ck"}
    return layer
