from dataclasses import replace

import numpy as np
import pytest

from helpers.ranker import gemm, lettered, listed, picking, stored
from kernelrank.core.store.store import Store
from kernelrank.training.data.loading import load_dataset
from kernelrank.training.registry.gate import Traffic, describe, gate, objections


def regrets(random, count, missed):
    """Like real ones: most picks are the best, and the misses have a long tail."""
    return (random.random(count) < missed) * random.exponential(0.04, count)


def refused(count, ours, theirs):
    random = np.random.default_rng(0)
    return np.mean(
        [bool(objections(regrets(random, count, ours), regrets(random, count, theirs))) for _ in range(40)]
    )


@pytest.mark.parametrize("count", [12, 30])
def test_on_few_problems_a_better_model_passes_and_a_harmful_one_does_not(count):
    assert refused(count, 0.2, 0.35) <= 0.1
    assert refused(count, 1, 0.15) >= 0.85


def test_one_failed_pick_is_never_chance():
    theirs = np.full(8, 0.3)
    assert "failed pick" in objections(np.array([0.0] * 7 + [1]), theirs)[0]


def test_a_worse_tail_is_refused_under_a_better_mean():
    ours, theirs = np.array([0.0] * 360 + [0.15] * 40), np.full(400, 0.03)
    assert objections(ours, theirs) == ["its tail is worse, with a p95 regret of 0.1500 against 0.0300"]


def two_models(tmp_path, times):
    """The timings of 100 problems, and models that pick `a` and `b`. On 50 more, both rightly pick `c`."""
    store, catalog = Store(tmp_path), lettered("abc")
    outcomes = {gemm(m): dict(zip("abc", (*times(m), 200), strict=True)) for m in range(1, 101)}
    outcomes |= {gemm(m): {"a": 200, "b": 200, "c": 100} for m in range(101, 151)}
    data = load_dataset(store, [stored(store, catalog, listed(outcomes))])
    return data, *(picking(catalog, f"kernel.number == ({number} if m <= 100 else 2)") for number in range(2))


def test_gains_on_new_shapes_do_not_hide_a_loss_on_earlier_ones(tmp_path):
    data, current, model = two_models(tmp_path, lambda m: (100, 102) if m <= 40 else (130, 100))
    outcome = gate(model, replace(current, ranges={"m": [1, 20]}), data)
    assert outcome["regret"]["mean"] < outcome["current_regret"]["mean"] / 10
    assert "in the current model's training range" in outcome["objections"][0]
    assert not gate(model, current, data)["objections"]
    assert gate(model, current, data, traffic=Traffic(new=[gemm(m) for m in range(41, 101)]))["objections"]


def test_a_loss_on_the_shape_that_takes_most_of_the_time_is_refused_even_if_both_trained_on_it(tmp_path):
    data, *models = two_models(tmp_path, lambda m: (100, 108) if m == 7 else (110, 100))
    current, model = (replace(each, trained_on=frozenset([gemm(7).id])) for each in models)
    launches = {gemm(m): 1 for m in range(1, 101)}
    assert not gate(model, current, data, traffic=Traffic.of(launches, data))["objections"]
    outcome = gate(model, current, data, traffic=Traffic.of(launches | {gemm(7): 900}, data))
    assert outcome["served"]["regret"] == pytest.approx(900 / 999 * 8 / 108)
    assert "weighted by their time" in outcome["objections"][0]


def test_even_a_first_model_must_beat_a_fixed_order(tmp_path):
    data, model, _ = two_models(tmp_path, lambda m: (100, 110))
    assert not gate(model, None, data)["objections"]
    outcome = gate(picking(data.catalog, "kernel.number == 0"), None, data)
    assert outcome["objections"] == ["it is no better than one fixed order of the instances"]
    assert "best fixed order" in describe("gemm", outcome)


def test_one_bad_problem_does_not_hold_up_a_large_gain_in_served_time(tmp_path):
    data, current, model = two_models(tmp_path, lambda m: (100, 900) if m == 7 else (120, 100))
    assert "worst miss" in gate(model, current, data)["objections"][0]
    traffic = Traffic.of({gemm(m): 1 for m in range(8, 101)}, data)
    assert not gate(model, current, data, traffic=traffic)["objections"]
