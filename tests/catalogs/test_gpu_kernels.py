"""The built-in Triton kernels on a real GPU."""

import pytest

from helpers.faults import stored_rows
from helpers.shapes import awkward_convs, conv, conv_shapes
from kernelrank.catalogs.lookup import open_built
from kernelrank.core.plan import Values
from kernelrank.devices.discovery import open_device
from kernelrank.devices.launcher import Launcher

pytestmark = pytest.mark.gpu

TOLERANCE = {"bf16": 2**-8, "fp16": 2**-10}


def test_every_instance_passes_the_check_on_awkward_shapes(gpu, kernelrank, tmp_path):
    problems = [p for dtype in TOLERANCE for p in awkward_convs("conv_dgrad", dtype, 250, scale=3)]
    problems += [
        conv(dtype=dtype, n=2, c=72, k=72, groups=72, input=[19, 23], filter=[size, size], pad=[2, 3])
        for dtype in TOLERANCE
        for size in (3, 5, 7)
    ]
    past_32_bits = {"dtype": "bf16", "n": 700, "c": 64, "input": [224, 224], "filter": [3, 3], "pad": [1, 1]}
    problems += [conv(**past_32_bits, k=16), conv(**past_32_bits, k=64, groups=64)]
    (tmp_path / "shapes.jsonl").write_text("\n".join(problem.key for problem in problems))
    summary = kernelrank.json("collect", "--catalog", "conv_dgrad", "--shapes", "shapes.jsonl")
    rows = stored_rows(tmp_path / "kernelrank-store")
    assert [(r["instance"], r["problem"], r["reason"]) for r in rows if r["status"] != "ok"][:5] == []
    assert summary["problems"] == len(problems)
    assert {row["instance"] for row in rows} == set(open_built("conv_dgrad", gpu.info.arch).plans)


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_results_match_pytorch(gpu, dtype):
    torch = pytest.importorskip("torch")
    from helpers.torch_oracle import random_tensor, relative_error, torch_dgrad

    built = open_built("conv_dgrad", gpu.info.arch)
    launcher = Launcher(built, open_device(gpu))
    problems = awkward_convs("conv_dgrad", dtype, 60, seed=1)
    for problem, served in zip(problems, built.catalog.serves(problems), strict=True):
        dx, w, dy = (random_tensor(shape, dtype) for shape in conv_shapes(problem))
        wanted, values = torch_dgrad(problem, dy, w), Values(problem.variables)
        assert served.any(), problem
        for label in (label for label, serves in zip(built.catalog.labels, served, strict=True) if serves):
            workspace = torch.empty(built.workspace_bytes(label, values), dtype=torch.uint8, device="cuda")
            tensors = {"dy": dy, "w": w, "dx": dx.fill_(float("nan")), "workspace": workspace}
            launcher.prepare(built.plans[label], values).run({n: t.data_ptr() for n, t in tensors.items()}, 0)
            assert relative_error(dx, wanted) <= TOLERANCE[dtype], (label, problem)
