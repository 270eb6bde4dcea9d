"""A passed-through graph seen as a matrix product, which gives its ranker the features of tiled kernels."""

import re

from kernelrank.core.records.operation import Operation
from kernelrank.core.records.problem import Problem
from kernelrank.hipdnn.graphs.schema import NODE_TYPES

_SIDES = ("gemm_count", "gemm_m", "gemm_n", "gemm_k", "run_k")
_ATTENTION = ("q.dims[0] * q.dims[1]", "q.dims[2]", "k.dims[2]", "q.dims[3]", "gemm_k")
_VIEWS = {
    "ConvolutionFwdAttributes": (
        "x.dims[1] / w.dims[1]", "y.numel / y.dims[1]", "w.dims[0] / gemm_count", "w.numel / w.dims[0]",
        "w.dims[1]",
    ),
    "ConvolutionBwdAttributes": (
        "dx.dims[1] / w.dims[1]", "dx.numel / dx.dims[1]", "w.dims[1]", "w.numel / dx.dims[1]",
        "w.dims[0] / gemm_count",
    ),
    "ConvolutionWrwAttributes": (
        "x.dims[1] / dw.dims[1]", "dw.dims[0] / gemm_count", "dw.numel / dw.dims[0]", "dy.numel / dy.dims[1]",
        "gemm_k",
    ),
    "MatmulAttributes": ("c.numel / c.dims[-2] / c.dims[-1]", "c.dims[-2]", "c.dims[-1]", "a.dims[-1]", "gemm_k"),
    "SdpaAttributes": _ATTENTION,
    "SdpaBackwardAttributes": _ATTENTION,
}  # fmt: skip
_BY_CODE = {NODE_TYPES.index(kind) + 1: view for kind, view in _VIEWS.items()}


def matrix_view(op: str, example: Problem) -> Operation | None:
    """By the first node of `example` that multiplies matrices. None if no node does."""
    names = example.fields
    nodes = (f"graph.nodes[{i}]." for i in range(names.get("graph.node_count", 0)))
    if (node := next((node for node in nodes if names.get(node + "type") in _BY_CODE), None)) is None:
        return None
    read: set[str] = set()

    def whole_name(found: re.Match[str]) -> str:
        role, part, index = found.groups()
        if index:
            part += f"[{int(index) % names.get(f'{node}{role}.rank', 4)}]"
        read.add(f"{node}{role}.{part}")
        return f"{node}{role}.{part}"

    texts = [
        re.sub(r"(\w+)\.(\w+)(?:\[(.+?)\])?", whole_name, text) for text in _BY_CODE[names[node + "type"]]
    ]
    return Operation(op, sorted(read), features=dict(zip(_SIDES, texts, strict=True)))
