import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers.shapes import awkward_convs, conv
from kernelrank.backends.compiled.lookup import read_catalog
from kernelrank.backends.compiled.spec.catalog_file import read_catalog_file
from kernelrank.core.errors import InputError
from kernelrank.core.expr.infix import parse
from kernelrank.core.records.catalog import Catalog, Instance, Rule
from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.records.revision import Conditions, Revision
from kernelrank.ops.parse import parse_problem

EXAMPLES = Path(__file__).parents[2] / "examples" / "catalogs"
TEXT = (EXAMPLES / "softmax.toml").read_text()


@pytest.fixture(scope="module")
def dgrad():
    return read_catalog("conv_dgrad", "gfx950")


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = Path(shutil.copytree(EXAMPLES, tmp_path_factory.mktemp("files") / "examples")) / "softmax.toml"

    def write_and_read(text, encoding="utf-8"):
        path.write_bytes(text.encode(encoding))
        return read_catalog_file(path)

    return write_and_read


def test_rules_answer_yes_or_no_with_a_reason(dgrad):
    problems = awkward_convs("conv_dgrad", "bf16", 14)
    for problem, served in zip(problems, dgrad.serves(problems), strict=True):
        assert served.any()
        assert [instance.refusal(problem) is None for instance in dgrad.instances] == served.tolist()
    assert dgrad.why_none(conv(dtype="fp32")) == "the GPU kernels take bf16 or fp16"
    assert not dgrad.serves([conv("conv_fwd", "bf16")]).any()


def test_a_catalog_survives_json(dgrad):
    assert Catalog.from_json(json.loads(json.dumps(dgrad.to_json()))) == dgrad


def test_ties_go_by_priority_then_id():
    instances = (Instance("a", kernel_id="2"), Instance("b", kernel_id="1"), Instance("c", priority=1))
    assert Catalog("x", "gemm", instances).declared_order.tolist() == [2, 1, 0]


def test_a_revision_counts_what_moves_timings_and_nothing_else():
    a, b = Instance("a", {"tile": 1}, digest="1"), Instance("b", {"tile": 2}, digest="2")
    h100 = Conditions(DeviceInfo("H100", "sm_90", 132), "triton", "13.0", "v1", "warm", "normal")

    def revision(instances=(a, b), name="x", **changes):
        return Revision(Catalog(name, "gemm", instances), replace(h100, **changes)).id

    assert revision() == revision((replace(b, priority=3), a), name="renamed")
    others = [
        revision((a,)),
        revision((a, replace(b, digest="3"))),
        revision((a, replace(b, knobs={"tile": 3}))),
    ]
    others += [revision(**{name: "other"}) for name in ("compiler", "runtime", "protocol", "cache", "inputs")]
    for change in ({"name": "H200"}, {"cu_count": 66}, {"partition": "CPX"}):
        others.append(revision(device=replace(h100.device, **change)))
    assert len({revision(), *others}) == 1 + len(others)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("i32 columns", "i32 colums", "unknown name colums: did you mean columns"),
        ("*fp32 y", "*fp32 z", "unknown buffer 'z'"),
        ("*fp32 expected", "*fp32 y", "unknown buffer 'y'"),
        ("i32 rows", "int rows", "must start with a type"),
        ("*fp32 y", "*fp32 workspace", "give its size"),
        ('steps = ["softmax"]', 'steps = ["softmin"]', "did you mean softmax"),
        ("_keep{keep}", "", "two instances are labelled 'l1'"),
        ("keep = [0, 1]", "keep = []", "knob keep has no values"),
        ("keep = [0, 1]", "keep = [[0, 1]]", r"a number or a text, not \[0, 1\]"),
        ("== 'fp32'", "== fp32", "write 'fp32' in quotes"),
        ("{lanes}", "{lane}", "names no knob lane"),
        ('LANES = "lanes"', 'LANES = "rows"', "fixed at build time"),
        ("keep = [0, 1]", "keep = [0, 1], rows = 1", "rows has two meanings"),
        ("softmax.c:", "missing.c:", "no file 'missing.c'"),
        ("version = 1", "version = 2", "upgrade kernelrank"),
        ("tolerance", "tolerence", "did you mean tolerance"),
        ("[tensors]", '[define]\nlanes2 = "lanes2"\n[tensors]\nz.shape = ["lanes2"]', "by way of itself"),
        ("[tensors]", "[tensors", "not valid TOML"),
    ],
)
def test_mistakes_in_a_catalog_file_are_named(read, old, new, message):
    assert old in TEXT
    with pytest.raises(InputError, match=message):
        read(TEXT.replace(old, new))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_the_same(read, encoding):
    assert read(TEXT.replace("\n", "\r\n"), encoding) == read(TEXT)


@given(
    st.sampled_from([line for line in TEXT.splitlines() if " = " in line]),
    st.sampled_from(
        ["1", "1.5", "true", '""', '"a b"', "[]", "[1]", "[[]]", "[{}]", "{}", "{ a = [] }", "1979-05-27"]
    ),
)
def test_a_value_of_any_kind_is_read_or_refused(read, line, value):
    try:
        file = read(TEXT.replace(line, f"{line.partition(' = ')[0]} = {value}"))
    except InputError as error:
        assert "softmax.toml" in str(error)
    else:
        assert set(file.catalog.labels) <= set(file.plans)


def test_a_rule_that_reads_a_missing_variable_names_it():
    instance = Instance("long", rules=(Rule(parse("length >= 64"), "too short"),))
    assert instance.refusal(parse_problem({"op": "scan", "length": 8})) == "too short"
    assert (
        instance.refusal(parse_problem({"op": "scan", "size": 8}))
        == "a rule reads length, which is not stated"
    )


VARIED = """
format = "kernelrank-catalog"
version = 1
op = "scale"
variables = ["dtype", "size"]
defaults = { buffer_loads = 0 }
tensors = { x.shape = ["size"], y = { shape = ["size", 2], dtype = "'fp16'", output = true } }

[kernels.scale]
triton = "pointwise.py:pointwise"
args = ["*fp16 x", "*fp16 y"]
options = { buffer_loads = "buffer_loads" }
grid = [1]

[[families]]
label = "t{tile}_s{split}"
knobs = { "tile, warps" = [[16, 1], [32, 2]], split = [0, 32] }
where = "split <= tile"
workspace = "split * size"
steps = ["scale"]

[[families.variants]]
archs = ["gfx*"]
suffix = "_b1"
where = "tile != 8"
knobs = { buffer_loads = 1, "tile, warps" = [[8, 1], [16, 4], [64, 4]] }
"""


def test_variants_add_to_their_family_on_their_own_architectures(read):
    file = read(VARIED)
    amd, nvidia = file.for_arch("gfx942"), file.for_arch("sm_90")
    assert nvidia.catalog.labels == ("t16_s0", "t32_s0", "t32_s32") == tuple(nvidia.plans)
    assert set(amd.catalog.labels) - set(nvidia.catalog.labels) == {"t16_s0_b1", "t64_s0_b1", "t64_s32_b1"}
    assert amd.catalog.subset(nvidia.catalog.labels) == nvidia.catalog
    assert amd.catalog["t16_s0"].knobs == {"tile": 16, "warps": 1, "split": 0}
    assert amd.catalog["t16_s0_b1"].knobs == {"tile": 16, "warps": 4, "split": 0, "buffer_loads": 1}
    assert [source.buffer_loads for source in nvidia.sources.values()] == [False]


@pytest.mark.parametrize(
    ("label", "dtype", "limit"),
    [("t64_s0_b1", "fp64", 2**28), ("t64_s0_b1", "fp8", 2**29), ("t64_s32_b1", "fp32", 2**26)],
    ids=["input", "output", "workspace"],
)
def test_buffer_loads_bring_their_own_limit_of_2_gib(read, label, dtype, limit):
    under, over = (parse_problem({"op": "scale", "dtype": dtype, "size": n}) for n in (limit - 1, limit))
    catalog = read(VARIED).for_arch("gfx950").catalog
    assert catalog[label].refusal(under) is None
    assert "under 2 GiB" in catalog[label].refusal(over)
    assert catalog.subset(["t32_s32", label]).serves([over]).tolist() == [[True, False]]
    everywhere = read(VARIED.replace('archs = ["gfx*"]', ""))
    assert everywhere.for_arch("sm_90").catalog[label].refusal(over) is None


def test_the_limit_knows_the_built_in_tensors_of_a_file_that_lists_none():
    catalog = read_catalog(EXAMPLES / "triton_amd.toml", "gfx950")
    problems = [conv(dtype="fp16", n=n, c=1024, k=8, input=[32, 32], filter=[1, 1]) for n in (1023, 1024)]
    assert catalog.serves(problems).sum(axis=1).tolist() == [4, 2]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('["gfx*"]', '["gfx905"]', "variant 1: archs: 'gfx905' matches no architecture: did you mean gfx950"),
        ('["gfx*"]', "[]", "archs is empty"),
        ('["gfx*"]', '"gfx950"', "archs must be a list"),
        ("suffix", "sufix", "did you mean suffix"),
        ('suffix = "_b1"', "", "two instances are labelled 't16_s0'"),
        ('"tile, warps" = [[8, 1], [16, 4], [64, 4]]', "tile = 64", "so give warps too"),
        ("buffer_loads = 1", "buffer_loads = 'no'", "buffer_loads comes to 'no': make it 0 or 1"),
        ("defaults =", "define = { buffer_loads = 1 }\ndefaults =", "in both define and defaults"),
        ('steps = ["scale"]', 'steps = ["scale"]\narchs = ["gfx950"]', "has nothing for sm_90"),
    ],
)
def test_mistakes_in_variants_are_named(read, old, new, message):
    assert old in VARIED
    with pytest.raises(InputError, match=message):
        read(VARIED.replace(old, new)).for_arch("sm_90")


def test_a_librarys_ids_are_stored_but_are_no_variables_and_leave_the_revision_id_alone():
    plain = Catalog("c", "gemm", (Instance("a", {"tile": 8}), Instance("b")))
    named = replace(
        plain,
        instances=(replace(plain["a"], ids={"kernelId": "007"}), plain["b"]),
        ids={"Git Version": "f00"},
    )
    stored = named.to_json()
    assert Catalog.from_json(stored) == named
    assert stored["instances"] == plain.to_json()["instances"]  # all that the first release reads of them
    assert named["a"].variables == plain["a"].variables
    conditions = Conditions(DeviceInfo("MI355X"))
    assert Revision(named, conditions).id == Revision(plain, conditions).id
