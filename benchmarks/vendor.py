"""The dispatcher's first pick beside the vendor's library through PyTorch, on real layers, on one GPU in one run.

Both sides get the same channels-last tensors and are timed alike, in turns: a few launches back to back between
two events, queued behind a spinning kernel so that no host time counts. PyTorch searches for its best algorithm
for each layer (`cudnn.benchmark`); the dispatcher times nothing. Each result is compared with PyTorch's.

A model that ranks PyTorch's call too, as those of vendor_models.py do, is run on the joined catalog. Only the kernels
that it picks are compiled.
"""

import argparse
import json
import os
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import torch
from real_layers import LAYERS, OPERATIONS, depthwise_7x7, real_layers, regime

from kernelrank import join
from kernelrank.backends.compiled.build import build
from kernelrank.backends.compiled.lookup import catalog_file
from kernelrank.backends.compiled.spec.catalog_file import read_catalog_file
from kernelrank.backends.compiled.targets import find_target
from kernelrank.core.files import cache_dir
from kernelrank.core.records.problem import Problem
from kernelrank.models import load
from kernelrank.models.model import Model
from kernelrank.serving import Dispatcher

LAUNCHES, ROUNDS, TARGET, JOINED_TARGET = 4, 5, 1.15, 1.03
VENDOR_LABEL = "library=torch"
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
MAX_ERROR = 0.03  # of the largest value: both sides round to 16 bits, and PyTorch may round partial sums too

Call = Callable[[], Any]


def _gemm_call(problem: Problem, a: Any, b: Any) -> Call:
    """PyTorch is row-major, so it computes the transpose of c, in the same memory order."""
    left, right = (
        t[0].mT if trans == "T" else t[0]
        for t, trans in zip((b, a), problem.fields["trans"][::-1], strict=True)
    )
    return partial(torch.mm, left, right)


def pytorch_call(problem: Problem, tensors: dict[str, Any]) -> Call:
    """`tensors` have the catalog's shapes. 1-D goes in as 2-D, since PyTorch has no channels-last for it."""
    if problem.op == "gemm":
        return _gemm_call(problem, tensors["a"], tensors["b"])
    f = problem.fields
    rank = max(len(f["input"]), 2)
    x, w, y = (
        (tensor if rank == 3 else tensor[:, 0]).movedim(-1, 1)
        for tensor in (tensors.get(name, tensors.get("d" + name)) for name in "xwy")
    )
    options = [([absent] + f[name])[-rank:] for name, absent in (("stride", 1), ("pad", 0), ("dilation", 1))]
    options += [False, [0] * rank, f["groups"]]
    if problem.op == "conv_fwd":
        return lambda: torch.convolution(x, w, None, *options).movedim(1, -1)
    wanted = [problem.op == "conv_dgrad", problem.op == "conv_wgrad", False]
    backward = partial(torch.ops.aten.convolution_backward, y, x, w, None, *options, wanted)
    return lambda: backward()[wanted.index(True)].movedim(1, -1)


def _reading_us(call: Call) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for doublings in range(10):
        torch.cuda._sleep(1_000_000 << doublings)
        start.record()
        for _ in range(LAUNCHES):
            call()
        end.record()
        queued_in_time = not start.query()
        end.synchronize()
        if queued_in_time:
            return float(1000 * start.elapsed_time(end) / LAUNCHES)
    raise RuntimeError("the call waits for the GPU, so its device time cannot be told from the host's")


def device_us(calls: Sequence[Call]) -> list[float]:
    rounds = [[_reading_us(call) for call in calls] for _ in range(ROUNDS)]
    return [statistics.median(readings) for readings in zip(*rounds, strict=True)]


def compare(dispatcher: Dispatcher, problem: Problem) -> dict[str, Any]:
    tensors = {
        name: torch.randn(shape, device="cuda", dtype=DTYPES[dtype])
        for name, (dtype, shape) in dispatcher.built.buffers(problem).items()
    }
    theirs, record = pytorch_call(problem, tensors), dispatcher.launch(problem, **tensors)
    if record.source != "model" or record.skipped:
        raise SystemExit(f"the model did not make the pick: {record}")
    inputs = {name: tensors[name] for name, tensor in dispatcher.built.tensors.items() if not tensor.output}
    ours, wanted = partial(dispatcher.call, problem, **inputs), theirs().flatten().float()
    error = ((ours().flatten() - wanted).abs().max() / wanted.abs().max()).item()
    ours_us, pytorch_us = device_us([ours, theirs])
    times = {"ours_us": ours_us, "pytorch_us": pytorch_us}
    return {"problem": problem.key, "instance": record.instance, "error": error} | times


def report(op: str, problems: Sequence[Problem], rows: Sequence[dict[str, Any]], target: str) -> None:
    groups = defaultdict(list)
    for problem, row in zip(problems, rows, strict=True):
        groups[regime(problem)].append(row)
    groups = defaultdict(list, sorted(groups.items()))
    if op != "gemm":
        groups["all but depthwise"] = [r for name in groups if name != "depthwise" for r in groups[name]]
    groups["all"] = list(rows)
    print(
        f"{op:22}{'layers':>7}{'geomean':>9}{'best':>7}{'worst':>7}{'of totals':>11}{'its call':>10}  (target {target})"
    )
    for name, group in groups.items():
        ratios = [row["ours_us"] / row["pytorch_us"] for row in group]
        totals = sum(row["ours_us"] for row in group) / sum(row["pytorch_us"] for row in group)
        mean = statistics.geometric_mean(ratios)
        theirs = sum(row["instance"] == VENDOR_LABEL for row in group)
        print(
            f"  {name:20}{len(group):7}{mean:9.3f}{min(ratios):7.2f}{max(ratios):7.2f}{totals:11.2f}{theirs:10}"
        )


def layers_of(op: str, count: int) -> list[Problem]:
    return [*([] if op == "gemm" else [depthwise_7x7(op)]), *real_layers(op, count)]


def build_picks(model: Model, layers: int, arch: str) -> str:
    """The folder of a built catalog with the model's first compiled pick for each layer."""
    op = model.catalog.op
    picks = {
        next(x.instance for x in model.sort(problem, limit=2) if x.instance != VENDOR_LABEL)
        for problem in layers_of(op, layers)
    }
    file = read_catalog_file(catalog_file(op, arch))
    file = read_catalog_file(
        catalog_file(op, arch), dict.fromkeys(set(file.catalog.labels) - picks, "not picked")
    )
    return str(build(file, find_target(arch), cache_dir() / "vendor" / model.id).built.folder)


def compare_model(model: Model, layers: int, out: TextIO) -> None:
    op, rows, joined = model.catalog.op, [], VENDOR_LABEL in model.catalog.index
    catalog = join(build_picks(model, layers, model.devices[0].arch), "torch") if joined else op
    with Dispatcher(catalog, model=model) as dispatcher:
        for problem in layers_of(op, layers):
            rows.append(compare(dispatcher, problem))
            if rows[-1]["instance"] != model.sort(problem, limit=1)[0].instance:
                raise SystemExit(f"the model's first pick was not launched on {problem}")
            print(json.dumps(rows[-1]), file=out)
    target = f"{JOINED_TARGET} in each regime" if joined else f"{TARGET} over all"
    report(op, real_layers(op, layers), rows[-layers:], target)
    if op != "gemm":
        ours_us, pytorch_us = rows[0]["ours_us"], rows[0]["pytorch_us"]
        print(f"  depthwise 7x7, N 128, C 192, 56x56: {ours_us:.0f} us against {pytorch_us:.0f} us")
    for row in rows:
        if not row["error"] <= MAX_ERROR:
            raise SystemExit(f"{row['instance']} and PyTorch disagree on {row['problem']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help=f"each for one of {', '.join(OPERATIONS)}")
    parser.add_argument("--layers", type=int, default=LAYERS)
    parser.add_argument("--out", type=Path, default=os.devnull, help="each layer's times, as JSON Lines")
    args = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    print(
        f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    )
    print("Our time over PyTorch's; under 1 is faster.")
    with args.out.open("w", buffering=1) as out:
        for model in map(load, args.models):
            compare_model(model, args.layers, out)


if __name__ == "__main__":
    main()
