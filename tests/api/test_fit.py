"""`fit` and `evaluate` on frames as people have them. The times come from a formula."""

import inspect
import itertools
import math
import re

import numpy as np
import pandas as pd
import pytest

import kernelrank as kr
from helpers.ranker import InProcess
from kernelrank.api import frames, parameters
from kernelrank.api.columns import Columns, read_frame
from kernelrank.core.store.store import Store

NAMES = {"op": "layer_scale", "problem": ["dtype", "rows", "columns"], "knobs": ["BLOCK", "num_warps"]}


def timings(sizes=(1, 8, 64, 512)):
    rows = [
        ("bf16", rows, columns, f"b{block}w{warps}", block, warps, time_us)
        for rows, columns, block, warps in itertools.product(
            sizes, 2 ** np.arange(6, 13), (64, 512, 4096), (1, 4)
        )
        for time_us in [
            2.01 + math.ceil(rows * warps / 64) * math.ceil(columns / block) * (0.1 + block / 300 / warps)
        ]
    ]
    return pd.DataFrame(rows, columns=[*NAMES["problem"], "instance", *NAMES["knobs"], "time_us"])


FRAME, UNSEEN = timings(), timings((4, 128))


def read(frame, **given):
    """What was understood: each pair's time, by problem and knobs."""
    options = parameters.defaults(given.pop("op", NAMES["op"]), given.pop("dtype", None), None)
    data = read_frame(frames.to_sheet(frame, "frame"), Columns(**given), options)
    knobs = [tuple(sorted(instance.knobs.items())) for instance in data.catalog.instances]
    pairs = zip(data.case, data.instance, data.time_us, strict=True)
    return {(data.problems[case].key, knobs[i]): round(time_us, 3) for case, i, time_us in pairs}


@pytest.fixture(scope="module")
def model():
    return kr.fit(FRAME, **NAMES, instance="instance", time="time_us", recipe="quick")


def test_a_fitted_model_ranks_unseen_problems_and_leaves_no_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("HOME", "KERNELRANK_CACHE", "KERNELRANK_STORE", "TMPDIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    fitted = kr.fit(FRAME, **NAMES, recipe="quick")
    result = kr.evaluate(fitted, pd.concat([FRAME, UNSEEN]))
    assert not list(tmp_path.iterdir())
    assert result.problems == 14 and result.details["left_out"]["trained_on"] == 28
    assert result.regret.mean < result.fixed_order.mean / 2
    picked = UNSEEN.merge(
        result.picks, left_on=["rows", "columns", "instance"], right_on=["rows", "columns", "picked"]
    )
    best = UNSEEN.groupby(["rows", "columns"]).time_us.min().to_numpy()
    assert result.regret.mean == pytest.approx(np.mean(1 - best / picked.time_us))
    assert "Tested on 14 held-out problems" in str(result)
    fitted.save("m.krm")
    assert kr.load("m.krm").id == fitted.id and kr.evaluate("m.krm", UNSEEN).regret == result.regret


@pytest.mark.parametrize("recipe", ["quick", "default"])
def test_it_is_the_model_that_import_and_train_give(tmp_path, capsys, recipe):
    run = InProcess(capsys, Store(tmp_path / "store"))
    FRAME.to_parquet(tmp_path / "frame.parquet")  # a catalog is named for its file
    run("import", tmp_path / "frame.parquet", "--op", NAMES["op"], "--device", "MI355X")
    trained = run.json("train", "--revision", "latest", "--holdout", 0, "--recipe", recipe, "--no-mlflow")
    assert kr.fit(FRAME.sample(frac=1), **NAMES, device="MI355X", recipe=recipe).id == trained["id"]


RANDOM = np.random.default_rng(0)
EXTRAS = {"note": "x", "celsius": RANDOM.random(len(FRAME)), "lane": RANDOM.integers(99, size=len(FRAME))}
VARIANTS = {
    "shuffled": FRAME.sample(frac=1, random_state=0),
    "one index value": FRAME.set_axis(["a"] * len(FRAME)),
    "the problem as the index": FRAME.set_index(["rows", "columns"]),
    "an index that repeats a column": FRAME.set_index("instance", drop=False),
    "categoricals": pd.concat([FRAME, UNSEEN]).astype("category").iloc[: len(FRAME)],
    "nullable": FRAME.convert_dtypes(),
    "arrow": FRAME.convert_dtypes(dtype_backend="pyarrow"),
    "objects": FRAME.astype(object),
    "floats": FRAME.astype({"rows": float, "BLOCK": "float32", "num_warps": "uint8"}),
    "sparse": FRAME.astype({"rows": pd.SparseDtype(int, 1)}),
    "durations": FRAME.assign(latency=pd.to_timedelta(FRAME.time_us.round(3), "us")).drop(columns="time_us"),
    "milliseconds": FRAME.assign(time_ms=FRAME.time_us / 1000).drop(columns="time_us"),
    "odd objects": FRAME.assign(note=[object()] * len(FRAME), job=[{"a": 1}, 2] * (len(FRAME) // 2)),
    "a status": FRAME.assign(status="ok"),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("named", [(), ("problem", "knobs")], ids=["recognised", "named"])
def test_a_frames_form_does_not_matter_and_is_left_alone(variant, named):
    frame, before = VARIANTS[variant], VARIANTS[variant].copy()
    assert read(frame, **{name: NAMES[name] for name in named}) == pytest.approx(read(FRAME), abs=0.002)
    pd.testing.assert_frame_equal(frame, before)


@pytest.mark.parametrize("named", [("problem",), ("knobs",), ("problem", "knobs")])
@pytest.mark.parametrize("labelled", [True, False])
def test_a_list_of_columns_is_the_whole_list(named, labelled):
    frame = FRAME.assign(note="x", celsius=EXTRAS["celsius"], team="blue" if "problem" in named else None)
    if "knobs" in named:
        frame = frame.assign(registers=FRAME.BLOCK // 8, lane=EXTRAS["lane"] if "problem" in named else None)
        frame = frame.assign(name=FRAME["columns"].map("layer{}".format))
    if "problem" in named:
        frame = frame.assign(elements=FRAME.rows * FRAME["columns"])
    frame = frame if labelled else frame.drop(columns="instance")
    assert read(frame, **{name: NAMES[name] for name in named}) == read(FRAME)


def test_a_column_that_tells_rows_apart_is_not_dropped_in_silence(caplog):
    read(FRAME, problem=["dtype", "rows"], knobs=NAMES["knobs"])
    assert "rows that differ in 'columns' are taken for repeats" in caplog.text


def test_missing_times_and_bad_statuses_never_win():
    frame = FRAME.assign(status="ok").convert_dtypes()
    frame.loc[0, "time_us"] = pd.NA
    frame.loc[1, ["status", "time_us"]] = "wrong", 0.001
    assert list(read(frame).values()).count(math.inf) == 2
    checked = FRAME.assign(fine=FRAME.index > 2)
    assert list(read(checked, other={"fine": "correct"}).values()).count(math.inf) == 3


def test_lists_tuples_and_arrays_give_a_convolutions_extents():
    def conv(form):
        sizes = [form([size, size + 1]) for size in (7, 14) for _ in "ab"]
        fields = {"n": 8, "c": 16, "k": 32, "input": sizes, "filter": [form([3, 3])] * 4}
        outcome = {"instance": list("abab"), "tile_m": [16, 32] * 2, "time_us": [1.5, 2.5, 3.5, 4.5]}
        return pd.DataFrame(fields | {"stride": [1, 1, form([2, 1]), form([2, 1])]} | outcome)

    found = [read(conv(form), op="conv_fwd", dtype="bf16") for form in (list, tuple, np.array)]
    named = read(conv(list), op="conv_fwd", dtype="bf16", problem=["n", "c", "k", "input", "filter"])
    assert found[0] == found[1] == found[2] == named and len(named) == 4
    assert any('"input":[14,15]' in key and '"stride":[2,1]' in key for key, _ in named)


def test_a_saved_model_finds_unusual_columns_again(tmp_path, model):
    def own(frame):
        names = {"rows": "Batch Rows", "columns": "bytes", "instance": "which", "time_us": "took"}
        return frame.rename(columns=names).assign(
            which=frame.instance, took=frame.time_us / 1000, setup_ms=1.5
        )

    given = {"problem": ["Batch Rows", "bytes"], "instance": "which", "time": "took", "unit": "ms"}
    kr.fit(own(FRAME), **NAMES | given, recipe="quick").save(tmp_path / "m.krm")
    loaded = kr.load(tmp_path / "m.krm")
    picks = kr.evaluate(loaded, own(UNSEEN)).picks
    assert sorted(picks.best_us) == pytest.approx(sorted(kr.evaluate(model, UNSEEN).picks.best_us))
    ranking = loaded.sort({"op": NAMES["op"], "Batch Rows": 4, "bytes": 4096}, loaded.catalog.labels)
    assert (
        ranking[0].instance == picks.set_index(["Batch Rows", "bytes"]).picked[4, 4096]
        and not ranking.warnings
    )


def test_a_declared_operation_gives_the_problems_columns_tflops_and_regimes(tmp_path):
    fields = {"dtype": "type", "rows": "size", "columns": "size"}
    op = kr.Operation("scale", fields, {"flops": "rows * columns"}, regimes={"tall": "rows > 64"})
    kr.fit(FRAME.drop(columns="instance"), op=op, recipe="quick").save(tmp_path / "m.krm")
    result = kr.evaluate(tmp_path / "m.krm", UNSEEN.drop(columns="instance"))
    assert result.details["regimes"]["tall"]["problems"] == 7 and result.details["calibration"]
    with pytest.raises(kr.InputError, match="does not fit the declaration"):
        kr.fit(FRAME.drop(columns="dtype"), op=op)


def test_a_frame_without_labels_is_evaluated_by_its_knobs():
    fitted = kr.fit(FRAME.drop(columns="instance"), **NAMES, recipe="quick")
    assert "BLOCK=64,num_warps=1" in fitted.catalog.labels
    other = UNSEEN.drop(columns="instance").assign(lane=EXTRAS["lane"][: len(UNSEEN)])
    assert kr.evaluate(fitted, other).regret == kr.evaluate(fitted, other[other.columns[::-1]]).regret


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_an_export_that_pandas_has_read(tmp_path, capsys, suffix, model):
    run = InProcess(capsys, Store(tmp_path / "store"))
    UNSEEN.to_csv(tmp_path / "t.csv")
    run("import", tmp_path / "t.csv", "--op", NAMES["op"])
    run("export", "--out", tmp_path / f"e.{suffix}")
    exported = getattr(pd, f"read_{suffix}")(tmp_path / f"e.{suffix}")
    assert read(exported) == read(exported, problem=NAMES["problem"], knobs=NAMES["knobs"]) == read(UNSEEN)
    assert kr.evaluate(model, exported).regret.mean == pytest.approx(kr.evaluate(model, UNSEEN).regret.mean)


GEMMS = pd.DataFrame({"m": 64, "n": 64, "k": 64, "instance": ["a", "b"], "time_us": [1.5, 2.5]})


@pytest.mark.parametrize(
    ("frame", "given", "message"),
    [
        ("t.csv", {}, "frame must be a pandas DataFrame"),
        (FRAME[:0], {}, "frame has no rows"),
        (pd.concat([FRAME, FRAME.rows], axis=1), {}, "2 columns named 'rows'"),
        (FRAME, {"knobs": ["BLOK"]}, "knobs names 'BLOK'.*did you mean BLOCK"),
        (FRAME, {"time": "us"}, "time names 'us'"),
        (FRAME, {"problem": "rows", "knobs": "rows"}, "problem and knobs both name 'rows'"),
        (FRAME, {"recipe": "fast"}, "recipe must be one of"),
        (FRAME, {"seed": -1}, "seed must be"),
        (FRAME, {"holdout": 20}, "holdout must be"),
        (FRAME, {"op": 3}, "op must be"),
        (FRAME, {"dtype": "fp99"}, "dtype must be"),
        (FRAME, {"device": ","}, "device= ',' names no device"),
        (FRAME, {"max_nodes": 5}, "raise max_nodes="),
        (FRAME, {"recipe": "uhd_gen", "max_nodes": 500}, "no max_nodes=, warm_from= or roles="),
        (FRAME, {"columns": {"rows": "size?"}}, "columns= cannot take 'rows'"),
        (FRAME.drop(columns="time_us"), NAMES, "as in time=NAME"),
        (FRAME.rename(columns={"time_us": "latency"}), {}, "time='latency', unit='us'"),
        (FRAME.drop(columns="instance"), {}, "'rows' in knobs= or 'rows' in problem="),
        (FRAME.assign(op=["gelu", "silu"] * 84), {}, "holds gelu and silu: choose with op="),
        (FRAME.assign(op="gelu"), {"op": "silu"}, "holds gelu, not 'silu'"),
        (FRAME.assign(device=["MI355X", "MI300X"] * 84), {}, "pass pool=True"),
        (GEMMS, {}, "pass dtype=, such as dtype='bf16'"),
    ],
)
def test_errors_and_warnings_name_parameters_and_no_flag(frame, given, message, caplog):
    with pytest.raises(kr.InputError, match=message) as raised:
        kr.fit(frame, **given)
    assert "--" not in f"{raised.value} {caplog.text}"


def test_evaluate_refuses_what_cannot_test_the_model(model):
    with pytest.raises(kr.InputError, match=r"no unseen problem.*28 trained on.*holdout="):
        kr.evaluate(model, FRAME)
    with pytest.raises(kr.InputError, match="frame has no column 'columns'"):
        kr.evaluate(model, UNSEEN.drop(columns="columns"))
    with pytest.raises(kr.InputError, match="model must be a model or its file"):
        kr.evaluate(UNSEEN, model)


def test_every_flag_that_is_reworded_is_a_parameter():
    known = {*inspect.signature(kr.fit).parameters, *inspect.signature(kr.collect).parameters}
    flags = [f"--{name}" for name in [*parameters._FLAGS.split("|"), "column", "role", "instance"]]
    assert set(re.findall(r"(\w+)=", parameters.reworded(" ".join(flags)))) <= known
    assert "--" not in parameters.reworded(" ".join(flags))


def test_dtype_fills_in_where_the_operation_is_known_to_have_one(model, caplog):
    untyped = UNSEEN.drop(columns="dtype")
    assert read(untyped, op="rmsnorm", dtype="bf16") == read(UNSEEN, op="rmsnorm")
    assert kr.evaluate(model, untyped).picks.equals(kr.evaluate(model, UNSEEN).picks)
    declared = kr.Operation("layer_scale", {"dtype": "type", "rows": "size", "columns": "size"})
    assert kr.fit(untyped, op=declared, dtype="fp16", recipe="quick").choices["dtype"][0] == "fp16"
    assert "was not used" not in caplog.text
    assert read(untyped, dtype="bf16") == read(untyped)
    assert "dtype was not used" in caplog.text
