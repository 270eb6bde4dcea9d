"""The flat `graph.` names that hipDNN binds for a graph. Rankers read them, and hipdnn_bench prints them."""

import math
import re
import struct
from collections.abc import Mapping
from typing import Any

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.problem import MAX_ELEMENTS, Scalar
from kernelrank.hipdnn.graphs.nodes import DATA_DEPENDENT, ENUMS, UID, Field, fields_of
from kernelrank.hipdnn.graphs.schema import DATA_TYPES, MAX_PARTS, NODE_TYPES, OPERATIONS
from kernelrank.hipdnn.graphs.work import node_flops

MAX_RANK = 8

_SECTIONS = ("inputs", "outputs", "attributes", "parameters")
_BITS = dict(enumerate(DATA_TYPES.values(), 1))
_REQUIRED = {operation.node_type: operation.roles for operation in OPERATIONS.values()}
_TENSOR_NAMES = ("data_type", "rank", "dims", "strides")
_ROLE_NAMES = (*_TENSOR_NAMES, "numel", "virtual")


def graph_variables(graph: Mapping[str, Any]) -> dict[str, Scalar]:
    """From the graph alone. A build also binds what its engine's matcher adds, and has the last word on FLOPs."""
    tensors, nodes = _objects(graph, "tensors"), _objects(graph, "nodes")
    names: dict[str, Scalar] = {"graph.node_count": len(nodes), "graph.tensor_count": len(tensors)}
    by_uid: dict[int, dict[str, Any]] = {}
    for i, raw in enumerate(tensors):
        tensor = _tensor(raw, f"tensors[{i}]", graph)
        if type(raw.get("uid")) is not int or raw["uid"] in by_uid:
            raise _bad(f"tensors[{i}].uid must be a whole number of its own, not {brief(raw.get('uid'))}")
        by_uid[raw["uid"]] = tensor
        _bind(names, f"graph.tensors[{i}].", {name: tensor[name] for name in _TENSOR_NAMES})
    work: list[tuple[str, float | None]] = []
    for i, node in enumerate(nodes):
        kind, roles, values = _node(node, graph, by_uid, f"nodes[{i}]")
        work.append((kind, node_flops(kind, roles, values) or None))
        _bind(names, f"graph.nodes[{i}].", values | {"flops": work[-1][1]})
        for role, tensor in roles.items():
            _bind(names, f"graph.nodes[{i}].{role}.", {name: tensor[name] for name in _ROLE_NAMES})
    return names if graph.get("is_override_shape_enabled") else names | _totals(work, [*by_uid.values()])


def _totals(work: list[tuple[str, float | None]], tensors: list[dict[str, Any]]) -> dict[str, float]:
    by_type = dict.fromkeys(NODE_TYPES, 0.0)
    for kind, flops in work:
        by_type[kind] = by_type.get(kind, 0) + (flops or math.nan)
    totals = {f"graph.flops_by_type.{kind}": flops for kind, flops in by_type.items()}
    size = sum(t["numel"] * _BITS.get(t["data_type"], math.nan) / 8 for t in tensors if not t["virtual"])
    totals |= {"graph.flops": sum(by_type.values()), "graph.logical_bytes": size}
    totals["graph.arithmetic_intensity"] = totals["graph.flops"] / (size or math.nan)
    return {name: value for name, value in totals.items() if math.isfinite(value)}


def _bad(cause: str) -> InputError:
    return InputError(f"in the hipDNN graph, {cause}", "graph")


def _objects(graph: Mapping[str, Any], key: str) -> list[Mapping[str, Any]]:
    items = graph.get(key)
    if not isinstance(items, list) or not 0 < len(items) <= MAX_PARTS:
        raise _bad(f"{key} must list 1 to {MAX_PARTS} objects, not {brief(items)}")
    if not all(isinstance(item, Mapping) for item in items):
        raise _bad(f"each of {key} must be a JSON object")
    return items


def _bind(names: dict[str, Scalar], prefix: str, values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        if isinstance(value, list):
            names.update({f"{prefix}{name}[{i}]": v for i, v in enumerate(value) if isinstance(v, Scalar)})
        elif isinstance(value, Scalar):
            names[prefix + name] = value


def _spelled(value: object) -> str:
    return str(value).lower().removesuffix("_op")


def _enum(kind: str, value: object, where: str) -> int:
    if type(value) is int:
        return value
    if (name := _spelled(value)) not in ENUMS[kind]:
        raise _bad(f"{where} is {brief(value)}: use one of {', '.join(ENUMS[kind][:10])}")
    return ENUMS[kind].index(name)


def _data_type(stated: object, default: object, where: str) -> int:
    if code := _enum("type", stated, where) or _enum("type", default, where):
        return code
    raise _bad(f"{where} is unset: use one of {', '.join(DATA_TYPES)}")


def _tensor(raw: Mapping[str, Any], where: str, graph: Mapping[str, Any]) -> dict[str, Any]:
    dims, strides = raw.get("dims"), raw.get("strides")
    for key, values, least in (("dims", dims, 1), ("strides", strides, 0)):
        if not isinstance(values, list) or len(values) > MAX_RANK:
            raise _bad(f"{where}.{key} must list up to {MAX_RANK} numbers, not {brief(values)}")
        if not all(type(v) is int and least <= v <= MAX_ELEMENTS for v in values):
            raise _bad(f"{where}.{key} must be whole numbers from {least} to 2^53, not {brief(values)}")
    assert isinstance(dims, list) and isinstance(strides, list)
    if len(dims) != len(strides):
        raise _bad(f"{where} has {len(dims)} dims and {len(strides)} strides: give a stride for each")
    virtual = raw.get("virtual") is True
    default = graph.get("intermediate_data_type" if virtual else "io_data_type", 0)
    return {
        "data_type": _data_type(raw.get("data_type", 0), default, f"{where}.data_type"),
        "rank": len(dims),
        "numel": math.prod(dims),
        "virtual": virtual,
        "ragged": raw.get("ragged_offset_tensor_uid") is not None,
        "dims": dims,
        "strides": strides,
    }


def _node(
    node: Mapping[str, Any], graph: Mapping[str, Any], tensors: Mapping[int, Any], where: str
) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """Its type, its tensors by role, and its other values."""
    kind = node.get("type")
    if type(kind) is not int and not (
        isinstance(kind, str) and re.fullmatch(r"[A-Z]\w*Attributes\w*", kind, re.ASCII)
    ):
        raise _bad(f"{where}.type is {brief(kind)}: use a node type such as ConvolutionBwdAttributes")
    stated = {key: value for key, value in node.items() if key not in ("name", *_SECTIONS)}
    for key in _SECTIONS:
        if not isinstance(section := node.get(key) or {}, Mapping):
            raise _bad(f"{where}.{key} must be a JSON object, not {brief(section)}")
        stated |= section
    roles = _roles(stated, tensors, where)
    if missing := [role + UID for role in _REQUIRED.get(str(kind), ()) if role not in roles]:
        raise _bad(f"{where} is a {kind} with no {missing[0]}: add it")
    if fields := fields_of(kind):
        values = {f.key: _attribute(f, stated.get(f.key), f"{where}.{f.key}") for f in fields if f.kind}
    else:
        values = {key: value for key, value in stated.items() if UID not in key}
    if kind == "SdpaAttributes":
        values["has_attention_mask"] = "attn_mask" in roles
        values["has_variable_lengths"] = "seq_len_q" in roles or "seq_len_kv" in roles
    default = graph.get("compute_data_type", "float")
    values |= {
        "type": NODE_TYPES.index(kind) + 1 if kind in NODE_TYPES else kind,
        "compute_data_type": _data_type(
            node.get("compute_data_type", 0), default, f"{where}.compute_data_type"
        ),
        "data_dependent": any(role in DATA_DEPENDENT or tensor["ragged"] for role, tensor in roles.items()),
    }
    return str(kind), roles, {key: value for key, value in values.items() if value is not None}


def _roles(stated: Mapping[str, Any], tensors: Mapping[int, Any], where: str) -> dict[str, Any]:
    roles = {}
    for key, value in stated.items():
        role, found, _ = key.rpartition(UID)
        # A pointwise node's axis is an index, despite its name.
        if found and role != "axis" and value is not None:
            listed = isinstance(value, list)
            for i, uid in enumerate(value if listed else [value]):
                if type(uid) is not int or uid not in tensors:
                    raise _bad(f"{where} has {key} {brief(uid)}, which is no tensor's uid")
                roles[f"{role}[{i}]" if listed else role] = tensors[uid]
    return roles


def _attribute(field: Field, value: Any, where: str) -> Any:
    """As a FlatBuffer holds it: with its default, an enum as a number, and a float in 32 bits."""
    if value is None:
        return None if field.optional or field.listed else False if field.kind == "bool" else 0
    if field.kind in ENUMS:
        # A newer build may know more of these, and the bench refuses what it does not know.
        newer = isinstance(value, str) and field.kind != "conv" and _spelled(value) not in ENUMS[field.kind]
        return value if newer else _enum(field.kind, value, where)
    try:
        items = value if field.listed else [value]
        layout = f"<{len(items)}{field.code}"
        held = struct.unpack(layout, struct.pack(layout, *items))
    except (struct.error, TypeError, OverflowError):
        raise _bad(
            f"{where} must be {'a list ' * field.listed}of type {field.kind}, not {brief(value)}"
        ) from None
    return list(held) if field.listed else held[0]
