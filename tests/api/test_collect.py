"""The package's names, `shapes`, and `collect` with real kernels on the CPU."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import kernelrank as kr
from helpers.ranker import InProcess
from kernelrank.core.store.store import Store

EXAMPLES = Path(__file__).parents[2] / "examples"
SOFTMAX = EXAMPLES / "catalogs" / "softmax.toml"
PROBLEMS = pd.DataFrame(
    {"dtype": "fp32", "rows": [1, 2, 3, 4], "columns": [32, 10, 64, 24]}, index=list("dcba")
)


def test_importing_the_package_loads_nothing_until_a_name_is_used():
    code = "import sys, kernelrank; print(*sys.modules); kernelrank.load; print(*sys.modules)"
    before, after = subprocess.check_output([sys.executable, "-P", "-c", code], text=True).splitlines()
    assert [name for name in before.split() if name.startswith(("kernelrank.", "numpy"))] == []
    assert "pandas" not in after.split()
    assert all(getattr(kr, name).__name__ == name for name in kr.__all__) and set(kr.__all__) < set(dir(kr))
    assert not hasattr(kr, "nonesuch")


def test_shapes_gives_the_commands_problems(tmp_path, kernelrank):
    conv = {"op": "conv_fwd", "dtype": "bf16", "n": 1, "c": 8, "k": 8, "input": [9, 9], "filter": [3, 3]}
    lines = [conv, conv, {"op": "gemm", "m": 3, "n": 4, "k": 5}]
    (path := tmp_path / "s.jsonl").write_text("\n".join(map(json.dumps, lines)))
    printed = [json.loads(line) for line in kernelrank("shapes", path, "--dtype", "fp16").stdout.splitlines()]
    frame = kr.shapes(path, dtype="fp16")
    assert [row.dropna().to_dict() for _, row in frame.iterrows()] == printed
    assert frame["count"].tolist() == [2, 1] and frame.m.dtype == "Int64"
    with pytest.raises(kr.InputError, match="cannot read"):
        kr.shapes(tmp_path / "absent")


def test_collect_resumes_and_its_frame_fits_the_model_that_train_gives(tmp_path, capsys):
    def collect(problems, **more):
        return kr.collect(SOFTMAX, problems, store=tmp_path, device="cpu", **more)

    frame = collect(PROBLEMS)
    assert frame.rows.tolist() == [1] * 5 + [2] * 2 + [3] * 5 + [4] * 4
    assert (frame.status == "ok").all() and (frame.time_us > 0).all() and {"lanes", "keep"} < set(frame)
    pd.testing.assert_frame_equal(collect([{"dtype": "fp32", "rows": np.int64(1), "columns": 32}]), frame[:5])

    run = InProcess(capsys, Store(tmp_path))
    trained = run.json("train", "--revision", "latest", "--holdout", 0, "--recipe", "quick", "--no-mlflow")
    model = kr.fit(frame, recipe="quick")
    assert model.id == trained["id"]
    assert len(model.sort({"op": "softmax", "dtype": "fp32", "rows": 9, "columns": 7})) == 2  # by the rules
    assert len(collect(frame, instances="l1_keep0", again=True)) == len(frame) + 4


def test_a_size_named_count_stays_a_size_where_the_catalog_has_it(tmp_path, capsys):
    for name in ("softmax.c", "softmax_reference.c", "softmax.toml"):
        (tmp_path / name).write_text(SOFTMAX.with_name(name).read_text().replace("columns", "count"))
    problems = PROBLEMS.rename(columns={"columns": "count"}).assign(op="softmax", rows=2)
    problems.to_json(tmp_path / "s.jsonl", orient="records", lines=True)
    flags = "--catalog", tmp_path / "softmax.toml", "--shapes", tmp_path / "s.jsonl", "--device", "cpu"
    assert InProcess(capsys, Store(tmp_path)).json("collect", *flags, "--dry-run")["problems"] == 4
    frame = kr.collect(tmp_path / "softmax.toml", problems, store=tmp_path, device="cpu")
    assert kr.fit(frame, recipe="quick").ranges["count"] == [10, 64]


@pytest.mark.parametrize(
    ("problems", "given", "message"),
    [
        ([], {}, "problems is empty"),
        (7, {}, "problems must be"),
        ([{"rows": 1, "columns": 2}, {"rows": [1]}], {}, "problems, item 1"),
        (PROBLEMS, {"budget": 10}, "budget must be a share"),
        (PROBLEMS, {"budget": 0.5, "again": True}, "budget= chooses.*leave out again="),
        (PROBLEMS, {"cache": "hot"}, "cache must be one of"),
        (PROBLEMS, {"timeout": 0}, "timeout must be"),
        (PROBLEMS.assign(dtype="fp16"), {}, "serves none"),
    ],
)
def test_collect_refuses_bad_input_before_it_makes_a_store(tmp_path, problems, given, message):
    with pytest.raises(kr.InputError, match=message):
        kr.collect(SOFTMAX, problems, store=tmp_path / "store", device="cpu", **given)
    assert not list(tmp_path.iterdir())


@pytest.mark.exhaustive
def test_the_example_runs(tmp_path):
    command = [sys.executable, EXAMPLES / "rank_softmax.py", "m.krm"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "Tested on 9 held-out problems" in done.stdout
    assert done.stdout.split()[-1] in kr.load(tmp_path / "m.krm").catalog.labels
    assert [path.name for path in tmp_path.iterdir()] == ["m.krm"]


@pytest.mark.parametrize("op", ["matmul", "forward"])
def test_a_catalog_may_have_a_name_that_shape_lists_use_for_a_built_in_operation(op, tmp_path):
    catalog = kr.PythonCatalog(op, [{}], lambda problem: (problem["m"],), lambda m: m, lambda m: m)
    (tmp_path / "shapes.csv").write_text("m,n,k\n4,4,4\n")
    problems = [{"m": 2, "n": 2, "k": 2}, tmp_path / "shapes.csv"]
    rows = kr.collect(catalog, problems, store=tmp_path / "store", device="cpu")
    assert list(zip(rows.op, rows.m, rows.status, strict=True)) == [(op, 2, "ok"), (op, 4, "ok")]
