"""`kernelrank.autotune` beside `triton.autotune`, on a stream of new shapes for each kernel in examples/triton/.

    python benchmarks/autotune.py [EXAMPLE...] [--shapes 300] [--regret-seconds 60] [--triton-share 1] [--compile-only]

It needs a GPU and PyTorch. Every config is compiled first, on all cores, so compiling is left out on both sides.
Regret is against timing every config afterwards, on as many of the shapes, in random order, as the time allows.
Triton's cost is measured on a few shapes. It spends the same time on any config, so `--triton-share 8` measures
every eighth and scales that. The exit status is 1 if a target is missed.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import mean, median

import torch
import triton

import kernelrank as kr
from kernelrank.backends.python.timing import GatedTimer

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples" / "triton"))
EXAMPLES = {"block_scale_gemm": {}, "fused_moe": {"reset_to_zero": ["out"]}, "attention": {}}
TRITON_SHAPES, FINALISTS, FINAL_ROUNDS = 2, 6, 9


class Compiling:
    """Stands in for a kernel, and compiles where that would launch."""

    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        return partial(self.kernel.warmup, grid=grid)


def compile_config(name, number):
    example = importlib.import_module(name)
    smallest = dict.fromkeys(example.KEY, 128) | {
        "experts": 8,
        "topk": 2,
        "batch": 1,
        "heads": 2,
        "kv_heads": 2,
    }
    arguments, start = example.inputs(smallest, "cpu"), time.perf_counter()
    example.run(*arguments, kernel=Compiling(getattr(example, name)), **example.CONFIGS[number])
    return time.perf_counter() - start


def compile_all(names):
    jobs = [(name, i) for name in names for i in range(len(importlib.import_module(name).CONFIGS))]
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), multiprocessing.get_context("spawn")) as pool:
        seconds = list(pool.map(compile_config, *zip(*jobs, strict=True)))
    for name in names:
        own = [took for job, took in zip(jobs, seconds, strict=True) if job[0] == name]
        print(
            json.dumps({"example": name, "configs": len(own), "compile_s_a_config": round(mean(own), 3)}),
            flush=True,
        )


def timed(call):
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def inputs(example, problem):
    torch.manual_seed(0)  # so that the routing is the same each time
    return example.inputs(problem)


class Recording:
    """Stands in for a kernel and keeps the launch, so that it can be repeated without the launcher's own work."""

    def __getitem__(self, grid):
        def keep(*args):
            self.launch = lambda kernel, **config: kernel[grid](*args, **config)

        return keep


def bare_launch(example, problem):
    example.run(*inputs(example, problem), kernel=(recording := Recording()))
    return recording.launch


def regret(launch, kernel, configs, picked):
    """One reading of each config finds the finalists. They and the pick are then timed anew, in turn."""
    timer, calls = GatedTimer(), [partial(launch, kernel, **config) for config in [picked, *configs]]
    first = {i: timer.time(calls[i]) for i in range(1, len(calls)) if configs[i - 1] != picked}
    readings = {i: [] for i in [0, *sorted(first, key=first.get)[:FINALISTS]]}
    for _ in range(FINAL_ROUNDS):
        for i, own in readings.items():
            own.append(timer.time(calls[i]))
    return 1 - min(map(median, readings.values())) / median(readings[0])


def host_us(launch, kernels):
    """Each kernel's host time for a repeated call. The batches are too short to fill the GPU's queue."""
    readings = [[] for _ in kernels]
    for _ in range(30):
        for kernel, own in zip(kernels, readings, strict=True):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(50):
                launch(kernel)
            own.append((time.perf_counter() - start) / 50 * 1e6)
    return [round(median(own), 1) for own in readings]


def usable_configs(launch, kernel, configs):
    usable = []
    for config in configs:
        try:
            launch(kernel, **config)
        except triton.OutOfResources:
            continue
        usable.append(config)
    return usable


def measure(name, args):
    example = importlib.import_module(name)
    kernel, problems = getattr(example, name), example.problems(args.shapes)
    usable = usable_configs(bare_launch(example, problems[0]), kernel, example.CONFIGS)
    ours = kr.autotune(example.CONFIGS, example.KEY, **EXAMPLES[name])(kernel)
    seconds, tried, picks, compiled = [], [], [], set()
    for problem in problems:
        seconds.append(timed(partial(bare_launch(example, problem), ours)))
        tried.append(len(ours.tuning.last.tried))
        picks.append(example.CONFIGS[ours.configs.index(ours.best_config)])
        compiled |= set(ours.tuning.last.tried)

    some = ours.configs[:: args.triton_share]
    stock, stock_s = triton.autotune(some, example.KEY, **EXAMPLES[name])(kernel), []
    for problem in problems[:TRITON_SHAPES]:
        stock_s.append(
            timed(partial(launch := bare_launch(example, problem), stock)) * len(ours.configs) / len(some)
        )
    repeat_us = host_us(launch, [ours, stock])

    regrets, deadline = [], time.perf_counter() + args.regret_seconds
    for i in random.Random(0).sample(range(len(problems)), len(problems)):
        if time.perf_counter() < deadline:
            regrets.append(regret(bare_launch(example, problems[i]), kernel, usable, picks[i]))
    result = {
        "example": name,
        "device": torch.cuda.get_device_name(),
        "shapes": len(problems),
        "configs": len(example.CONFIGS),
        "usable": len(usable),
        "compiled": len(compiled),
        "tried": round(mean(tried), 2),
        "tried_last_third": round(mean(tried[len(tried) * 2 // 3 :]), 2),
        "first_s": round(seconds[0], 2),
        "ours_s": round(mean(seconds), 4),
        "ours_median_s": round(median(seconds), 4),
        "triton_s": [round(took, 2) for took in stock_s],
        "ratio": round(min(stock_s) / mean(seconds)),
        "regret": round(mean(regrets), 4),
        "regret_max": round(max(regrets), 3),
        "regret_shapes": len(regrets),
        "repeat_us": repeat_us[0],
        "triton_repeat_us": repeat_us[1],
    }
    print(json.dumps(result), flush=True)
    return (
        mean(tried) <= 10
        and result["ratio"] >= 100
        and mean(regrets) <= 0.015
        and repeat_us[0] <= repeat_us[1]
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("examples", nargs="*", default=list(EXAMPLES))
    parser.add_argument("--shapes", type=int, default=300)
    parser.add_argument("--regret-seconds", type=float, default=60)
    parser.add_argument("--triton-share", type=int, default=1)
    parser.add_argument("--compile-only", action="store_true")
    parser.add_argument("--compiled", action="store_true", help="Triton's cache already holds every config")
    args = parser.parse_args()
    if not args.compiled:
        compile_all(args.examples)
    if args.compile_only:
        return 0
    with tempfile.TemporaryDirectory() as store:
        os.environ["KERNELRANK_STORE"] = store
        met = [measure(name, args) for name in args.examples]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
