"""What the dispatcher adds to a bare launch on the host, for a repeated shape and for a new one.

python benchmarks/dispatch.py [--catalog conv_dgrad] [--model MODEL] [--device auto]

The bare launch is the same instance, prepared once and given addresses, with no check at all. `reporting` is a second
dispatcher with addresses, whose reports go to an endpoint that takes the connection and never answers.
"""

import argparse
import json
import math
import socket
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import numpy as np

from kernelrank.backends.compiled.launcher import Launcher
from kernelrank.core.records.dtypes import size_in_bytes
from kernelrank.core.records.plan import WORKSPACE, Values
from kernelrank.ops.parse import parse_problem
from kernelrank.serving import Dispatcher

CALLS = 100  # few enough that a GPU's queue never fills
ROUNDS = 200
NEW_SHAPES = 200


def problem(dtype: str, n: int = 1) -> dict:
    shape = {"n": n, "c": 16, "k": 16, "input": [2, 2], "filter": [1, 1], "stride": [1, 1], "pad": [0, 0]}
    return {"op": "conv_dgrad", "dtype": dtype, "layout": "NHWC", **shape}


def buffer_forms(dispatcher: Dispatcher, fields: dict) -> dict[str, dict]:
    specs = dispatcher.built.buffers(parse_problem(fields))
    sizes = {name: size_in_bytes(dtype, math.prod(shape)) for name, (dtype, shape) in specs.items()}
    forms = {
        "pointers": {name: dispatcher.device.allocate(NEW_SHAPES * 2 * size) for name, size in sizes.items()}
    }
    tensors = {}
    if dispatcher.device.card.kind == "cpu":
        forms["NumPy"] = tensors = {name: np.zeros(shape, np.float32) for name, (_, shape) in specs.items()}
    else:
        with suppress(ImportError):
            import torch

            zeros = partial(torch.zeros, dtype=torch.bfloat16, device="cuda")
            forms["PyTorch"] = tensors = {name: zeros(shape) for name, (_, shape) in specs.items()}
    if tensors:
        forms["DLPack"] = {
            name: SimpleNamespace(__dlpack__=tensor.__dlpack__, __dlpack_device__=tensor.__dlpack_device__)
            for name, tensor in tensors.items()
        }
    return forms


def median_us(calls: dict[str, Callable[[], object]], dispatcher: Dispatcher) -> dict[str, float]:
    samples = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            dispatcher.device.synchronize(0)
            started = time.thread_time()  # waiting for a core would count on the wall clock
            for _ in range(CALLS):
                call()
            samples[name].append(1e6 * (time.thread_time() - started) / CALLS)
    return {name: statistics.median(times) for name, times in samples.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--catalog", default="conv_dgrad")
    parser.add_argument("--model")
    parser.add_argument("--endpoint", metavar="URL")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    options = {"model": args.model, "endpoint": args.endpoint, "device": args.device}
    with Dispatcher(args.catalog, **options) as dispatcher:
        built, device = dispatcher.built, dispatcher.device
        dtype = "fp32" if device.card.kind == "cpu" else "bf16"
        fields = problem(dtype)
        forms = buffer_forms(dispatcher, fields)
        record = dispatcher.launch(fields, **forms["pointers"])
        values = Values(parse_problem(fields).variables)
        bare = Launcher(built, device).prepare(built.plans[record.instance], values)
        workspace = device.allocate(built.workspace_bytes(record.instance, values) + 1)
        calls = {"bare": partial(bare.run, forms["pointers"] | {WORKSPACE: workspace}, 0)}
        calls |= {name: partial(dispatcher.launch, fields, **buffers) for name, buffers in forms.items()}
        with socket.create_server(("127.0.0.1", 0)) as deaf:
            url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
            reporting = Dispatcher(args.catalog, **options, report=url, report_s=0.01)
            calls["reporting"] = partial(reporting.launch, fields, **forms["pointers"])
            times_us = median_us(calls, dispatcher)

        new_shapes_us = []
        for n in range(2, 2 + NEW_SHAPES):
            started = time.perf_counter()
            dispatcher.launch(problem(dtype, n), **forms["pointers"])
            new_shapes_us.append(1e6 * (time.perf_counter() - started))
        device.synchronize(0)
    bare_us = times_us.pop("bare")
    result = {
        "device": str(device.card.info),
        "instance": record.instance,
        "source": record.source,
        "bare_launch_us": round(bare_us, 1),
        "repeat_adds_us": {name: round(spent - bare_us, 1) for name, spent in times_us.items()},
        "new_shape_us": round(statistics.median(new_shapes_us)),
    }
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
