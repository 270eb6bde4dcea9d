import json
import math
import random
import re
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

from helpers.ranker import DEVICE, InProcess, gemm, gemms, lettered, listed, picking, stored, swept, tiled
from helpers.traffic import batch, shape
from kernelrank.core.expr.infix import parse
from kernelrank.core.records.catalog import Instance, Rule
from kernelrank.core.store.store import Store
from kernelrank.models import load
from kernelrank.models.file import save
from kernelrank.serving.traffic.journal import Journal
from kernelrank.training.registry import model_store
from kernelrank.training.train import Settings, train

QUICK = ("--recipe", "quick", "--no-mlflow")
MARKUP = "<script>alert(1)</script>$x^{$"
SLOT = "gemm.test-gpu-64cu"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A store whose catalog has a rule, an atomic instance and markup in its labels, and a model of it."""
    store, base = Store(tmp_path_factory.mktemp("trained")), tiled()
    instances = [
        replace(i, label=i.label + MARKUP, deterministic=i.label != "t64x64") for i in base.instances
    ]
    even = Instance("even", {"tile_m": 8, "tile_n": 8, MARKUP: 1}, (Rule(parse("m % 2 == 0"), "m is odd"),))
    catalog = replace(base, instances=(*instances, even), checked=True)
    noise = random.Random(0)
    rows = [replace(row, time_us=row.time_us * noise.uniform(1, 1.1)) for row in swept(catalog, gemms(60))]
    stored(store, catalog, rows)
    return store, train(store, ["latest"], 0.3, Settings("quick"))[1]


@pytest.fixture
def run(capsys, trained):
    return InProcess(capsys, trained[0])


def shape_list(path, problems, count=1):
    path.write_text("".join(json.dumps(p.to_json() | {"count": count}) + "\n" for p in problems))
    return path


def test_train_and_evaluate_agree_and_show_the_baseline(run, tmp_path):
    out = tmp_path / "model.krm"
    result = run.json("train", "--revision", "latest", "--out", out, *QUICK)
    assert result["model"] == str(out)
    assert result["regret"].keys() == {"mean", "p95", "max", "interval"}
    assert load(out).training["runs"] == ["sweep-1"]
    first = run("evaluate", out, "--revision", "latest", "--json")
    tested = json.loads(first.out)
    assert tested["regret"] == result["regret"]
    assert tested["beside"].keys() == {"fixed_order", "nearest_shape", "baseline"}
    again = run("evaluate", result["id"][:6])
    assert "uhd_gen's recipe" in again.out
    assert ("fitting" in first.err, "fitting" in again.err) == (True, False)


def test_holdout_0_fits_on_everything(run):
    result = run.json("train", "--revision", "latest", "--holdout", "0", *QUICK)
    assert result["regret"] is None
    assert len(load(result["model"]).trained_on) == 60
    assert "no unseen problem" in run.error("evaluate", result["model"])


def test_a_region_and_a_file_can_be_held_out(run, tmp_path):
    named = shape_list(tmp_path / "named.jsonl", gemms(60)[:5], count=7)
    options = ("--holdout", "0", "--holdout-region", "m > 1000", "--holdout-file", named)
    result = run.json("train", "--revision", "latest", *options, *QUICK)
    model = load(result["model"])
    assert model.ranges["m"][1] <= 1000
    assert not model.trained_on & {problem.id for problem in gemms(60)[:5]}
    assert any("held-out region m > 1000" in note for note in result["notes"])
    tested = run.json(
        "evaluate", result["model"], "--holdout-file", named, "--shapes", named, "--no-baseline"
    )
    assert tested["problems"] == 5


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--holdout-region", "height > 3"), "problems have no 'height'"),
        (("--holdout-region", "m < 0"), "no timed problem"),
        (("--holdout-region", "m > 0"), "none to learn from"),
        (("--max-nodes", "5"), "raise --max-nodes"),
        (("--role", "tile_k=depth"), "needs a numeric knob"),
        (("--warm-from", "absent.krm"), "cannot read"),
        (("--revision", "nonesuch"), "unknown revision"),
        (("--out", "."), "is a folder"),
    ],
)
def test_bad_training_flags_get_one_line(run, options, cause):
    assert cause in run.error("train", "--revision", "latest", *options, *QUICK)


def test_the_report_stands_alone_and_keeps_labels_as_text(run, trained, tmp_path):
    Journal(trained[0].root).append(batch(shape(128, 5, {"slow" + MARKUP: 4.0, "fast": 3.0})))
    result = run.json("report", trained[1], "--out", tmp_path / "report.html", "--no-baseline")
    page = (tmp_path / "report.html").read_text()
    assert f"<strong>{result['regret']['mean']:.4f}</strong>" in page
    for title in (
        "Regret distribution",
        "Regimes",
        "top k",
        "Learning curve",
        "Feature importance",
        "Held-out regions",
    ):
        assert f"{title}</h2>" in page
    assert result["production"][0]["regret"] == 0.25 and "<td>0.250</td><td>5.0 µs</td>" in page
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert all(source.startswith("data:") for source in re.findall('(?:src|href)="([^"]*)', page))


def test_explain_accounts_for_the_lead_and_for_every_instance(run, trained):
    problem = json.dumps(gemm(1001, 512, 512).to_json())
    result = run.json("explain", trained[1], problem, "--deterministic", "--versus", "t16x16" + MARKUP)
    scores = {entry["instance"]: entry["score"] for entry in result["ranked"]}
    assert max(scores.values()) / scores["t16x16" + MARKUP] == pytest.approx(math.exp(result["lead"]))
    assert {group["reason"]: group["instances"] for group in result["filtered"]} == {
        "m is odd": ["even"],
        "its result can differ from run to run": ["t64x64" + MARKUP],
    }
    timed = json.dumps(gemms(60)[0].to_json())
    assert "fastest" in run("explain", trained[1], timed, "--revision", "latest").out
    assert "not valid JSON" in run.error("explain", trained[1], "{op: gemm}")
    assert "given twice" in run.error("explain", trained[1], '{"m": 7, ' + problem[1:])
    request = f'{{"problem": {problem}, "deterministic": true}}'
    assert "not 'deterministic': use the flags" in run("explain", trained[1], request).err


class Gate:
    """100 problems. `a` is 3% behind on 40 of them; `b` wins those but takes ten times as long on one."""

    def __init__(self, capsys, folder):
        self.folder, self.store = folder, Store(folder / "a store?")
        self.run = InProcess(capsys, self.store)
        outcomes = {
            gemm(m): {"a": 103 if m <= 40 else 100, "b": 100, "c": 110, "d": 100} for m in range(1, 101)
        }
        outcomes[gemm(100)]["b"] = 1000
        self.revision = stored(self.store, lettered("abcd"), listed(outcomes))

    def model(self, label, **fields):
        model = picking(
            lettered("abcd"), f"kernel.number == {'abcd'.index(label)}", revisions=[self.revision]
        )
        save(replace(model, **fields), self.folder / f"{label}.krm")
        return self.folder / f"{label}.krm"

    def served(self):
        return load(self.store.root / "promoted" / f"{SLOT}.krm").sort(gemm(1))[0].instance


@pytest.fixture
def gate(capsys, tmp_path, monkeypatch):
    """Each of its models is a fixed order, so the rule that refuses those is off. test_gate.py tests that rule."""
    monkeypatch.setattr("kernelrank.training.registry.gate.beats_fixed_order", lambda *inputs: None)
    return Gate(capsys, tmp_path)


def test_promotion_refuses_a_worse_mean_and_one_large_miss(gate):
    gate.run("promote", gate.model("a"), "--no-mlflow")
    assert "mean regret is worse" in gate.run.error("promote", gate.model("c"), code=1)
    refused = gate.run.json("promote", gate.model("b"), code=1)
    comparison = refused["comparisons"][SLOT]
    assert comparison["regret"]["mean"] < comparison["current_regret"]["mean"]
    assert refused["objections"] == [
        "its worst miss is worse, 10.00 times the best time against 1.03 times the best time"
    ]
    assert "would be promoted" in gate.run("promote", gate.model("d"), "--dry-run").out
    assert gate.served() == "a"
    assert (
        gate.run.json("evaluate", gate.model("d"), "--no-baseline")["beside"]["promoted"]["behind"]["mean"]
        > 0
    )


def test_promotion_needs_problems_that_neither_model_saw(gate):
    ids = [gemm(m).id for m in range(1, 101)]
    gate.run("promote", gate.model("a", trained_on=frozenset(ids[:50])), "--no-mlflow")
    assert "nothing can compare" in gate.run.error(
        "promote", gate.model("d", trained_on=frozenset(ids[50:])), code=1
    )
    other = gate.model("d", devices=(replace(DEVICE, cu_count=128),))
    assert "--warm-from" in gate.run.error("promote", other)


def test_a_model_promoted_under_rocm_s_generic_name_is_compared_with_its_successor(gate):
    generic = model_store.slot(gate.store, "gemm", replace(DEVICE, name="AMD Radeon Graphics"))
    path = model_store.promoted_path(gate.store, generic)
    save(replace(load(gate.model("a")), devices=(replace(DEVICE, name="AMD Radeon Graphics"),)), path)
    gate.run("promote", gate.model("c"), "--no-mlflow", code=1)
    gate.run("promote", gate.model("d"), "--no-mlflow")
    assert list(path.parent.glob("*.krm")) == [path] and load(path).sort(gemm(1))[0].instance == "d"


def test_rollback_walks_back_through_the_history(gate):
    assert "nothing is promoted" in gate.run.error("promote", "--rollback")
    for label in "adc":
        gate.run("promote", gate.model(label), "--force", "--no-mlflow")
    assert [entry["forced"] for entry in gate.run.json("promote", "--list")["promoted"][SLOT]] == [
        False,
        False,
        True,
    ]
    for label in "da":
        gate.run("promote", "--rollback", "--no-mlflow")
        assert gate.served() == label
    assert "no earlier model" in gate.run.error("promote", "--rollback")


def test_a_damaged_promoted_model_can_be_replaced_or_rolled_back(gate):
    for label in "ad":
        gate.run("promote", gate.model(label), "--no-mlflow")
    (gate.store.root / "promoted" / f"{SLOT}.krm").write_bytes(b"half a file")
    assert "damaged" in gate.run.error("promote", gate.model("d"), code=1)
    gate.run("promote", "--rollback", "--no-mlflow")
    assert gate.served() == "a"


def test_mlflow_gets_the_run_and_promotion_moves_the_alias(gate, monkeypatch):
    from mlflow import MlflowClient

    from kernelrank.training.registry.tracking import tracking_uri

    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.chdir(gate.folder)
    result = gate.run.json("train", "--revision", "latest", "--recipe", "quick", "--seed", "4")
    client = MlflowClient(tracking_uri(gate.store), tracking_uri(gate.store))
    run = client.get_run(result["mlflow_run"])
    assert (run.data.params["seed"], run.data.metrics["regret.mean"]) == ("4", result["regret"]["mean"])
    assert {artifact.path for artifact in client.list_artifacts(run.info.run_id)} == {
        "model.krm",
        "report.html",
    }

    def aliased():
        return client.get_model_version_by_alias(SLOT, "promoted").tags["kernelrank_model"]

    gate.run("promote", result["model"])
    assert aliased() == result["id"]
    gate.run("promote", gate.model("c"), "--force")
    assert aliased() == load(gate.model("c")).id
    gate.run("promote", "--rollback")
    assert aliased() == result["id"]
    assert {path.name for path in Path().iterdir()} == {"a store?", "c.krm"}


@pytest.mark.exhaustive
def test_ctrl_c_while_mlflow_makes_its_database_does_not_break_it(gate, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    command = [sys.executable, "-m", "kernelrank.cli", "promote", gate.model("a"), "--force"]
    command += ["--store", gate.store.root]

    def has_some_tables():
        try:
            return any(path.stat().st_size > 100_000 for path in gate.store.root.rglob("mlflow.db"))
        except FileNotFoundError:
            return True

    with subprocess.Popen(command, cwd=gate.folder, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not has_some_tables():
            time.sleep(0.005)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate()[1]
    assert not list(gate.store.root.glob(".mlflow*"))
    assert "did not record" not in gate.run("promote", gate.model("a")).err


def test_a_broken_mlflow_loses_no_model(gate, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonesuch://store")
    printed = gate.run("promote", gate.model("a"))
    assert "MLflow did not record" in printed.err
    assert gate.served() == "a"
