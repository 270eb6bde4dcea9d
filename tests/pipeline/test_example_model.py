"""The example model, launching its picks on a real H100."""

from pathlib import Path

import pytest

from helpers.shapes import conv_shapes
from kernelrank.models import load
from kernelrank.ops.conv.networks import conv_layers
from kernelrank.serving import Dispatcher

MODEL = Path(__file__).parents[2] / "examples" / "models" / "conv_dgrad-h100.krm"


def unseen_layers(model):
    problems = [layer.problem("conv_dgrad", "bf16", "NHWC", 6) for layer in conv_layers()[::7]]
    return [p for p in problems if p.id not in model.trained_on and p.variables["bytes"] < 2**27]


def test_it_ranks_unseen_layers_with_instances_that_serve_them():
    model = load(MODEL)
    picks = {p: model.sort(p.to_json(), limit=1)[0].instance for p in unseen_layers(model)}
    assert all(model.catalog[label].refusal(problem) is None for problem, label in picks.items())
    assert len(set(picks.values())) > 10


@pytest.mark.gpu
def test_its_picks_match_pytorch(gpu):
    pytest.importorskip("torch")
    from helpers.torch_oracle import random_tensor, relative_error, torch_dgrad

    if gpu.info.arch != "sm_90":
        pytest.skip("the example model is for sm_90")
    problems, worst = unseen_layers(load(MODEL)), 0
    with Dispatcher("conv_dgrad", model=MODEL) as dispatcher:
        for problem in problems:
            dx, w, dy = (random_tensor(shape, "bf16") for shape in conv_shapes(problem))
            assert dispatcher.launch(problem.to_json(), dy=dy, w=w, dx=dx).source == "model"
            error = relative_error(dx, torch_dgrad(problem, dy, w))
            assert error <= 2**-8, problem
            worst = max(worst, error)
    print(f"{len(problems)} unseen layers match PyTorch; the largest relative error is {worst:.5f}")
