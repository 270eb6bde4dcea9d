"""How the time and memory to open a store for training grow, up to 10 million rows in 5,000 parts.

    python benchmarks/store.py [--rows N] [--parts N]

The rows are made up: only their number and their shape matter here. The peer is pyarrow's own reader on the
same files and columns, which stops at the table. Each reading is a process of its own, and times are CPU time.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from kernelrank.core.records.catalog import Catalog, Instance
from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.records.revision import Conditions, Revision
from kernelrank.core.store.store import Store
from kernelrank.ops.parse import parse_problem
from kernelrank.training.data.loading import COLUMNS, load_dataset

INSTANCES = 400
SHARES = (0.25, 0.5, 1.0)
MOST_GROWTH = 1.5  # of the cost of a row, from the smallest store to the largest: a quadratic step gives 4

STEPS = {
    "pyarrow": lambda store, revision: pq.read_table(store.folder(revision), columns=list(COLUMNS)),
    "read": lambda store, revision: store.read(revision, COLUMNS),
    "dataset": lambda store, revision: load_dataset(store, [revision]),
    "compact": lambda store, revision: store.compact(revision),
}


def part(number: int, problems: int, labels: pa.Array) -> pa.Table:
    shapes = (
        {"op": "gemm", "dtype": "bf16", "m": 1 + number, "n": 64 + i, "k": 512} for i in range(problems)
    )
    keys, count = pa.array([parse_problem(shape).key for shape in shapes]), problems * INSTANCES
    problem, instance = np.divmod(np.arange(count, dtype=np.int32), INSTANCES)
    shared = {"status": "ok", "samples": 3, "candidates": INSTANCES, "run": "benchmark", "cache": "warm"}
    shared |= {"host": f"node{number % 8}", "card": f"card{number % 38}", "measured_at": 1000 * number}
    return pa.table(
        {
            "problem": pa.DictionaryArray.from_arrays(problem, keys),
            "instance": pa.DictionaryArray.from_arrays(instance, labels),
            "time_us": np.random.default_rng(number).lognormal(4, 1, count),
            **{name: pa.repeat(value, count) for name, value in shared.items()},
        }
    )


def measure_here(step: str, store: Store) -> None:
    pa.array([0])  # pyarrow imports pandas on first use
    before_kib, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    STEPS[step](store, store.ids()[0])
    grown_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before_kib
    print(json.dumps([time.process_time() - started, grown_kib / 1024]))


def measure(step: str, store: Store) -> list[float]:
    return json.loads(
        subprocess.check_output([sys.executable, __file__, "--step", step, "--store", store.root])
    )


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--parts", type=int, default=5000)
    parser.add_argument("--step", choices=STEPS, help=argparse.SUPPRESS)
    parser.add_argument("--store", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.step:
        measure_here(args.step, Store(args.store))
        return 0

    instances = tuple(Instance(f"gemm_bf16_tile_{i:03}", {"tile": i}) for i in range(INSTANCES))
    revision = Revision(Catalog("benchmark", "gemm", instances), Conditions(DeviceInfo("none"), cache="warm"))
    labels, problems = pa.array(revision.catalog.labels), max(1, args.rows // args.parts // INSTANCES)
    shown, per_row, written = ("pyarrow", "read", "dataset"), [], 0

    def report(store: Store, files: int) -> list[float]:
        costs, rows = [measure(step, store) for step in shown], written * problems * INSTANCES
        print(f"{rows:>11,} {files:>6,}", *(f"{s:>8.1f} s {mib:>6,.0f} MiB" for s, mib in costs), flush=True)
        return [cost / rows for cost in costs[-1]]

    print(f"{'rows':>11} {'files':>6}", *(f"{step:>21}" for step in shown))
    with tempfile.TemporaryDirectory() as folder:
        store = Store(folder)
        store.add(revision)
        for share in SHARES:
            while written < share * args.parts:
                store.append(revision.id, part(written, problems, labels))
                written += 1
            per_row.append(report(store, written))
        seconds, mib = measure("compact", store)
        report(store, len([*store.folder(revision.id).glob("part-*")]))
    growth = np.divide(per_row[-1], per_row[0])
    print(f"compaction, before the last line, took {seconds:.1f} s and {mib:,.0f} MiB")
    print(
        f"with {1 / SHARES[0]:g} times the rows, a row costs {growth[0]:.2f} times the time, {growth[1]:.2f} the memory"
    )
    return int(growth.max() > MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
