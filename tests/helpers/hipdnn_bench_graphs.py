"""How the stand-in bench reads a graph, and the names that it binds. It shares no code with kernelrank."""

import json
import math

from helpers.hipdnn_runtime import Table

TYPES = {"float": (1, "fp32", 4), "half": (2, "fp16", 2), "bfloat16": (3, "bf16", 2), "int8": (7, "int8", 1)}
CONV = {3: "pre_padding", 4: "post_padding", 5: "stride", 6: "dilation"}
# Each type's number, then by slot its required tensors, its lists and its one-byte values.
NODES = {
    "PointwiseAttributes": (2, {5: "in_0", 6: "in_1", 8: "out_0"}, {}, {0: "operation"}),
    "ConvolutionFwdAttributes": (5, {0: "x", 1: "w", 2: "y"}, CONV, {7: "conv_mode"}),
    "ConvolutionBwdAttributes": (6, {0: "dy", 1: "w", 2: "dx"}, CONV, {7: "conv_mode"}),
    "ConvolutionWrwAttributes": (7, {0: "x", 1: "dy", 2: "dw"}, CONV, {7: "conv_mode"}),
    "MatmulAttributes": (9, {0: "a", 1: "b", 2: "c"}, {}, {}),
    "RMSNormAttributes": (10, {0: "x", 1: "scale", 2: "epsilon", 3: "y"}, {}, {6: "forward_phase"}),
    "SdpaAttributes": (12, {0: "q", 1: "k", 2: "v", 3: "o"}, {}, {31: "causal_mask"}),
    "SdpaBackwardAttributes": (
        15, dict(enumerate(("q", "k", "v", "o", "do", "stats", "dq", "dk", "dv"))), {}, {21: "causal_mask"},
    ),
}  # fmt: skip
ENUMS = {"CROSS_CORRELATION": 2, "add": 2, "relu_fwd": 34, "gelu_fwd": 21, "INFERENCE": 1}
PRODUCTS = {5: ("x", "w", "y"), 6: ("dx", "w", "dy"), 7: ("x", "dw", "dy"), 9: ("a", "b", "c")}


def read_graph(data):
    if data.lstrip().startswith(b"{"):
        return json.loads(data)
    root, types = Table(data), {code: name for name, (code, *_) in TYPES.items()}
    tensors = [
        {"uid": t.scalar(0, "q"), "data_type": types[t.scalar(2, "b")], "virtual": t.scalar(5, "?", False)}
        | {"strides": t.vector(3, "q"), "dims": t.vector(4, "q")}
        for t in root.vector(4, "table")
    ]
    nodes = []
    for node in root.vector(5, "table"):
        ((kind, (_, roles, lists, flags)),) = (
            item for item in NODES.items() if item[1][0] == node.scalar(2, "B")
        )
        own = Table(data, node.place(3))
        values = {f"{role}_tensor_uid": own.scalar(slot, "q", None) for slot, role in roles.items()}
        values |= {name: own.vector(slot, "q") for slot, name in lists.items()}
        values |= {name: own.scalar(slot, "?" if "mask" in name else "b") for slot, name in flags.items()}
        nodes.append({"type": kind, "inputs": values})
    return {"tensors": tensors, "nodes": nodes}


def stated(node):
    return node | {
        k: v
        for part in ("inputs", "outputs", "parameters", "attributes")
        for k, v in node.get(part, {}).items()
    }


def flops(code, roles, values):
    sizes = {role: math.prod(tensor["dims"]) for role, tensor in roles.items()}
    if code in PRODUCTS:
        first, second, result = PRODUCTS[code]
        return (
            2.0
            * sizes[result]
            * (roles[first]["dims"][-1] if code == 9 else math.prod(roles[second]["dims"][1:]))
        )
    if code in (12, 15):
        (batch, heads, queries, width), keys = roles["q"]["dims"], roles["k"]["dims"][2]
        pairs = (
            sum(min(row + 1, keys) for row in range(queries)) if values.get("causal_mask") else queries * keys
        )
        return (4.0 if code == 12 else 10.0) * batch * heads * pairs * width
    return 3.0 * sizes["x"] if code == 10 else float(sizes["out_0"])


def graph_features(graph):
    """The names that hipDNN publishes for a graph, less some attributes that are left at their defaults."""
    tensors = {tensor["uid"]: tensor for tensor in graph["tensors"]}
    size = sum(math.prod(t["dims"]) * TYPES[t["data_type"]][2] for t in tensors.values() if not t["virtual"])
    names = {
        "graph.node_count": len(graph["nodes"]),
        "graph.tensor_count": len(tensors),
        "graph.logical_bytes": size,
    }
    places, work = [(f"graph.tensors[{i}]", tensor) for i, tensor in enumerate(graph["tensors"])], {}
    for i, node in enumerate(graph["nodes"]):
        (code, wanted, lists, flags), values, at = NODES[node["type"]], stated(node), f"graph.nodes[{i}]"
        roles = {
            role: tensors[uid]
            for role in wanted.values()
            if (uid := values[f"{role}_tensor_uid"]) is not None
        }
        names |= {
            f"{at}.type": code,
            f"{at}.data_dependent": False,
            f"{at}.flops": flops(code, roles, values),
        }
        work[node["type"]] = work.get(node["type"], 0) + names[f"{at}.flops"]
        for role, tensor in roles.items():
            places.append((f"{at}.{role}", tensor))
            names |= {
                f"{at}.{role}.numel": math.prod(tensor["dims"]),
                f"{at}.{role}.virtual": tensor["virtual"],
            }
        names |= {
            f"{at}.{name}[{j}]": value for name in lists.values() for j, value in enumerate(values[name])
        }
        for name in flags.values():
            value = ENUMS.get(values[name], values[name])
            names[f"{at}.{name}"] = bool(value) if "mask" in name else value
    if graph["tensors"][0]["data_type"] == "int8":
        names = {name: value for name, value in names.items() if "flops" not in name}
    else:
        names |= {f"graph.flops_by_type.{kind}": total for kind, total in work.items()}
        names |= {"graph.flops": sum(work.values()), "graph.arithmetic_intensity": sum(work.values()) / size}
    for place, tensor in places:
        names |= {f"{place}.data_type": TYPES[tensor["data_type"]][0], f"{place}.rank": len(tensor["dims"])}
        for part in ("dims", "strides"):
            names |= {f"{place}.{part}[{i}]": value for i, value in enumerate(tensor[part])}
    return names


def geometry(names):
    """The first node under the names of the fields that kernels bake. None for a convolution that is not NHWC."""
    at, code = "graph.nodes[0].", names["graph.nodes[0].type"]

    def dims(role):
        return [names[f"{at}{role}.dims[{i}]"] for i in range(names[f"{at}{role}.rank"])]

    first, second, _ = PRODUCTS.get(code, ("x" if code == 10 else "q", "k", ""))
    shape = {
        "dtype": next(name for number, name, _ in TYPES.values() if number == names[f"{at}{first}.data_type"])
    }
    if code not in (5, 6, 7):
        *outer, rows, inner = dims(first)
        columns = inner if code == 10 else dims(second)[-1 if code == 9 else -2]
        shape |= {"causal": names[at + "causal_mask"]} if code in (12, 15) else {}
        return shape | {
            "cpg": columns,
            "kpg": inner,
            "filter_h": 1,
            "filter_w": 1,
            "pixels": rows,
            "groups": math.prod(outer),
        }
    if len(dims(first)) != 4 or (names[f"{at}{first}.strides[1]"] != 1 and dims(first)[1] > 1):
        return None
    (n, c, height, width), (k, cpg, filter_h, filter_w) = dims(first), dims(second)
    shape |= {"cpg": cpg, "kpg": k * cpg // c}
    shape |= {"filter_h": filter_h, "filter_w": filter_w, "pixels": n * height * width, "groups": c // cpg}
    for name, key in (("stride", "stride"), ("pad", "pre_padding"), ("dilation", "dilation")):
        shape[f"{name}_h"], shape[f"{name}_w"] = names[f"{at}{key}[0]"], names[f"{at}{key}[1]"]
    return shape | ({"fp32_dw": names[at + "dw.data_type"] == 1} if code == 7 else {})
