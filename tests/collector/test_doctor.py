"""`doctor` on healthy and sick nodes."""

import json
import os
from dataclasses import replace

import pytest

from helpers.faults import Bench
from kernelrank.collector.doctor.findings import card_findings
from kernelrank.collector.doctor.readings import Readings
from kernelrank.collector.doctor.users import other_users
from kernelrank.core.records.device import DeviceInfo
from kernelrank.devices.base import Card

HEALTHY = Readings(
    small=[100.0] * 16, large=[400.0] * 16, delayed=[101.0] * 16, wall_us=7000, probes=[9.0] * 40
)


def verdicts(result):
    return {(entry["check"], entry["card"].partition(" ")[0]): entry["verdict"] for entry in result["checks"]}


def test_a_healthy_node_passes_and_no_store_is_made(bench):
    result = bench.run("doctor", "--device", bench.device, "--seconds", "0.1")
    checks = [check for check, _ in verdicts(result)]
    assert checks == ["store", "runtime", "cards", "users", "kernels", "probe", "timer", "drift"]
    assert result["ok"] and not bench.store.exists()


def test_the_probe_builds_without_a_warning(kernelrank):
    assert "warning:" not in kernelrank("doctor", "--device", "cpu", "--seconds", "0.1").stderr


def test_a_broken_card_a_dead_timer_and_a_bad_store_each_fail(kernelrank, either_hip_env, tmp_path):
    bench = Bench(kernelrank, "hip", either_hip_env)
    catalog = bench.built(bench.arguments({"good": ("good", 1)}))[2]
    (tmp_path / "broken1").touch()
    env = {"STANDIN_CARDS": "2", "STANDIN_BROKEN": str(tmp_path / "broken"), "STANDIN_DEAD_TIMER": "1"}
    result = bench.run(
        "doctor", "--seconds", "0.1", "--catalog", catalog, "--store", "broken1/s", env=env, code=1
    )
    failed = [key for key, verdict in verdicts(result).items() if verdict == "failed"]
    assert failed == [("store", ""), ("timer", "hip:0"), ("probe", "hip:1")]


def test_under_plain_srun_the_granted_card_is_found_and_one_without_a_name_is_a_warning(kernelrank, hip_env):
    masks = {"STANDIN_CARDS": "4", "ROCR_VISIBLE_DEVICES": "3", "CUDA_VISIBLE_DEVICES": "3"}
    result = kernelrank.json(
        "doctor", "--seconds", "0.1", env=hip_env | masks | {"STANDIN_NAME": "AMD Radeon Graphics"}
    )
    assert (verdicts(result)["cards", ""], verdicts(result)["timer", "hip:0"]) == ("warning", "ok")
    assert result["checks"][-1]["card"] == "hip:0 (0000:a3:00.0)"


def test_a_mask_that_leaves_no_card_fails(kernelrank, hip_env):
    done = kernelrank("doctor", "--json", env=hip_env | {"ROCR_VISIBLE_DEVICES": "5"}, code=1)
    assert "ROCR_VISIBLE_DEVICES='5' leaves no card" in json.loads(done.stdout)["checks"][-1]["text"]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"probes": [9.0] * 10 + [90.0] + [9.0] * 29}, []),
        ({"probes": [9 + i / 30 for i in range(40)]}, [("drift", "warning")]),
        ({"probes": [18.0] * 40}, [("probe", "warning")]),
        ({"delayed": [600.0] * 16}, [("timer", "failed")]),
        ({"wall_us": 3000}, [("timer", "failed")]),
        ({"large": [110.0] * 16}, [("timer", "warning")]),
        ({"small": [100.0] * 15 + [-1.0]}, [("timer", "warning")]),
    ],
)
def test_each_symptom_is_told_apart(change, expected):
    findings = card_findings({"healthy": HEALTHY, "other": replace(HEALTHY, **change)})
    assert [(f.check, f.verdict, f.card) for f in findings if f.verdict != "ok"] == [
        (*e, "other") for e in expected
    ]


def test_other_users_of_an_amd_card_come_from_the_kernel_driver(tmp_path):
    files = {
        "topology/nodes/0/properties": "cpu_cores_count 64\nlocation_id 0\ndomain 0\n",
        "topology/nodes/1/properties": f"location_id {0xA100}\ndomain 0\n",
        "topology/nodes/1/gpu_id": "111\n",
        "topology/nodes/2/properties": f"location_id {0xA200}\ndomain 0\n",
        "topology/nodes/2/gpu_id": "222\n",
        "proc/4242/vram_111": f"{2**30}\n",
        "proc/4242/vram_222": "0\n",
        f"proc/{os.getpid()}/vram_222": f"{2**30}\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    cards = [Card("hip", 0, f"0000:a{i}:00.0", DeviceInfo("card"), "", 0) for i in (1, 2, 3)]
    assert [other_users(card, tmp_path) for card in cards] == [["process 4242 holds 1,024 MiB"], [], None]


def test_other_users_of_an_nvidia_card_come_from_nvidia_smi(tmp_path, monkeypatch):
    card = Card("cuda", 0, "GPU-1", DeviceInfo("card"), "", 0)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert other_users(card) is None
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU-1, 77, 500'; echo 'GPU-2, 78, 600'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert other_users(card) == ["process 77 holds 500 MiB"]


def test_a_mistyped_catalog_is_bad_input_and_no_fault_of_the_node(kernelrank):
    assert "there is no catalog 'conv_dgard'" in kernelrank.error("doctor", "--catalog", "conv_dgard")
