"""Models that other tools shipped, in each form, loaded as ours."""

import json
import math

import numpy as np
import pytest

from helpers.hipdnn_models import MI355X, install, stump, union
from helpers.hipdnn_tree import Descriptors, dgrad, id_of
from kernelrank.core.errors import InputError
from kernelrank.hipdnn.descriptors.catalog import engine_catalog
from kernelrank.hipdnn.descriptors.engine import load_engine
from kernelrank.hipdnn.descriptors.tree import Tree
from kernelrank.hipdnn.graphs.graph import problem_to_graph
from kernelrank.hipdnn.rankers.shipped import load_shipped
from kernelrank.models import load

SMALL, WIDE, TALL, BOTH = (f"bf16_mem_{tile}_v8" for tile in ("32x32", "32x128", "128x32", "128x128"))
FOUR = [SMALL, WIDE, TALL, BOTH]
DECLARED = sorted(FOUR, key=id_of)
TILES = ["$kernel.tile_m", "$kernel.tile_n"]
TREES = [stump(0, 32, 1, 2), stump(1, 32, 0.5, 0)]  # TALL 2.5, BOTH 2, SMALL 1.5, WIDE 1


@pytest.fixture
def tree(tmp_path):
    return Descriptors(tmp_path)


def ranked(tree, candidates=FOUR, problem=None, catalog=None):
    return [
        tuple(entry)[:2] for entry in load_shipped(tree.root, catalog).sort(problem or dgrad(), candidates)
    ]


def order(tree, **options):
    return [label for label, _ in ranked(tree, **options)]


def catalog_of(tree):
    return engine_catalog(load_engine(Tree(tree.root)), "conv_dgrad", "gfx950")


def test_node_arrays_give_the_runtimes_tflops(tree):
    uhd = install(tree, TILES, TREES, {3: ("Float64", 1.0)})
    assert ranked(tree) == [
        (k, math.exp(raw)) for k, raw in zip((TALL, BOTH, SMALL, WIDE), (3.5, 3, 2.5, 2), strict=True)
    ]
    model = load(tree.root)
    assert (model.id, model.calibrated, model.trained_on, model.catalog.op) == (uhd, True, None, "conv_dgrad")


def test_compact_trees_vocabularies_and_tensors_by_position(tree):
    """The first tensor of uhd_gen's dgrad graphs is dy, with k channels."""
    signature, codes = ["$kernel.pipeline", "$graph.tensors[0].dims[1]"], {"mem": 7, "compv3": 3, "direct": 9}
    splits = union(7, 1, [1, 0, 0], "i1") | union(9, 1, [1, 0, 0], "i1") | union(11, 1, [1, ~0, ~2], "i1")
    compact = splits | union(13, 1, [2, ~1, ~3], "i1") | union(18, 1, [1, 2, 2, 1], "f4")
    install(
        tree,
        signature,
        [compact],
        union(13, 1, [5, 64], "f4"),
        categorical_encoding={"$kernel.pipeline": codes},
    )
    pair = [SMALL, "bf16_compv3_32x32_v8"]
    assert order(tree, candidates=pair, problem=dgrad(c=128, k=64)) == pair
    assert order(tree, candidates=pair, problem=dgrad(c=64, k=128)) == pair[::-1]


def test_two_layers_rescore_the_winning_group_and_put_the_rest_last(tree):
    groups = [{0: ("Float64", 128.0), 1: [stump(1, 32, 4, 5)]}]
    install(tree, TILES, TREES, {11: ("Int32", 0), 12: groups})
    rest = [(label, 0) for label in DECLARED if label in (SMALL, WIDE)]
    assert ranked(tree) == [(BOTH, math.exp(5)), (TALL, math.exp(4)), *rest]
    assert ranked(tree, [WIDE, SMALL]) == [(SMALL, math.exp(1.5)), (WIDE, math.exp(1))]  # no trees of its own


def test_early_exit_drops_a_kernel_that_the_whole_model_would_pick(tree):
    trees = [stump(0, 32, 1, 2), stump(1, 32, 0.5, 0), stump(0, 32, 9, 0)]
    install(tree, TILES, trees, {15: [{0: ("Uint32", t), 1: ("Uint32", k)} for t, k in ((1, 3), (2, 2))]})
    survivor, first_out = (label for label in DECLARED if label in (SMALL, WIDE))
    assert ranked(tree) == [(TALL, math.exp(2.5)), (BOTH, math.exp(2)), (survivor, 0), (first_out, 0)]
    assert order(tree, candidates=[SMALL, TALL]) == [SMALL, TALL]


def test_problems_are_scored_apart_in_one_call(tree):
    install(tree, TILES, TREES, {15: [{0: ("Uint32", 1), 1: ("Uint32", 1)}]})
    model = load_shipped(tree.root)
    instances = np.array([model.catalog.index[label] for label in (SMALL, TALL, WIDE)])
    raw = model.raw_scores([dgrad(), dgrad(n=1)], np.array([0, 0, 1]), instances)
    assert raw[0] < -100 and raw[1:].tolist() == [2.5, 1]


def test_scores_of_zero_or_less_tie_for_last_under_a_metric(tree):
    install(tree, TILES, TREES, {3: ("Float64", -2.0)}, score={"metric": "tflops"})
    assert order(tree) == [TALL, *(label for label in DECLARED if label != TALL)]


def test_a_ranker_without_a_metric_may_minimise_negative_scores(tree):
    with tree.edit("ued") as ued:
        ued["sort_kernel_catalog"]["default"].clear()
    install(tree, TILES, TREES, {3: ("Float64", -2.0)}, score={}, objective="min")
    assert order(tree) == [WIDE, SMALL, BOTH, TALL]


def test_one_null_feature_gives_the_whole_problem_declared_order(tree, caplog):
    install(tree, [*TILES, {"/": [1, "$kernel.tile_m"]}], TREES)
    model, direct = load_shipped(tree.root), "bf16_dw3_w4"
    assert order(tree, candidates=[*FOUR, direct]) == sorted([*FOUR, direct], key=id_of)
    instances = np.array([model.catalog.index[label] for label in (SMALL, TALL, direct, SMALL, TALL)])
    raw = model.raw_scores([dgrad(), dgrad(n=1)], np.array([0, 0, 0, 1, 1]), instances)
    assert len(set(raw[:3])) == 1 and raw[3:].tolist() == [1.5, 2.5]
    assert "hipDNN uses declared order" in caplog.text


def test_a_device_value_that_the_timings_lack_is_not_held_against_the_model(tree):
    install(tree, ["$device.memory_clock_rate"], [stump(0, 1_000_000, 1, 2)])
    one = np.zeros(1, dtype=int)
    assert load_shipped(tree.root).raw_scores([dgrad()], one, one, MI355X).tolist() == [2]


@pytest.mark.parametrize("listed", [True, False])
def test_it_is_scored_on_the_new_catalog_after_the_engine_id_changed(tree, caplog, listed):
    install(tree, TILES, TREES)
    tree.renew_engine_id()
    tree.add_kernels({"new": {"tile_m": 64, "tile_n": 16}})
    with tree.edit("ued") as ued:
        del ued["sort_kernel_catalog"]["default"][1 + listed :]
    assert order(tree, candidates=[SMALL, "new", BOTH], catalog=catalog_of(tree)) == ["new", BOTH, SMALL]
    assert "id has changed" in caplog.text


def test_a_model_that_hipdnn_would_not_load_is_charged_declared_order_but_not_served(tree, caplog):
    assert order(tree, catalog=catalog_of(tree)) == DECLARED and "lists no model" in caplog.text
    install(tree, TILES, TREES)
    with tree.edit("ued") as ued:
        ued["knobs"].remove("tile_n")
    assert order(tree, catalog=catalog_of(tree)) == DECLARED and "not knobs" in caplog.text
    with pytest.raises(InputError, match="hipDNN disables"):
        load(tree.root)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda tree: tree.path("model").write_bytes(tree.path("model").read_bytes()[:60]),
            "damaged FlatBuffer",
        ),
        (lambda tree: tree.path("model").unlink(), "is missing"),
        (lambda tree: tree.path("ranker").unlink(), "dangling id"),
    ],
)
def test_damage_is_refused_and_never_counted_as_declared_order(tree, damage, message):
    install(tree, TILES, TREES)
    damage(tree)
    with pytest.raises(InputError, match=message):
        load_shipped(tree.root, catalog_of(tree))


def test_sort_takes_a_tree_and_a_graph_and_replies_with_ids_and_knobs(tree, kernelrank, tmp_path):
    install(tree, TILES, TREES)
    request = {"graph": problem_to_graph(dgrad()), "candidates": [id_of(SMALL), id_of(TALL)]}
    (tmp_path / "requests.jsonl").write_text(json.dumps(request))
    best, _ = json.loads(kernelrank("sort", tree.root, "requests.jsonl").stdout)["ranked"]
    assert (best["instance"], best["kernel_id"], best["knobs"]["tile_m"]) == (TALL, id_of(TALL), 128)
