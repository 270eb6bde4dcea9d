"""The problems of `kernelrank demo`: data gradients of small networks' convolutions."""

from kernelrank.core.records.problem import Problem
from kernelrank.ops import EXAMPLE_OP
from kernelrank.ops.conv.networks import network_layers

_NETWORKS = (
    "mobilenet-v1", "mobilenet-v2", "mobilenet-v3", "shufflenet-v2", "squeezenet", "regnetx-400mf",
    "efficientnet-b0", "resnet18", "convnext-t",
)  # fmt: skip


def demo_problems(on_cpu: bool) -> list[Problem]:
    """Small enough that a few hundred are timed within about a minute."""
    dtype, batches, most_flops = ("fp32", (1, 2), 3e7) if on_cpu else ("bf16", (8, 32, 128), 5e10)
    layers = {
        layer for name in _NETWORKS for size in (96, 128, 160, 224) for layer in network_layers(name, size)
    }
    problems = {layer.problem(EXAMPLE_OP, dtype, "NHWC", n) for layer in layers for n in batches}
    return sorted((p for p in problems if float(p.variables["flops"]) <= most_flops), key=lambda p: p.key)
