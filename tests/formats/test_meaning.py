"""What would change a problem or a time is understood, or stops the command."""

import json
from dataclasses import replace

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers.serving import tile_model
from kernelrank.api.importing import import_files
from kernelrank.core.errors import InputError
from kernelrank.core.store.store import Store
from kernelrank.core.text import decode
from kernelrank.core.toml_table import read_toml
from kernelrank.formats.shapes import read_shapes
from kernelrank.formats.timings.export import write_export
from kernelrank.formats.timings.keep import with_run
from kernelrank.formats.timings.read import read_timings
from kernelrank.formats.timings.record import Options
from kernelrank.ops.parse import parse_problem
from kernelrank.training.data.loading import from_rows
from kernelrank.training.evaluation.inputs import select

GEMM = {"op": "gemm", "dtype": "fp16", "m": 4, "n": 5, "k": 6}


@pytest.fixture
def shapes(tmp_path):
    def shapes(text, **defaults):
        (tmp_path / "list").write_text(text)
        return read_shapes([tmp_path / "list"], **defaults)

    return shapes


@pytest.fixture
def timings(tmp_path):
    def timings(text, **options):
        (tmp_path / "table").write_text(text)
        (imported,) = read_timings(tmp_path / "table", Options(**{"op": "ffn"} | options))
        return imported

    return timings


def column(imported, name):
    return imported.rows[name].to_pylist()


@given(st.text("µ×éÖ€“\xa0名🙂ab,1\n ", min_size=1), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_unicode_is_never_misread_however_short(text, encoding):
    assert decode(text.encode(encoding), "f") == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le", "utf-16-be"])
def test_a_log_in_colour_is_text(encoding):
    text = "\x1b[32mdone in 3 µs\x1b[0m\b\n"
    assert decode(text.encode(encoding), "f") == text


def test_a_note_in_another_code_page_does_not_stop_a_list(tmp_path):
    (tmp_path / "list").write_bytes("m,n,k,note\n4,5,6,行列、です。\n".encode("shift_jis"))
    assert list(read_shapes([tmp_path / "list"], dtype="fp16").counts) == [parse_problem(GEMM)]


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252", "utf-8-sig"])
def test_toml_is_decoded_like_any_other_file(tmp_path, encoding):
    (tmp_path / "t.toml").write_bytes('unit =\xa0"µs"\r\n'.encode(encoding))
    assert read_toml(tmp_path / "t.toml") == {"unit": "µs"}


@pytest.mark.parametrize(
    ("headings", "cells", "fields"),
    [
        ("elem_type", "int8", {"dtype": "int8"}),
        ("q_dtype_w,transA", "torch.int8,N", {"dtype": "int8"}),
        ("weight_dtype,out_type,compute_type", "int4,f32,f32", {"dtype_b": "int4", "dtype_c": "fp32"}),
        ("TransposeLHS,TransposeRHS", "false,true", {"trans": "NT"}),
        ("opA,num_batches,act", "CUBLAS_OP_T,3,relu", {"trans": "TN", "batch": 3, "activation": "relu"}),
        ("format,type,scale,comment,pass,L", "csv,dense,1.0,NT,wgrad,1", {}),
        ("scaleA,scaleB,bias_vector", "2,2,1", {"scaling": "row", "bias": True}),
    ],
)
def test_a_column_goes_before_a_flag(shapes, timings, headings, cells, fields):
    expected = parse_problem(GEMM | fields)
    assert list(shapes(f"m,n,k,{headings}\n4,5,6,{cells}\n", dtype="fp16").counts) == [expected]
    table = timings(f"m,n,k,{headings},kernel,ms\n4,5,6,{cells},a,1\n", op=None, dtype="fp16")
    assert column(table, "problem") == [expected.key]


@pytest.mark.parametrize(
    ("heading", "plain", "other"),
    [
        ("is_a_transposed", 0, 1),
        ("order", "NN", "TN"),
        ("lhs", "fp16", "int8"),
        ("quant", "no", "per_token"),
        ("w_bits", 4, 8),
        ("use_fp8", 0, 1),
        ("scheme", "w8a8", "w4a16"),
        ("a_order", "C", "F"),
        ("L", 1, 8),
    ],
)
def test_a_column_that_is_not_understood_stops_the_command(shapes, timings, heading, plain, other):
    with pytest.raises(InputError, match=f"'{heading}' may change the problem"):
        shapes(f"m,n,k,{heading}\n4,5,6,{plain}\n8,5,6,{other}\n", dtype="fp16")
    with pytest.raises(InputError, match=f"'{heading}' may change the problem"):
        timings(f"m,n,k,{heading},kernel,us\n4,5,6,{plain},a,1\n8,5,6,{other},a,1\n", op=None, dtype="fp16")


def test_a_type_that_each_kernel_has_one_of_is_not_taken_for_a_knob(timings):
    with pytest.raises(InputError, match="'scheme' may change the problem"):
        timings("m,n,k,scheme,kernel,us\n4,5,6,w8a8,a,1\n4,5,6,w4a16,b,2\n", op=None, dtype="fp16")


def test_a_word_about_a_convolution_stops_the_command_unless_its_field_is_stated(shapes):
    table = "n,c,h,w,k,r,s,format,depthwise{}\n1,8,9,9,8,3,3,NCHW,true{}\n"
    with pytest.raises(InputError, match="'depthwise' may change the problem"):
        shapes(table.format("", ""), dtype="fp16")
    (problem,) = shapes(table.format(",groups", ",8"), dtype="fp16", layout="NHWC").counts
    assert (problem.fields["groups"], problem.fields["layout"]) == (8, "NCHW")


def test_the_layout_flag_gives_transposes_or_a_known_field_or_is_said_to_be_unused(shapes):
    assert list(shapes("m,n,k\n4,5,6\n", dtype="fp16", layout="TN").counts) == [
        parse_problem(GEMM | {"trans": "TN"})
    ]
    (problem,) = shapes("rows\n4\n", op="fill", layout="NHWC", fields=["rows", "layout"]).counts
    assert problem.fields == {"op": "fill", "rows": 4, "layout": "NHWC"}
    assert "--layout was not used" in shapes("rows\n4\n", op="fill", layout="NHWC").notes[0]


@pytest.mark.parametrize(
    "text",
    [
        "INFO step 1, loss 0.5, time 12 ms\nINFO step 2, loss 0.4, time 11 ms\n".replace(
            "INFO", "12:00 INFO"
        ),
        "size=32, EVEN=1, num_warps=4 0.02 ms\nsize=64, EVEN=1, num_warps=4 0.03 ms\n",
        "starting run of model\nstep 1 took 5ms\nstep 2 took 6ms\n",
        '{"level": "INFO", "msg": "saved", "step": 1}\n',
        "Name,Calls,TotalDurationNs,AverageNs,Percentage\ngemm,10,1000,100,50\ncopy,5,1000,200,50\n",
        "Kernel_Name,Start_Timestamp,Grid_Size,DurationNs\ngemm,1,1024,4\ncopy,6,1024,3\n",
        "phase,time ms,percent\ncompute,29.7,89.8\nidle,3.4,10.2\n",
        "Notes, today\nall went well\nsee a, b, c\nand d, e, f, g\nbye\n",
    ],
)
def test_a_log_or_a_report_is_no_problem_of_named_scalars(shapes, text):
    with pytest.raises(InputError, match=r"looks like|no header"):
        shapes(text, op="mine")


def test_a_profilers_list_of_kernels_is_no_custom_operation(timings):
    with pytest.raises(InputError, match="looks like a profiler's report"):
        timings("kernel,grid,us\nfill,64,1.5\nfill,128,2.5\nfill,256,3.5\n", op=None)


def test_a_quote_that_is_never_closed_is_named(shapes):
    with pytest.raises(InputError, match="line 2 opens a quote"):
        shapes('m,n,k,note\n4,5,6,"first\n7,8,9,second\n', dtype="fp16")


@pytest.mark.parametrize(
    "cell",
    [
        "np.float64(12.5)",
        "tensor(12.5000)",
        "~12.5",
        "**12.5**",
        "~12.5 us",
        "'12.5'",
        '="12.5"',
        "array([12.5])",
        "12.5 ± 0.3",
        "12.5*",
    ],
)
def test_a_decorated_number_is_a_number(timings, cell):
    assert column(timings(f"tokens,kernel,us\n1,a,{cell}\n1,b,out of memory\n"), "time_us") == [12.5, None]


@pytest.mark.parametrize("cell", ["<0.01", "#VALUE!", "see notes", "ok", "~12.5 (err 0.1%)", "deferred"])
def test_a_time_that_cannot_be_read_is_no_failure(timings, cell):
    with pytest.raises(InputError, match="is not a time"):
        timings(f"tokens,kernel,us\n1,a,{cell}\n1,b,2\n")


def test_quoted_numbers_and_lists_are_knobs(timings):
    record = {"tokens": "8", "kernel": "a", "warps": "4", "tile": [128, 64], "time_us": "1.5"}
    imported = timings(json.dumps([record]))
    assert imported.revision.catalog["a"].knobs == {"warps": 4, "tile_0": 128, "tile_1": 64}
    assert column(imported, "problem") == [parse_problem({"op": "ffn", "tokens": 8}).key]
    assert timings('tokens,kernel,tile,us\n1,a,"128,256",1\n').revision.catalog["a"].knobs == {
        "tile_0": 128,
        "tile_1": 256,
    }


def test_between_semicolons_only_a_time_has_a_decimal_comma_that_nothing_proves(timings):
    assert column(timings("tokens;kernel;us\n8;a;1,234\n"), "time_us") == [1.234]
    with pytest.raises(InputError, match="'8,000' may have a decimal comma"):
        timings("tokens;kernel;us\n8,000;a;1,5\n")


def test_percentages_under_error_mark_wrong_results_and_a_table_of_failures_is_suspect(timings):
    assert column(timings("tokens,kernel,us,error\n1,a,1,0.2%\n1,b,2,96%\n"), "status") == ["ok", "wrong"]
    with pytest.raises(InputError, match="every row would be a failure"):
        timings("tokens,kernel,us,error\n1,a,1,small\n1,b,2,small\n")
    assert "suspect" in str(timings("tokens,kernel,us,status\n1,a,1,failed\n1,b,2,failed\n").notes)


@pytest.mark.parametrize(
    ("heading", "good", "bad", "status"),
    [
        ("accuracy", "PASS", "FAIL", "wrong"),
        ("allclose", "True", "False", "wrong"),
        ("correct", "✓", "✗", "wrong"),
        ("exit_code", "0", "139", "failed"),
        ("error", "hipSuccess", "launch failed", "failed"),
        ("result", "PASS", "FAIL (mismatch)", "failed"),
    ],
)
def test_a_verdict_is_read_under_any_heading(timings, heading, good, bad, status):
    table = timings(f"tokens,kernel,us,{heading}\n1,a,1,{good}\n1,b,2,{bad}\n")
    assert column(table, "status") == ["ok", status]


def test_a_column_of_units_goes_before_the_flag(timings):
    table = timings("tokens,kernel,time,unit\n1,a,1.5,ms\n1,b,900,us\n", unit="us")
    assert column(table, "time_us") == [1500, 900]
    assert set(column(table, "problem")) == {parse_problem({"op": "ffn", "tokens": 1}).key}


@pytest.mark.parametrize("heading", ["config", "params"])
def test_settings_in_a_cell_are_knobs(timings, heading):
    label = "kernel," * (heading == "params")
    rows = [
        f'1,{f"k{size}," * bool(label)}"BLOCK_M: {size}, num_warps: 4, maxnreg: None",1' for size in (64, 32)
    ]
    catalog = timings("\n".join([f"tokens,{label}{heading},us", *rows])).revision.catalog
    assert {"BLOCK_M": 64, "num_warps": 4} in [instance.knobs for instance in catalog.instances]


def test_totals_and_ratios_are_no_part_of_a_problem(timings):
    table = timings("tokens,a_us,b_us,a_over_b\n1,1.5,3,0.5\n2,4.5,3,1.5\nAverage,3,3,1\n")
    assert set(column(table, "problem")) == {parse_problem({"op": "ffn", "tokens": n}).key for n in (1, 2)}
    assert [entry.place for entry in table.unread] == ["line 4"]


def test_doubts_about_named_scalars_are_said(shapes, timings):
    assert "'2^12' is none" in shapes("tokens\n16\n2^12\n", op="ffn").notes[0]
    table = timings("layer,tokens,kernel,us\nqkv,1,a,1\nqkv,1,b,2\nmlp,1,a,10\nmlp,1,b,20\n")
    assert "differ only in 'layer'" in str(table.notes)


def test_a_named_operations_problems_may_be_words(timings):
    assert (
        len({*column(timings("workload,kernel,us\nchat,a,1\nchat,b,2\ncode,a,3\ncode,b,4\n"), "problem")})
        == 2
    )


def test_a_family_of_kernels_is_a_knob(timings):
    table = "tokens,kernel_type,kernel,us\n1,ck,a,1\n1,asm,b,2\n2,ck,a,1\n2,asm,b,3\n"
    assert timings(table).columns["kernel_type"] == "knob"
    with pytest.raises(InputError, match="'type' may be a family"):
        timings(table.replace("kernel_type", "type"))


def test_a_field_that_each_instance_serves_one_value_of_is_told_by_its_place(timings):
    rows = [f"{a},{b},k{b}_{c},{b},{c},1" for a, b in ((1, 64), (2, 64), (3, 128), (4, 128)) for c in (1, 2)]
    imported = timings("\n".join(["f0,f1,kernel,p0,p1,us", *rows]))
    assert imported.revision.catalog.knob_names == ("p0", "p1")
    assert column(imported, "problem")[0] == parse_problem({"op": "ffn", "f0": 1, "f1": 64}).key


def test_a_wide_tables_summary_is_no_instance(timings):
    table = "tokens,a_us,b_us,best_us\n1,1.5,2.5,1.5\n2,3.5,2.5,2.5\n3,4.5,2.5,2.5\n"
    assert timings(table).revision.catalog.labels == ("a", "b")
    with pytest.raises(InputError, match="'tuned_us' always equals the least"):
        timings(table.replace("best", "tuned"))


def test_winners_need_no_time(timings):
    table = "tokens,kernel,block_m\n1,a,16\n2,b,32\n"
    assert column(timings(table, winners=True), "status") == ["winner"] * 2
    assert column(timings("tokens,kernel,status\n1,a,winner\n"), "time_us") == [None]
    with pytest.raises(InputError, match="--winners"):
        timings(table)


def test_an_export_reads_as_before_when_pandas_or_excel_saved_it_again(tmp_path):
    (tmp_path / "t.csv").write_text("tokens,kernel,kernelId,us\n1,a,7,1.5\n1,b,8,2.5\n2,a,7,3.5\n2,b,8,4.5\n")
    (tmp_path / "r.toml").write_text('[[rules]]\nrequire = "tokens > 0"\nreason = "none"\n')
    store = Store(tmp_path / "store")
    (kept,) = import_files(store, [tmp_path / "t.csv"], Options(op="ffn"), tmp_path / "r.toml").kept
    write_export(tmp_path / "e.csv", kept.revision, store.read(kept.revision.id))
    frame = pd.read_csv(tmp_path / "e.csv")
    frame.to_csv(tmp_path / "indexed.csv")
    frame.to_excel(tmp_path / "book.xlsx")
    for name in ("indexed.csv", "book.xlsx"):
        (again,) = import_files(store, [tmp_path / name], Options()).kept
        assert (again.revision.id, again.problems, again.added) == (kept.revision.id, 2, 0)
    (alone,) = read_timings(tmp_path / "indexed.csv")
    assert alone.revision.catalog["b"].ids == {"kernelId": "8"}


def test_a_type_has_one_spelling_unless_a_catalog_may_compare_it(shapes):
    table = "seq,dtype\n8,torch.bfloat16\n8,bf16\n"
    assert shapes(table, op="mine").counts == {parse_problem({"op": "mine", "seq": 8, "dtype": "bf16"}): 2}
    assert len(shapes(table, op="mine", fields=["seq", "dtype"]).counts) == 2


@pytest.mark.parametrize(("timed", "listed"), [("torch.bfloat16", "bf16"), ("bf16", "torch.bfloat16")])
def test_evaluate_finds_a_listed_problem_in_any_spelling(timings, tmp_path, timed, listed):
    rows = [f"{seq},{timed},{kernel},1" for seq in (8, 16) for kernel in "ab"]
    imported = timings("\n".join(["seq,dtype,kernel,us", *rows]), own=True)
    (tmp_path / "list").write_text(f"seq,dtype\n8,{listed}\n")
    data = from_rows([(imported.revision, with_run(imported.rows))], False)
    assert select(data, tmp_path / "list", None).sum() == 1


@pytest.mark.parametrize(("known", "asked"), [("torch.float32", "fp32"), ("fp32", "torch.float32")])
def test_a_model_takes_a_type_in_any_spelling(known, asked):
    model = tile_model()
    model = replace(
        model, catalog=replace(model.catalog, op="mine", operation=None), choices={"dtype": [known]}
    )

    def warnings(dtype):
        return {
            code for code, _ in model.sort({"op": "mine", "m": 64, "n": 64, "k": 64, "dtype": dtype}).warnings
        }

    assert warnings(asked) == warnings(known) != warnings("fp16")
