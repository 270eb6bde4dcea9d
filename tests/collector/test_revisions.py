"""Looking into the store, withdrawing a run, and running a row again."""

import pytest

from helpers.faults import Bench, write_catalog
from kernelrank.cli.main import main
from kernelrank.core.store.store import Store
from kernelrank.training.registry import model_store
from kernelrank.training.train import train

THREE = {"a": ("good", 20), "b": ("good", 30), "wrong": ("bad_row", 0)}


@pytest.fixture
def cpu(kernelrank):
    return Bench(kernelrank)


@pytest.fixture
def say(cpu, capsys):
    def run(*arguments, code=0):
        capsys.readouterr()
        assert main([*arguments, "--store", str(cpu.store)]) == code
        return "".join(capsys.readouterr())

    return run


def test_the_list_has_coverage_and_failures_and_outlasts_a_damaged_revision(cpu, say):
    assert "no revision in" in say("revisions")
    cpu.collect(THREE, shapes=2)
    revision = cpu.collect(THREE, "--instance", "a", shapes=4)["revision"]
    (entry,) = cpu.run("revisions")["revisions"]
    expected = {"problems": 4, "complete": 2, "pairs": 12, "measured": 6, "failed": 2, "coverage": 8 / 12}
    assert expected.items() <= entry.items()
    assert say("revisions").split()[-5:] == ["3", "4", "8", "66.7%", "2"]
    assert "6 measured, 2 failed, 4 not tried" in say("revisions", "show")
    assert cpu.run("revisions", "compact")["revisions"][revision]["files_after"] == 1
    assert cpu.run("revisions")["revisions"] == [entry]
    (Store(cpu.store).folder(revision) / "part-x.parquet").touch()
    assert "part-x.parquet is damaged" in say("revisions")


def test_a_diff_names_conditions_and_instances(cpu, say):
    old = cpu.collect(THREE)["revision"]
    arguments = cpu.arguments({"a": THREE["a"], "b": ("good", 35), "c": ("good", 40)})
    cpu.run(*arguments, "--cache", "cold", "--instance", "c")
    found = cpu.run("revisions", "diff", old[:6])
    assert found["conditions"] == {"cache": ["warm", "cold"]}
    assert [found[kind] for kind in ("added", "removed", "rebuilt", "knobs")] == [
        ["c"],
        ["wrong"],
        ["b"],
        ["b"],
    ]
    assert "cache: warm -> cold\n  1 added: c" in say("revisions", "diff", old, "latest")
    assert "nothing differs" in say("revisions", "diff", old, old)


def test_a_withdrawn_run_names_its_models_and_is_timed_again(cpu, say):
    store, good = Store(cpu.store), cpu.collect(THREE, shapes=12)
    clean, _ = train(store, ["latest"], holdout=0)[:2]
    bad = cpu.collect(THREE, shapes=15)["run"]
    fed, path = train(store, ["latest"], holdout=0)[:2]
    model_store.promoted_path(store, "slot").parent.mkdir()
    model_store.promoted_path(store, "slot").write_bytes(path.read_bytes())
    assert "ambiguous run" in say("revisions", "withdraw", "2", code=2)
    assert "no rows from that host" in say("revisions", "withdraw", bad, "--host", "other", code=2)

    result = cpu.run("revisions", "withdraw", bad, "--reason", "a noisy neighbour")
    assert result["withdrawn"] == {good["revision"]: 9}
    assert [(m["model"], m["promoted"]) for m in result["models"]] == [
        (fed.id, ["slot"])
    ] and fed.id != clean.id
    runs = {
        run["run"]: (run["rows"], run["failed"], run["withdrawn"])
        for run in cpu.run("revisions", "runs")["runs"]
    }
    assert runs == {good["run"]: (36, 12, 0), bad: (9, 3, 9)}
    assert f"{bad}: a noisy neighbour" in say("revisions", "runs")
    assert cpu.collect(THREE, shapes=15)["timed"] == 9
    cpu.run("revisions", "withdraw", bad, "--undo")
    assert len(cpu.rows()) == 54


def test_one_command_runs_a_row_again(cpu, say):
    arguments = cpu.arguments(THREE, shapes=2)
    cpu.command(*arguments, "--seed", "5")
    (failure,) = cpu.run("revisions", "show")["failures"]
    assert (failure["instance"], failure["status"], failure["rows"]) == ("wrong", "wrong", 2)
    again = cpu.run("collect", "--row", failure["row_id"], code=1)
    assert (again["now"]["reason"], again["kept"], len(cpu.rows())) == (failure["reason"], True, 7)

    write_catalog(arguments[2], THREE | {"wrong": ("good", 10)})
    mended = say("collect", "--row", failure["row_id"])
    assert "now  ok: " in mended and "its revision differs: instances rebuilt: 1" in mended
    assert len(Store(cpu.store).ids()) == 1
    assert "there is no row" in say("collect", "--row", failure["row_id"] + "0", code=2)
