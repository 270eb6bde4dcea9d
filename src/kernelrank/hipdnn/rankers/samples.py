"""Sample problems for an engine's graphs, on which a shipped ranker is checked."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from kernelrank.core.errors import InputError
from kernelrank.core.records.dtypes import canonical_dtype
from kernelrank.core.records.problem import Problem
from kernelrank.hipdnn.descriptors.engine import Kernel
from kernelrank.hipdnn.graphs.graph import ALIASES
from kernelrank.hipdnn.graphs.schema import DTYPE_CODES
from kernelrank.hipdnn.rankers.shipped import ShippedModel
from kernelrank.ops.conv.problem import CONV_OPS
from kernelrank.ops.parse import parse_problem

# n, c, k, extent, filter, stride, groups: a stem, pointwise, dense, strided, grouped and depthwise layer.
_LAYERS = (
    (8, 3, 64, 224, 7, 2, 1),
    (32, 256, 64, 56, 1, 1, 1),
    (32, 128, 128, 28, 3, 1, 1),
    (1, 256, 512, 14, 3, 2, 1),
    (64, 128, 128, 56, 3, 1, 32),
    (16, 96, 96, 112, 3, 2, 96),
)
_MATRICES = ((4096, 1, 4096, "TN"), (128, 256, 64, "NT"), (4096, 1024, 512, "NN"), (8192, 8192, 8192, "TT"))


def sample_problems(model: ShippedModel, kernels: Sequence[Kernel]) -> Iterator[Problem]:
    op = model.catalog.op
    stated = {canonical_dtype(str(kernel.metadata.get("dtype"))) for kernel in kernels}
    dtypes = sorted(DTYPE_CODES.keys() & stated) or list(model.choices.get("dtype", ["bf16"]))
    if op == "gemm":
        for dtype in dtypes:
            yield from (
                parse_problem({"op": op, "dtype": dtype, "m": m, "n": n, "k": k, "trans": trans})
                for m, n, k, trans in _MATRICES
            )
    elif op in CONV_OPS:
        seen = 3 if any(str(entry).endswith(".dims[4]") for entry in model.features.values()) else 2
        rank = int(model.ranges.get("spatial_dims", [seen])[-1])
        layouts = sorted(
            {str(k.metadata.get("layout", "NHWC")) for k in kernels} & {"NHWC", "NCHW", "NDHWC", "NCDHW"}
        )
        for dtype in dtypes:
            for layer in _LAYERS:
                yield parse_problem(_layer(op, dtype, (layouts or ["NHWC"])[-1], rank, layer))
        for kernel in kernels:
            with suppress(InputError, TypeError):  # the fields may mean something else in this engine
                yield from _baked_for(kernel, op, dtypes[0], rank)
    elif model.ranges:
        # Passed-through graphs cannot be made up, but the ends of the training ranges can be scored.
        for end in (0, 1):
            values = {ALIASES.get(name, name): ends[end] for name, ends in model.ranges.items()}
            aliases = {alias: values[name] for alias, name in ALIASES.items() if name in values}
            yield parse_problem(
                {**values, **aliases, **{k: v[0] for k, v in model.choices.items()}, "op": op}
            )


def _layer(op: str, dtype: str, layout: str, rank: int, layer: Sequence[int]) -> dict[str, Any]:
    n, c, k, extent, size, stride, groups = layer
    axes = {"input": extent, "filter": size, "stride": stride, "pad": size // 2, "dilation": 1}
    counts = {"op": op, "dtype": dtype, "layout": layout, "n": n, "c": c, "k": k, "groups": groups}
    return counts | {name: [value] * rank for name, value in axes.items()}


def _baked_for(kernel: Kernel, op: str, dtype: str, rank: int) -> Iterator[Problem]:
    baked = kernel.metadata
    if any(baked.get(name) for name in ("filter_h", "stride_h", "cpg")):
        layer = (8, 32 * (baked.get("cpg") or 8), 32 * (baked.get("kpg") or 8), 28, 3, 1, 32)
        fields = _layer(op, baked.get("dtype", dtype), baked.get("layout", "NHWC"), rank, layer)
        for name in ("filter", "stride", "pad", "dilation"):
            fields[name] = [baked.get(f"{name}_{axis}") or fields[name][0] for axis in "dhw"[-rank:]]
        yield parse_problem(fields)
