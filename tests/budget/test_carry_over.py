import json
from collections import Counter
from dataclasses import replace

import pytest

from helpers.budget import CONDITIONS, Formula, collect, formula_us, gemms, tile, tiles
from helpers.faults import Bench
from kernelrank.collector import carry_over, confirming
from kernelrank.core.errors import InputError
from kernelrank.core.records.catalog import Rule
from kernelrank.core.store.store import Store
from kernelrank.core.store.withdrawal import Withdrawal
from kernelrank.devices.cpu import host_arch
from kernelrank.training.data.loading import load_dataset

PROBLEMS = gemms(40)
NEW = [tile(m, n, 64) for m in (16, 32, 64, 128, 256) for n in (32, 64)]
OLD_ROWS = 40 * 25


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


@pytest.fixture
def first(store):
    return collect(Formula(tiles()), store, PROBLEMS)


def rows_of(store, result):
    return store.read(result["revision"]).to_pylist()


def uses(store, result):
    return Counter((row["problem"], row["instance"]) for row in rows_of(store, result))


def slower(factor):
    return lambda problem, instance: factor * formula_us(problem, instance)


def test_adding_ten_instances_times_those_ten_and_a_small_sample(store, first):
    site = Formula(tiles() + NEW)
    result = collect(site, store, PROBLEMS)
    added = {instance.label for instance in NEW}
    sample = [pair for pair in site.timed if pair[1] not in added]
    assert set(site.timed) - set(sample) == {(p, label) for p in PROBLEMS for label in added}
    assert 0 < len(sample) == result["inheritance"]["sample"]["pairs"] <= 0.03 * OLD_ROWS
    assert (result["timed"], result["inherited"]) == (400 + len(sample), OLD_ROWS)
    assert result["inheritance"]["sources"] == {first["revision"]: OLD_ROWS}
    assert load_dataset(store, ["latest"]).complete.all()
    assert {row["candidates"] for row in rows_of(store, result)} == {35}

    again = collect(Formula(tiles() + NEW), store, PROBLEMS)
    assert (again["timed"], again["inherited"], again["rows"]) == (0, 0, result["rows"])


@pytest.mark.parametrize(("arch", "inherited"), [("gfx950", 0), (host_arch(), OLD_ROWS)])
def test_a_cpu_may_drift_further_than_a_gpu_and_still_inherit(store, arch, inherited):
    conditions = replace(CONDITIONS, device=replace(CONDITIONS.device, arch=arch))
    collect(Formula(tiles(), conditions), store, PROBLEMS)
    assert (
        collect(Formula(tiles() + NEW, conditions, slower(1.25)), store, PROBLEMS)["inherited"] == inherited
    )


def test_a_dry_run_counts_the_sample_that_a_vouched_revision_needs(store, first):
    site = Formula(tiles(), replace(CONDITIONS, compiler="cc 2"))
    planned = collect(site, store, PROBLEMS, inherit=first["revision"], dry_run=True)
    assert planned["sample"] == collect(site, store, PROBLEMS, inherit=first["revision"])["timed"] > 0


def test_exactly_the_rebuilt_instances_go_stale(store, first):
    rebuilt = [tile(16, 16, build=2), tile(64, 32, build=2), tile(256, 256, build=2)]
    labels = {instance.label for instance in rebuilt}
    result = collect(Formula([i for i in tiles() if i.label not in labels] + rebuilt), store, PROBLEMS)
    inherited = {row["instance"] for row in rows_of(store, result) if "inherited" in row["flags"]}
    assert inherited == {instance.label for instance in tiles()} - labels
    assert result["timed"] == 3 * 40 + result["inheritance"]["sample"]["pairs"]


@pytest.mark.parametrize(
    "change",
    [
        lambda instances: instances[::-1],
        lambda instances: instances[3:],
        lambda instances: [replace(i, knobs={**i.knobs, "prefetch": 0}) for i in instances],
        lambda instances: [replace(i, label=f"gemm_{i.label}") for i in instances],
    ],
    ids=["reordered", "removed", "new knob", "renamed"],
)
def test_changes_that_touch_no_binary_time_nothing(store, first, change):
    site = Formula(change(tiles()))
    result = collect(site, store, PROBLEMS)
    assert (site.timed, result["rows"]) == ([], 40 * len(site.revision.catalog.instances))
    data = load_dataset(store, ["latest"])
    pairs = zip(data.case, data.instance, strict=True)
    expected = [formula_us(data.problems[c], data.catalog.instances[i]) for c, i in pairs]
    assert data.time_us.tolist() == expected


@pytest.mark.parametrize("name", ["compiler", "runtime", "protocol", "cache", "inputs", "device"])
def test_other_conditions_inherit_nothing(store, first, name):
    value = replace(CONDITIONS.device, name="Other") if name == "device" else "other"
    result = collect(Formula(tiles()[1:], replace(CONDITIONS, **{name: value})), store, PROBLEMS)
    assert (result["inherited"], result["timed"]) == (0, 40 * 24)


def test_instances_without_digests_are_inherited_only_when_vouched_for(store):
    bare = [replace(instance, digest="") for instance in tiles() + NEW]
    old = collect(Formula(bare[:25]), store, PROBLEMS)["revision"]
    assert collect(Formula(bare[:26]), store, PROBLEMS)["inherited"] == 0
    result = collect(Formula(bare, replace(CONDITIONS, compiler="cc 2")), store, PROBLEMS, inherit=old)
    assert result["inherited"] == OLD_ROWS and result["inheritance"]["sample"]["agreed"]
    with pytest.raises(InputError, match="its cache is warm, not cold"):
        collect(Formula(bare, replace(CONDITIONS, cache="cold")), store, PROBLEMS, inherit=old)


def test_a_new_runtime_is_named_as_the_reason_for_timing_again(store, caplog):
    for runtime in ("HIP 7.0", "HIP 7.0, unfenced events"):
        collect(Formula(tiles(), replace(CONDITIONS, runtime=runtime)), store, gemms(2))
    assert "on the runtime HIP 7.0 and this is HIP 7.0, unfenced events" in caplog.text
    assert "--inherit" not in caplog.text


def test_rows_of_an_older_protocol_are_named_and_inherited_only_when_vouched_for(store, caplog):
    def under(protocol, problems, **options):
        return collect(Formula(tiles(), replace(CONDITIONS, protocol=protocol)), store, problems, **options)

    old = under("kernelrank-1", PROBLEMS)["revision"]
    assert under("kernelrank-2", PROBLEMS[:1])["inherited"] == 0
    assert f"run again with --inherit {old}" in caplog.text
    caplog.clear()
    assert under("kernelrank-2", PROBLEMS[:2])["inherited"] == 0 and not caplog.text
    assert under("kernelrank-2", PROBLEMS, inherit=old)["inherited"] == 38 * 25
    with pytest.raises(InputError, match="its protocol is kernelrank-1, not hipdnn_bench/1"):
        under("hipdnn_bench/1", PROBLEMS, inherit=old)


def test_inherit_none_times_everything_and_a_rerun_adds_nothing(store, first):
    assert collect(Formula(tiles() + NEW), store, PROBLEMS, inherit="none")["timed"] == 40 * 35
    assert collect(Formula(tiles() + NEW), store, PROBLEMS)["rows"] == 40 * 35


def test_a_chain_of_revisions_inherits_no_row_twice(store, first):
    second = collect(Formula(tiles() + NEW[:1]), store, PROBLEMS)
    third = collect(Formula(tiles()[5:] + NEW[:2]), store, PROBLEMS)
    fourth = collect(Formula(tiles() + NEW[:2]), store, PROBLEMS)
    assert fourth["timed"] <= 24 and len(fourth["inheritance"]["sources"]) == 2
    for result in (second, third, fourth):
        origins = Counter((row["problem"], row["instance"], row["run"]) for row in rows_of(store, result))
        assert set(origins.values()) == {1}
    assert len(uses(store, fourth)) == 40 * 27
    assert collect(Formula(tiles()), store, PROBLEMS)["rows"] == OLD_ROWS


def test_going_back_inherits_the_problems_timed_since(store, first):
    collect(Formula(tiles() + NEW), store, gemms(50))
    result = collect(Formula(tiles()), store, gemms(50))
    assert (result["timed"], result["inherited"], result["rows"]) == (0, 10 * 25, 50 * 25)


def test_a_sample_that_disagrees_has_everything_timed_again(store, first, caplog):
    result = collect(Formula(tiles() + NEW, time_us=slower(1.3)), store, PROBLEMS)
    assert result["inherited"] == 0 and result["inheritance"]["refused"] == OLD_ROWS
    assert "no longer hold" in caplog.text and "1.30 times as long" in caplog.text
    assert first["run"] not in {row["run"] for row in rows_of(store, result)}
    assert len(uses(store, result)) == 40 * 35


def test_refused_rows_stay_refused_in_later_revisions(store, first):
    collect(Formula(tiles() + NEW, time_us=slower(1.3)), store, PROBLEMS[:20])
    later = collect(Formula(tiles()[1:], time_us=slower(1.3)), store, PROBLEMS)
    assert later["inherited"] and first["run"] not in {row["run"] for row in rows_of(store, later)}


def test_rows_do_not_count_before_the_sample_has_agreed(store, first):
    site = Formula(tiles() + NEW, stop_after=4)
    with pytest.raises(KeyboardInterrupt):
        collect(site, store, PROBLEMS)
    assert len(store.read(site.revision.id)) == 4
    result = collect(Formula(tiles() + NEW), store, PROBLEMS)
    assert result["inherited"] == OLD_ROWS - 4 and len(uses(store, result)) == 40 * 35


def test_one_disturbed_sample_is_taken_again(store, first):
    site = Formula(tiles() + NEW, time_us=lambda p, i: formula_us(p, i) * (2 if len(site.timed) < 20 else 1))
    assert collect(site, store, PROBLEMS)["inherited"] == OLD_ROWS


def test_the_sample_counts_failures_and_scatter_as_well_as_the_median():
    old = {("p", str(i)): 10.0 for i in range(9)}

    def agreed(*times):
        return confirming.compare(old, dict(zip(old, times, strict=False)), 1.08).agreed

    assert agreed(*[10.5] * 8, 30)
    assert not agreed(*[8] * 9)
    assert not agreed(*[10] * 5, *[float("inf")] * 4)
    assert not agreed(5, 5, 5, 10, 10, 10, 20, 20, 20)
    assert not agreed()


def test_withdrawing_a_run_follows_its_rows_into_the_new_revision(store, first):
    result = collect(Formula(tiles()[1:]), store, PROBLEMS)
    store.withdraw(Withdrawal(first["run"], "a bad card"))
    assert rows_of(store, result) == []
    assert collect(Formula(tiles()[1:]), store, PROBLEMS)["timed"] == 40 * 24


def test_failures_are_inherited_and_rules_are_the_new_catalogs(store):
    def wrong_at_16(problem, instance):
        return None if instance.label == "t16x16x32" else formula_us(problem, instance)

    collect(Formula(tiles(), time_us=wrong_at_16), store, PROBLEMS)
    narrow = tile(256, 256, rules=(Rule({">=": ["$m", 256]}, "m is below the tile"),))
    result = collect(Formula([*tiles()[:-1], narrow]), store, PROBLEMS)
    assert (result["failed"], result["inheritance"]["sample"]["agreed"]) == (40, True)
    for row in rows_of(store, result):
        assert row["candidates"] == 24 + (json.loads(row["problem"])["m"] >= 256)
        assert row["instance"] != narrow.label or row["candidates"] == 25


def test_a_catalog_without_rules_is_listed_again_only_if_it_gained_instances(store):
    def fits(problem, instance):
        return instance.knobs["tile_m"] <= problem.fields["m"]

    collect(Formula(tiles(), serves=fits), store, PROBLEMS)
    fewer = collect(Formula(tiles()[2:], serves=fits), store, PROBLEMS)
    counts = Counter(row["problem"] for row in rows_of(store, fewer))
    assert fewer["timed"] == 0 and all(r["candidates"] == counts[r["problem"]] for r in rows_of(store, fewer))

    more = collect(Formula(tiles() + NEW, serves=fits), store, PROBLEMS)
    assert len(uses(store, more)) == sum(fits(p, i) for p in PROBLEMS for i in tiles() + NEW)


def test_shards_inherit_each_row_once_between_them(store, first):
    for which in range(3):
        own = [problem for problem in PROBLEMS if int(problem.id, 16) % 3 == which]
        result = collect(Formula(tiles() + NEW), store, own, within=own.__contains__)
        assert result["inherited"] == 25 * len(own)
    assert sum("inherited" in row["flags"] for row in rows_of(store, result)) == OLD_ROWS


def test_a_revision_made_without_a_device_is_the_one_that_collect_finds(store, first):
    smaller = carry_over.without(store, store.revision("latest"), {tiles()[0].label})
    result = collect(Formula(tiles()[1:]), store, PROBLEMS)
    assert (result["revision"], result["timed"], result["rows"]) == (smaller.id, 0, 40 * 24)


def test_the_dry_run_foresees_what_is_inherited_and_writes_nothing(store, first):
    site, files = Formula(tiles() + NEW), sorted(store.root.rglob("*"))
    plan = collect(site, store, PROBLEMS, dry_run=True)
    assert site.timed == [] and sorted(store.root.rglob("*")) == files
    assert (plan["pairs"], plan["inherited"]) == (400, OLD_ROWS)
    assert plan["pairs"] + plan["sample"] == collect(site, store, PROBLEMS)["timed"]


@pytest.mark.exhaustive
def test_real_kernels_are_inherited_and_a_model_marks_the_new_one_unmeasured(kernelrank):
    bench, old = Bench(kernelrank), {"a": ("good", 2000), "b": ("good", 2200)}
    bench.collect(old, shapes=5)
    kernelrank(
        "train", "--revision", "latest", "--holdout", 0, "--recipe", "quick", "--no-mlflow", "--out", "m.krm"
    )
    arguments = bench.arguments(old | {"c": ("good", 1000)}, shapes=5)
    reply = json.loads(
        kernelrank("sort", "m.krm", "shapes.jsonl", "--catalog", "faulty.toml").stdout.split("\n")[0]
    )
    assert {e["instance"]: e.get("unmeasured", False) for e in reply["ranked"]} == {"a": 0, "b": 0, "c": 1}
    assert "inherited 10 rows" in kernelrank(*arguments).stdout
    assert [row["instance"] for row in bench.rows()].count("c") == 5
