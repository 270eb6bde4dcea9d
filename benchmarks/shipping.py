"""Ship a model of the H100 table into descriptors for its 256 instances, and rank from the files alone.

    python benchmarks/shipping.py [--limits TERMS:TREES...] [--problems N] [--keep DIR]

Regret is on every held-out problem. The tests' reader, which shares no code with kernelrank, ranks some of them.
Each model takes about three minutes of one core. The exit status is 1 if an order differs from
`sort`'s or the default model is over its limit of terms, trees or mean regret.
"""

import argparse
import json
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from kernelrank.core.store.store import Store
from kernelrank.formats.timings.read import read_timings
from kernelrank.hipdnn.graphs.graph import problem_to_graph
from kernelrank.models import load
from kernelrank.training.data.loading import load_dataset

ROOT = Path(__file__).resolve().parents[1]
TABLE = ROOT / "benchmarks/data/triton_conv_dgrad_bf16_h100.parquet"
LIMITS = {"feature_terms": 4000, "trees": 500, "regret": 0.008}
# hipDNN would bind all of these, though the table states only the first.
H100 = {"cu_count": 132, "warp_size": 32, "lds_size": 49152, "memory_bus_width": 5120}

sys.path.append(str(ROOT / "tests"))
from helpers.hipdnn_reader import Reader  # noqa: E402


def kernelrank(folder, *args):
    command = [sys.executable, "-m", "kernelrank.cli", *map(str, args), "--store", folder / "store", "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def differing_orders(model, tree, data):
    """On how many problems the reader's order is not `sort`'s."""
    reader, differing = Reader(tree), 0
    for case, problem in enumerate(data.problems):
        labels = [data.catalog.labels[instance] for instance in data.instance[data.case == case]]
        order = reader.rank(problem_to_graph(problem), set(labels), H100)
        differing += order != [entry.instance for entry in model.sort(problem, labels)]
    return differing


def measure(folder, limits, most_problems, table=TABLE):
    """Train, ship and rank. `limits` is TERMS:TREES or empty. What `folder` already holds is used again."""
    source, model_file, tree = (folder / name for name in ("source", f"model{limits}.krm", f"tree{limits}"))
    if not source.exists():
        (imported,) = read_timings(table)
        runpy.run_path(ROOT / "examples/hipdnn/describe.py")["describe"](imported.revision.catalog, source)
    revision = kernelrank(folder, "import", table, "--descriptors", source)["revision"]
    if not model_file.exists():
        limit = ["--max-terms", limits.split(":")[0], "--max-trees", limits.split(":")[1]] if limits else []
        kernelrank(folder, "train", "--revision", revision, "--out", model_file, "--no-mlflow", *limit)
    shutil.copytree(source, tree, dirs_exist_ok=True)
    compact = kernelrank(folder, "ship", model_file, "--descriptors", tree, "--compact", "--dry-run")
    shipped = kernelrank(folder, "ship", model_file, "--descriptors", tree)
    model, data = load(model_file), load_dataset(Store(folder / "store"), [revision])
    held_out = data.testable & ~data.among(model.trained_on)
    read, regret = data.cases(held_out & (held_out.cumsum() <= most_problems)), shipped["evidence"]["regret"]
    return shipped | {
        "compact_bytes": compact["bytes"],
        "problems": len(read),
        "differing": differing_orders(model, tree, read),
        "regret": regret["mean"],
        "p95": regret["p95"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--limits", nargs="+", default=[], metavar="TERMS:TREES", help="also train to these")
    parser.add_argument("--problems", type=int, default=100, help="for the reader to rank; default: 100")
    parser.add_argument("--keep", type=Path, help="keep the store, models and trees here, and reuse them")
    args, missed = parser.parse_args(), False
    print(
        "| Limits | Terms | Trees | Bytes | Compact | Problems | Orders unlike `sort`'s | Mean regret | p95 |\n"
        + "|---" * 9
        + "|"
    )
    with tempfile.TemporaryDirectory() as scratch:
        for limits in ["", *args.limits]:
            result = measure(args.keep or Path(scratch), limits, args.problems)
            size = "{feature_terms:,} | {trees:,} | {bytes:,} | {compact_bytes:,}"
            row = size + " | {problems:,} | {differing} | {regret:.4f} | {p95:.3f}"
            print(f"| {limits or 'default'} | {row.format(**result)} |", flush=True)
            missed |= bool(result["differing"]) or (
                not limits and any(result[k] > most for k, most in LIMITS.items())
            )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
