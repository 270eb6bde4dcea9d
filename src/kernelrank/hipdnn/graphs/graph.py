"""hipDNN graphs as problems, and back.

One convolution or matmul of one data type becomes our problem of that name. A matmul keeps hipDNN's own M
and N, which its kernels' `tile_m` and `tile_n` divide. So unlike in BLAS, `N` is row-major here.
Any other graph passes through: its `op` is its node types and its values are hipDNN's own `graph.` names.
"""

import math
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.problem import Problem, Scalar
from kernelrank.hipdnn.graphs.schema import (
    CONV_PARAMETERS,
    DATA_TYPES,
    DTYPE_CODES,
    DTYPE_NAMES,
    NODE,
    NODE_TYPES,
    OPERATIONS,
)
from kernelrank.hipdnn.graphs.variables import graph_variables
from kernelrank.ops.conv.problem import CONV_OPS
from kernelrank.ops.parse import parse_problem

# Our names for two of hipDNN's, which training looks for in any problem.
ALIASES = {"flops": "graph.flops", "bytes": "graph.logical_bytes"}

_NAMESPACE = uuid.uuid5(uuid.NAMESPACE_OID, "kernelrank.graph")
_CROSS_CORRELATION = 2


def is_graph(obj: object) -> bool:
    return isinstance(obj, Mapping) and "op" not in obj and ("nodes" in obj or "tensors" in obj)


def graph_to_problem(obj: object) -> Problem:
    if not isinstance(obj, Mapping):
        raise InputError(f"a graph must be a JSON object, not {brief(obj)}", "graph")
    return problem_from_variables(graph_variables(obj))


def problem_from_variables(names: Mapping[str, Scalar]) -> Problem:
    """The problem that hipDNN's flat names describe, as hipdnn_bench prints them."""
    kinds = _node_types(names)
    op = next((op for op, operation in OPERATIONS.items() if kinds == [operation.node_type]), None)
    try:
        if op and (fields := _fields(op, names)):
            return _checked(parse_problem(fields), names)
        counted = {alias: names[name] for alias, name in ALIASES.items() if name in names}
        return parse_problem({**counted, **names, "op": "+".join(kinds) or "graph"})
    except InputError as error:
        raise InputError(f"in the hipDNN graph, {error}", "graph") from None


def problem_variables(problem: Problem) -> Mapping[str, Scalar]:
    """What hipDNN binds for `problem`."""
    return graph_variables(problem_to_graph(problem)) if problem.op in OPERATIONS else problem.fields


def problem_to_graph(problem: Problem) -> dict[str, Any]:
    """The graph in the JSON that hipdnn_bench reads. Its id follows from the problem."""
    if problem.op not in OPERATIONS:
        raise InputError(
            f"{brief(problem.op)} cannot be written as a hipDNN graph, only {', '.join(OPERATIONS)}: "
            "run hipdnn_bench on your own graphs and import its output",
            "op",
        )
    operation, fields = OPERATIONS[problem.op], problem.fields
    if problem.options or fields["dtype"] not in DTYPE_CODES:
        name = next(iter(problem.options), "dtype")
        raise InputError(
            f"a problem whose {name} is {fields[name]} cannot be written as a hipDNN graph: "
            "run hipdnn_bench on your own graphs and import its output",
            name,
        )
    data_type = DATA_TYPES[DTYPE_CODES[fields["dtype"]] - 1]
    compute = {"fp64": "double", "int8": "int32", "int32": "int32"}.get(fields["dtype"], "float")
    shapes = dict(zip(operation.roles, _tensors(problem), strict=True))
    first, second, output = (f"{role}_tensor_uid" for role in operation.order)
    node: dict[str, Any] = {
        "name": problem.op,
        "type": operation.node_type,
        "compute_data_type": compute,
        "inputs": {first: 1, second: 2},
        "outputs": {output: 3},
    }
    if problem.op in CONV_OPS:
        parameters = {theirs: list(fields[ours]) for ours, theirs in CONV_PARAMETERS.items()}
        node["parameters"] = parameters | {"conv_mode": "CROSS_CORRELATION"}
    return {
        "id": str(uuid.uuid5(_NAMESPACE, problem.key)),
        "name": f"{problem.op}_{problem.id}",
        "compute_data_type": compute,
        "io_data_type": data_type,
        "intermediate_data_type": compute,
        "tensors": [
            {"uid": uid, "name": role, "data_type": data_type, "virtual": False}
            | dict(zip(("dims", "strides"), shapes[role], strict=True))
            for uid, role in enumerate(operation.order, 1)
        ],
        "nodes": [node],
    }


def _axes(rank: int) -> str:
    return "NC" + "DHW"[5 - rank :]


def _packed(dims: Sequence[int], layout: str) -> list[int]:
    extent = dict(zip(_axes(len(dims)), dims, strict=True))
    return [math.prod(extent[inner] for inner in layout.partition(axis)[2]) for axis in extent]


def _tensors(problem: Problem) -> list[tuple[list[int], list[int]]]:
    """The dims and strides of each role."""
    f = problem.fields
    if problem.op in CONV_OPS:
        outputs = [int(problem.variables[name]) for name in ("do", "ho", "wo")][-len(f["input"]) :]
        shapes = (
            [f["n"], f["c"], *f["input"]],
            [f["k"], f["c"] // f["groups"], *f["filter"]],
            [f["n"], f["k"], *outputs],
        )
        return [(dims, _packed(dims, f["layout"])) for dims in shapes]
    matrices = []
    for rows, columns, trans, name in zip("mkm", "knn", f["trans"] + "N", ("lda", "ldb", "ldc"), strict=True):
        outer, inner = (f[columns], f[rows]) if trans == "T" else (f[rows], f[columns])
        leading = f.get(name, inner)
        if leading < inner:
            raise InputError(
                f"{name} ({leading}) is below the row length ({inner}), and hipDNN's matrices are row-major: "
                f"remove {name}, or swap the operands of a column-major problem",
                name,
            )
        steps = [1, leading] if trans == "T" else [leading, 1]
        matrices.append(([f["batch"], f[rows], f[columns]], [outer * leading, *steps]))
    return matrices


def _list(names: Mapping[str, Scalar], name: str) -> list[Any]:
    items: list[Any] = []
    while (key := f"{NODE}{name}[{len(items)}]") in names:
        value = names[key]
        items.append(int(value) if isinstance(value, float) and value.is_integer() else value)
    if not all(type(item) is int for item in items):
        raise InputError(f"{name} must list whole numbers, not {brief(items)}")
    return items


def _node_types(names: Mapping[str, Scalar]) -> list[str]:
    kinds: list[str] = []
    while (code := names.get(f"graph.nodes[{len(kinds)}].type")) is not None:
        known = isinstance(code, int | float) and 1 <= code <= len(NODE_TYPES)
        kinds.append(NODE_TYPES[int(code) - 1] if known else str(code))
    if not kinds and names.get("graph.node_count", 1) == 1:  # older builds print no type
        for operation in OPERATIONS.values():
            if all(f"{NODE}{role}.dims[0]" in names for role in operation.roles):
                return [operation.node_type]
    return kinds


def _fields(op: str, names: Mapping[str, Scalar]) -> dict[str, Any] | None:
    """None where our problems cannot say it: mixed or rare types, or a broadcast."""
    roles = OPERATIONS[op].roles
    codes = {names.get(f"{NODE}{role}.data_type") for role in roles}
    dtype = DTYPE_NAMES.get(codes.pop()) if len(codes) == 1 else None  # type: ignore[arg-type]
    dims, strides = ([_list(names, f"{role}.{part}") for role in roles] for part in ("dims", "strides"))
    if dtype is None or not all(d and len(d) == len(s) for d, s in zip(dims, strides, strict=True)):
        return None
    if op == "gemm":
        shape = _gemm(dims, strides)
    else:
        if names.get(NODE + "conv_mode", _CROSS_CORRELATION) != _CROSS_CORRELATION:
            raise InputError("conv_mode must be CROSS_CORRELATION: flip the filter instead")
        shape = _conv(dims, strides) | {ours: _list(names, name) for ours, name in CONV_PARAMETERS.items()}
    return shape and {"op": op, "dtype": dtype, **shape}


def _fits(dims: Sequence[int], strides: Sequence[int], wanted: Sequence[int]) -> bool:
    """An axis of extent 1 may carry any stride."""
    return all(extent == 1 or a == b for extent, a, b in zip(dims, strides, wanted, strict=True))


def _conv(dims: list[list[int]], strides: list[list[int]]) -> dict[str, Any]:
    x, w, _ = dims
    if not 3 <= len(x) <= 5 or any(len(d) != len(x) for d in dims):
        raise InputError(f"a convolution's tensors must all have 3, 4 or 5 dims, not {dims}")
    if w[1] < 1 or x[1] % w[1]:
        raise InputError(f"the filter's {w[1]} channels must divide the input's {x[1]}")
    first = _axes(len(x))
    last = "N" + first[2:] + "C"
    exact = [name for name in (last, first) if strides == [_packed(d, name) for d in dims]]
    by_stride = "".join(axis for _, axis in sorted(zip(strides[0], first, strict=True), reverse=True))
    for layout in (*exact, last, first, by_stride):
        if all(_fits(d, s, _packed(d, layout)) for d, s in zip(dims, strides, strict=True)):
            counts = {"n": x[0], "c": x[1], "k": w[0], "groups": x[1] // w[1]}
            return {"layout": layout, **counts, "input": x[2:], "filter": w[2:]}
    raise InputError(
        f"the strides {strides} are not packed in one layout: use {last} or {first} for all three"
    )


def _gemm(dims: list[list[int]], strides: list[list[int]]) -> dict[str, Any] | None:
    a, b, c = dims
    if min(map(len, dims)) < 2 or a[-1] != b[-2]:
        raise InputError(f"the dims {a} and {b} cannot be multiplied")
    if len({math.prod(d[:-2]) for d in dims}) > 1:
        return None
    shape: dict[str, Any] = {"m": a[-2], "n": b[-1], "k": a[-1], "batch": math.prod(c[:-2]), "trans": ""}
    for d, s, name in zip(dims, strides, ("lda", "ldb", "ldc"), strict=True):
        (rows, columns), (down, across) = d[-2:], s[-2:]
        transposed = name != "ldc" and down == 1 and (across != 1 or columns > 1)
        outer, inner, leading, step = (
            (columns, rows, across, down) if transposed else (rows, columns, down, across)
        )
        if (step != 1 and inner > 1) or (leading < inner and outer > 1):
            return None
        shape["trans"] += "T" if transposed else "N"
        if leading > inner and outer > 1:
            shape[name] = leading
    return shape | {"trans": shape["trans"][:2]}


def _checked(problem: Problem, names: Mapping[str, Scalar]) -> Problem:
    role, (expected, _) = OPERATIONS[problem.op].roles[2], _tensors(problem)[2]
    stated = _list(names, f"{role}.dims")
    tail = -2 if problem.op == "gemm" else 0
    if stated[tail:] != expected[tail:]:
        raise InputError(f"{role} has dims {stated} where the other tensors give {expected}: correct them")
    return problem
