"""Seeded problems that reach every corner of the convolution kernels, and NumPy's answer for them."""

import itertools
import random
from dataclasses import replace

import numpy as np

from kernelrank.core.errors import InputError
from kernelrank.ops.parse import parse_problem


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


def _windows(problem, x):
    """For each tap, what it reads of the padded x, by group."""
    f = problem.fields
    x_shape, _, y_shape = conv_shapes(problem)
    edges = [(0, 0), *zip(f["pad"], f["pad_end"], strict=True), (0, 0)]
    padded = np.pad(np.asarray(x, np.float64).reshape(x_shape), edges)
    for tap in itertools.product(*map(range, f["filter"])):
        axes = zip(tap, f["dilation"], f["stride"], y_shape[1:-1], strict=True)
        window = padded[:, *[slice(t * d, t * d + (o - 1) * s + 1, s) for t, d, s, o in axes]]
        yield tap, window.reshape(-1, f["groups"], f["c"] // f["groups"])


def numpy_fwd(problem, x, w):
    _, w_shape, y_shape = conv_shapes(problem)
    w = np.asarray(w, np.float64).reshape(problem.fields["groups"], -1, *w_shape[1:])
    terms = (np.einsum("pgc,gkc->pgk", window, w[:, :, *tap]) for tap, window in _windows(problem, x))
    return sum(terms).reshape(y_shape)


def numpy_wgrad(problem, x, dy):
    f = problem.fields
    dy = np.asarray(dy, np.float64).reshape(-1, f["groups"], f["k"] // f["groups"])
    dw = np.zeros(conv_shapes(problem)[1])
    for tap, window in _windows(problem, x):
        dw[:, *tap] = np.einsum("pgk,pgc->gkc", dy, window).reshape(f["k"], -1)
    return dw


def gemm(dtype="fp32", **fields):
    return parse_problem({"op": "gemm", "dtype": dtype, "m": 16, "n": 16, "k": 16} | fields)


def awkward_gemms(dtype, count, seed=0, scale=1):
    """Ragged tiles, every transpose, batches, odd extents, a long K and padded columns."""
    rng, found = random.Random(seed), {}
    while len(found) < count:
        trans, unit = ("NN", "NT", "TN", "TT")[len(found) % 4], rng.choice([1, 2, 4, 8, 8, 8])
        m, n, k = (unit * rng.randint(1, rng.choice([3, 80 * scale // unit])) for _ in range(3))
        k *= rng.choice([1, 1, 9 * scale])
        m += trans[0] == "T" and rng.random() < 0.3
        fields = {"m": m, "n": n, "k": k, "trans": trans, "batch": rng.choice([1, 1, 2, 3])}
        if rng.random() < 0.3:
            fields |= {"lda": (k if trans[0] == "T" else m) + unit, "ldb": (n if trans[1] == "T" else k) + 8}
        found[gemm(dtype, **fields)] = 1
    return list(found)


def gemm_operands(problem, a, b):
    """Column-major buffers, of NumPy or PyTorch, as views of [batch, m, k] and [batch, k, n]."""
    f = problem.fields
    for buffer, (rows, columns), trans in zip((a, b), ("mk", "kn"), f["trans"], strict=True):
        rows, columns = (f[columns], f[rows]) if trans == "T" else (f[rows], f[columns])
        stored = buffer.reshape(f["batch"], columns, -1)[:, :, :rows]
        yield stored if trans == "T" else stored.mT


def numpy_gemm(problem, a, b):
    left, right = gemm_operands(problem, np.asarray(a, np.float64), np.asarray(b, np.float64))
    return (left @ right).mT


NUMPY = {"conv_fwd": numpy_fwd, "conv_dgrad": numpy_dgrad, "conv_wgrad": numpy_wgrad, "gemm": numpy_gemm}


def awkward(op, dtype, count, seed=0, scale=1):
    if op == "gemm":
        return awkward_gemms(dtype, count, seed, scale)
    return awkward_convs(op, dtype, count, seed, scale)


def _stretched(problem, rng):
    """The problem with a longer K or a common geometry, which splits and fixed filters need."""
    f = problem.to_json()
    if problem.op == "gemm":
        sizes = {"m": f["m"] * rng.choice([1, 3]), "n": f["n"] * rng.choice([1, 3]), "k": f["k"]}
        sizes["k"] += 8 * rng.randint(0, 1800)
        return gemm(f["dtype"], trans=f["trans"], batch=f["batch"], **sizes)
    if f["groups"] == f["c"] == f["k"] and len(f["input"]) == 2:
        size, stride = rng.choice([3, 3, 5, 7, 8, 13, 31]), rng.choice([1, 1, 2])
        f |= {"filter": [size] * 2, "stride": [stride] * 2, "dilation": [1, 1], "pad": [size // 2] * 2}
        f["pad_end"] = [size // 2, size // 2 + 1]
    elif f["groups"] == 1:
        f["c"], f["k"] = rng.choice([f["k"], f["c"], 3, 8 * f["c"]]), rng.choice([f["k"], f["c"], 3])
        if problem.op == "conv_dgrad" and f["c"] == 3 and rng.random() < 0.5:  # a patch embedding
            size = rng.choice([4, 8, 14])
            f["input"][-1] *= size
            f["filter"][-1] = f["stride"][-1] = size
            f["dilation"][-1], f["pad"][-1], f["pad_end"][-1] = 1, 0, 0
    if problem.op == "conv_wgrad":
        v = problem.variables
        f["n"] += int(2 ** rng.uniform(6, 18.5)) // (v["do"] * v["ho"] * v["wo"])
    return parse_problem(f)


def covering(catalog, dtype):
    """Awkward problems, and then as many stretched ones as it takes for every instance to serve one."""
    rng, chosen = random.Random(0), awkward(catalog.op, dtype, 100, scale=3)
    missing = tuple(instance for instance in catalog.instances if instance.knobs["element"] == dtype)
    problems = list(chosen)
    for seed in range(1, 40):
        served = replace(catalog, instances=missing).serves(problems)
        left = np.ones(len(missing), bool)
        while (gains := served[:, left].sum(1)).any():
            chosen.append(problems[gains.argmax()])
            left &= ~served[gains.argmax()]
        if not (missing := tuple(itertools.compress(missing, left))):
            break
        longer = (_stretched(problem, rng) for problem in awkward(catalog.op, dtype, 400, seed, scale=3))
        problems = [problem for problem in longer if problem.variables["bytes"] < 2**28]
    return list(dict.fromkeys(chosen))
