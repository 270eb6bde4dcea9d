"""One round of `maintain` on the H100 table: a model of small batches meets traffic of large ones.

    python benchmarks/maintain.py [--recipe quick] [--budget 33%]

The first model learns every problem of batch 8 or less. Two thirds of those of batch 64 or more are then served, with
Zipf counts. Regret is by the whole table's times. The exit status is 1 if the target is missed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from kernelrank.core.store.store import Store
from kernelrank.core.terminal import table
from kernelrank.models import load
from kernelrank.training.data import splits
from kernelrank.training.data.loading import load_dataset

TABLE = Path(__file__).resolve().parent / "data/triton_conv_dgrad_bf16_h100.parquet"
TARGET = 0.02


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", default="default")
    parser.add_argument("--budget", default="33%")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def run(*words: object, store: str = "store") -> dict:
            command = [sys.executable, "-m", "kernelrank.cli", *map(str, words), "--json", "--store", store]
            return json.loads(subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True).stdout)

        run("import", TABLE, store="whole")
        data = load_dataset(Store(folder / "whole"), ["latest"])
        pd.read_parquet(TABLE).query("n <= 8").to_parquet(folder / "small.parquet")
        run("import", "small.parquet")
        recipe = ("--recipe", args.recipe, "--no-mlflow")
        before = load(folder / run("train", "--revision", "latest", *recipe)["model"])
        (promoted,) = run("promote", before.id, "--no-mlflow")["files"]

        small, large = data.variable("n") <= 8, data.variable("n") >= 64
        served = large & (splits.draws(data.problems, "served") < 2 / 3)
        counts = np.zeros(len(data), int)
        counts[served] = 100_000 // (1 + np.random.default_rng(0).permutation(served.sum()))
        lines = (json.dumps(p.listed(int(n))) + "\n" for p, n in zip(data.problems, counts, strict=True) if n)
        (folder / "served.jsonl").write_text("".join(lines))
        command = (
            "maintain",
            "--served",
            "served.jsonl",
            "--replay",
            TABLE,
            "--budget",
            args.budget,
            "--once",
        )
        done, again = run(*command, *recipe), run(*command, *recipe)
        after = load(folder / promoted)

    groups = {
        "served, by their time": counts * data.best_us,
        "served": served,
        "large and not served": large & ~served,
        "small and held out": small & ~data.seen_by(before),
    }
    regrets = [data.regret(data.scores(model)) for model in (before, after)]
    means = {name: [np.average(regret, weights=w) for regret in regrets] for name, w in groups.items()}
    rows = [
        [name, f"{np.count_nonzero(groups[name]):,}", *(f"{x:.4f}" for x in pair)]
        for name, pair in means.items()
    ]
    print(table([["mean regret", "problems", "before", "after"], *rows]))
    print(f"the round timed {done['timed']:,} pairs, and a second check timed {again['timed']:,}")
    old, new = means["served"]
    met = new <= min(TARGET, old / 2)
    print(
        f"the target on the served problems, half the regret and at most {TARGET}, is {'met' if met else 'MISSED'}"
    )
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
