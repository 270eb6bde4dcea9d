"""Run by test_examples.py, in Triton's interpreter."""

import importlib
from pathlib import Path

import pytest
import torch

from helpers.torch_interpreter import allow_run_time_loops

allow_run_time_loops()

ATTENTION = {"dtype": "fp16", "batch": 2, "heads": 2, "kv_heads": 1, "seq_q": 40, "seq_k": 75, "head_dim": 16}


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("block_scale_gemm", {"m": 37, "n": 256, "k": 256}),
        ("fused_moe", {"dtype": "fp16", "tokens": 21, "experts": 3, "topk": 2, "hidden": 128, "width": 128}),
        ("attention", ATTENTION | {"causal": 1}),
        ("attention", ATTENTION | {"causal": 0}),
    ],
)
def test_an_example_matches_its_reference(name, problem, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples" / "triton")
    example = importlib.import_module(name)
    assert len(example.CONFIGS) >= 100
    assert len({str(found) for found in example.problems(300)}) == 300
    torch.manual_seed(0)
    arguments = example.inputs(problem, "cpu")
    wanted = example.reference(*arguments).float()
    for config in example.CONFIGS[len(example.CONFIGS) // 8], example.CONFIGS[-1]:
        got = example.run(*arguments, **config).float()
        assert (got - wanted).norm() < 0.01 * wanted.norm()
