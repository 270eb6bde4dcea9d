"""Run by test_kernel.py, in Triton's interpreter."""

import copy
import json

import pytest
import torch
import triton
import triton.language as tl

import kernelrank as kr
from kernelrank.backends.python.launch_log import LaunchLog
from kernelrank.backends.python.source import source_digest
from kernelrank.core.store.store import Store
from kernelrank.serving.traffic.audits import REPORT_S
from kernelrank.serving.traffic.reporter import reporter_for
from kernelrank.serving.traffic.served import read_served

CONFIGS = [triton.Config({"BLOCK": block}) for block in (64, 16, 32, 128)]
X = torch.arange(100.0)


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELRANK_STORE", str(tmp_path))
    return Store()


@triton.jit
def add(x, out, n, stride, BLOCK: tl.constexpr, WRONG: tl.constexpr, EVEN: tl.constexpr):
    tl.static_assert(BLOCK != 8)
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if BLOCK != WRONG:
        tl.atomic_add(out + i, tl.load(x + i * stride, i < n), i < n)


def launch(kernel, x, out, wrong=0, **more):
    kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, out, len(x), 1, WRONG=wrong, **more)
    return out


def once(call, quantiles):
    call()
    return [1.0] * 3


def test_it_has_tritons_keys_hooks_and_attributes():
    def observe(decorator):
        events = []
        configs = [
            triton.Config({"BLOCK": b}, pre_hook=lambda named: events.append("own")) for b in (64, 16, 32)
        ]
        kernel = decorator(
            configs,
            ["n", "absent"],
            {
                "early_config_prune": lambda configs, named, **more: configs[
                    : 2 + (named["n"] != 100 or more["WRONG"])
                ]
            },
            pre_hook=lambda named, reset_only=False: events.append(("pre", reset_only, *sorted(named))),
            post_hook=lambda named, exception: events.append(("post", exception)),
            do_bench=once,
        )(add)
        launch(kernel, X, torch.zeros(100), EVEN=False)
        launch(kernel, X, torch.zeros(100), EVEN=False)
        assert isinstance(kernel, triton.runtime.Autotuner) and kernel.best_config in configs[:2]
        assert kernel.warmup(X, X, 100, 1, WRONG=0, EVEN=False, grid=(1,)) == [None] * 2
        assert list(copy.copy(kernel).configs_timings.values()) == [[1.0] * 3] * 2 and kernel.bench_time > 0
        return list(kernel.cache), events[:3], events[-3:], kernel.base_fn, kernel.arg_names

    assert observe(kr.autotune) == observe(triton.autotune)


@pytest.mark.parametrize("inside", [False, True])
def test_it_stacks_with_heuristics_and_accumulates_once(inside, store):
    even = triton.heuristics({"EVEN": lambda named: named["n"] % named.get("BLOCK", 2) == 0})
    tune = kr.autotune(
        [{"BLOCK": 64, "num_warps": 2}, {"BLOCK": 32}], ["n"], warmup=1, rep=1, use_cuda_graph=True
    )
    kernel = tune(even(add)) if inside else even(tune(add))
    if not inside:
        kernel.warmup(torch.float32, torch.float32, 100, 1, WRONG=0, grid=(1,))
        assert not kernel.fn.cache
    assert launch(kernel, X, torch.ones(100)).equal(X + 1)
    launches = LaunchLog(store.folder(*store.ids())).read_new()
    assert sorted(some[0].grid for some in launches.values()) == [(2,), (4,)]


def test_reset_to_zero_and_restore_value_do_not_hide_a_wrong_config(store):
    for options, wanted in ({"reset_to_zero": ["out"]}, X), ({"restore_value": ["out"]}, X + 1):
        configs = [*CONFIGS, triton.Config({"BLOCK": 8}, num_warps=len(store.ids()) + 1)]
        kernel = kr.autotune(configs, ["n"], **options)(add)
        assert launch(kernel, X, torch.ones(100), wrong=64, EVEN=False).equal(wanted)
        rows = store.read(store.revision("latest").id).to_pylist()
        failed = {row["instance"].split(",")[0]: row["status"] for row in rows if row["status"] != "ok"}
        assert failed == {"BLOCK=64": "wrong", "BLOCK=8": "refused"}


def test_rows_state_the_sizes_that_the_key_leaves_out(store):
    launch(kr.autotune(CONFIGS, [])(add), X, torch.zeros(100).double(), EVEN=False)
    (problem,) = set(store.read(*store.ids())["problem"].to_pylist())
    assert json.loads(problem) == {
        "op": "add",
        "n": 100,
        "WRONG": 0,
        "EVEN": False,
        "dtype": "fp32",
        "dtypes": "out:fp64",
    }
    later = kr.autotune(CONFIGS, [])(add)
    launch(later, X[:50], torch.zeros(50).double(), EVEN=False)
    assert later.tuning.last.source == "store"
    launch(later, X[:50], torch.zeros(50), EVEN=False)
    assert later.tuning.last.source == "timed"


def test_a_kernels_digest_follows_the_kernels_that_it_calls():
    def make(factor):
        @triton.jit
        def helper(x):
            return x * factor

        @triton.jit
        def outer(x):
            tl.store(x, helper(tl.load(x)))

        return outer

    assert source_digest(make(tl.constexpr(2))) == source_digest(make(tl.constexpr(2)))
    assert source_digest(make(tl.constexpr(2))) != source_digest(make(tl.constexpr(3)))


def test_tuning_leaves_gradients_as_one_call_would():
    @kr.autotune([{"parts": 1}, {"parts": 2}], ["x"])
    def work(x, out, parts):
        out += x * x
        return out

    x = torch.full((4,), 3.0, requires_grad=True)
    work(x, torch.zeros(4)).sum().backward()
    assert x.grad.tolist() == [6.0] * 4


def test_torch_compile_traces_the_chosen_config_and_not_the_tuner():
    @kr.autotune([{"parts": 1}, {"parts": 2}], ["rows"])
    def work(rows, x, parts):
        return torch.cat([part.sin() for part in x.chunk(parts)])

    def model(x):
        return work(len(x), x) + 1

    assert torch.compile(model, backend="eager")(X).equal(X.sin() + 1)
    assert work.tuning.last.source == "timed"
    torch.compiler.reset()
    assert torch.compile(model, backend="eager", fullgraph=True)(X).equal(X.sin() + 1)


def test_a_kernels_launches_are_reported_and_its_policy_holds(tmp_path):
    (policy := tmp_path / "policy.toml").write_text('[[ban]]\ninstance = "BLOCK=64*"')
    kernel = kr.autotune(CONFIGS, ["n"], do_bench=once, report=tmp_path, policy=policy)(add)
    for _ in range(3):
        assert torch.equal(launch(kernel, X, torch.zeros(100), EVEN=False), X)
    assert len(kernel.tuning.last.tried) > 1 and not any("BLOCK=64" in x for x in kernel.tuning.last.tried)
    reporter_for(tmp_path, None, REPORT_S).flush()
    assert [entry[1:3] for entry in read_served(tmp_path)] == [(3, 1000.0)]
