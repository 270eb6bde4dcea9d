import copy
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers.hipdnn_bench_graphs import graph_features
from helpers.hipdnn_graphs import attention, conv_with_bias, flatbuffer, rms_norm, write_graphs
from helpers.hipdnn_problems import convolutions, gemms
from kernelrank.core.errors import InputError
from kernelrank.core.records.catalog import Catalog, Instance
from kernelrank.formats.shapes import read_shapes
from kernelrank.hipdnn.graphs.binary import decode
from kernelrank.hipdnn.graphs.graph import (
    as_ranked,
    as_timed,
    graph_to_problem,
    is_graph,
    parse_graph,
    passed_through,
    problem_to_graph,
)
from kernelrank.hipdnn.graphs.variables import graph_variables
from kernelrank.ops.parse import parse_problem

DGRAD = {
    "op": "conv_dgrad", "dtype": "fp16", "layout": "NHWC", "n": 2, "c": 64, "k": 32,
    "input": [14, 14], "filter": [3, 3], "pad": [1, 1],
}  # fmt: skip


def tensor(uid, dims, strides, data_type="half"):
    return {"uid": uid, "data_type": data_type, "virtual": False, "dims": dims, "strides": strides}


def dgrad():
    return {
        "tensors": [
            tensor(7, [2, 32, 14, 14], [6272, 1, 448, 32]),
            tensor(8, [32, 64, 3, 3], [576, 1, 192, 64]),
            tensor(9, [2, 64, 14, 14], [12544, 1, 896, 64]),
        ],
        "nodes": [
            {
                "type": "ConvolutionBwdAttributes",
                "inputs": {"dy_tensor_uid": 7, "w_tensor_uid": 8},
                "outputs": {"dx_tensor_uid": 9},
                "parameters": {
                    "pre_padding": [1, 1],
                    "post_padding": [1, 1],
                    "stride": [1, 1],
                    "dilation": [1, 1],
                    "conv_mode": "CROSS_CORRELATION",
                },
            }
        ],
    }


def matmul(b_batch=1, b_strides=(16384, 256, 1)):
    return {
        "tensors": [
            tensor(1, [4, 128, 64], [8192, 64, 1]),
            tensor(2, [b_batch, 64, 256], list(b_strides)),
            tensor(3, [4, 128, 256], [32768, 256, 1]),
        ],
        "nodes": [
            {
                "type": "MatmulAttributes",
                "inputs": {"a_tensor_uid": 1, "b_tensor_uid": 2},
                "outputs": {"c_tensor_uid": 3},
            }
        ],
    }


def test_tensors_are_found_by_role_not_by_order():
    assert is_graph(dgrad()) and not is_graph(DGRAD)
    assert graph_to_problem(dgrad()) == parse_problem(DGRAD)


def test_the_runtimes_totals():
    names = graph_variables(dgrad())
    assert names["graph.flops"] == 2 * 2 * 32 * 14 * 14 * 64 * 9
    assert names["graph.logical_bytes"] == 2 * (12544 + 18432 + 25088)
    assert (names["graph.nodes[0].type"], names["graph.nodes[0].conv_mode"]) == (6, 2)
    assert names["graph.flops_by_type.MatmulAttributes"] == 0


@given(convolutions() | gemms())
def test_a_written_graph_reads_back(problem):
    assert graph_to_problem(problem_to_graph(problem)) == problem


def test_an_axis_of_extent_one_may_carry_any_stride():
    problem = parse_problem(DGRAD | {"n": 1, "k": 64, "groups": 64})
    graph = problem_to_graph(problem)
    graph["tensors"][0]["strides"][0] = 5
    graph["tensors"][1]["strides"][1] = 9
    assert graph_to_problem(graph) == problem


@pytest.mark.parametrize(
    ("strides", "expected"),
    [((16384, 256, 1), {}), ((16384, 1, 64), {"trans": "TN"}), ((32768, 512, 1), {"lda": 512})],
)
def test_a_row_major_matmul_is_the_gemm_with_its_operands_exchanged(strides, expected):
    plain = {"op": "gemm", "dtype": "fp16", "m": 256, "n": 128, "k": 64, "batch": 4}
    assert graph_to_problem(matmul(4, strides)) == parse_problem(plain | expected)


def test_other_graphs_pass_through_as_named_features():
    graph = matmul()
    graph["nodes"] = [
        {
            "type": "SdpaAttributes",
            "inputs": {"q_tensor_uid": 1, "k_tensor_uid": 2, "attn_mask_tensor_uid": None},
            "outputs": {"o_tensor_uid": 3},
            "attributes": {"causal_mask": True},
        }
    ]
    problem = graph_to_problem(graph)
    assert problem.op == "SdpaAttributes"
    assert problem.variables["graph.nodes[0].q.dims[1]"] == 128
    assert problem.variables["graph.nodes[0].causal_mask"] is True
    with pytest.raises(InputError, match="cannot be written"):
        problem_to_graph(problem)
    broadcast = graph_to_problem(matmul())
    assert (broadcast.op, broadcast.variables["flops"]) == ("MatmulAttributes", 2 * 4 * 128 * 256 * 64)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("tensors", 0, "dims"), [2, 32, 13, 14], "not packed|dy has dims"),
        (("tensors", 0, "strides"), [6272, 196, 14, 1], "one layout"),
        (("tensors", 0, "data_type"), "float", "one type"),
        (("tensors", 1, "data_type"), "quad", "use one of"),
        (("tensors", 1, "uid"), 7, "uid"),
        (("nodes", 0, "outputs"), {}, "no dx_tensor_uid"),
        (("nodes", 0, "outputs"), {"dx_tensor_uid": 4}, "no tensor's uid"),
        (("nodes", 0, "parameters", "stride"), [2, 2], "dy has dims"),
        (("nodes", 0, "parameters", "conv_mode"), "CONVOLUTION", "CROSS_CORRELATION"),
    ],
)
def test_a_graph_that_is_faulty_or_not_the_models_is_refused_with_the_cause(path, value, message):
    with pytest.raises(InputError, match=message) as caught:
        as_ranked(graph_to_problem(changed(dgrad(), path, value)), catalog_of("conv_dgrad"))
    assert caught.value.field == "graph"


def catalog_of(op, **engine):
    return Catalog("c", op, (Instance("a"),), engine=engine)


def changed(graph, path, value):
    graph = part = copy.deepcopy(graph)
    for step in path[:-1]:
        part = part[step]
    part[path[-1]] = value
    return graph


def paths(value):
    children = value.items() if isinstance(value, dict) else enumerate(value) if type(value) is list else ()
    return [(key, *rest) for key, child in children for rest in [(), *paths(child)]]


JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=4,
)


@given(st.sampled_from([dgrad(), matmul(4), attention(causal=True), conv_with_bias()]), st.data())
def test_any_damage_gives_a_problem_or_an_input_error(graph, data):
    for _ in range(5):
        damaged = changed(graph, data.draw(st.sampled_from(paths(graph))), data.draw(JUNK))
        try:
            assert graph_to_problem(damaged).op
        except InputError as error:
            assert error.field == "graph"


OWN_GRAPHS = [
    attention(causal=True),
    attention(backward=True),
    rms_norm(),
    conv_with_bias(),
    dgrad(),
    matmul(),
]


@pytest.mark.parametrize("graph", OWN_GRAPHS)
def test_json_and_a_flatbuffer_give_the_names_that_the_bench_binds(graph):
    names = graph_variables(graph)
    assert graph_variables(parse_graph(flatbuffer(graph))) == names
    assert graph_features(graph).items() <= names.items()


@given(st.sampled_from([flatbuffer(graph) for graph in OWN_GRAPHS]), st.data())
def test_a_damaged_flatbuffer_gives_a_problem_or_an_input_error(intact, data):
    damaged = bytearray(intact[: data.draw(st.integers(len(intact) // 2, 2 * len(intact)))])
    for _ in range(2):
        damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    with suppress(InputError):
        assert graph_to_problem(decode(bytes(damaged))).op


def test_graphs_of_an_unknown_node_type_stay_apart():
    first, second = (parse_graph(flatbuffer(attention(causal=causal), {12: 99})) for causal in (False, True))
    assert graph_to_problem(first) != graph_to_problem(second) and graph_to_problem(first).op == "99"


@given(
    st.integers(1, 9), st.integers(1, 9), st.integers(-1, 9).filter(bool), st.integers(-1, 9), st.booleans()
)
def test_attention_counts_the_pairs_that_its_mask_keeps(queries, keys, left, right, from_end):
    graph = attention(1, queries, keys)
    alignment = "BOTTOM_RIGHT" if from_end else "TOP_LEFT"
    graph["nodes"][0]["attributes"] = {
        "left_bound": left,
        "right_bound": right,
        "diagonal_alignment": alignment,
    }
    past = [key - query - from_end * (keys - queries) for query in range(queries) for key in range(keys)]
    pairs = sum((left < 0 or -left < step) and (right < 0 or step <= right) for step in past)
    assert graph_variables(graph).get("graph.flops", 0) == 4 * 8 * 64 * pairs


def test_a_gemms_graph_has_the_memory_of_its_column_major_matrices():
    sizes = {"op": "gemm", "dtype": "fp8", "dtype_b": "bf8", "dtype_c": "bf16", "m": 8, "n": 3, "k": 5}
    graph = problem_to_graph(parse_problem(sizes | {"trans": "TN", "bias": True, "activation": "silu"}))
    assert [(t["data_type"], t["dims"][1:], t["strides"][1:], t["virtual"]) for t in graph["tensors"]] == [
        ("fp8_e5m2", [3, 5], [5, 1], False),  # as PyTorch holds x in x @ weight.T
        ("fp8_e4m3", [5, 8], [1, 5], False),
        ("float", [3, 8], [8, 1], True),
        ("bfloat16", [1, 8], [8, 1], False),
        ("float", [3, 8], [8, 1], True),
        ("bfloat16", [3, 8], [8, 1], False),
    ]
    names = graph_variables(graph)
    assert [names[f"graph.nodes[{i}].operation"] for i in (1, 2)] == [2, 44]
    assert (names["graph.nodes[1].in_0.virtual"], names["graph.nodes[2].out_0.virtual"]) == (True, False)
    with pytest.raises(InputError, match="file of your own graph"):
        problem_to_graph(parse_problem(sizes | {"scaling": "row"}))


def test_a_graph_takes_the_form_that_a_model_ranks():
    plain = graph_to_problem(matmul(4))
    assert as_ranked(plain, catalog_of("graph")).fields["graph.nodes[0].a.dims[1]"] == 128
    assert as_ranked(plain, catalog_of("MatmulAttributes")).op == "MatmulAttributes"
    assert as_ranked(plain, catalog_of("SdpaAttributes")) is plain
    assert as_ranked(plain, catalog_of("gemm", name="e", matrices="column-major")).fields["m"] == 256
    assert as_ranked(plain, catalog_of("gemm", name="of an earlier release")).fields["m"] == 128


def test_a_graph_is_known_among_timed_ones_whatever_else_the_build_bound():
    graphs = [attention(), attention(causal=True)]
    timed = [
        passed_through(graph_features(graph) | {"graph.flops": 1, "engine.class": 2}) for graph in graphs
    ]
    given = [*map(graph_to_problem, [*graphs[::-1], attention(batch=3)])]
    assert as_timed(given, catalog_of("SdpaAttributes"), timed) == [timed[1], timed[0], given[2]]


def test_a_long_graph_or_one_with_a_newer_operation_passes_through():
    graph = conv_with_bias()
    graph["nodes"][1]["inputs"]["operation"] = "mish_fwd"
    graph["nodes"] += graph["nodes"][1:] * 30
    problem = graph_to_problem(graph)
    assert problem.fields["graph.nodes[31].operation"] == "mish_fwd"
    assert parse_problem(problem.to_json()) == problem


def test_the_manifests_of_a_generated_corpus_are_not_taken_for_shapes(tmp_path):
    write_graphs(tmp_path / "graphs", [attention(), attention(causal=True)])
    (tmp_path / "manifest.json").write_text('{"graphs": [{"op": "sdpa_fwd", "batch": 1}]}')
    (tmp_path / "commands.txt").write_text("hipdnn_bench --graph graphs/001.fb")
    shapes = read_shapes([tmp_path])
    assert len(shapes.counts) == 2 and not shapes.unread
