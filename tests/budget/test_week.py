"""A hipDNN engineer's week, by the real commands, against the stand-in bench. Its times come from a formula."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from helpers.budget import cost_us
from helpers.faults import stored_rows
from helpers.hipdnn_tree import NAME, Bench, Descriptors, id_of, problems
from kernelrank.ops.parse import parse_problem

ENGINE = ("--engine", NAME)
COLLECT = ("collect", "--runner", "hipdnn-bench", *ENGINE, "--device", "hip:0", "--shapes", "shapes.jsonl")
ADDED = {
    f"bf16_compv3_{m}x{n}_v8_p{prefetch}": {"dtype": "bf16", "pipeline": "compv3", "vector_size_a": 8}
    | {"tile_m": m, "tile_n": n, "tile_k": 32, "prefetch": prefetch}
    for m, n in ((64, 32), (64, 64), (64, 128), (128, 64), (32, 64))
    for prefetch in (0, 1)
}


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def shapes(path):
    return [parse_problem(line) for line in lines(path)]


@pytest.mark.exhaustive
def test_a_week(kernelrank, tmp_path):
    tree = Descriptors(tmp_path, packaged=True)
    bench = Bench(tmp_path, tree.root)
    store = tmp_path / "kernelrank-store"

    def run(*arguments):
        return kernelrank.json(*arguments, env=bench.env)

    def train(name, *flags):
        return run("train", "--revision", "latest", "--out", name, "--no-mlflow", *flags)

    def ship(name):
        shipped = run("ship", name, "--descriptors", tree.root)
        kernelrank("ship", "--check", tree.root)
        return shipped

    # Monday: shapes that the engine accepts, with production's among them and none of those held out.
    served, held_out = problems(12)[:6], problems(12)[6:]
    (tmp_path / "log.jsonl").write_text(
        "".join(json.dumps(p.to_json() | {"count": 9}) + "\n" for p in served)
    )
    (tmp_path / "held.jsonl").write_text("".join(json.dumps(p.to_json()) + "\n" for p in held_out))
    corpus = ("corpus", "log.jsonl", *ENGINE, "--count", 80, "--held-out", "held.jsonl")
    kernelrank(*corpus, "--out", "shapes.jsonl", env=bench.env)
    wanted = shapes(tmp_path / "shapes.jsonl")
    assert len(set(wanted)) == 80 and set(served) <= set(wanted) and set(held_out).isdisjoint(wanted)
    assert bench.log and not bench.launched

    with ThreadPoolExecutor(2) as pool:
        shards = list(pool.map(lambda k: run(*COLLECT, "--shard", f"{k}/2"), range(2)))
    monday = stored_rows(store)
    assert {row["problem"] for row in monday} == {problem.key for problem in wanted}
    assert (
        sum(shard["timed"] for shard in shards)
        == len(monday)
        == len({(r["problem"], r["instance"]) for r in monday})
    )

    # Tuesday: the tree holds a model by uhd_gen's recipe. Ours is compared with it, and replaces it.
    train("theirs.krm", "--recipe", "uhd_gen")
    ship("theirs.krm")
    train("first.krm")
    compared = run("evaluate", "first.krm", "--revision", "latest", "--against", tree.root)
    assert compared["regret"]["mean"] < compared["beside"]["shipped"]["regret"]["mean"]
    assert run("promote", "first.krm", "--revision", "latest", "--no-mlflow")["promoted"]
    assert ship("first.krm")["changed"]

    # Wednesday: ten kernels, a knob and, as is the custom, a new engine id. Only the ten are timed.
    tree.add_knob("prefetch")
    tree.add_kernels(ADDED)
    tree.renew_engine_id()
    estimate = run(*COLLECT, "--dry-run")
    bench.set_up()
    added = run(*COLLECT)
    sample, fresh = (
        added["inheritance"]["sample"],
        [r for r in stored_rows(store) if r["run"] == added["run"]],
    )
    assert added["inherited"] == estimate["inherited"] == len(monday) and sample["agreed"]
    counts = Counter(row["instance"] for row in fresh)
    assert set(ADDED) <= set(counts) and len(fresh) == added["timed"]
    assert (
        sum(counts[label] for label in counts if label not in ADDED) == sample["pairs"] < 0.05 * len(monday)
    )
    assert len(bench.launched) < added["timed"] + 0.1 * len(monday)
    assert run(*COLLECT)["timed"] == 0

    # Thursday: the model that has seen the new kernels beats the one that only knows their knobs.
    train("second.krm")
    outcome = run("promote", "second.krm", "--revision", "latest", "--no-mlflow")
    (comparison,) = outcome["comparisons"].values()
    assert outcome["promoted"] and comparison["regret"]["mean"] < comparison["current_regret"]["mean"] / 2

    # Friday: prune, ship the same model into the smaller tree, and find nothing left to time.
    labels = {id_of(label): f"ck::{label}" for label in {row["instance"] for row in stored_rows(store)}}
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    pruned = run(
        "prune", "--loss", "1%", "--keep-each", "geometry", "--labels", "labels.json", "--out", "out.json"
    )
    excluded = [
        entry["label"].removeprefix("ck::") for entry in json.loads((tmp_path / "out.json").read_text())
    ]
    assert pruned["kept"] == 32 - len(excluded) < 24 and pruned["loss"]["mean"] <= 0.01
    tree.remove_kernels(excluded)
    shipped = ship("second.krm")
    assert shipped["pruned"] and shipped["evidence"]["pruning_loss"]["max"] < 1
    smaller = run(*COLLECT)
    assert (smaller["timed"], smaller["problems"]) == (0, 80)


@pytest.mark.exhaustive
def test_a_budget_through_the_bench(kernelrank, tmp_path):
    tree = Descriptors(tmp_path, packaged=True)
    bench = Bench(tmp_path, tree.root)
    # Up to 100 problems with so few instances would be timed whole, and no round would run.
    (tmp_path / "shapes.jsonl").write_text("".join(json.dumps(p.to_json()) + "\n" for p in problems(110)))
    part = kernelrank.json(*COLLECT, "--budget", "40%", env=bench.env)
    assert part["budget"]["partial"] > 10 and part["budget"]["judges"] > 0
    assert kernelrank.json(*COLLECT, "--budget", "40%", env=bench.env)["timed"] == 0
    spent_us = cost_us(stored_rows(tmp_path / "kernelrank-store"))
    rest = kernelrank.json(*COLLECT, env=bench.env)
    assert rest["requested"]["skipped"] == 0 and part["timed"] + rest["timed"] == rest["requested"]["pairs"]
    assert 0.15 < spent_us / cost_us(stored_rows(tmp_path / "kernelrank-store")) <= 0.4
