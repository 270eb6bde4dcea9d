"""The flat `graph.` names that hipDNN binds for a graph. Rankers read them, and hipdnn_bench prints them."""

import math
from collections.abc import Mapping
from typing import Any

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.dtypes import element_bytes
from kernelrank.core.records.problem import MAX_ELEMENTS, Scalar
from kernelrank.hipdnn.graphs.schema import CONV_MODES, DATA_TYPES, DTYPE_NAMES, NODE_TYPES, OPERATIONS

MAX_PARTS = 256
MAX_RANK = 8

_UID = "_tensor_uid"
_STRUCTURE = ("name", "type", "compute_data_type", "inputs", "outputs", "parameters", "attributes")
_TYPE_CODES = {name: code for code, name in enumerate(DATA_TYPES, 1)}
_SIZES = {code: element_bytes(name) for code, name in DTYPE_NAMES.items()} | {
    5: 1,
    10: 1,
    15: 8,
    16: 1,
    17: 1,
}
_INTEGER_TYPES = {code for name, code in _TYPE_CODES.items() if "int" in name}
_OPS = {operation.node_type: op for op, operation in OPERATIONS.items()}


def graph_variables(graph: Mapping[str, Any]) -> dict[str, Scalar]:
    """Work is counted for convolutions and matmul only; hipDNN also counts that of some other nodes."""
    tensors, nodes = _objects(graph, "tensors"), _objects(graph, "nodes")
    names: dict[str, Scalar] = {"graph.node_count": len(nodes), "graph.tensor_count": len(tensors)}
    by_uid: dict[int, dict[str, Any]] = {}
    for i, raw in enumerate(tensors):
        tensor = _tensor(raw, f"tensors[{i}]", graph.get("io_data_type"))
        if type(raw.get("uid")) is not int or raw["uid"] in by_uid:
            raise _bad(f"tensors[{i}].uid must be a whole number of its own, not {brief(raw.get('uid'))}")
        by_uid[raw["uid"]] = tensor
        _bind(
            names, f"graph.tensors[{i}].", {k: v for k, v in tensor.items() if k not in ("numel", "virtual")}
        )
    work: list[tuple[str, float | None]] = []
    for i, node in enumerate(nodes):
        roles = _roles(node, by_uid, f"nodes[{i}]")
        _bind(names, f"graph.nodes[{i}].", _attributes(node, graph, f"nodes[{i}]"))
        for role, tensor in roles.items():
            _bind(names, f"graph.nodes[{i}].{role}.", tensor)
        work.append((node["type"], _flops(node["type"], roles, f"nodes[{i}]")))
        if node["type"] in _OPS:
            _bind(names, f"graph.nodes[{i}].", {"flops": work[-1][1], "data_dependent": False})
    stored = [tensor for tensor in by_uid.values() if not tensor["virtual"]]
    if all(tensor["data_type"] in _SIZES for tensor in stored):
        names["graph.logical_bytes"] = sum(t["numel"] * _SIZES[t["data_type"]] for t in stored)
    counted = [(kind, flops) for kind, flops in work if flops is not None]
    if len(counted) == len(nodes):
        names["graph.flops"] = total = sum(flops for _, flops in counted)
        for wanted in NODE_TYPES:
            names[f"graph.flops_by_type.{wanted}"] = sum(flops for kind, flops in counted if kind == wanted)
        if names.get("graph.logical_bytes"):
            names["graph.arithmetic_intensity"] = total / float(names["graph.logical_bytes"])
    return names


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


def _data_type(name: object, where: str) -> int:
    if not isinstance(name, str) or name.lower() not in _TYPE_CODES:
        raise _bad(f"{where} is {brief(name)}: use one of {', '.join(DATA_TYPES[:9])}")
    return _TYPE_CODES[name.lower()]


def _tensor(raw: Mapping[str, Any], where: str, io_type: object) -> dict[str, Any]:
    dims, strides = raw.get("dims"), raw.get("strides")
    for key, values, least in (("dims", dims, 1), ("strides", strides, 0)):
        if not isinstance(values, list) or not 0 < len(values) <= MAX_RANK:
            raise _bad(f"{where}.{key} must list 1 to {MAX_RANK} numbers, not {brief(values)}")
        if not all(type(v) is int and least <= v <= MAX_ELEMENTS for v in values):
            raise _bad(f"{where}.{key} must be whole numbers from {least} to 2^53, not {brief(values)}")
    assert isinstance(dims, list) and isinstance(strides, list)
    if len(dims) != len(strides):
        raise _bad(f"{where} has {len(dims)} dims and {len(strides)} strides: give a stride for each")
    stated = raw.get("data_type", "unset")
    return {
        "data_type": _data_type(io_type if stated == "unset" else stated, f"{where}.data_type"),
        "rank": len(dims),
        "numel": math.prod(dims),
        "virtual": raw.get("virtual") is True,
        "dims": dims,
        "strides": strides,
    }


def _section(node: Mapping[str, Any], key: str, where: str) -> Mapping[str, Any]:
    section = node.get(key) or {}
    if not isinstance(section, Mapping):
        raise _bad(f"{where}.{key} must be a JSON object, not {brief(section)}")
    return section


def _roles(node: Mapping[str, Any], tensors: Mapping[int, Any], where: str) -> dict[str, Any]:
    roles = {}
    for key, uid in {**_section(node, "inputs", where), **_section(node, "outputs", where)}.items():
        # A pointwise node's axis is an index, despite its name.
        if key.endswith(_UID) and key != "axis" + _UID and uid is not None and not isinstance(uid, list):
            if type(uid) is not int or uid not in tensors:
                raise _bad(f"{where} has {key} {brief(uid)}, which is no tensor's uid")
            roles[key.removesuffix(_UID)] = tensors[uid]
    return roles


def _attributes(node: Mapping[str, Any], graph: Mapping[str, Any], where: str) -> dict[str, Any]:
    kind = node.get("type")
    if not isinstance(kind, str) or kind not in NODE_TYPES:
        raise _bad(f"{where}.type is {brief(kind)}: use a node type such as ConvolutionBwdAttributes")
    values = {key: value for key, value in node.items() if key not in _STRUCTURE}
    for key in ("inputs", "attributes", "parameters"):
        values.update(_section(node, key, where))
    values = {key: value for key, value in values.items() if not key.endswith(_UID)}
    if isinstance(mode := values.get("conv_mode"), str) and mode.upper() in CONV_MODES:
        values["conv_mode"] = CONV_MODES.index(mode.upper()) + 1
    compute = node.get("compute_data_type", "unset")
    compute = graph.get("compute_data_type", "float") if compute == "unset" else compute
    return values | {
        "type": NODE_TYPES.index(kind) + 1,
        "compute_data_type": _data_type(compute, f"{where}.compute_data_type"),
    }


def _flops(kind: str, roles: Mapping[str, Any], where: str) -> float | None:
    if kind not in _OPS:
        return None
    wanted = OPERATIONS[_OPS[kind]].roles
    if missing := [role + _UID for role in wanted if role not in roles]:
        raise _bad(f"{where} is a {kind} with no {missing[0]}: add it")
    first, second, result = (roles[role] for role in wanted)
    if any(tensor["data_type"] in _INTEGER_TYPES for tensor in (first, second, result)):
        return None
    if _OPS[kind] == "gemm":
        return float(2.0 * result["numel"] * first["dims"][-1])
    return float(2.0 * result["numel"] * second["numel"] / second["dims"][0])
