"""What `ship` must get right for one build or kind of engine: semantics, keys, metrics, slots and the loader."""

import json
import math
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from helpers.hipdnn_models import MI355X, install, model_for, stump
from helpers.hipdnn_tree import Descriptors, dgrad, header, id_of, problems
from helpers.ranker import dataset
from kernelrank.core.errors import InputError, KernelrankError
from kernelrank.core.records.measurement import Measurement, Status
from kernelrank.hipdnn.rankers.metric import per_millisecond
from kernelrank.hipdnn.rankers.shipped import as_model
from kernelrank.hipdnn.shipping import oracle, report
from kernelrank.hipdnn.shipping import ship as shipping
from kernelrank.hipdnn.shipping.check import check_tree
from kernelrank.hipdnn.shipping.estimate import with_estimators
from kernelrank.models import load
from kernelrank.models.file import save

CALIBRATED = {"transform": "log", "calibrated": True}
TOOL = """#!{python}
import hashlib, json, sys
sys.path.append({tests!r})
from helpers.hipdnn_reader import evaluate
request = json.load(sys.stdin)
text = json.dumps(request["signature"], separators=(",", ":"), sort_keys=True)
reply = {{"features_hash": "sha256:" + hashlib.sha256(text.encode()).hexdigest()[:16]}}
reply["values"] = [evaluate(request["signature"], row) for row in request["rows"]]
print(json.dumps(reply | {more!r}))
"""


@pytest.fixture
def tree(tmp_path):
    return Descriptors(tmp_path)


def ship(model, root, **options):
    shipment = shipping.prepare(model, root, **options)
    shipment.write()
    return shipment


def faults(root, semantics=None):
    return report.check_json(*check_tree(root, None, None, [dgrad()], oracle.semantics(semantics)))["faults"]


def order(model, problem):
    return [entry.instance for entry in model.sort(problem)]


def put_tool_on_path(folder, monkeypatch, **more):
    tool = folder / oracle.NAME
    tool.write_text(TOOL.format(python=sys.executable, tests=str(Path(__file__).parents[1]), more=more))
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(folder))


def stamp(tree):
    return tree.read("ranker")["trained_against"]["feature_semantics_revision"]


def test_the_semantics_revision_is_the_builds(tree, tmp_path, monkeypatch, caplog):
    ship(model_for(tree.root), tree.root)
    assert stamp(tree) == 1 and "revision 1, assumed" in caplog.text
    put_tool_on_path(tmp_path, monkeypatch, feature_semantics_revision=2)
    assert "feature_semantics_revision is 1" in faults(tree.root)[0]
    caplog.clear()
    ship(model_for(tree.root), tree.root)
    assert stamp(tree) == 2 and not faults(tree.root) and not caplog.text
    assert order(load(tree.root), dgrad()) == order(model_for(tree.root), dgrad())
    ship(model_for(tree.root), tree.root, semantics_revision=3)
    assert stamp(tree) == 3 and "is at 2" in caplog.text and not faults(tree.root, 3)


def test_the_tool_is_also_found_beside_a_bench_that_is_named(tree, tmp_path, monkeypatch):
    put_tool_on_path(tmp_path, monkeypatch, feature_semantics_revision=2)
    monkeypatch.setenv("PATH", "")
    (tmp_path / "hipdnn_bench").touch(0o755)
    shipment = ship(model_for(tree.root), tree.root, bench=str(tmp_path / "hipdnn_bench"))
    assert stamp(tree) == 2 and shipment.check.decisions[0].second_opinion


def test_a_tool_that_garbles_its_revision_stops_the_shipment(tree, tmp_path, monkeypatch):
    put_tool_on_path(tmp_path, monkeypatch, feature_semantics_revision="two")
    with pytest.raises(KernelrankError, match="no usable answer"):
        ship(model_for(tree.root), tree.root)


@pytest.mark.parametrize(("target", "key"), [("gfx11-generic", "gfx1100"), ("gfx9-4-generic", "default")])
def test_a_generic_target_is_never_a_rankers_key(tree, target, key):
    with tree.edit("kdp") as pack:
        pack["arch"] = [target]
    model = model_for(tree.root, devices=(replace(MI355X, arch="gfx1100"),))
    with pytest.raises(InputError, match="no generic target") as refusal:
        ship(model, tree.root, arch=target)
    assert "generic" not in str(refusal.value).partition("use one of")[2]
    assert ship(model, tree.root).ranker.arch == key and not faults(tree.root)
    install(tree, ["$kernel.tile_m"], [stump(0, 1, 1, 2)], arch=target)
    assert "never matches" in faults(tree.root)[0]


def source(pack):
    return pack["kernelDescriptors"][1]["kernel_source"]


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("ued", lambda d: d["knobs"].append("tile_m"), "repeats the knob 'tile_m'"),
        ("ued", lambda d: d.update(name="ConvDgrad"), "namespace:local"),
        ("ued", lambda d: d.update(graph_match={"native": "s", "nodes": []}), "either native or nodes"),
        ("kmd", lambda d: d["fields"][0].update(optional=True), "unknown key 'optional'"),
        ("umd", lambda d: d.update(scope="pack"), "graph or kernel"),
        ("udd", lambda d: d.update(dispatch_symbol=""), "dispatch_symbol must be text"),
        ("kdp", lambda d: d.update(arch=["gfx950:xnack-"]), "no feature suffix"),
        ("kdp", lambda d: d.update(arch=["gfx950", "sm_90"]), "'sm_90' must be a bare target"),
        ("kdp", lambda d: d["kernelDescriptors"][1].update(arch=["gfx942"]), "not among its pack's"),
        ("kdp", lambda d: source(d).update(kind="triton"), "kind 'triton' is unknown"),
        ("kdp", lambda d: source(d).update(colour=1), "unknown key 'colour'"),
        ("kdp", lambda d: source(d).update(builder="b"), "unknown key 'builder'"),
        ("kdp", lambda d: source(d).pop("symbol"), "symbol must be text"),
    ],
)
def test_the_check_fails_on_what_the_loader_refuses(tmp_path, kind, change, message):
    tree = Descriptors(tmp_path, packaged=True)
    install(tree, ["$kernel.tile_m"], [stump(0, 1, 1, 2)])
    with tree.edit(kind) as document:
        change(document)
    assert message in faults(tree.root)[0]


def test_nothing_is_shipped_into_an_engine_that_the_loader_drops(tree):
    model = model_for(tree.root)
    with tree.edit("ued") as ued:
        ued["knobs"].append("tile_m")
    with pytest.raises(KernelrankError, match=r"not shipped.*repeats the knob"):
        ship(model, tree.root)


def test_a_ranker_may_read_priority(tree):
    with tree.edit_kernel("bf16_dw5_w4") as kernel:
        kernel["priority"] = -3
    install(tree, ["$kernel.priority"], [stump(0, -1, 2, 1)])
    assert not faults(tree.root) and order(load(tree.root), dgrad())[0] == "bf16_dw5_w4"


def test_milliseconds_follow_from_tflops_at_any_size(tree):
    model = model_for(tree.root, **CALIBRATED)
    tried = [dgrad(n=1, c=1, k=1, input=[1, 1], filter=[1, 1], pad=[0, 0]), *problems(50), dgrad(n=2**26)]
    pairs = tried, np.arange(len(tried)), np.zeros(len(tried), np.intp)
    wanted = np.array([p.variables["flops"] for p in tried]) / np.exp(model.raw_scores(*pairs)) / 1e9
    np.testing.assert_allclose(np.exp(-per_millisecond(model).raw_scores(*pairs)), wanted, rtol=0.003)


@pytest.mark.parametrize("fields", [CALIBRATED, {}])
def test_a_time_ranker_has_the_same_order_and_lists_are_sorted_by_metric(tree, fields):
    model = model_for(tree.root, **fields)
    timed = ship(model, tree.root, metrics=["time"], problems=[dgrad()])
    document, (decision,) = tree.read("ranker"), report.check_json(timed.check)["time_decisions"]
    assert (document["objective"], document["score"]["calibrated"]) == ("min", bool(fields))
    assert order(as_model(timed.check.engine, timed.ranker, "gfx950"), dgrad()) == order(model, dgrad())
    if fields:
        tflops = model.sort(dgrad(), [decision["samples"][0]["instance"]])[0].score
        assert decision["samples"][0]["score"] == pytest.approx(
            dgrad().variables["flops"] / tflops / 1e9, 0.003
        )
    both = ship(model_for(tree.root, seed=1, **fields), tree.root)  # our own time ranker is kept up to date
    assert [(ranker.metric, both.promotion.ids[ranker.id]) for ranker in both.rankers] == [
        ("tflops", None),
        ("time", timed.ranker.id),
    ]
    assert tree.read("ued")["sort_kernel_catalog"]["default"] == [id_of("fallback"), *both.promotion.ids]


def test_folding_gives_way_where_the_graphs_differ_from_those_of_training(tree, caplog):
    model = model_for(tree.root, ranges={"spatial_dims": [2, 2]}, training={"limits": {}})
    folded = shipping.prepare(model, tree.root)
    assert "2 spatial axes" in report.cost_section(folded)
    volume = dgrad(input=[4, 90, 90], filter=[1, 3, 3], pad=[0, 1, 1], layout="NDHWC")
    general = ship(model, tree.root, problems=[volume])
    assert report.cost(folded.ranker)["feature_terms"] < report.cost(general.ranker)["feature_terms"]
    assert "take more terms" in caplog.text and order(load(tree.root), volume) == order(model, volume)


def timed_by_formula(model, listed):
    """Made up: the ranker's pick takes 5 us and then runs at 100 TFLOPS, and every other kernel is faster."""
    rows = []
    for problem in listed:
        pick, time_us = order(model, problem)[0], 5 + problem.variables["flops"] / 1e8
        rows += [
            Measurement(problem.key, label, Status.OK, time_us if label == pick else time_us / 3)
            for label in model.catalog.labels
        ]
    return dataset(model.catalog, rows, MI355X)


def test_the_engines_estimate_is_replaced_by_one_of_the_new_rankers_picks(tree, caplog):
    old = header("estimator") | {"adapter": "native", "objective": "max", "native": {"symbol": "s"}}
    (tree.root / "old.uhd.json").write_text(
        json.dumps(old | {"score": {"metric": "tflops", "calibrated": True}})
    )
    with tree.edit("ued") as ued:
        ued["predict_engine"] = {"gfx950": old["id"]}
    model = model_for(tree.root, ranges={"flops": [1, 1e15], "bytes": [1, 1e15]}, **CALIBRATED)
    listed = problems(150)
    data, rankers = (
        timed_by_formula(model, listed[10:]),
        shipping.prepare(model, tree.root, metrics=["tflops", "time"]),
    )

    assert with_estimators(rankers, data, lambda: None, None).outdated == [old["id"]]
    assert "--selector-revision" in caplog.text
    with pytest.raises(KernelrankError, match="timings are not at hand"):
        with_estimators(rankers, None, lambda: "r", True)
    assert [e.metric for e in with_estimators(rankers, data, lambda: "r", None).estimators] == ["tflops"]

    shipment = with_estimators(rankers, data, lambda: "selector/1", True)
    shipment.write()
    made = {found.metric: found for found in shipment.check.estimators}
    assert tree.read("ued")["predict_engine"] == {"gfx950": [made["tflops"].id, made["time"].id]}
    assert not shipment.outdated and not faults(tree.root) and shipment.estimators[0].error < 0.1
    for metric, found in made.items():
        assert found.uhd.trained_against["selector_revision"] == "selector/1"
        assert found.uhd.artifact.parts[-4:] == ("predict_engine", "gfx950", metric, "model.bin")
        scorer, errors = as_model(shipment.check.engine, found, "gfx950", model.catalog), []
        for problem in listed[:10]:
            ms = (5 + problem.variables["flops"] / 1e8) / 1000
            wanted = problem.variables["flops"] / ms / 1e9 if metric == "tflops" else 1 / ms
            errors.append(abs(math.log(scorer.sort(problem)[0].score / wanted)))
        assert np.median(errors) < 0.1

    ship(model_for(tree.root, seed=1), tree.root)
    assert "rankers have changed" in faults(tree.root)[0]


def test_each_slot_gets_a_ranker_with_no_metric(tree, kernelrank, tmp_path):
    with tree.edit("kdp") as pack:
        pack.update(version="1.1", slot="main")
        prep = pack | header("prep") | {"version": "1.1", "slot": "prep"}
        prep["kernelDescriptors"] = [pack["kernelDescriptors"][1] | header("only")]
        (tree.root / "prep.kdp.json").write_text(json.dumps(prep))
    with tree.edit("ued") as ued:
        main = {key: ued.pop(key) for key in ("metadata", "knobs", "sort_kernel_catalog")}
        ued.update(
            version="1.1", slots=[{"name": "prep", "metadata": main["metadata"]}, {"name": "main", **main}]
        )
    assert faults(tree.root) == ["no trained model decides for slot main of example:ConvDgrad: ship one"]
    model = save(model_for(tree.root, **CALIBRATED), tmp_path / "model.krm")
    with pytest.raises(InputError, match="no metric"):
        ship(model, tree.root, metrics=["time"])

    result = kernelrank.json(
        "ship", "model.krm", "--descriptors", tree.root, "--compact", "--semantics-revision", 2
    )
    document = tree.read("ranker")
    assert tree.path("ranker").parts[-4:-1] == ("main", "sort_kernel_catalog", "default")
    assert (document["version"], document["trained_against"]["slot"], stamp(tree)) == ("1.1", "main", 2)
    assert document["score"] == {"calibrated": False, "transform": "log"}
    assert tree.read("ued")["slots"][1]["sort_kernel_catalog"] == {"default": [result["uhd"]]}
    assert not faults(tree.root, 2) and order(load(tree.root), dgrad()) == order(model, dgrad())
    with tree.edit("ranker") as document:
        document["score"]["metric"] = "tflops"
    assert "drop the whole engine" in faults(tree.root, 2)[0]
