"""Seeded samples of real networks' layers, and the regime that each belongs to."""

import random

from kernelrank.core.records.problem import Problem
from kernelrank.ops.conv.networks import conv_layers
from kernelrank.ops.gemm.sampling import linear_layers
from kernelrank.ops.parse import parse_problem

OPERATIONS = ("conv_fwd", "conv_dgrad", "conv_wgrad", "gemm")
LAYERS = 100
BATCHES = (1, 8, 32, 32, 128, 128)
TOKENS = (1, 16, 128, 512, 2048, 8192)
MAX_BYTES, MAX_FLOPS = 2**30, 1e12


def fits(problem: Problem, max_bytes: float = MAX_BYTES, max_flops: float = MAX_FLOPS) -> bool:
    return float(problem.variables["bytes"]) <= max_bytes and float(problem.variables["flops"]) <= max_flops


def layer_of(problem: Problem) -> str:
    """What a problem has in common with the same layer at another batch size or token count."""
    f = problem.fields
    if problem.op == "gemm":
        return str((f["trans"], f["m"], f["n" if f["trans"] == "NT" else "k"]))
    return str([value for name, value in sorted(f.items()) if name not in ("n", "dtype")])


def _draw(op: str, dtype: str, rng: random.Random) -> Problem:
    if op != "gemm":
        return rng.choice(_CONVS).problem(op, dtype, "NHWC", rng.choice(BATCHES))
    (outputs, inputs), tokens = rng.choice(_LINEARS), rng.choice(TOKENS)
    passes = [("TN", outputs, tokens, inputs)] * 2
    if tokens >= 512:  # nobody trains on fewer
        passes += [("NN", inputs, tokens, outputs), ("NT", inputs, outputs, tokens)]
    return parse_problem(
        dict(zip(("trans", "m", "n", "k"), rng.choice(passes), strict=True), op=op, dtype=dtype)
    )


def real_layers(op: str, count: int, seed: int = 0, dtype: str = "bf16") -> list[Problem]:
    """Distinct layers, each at a random batch size or token count. All three directions get the same ones."""
    rng, found = random.Random(seed), dict[str, Problem]()
    while len(found) < count:
        if fits(problem := _draw(op, dtype, rng)):
            found.setdefault(layer_of(problem), problem)
    return list(found.values())


def depthwise_7x7(op: str, dtype: str = "bf16") -> Problem:
    """ConvNeXt-L's first stage."""
    sizes = {"n": 128, "c": 192, "k": 192, "groups": 192, "input": [56, 56], "filter": [7, 7], "pad": [3, 3]}
    return parse_problem({"op": op, "dtype": dtype, "layout": "NHWC"} | sizes)


def regime(problem: Problem) -> str:
    f = problem.fields
    if problem.op == "gemm":
        if any(f[name] % 8 for name in "mk") or (f["trans"] == "NT" and f["n"] % 8):
            return "odd extents"
        if f["trans"] != "TN":
            return {"NN": "data gradient", "NT": "weight gradient"}[f["trans"]]
        return "1 to 16 tokens" if f["n"] <= 16 else "128 to 512 tokens" if f["n"] <= 512 else "2048+ tokens"
    if f["groups"] > 1:
        return "depthwise" if f["groups"] == f["c"] else "grouped"
    if f["c"] % 8 or f["k"] % 8:
        return "odd channels"
    if len(f["input"]) != 2:
        return "1-D and 3-D"
    return "strided" if max(f["stride"]) > 1 else "1x1" if max(f["filter"]) == 1 else "3x3 and larger"


_CONVS, _LINEARS = conv_layers(), list(dict.fromkeys(linear_layers()))
