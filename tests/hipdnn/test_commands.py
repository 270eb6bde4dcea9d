"""A hipDNN user's path through the real commands, against the stand-in bench."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from helpers.hipdnn_models import install, stump
from helpers.hipdnn_tree import NAME, Bench, Descriptors, problems
from kernelrank.core.store.store import Store
from kernelrank.serving import Client

COLLECT = (
    "collect",
    "--runner",
    "hipdnn-bench",
    "--engine",
    NAME,
    "--shapes",
    "shapes.jsonl",
    "--device",
    "hip:0",
)


def write_shapes(path, listed):
    path.write_text("".join(json.dumps(problem.to_json()) + "\n" for problem in listed))


def running(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and ") Z " not in stat.read_text()


def test_a_killed_collection_leaves_no_bench_behind_and_resumes(kernelrank, tmp_path, monkeypatch):
    tree, stuck = Descriptors(tmp_path), "bf16_dw5_w4"
    bench = Bench(tmp_path, tree.root, faults={stuck: "hang"})
    dense, depthwise = ([p for p in problems(60) if (p.fields["groups"] > 1) == d] for d in (False, True))
    write_shapes(
        tmp_path / "shapes.jsonl", [*dense[:3], next(p for p in depthwise if p.fields["filter"][0] == 5)]
    )
    for name, value in bench.env.items():
        monkeypatch.setenv(name, value)
    command = [sys.executable, "-m", "kernelrank.cli", *COLLECT, "--store", "kernelrank-store"]
    with subprocess.Popen(command, cwd=tmp_path) as first:
        while stuck not in bench.launched:
            assert first.poll() is None
            time.sleep(0.05)
        first.send_signal(signal.SIGKILL)
    deadline = time.monotonic() + 30
    while running(bench.log[-1]["pid"]):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    bench.set_up(faults={stuck: "crash"})
    result = kernelrank.json(*COLLECT)
    assert (result["rows"], result["timed"], result["failed"]) == (3 * 18 + 8, 8, 1)
    assert kernelrank.json(*COLLECT)["timed"] == 0
    assert Store(tmp_path / "kernelrank-store").revision("latest").conditions.protocol == "hipdnn_bench/1"


@pytest.mark.exhaustive
def test_from_collection_to_a_pruned_tree_that_serves(kernelrank, tmp_path):
    tree = Descriptors(tmp_path, packaged=True)
    bench = Bench(tmp_path, tree.root, faults={"bf16_mem_32x128_v1": "wrong"})
    theirs = install(
        tree, ["$kernel.tile_m", "$kernel.vector_size_a"], [stump(0, 128, 1, 2), stump(1, 1, 0, 2)]
    )
    write_shapes(tmp_path / "shapes.jsonl", listed := problems(100))
    revision = kernelrank.json(*COLLECT, env=bench.env)["revision"]
    kernelrank("train", "--revision", revision, "--out", "model.krm", "--recipe", "quick", "--no-mlflow")

    tree.renew_engine_id()
    write_shapes(tmp_path / "holdout.jsonl", listed[:60])
    against = ("--revision", revision, "--against", tree.root, "--holdout-file", "holdout.jsonl")
    compared = kernelrank("evaluate", "model.krm", *against, "--no-baseline")
    assert "id has changed" in compared.stderr and "unknown" in compared.stdout + compared.stderr
    kernelrank("promote", "model.krm", *against)

    first = kernelrank.json("ship", "model.krm", "--descriptors", tree.root)
    evidence = first["evidence"]
    assert first["replaces"] == theirs and (evidence["gpus"], evidence["hosts"]) == (1, 1)
    assert evidence["regret"]["mean"] < 0.05 < evidence["shipped_regret"]["mean"]
    assert first["uhd"] in first["pull_request"] and "wrong results" in first["pull_request"]

    tree.remove_kernels(["bf16_mem_32x32_v8", "bf16_compv3_32x32_v8", "bf16_mem_32x128_v1"])
    second = kernelrank.json("ship", "model.krm", "--descriptors", tree.root)
    assert len(second["pruned"]) == 3 and second["evidence"]["pruning_loss"]["mean"] > 0
    assert "wrong results" not in second["pull_request"]
    kernelrank("ship", "--check", tree.root)

    command = [sys.executable, "-m", "kernelrank.cli", "serve", tree.root, "--port", "0", "--json"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as server:
        try:
            reply = Client(json.loads(server.stdout.readline())["url"]).sort(listed[0].to_json())
        finally:
            server.terminate()
    assert (reply["model"], len(reply["ranked"])) == (second["uhd"], 19)
