import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from kernelrank.models import load

ROOT = Path(__file__).parents[2]


pytestmark = pytest.mark.exhaustive
ALWAYS = ["corpus", "collect"]
EVERY_STAGE = [*ALWAYS, "train", "evaluate", "ship"]


def checkout(folder, **changes):
    """A copy of the pipeline. Returns `dvc repro`, as a function that gives the stages that ran."""
    pytest.importorskip("dvc")
    stages = yaml.safe_load((ROOT / "dvc.yaml").read_text())["stages"].values()
    sources = {dep for stage in stages for dep in stage.get("deps", ()) if "$" not in dep}
    for name in (*sources, "dvc.yaml", ".dvcignore", ".gitignore", ".dvc/config", ".dvc/.gitignore"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / name)
    params = yaml.safe_load((ROOT / "params.yaml").read_text()) | changes
    params["corpus"] |= {"count": 30, "memory": "64KiB"}
    params["train"] |= {"recipe": "quick", "holdout": 0.4}
    (folder / "params.yaml").write_text(yaml.safe_dump(params))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "DVC_SITE_CACHE_DIR": str(folder / ".dvc/tmp/site")}
    subprocess.run(["git", "init", "-q"], cwd=folder, check=True)

    def repro(*targets):
        done = subprocess.run(["dvc", "repro", *targets], cwd=folder, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return re.findall(r"Running stage '(\w+)'", done.stdout)

    return repro


def test_an_edit_to_a_header_of_a_users_catalog_is_timed_and_trained_on(tmp_path):
    repro = checkout(tmp_path, catalog="mine/softmax.toml", shapes="mine/softmax.jsonl")
    mine = shutil.copytree(ROOT / "examples/catalogs", tmp_path / "mine")
    source = (mine / "softmax.c").read_text()
    (mine / "softmax.c").write_text(f'#include "extra.h"\n{source}')
    revisions = []
    for number in range(2):
        (mine / "extra.h").write_text(f"__attribute__((used)) int extra = {number + 1};\n")
        assert repro("train") == [*ALWAYS, "train"]
        revisions.append(json.loads((tmp_path / "build/pipeline/collect.json").read_text())["revision"])
        assert load(tmp_path / "build/pipeline/model.krm").revisions[0] == revisions[-1]
    assert revisions[0] != revisions[1]


def test_the_pipeline_runs_in_a_fresh_checkout_and_then_times_and_trains_nothing(tmp_path, kernelrank):
    repro = checkout(tmp_path)
    assert repro() == EVERY_STAGE
    assert repro() == ALWAYS
    assert json.loads((tmp_path / "build/pipeline/collect.json").read_text())["timed"] == 0

    out = tmp_path / "build/pipeline"
    metrics = json.loads((out / "metrics.json").read_text())
    testing = (out / "model.krm", "--store", out / "store", "--against", out / "descriptors")
    evaluated = kernelrank.json("evaluate", *testing)
    assert evaluated["beside"]["shipped"]["regret"]["mean"] == metrics["regret_mean"]
    # Whether so few problems beat a fixed order depends on the CPU's timings. The gate may have no other objection.
    expected = (
        [] if evaluated["beats_fixed_order"] else ["it is no better than one fixed order of the instances"]
    )
    outcome = kernelrank.json("promote", *testing, "--no-mlflow", *["--force"] * len(expected))
    assert outcome["promoted"] and outcome["objections"] == expected
