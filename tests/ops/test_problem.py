import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelrank.core.errors import InputError
from kernelrank.ops.parse import parse_problem, problem_from_key

CONV = {"op": "conv_dgrad", "dtype": "bf16", "layout": "NHWC", "n": 32, "c": 64, "k": 128}
CONV |= {"input": [56, 56], "filter": [3, 3]}
GEMM = {"op": "gemm", "dtype": "fp16", "m": 4096, "n": 1024, "k": 512}

anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=4,
)


def test_spellings_and_defaults_give_one_problem():
    spelled = CONV | {
        "dtype": "torch.bfloat16",
        "layout": "nhwc",
        "n": 32.0,
        "groups": 1,
        "pad": [0, 0],
        "count": 3,
    }
    assert parse_problem(spelled) == parse_problem(CONV)


def test_the_key_and_id_of_a_problem_never_change():
    problem = parse_problem(GEMM)
    assert problem.key == '{"batch":1,"dtype":"fp16","k":512,"m":4096,"n":1024,"op":"gemm","trans":"NN"}'
    assert problem.id == "0f508d0b6641f064"


def test_variables_of_a_strided_grouped_convolution():
    changes = {"groups": 4, "stride": [2, 1], "pad": [1, 0], "pad_end": [0, 3], "dilation": [1, 2]}
    v = parse_problem(CONV | changes).variables
    assert (v["do"], v["ho"], v["wo"]) == (1, 28, 55)
    assert v["flops"] == 2 * 32 * 128 * 28 * 55 * 16 * 9
    assert v["bytes"] == 2 * (32 * 64 * 56 * 56 + 32 * 128 * 28 * 55 + 128 * 16 * 9)


@pytest.mark.parametrize(
    ("changes", "field", "message"),
    [
        ({"groups": 3}, "groups", "must divide"),
        ({"filter": [57, 3]}, "filter", "larger than the padded input"),
        ({"dilation": [28, 1]}, "filter", "larger than the padded input"),
        ({"n": True}, "n", "whole number"),
        ({"c": None}, "c", "has no c"),
        ({"stride": [1]}, "stride", "must list 2"),
        ({"strides": [1, 1]}, "strides", "has no key"),
        ({"dtype": "fp17"}, "dtype", "unknown dtype"),
        ({"n": 2**30, "c": 2**30}, "input", "over the limit"),
    ],
)
def test_impossible_shapes_name_their_field(changes, field, message):
    with pytest.raises(InputError, match=message) as caught:
        parse_problem(CONV | changes)
    assert caught.value.field == field


@given(st.sampled_from([CONV, GEMM, {"op": "attention"}]), st.data())
def test_any_value_is_refused_or_survives_a_round_trip(base, data):
    name = data.draw(st.sampled_from([*base, "pad", "stride", "trans", "heads"]))
    try:
        problem = parse_problem(base | {name: data.draw(anything)})
    except InputError as error:
        assert error.field
    else:
        assert problem_from_key(problem.key) == parse_problem(problem.to_json()) == problem
