"""The built-in Triton catalogs: what they serve, and their results in an interpreter and on a real GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from helpers.faults import stored_rows
from helpers.shapes import NUMPY, awkward, conv, covering, gemm
from kernelrank.backends.compiled.launcher import Launcher
from kernelrank.backends.compiled.lookup import open_built, read_catalog
from kernelrank.core.records.plan import Values
from kernelrank.devices.discovery import open_device

pytestmark = pytest.mark.parametrize("op", NUMPY)

TOLERANCE = {"bf16": 2**-8, "fp16": 2**-10}


def past_32_bits(op):
    """Each has a tensor of over 2^31 elements."""
    if op == "gemm":
        sizes = [(70_000, 33_000, 24, "NN"), (70_000, 24, 33_000, "TN"), (70_000, 24, 33_000, "NT")]
        plain = [gemm("bf16", m=m, n=n, k=k, trans=trans) for m, n, k, trans in sizes]
        return [*plain, gemm("bf16", m=1024, n=1024, k=32, batch=2100, trans="TT")]
    sizes = {"n": 700, "input": [224, 224], "pad": [1, 1]}
    channels = [(64, 16, 1), (3, 64, 1), (64, 64, 8), (64, 64, 64)]
    return [conv(op, "bf16", c=c, k=k, groups=groups, **sizes) for c, k, groups in channels]


def large_filters(op):
    depthwise = {"n": 2, "c": 40, "k": 40, "groups": 40, "input": [19, 37]}
    sizes = [] if op == "gemm" else [9, 13, 31]
    return [conv(op, "bf16", filter=[size] * 2, pad=[size // 2] * 2, **depthwise) for size in sizes]


@pytest.mark.exhaustive
def test_every_problem_has_an_instance_and_every_instance_a_problem(op):
    catalog = read_catalog(op, "gfx950")
    problems = awkward(op, "fp16", 400, seed=2) + past_32_bits(op) + large_filters(op)
    assert [p for p, served in zip(problems, catalog.serves(problems), strict=True) if not served.any()] == []
    used = catalog.serves(covering(catalog, "bf16")).any(0)
    idle = [i for i, serves in zip(catalog.instances, used, strict=True) if not serves]
    assert [i.label for i in idle if i.knobs["element"] == "bf16"] == []


def test_an_unsupported_type_or_layout_is_refused_with_its_reason(op):
    catalog = read_catalog(op, "gfx950")
    if op == "gemm":
        assert "bf16 or fp16" in catalog.why_none(gemm("fp8"))
        assert "packed c" in catalog.why_none(gemm("bf16", ldc=24))
    else:
        assert "bf16 or fp16" in catalog.why_none(conv(op, "fp32"))
        assert "channels-last" in catalog.why_none(conv(op, "bf16", layout="NCHW"))


@pytest.mark.exhaustive
def test_each_path_matches_numpy_in_the_interpreter(op):
    pytest.importorskip("triton", reason="needs the build extra")
    command, env = [sys.executable, "-m", "helpers.interpreter", op], os.environ | {"TRITON_INTERPRET": "1"}
    lines = subprocess.check_output(command, cwd=Path(__file__).parents[1], env=env).splitlines()
    results = [json.loads(line) for line in lines]
    assert [result for result in results if not result["error"] <= TOLERANCE["fp16"]] == []
    algorithms = {instance.knobs["algorithm"] for instance in read_catalog(op, "gfx950").instances}
    assert {result["algorithm"] for result in results} == {*algorithms, "reference"}


@pytest.mark.gpu
def test_every_instance_passes_the_check_on_awkward_shapes(gpu, kernelrank, tmp_path, op):
    built = open_built(op, gpu.info.arch)
    problems = {p for dtype in TOLERANCE for p in covering(built.catalog, dtype)}
    problems |= {*past_32_bits(op), *large_filters(op)}
    (tmp_path / "shapes.jsonl").write_text("\n".join(sorted(problem.key for problem in problems)))
    summary = kernelrank.json("collect", "--catalog", op, "--shapes", "shapes.jsonl")
    rows = stored_rows(tmp_path / "kernelrank-store")
    assert [(r["instance"], r["problem"], r["reason"]) for r in rows if r["status"] != "ok"][:5] == []
    assert summary["problems"] == len(problems)
    assert {row["instance"] for row in rows} == set(built.plans)
    print(f"{op}: {len(built.plans)} instances passed on {len(problems)} problems, {len(rows)} pairs")


@pytest.mark.gpu
def test_results_match_pytorch(gpu, op):
    torch = pytest.importorskip("torch")
    from helpers.torch_oracle import TORCH, random_tensor, relative_error

    built = open_built(op, gpu.info.arch)
    launcher = Launcher(built, open_device(gpu))
    problems = [p for seed, dtype in enumerate(TOLERANCE, 1) for p in awkward(op, dtype, 35, seed)]
    for problem, served in zip(problems, built.catalog.serves(problems), strict=True):
        tensors = {
            name: random_tensor(shape, dtype) for name, (dtype, shape) in built.buffers(problem).items()
        }
        *inputs, output = tensors.values()
        # The catalogs' tensors are always 3-D, and PyTorch's are as the problem is.
        absent = (0,) * (3 - problem.variables.get("spatial_dims", 3))
        wanted = TORCH[op](problem, *(tensor[:, *absent] for tensor in inputs))
        values, limit = Values(problem.variables), TOLERANCE[problem.fields["dtype"]]
        assert served.any(), problem
        for label in (label for label, serves in zip(built.catalog.labels, served, strict=True) if serves):
            workspace = torch.empty(built.workspace_bytes(label, values), dtype=torch.uint8, device="cuda")
            output.fill_(float("nan"))
            addresses = {name: t.data_ptr() for name, t in (tensors | {"workspace": workspace}).items()}
            launcher.prepare(built.plans[label], values).run(addresses, 0)
            assert relative_error(output[:, *absent], wanted) <= limit, (label, problem)
