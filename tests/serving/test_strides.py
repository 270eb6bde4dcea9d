"""Equal extents must not hide strides that the kernels would misread. NumPy says what each call means."""

import itertools
import random
from pathlib import Path

import numpy as np
import pytest

from helpers.serving import LikeTorch, dlpack
from helpers.shapes import conv, conv_shapes, numpy_dgrad
from kernelrank.core.errors import InputError
from kernelrank.serving import Dispatcher

WRAPPERS = [lambda array: array, dlpack, LikeTorch]
SOFTMAX = Path(__file__).parents[2] / "examples" / "catalogs" / "softmax.toml"
rng = np.random.default_rng(0)


@pytest.fixture(scope="module")
def gemm():
    return Dispatcher("gemm", device="cpu")


@pytest.fixture(scope="module")
def dgrad():
    return Dispatcher("conv_dgrad", device="cpu")


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def stored(array, axes):
    """The same shape and values, with the axes in this order in memory."""
    return array.transpose(axes).copy().transpose(np.argsort(axes))


def any_layout(array, choose):
    axes = choose.sample(range(array.ndim), array.ndim)
    axis, kind = axes[0], choose.random()
    if kind < 0.1:
        return np.flip(np.flip(array, axis).copy(), axis)
    if kind < 0.2:
        return np.lib.stride_tricks.as_strided(array.copy(), strides=(0, *array.copy().strides[1:]))
    return stored(array, axes)


def launches(dispatcher, problem, given, wrap=WRAPPERS[0]):
    """Twice, since a repeat takes a shorter path."""
    outcomes = set()
    for _ in range(2):
        try:
            dispatcher.launch(problem, **{name: wrap(array) for name, array in given.items()})
            outcomes.add(True)
        except InputError as refusal:
            assert refusal.field in given
            outcomes.add(False)
    (outcome,) = outcomes
    return outcome


def product(trans, a, b):
    """As BLAS defines it."""
    return (a.swapaxes(-1, -2) if trans[0] == "T" else a) @ (b.swapaxes(-1, -2) if trans[1] == "T" else b)


def gemm_call(batch, m, n, k, trans):
    """The problem, and its tensors in memory order."""
    problem = {"op": "gemm", "dtype": "fp32", "batch": batch, "m": m, "n": n, "k": k, "trans": trans}
    a, b = (m, k) if trans[0] == "T" else (k, m), (k, n) if trans[1] == "T" else (n, k)
    return problem, {"a": normal(batch, *a), "b": normal(batch, *b), "c": normal(batch, n, m)}


def test_a_gemm_in_any_layout_is_refused_or_gives_what_numpy_does(gemm):
    choose, accepted = random.Random(0), 0
    for batch, m, n, k, blas in itertools.product((1, 3), (1, 3, 4), (1, 3, 4), (1, 3, 4), (False, True)):
        for trial in range(12):
            problem, packed = gemm_call(batch, m, n, k, choose.choice(["NN", "NT", "TN", "TT"]))
            given = {name: array.swapaxes(1, 2) if blas else array for name, array in packed.items()}
            if batch == 1 and trial % 2:
                given = {name: array[0] for name, array in given.items()}
            spoiled = choose.sample("abc", choose.randint(1, 2)) if trial > 1 else []
            given |= {name: any_layout(given[name], choose) for name in spoiled}
            if launches(gemm, problem, given, choose.choice(WRAPPERS)):
                a, b, c = (array if blas else array.swapaxes(-1, -2) for array in given.values())
                np.testing.assert_allclose(
                    c, product(problem["trans"], a, b), atol=1e-4, err_msg=f"{problem}"
                )
                accepted += 1
            else:
                assert spoiled, problem
    assert 300 < accepted < 1100


def test_a_convolution_in_any_layout_is_refused_or_gives_what_numpy_does(dgrad):
    choose, accepted = random.Random(0), 0
    inputs = [[3], [3, 3], [1, 3], [3, 1], [3, 4], [3, 3, 3]]
    for n, c, k, extents, taps, second in itertools.product((1, 3), (1, 3), (3, 4), inputs, (1, 3), (0, 1)):
        ones = [1] * len(extents)
        window = {"filter": [taps] * len(ones), "pad": [taps // 2] * len(ones), "stride": ones}
        problem = conv(n=n, c=c, k=k, input=extents, **window)
        for trial in range(5):
            packed = dict(
                zip(("dx", "w", "dy"), (normal(*shape) for shape in conv_shapes(problem)), strict=True)
            )
            given = {name: np.moveaxis(array, -1, 1) if second else array for name, array in packed.items()}
            spoiled = choose.sample(list(given), choose.randint(1, 2)) if trial else []
            given |= {x: given[x].copy() if trial < 3 else any_layout(given[x], choose) for x in spoiled}
            if launches(dgrad, problem, given, choose.choice(WRAPPERS)):
                dx, w, dy = (np.moveaxis(array, 1, -1) if second else array for array in given.values())
                np.testing.assert_allclose(dx, numpy_dgrad(problem, dy, w), atol=1e-3, err_msg=f"{problem}")
                accepted += 1
            else:
                assert spoiled, problem
    assert 400 < accepted < 1200


@pytest.mark.parametrize("extents", [(2, 3, 4, 5), (1, 3, 4, 5), (3, 1, 4, 5), (3, 4, 1, 5), (1, 1, 1, 5)])
def test_tensors_may_be_mixed_freely_where_their_extents_tell_their_axes_apart(gemm, extents):
    forms = [lambda x: x, lambda x: x.swapaxes(1, 2), np.ravel, np.squeeze, lambda x: x.ctypes.data]
    for chosen in itertools.product(forms, repeat=3):
        problem, packed = gemm_call(*extents, "NN")
        gemm.launch(problem, **{name: form(packed[name]) for name, form in zip("abc", chosen, strict=True)})
        np.testing.assert_allclose(packed["c"], packed["b"] @ packed["a"], atol=1e-4)


def test_a_contiguous_square_matrix_may_stand_beside_a_transposed_oblong_one(gemm):
    p, q, out = normal(4, 4), normal(6, 4).T, normal(4, 6)
    gemm.launch(gemm_call(1, 6, 4, 4, "TN")[0], a=q, b=p, c=out)
    np.testing.assert_allclose(out, p @ q, atol=1e-4)


@pytest.mark.parametrize("second", [("w",), ("dx", "dy")])
def test_activations_follow_each_other_rather_than_the_weights(dgrad, second):
    problem = conv(n=2, c=4, k=5, input=[4, 4], pad=[1, 1])
    packed = dict(zip(("dx", "w", "dy"), (normal(*shape) for shape in conv_shapes(problem)), strict=True))
    dgrad.launch(problem, **packed | {name: np.moveaxis(packed[name], -1, 1) for name in second})
    np.testing.assert_allclose(packed["dx"], numpy_dgrad(problem, packed["dy"], packed["w"]), atol=1e-3)


@pytest.mark.parametrize("window", [{"filter": [1, 1], "pad": [0, 0]}, {"groups": 4, "pad": [1, 1]}])
def test_the_filters_shape_gives_away_contiguous_nchw_tensors(dgrad, window):
    problem = conv(n=2, c=4, k=4, input=[4, 4], **window)
    dx, w, dy = (np.moveaxis(normal(*shape), -1, 1).copy() for shape in conv_shapes(problem))
    with pytest.raises(InputError, match=r"w has its axes with the channels second.* copy dy to the layout"):
        dgrad.launch(problem, dx=dx, w=w, dy=dy)


def test_a_call_is_judged_by_its_own_tensors_and_not_by_earlier_ones(gemm):
    problem, packed = gemm_call(1, 4, 4, 4, "NN")
    a, b, c = (array[0] for array in packed.values())
    gemm.launch(problem, a=a.T, b=b.T, c=c.T)
    with pytest.raises(InputError, match="copy a to the layout of b, which is contiguous"):
        gemm.launch(problem, a=a.T, b=b, c=c)
    gemm.launch(problem, a=a.ctypes.data, b=b, c=c)
    np.testing.assert_allclose(c, b @ a, atol=1e-4)


def test_a_users_operation_refuses_a_mixed_call_and_warns_of_one_all_in_fortran_order(caplog):
    softmax = Dispatcher(SOFTMAX, device="cpu")
    problem = {"op": "softmax", "dtype": "fp32", "rows": 64, "columns": 64}
    x, y = normal(64, 64), normal(64, 64)
    assert not launches(softmax, problem, {"x": x.T, "y": y})
    assert not launches(softmax, problem, {"x": x, "y": y.T})
    assert launches(softmax, problem, {"x": x.T, "y": y.T})
    np.testing.assert_allclose(y, np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-3)
    assert caplog.text.count("are all in Fortran order") == 1
