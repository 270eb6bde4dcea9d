"""Inferred rules, on made-up tables whose real rules are known."""

import json
import tomllib
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest

import kernelrank as kr
from helpers.ranker import InProcess, dataset, stored
from kernelrank.core.records.catalog import Catalog, Instance
from kernelrank.core.records.measurement import Measurement, Status
from kernelrank.core.store.store import Store
from kernelrank.models import load
from kernelrank.ops.parse import parse_problem
from kernelrank.training.evaluation import text
from kernelrank.training.evaluation.evaluation import evaluate
from kernelrank.training.rules.attaching import with_gaps_as_failures, with_inferred
from kernelrank.training.rules.inference import infer

CATALOG = Catalog(
    "scan",
    "scan",
    tuple(
        Instance(f"w{w}_c{c}_p{p}", {"WIDTH": w, "CHUNK": c, "PARTS": p})
        for w, c, p in product((32, 64, 96), (16, 32, 64), (1, 2, 8))
    ),
)
WIDTH, LENGTH = "dim == WIDTH", "PARTS == 1 or length >= CHUNK * PARTS"


def problems(count=150, seed=0):
    random = np.random.default_rng(seed)
    found = (
        parse_problem(
            {
                "op": "scan",
                "rows": int(2 ** random.uniform(0, 9)),
                "length": int(2 ** random.uniform(3, 11)),
                "dim": int(random.choice([32, 64, 96])),
                "kind": str(random.choice(["sum", "max"])),
            }
        )
        for _ in range(count)
    )
    return list(dict.fromkeys(found))


def serves(f, k):
    return f["dim"] == k["WIDTH"] and (k["PARTS"] == 1 or f["length"] >= k["CHUNK"] * k["PARTS"])


def time_us(f, k):
    steps = -(-f["length"] // (k["CHUNK"] * k["PARTS"]))
    return 2 + k["PARTS"] / 4 + -(-f["rows"] * k["PARTS"] // 64) * steps * (k["CHUNK"] + 20) / 50


def rows(allowed=serves, otherwise=None, catalog=CATALOG, count=150):
    found = []
    for p, i in product(problems(count), catalog.instances):
        if allowed(p.fields, i.knobs):
            found.append(Measurement(p.key, i.label, Status.OK, time_us(p.fields, i.knobs)))
        elif otherwise:
            found.append(Measurement(p.key, i.label, otherwise[0], reason=otherwise[1]))
    return found


def rules_of(data):
    return [entry["require"] for entry in infer(data).rules]


def some(data, share, seed=0):
    return data.rows(np.random.default_rng(seed).random(len(data.case)) < share)


@pytest.mark.parametrize(
    "otherwise", [None, (Status.FAILED, "no"), (Status.SKIPPED, "status is 'not supported'")]
)
def test_rules_come_from_missing_failed_or_unsupported_rows(otherwise):
    data = dataset(CATALOG, rows(otherwise=otherwise))
    assert rules_of(data) == [WIDTH, LENGTH]
    assert infer(data).gaps == 0
    assert data.complete.all()


@pytest.mark.parametrize(
    ("allowed", "wanted"),
    [
        (lambda f, k: f["dim"] % k["CHUNK"] == 0, "divisible(dim, CHUNK)"),
        (lambda f, k: f["length"] >= 4 * k["CHUNK"] or k["CHUNK"] == 16, None),
        (lambda f, k: f["dim"] * k["CHUNK"] * k["PARTS"] <= 16384, "dim * CHUNK * PARTS <= 16384"),
        (lambda f, k: k["PARTS"] == 1 or f["kind"] == "sum", "PARTS == 1 or kind == 'sum'"),
        (lambda f, k: k["PARTS"] == 1 or f["rows"] * f["length"] < 5000, None),
        (lambda f, k: k["CHUNK"] == 16 or f["kind"] == "sum" or f["dim"] > 32, None),
    ],
)
def test_each_kind_of_rule_holds_on_new_problems(allowed, wanted):
    data = dataset(CATALOG, rows(allowed))
    new = problems(seed=1)
    truth = np.array([[allowed(p.fields, i.knobs) for i in CATALOG.instances] for p in new])
    assert (with_inferred(data)[0].catalog.presumed.serves(new) == truth).mean() > 0.97 > truth.mean()
    assert wanted is None or rules_of(data) == [wanted]


def test_instances_without_knobs_get_rules_of_their_own():
    catalog = Catalog("named", "scan", tuple(Instance(label) for label in ("a", "b", "c", "d", "broken")))
    kinds = {"a": "sum", "b": "sum", "c": "max", "d": "max"}
    found = [
        Measurement(p.key, x, Status.OK, 1.0)
        for p in problems()
        for x in kinds
        if kinds[x] == p.fields["kind"]
    ]
    found += [Measurement(p.key, "broken", Status.WRONG) for p in problems()]
    assert sorted((e["require"], e["instances"]) for e in infer(dataset(catalog, found)).rules) == [
        ("false", ["broken"]),
        ("kind == 'max'", ["c", "d"]),
        ("kind == 'sum'", ["a", "b"]),
    ]


def test_a_knob_that_some_lack_or_that_shares_a_name_is_written_so_that_it_parses():
    instances = [
        Instance(f"w{w}_{n}", {"dim": w, "n": n, "not a name": n}) for w in (32, 64, 96) for n in (1, 2)
    ]
    catalog = Catalog("clash", "scan", (*instances, Instance("any", {"n": 1})))
    found = [
        Measurement(p.key, i.label, Status.OK, 1.0)
        for p, i in product(problems(), catalog.instances)
        if i.knobs.get("dim", p.fields["dim"]) == p.fields["dim"]
    ]
    data = dataset(catalog, found)
    assert rules_of(data) == ["not_present(kernel.dim) or problem.dim == kernel.dim"]
    assert with_inferred(data)[0].catalog.presumed.serves(data.problems).sum() == len(found)


def test_names_that_are_no_identifiers_are_quoted():
    instances = [Instance(f"w{w}_{n}", {"Tile Width": w, "n": n}) for w in (32, 64, 96) for n in (1, 2)]
    odd = [
        parse_problem({name.replace("dim", "head-dim"): v for name, v in p.fields.items()})
        for p in problems()
    ]
    found = [
        Measurement(p.key, i.label, Status.OK, 1.0)
        for p, i in product(odd, instances)
        if i.knobs["Tile Width"] == p.fields["head-dim"]
    ]
    data = dataset(Catalog("odd", "scan", tuple(instances)), found)
    assert rules_of(data) == ["problem['head-dim'] == kernel['Tile Width']"]
    assert with_inferred(data)[0].catalog.presumed.serves(data.problems).sum() == len(found)


@pytest.mark.parametrize("share", [1, 0.8])
def test_two_families_share_their_thresholds_and_leave_no_size_between_them(share):
    data = some(
        dataset(CATALOG, rows(lambda f, k: (f["length"] <= 256) == (k["PARTS"] == 1), count=50)), share
    )
    assert sorted(rules_of(data)) == ["PARTS != 1 or length <= 256", "PARTS == 1 or length >= 257"]


def test_a_type_that_limits_most_instances_also_limits_one_with_few_rows():
    def allowed(f, k):
        if (k["WIDTH"], k["CHUNK"], k["PARTS"]) == (32, 16, 1):
            return f["kind"] == "sum" and f["rows"] == first["rows"]
        return (f["kind"] == "sum") == ((k["WIDTH"] // 32 + k["CHUNK"] // 16 + k["PARTS"]) % 2 == 0)

    first = next(p.fields for p in problems() if p.fields["kind"] == "sum" and p.fields["rows"] > 100)
    catalog = with_inferred(dataset(CATALOG, rows(allowed)))[0].catalog.presumed
    assert catalog["w32_c16_p1"].refusal(parse_problem(first)) is None
    assert "kind == 'sum'" in catalog["w32_c16_p1"].refusal(parse_problem({**first, "kind": "max"}))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("share", [0.95, 0.4])
def test_random_holes_neither_make_nor_hide_a_rule(share, seed):
    assert rules_of(everything := some(dataset(CATALOG, rows(lambda f, k: True)), share, seed)) == []
    assert infer(everything).verdict == "random"
    assert rules_of(some(dataset(CATALOG, rows()), share, seed)) == [WIDTH, LENGTH]


def test_rows_that_were_chosen_by_speed_give_only_equalities():
    data = dataset(CATALOG, rows(lambda f, k: f["dim"] == k["WIDTH"], count=300))
    for kept in (data.true_places < 3, data.speed > 0.8):
        assert rules_of(data.rows(kept)) == [WIDTH]


def test_untimed_pairs_are_no_evidence():
    def small_chunks_for_few_rows(f, k):
        return k["CHUNK"] == 16 or f["rows"] > 20

    assert rules_of(dataset(CATALOG, rows(small_chunks_for_few_rows))) != []
    assert rules_of(dataset(CATALOG, rows(small_chunks_for_few_rows, (Status.SKIPPED, "")))) == []
    budgeted = [replace(row, candidates=27) for row in rows(small_chunks_for_few_rows)]
    assert rules_of(dataset(CATALOG, budgeted)) == []


def test_skipped_rows_do_not_hide_a_rule():
    skipped = [
        replace(r, status=Status.SKIPPED, time_us=None) if n % 3 else r for n, r in enumerate(rows(count=300))
    ]
    assert rules_of(dataset(CATALOG, skipped)) == [WIDTH, LENGTH]


def test_gaps_that_no_rule_explains_are_learned_as_failures():
    data = dataset(CATALOG, rows(lambda f, k: k["PARTS"] == 1 or int(np.log2(f["length"]) / 2) % 2))
    ruled, record = with_inferred(data)
    taught = with_gaps_as_failures(ruled, record)
    assert np.isinf(taught.time_us).sum() == record["gaps"] > 0
    assert np.isfinite(taught.time_us).sum() == len(data.case)
    ruled, record = with_inferred(data.with_catalog(replace(CATALOG, engine={"name": "scan"})))
    assert with_gaps_as_failures(ruled, record) is ruled


def test_nothing_is_said_of_the_gaps_of_a_hipdnn_engine():
    data = some(dataset(CATALOG, rows()), 0.8)
    assert "have no row" in text.gaps(with_inferred(data)[1])
    assert not text.gaps(with_inferred(data.with_catalog(replace(CATALOG, engine={"name": "scan"})))[1])


def frame(measurements):
    keys = {p.key: p.fields for p in problems()}
    return pd.DataFrame(
        {**keys[m.problem], "instance": m.instance, **CATALOG[m.instance].knobs, "time_us": m.time_us}
        for m in measurements
    )


@pytest.fixture(scope="module")
def models():
    options = {"recipe": "quick", "holdout": 0.3, "knobs": ["WIDTH", "CHUNK", "PARTS"], "device": "MI355X"}
    return {rules: kr.fit(frame(rows(count=100)), rules=rules, **options) for rules in (True, False)}


@pytest.mark.parametrize("rules", [True, False])
def test_the_reported_regret_is_that_of_what_sort_answers(models, rules):
    model, regrets = models[rules], []
    for p in (p for p in problems(100) if not model.has_seen(p)):
        times = {i.label: time_us(p.fields, i.knobs) for i in CATALOG.instances if serves(p.fields, i.knobs)}
        regrets.append(1 - min(times.values()) / times.get(model.sort(p)[0].instance, np.inf))
    result, refused = model.evaluation, regrets.count(1)
    assert result["regret"]["mean"] == pytest.approx(np.mean(regrets))
    assert result["picks_without_a_row"] == {"cannot_run": refused, "untimed": 0}
    assert (refused == 0) if rules else (refused > 3)
    assert (
        ("with_candidates" in result["beside"])
        == ("is not known to run" in text.evaluation(result))
        == (not rules)
    )


def test_a_pick_that_was_merely_not_timed_is_counted_and_not_charged(models):
    result = evaluate(models[True], some(dataset(CATALOG, rows()), 0.6))
    assert result["picks_without_a_row"]["cannot_run"] == 0 < result["picks_without_a_row"]["untimed"]
    assert result["regret"]["max"] < 1


def test_a_problem_that_no_instance_serves_gets_the_rule_as_its_reason(models):
    ranking = models[True].sort({**problems()[0].fields, "dim": 48})
    assert not ranking
    assert f"an inferred rule requires {WIDTH}" in ranking.reason


def test_rules_are_written_out_corrected_and_passed_back(capsys, tmp_path):
    store, file = Store(tmp_path / "store"), tmp_path / "rules.toml"
    run, revision = InProcess(capsys, store), stored(store, CATALOG, rows(count=80))
    train = ("train", "--revision", revision, "--recipe", "uhd_gen", "--holdout", 0, "--no-mlflow")
    assert LENGTH in run(*train).out
    run("rules", "latest", "--out", file)
    assert [entry["require"] for entry in tomllib.loads(file.read_text())["rules"]] == [WIDTH, LENGTH]

    file.write_text(f"{file.read_text()}\n[[rules]]\nrequire = 'rows > 9'\ninstances = ['w32_c16_p1']\n")
    printed = run(*train, "--rules", file, "--out", tmp_path / "m.krm")
    assert "pairs that ran, such as 'w32_c16_p1'" in printed.err
    asked = {"op": "scan", "rows": 4, "length": 8, "dim": 32, "kind": "sum"}
    assert {entry.instance for entry in load(tmp_path / "m.krm").sort(asked)} == {"w32_c32_p1", "w32_c64_p1"}
    assert run.json("rules", tmp_path / "m.krm")["rules"][2]["instances"] == ["w32_c16_p1"]

    frame(rows(count=80)).to_csv(tmp_path / "t.csv", index=False)
    run("import", tmp_path / "t.csv", "--device", "MI355X", "--column", "WIDTH=knob", "--rules", file)
    assert store.revision("latest").catalog.checked
    assert "has rules of its own" in run.error("train", "--revision", "latest", "--rules", file)
    for edit, cause in (
        (("w32_c16_p1", "w32_c16"), "unknown instance"),
        (("rows >", "row >"), "did you mean rows"),
    ):
        (tmp_path / "bad.toml").write_text(file.read_text().replace(*edit))
        assert cause in run.error(*train, "--rules", tmp_path / "bad.toml")


def test_a_field_that_was_taken_for_a_knob_is_named(caplog):
    def without_dim(row):
        fields = json.loads(row.problem)
        return replace(row, problem=parse_problem({n: v for n, v in fields.items() if n != "dim"}).key)

    data = dataset(CATALOG, list(map(without_dim, rows(lambda f, k: f["dim"] == k["WIDTH"]))))
    assert with_inferred(data)[1]["verdict"] == "cannot_run"
    assert "WIDTH=problem" in caplog.text
