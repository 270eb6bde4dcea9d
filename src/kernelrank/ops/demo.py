"""The work of `kernelrank demo`, chosen so that the choice of kernel matters and timing takes seconds."""

from random import Random

from kernelrank.core.records.problem import Problem
from kernelrank.ops.conv.networks import network_layers
from kernelrank.ops.parse import parse_problem

CPU_CATALOG, GPU_CATALOG = "gemm", "conv_dgrad"

_NETWORKS = (
    "mobilenet-v1", "mobilenet-v2", "mobilenet-v3", "shufflenet-v2", "squeezenet", "regnetx-400mf",
    "efficientnet-b0", "resnet18", "convnext-t",
)  # fmt: skip


def _small_gemms() -> set[Problem]:
    """From one column to square. A tile that suits one wastes most of its work on another, on any CPU."""
    random, problems = Random(0), set()
    for _ in range(5000):
        m, n, k = (round(2 ** random.uniform(*powers)) for powers in ((2, 9), (0, 7), (4, 9)))
        if m * n * k < 2e6:
            sizes = {"m": m, "n": n, "k": k, "batch": max(1, min(32, 500_000 // (m * n * k)))}
            trans = random.choice(("NN", "NT", "TN"))
            problems.add(parse_problem({"op": CPU_CATALOG, "dtype": "fp32", "trans": trans, **sizes}))
    return problems


def _network_layers() -> set[Problem]:
    layers = {
        layer for name in _NETWORKS for size in (96, 128, 160, 224) for layer in network_layers(name, size)
    }
    problems = {layer.problem(GPU_CATALOG, "bf16", "NHWC", n) for layer in layers for n in (8, 32, 128)}
    return {problem for problem in problems if float(problem.variables["flops"]) <= 5e10}


def demo_problems(on_cpu: bool) -> list[Problem]:
    return sorted(_small_gemms() if on_cpu else _network_layers(), key=lambda problem: problem.key)
