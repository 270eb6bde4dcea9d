"""Pruning on the H100 table, measured from outside, and its speed on a huge catalog.

    python benchmarks/prune.py [--plot docs/img/prune.png] [--instances 10000] [--problems 5000]

`prune` runs five times, each on four fifths of the problems, and is measured on the fifth that it never saw, where
it may leave a problem uncovered. The huge catalog's times come from a formula, with noise: they show the speed
of the command, not the quality of a catalog. The exit status is 1 if a target is missed.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa

from kernelrank.core.records.catalog import Catalog, Instance
from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.records.revision import Conditions, Revision
from kernelrank.core.store.rows import conform
from kernelrank.core.store.store import Store
from kernelrank.formats.timings.read import read_timings
from kernelrank.ops.parse import parse_problem
from kernelrank.training.data import splits
from kernelrank.training.data.loading import from_rows
from kernelrank.training.pruning.files import write_plot
from kernelrank.training.pruning.selection import FOLDS, Requirements, figures, losses, prune
from kernelrank.training.pruning.speeds import from_dataset

ROOT = Path(__file__).resolve().parents[1]
TABLE = ROOT / "benchmarks/data/triton_conv_dgrad_bf16_h100.parquet"
MOST_KEPT, MOST_LOSS, MOST_SECONDS = 110, 0.003, 60


def words(loss: dict) -> str:
    shares = ", ".join(f"{name} {loss[name]:.3%}" for name in ("mean", "median", "p90", "worst"))
    return f"{shares}; {loss['uncovered']} of {loss['problems']:,} problems uncovered"


def quality(plot: Path) -> list[str]:
    (recorded,) = read_timings(TABLE)
    data = from_rows([(recorded.revision, conform(recorded.rows))])
    whole, sizes, lost = prune(from_dataset(data), Requirements()), [], []
    write_plot(plot, whole.curve, int(whole.kept.sum()), MOST_LOSS)
    print(
        f"all problems: keeps {whole.kept.sum()} of {len(whole.kept)}; its own folds: {words(figures(whole.held_out))}"
    )
    for held in splits.folds(data, FOLDS):
        kept = prune(from_dataset(data.cases(~held)), Requirements()).kept
        sizes.append(int(kept.sum()))
        lost.append(losses(from_dataset(data.cases(held)), kept))
    loss = figures(np.concatenate(lost))
    print(f"{FOLDS}-fold from outside: keeps {', '.join(map(str, sizes))}; {words(loss)}")
    checks = {
        f"more than {MOST_KEPT} are kept": max(*sizes, whole.kept.sum()) > MOST_KEPT,
        f"the mean loss is above {MOST_LOSS:.1%}": loss["mean"] > MOST_LOSS,
        "a problem is uncovered": loss["uncovered"],
    }
    return [miss for miss, happened in checks.items() if happened]


def fill(store: Store, instances: int, problems: int) -> None:
    """Every instance on every problem: tile quantisation, a quality for each instance, and 3% of noise."""
    random = np.random.default_rng(0)
    tiles, quality = 16 * random.integers(1, 17, (3, instances)), random.uniform(1, 1.5, instances)
    labels = [f"i{number:06}" for number in range(instances)]
    knobs = [dict(zip(("tile_m", "tile_n", "tile_k"), sides, strict=True)) for sides in tiles.T.tolist()]
    catalog = Catalog("formula", "gemm", tuple(map(Instance, labels, knobs)))
    store.add(revision := Revision(catalog, Conditions(DeviceInfo("formula"))))
    for start in range(0, problems, 100):
        sizes = np.rint(2 ** random.uniform(5, 13, (3, min(100, problems - start), 1))).astype(int)
        m, n, k = np.ceil(sizes / tiles[:, None])
        work = np.ceil(m * n / 256) * k * tiles[2] * (tiles[0] * tiles[1] / 4e6 + (tiles[0] + tiles[1]) / 4e4)
        times = (4 + work * quality) * random.lognormal(0, 0.03, work.shape)
        fields = (dict(zip("mnk", sides, strict=True)) for sides in sizes[:, :, 0].T.tolist())
        keys = [parse_problem({"op": "gemm", "dtype": "bf16", **each}).key for each in fields]
        problem, instance = np.divmod(np.arange(times.size, dtype=np.int32), np.int32(instances))
        columns = {
            "problem": (problem, keys),
            "instance": (instance, labels),
            "status": (0 * problem, ["ok"]),
        }
        rows = {name: pa.DictionaryArray.from_arrays(*parts) for name, parts in columns.items()}
        store.append(revision.id, pa.table(rows | {"time_us": times.ravel()}))


def speed(instances: int, problems: int) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        fill(Store(folder), instances, problems)
        command = [sys.executable, "-m", "kernelrank.cli", "prune", "--store", folder, "--json"]
        result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = used.ru_utime + used.ru_stime
    print(
        f"{instances:,} instances by {problems:,} problems, the whole command: {seconds:.0f} CPU s, "
        f"{used.ru_maxrss / 2**20:.1f} GB; keeps {result['kept']:,}"
    )
    return [f"it takes more than {MOST_SECONDS} s"] * (seconds > MOST_SECONDS)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--plot", type=Path, default=ROOT / "docs/img/prune.png", metavar="FILE")
    parser.add_argument("--instances", type=int, default=10_000)
    parser.add_argument("--problems", type=int, default=5000, help="0 leaves the huge catalog out")
    args = parser.parse_args()
    missed = quality(args.plot) + (speed(args.instances, args.problems) if args.problems else [])
    for miss in missed:
        print(f"MISSED {miss}")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
