"""The HIP path: real gfx950 code objects, through the real hip-python, into the stand-in runtime."""

import json
import os
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from helpers.faults import stored_rows
from helpers.shapes import conv
from kernelrank.backends.compiled.built import load_built
from kernelrank.backends.compiled.builtin import builtin_names
from kernelrank.backends.compiled.lookup import read_catalog

TESTS = Path(__file__).parents[1]

# The matrix instructions for 16-bit types, by their opcodes in the VOP3P encoding, whose top nine bits are 0x1A7.
MFMA_OPCODES = {0x35, 0x37, 0x4C, 0x4D, 0x54, 0x55, 0x60, 0x61}


def small_problems(dtype, n):
    """Between them, every instance of the dgrad catalog serves one."""
    depthwise = {"c": 16, "k": 16, "groups": 16}
    odd = [{"input": [3, 4]}, {"input": [2, 2, 2], "filter": [2, 1, 2]}]
    cases = [
        {"c": 8, "k": 8, "input": [5, 4], "pad": [1, 1]},
        {"c": 16, "k": 16, "groups": 2, "input": [3, 3], "filter": [1, 1]},
        {
            "c": 6,
            "k": 10,
            "input": [7, 9],
            "stride": [2, 3],
            "dilation": [2, 1],
            "pad": [2, 0],
            "pad_end": [0, 1],
        },
        {"c": 8, "k": 8, "input": [2, 2], "filter": [8, 8], "pad": [3, 3]},
        {"c": 8, "k": 8, "input": [3, 3, 2], "filter": [2, 2, 1]},
        {"c": 32, "k": 32, "groups": 32, "input": [3, 3, 2], "filter": [2, 2, 1]},
        {"c": 32, "k": 32, "groups": 16, "input": [3, 4]},
        {"c": 3, "k": 8, "input": [2, 16], "filter": [2, 8], "stride": [2, 8]},
        *({"c": c, "k": k, **sizes} for c, k in ((17, 8), (64, 3)) for sizes in odd),
        *({**depthwise, "input": [5, 4], "filter": [f, f], "pad": [f // 2] * 2} for f in (3, 5, 7)),
    ]
    return [conv(dtype=dtype, n=n, **case) for case in cases]


def write_shapes(path, problems):
    path.write_text("\n".join(problem.key for problem in problems))
    return path


@pytest.mark.exhaustive
def test_collect_train_and_dispatch(kernelrank, hip_env, tmp_path):
    catalog = read_catalog("conv_dgrad", "gfx950")
    kinds = {}
    for instance in sorted(catalog.instances, key=lambda i: -i.knobs["tile_m"] * i.knobs["tile_n"]):
        knobs = instance.knobs
        if knobs["element"] == "fp16" and knobs["vector"] in (1, 8) and knobs["baked_filter"] < 5:
            kinds[instance.label.partition("_")[0], knobs["vector"], knobs.get("volume")] = instance.label
    rest = [
        {"label": label, "reason": "not in the sample"} for label in set(catalog.labels) - set(kinds.values())
    ]
    (tmp_path / "rest.json").write_text(json.dumps(rest))
    kernelrank("build", "conv_dgrad", "--arch", "gfx950", "--out", "built", "--exclude", "rest.json")

    seen = write_shapes(tmp_path / "seen.jsonl", [p for n in (1, 2, 4) for p in small_problems("fp16", n)])
    summary = kernelrank.json(
        "collect", "--catalog", "built", "--shapes", seen, "--device", "hip", env=hip_env
    )
    assert (summary["problems"], summary["failed"]) == (45, 0)
    assert {row["instance"] for row in stored_rows(tmp_path / "kernelrank-store")} == set(kinds.values())

    kernelrank("train", "--revision", "latest", "--holdout", 0, "--out", "model.krm")
    unseen = write_shapes(tmp_path / "unseen.jsonl", small_problems("fp16", 3))
    command = [
        sys.executable,
        "-m",
        "helpers.hip_dispatch",
        tmp_path / "built",
        tmp_path / "model.krm",
        unseen,
    ]
    lines = subprocess.check_output(command, cwd=TESTS, env=os.environ | hip_env).splitlines()
    assert [(r["source"], r["error"] < 2**-10) for r in map(json.loads, lines)] == [("model", True)] * 15


def has_mfma(image):
    words = struct.unpack_from(f"<{len(image) // 4}I", image)
    return any(word >> 23 == 0x1A7 and word >> 16 & 0x7F in MFMA_OPCODES for word in words)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", builtin_names())
def test_every_gfx950_instance_compiles(kernelrank, hip_env, name):
    """The build itself refuses a kernel whose arguments do not lie where the launcher packs them."""
    result = kernelrank.json("build", name, "--arch", "gfx950", "--out", "built")
    assert result["failed"] == []
    built = load_built(kernelrank.folder / "built")
    assert len(built.dropped) < len(built.plans) / 10
    for instance in built.catalog.instances:
        images = [built.code_object(built.kernels[s.kernel]) for s in built.plans[instance.label] if s.kernel]
        if instance.knobs["algorithm"] in ("igemm", "pointwise", "folded", "gemm"):
            assert any(has_mfma(image.read_bytes()) for image in images), instance.label
        assert instance.knobs["shared_bytes"] <= 160 * 1024


@pytest.mark.exhaustive
def test_every_gfx950_dgrad_instance_launches(kernelrank, hip_env, tmp_path):
    """The stand-in reads each code object's layout for itself, and refuses a launch that differs from it."""
    shapes = write_shapes(tmp_path / "s.jsonl", small_problems("bf16", 1) + small_problems("fp16", 1))
    kernelrank("build", "conv_dgrad", "--arch", "gfx950", "--out", "built")
    kernelrank("collect", "--catalog", "built", "--shapes", shapes, "--device", "hip", env=hip_env)
    rows, catalog = stored_rows(tmp_path / "kernelrank-store"), load_built(tmp_path / "built").catalog
    assert {(row["instance"], row["status"]) for row in rows} == {(label, "ok") for label in catalog.labels}
    for element in ("bf16", "fp16"):
        assert sum(instance.knobs["element"] == element for instance in catalog.instances) >= 200
