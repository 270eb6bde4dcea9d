"""Regret on the attention and MoE tables, as they are and with the operation, fields and knobs renamed.

    python benchmarks/launch.py [--tables prefill decode moe] [--names kept hidden] [--problems 50 0] [--seeds 3]

Under their own names the tables have a built-in declaration. With the names hidden, the launch must be found from the
times. Each model is trained as `kernelrank train` does with no flags, on so many problems, where 0 is all but the
fifth that `train` holds out. It is tested on what `sort` answers for the other problems, without candidates.
All of it takes about ten minutes of one core. The exit status is 1 if a target is missed.
"""

import argparse
import logging
import sys
import time
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np

from kernelrank.core.files import digest
from kernelrank.core.store.rows import conform
from kernelrank.core.terminal import table
from kernelrank.formats.timings.read import read_timings
from kernelrank.ops.parse import parse_problem
from kernelrank.training.data import splits
from kernelrank.training.data.dataset import Dataset
from kernelrank.training.data.loading import from_rows
from kernelrank.training.evaluation.evaluation import compare
from kernelrank.training.train import Settings, fit_model

DATA = Path(__file__).parent / "data"
# Each table, and the most mean regret that it may have from so many problems.
TABLES = {
    "prefill": ("triton_attention_prefill_bf16_h100", {0: 0.006, 50: 0.025}),
    "decode": ("triton_attention_decode_bf16_h100", {0: 0.008, 50: 0.025}),
    "moe": ("triton_moe_gemm_fp8_h200", {0: 0.016, 50: 0.034}),
}


def hidden(data: Dataset) -> Dataset:
    """The same table of an unknown operation, with fields f0, f1, ... and knobs p0, p1, ... in a scrambled order."""
    knobs = {name: f"p{i}" for i, name in enumerate(sorted(data.catalog.knob_names, key=digest))}
    fields = {name: f"f{i}" for i, name in enumerate(sorted({*data.problems[0].fields} - {"op"}, key=digest))}
    problems = [
        {"op": "unknown"} | {new: p.fields[old] for old, new in fields.items()} for p in data.problems
    ]
    instances = [replace(i, knobs={knobs[k]: v for k, v in i.knobs.items()}) for i in data.catalog.instances]
    catalog = replace(data.catalog, op="unknown", instances=tuple(instances), roles={}, operation=None)
    return replace(data, catalog=catalog, problems=tuple(map(parse_problem, problems)))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tables", nargs="+", choices=list(TABLES), default=list(TABLES))
    parser.add_argument("--names", nargs="+", choices=["kept", "hidden"], default=["kept", "hidden"])
    parser.add_argument("--problems", type=int, nargs="+", default=[50, 0], metavar="N")
    parser.add_argument("--seeds", type=int, default=3, help="draws of a number of problems other than 0")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    rows, missed = [["table", "names", "problems", "mean regret", "each seed", "CPU s a fit"]], []
    for name in args.tables:
        (imported,) = read_timings(DATA / f"{TABLES[name][0]}.parquet")
        whole = from_rows([(imported.revision, conform(imported.rows))])
        usable = ~splits.holdout(whole, splits.HOLDOUT)
        for names, count in product(args.names, args.problems):
            data, regrets, cpu_s = whole if names == "kept" else hidden(whole), [], []
            for seed in range(args.seeds if count else 1):
                chosen = splits.sample(whole, count, f"draw {seed}", usable) if count else usable
                started = time.process_time()
                model = fit_model(data.cases(chosen), 0, Settings(seed=seed))
                cpu_s.append(time.process_time() - started)
                regrets.append(compare(model, data).regret().mean())
                print(model.training["launch"]["blocks"]["expression"][-100:], file=sys.stderr)
            mean, each = np.mean(regrets), " ".join(f"{regret:.4f}" for regret in regrets)
            rows.append([name, names, f"{chosen.sum():,}", f"{mean:.4f}", each, f"{np.mean(cpu_s):.0f}"])
            print("  ".join(rows[-1]), file=sys.stderr)
            if mean > (most := TABLES[name][1].get(count, 1)):
                missed.append(f"MISSED {name}, names {names}: {mean:.4f} is above {most}")
    print(table(rows), *missed, sep="\n")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
