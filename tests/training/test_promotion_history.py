"""`promote --list` keeps every promotion and rollback."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from kernelrank.cli.main import main
from kernelrank.core.store.store import Store
from kernelrank.models import load
from kernelrank.models.file import save
from kernelrank.training.registry import promotion

RELEASED = Path(__file__).parents[1] / "pipeline" / "stored" / "v1" / "store"
SLOT, FIRST = "softmax.amd-epyc-1cu", "dfe87c3dfa527460"


@pytest.fixture
def store(tmp_path):
    return Store(shutil.copytree(RELEASED, tmp_path / "store"))


@pytest.fixture
def promote(store, capsys):
    def run(*arguments):
        assert main(["promote", *arguments, "--store", str(store.root), "--no-mlflow"]) == 0
        return capsys.readouterr().out

    return run


def another_model(path, gap):
    return save(replace(load(RELEASED / "models" / f"{FIRST}.krm"), shortlist_gap=gap), path).id


def test_a_released_record_gains_later_promotions_and_rollbacks(store, promote, tmp_path):
    second = another_model(tmp_path / "second.krm", 0.25)
    for _ in range(2):
        promotion.install(store, SLOT, (tmp_path / "second.krm").read_bytes(), forced=True)
        promote("--rollback", "--dry-run")
        promote("--rollback")
    listed = json.loads(promote("--list", "--json"))
    assert [(e["event"], e["model"], e.get("replaced")) for e in listed["history"][SLOT]] == [
        ("promoted", FIRST, None),
        *[("promoted", second, None), ("rolled_back", FIRST, second)] * 2,
    ]
    assert listed["promoted"][SLOT] == [{"model": FIRST, "at": "2026-12-25T07:09:51+00:00", "forced": False}]
    _, newest, withdrawn, *older = promote("--list").splitlines()
    assert newest.startswith(f"  {FIRST}") and newest.endswith(f"rolled back from {second}  current")
    assert withdrawn.startswith(f"  {second}") and withdrawn.endswith("promoted  forced") and len(older) == 3


def test_a_model_that_was_copied_in_and_rolled_back_stays_in_the_history(store, promote):
    copied = another_model(store.root / "promoted" / f"{SLOT}.krm", 0.5)
    promote("--rollback")
    events = promotion.history(store, SLOT).events
    assert [(e["event"], e["model"]) for e in events[1:]] == [("copied", copied), ("rolled_back", FIRST)]
