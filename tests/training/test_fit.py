import random
from dataclasses import replace

import lightgbm
import numpy as np
import pytest

from helpers.ranker import (
    DEVICE,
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
from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.records.measurement import Measurement, Status
from kernelrank.core.store.rows import to_table
from kernelrank.models.file import encode
from kernelrank.ops.parse import parse_problem
from kernelrank.training.data.loading import from_rows
from kernelrank.training.evaluation.evaluation import compare, evaluate
from kernelrank.training.ranker import boosting, network, parallel, teacher
from kernelrank.training.ranker.baseline import fit_baseline
from kernelrank.training.ranker.fit import fit
from kernelrank.training.ranker.hyperparameters import hyperparameters_for

CATALOG = tiled()


@pytest.fixture(scope="module")
def learning():
    return dataset(CATALOG, swept(CATALOG, gemms(100)))


@pytest.fixture(scope="module")
def unseen():
    return dataset(CATALOG, swept(CATALOG, gemms(300, seed=1)))


@pytest.fixture(scope="module")
def model(learning):
    return fit(learning)


def regret(model, data):
    return data.regret(data.scores(model)).mean()


def test_it_beats_the_baseline_by_far(model, learning, unseen):
    result = evaluate(model, unseen, {"baseline": fit_baseline(learning, rounds=150)})
    assert result["regret"]["mean"] < result["beside"]["baseline"]["regret"]["mean"] / 3
    assert result["regret"]["mean"] < 0.01
    assert model.trained_on == set(learning.ids)


def test_scores_are_tflops_and_calibration_moves_no_instance(model, unseen):
    assert model.calibrated
    assert evaluate(model, unseen)["calibration"]["median_error"] < 0.15
    ranking = replace(model, trees=boosting.leading(model.trees, model.training["ranking_trees"]))
    shift = (unseen.scores(model) - unseen.scores(ranking)).reshape(len(unseen), -1)
    assert np.ptp(shift, axis=1).max() < 1e-12 < np.ptp(shift)


def test_the_shortlist_covers_unseen_problems(model, unseen):
    shortlist = evaluate(model, unseen)["shortlist"]
    assert shortlist["coverage"] >= 0.9
    assert shortlist["mean_length"] < 4


@pytest.mark.exhaustive
def test_same_seed_same_bytes_on_any_number_of_threads(monkeypatch):
    rows = swept(CATALOG, gemms(20))
    monkeypatch.setattr(boosting, "_ROWS_PER_THREAD", 1)
    monkeypatch.setattr(parallel, "_CHUNK_ROWS", 1500)
    files = []
    for threads, seed in ((1, 0), (3, 0), (1, 1)):
        monkeypatch.setattr(parallel, "cores", lambda threads=threads: threads)
        random.Random(threads).shuffle(rows)
        data = dataset(CATALOG, rows)
        files.append([encode(fit(data, seed)), encode(fit_baseline(data, seed, rounds=10))])
    assert files[0] == files[1]
    assert not set(files[0]) & set(files[2])


def test_meaningless_knob_names_are_searched_for_their_roles():
    catalog = tiled(("q", "p"))
    model = fit(dataset(catalog, swept(catalog, gemms(100))), quick=True)
    assert model.training["roles"] == {"tile_m": "q", "tile_n": "p"}
    assert regret(model, dataset(catalog, swept(catalog, gemms(200, seed=1)))) < 0.015


def test_an_unknown_operation_gets_quotients_and_no_tflops():
    catalog = Catalog("rows", "scan", tuple(Instance(str(size), {"p": size}) for size in (24, 32, 40, 56)))

    def timed(lengths):
        problems = {n: parse_problem({"op": "scan", "length": n}) for n in lengths}
        times = {p: {x: -(-n // int(x)) * int(x) for x in catalog.labels} for n, p in problems.items()}
        return dataset(catalog, listed(times))

    model = fit(timed(range(20, 300, 2)), quick=True)
    assert model.training["launch"]["steps a block"]["expression"] == "ceil_div(length, p)"
    assert not model.calibrated
    assert regret(model, timed(range(21, 300, 2))) < 0.005


@pytest.mark.parametrize("limit", [100, 700, 3000])
def test_max_nodes_is_kept(learning, unseen, limit):
    small = fit(learning, quick=True, max_nodes=limit)
    assert limit / 3 < len(small.trees.feature) <= limit
    assert regret(small, unseen) < 0.15


def test_every_plan_keeps_its_limit():
    for cases in (1, 20, 500, 5000, 200_000):
        for quick in (False, True):
            hyper = hyperparameters_for(cases, cases * 100, quick)
            assert all(
                hyper.within(limit).nodes <= limit for limit in [*range(100, 400), 1000, 12_345, 10**5]
            )
    with pytest.raises(InputError, match="--max-nodes"):
        hyper.within(99)


def test_a_warm_start_helps_a_new_device_with_few_problems(model):
    other = DeviceInfo("Newer GPU", "gfx950", 96)
    few, test = (
        dataset(CATALOG, swept(CATALOG, gemms(n, seed), other), other) for n, seed in ((8, 2), (200, 3))
    )
    warmed = fit(few, quick=True, warm_from=model)
    assert regret(warmed, test) < regret(fit(few, quick=True), test) / 2
    assert warmed.trained_on == model.trained_on | set(few.ids)
    assert warmed.devices == (other,)


def test_one_model_covers_two_devices_and_two_types():
    devices, catalog = (DEVICE, DeviceInfo("Big GPU", "gfx950", 304)), lettered("abcd")
    winners = dict(zip([(d, t) for d in devices for t in ("fp16", "bf16")], "abcd", strict=True))
    sources = [
        (
            revision_of(catalog, device),
            to_table(listed({p: dict.fromkeys("abcd", 9) | {x: 5} for p in problems})),
        )
        for (device, dtype), x in winners.items()
        for problems in [gemms(15, dtype=dtype)]
    ]
    model = fit(from_rows(sources, pool=True), quick=True)
    for (device, dtype), winner in winners.items():
        assert model.sort(gemm(100, dtype=dtype), device=device)[0].instance == winner


def test_failures_and_partial_problems_train_and_a_cheat_is_shunned():
    rows = [
        Measurement(row.problem, row.instance, Status.WRONG, reason="drops the tail")
        if row.instance == "t16x16"
        else replace(row, candidates=16)
        for i, row in enumerate(swept(CATALOG, gemms(40)))
        if row.instance != "t128x128" and i % 5
    ]
    rows += listed({gemm(3): {"t16x16": Status.CRASHED}, gemm(5): {"t32x32": 4}})
    model = fit(dataset(CATALOG, rows), quick=True)
    assert all(model.sort(problem)[0].instance != "t16x16" for problem in gemms(30, seed=4))
    assert model.unmeasured == ("t128x128",)
    assert model.training["partial_problems"] == 40
    assert model.shortlist_gap is None


def test_12000_candidates_and_one_both_train_and_all_are_scored():
    catalog = tiled(sizes=range(8, 118))
    rows = [*swept(catalog, [gemm(700, 900, 512), gemm(2000, 90, 512)]), *listed({gemm(1): {"t8x8": 3}})]
    random.Random(0).shuffle(rows)
    model = fit(dataset(catalog, rows), quick=True)
    problem = gemm(800, 800, 512)
    comparison = compare(model, dataset(catalog, swept(catalog, [problem])))
    assert len(comparison.scores["model"]) == len(catalog.instances) > 12_000
    assert comparison.test.best_us == [min(formula_us(problem, instance) for instance in catalog.instances)]
    assert comparison.regret() < 0.3


def test_labels_tell_a_small_loss_from_a_large_one():
    """`a` wins most often by 2% and otherwise takes twice the time, and nothing shows which it will be."""
    outcomes = {gemm(m): {"a": 200 if m % 4 == 0 else 98, "b": 100} for m in range(1001, 1081)}
    outcomes = dict(zip(outcomes, random.Random(0).sample(list(outcomes.values()), 80), strict=True))
    model = fit(dataset(lettered("ab"), listed(outcomes)), quick=True, max_nodes=100)
    assert sum(model.sort(gemm(m))[0].instance == "b" for m in range(1001, 1081)) > 60


def test_instances_with_equal_knobs_are_told_apart_unless_an_engine_could_not():
    catalog = Catalog("bare", "gemm", (Instance("a"), Instance("b")))
    rows = listed({gemm(m): {"a": 2, "b": 3 if m < 300 else 1} for m in range(10, 600, 10)})
    model = fit(dataset(catalog, rows), quick=True)
    assert [model.sort(gemm(m))[0].instance for m in (55, 555)] == ["a", "b"]
    assert fit(dataset(replace(catalog, engine={"id": "x"}), rows), quick=True).catalog.knob_names == ()


@pytest.mark.parametrize("outcomes", [{"a": 1}, {"a": 1, "b": 1}, {"a": 2, "b": 1, "c": Status.CRASHED}])
@pytest.mark.parametrize("count", [1, 3])
def test_the_least_data_still_gives_a_model(outcomes, count):
    data = dataset(lettered(), listed({gemm(m + 1): outcomes for m in range(count)}))
    for fitted in (fit(data), fit_baseline(data, rounds=2)):
        fitted.trees.validate(len(fitted.features))
        assert np.isfinite([entry.score for entry in fitted.sort(gemm(9))]).all()
    assert regret(fit(data, quick=True), data) == 0


def test_trees_score_as_lightgbm_does():
    rows = np.random.default_rng(0).normal(size=(400, 4)) * [1, 1e9, 1e-9, 1]
    booster = lightgbm.train(
        {"verbose": -1, "num_threads": 1}, lightgbm.Dataset(rows, np.sign(rows).sum(axis=1)), 20
    )
    assert (boosting.to_ensemble(booster).predict(rows) == booster.predict(rows, num_threads=1)).all()


def test_the_network_descends_its_loss(learning):
    features = {name: f"${name}" for name in ("kernel.tile_m", "kernel.tile_n", "m", "n", "k")}
    networks = teacher.Networks(learning, features, 1, 0)
    before = np.corrcoef(networks(learning), network.log_speed(learning))[0, 1]
    networks.learn(learning, 200)
    assert learning.regret(networks(learning)).mean() < 0.06
    assert np.corrcoef(networks(learning), network.log_speed(learning))[0, 1] > max(before, 0.5)
