"""The readers of known tools' files. Every input is made up, in the layout that the tool's source writes."""

import contextlib
import gzip

import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers.tool_files import FILES, event, trace
from kernelrank.api.columns import Columns, read_frame
from kernelrank.api.frames import to_sheet
from kernelrank.core.errors import InputError
from kernelrank.formats.shapes import read_shapes
from kernelrank.formats.timings.read import read_timings
from kernelrank.formats.timings.record import Options
from kernelrank.formats.tools.kernel_names import knobs_in_name, knobs_in_words
from kernelrank.ops.parse import parse_problem, problem_from_key


def gemm(m, n, k, dtype, trans, **more):
    return parse_problem({"op": "gemm", "dtype": dtype, "m": m, "n": n, "k": k, "trans": trans} | more)


def conv(direction, dtype="fp16", layout="NHWC", **changes):
    sizes = {"n": 4, "c": 16, "k": 32, "input": [14, 12], "filter": [3, 3], "pad": [1, 1]}
    return parse_problem({"op": f"conv_{direction}", "dtype": dtype, "layout": layout} | sizes | changes)


def scalars(op, **values):
    return parse_problem({"op": op} | values)


@pytest.fixture
def write(tmp_path):
    def write(content, name="file"):
        name, content = (content, FILES[content]) if content in FILES else (name, content)
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


@pytest.fixture
def shapes(write):
    return lambda content, name="file", **defaults: read_shapes([write(content, name)], **defaults)


@pytest.fixture
def timings(write):
    return lambda content, name="file", **options: read_timings(write(content, name), Options(**options))


def rows(imports):
    """The problem, the label, and the time of a row that is ok, else its status."""
    return [
        (
            problem_from_key(r["problem"]),
            r["instance"],
            round(r["time_us"], 6) if r["status"] == "ok" else r["status"],
        )
        for imported in imports
        for r in imported.rows.to_pylist()
    ]


def instance(imports, number=0):
    return imports[0].revision.catalog[rows(imports)[number][1]]


def test_a_trace_counts_each_kernels_call_once(shapes):
    expected = {
        gemm(48, 10, 32, "bf16", "TN", bias=True): 2,
        conv("fwd", stride=[2, 2]): 1,
        conv("wgrad", stride=[2, 2]): 1,
        gemm(8, 7, 16, "fp16", "NT", batch=3): 1,
        gemm(256, 64, 512, "fp8_fnuz", "TN", dtype_c="bf16", scaling="128x128/1x128"): 1,
    }
    read = shapes(gzip.compress(FILES["trace.json"].encode()))
    assert read.counts == expected
    assert [entry.place for entry in read.unread] == ["operator mylib::gemm_fused"]


def test_a_trace_without_shapes_says_how_to_record_them(shapes):
    with pytest.raises(InputError, match="record_shapes=True"):
        shapes(trace({"ph": "X", "name": "aten::mm", "ts": 1, "dur": 1, "args": {}}))
    with pytest.raises(InputError, match="cut short"):
        shapes(FILES["trace.json"][:-40])


def test_a_linear_layer_is_read_where_the_trace_has_nothing_inside_it(shapes):
    read = shapes(trace(event("linear", 0, 9, [[2, 5, 32], [48, 32], []], ["c10::Half", "c10::Half", ""])))
    assert read.counts == {gemm(48, 10, 32, "fp16", "TN"): 1}


@pytest.mark.exhaustive
def test_a_trace_that_pytorch_wrote(tmp_path):
    torch = pytest.importorskip("torch")
    x, w = torch.ones(4, 16, 14, 12, requires_grad=True), torch.ones(16, 8, 3, 3)
    with torch.profiler.profile(record_shapes=True) as profile:
        torch.conv_transpose2d(x, w, None, 2, 1, 1).sum().backward()
        with torch.autocast("cpu"):
            torch.mm(torch.ones(7, 32), torch.ones(24, 32).t())
    profile.export_chrome_trace(str(tmp_path / "t.json"))
    plain = {"dtype": "fp32", "layout": "NCHW", "c": 8, "k": 16, "input": [28, 24], "stride": [2, 2]}
    expected = [conv("dgrad", **plain), conv("fwd", **plain), gemm(24, 7, 32, "bf16", "TN")]
    assert read_shapes([tmp_path / "t.json"]).counts == dict.fromkeys(expected, 1)


TRACELENS = {gemm(48, 10, 32, "bf16", "TN"): 7, gemm(96, 4, 32, "bf16", "TN"): 2}


def test_tracelens_with_and_without_the_recorded_arguments(shapes):
    assert shapes("GEMM.csv").counts == TRACELENS
    assert shapes("ops_unique_args.csv").counts == {conv("dgrad", layout="NCHW"): 5}


def workbook(path, sheets):
    with pd.ExcelWriter(path) as writer:
        for name, frame in sheets.items():
            frame.to_excel(writer, sheet_name=name, index=frame.index.nlevels > 1)
    return path


def test_a_tracelens_report_counts_a_call_once_whatever_its_sheets_repeat(write, tmp_path):
    frame = pd.read_csv(write("GEMM.csv"))
    book = workbook(tmp_path / "r.xlsx", {"ops_summary": frame, "GEMM": frame, "ops_unique_args": frame})
    assert read_shapes([book]).counts == TRACELENS
    for name in ("ops_summary", "GEMM", "ops_unique_args"):
        write(FILES["GEMM.csv"], f"report/{name}.csv")
    assert read_shapes([tmp_path / "report"]).counts == TRACELENS


def test_a_workbook_with_notes_merged_cells_and_percentages(tmp_path):
    table = {
        "m": [8, 8],
        "n": [4, 4],
        "k": [2, 2],
        "kernel": ["a", "b"],
        "us": [1.5, 0.5],
        "err_pct": [0.01, 0.9],
    }
    sheets = {
        "notes": pd.DataFrame({"Run on": ["Monday"]}),
        "sweep": pd.DataFrame(table).set_index(["m", "kernel"]),
    }
    book = openpyxl.load_workbook(path := workbook(tmp_path / "b.xlsx", sheets))
    for cell in book["sweep"]["F"]:
        cell.number_format = "0.0%"
    book.save(path)
    imports, problem = read_timings(path, Options(dtype="fp16")), gemm(8, 4, 2, "fp16", "NN")
    assert rows(imports) == [(problem, "a", 1.5), (problem, "b", "wrong")]
    assert [entry.source for entry in imports[0].unread] == [f"{path}#notes"]
    assert read_shapes([f"{path}#sweep"], dtype="fp16").unread == []
    with pytest.raises(InputError, match="it has 'notes, sweep'"):
        read_shapes([f"{path}#other"])
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match="no readable"):
        read_shapes([path])


def test_tunableop(shapes, timings):
    scaled = gemm(64, 16, 128, "fp8_fnuz", "TN", dtype_b="bf8_fnuz", dtype_c="fp16", scaling="row", bias=True)
    problems = [
        gemm(96, 8, 32, "bf16", "TN", bias=True, ldb=40),
        gemm(4, 5, 6, "fp32", "NT", batch=3),
        scaled,
    ]
    assert list(shapes("tunableop.csv").counts) == problems
    (imported,) = timings("tunableop.csv")
    assert rows([imported]) == [
        (problems[0], "Gemm_Hipblaslt_77", "winner"),
        (problems[1], "Default", "winner"),
    ]
    assert imported.rows["time_us"].to_pylist() == [12.5, None]
    assert (
        imported.revision.conditions.device.arch,
        imported.revision.catalog.ids["Validator,PT_VERSION"],
    ) == ("gfx942", "2.9.0")


@pytest.mark.parametrize(
    ("name", "table", "expected"),
    [
        ("a8w8_blockscale_untuned_gemm.csv", "M,N,K\n1,2,3", ("fp8", "bf16", "1x128/128x128")),
        ("x_a4w4_blockscale_untuned_gemm.csv", "M,N,K\n1, 2, 3", ("fp4", "bf16", "1x32")),
        ("list.csv", "M,N,K,q_dtype_w\n1,2,3,torch.int8", ("int8", "bf16", "row")),
        (
            "list.csv",
            "M,N,K,dtype,outdtype,scaleAB\n1,2,3,torch.float8_e4m3fn,torch.half,True",
            ("fp8", "fp16", "tensor"),
        ),
    ],
)
def test_aiters_untuned_gemms_keep_their_quantisation(shapes, name, table, expected):
    dtype, output, scaling = expected
    assert list(shapes(table, name).counts) == [gemm(1, 2, 3, dtype, "TN", dtype_c=output, scaling=scaling)]


def test_aiters_gemm_profile(timings, write):
    problem = gemm(16, 512, 256, "fp8_fnuz", "TN", dtype_c="bf16", scaling="1x128/128x128")
    imports = timings("profile.csv")
    found = [(p, label.partition(",")[2], time) for p, label, time in rows(imports)]
    assert found == [
        (problem, f"splitK={split}", time) for split, time in enumerate([9.5, "wrong", "failed"])
    ]
    assert instance(imports, 1).knobs.items() >= {("tile_n", 64), ("pipeline_version", 1), ("splitK", 1)}
    assert instance(imports).ids["kernelId"] == "8"
    frame = read_frame(to_sheet(pd.read_csv(write("profile.csv")), "frame"), Columns(), Options())
    assert frame.catalog.labels == imports[0].revision.catalog.labels


def test_a_table_that_only_shares_some_of_aiters_headings_is_a_plain_one(timings):
    imports = timings("M,N,K,transA,q_dtype_w,kernel,time_ms\n1,2,3,N,torch.int8,a,1\n", dtype="fp8")
    assert rows(imports) == [(gemm(1, 2, 3, "int8", "NN"), "a", 1000)]


def test_a_new_column_among_aiters_moe_keys_is_part_of_the_problem(shapes):
    table = "token,model_dim,inter_dim,expert,topk,q_type,ep_size\n1,2,3,4,5,No,1\n1,2,3,4,5,No,8\n"
    assert [problem.fields["ep_size"] for problem in shapes(table).counts] == [1, 8]


def test_a_catalog_of_ones_own_takes_aiters_sizes_as_named_scalars(shapes):
    read = shapes("M,N,K\n1,2,3\n", "a8w8_untuned_gemm.csv", op="mine", own=True)
    assert list(read.counts) == [scalars("mine", M=1, N=2, K=3)]


def test_aiters_tuned_moe_has_a_winner_for_each_stage(timings):
    found = [
        (p.fields["stage"], p.fields["token"], label, status) for p, label, status in rows(timings("moe.csv"))
    ]
    assert found == [
        ("stage1", 4, "up,block_m=32,ksplit=0", "winner"),
        ("stage2", 4, "down,block_m=32,ksplit=0", "winner"),
        ("asm_1stage", 8, "fused,block_m=16,ksplit=0", "winner"),
    ]


def test_ckprofiler_blames_the_instance_that_each_operation_checks(timings):
    plain, split = gemm(64, 32, 16, "fp16", "TT", lda=24), gemm(64, 32, 16, "fp8", "TN", dtype_c="bf16")
    grouped = conv("dgrad", "bf16", groups=2, stride=[2, 1], pad_end=[0, 1])
    imports = timings("ckprofiler.log")
    assert [(problem, time) for problem, _, time in rows(imports)] == [
        (plain, "wrong"), (plain, 30), (split, 40), (split, "wrong"), (grouped, 60),
    ]  # fmt: skip
    assert rows(imports)[1][1] == rows(imports)[0][1] + " #2"
    assert instance(imports, 3).knobs.items() >= {("tile_k", 64), ("split_k", 2), ("pipeline_version", 3)}


def test_ckprofiler_without_its_command(timings):
    log = (
        "a_m_k: dim 2, lengths {64, 16}, strides {16, 1}\nb_k_n: dim 2, lengths {16, 32}, strides {1, 16}\n"
        "Perf: 0.5 ms, 1 TFlops, 2 GB/s, A\nBest Perf for datatype = bf16 ALayout = RowMajor : 0.5 ms, 1 TFlops\n"
    )
    assert rows(timings(log * 2)) == [(gemm(64, 32, 16, "bf16", "TN"), "A", 500)] * 2
    with pytest.raises(InputError, match="put each ckProfiler command above"):
        timings("Perf: 0.5 ms, 1 TFlops, 2 GB/s, A\n")


def test_ckprofilers_closing_line_states_the_problem_and_alone_the_winner(timings):
    best = (
        "Best Perf for datatype = bf16 ALayout =  RowMajor BLayout =  ColumnMajor M = 64 N = 32 K = 16 "
        "StrideA = 16 StrideB = 16 StrideC = 32 : 0.5 ms, 1 TFlops, 2 GB/s, A\n"
    )
    problem, perf = gemm(64, 32, 16, "bf16", "TN"), "Perf: 0.5 ms, 1 TFlops, 2 GB/s, A\n"
    assert rows(timings(perf + best)) == [(problem, "A", 500)]
    assert rows(timings("ckProfiler gemm 2 1 0 1 0 1 \\\n 8 8 8 -1 -1 -1\n" + perf + best)) == [
        (problem, "A", 500)
    ]
    assert timings(best)[0].rows["status"].to_pylist() == ["winner"]


@pytest.mark.parametrize("checks", [1, 2])
def test_ckprofiler_does_not_blame_the_next_instance_for_a_second_check(timings, checks):
    error = "Error: Incorrect results! out[3] != ref[3]: 1 != 2\n" * 2 + "max err: 1\n"
    first, second = (f"Perf: 0.5 ms, 1 TFlops, 2 GB/s, {name}, KBatch 1\n" for name in "AB")
    log = (
        "ckProfiler gemm_splitk 1 1 1 1 0 1 64 32 16 -1 -1 -1 1\n"
        + error
        + first
        + error * (checks - 1)
        + second
    )
    assert [time for _, _, time in rows(timings(log))] == ["wrong", 500]


def test_cutlass(timings):
    problem, name = (
        gemm(64, 32, 16, "fp8", "TN", dtype_c="fp16"),
        "cutlass_tensorop_h1688gemm_128x64_32x2_tn_align8",
    )
    imports = timings("cutlass.log")
    assert rows(imports) == [
        (problem, name, 21),
        (problem, f"{name},split_k_slices=2", "wrong"),
        (problem, "cuBLAS", "skipped"),
        (conv("dgrad"), "cutlass_dgrad", 500),
    ]
    assert instance(imports).knobs.items() >= {("tile_m", 128), ("tile_k", 32), ("stages", 2), ("align", 8)}
    assert rows(timings(FILES["cutlass.log"].partition("CSV Results")[0])) == [(problem, name, 21)]


def test_tritons_cache(write, tmp_path):
    for size in (64, 128):
        write(FILES["add.autotune.json"].replace("4096", str(size)), f"HASH{size}/add.autotune.json")
    write("{}", "HASH64/add.json")
    imports = read_timings(tmp_path, Options(columns={"key0": "rows"}))
    problem = scalars("add", rows=128, key1=True, dtype="fp16", dtype1="fp32")
    assert rows(imports)[:2] == [
        (problem, "BLOCK=64,num_warps=4", 25),
        (problem, "BLOCK=512,num_warps=8", "failed"),
    ]
    assert len(rows(imports)) == 4 == 2 * len(read_shapes([tmp_path]).counts)


def test_kernel_tuners_cache_even_while_it_is_open(timings):
    imports, problem = timings("cache.json"), scalars("blur", size_0=640, size_1=480)
    labels = [f"block={block},tile_0=2,tile_1=4" for block in (32, 64, 2048)]
    assert rows(imports) == [*zip([problem] * 3, labels, (250, "failed", "skipped"), strict=True)]
    assert imports[0].revision.conditions.device.name == "AMD Instinct MI300X"


def test_t4(timings):
    problem = scalars("custom", file="t4")
    assert rows(timings("t4.json")) == [
        (problem, f"unroll={i}", time) for i, time in enumerate([1500, 3, "wrong"])
    ]


def test_t4_may_list_a_time_for_each_run(timings):
    result = '{"configuration": {"a": 1}, "invalidity": "correct", "measurements": [{"name": "time", "value": [1, 2]}]}'
    assert rows(timings(f'{{"results": [{result}]}}'))[0][2] == 1500


def test_autoheuristic(timings):
    imports, problem = timings("mixed_mm.txt"), gemm(8, 64, 32, "fp16", "TN", dtype_b="int8")
    assert [(p, time) for p, _, time in rows(imports)] == [(problem, 31), (problem, "failed")]
    assert instance(imports, 1).knobs == {"type": "triton", "BLOCK_M": 16, "numwarps": 4}


def test_inductors_log(timings):
    problem = gemm(8, 64, 32, "bf16", "TN", bias=True)
    imports = timings("inductor.log")
    assert rows(imports) == [(problem, "BLOCK_M=16,num_warps=4", 10), (problem, "bias_addmm", 20)]
    assert "'convolution' is not a plain GEMM" in imports[0].unread[0].reason


def test_inductors_processes_may_alternate_and_their_strides_be_symbols(timings):
    lines = [
        "AUTOTUNE mm({}x32, 32x64)",
        "strides: [s0, 1], [1, 32]",
        "dtypes: torch.float16, torch.float16",
        "  triton_mm_persistent_tma_3 0.0100 ms 100.0% BLOCK_M=16",
        "  triton_mm_4 0.0200 ms 50.0% BLOCK_M=16",
    ]
    log = "".join(f"10:00:01 (Worker pid={m}) {line.format(m)}\n" for line in lines for m in (8, 16))
    assert rows(timings(log)) == [
        (gemm(m, 64, 32, "fp16", "TN"), label, time)
        for m in (8, 16)
        for label, time in (("triton_mm_persistent_tma,BLOCK_M=16", 10), ("BLOCK_M=16", 20))
    ]


def test_rockes_numbered_lines_are_read_and_not_only_its_ranking(timings):
    imports = timings(
        "Sweeping 2 combinations for gfx950 fp16 N64H56W56C64_K64Y3X3 ...\n"
        "[   1] tile=64x64x32 mem/default   vec=8/8/4  148.0 TFLOPS  0.100 ms\n"
        "[   2] tile=32x64x32 mem/default   vec=8/8/4   74.0 TFLOPS  0.200 ms\n"
        "   1    148.0     0.100    500.0  tile=64x64x32 vec=8/8/4 mem/default\n"
    )
    assert [time for _, _, time in rows(imports)] == [100, 200]
    assert instance(imports).knobs["vector_c"] == 4


def test_rockes_csv_of_another_release_has_other_knobs_and_may_lack_the_stride(timings):
    table = "shape,dtype,direction,group_merge,rocke_ms,rocke_tflops\nN64H56W56C64_K64Y3X3,fp16,fwd,4,0.1,147.98\n"
    assert rows(timings(table)) == [(conv("fwd", n=64, c=64, k=64, input=[56, 56]), "group_merge=4", 100)]


def test_rockes_log_takes_the_stride_from_its_command(timings):
    imports, problem = timings("rocke.log"), conv("dgrad", "bf16", stride=[2, 2])
    assert [(p, time) for p, _, time in rows(imports)] == [(problem, 20), (problem, "wrong")]
    assert instance(imports).knobs.items() >= {("tile_m", 64), ("warp_n", 2), ("vector_c", 4), ("sk", 2)}
    driver = "--miopen-cmd 'MIOpenDriver convbfp16 -n 4 -c 16 -H 14 -W 12 -k 32 -p 1 -q 1 -u 2 -v 2 -F 2'"
    assert rows(timings(FILES["rocke.log"].replace("--sH 2 --sW 2", driver))) == rows(imports)


def test_rockes_log_alone_is_read_only_if_its_flops_show_a_stride_of_one(timings):
    log = "# Case 1/1: N64H56W56C64_K64Y3X3 fp16 fwd\n  [1/1]  {} TFLOPS  0.100 ms  a\n"
    ((problem, _, _),) = rows(timings(log.format(148.0)))
    assert problem == conv("fwd", n=64, c=64, k=64, input=[56, 56])
    with pytest.raises(InputError, match="does not print the stride"):
        timings(log.format(37.0))


def test_rockes_runs_keep_their_own_commands_and_may_print_only_a_ranking(timings):
    run = (
        "python benchmark_implicit_gemm_conv.py --miopen-cmd 'convfp16 -n 4 -c 16 -H 14 -W 12 -k 32 -p 1 -q 1 -u {}'\n"
        "Sweeping 9 combinations for gfx950 fp16 N4H14W12C16_K32Y3X3 ...\nrank   TFLOPS   ms   GBps  config\n"
        "   1      0.1     0.050     1.5  tile=64x32x16 warp=1x2 mem/default\n"
    )
    imports = timings(run.format(1) + run.format(2))
    assert [(p, time) for p, _, time in rows(imports)] == [(conv("fwd", stride=[u, 1]), 50) for u in (1, 2)]
    assert instance(imports).knobs.items() >= {("tile_k", 16), ("warp_n", 2)}


def test_rockes_csv(timings):
    problem = conv("wgrad", groups=2, stride=[2, 2])
    assert rows(timings("rocke.csv")) == [
        (problem, "split_k=4,tile_m=64", 125),
        (problem, "split_k=1,tile_m=32", "wrong"),
    ]


def test_hipblaslts_tuning_file(timings):
    assert rows(timings(FILES["hipblaslt.txt"].replace("solution", "soulution"))) == rows(
        timings("hipblaslt.txt")
    )
    imports = timings("hipblaslt.txt")
    options = {
        "dtype_b": "bf8",
        "dtype_c": "bf16",
        "scaling": "tensor/row",
        "bias": True,
        "activation": "relu",
    }
    assert rows(imports) == [(gemm(m, 5, 6, "fp8", "TN", **options), "901", "winner") for m in (4, 8)]
    assert (instance(imports).ids, imports[0].revision.catalog.ids["Git Version"]) == (
        {"solution_index": "901"},
        "1a2b",
    )
    assert imports[0].revision.conditions.device.cu_count == 256


DRIVER = (
    "-n 4 -c 16 -H 14 -W 12 -k 32 -y 3 -x 3 -p 1 -q 1 --in_layout NHWC --fil_layout NHWC --out_layout NHWC"
)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            f"fusilli_benchmark_driver --iter 9 --dump conv --mode 2 --bf16 {DRIVER} --bias",
            conv("dgrad", "bf16"),
        ),
        (f"-i 3 conv -F 4 {DRIVER}", conv("wgrad", "fp32")),
        (
            "--device 0 matmul -M 4 -N 5 -K 6 --transB --a_type bf16 --b_type bf16 --out_type f32 -B 2",
            gemm(4, 5, 6, "bf16", "TN", dtype_c="fp32", batch=2),
        ),
        (
            """aten::mm "[[4, 6], [6, 5]]" "['float', 'float']" "[[6, 1], [1, 6]]" "['', '']" """,
            gemm(5, 4, 6, "fp32", "TN"),
        ),
        (f"MIOpenDriver convfp16 {DRIVER}\n  -F 2\n-t 1", conv("dgrad")),
        (f"MIOpenDriver convfp16 {DRIVER} -F\n2 -t 1", conv("dgrad")),
        (f"MIOpenDriver convfp16 {DRIVER} -F\n2", conv("dgrad")),
        (
            "hipblaslt-bench -m 4 -n 5 -k 6 --a_type f8_r\n--transA T --c_type f32_r --d_type f16_r",
            gemm(4, 5, 6, "fp8", "TN", dtype_c="fp16"),
        ),
    ],
)
def test_irees_dialect_and_wrapped_commands(shapes, text, expected):
    read = shapes(text)
    assert (read.counts, read.unread) == ({expected: 1}, [])


def test_a_command_that_was_cut_inside_a_number_is_not_read(shapes):
    with pytest.raises(InputError, match="'6' follows no flag"):
        shapes("MIOpenDriver convfp16 -n 4 -H 14 -W 12 -k 32 -c 1\n6 -F 2")


@pytest.mark.parametrize(
    ("name", "knobs"),
    [
        (
            "DeviceGemmXdl<256, 128, 64, 4, 8, 32> LoopScheduler: Interwave",
            {"tile_n": 64, "tile_k": 32, "loop_scheduler": "Interwave"},
        ),
        (
            "DeviceGroupedConvFwd_Xdl<64, 32, 16, 8, Filter1x1Pad0, 4>",
            {"block_size": 64, "specialization": "Filter1x1Pad0"},
        ),
        (
            "cutlass3x_sm90_tensorop_s64x128x16gemm_f16_f16_f32_f16_f16_128x256x64_2x1x1_4_tnn_align8_pingpong",
            {"tile_n": 256, "tile_k": 64, "cluster_m": 2, "stages": 4, "schedule": "pingpong"},
        ),
        (
            "moe_ck2stages_gemm1_256x32x64x128_1x4_TypeCast_v3_Quant2_F8",
            {"tile_m": 32, "waves_n": 4, "pipeline_version": 3, "quant": 2},
        ),
        ("flydsl_moe2_afp4_wfp4_bf16_t32x128x256_atomic_w3", {"tile_k": 256, "atomic": 1, "w": 3}),
        ("_ZN5aiter30fmoe_bf16_g1u1_2tg_48x64_pf3E", {"tile_m": 48, "tg": 2, "pf": 3}),
    ],
)
def test_knobs_in_names(name, knobs):
    assert knobs_in_name(name).items() >= knobs.items()


@given(
    st.sampled_from(["", "Device", "DeviceA<", "cutlass_", "flydsl_", "a8w8_"]),
    st.text("x_-=1284, <>:tv", max_size=30),
)
def test_any_name_gives_scalars(start, rest):
    for knobs in (knobs_in_name(start + rest), knobs_in_words(start + rest)):
        assert all(name and isinstance(value, int | float | str) for name, value in knobs.items())


@settings(max_examples=80)
@given(data=st.data())
def test_damage_gives_a_message_and_never_a_crash(tmp_path_factory, data):
    name = data.draw(st.sampled_from(sorted(FILES)))
    start, text = data.draw(st.integers(0, len(FILES[name]))), FILES[name]
    patch = data.draw(st.text('-0 \n,:"[]x.9', max_size=2))
    (path := tmp_path_factory.getbasetemp() / name).write_text(
        text[:start] + patch + text[start + data.draw(st.integers(0, 4)) :]
    )
    with contextlib.suppress(InputError):
        assert min(read_shapes([path]).counts.values()) >= 1
        for _, _, outcome in rows(read_timings(path)):
            assert isinstance(outcome, str) or outcome >= 0
