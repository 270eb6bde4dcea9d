import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from helpers.hipdnn_bench import DEVICE
from helpers.hipdnn_models import ensemble, install, model_bin, model_for, stump
from helpers.hipdnn_reader import Reader
from helpers.hipdnn_tree import Descriptors, dgrad, id_of, problems
from helpers.interrupts import ctrl_c_after_each_rename
from kernelrank.core.errors import InputError, KernelrankError
from kernelrank.core.expr.expressions import references
from kernelrank.core.records.catalog import Catalog, Instance
from kernelrank.hipdnn.descriptors.tree import Tree
from kernelrank.hipdnn.graphs.graph import problem_to_graph
from kernelrank.hipdnn.rankers.shipped import open_engine
from kernelrank.hipdnn.shipping import report
from kernelrank.hipdnn.shipping import ship as shipping
from kernelrank.hipdnn.shipping.check import check
from kernelrank.models import load
from kernelrank.models.file import save
from kernelrank.ops.parse import parse_problem

KERNEL = "bf16_mem_32x32_v1"


@pytest.fixture
def tree(tmp_path):
    return Descriptors(tmp_path)


def ship(model, root, **options):
    shipment = shipping.prepare(model, root, **options)
    shipment.write()
    return shipment


def faults(root):
    return check(open_engine(Tree(root), None)).faults


def assert_same_order(model, root, tried):
    reader, shipped = Reader(root), load(root)
    for problem in tried:
        expected = [entry.instance for entry in model.sort(problem)]
        assert reader.rank(problem_to_graph(problem), expected, DEVICE) == expected
        assert [entry.instance for entry in shipped.sort(problem)] == expected


def test_an_independent_reader_gives_the_models_order_ties_included(tree):
    with tree.edit_kernel("bf16_dw5_w4") as kernel:
        kernel["priority"] = 1
    model = model_for(tree.root, ranges={"spatial_dims": [2, 2]}, trained_on=frozenset([dgrad().id]))
    ship(model, tree.root)
    others = [dgrad(input=[9] * rank, filter=[3] * rank, pad=[1] * rank, layout="NCHW") for rank in (1, 3)]
    assert_same_order(model, tree.root, [*problems(25), *others])
    assert load(tree.root).trained_on == {dgrad().id}


def test_values_on_a_threshold_and_above_2_to_the_24(tree):
    edge = 2**24 + 1
    model = model_for(
        tree.root, features=["n * kernel.block_w / 4"], trees=ensemble([(0, edge, 0, 1), (0, 0, 0, 1)])
    )
    ship(model, tree.root)
    tried = [dgrad(n=n, input=[1, 1]) for n in (edge, edge + 1)]
    assert len({tuple(entry.instance for entry in model.sort(problem)) for problem in tried}) == 2
    assert_same_order(model, tree.root, tried)


def test_scores_too_large_for_the_exponential_are_scaled(tree):
    model = model_for(tree.root, trees=ensemble([(0, 32, -5000, 900), (0, 128, 3, 2000), (1, 4, 1, 0)]))
    ship(model, tree.root)
    assert_same_order(model, tree.root, [dgrad()])


def test_a_calibrated_model_keeps_its_tflops(tree):
    model = model_for(tree.root, transform="log", calibrated=True)
    ship(model, tree.root)
    assert tree.read("ranker")["score"] == {"metric": "tflops", "calibrated": True, "transform": "log"}
    assert load(tree.root).sort(dgrad())[0].score == model.sort(dgrad())[0].score


def test_it_adds_two_files_and_one_id_and_gives_the_same_bytes_twice(tree, tmp_path):
    tree.path("ued").write_bytes(tree.path("ued").read_bytes().replace(b"  ", b"\t").replace(b"\n", b"\r\n"))
    tree.path("ued").chmod(0o640)
    copy, before = shutil.copytree(tree.root, tmp_path / "copy"), tree.snapshot()
    uhd = ship(model_for(tree.root), tree.root).promotion.id
    after, old = tree.snapshot(), f'"{id_of("fallback")}"'.encode()
    assert {path.name for path, data in after.items() if data and before.get(path) != data} == {
        "example.ued.json",
        "heuristic.uhd.json",
        "model.bin",
    }
    assert after[tree.path("ued")] == before[tree.path("ued")].replace(
        old, old + f',\r\n\t\t\t"{uhd}"'.encode()
    )
    assert tree.path("ued").stat().st_mode & 0o777 == 0o640
    assert not shipping.prepare(model_for(tree.root), tree.root).changes
    ship(model_for(copy), copy)
    assert all(
        (copy / path.relative_to(tree.root)).read_bytes() == data for path, data in after.items() if data
    )


def test_the_old_model_is_replaced_in_its_place(tree):
    old = install(tree, ["$kernel.tile_m"], [stump(0, 1, 1, 2)])
    timed = install(tree, ["$kernel.tile_m"], [stump(0, 1, 1, 2)], score={"metric": "time"}, objective="min")
    with tree.edit("ued") as ued:
        ued["predict_engine"] = {"gfx950": id_of("estimator")}
    shipment = ship(model_for(tree.root), tree.root)
    assert tree.read("ued")["sort_kernel_catalog"] == {
        "default": [id_of("fallback"), shipment.promotion.id, timed]
    }
    assert (shipment.promotion.replaces, shipment.outdated, faults(tree.root)) == (
        old,
        [id_of("estimator")],
        [],
    )
    assert not shipping.prepare(model_for(tree.root), tree.root).outdated


def test_an_arch_entry_that_would_hide_the_model_is_the_one_replaced(tree):
    install(tree, ["$kernel.tile_m"], [stump(0, 1, 1, 2)], arch="gfx950")
    with pytest.raises(KernelrankError, match="would still decide: pass --arch gfx950"):
        ship(model_for(tree.root), tree.root, arch="default")
    assert ship(model_for(tree.root), tree.root).ranker.arch == "gfx950"


@pytest.mark.parametrize("shipped_before", [False, True])
def test_a_failure_at_any_step_leaves_the_tree_as_it_was(tree, monkeypatch, shipped_before):
    if shipped_before:
        ship(model_for(tree.root, seed=1), tree.root)
    before, shipment = tree.snapshot(), shipping.prepare(model_for(tree.root), tree.root)
    for name in ("fsync", "replace"):
        for step in range(3):
            real, calls = getattr(os, name), iter(range(99))

            def flaky(*args, real=real, calls=calls, step=step):
                if next(calls) == step:
                    raise OSError(28, "No space left on device")
                return real(*args)

            with monkeypatch.context() as patch, pytest.raises(KernelrankError, match="Nothing was changed"):
                patch.setattr(os, name, flaky)
                shipment.write()
            assert tree.snapshot() == before


def test_ctrl_c_waits_until_all_the_files_are_written(tree):
    shipment = shipping.prepare(model_for(tree.root), tree.root)
    with ctrl_c_after_each_rename():
        shipment.write()
    assert not shipment.changes and not faults(tree.root)
    assert not list(tree.root.rglob(".*"))


def edit_metadata(tree, **values):
    with tree.edit_kernel(KERNEL) as kernel:
        kernel["metadata"] |= values


def edit(tree, kind, change):
    with tree.edit(kind) as document:
        change(document)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.add_kernels({"new": {"tile_m": 7}}), "were added.*1, such as new"),
        (lambda t: t.rebuild(KERNEL), "was altered.*kernel_source"),
        (lambda t: edit_metadata(t, tile_k=64), "was altered.*tile_k 64"),
        (lambda t: edit_metadata(t, filter_h=7), "was altered.*filter_h 7"),
        (lambda t: (t.add_knob("stages"), edit_metadata(t, stages=2)), "new field stages"),
        (lambda t: edit(t, "ued", lambda d: d["knobs"].remove("tile_n")), "would drop.*not knobs.*tile_n"),
        (lambda t: edit(t, "ued", lambda d: d.update(slots=[], version="1.1")), "slotted"),
        (lambda t: t.path("uhd").unlink(), "dangling id"),
        (lambda t: shutil.copy(t.path("ued"), t.root / "gfx942.ued.json"), "ship into the source tree"),
    ],
)
def test_refusals_change_nothing(tree, change, message):
    model = model_for(tree.root)
    change(tree)
    before = tree.snapshot()
    with pytest.raises(KernelrankError, match=message):
        ship(model, tree.root)
    assert tree.snapshot() == before


def test_a_feature_that_can_be_null_is_refused(tree):
    model = model_for(tree.root, features=["c / kernel.tile_n"], thresholds=[[2]])
    with pytest.raises(KernelrankError, match=r"has no value for bf16_dw.*declared order"):
        ship(model, tree.root)


def test_files_that_serve_another_entry_are_not_overwritten(tree):
    old = install(tree, ["$kernel.tile_m"], [stump(0, 1, 1, 2)])
    edit(tree, "ued", lambda ued: ued.update(predict_engine={"default": old}))
    with pytest.raises(InputError, match=r"also lists under predict_engine\.default"):
        ship(model_for(tree.root), tree.root)


def test_harmless_changes_are_accepted(tree, tmp_path):
    """Timings come from a packaged tree, and the model goes into its source."""
    model = model_for(Descriptors(tmp_path / "packaged", packaged=True).root)
    tree.renew_engine_id()
    tree.add_knob("stages", 2)
    tree.remove_kernels([KERNEL])
    tree.add_kernels({"another_helper": {"kernel_family": 2, "cpg": 4}})
    assert ship(model, tree.root).pruned == [KERNEL] and not faults(tree.root)


def test_a_model_trained_without_descriptors_is_matched_by_its_knobs(tree):
    bound = model_for(tree.root)
    knobs = {json.dumps(instance.knobs): instance.knobs for instance in bound.catalog.instances}
    model = replace(
        bound, catalog=Catalog("table", "conv_dgrad", tuple(map(Instance, knobs, knobs.values())))
    )
    assert len(ship(model, tree.root).labels) == 22
    assert_same_order(bound, tree.root, [dgrad()])


def test_a_knob_that_a_table_left_blank_stays_null_when_shipped(tree):
    bound = model_for(tree.root, features=["value_or_default(kernel.block_w, 99)"], thresholds=[[4, 50]])
    blanked = [
        Instance(i.label, {k: v for k, v in i.knobs.items() if v != 0}, kernel_id=i.kernel_id)
        for i in bound.catalog.instances
    ]
    model = replace(bound, catalog=Catalog("table", "conv_dgrad", tuple(blanked)))
    ship(model, tree.root)
    assert_same_order(model, tree.root, [dgrad()])


def real_tree(shared, folder):
    source = shared / "hipdnn/descriptors/gfx950_conv_dgrad_aot"
    root = shutil.copytree(source, folder / "real", copy_function=shutil.copyfile)
    for path in (root, *filter(Path.is_dir, root.rglob("*"))):
        path.chmod(0o755)
    return root


def test_every_feature_of_amds_own_dgrad_ranker_has_a_value(shared, tmp_path):
    """Its model.bin is not published, so one stump stands in."""
    path = next((root := real_tree(shared, tmp_path)).rglob("heuristic.uhd.json"))
    uhd = json.loads(path.read_text())
    del uhd["tree_data"]["hash"]
    path.write_text(json.dumps(uhd))
    signature = uhd["features_signature"]
    trees = [stump(signature.index("$kernel.tile_m"), 128, 1, 2)]
    path.with_name("model.bin").write_bytes(model_bin(trees, len(signature), uhd["features_hash"]))
    assert not faults(root)
    assert load(root).catalog[load(root).sort(dgrad())[0].instance].knobs["tile_m"] == 256


def test_a_model_ships_into_the_real_dgrad_descriptors(shared, kernelrank, tmp_path):
    root = real_tree(shared, tmp_path)
    assert "model.bin is missing" in kernelrank.error("ship", "--check", root, code=1)
    model, ued = save(model_for(root), tmp_path / "model.krm"), next(root.glob("*.ued.json"))
    before = ued.read_text()
    result = kernelrank.json("ship", "model.krm", "--descriptors", root)
    assert ued.read_text() == before.replace("9ab01cdd-c99c-4c22-87ea-9486bc09d17c", result["uhd"])
    (decision,) = kernelrank.json("ship", "--check", root)["decisions"]
    assert (decision["arch"], decision["decided_by"], decision["uhd"]) == ("gfx950", "model", result["uhd"])
    assert_same_order(model, root, problems(5))


def test_dry_run_shows_the_diff_and_check_fails_on_a_corrupt_hash(tree, kernelrank, tmp_path):
    save(model_for(tree.root), tmp_path / "model.krm")
    before = tree.snapshot()
    shown = kernelrank("ship", "model.krm", "--descriptors", tree.root, "--dry-run").stdout
    assert tree.snapshot() == before
    result = kernelrank.json("ship", "model.krm", "--descriptors", tree.root)
    assert (
        f'+      "{result["uhd"]}"' in shown and f"{result['trees']} trees, {result['nodes']} nodes" in shown
    )
    assert (result["bytes"], result["nodes"]) == (tree.path("model").stat().st_size, 45)
    edit(tree, "ranker", lambda uhd: uhd.update(features_hash="sha256:" + "0" * 16))
    failed = kernelrank("ship", "--check", tree.root, code=1)
    assert (
        "features_hash" in failed.stderr
        and f"native ranker {id_of('fallback')} (no metric, for default) decides" in failed.stdout
    )


def test_the_check_fails_where_no_model_decides_or_a_new_value_has_no_code(tree):
    assert "no trained model decides" in faults(tree.root)[0]
    codes = {"$kernel.pipeline": {"mem": 0, "compv3": 1, "direct": 2}}
    install(tree, ["$kernel.pipeline"], [stump(0, 1, 1, 2)], categorical_encoding=codes)
    assert not faults(tree.root)
    tree.add_kernels({"rare": {"pipeline": "compv4", "filter_h": 11, "cpg": 7}})
    assert "no value for rare" in faults(tree.root)[0]


ORACLE = """#!{python}
import hashlib, json, sys
sys.path.append({tests!r})
from helpers.hipdnn_reader import evaluate
request = json.load(sys.stdin)
text = json.dumps(request["signature"], separators=(",", ":"), sort_keys=True)
reply = {{"features_hash": "sha256:" + hashlib.sha256(text.encode()).hexdigest()[:16]}}
reply["values"] = [evaluate(request["signature"], row) for row in request["rows"]]
{twist}
print(json.dumps(reply))
"""


@pytest.mark.parametrize(
    ("twist", "message"),
    [
        ("", None),
        ("reply['values'][3][0] += 1", "for feature 0 where we give"),
        ("reply['features_hash'] = 'sha256:1'", "gives features_hash"),
        ("sys.exit('unknown operator')", "refuses the features: unknown operator"),
    ],
)
def test_hipdnns_own_tool_gives_a_second_opinion(tree, tmp_path, monkeypatch, twist, message):
    oracle = tmp_path / "hipdnn_uhd_features"
    oracle.write_text(ORACLE.format(python=sys.executable, tests=str(Path(__file__).parents[1]), twist=twist))
    oracle.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    if message is None:
        assert f"{oracle} agrees" in report.check_text(ship(model_for(tree.root), tree.root).check)
    else:
        with pytest.raises(KernelrankError, match=message):
            ship(model_for(tree.root), tree.root)


def test_a_tree_that_dvc_has_not_pulled_is_refused(tree):
    model = model_for(tree.root)
    (tree.root / "heuristics.dvc").write_text("outs:\n- md5: 0a.dir\n  nfiles: 4\n  path: heuristics\n")
    with pytest.raises(InputError, match=r"was not pulled: run `dvc pull .*heuristics\.dvc`"):
        ship(model, tree.root)
    install(tree, ["$kernel.tile_m"], [stump(0, 1, 1, 2)])
    with pytest.raises(InputError, match="has 2 of its 4 files"):
        ship(model, tree.root)


@pytest.mark.parametrize(
    ("kept", "added", "in_git"),
    [
        ("heuristics", "heuristics", []),
        ("artifacts", "heuristics", []),
        ("heuristics/old/model.bin", "model.bin", ["heuristic.uhd.json"]),
    ],
)
def test_dvc_commands_follow_the_trees_own_pointers(tree, kept, added, in_git):
    assert not report.dvc_commands(shipping.prepare(model_for(tree.root), tree.root))
    (path := tree.root / kept).mkdir(parents=True)
    (path / "file").touch()
    Path(f"{path}.dvc").write_text(f"outs:\n- path: {path.name}\n")
    commands = report.dvc_commands(ship(model_for(tree.root), tree.root))
    assert [[Path(word).name for word in command.split()] for command in commands] == [
        ["dvc", "add", added],
        ["dvc", "push", f"{added}.dvc"],
        ["git", "add", f"{added}.dvc", *in_git, "example.ued.json"],
    ]


@pytest.mark.exhaustive
def test_the_printed_commands_publish_the_model_with_real_dvc(tmp_path):
    tree = Descriptors(tmp_path / "a repo")
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def shell(command):
        subprocess.run(command, shell=True, cwd=tree.root.parent, env=env, check=True)

    install(tree, ["$kernel.tile_m"], [stump(0, 1, 1, 2)])
    shell("git init -q && dvc init -q && dvc remote add -d local ../remote && dvc config cache.type symlink")
    shell("dvc add -q descriptors/heuristics")
    shipment = ship(model_for(tree.root), tree.root)
    shell(" && ".join(report.dvc_commands(shipment)))
    shell("rm -rf descriptors/heuristics .dvc/cache")
    with pytest.raises(InputError, match="not pulled"):
        faults(tree.root)
    shell("dvc pull -q")
    assert load(tree.root).id == shipment.promotion.id


def test_passed_through_operations_ship_by_their_own_names(tree):
    name = "graph.nodes[0].q.dims[2]"
    features = [f"value_or_default(ceil_div({name}, kernel.tile_m), -1)", "flops"]
    ranges = {name: [64, 4096], "flops": [1e6, 1e9]}
    model = model_for(
        tree.root, features=features, thresholds=[[2, 16], [1e7]], op="SdpaAttributes", ranges=ranges
    )
    assert len(ship(model, tree.root).check.decisions[0].picks) == 2
    problem = {"op": "SdpaAttributes", name: 512, "flops": 1e8, "graph.flops": 1e8}
    assert [e.instance for e in load(tree.root).sort(problem)] == [e.instance for e in model.sort(problem)]


def test_a_matmul_ranker_of_an_earlier_release_keeps_hipdnns_own_m(tree):
    """Its timings were stored with hipDNN's M as m, which is now n."""
    features = ["value_or_default(m / kernel.tile_m, -1)", "(trans == 'TN') * kernel.tile_n"]
    seen = {
        "ranges": {"m": [1, 9], "n": [2, 8]},
        "choices": {"trans": ["TN"]},
        "trained_on": frozenset({"0" * 16}),
    }
    model = model_for(tree.root, 0, features, [[0, 1, 20, 64], [64]], "gemm", **seen)
    gemm = parse_problem({"op": "gemm", "dtype": "bf16", "m": 64, "n": 4096, "k": 8, "trans": "NT"})
    graph, orders = problem_to_graph(gemm), []
    earlier = {k: v for k, v in model.catalog.engine.items() if k != "matrices"}
    for engine in (model.catalog.engine, earlier, {}):
        ship(own := replace(model, catalog=replace(model.catalog, engine=engine)), tree.root)
        orders.append([entry.instance for entry in own.sort(graph)])
        assert Reader(tree.root).rank(graph, orders[-1], DEVICE) == orders[-1]
    assert orders[0] != orders[1] == orders[2]
    for today in (own.with_catalog(model.catalog), load(tree.root)):
        assert [entry.instance for entry in today.sort(gemm)] == orders[1]
        assert (today.ranges["n"], today.choices["trans"], today.trained_on) == ([1, 9], ["NT"], None)


def test_any_name_that_the_engine_bound_can_be_read(tree):
    ranges = {"graph.node_count": [1, 1], "blocks": [1, 99], "q.rows": [1, 99]}
    features = ["blocks / (kernel.tile_m + 1)", "q.rows"]
    ship(model_for(tree.root, 0, features, [[0.1], [9]], "SdpaAttributes", ranges=ranges), tree.root)
    assert references(tree.read("ranker")["features_signature"]) == {"blocks", "q.rows", "kernel.tile_m"}


def test_a_damaged_provenance_is_passed_over_as_hipdnn_does(tree):
    ship(model_for(tree.root), tree.root)
    with tree.edit("ranker") as uhd:
        uhd["provenance"]["kernelrank"]["devices"][0]["memory_bus_width"] = []
    assert not faults(tree.root)


def test_a_model_that_reads_no_knob_is_said_to_leave_the_declared_order(tree, caplog):
    ship(model_for(tree.root), tree.root)
    assert "reads no knob" not in caplog.text
    ship(model_for(tree.root, 0, ["n"], [[8]]), tree.root)
    assert "reads no knob" in caplog.text
