"""Config tables beside the usual ways to fill them, read back through the library's lookup.

    python benchmarks/config_tables.py --triton-moe TABLE --aiter PROFILE [--recipe quick] [--keep DIR]

`--triton-moe` is a table of `moe_gemm` timings with fp8 block scales. The tables are made from 70% of its problems
and measured on the rest, one product at a time. `--aiter` is AITER's profile_fmoe.csv. It is shipped whole, and
again without every second token count, which is then measured. `--keep` reuses stores and models between runs.
The exit status is 1 if a table does worse than the best of its peers.
"""

import argparse
import json
import logging
import re
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import kernelrank as kr
from kernelrank.api.importing import import_files
from kernelrank.core.store.store import Store
from kernelrank.formats.timings.record import Options
from kernelrank.tables import ship
from kernelrank.tables.format import Source
from kernelrank.tables.timings import Timings
from kernelrank.training.train import Settings, train

VLLM_KEYS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)
KNOBS = ["BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages"]
PROBLEM = ["experts", "topk", "n", "k", "tokens"]


def trained(frame: pd.DataFrame, folder: Path, recipe: str) -> Timings:
    store = Store(folder / "store")
    if not (folder / "model.krm").exists():
        folder.mkdir(parents=True, exist_ok=True)
        frame.to_csv(folder / "profile.csv", index=False)
        import_files(store, [folder / "profile.csv"], Options())
        train(store, ["latest"], 0, Settings(recipe))[0].save(folder / "model.krm")
    return Timings(kr.load(folder / "model.krm"), store)


def shipped(target: str, timings: Timings, most_keys: int | None = None, **stated: str) -> ship.Shipment:
    with tempfile.TemporaryDirectory() as out:
        return ship.prepare(target, Source(Path(out), stated=stated), timings, most_keys=most_keys)


def nearest(table: dict, size: int):
    return table[min(table, key=lambda key: abs(int(key) - size))]


def triton_moe(path: Path, folder: Path, recipe: str) -> list[str]:
    frame = pd.read_parquet(path)
    times = frame.pivot(index=PROBLEM, columns="instance", values="time_us")
    label = {tuple(row): name for name, row in frame.groupby("instance")[KNOBS].first().iterrows()}
    held = np.random.default_rng(0).random(len(times)) < 0.3
    timings = trained(frame[frame.set_index(PROBLEM).index.isin(times.index[~held])], folder, recipe)
    regret = 1 - times.rdiv(times.min(axis=1), axis=0)

    def predicted(product: tuple, tokens: int) -> pd.Series:
        problem = dict(zip(PROBLEM, (*product, tokens), strict=True), op="moe_gemm", dtype="fp8")
        return pd.Series({r.instance: product[2] * product[3] / r.score for r in timings.model.sort(problem)})

    results: dict[str, list[float]] = {}
    keys: dict[str, list[int]] = {}

    def measure(name: str, product: tuple, table: dict) -> None:
        rows = regret[held][regret[held].index.droplevel("tokens") == product]
        results.setdefault(name, []).extend(row[nearest(table, index[-1])] for index, row in rows.iterrows())
        keys.setdefault(name, []).append(len(table))

    runs = {"vllm-moe": None, "vllm-moe --max-keys 6": 6, "sglang-moe": None}
    for name, most_keys in runs.items():
        started = time.process_time()
        shipment = shipped(name.split()[0], timings, most_keys, block_shape="128x128")
        print(f"{name}: {len(shipment.texts)} files in {time.process_time() - started:.1f} CPU seconds")
        for layer in {layer for problem in timings.cases for layer in shipment.format.layers(problem)}:
            products = [tuple(series.fields[name] for name in PROBLEM[:-1]) for _, series in layer.stages]
            for product, ending in zip(products, (".json", "_down.json"), strict=True):
                file = layer.path.with_name(re.sub(r"\.json$", ending, layer.path.name))
                configs = json.loads(shipment.texts.get(file, shipment.texts[layer.path]))
                measure(
                    name, product, {m: label[tuple(c[knob] for knob in KNOBS)] for m, c in configs.items()}
                )
            if name != "vllm-moe":
                continue
            usual = {m: sum(predicted(product, m) for product in products).idxmin() for m in VLLM_KEYS}
            known = times[~held][times[~held].index.droplevel("tokens").isin(products)]
            winners = {index[-1]: row.idxmin() for index, row in known.sort_index(level="tokens").iterrows()}
            for product in products:
                measure("the model's pick at vLLM's 18 keys", product, usual)
                measure("a key for each timed winner", product, winners)
                sizes = [index[-1] for index in times.index[held] if index[:-1] == product] or [1]
                measure(
                    "sort on every call, no table",
                    product,
                    {m: predicted(product, m).idxmin() for m in sizes},
                )
    means = {name: float(np.mean(values)) for name, values in results.items()}
    for name, values in results.items():
        print(
            f"  {name:36} mean {means[name]:.4f}  p95 {np.quantile(values, 0.95):.4f}  "
            f"on {len(values)} products, {np.mean(keys[name]):.1f} keys a file"
        )
    peers = min(means["the model's pick at vLLM's 18 keys"], means["a key for each timed winner"])
    return [name for name in ("vllm-moe", "sglang-moe") if means[name] > peers]


def aiter(path: Path, folder: Path, recipe: str) -> list[str]:
    frame = pd.read_csv(path)
    wrong = frame["err"].str.rstrip("%").astype(float) > 5
    by = ["inter_dim", "token", "stage", "block_m", "kernelName"]
    raw = frame.groupby(by)["us"].median()
    times = raw.mask(wrong.groupby([frame[name] for name in by]).any(), np.inf)
    best = times.groupby(by[:4]).min().unstack("stage").sum(axis=1).groupby(by[:2]).min()

    def regret(shape: tuple, block_m: int, first: str, second: str) -> float:
        stages = (("stage1", first), ("stage2", second))
        return 1 - best[shape] / sum(times.get((*shape, s, block_m, name), np.inf) for s, name in stages)

    def rows(timings: Timings) -> dict[tuple, tuple]:
        (text,) = shipped("aiter-moe", timings).texts.values()
        (folder / "tuned_fmoe.csv").write_text(text)
        table = pd.read_csv(folder / "tuned_fmoe.csv").set_index(by[:2])
        return {shape: (r["block_m"], r["kernelName1"], r["kernelName2"]) for shape, r in table.iterrows()}

    def first_stage_first(shape: tuple, source: pd.Series) -> tuple:
        block_m, first = source[(*shape, "stage1")].idxmin()
        return block_m, first, source[(*shape, "stage2", block_m)].idxmin()

    def show(name: str, picks: dict[tuple, tuple]) -> float:
        values = [regret(shape, *pick) for shape, pick in picks.items()]
        print(f"  {name:44} mean {np.mean(values):.4f}  max {max(values):.4f}  on {len(values)} shapes")
        return float(np.mean(values))

    print("AITER's sweep, whole:")
    whole = rows(trained(frame, folder / "whole", recipe))
    ours = show("aiter-moe", whole)
    peer = show(
        "the best first stage, then its best second", {s: first_stage_first(s, times) for s in best.index}
    )
    show("the same, taking no notice of wrong results", {s: first_stage_first(s, raw) for s in best.index})
    tokens = sorted(frame["token"].unique())
    unseen = [shape for shape in best.index if shape[1] in tokens[1:-1:2]]
    print("Token counts that were left out:")
    half = rows(trained(frame[~frame["token"].isin(tokens[1:-1:2])], folder / "half", recipe))
    predicted = show("aiter-moe", {shape: half[shape] for shape in unseen})
    copies = [
        show(f"the row of {name} as many tokens", {(n, m): whole[n, int(m * factor)] for n, m in unseen})
        for name, factor in (("twice", 2), ("half", 0.5))
    ]
    return ["aiter-moe"] * (ours > peer) + ["aiter-moe, predicted"] * (predicted > min(copies))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--triton-moe", type=Path)
    parser.add_argument("--aiter", type=Path)
    parser.add_argument("--recipe", default="quick")
    parser.add_argument("--keep", type=Path)
    args, behind = parser.parse_args(), []
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        if args.aiter:
            behind += aiter(args.aiter, folder / "aiter", args.recipe)
        if args.triton_moe:
            behind += triton_moe(args.triton_moe, folder / "triton", args.recipe)
    if behind:
        print(f"behind a peer: {', '.join(behind)}")
    return int(bool(behind))


if __name__ == "__main__":
    sys.exit(main())
