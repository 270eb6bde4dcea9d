"""Tables that hold only each problem's best instance, and the baselines that go with them."""

import json
import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import kernelrank as kr
from helpers.ranker import (
    InProcess,
    dataset,
    formula_us,
    gemm,
    gemms,
    lettered,
    listed,
    revision_of,
    swept,
    tiled,
)
from kernelrank.core.errors import InputError
from kernelrank.core.records.catalog import Catalog, Instance
from kernelrank.core.store.rows import conform, to_table
from kernelrank.core.store.store import Store
from kernelrank.formats.timings.read import read_timings
from kernelrank.training.data.loading import from_rows
from kernelrank.training.evaluation import metrics, text
from kernelrank.training.evaluation.evaluation import beats, beats_fixed_order, evaluate
from kernelrank.training.evaluation.nearest_shape import nearest_shape
from kernelrank.training.train import Settings, fit_model

CATALOG, QUICK = tiled(), Settings(recipe="quick")
MOE = "E=8,N={},device_name=AMD_Instinct_MI355X.json"


def best(problem, catalog=CATALOG):
    return min(catalog.instances, key=lambda instance: formula_us(problem, instance))


def winners(problems, catalog=CATALOG, choose=best):
    labels = [choose(problem, catalog).label for problem in problems]
    columns = {"problem": [p.key for p in problems], "instance": labels, "status": ["winner"] * len(labels)}
    return revision_of(catalog.subset(set(labels))), conform(pa.table(columns))


def regret(model, test):
    return test.regret(test.scores(model)).mean()


@pytest.fixture(scope="module")
def test_set():
    return dataset(CATALOG, swept(CATALOG, gemms(150, seed=1)))


def test_winners_alone_beat_the_nearest_shape_and_report_agreement(test_set):
    data = from_rows([winners(gemms(300))], winners=True)
    model = fit_model(data, 0.2, QUICK)
    nearest = nearest_shape([data.winners], test_set, metrics.fixed_order(test_set))
    assert regret(model, test_set) < 0.5 * test_set.regret(nearest).mean()

    held = [p for p in gemms(300) if not model.has_seen(p)]
    agreement = np.mean([model.sort(p)[0].instance == best(p).label for p in held])
    assert model.evaluation["regret"] is None
    assert model.evaluation["agreement"]["mean"] == pytest.approx(agreement)
    assert beats_fixed_order(model) is beats_fixed_order(model, data) is True
    assert not model.calibrated

    # The test set also has instances that never won, which `sort` does not offer.
    assert len(model.catalog.instances) < len(CATALOG.instances)
    picked = [formula_us(p, CATALOG[model.sort(p)[0].instance]) for p in test_set.problems]
    assert np.isneginf(test_set.scores(model)).any()
    assert evaluate(model, test_set)["regret"]["mean"] == pytest.approx(
        np.mean(1 - test_set.best_us / picked), abs=1e-3
    )


def test_repeating_a_few_training_winners_does_not_beat_a_fixed_order():
    instances = iter(CATALOG.instances)
    data = from_rows([winners(gemms(12), choose=lambda p, c: next(instances))], winners=True)
    result = fit_model(data, 0.4, QUICK).evaluation
    assert 2 < result["problems"] < 10
    assert result["beats_fixed_order"] is False


def test_noise_seldom_beats_a_fixed_order():
    regrets = np.random.default_rng(0).uniform(0, 0.5, (400, 2, 30))
    assert np.mean([beats(*pair) for pair in regrets]) < 0.07
    assert all(beats(ours / 5, theirs) for ours, theirs in regrets)


def test_winners_under_other_labels_add_to_a_few_timed_problems(test_set):
    renamed = replace(CATALOG, instances=tuple(replace(i, label=f"{i.label}!") for i in CATALOG.instances))
    timed = revision_of(CATALOG, compiler="stated"), to_table(swept(CATALOG, gemms(300)[:6]))
    data = from_rows([winners(gemms(300), renamed), timed], winners=True)
    assert data.catalog.labels == CATALOG.labels
    assert (len(data), len(data.winners)) == (6, len(gemms(300)) - 6)
    mixed, alone = (fit_model(some, 0, QUICK) for some in (data, from_rows([timed])))
    assert regret(mixed, test_set) < 0.5 * regret(alone, test_set)


@pytest.mark.parametrize("holdout", [0, 0.3])
def test_a_model_that_picks_one_kernel_says_so(holdout):
    always = fit_model(
        from_rows([winners(gemms(80), choose=lambda p, c: c.instances[0])], winners=True), holdout, QUICK
    )
    assert beats_fixed_order(always) is False
    assert not holdout or "no better than one fixed order" in text.evaluation(always.evaluation)


def test_a_frame_with_one_row_a_problem_is_taken_as_winners(caplog):
    def frame(problems):
        return pd.DataFrame(
            {**p.fields, "instance": best(p).label, **best(p).knobs, "time_us": formula_us(p, best(p))}
            for p in problems
        )

    model = kr.fit(frame(gemms(150)), recipe="quick", device="MI355X")
    assert "taken as their winner" in caplog.text
    result = kr.evaluate(model, frame(gemms(60, seed=1)))
    assert result.agreement == (result.picks.picked == result.picks.best).mean() > 0.5
    assert math.isnan(result.regret.mean)
    assert result.picks.best_us.isna().all()


def test_what_needs_times_refuses_winners():
    with pytest.raises(InputError, match="only each problem's winner"):
        from_rows([winners(gemms(5))])
    with pytest.raises(InputError, match="needs every instance's time"):
        fit_model(from_rows([winners(gemms(5))], winners=True), 0, Settings(recipe="uhd_gen"))


def test_the_nearest_shape_goes_by_ratios_and_passes_over_a_winner_that_has_no_row():
    outcomes = {
        gemm(16): {"a": 1, "b": 2},
        gemm(1024): {"a": 2, "b": 1},
        gemm(200, dtype="bf16"): {"c": 1, "a": 2},
    }
    tuned = dataset(lettered(), listed(outcomes))
    asked = {
        gemm(200): dict.fromkeys("abc", 1),
        gemm(100): dict.fromkeys("abc", 1),
        gemm(900): dict.fromkeys("ac", 1),
    }
    test = dataset(lettered(), listed(asked))
    picks = test.instance[test.picks(nearest_shape([tuned], test, np.zeros(3)))]
    assert {p.fields["m"]: "abc"[i] for p, i in zip(test.problems, picks, strict=True)} == {
        200: "b",
        100: "a",
        900: "a",
    }


def test_uhd_gens_recipe_is_given_the_identity_of_instances_without_knobs():
    catalog = Catalog("named", "gemm", tuple(map(Instance, "abc")))
    data = dataset(catalog, listed({p: {"a": 9, "b": 1, "c": 3} for p in gemms(30)}))
    assert fit_model(data, 0.3, Settings(recipe="uhd_gen")).evaluation["regret"]["max"] == 0


def config(size):
    return {"BLOCK_SIZE_M": size, "BLOCK_SIZE_N": 64, "num_warps": 4}


def test_vllm_files_are_stored_exported_and_learned_from_with_no_time(capsys, tmp_path):
    store = Store(tmp_path / "store")
    run, files = InProcess(capsys, store), [tmp_path / MOE.format(n) for n in (512, 1024)]
    for file, sizes in zip(files, ((16, 64), (32, 128)), strict=True):
        configs = {str(m): config(sizes[m > 200]) for m in range(1, 400, 9)}
        file.write_text(json.dumps({"triton_version": "3.6.0", **configs}))
    imported = run.json("import", *files)
    assert (imported["problems"], imported["rows"]) == (90, 90)
    assert store.revision("latest").conditions.device.arch == "gfx950"
    assert {pq.read_metadata(p).metadata[b"version"] for p in store.root.glob("datasets/*/part-*")} == {b"2"}
    assert run.json("revisions")["revisions"][0]["failed"] == 0

    run("export", "--revision", "latest", "--out", tmp_path / "out.csv")
    exported = pd.read_csv(tmp_path / "out.csv")
    assert set(exported.status) == {"winner"}
    assert exported.time_us.isna().all()
    assert (
        InProcess(capsys, Store(tmp_path / "again")).json("import", tmp_path / "out.csv")["revision"]
        == imported["revision"]
    )

    assert "only each problem's winner" in run.error("prune", "--revision", "latest")
    trained = run.json("train", "--revision", "latest", "--recipe", "quick", "--no-mlflow")
    assert trained["agreement"]["mean"] > 0.8 > trained["agreement"]["beside"]["fixed_order"]["mean"]
    assert run.json("evaluate", "latest", "--region", "tokens > 200")["problems"] < trained["problems"]
    run("report", "latest", "--out", tmp_path / "report.html")
    assert "nearest tuned shape" in (tmp_path / "report.html").read_text()


def test_a_block_gemm_file_takes_its_problem_from_its_name(tmp_path):
    file = (
        tmp_path / "N=576,K=7168,device_name=AMD_Instinct_MI300X,dtype=fp8_w8a8,block_shape=[128, 128].json"
    )
    file.write_text(json.dumps({"8": config(16), "many": config(32), "9": [], "16": config("16")}))
    (imported,) = read_timings(file)
    assert json.loads(imported.rows["problem"][0].as_py()) == {
        "op": "gemm", "dtype": "fp8_fnuz", "dtype_c": "bf16", "m": 8, "n": 576, "k": 7168, "batch": 1, "trans": "TN",
        "scaling": "1x128/128x128",
    }  # fmt: skip
    assert [instance.knobs for instance in imported.revision.catalog.instances] == [config(16)]
    assert [entry.place for entry in imported.unread] == ["key 'many'", "key '9'"]
    with pytest.raises(InputError, match="give it back its name"):
        read_timings(file.rename(tmp_path / "tuned.json"))
