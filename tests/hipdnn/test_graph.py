import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers.hipdnn_problems import convolutions, gemms
from kernelrank.core.errors import InputError
from kernelrank.core.records.catalog import Catalog, Instance
from kernelrank.hipdnn.graphs.graph import as_ranked, graph_to_problem, is_graph, problem_to_graph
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
    attention = matmul()
    attention["nodes"] = [
        {
            "type": "SdpaAttributes",
            "inputs": {"q_tensor_uid": 1, "k_tensor_uid": 2, "attn_mask_tensor_uid": None},
            "outputs": {"o_tensor_uid": 3},
            "attributes": {"causal_mask": True},
        }
    ]
    problem = graph_to_problem(attention)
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


@given(st.sampled_from([dgrad(), matmul(4)]), st.data())
def test_any_damage_gives_a_problem_or_an_input_error(graph, data):
    for _ in range(5):
        damaged = changed(graph, data.draw(st.sampled_from(paths(graph))), data.draw(JUNK))
        try:
            assert graph_to_problem(damaged).op
        except InputError as error:
            assert error.field == "graph"
