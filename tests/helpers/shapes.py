"""Seeded problems that reach every corner of the convolution kernels, and NumPy's answer for them."""

import itertools
import random

import numpy as np

from kernelrank.core.errors import InputError
from kernelrank.core.problem import parse_problem


def conv(op="conv_dgrad", dtype="fp32", **fields):
    base = {"op": op, "dtype": dtype, "layout": "NHWC", "n": 1, "c": 16, "k": 16}
    return parse_problem(base | {"input": [8, 8], "filter": [3, 3]} | fields)


def awkward_convs(op, dtype, count, seed=0, scale=1):
    """Ragged tiles, groups, depthwise, 1-D to 3-D, stride with dilation, uneven padding and odd channels."""
    rng, found = random.Random(seed), {}
    while len(found) < count:
        rank = rng.choice([1, 2, 2, 2, 2, 3])
        kind = ("dense", "grouped", "depthwise", "dense", "multiplier", "depthwise", "deep")[len(found) % 7]
        unit = rng.choice([1, 2, 4, 8, 8, 8])
        groups, cg, kg = rng.randint(2, 5), unit * rng.randint(1, 9), unit * rng.randint(1, 9)
        if kind == "dense":
            groups, cg = 1, unit * rng.randint(1, 12 * scale)
        elif kind == "deep":
            groups, cg, kg = rng.choice([1, 2]), 8 * rng.randint(1, 9), 8 * rng.randint(10, 140 * scale)
        elif kind != "grouped":
            groups, cg, kg = unit * rng.randint(2, 17), 1, 1 if kind == "depthwise" else rng.randint(2, 3)
        fields = {"input": [rng.randint(1, (40, 12 * scale, 7)[rank - 1]) for _ in range(rank)]}
        style = rng.choice(["pointwise", "square", "square", "free", "free", "free"])
        if style == "free":
            for name, most in (("filter", 5), ("stride", 4), ("dilation", 3)):
                fields[name] = [rng.randint(1, most if rank < 3 else most - 1) for _ in range(rank)]
        else:
            fields["filter"] = [
                1 if style == "pointwise" else rng.choice([3, 3, 5, 7][: 8 - 2 * rank])
            ] * rank
        if style != "pointwise":
            fields |= {name: [rng.randint(0, 4) for _ in range(rank)] for name in ("pad", "pad_end")}
        try:
            found[
                conv(op, dtype, n=rng.randint(1, 3), c=groups * cg, k=groups * kg, groups=groups, **fields)
            ] = 1
        except InputError:
            continue
    return list(found)


def conv_shapes(problem):
    """The channels-last shapes of x, w and y."""
    f, v = problem.fields, problem.variables
    outputs = [v["do"], v["ho"], v["wo"]][-len(f["input"]) :]
    return (
        (f["n"], *f["input"], f["c"]),
        (f["k"], *f["filter"], f["c"] // f["groups"]),
        (f["n"], *outputs, f["k"]),
    )


def numpy_dgrad(problem, dy, w):
    f = problem.fields
    x_shape, w_shape, y_shape = conv_shapes(problem)
    groups = f["groups"]
    dy = np.asarray(dy, np.float64).reshape(*y_shape[:-1], groups, -1)
    w = np.asarray(w, np.float64).reshape(groups, -1, *w_shape[1:])
    padded = np.zeros((f["n"], *map(sum, zip(f["input"], f["pad"], f["pad_end"], strict=True)), f["c"]))
    for tap in itertools.product(*map(range, f["filter"])):
        axes = zip(tap, f["dilation"], f["stride"], y_shape[1:-1], strict=True)
        window = [slice(t * d, t * d + (o - 1) * s + 1, s) for t, d, s, o in axes]
        padded[:, *window] += np.einsum("...gk,gkc->...gc", dy, w[:, :, *tap]).reshape(*y_shape[:-1], -1)
    return padded[:, *[slice(p, p + i) for p, i in zip(f["pad"], x_shape[1:-1], strict=True)]]
