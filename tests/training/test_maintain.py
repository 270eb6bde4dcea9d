"""`maintain` on a table whose times come from a formula."""

import json
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from helpers.budget import gemms, tile, tiles, write_table
from helpers.faults import stored_rows
from helpers.ranker import InProcess
from kernelrank.api import maintain
from kernelrank.core.store.store import Store
from kernelrank.models import load
from kernelrank.ops.parse import problem_from_key
from kernelrank.training.maintenance import drift, records, traffic
from kernelrank.training.registry import promotion
from kernelrank.training.train import train_on

EVERY = gemms(260)
SMALL, LARGE = [p for p in EVERY if p.fields["m"] <= 64], [p for p in EVERY if p.fields["m"] >= 256]
QUICK = ("--recipe", "quick", "--no-mlflow")


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """The whole table, and a store whose promoted model has seen an import of the small problems only."""
    from kernelrank.cli.main import main

    folder = tmp_path_factory.mktemp("start")
    table, small = (write_table(folder / f"{len(x)}.csv", x, tiles()) for x in (EVERY, SMALL))
    for command in (
        ["import", str(small), "--op", "gemm"],
        ["train", "--revision", "latest", *QUICK],
        ["promote", "latest", "--no-mlflow"],
    ):
        assert main([*command, "--store", str(folder / "store")]) == 0
    return SimpleNamespace(table=table, store=folder / "store")


class Loop:
    def __init__(self, capsys, folder, start):
        self.store, self.log = Store(shutil.copytree(start.store, folder / "store")), folder / "served.jsonl"
        self.run = InProcess(capsys, self.store)
        self.flags = (
            "maintain",
            "--served",
            self.log,
            "--replay",
            start.table,
            "--op",
            "gemm",
            "--budget",
            "35%",
        )

    def serve(self, problems, **counts):
        lines = (json.dumps(p.listed(counts.get(f"p{i}", 1))) + "\n" for i, p in enumerate(problems))
        self.log.write_text("".join(lines))

    def once(self, *flags, **options):
        return self.run.json(*self.flags, "--once", *(flags or QUICK), **options)

    @property
    def model(self):
        (path,) = self.store.root.glob("promoted/*.krm")
        return load(path)


@pytest.fixture
def loop(capsys, tmp_path, start):
    return Loop(capsys, tmp_path, start)


def files(store):
    return {path: path.stat().st_mtime_ns for path in store.root.rglob("*") if path.is_file()}


def test_a_round_follows_the_traffic_once_and_is_recorded(loop, monkeypatch):
    from mlflow import MlflowClient

    from kernelrank.training.registry.tracking import tracking_uri

    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    before, busiest = loop.model, min(LARGE, key=lambda p: p.variables["flops"])
    loop.serve([busiest, *(p for p in LARGE if p != busiest)], p0=500)
    untouched = files(loop.store)
    assert loop.run.json(*loop.flags, "--dry-run")["due"] and files(loop.store) == untouched

    result = loop.once()
    gate, model = result["round"]["comparison"], loop.model
    assert result["promoted"] and model.id == result["model"] != before.id
    assert gate["served"]["regret"] < gate["served"]["current_regret"] / 2
    assert before.trained_on < model.trained_on and busiest.id in model.trained_on
    rows = [row for row in stored_rows(loop.store.root) if row["problem"] == busiest.key]
    assert len(rows) == len(tiles()) and result["timed"] < 0.8 * len(LARGE) * len(tiles())

    again = loop.once("--recipe", "quick")  # and MLflow gets the round that it missed
    assert (again["round"], again["timed"], loop.model.id) == (None, 0, model.id)
    (listed,) = loop.run.json("promote", "--list")["rounds"]
    run = MlflowClient(tracking_uri(loop.store)).get_run(listed["mlflow_run"])
    assert (run.data.params["model"], run.data.metrics["timed"]) == (model.id, result["timed"])

    loop.run("promote", "--rollback", "--no-mlflow")
    assert loop.once()["round"] is None and loop.model.id == before.id


def test_nothing_is_done_for_known_shapes_or_a_trickle_of_new_ones(loop):
    loop.log.touch()
    assert loop.once()["shapes"] == 0
    loop.serve([*SMALL, LARGE[0]], **{f"p{i}": 100 for i in range(len(SMALL))})
    result = loop.once()
    assert 0 < result["drift"] < 0.01 and not result["due"]
    assert len(loop.store.ids()) == 1 and not records.rounds(loop.store)


@pytest.mark.parametrize(
    ("owner", "step"), [(maintain, "train_on"), (promotion, "_record")], ids=["training", "promoting"]
)
def test_an_interrupted_round_continues(loop, monkeypatch, owner, step):
    def interrupt(*args):
        raise KeyboardInterrupt

    loop.serve(LARGE[:40])
    with monkeypatch.context() as patch:
        patch.setattr(owner, step, interrupt)
        loop.run(*loop.flags, "--once", *QUICK, code=130)
    rows = len(stored_rows(loop.store.root))
    assert "unfinished" in loop.run("promote", "--list").out
    loop.serve(LARGE)
    result = loop.once()
    assert (result["round"]["number"], result["round"]["shapes"], result["model"]) == (1, 40, loop.model.id)
    assert len(stored_rows(loop.store.root)) == rows


def test_a_round_that_learns_from_bad_times_is_refused_and_waits_for_other_settings(loop, monkeypatch):
    def misled(store, data, *settings):
        return train_on(store, replace(data, time_us=1e4 / data.time_us), *settings)

    before = loop.model.id
    loop.serve(LARGE[:40])
    with monkeypatch.context() as patch:
        patch.setattr(maintain, "train_on", misled)
        refused = loop.once(code=1)
    assert refused["round"]["state"] == "refused" and loop.model.id == before
    assert refused["round"]["objections"][0] in loop.run("promote", "--list").out
    assert loop.once()["round"] is None
    assert loop.once(*QUICK, "--max-nodes", 3, code=1)["round"]["state"] == "failed"
    assert loop.once(*QUICK, "--budget", "100%")["promoted"]


def test_new_instances_are_drift(loop):
    model = replace(loop.model, catalog=replace(loop.model.catalog, instances=tuple(tiles())))
    for instances, new in (
        (tiles()[1:], False),
        ([*tiles(), tile(8, 8)], True),
        ([tile(16, 16, build=2)], True),
    ):
        assert drift.has_new_instances(model, replace(model.catalog, instances=tuple(instances))) == new


def test_old_launches_fade(tmp_path, monkeypatch):
    store, (old, new) = Store(tmp_path), EVERY[:2]
    monkeypatch.setattr(time, "time", lambda: 0)
    traffic.recent_launches(store, "a", {old: 800})
    monkeypatch.setattr(time, "time", lambda: 3 * traffic.HALF_LIFE_S)
    assert traffic.recent_launches(store, "a", {old: 810, new: 5}) == {old: 110, new: 5}
    assert traffic.recent_launches(store, "a", {old: 2}) == {old: 2}


@pytest.mark.exhaustive
def test_it_stays_up_alone_on_its_store_and_survives_a_kill(loop):
    command = [sys.executable, "-m", "kernelrank.cli", *map(str, loop.flags), *QUICK, "--every", "0.1s"]
    loop.serve(SMALL)

    def wait_for(process, reached):
        while not reached():
            assert process.poll() is None
            time.sleep(0.01)

    def up():
        return subprocess.Popen([*command, "--store", loop.store.root], stdout=subprocess.PIPE, text=True)

    with up() as process:
        try:
            assert "nothing to do" in process.stdout.readline()
            assert f"process {process.pid}" in loop.run.error(*loop.flags, "--once", code=1)
            loop.serve(LARGE)
            wait_for(process, lambda: len(loop.store.ids()) > 1)
        finally:
            process.send_signal(signal.SIGKILL)
    with up() as process:
        try:
            wait_for(process, lambda: records.rounds(loop.store)[0].finished)
        finally:
            process.terminate()
    (done,) = records.rounds(loop.store)
    pairs = [(row["problem"], row["instance"]) for row in stored_rows(loop.store.root)]
    assert done.model == loop.model.id and len(pairs) == len(set(pairs))


def test_stored_records_open(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 2e9)
    store = Store(Path(__file__).parents[1] / "pipeline/stored/v2")
    (done,) = records.rounds(store)
    assert (done.state, done.model, done.timed) == ("promoted", "995c42f537c4b41f", 83)
    shapes = done.read_shapes(store)
    assert len(shapes) == 14 and sum(shapes.values()) == pytest.approx(1)
    launches = traffic.recent_launches(store, done.name, {problem_from_key(key): 5 for key in shapes}, False)
    assert all(
        2 <= count < 5 for count in launches.values()
    )  # two are new, and the three stored ones have faded
