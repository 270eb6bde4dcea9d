"""A graph's FlatBuffer, read into the form that its JSON has."""

import struct
from typing import TYPE_CHECKING, Any

from kernelrank.core.errors import InputError
from kernelrank.core.files import digest
from kernelrank.hipdnn.graphs.nodes import fields_of
from kernelrank.hipdnn.graphs.schema import MAX_PARTS, NODE_TYPES

if TYPE_CHECKING:
    from kernelrank.core.flatbuffer import Table

_WITH_PLAN = b"HDGP"  # a graph that was saved together with its execution plan


def is_flatbuffer(data: bytes) -> bool:
    """A graph has no identifier. But it starts with the offset of a table, which no text or parquet file does."""
    root = struct.unpack_from("<I", data)[0] if len(data) >= 16 else 0
    return 4 <= root < min(len(data), 2**16) and root % 4 == 0


def decode(data: bytes) -> dict[str, Any]:
    """Enums stay numbers. A node whose schema is not known here keeps its type and a digest of the file."""
    from kernelrank.core.flatbuffer import Buffer  # which loads NumPy

    try:
        root = Buffer(data).root()
        if data[4:8] == _WITH_PLAN:
            root = Buffer(bytes(_numbers(root, 0, "B"))).root()
        tensors, nodes = root.tables(4), root.tables(5)
        if not (0 < len(tensors) <= MAX_PARTS and 0 < len(nodes) <= MAX_PARTS):
            raise InputError(f"it must have 1 to {MAX_PARTS} tensors and nodes")
        return {
            "compute_data_type": root.scalar(1, "b"),
            "intermediate_data_type": root.scalar(2, "b"),
            "io_data_type": root.scalar(3, "b"),
            "is_override_shape_enabled": root.scalar(7, "?", False),
            "tensors": [*map(_tensor, tensors)],
            "nodes": [_node(node, data) for node in nodes],
        }
    except InputError as error:
        raise InputError(f"it is not a whole hipDNN graph, since {error}: save it again", "graph") from None


def _numbers(table: "Table", slot: int, code: str) -> list[Any]:
    vector = table.vector(slot, "<" + code)
    return [] if vector is None else list(vector.tolist())


def _tensor(table: "Table") -> dict[str, Any]:
    return {
        "uid": table.scalar(0, "q"),
        "data_type": table.scalar(2, "b"),
        "strides": _numbers(table, 3, "q"),
        "dims": _numbers(table, 4, "q"),
        "virtual": table.scalar(5, "?", False),
        "ragged_offset_tensor_uid": table.scalar(9, "q", None),
    }


def _node(table: "Table", data: bytes) -> dict[str, Any]:
    code, attributes = table.scalar(2, "B"), table.table(3)
    kind = NODE_TYPES[code - 1] if 1 <= code <= len(NODE_TYPES) else code
    node = {"type": kind, "compute_data_type": table.scalar(1, "b")}
    if attributes is None:
        raise InputError("a node has no attributes")
    if not (fields := fields_of(kind)):
        return node | {"digest": digest(data)}
    return node | {
        field.key: _numbers(attributes, slot, field.code)
        if field.listed
        else attributes.scalar(slot, field.code, None if field.optional else 0)
        for slot, field in enumerate(fields)
    }
