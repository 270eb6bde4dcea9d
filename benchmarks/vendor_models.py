"""Models that rank PyTorch's call among the built-in kernels, for vendor.py, without timing those kernels again.

`time` times PyTorch's call on as many of the tables' problems as the seconds allow. cuDNN's search in the first
call on a shape takes up to 0.4 s, mostly on the host. So several processes search at once, and then take turns to time.
`fit` adds those rows to a table and trains. Use the table's kind of GPU.
With time to spare, `kernelrank collect --catalog conv_fwd+torch` and `train` do the same on any GPU.
"""

import argparse
import json
import multiprocessing
import random
import time
from collections import Counter
from dataclasses import replace
from itertools import compress, takewhile
from multiprocessing.synchronize import Barrier, Lock
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from real_layers import OPERATIONS, regime

import kernelrank as kr
from kernelrank.api import frames
from kernelrank.backends.joining import joint
from kernelrank.backends.python.cards import card_of
from kernelrank.backends.python.case import wait_for_gpu
from kernelrank.backends.python.transport import pack
from kernelrank.backends.vendor import torch_catalog
from kernelrank.cli.main import main as command
from kernelrank.collector.python_runner import PythonSetup
from kernelrank.collector.runner import Task
from kernelrank.core.records.problem import Problem
from kernelrank.core.records.revision import Conditions, Revision
from kernelrank.core.store.columns import with_columns
from kernelrank.core.store.rows import conform, to_table
from kernelrank.core.store.store import Store
from kernelrank.ops.parse import problem_from_key

# The built-in kernels are well ahead in these regimes, so a few rows are enough to show it.
_RARE = {"depthwise": 0.15, "grouped": 0.5, "odd channels": 0.15, "odd extents": 0.3}


def table(op: str, folder: Path) -> tuple[Revision, pa.Table]:
    store = Store(folder / op)
    if not store.ids():
        recorded = Path(__file__).parent / "data" / f"builtin_{op}_bf16_h100.parquet"
        command(["import", str(recorded), "--store", str(store.root)])
    revision = store.revision("latest")
    return revision, store.read(revision.id)


def _weight(problem: Problem) -> float:
    return 0.5 if problem.fields.get("trans") == "TT" else _RARE.get(regime(problem), 1)


def _time_share(op: str, keys: list[str], seconds: float, barrier: Barrier, turn: Lock, path: Path) -> None:
    vendor, problems, searched = torch_catalog(op), map(problem_from_key, keys), []
    (label,) = vendor.configs
    try:
        card = card_of(vendor.inputs(json.loads(keys[0])))
        setup = PythonSetup(pack(vendor), Revision(vendor.describe(), Conditions(card.info)), [card])
        runner, deadline = setup.open(card), time.monotonic() + seconds
        for problem in problems:
            if time.monotonic() > deadline:
                break
            arguments = vendor.inputs(problem.to_json())
            vendor.bind(label, problem)(*arguments)
            vendor.bind_reference(problem)(*arguments)
            wait_for_gpu()
            searched.append(problem)
    finally:
        barrier.wait()
    with turn:
        rows, deadline = [], time.monotonic() + seconds / 4
        for problem in takewhile(lambda _: time.monotonic() < deadline, searched):
            rows += runner.measure(Task(problem, (label,)), lambda label: None)
    pq.write_table(to_table(rows), path)
    statuses = Counter(str(row.status) for row in rows)
    print(f"{op} on {card.info}: {len(searched)} searched, {dict(statuses)}")


def time_vendor(ops: list[str], folder: Path, seconds: float, processes: int) -> None:
    shares = {}
    for op in ops:
        draw, keys = random.Random(0), sorted(table(op, folder)[1]["problem"].unique().to_pylist())
        problems = [*map(problem_from_key, keys)]
        problems = [*compress(problems, torch_catalog(op).describe().serves(problems)[:, 0])]
        problems.sort(key=lambda problem: draw.expovariate(_weight(problem)))
        count = min(processes, 2) if op == "gemm" else processes  # cuBLAS does not search
        shares |= {(op, i): [problem.key for problem in problems[i::count]] for i in range(count)}
    context = multiprocessing.get_context("spawn")
    barrier, turn = context.Barrier(len(shares), timeout=seconds + 60), context.Lock()
    workers = [
        context.Process(
            target=_time_share, args=(op, keys, seconds, barrier, turn, folder / f"{op}.{i}.parquet")
        )
        for (op, i), keys in shares.items()
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()


def fit(op: str, folder: Path, recipe: str, more: Path | None) -> None:
    (revision, rows), member = table(op, folder), torch_catalog(op)
    vendor = pa.concat_tables(map(pq.read_table, sorted(folder.glob(f"{op}.*.parquet"))))
    whole = joint([op, member], [revision.catalog, member.describe()]).catalog
    # Without digests, the dispatcher follows the model even where a kernel has been rebuilt since the table.
    instances = tuple(replace(i, digest="") for i in whole.instances)
    catalog = replace(revision.catalog, instances=instances)
    parts = [rows, vendor]
    if more:
        store = Store(more)
        parts.append(store.read(store.revision("latest").id))
    rows = pa.concat_tables(map(conform, parts)).unify_dictionaries().combine_chunks()
    keys = rows["problem"].combine_chunks()
    counts = catalog.serves([*map(problem_from_key, keys.dictionary.to_pylist())]).sum(1)
    rows = with_columns(rows, candidates=counts[keys.indices.to_numpy()], cache=["warm"] * len(rows))
    kr.fit(frames.from_rows(replace(revision, catalog=catalog), rows), recipe=recipe).save(
        folder / f"{op}.{recipe}.krm"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=("time", "fit"))
    parser.add_argument("ops", nargs="+", choices=OPERATIONS)
    parser.add_argument("--folder", type=Path, required=True, help="for the rows, and for OP.RECIPE.krm")
    parser.add_argument("--seconds", type=float, default=300, help="for the search")
    parser.add_argument("--processes", type=int, default=4, help="for each operation")
    parser.add_argument("--recipe", default="default")
    parser.add_argument("--more", type=Path, help="a store with further problems, from `collect` on OP+torch")
    args = parser.parse_args()
    if args.step == "time":
        time_vendor(args.ops, args.folder, args.seconds, args.processes)
    else:
        for op in args.ops:
            fit(op, args.folder, args.recipe, args.more)


if __name__ == "__main__":
    main()
