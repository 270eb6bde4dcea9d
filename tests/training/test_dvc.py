import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]


@pytest.mark.exhaustive
def test_the_pipeline_runs_in_a_fresh_checkout_and_then_has_nothing_to_do(tmp_path, kernelrank):
    pytest.importorskip("dvc")
    for folder in ("src/kernelrank/backends/compiled/kernels", "features", "training", "examples/hipdnn"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    (tmp_path / ".dvc").mkdir()
    for name in ("dvc.yaml", ".dvcignore", ".gitignore", ".dvc/config", ".dvc/.gitignore"):
        shutil.copy(ROOT / name, tmp_path / name)
    params = yaml.safe_load((ROOT / "params.yaml").read_text())
    params["corpus"] |= {"count": 30, "memory": "64KiB"}
    params["train"] |= {"recipe": "quick", "holdout": 0.4}
    (tmp_path / "params.yaml").write_text(yaml.safe_dump(params))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "DVC_SITE_CACHE_DIR": str(tmp_path / ".dvc/tmp/site")}

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run("git", "init", "-q")
    assert run("dvc", "repro").count("Running stage") == 5
    assert "Running stage" not in run("dvc", "repro")

    out = tmp_path / "build/pipeline"
    metrics = json.loads((out / "metrics.json").read_text())
    testing = (out / "model.krm", "--store", out / "store", "--against", out / "descriptors")
    assert (
        kernelrank.json("evaluate", *testing)["beside"]["shipped"]["regret"]["mean"] == metrics["regret_mean"]
    )
    assert kernelrank.json("promote", *testing, "--no-mlflow")["promoted"]
