"""What only a GPU uses, as far as a CPU can show it: checking in batches, and compiling ahead."""

import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kernelrank as kr
from kernelrank.backends.python.comparison import TOLERANCES, QuickCheck, leaf_disagreement
from kernelrank.backends.python.timing import GatedTimer
from kernelrank.collector.options import RunnerOptions
from kernelrank.collector.python_setup import python_setup
from kernelrank.collector.runner import Task
from kernelrank.ops.parse import parse_problem

torch = pytest.importorskip("torch", reason="needs PyTorch")


@given(
    st.sampled_from(["float16", "bfloat16", "float32"]),
    st.integers(-20, 10),
    st.integers(-16, 0),
    st.integers(0, 99),
)
def test_the_quick_check_passes_nothing_that_the_full_one_fails(name, scale, error, seed):
    draw, dtype, least = torch.Generator().manual_seed(seed), getattr(torch, name), TOLERANCES["fp64"]
    wanted = torch.randn(3, 5, generator=draw) * 2.0**scale
    got = (wanted * (1 + 2.0**error * torch.randn(3, 5, generator=draw))).to(dtype)
    check = QuickCheck(wanted, dtype, least, None)
    assert not (check.passes(got) and leaf_disagreement(got, wanted, least))
    assert check.passes(wanted.to(dtype)) or scale < -10
    got[1, 2] = torch.nan
    assert not check.passes(got)


def faulty(x, scale, kind):
    out = torch.empty(x.shape, dtype=torch.float8_e4m3fn, device=x.device)
    if kind != "nothing":
        out.copy_(x * scale)
    if kind == "input":
        scale.add_(1)
    if kind == "overrun":
        out.view(torch.uint8).as_strided((1,), (1,), out.storage_offset() + out.numel()).zero_()
    return out, x.sum(1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_batch_blames_only_the_config_at_fault(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    kinds = ["right", "nothing", "input", "overrun", "also right"]
    catalog = kr.PythonCatalog(
        "quantise",
        [{"kind": kind} for kind in kinds],
        lambda problem: (torch.randn(8, 32, device=device), torch.ones(1, device=device)),
        faulty,
        lambda x, scale: ((x * scale).to(torch.float8_e4m3fn), x.sum(1)),
    )
    problem = parse_problem({"op": "quantise", "rows": 8})
    setup = python_setup(catalog, RunnerOptions(device="cpu" if device == "cpu" else "auto"), [problem])
    runner = setup.open(setup.cards[0])
    runner.synchronous = False
    rows = runner.measure(Task(problem, tuple(catalog.configs)), lambda label: None)
    assert [row.status for row in rows] == ["ok", "wrong", "wrong", "wrong", "ok"]
    assert ["unwritten" in rows[1].reason, "scale" in rows[2].reason, "outside" in rows[3].reason] == [
        True
    ] * 3


@pytest.mark.gpu
@pytest.mark.parametrize(("waits", "protocol"), [(False, "python-gated-1"), (True, "python-synchronised-1")])
def test_host_time_counts_only_for_a_function_that_waits_for_the_gpu(waits, protocol, tmp_path):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")

    def run(x, delay):
        import time

        time.sleep(delay)
        return x * (x.max().item() if waits else x.max())

    inputs = lambda problem: (torch.randn(999, device="cuda"),)  # noqa: E731
    catalog = kr.PythonCatalog("scale", [{"delay": 0.005}], inputs, run, lambda x: x * x.max())
    frame = kr.collect(catalog, [{"n": 1}], store=tmp_path)
    assert frame["protocol"][0].startswith(protocol) and (frame["time_us"][0] > 5000) == waits


AHEAD = """
import os, pathlib, torch, triton, triton.language as tl
from functools import partial
from triton.backends.compiler import GPUTarget
from kernelrank.backends.python.ahead import Compiler

class Driver:  # it compiles, and cannot launch
    get_current_device = lambda self: 0
    get_current_stream = lambda self, device: 0
    get_current_target = lambda self: GPUTarget("hip", "gfx950", 64)

triton.runtime.driver.set_active(Driver())

@triton.jit
def fill(x, BLOCK: tl.constexpr):
    tl.store(x + tl.arange(0, BLOCK), 1.0)

compile_kernel = triton.compile

def noted(source, **options):
    (block,) = source.constants.values()
    with open("log", "a") as log:
        print(block, os.getpid() == parent, file=log)
    if block == 64 and os.getpid() != parent:
        os.abort()
    return compile_kernel(source, **options) if os.getpid() != parent else 1 / 0

parent, triton.compile = os.getpid(), noted
calls = {str(block): partial(fill[(1,)], torch.ones(64), BLOCK=block) for block in (64, 3, 16, 32)}
Compiler().compile(calls | {"again": calls["16"]}, lambda label, call: call(), lambda: None)
print(sorted(int(x.split()[0]) for x in open("log") if "False" in x), len([*pathlib.Path().glob("cache/*/*.hsaco")]))
"""


def test_each_kernel_compiles_once_in_other_processes_whatever_the_others_do(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    (tmp_path / "ahead.py").write_text(AHEAD)
    printed = subprocess.check_output([sys.executable, "ahead.py"], cwd=tmp_path, text=True)
    assert printed.strip() == "[3, 16, 32, 64] 2"


class QueuedStream:
    """Stands in for `torch.cuda`. Work takes its stated time, and a gate holds for 100 µs of the host's."""

    def __init__(self):
        self.clock_us = self.gate_us = self.waits = 0
        self.current_device = self.current_stream = lambda *_: 0

    def _sleep(self, cycles):
        self.gate_us = cycles / 2000

    def work(self, device_us, host_us):
        self.clock_us, self.gate_us = self.clock_us + device_us, self.gate_us - host_us

    def Event(self, enable_timing):
        event = SimpleNamespace(query=lambda: self.gate_us <= 0)
        event.record = lambda stream: setattr(event, "at", self.clock_us)
        event.synchronize = lambda: setattr(self, "waits", self.waits + 1)
        event.elapsed_time = lambda end: (end.at - event.at) / 1000
        return event


def test_queued_readings_belong_to_their_own_calls_and_only_a_missed_gate_waits(monkeypatch):
    monkeypatch.setattr(torch, "cuda", stream := QueuedStream())
    timer = GatedTimer()
    for _ in range(2):  # the second time, with the same events
        stream.waits = 0
        readings = [timer.queue(partial(stream.work, us, host_us=30)) for us in (5, 70, 12)]
        assert stream.waits == 0
        assert [reading() for reading in readings] == pytest.approx([5, 70, 12])
    stream.waits = 0
    slow = timer.queue(partial(stream.work, 9, host_us=500))
    assert (stream.waits, slow()) == (2, pytest.approx(9))
