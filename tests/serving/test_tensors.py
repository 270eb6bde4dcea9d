"""The caller's buffers, on the built-in convolution kernels."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from helpers.serving import LikeTorch, dlpack
from helpers.shapes import awkward_convs, conv, conv_shapes, numpy_dgrad
from kernelrank.core.errors import InputError
from kernelrank.serving import Dispatcher

PROBLEM = conv(n=2, c=12, k=8, input=[7, 5], pad=[1, 1])


@pytest.fixture(scope="module")
def dispatcher():
    with Dispatcher("conv_dgrad", device="cpu") as opened:
        yield opened


def arrays(problem=PROBLEM, seed=0):
    rng = np.random.default_rng(seed)
    return {
        n: rng.standard_normal(s, np.float32)
        for n, s in zip(("dx", "w", "dy"), conv_shapes(problem), strict=True)
    }


def check(problem, given):
    np.testing.assert_allclose(given["dx"], numpy_dgrad(problem, given["dy"], given["w"]), atol=2e-3)


FORMS = {
    "like PyTorch": lambda a: LikeTorch(np.moveaxis(a, -1, 1)),
    "array": lambda a: a,
    "channels second": lambda a: np.moveaxis(a, -1, 1),
    "flat": np.ravel,
    "pointer": lambda a: a.ctypes.data,
    "ctypes pointer": lambda a: ctypes.c_void_p(a.ctypes.data),
    "array interface": lambda a: SimpleNamespace(
        __array_interface__=np.moveaxis(a, -1, 1).__array_interface__
    ),
    "dlpack": lambda a: dlpack(np.moveaxis(a, -1, 1)),
    "old dlpack": lambda a: SimpleNamespace(
        __dlpack__=lambda stream: a.__dlpack__(), __dlpack_device__=a.__dlpack_device__
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_buffer_is_used_in_place(dispatcher, form):
    for seed in range(2):
        given = arrays(seed=seed)
        dispatcher.launch(PROBLEM.to_json(), **{name: FORMS[form](array) for name, array in given.items()})
        check(PROBLEM, given)


def read_only(array):
    array.flags.writeable = False
    return array


def misaligned(array):
    return np.zeros(array.size + 1, np.float32)[1:].reshape(array.shape)


@pytest.mark.parametrize("wrap", [lambda a: a, dlpack], ids=["array", "dlpack"])
@pytest.mark.parametrize(
    ("name", "spoil", "cause"),
    [
        ("dy", lambda a: a.astype(np.float64), "has type float64 and the problem needs fp32"),
        ("dy", lambda a: a.astype(np.int32), "has type int32"),
        ("dy", lambda a: a[:1], "has shape"),
        ("dy", lambda a: np.ascontiguousarray(np.moveaxis(a, -1, 1)), "make it channels-last"),
        ("dy", lambda a: np.broadcast_to(a[:1], a.shape), "strides"),
        ("dx", lambda a: np.repeat(a, 2, axis=-1)[..., ::2], "strides"),
        ("dx", lambda a: a[::-1], "strides"),
        ("w", lambda a: a.transpose(0, 2, 1, 3), "strides"),
        ("dx", read_only, "read-only"),
        ("w", misaligned, "multiple of 16"),
    ],
)
def test_a_wrong_buffer_is_refused_even_for_a_shape_seen_before(dispatcher, wrap, name, spoil, cause):
    dispatcher.launch(PROBLEM, **arrays())
    given = arrays()
    with pytest.raises(InputError, match=cause) as refusal:
        dispatcher.launch(PROBLEM, **given | {name: wrap(spoil(given[name]))})
    assert refusal.value.field == name and (given["dx"] == arrays()["dx"]).all()


def test_a_pytorch_tensor_is_checked_again_when_its_layout_changes(dispatcher):
    given = {name: LikeTorch(array) for name, array in arrays().items()}
    dispatcher.launch(PROBLEM, **given)
    for wrong in (
        given["w"].array.transpose(0, 2, 1, 3),
        given["w"].array.view(np.int32),
        given["w"].array[1:],
    ):
        with pytest.raises(InputError, match="w has"):
            dispatcher.launch(PROBLEM, **given | {"w": LikeTorch(wrong)})


def test_other_mistakes_are_named(dispatcher):
    given = arrays()
    on_gpu = SimpleNamespace(__cuda_array_interface__=given["w"].__array_interface__)
    for changes, cause in [
        ({"w": 0}, "not null"),
        ({"w": None}, "pass a tensor"),
        ({"w": [1.0]}, "pass a tensor"),
        ({"w": given["w"].astype(">f4")}, "has type >f4"),
        ({"w": on_gpu}, "on a GPU and the dispatcher is on cpu"),
        ({"w": given["dx"].ctypes.data + 16}, "dx overlaps w"),
        ({"x": given["dx"]}, "the kernels take dy, w, dx"),
        ({"stream": "main"}, "pass a stream object"),
    ]:
        with pytest.raises(InputError, match=cause):
            dispatcher.launch(PROBLEM, **given | changes)
    dispatcher.launch(PROBLEM.to_json() | {"groups": 1}, **given)
    for changes, cause in [({"groups": True}, "groups must be"), ({"dtype": "bf16"}, "kernels take fp32")]:
        with pytest.raises(InputError, match=cause):
            dispatcher.launch(PROBLEM.to_json() | changes, **given)


def test_threads_do_not_share_a_workspace(dispatcher):
    problems = awkward_convs("conv_dgrad", "fp32", 14)

    def run(seed):
        problem = problems[seed % len(problems)]
        given = arrays(problem, seed)
        for _ in range(5):
            dispatcher.launch(problem, **given)
        check(problem, given)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(run, range(84)))
