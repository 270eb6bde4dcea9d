"""Engines of every kind, from a user's shapes or graph files to a validated ranker, against the stand-in bench."""

import json
import zlib
from dataclasses import replace

import pytest

from helpers.hipdnn_graphs import attention, attentions, conv_with_bias, rms_norm, write_graphs
from helpers.hipdnn_tree import Bench, Descriptors, dgrad, problems
from kernelrank.core.store.store import Store
from kernelrank.hipdnn.graphs.graph import graph_to_problem
from kernelrank.models import load
from kernelrank.ops.parse import parse_problem, problem_from_key

COLLECT = ("collect", "--runner", "hipdnn-bench", "--device", "hip:0", "--shapes")
TRAIN = ("train", "--recipe", "quick", "--no-mlflow", "--out", "model.krm", "--revision")


def engine(tmp_path, monkeypatch, *node_types, name="example:Engine"):
    tree = Descriptors(tmp_path, packaged=True).serve(*node_types, name=name)
    bench = Bench(tmp_path, tree.root)
    for variable, value in bench.env.items():
        monkeypatch.setenv(variable, value)
    return tree, bench


def shapes(tmp_path, listed):
    (tmp_path / "shapes.jsonl").write_text("".join(json.dumps(p.to_json()) + "\n" for p in listed))
    return "shapes.jsonl"


def stored(tmp_path, revision="latest", store="kernelrank-store"):
    """The instances that have rows, by problem."""
    place, found = Store(tmp_path / store), {}
    for row in place.read(place.revision(revision).id, ["problem", "instance"]).to_pylist():
        found.setdefault(problem_from_key(row["problem"]), set()).add(row["instance"])
    return found


def test_graph_files_reach_the_bench_as_they_are_and_keep_the_names_that_it_binds(
    kernelrank, tmp_path, monkeypatch
):
    _, bench = engine(tmp_path, monkeypatch, "SdpaAttributes")
    folder = write_graphs(tmp_path / "graphs", [attention(), attention(causal=True), rms_norm()])
    result = kernelrank.json(*COLLECT, folder)
    assert (result["problems"], result["timed"], sum(result["requested"]["unserved"].values())) == (2, 36, 1)
    assert {entry["graph"] for entry in bench.log if not entry["kernel"]} == {
        zlib.crc32(path.read_bytes()) for path in folder.iterdir()
    }
    assert {problem.fields["example.mask_class"] for problem in stored(tmp_path)} == {0, 2}

    kernelrank("export", "--out", "rows.csv")
    assert kernelrank.json("import", "rows.csv", "--store", "other")["revision"] == result["revision"]
    (tmp_path / "listed.jsonl").write_text(kernelrank("shapes", folder).stdout)
    assert kernelrank.json(*COLLECT, "listed.jsonl", "--store", "other")["timed"] == 0
    (problem, _) = stored(tmp_path, store="other")
    assert Store(tmp_path / "other").graphs.get(problem.id) in {
        path.read_bytes() for path in folder.iterdir()
    }


def test_a_graph_that_cannot_be_listed_is_shown_with_its_cause_until_it_can(
    kernelrank, tmp_path, monkeypatch
):
    _, bench = engine(tmp_path, monkeypatch, "ConvolutionBwdAttributes")
    listed = shapes(tmp_path, [dgrad(n=1), dgrad(n=3), dgrad(dtype="fp16")])
    bench.set_up(unlisted=3)
    done = kernelrank(*COLLECT, listed, code=1)
    assert "1  skipped: enumerate failed (Invalid candidate page buffer)" in done.stdout
    assert "no instance serves 1 problems" in done.stdout
    bench.set_up()
    assert kernelrank.json(*COLLECT, listed)["requested"]["reasons"] == {}


@pytest.mark.exhaustive
def test_a_wgrad_is_timed_with_both_types_of_dw(kernelrank, tmp_path, monkeypatch):
    engine(tmp_path, monkeypatch, "ConvolutionWrwAttributes", name="example:CONV_WRW")
    depthwise = dgrad(op="conv_wgrad", groups=64)
    kernelrank(*COLLECT, shapes(tmp_path, [depthwise]))
    timed = stored(tmp_path)
    assert timed.pop(parse_problem({**depthwise.fields, "dtype_dw": "fp32"})) == {
        "bf16_dw3_w4",
        "bf16_dw3_w16",
    }
    assert len(timed.pop(depthwise)) == 6 and not timed


@pytest.mark.exhaustive
def test_a_slot_is_timed_beside_the_first_kernel_of_the_others_as_in_a_whole_sweep(
    kernelrank, tmp_path, monkeypatch
):
    tree, bench = engine(tmp_path, monkeypatch, "SdpaBackwardAttributes")
    tree.split_into_slots()
    graph = attention(backward=True)
    result = kernelrank.json(*COLLECT, write_graphs(tmp_path / "graphs", [graph]))
    assert {slot: one["timed"] for slot, one in result["slots"].items()} == {"dq": 6, "dkdv": 6}
    assert result["timed"] == 12 and len(set(bench.launched)) == 11

    (tmp_path / "sweep.csv").write_text(bench.sweep(graph_to_problem(graph), engine="example:Engine"))
    kernelrank("import", "sweep.csv", "--descriptors", tree.root, "--store", "imported")
    for slot in ("dq", "dkdv"):
        ours, theirs = (
            sorted(
                map(str, store.read(store.revision(slot).id, ["problem", "instance", "time_us"]).to_pylist())
            )
            for store in (Store(tmp_path / "kernelrank-store"), Store(tmp_path / "imported"))
        )
        assert ours == theirs and "ws.bytes" not in ours[0]


@pytest.mark.exhaustive
def test_graphs_of_several_kinds_make_one_ranker(kernelrank, tmp_path, monkeypatch):
    tree, _ = engine(tmp_path, monkeypatch, "SdpaAttributes", "ConvolutionFwdAttributes", "RMSNormAttributes")
    fused = [conv_with_bias(n=n, c=c) for n in (1, 8, 64) for c in (32, 256)]
    graphs = [*attentions(40), *fused, rms_norm(64), rms_norm(8192)]
    folder = write_graphs(tmp_path / "graphs", graphs)
    assert kernelrank.json(*COLLECT, folder)["problems"] == 48
    assert kernelrank.json(*COLLECT, folder)["timed"] == 0
    kernelrank(*TRAIN, "latest")
    (compared,) = kernelrank.json("ship", "model.krm", "--descriptors", tree.root)["validation"]["rankers"]
    assert compared["decided"] == compared["graphs"] > 3 and compared["time_ratio"] < 0.95
    assert "example." not in json.dumps(tree.read("ranker")["features_signature"])
    model, shipped = load(tmp_path / "model.krm"), load(tree.root)
    for graph in graphs[::7]:
        assert [r.instance for r in model.sort(graph)] == [r.instance for r in shipped.sort(graph)]
    reply = json.loads(kernelrank("sort", "model.krm", folder / "001.fb").stdout)
    assert [entry["instance"] for entry in reply["ranked"]] == [r.instance for r in model.sort(graphs[1])]
    assert "missing" not in json.dumps(reply)


@pytest.mark.exhaustive
def test_each_slot_gets_a_ranker_of_its_own(kernelrank, tmp_path, monkeypatch):
    tree, _ = engine(tmp_path, monkeypatch, "SdpaBackwardAttributes")
    tree.split_into_slots()
    kernelrank(*COLLECT, write_graphs(tmp_path / "graphs", attentions(30, backward=True)), "--budget", "90%")
    for slot in ("dq", "dkdv"):
        kernelrank(*TRAIN, slot)
        shipped = kernelrank.json("ship", "model.krm", "--descriptors", tree.root)
        (compared,) = shipped["validation"]["rankers"]
        assert f"/{slot}/sort_kernel_catalog/" in shipped["files"][0]
        assert (compared["incumbent"], compared["decided"]) == ("the native scorer", compared["graphs"])
    kernelrank("ship", "--check", tree.root)


@pytest.mark.exhaustive
def test_a_wgrad_ranker_ships_once_the_direct_kernels_are_timed(kernelrank, tmp_path, monkeypatch):
    tree, _ = engine(tmp_path, monkeypatch, "ConvolutionWrwAttributes", name="example:CONV_WRW")
    listed = [parse_problem({**problem.fields, "op": "conv_wgrad"}) for problem in problems(40)]
    kernelrank(*COLLECT, shapes(tmp_path, listed))
    kernelrank(*TRAIN, "latest")
    model = load(tmp_path / "model.krm")
    direct = tuple(label for label in model.catalog.labels if "_dw" in label)
    replace(model, unmeasured=direct).save(tmp_path / "partial.krm")
    assert "fp32 dW" in kernelrank.error("ship", "partial.krm", "--descriptors", tree.root, code=1)
    assert kernelrank.json("ship", "model.krm", "--descriptors", tree.root)["validation"]["validated"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [{}, {"bias": True, "activation": "relu"}])
def test_a_gemm_ranker_picks_in_hipdnn_what_it_picks_here(kernelrank, tmp_path, monkeypatch, options):
    tree, _ = engine(tmp_path, monkeypatch, "MatmulAttributes")
    listed = [
        parse_problem({"op": "gemm", "dtype": "bf16", "m": m, "n": n, "k": k, "trans": "TN", **options})
        for m in (32, 512, 4096, 16384)
        for n in (16, 256, 2048, 32768)
        for k in (256, 4096)
    ]
    kernelrank(*COLLECT, shapes(tmp_path, listed))
    kernelrank(*TRAIN, "latest")
    assert kernelrank.json("ship", "model.krm", "--descriptors", tree.root)["validation"]["validated"]
    model, shipped = load(tmp_path / "model.krm"), load(tree.root)
    assert [model.sort(p)[0].instance for p in listed] == [shipped.sort(p)[0].instance for p in listed]
    assert len({model.sort(p)[0].instance for p in listed}) > 1
