import contextlib
import json
import math
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers.formats import SAVED_TABLES
from kernelrank.core.errors import InputError
from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.store.store import Store
from kernelrank.formats.timings.devices import parse_device
from kernelrank.formats.timings.keep import join, keep
from kernelrank.formats.timings.read import read_timings
from kernelrank.formats.timings.record import Options
from kernelrank.ops.parse import parse_problem

TABLE = """dtype,m,n,k,instance,tile_m,samples,run,time_us
fp16,100,200,50,small,32,1,a,4.5
fp16,100,200,50,large,128,12,a,2.25
fp16,2000,200,50,small,32,1,a,1234.5
fp16,2000,200,50,large,128,12,a,8.125
"""
TIMES = [4.5, 2.25, 1234.5, 8.125]
FIND_DB = (
    "32-7-6-3x1-16-15-12-8-0x0-2x2-1x1-0-NCHW-FP16-B_g2=Asm:0.05,99,miopenConvolutionBwdDataAlgoImplicitGEMM;"
    "Gemm:0,0,miopenConvolutionBwdDataAlgoGEMM\n"
    "4-5-6-7-1x3x3-8-5-4-5-2-0x0x0-1x1x1-1x1x1-0-NDHWC-NDHWC-NDHWC-INT8INT8INT32-F="
    "miopenConvolutionFwdAlgoDirect:Naive,1.5,0,miopenConvolutionFwdAlgoDirect,<unused>\n"
    "32-7-6-3x1-16-15-12-8-0x0-2x2\n"
)


@pytest.fixture
def read(tmp_path):
    def read(content, name="table", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_timings(tmp_path / name, Options(**options))

    return read


def column(imported, name):
    return imported.rows[name].to_pylist()


def knobs(imported):
    return {instance.label: instance.knobs for instance in imported.revision.catalog.instances}


def with_column(name, values, table=TABLE):
    return "".join(
        f"{line},{value}\n" for line, value in zip(table.splitlines(), [name, *values], strict=True)
    )


def test_a_long_table_gives_a_catalog_and_rows(read):
    (imported,) = read(TABLE)
    assert knobs(imported) == {"large": {"tile_m": 128}, "small": {"tile_m": 32}}
    assert (column(imported, "time_us"), column(imported, "samples")) == (TIMES, [1, 12, 1, 12])
    assert (
        column(imported, "problem")[0]
        == parse_problem({"op": "gemm", "dtype": "fp16", "m": 100, "n": 200, "k": 50}).key
    )
    assert not imported.revision.catalog.checked


@pytest.mark.parametrize(
    "name", ["iters", "tflops", "GB/s", "err_pct", "workspace_bytes", "spread", "rank", "job_id"]
)
def test_an_outcome_is_no_knob_even_when_constant_within_instances(read, name):
    (imported,) = read(with_column(name, [1, 2, 1, 2]).replace("samples", "note"))
    assert imported.revision.catalog.knob_names == ("tile_m",)


def test_a_column_of_unknown_name_is_a_knob_only_if_constant_within_instances(read):
    assert read(with_column("zork", [1, 2, 1, 2]))[0].revision.catalog.knob_names == ("tile_m", "zork")
    assert read(with_column("zork", [1, 2, 3, 2]))[0].columns["zork"] == "ignore (outcome)"
    assert read(with_column("zork", [1, 1, 2, 2]))[0].columns["zork"] == "ignore (describes the problem)"


@pytest.mark.parametrize(
    ("heading", "first"),
    [
        ("Time (ms)", 4500),
        ("latency_µs", 4.5),
        ("avgTimeNs", 0.0045),
        ("us", 4.5),
        ("duration [s]", 4.5e6),
        ("GFLOP/s", 2e6 / 4.5e3),
        ("TFlops", 2e6 / 4.5e6),
    ],
)
def test_units(read, heading, first):
    assert column(read(TABLE.replace("time_us", heading))[0], "time_us")[0] == pytest.approx(first)


def test_of_several_times_the_plain_or_median_one_is_taken(read):
    table = with_column("median_ms", [1, 2, 3, 4], with_column("compile_time_s", [9, 9, 9, 9]))
    assert column(read(table.replace("time_us", "min_us"))[0], "time_us") == [1000, 2000, 3000, 4000]


@pytest.mark.parametrize(
    ("table", "name", "choice"),
    [
        (TABLE.replace("time_us", "time"), "time", "us"),
        (TABLE.replace("time_us", "soltimes"), "soltimes", "us"),
        (with_column("latency_ms", [1, 2, 3, 4]), "time_us", "us"),
        (with_column("block_k", [1, 2, 3, 2]), "block_k", "ignore"),
        (with_column("max_abs_err", [0, 0.5, 0, 0]), "max_abs_err", "ignore"),
        (with_column("status", ["ok", "ok", "odd", "ok"]), "status", "ignore"),
        (with_column("beta", [0, 0, 1, 1], TABLE.replace("2000", "100")), "beta", "ignore"),
    ],
)
def test_an_ambiguous_column_is_named_and_a_flag_settles_it(read, table, name, choice):
    with pytest.raises(InputError, match=f"column '{name}'.*--column '{name}={choice}'"):
        read(table)
    assert column(read(table, columns={name: choice})[0], "time_us") == TIMES


def test_a_setting_that_the_labels_hide_joins_them_when_called_a_knob(read):
    (imported,) = read(with_column("splitK", [1, 1, 2, 1]), columns={"splitk": "knob"})
    assert list(knobs(imported)) == ["large,splitK=1", "small,splitK=1", "small,splitK=2"]
    assert knobs(imported)["small,splitK=2"] == {"tile_m": 32, "splitK": 2}


def test_flags_rename_columns_to_fields(read):
    (imported,) = read(
        TABLE.replace(",m,", ",rows,").replace("instance", "which"),
        columns={"rows": "m", "which": "instance"},
    )
    assert imported.rows == read(TABLE)[0].rows


def test_only_a_positive_time_of_a_right_result_is_a_time(read):
    cells = [
        ("3", 0.1),
        ("0", 0),
        ("-1", 0),
        ("inf", 0),
        ("", 0),
        ("timeout", 0),
        ("1", 99.8),
        ("2 ms", "0.1%"),
    ]
    rows = "".join(f"1,2,3,i{i},{time},{error}\n" for i, (time, error) in enumerate(cells))
    (imported,) = read("m,n,k,kernel,time_us,err_pct\n" + rows, dtype="fp16")
    assert column(imported, "status") == [
        "ok",
        "invalid",
        "invalid",
        "failed",
        "failed",
        "timeout",
        "wrong",
        "ok",
    ]
    assert column(imported, "time_us") == [3, *[None] * 6, 2000]
    assert column(imported, "reason")[6] == "err_pct is 99.8"


def test_an_impossible_time_is_invalid(read):
    (imported,) = read("m,n,k,kernel,time_us\n8,8,8,a,1e-300\n8,8,8,b,2.5\n8,8,8,c,1e300\n", dtype="fp16")
    assert column(imported, "status") == ["invalid", "ok", "invalid"]


@pytest.mark.parametrize(
    ("name", "good", "bad", "status"),
    [
        ("status", "PASS", "Error", "failed"),
        ("correct", "True", "False", "wrong"),
        ("error", "", "out of LDS", "failed"),
    ],
)
def test_stated_failures(read, name, good, bad, status):
    (imported,) = read(with_column(name, [good, bad, good, good]))
    assert column(imported, "status") == ["ok", status, "ok", "ok"]
    assert column(imported, "time_us")[1] is None


def test_rows_that_describe_no_problem_are_reported(read):
    (imported,) = read(TABLE + "fp16,0,1,1,ghost,8,1,a,1\nfp16,1,1,1,,8,1,a,1\nTotal,9\n")
    assert sorted(entry.place for entry in imported.unread) == ["line 6", "line 7", "line 8"]
    assert (column(imported, "time_us"), list(knobs(imported))) == (TIMES, ["large", "small"])


def test_rows_without_a_label_do_not_make_a_knob_vary(read):
    (imported,) = read(TABLE + "fp16,1,1,1,,8,1,a,1\nfp16,1,1,1,,16,1,a,1\n")
    assert (len(imported.unread), knobs(imported)["small"]) == (2, {"tile_m": 32})


def test_knobs_label_the_instances_of_a_table_without_labels(read):
    (imported,) = read("M,N,K,BLOCK_M,num_warps,ms\n1,2,3,32,4,0.5\n1,2,3,64,4,0.25\n", dtype="fp16")
    assert knobs(imported)["BLOCK_M=64,num_warps=4"] == {"BLOCK_M": 64, "num_warps": 4}


def test_tritons_group_size_is_a_knob(read):
    (imported,) = read("M,N,K,BLOCK_M,GROUP_SIZE_M,ms\n1,2,3,32,1,0.5\n1,2,3,32,8,0.25\n", dtype="fp16")
    assert list(knobs(imported)) == ["BLOCK_M=32,GROUP_SIZE_M=1", "BLOCK_M=32,GROUP_SIZE_M=8"]


def test_other_operations_pass_through_as_named_scalars(read):
    draw = random.Random(0)
    rows = [
        f"{length},{width},7,{label},{depth},{draw.randint(100, 999)},{draw.random() + 1}"
        for length in (1, 2, 3)
        for width in (8, 16)
        for label, depth in (("a", 1), ("b", 2), ("c", 4))
    ]
    (imported,) = read("\n".join(["len,wide,fixed,kernel,deep,zork,time_ms", *rows]), op="scan")
    assert json.loads(column(imported, "problem")[0]) == {"op": "scan", "len": 1, "wide": 8, "fixed": 7}
    assert (knobs(imported)["c"], imported.columns["zork"]) == ({"deep": 4}, "ignore (outcome)")


def test_operations_and_devices_become_revisions_of_their_own(read):
    rows = [
        f"{gpu},{way},fp16,1,8,8,9,9,3,3,a,1"
        for gpu in ("MI300X", "MI355X")
        for way in ("fwd", "Forward", "bwd")
    ]
    imports = read("\n".join(["gpu,direction,dtype,n,c,k,h,w,r,s,solver,ms", *rows]))
    found = [(i.revision.conditions.device.cu_count, i.revision.catalog.op, len(i.rows)) for i in imports]
    assert found == [
        (304, "conv_fwd", 2),
        (304, "conv_dgrad", 1),
        (256, "conv_fwd", 2),
        (256, "conv_dgrad", 1),
    ]


def test_the_device_comes_from_the_table_then_the_flag_then_the_name(read):
    def device(table, name="table", **options):
        (imported,) = read(table, name, **options)
        return imported.revision.conditions.device, " ".join(imported.notes)

    given = parse_device("gfx942,304")
    assert device(with_column("gpu", ["H100"] * 4), device=given)[0] == DeviceInfo("H100")
    assert device(TABLE, "on_gfx950.csv", device=given)[0] == DeviceInfo("gfx942", "gfx942", 304)
    assert device(TABLE, "gfx90a6e.HIP.csv")[0] == DeviceInfo("gfx90a", "gfx90a", 110)
    assert "pass --device" in device(TABLE)[1]
    with pytest.raises(InputError, match="gfx950"):
        device(with_column("arch", ["gfx950"] * 4), device=given)


@pytest.mark.parametrize(
    ("header", "options"), [("small_us,large (us)", {}), ("small,large", {"unit": "us"})]
)
def test_wide_tables(read, header, options):
    (imported,) = read(f"m,n,k,{header}\n100,200,50,4.5,2.25\n2000,200,50,,-1\n", dtype="fp16", **options)
    assert column(imported, "instance") == ["small", "large", "large"]
    assert column(imported, "time_us") == [4.5, 2.25, None]


def test_a_wide_table_must_state_its_unit(read):
    with pytest.raises(InputError, match=r"'small'.*--unit"):
        read("m,n,k,small,large\n1,2,3,4.5,2.25\n", dtype="fp16")


def test_tensile_results_take_type_transposes_and_knobs_from_the_names(read):
    label = "Cijk_Alik_Bljk_HHS_BH_MT64x32x16_SE_1LDSB1_WG32_4_2_WGMn8"
    (imported,) = read(
        f"GFlops, SizeI, SizeJ, SizeK, SizeL, LDA, TotalFlops, WinnerIdx, {label}\n0, 10, 20, 2, 50, 50, 40000, 0, 8\n"
    )
    expected = {"op": "gemm", "dtype": "fp16", "m": 10, "n": 20, "k": 50, "batch": 2, "trans": "TN"}
    assert (json.loads(*column(imported, "problem")), column(imported, "time_us")) == (expected, [5.0])
    assert knobs(imported)[label] == {
        "mt0": 64,
        "mt1": 32,
        "mt2": 16,
        "one_ldsb": 1,
        "wg0": 32,
        "wg1": 4,
        "wg2": 2,
        "wgm": -8,
    }


SOLUTIONS = [f"Cijk_Alik_Bljk_BBS_BH_MT{tile}x64x32" for tile in (64, 128)]
SOLVED = {"op": "gemm", "dtype": "bf16", "m": 10, "n": 20, "k": 50, "batch": 2, "trans": "TN"}


def test_tensiles_own_columns_are_never_solutions(read):
    header = f"GFlops, SizeI, SizeJ, SizeK, SizeL, GbpsBW, Later, {', '.join(SOLUTIONS)}"
    table = f"{header}\n0, 10, 20, 2, 50, 3, 1.5, 8, 4\n"
    (imported,) = read(table, dtype="fp32")
    assert (column(imported, "instance"), column(imported, "time_us")) == (SOLUTIONS, [5, 10])
    assert json.loads(column(imported, "problem")[0]) == SOLVED
    with pytest.raises(InputError, match="for each CU"):
        read(table.replace("GFlops", "GFlopsPerCU"), unit="gflops")


def test_the_log_of_tensiles_client(read):
    (imported,) = read(
        "run,solution-progress,operation,problem-sizes,solution,validation,time-us,gflops,temp-edge\n"
        f'0,0/1,Contraction,"(10,20,2,50)",{SOLUTIONS[0]},PASSED,5.5,7,41\n'
        f'0,1/1,Contraction,"(10,20,2,50)",{SOLUTIONS[1]},FAILED,2.5,16,42\n'
    )
    assert (column(imported, "status"), column(imported, "time_us")) == (["ok", "wrong"], [5.5, None])
    assert json.loads(column(imported, "problem")[0]) == SOLVED
    assert knobs(imported)[SOLUTIONS[1]] == {"mt0": 128, "mt1": 64, "mt2": 32}


def test_the_output_of_hipblaslt_bench(read):
    blocks = [
        f"[{i}]:transA,transB,batch_count,m,n,k,a_type,d_type,hipblaslt-Gflops,us\n"
        f"    T,N,2,10,20,50,bf16_r,f32_r,8,{5.5 + i}\n    --Solution index: {i}\n    --Solution name:  {name}\n"
        for i, name in enumerate(SOLUTIONS)
    ]
    start = (
        "Device ID 0 : AMD Instinct MI355X gfx950:sramecc+:xnack-\n\nIs supported 2 / Total solutions: 2\n"
    )
    (imported,) = read(f"{start}{''.join(blocks)}Winner: \n{blocks[0]}[1]:transA,transB,m\n    T,N\n")
    assert (column(imported, "instance"), column(imported, "time_us")) == (SOLUTIONS, [5.5, 6.5])
    assert json.loads(column(imported, "problem")[0]) == SOLVED | {"dtype_c": "fp32"}
    assert imported.revision.conditions.device.arch == "gfx950"
    assert [entry.place for entry in imported.unread] == ["line 18"]
    assert imported.revision.catalog[SOLUTIONS[1]].ids["solution_index"] == "1"
    with pytest.raises(InputError, match="--print_kernel_info"):
        read(blocks[0].partition("    --")[0])


COMMAND = "MIOpenDriver convfp16 -n 8 -c 16 -H 14 -W 12 -k 32 -y 3 -x 1"


@pytest.mark.parametrize(
    "table",
    [
        f"command,solver,ms\n{COMMAND} -F 2,a,1.5\n{COMMAND},a,9\n{COMMAND} -F 2,b,2.5\n",
        f"driver command,a_ms,b_ms\n{COMMAND} -F 2,1.5,2.5\n{COMMAND},9,9\n",
    ],
)
def test_a_column_of_commands_gives_the_problems(read, table):
    (imported,) = read(table)
    fields = json.loads(column(imported, "problem")[0])
    assert (fields["op"], fields["input"], fields["filter"]) == ("conv_dgrad", [14, 12], [3, 1])
    assert (column(imported, "instance"), column(imported, "time_us")) == (["a", "b"], [1500, 2500])
    assert [(entry.place, "-F 1" in entry.reason) for entry in imported.unread] == [("line 3", True)]


def test_convolutions_and_gemms_share_a_table(read):
    imports = read(
        "op,m,n,k,batch,c,h,w,r,s,kernel,us\ngemm,1,2,3,4,,,,,,a,1\nconv,,2,3,,8,9,9,3,3,a,1\n", dtype="fp16"
    )
    assert [imported.revision.catalog.op for imported in imports] == ["gemm", "conv_fwd"]


def test_padding_under_an_unknown_name_is_refused_even_if_constant(read):
    table = "n,c,k,h,w,r,s,pad_rear,kernel,us\n1,8,8,9,9,3,3,1,a,1\n"
    with pytest.raises(InputError, match="'pad_rear' may change"):
        read(table, dtype="fp16")
    (imported,) = read(table, dtype="fp16", columns={"pad_rear": "pad_end_h"})
    assert json.loads(*column(imported, "problem"))["pad_end"] == [1, 0]


def test_json_records_inherit_from_those_that_list_them(read):
    results = [{"kernel": "a", "time_us": 1.5}, {"kernel": "b", "time_us": 2.5}]
    (imported,) = read(json.dumps({"device": "MI300X", "cases": [{"problem": SOLVED, "results": results}]}))
    assert (column(imported, "time_us"), imported.revision.conditions.device.name) == ([1.5, 2.5], "MI300X")
    assert json.loads(column(imported, "problem")[1]) == SOLVED
    with pytest.raises(InputError, match="'warm' and 'cold' may both"):
        read(json.dumps({"warm": results, "cold": results}))


def test_a_find_db_swaps_the_tensors_of_a_gradient_back(read):
    dgrad, forward = read(SAVED_TABLES["bz2"](FIND_DB))
    fields = json.loads(column(dgrad, "problem")[0])
    assert [fields[name] for name in ("op", "c", "k", "groups", "input")] == [
        "conv_dgrad",
        16,
        32,
        2,
        [15, 12],
    ]
    assert (column(dgrad, "time_us"), knobs(dgrad)["Asm"]) == ([50.0, None], {"algorithm": "ImplicitGEMM"})
    fields = json.loads(column(forward, "problem")[0])
    assert (fields["dtype"], fields["input"], column(forward, "instance")) == ("int8", [5, 6, 7], ["Naive"])
    assert [entry.place for entry in dgrad.unread] == ["line 3"]


def test_json_records_and_parquet_read_like_csv(read, tmp_path):
    (expected,) = read(TABLE)
    records = [
        {"problem": json.loads(row["problem"]), "knobs": knobs(expected)[row["instance"]]}
        | {name: row[name] for name in ("instance", "samples", "time_us")}
        for row in expected.rows.to_pylist()
    ]
    flat = [record["problem"] | record["knobs"] | record for record in records]
    pq.write_table(
        pa.Table.from_pylist(flat).drop_columns(["problem", "knobs"]), tmp_path / "t", row_group_size=3
    )
    for (imported,) in (read("\n".join(map(json.dumps, records))), read_timings(tmp_path / "t")):
        assert (imported.revision.id, imported.rows.to_pylist()) == (
            expected.revision.id,
            expected.rows.to_pylist(),
        )


@pytest.mark.parametrize("way", SAVED_TABLES)
def test_tables_as_people_save_them(read, way):
    (clean,), (saved,) = read(TABLE), read(SAVED_TABLES[way](TABLE))
    assert (saved.rows.to_pylist(), saved.unread) == (clean.rows.to_pylist(), [])
    assert saved.revision.id == clean.revision.id


@given(data=st.data())
def test_damage_gives_a_message_and_never_a_crash_or_a_bad_time(tmp_path_factory, data):
    text = data.draw(st.sampled_from([TABLE, FIND_DB, "dtype,m,n,k,a_us,b_us\nfp16,1,2,3,4.5,6\n"]))
    start = data.draw(st.integers(0, len(text)))
    patch = data.draw(st.text('-0 \n,;"x.e9', max_size=4))
    path = tmp_path_factory.getbasetemp() / "damaged"
    path.write_text(text[:start] + patch + text[start + data.draw(st.integers(0, 12)) :])
    with contextlib.suppress(InputError):
        for imported in read_timings(path):
            for status, time in zip(column(imported, "status"), column(imported, "time_us"), strict=True):
                assert 0 < time < math.inf if status == "ok" else time is None


def test_the_same_rows_add_nothing_but_another_run_does(read, tmp_path):
    store, (header, *lines) = Store(tmp_path / "store"), TABLE.splitlines()
    tables = [TABLE, TABLE, "\n".join([header, *reversed(lines)]), TABLE.replace("4.5\n", "4.75\n")]
    assert [keep(store, join(read(table)))[0].added for table in tables] == [4, 0, 0, 4]
    assert len(store.read(*store.ids())) == 8


def test_an_interrupted_import_leaves_no_empty_revision(read, tmp_path, monkeypatch):
    def interrupt(*args, **options):
        raise KeyboardInterrupt

    store = Store(tmp_path / "store")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pq, "write_table", interrupt)
        keep(store, join(read(TABLE)))
    assert store.ids() == []
    assert keep(store, join(read(TABLE)))[0].added == 4


def test_shards_join_unless_their_knobs_disagree(read):
    shard = TABLE.replace("small,32", "tiny,16").replace(",50,", ",60,")
    ((revision, _),) = join(read(TABLE) + read(shard))
    assert revision.catalog.labels == ("large", "small", "tiny")
    assert len(join(read(TABLE) + read(shard.replace("128", "256")))) == 2


def test_the_command_prints_how_it_took_each_column(kernelrank, tmp_path):
    (tmp_path / "t.csv").write_text(TABLE)
    assert "samples" in kernelrank.error("import", "t.csv", "--column", "samples=bogus")
    assert "no file has such a column" in kernelrank.error("import", "t.csv", "--column", "nope=knob")
    assert "cannot read" in kernelrank.error("import", "t.csv", "missing.csv")
    assert not (tmp_path / "kernelrank-store").exists()
    printed = [
        line.split() for line in kernelrank("import", "t.csv", "--device", "MI355X").stdout.splitlines()
    ]
    assert ["knob", "tile_m"] in printed and ["ignore", "run", "(bookkeeping)"] in printed
    again = kernelrank.json("import", "t.csv", "--device", "MI355X")
    assert (again["problems"], again["rows"], again["added"]) == (2, 4, 0)
    assert again["revision"] == Store(tmp_path / "kernelrank-store").revision("latest").id


def test_attached_rules_make_the_catalog_checked_and_are_held_against_the_rows(kernelrank, tmp_path):
    (tmp_path / "t.csv").write_text(TABLE)
    (tmp_path / "r.toml").write_text('[[rules]]\nrequire = "m >= tile_m"\nreason = "m is below one tile"\n')
    assert "refuses 1 rows that have times" in kernelrank("import", "t.csv", "--rules", "r.toml").stderr
    catalog = Store(tmp_path / "kernelrank-store").revision("latest").catalog
    problem = parse_problem({"op": "gemm", "dtype": "fp16", "m": 64, "n": 1, "k": 1})
    assert catalog.checked and catalog.serves([problem]).tolist() == [[False, True]]
    (tmp_path / "r.toml").write_text('[[rules]]\nrequire = "m >= tile_n"\nreason = "x"\n')
    assert "did you mean tile_m" in kernelrank.error("import", "t.csv", "--rules", "r.toml")


def test_a_knob_that_one_cell_turns_into_text_is_named(kernelrank, tmp_path):
    rows = "op,dtype,m,n,k,instance,tile_m,time_us\ngemm,fp16,8,8,8,a,32,1.5\ngemm,fp16,8,8,8,b,{},2.5\n"
    (tmp_path / "t.csv").write_text(rows.format("64 px"))
    assert "'tile_m' is taken as text, because '64 px' is not" in kernelrank("import", "t.csv").stderr
    (tmp_path / "t.csv").write_text(rows.format("64"))
    assert "taken as text" not in kernelrank("import", "t.csv").stderr


def test_a_rules_file_may_state_the_grid(kernelrank, tmp_path):
    (tmp_path / "t.csv").write_text(TABLE)
    (tmp_path / "r.toml").write_text('rules = []\nblocks = "ceil_div(m, tile_m)"\n')
    kernelrank("import", "t.csv", "--rules", "r.toml")
    catalog = Store(tmp_path / "kernelrank-store").revision("latest").catalog
    assert [i.blocks for i in catalog.instances] == [{"ceil_div": ["$m", "$kernel.tile_m"]}] * 2
    (tmp_path / "r.toml").write_text('rules = []\nblocks = "rows"\n')
    assert "blocks: in the expression 'rows'" in kernelrank.error("import", "t.csv", "--rules", "r.toml")


def totals(imports):
    statuses = [status for imported in imports for status in column(imported, "status")]
    problems = sum(len(imported.rows["problem"].unique()) for imported in imports)
    return problems, len(statuses), len(statuses) - statuses.count("ok")


def test_our_h200_table():
    (imported,) = read_timings(
        Path(__file__).parents[2] / "benchmarks/data/triton_conv_dgrad_bf16_h200.parquet"
    )
    assert totals([imported]) == (729, 83_507, 0)
    assert imported.revision.conditions.device == DeviceInfo("NVIDIA H200", "sm_90", 132)
    assert len(imported.revision.catalog.knob_names) == 12 and imported.columns["samples"] == "samples"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("ck_conv_fwd_bf16_gfx950.parquet", (185, 3760, 0)),
        ("aiter_moe_gemm_fp4_gfx950.parquet", (64, 17_568, 416)),
        ("miopen_conv_gfx942.parquet", (9600, 37_792, 0)),
        ("hipblaslt_gemm_fp16_gfx90a.parquet", (23, 89_585, 0)),
        ("tensile_gemm_fp32_gfx908_resnext3d.parquet", (47, 458_080, 0)),
    ],
)
@pytest.mark.exhaustive
def test_public_tables(shared, name, expected):
    assert totals(read_timings(shared / "data/timings" / name)) == expected


@pytest.mark.parametrize(
    ("raw", "table", "problems"),
    [
        ("gfx942130.HIP.every20th.fdb.txt", "miopen_conv_gfx942.parquet", 480),
        ("tensile_gfx906_Cijk_Ailk_Bjlk_SB_benchmark.csv", "tensile_gemm_fp32_gfx906.parquet", 384),
    ],
)
def test_raw_files_agree_with_the_tables_made_from_them(shared, raw, table, problems):
    def times(path):
        rows = [row for imported in read_timings(path) for row in imported.rows.to_pylist()]
        return {(row["problem"], row["instance"]): row["time_us"] for row in rows}

    ours, theirs = times(shared / "data/timings/raw" / raw), times(shared / "data/timings" / table)
    assert len({problem for problem, _ in ours}) == problems
    assert list(ours.values()) == pytest.approx([theirs[pair] for pair in ours], rel=1e-4)
