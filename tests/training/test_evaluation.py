from dataclasses import replace

import numpy as np
import pytest

from helpers.ranker import dataset, gemm, lettered, listed, picking
from kernelrank.core.errors import InputError
from kernelrank.core.records.catalog import Catalog, Instance
from kernelrank.core.records.measurement import Status
from kernelrank.models.policy import load_policy
from kernelrank.ops.parse import parse_problem
from kernelrank.training.evaluation import metrics
from kernelrank.training.evaluation.evaluation import compare, evaluate, results

CATALOG = lettered()
PICKS_A = picking(CATALOG, "kernel.number == 0")


def data_of(*rows):
    return dataset(CATALOG, listed({gemm(m + 1): row for m, row in enumerate(rows)}))


def test_figures_by_hand():
    data = data_of({"a": 10, "b": 8, "c": 5}, {"a": 100, "b": 200}, {"a": 50, "b": 49, "c": 60})
    result = evaluate(PICKS_A, data)
    assert result["regret"]["mean"] == pytest.approx((0.5 + 0 + 0.02) / 3)
    assert result["regret"]["max"] == 0.5
    assert result["above_5_percent"] == pytest.approx(1 / 3)
    assert result["top_k"]["2"] == pytest.approx((1 - 5 / 8) / 3)
    assert result["workload_regret"] == pytest.approx(1 - 154 / 160)
    assert result["regimes"] == {"small": {"problems": 1, "mean": 0.5}}
    assert [(w["picked"], w["best"], w["best_ranked"]) for w in result["worst"]] == [
        ("a", "c", 3),
        ("a", "b", 2),
    ]
    weighted = results(compare(PICKS_A, data), {gemm(1): 10, gemm(2): 1})
    assert weighted["workload_regret"] == pytest.approx(1 - 150 / 200)


def test_a_constant_score_looks_bad_on_best_first_rows():
    data = data_of({"c": 1, "b": 2, "a": 4}, {"b": 1, "c": 2, "a": 4})
    assert evaluate(picking(CATALOG, "kernel.number < 0"), data)["regret"]["mean"] == 0.75


def test_ties_go_as_in_serving():
    catalog = replace(CATALOG, instances=(*CATALOG.instances[:2], replace(CATALOG["c"], priority=1)))
    model = picking(catalog, "kernel.number > 0")
    result = evaluate(model, dataset(catalog, listed({gemm(1): {"a": 1, "b": 2, "c": 4}})))
    assert result["worst"][0]["picked"] == model.sort(gemm(1))[0].instance == "c"


def test_failures_are_charged_and_every_problem_and_row_is_counted():
    data = data_of(
        {"a": Status.WRONG, "b": 5},
        {"a": 1, "b": 5},
        {"a": 1},
        {"a": 9, "b": 1, "c": Status.SKIPPED},
        {"a": Status.CRASHED, "b": Status.REFUSED},
        {"a": 9, "b": 1},
    )
    result = evaluate(picking(CATALOG, "kernel.number == 0", trained_on=[gemm(6)]), data)
    assert (result["problems"], result["regret"]["mean"], result["failed_picks"]) == (2, 0.5, 1)
    assert result["left_out"] == {
        "trained_on": 1,
        "not_selected": 0,
        "partial": 1,
        "one_candidate": 1,
        "all_failed": 1,
    }
    assert result["rows"] == {"ok": 8, "wrong": 1, "refused": 1, "crashed": 1, "skipped": 1}


def test_a_trained_on_problem_is_never_tested():
    data = data_of({"a": 1, "b": 2}, {"a": 2, "b": 1})
    with pytest.raises(InputError, match="2 trained on"):
        evaluate(picking(CATALOG, "true", trained_on=data.problems), data)
    other = picking(CATALOG, "kernel.number == 1", trained_on=[gemm(2)])
    beside = evaluate(PICKS_A, data, {"promoted": other})["beside"]["promoted"]
    assert (beside["problems"], beside["behind"]["mean"]) == (1, 0.5)
    notes = evaluate(PICKS_A, data, {"shipped": picking(CATALOG, "true", trained_on=None)})["notes"]
    assert any("overlap with the shipped model's training problems is unknown" in note for note in notes)


def test_the_fixed_order_is_learned_on_the_training_problems():
    data = data_of({"a": 2, "b": 1}, {"a": 1, "b": 2}, {"a": 1, "b": 2})
    result = evaluate(picking(CATALOG, "true", trained_on=[gemm(1)]), data)
    assert result["beside"]["fixed_order"]["regret"]["mean"] == 0.5


def test_the_fixed_order_puts_a_specialist_before_the_generalist():
    data = data_of(*[{"a": 2, "b": 3, "c": 1}] * 6, *[{"a": 1, "b": 2}] * 20)
    assert data.regret(metrics.fixed_order(data)[data.instance]).max() == 0


def test_a_new_instance_is_scored_from_its_knobs():
    grown = Catalog("grown", "gemm", (*CATALOG.instances, Instance("new", {"number": 9})))
    data = dataset(grown, listed({gemm(1): {"a": 2, "new": 1}}))
    assert evaluate(picking(CATALOG, "kernel.number > 5"), data)["regret"]["mean"] == 0


def test_a_ban_shows_its_cost(tmp_path):
    (tmp_path / "policy.toml").write_text('[[ban]]\ninstance = "a"\nwhen = "m == 2"\n')
    comparison = compare(
        PICKS_A, data_of(*[{"a": 1, "b": 2}] * 2), policy=load_policy(tmp_path / "policy.toml")
    )
    assert results(comparison)["beside"]["with_policy"]["behind"]["mean"] == 0.25


def test_the_noise_floor_is_one_timings_winner_measured_by_the_other():
    assert metrics.noise_floor(data_of(*[{"a": [10, 10], "b": [20, 21]}] * 12))["mean"] == 0
    flipping = metrics.noise_floor(data_of(*[{"a": [10, 10], "b": [8, 12.5]}] * 12))
    assert flipping == {"mean": pytest.approx(0.2), "problems": 12}
    assert metrics.noise_floor(data_of(*[{"a": 10, "b": 11}] * 12)) is None


def test_the_interval_matches_the_standard_error():
    values = np.random.default_rng(1).exponential(size=900)
    half = 1.96 * values.std() / 30
    assert metrics.interval(values) == pytest.approx(
        [values.mean() - half, values.mean() + half], abs=half / 8
    )


def test_conv_regimes():
    base = {"op": "conv_fwd", "dtype": "fp16", "layout": "NHWC", "n": 1, "c": 8, "k": 8, "input": [9, 9]}
    changes = {"1x1": {"filter": [1, 1]}, "strided": {"stride": [1, 2]}, "grouped": {"groups": 2}}
    changes |= {"depthwise": {"groups": 8}, "dilated": {"dilation": [2, 2]}}
    problems = {name: parse_problem(base | {"filter": [3, 3]} | change) for name, change in changes.items()}
    data = dataset(replace(CATALOG, op="conv_fwd"), listed({p: {"a": 50} for p in problems.values()}))
    assert {name: data.cases(kind).problems for name, kind in metrics.regimes(data).items()} == {
        name: (problem,) for name, problem in problems.items()
    }
