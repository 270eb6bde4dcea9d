"""Our whole `sort` beside the prediction alone of LightGBM, lleaves and tl2cgen, on one thread.

python benchmarks/scorer.py MODEL

MODEL is a model of the H100 table. Every call is on a new shape, and nothing is cached. Each of our calls follows
one of LightGBM's, so it finds the caches as real use leaves them. lleaves and tl2cgen are measured if they are
installed; they take minutes to compile a model, once, into kernelrank's cache. It exits with 1 if a target is missed.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import lightgbm
import numpy as np
import pyarrow.parquet as pq

from kernelrank.core.files import atomic_path, cache_dir
from kernelrank.core.records.trees import Ensemble
from kernelrank.models import load
from kernelrank.models.file import save
from kernelrank.models.model import Model
from kernelrank.ops.parse import parse_problem

TABLE = Path(__file__).parent / "data" / "triton_conv_dgrad_bf16_h100.parquet"
ROUND = 100  # shapes whose features are held at once
LIMITS = {"first": 1, "whole": None}
TARGETS = {"first": 60, "whole": 35}  # times LightGBM


def table_requests(model: Model) -> list[dict]:
    """The table's problems, shuffled. A catalog without rules is told which instances were timed on each."""
    axes = {"input": ["hi", "wi"], "filter": ["y", "x"]}
    axes |= {name: [f"{name}_h", f"{name}_w"] for name in ("stride", "pad", "dilation")}
    totals = ["n", "c", "k", "groups"]
    keys = totals + [column for pair in axes.values() for column in pair]
    rows = pq.read_table(TABLE, columns=[*keys, "instance"]).group_by(keys, use_threads=False)
    requests = []
    for row in rows.aggregate([("instance", "list")]).to_pylist():
        problem = {"op": "conv_dgrad", "dtype": "bf16", "layout": "NHWC"} | {
            name: row[name] for name in totals
        }
        problem |= {name: [row[column] for column in pair] for name, pair in axes.items()}
        requests.append(
            {"problem": problem, "candidates": None if model.catalog.checked else row["instance_list"]}
        )
    random.Random(0).shuffle(requests)
    return requests


def lightgbm_text(trees: Ensemble, feature_count: int) -> str:
    """The same trees in LightGBM's own format, which all three peers read."""
    blocks = []
    for number, (start, end) in enumerate(
        zip(trees.roots, [*trees.roots[1:], len(trees.feature)], strict=True)
    ):
        leaf = trees.feature[start:end] < 0
        name = np.where(leaf, -np.cumsum(leaf), np.cumsum(~leaf) - 1)
        splits = start + np.flatnonzero(~leaf)
        fields = {
            "num_leaves": [leaf.sum()],
            "num_cat": [0],
            "split_feature": trees.feature[splits],
            "split_gain": [1] * len(splits),
            "threshold": trees.value[splits],
            "decision_type": [2] * len(splits),
            "left_child": name[trees.left[splits] - start],
            "right_child": name[trees.right[splits] - start],
            "leaf_value": trees.value[start:end][leaf],
            "shrinkage": [1],
        }
        lines = [f"{key}={' '.join(map(repr, np.array(values).tolist()))}" for key, values in fields.items()]
        blocks.append("\n".join([f"Tree={number}", *lines, "", "", ""]))
    header = [
        "tree\nversion=v4\nnum_class=1\nnum_tree_per_iteration=1\nlabel_index=0",
        f"max_feature_idx={feature_count - 1}\nobjective=regression",
        "feature_names=" + " ".join(f"f{i}" for i in range(feature_count)),
        "feature_infos=" + " ".join(["[0:1]"] * feature_count),
        "tree_sizes=" + " ".join(str(len(block)) for block in blocks),
    ]
    return "\n".join(header) + "\n\n" + "".join(blocks) + "end of trees\n\npandas_categorical:null\n"


def peers(model: Model, quick: bool, inline: bool) -> dict[str, Callable[[np.ndarray], np.ndarray]]:
    folder = cache_dir() / "benchmarks" / model.id
    folder.mkdir(parents=True, exist_ok=True)
    text = folder / "model.txt"
    text.write_text(lightgbm_text(model.trees, len(model.features)))
    booster = lightgbm.Booster(model_file=text)
    found = {"LightGBM": lambda rows: booster.predict(rows, raw_score=True, num_threads=1)}
    if quick:
        return found
    try:
        import lleaves
        import tl2cgen
        import treelite
    except ImportError as error:
        print(f"{error.name} is missing: pip install lleaves 'llvmlite<0.45' tl2cgen", file=sys.stderr)
        return found
    compiled = lleaves.Model(str(text))
    compiled.compile(cache=str(folder / f"lleaves-{inline}.o"), raw_score=True, finline=inline)
    found["lleaves"] = lambda rows: compiled.predict(rows, n_jobs=1)
    if not (library := folder / "tl2cgen.so").exists():
        with atomic_path(library) as scratch, tempfile.TemporaryDirectory() as work:
            trees = treelite.frontend.load_lightgbm_model(text)
            options = {"quantize": 1, "parallel_comp": 8}  # quantized thresholds are its faster form
            tl2cgen.export_lib(trees, "gcc", f"{work}/model.so", options, nthread=1)
            scratch.write_bytes(Path(work, "model.so").read_bytes())
    predictor = tl2cgen.Predictor(library, nthread=1)
    found["tl2cgen"] = lambda rows: predictor.predict(tl2cgen.DMatrix(rows), pred_margin=True).ravel()
    return found


def timed(function: Callable, calls: list[tuple]) -> tuple[float, list]:
    """CPU seconds, which other processes disturb less than they do the wall clock."""
    results, started = [], time.thread_time()
    for arguments in calls:
        results.append(function(*arguments))
    return time.thread_time() - started, results


def compare(model: Model, requests: list[dict], others: dict[str, Callable]) -> dict:
    catalog, seconds, differing, candidates = model.catalog, Counter(), dict.fromkeys(others, 0), 0
    for start in range(0, len(requests), ROUND):
        calls = [(r["problem"], r["candidates"]) for r in requests[start : start + ROUND]]
        for name, limit in LIMITS.items():
            spent, rankings = timed(model.sort, [(*call, limit) for call in calls])
            seconds[f"{name}, in a loop"] += spent
        orders = [np.array([catalog.index[label] for label, _ in ranking], np.intp) for ranking in rankings]
        sizes, problems = [len(order) for order in orders], [parse_problem(problem) for problem, _ in calls]
        candidates += sum(sizes)
        rows = model.feature_rows(problems, np.repeat(np.arange(len(calls)), sizes), np.concatenate(orders))
        rows = np.split(rows, np.cumsum(sizes)[:-1])
        for name, limit in LIMITS.items():
            for call, own, whole in zip(calls, rows, rankings, strict=True):
                seconds[f"LightGBM before {name}"] += timed(others["LightGBM"], [(own,)])[0]
                spent, (ranking,) = timed(model.sort, [(*call, limit)])
                seconds[name] += spent
                if ranking != whole[:limit]:
                    sys.exit(f"a limit changes the order for {call[0]}")
        for name, predict in others.items():
            spent, scores = timed(predict, [(own,) for own in rows])
            seconds[f"{name}, in a loop"] += spent
            for order, theirs in zip(orders, scores, strict=True):
                ranks = np.lexsort((catalog.tie_rank[order], -(theirs + model.trees.base)))
                differing[name] += bool((ranks != np.arange(len(order))).any())
    if differing["LightGBM"]:
        sys.exit(f"LightGBM gives another order than sort on {differing['LightGBM']} shapes")
    return {
        "shapes": len(requests),
        "mean_candidates": round(candidates / len(requests), 1),
        "time_us": {name: round(1e6 * spent / len(requests), 1) for name, spent in seconds.items()},
        "times_lightgbm": {
            name: round(seconds[f"LightGBM before {name}"] / seconds[name], 1) for name in LIMITS
        },
        "targets": TARGETS,
        "shapes_in_another_order": differing,
    }


def scaling(model: Model, requests: list[dict]) -> list[dict]:
    """The catalog grown with copies whose registers and shared memory differ, and sorted whole."""
    rng, results = random.Random(0), []
    for size in (1250, 5000, 20_000):
        instances = []
        for number in range(size):
            old = rng.choice(model.catalog.instances)
            varied = {k: round(old.knobs[k] * rng.uniform(0.7, 1.3)) for k in ("registers", "shared_bytes")}
            label, knobs = f"{old.label}_{number}", {**old.knobs, **varied}
            instances.append(replace(old, label=label, knobs=knobs, inferred=()))
        with tempfile.TemporaryDirectory() as folder:
            catalog = replace(model.catalog, instances=tuple(instances), checked=True)
            save(replace(model, catalog=catalog), Path(folder, "grown.krm"))
            load_s, grown = timed_load(Path(folder, "grown.krm"))
        spent, rankings = timed(
            lambda problem, m=grown: len(m.sort(problem)), [(r["problem"],) for r in requests[:50]]
        )
        results.append(
            {
                "instances": size,
                "load_s": load_s,
                "sort_ms": round(1e3 * spent / len(rankings), 2),
                "us_per_instance": round(1e6 * spent / sum(rankings), 2),
            }
        )
    return results


def timed_load(path: Path) -> tuple[float, Model]:
    started = time.thread_time()
    model = load(path)
    _ = model.scorer  # prepares the native form
    return round(time.thread_time() - started, 3), model


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument(
        "--quick", action="store_true", help="300 shapes, LightGBM alone, and no larger catalogs"
    )
    parser.add_argument(
        "--no-inline", action="store_true", help="lleaves compiles in seconds, and runs slower"
    )
    args = parser.parse_args()
    load_s, model = timed_load(args.model)
    requests = table_requests(model)[: 300 if args.quick else None]
    others = peers(model, args.quick, not args.no_inline)
    result = {"path": model.scorer, "trees": len(model.trees.roots), "nodes": len(model.trees.feature)}
    result |= {"features": len(model.features), "load_s": load_s, **compare(model, requests, others)}
    print(json.dumps(result | ({} if args.quick else {"scaling": scaling(model, requests)}), indent=1))
    if missed := [name for name, target in TARGETS.items() if result["times_lightgbm"][name] < target]:
        sys.exit(f"below the target: {', '.join(missed)}")


if __name__ == "__main__":
    main()
