"""Every instance of the built-in CPU catalogs, and each reference, against NumPy."""

import numpy as np
import pytest

from helpers.faults import stored_rows
from helpers.shapes import NUMPY, awkward, conv, gemm
from kernelrank.backends.compiled.launcher import Launcher
from kernelrank.backends.compiled.lookup import open_built
from kernelrank.core.records.plan import EXPECTED, WORKSPACE, Values
from kernelrank.devices.discovery import find_cards, open_device


@pytest.fixture(scope="module")
def cpu():
    return find_cards("cpu")[0]


@pytest.mark.parametrize("op", NUMPY)
def test_every_instance_matches_numpy(cpu, op):
    built, rng, used = open_built(op, cpu.info.arch), np.random.default_rng(0), set()
    launcher, problems = Launcher(built, open_device(cpu)), awkward(op, "fp32", 100)
    for problem, served in zip(problems, built.catalog.serves(problems), strict=True):
        assert served.any(), problem
        *inputs, output = buffers = {
            name: rng.standard_normal(shape, np.float32)
            for name, (_, shape) in built.buffers(problem).items()
        }
        wanted, values = NUMPY[op](problem, *map(buffers.get, inputs)).ravel(), Values(problem.variables)
        labels = [label for label, serves in zip(built.catalog.labels, served, strict=True) if serves]
        sizes = [built.workspace_bytes(label, values) for label in labels]
        buffers |= {EXPECTED: buffers[output], WORKSPACE: np.empty(max(sizes), np.uint8)}
        for label in ["reference", *labels]:
            buffers[output][:], buffers[WORKSPACE][:] = np.nan, 0xFF
            launch = launcher.prepare(built.plans.get(label) or built.helpers[label], values)
            launch.run({name: array.ctypes.data for name, array in buffers.items()}, 0)
            error = np.abs(buffers[output].ravel() - wanted).max()
            assert error <= 1e-5 * np.abs(wanted).max(), (label, problem)
        used.update(labels)
    assert used == set(built.catalog.labels)


@pytest.mark.parametrize("op", NUMPY)
def test_no_instance_strays_outside_its_buffers(kernelrank, tmp_path, op):
    problems = awkward(op, "fp32", 28, seed=1)
    (tmp_path / "shapes.jsonl").write_text("\n".join(problem.key for problem in problems))
    summary = kernelrank.json("collect", "--catalog", op, "--shapes", "shapes.jsonl", "--device", "cpu")
    rows = stored_rows(tmp_path / "kernelrank-store")
    assert summary["problems"] == len(problems)
    assert {(row["status"], row["reason"] or "") for row in rows} == {("ok", "")}


@pytest.mark.parametrize(
    ("problem", "reason"),
    [
        (conv("conv_fwd", "bf16"), "take fp32"),
        (conv("conv_wgrad", layout="NCHW"), "channels-last"),
        (gemm(ldc=24), "packed c"),
        (gemm(trans="TN", k=32, lda=16), "shorter than a column"),
    ],
)
def test_an_unsupported_problem_is_refused_with_its_reason(cpu, problem, reason):
    assert reason in open_built(problem.op, cpu.info.arch).catalog.why_none(problem)
