import lightgbm
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers.hipdnn_models import ensemble, model_bin, nodes, stump, union
from kernelrank.core.errors import InputError
from kernelrank.core.records.trees import concatenate
from kernelrank.hipdnn.rankers import gbdt
from kernelrank.training.ranker import boosting
from kernelrank.training.ranker.cost import in_single_precision

TABLE = union(13, 2, [1.5, 10.0], "f8")


def compact(**changes):
    """x0 <= 1.5 gives 1; otherwise x1 <= 10 gives 2, else 3."""
    arrays = {"features": [0, 1], "thresholds": [0, 1], "left": [~0, ~1], "right": [1, ~2]} | changes
    return (
        union(7, 2, arrays["features"], "u1")
        | union(9, 4, arrays["thresholds"], "u2")
        | union(11, 1, arrays["left"], "i1")
        | union(13, 3, arrays["right"], "i2")
        | union(18, 1, [1, 2, 3], "f4")
    )


def predict(data, *rows):
    return gbdt.decode(data).trees.predict(np.array(rows, dtype=float)).tolist()


@given(st.lists(st.tuples(st.integers(0, 2), *[st.floats(-1e300, 1e300)] * 3), min_size=1), st.floats(-9, 9))
def test_written_trees_read_back_bit_for_bit(stumps, base):
    trees = ensemble(stumps, base)
    model = gbdt.decode(gbdt.encode(trees, 3, "sha256:abc", ["gfx950"]))
    assert (model.feature_count, model.features_hash, model.arches) == (3, "sha256:abc", ["gfx950"])
    assert all(np.array_equal(value, getattr(model.trees, name)) for name, value in vars(trees).items())


@pytest.mark.parametrize(("leaves", "single"), [(2, False), (63, False), (63, True), (300, True)])
def test_the_compact_trees_that_we_write_score_alike_and_are_smaller(leaves, single):
    rows = np.random.default_rng(0).integers(0, 2**26, (3000, 3)).astype(float)
    settings = {"verbose": -1, "num_leaves": leaves, "num_threads": 1, "min_data_in_leaf": 2}
    booster = lightgbm.train(settings, lightgbm.Dataset(rows, np.sin(rows).sum(axis=1)), 20)
    trees = concatenate([boosting.to_ensemble(booster), boosting.constant(0.1)])
    trees = in_single_precision(trees) if single else trees
    plain, small = (gbdt.encode(trees, 3, "sha256:0", [], compact) for compact in (False, True))
    rows[:500] = np.resize(trees.value[trees.feature >= 0], 500)[:, None]
    assert predict(small, *rows) == predict(plain, *rows) == trees.predict(rows).tolist()
    assert leaves == 2 or len(small) < len(plain) * (0.25 if single else 0.35)


def test_a_lone_leaf_may_not_have_arrays_of_splits():
    with pytest.raises(InputError, match="one leaf"):
        gbdt.decode(model_bin([union(18, 2, [0.25], "f8") | union(7, 2, [], "u1")], 1))


def test_compact_trees_with_narrow_types_and_a_lone_leaf():
    data = model_bin([compact(), union(18, 2, [0.25], "f8")], 2, more=TABLE | {3: ("Float64", 100)})
    assert predict(data, [1.5, 99], [2, 10], [2, 11]) == [101.25, 102.25, 103.25]


def test_compact_trees_score_as_the_lightgbm_model_that_they_came_from():
    random = np.random.default_rng(0)
    rows = random.integers(0, 2**26, (400, 3)).astype(float)
    settings = {"verbose": -1, "num_leaves": 15, "num_threads": 1}
    booster = lightgbm.train(settings, lightgbm.Dataset(rows, np.sin(rows).sum(axis=1)), 5)
    table, trees = [], []
    for text in booster.model_to_string().split("Tree=")[1:]:
        lists = {k: v.split() for k, _, v in (line.partition("=") for line in text.splitlines())}
        trees.append(
            union(7, 5, lists["split_feature"], "i4")
            | union(9, 5, range(len(table), len(table) + len(lists["threshold"])), "i4")
            | union(11, 5, lists["left_child"], "i4")
            | union(13, 5, lists["right_child"], "i4")
            | union(18, 2, lists["leaf_value"], "f8")
        )
        table += lists["threshold"]
    rows[: len(table)] = np.array(table, dtype=float)[:, None]
    assert (
        predict(model_bin(trees, 3, more=union(13, 2, table, "f8")), *rows) == booster.predict(rows).tolist()
    )


def test_a_split_may_be_strict():
    strict = {6: np.array([False, True, True])}
    assert predict(model_bin([stump(0, 5, 1, 2)], 1), [5]) == [1]
    assert predict(model_bin([stump(0, 5, 1, 2) | strict], 1), [5], [4.999999999999999]) == [2, 1]
    assert predict(model_bin([compact() | {16: np.array([True, False])}], 2, more=TABLE), [2, 10]) == [3]


def test_nodes_may_come_in_any_order():
    tree = nodes([0, -1, -1, 0, -1], [5, 0, 0, 9, 0], [4, -1, -1, 1, -1], [3, -1, -1, 2, -1], [0, 2, 3, 0, 1])
    assert predict(model_bin([tree], 1), [0], [7], [10]) == [1, 2, 3]


def stages(*pairs):
    return {15: [{0: ("Uint32", trees), 1: ("Uint32", keep)} for trees, keep in pairs]}


@pytest.mark.parametrize(
    ("trees", "more", "message"),
    [
        ([nodes([], [], [], [], [])], {}, "empty"),
        ([nodes([0, -1], [1, 0, 0], [1, -1, -1], [2, -1, -1], [0, 1, 2])], {}, "differ in length"),
        ([nodes([0, -1], [1, 0], [1, -1], [2, -1], [0, 1])], {}, "out of range"),
        ([nodes([0, 0, -1], [1, 1, 0], [1, 0, -1], [2, 2, -1], [0, 0, 1])], {}, "cycle"),
        ([nodes([0, -1, -1], [1, 0, 0], [1, -1, -1], [2, -1, -1], [0, 1])], {}, "not finite"),
        ([stump(2, 1, 0, 0)], {}, "feature"),
        ([stump(0, np.inf, 0, 0)], {}, "not finite"),
        ([stump(0, 1, 0, 0)], {3: ("Float64", np.nan)}, "not finite"),
        ([compact()], {}, "threshold out of range"),
        ([compact(right=[2, ~2])], TABLE, "out of range"),
        ([compact(right=[1, ~3])], TABLE, "out of range"),
        ([compact() | {7: ("Uint8", 9)}], TABLE, "unknown type"),
        ([stump(0, 1, 0, 0)] * 3, stages((3, 1)), "early-exit"),
        ([stump(0, 1, 0, 0)] * 3, stages((1, 2), (2, 2)), "early-exit"),
        ([stump(0, 1, 0, 0)], {12: [{1: []}]}, "groups"),
        ([stump(0, 1, 0, 0)], {11: ("Int32", 0), 12: [{1: []}, {1: []}]}, "groups"),
    ],
)
def test_what_hipdnn_refuses_is_refused(trees, more, message):
    with pytest.raises(InputError, match=message):
        gbdt.decode(model_bin(trees, 2, more=more))


WHOLE = model_bin([compact(), stump(1, 3, 0, 1)], 2, more=TABLE | stages((1, 4)) | {9: ["gfx950"]})


def test_a_file_cut_anywhere_is_refused():
    for size in range(len(WHOLE) - 8):  # the last bytes may be padding
        with pytest.raises(InputError):
            gbdt.decode(WHOLE[:size])


@settings(max_examples=500)
@given(st.lists(st.tuples(st.integers(0, len(WHOLE) - 1), st.integers(0, 255)), min_size=1, max_size=4))
def test_damaged_bytes_are_refused_or_score_finitely(damage):
    data = bytearray(WHOLE)
    for at, value in damage:
        data[at] = value
    try:
        trees = gbdt.decode(bytes(data)).trees
    except InputError:
        return
    assert np.isfinite(trees.predict(np.ones((1, trees.feature.max(initial=0) + 1)))).all()
