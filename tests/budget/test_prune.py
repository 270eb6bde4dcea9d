import json
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers.budget import CONDITIONS, Formula, collect, formula_us, gemms, tiles, write_table
from helpers.faults import Bench
from kernelrank.core.errors import InputError
from kernelrank.core.records.catalog import Catalog, Instance
from kernelrank.core.records.measurement import Measurement, Status
from kernelrank.core.records.revision import Revision
from kernelrank.core.store.rows import to_table
from kernelrank.core.store.store import Store
from kernelrank.training.data.loading import load_dataset
from kernelrank.training.pruning.constraints import units
from kernelrank.training.pruning.files import read_names, read_patterns
from kernelrank.training.pruning.roofline import far_from_roofline
from kernelrank.training.pruning.selection import Requirements, figures, losses, prune, reasons
from kernelrank.training.pruning.speeds import Speeds, from_dataset, load_speeds

PROBLEMS = gemms(300)


def speeds_of(rows, knobs=None, engine=None):
    """`rows` gives each label's speed on each problem."""
    instances = tuple(Instance(label, (knobs or {}).get(label, {})) for label in rows)
    catalog = Catalog("made-up", "gemm", instances, engine=engine or {})
    speed = np.array([rows[label] for label in catalog.labels], np.float32)
    speed /= speed.max(axis=0)
    count = speed.shape[1]
    ones = np.ones(count)
    return Speeds(catalog, PROBLEMS[:count], [0] * count, speed, ones, ones > 0, speed.any(axis=1))


def kept(speeds, **requirements):
    return {
        x
        for x, stays in zip(
            speeds.catalog.labels, prune(speeds, Requirements(**requirements)).kept, strict=True
        )
        if stays
    }


SPECIALISTS = {
    "left": [1, 0.5] * 20,
    "right": [0.5, 1] * 20,
    "fair": [0.9, 0.9] * 20,
    "poor": [0.3, 0.4] * 20,
}


def test_an_all_rounder_goes_once_specialists_make_it_needless():
    assert kept(speeds_of(SPECIALISTS)) == {"left", "right"}
    assert kept(speeds_of(SPECIALISTS), mean=0.11) == kept(speeds_of(SPECIALISTS), size=1) == {"fair"}


def test_the_only_instance_of_a_problem_stays_and_the_rest_is_still_pruned():
    rows = {label: [*row, 0] for label, row in SPECIALISTS.items()} | {"rare": [0.1] * 40 + [1]}
    assert kept(speeds_of(rows)) == {"left", "right", "rare"}
    assert "rare" in kept(speeds_of(rows), mean=1)
    with pytest.raises(InputError, match="it takes 2 instances"):
        kept(speeds_of(rows), size=1, keep=["poor"])


def test_a_limit_on_the_worst_keeps_what_the_mean_would_drop():
    rows = {"usual": [1] * 294 + [0.7] * 6, "niche": [0.2] * 294 + [1] * 6, "twin": [0.999] * 294 + [0.6] * 6}
    assert kept(speeds_of(rows), mean=0.01) == {"usual"}
    assert kept(speeds_of(rows), mean=0.01, worst=0.1) == {"usual", "niche"}


def test_the_loss_is_measured_on_problems_that_did_not_choose():
    """Each problem has a winner of its own, so no choice carries over to another."""
    rows = {f"own{i:02}": np.where(np.arange(30) == i, 1, 0.5) for i in range(30)}
    found = prune(speeds := speeds_of(rows), Requirements(size=15))
    assert losses(speeds, found.kept).mean() == 0.25
    assert found.held_out.mean() == 0.5


def test_the_keep_list_takes_labels_and_globs():
    assert kept(speeds_of(SPECIALISTS), keep=["po*"]) == {"left", "right", "poor"}
    with pytest.raises(InputError, match=r"no instance matches 'por'.*poor"):
        kept(speeds_of(SPECIALISTS), keep=["por"])


def test_the_last_representative_of_a_knob_value_or_a_geometry_stays():
    knobs = {"left": (1, 1, 0), "right": (2, 2, 0), "fair": (1, 2, 0), "poor": (2, 2, 3)}
    knobs = {label: dict(zip(("m", "n", "baked_filter"), v, strict=True)) for label, v in knobs.items()}
    speeds, winners = speeds_of(SPECIALISTS, knobs), {"left", "right"}
    assert kept(speeds, keep_each=["m", "n"]) == winners
    assert kept(speeds, keep_each=["m,n"]) == winners | {"fair"}
    assert kept(speeds, keep_each=["knob"]) == kept(speeds, keep_each=["geometry"]) == winners | {"poor"}
    kernels = {label: {"metadata": {"filter_h": 5 if label == "fair" else 3}} for label in knobs}
    assert kept(speeds_of(SPECIALISTS, knobs, {"kernels": kernels}), keep_each=["geometry"]) == winners | {
        "fair"
    }
    with pytest.raises(InputError, match="no instance has a knob 'k'"):
        kept(speeds, keep_each=["m,k"])


def test_twins_stay_or_go_together_even_if_only_one_was_timed():
    rows = {f"{x}_bf16": row for x, row in SPECIALISTS.items()} | {f"{x}_fp16": [0] * 40 for x in SPECIALISTS}
    assert kept(speeds_of(rows)) == {"left_bf16", "left_fp16", "right_bf16", "right_fp16"}


def test_twins_are_known_by_their_values_where_labels_say_nothing():
    knobs = {"a": ("bf16", 1, 90), "b": ("half", 1, 96), "c": ("bf16", 2, 90), "d": ("fp32", 2, 90)}
    instances = [
        Instance(x, dict(zip(("dtype", "m", "registers"), v, strict=True))) for x, v in knobs.items()
    ]
    catalog = Catalog("twins", "gemm", tuple(instances))
    assert units(catalog, {}).tolist() == [0, 0, 1, 2]
    assert units(catalog, {"c": "one", "d": "one"}).tolist() == [0, 0, 1, 1]


def test_an_instance_that_was_never_timed_stays_unless_asked():
    speeds = speeds_of(SPECIALISTS | {"new": [0] * 40})
    assert kept(speeds) == {"left", "right", "new"}
    found = prune(speeds, Requirements(drop_untimed=True))
    assert reasons(speeds, found.kept) == {
        "fair": "a kept instance is at least as fast on all 40 of its problems",
        "new": "it was never timed",
        "poor": "a kept instance is at least as fast on all 40 of its problems",
    }


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.sampled_from([0, 0.01, 0.1]), st.sampled_from([0.2, 1]), st.floats(0.1, 1))
def test_any_table_is_pruned_within_its_limits(seed, mean, worst, density):
    random = np.random.default_rng(seed)
    speed = random.random((12, 25)) * (random.random((12, 25)) < density)
    speed[random.integers(12, size=25), np.arange(25)] = 1
    speeds = speeds_of({f"i{n:02}": row for n, row in enumerate(speed)})
    found = prune(speeds, Requirements(mean, worst, keep=["i03"]))
    assert found.kept[3]
    for loss in (figures(found.held_out), figures(losses(speeds, found.kept))):
        assert loss["uncovered"] == 0 and loss["mean"] <= mean + 1e-6 and loss["worst"] <= worst + 1e-6


def test_the_search_comes_close_to_the_best_subset():
    rows = {i.label: [1 / formula_us(problem, i) for problem in PROBLEMS] for i in tiles()[:16]}
    speeds = speeds_of(rows)
    best = min((1 - speeds.speed[list(some)].max(axis=0)).mean() for some in combinations(range(16), 4))
    assert losses(speeds, prune(speeds, Requirements(size=4)).kept).mean() <= 1.15 * best


@pytest.mark.parametrize("checked", [False, True])
def test_the_quick_loader_agrees_with_the_trainers(tmp_path, checked):
    random, store = np.random.default_rng(0), Store(tmp_path)
    store.add(revision := Revision(Catalog("c", "gemm", tuple(tiles()[:6]), checked), CONDITIONS))
    rows = [
        Measurement(
            problem.key, label, status, random.uniform(1, 9) if status == Status.OK else None, candidates=6
        )
        for problem in PROBLEMS[:60]
        for label in revision.catalog.labels
        for status in map(
            Status, random.choice(["ok", "wrong", "crashed"], random.integers(1, 4), p=[0.7, 0.1, 0.2])
        )
        if random.random() < 0.95
    ]
    store.append(revision.id, to_table(rows))
    quick, slow = load_speeds(store, ["latest"]), from_dataset(load_dataset(store, ["latest"]))
    assert list(quick.problems) == list(slow.problems) and not quick.complete.all()
    assert np.array_equal(quick.speed, slow.speed) and np.array_equal(quick.complete, slow.complete)


@pytest.mark.exhaustive
def test_a_budgeted_revision_is_measured_on_its_whole_problems(tmp_path):
    result = collect(Formula(tiles()), store := Store(tmp_path), PROBLEMS[:150], "30%")
    speeds = load_speeds(store, ["latest"])
    found = prune(speeds, Requirements(mean=0.02))
    assert len(found.held_out) == result["budget"]["complete"] < len(speeds.problems)
    assert found.kept.sum() < 15


def test_a_problem_that_no_instance_suits_is_named():
    speeds = speeds_of(SPECIALISTS)
    best_us = np.array([5 + p.variables["flops"] / 1e8 + p.variables["bytes"] / 1e6 for p in speeds.problems])
    best_us[7] *= 20
    (far,) = far_from_roofline(replace(speeds, best_us=best_us), 0.2)
    assert far["problem"] == PROBLEMS[7].to_json() and far["share"] < 0.1
    assert len(far_from_roofline(replace(speeds, best_us=best_us), 0.2, 1e6, 1e6)) > 1


@pytest.mark.parametrize(
    "text",
    [
        '{"007": "seven", "AB-1": "id"}',
        "\ufeffid,label\r\n007,seven\r\nab-1,id\r\n",
        "Label;ID\nseven;007\nid;AB-1",
    ],
)
def test_the_map_of_labels_is_json_or_a_table(tmp_path, text):
    catalog = Catalog("c", "gemm", (Instance("007"), Instance("k", kernel_id="ab-1")))
    (path := tmp_path / "map").write_text(text)
    assert read_names(path, catalog) == {"007": "seven", "k": "id"}


@pytest.mark.parametrize("text", ['{"x": "y"}', '{"007": 7}', "[1]", "{", "a,b\n1,2"])
def test_a_bad_map_is_refused_by_name(tmp_path, text):
    (path := tmp_path / "map").write_text(text)
    with pytest.raises(InputError, match="map"):
        read_names(path, Catalog("c", "gemm", (Instance("007"),)))


@pytest.mark.parametrize(
    "text", ["# ours\na\n\n b* \n", '["a", "b*"]', '[{"label": "a"}, {"label": "b*", "reason": ""}]']
)
def test_keep_lists_are_lines_or_json(tmp_path, text):
    (path := tmp_path / "keep").write_text(text)
    assert read_patterns(path) == ["a", "b*"]


def test_the_command_writes_the_list_the_plot_and_the_smaller_revision(kernelrank, tmp_path):
    whole = kernelrank.json("import", write_table(tmp_path / "t.csv", PROBLEMS, tiles()))["revision"]
    (tmp_path / "map.json").write_text(json.dumps({i.label: f"conv_{i.label}" for i in tiles()}))
    (tmp_path / "out.json").write_text('[{"label": "long_gone", "reason": "earlier"}]')
    result = kernelrank.json("prune", "--loss", "1%", "--labels", "map.json", "--out", "out.json", "--apply")
    entries = json.loads((tmp_path / "out.json").read_text())
    assert [entry["label"] for entry in entries] == [f"conv_{x}" for x in result["excluded"]] + ["long_gone"]
    assert all(set(entry) == {"label", "reason"} for entry in entries)
    assert (tmp_path / result["plot"]).read_bytes().startswith(b"\x89PNG")

    left = [instance for instance in tiles() if instance.label not in result["excluded"]]
    loss = [
        1 - min(formula_us(p, i) for i in tiles()) / min(formula_us(p, i) for i in left) for p in PROBLEMS
    ]
    assert result["kept"] == len(left) < 15 and result["loss"]["mean"] <= 0.01
    assert result["loss_on_all"]["mean"] == pytest.approx(np.mean(loss), abs=1e-6)
    smaller = load_dataset(Store(tmp_path / "kernelrank-store"), ["latest"])
    assert smaller.revisions == (result["revision"],) and len(smaller.case) == 300 * len(left)

    listed = kernelrank.json("prune", "--revision", whole, "--exclude", "out.json", "--labels", "map.json")
    assert listed["loss"] == result["loss_on_all"]
    (tmp_path / "all.json").write_text(json.dumps([{"label": i.label, "reason": ""} for i in tiles()]))
    assert "leaves 300 problems without" in kernelrank.error(
        "prune", "--exclude", "all.json", "--apply", code=1
    )
    assert "for a mean loss of 30% at most" in kernelrank("prune", "--loss", "0.3").stdout
    assert "takes the place of --loss" in kernelrank.error("prune", "--size", 3, "--loss", "0")


@pytest.mark.exhaustive
def test_a_catalog_file_takes_the_list_and_collect_then_times_nothing(kernelrank, tmp_path):
    arguments = Bench(kernelrank).arguments({"a": ("good", 200), "b": ("good", 3000), "c": ("good", 4000)}, 6)
    kernelrank(*arguments)
    assert "keeps 1 of 3 instances" in kernelrank("prune", "--out", "exclude.json").stdout
    (catalog := tmp_path / "faulty.toml").write_text('exclude = "exclude.json"\n' + catalog.read_text())
    result = kernelrank.json(*arguments)
    assert (result["timed"], result["inherited"], result["rows"]) == (0, 6, 6)


def test_nothing_invisible_passes_from_the_map_to_the_list(tmp_path):
    path, catalog = tmp_path / "map.json", Catalog("c", "gemm", (Instance("a"),))
    path.write_text(json.dumps({"a ": " conv_a "}))
    assert read_names(path, catalog) == {"a": "conv_a"}
    for label in ("conv\xa0a", "\x1b[32mconv_a", "conv_a\0"):
        path.write_text(json.dumps({"a": label}))
        with pytest.raises(InputError, match="gives 'a' the label"):
            read_names(path, catalog)
