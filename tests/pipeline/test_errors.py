"""What goes wrong most often gives one clear line, and loses nothing."""

import ctypes.util
import json
from pathlib import Path

import pytest

from helpers.shapes import conv

MODEL = Path(__file__).parents[2] / "examples" / "models" / "conv_dgrad-h100.krm"
COLLECT = ("collect", "--catalog", "conv_dgrad", "--shapes", "shapes.jsonl")


@pytest.fixture
def shapes(tmp_path):
    def write(**changes):
        (tmp_path / "shapes.jsonl").write_text(json.dumps(conv().to_json() | changes))

    write()
    return write


@pytest.mark.parametrize(
    ("device", "library", "cause"), [("hip", "amdhip64", "no ROCm"), ("cuda", "cuda", "no NVIDIA")]
)
def test_no_driver(kernelrank, shapes, device, library, cause):
    pytest.importorskip(device)
    if ctypes.util.find_library(library) or Path("/opt/rocm").exists():
        pytest.skip("this machine has the driver")
    line = kernelrank.error(*COLLECT, "--device", device, code=1)
    assert cause in line
    assert "--device cpu" in line
    assert not (kernelrank.folder / "kernelrank-store").exists()


def test_rocm_without_a_gpu(kernelrank, shapes, hip_env):
    line = kernelrank.error(*COLLECT, "--device", "hip", env=hip_env | {"STANDIN_CARDS": "0"}, code=1)
    assert "ROCm finds no GPU" in line


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"groups": 3}, "groups (3) must divide"),
        ({"filter": [9, 9]}, "larger than the padded input"),
        ({"dtype": "bf16"}, "the CPU kernels take fp32"),
    ],
)
def test_a_shape_that_cannot_be_timed(kernelrank, shapes, changes, cause):
    shapes(**changes)
    assert cause in kernelrank.error(*COLLECT, "--device", "cpu")


def test_an_unknown_revision_names_the_known_ones_and_leaves_the_store_alone(kernelrank, shapes):
    revision = kernelrank.json(*COLLECT, "--device", "cpu")["revision"]
    before = sorted(kernelrank.folder.rglob("*"))
    line = kernelrank.error("train", "--revision", "nonesuch")
    assert "unknown revision 'nonesuch'" in line
    assert revision in line
    assert sorted(kernelrank.folder.rglob("*")) == before


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b[:5000] + bytes(9) + b[5009:], bytes.hex]
)
def test_a_damaged_model(kernelrank, tmp_path, damage):
    damaged = damage(MODEL.read_bytes())
    (tmp_path / "m.krm").write_bytes(damaged if isinstance(damaged, bytes) else damaged.encode())
    (tmp_path / "requests.jsonl").write_text(json.dumps({"problem": conv(dtype="bf16").to_json()}))
    for command in (("sort", "m.krm", "requests.jsonl"), ("serve", "m.krm", "--port", 0)):
        assert "m.krm is damaged" in kernelrank.error(*command)
