"""PyTorch's tensors and streams. $KERNELRANK_TEST_CATALOG may name a conv_dgrad folder built for the GPU."""

import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from helpers.shapes import awkward_convs, conv, conv_shapes
from kernelrank.core.errors import InputError
from kernelrank.serving import Dispatcher

torch = pytest.importorskip("torch", reason="needs PyTorch")

from helpers.torch_oracle import random_tensor, relative_error, torch_dgrad  # noqa: E402

CATALOG = os.environ.get("KERNELRANK_TEST_CATALOG", "conv_dgrad")
PROBLEM = conv(dtype="bf16", n=8, c=64, k=128, input=[28, 20], pad=[1, 1])


@pytest.fixture(scope="module")
def dispatcher(gpu):
    with Dispatcher(CATALOG) as opened:
        yield opened


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    """A dispatcher, its device, and a problem in a type that it serves."""
    if request.param == "cuda":
        return request.getfixturevalue("dispatcher"), "cuda", PROBLEM
    return (
        Dispatcher("conv_dgrad", device="cpu"),
        "cpu",
        conv(**PROBLEM.to_json() | {"dtype": "fp32", "n": 2}),
    )


def tensors(problem=PROBLEM, device="cuda"):
    shapes = zip(("dx", "w", "dy"), conv_shapes(problem), strict=True)
    return {name: random_tensor(shape, problem.fields["dtype"], device) for name, shape in shapes}


def check(problem, given):
    assert relative_error(given["dx"], torch_dgrad(problem, given["dy"], given["w"])) < 0.01


FORMS = {
    "tensor": lambda t: t,
    "channels_last": lambda t: t.movedim(-1, 1),
    "parameter": torch.nn.Parameter,
    "pointer": lambda t: t.data_ptr(),
    "dlpack": lambda t: SimpleNamespace(__dlpack__=t.__dlpack__, __dlpack_device__=t.__dlpack_device__),
    "array interface": lambda t: (
        SimpleNamespace(__cuda_array_interface__=t.__cuda_array_interface__)
        if t.is_cuda
        else SimpleNamespace(__array_interface__=t.numpy().__array_interface__)
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_tensor(place, form):
    dispatcher, device, problem = place
    if form == "array interface":
        problem = conv(**PROBLEM.to_json() | {"dtype": "fp16"}) if device == "cuda" else problem
    for _ in range(2):
        given = tensors(problem, device)
        dispatcher.launch(problem.to_json(), **{name: FORMS[form](tensor) for name, tensor in given.items()})
        check(problem, given)


def test_call_allocates_the_output(place):
    dispatcher, device, problem = place
    given = tensors(problem, device)
    dx = dispatcher.call(problem, given["dy"], w=given["w"])
    assert dx.shape[1:] == (1, 28, 20, 64)
    check(problem, given | {"dx": dx[:, 0]})
    with pytest.raises(InputError, match="call takes the inputs dy, w"):
        dispatcher.call(problem, **given)


def test_wrong_tensors_are_refused(place):
    dispatcher, device, problem = place
    given = tensors(problem, device)
    dy = given["dy"]
    for wrong, cause in [
        *[(dy.cpu(), "in host memory")] * (device == "cuda"),
        (dy.half(), "has type torch.float16"),
        (dy.movedim(-1, 1).contiguous(), "channels-last"),
        (dy.new_zeros(dy.numel() + 1)[1:].view(dy.shape), "multiple of 16"),
    ]:
        with pytest.raises(InputError, match=cause):
            dispatcher.launch(problem, **given | {"dy": wrong})


@pytest.mark.gpu
@pytest.mark.parametrize("named", [False, True], ids=["current", "named"])
def test_the_launch_waits_its_turn_on_the_callers_stream(dispatcher, named):
    given, stream, late = tensors(), torch.cuda.Stream(), tensors()["dy"]
    dispatcher.launch(PROBLEM, stream=stream, **given)
    given["dy"].copy_(given["dy"] * 0)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        given["dy"].copy_(late)
        if not named:
            dispatcher.launch(PROBLEM, **given)
    if named:
        dispatcher.launch(PROBLEM, stream=stream, **given)
    assert not stream.query(), "the launch waited for the GPU"
    stream.synchronize()
    check(PROBLEM, given)


@pytest.mark.gpu
def test_a_repeated_shape_can_be_captured_in_a_graph(dispatcher):
    given, stream, graph = tensors(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    dispatcher.launch(PROBLEM, stream=stream, **given)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        dispatcher.launch(PROBLEM, **given)
    given["dy"].normal_()
    graph.replay()
    check(PROBLEM, given)


@pytest.mark.gpu
def test_threads_tune_and_launch_on_streams_of_their_own(gpu, tmp_path):
    problems = awkward_convs("conv_dgrad", "bf16", 7)
    with Dispatcher(CATALOG, tune=True, cache=tmp_path) as tuning:

        def run(number):
            problem = problems[number % len(problems)]
            with torch.cuda.stream(torch.cuda.Stream()):
                given = tensors(problem)
                record = tuning.launch(problem, **given)
                check(problem, given)
            return record

        records = [run(0), *ThreadPoolExecutor(4).map(run, range(28))]
    assert records[0].timed and len(list(tmp_path.iterdir())) >= 1
