"""hipDNN graphs as problems, and back.

One convolution or matmul becomes our problem of that name, if that can say all that the graph says. Any other
graph passes through: its `op` is its node types, and its values are hipDNN's own `graph.` names.
"""

import json
import re
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.catalog import Catalog
from kernelrank.core.records.problem import MAX_TEXT, Problem, Scalar
from kernelrank.hipdnn.graphs import binary
from kernelrank.hipdnn.graphs.nodes import UID, fields_of
from kernelrank.hipdnn.graphs.plain import NotPlain, Tensor, exchanged, plain_problem, tensors_of
from kernelrank.hipdnn.graphs.schema import (
    ANY_GRAPH,
    CONV_PARAMETERS,
    DTYPE_SPELLINGS,
    NODE,
    NODE_TYPES,
    OPERATIONS,
)
from kernelrank.hipdnn.graphs.variables import graph_variables
from kernelrank.ops.conv.problem import CONV_OPS
from kernelrank.ops.parse import parse_problem

# Our names for two of hipDNN's, which training looks for in any problem.
ALIASES = {"flops": "graph.flops", "bytes": "graph.logical_bytes"}
DW_TYPE = "dtype_dw"

_NAMESPACE = uuid.uuid5(uuid.NAMESPACE_OID, "kernelrank.graph")
_ENGINE_NAME, _KNOBS_LABEL = re.compile(r"hipdnn|[\w.-]+:[\w.-]+"), re.compile(r"knobs-|[\w.]+=")
_COMPUTE_TYPES = {"fp64": "fp64", "int64": "int64", "int32": "int32", "int8": "int32", "int4": "int32"}
_ACTIVATIONS = {
    "relu": "relu_fwd",
    "gelu": "gelu_fwd",
    "gelu_tanh": "gelu_approx_tanh_fwd",
    "silu": "swish_fwd",
    "sigmoid": "sigmoid_fwd",
    "tanh": "tanh_fwd",
}


def is_graph(obj: object) -> bool:
    return isinstance(obj, dict) and "op" not in obj and ("nodes" in obj or "tensors" in obj)


def graph_to_problem(obj: object, data: bytes = b"", op: str | None = None) -> Problem:
    """`data` is the file that holds the graph alone, if one does. `op` is the operation that the user named."""
    if not isinstance(obj, Mapping):
        raise InputError(f"a graph must be a JSON object, not {brief(obj)}", "graph")
    problem = problem_from_variables(graph_variables(obj), op)
    return replace(problem, graph=data or json.dumps(obj, default=str).encode())


def parse_graph(data: bytes) -> Any:
    return binary.decode(data) if binary.is_flatbuffer(data) else json.loads(data)


def problem_from_variables(names: Mapping[str, Scalar], op: str | None = None) -> Problem:
    """The problem that hipDNN's flat names describe. If `op` is ANY_GRAPH, it passes through under that name."""
    kinds = _node_types(names)
    plain = next((name for name, operation in OPERATIONS.items() if kinds == [operation.node_type]), None)
    try:
        if op == ANY_GRAPH:
            return passed_through(names, op)
        with suppress(NotPlain):
            if plain:
                return plain_problem(plain, names)
        return passed_through(names)
    except InputError as error:
        raise InputError(f"in the hipDNN graph, {error}", "graph") from None


def passed_through(names: Mapping[str, Scalar], op: str = "") -> Problem:
    """The names that a ranker may read, as a problem. Those of a slotted engine's workspace are not among them."""
    op = op or "+".join(_node_types(names))
    counted = {alias: names[name] for alias, name in ALIASES.items() if name in names}
    readable = {name: value for name, value in names.items() if not name.startswith("ws.")}
    return parse_problem({**readable, **counted, "op": op if 0 < len(op) <= MAX_TEXT else ANY_GRAPH})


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


def problem_variables(problem: Problem) -> Mapping[str, Scalar]:
    """What hipDNN binds for `problem`."""
    if problem.op not in OPERATIONS:
        return problem.fields
    return graph_variables(parse_graph(problem.graph) if problem.graph else problem_to_graph(problem))


def matrix_order(op: str) -> dict[str, str]:
    """What `Catalog.engine` must hold for an engine of `op`, so that it is not taken for an earlier release's."""
    return {"matrices": "column-major"} if op == "gemm" else {}


def is_row_major(catalog: Catalog) -> bool:
    """Whether it is that of a matmul engine of an earlier release, whose GEMMs have hipDNN's own M and N.

    Without descriptors, such a catalog has hipDNN's kernel ids, or an engine's name and knob values for labels.
    """
    if catalog.op != "gemm" or catalog.checked or "matrices" in catalog.engine:
        return False
    first = catalog.instances[0]
    named_by_knobs = _ENGINE_NAME.fullmatch(catalog.name) and _KNOBS_LABEL.match(first.label)
    return bool(catalog.engine or first.kernel_id or named_by_knobs)


def as_ranked(problem: Problem, catalog: Catalog) -> Problem:
    """`problem` in the form in which the catalog's timings have it. Unchanged if it has no such form."""
    if problem.op == catalog.op:
        return exchanged(problem) if problem.graph and is_row_major(catalog) else problem
    if catalog.op in OPERATIONS and problem.op == OPERATIONS[catalog.op].node_type:
        try:
            return plain_problem(catalog.op, problem.fields)
        except InputError as error:
            raise InputError(f"the model ranks {catalog.op}, and in this graph {error}", "graph") from None
    ranks_graphs = catalog.op == ANY_GRAPH or "Attributes" in catalog.op
    if not (ranks_graphs and (problem.op in OPERATIONS or problem.is_graph)):
        return problem
    graph = as_graph(problem, ANY_GRAPH if catalog.op == ANY_GRAPH else "")
    return graph if graph.op == catalog.op else problem


def as_timed(given: Iterable[Problem], catalog: Catalog, timed: Iterable[Problem]) -> list[Problem]:
    """Each given problem, or where it is a graph, the timed one that it is. That has the build's own names."""

    def tensors(problem: Problem) -> frozenset[tuple[str, Scalar]]:
        return frozenset(item for item in problem.fields.items() if item[0].startswith("graph.tensors["))

    def agree(ours: Problem, theirs: Problem) -> bool:
        shared = ours.fields.keys() & theirs.fields.keys()
        stated = (name for name in shared if name.startswith("graph.nodes[") and not name.endswith(".flops"))
        return all(ours.fields[name] == theirs.fields[name] for name in stated)

    if catalog.op in OPERATIONS:
        return list(given)
    alike: dict[object, list[Problem]] = {}
    for problem in timed:
        if problem.is_graph:
            alike.setdefault(tensors(problem), []).append(problem)
    return [
        next(
            (
                replace(other, graph=form.graph)
                for other in alike.get(tensors(form), ())
                if agree(form, other)
            ),
            form,
        )
        for form in (as_ranked(problem, catalog) for problem in given)
    ]


def as_graph(problem: Problem, op: str = "") -> Problem:
    """`problem` passed through, whatever its nodes, and with its graph."""
    return replace(passed_through(problem_variables(problem), op), graph=graph_bytes(problem))


def graph_bytes(problem: Problem) -> bytes:
    """Empty for a passed-through problem whose file is not at hand."""
    return problem.graph or (
        json.dumps(problem_to_graph(problem)).encode() if problem.op in OPERATIONS else b""
    )


def is_fused(problem: Problem) -> bool:
    """Whether its options take nodes of their own in a graph."""
    return bool({"bias", "activation"}.intersection(problem.options))


def with_fp32_dw(problem: Problem) -> Problem | None:
    """The other form of a 16-bit wgrad. None for any other problem, and for a graph of the user's own."""
    plain = problem.op == "conv_wgrad" and not (problem.graph or problem.options)
    narrow = plain and problem.fields["dtype"] in ("fp16", "bf16")
    return parse_problem({**problem.fields, DW_TYPE: "fp32"}) if narrow else None


def problem_to_graph(problem: Problem) -> dict[str, Any]:
    """The graph in the JSON that hipdnn_bench reads. Its id follows from the problem."""
    fields, own = problem.fields, "name a file of your own graph as the shape"
    if problem.op not in OPERATIONS:
        raise InputError(
            f"{brief(problem.op)} cannot be written as a hipDNN graph from its values: {own}", "op"
        )
    for name, known in (("scaling", ()), ("activation", _ACTIVATIONS)):
        if name in fields and fields[name] not in known:
            raise InputError(f"more than one hipDNN graph has the {name} {fields[name]}: {own}", name)
    operation, compute = OPERATIONS[problem.op], _COMPUTE_TYPES.get(fields["dtype"], "fp32")
    by_role = dict(zip(operation.roles, tensors_of(problem), strict=True))
    tensors = [_tensor(uid, role, by_role[role]) for uid, role in enumerate(operation.order, 1)]
    first, second, output = (role + UID for role in operation.order)
    node: dict[str, Any] = {
        "type": operation.node_type,
        "inputs": {first: 1, second: 2},
        "outputs": {output: 3},
    }
    if problem.op in CONV_OPS:
        parameters = {theirs: list(fields[ours]) for ours, theirs in CONV_PARAMETERS.items()}
        node["parameters"] = parameters | {"conv_mode": "CROSS_CORRELATION"}
    nodes, result = [{"name": problem.op} | node], by_role[operation.order[2]]

    def append(name: str, operand: Tensor | None = None) -> None:
        """A pointwise node on the last result, which is then no longer stored."""
        tensors[-1] |= {"virtual": True, "data_type": DTYPE_SPELLINGS[compute]}
        inputs: dict[str, Any] = dict.fromkeys(f.key for f in fields_of("PointwiseAttributes") if f.optional)
        inputs |= {"operation": name, "in_0" + UID: len(tensors)}
        if operand:
            tensors.append(_tensor(len(tensors) + 1, "bias", operand))
            inputs["in_1" + UID] = len(tensors)
        tensors.append(_tensor(len(tensors) + 1, name, result))
        outputs = {"out_0" + UID: len(tensors)}
        nodes.append({"name": name, "type": "PointwiseAttributes", "inputs": inputs, "outputs": outputs})

    if fields.get("bias"):
        append("add", Tensor(result.dtype, [1, 1, fields["m"]], [fields["m"], fields["m"], 1]))
    if "activation" in fields:
        append(_ACTIVATIONS[fields["activation"]])
    return {
        "id": str(uuid.uuid5(_NAMESPACE, problem.key)),
        "name": f"{problem.op}_{problem.id}",
        "compute_data_type": DTYPE_SPELLINGS[compute],
        "io_data_type": DTYPE_SPELLINGS[fields["dtype"]],
        "intermediate_data_type": DTYPE_SPELLINGS[compute],
        "tensors": tensors,
        "nodes": [node | {"compute_data_type": DTYPE_SPELLINGS[compute]} for node in nodes],
    }


def _tensor(uid: int, name: str, tensor: Tensor) -> dict[str, Any]:
    layout = {"dims": tensor.dims, "strides": tensor.strides}
    return {"uid": uid, "name": name, "data_type": DTYPE_SPELLINGS[tensor.dtype], "virtual": False, **layout}
