"""A stand-in for hipdnn_bench. Its times come from a formula, not from a device.

It shares no code with kernelrank, and starts with the standard library alone. `hipdnn_tree.Bench` installs it.
It reads the tree in $HIPDNN_DESCRIPTOR_DIR, and from the JSON file in $STAND_IN_BENCH:

    faults   by kernel name: crash, hang, wrong, decline, sticky (it and all after it fail) or killed
    page     the most candidates on one page of `enumerate`
    device   changes to the device's properties
    broken   the cards, such as "0", on which every launch crashes
    memory   bytes of device memory that a graph's tensors may take

Each run appends its arguments, its card and the kernels that it launched to that file's name plus `.log`.
"""

import csv
import json
import math
import os
import signal
import sys
import time
import zlib

DEVICE = {
    "cu_count": 256, "multi_processor_count": 256, "warp_size": 64, "total_global_mem": 288 << 30,
    "memory_bus_width": 8192, "memory_clock_rate": 2_000_000, "lds_size": 163_840,
    "peak_memory_bandwidth": 4_096_000_000_000,
}  # fmt: skip
TYPES = {"float": (1, "fp32", 4), "half": (2, "fp16", 2), "bfloat16": (3, "bf16", 2), "int8": (7, "int8", 1)}
NODES = {
    "ConvolutionFwdAttributes": (5, "x", "w", "y"),
    "ConvolutionBwdAttributes": (6, "dx", "w", "dy"),
    "ConvolutionWrwAttributes": (7, "x", "dw", "dy"),
    "MatmulAttributes": (9, "a", "b", "c"),
}
SWITCHES = ("enumerate", "--sweep", "--json", "--no-header")
VALUED = (
    "--graph", "--engine-name", "--plugin-dir", "--knob", "--warmup", "--max-iterations", "--stability",
    "--problem-id", "--query", "--offset", "--limit", "--workspace-limit",
)  # fmt: skip
COLUMNS = {
    "rank": "rank", "succeeded": "succeeded", "is_valid": "is_valid", "numerically_valid": "numerically_valid",
    "validation": "validation", "skip_reason": "skip_reason", "minTimeMs": "min_time_ms",
    "avgTimeMs": "avg_time_ms", "robustMeanMs": "robust_time_ms", "stddevMs": "stddev_ms",
    "iters": "iterations", "converged": "converged", "workspace_bytes": "workspace_bytes",
}  # fmt: skip


def descriptors(root, kind):
    for folder, _, names in sorted(os.walk(root)):
        for name in sorted(names):
            if name.endswith(f".{kind}.json"):
                with open(os.path.join(folder, name), encoding="utf-8-sig") as file:  # noqa: PTH118, PTH123
                    yield json.load(file)


def engine(root, name=None):
    """The UED, and its kernels with completed metadata in declared order."""
    ued = next((ued for ued in descriptors(root, "ued") if name in (None, ued["name"])), None)
    if ued is None:
        sys.exit(f"No engine is named {name}")
    (kmd,) = [kmd for kmd in descriptors(root, "kmd") if kmd["id"] == ued["metadata"]]
    defaults = {field["name"]: field.get("default_value") for field in kmd["fields"]}
    packs = [pack for pack in descriptors(root, "kdp") if pack["engine"] == ued["id"]]
    kernels = [
        k | {"metadata": defaults | k["metadata"]} for pack in packs for k in pack["kernelDescriptors"]
    ]
    return ued, sorted(kernels, key=lambda kernel: (-kernel.get("priority", 0), kernel["id"]))


def graph_features(graph):
    """The names that hipDNN publishes for a graph of one node."""
    (node,), tensors = graph["nodes"], {tensor["uid"]: tensor for tensor in graph["tensors"]}
    code, *roles = NODES[node["type"]]
    first, second, result = (tensors[(node["inputs"] | node["outputs"])[f"{r}_tensor_uid"]] for r in roles)
    per_output = first["dims"][-1] if code == 9 else math.prod(second["dims"][1:])
    flops = 2.0 * math.prod(result["dims"]) * per_output
    size = sum(math.prod(tensor["dims"]) * TYPES[tensor["data_type"]][2] for tensor in tensors.values())
    at = "graph.nodes[0]"
    names = {"graph.node_count": 1, "graph.tensor_count": len(tensors), "graph.logical_bytes": size}
    names |= {f"{at}.type": code, f"{at}.data_dependent": False}
    if first["data_type"] != "int8":
        names |= {"graph.flops": flops, f"{at}.flops": flops, f"graph.flops_by_type.{node['type']}": flops}
        names["graph.arithmetic_intensity"] = flops / size
    places = [(f"graph.tensors[{i}]", tensor) for i, tensor in enumerate(graph["tensors"])]
    for role, tensor in zip(roles, (first, second, result), strict=True):
        places.append((f"{at}.{role}", tensor))
        names |= {f"{at}.{role}.numel": math.prod(tensor["dims"]), f"{at}.{role}.virtual": tensor["virtual"]}
    for place, tensor in places:
        names |= {f"{place}.data_type": TYPES[tensor["data_type"]][0], f"{place}.rank": len(tensor["dims"])}
        for part in ("dims", "strides"):
            names |= {f"{place}.{part}[{i}]": value for i, value in enumerate(tensor[part])}
    for name, values in node.get("parameters", {}).items():
        listed = name != "conv_mode"
        names |= {f"{at}.{name}[{i}]": v for i, v in enumerate(values)} if listed else {f"{at}.{name}": 2}
    return names


def geometry(graph):
    """A 2-D dgrad under the names of the fields that kernels bake, or None for any other graph."""
    (node,), tensors = graph["nodes"], {tensor["uid"]: tensor for tensor in graph["tensors"]}
    if node["type"] != "ConvolutionBwdAttributes":
        return None
    dx, w = tensors[node["outputs"]["dx_tensor_uid"]], tensors[node["inputs"]["w_tensor_uid"]]
    if len(dx["dims"]) != 4 or (dx["strides"][1] != 1 and dx["dims"][1] > 1):
        return None
    (n, c, height, width), (k, cpg, filter_h, filter_w) = dx["dims"], w["dims"]
    shape = {"dtype": TYPES[dx["data_type"]][1], "cpg": cpg, "kpg": k * cpg // c}
    shape |= {"filter_h": filter_h, "filter_w": filter_w, "pixels": n * height * width, "groups": c // cpg}
    for name, key in (("stride", "stride"), ("pad", "pre_padding"), ("dilation", "dilation")):
        shape[f"{name}_h"], shape[f"{name}_w"] = node["parameters"][key]
    return shape


def serves(metadata, shape):
    if metadata.get("kernel_family") == 2 or any(
        metadata.get(k) not in (None, 0, v) for k, v in shape.items()
    ):
        return False
    return shape["cpg"] % (metadata.get("vector_size_a") or 1) == 0


def time_ms(kernel, shape, card):
    """Large tiles are efficient but leave small problems too few blocks. Unknown knobs add a few percent."""
    knobs, taps = kernel["metadata"], shape["filter_h"] * shape["filter_w"]
    if knobs["tile_m"]:
        m, n, k = knobs["tile_m"], knobs["tile_n"], knobs["tile_k"]
        blocks = math.ceil(shape["pixels"] / m) * math.ceil(shape["cpg"] / n) * shape["groups"]
        step = m * n * k / 60_000 + (m + n) * k / 2_000 / math.sqrt(knobs["vector_size_a"])
        step += 0.3 if knobs["pipeline"] == "mem" else 0.1
        work = math.ceil(blocks / 256) * math.ceil(taps * shape["kpg"] / k) * step / 10
    else:
        blocks = math.ceil(shape["pixels"] / 8 / (knobs["block_w"] or 8)) * math.ceil(shape["groups"] / 64)
        work = math.ceil(blocks / 256) * taps * (4 + (knobs["block_w"] or 8)) / 100
    own = zlib.crc32(json.dumps(kernel["kernel_source"].get("sha256", kernel["name"])).encode()) / 2**32
    noise = zlib.crc32(f"{kernel['name']}{shape}{card}".encode()) / 2**32
    time_us = (2 + work * (1 + 0.03 * own) + (knobs["pipeline"] == "compv3")) * (1 + 0.004 * noise)
    # A gain that a model can learn only by timing kernels that have this knob.
    return time_us * (0.6 if knobs.get("prefetch") else 1) / 1000


def parse(arguments):
    options, pending = {"--knob": []}, list(arguments)
    while pending:
        flag = pending.pop(0)
        if flag in SWITCHES and (flag != "enumerate" or len(pending) + 1 == len(arguments)):
            options[flag] = True
        elif flag in VALUED and pending:
            options[flag] = [*options[flag], pending.pop(0)] if flag == "--knob" else pending.pop(0)
        else:
            sys.exit(f"Unknown argument: {flag}")
    if "--graph" not in options or "--engine-name" not in options:
        sys.exit("--graph and --engine-name are required")
    return options


def listed(ued, kernels, shape, pins):
    """A text knob is set by its value's place among the field's sorted values."""
    order = {name: sorted({kernel["metadata"][name] for kernel in kernels}) for name in ued["knobs"]}
    for kernel in kernels:
        values = {name: kernel["metadata"][name] for name in ued["knobs"]}
        settings = {name: v if type(v) is int else order[name].index(v) for name, v in values.items()}
        if serves(kernel["metadata"], shape) and all(settings.get(name) == v for name, v in pins.items()):
            features = {f"kernel.{name}": value for name, value in values.items()}
            yield kernel, {"id": kernel["id"], "knob_settings": settings, "kernel_features": features}


def sweep(found, shape, setup, card, note):
    faults, results, stuck = setup.get("faults", {}), [], False
    ran = [
        faults.get(kernel["name"]) == "wrong"
        for kernel, _ in found
        if faults.get(kernel["name"]) != "decline"
    ]
    for kernel, candidate in found:
        fault = "crash" if card in setup.get("broken", ()) else faults.get(kernel["name"])
        note(kernel["name"])
        if fault in ("crash", "killed"):
            print("Memory access fault by GPU node-2" * (fault == "crash"), file=sys.stderr, flush=True)
            os.kill(os.getpid(), signal.SIGABRT if fault == "crash" else signal.SIGKILL)
        if fault == "hang":
            time.sleep(600)
        stuck = stuck or fault == "sticky"
        timed = not stuck and fault != "decline"
        took = time_ms(kernel, shape, card) * (0.2 if fault == "wrong" else 1) if timed else None
        agrees = fault != "wrong" if timed and ran.count(False) > max(1, ran.count(True)) else None
        verdict = {True: "agrees_with_catalog", False: "output_mismatch", None: "no_reference"}[agrees]
        results.append(
            {
                "candidate_id": kernel["id"],
                **{key: candidate[key] for key in ("knob_settings", "kernel_features")},
            }
            | {"succeeded": timed, "is_valid": timed, "numerically_valid": agrees, "converged": timed}
            | {"validation": f"{verdict}: of {len(ran)}" if timed else "not_measured: it did not run"}
            | {"skip_reason": "" if timed else "config_not_applicable: it declined or failed to run"}
            | {"min_time_ms": took and took * 0.99, "avg_time_ms": took, "robust_time_ms": took}
            | {"stddev_ms": took and took * 0.01, "iterations": 5 * timed, "workspace_bytes": 0}
        )
    results.sort(key=lambda result: result["avg_time_ms"] or math.inf)
    return [result | {"rank": rank} for rank, result in enumerate(results)]


def write_csv(page, results, options):
    query = dict(pair.split("=") for pair in options.get("--query", "").split(",") if pair)
    shared = {"problem": page["problem"], "benchmark": page["graph_key"], "device": page["device_id"]}
    shared |= page["device_features"] | page["problem_features"] | {f"q.{k}": v for k, v in query.items()}
    writer = csv.writer(sys.stdout, lineterminator="\n")
    for number, result in enumerate(results):
        row = shared | result["kernel_features"] | {"engine": page["engine_name"]}
        row |= {column: result[key] for column, key in COLUMNS.items()}
        row |= {"succeeded": int(row["succeeded"]), "converged": int(row["converged"])}
        row["numerically_valid"] = "Unknown" if row["numerically_valid"] is None else row["numerically_valid"]
        if number == 0 and "--no-header" not in options:
            writer.writerow(row)
        writer.writerow(row.values())


def main(arguments, environment):
    with open(environment["STAND_IN_BENCH"]) as file:  # noqa: PTH123
        setup = json.load(file)
    granted = environment.get("ROCR_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7").split(",")
    card = granted[int(environment.get("HIP_VISIBLE_DEVICES", "0").split(",")[0])]

    def note(kernel):
        with open(environment["STAND_IN_BENCH"] + ".log", "a") as log:  # noqa: PTH123
            log.write(
                json.dumps({"pid": os.getpid(), "card": card, "kernel": kernel, "arguments": arguments})
                + "\n"
            )

    note(None)
    options = parse(arguments)
    ued, kernels = engine(environment.get("HIPDNN_DESCRIPTOR_DIR", ""), options["--engine-name"])
    try:
        with open(options["--graph"]) as file:  # noqa: PTH123
            graph = json.load(file)
        features, shape = graph_features(graph), geometry(graph)
        pins = {name: int(value) for name, value in (pin.split("=") for pin in options["--knob"])}
        key = f"{zlib.crc32(json.dumps(features).encode()):016x}"
        page = {"engine_id": zlib.crc32(ued["name"].encode()), "graph_key": key, "graph_id": graph["id"]}
    except (OSError, ValueError, KeyError) as error:
        sys.exit(f"Could not read {options['--graph']}: {error!r}")
    if shape is None or not any(serves(kernel["metadata"], shape) for kernel in kernels):
        sys.exit("Engine is not applicable to this problem")
    found = list(listed(ued, kernels, shape, pins))[
        : int(environment.get("HIPDNN_INGESTOR_CANDIDATE_LIMIT", 10**9))
    ]
    device = DEVICE | setup.get("device", {})
    page |= {"engine_name": ued["name"], "engine_descriptor_id": ued["id"], "problem_features": features}
    page |= {"device_id": str(zlib.crc32(str(device).encode())), "device_arch": "gfx950:sramecc+:xnack-"}
    page |= {"device_features": {f"device.{name}": value for name, value in device.items()}}
    page |= {"total_count": len(found), "offset": 0, "next_offset": None, "candidates": [c for _, c in found]}
    if "enumerate" in options:
        start = int(options.get("--offset", 0))
        end = start + min(int(options.get("--limit", 10_000)), setup.get("page", 10_000))
        page |= {"offset": start, "next_offset": end if end < len(found) else None}
        print(json.dumps(page | {"candidates": page["candidates"][start:end]}))
        return 0
    if "--sweep" not in options and len(found) != 1:
        sys.exit("Timing needs every knob of one candidate, or --sweep")
    if features["graph.logical_bytes"] > setup.get("memory", device["total_global_mem"]):
        sys.exit("Out of device memory")
    results = sweep(found, shape, setup, card, note)
    page["problem"] = options.get("--problem-id", options["--graph"])
    if "--json" in options:
        print(json.dumps(page | {"results": results}))
    else:
        write_csv(page, results, options)
    return 0 if results else 2


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:], os.environ))
