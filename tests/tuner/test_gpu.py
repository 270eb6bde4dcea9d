"""What only a GPU can show."""

import importlib
import time
from pathlib import Path

import pytest

import kernelrank as kr
from kernelrank.backends.python.cards import torch_card
from kernelrank.backends.python.comparison import disagreement, working_tolerance
from kernelrank.backends.python.launch_log import LaunchLog
from kernelrank.core.store.store import Store
from kernelrank.devices.discovery import find_card

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def torch(tmp_path, monkeypatch):
    if not any(Path(device).exists() for device in ("/dev/kfd", "/dev/nvidiactl")):
        pytest.skip("needs a GPU")
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("needs PyTorch for ROCm or CUDA")
    monkeypatch.setenv("KERNELRANK_STORE", str(tmp_path))
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples" / "triton")
    return module


def stored():
    revision = Store().revision("latest")
    return revision, Store().read(revision.id).to_pandas()


def test_pytorch_and_the_driver_describe_the_card_alike():
    assert torch_card(0).info.identity == find_card().info.identity


def test_host_time_stays_out_of_readings(torch):
    @kr.autotune([{"launches": 20, "pause": 0}, {"launches": 1, "pause": 0.002}], ["x"])
    def work(x, launches, pause):
        time.sleep(pause)
        return [x + 1 for _ in range(launches)][0]  # noqa: RUF015

    work(torch.zeros(64, device="cuda"))
    revision, rows = stored()
    assert work.best_config["launches"] == 1 and rows.time_us.min() < 200
    assert revision.conditions.protocol == "python-gated-1"


def test_a_function_that_waits_for_the_gpu_is_timed_by_the_clock(torch):
    for source in "timed", "store":
        work = kr.autotune([{"parts": 1}, {"parts": 2}], ["x"])(lambda x, parts: x.sum().item())
        assert work(torch.ones(64, device="cuda")) == 64 and work.tuning.last.source == source
    assert stored()[0].conditions.protocol == "python-synchronised-1"


@pytest.mark.parametrize("name", ["block_scale_gemm", "fused_moe", "attention"])
def test_an_example_is_tuned_and_its_launches_are_recorded(name):
    example = importlib.import_module(name)
    too_large = example.CONFIGS[-1] | {"num_stages": 12}
    kernel = kr.autotune([*example.CONFIGS[::40], too_large], example.KEY)(getattr(example, name))
    arguments = example.inputs(example.problems(1)[0])
    got = example.run(*arguments, kernel=kernel)
    assert disagreement(got, example.reference(*arguments), working_tolerance(arguments[:2])) is None
    revision, rows = stored()
    assert rows.query("status != 'ok'").reason.str.contains("OutOfResources").tolist() == [True]
    launches = LaunchLog(Store().folder(revision.id)).read_new().values()
    assert len(launches) == len(rows) - 1 and all(one.registers and one.blocks for (one,) in launches)


@pytest.fixture
def tuned():
    example = importlib.import_module("block_scale_gemm")
    kernel = kr.autotune(example.CONFIGS[:81:40], example.KEY)(example.block_scale_gemm)
    return example, kernel, example.inputs({"m": 200, "n": 256, "k": 512})


def test_a_new_key_during_graph_capture_is_launched_untimed(torch, tuned):
    example, kernel, arguments = tuned
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = example.run(*arguments, kernel=kernel)
    graph.replay()
    assert kernel.tuning.last.source == "capture" and not kernel.cache
    assert disagreement(out, example.reference(*arguments)) is None


@pytest.mark.parametrize(("backend", "ours"), [("aot_eager", True), ("inductor", False)])
def test_torch_compile_takes_the_kernel_without_a_graph_break(torch, tuned, backend, ours):
    example, kernel, arguments = tuned
    torch.compiler.reset()
    compiled = torch.compile(
        lambda *given: example.run(*given, kernel=kernel), backend=backend, fullgraph=True
    )
    assert disagreement(compiled(*arguments), example.reference(*arguments)) is None
    assert bool(kernel.cache) == ours
