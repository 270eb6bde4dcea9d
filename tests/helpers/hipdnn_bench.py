"""A stand-in for hipdnn_bench. Its times come from a formula, not from a device.

It shares no code with kernelrank, and starts with the standard library alone. `hipdnn_tree.Bench` installs it.
It reads the tree in $HIPDNN_DESCRIPTOR_DIR, and from the JSON file in $STAND_IN_BENCH:

    faults   by kernel name: crash, hang, wrong, decline, sticky (it and all after it fail) or killed
    page     the most candidates on one page of `enumerate`
    device   changes to the device's properties
    broken   the cards, such as "0", on which every launch crashes
    memory   bytes of device memory that a graph's tensors may take
    unlisted a batch size for which `enumerate` fails
    native   "best" if the engine's compiled scorer always picks the fastest kernel
    semantics  the build's feature semantics revision
    record   true if the build comes with a winner record
    installed  the tree that it reads if $HIPDNN_DESCRIPTOR_DIR is unset
    packaged_only  true if, as in upstream's loader, an engine of a source tree is dropped

An engine serves the node types that its `graph_match` names, and by default dgrad.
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
from itertools import product

from helpers.hipdnn_bench_graphs import geometry, graph_features, read_graph
from helpers.hipdnn_runtime import evaluate, tree_scores

DEVICE = {
    "cu_count": 256, "multi_processor_count": 256, "warp_size": 64, "total_global_mem": 288 << 30,
    "memory_bus_width": 8192, "memory_clock_rate": 2_000_000, "lds_size": 163_840,
    "peak_memory_bandwidth": 4_096_000_000_000,
}  # fmt: skip
ENGINE_MODES = ("--collect-immediate", "--predict-engine", "--describe-engine-prediction")
SWITCHES = ("enumerate", "--sweep", "--json", "--no-header", *ENGINE_MODES)
VALUED = (
    "--graph", "--engine-name", "--plugin-dir", "--knob", "--warmup", "--max-iterations", "--stability",
    "--problem-id", "--query", "--offset", "--limit", "--workspace-limit", "--ranking-metric",
)  # fmt: skip
COLUMNS = {
    "rank": "rank", "succeeded": "succeeded", "is_valid": "is_valid", "numerically_valid": "numerically_valid",
    "validation": "validation", "skip_reason": "skip_reason", "minTimeMs": "min_time_ms",
    "avgTimeMs": "avg_time_ms", "robustMeanMs": "robust_time_ms", "stddevMs": "stddev_ms",
    "iters": "iterations", "converged": "converged", "workspace_bytes": "workspace_bytes",
}  # fmt: skip
DECLINED = "Candidate enumeration failed: Engine id is not applicable to this graph"


def descriptors(root, kind):
    for folder, _, names in sorted(os.walk(root)):
        for name in sorted(names):
            if name.endswith(f".{kind}.json"):
                with open(os.path.join(folder, name), encoding="utf-8-sig") as file:  # noqa: PTH118, PTH123
                    yield json.load(file) | {"_folder": folder}


def engine(root, name=None, slot=None):
    """The UED, and the kernels of the engine or of one slot, with completed metadata in declared order."""
    ued = next((ued for ued in descriptors(root, "ued") if name in (None, ued["name"])), None)
    if ued is None:
        sys.exit(DECLINED)
    own = next((entry for entry in ued.get("slots", ()) if entry["name"] == slot), ued)
    (kmd,) = [kmd for kmd in descriptors(root, "kmd") if kmd["id"] == own["metadata"]]
    defaults = {field["name"]: field.get("default_value") for field in kmd["fields"]}
    packs = [p for p in descriptors(root, "kdp") if (p["engine"], p.get("slot")) == (ued["id"], slot)]
    kernels = [
        k | {"metadata": defaults | k["metadata"]} for pack in packs for k in pack["kernelDescriptors"]
    ]
    return ued, sorted(kernels, key=lambda kernel: (-kernel.get("priority", 0), kernel["id"]))


def serves(metadata, shape):
    """In wgrad, the type of dW picks the family."""
    if "fp32_dw" in shape and shape["fp32_dw"] != (metadata.get("kernel_family") == 1):
        return False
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
    work *= (
        0.5 if shape.get("causal") and knobs["tile_m"] == knobs["tile_n"] else 1
    )  # whole tiles are skipped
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


def listed(own, kernels, shape, pins, prefix):
    """A slot's or an engine's candidates, by id. A text knob is set by its place among the field's sorted values."""
    order = {name: sorted({kernel["metadata"][name] for kernel in kernels}) for name in own.get("knobs", ())}
    pins, seen = {name: value for name, value in pins.items() if name.startswith(prefix)}, {}
    for kernel in sorted(kernels, key=lambda kernel: kernel["id"]):
        values = {name: kernel["metadata"][name] for name in order}
        settings = {prefix + k: v if type(v) is int else order[k].index(v) for k, v in values.items()}
        if unknown := pins.keys() - settings.keys():
            sys.exit(f"Candidate enumeration failed: Unknown or duplicate enumeration knob '{unknown.pop()}'")
        if serves(kernel["metadata"], shape) and pins.items() <= settings.items():
            if (other := seen.setdefault(str(settings), kernel["id"])) != kernel["id"]:
                sys.exit(
                    f"Candidate enumeration failed: Ambiguous enrolled knob tuple for candidates '{other}' and "
                    f"'{kernel['id']}'"
                )
            features = {f"kernel.{prefix}{name}": value for name, value in kernel["metadata"].items()}
            yield kernel, prefix.replace(".", "=") + kernel["id"], settings, features


def candidates(slots, shape, pins):
    """Every combination of one kernel from each slot."""
    each = [
        listed(own, kernels, shape, pins, f"{slot}." if slot else "")
        for slot, (own, kernels) in slots.items()
    ]
    for parts in product(*each):
        kernels, ids, settings, features = zip(*parts, strict=True)
        merged = ({k: v for part in maps for k, v in part.items()} for maps in (settings, features))
        yield kernels, {"id": "|".join(ids), "knob_settings": next(merged), "kernel_features": next(merged)}


def program_ms(kernels, shape, card):
    """Every other slot works along the other side of the product, so slots prefer different tiles."""
    turned = shape | {"pixels": shape["cpg"], "cpg": shape["pixels"]}
    return sum(time_ms(kernel, turned if i % 2 else shape, card) for i, kernel in enumerate(kernels))


def sweep(found, shape, setup, card, note):
    def fault_of(kernels):
        return next(filter(None, (setup.get("faults", {}).get(kernel["name"]) for kernel in kernels)), None)

    results, stuck = [], False
    ran = [fault_of(kernels) == "wrong" for kernels, _ in found if fault_of(kernels) != "decline"]
    for kernels, candidate in found:
        fault = "crash" if card in setup.get("broken", ()) else fault_of(kernels)
        note("|".join(kernel["name"] for kernel in kernels))
        if fault in ("crash", "killed"):
            print("Memory access fault by GPU node-2" * (fault == "crash"), file=sys.stderr, flush=True)
            os.kill(os.getpid(), signal.SIGABRT if fault == "crash" else signal.SIGKILL)
        if fault == "hang":
            time.sleep(600)
        stuck = stuck or fault == "sticky"
        timed = not stuck and fault != "decline"
        if len(kernels) > 1 and not results and not timed:
            sys.exit(f"The reference program {candidate['id']} did not run")
        took = program_ms(kernels, shape, card) * (0.2 if fault == "wrong" else 1) if timed else None
        agrees = fault != "wrong" if timed and ran.count(False) > max(1, ran.count(True)) else None
        verdict = {True: "agrees_with_catalog", False: "output_mismatch", None: "no_reference"}[agrees]
        results.append(
            {
                "candidate_id": candidate["id"],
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


class Runtime:
    """The engine left to choose for itself, as in --collect-immediate and the prediction modes."""

    def __init__(self, root, ued, names, metric, setup, environment):
        self.ued, self.names, self.metric, self.setup, self.environment = (
            ued,
            names,
            metric,
            setup,
            environment,
        )
        self.uhds = {uhd["id"]: uhd for uhd in descriptors(root, "uhd")}

    def log(self, text):
        if self.environment.get("HIPDNN_LOG_LEVEL") == "info":
            target = self.environment.get("HIPDNN_LOG_FILE")
            with open(target or os.dup(2), "a") as file:  # noqa: PTH123
                print(f"[info] {text}", file=file)

    def model(self, own, role, metrics):
        for metric, arch in product(metrics, ("gfx950", "default")):
            ids = own.get(role, {}).get(arch, [])
            for uhd in (self.uhds[i] for i in ([ids] if isinstance(ids, str) else ids)):
                stamped = uhd.get("trained_against", {}).get("feature_semantics_revision", 1)
                if "tree_data" in uhd and stamped != self.setup.get("semantics", 1):
                    self.log(f"uhd: {uhd['id']} is of feature semantics {stamped}; the model is not used")
                elif uhd.get("score", {}).get("metric") == metric:
                    return uhd
        return None

    def scores(self, uhd, knobs):
        rows = [evaluate(uhd["features_signature"], self.names | values) for values in knobs]
        if not all(isinstance(value, int | float) for row in rows for value in row):
            return None
        with open(os.path.join(uhd["_folder"], uhd["tree_data"]["artifact"]), "rb") as file:  # noqa: PTH118, PTH123
            return tree_scores(file.read(), rows)

    def pick(self, own, kernels, cost):
        cache = os.path.join(self.environment.get("HIPDNN_CACHE_DIR", ""), "winners")  # noqa: PTH118
        if self.setup.get("record") or os.path.exists(cache):  # noqa: PTH110
            self.log(f"ingestor: ordered {len(kernels)} catalog entries from a benchmarked record")
            return min(kernels, key=cost)
        if len(kernels) == 1:
            return kernels[0]
        uhd = self.model(own, "sort_kernel_catalog", (self.metric, None, "tflops"))
        winner, trace = kernels[0], "decided_by=declared_order"
        if uhd and "native" in uhd:
            winner, trace = (
                min(kernels, key=cost) if self.setup.get("native") == "best" else winner,
                "decided_by=native",
            )
        elif uhd:
            knobs = [{f"kernel.{name}": k["metadata"][name] for name in own["knobs"]} for k in kernels]
            trace = (
                f"engine '{self.ued['name']}' decided_by=declared_order reason=ranking_failed uhd={uhd['id']}"
            )
            if scores := self.scores(uhd, knobs):
                winner = kernels[scores.index({"max": max, "min": min}[uhd["objective"]](scores))]
                trace = f"engine '{self.ued['name']}' decided_by=model metric={self.metric} uhd={uhd['id']}"
        self.log(f"uhd trace: {trace} winner={winner['id']} candidates={len(kernels)}")
        return winner

    def reply(self, options, slots, shape, card):
        rankers = [
            [own.get("sort_kernel_catalog"), [k["id"] for k in kernels]] for own, kernels in slots.values()
        ]
        selector = f"stand-in/{zlib.crc32(json.dumps(rankers).encode()):08x}"
        reply = {"binding": {"selector_revision": selector}, "metric": self.metric, "status": "unavailable"}
        uhd = self.model(self.ued, "predict_engine", [self.metric])
        if "--predict-engine" in options and uhd:
            scores = uhd["trained_against"]["selector_revision"] == selector and self.scores(uhd, [{}])
            found = {"status": "available", "model": uhd["id"], "value": scores and math.exp(scores[0])}
            reply |= found if scores else {"reason": "its selector revision is not the engine's"}
        if "--collect-immediate" in options:
            served = [
                (own, [k for k in kernels if serves(k["metadata"], shape)]) for own, kernels in slots.values()
            ]
            picks = [self.pick(own, kernels, lambda k: time_ms(k, shape, card)) for own, kernels in served]
            if any(self.setup.get("faults", {}).get(kernel["name"]) for kernel in picks):
                sys.exit("Engine query/collection failed: an illegal memory access was encountered")
            took = program_ms(picks, shape, card)
            reply |= {"is_valid": True, "avg_time_ms": took, "stddev_ms": took / 100, "iterations": 5}
        return reply


def write_csv(page, results, options):
    query = dict(pair.split("=") for pair in options.get("--query", "").split(",") if pair)
    shared = {"problem": page["problem"], "benchmark": page["graph_key"], "device": page["device_id"]}
    shared |= page["device_features"] | page["problem_features"] | {f"q.{k}": v for k, v in query.items()}
    writer = csv.writer(sys.stdout, lineterminator="\n")
    for number, result in enumerate(results):
        row = shared | {
            f"kernel.{name}": result["kernel_features"][f"kernel.{name}"] for name in result["knob_settings"]
        }
        row |= {"kernel": result["candidate_id"]} if "=" in result["candidate_id"] else {}
        row |= {"engine": page["engine_name"]}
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

    def note(kernel, **more):
        with open(environment["STAND_IN_BENCH"] + ".log", "a") as log:  # noqa: PTH123
            log.write(
                json.dumps(
                    {"pid": os.getpid(), "card": card, "kernel": kernel, "arguments": arguments} | more
                )
                + "\n"
            )

    options, root = parse(arguments), environment.get("HIPDNN_DESCRIPTOR_DIR", setup.get("installed", ""))
    try:
        with open(options["--graph"], "rb") as file:  # noqa: PTH123
            data = file.read()
        note(None, graph=zlib.crc32(data), root=root)
        graph = read_graph(data)
        features = graph_features(graph)
        pins = {name: int(value) for name, value in (pin.split("=") for pin in options["--knob"])}
    except (OSError, ValueError, KeyError) as error:
        sys.exit(f"Could not read {options['--graph']}: {error!r}")
    name = options["--engine-name"]
    stated = next((ued.get("slots") for ued in descriptors(root, "ued") if ued["name"] == name), None)
    slots = {own and own["name"]: (own, *engine(root, name, own and own["name"])) for own in stated or [None]}
    ued = next(iter(slots.values()))[1]
    slots = {slot: (own or ued, kernels) for slot, (own, _, kernels) in slots.items()}
    matcher = ued.get("graph_match", {}).get("native", "")
    kinds = matcher.split() if "Attributes" in matcher else ["ConvolutionBwdAttributes"]
    shape = geometry(features) if graph["nodes"][0]["type"] in kinds else None
    sources = {kernel["kernel_source"]["kind"] for _, kernels in slots.values() for kernel in kernels}
    if setup.get("packaged_only") and sources != {"kpack"}:
        sys.exit(DECLINED)
    if shape is None or not all(
        any(serves(k["metadata"], shape) for k in kernels) for _, kernels in slots.values()
    ):
        sys.exit(DECLINED)
    if "causal" in shape:  # what an engine's matcher binds
        features |= {"example.mask_class": 2 * shape["causal"], "example.q.uid": graph["tensors"][0]["uid"]}
    features |= {"ws.bytes": 4 * shape["pixels"]} if stated else {}
    device = DEVICE | setup.get("device", {})
    if any(mode in options for mode in ENGINE_MODES):
        names = features | {f"device.{name}": value for name, value in device.items()}
        runtime = Runtime(root, ued, names, options.get("--ranking-metric", "tflops"), setup, environment)
        print(json.dumps(runtime.reply(options, slots, shape, card)))
        return 0
    if features["graph.tensors[0].dims[0]"] == setup.get("unlisted"):
        sys.exit("Candidate enumeration failed: Invalid candidate page buffer")
    found = list(candidates(slots, shape, pins))[
        : int(environment.get("HIPDNN_INGESTOR_CANDIDATE_LIMIT", 10**9))
    ]
    key = f"{zlib.crc32(json.dumps(features).encode()):016x}"
    page = {"engine_id": zlib.crc32(name.encode()), "graph_key": key, "graph_id": graph.get("id", key)}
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
