"""Regret of kernelrank's ranker beside uhd_gen's recipe, 5-fold by problem, on every dense timing table.

    python benchmarks/ranker.py [--data DIR] [--only GLOB...] [--folds N] [--jobs N]

It reads benchmarks/data and, where it exists, ../shared/data/timings. All of it takes some hours of one
core. A fold's regrets are kept in the cache under a hash of the table and of the code that gave them, so a
second run repeats only what changed. The exit status is 1 if a target is missed.
"""

import argparse
import ast
import json
import os
import resource
import sys
import time
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import replace
from fnmatch import fnmatch
from importlib.metadata import version
from pathlib import Path

import numpy as np

from kernelrank.core.files import cache_dir, digest, write_json
from kernelrank.core.store.rows import conform
from kernelrank.core.terminal import table
from kernelrank.formats.timings.read import read_timings
from kernelrank.training.data import splits
from kernelrank.training.data.dataset import Dataset
from kernelrank.training.data.loading import from_rows
from kernelrank.training.evaluation import metrics

ROOT = Path(__file__).resolve().parents[1]
FOLDS = 5
H100 = "triton_conv_dgrad_bf16_h100"
RENAMED = "_renamed"

# The most mean regret that each may have: a number, or a share of the baseline's.
LIMITS = {H100: 0.008, H100 + RENAMED: 0.012}
SHARES = {"ck_conv_fwd_bf16_gfx950": 0.5}
BUILTIN_SHARE, BUILTIN_FLOOR = 1 / 3, 0.01  # a built-in catalog's table must meet either

# With fewer instances a problem, a table compares solvers and not the tunings of one kernel.
DENSE = 10

SOURCES = {
    "baseline": ["training/ranker/baseline.py"],
    "ours": ["features/*.py", "training/ranker/*.py", "training/rules/*.py", "training/data/preparation.py"],
}


def renamed(data: Dataset) -> Dataset:
    """The same table with knobs called p0, p1, ... in a scrambled order."""
    names = {knob: f"p{i}" for i, knob in enumerate(sorted(data.catalog.knob_names, key=digest))}
    instances = [replace(i, knobs={names[k]: v for k, v in i.knobs.items()}) for i in data.catalog.instances]
    return replace(data, catalog=replace(data.catalog, instances=tuple(instances), roles={}))


def run_fold(data: Dataset, fold: int, recipe: str, key: str) -> dict:
    code = [
        ast.dump(ast.parse(path.read_text()))
        for pattern in SOURCES[recipe]
        for path in sorted(ROOT.glob(pattern))
    ]
    kept = cache_dir() / "ranker-benchmark" / f"{digest([key, fold, code, version('lightgbm')])}.json"
    if kept.exists():
        return json.loads(kept.read_text())
    from kernelrank.training.ranker.baseline import fit_baseline, shortcut
    from kernelrank.training.train import Settings, fit_model

    held = list(splits.folds(data, FOLDS))[fold]
    train, test, started = data.cases(~held), data.cases(held & data.testable), time.process_time()
    model = (
        fit_model(train, 0, Settings()) if recipe == "ours" else fit_baseline(train, rounds=shortcut(train))
    )
    result = {
        "cpu_s": time.process_time() - started,
        "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
        "rounds": model.training.get("rounds"),
        "regret": test.regret(test.scores(model)).tolist(),
        "fixed": test.regret(metrics.fixed_order(train)[test.instance]).tolist(),
    }
    write_json(kept, result)
    return result


def joined(folds: list[dict], name: str = "regret") -> np.ndarray:
    return np.concatenate([fold[name] for fold in folds])


def misses(name: str, ours: np.ndarray, baseline: np.ndarray) -> list[str]:
    found = []
    if ours.mean() > LIMITS.get(name, 1):
        found.append(f"{name}: {ours.mean():.4f} is above {LIMITS[name]}")
    if name in SHARES and ours.mean() > SHARES[name] * baseline.mean():
        found.append(f"{name}: {ours.mean() / baseline.mean():.2f} of the baseline is above {SHARES[name]}")
    if name.startswith("builtin_") and ours.mean() > (
        most := max(BUILTIN_SHARE * baseline.mean(), BUILTIN_FLOOR)
    ):
        found.append(f"{name}: {ours.mean():.4f} is above {most:.4f}")
    if metrics.interval(ours - baseline)[0] > 0:
        found.append(f"{name}: worse than the baseline beyond the interval")
    return found


def describe(name: str, ours: list[dict], baseline: list[dict]) -> list[str]:
    mine, theirs = metrics.summary(joined(ours)), metrics.summary(joined(baseline))
    return [
        name,
        f"{len(joined(ours)):,}",
        *(f"{s['mean']:.4f} ({s['interval'][0]:.4f} to {s['interval'][1]:.4f})" for s in (mine, theirs)),
        f"{mine['mean'] / theirs['mean']:.2f}",
        f"{mine['p95']:.3f} / {theirs['p95']:.3f}",
        f"{joined(ours, 'fixed').mean():.4f}",
        f"{np.mean([fold['cpu_s'] for fold in ours]):.0f} / {np.mean([fold['cpu_s'] for fold in baseline]):.0f}",
        f"{max(fold['peak_gb'] for fold in ours):.1f}",
    ]


def selected(name: str, only: list[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in only)


def tables(folders: list[Path], only: list[str]):
    """Each dense table's name, dataset and content hash, the largest first."""
    found = {path.stem: path for folder in folders for path in folder.glob("*.parquet")}
    for name, path in sorted(found.items(), key=lambda item: -item[1].stat().st_size):
        if not (selected(name, only) or (name == H100 and selected(name + RENAMED, only))):
            continue
        imported, *others = read_timings(path)
        data = from_rows([(imported.revision, conform(imported.rows))])
        if others or data.sizes.mean() < DENSE:
            print(f"{name}: not dense, left out", file=sys.stderr)
        else:
            yield name, data, digest(path.read_bytes())


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, default=ROOT.parent / "shared/data/timings", metavar="DIR")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="GLOB", help="tables, such as 'ck_*'")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="folds fitted at once")
    parser.add_argument(
        "--folds", type=int, choices=range(1, FOLDS + 1), default=FOLDS, help="run only so many of the 5"
    )
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    headings = "table|problems|ours (95% interval)|uhd_gen's recipe|ratio|p95|fixed order|CPU s a fit|GB"
    rows, missed = [headings.split("|")], []
    # A fresh process for each fold, so that its peak memory is its own.
    with ProcessPoolExecutor(args.jobs, max_tasks_per_child=1) as pool:

        def start(data: Dataset, recipe: str, key: str) -> list[Future]:
            return [pool.submit(run_fold, data, fold, recipe, key) for fold in range(args.folds)]

        runs = []
        for name, data, key in tables([args.data, ROOT / "benchmarks/data"], args.only):
            variants = {name: data, name + RENAMED: renamed(data)} if name == H100 else {name: data}
            wanted = {n: d for n, d in variants.items() if selected(n, args.only)}
            ours = {n: start(d, "ours", key + n) for n, d in wanted.items()}
            baseline = start(data, "baseline", key) if wanted else []  # which reads no knob's name
            runs += [(n, jobs, baseline) for n, jobs in ours.items()]
        for name, *jobs in runs:
            mine, theirs = ([job.result() for job in side] for side in jobs)
            rows.append(describe(name, mine, theirs))
            missed += misses(name, joined(mine), joined(theirs))
            print("  ".join(rows[-1]), file=sys.stderr)
    if len(rows) == 1:
        parser.error("no dense table was found")
    print(table(rows), *(f"MISSED {miss}" for miss in missed), sep="\n")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
