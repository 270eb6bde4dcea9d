"""Graphs of a user's own, as JSON and as FlatBuffers that the official library writes."""

import json
import math
import random

import flatbuffers
import numpy as np

from helpers.hipdnn_bench_graphs import ENUMS, NODES, TYPES, stated
from helpers.hipdnn_tree import dgrad
from kernelrank.hipdnn.graphs.graph import problem_to_graph


def tensor(uid, dims, data_type="bfloat16", virtual=False):
    strides = [math.prod(dims[i + 1 :]) for i in range(len(dims))]
    return {"uid": uid, "data_type": data_type, "virtual": virtual, "dims": dims, "strides": strides}


def one_node(kind, shapes, first_uid=1, **attributes):
    uids = {f"{role}_tensor_uid": uid for uid, role in enumerate(shapes, first_uid)}
    tensors = [tensor(uid, *shape) for uid, shape in enumerate(shapes.values(), first_uid)]
    return {"tensors": tensors, "nodes": [{"type": kind, "inputs": uids, "attributes": attributes}]}


def attention(batch=2, queries=256, keys=512, causal=False, backward=False, first_uid=1):
    q, k = ([batch, 8, queries, 64],), ([batch, 8, keys, 64],)
    shapes = {"q": q, "k": k, "v": k, "o": q}
    if backward:
        shapes |= {"do": q, "stats": ([batch, 8, queries, 1], "float"), "dq": q, "dk": k, "dv": k}
    kind = "SdpaBackwardAttributes" if backward else "SdpaAttributes"
    return one_node(kind, shapes, first_uid, causal_mask=causal)


def attentions(count, backward=False):
    draw, found = random.Random(0).choice, {}
    while len(found) < count:
        found[
            draw([1, 2, 8, 32]),
            draw([32, 64, 256, 1024, 4096]),
            draw([32, 128, 512, 4096]),
            draw([False, True]),
        ] = None
    return [attention(*sizes, backward, first_uid=1 + i % 3) for i, sizes in enumerate(found)]


def rms_norm(rows=512, columns=1024):
    x = ([1, rows, columns],)
    shapes = {"x": x, "scale": ([1, 1, columns], "float"), "epsilon": ([1], "float"), "y": x}
    return one_node("RMSNormAttributes", shapes, forward_phase="INFERENCE")


def conv_with_bias(**sizes):
    graph = problem_to_graph(dgrad(op="conv_fwd", **sizes))
    y = graph["tensors"][2]
    graph["tensors"] += [tensor(4, [1, y["dims"][1], 1, 1]), y | {"uid": 5}]
    y |= {"virtual": True, "data_type": "float"}
    inputs = {"operation": "add", "in_0_tensor_uid": 3, "in_1_tensor_uid": 4}
    graph["nodes"].append(
        {"type": "PointwiseAttributes", "inputs": inputs, "outputs": {"out_0_tensor_uid": 5}}
    )
    return graph


def flatbuffer(graph, codes=None):
    """`codes` gives node types other numbers, as a later hipDNN may."""
    builder = flatbuffers.Builder()

    def table(scalars, offsets):
        builder.StartObject(48)
        for slot, (kind, value) in scalars.items():
            getattr(builder, f"Prepend{kind}Slot")(slot, value, None)
        for slot, offset in offsets.items():
            builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
        return builder.EndObject()

    def longs(values):
        return builder.CreateNumpyVector(np.array(values, dtype="<i8"))

    def tables(offsets):
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()

    def node(values):
        code, roles, lists, flags = NODES[values["type"]]
        scalars = {
            s: ("Int64", values[f"{r}_tensor_uid"]) for s, r in roles.items() if values[f"{r}_tensor_uid"]
        }
        scalars |= {
            slot: ("Int8", int(ENUMS.get(values[name], values[name]))) for slot, name in flags.items()
        }
        own = table(scalars, {slot: longs(values[name]) for slot, name in lists.items()})
        return table({1: ("Int8", 1), 2: ("Uint8", (codes or {}).get(code, code))}, {3: own})

    tensors = [
        table(
            {0: ("Int64", t["uid"]), 2: ("Int8", TYPES[t["data_type"]][0]), 5: ("Bool", t["virtual"])},
            {3: longs(t["strides"]), 4: longs(t["dims"])},
        )
        for t in graph["tensors"]
    ]
    builder.Finish(table({}, {4: tables(tensors), 5: tables([node(stated(n)) for n in graph["nodes"]])}))
    return bytes(builder.Output())


def write_graphs(folder, graphs):
    """Every other one as a FlatBuffer."""
    folder.mkdir(exist_ok=True)
    for i, graph in enumerate(graphs):
        data = flatbuffer(graph) if i % 2 else json.dumps(graph, indent=1).encode()
        (folder / f"{i:03}.{'fb' if i % 2 else 'json'}").write_bytes(data)
    return folder
