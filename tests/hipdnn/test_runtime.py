"""Each rule by which hipDNN disables a ranker, tripped on a tree that passes without the change."""

import json

import pytest

from helpers.hipdnn_models import install, model_bin, stump
from helpers.hipdnn_tree import Descriptors, header, id_of
from kernelrank.hipdnn.descriptors.engine import load_engine
from kernelrank.hipdnn.descriptors.tree import Tree
from kernelrank.hipdnn.descriptors.uhd import features_hash
from kernelrank.hipdnn.rankers.runtime import Cause, decide, load_rankers

SIGNATURE = ["$kernel.tile_m", {"*": ["$kernel.tile_n", "$graph.flops"]}]
TREES = [stump(0, 64, 1, 2)]


@pytest.fixture
def tree(tmp_path):
    tree = Descriptors(tmp_path)
    tree.model = install(tree, SIGNATURE, TREES)
    return tree


def rankers(tree):
    return load_rankers(load_engine(Tree(tree.root)))


def causes(tree):
    return {fault.cause for ranker in rankers(tree) if ranker.id == tree.model for fault in ranker.faults}


def decider(tree, arch="gfx950", metric="tflops"):
    chosen, _ = decide(rankers(tree), arch, metric)
    return chosen and chosen.id


def against(document, kind):
    return document["trained_against"][kind]


def test_an_intact_model_decides(tree):
    assert not causes(tree) and decider(tree) == tree.model


@pytest.mark.parametrize(
    ("kind", "change", "cause"),
    [
        ("ranker", lambda d: against(d, "ued").update(id=id_of("other")), Cause.ENGINE_ID),
        ("ranker", lambda d: against(d, "kmd").update(id=id_of("other")), Cause.REVISION),
        ("ued", lambda d: d.update(revision="2.0"), Cause.REVISION),
        ("kmd", lambda d: d.update(revision="2.0"), Cause.REVISION),
        ("umd", lambda d: d.update(revision="2.0"), Cause.REVISION),
        ("ranker", lambda d: against(d, "kmd").update(revision="1.1"), Cause.REVISION),
        ("ranker", lambda d: against(d, "umd").clear(), Cause.MATCHERS),
        ("kdp", lambda d: d["matchers"].clear(), Cause.MATCHERS),
        ("ranker", lambda d: d["trained_against"].update(feature_semantics_revision=2), Cause.SEMANTICS),
        ("ued", lambda d: d["knobs"].remove("tile_m"), Cause.KNOB),
        ("ued", lambda d: d["knobs"].remove("tile_n"), Cause.KNOB),
        ("ranker", lambda d: d["features_signature"].reverse(), Cause.FEATURES_HASH),
        ("ranker", lambda d: d.update(categorical_encoding={"$a": {"b": 1}}), Cause.FEATURES_HASH),
        ("ranker", lambda d: d["tree_data"].update(hash="0" * 64), Cause.ARTIFACT),
        ("ranker", lambda d: d["tree_data"].update(artifact="gone.bin"), Cause.ARTIFACT),
        ("ranker", lambda d: d["tree_data"].update(hash="sha256:" + d["tree_data"]["hash"]), Cause.FILE),
        ("ranker", lambda d: d["tree_data"].update(artifact="../model.bin"), Cause.FILE),
        ("ranker", lambda d: d.update(objective="min"), Cause.FILE),
        ("ranker", lambda d: d["score"].update(transform="cube"), Cause.FILE),
        ("ranker", lambda d: d.update(native={"symbol": "s"}), Cause.FILE),
        ("ranker", lambda d: d.update(features_signature=[{"floor": [1]}]), Cause.FILE),
        ("ranker", lambda d: d.update(features_signature=[{"+": [1] * 40_000}] * 2), Cause.FILE),
        ("ranker", lambda d: d.update(provenance=[0] * 140_000), Cause.FILE),
        ("ranker", lambda d: d.update(version="1.3"), Cause.FILE),
        ("ranker", lambda d: d.pop("trained_against"), Cause.FILE),
    ],
)
def test_a_broken_rule_leaves_the_fallback_to_decide(tree, kind, change, cause):
    with tree.edit(kind) as document:
        change(document)
    assert causes(tree) == {cause}
    assert decider(tree) == id_of("fallback")


@pytest.mark.parametrize(
    ("count", "hashed", "cause"),
    [(2, "sha256:0", Cause.FEATURES_HASH), (3, features_hash(SIGNATURE), Cause.ARTIFACT)],
)
def test_the_model_file_must_state_the_same_features(tree, count, hashed, cause):
    tree.path("model").write_bytes(model_bin(TREES, count, hashed))
    with tree.edit("ranker") as document:
        del document["tree_data"]["hash"]
    assert causes(tree) == {cause}


def test_a_repeated_key_is_refused(tree):
    tree.path("ranker").write_text(tree.path("ranker").read_text().replace("{", '{"name": "x", ', 1))
    assert causes(tree) == {Cause.FILE}


def test_two_rankers_of_one_metric_disable_each_other(tree):
    for name, score in (("second", {"metric": "tflops"}), ("third", {})):
        (tree.root / f"{name}.uhd.json").write_text(
            json.dumps(tree.read("uhd") | header(name) | {"score": score})
        )
        with tree.edit("ued") as ued:
            ued["sort_kernel_catalog"]["default"].append(id_of(name))
    assert causes(tree) == {Cause.METRIC} and decider(tree) is None


def test_a_later_minor_revision_and_a_changed_pack_keep_the_model(tree):
    with tree.edit("ued") as ued:
        ued["revision"] = "1.7"
    tree.add_kernels({"new": {"tile_m": 7}})
    assert decider(tree) == tree.model


def test_a_matcher_of_another_arch_need_not_be_named_by_an_arch_model(tree):
    own = install(tree, SIGNATURE, TREES, arch="gfx950")
    (tree.root / "m.umd.json").write_text(json.dumps(tree.read("umd") | header("second matcher")))
    pack = tree.read("kdp") | header("pack 2") | {"arch": ["gfx942"], "matchers": [id_of("second matcher")]}
    (tree.root / "p.kdp.json").write_text(json.dumps(pack))
    assert causes(tree) == {Cause.MATCHERS}
    assert (decider(tree, "gfx950"), decider(tree, "gfx942")) == (own, id_of("fallback"))


def test_the_arch_beats_the_default_even_when_it_is_broken(tree):
    own = install(tree, SIGNATURE, TREES, arch="gfx950")
    assert (decider(tree, "gfx950"), decider(tree, "gfx942")) == (own, tree.model)
    next(tree.root.rglob("gfx950/tflops/model.bin")).unlink()
    assert decider(tree) == id_of("fallback")


def test_another_metric_goes_to_the_ranker_without_one_and_then_to_tflops(tree):
    assert decider(tree, metric="time") == id_of("fallback")
    with tree.edit("ued") as ued:
        ued["sort_kernel_catalog"]["default"] = tree.model
    assert decider(tree, metric="time") == tree.model
