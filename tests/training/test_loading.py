import random
from dataclasses import replace

import numpy as np
import pytest

from helpers.ranker import DEVICE, dataset, gemm, gemms, lettered, listed, picking, revision_of, swept, tiled
from kernelrank.core.errors import InputError
from kernelrank.core.expr.infix import parse
from kernelrank.core.records.catalog import Catalog, Instance, Rule
from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.records.measurement import Status
from kernelrank.core.store.rows import to_table
from kernelrank.training.data import splits
from kernelrank.training.data.loading import from_rows
from kernelrank.training.evaluation.evaluation import evaluate


def times(outcomes, **fields):
    data = dataset(lettered("abcd"), listed({gemm(1): outcomes}, **fields))
    return dict(zip((data.catalog.labels[i] for i in data.instance), data.time_us, strict=True)), data


def test_repeats_count_once_at_their_median():
    found, data = times({"a": [9, 1, 5], "b": [2, 4]})
    assert found == {"a": 5, "b": 3}
    assert data.fastest_us.tolist() == [1, 2]


def test_a_wrong_result_is_never_forgiven_and_a_crash_is():
    found, data = times({"a": [1, Status.WRONG], "b": [Status.CRASHED, 5], "c": Status.TIMEOUT, "d": 7})
    assert found == {"a": np.inf, "b": 5, "c": np.inf, "d": 7}
    assert data.best_us.tolist() == [5]


def test_a_probe_gives_way_to_a_full_timing():
    rows = listed({gemm(1): {"a": 900, "b": 800}}, lower_bound=True) + listed({gemm(1): {"a": 10}})
    assert dataset(lettered(), rows).time_us.tolist() == [10, 800]


def test_a_problem_is_partial_until_every_candidate_was_tried():
    assert not times({"a": 1, "b": 2}, candidates=3)[1].complete[0]
    assert times({"a": 1, "b": 2, "c": Status.CRASHED}, candidates=3)[1].complete[0]
    found, data = times({"a": 1, "b": Status.SKIPPED})
    assert (list(found), data.complete[0]) == (["a"], False)
    assert times({"a": 1, "b": [Status.SKIPPED, 2]})[1].complete[0]


def test_complete_rules_say_which_problems_a_new_instance_makes_partial():
    new = Instance("new", {}, (Rule(parse("m > 10"), "too small"),))
    catalog = Catalog("grown", "gemm", (*lettered("ab").instances, new), checked=True)
    data = dataset(catalog, listed({gemm(m): {"a": 1, "b": 2} for m in (1, 99)}, candidates=2))
    assert dict(zip(data.variable("m"), data.complete, strict=True)) == {1: True, 99: False}


def test_shuffled_rows_change_no_figure():
    catalog = tiled()
    rows = swept(catalog, gemms(30))
    rows += [replace(row, time_us=row.time_us * (1 + i % 7 / 50)) for i, row in enumerate(rows)]
    model = picking(catalog, "kernel.tile_m == 32")
    before = evaluate(model, dataset(catalog, rows))
    random.Random(0).shuffle(rows)
    assert evaluate(model, dataset(catalog, rows)) == before
    assert before["noise_floor"]["mean"] > 0


def test_nothing_to_learn_from_is_refused():
    with pytest.raises(InputError, match="has no timings"):
        dataset(lettered(), [])
    with pytest.raises(InputError, match="no instance ran"):
        times({"a": Status.CRASHED})


def two(first, second, pool=False, later=(1.5, 2.5)):
    rows = [to_table(listed({gemm(1): {"a": a, "b": b}})) for a, b in ((1, 2), later)]
    return from_rows(list(zip((first, second), rows, strict=True)), pool)


def test_an_inherited_row_is_not_a_repeat():
    data = two(revision_of(lettered("abc")), revision_of(lettered("ab")), later=(1, 4))
    assert data.time_us.tolist() == [1, 3]
    assert np.isnan(data.repeats_us[:, 0]).tolist() == [True, False]


def test_warm_and_cold_never_mix():
    with pytest.raises(InputError, match="cold and warm"):
        two(revision_of(lettered(), cache="warm"), revision_of(lettered(), cache="cold"), pool=True)


@pytest.mark.parametrize(
    "other", [{"device": replace(DEVICE, name="Other")}, {"protocol": "b"}, {"inputs": "zeros"}]
)
def test_other_conditions_are_pooled_only_when_asked_and_never_as_repeats(other):
    revisions = revision_of(lettered()), revision_of(lettered(), **other)
    with pytest.raises(InputError, match="--pool"):
        two(*revisions)
    data = two(*revisions, pool=True)
    assert len(data) == 2
    assert np.isnan(data.repeats_us).all()


def test_rows_of_a_rebuilt_instance_are_left_out():
    old = lettered()
    new = replace(old, instances=(replace(old["a"], digest="rebuilt"), old["b"]))
    data = two(revision_of(new), revision_of(old))
    assert np.isnan(data.repeats_us[:, 0]).tolist() == [True, False]


def test_a_knob_that_differs_between_devices_is_not_used():
    catalogs = [
        Catalog("c", "gemm", tuple(Instance(x, {"tile": 8, "registers": r}) for x in "ab")) for r in (40, 90)
    ]
    data = two(revision_of(catalogs[0]), revision_of(catalogs[1], DeviceInfo("Other")), pool=True)
    assert data.catalog.knob_names == ("tile",)


def test_the_holdout_is_stable_as_data_grows():
    few, many = (
        dataset(lettered(), listed({p: {"a": 1} for p in gemms(400)[:count]})) for count in (100, 400)
    )
    held_few, held_many = (set(data.ids[splits.holdout(data, 0.2)]) for data in (few, many))
    assert held_few == held_many & set(few.ids)
    assert 55 < len(held_many) < 105


def test_folds_keep_a_problem_together_across_devices():
    rows = to_table(listed({p: {"a": 1} for p in gemms(23)}))
    data = from_rows([(revision_of(lettered(), d), rows) for d in (DEVICE, DeviceInfo("Other"))], pool=True)
    folds = list(splits.folds(data, 5))
    assert (np.sum(folds, axis=0) == 1).all()
    assert not any(set(data.ids[fold]) & set(data.ids[~fold]) for fold in folds)


def test_an_impossible_time_in_a_released_store_is_no_winner():
    data = dataset(lettered("abc"), listed({gemm(8): {"a": 1e-300, "b": 5.0, "c": 1e300}}))
    assert data.time_us.tolist() == [np.inf, 5.0, np.inf]


def test_revisions_whose_checks_differ_are_not_pooled_unasked():
    rows = to_table(listed({gemm(8): {"a": 4.0, "b": 5.0}}))
    with pytest.raises(InputError, match="different checks"):
        from_rows([(revision_of(lettered("ab"), check=check), rows) for check in ("loose", "tight")])
