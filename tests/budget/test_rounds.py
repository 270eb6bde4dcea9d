import csv
import random
from dataclasses import astuple

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers.budget import Formula, collect, cost_us, formula_us, gemms, tile, tiles, write_table
from helpers.faults import Bench, stored_rows
from kernelrank.collector.cost import forecast
from kernelrank.collector.replay import Replay
from kernelrank.core.errors import InputError
from kernelrank.core.store.rows import conform
from kernelrank.core.store.store import Store
from kernelrank.formats.timings.read import read_timings
from kernelrank.training.budget.amount import parse_budget
from kernelrank.training.data import splits
from kernelrank.training.data.loading import load_dataset

PROBLEMS, INSTANCES = gemms(200), tiles((16, 64))
EXHAUSTIVE_US = sum(4 * formula_us(p, i) for p in PROBLEMS for i in INSTANCES)


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("table") / "times.csv", PROBLEMS, INSTANCES)


def replay(table, store, budget, **flags):
    site = Replay(read_timings(table)[0])
    result = collect(site, store, site.problems, budget, **flags)
    return result, store.read(result["revision"]).to_pylist()


def recorded(table):
    with table.open() as file:
        return [
            row | {"time_us": float(row["time_us"]), "samples": int(row["samples"])}
            for row in csv.DictReader(file)
        ]


def pairs(rows):
    return sorted((row["problem"], row["instance"]) for row in rows)


@pytest.fixture(scope="module")
def replayed(table, tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("replayed"))
    return store, *replay(table, store, "20%")


def test_a_replay_spends_its_share_and_no_more(table, replayed):
    _, result, rows = replayed
    share = cost_us(rows) / cost_us(recorded(table))
    assert 0.19 < share <= 0.2
    assert result["budget"]["share"] == pytest.approx(share)
    assert result["budget"]["spent_s"] == pytest.approx(cost_us(rows) / 1e6)
    assert result["timed"] == result["rows"] == len(set(pairs(rows))) == result["requested"].measured


def test_only_random_whole_problems_are_test_problems(replayed):
    store, result, _ = replayed
    data = load_dataset(store, ["latest"])
    held = splits.holdout(data, splits.HOLDOUT)
    assert data.complete[held].all() and held.sum() == result["budget"]["judges"] >= 4
    assert (~data.complete).sum() == result["budget"]["partial"] > 100


def test_the_rounds_find_the_winners_of_partly_timed_problems(replayed):
    data = load_dataset(replayed[0], ["latest"])
    best = np.array(
        [min(formula_us(problem, instance) for instance in INSTANCES) for problem in data.problems]
    )
    assert data.sizes[~data.complete].mean() < len(INSTANCES) / 3
    assert (1 - best / data.best_us)[~data.complete].mean() < 0.01


def test_rerunning_spends_nothing_and_a_larger_budget_only_the_difference(table, store):
    first, rows = replay(table, store, "6%")
    assert replay(table, store, "6%")[0]["timed"] == 0
    more, rows = replay(table, store, "9%")
    assert more["rows"] == first["rows"] + more["timed"] == len(set(pairs(rows)))
    assert 0.085 < cost_us(rows) / cost_us(recorded(table)) <= 0.09
    assert replay(table, store, "100%")[0]["rows"] == 200 * 50


@pytest.mark.exhaustive
def test_times_that_were_not_paid_for_change_no_choice(table, store, tmp_path):
    _, rows = replay(table, store, "150ms")
    paid, lines = set(pairs(rows)), table.read_text().splitlines()
    every = [(problem.key, instance.label) for problem in PROBLEMS for instance in INSTANCES]
    # Every unpaid pair becomes a winner by far, and the file is shuffled too.
    body = [
        x if pair in paid else x.rsplit(",", 2)[0] + ",0.5,1"
        for x, pair in zip(lines[1:], every, strict=True)
    ]
    random.Random(0).shuffle(body)
    (other := tmp_path / "other.csv").write_text("\n".join([lines[0], *body]))
    changed = replay(other, Store(tmp_path / "other"), "150ms")[1]
    # Only the pairs at the very end may differ: those that the first budget could no longer pay for.
    assert len(paid) > 300 and paid <= set(pairs(changed))


def test_prices_do_not_depend_on_the_order_of_the_stores_rows(replayed):
    store, result, _ = replayed
    rows = store.read(result["revision"])
    shuffled = conform(pa.Table.from_pylist(random.Random(0).sample(rows.to_pylist(), len(rows))))
    device = store.revision(result["revision"]).conditions.device
    first, second = (forecast(some, PROBLEMS, device) for some in (rows, shuffled))
    assert np.array_equal(first.pair_us, second.pair_us)


def test_an_instance_that_its_knobs_underrate_is_found(store):
    """It has the knobs of the worst tile, and wins only on the problems with a long K."""
    odd = tile(16, 16, 8)

    def time_us(problem, instance):
        if instance is odd and problem.fields["k"] > 600:
            return 0.6 * min(formula_us(problem, other) for other in INSTANCES)
        return formula_us(problem, instance)

    site = Formula([*INSTANCES, odd], time_us=time_us)
    collect(site, store, PROBLEMS, "20%")
    long = {p for p, _ in site.timed if p.fields["k"] > 600}
    assert sum((problem, odd.label) in set(site.timed) for problem in long) > 0.7 * len(long) > 10


def test_an_interrupted_collection_goes_on_and_spends_the_budget_once(store):
    stopped, resumed, idle = Formula(INSTANCES, stop_after=900), Formula(INSTANCES), Formula(INSTANCES)
    with pytest.raises(KeyboardInterrupt):
        collect(stopped, store, PROBLEMS, "20%")
    result = collect(resumed, store, PROBLEMS, "20%")
    assert resumed.timed and set(resumed.timed).isdisjoint(stopped.timed)
    assert 0.15 < cost_us(store.read(result["revision"]).to_pylist()) / EXHAUSTIVE_US <= 0.2
    assert result["budget"]["estimated"] and result["budget"]["share"] == pytest.approx(0.2, rel=0.05)
    collect(idle, store, PROBLEMS, "20%")
    assert idle.timed == []


@pytest.mark.exhaustive
def test_a_budget_of_time_pays_for_the_overheads_too(store):
    site = Formula(INSTANCES, overhead_ms=3)
    result = collect(site, store, PROBLEMS, "0.5s")
    assert result["budget"]["counts"] == "card time"
    assert site.held_ms == pytest.approx(500, rel=0.05)
    assert result["budget"]["spent_s"] == pytest.approx(site.held_ms / 1000, rel=0.1)


def test_a_budget_above_the_exhaustive_cost_times_everything(store):
    result = collect(Formula(INSTANCES), store, PROBLEMS[:30], "1h")
    assert (result["timed"], result["budget"]["complete"], result["budget"]["estimated"]) == (
        30 * 50,
        30,
        False,
    )


@pytest.mark.exhaustive
def test_rows_from_before_are_learned_from_and_not_charged(store):
    collect(Formula(tiles()), store, PROBLEMS[:80])
    site = Formula([*tiles(), *tiles((64,))[:10]])
    result = collect(site, store, PROBLEMS[:80], "30%")
    assert result["inherited"] == 80 * 25 and 100 < result["timed"] < 500
    assert result["budget"]["spent_s"] == pytest.approx(site.held_ms / 1000)


@pytest.mark.exhaustive
def test_a_catalog_without_rules_is_listed_first_and_its_problems_stay_partial(store):
    site = Formula(
        INSTANCES, serves=lambda problem, instance: instance.knobs["tile_m"] <= problem.fields["m"]
    )
    result = collect(site, store, PROBLEMS[:100], "25%")
    data = load_dataset(store, ["latest"])
    assert data.complete.sum() == result["budget"]["complete"] < 30 < result["budget"]["partial"]
    rest = collect(Formula(INSTANCES, serves=site.serves), store, PROBLEMS[:100])
    assert result["timed"] + rest["timed"] == sum(
        site.serves(p, i) for p in PROBLEMS[:100] for i in INSTANCES
    )


@pytest.mark.exhaustive
def test_failing_instances_do_not_stop_the_rounds(store):
    site = Formula(INSTANCES, time_us=lambda p, i: None if i.knobs["tile_n"] == 64 else formula_us(p, i))
    result = collect(site, store, PROBLEMS[:80], "25%")
    assert 0 < result["failed"] < 0.25 * result["rows"] and result["budget"]["partial"] > 20


@pytest.mark.parametrize("count", [1, 3, 12])
def test_a_handful_of_problems_keeps_to_its_budget(tmp_path, store, count):
    table = write_table(tmp_path / "few.csv", PROBLEMS[:count], INSTANCES)
    assert 0.15 < cost_us(replay(table, store, "30%")[1]) / cost_us(recorded(table)) <= 0.3


def uneven_us(problem, instance):
    """A third of the problems are four times slower, for a reason that no count of FLOPs shows."""
    return 3 + (formula_us(problem, instance) - 3) * (120 if problem.fields["m"] % 3 == 0 else 30)


@pytest.mark.parametrize("racing", [False, True])
@pytest.mark.parametrize(
    ("count", "share"), [(1, 0.4), (3, 0.25), (8, 0.25), (20, 0.1), (20, 0.25), (50, 0.25)]
)
def test_a_share_holds_on_few_problems_whose_costs_are_not_known(tmp_path, count, share, racing):
    def spend(name, budget):
        store, site = Store(tmp_path / name), Formula(INSTANCES, time_us=uneven_us, racing=racing)
        return cost_us(store.read(collect(site, store, gemms(count, count), budget)["revision"]).to_pylist())

    least = share / 4 if share * len(INSTANCES) >= 12 else 0
    assert least < spend("part", str(share)) / spend("all", None) <= share


def test_few_problems_with_few_instances_are_timed_whole_and_within_the_share(tmp_path):
    def spend(name, budget):
        store, site = Store(tmp_path / name), Formula(INSTANCES[::4], time_us=uneven_us, racing=True)
        result = collect(site, store, gemms(80), budget)
        return result.get("budget"), cost_us(store.read(result["revision"]).to_pylist())

    report, spent_us = spend("part", "33%")
    assert report["complete"] >= 25 and report["judges"] and spent_us <= 0.33 * spend("all", None)[1]


def test_a_time_holds_on_few_problems(store):
    site = Formula(INSTANCES, time_us=uneven_us, overhead_ms=2)
    collect(site, store, gemms(8), "0.15s")
    assert 100 < site.held_ms <= 150


def test_the_dry_run_learns_its_prices_from_the_store(store):
    blind = collect(Formula(INSTANCES), store, PROBLEMS, dry_run=True)
    assert blind["pairs"] == 200 * 50 and "rule of thumb" in blind["basis"] and not store.root.exists()
    collect(Formula(INSTANCES, overhead_ms=5), store, PROBLEMS[:60])
    site = Formula(INSTANCES, overhead_ms=5)
    estimate = collect(site, store, PROBLEMS, "10%", dry_run=True)
    assert (estimate["problems"], estimate["budget"]["card_s"]) == (
        140,
        pytest.approx(estimate["card_s"] / 10),
    )
    collect(site, store, PROBLEMS)
    assert estimate["card_s"] == pytest.approx(site.held_ms / 1000, rel=0.2)


@pytest.mark.exhaustive
def test_the_commands_replay_beside_an_import_of_the_same_table(kernelrank, table):
    whole = kernelrank.json("import", table)["revision"]
    estimate = kernelrank.json("collect", "--replay", table, "--dry-run")
    assert estimate["launch_s"] == pytest.approx(cost_us(recorded(table)) / 1e6)
    result = kernelrank.json("collect", "--replay", table, "--budget", "20%")
    assert result["revision"] != whole and result["rows"] < 0.25 * 200 * 50
    trained = kernelrank.json("train", "--revision", result["revision"], "--no-mlflow")
    assert trained["problems"] == result["budget"]["judges"]
    tested = kernelrank.json("evaluate", trained["model"], "--revision", whole)
    assert tested["regret"]["mean"] < tested["beside"]["fixed_order"]["regret"]["mean"] / 3


@pytest.mark.exhaustive
def test_real_kernels_are_timed_within_a_budget(kernelrank):
    instances = {f"k{i}": ("good", 100 + 60 * i) for i in range(12)}
    result = Bench(kernelrank).collect(instances, "--budget", "40%", shapes=20)
    assert result["timed"] == len(stored_rows(kernelrank.folder / "kernelrank-store")) < 0.7 * 20 * 12
    assert result["budget"]["partial"] > 0


def test_flags_that_contradict_a_budget_are_refused(kernelrank, table):
    assert "leave out --again" in kernelrank.error("collect", "--replay", table, "--budget", "5%", "--again")
    assert "--seed: expected a whole" in kernelrank("collect", "--replay", table, "--seed", -1, code=2).stderr
    assert "cannot read" in kernelrank.error("collect", "--replay", "missing.csv", "--budget", "5%")
    assert not (kernelrank.folder / "kernelrank-store").exists()


def test_budgets_are_read_as_people_write_them():
    assert [parse_budget(x).share for x in ("10%", "0.1", "10 %", "100%", ".5%")] == [0.1, 0.1, 0.1, 1, 0.005]
    assert [parse_budget(x).seconds for x in ("90s", "45min", "1h30m", "2 H", "1d")] == [
        90,
        2700,
        5400,
        7200,
        86400,
    ]
    for text in ("", "0%", "0s", "101%", "1", "10", "-5%", "nan", "1e3s", "5 fortnights"):
        with pytest.raises(InputError):
            parse_budget(text)


@given(st.text("0123456789.%smhd -e", max_size=12))
def test_any_text_is_a_sound_budget_or_is_refused(text):
    try:
        share, seconds = astuple(parse_budget(text))
    except InputError:
        return
    assert (0 < share <= 1 and seconds is None) if share else seconds > 0


def test_problems_of_unknown_size_are_priced_before_any_is_timed_in_full(tmp_path, store):
    """An operation with no count of FLOPs, whose problems cost from 1 to 4,000 times the least."""
    rows = [
        f"{2 ** (i / 5):.3f},k{j},{j},{2 ** (i / 5) * (1 + abs(j - i / 3))}"
        for i in range(60)
        for j in range(20)
    ]
    (table := tmp_path / "moe.csv").write_text("\n".join(["tokens,instance,block,time_us", *rows]))
    report = replay(table, store, "10%")[0]["budget"]
    assert report["steps"][0]["purpose"] == "single pairs, for the prices"
    assert report["partial"] > 20 and report["judges"] > 0


def test_a_dry_run_says_that_earlier_spending_counts(store):
    def last_line():
        return collect(Formula(tiles()), store, gemms(12), "50%", dry_run=True)["lines"][-1]

    assert "earlier" not in last_line()
    collect(Formula(tiles()), store, gemms(4), "100%")
    assert "less what earlier budgets have spent" in last_line()
