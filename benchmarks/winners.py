"""Regret of a model that saw only each problem's winner, beside the nearest tuned shape's.

    python benchmarks/winners.py [--data DIR] [--only TEXT] [--problems N] [--timed N] [--rename] [--recipe R]

Three tenths of each dense table are held out and keep all their times, which gives the true regret. Of the other
problems only the winner's name and knobs are kept. `--timed N` keeps N of them in full, and then also fits on
those alone. The exit status is 1 if the nearest tuned shape does better.
"""

import argparse
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from kernelrank.core.files import canonical_json
from kernelrank.core.records.measurement import Status
from kernelrank.core.records.revision import Revision
from kernelrank.core.store.rows import conform
from kernelrank.core.terminal import table
from kernelrank.formats.timings.read import read_timings
from kernelrank.models.model import Model
from kernelrank.ops.parse import problem_from_key
from kernelrank.training.data import splits
from kernelrank.training.data.dataset import Dataset, Mask
from kernelrank.training.data.loading import from_rows
from kernelrank.training.evaluation import metrics
from kernelrank.training.evaluation.nearest_shape import nearest_shape
from kernelrank.training.train import Settings, fit_model

ROOT = Path(__file__).resolve().parents[1]
TABLES = (
    "triton_attention_prefill_bf16_h100",
    "triton_attention_decode_bf16_h100",
    "triton_moe_gemm_fp8_h200",
)


def renamed(revision: Revision, rows: pa.Table) -> tuple[Revision, pa.Table]:
    """With names that say nothing, so that no built-in operation or role applies."""
    knobs = {name: f"p{i}" for i, name in enumerate(revision.catalog.knob_names)}
    instances = tuple(
        replace(i, knobs={knobs[n]: v for n, v in i.knobs.items()}) for i in revision.catalog.instances
    )
    keys = rows["problem"].combine_chunks()
    fields = (problem_from_key(key).fields for key in keys.dictionary.to_pylist())
    new = [
        canonical_json({f"f{i}": f[n] for i, n in enumerate(sorted(f)) if n != "op"} | {"op": "x"})
        for f in fields
    ]
    catalog = replace(revision.catalog, op="x", instances=instances, operation=None)
    column = pa.DictionaryArray.from_arrays(keys.indices, pa.array(new))
    return replace(revision, catalog=catalog), rows.set_column(1, "problem", column)


def source(revision: Revision, data: Dataset, keep: Mask, status: Status) -> tuple[Revision, pa.Table]:
    """What an import of only these rows would store."""
    labels = [data.catalog.labels[i] for i in data.instance[keep]]
    columns = {"problem": [data.problems[case].key for case in data.case[keep]], "instance": labels}
    columns |= {"status": [status.value] * len(labels)} | (
        {"time_us": data.time_us[keep]} if status == "ok" else {}
    )
    return replace(revision, catalog=revision.catalog.subset(set(labels))), conform(pa.table(columns))


def regrets(model: Model, test: Dataset) -> list[str]:
    """Of `sort` with the timed instances as candidates, and without. A pick that has no row costs 1."""
    found = []
    for case, problem in enumerate(test.problems):
        rows = range(test.starts[case], test.starts[case] + test.sizes[case])
        speed = {test.catalog.labels[test.instance[row]]: test.speed[row] for row in rows}
        rankings = (model.sort(problem, candidates, 1) for candidates in (list(speed), None))
        found.append([1 - speed.get(ranking[0].instance, 0) if ranking else 1 for ranking in rankings])
    return [f"{mean:.4f}" for mean in np.mean(found, axis=0)]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, default=ROOT.parent / "shared" / "data" / "timings")
    parser.add_argument("--only", default="", help="a part of a table's name")
    parser.add_argument("--problems", type=int, default=10**9, help="how many training problems to keep")
    parser.add_argument("--timed", type=int, default=0)
    parser.add_argument("--rename", action="store_true")
    parser.add_argument("--recipe", default="default")
    args = parser.parse_args()
    lines = [["table", "winners", "timed", "with candidates", "without", "nearest shape", "CPU s"]]
    missed = False
    for name in (name for name in TABLES if args.only in name):
        paths = [folder / f"{name}.parquet" for folder in (ROOT / "benchmarks" / "data", args.data)]
        (imported,) = read_timings(next((path for path in paths if path.exists()), paths[-1]))
        revision, rows = imported.revision, conform(imported.rows)
        revision, rows = renamed(revision, rows) if args.rename else (revision, rows)
        data = from_rows([(revision, rows)])
        held = splits.holdout(data, 0.3)
        test, train = data.cases(held), data.cases(splits.sample(data, args.problems, "kept", ~held) & ~held)
        full = splits.sample(train, args.timed, "timed")[train.case]
        won = source(revision, train, (train.true_places == 0) & ~full, Status.WINNER)
        timed = [source(revision, train, full, Status.OK)] if args.timed else []
        nearest = test.regret(nearest_shape([train], test, metrics.fixed_order(train))).mean()
        for sources in [[*timed, won], timed][: 1 + len(timed)]:
            learning, start = from_rows(sources, winners=True), time.process_time()
            model = fit_model(learning, 0, Settings(recipe=args.recipe))
            seconds, ours = time.process_time() - start, regrets(model, test)
            counts = len(learning.winners or ()), len(learning)
            lines.append([name, *map("{:,}".format, counts), *ours, f"{nearest:.4f}", f"{seconds:.0f}"])
            missed |= bool(learning.winners) and float(ours[0]) >= nearest
    print(table(lines))
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
