"""Timings that can be trusted: host delay, drift, caches and a timer that lies."""

import random
from dataclasses import replace

import numpy as np
import pytest

from helpers.faults import Bench, stored_rows
from helpers.modelled_device import ModelledDevice, in_process
from kernelrank.collector.rig import INPUTS
from kernelrank.core.errors import InputError
from kernelrank.core.store.store import Store
from kernelrank.training.data.loading import load_dataset
from kernelrank.training.evaluation import metrics


class Drifting(ModelledDevice):
    """Its clock slows by 15% over the first 40 launches."""

    def matvec_us(self, call):
        return call.cost_us * (1 + 0.15 * min(self.matvecs / 40, 1))


@pytest.mark.parametrize("order", [1, -1])
def test_drift_and_catalog_order_do_not_decide_the_winner(kernelrank, order):
    bench, instances = Bench(kernelrank), [(f"k{i}", ("good", 1000 * 1.05**i)) for i in range(6)]
    with in_process(Drifting):
        bench.collect(dict(instances[::order]))
    assert min(bench.rows(), key=lambda row: row["time_us"])["instance"] == "k0"


def test_repeats_go_to_near_winners_and_a_hopeless_kernel_gets_one_launch(kernelrank):
    launched = []

    class Counting(ModelledDevice):
        def matvec_us(self, call):
            launched.append(call.cost_us)
            return call.cost_us

    bench = Bench(kernelrank)
    costs = {"best": 1000, "twin": 1003, "behind": 1300, "hopeless": 300_000}
    with in_process(Counting):
        bench.collect({label: ("good", cost) for label, cost in costs.items()})
    assert launched.count(costs["hopeless"]) == 1
    rows = bench.by_label()
    assert [rows[label]["samples"] for label in costs] == [11, 11, 1, 1]
    assert [rows[label]["lower_bound"] for label in costs] == [False, False, False, True]
    assert rows["best"]["spread"] is not None


def test_cold_caches_name_another_winner_in_another_revision(kernelrank):
    bench, revisions, times = Bench(kernelrank), [], {}
    for mode in ("warm", "cold"):
        with in_process():
            instances = {"cache_bound": ("cache_bound", 100), "steady": ("good", 120)}
            revisions.append(bench.collect(instances, "--cache", mode)["revision"])
        rows = stored_rows(bench.store, revisions[-1])
        assert [(row["cache"], row["lower_bound"]) for row in rows] == [(mode, False)] * 2
        times[mode] = {row["instance"]: round(row["time_us"]) for row in rows}
    assert times == {
        "warm": {"cache_bound": 100, "steady": 120},
        "cold": {"cache_bound": 100 + ModelledDevice.MISS_US, "steady": 120},
    }
    with pytest.raises(InputError, match="mix cold and warm"):
        load_dataset(Store(bench.store), revisions, pool=True)


def test_near_ties_count_as_tied_and_retiming_gives_a_noise_floor(kernelrank):
    noise = random.Random(0)

    class Noisy(ModelledDevice):
        def matvec_us(self, call):
            return call.cost_us * noise.gauss(1, 0.02)

    bench, instances = Bench(kernelrank), {"a": ("good", 300), "b": ("good", 301), "far": ("good", 400)}
    with in_process(Noisy):
        for flags in ([], ["--again"]):
            bench.collect(instances, *flags, shapes=40)
    data = load_dataset(Store(bench.store), ["latest"])
    loss = {label: np.median(1 - data.speed[data.instance == i]) for label, i in data.catalog.index.items()}
    assert max(loss["a"], loss["b"]) < metrics.NEAR < loss["far"]
    assert {"a", "b"} <= {data.catalog.labels[i] for i in data.instance[data.speed == 1]}
    assert np.median([row["samples"] for row in bench.rows() if row["instance"] == "b"]) == 11
    assert 0 < metrics.noise_floor(data)["mean"] < 0.1


def test_inputs_are_seeded_random_and_finite_and_their_recipe_is_recorded(kernelrank):
    bench, inputs = Bench(kernelrank), []
    for seed in (0, 0, 1):
        run = bench.collect({"spy": ("records", 0)}, "--again", "--seed", seed, depth=500)["run"]
        inputs.append(np.fromfile(kernelrank.folder / "inputs", np.float32))
    assert (inputs[0] == inputs[1]).all() and (inputs[0] != inputs[2]).mean() > 0.9
    assert abs(inputs[0].mean()) < 0.1 and abs(inputs[0].std() - 1) < 0.1
    store = Store(bench.store)
    revision = store.revision("latest")
    assert (revision.conditions.inputs, store.run_options(revision.id)[run]["seed"]) == (INPUTS, 1)
    assert replace(revision, conditions=replace(revision.conditions, inputs="zeros")).id != revision.id


def test_impossible_readings_are_retaken_or_marked_but_never_clamped(kernelrank, hip_env):
    bench = Bench(kernelrank, "hip", hip_env)
    instances = {f"k{i}": ("good", 200) for i in range(6)}
    bench.collect(instances, env={"STANDIN_DEAD_TIMER": "5"})
    assert all(row["time_us"] >= 200 for row in bench.rows())
    for store, options in (("dead", {"env": {"STANDIN_DEAD_TIMER": "1"}}), ("peak", {"flops": 10**15})):
        bench.collect(instances, "--store", store, code=1, **options)
        assert {(r["status"], r["time_us"]) for r in stored_rows(kernelrank.folder / store)} == {
            ("invalid", None)
        }


def test_a_card_that_is_always_slow_gives_flagged_rows(kernelrank, hip_env):
    bench = Bench(kernelrank, "hip", hip_env | {"STANDIN_CARDS": "2", "STANDIN_SLOW_CARD": "1"})
    bench.collect({"good": ("good", 20)}, env={"HIP_VISIBLE_DEVICES": "0"})
    bench.collect({"good": ("good", 20)}, shapes=2, env={"HIP_VISIBLE_DEVICES": "1"})
    assert {row["card"]: row["flags"] for row in bench.rows()} == {
        "0000:a0:00.0": "",
        "0000:a1:00.0": "slow-device",
    }


def test_a_shape_cut_short_keeps_the_incumbent_and_is_completed_later(kernelrank):
    bench, instances = Bench(kernelrank), {f"k{9 - i}": ("good", 20_000) for i in range(10)}
    asked = bench.collect(instances, "--shape-seconds", "0.03")["requested"]
    assert bench.statuses()["k9"] == "ok"
    assert asked["measured"] + asked["skipped"] == asked["pairs"] == 10
    assert asked["reasons"] == {"skipped: the problem's time ran out": asked["skipped"]}
    assert {row["candidates"] for row in bench.rows()} == {10}
    rest = bench.collect(instances)
    assert (rest["timed"], rest["requested"]["measured"]) == (asked["skipped"], 10)
