"""The default recipe from 20 problems to 200,000, beside uhd_gen's: regret, CPU time and peak memory.

    python benchmarks/scaling.py [--problems N...] [--jobs N]

Sizes that the H100 table can supply are samples of it, tested on the fifth that `train` holds out. No real dense table
is larger, so above that the times come from a formula with noise. They show cost, and describe no GPU.
The baseline is left out there, since it takes many times as long.
"""

import argparse
import os
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np

from kernelrank.core.records.catalog import Catalog, Instance
from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.store.rows import conform
from kernelrank.core.terminal import table
from kernelrank.formats.timings.read import read_timings
from kernelrank.ops.parse import parse_problem
from kernelrank.training.data import splits
from kernelrank.training.data.dataset import Dataset
from kernelrank.training.data.loading import from_rows

TABLE = Path(__file__).parent / "data/triton_conv_dgrad_bf16_h100.parquet"
MOST_REAL, TEST_PROBLEMS = 3800, 2000
TILES = np.array(list(product((16, 32, 64, 128, 256), (16, 32, 64, 128, 256), (32, 64))))


def real(count: int) -> tuple[Dataset, Dataset]:
    (imported,) = read_timings(TABLE)
    data = from_rows([(imported.revision, conform(imported.rows))])
    held = splits.holdout(data, splits.HOLDOUT)
    return data.cases(splits.sample(data, count, "scaling", ~held)), data.cases(held & data.testable)


def made_up(count: int) -> tuple[Dataset, Dataset]:
    random, total = np.random.default_rng(0), count + TEST_PROBLEMS
    sides = np.unique(8 * np.rint(2 ** random.uniform(1, 10, (2 * total, 3))).astype(int), axis=0)
    sides = random.permutation(sides)[:total]
    problems = [
        parse_problem({"op": "gemm", "dtype": "fp16", "m": m, "n": n, "k": k}) for m, n, k in sides.tolist()
    ]
    knobs = [dict(zip(("tile_m", "tile_n", "tile_k"), tile, strict=True)) for tile in TILES.tolist()]
    catalog = Catalog("made-up", "gemm", tuple(Instance(f"t{i:02}", k) for i, k in enumerate(knobs)))
    case, instance = np.divmod(np.arange(total * len(TILES)), len(TILES))
    (along_m, along_n, steps), (tm, tn, tk) = np.ceil(sides[case] / TILES[instance]).T, TILES[instance].T
    time_us = 3 + np.ceil(along_m * along_n / 128) * steps * (0.02 + tk * (tm * tn / 2e6 + (tm + tn) / 4e4))
    time_us *= np.exp(random.normal(0, 0.01, len(case)))
    cases = tuple(problems), np.zeros(total, np.intp), np.ones(total, bool)
    rows = case, instance, time_us, time_us, np.full((len(case), 2), np.nan)
    data = Dataset(catalog, (DeviceInfo("Formula", "gfx950", 128),), *cases, *rows)
    return data.take(np.arange(count)), data.take(np.arange(count, total))


def point(count: int, ours: bool) -> list[str]:
    from kernelrank.training.ranker.baseline import fit_baseline, shortcut
    from kernelrank.training.train import Settings, fit_model

    train, test = (real if count <= MOST_REAL else made_up)(count)
    started = time.process_time()
    model = fit_model(train, 0, Settings()) if ours else fit_baseline(train, rounds=shortcut(train))
    cpu_s, peak_gb = time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return [f"{test.regret(test.scores(model)).mean():.4f}", f"{cpu_s:.0f}", f"{peak_gb:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--problems", type=int, nargs="+", default=[200_000, 1000, 100, 20], metavar="N")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="fits at once")
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    rows = [["problems", "times", "ours", "CPU s", "GB", "uhd_gen's", "CPU s", "GB"]]
    with ProcessPoolExecutor(args.jobs, max_tasks_per_child=1) as pool:  # so that each peak is its own
        ours = {count: pool.submit(point, count, True) for count in args.problems}
        theirs = {count: pool.submit(point, count, False) for count in args.problems if count <= MOST_REAL}
        for count in sorted(ours):
            source, baseline = ("H100", theirs[count].result()) if count in theirs else ("formula", [""] * 3)
            rows.append([f"{count:,}", source, *ours[count].result(), *baseline])
    print(table(rows))


if __name__ == "__main__":
    main()
