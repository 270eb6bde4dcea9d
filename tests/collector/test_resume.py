"""Interruptions of every kind: the same command continues, and nothing is lost or timed twice."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from helpers.faults import Bench, pairs, processes_in, wait_until
from kernelrank.core.store.store import Store


@pytest.fixture
def cpu(kernelrank):
    return Bench(kernelrank)


@pytest.mark.parametrize(("how", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_stopped_run_loses_only_the_shape_in_hand(cpu, how, code):
    arguments = cpu.held(shapes=5, at=3)
    with cpu.started(*arguments) as process:
        cpu.wait_for_hold()
        process.send_signal(how)
        errors = process.communicate(timeout=60)[1]
    assert (process.returncode, "Traceback" in errors) == (code, False)
    wait_until(lambda: not processes_in(cpu.command.folder), 30)
    cpu.assert_whole(3)
    cpu.release()
    assert [cpu.run(*arguments)["timed"] for _ in range(2)] == [4, 0]
    cpu.assert_whole(5)


def test_a_gpus_rows_are_written_while_it_times_the_next_shape(kernelrank, hip_env):
    gpu = Bench(kernelrank, "hip", hip_env)
    arguments = gpu.held(shapes=5, at=3)
    with gpu.started(*arguments) as process:
        gpu.wait_for_hold()
        wait_until(lambda: len(pairs(gpu.store)) == 6)
        process.kill()
    wait_until(lambda: not processes_in(gpu.command.folder), 30)
    gpu.release()
    assert [gpu.run(*arguments)["timed"] for _ in range(2)] == [4, 0]
    gpu.assert_whole(5)


def test_a_worker_that_is_killed_once_blames_no_kernel(cpu):
    with cpu.started(*cpu.held(shapes=2, at=1)) as process:
        cpu.wait_for_hold()
        (worker,) = set(processes_in(cpu.command.folder)) - {process.pid}
        os.kill(worker, signal.SIGKILL)
        cpu.release()
        assert process.wait(120) == 0
    cpu.assert_whole(2)


def test_shards_share_out_the_shapes(cpu):
    two = {"a": ("good", 20), "b": ("good", 30)}
    timed = [cpu.collect(two, "--shard", f"{k}/3", shapes=12)["timed"] for k in range(3)]
    assert sum(timed) == 24 and max(timed) < 24
    cpu.assert_whole(12)


def test_a_full_disk_is_one_clear_line_and_loses_nothing(cpu, tmp_path):
    arguments = cpu.built(cpu.arguments({"a": ("good", 20), "b": ("good", 30)}, shapes=20))
    (tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=64k tmpfs disk || exit 77; "$@"; code=$?; cp -r disk kernelrank-store; exit $code'
    command = [sys.executable, "-m", "kernelrank.cli", *arguments, "--store", "disk"]
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
    done = subprocess.run([*private, *command], cwd=tmp_path, capture_output=True, text=True)
    if done.returncode == 77 or done.stderr.startswith("unshare:"):
        pytest.skip("needs to mount a small file system in a namespace of its own")
    assert done.returncode == 1
    assert "No space left on device. Free some space" in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr and not [*cpu.store.rglob("*.tmp")]
    kept = len(cpu.rows())
    assert 0 < kept == 40 - cpu.run(*arguments)["timed"] < 40
    cpu.assert_whole(20)


@pytest.mark.exhaustive
def test_eight_writers_killed_a_hundred_times_leave_the_rows_of_an_undisturbed_run(cpu, tmp_path):
    instances = {"a": ("good", 20), "b": ("reversed", 30), "wrong": ("bad_row", 0)}
    arguments = cpu.built(cpu.arguments(instances, shapes=560))
    revision, store = cpu.run(*arguments, "--store", "undisturbed")["revision"], Store(cpu.store)
    script = Path(__file__).parents[1] / "helpers" / "doomed_writers.py"
    command, kills, seen = [sys.executable, script, *arguments, "--store", cpu.store], 0, set()
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as writers:
        for kills, _ in enumerate(writers.stdout, 1):
            if kills % 10 == 0:  # a reader and a compactor join in
                ids = store.read(revision, ["row_id"])["row_id"].to_pylist()
                assert seen <= set(ids) and len(ids) == len(set(ids))
                seen = set(ids)
                store.compact(revision)
    assert writers.returncode == 0 and kills >= 100
    assert pairs(cpu.store) == pairs(tmp_path / "undisturbed")
    assert [*cpu.store.rglob(".part-*.tmp")], "no kill landed in a write"
