import contextlib
import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers.formats import SAVED, SAVED_TABLES, convolutions
from kernelrank.core.errors import InputError
from kernelrank.formats.convolutions import flatten
from kernelrank.formats.shapes import read_shapes
from kernelrank.formats.tools.miopen import to_command
from kernelrank.hipdnn.graphs.graph import problem_to_graph
from kernelrank.ops.parse import parse_problem

FLAGS = "-n 8 -c 16 -H 14 -W 12 -k 32 -y 3 -x 1"
CONV = {"n": 8, "c": 16, "k": 32, "input": [14, 12], "filter": [3, 1]}
CASE = {"N": 8, "Cin": 16, "Cout": 32, "H": 14, "W": 12, "Kh": 3, "Kw": 1}


def conv(op="conv_dgrad", dtype="fp16", layout="NCHW", **changes):
    return parse_problem({"op": op, "dtype": dtype, "layout": layout} | CONV | changes)


def gemm(m, n, k, dtype="fp16", **more):
    return parse_problem({"op": "gemm", "dtype": dtype, "m": m, "n": n, "k": k} | more)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("shapes") / "list"

    def read(content, **defaults):
        content = content if isinstance(content, str | bytes) else json.dumps(content, indent=1)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_shapes([path], **defaults)

    return read


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (f"./bin/MIOpenDriver convfp16 {FLAGS} -F 2 -t 1", [conv()]),
        (
            f"MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver convfp16 {FLAGS} -m conv -F 2",
            [conv()],
        ),
        (f"X=1 $DRIVER convfp16 {FLAGS} \\\n  --forw=2 2>&1 | tee -a log # it's slow", [conv()]),
        (f'  "MIOpenDriver convfp16 {FLAGS} -F 2",', [conv()]),
        (f"convfp16 {FLAGS} -F 6", [conv(), conv("conv_wgrad")]),
        (f"conv {FLAGS}", [conv(op, "fp32") for op in ("conv_fwd", "conv_dgrad", "conv_wgrad")]),
        (f"convbfp16 {FLAGS} -F 2 -I NHWC -f NHWC -O NHWC", [conv(dtype="bf16", layout="NHWC")]),
        (f"convfp16 -F 2 -f GN01C -I N01GC -O N01GC {FLAGS} -g 2", [conv(layout="NHWC", groups=2)]),
        (f"convfp16 -F 2 {FLAGS} --padding_h_l 1 --padding_h_r 2", [conv(pad=[1, 0], pad_end=[2, 0])]),
        (f"convfp16 -F 2 {FLAGS} --in_d 1 --conv_stride_d 0 --dilation_d 0", [conv()]),
        (
            f"convfp16 -F 2 {FLAGS} -_ 3 -! 9 -@ 2 -# 3 -$ 1 '-^' 2",
            [conv(input=[9, 14, 12], filter=[2, 3, 1], stride=[3, 1, 1], pad=[1, 0, 0], dilation=[2, 1, 1])],
        ),
        (f"convfp16 -F 2 {FLAGS} -z same -p 7", [conv(pad=[1, 0])]),
        (f"convfp16 -F 2 {FLAGS} -z valid -p 7", [conv()]),
        (
            f"convfp16 -F 1 {FLAGS} -m trans -u 2 -v 2 -p 1 -Y 1",
            [conv(c=32, k=16, input=[28, 23], stride=[2, 2], pad=[1, 0])],
        ),
        ("gemmfp16 --a_w 32 --a_h 64 --b_w 128 --transB 1", [gemm(64, 128, 32, trans="TN")]),
        ("gemmfp16 -k 32 -m 64 -n 128 -v 1 -C 1", [gemm(64, 128, 32, trans="NT")]),
        (
            "-t f16 -out_datatype f16 -transA true -transB false -g 2 -m 1 -n 2 -k 3",
            [gemm(1, 2, 3, trans="NT", batch=2)],
        ),
        (
            "hipblaslt-bench --api_method c -m 4 -n 5 -k 6 --lda 6 --ldb 8  --alpha -1.0 --transA T --bias_vector "
            "--batch_count 3 --a_type bf16_r ",
            [gemm(4, 5, 6, "bf16", trans="TN", ldb=8, batch=3, bias=True)],
        ),
        (
            "./rocblas-bench -f gemm -r h --transposeB T -m 4 -n 5 -k 6 --batch_count 9 >> o",
            [gemm(4, 5, 6, trans="NT")],
        ),
        (f"#12 4.1 step #3 MIOpenDriver convfp16 {FLAGS} -F 2 -supportsSplitK true", [conv()]),
        ("-t f16 -transO false -g 64 -m 1 -k 3 -n 2", [gemm(1, 2, 3, batch=64, trans="TT")]),
        (
            "rocmlir-gen --operation conv_bwd_data -t f16 --arch gfx950 -batchsize=8 -in_channels=16 --in_h 14 "
            "--in_w 12 --out_channels 32 --fil_h 3 --fil_w 1 --in_layout nhwgc --padding_h_r 2 -pv | rocmlir-driver",
            [conv(layout="NHWC", pad_end=[2, 0])],
        ),
        ("hipblas-bench -f gemm_ex -m 4 -n 5 -k 6 --a_type R_16F", [gemm(4, 5, 6)]),
        ("rocblas-bench -f gemm_strided_batched -m 4 -n 5 -k 6 --batch 9", [gemm(4, 5, 6, "fp32", batch=9)]),
    ],
)
def test_commands(read, line, expected):
    shapes = read(line)
    assert (list(shapes.counts), shapes.unread) == (expected, [])


def test_bare_flags_take_what_they_lack_from_the_defaults(read):
    assert list(read(FLAGS, op="conv_dgrad", dtype="fp16").counts) == [conv()]
    with pytest.raises(InputError, match=r"line 1.*--dtype"):
        read(FLAGS)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("MIOpenDriver conv", "cut short"),
        ("MIOpenDriver conv -n 8 -c 16 -H", "-H has no value"),
        (" 64 -c 16 -H 14 -W 12 -k 32", "cut short"),
        ("MIOpenDriver bnorm -n 8 -c 16", "not a convolution"),
        ("layernorm --input 10x32 -t 1", "not a convolution"),
        (f"conv {FLAGS} --pad_left 1", "unknown flag '--pad_left'"),
        (f"conv {FLAGS} -g 3", "must divide"),
        (f"conv {FLAGS} -u $S", "stride_h must be a whole number"),
        (f"conv {FLAGS} -F 9", "-F must be"),
        (f"conv {FLAGS} -I NHWC -O NCHW", "different layouts"),
        (f"conv {FLAGS} -Z 1 -L 4", "cannot describe"),
        (f"conv {FLAGS} -m trans -Y 1", "output padding"),
        (f"# conv {FLAGS}", "commented out"),
        ("rocblas-bench -f trsm -m 4 -n 4", "not a GEMM"),
        ("hipblaslt-bench -m 4 -m 8 -n 4 -k 4 --grouped_gemm", "grouped GEMM"),
        ("-t f16 -transA false -transO true -m 4 -n 4 -k 4", "transposed output"),
        ("rocmlir-gen --operation attention -t f16", "not a convolution"),
        ("epoch 3: loss 0.5", "no command"),
    ],
)
def test_a_line_that_is_not_read_is_reported_with_its_number(read, line, reason):
    shapes = read(f"#!/bin/sh\nconvfp16 {FLAGS} -F 2\n\n{line}\n")
    ((place, why),) = [(entry.place, entry.reason) for entry in shapes.unread]
    assert (shapes.counts, place) == ({conv(): 1}, "line 4")
    assert reason in why


def test_repeats_become_counts(read):
    line = f"MIOpenDriver convfp16 {FLAGS} -F 2"
    assert read(f"{line}\n{line}; {line}\n     40 ./bin/{line}\n{line}  # count=500").counts == {conv(): 543}


def test_a_log_that_was_counted_with_uniq_keeps_its_counts(read):
    line = f"    120 MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver convfp16 {FLAGS} -F 2"
    assert read(line).counts == {conv(): 120}


def test_the_drivers_own_defaults_are_announced(read):
    shapes = read("MIOpenDriver convfp16 -n 8 -c 16 -H 14 -W 12 -k 32 -x 1 -F 2")
    assert list(shapes.counts) == [conv()]
    assert "gives no y" in shapes.notes[0]


@given(problem=convolutions(symmetric=True, ranks=(2, 3)))
def test_a_written_command_reads_back(read, problem):
    assert read(to_command(problem)).counts == {problem: 1}


def test_asymmetric_padding_is_never_written_as_symmetric():
    with pytest.raises(InputError, match="two sides"):
        to_command(conv(pad=[1, 0], pad_end=[0, 0]))


@given(problems=st.lists(convolutions(), min_size=1, max_size=3, unique=True))
def test_json_lines_and_flat_csv_read_back(read, tmp_path_factory, problems):
    assert list(read("\n".join(json.dumps(problem.to_json()) for problem in problems)).counts) == problems
    rows = [flatten(problem) for problem in problems]
    with (path := tmp_path_factory.getbasetemp() / "flat.csv").open("w") as file:
        writer = csv.DictWriter(file, list(max(rows, key=len)))
        writer.writeheader()
        writer.writerows(rows)
    assert list(read_shapes([path]).counts) == problems


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"stride": 2, "pad": "1x0"}, [conv(stride=[2, 2], pad=[1, 0])]),
        ({"pads_before": [2, 0], "pads_after": [0, 1]}, [conv(pad=[2, 0], pad_end=[0, 1])]),
        ({"pad_top": 1, "pad_bottom": 2}, [conv(pad=[1, 0], pad_end=[2, 0])]),
        ({"padding": "SAME", "strides": [2, 2]}, [conv(stride=[2, 2], pad=[0, 0], pad_end=[1, 0])]),
        ({"stage": "backward", "grads": ["dInput", "dWeight"]}, [conv(), conv("conv_wgrad")]),
        ({"op": "conv2d", "direction": "WrW", "output_spatial": [12, 12]}, [conv("conv_wgrad")]),
        ({"op": "ConvTranspose2d", "direction": "fwd"}, [conv(c=32, k=16, input=[16, 12])]),
        ({"mode": "trans", "phase": "fwd", "type": "bf16"}, [conv(dtype="bf16", c=32, k=16, input=[16, 12])]),
        ({"stage": 3, "weight": 0.5}, [conv()]),
        ({"dtype": "torch.bfloat16", "layout": "channels_last"}, [conv(dtype="bf16", layout="NHWC")]),
    ],
)
def test_json_cases(read, changes, expected):
    assert list(read([CASE | changes], op="conv_dgrad", dtype="fp16", layout="NCHW").counts) == expected


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"pads": [1, 1, 0, 0]}, "two sides"),
        ({"pad_rear": 1}, "'pad_rear' may change"),
        ({"strdie": 2}, "'strdie' may change"),
        ({"causal": 1, "pad": 1}, "how each side is padded"),
        ({"output_spatial": [13, 12]}, "asymmetric"),
        ({"batch": 9}, "differ"),
        ({"count": 0}, "count must be"),
        ({"N": 10**40}, "whole number from 1"),
        ({"op": "dcnv3", "grads": ["dMask"]}, "not a convolution"),
    ],
)
def test_ambiguous_json_cases_are_reported_by_line(read, changes, reason):
    shapes = read(f"[\n{json.dumps(CASE)},\n{json.dumps(CASE | changes)}\n]", dtype="fp16")
    (entry,) = shapes.unread
    assert (len(shapes.counts), entry.place) == (1, "line 3")
    assert reason in entry.reason


def test_whole_tensor_shapes_in_either_order(read):
    cases = [
        {"input_shape": [8, 16, 14, 12], "weight_shape": [32, 8, 3, 1], "groups": 2},
        {"input_shape": [8, 14, 12, 16], "weight_shape": [32, 3, 1, 8], "groups": 2},
        {"input_shape": [8, 3, 14, 3], "weight_shape": [32, 3, 3, 3]},
    ]
    shapes = read(cases, op="conv_dgrad", dtype="fp16", layout="NCHW")
    assert shapes.counts == {conv(groups=2): 2}
    assert "channels first or last" in shapes.unread[0].reason


def test_beside_a_count_a_frequency_belongs_to_the_problem(read):
    assert read({"op": "fft", "freq": 50, "count": 3}).counts == {parse_problem({"op": "fft", "freq": 50}): 3}


def test_a_case_is_not_mistaken_for_its_own_metadata(read):
    with pytest.raises(InputError, match="'meta' is not"):
        read({"op": "attention", "seq": 128, "meta": {"version": 2}})


def test_nested_suites_hand_their_fields_down(read):
    suite = {
        "dtype": "fp16",
        "defaults": {"layout": "NCHW"},
        "models": [
            {"name": "a", "direction": "dgrad", "count": 2, "layers": [CASE, CASE | {"precision": "bf16"}]},
            {"name": "b", "wgrad": {"conv1": CASE | {"calls": 7}}},
            {"name": "c", "gemm": [{"M": 1, "N": 2, "K": 3}, [4, 5, 6]]},
        ],
    }
    expected = {conv(): 1, conv(dtype="bf16"): 1, conv("conv_wgrad"): 7, gemm(1, 2, 3): 1, gemm(4, 5, 6): 1}
    assert (read(suite).counts, read(suite).unread) == (expected, [])


def test_requests_graphs_and_other_operations_in_json_lines(read):
    attention = {"op": "attention", "seq": 128, "causal": True}
    lines = [
        {"problem": conv().to_json(), "candidates": ["a", "b"], "count": 5},
        {"graph": problem_to_graph(conv())},
        problem_to_graph(conv()),
        attention,
    ]
    shapes = read("\n".join(map(json.dumps, lines)) + '\n{"op": "gemm", "m"')
    assert shapes.counts == {conv(): 7, parse_problem(attention): 1}
    assert [entry.place for entry in shapes.unread] == ["line 5"]
    assert read(json.dumps(attention, indent=2) + "\n" + json.dumps(attention, indent=2)).counts == {
        parse_problem(attention): 2
    }


YAML = """---
include: common.yaml
Definitions:
  - &sizes
    - { M: 1, N: 2, K: 3 }
    - { M: 4, N: 5, K: 6 }
Tests:
- name: listed
  function:
    matmul: *hpa_half_precision
  matrix_size: *sizes
  transA: [N, T]
- {rocblas_function: rocblas_sgemm, M: 8..16..8, N: 2, K: 3, transB: T, call_count: 9}
- {function: matmul, a_type: f16_r, matrix_size: *elsewhere}
"""


def test_bench_yaml_multiplies_lists_and_survives_foreign_anchors(read):
    shapes = read(YAML)
    listed = {gemm(*size, trans=trans): 1 for size in ((1, 2, 3), (4, 5, 6)) for trans in ("NN", "TN")}
    assert shapes.counts == listed | {gemm(m, 2, 3, "fp32", trans="NT"): 9 for m in (8, 16)}
    assert [(entry.place, "*elsewhere" in entry.reason) for entry in shapes.unread] == [("line 14", True)]
    assert "hpa_half_precision" in shapes.notes[0]


def test_a_yaml_suite_keeps_its_numbers(read):
    shapes = read("default:\n  cases:\n  - op: attention\n    seq: 128\n    causal: true\n    heads: '7'\n")
    assert list(shapes.counts) == [parse_problem({"op": "attention", "seq": 128, "causal": True, "heads": 7})]


def test_a_profile_among_other_output(read):
    entry = "- { function: matmul, M: 1, N: 2, K: 3, a_type: f16_r, call_count: 4 }\n"
    assert read(f"step 1: [ok\n{entry}done: yes: really\n{entry}").counts == {gemm(1, 2, 3): 8}
    assert read(f"[rank0]: {entry}[rank1]: {entry}done 3, 4\n").counts == {gemm(1, 2, 3): 8}


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("batch,in_channels,out_channels,H,W,R,S\n8,16,32,14,12,3,1\n", {conv(): 1}),
        (
            "n,c,H,W,k,y,x,p,q,u,v,l,j\n8,16,14,12,32,3,1,1,0,2,1,1,2\n",
            {conv(pad=[1, 0], stride=[2, 1], dilation=[1, 2]): 1},
        ),
        ('layer,N,C,K,input,kernel_size,count\nstem,8,16,32,14x12,"(3, 1)",3\n' * 2, {conv(): 6}),
        (
            "N,C,K,Hi,Wi,Y,X,Sy,Sx,Dy,Dx,LeftPy,RightPadH,F\n8,16,32,14,12,3,1,2,1,1,3,1,0,4\n",
            {conv("conv_wgrad", stride=[2, 1], dilation=[1, 3], pad=[1, 0], pad_end=[0, 0]): 1},
        ),
        ("N,C,K,H,W,R,S,Vertical Stride,padding_mode\n8,16,32,14,12,3,1,2,zeros\n", {conv(stride=[2, 1]): 1}),
        ("G,M,N,K,a_t,b_t\n8,1,2,3,1,0\n", {gemm(1, 2, 3, trans="TN", batch=8): 1}),
        ("M,N,K,layout\n1,2,3,TN\n1,2,3,rcr\n", {gemm(1, 2, 3, trans="TN"): 2}),
        ("m,n,k,layout_a,layout_b\n1,2,3,ColumnMajor,RowMajor\n", {gemm(1, 2, 3, trans="NT"): 1}),
        ("m,n,k,a_type,d_type\n1,2,3,f8_fnuz_r,bf16_r\n", {gemm(1, 2, 3, "fp8_fnuz", dtype_c="bf16"): 1}),
        (
            "m,n,k,dtype\n1,2,3,torch.float8_e4m3fnuz\n1,2,3,f8E4M3FN\n",
            {gemm(1, 2, 3, "fp8_fnuz"): 1, gemm(1, 2, 3, "fp8"): 1},
        ),
        ("N,C,K,H,W,kernel\n8,16,32,14,12,3\n", {conv(filter=[3, 3]): 1}),
        (
            "M,N,K,transA,bias\n1,2,3,T,False\n1,2,3,T,True\n",
            {gemm(1, 2, 3, trans="TN", bias=bias): 1 for bias in (False, True)},
        ),
        (f"layer,command,count\nstem,MIOpenDriver convfp16 {FLAGS} -F 2 -t 1,12\n", {conv(): 12}),
        ("m,n,k,kernel,time_us\n1,2,3,a,4.5\n1,2,3,b,5.5\n", {gemm(1, 2, 3): 1}),
    ],
)
def test_csv_under_the_usual_names(read, table, expected):
    assert read(table, op="conv_dgrad", dtype="fp16", layout="NCHW").counts == expected


def test_a_table_without_a_header_is_read_only_as_m_n_k(read):
    assert read("DeepBench\n1, 2, 3\n4, 5, 6\n", dtype="fp16").counts == {gemm(1, 2, 3): 1, gemm(4, 5, 6): 1}
    assert [entry.place for entry in read(",2,3\n4,5,6\n7,8,9\n", dtype="fp16").unread] == ["line 1"]
    with pytest.raises(InputError, match="no header"):
        read("1,2,3,4\n", dtype="fp16")


@pytest.mark.parametrize("way", SAVED_TABLES)
def test_tables_as_people_save_them(read, way):
    shapes = read(SAVED_TABLES[way]("m,n,k,dtype,share\n1,2,3,fp16,0.5\n4096,5,6,BF16,1.25\n"))
    assert (shapes.counts, shapes.unread) == ({gemm(1, 2, 3): 1, gemm(4096, 5, 6, "bf16"): 1}, [])


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("text", [f"convfp16 {FLAGS} -F 2\n" * 2, (conv().key + "\n") * 2, YAML])
def test_text_as_people_save_it(read, text, way):
    assert read(SAVED[way](text)).counts == read(text).counts


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("hello world\nthis is a letter\n", "no commands"),
        ("[" * 100_000, "nests"),
        ('{"a":' * 100 + "{}" + "}" * 100, "nests"),
        ("Tests:\n" + "- " * 100 + "x", "nests"),
        (
            "a0: &a0 [[1, 2, 3]]\n" + "".join(f"a{i + 1}:\n  &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40)),
            "aliases",
        ),
        ("- {function: matmul, M: 1..999, N: 1..999, K: 1..999}", "over 100,000 problems"),
        ('{"op": "gemm", "m": 1, "m": 2}', "given twice"),
        ('{"m": ' + "9" * 9000 + "}", "thousands of digits"),
        ("conv -n 1 " * 20_000, "longer than"),
    ],
    ids=range(10),
)
def test_limits_refuse_by_name(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text, dtype="fp16")


@given(data=st.data())
def test_damage_gives_a_report_and_never_a_crash(read, data):
    text = data.draw(
        st.sampled_from(
            [f"convfp16 {FLAGS} -z same -u 2 -m conv", YAML, json.dumps([CASE]), "m,n,k\n1,2,3\n"]
        )
    )
    start = data.draw(st.integers(0, len(text)))
    damaged = (
        text[:start]
        + data.draw(st.text('-0 \n,:"[{}]x*', max_size=3))
        + text[start + data.draw(st.integers(0, 9)) :]
    )
    with contextlib.suppress(InputError):
        assert min(read(damaged, dtype="fp16").counts.values()) >= 1


def test_the_command_prints_problems_and_reports_on_stderr(kernelrank, tmp_path):
    (tmp_path / "log").write_text(f"convfp16 {FLAGS} -F 3\nMIOpenDriver pool -n 1\nconvfp16 {FLAGS} -F 2\n")
    done = kernelrank("shapes", "log", "--only", "conv_dgrad")
    assert json.loads(done.stdout) == conv().to_json() | {"count": 2}
    assert "log, line 2: not read: 'pool'" in done.stderr
    (tmp_path / "again").write_text(kernelrank("shapes", "log", "--to", "miopen").stdout)
    assert read_shapes([tmp_path / "again"]).counts == {conv("conv_fwd"): 1, conv(): 2}
    assert "cannot read missing" in kernelrank.error("shapes", "missing")


@pytest.mark.parametrize(
    ("name", "calls", "unread"),
    [
        ("miopen_resnet50_v1.5_fp16_bs256.txt", 150, 0),
        ("miopen_inception3_fp16_bs128.txt", 128, 0),
        ("miopen_mobilenet_v1_fp32_bs64.txt", 62, 0),
        ("mituna_recurrent_all.txt", 888 + 3 * 348, 50 + 46 + 2),
        ("mituna_conv_configs_nhwc.txt", 5, 0),
        ("iree_boo_convs.txt", 413 + 3, 4),
        ("rocmlir_tier1_conv_excerpt.txt", 50, 0),
        ("rocke_bench_cases_conv_excerpt.json", 14, 0),
        ("rocke_bench_cases_conv_bwd_excerpt.json", 2 * 9, 1),
        ("hipblaslt_qwen3_32b_excerpt.log", 39, 0),
        ("hipblaslt_matmul_probset1_bench.yaml", 35, 0),
        ("aiter_bf16_untuned_gemm.csv", 442, 0),
        ("tensile_deepbench_gemm_nn.csv", 160, 0),
    ],
)
def test_public_shape_lists(shared, name, calls, unread):
    shapes = read_shapes([shared / "data/shapes" / name], dtype="fp32")
    assert (sum(shapes.counts.values()), len(shapes.unread)) == (calls, unread)


@pytest.mark.parametrize(
    ("op", "values", "fields", "dtype"),
    [
        ("rmsnorm", {"rows": 4, "columns": 64}, (), "bf16"),
        ("rmsnorm", {"rows": 4, "columns": 64, "dtype": "fp16"}, (), "fp16"),
        ("rmsnorm", {"rows": 4, "width": 64}, (), None),
        ("rmsnorm", {"rows": 4, "columns": 64}, ("rows", "columns"), None),
        ("scale", {"rows": 4, "width": 64}, ("rows", "dtype"), "bf16"),
        ("scale", {"rows": 4, "width": 64}, (), None),
    ],
)
@pytest.mark.parametrize("form", ["json", "csv", "timings"])
def test_dtype_fills_in_named_scalars_or_is_said_to_be_unused(tmp_path, op, values, fields, dtype, form):
    record = values | ({"instance": "a", "time_us": 2} if form == "timings" else {})
    table = "\n".join(",".join(map(str, row)) for row in (record, record.values()))
    (tmp_path / "f").write_text(json.dumps(record) if form == "json" else table)
    shapes = read_shapes([tmp_path / "f"], op, "bf16", fields=fields)
    assert [dict(p.fields) for p in shapes.counts] == [
        {"op": op, **values} | ({"dtype": dtype} if dtype else {})
    ]
    assert any("--dtype was not used" in note for note in shapes.notes) == (dtype is None)


def test_among_named_scalars_a_row_of_dashes_is_no_problem_and_a_column_of_notes_is_named(tmp_path):
    (tmp_path / "f.csv").write_text("rows,count,Remarks\n-,-,\n64,12,checked\n")
    shapes = read_shapes([tmp_path / "f.csv"], "scale", own=True)
    assert [(dict(p.fields), n) for p, n in shapes.counts.items()] == [
        ({"op": "scale", "rows": 64, "Remarks": "checked"}, 12)
    ]
    assert ["line 2" in str(entry) and "no value" in str(entry) for entry in shapes.unread] == [True]
    assert ["'Remarks' is taken as part of the problem" in note for note in shapes.notes] == [True]
