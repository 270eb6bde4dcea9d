"""Regret from a share of the H100 table's device time: the rounds, beside random pairs and random problems.

    python benchmarks/budget.py [--shares 2 5 10 25] [--recipe quick] [--jobs N] [--plot docs/img/budget.png]

Each point replays the table into a fresh store, trains as `kernelrank train` does with no flags, and is tested
on the fifth of the problems that `train` holds out, by the whole table's times. The rounds pay for their own
test problems. The two baselines spend everything on problems to train on. All of it takes about half an hour of one
core, or a quarter of that with `--recipe quick`. Points are kept in the cache under a hash of the code.
The exit status is 1 if a target is missed.
"""

import argparse
import ast
import json
import logging
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from kernelrank.collector.collect import Collector
from kernelrank.collector.cost import launch_us
from kernelrank.collector.replay import Replay
from kernelrank.core.files import cache_dir, digest, write_json
from kernelrank.core.store.rows import conform
from kernelrank.core.store.store import Store
from kernelrank.core.terminal import table
from kernelrank.formats.timings.read import read_timings
from kernelrank.training.budget.amount import Budget
from kernelrank.training.budget.rounds import Rounds
from kernelrank.training.data import splits
from kernelrank.training.data.loading import from_rows
from kernelrank.training.evaluation import metrics
from kernelrank.training.train import Settings, train

ROOT = Path(__file__).resolve().parents[1]
TABLE = ROOT / "benchmarks/data/triton_conv_dgrad_bf16_h100.parquet"
TARGET_SHARE, TARGET_REGRET = 5, 0.008
COLOURS = {"rounds": "#0072b2", "random problems": "#e69f00", "random pairs": "#009e73"}


def collect(method: str, site: Replay, store: Store, share: float, seed: int) -> None:
    collector, random = Collector(site, store), np.random.default_rng(seed)
    if method == "rounds":
        Rounds(collector, site.problems, Budget(share), seed).run()
        return
    pool = [p for p in site.problems if splits.draw(p, "holdout") >= splits.HOLDOUT]
    pool = [pool[i] for i in random.permutation(len(pool))]
    site.limit_us = share * site.price(dict.fromkeys(site.problems))[1]
    request = dict.fromkeys(pool)
    if method == "random pairs":  # slightly too many, and the limit cuts off the last problems
        served, labels = site.serves(pool), np.array(site.revision.catalog.labels)
        drawn = served & (random.random(served.shape) < 1.03 * site.limit_us / site.price(request)[1])
        request = {problem: labels[row].tolist() for problem, row in zip(pool, drawn, strict=True)}
    collector(request)


def point(method: str, percent: float, seed: int, recipe: str, code: str) -> dict:
    kept = cache_dir() / "budget-benchmark" / f"{digest([method, percent, seed, recipe, code])}.json"
    if kept.exists():
        return json.loads(kept.read_text())
    logging.disable(logging.WARNING)  # `train` would warn that a baseline has no test problems
    (recorded,) = read_timings(TABLE)
    truth, site = from_rows([(recorded.revision, conform(recorded.rows))]), Replay(recorded)
    with tempfile.TemporaryDirectory() as folder:
        store, started = Store(folder), time.process_time()
        collect(method, site, store, percent / 100, seed)
        choosing_s, rows = time.process_time() - started, store.read(site.revision.id)
        model = train(store, [site.revision.id], settings=Settings(recipe))[0]
    test = truth.cases(splits.holdout(truth, splits.HOLDOUT) & truth.testable)
    assert not test.among(model.trained_on).any()
    result = {
        "method": method,
        "percent": percent,
        "spent": launch_us(rows).sum() / launch_us(conform(recorded.rows)).sum(),
        "rows": len(rows),
        "choosing_s": choosing_s,
        "problems": len(test),
        **metrics.summary(test.regret(test.scores(model))),
    }
    write_json(kept, result)
    return result


def plot(points: list[dict], recipe: str, path: Path) -> None:
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for method, colour in COLOURS.items():
        if own := [p for p in points if p["method"] == method]:
            shares, (low, high) = [p["percent"] for p in own], np.array([p["interval"] for p in own]).T
            axes.plot(shares, [p["mean"] for p in own], marker="o", color=colour, label=method)
            axes.fill_between(shares, low, high, color=colour, alpha=0.15, linewidth=0)
    if recipe == "default":
        axes.plot(TARGET_SHARE, TARGET_REGRET, "k_", markersize=16, label="target")
    shares = sorted({p["percent"] for p in points})
    axes.set(
        xscale="log",
        ylim=(0, None),
        xlabel="share of the table's device time",
        ylabel=f"mean regret ({recipe} recipe)",
    )
    axes.set_xticks(shares, [f"{share:g}%" for share in shares])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e8e8e8")
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)


def cells(p: dict) -> list[str]:
    regret = f"{p['mean']:.4f} ({p['interval'][0]:.4f} to {p['interval'][1]:.4f})"
    spent = [f"{p['percent']:g}%", f"{p['spent']:.2%}", f"{p['rows']:,}"]
    return [p["method"], *spent, regret, f"{p['p95']:.3f}", f"{p['choosing_s']:.0f}"]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--shares", type=float, nargs="+", default=[2, 5, 10, 25], metavar="PERCENT")
    parser.add_argument("--methods", nargs="+", choices=list(COLOURS), default=list(COLOURS))
    parser.add_argument("--recipe", choices=["default", "quick"], default="default", help="of `train`")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--jobs", type=int, default=len(os.sched_getaffinity(0)), help="points worked on at once"
    )
    parser.add_argument("--plot", type=Path, default=ROOT / "docs/img/budget.png", metavar="FILE")
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    sources = [
        path
        for folder in ("collector", "features", "training")
        for path in sorted((ROOT / folder).rglob("*.py"))
    ]
    code, points = digest([ast.dump(ast.parse(path.read_text())) for path in sources]), []
    with ProcessPoolExecutor(args.jobs) as pool:
        jobs = [
            pool.submit(point, m, float(s), args.seed, args.recipe, code)
            for m in args.methods
            for s in args.shares
        ]
        for job in jobs:
            points.append(job.result())
            print("  ".join(cells(points[-1])), file=sys.stderr)
    points.sort(key=lambda p: p["percent"])
    plot(points, args.recipe, args.plot)
    missed = [
        f"{p['method']} overspent at {p['percent']:g}%" for p in points if p["spent"] > p["percent"] / 100
    ]
    for ours in (p for p in points if p["method"] == "rounds"):
        if (args.recipe, ours["percent"]) == ("default", TARGET_SHARE) and ours["mean"] > TARGET_REGRET:
            missed.append(f"{ours['mean']:.4f} at {TARGET_SHARE}% is above {TARGET_REGRET}")
        better = (p for p in points if p["percent"] == ours["percent"] and p["mean"] < ours["mean"])
        missed += [f"{p['method']} do better at {p['percent']:g}%" for p in better]
    headings = ["method", "budget", "spent", "rows", "mean regret (95% interval)", "p95", "CPU s to choose"]
    print(table([headings, *map(cells, points)]), f"on {points[0]['problems']:,} unseen problems", sep="\n")
    print(*(f"MISSED {miss}" for miss in missed), sep="\n")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
