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

from helpers.budget import CONDITIONS, Formula, collect, formula_us, gemms, tile, tiles, write_table
from helpers.faults import stored_rows
from helpers.ranker import InProcess
from kernelrank.api import maintain
from kernelrank.api.collection import CollectOptions
from kernelrank.cli.main import main
from kernelrank.core.records.catalog import Catalog
from kernelrank.core.records.operation import Operation
from kernelrank.core.records.revision import Revision
from kernelrank.core.store.store import Store
from kernelrank.models import load
from kernelrank.ops.parse import parse_problem, problem_from_key
from kernelrank.serving.traffic.journal import Journal
from kernelrank.training.maintenance import drift, records, traffic
from kernelrank.training.registry import promotion
from kernelrank.training.train import train_on

EVERY = gemms(260)
SMALL, LARGE = [p for p in EVERY if p.fields["m"] <= 64], [p for p in EVERY if p.fields["m"] >= 256]
QUICK = ("--recipe", "quick", "--no-mlflow")


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """The whole table, and a store whose promoted model has seen an import of the small problems only."""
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
    client = MlflowClient(tracking_uri(loop.store))
    run, version = (
        client.get_run(listed["mlflow_run"]),
        client.get_model_version_by_alias(listed["name"], "promoted"),
    )
    assert version.tags["kernelrank_model"] == model.id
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
@pytest.mark.exhaustive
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


@pytest.mark.exhaustive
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
    assert "round 1 promoted nothing" in loop.run(*loop.flags, "--once", *QUICK).err
    assert len(records.rounds(loop.store)) == 1
    assert loop.once(*QUICK, "--max-nodes", 3, code=1)["round"]["state"] == "failed"
    assert loop.once(*QUICK, "--budget", "100%")["promoted"]


FEW_TILES = [tile(m, n) for m in (16, 64, 256) for n in (16, 256)]
RULES = '[[rules]]\nrequire = "k >= 8"\nreason = "mine"\n'


@pytest.fixture
def bare(capsys, tmp_path):
    """A loop on a tiny table that times all that is asked. `begin` promotes a model of the small problems."""
    (tmp_path / "empty").mkdir()
    table = write_table(tmp_path / "all.csv", SMALL[:30] + LARGE[:70], FEW_TILES)
    loop = Loop(capsys, tmp_path, SimpleNamespace(table=table, store=tmp_path / "empty"))
    loop.flags, loop.rules = loop.flags[:-2], tmp_path / "mine.toml"
    loop.rules.write_text(RULES)

    def begin(importing=(), training=()):
        loop.run(
            "import", write_table(tmp_path / "small.csv", SMALL[:30], FEW_TILES), "--op", "gemm", *importing
        )
        loop.run("train", "--revision", "latest", "--holdout", 0, *QUICK, *training)
        loop.run("promote", "latest", "--no-mlflow", "--force")
        loop.serve(LARGE[:20])
        return loop.model

    loop.begin = begin
    return loop


@pytest.mark.exhaustive
def test_a_model_imported_with_a_device_and_rules_is_succeeded_under_its_name(bare):
    before = bare.begin(importing=("--device", "MI355X", "--rules", bare.rules))
    assert bare.once()["round"]["replaces"] == before.id
    model = bare.model
    assert model.trained_on > before.trained_on and model.devices == before.devices
    assert model.catalog.checked and [rule.reason for rule in model.catalog.rules] == ["mine"]
    assert bare.once()["round"] is None

    bare.run(
        "train", "--revision", before.revisions[0], *QUICK, "--out", other := bare.rules.with_suffix(".krm")
    )
    bare.run("promote", other, "--revision", before.revisions[0], "--no-mlflow", "--force")
    assert bare.once("--dry-run")["due"]  # a model that is promoted by hand knows nothing of the round


@pytest.mark.exhaustive
def test_what_train_was_told_survives_a_round(bare):
    bare.begin(training=("--rules", bare.rules, "--max-trees", 40, "--role", "tile_n=tile_n"))
    assert bare.once()["promoted"]
    model = bare.model
    assert [rule.reason for rule in model.catalog.inferred] == ["mine"]
    assert len(model.trees.roots) <= 40 and model.catalog.roles["tile_n"] == "tile_n"


@pytest.mark.exhaustive
def test_the_baseline_recipe_can_follow_another(bare):
    bare.begin()
    main(
        [
            *map(str, bare.flags),
            "--once",
            "--recipe",
            "uhd_gen",
            "--no-mlflow",
            "--store",
            str(bare.store.root),
        ]
    )
    assert records.rounds(bare.store)[0].state in ("promoted", "refused")


@pytest.mark.exhaustive
def test_a_model_that_is_only_a_file_is_not_forgotten_in_a_later_round(bare):
    before = bare.begin()
    (path,) = bare.store.root.glob("promoted/*")
    for folder in ("datasets", "models", "promotions"):
        shutil.rmtree(bare.store.root / folder)
    path.rename(path.with_name("mine.krm"))
    for served in LARGE[:45], LARGE[45:70]:
        bare.serve(served, p0=10**15)
        assert bare.once()["promoted"] and bare.model.trained_on > before.trained_on


def test_a_damaged_model_is_named_with_the_way_out(loop):
    loop.serve(LARGE)
    next(loop.store.root.glob("promoted/*")).write_bytes(b"half")
    assert "--force" in loop.run.error(*loop.flags, "--once")


@pytest.mark.exhaustive
def test_an_interrupted_round_continues_on_a_table_that_lacks_some_of_its_shapes(bare, monkeypatch):
    bare.serve(LARGE[:40])
    with monkeypatch.context() as patch:
        patch.setattr(maintain.Collection, "run", lambda self: signal.default_int_handler(0, None))
        bare.run(*bare.flags, "--once", *QUICK, code=130)
    write_table(bare.flags[4], LARGE[10:40], FEW_TILES)
    assert bare.once()["timed"] == 30 * len(FEW_TILES)


def test_a_served_problem_that_does_not_fit_the_declaration_is_left_out(tmp_path):
    catalog = Catalog("own", "own", tuple(FEW_TILES), True, operation=Operation("own", {"rows": "size"}))
    served = {parse_problem({"op": "own", **fields}): 1 for fields in ({"rows": 8}, {"rose": 8})}
    options = maintain.MaintainOptions(CollectOptions(), dry_run=True)
    assert (
        maintain._Maintenance(Store(tmp_path), Revision(catalog, CONDITIONS), options).check(served).shapes
        == 1
    )


def test_a_budget_goes_on_after_a_problem_that_cannot_be_set_up(tmp_path):
    site, misfit = Formula(FEW_TILES), parse_problem({"op": "gemm", "dtype": "bf16", "m": 1, "n": 1, "k": 1})
    site.serves = lambda problem, instance: problem != misfit
    assert collect(site, Store(tmp_path), [misfit, *LARGE[:12]], "50%")["timed"] > len(FEW_TILES)


def report(store, source, problems, time_us):
    shapes = [
        {"problem": p.key, "launches": 0, "timings": {i.label: time_us(p, i) for i in FEW_TILES}}
        for p in problems
    ]
    head = {"batch": "1", "source": source, "op": "gemm", "device": {"name": "unknown"}, "protocol": "mine"}
    Journal(store.root).append(head | {"shapes": shapes})


@pytest.mark.parametrize("honest", [True, False])
@pytest.mark.exhaustive
def test_one_node_under_two_names_teaches_only_what_collected_times_bear_out(bare, honest):
    bare.serve(LARGE[:30])
    for name in "ab":
        report(
            bare.store, name, LARGE[25:70], formula_us if honest else lambda *pair: 1e4 / formula_us(*pair)
        )
    assert bare.once()["promoted"]
    assert ("reported-a" in bare.model.training["runs"]) == honest


@pytest.mark.exhaustive
def test_reported_times_cannot_hold_up_a_round(bare, monkeypatch):
    def misled(store, data, *settings):
        return train_on(
            store, replace(data, time_us=1e4 / data.time_us) if data.runs[1:] else data, *settings
        )

    monkeypatch.setattr(maintain, "train_on", misled)
    bare.serve(LARGE[:30])
    for name in "ab":
        report(bare.store, name, LARGE[25:40], formula_us)
    assert bare.once()["promoted"] and len(bare.model.training["runs"]) == 1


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
