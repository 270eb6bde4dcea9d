import json
import shutil
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers.hipdnn_tree import KNOBS, NAME, Descriptors, header, id_of
from kernelrank.core.errors import InputError
from kernelrank.core.records.catalog import Catalog
from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.records.revision import Conditions
from kernelrank.hipdnn.descriptors.catalog import engine_catalog, engine_revision
from kernelrank.hipdnn.descriptors.engine import load_engine
from kernelrank.hipdnn.descriptors.tree import Tree
from kernelrank.hipdnn.rankers.runtime import load_rankers

KERNEL = "bf16_mem_32x32_v1"


@pytest.fixture
def tree(tmp_path):
    return Descriptors(tmp_path, packaged=True)


def catalog(root, arch="default", name=None):
    return engine_catalog(load_engine(Tree(root), name), "conv_dgrad", arch)


def revision(tree):
    return engine_revision(load_engine(Tree(tree.root)), "conv_dgrad", "gfx950", Conditions(DeviceInfo("x")))


def digests(revision):
    return {instance.label: instance.digest for instance in revision.catalog.instances}


def test_the_real_dgrad_tree(shared):
    real = catalog(shared / "hipdnn/descriptors")
    assert (real.name, len(real.instances), len(real.knob_names)) == ("hipkernel:Gfx950ConvDgradAot", 8, 49)
    assert not {"dtype", "cpg", "filter_h", "instance_id"} & set(real.knob_names)
    assert {instance.knobs["kernel_family"] for instance in real.instances} == {0, 1}
    assert real.instances[real.declared_order[0]].kernel_id == "0497c8cc-dfab-5699-8766-d52035f58ef3"
    assert Catalog.from_json(json.loads(json.dumps(real.to_json()))) == real


def test_instances_hold_knobs_only_and_ties_go_by_priority_then_id(tree):
    with tree.edit_kernel("bf16_dw5_w4") as kernel:
        kernel["priority"] = 3
    found = catalog(tree.root)
    assert "transpose" not in found.labels and not found.checked
    assert found["bf16_dw5_w4"].knobs == KNOBS | {"kernel_family": 1, "block_w": 4}
    assert found.engine["kernels"]["bf16_dw5_w4"]["metadata"]["filter_h"] == 5
    first, *rest = (found.instances[i] for i in found.declared_order)
    assert first.label == "bf16_dw5_w4" and [i.kernel_id for i in rest] == sorted(
        id_of(i.label) for i in rest
    )


def test_kernel_files_lists_arches_and_marked_helpers(tree):
    tree.add_knob("order", [1, 2])
    with tree.edit("kdp") as pack:
        pack["arch"] = ["gfx942", "gfx950"]
        pack["kernelDescriptors"][2]["x-helper"] = True
        alone = pack["kernelDescriptors"].pop(1) | {"arch": ["gfx942"]}
        pack["kernelDescriptors"].append(alone["id"].upper())
    (tree.root / "one.ukd.json").write_text(json.dumps(alone))
    assert len(catalog(tree.root).labels) == 21 and KERNEL not in catalog(tree.root, "gfx950").labels
    assert catalog(tree.root, "gfx942")[KERNEL].knobs["order[1]"] == 2


def test_digests_survive_a_new_engine_id_and_a_new_knob_but_not_a_rebuild(tree):
    before = revision(tree)
    tree.renew_engine_id()
    assert revision(tree).id == before.id
    tree.add_knob("stages", 2)
    tree.add_kernels({"new": {"stages": 3}})
    tree.rebuild(KERNEL)
    after = revision(tree)
    assert after.conditions == before.conditions and all(digests(after).values())
    assert {label for label, _ in digests(after).items() - digests(before).items()} == {"new", KERNEL}
    tree.rebuild("transpose")
    assert not digests(revision(tree)).items() & digests(after).items()
    (tree.root.parent / "libhip_kernel_provider.so").write_bytes(b"provider 2")
    assert revision(tree).conditions != after.conditions


@pytest.mark.parametrize("packaged", [False, True])
def test_without_code_or_provider_nothing_can_be_inherited(tmp_path, packaged):
    tree = Descriptors(tmp_path, packaged)
    (tmp_path / "libhip_kernel_provider.so").unlink(missing_ok=True)
    before = revision(tree)
    tree.rebuild(KERNEL)
    assert not any(digests(before).values()) and revision(tree).id != before.id


def first(pack):
    return pack["kernelDescriptors"][1]


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("ued", lambda d: d.update(slots=[], version="1.1"), "slotted.*its own metadata"),
        ("kdp", lambda d: d.update(slot="main"), 'use version "1.1"'),
        ("kdp", lambda d: d.update(slot="main", version="1.1"), "the engine has none"),
        ("ued", lambda d: d.update(version="2.0"), "version '2.0'"),
        ("ued", lambda d: d.update(colour=1), "unknown key 'colour'"),
        ("ued", lambda d: d.update(revision="one"), "major.minor"),
        ("ued", lambda d: d.update(metadata=id_of("gone")), r"dangling id: no \.kmd"),
        ("ued", lambda d: d["knobs"].append("waves"), "knob 'waves'"),
        ("kmd", lambda d: d["fields"].append({"name": "waves", "type": "int"}), "lacks the field 'waves'"),
        ("kmd", lambda d: d["fields"][0].update(default_value="0"), "not of type int"),
        ("kdp", lambda d: d.update(engine=id_of("gone")), r"dangling id: no \.ued"),
        ("kdp", lambda d: d.update(dispatch=id_of("gone")), r"dangling id: no \.udd"),
        ("kdp", lambda d: d["matchers"].append(id_of("gone")), r"dangling id: no \.umd"),
        ("kdp", lambda d: d["kernelDescriptors"].append(id_of("gone")), r"dangling id: no \.ukd"),
        ("kdp", lambda d: d["kernelDescriptors"].append(first(d)), "same id"),
        ("kdp", lambda d: d["kernelDescriptors"].append(first(d) | header("twin")), "same metadata"),
        ("kdp", lambda d: first(d)["metadata"].update(tile_m=32.0), "32.0 for the int field"),
        ("kdp", lambda d: first(d)["metadata"].update(tile_m=True), "True for the int field"),
        ("kdp", lambda d: first(d)["metadata"].update(waves=2), "does not declare"),
        ("kdp", lambda d: d["kernelDescriptors"].clear(), "no pack"),
    ],
)
def test_what_hipdnn_would_drop_is_refused(tree, kind, change, message):
    with tree.edit(kind) as document:
        change(document)
    with pytest.raises(InputError, match=message):
        catalog(tree.root)


@pytest.mark.parametrize(
    ("name", "op"),
    [
        ("CONV_IGEMM_BWD", "conv_dgrad"),
        ("Gfx950ConvDgradAot", "conv_dgrad"),
        ("ConvBackwardData", "conv_dgrad"),
        ("CONV_WRW", "conv_wgrad"),
        ("CONV_BWD_WEIGHT", "conv_wgrad"),
        ("CONV_IGEMM_FWD", "conv_fwd"),
        ("Gfx950ConvFwdBiasAot", None),
        ("AttentionGeneralBwd", None),
        ("Gfx950Matmul", "gemm"),
    ],
)
def test_an_engines_name_tells_its_operation(intact, name, op):
    engine = load_engine(Tree(intact.root))
    assert replace(engine, ued=replace(engine.ued, data={"name": f"hipkernel:{name}"})).op == op


def test_a_generic_target_stands_for_its_devices(tree):
    with tree.edit("kdp") as pack:
        pack["arch"] = ["gfx12-generic"]
        pack["kernelDescriptors"].append(first(pack) | header("tuned") | {"arch": ["gfx1201"]})
    engine = load_engine(Tree(tree.root))
    assert engine.arches == ["gfx1200", "gfx1201"]
    assert [len(engine.selectable(arch)) for arch in ("gfx1200", "gfx1201", "gfx950")] == [22, 23, 0]


def test_a_cut_file_is_named(tree):
    tree.path("kmd").write_text('{"version": "1.0", "id"')
    with pytest.raises(InputError, match=r"Is it .*example\.kmd\.json"):
        catalog(tree.root)


def test_copies_may_repeat_an_id_but_differing_files_may_not(tree):
    shutil.copy(tree.path("umd"), tree.root / "copy.umd.json")
    assert catalog(tree.root).name == NAME
    with tree.edit("umd") as matcher:
        matcher["scope"] = "graph"
    with pytest.raises(InputError, match="share the id"):
        catalog(tree.root)


def test_another_engines_faults_do_not_matter_once_one_is_named(tree):
    (tree.root / "other").mkdir()
    (tree.root / "other/x.ued.json").write_text(json.dumps(header("example:Other") | {"slots": []}))
    with pytest.raises(InputError, match="several engines"):
        catalog(tree.root)
    with pytest.raises(InputError, match="no engine 'example:Nope', only example:ConvDgrad, example:Other"):
        catalog(tree.root, name="example:Nope")
    assert catalog(tree.root, name=NAME).name == NAME


@pytest.fixture(scope="module")
def intact(tmp_path_factory):
    return Descriptors(tmp_path_factory.mktemp("intact"), packaged=True)


@given(st.sampled_from(["ued", "kmd", "kdp", "umd", "uhd"]), st.data())
def test_any_damage_gives_a_catalog_or_an_input_error(intact, kind, data):
    part = document = intact.read(kind)
    while True:
        key = data.draw(st.sampled_from(list(part) if isinstance(part, dict) else range(len(part))))
        if not isinstance(part[key], dict | list) or not part[key] or data.draw(st.integers(0, 3)) == 0:
            break
        part = part[key]
    part[key] = data.draw(st.sampled_from([None, 0, 2**70, 1.5, True, "", "x", [], [[]], {}, {"a": {}}]))
    damaged = replace(Tree(intact.root), pending={intact.path(kind): json.dumps(document).encode()})
    try:
        engine = load_engine(damaged)
        assert all(ranker.uhd or ranker.faults for ranker in load_rankers(engine))
        assert engine_revision(engine, "conv_dgrad", "default", Conditions(DeviceInfo("x"))).id
    except InputError as error:
        assert str(intact.root) in str(error)
