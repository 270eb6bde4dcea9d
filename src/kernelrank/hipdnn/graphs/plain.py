"""The tensors of a convolution or a GEMM as hipDNN states them, and the problem that such tensors make.

hipDNN's matrices are row-major and ours column-major. The same memory is then the transposed product: its
M is our n, its N our m, and its A and B are our b and a.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kernelrank.core.errors import InputError, brief
from kernelrank.core.expr.expressions import Expr, substitute
from kernelrank.core.records.problem import Problem, Scalar
from kernelrank.hipdnn.graphs.schema import CONV_PARAMETERS, DTYPE_NAMES, NODE, OPERATIONS
from kernelrank.ops.conv.problem import CONV_OPS
from kernelrank.ops.parse import parse_problem

_CROSS_CORRELATION = 2
_OPPOSITES = {"m": "n", "n": "m", "lda": "ldb", "ldb": "lda", "trans_a": "trans_b", "trans_b": "trans_a"}

# What `exchanged` does to the variables of a GEMM of one type.
_EXCHANGED: dict[str, Expr] = {name: f"${other}" for name, other in _OPPOSITES.items()} | {
    "trans": {"if": [{"==": ["$trans", "NT"]}, "TN", {"==": ["$trans", "TN"]}, "NT", "$trans"]}
}


class NotPlain(InputError):
    """The graph is valid, but our problems cannot say what it says."""


class Tensor(NamedTuple):
    dtype: str
    dims: list[int]
    strides: list[int]


def tensors_of(problem: Problem) -> list[Tensor]:
    """In the order of the operation's roles."""
    f = problem.fields
    if problem.op in CONV_OPS:
        outputs = [int(problem.variables[name]) for name in ("do", "ho", "wo")][-len(f["input"]) :]
        shapes = (
            (f["dtype"], [f["n"], f["c"], *f["input"]]),
            (f.get("dtype_dw", f["dtype"]), [f["k"], f["c"] // f["groups"], *f["filter"]]),
            (f["dtype"], [f["n"], f["k"], *outputs]),
        )
        return [Tensor(dtype, dims, _packed(dims, f["layout"])) for dtype, dims in shapes]
    return [
        _matrix(f, "nk", f["trans"][1], "ldb", "dtype_b"),
        _matrix(f, "km", f["trans"][0], "lda", "dtype"),
        _matrix(f, "nm", "N", "ldd" if "ldd" in f else "ldc", "dtype_c"),
    ]


def _matrix(gemm: Mapping[str, Any], sides: str, trans: str, ld: str, dtype: str) -> Tensor:
    rows, columns = (gemm[side] for side in sides)
    outer, inner = (columns, rows) if trans == "T" else (rows, columns)
    if (leading := gemm.get(ld, inner)) < inner:
        raise InputError(f"{ld} ({leading}) is below the {inner} elements of a column: correct it", ld)
    steps = [1, leading] if trans == "T" else [leading, 1]
    return Tensor(gemm.get(dtype, gemm["dtype"]), [gemm["batch"], rows, columns], [outer * leading, *steps])


def _axes(rank: int) -> str:
    return "NC" + "DHW"[5 - rank :]


def _packed(dims: Sequence[int], layout: str) -> list[int]:
    extent = dict(zip(_axes(len(dims)), dims, strict=True))
    return [math.prod(extent[inner] for inner in layout.partition(axis)[2]) for axis in extent]


def plain_problem(op: str, names: Mapping[str, Scalar]) -> Problem:
    """The problem of a graph whose only node is that of `op`."""
    tensors = [_named(names, role) for role in OPERATIONS[op].roles]
    problem = parse_problem({"op": op, **(_gemm(*tensors) if op == "gemm" else _conv(op, tensors, names))})
    stated, expected = tensors[2].dims, tensors_of(problem)[2].dims
    tail = -2 if op == "gemm" else 0
    if stated[tail:] != expected[tail:]:
        role = OPERATIONS[op].roles[2]
        raise InputError(f"{role} has dims {stated} where the other tensors give {expected}: correct them")
    return problem


def _named(names: Mapping[str, Scalar], role: str) -> Tensor:
    code: Any = names.get(f"{NODE}{role}.data_type")
    dims, strides = _list(names, f"{role}.dims"), _list(names, f"{role}.strides")
    if code not in DTYPE_NAMES or not 0 < len(dims) == len(strides):
        raise NotPlain(f"{role} needs dims, strides and one of the types {', '.join(DTYPE_NAMES.values())}")
    return Tensor(DTYPE_NAMES[code], dims, strides)


def _list(names: Mapping[str, Scalar], name: str) -> list[Any]:
    items: list[Any] = []
    while (key := f"{NODE}{name}[{len(items)}]") in names:
        value = names[key]
        items.append(int(value) if isinstance(value, float) and value.is_integer() else value)
    if not all(type(item) is int for item in items):
        raise InputError(f"{name} must list whole numbers, not {brief(items)}")
    return items


def _conv(op: str, tensors: Sequence[Tensor], names: Mapping[str, Scalar]) -> dict[str, Any]:
    x, w, y = tensors
    if not 3 <= len(x.dims) == len(w.dims) == len(y.dims) <= 5:
        raise InputError(
            f"a convolution's tensors must all have 3, 4 or 5 dims, not {[t.dims for t in tensors]}"
        )
    if w.dims[1] < 1 or x.dims[1] % w.dims[1]:
        raise InputError(f"the filter's {w.dims[1]} channels must divide the input's {x.dims[1]}")
    if names.get(NODE + "conv_mode", _CROSS_CORRELATION) != _CROSS_CORRELATION:
        raise NotPlain("conv_mode must be CROSS_CORRELATION: flip the filter instead")
    if y.dtype != x.dtype or w.dtype not in (x.dtype, "fp32" if op == "conv_wgrad" else ""):
        raise NotPlain(f"the tensors are {x.dtype}, {w.dtype} and {y.dtype}: give them one type")
    return {
        "dtype": x.dtype,
        **({"dtype_dw": w.dtype} if op == "conv_wgrad" else {}),
        "layout": _layout(tensors),
        "n": x.dims[0],
        "c": x.dims[1],
        "k": w.dims[0],
        "groups": x.dims[1] // w.dims[1],
        "input": x.dims[2:],
        "filter": w.dims[2:],
        **{ours: _list(names, name) for ours, name in CONV_PARAMETERS.items()},
    }


def _layout(tensors: Sequence[Tensor]) -> str:
    def fits(tensor: Tensor, layout: str) -> bool:
        """An axis of extent 1 may carry any stride."""
        axes = zip(tensor.dims, tensor.strides, _packed(tensor.dims, layout), strict=True)
        return all(extent == 1 or stated == packed for extent, stated, packed in axes)

    first = _axes(len(tensors[0].dims))
    last = "N" + first[2:] + "C"
    exact = [name for name in (last, first) if all(t.strides == _packed(t.dims, name) for t in tensors)]
    by_stride = "".join(axis for _, axis in sorted(zip(tensors[0].strides, first, strict=True), reverse=True))
    for layout in (*exact, last, first, by_stride):
        if all(fits(tensor, layout) for tensor in tensors):
            return layout
    raise NotPlain(
        f"the strides {[t.strides for t in tensors]} are not packed in one layout: "
        f"use {last} or {first} for all three"
    )


def _gemm(a: Tensor, b: Tensor, c: Tensor) -> dict[str, Any]:
    if min(len(t.dims) for t in (a, b, c)) < 2 or a.dims[-1] != b.dims[-2]:
        raise InputError(f"the dims {a.dims} and {b.dims} cannot be multiplied")
    if len({math.prod(t.dims[:-2]) for t in (a, b, c)}) > 1:
        raise NotPlain("a matrix is broadcast over the batch: give all three the same batch")
    shape: dict[str, Any] = {
        "m": b.dims[-1],
        "n": a.dims[-2],
        "k": a.dims[-1],
        "batch": math.prod(c.dims[:-2]),
    }
    trans = ""
    for tensor, name in ((b, "lda"), (a, "ldb"), (c, "ldc")):
        (rows, columns), (down, across) = tensor.dims[-2:], tensor.strides[-2:]
        transposed = name != "ldc" and down == 1 and (across != 1 or columns > 1)
        outer, inner, leading, step = (
            (columns, rows, across, down) if transposed else (rows, columns, down, across)
        )
        if (step != 1 and inner > 1) or (leading < inner and outer > 1):
            raise NotPlain(f"the strides {tensor.strides} are not those of a BLAS matrix: make them so")
        trans += "T" if transposed else "N"
        if leading > inner and outer > 1:
            shape[name] = leading
    return shape | {"trans": trans[:2], "dtype": b.dtype, "dtype_b": a.dtype, "dtype_c": c.dtype}


def exchanged(gemm: Problem) -> Problem:
    """The GEMM that has the same memory when its matrices are taken as row-major."""
    f = gemm.fields
    types = {
        "dtype": f.get("dtype_b", f["dtype"]),
        "dtype_b": f["dtype"],
        "dtype_c": f.get("dtype_c", f["dtype"]),
    }
    return parse_problem(
        {_OPPOSITES.get(k, k): v for k, v in f.items()} | types | {"trans": f["trans"][::-1]}
    )


def exchanged_features(features: Mapping[str, Expr]) -> dict[str, Expr]:
    """Features that give for a GEMM what these give for the `exchanged` one."""
    return {name: substitute(feature, _EXCHANGED) for name, feature in features.items()}


def exchanged_values(seen: Mapping[str, Sequence[Any]]) -> dict[str, Sequence[Any]]:
    """A model's `ranges` or `choices`, had its GEMMs been `exchanged`."""
    turned = {"trans": sorted(text[::-1] for text in seen["trans"])} if "trans" in seen else {}
    return {_OPPOSITES.get(name, name): values for name, values in seen.items()} | turned
