"""The types of today's models, and what a GEMM may state beside its sizes."""

import io
import json
from dataclasses import replace

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kernelrank as kr
from kernelrank.backends.compiled.builtin import KERNELS
from kernelrank.backends.compiled.spec.catalog_file import read_catalog_file
from kernelrank.core.errors import InputError
from kernelrank.core.records.dtypes import ELEMENT_BITS
from kernelrank.core.records.operation import Operation
from kernelrank.core.store import rows as row_format
from kernelrank.formats.shapes import read_shapes
from kernelrank.formats.spellings import parse_dtype
from kernelrank.formats.timings.devices import parse_device
from kernelrank.formats.timings.export import flat_table
from kernelrank.formats.timings.read import read_timings
from kernelrank.formats.timings.record import Options
from kernelrank.models import load
from kernelrank.ops.parse import parse_problem, problem_from_key

PLAIN = {"op": "gemm", "dtype": "fp8", "m": 64, "n": 32, "k": 256}
SCALED = PLAIN | {"dtype_b": "fp4", "dtype_c": "bf16", "scaling": "1x32", "bias": True, "activation": "silu"}
TYPES = st.sampled_from(list(ELEMENT_BITS))


@pytest.mark.parametrize(
    ("name", "spellings"),
    {
        "fp8": "f8_r torch.float8_e4m3fn f8E4M3FN HIP_R_8F_E4M3",
        "fp8_fnuz": "f8_fnuz_r torch.float8_e4m3fnuz f8E4M3FNUZ fp8_e4m3_fnuz HIP_R_8F_E4M3_FNUZ",
        "bf8_fnuz": "bf8_fnuz_r torch.float8_e5m2fnuz",
        "fp4": "torch.float4_e2m1fn_x2 f4_r",
        "int64": "torch.int64 i64",
        None: "fp16_fnuz",
    }.items(),
)
def test_spellings(name, spellings):
    assert {parse_dtype(spelling) for spelling in spellings.split()} == {name}


def test_a_gemm_that_states_only_defaults_keeps_its_released_key():
    same = {
        "dtype_a": "fp8",
        "dtype_b": "f8",
        "dtype_c": "fp8",
        "scaling": "none",
        "bias": False,
        "activation": None,
    }
    key = '{"batch":1,"dtype":"fp8","k":256,"m":64,"n":32,"op":"gemm","trans":"NN"}'
    assert parse_problem(PLAIN).key == parse_problem(PLAIN | same).key == key


def test_bytes_count_each_operand_in_its_own_type():
    assert parse_problem(SCALED).variables["bytes"] == 64 * 256 + 32 * 256 // 2 + 2 * 64 * 32


@given(
    st.fixed_dictionaries(
        {"dtype": TYPES},
        optional={
            **dict.fromkeys(("dtype_a", "dtype_b", "dtype_c"), TYPES),
            "scaling": st.sampled_from(["none", "Row", "row/row", "1x128 / 128x128", "tensor/none"]),
            "bias": st.sampled_from([True, False, 0, 1]),
            "activation": st.sampled_from(["None", "swish", "GELU"]),
        },
    )
)
def test_a_key_reads_back_as_the_same_gemm(stated):
    problem = parse_problem(PLAIN | stated)
    assert problem_from_key(problem.key).fields == problem.fields
    for ours, theirs in (("dtype", "dtype_a"), ("dtype_b", "dtype_b"), ("dtype_c", "dtype_c")):
        assert problem.fields.get(ours, problem.fields["dtype"]) == stated.get(theirs, stated["dtype"])


@pytest.mark.parametrize(
    "wrong", [{"scaling": "block"}, {"bias": "yes"}, {"activation": "rleu"}, {"dtype_c": "f17"}]
)
def test_a_mistake_names_its_key(wrong):
    with pytest.raises(InputError) as caught:
        parse_problem(PLAIN | wrong)
    assert caught.value.field in wrong


def test_shape_lists_keep_what_a_gemm_states(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps(SCALED))
    (tmp_path / "b.csv").write_text(
        "M,N,K,dtype,dtype_b,dtype_c,scaling,bias,activation\n64,32,256,fp8,fp4,torch.bfloat16,1x32,True,SiLU\n"
        "64,32,256,fp8,,,,False,\n"
    )
    assert read_shapes([tmp_path]).counts == {parse_problem(SCALED): 2, parse_problem(PLAIN): 1}


def test_an_option_whose_value_is_not_known_is_never_dropped_from_a_shape_list(tmp_path):
    (tmp_path / "a.csv").write_text("M,N,K,dtype,trans,activation\n64,32,256,fp8,NN,leaky_relu\n")
    with pytest.raises(InputError, match="unknown activation 'leaky_relu'"):
        read_shapes([tmp_path])


def with_option(tmp_path, column, values, **options):
    rows = [f"64,32,256,fp8,NN,k{i},{value},{i + 1}" for i, value in enumerate(values)]
    (tmp_path / "t.csv").write_text("\n".join([f"m,n,k,dtype,trans,instance,{column},time_us", *rows]))
    (imported,) = read_timings(tmp_path / "t.csv", Options(parse_device("MI300X"), **options))
    return imported, set(imported.rows["problem"].to_pylist())


def test_a_timing_table_may_mean_a_knob_by_an_options_name(tmp_path):
    imported, problems = with_option(tmp_path, "scaling", (1, 2))
    assert (imported.columns["scaling"], problems) == ("knob", {parse_problem(PLAIN).key})
    assert "scaling" in flat_table(imported.revision, row_format.conform(imported.rows)).column_names
    assert with_option(tmp_path, "bias", (0, 1))[1] == {
        parse_problem(PLAIN | {"bias": b}).key for b in (0, 1)
    }


@pytest.mark.parametrize(("column", "value"), [("activation", "leaky_relu"), ("dtype_a", "A16")])
def test_an_option_whose_value_is_not_known_stops_an_import(tmp_path, column, value):
    with pytest.raises(InputError, match=f"'{column}' may change the problem"):
        with_option(tmp_path, column, (value, value))
    assert with_option(tmp_path, column, (value, value), columns={column: "ignore"})[1] == {
        parse_problem(PLAIN).key
    }


def test_kernels_that_know_no_bias_do_not_serve_a_problem_that_has_one(tmp_path):
    plain, biased = (parse_problem(PLAIN | {"dtype": "fp32", "bias": bias}) for bias in (False, True))
    catalog = read_catalog_file(KERNELS / "gemm.cpu.toml").catalog
    assert catalog.serves([plain, biased]).any(axis=1).tolist() == [True, False]
    assert "states bias" in catalog.why_none(biased)

    text = (KERNELS / "gemm.cpu.toml").read_text().replace(' = "gemm', f' = "{KERNELS}/gemm')
    text = text.replace(f'op = "{KERNELS}/gemm"', 'op = "gemm"').replace('["lda"', '["bias", "lda"')
    text = text.replace("dtype == 'fp32'", "dtype == 'fp32' and bias == (m > 1)").replace(
        '"transpose.c', f'"{KERNELS}/transpose.c'
    )
    (tmp_path / "fused.toml").write_text(text)
    thin = parse_problem(plain.fields | {"m": 1})
    served = read_catalog_file(tmp_path / "fused.toml").catalog.serves([plain, biased, thin])
    assert served.any(axis=1).tolist() == [False, True, True]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A store and a model in which the best tile depends on the type and on the bias."""
    from conftest import Command

    command = Command(tmp_path_factory.mktemp("types"))
    lines = ["m,n,k,dtype,trans,bias,kernel,tile,time_us"] + [
        f"{m},32,256,{dtype},NN,{bias},t{tile},{tile},{10 + abs(tile - best)}"
        for m in range(16, 400, 16)
        for dtype, bias, best in (("fp8", False, 1), ("bf16", False, 2), ("bf16", True, 3))
        for tile in (1, 2, 3)
    ]
    (command.folder / "t.csv").write_text("\n".join(lines))
    command("import", "t.csv", "--device", "MI300X")
    command(
        "train", "--revision", "latest", "--recipe", "quick", "--no-mlflow", "--holdout", 0, "--out", "m.krm"
    )
    return command


def first(model, **fields):
    ranked = model.sort(PLAIN | fields, ["t1", "t2", "t3"])
    return ranked[0].instance, [code for code, _ in ranked.warnings]


def test_a_model_learns_from_what_a_gemm_states_and_warns_of_what_it_has_not_seen(folder):
    model = load(folder.folder / "m.krm")
    assert first(model, dtype="bf16") == ("t2", [])
    assert first(model, dtype="bf16", bias=True) == ("t3", [])
    assert first(model, dtype="bf16", activation="relu") == ("t2", ["unseen_options"])
    checked = replace(
        model, catalog=replace(model.catalog, checked=True, operation=Operation("gemm", ["bias"]))
    )
    refused = checked.sort(PLAIN | {"activation": "relu"})
    assert not refused and "states activation" in refused.reason


def test_a_model_that_knows_only_fp8_answers_for_both_forms(folder):
    model = load(folder.folder / "m.krm")
    assert model.sort(PLAIN | {"dtype": "fp8_fnuz"}) == model.sort(PLAIN)
    assert first(model, dtype="fp8_fnuz") == ("t1", ["type_substituted"])


def test_an_export_keeps_what_a_gemm_states(folder):
    folder("export", "--revision", "latest", "--out", "e.csv")
    assert folder.json("import", "e.csv")["problems"] == 72
    assert folder.json("import", "e.csv")["added"] == 0


def test_a_model_is_not_tested_on_the_fnuz_twins_of_its_training_problems(folder):
    lines = ["m,n,k,dtype,trans,kernel,tile,time_us"] + [
        f"{m},32,256,fp8_fnuz,NN,t{tile},{tile},{9 + tile}" for m in (16, 32, 1000) for tile in (1, 2, 3)
    ]
    frame = pd.read_csv(io.StringIO("\n".join(lines)))
    result = kr.evaluate(load(folder.folder / "m.krm"), frame, device="MI300X")
    assert result.picks["m"].tolist() == [1000]
