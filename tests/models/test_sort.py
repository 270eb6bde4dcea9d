import io
import json
import math
import pickle
import subprocess
import sys
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers.serving import H100, MI355X, codes, ensemble, gemm, labels, tile_catalog, tile_model
from helpers.shapes import awkward_convs
from kernelrank.core.errors import InputError
from kernelrank.core.expr.infix import parse
from kernelrank.core.files import canonical_json
from kernelrank.core.records.catalog import Instance, Rule
from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.records.trees import Ensemble
from kernelrank.models import load
from kernelrank.models.file import encode, save
from kernelrank.models.model import Model
from kernelrank.models.native.scorer import PATH_VARIABLE
from kernelrank.ops.parse import parse_problem

LARGE = ["t128", "t64", "t32", "t16", "split"]


@pytest.fixture(params=["native", "numpy"])
def model(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setenv(PATH_VARIABLE, "numpy")
    return tile_model()


def test_the_order_follows_the_problem(model):
    assert labels(model.sort(gemm(1024))) == LARGE
    assert labels(model.sort(gemm(256))) == LARGE[::-1]
    assert model.sort(gemm(1024), limit=2) == [("t128", 5), ("t64", 4.75)]
    assert labels(model.sort(gemm(1024), iter(["t16", "t64", "t16"]))) == ["t64", "t16"]
    assert not model.sort(gemm(1024)).warnings


def test_only_launchable_instances_return(model):
    assert labels(model.sort(gemm(1023))) == labels(model.sort(gemm(1025))) == ["split"]
    assert labels(model.sort(gemm(1056), ["t64", "t32"])) == ["t32"]
    assert labels(model.sort(gemm(), workspace_limit=4 * 1024 * 256)) == LARGE
    assert labels(model.sort(gemm(), workspace_limit=4 * 1024 * 256 - 1)) == LARGE[:-1]
    assert labels(model.sort(gemm(), workspace_limit=0)) == LARGE[:-1]
    assert labels(model.sort(gemm(128), deterministic=True)) == ["t16", "t32", "t64", "t128"]


@pytest.mark.parametrize(
    ("problem", "options", "why"),
    [
        (gemm(1023, dtype="fp32"), {}, "its tile does not divide m; it takes fp16"),
        (gemm(1023), {"workspace_limit": 0}, "more than 0 bytes of workspace"),
        (gemm(1023), {"deterministic": True}, "deterministic"),
        (gemm(1023), {"candidates": ["t16"]}, "its tile does not divide m"),
        (gemm(), {"candidates": []}, "names no candidate"),
        (gemm(), {"candidates": ["gone"]}, "names no candidate"),
    ],
)
def test_an_empty_list_says_why(model, problem, options, why):
    ranking = model.sort(problem, **options)
    assert ranking == [] and why in ranking.reason and ranking.shortlist == 0


def test_ties_go_by_priority_and_then_by_id(model):
    ids = {"a": (0, "2"), "b": (0, "1"), "c": (7, "3")}
    instances = tuple(Instance(label, {"tile": 16}, priority=p, kernel_id=i) for label, (p, i) in ids.items())
    tied = replace(model, catalog=tile_catalog(instances=instances))
    assert labels(tied.sort(gemm(), ["a", "b", "c"])) == ["c", "b", "a"]
    assert labels(tied.sort(gemm(), ["2", "1"])) == ["b", "a"]


def test_the_shortlist_holds_what_is_within_the_gap(model):
    assert model.sort(gemm(1024), limit=1).shortlist == 2
    assert model.sort(gemm(256)).shortlist == 1
    assert replace(model, shortlist_gap=None).sort(gemm()).shortlist is None


@pytest.mark.parametrize("m", [32, 131072])
def test_a_shape_outside_the_training_range_is_marked_and_gets_a_wide_shortlist(model, m):
    ranking = model.sort(gemm(m))
    assert (
        codes(ranking) == ["out_of_range"]
        and f"m is {m}, trained on 64 to 4096" in ranking.warnings[0].message
    )
    assert ranking.shortlist == len(ranking) > 2
    assert not model.sort(gemm(64)).warnings and not model.sort(gemm(4096)).warnings


def test_a_shape_just_past_the_range_is_not_marked_unless_the_value_never_varied(model):
    assert [codes(model.sort(gemm(m))) for m in (58, 4097, 4505)] == [[]] * 3
    assert [codes(model.sort(gemm(m))) for m in (57, 4506)] == [["out_of_range"]] * 2
    (warning,) = replace(model, ranges={"m": [4096, 4096]}).sort(gemm(4097)).warnings
    assert "(m is 4097, trained on 4096)" in warning.message


def test_an_unseen_data_type_is_out_of_range(model):
    (warning,) = replace(model, choices={"dtype": ["fp16"]}).sort(gemm(dtype="bf16")).warnings
    assert "dtype is 'bf16', trained on fp16" in warning.message


@pytest.mark.parametrize(
    ("device", "named"),
    [
        ("MI355X", None),
        ("gfx950:sramecc+:xnack-", None),
        ({"name": "AMD Instinct MI355X", "cu_count": 256}, None),
        ({"arch": "gfx950", "cu_count": 128}, "128 CUs, not 256"),
        ({"name": "MI355X", "partition": "CPX/NPS2"}, "partition CPX/NPS2"),
        ("MI350X", "product MI350X"),
        ("MI355", "product MI355"),
        (H100, "arch sm_90, not gfx950"),
    ],
)
def test_another_device_is_named(model, device, named):
    warnings = model.sort(gemm(), device=device).warnings
    assert [(w.code, named in w.message) for w in warnings] == ([("device_mismatch", True)] if named else [])


def test_a_table_that_named_only_its_arch_matches_any_product_of_that_arch():
    imported = tile_model(devices=(DeviceInfo("gfx950", "gfx950"),))
    assert codes(imported.sort(gemm(), device=MI355X)) == []
    assert codes(imported.sort(gemm(), device=H100)) == ["device_mismatch"]


def test_features_read_the_device_of_the_request(model):
    by_cus = replace(model, features={"m": parse("2 * device.cu_count"), "tile": "$kernel.tile"})
    assert labels(by_cus.sort(gemm())) == LARGE
    assert labels(by_cus.sort(gemm(), device={"cu_count": 128})) == LARGE[::-1]


def test_a_catalog_without_rules_warns_once_in_the_log_and_always_in_the_result(model, caplog):
    imported = replace(model, catalog=tile_catalog(checked=False))
    assert codes(imported.sort(gemm())) == codes(imported.sort(gemm())) == ["unchecked"]
    assert caplog.text.count("applicability was not checked") == 1
    assert codes(imported.sort(gemm(), ["t16"])) == []
    assert codes(imported.sort(gemm(), ["t16"], deterministic=True)) == ["unchecked_constraints"]


def test_unknown_candidates_are_left_out_with_a_warning(model):
    ranking = model.sort(gemm(), ["t16", "gone"])
    assert (labels(ranking), ranking.unknown, codes(ranking)) == (["t16"], ["gone"], ["unknown_candidates"])


def test_a_null_feature_gives_declared_order_as_in_hipdnn(model):
    features = {**model.features, "unread": parse("1 / (kernel.tile - 64)")}
    ranking = replace(model, features=features, transform="log").sort(gemm())
    assert ranking == [(label, 0) for label in sorted(LARGE)] and codes(ranking) == ["declared_order"]
    assert labels(replace(model, features=features).sort(gemm(1056))) == LARGE[2:]


def test_a_log_score_is_exponentiated_and_stays_finite(model):
    assert replace(model, transform="log").sort(gemm())[0].score == math.exp(5)
    assert math.isfinite(replace(model, transform="log", trees=ensemble([1e6])).sort(gemm())[0].score)


@pytest.mark.parametrize(
    "options",
    [
        {"limit": 0}, {"limit": -1}, {"limit": True}, {"limit": "3"}, {"limit": 1.5},
        {"candidates": "t16"}, {"candidates": [1]}, {"candidates": [["t16"]]}, {"candidates": 3},
        {"workspace_limit": -1}, {"deterministic": "no"}, {"device": 0}, {"device": {"cus": 1}},
    ],
    ids=str,
)  # fmt: skip
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(InputError) as refusal:
        tile_model().sort(gemm(), **options)
    assert [refusal.value.field] == list(options)


def test_a_new_kernel_is_scored_from_its_knobs_and_marked():
    old = tile_catalog()
    instances = [replace(i, digest="rebuilt") if i.label == "t16" else i for i in old.instances]
    grown = tile_model().with_catalog(replace(old, instances=(*instances, Instance("t48", {"tile": 48}))))
    assert grown.unmeasured == ("t16", "t48")
    assert dict(grown.sort(gemm()))["t48"] == 4.75
    with pytest.raises(InputError, match="shares no instance and no knob"):
        tile_model().with_catalog(tile_catalog(instances=(Instance("other", {"block": 4}),)))


def test_a_new_kernel_without_the_knobs_that_the_model_reads_warns(caplog):
    tile_model().with_catalog(tile_catalog(instances=(Instance("t16"), Instance("bare"))))
    assert "lack knobs that the model reads (tile)" in caplog.text


def test_a_subclass_decides_its_own_scores():
    class Backwards(Model):
        lowers = False

        def raw_scores(self, *pairs):
            return -super().raw_scores(*pairs)

    assert labels(Backwards(**tile_model().__getstate__()).sort(gemm())) == LARGE[::-1]


def test_raw_scores_take_pairs_in_any_order(model):
    problems = [parse_problem(gemm(m)) for m in (64, 128, 1024)]
    pairs = (
        np.array([2, 0, 2, 0]),
        np.array([model.catalog.index[x] for x in ("t128", "t128", "t16", "split")]),
    )
    assert model.raw_scores(problems, *pairs).tolist() == [5, 1, 2, 5]
    assert model.raw_scores(problems, pairs[0][:0], pairs[1][:0]).tolist() == []


def test_a_model_that_has_sorted_can_be_pickled(model):
    assert model.sort(gemm()) == pickle.loads(pickle.dumps(model)).sort(gemm())


def test_what_the_native_scorer_lacks_falls_back_and_says_so(caplog):
    arrays = tile_model(features={"m": {"if": [{"==": [["$m"], [1024]]}, 300, 1]}, "tile": "$kernel.tile"})
    assert labels(arrays.sort(gemm())) == LARGE and "an array" in caplog.text
    node = np.array([1, -1], np.int32)
    shared = tile_model(trees=Ensemble(node[:1] - 1, node, np.array([9.0, 2.0]), node, node))
    assert shared.sort(gemm())[0].score == 2 and "two parents" in caplog.text


def test_without_the_extension_a_model_still_sorts_and_says_so(tmp_path):
    save(tile_model(), tmp_path / "m.krm")
    script = (
        "import sys; sys.modules['kernelrank.models.native.extension'] = None; from kernelrank.models import load;"
        f"print(load(sys.argv[1]).sort({gemm()})[0].instance)"
    )
    done = subprocess.run([sys.executable, "-c", script, tmp_path / "m.krm"], capture_output=True, text=True)
    assert done.stdout == "t128\n" and "the native scorer is not built" in done.stderr


def test_a_convolutions_key_is_its_canonical_json():
    for problem in awkward_convs("conv_dgrad", "bf16", 40):
        assert problem.key == canonical_json(problem.fields)


def test_the_file_keeps_everything(tmp_path):
    saved = save(tile_model(devices=(MI355X, H100), choices={"dtype": ["fp16"]}), tmp_path / "m.krm")
    loaded = load(tmp_path / "m.krm")
    assert (loaded.id, loaded.choices, encode(loaded)) == (saved.id, saved.choices, encode(saved))


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("damaged") / "m.krm"


@given(data=st.data())
def test_a_damaged_file_is_refused_or_unharmed(scratch, data):
    content = bytearray(encode(tile_model()))
    at = data.draw(st.integers(0, len(content) - 1))
    content[at] ^= data.draw(st.integers(1, 255))
    scratch.write_bytes(content[:at] if data.draw(st.booleans()) else content)
    try:
        assert load(scratch).sort(gemm()) == tile_model().sort(gemm())
    except InputError as error:
        assert str(scratch) in str(error)


@pytest.mark.parametrize(
    "edit",
    [
        {"devices": []}, {"revisions": []}, {"revisions": [1]}, {"ranges": {"m": [1]}}, {"ranges": 3},
        {"shortlist_gap": "x"}, {"transform": "sqrt"}, {"features": [["m", "$m"]]}, {"base": "x"},
        {"choices": {"dtype": 3}}, {"version": 99},
    ],
    ids=str,
)  # fmt: skip
def test_an_edited_file_is_refused_on_loading(scratch, edit):
    with zipfile.ZipFile(io.BytesIO(encode(tile_model()))) as good, zipfile.ZipFile(scratch, "w") as bad:
        for name in good.namelist():
            content = good.read(name)
            bad.writestr(name, json.dumps(json.loads(content) | edit) if name == "model.json" else content)
    with pytest.raises(InputError, match=r"m\.krm"):
        load(scratch)


def with_inferred(model, text):
    rule = Rule(parse(text), "an inferred rule")
    instances = tuple(replace(i, rules=(), inferred=(rule,)) for i in model.catalog.instances)
    return replace(model, catalog=replace(model.catalog, instances=instances, checked=False))


def test_inferred_rules_filter_and_say_so_but_drop_no_candidate(model):
    model = with_inferred(model, "kernel.tile <= m and (k > 0 or absent > 0)")
    assert set(labels(ranking := model.sort(gemm(32)))) == {
        i.label for i in model.catalog.instances if i.knobs.get("tile", 0) <= 32
    }
    assert "t128" not in labels(ranking)
    assert {"unchecked", "inferred_rules"} <= set(codes(ranking))
    named = model.sort(gemm(32), LARGE)
    assert sorted(labels(named)) == sorted(LARGE)
    assert "inferred_rules" not in codes(named)
    assert model.catalog.serves([parse_problem(gemm(32))]).all()


def test_an_inferred_rule_that_is_null_excludes_nothing(model):
    assert labels(with_inferred(model, "absent > 0").sort(gemm(1024))) == LARGE


def test_inferred_rules_need_version_2_and_give_way_to_stated_ones(tmp_path):
    model = with_inferred(tile_model(), "kernel.tile <= m")
    save(model, tmp_path / "m.krm")
    assert load(tmp_path / "m.krm").catalog == model.catalog
    versions = [
        json.loads(zipfile.ZipFile(io.BytesIO(encode(m))).read("model.json")) for m in (tile_model(), model)
    ]
    assert [header["version"] for header in versions] == [1, 2]
    assert not model.with_catalog(tile_catalog()).catalog.inferred
    plain = replace(model.catalog, instances=(Instance("new", {"tile": 512}), Instance("t16")))
    assert labels(model.with_catalog(plain).sort(gemm(32))) == ["t16"]
