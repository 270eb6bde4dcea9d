"""The autotuner's choice of configs, replayed on recorded attention and MoE tables. No kernel runs.

    python benchmarks/autotune_replay.py FOLDER [--shapes 300] [--seed 0] [--tables prefill ...]

FOLDER holds triton_attention_{prefill,decode}_bf16_h100.parquet and triton_moe_gemm_fp8_h200.parquet. The operation
is undeclared, and registers and LDS are hidden, as they are before a config is compiled. Each table is replayed with
the launch grid, as for a Triton kernel, and without, as for a plain function. A recorded time has no noise.
The peer times as many random configs. The exit status is 1 if a target is missed.
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

from kernelrank.core.records.catalog import Catalog, Instance
from kernelrank.core.records.device import DeviceInfo
from kernelrank.ops.parse import parse_problem
from kernelrank.tuner.learner import Learner

MOST_CONFIGS, MOST_REGRET = 10, 0.015


def moe_blocks(t):
    """As vLLM launches it: room for every expert in use to pad its rows to a whole tile."""
    rows = t.tokens * t.topk
    padded = rows + np.minimum(t.experts, rows) * (t.BLOCK_SIZE_M - 1)
    return np.ceil(padded / t.BLOCK_SIZE_M) * np.ceil(t.n / t.BLOCK_SIZE_N)


TABLES = {
    "prefill": (
        "triton_attention_prefill_bf16_h100.parquet",
        "batch heads kv_heads seq_q seq_k head_dim causal",
        lambda t: np.ceil(t.seq_q / t.BLOCK_M) * t.batch * t.heads,
    ),
    "decode": (
        "triton_attention_decode_bf16_h100.parquet",
        "batch heads kv_heads seq_k head_dim",
        lambda t: t.batch * t.kv_heads * t.NUM_KV_SPLITS,
    ),
    "moe": ("triton_moe_gemm_fp8_h200.parquet", "tokens experts topk n k", moe_blocks),
}


def replay(table, fields, blocks, shapes, seed):
    """A row for each shape: its candidates, the configs tried, the regret, and that of as many random ones."""
    knobs = [name for name in table if name.isupper() or name.startswith("num_")]
    listed = table.drop_duplicates("instance").set_index("instance")[knobs].to_dict("index")
    catalog = Catalog("replayed", "replayed", tuple(Instance(*entry) for entry in listed.items()))
    configs, times = (
        table.instance.astype(str).map(catalog.index).to_numpy(),
        table.time_us.fillna(np.inf).to_numpy(),
    )
    learner = Learner(catalog, DeviceInfo(table.device[0], table.arch[0], int(table.cu_count[0])))
    groups, random = list(table.groupby(fields).indices.items()), np.random.default_rng(seed)
    results, compiled = [], set()
    for values, rows in (groups[i] for i in random.permutation(len(groups))[:shapes]):
        problem = parse_problem({"op": "replayed", **dict(zip(fields, map(int, values), strict=True))})
        row_of, timed = dict(zip(configs[rows].tolist(), rows, strict=True)), {}
        search = learner.search(problem, configs[rows], blocks[rows])
        while batch := search.next(timed):
            timed |= {config: times[row_of[config]] for config in batch}
        learner.add(problem, {config: (time_us, blocks[row_of[config]]) for config, time_us in timed.items()})
        tried = {*timed, search.contrast(timed, compiled)} - {None}  # that one is only checked
        compiled |= tried
        picks = min(timed.values()), random.choice(times[rows], len(timed), replace=False).min()
        results.append([len(rows), len(tried), *(1 - times[rows].min() / pick for pick in picks)])
    return np.array(results), len(compiled)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shapes", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    args, missed = parser.parse_args(), False
    print("replays   grid  candidates  tried  last third  regret  random  compiled  CPU ms a shape")
    for name in args.tables:
        file, fields, grid = TABLES[name]
        table = pd.read_parquet(args.folder / file)
        for known, blocks in ("yes", grid(table).to_numpy(float)), ("no", np.full(len(table), np.nan)):
            start = time.process_time()
            results, compiled = replay(table, fields.split(), blocks, args.shapes, args.seed)
            candidates, tried, regret, random = results.mean(axis=0)
            late, cpu_ms = (
                results[len(results) * 2 // 3 :, 1].mean(),
                (time.process_time() - start) * 1000 / len(results),
            )
            print(
                f"{name:9} {known:4} {candidates:11.0f} {tried:6.1f} {late:11.1f} {regret:7.4f} {random:7.3f} "
                f"{compiled:9} {cpu_ms:15.0f}",
                flush=True,
            )
            missed |= tried > MOST_CONFIGS or regret > MOST_REGRET
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
