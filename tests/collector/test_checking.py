"""Kernels that lie: each is rejected at the timed shape, and harms no other."""

import ctypes
import json

import pytest

from helpers.faults import Bench, matvec, misbehave
from helpers.modelled_device import ModelledDevice, in_process
from kernelrank.collector import rig

HONEST = {"good": ("good", 40), "reversed": ("reversed", 50), "atomic": ("atomic", 60)}


def test_fast_cheats_are_rejected_and_other_summation_orders_pass(bench):
    cheats = ["drop_tail", "first_group", "bad_row", "one_nan", "flush_tiny", "nothing"]
    summary = bench.collect(HONEST | {mode: (mode, 0) for mode in cheats}, scale=1e-5)
    rows = bench.by_label()
    assert bench.statuses() == dict.fromkeys(HONEST, "ok") | dict.fromkeys(cheats, "wrong")
    assert all(rows[cheat]["time_us"] is None for cheat in cheats)
    assert rows["nothing"]["reason"] == "it left output unwritten: 18 of 18 elements"
    assert rows["bad_row"]["reason"] == "its result differs from the reference: 1 of 18 elements"
    # A cheat's time is no best time either, or the honest ones would have been dropped as hopeless.
    assert rows["good"]["samples"] >= 5
    assert (summary["failed"], summary["requested"]["measured"]) == (6, 3)


def test_stray_writes_are_flagged_and_the_next_kernel_sees_clean_data(bench):
    vandals = {
        "into_input": "it wrote into or beside an input",
        "past_end": "it wrote outside its output",
        "copies_guard": "it wrote outside its output",
        "past_workspace": "it wrote outside its workspace",
    }
    bench.collect({mode: (mode, 0) for mode in vandals} | {f"good{i}": ("good", 20) for i in range(8)})
    assert {
        label: row["reason"] for label, row in bench.by_label().items() if row["status"] != "ok"
    } == vandals


def failures(bench):
    """What precedes the colon in the reason of each row that has no time."""
    return {
        label: row["reason"].partition(":")[0] for label, row in bench.by_label().items() if row["reason"]
    }


def test_a_kernel_that_relies_on_what_its_last_launch_left_never_wins(bench):
    reused, differs = "on buffers that its last launch had used ", "its result differs from the reference"
    cheats = {
        "trusts_workspace": reused + differs,
        "trusts_output": reused + differs,
        "trusts_both": reused + differs,
        "replays_workspace": reused + differs,
        "replays_first": reused + differs,
    }
    slower = {mode: (mode, 400) for mode in [*cheats, "rests_when_right"]}
    bench.collect({"good": ("good", 300)} | slower)
    assert failures(bench) == cheats
    assert bench.by_label()["rests_when_right"]["time_us"] > 300  # it is right, and gets its real time


def test_a_kernel_that_remembers_its_inputs_gets_no_time(bench):
    bench.collect({"good": ("good", 3000), "memoises": ("memoises", 1000)})
    assert failures(bench) == {"memoises": "it is quick only on inputs that it has seen"}


@pytest.mark.parametrize(
    ("mode", "where"),
    [
        ("late_input", "into or beside an input"),
        ("late_expected", "into or beside an input"),
        ("late_past_end", "outside its output"),
        ("late_past_workspace", "outside its workspace"),
    ],
)
def test_one_stray_write_during_timing_fails_its_own_kernel_and_no_other(bench, mode, where):
    bench.collect({f"good{i}": ("good", 300) for i in range(6)} | {mode: (mode, 310)})
    assert failures(bench) == {mode: f"on a later launch it wrote {where}"}


@pytest.mark.parametrize("cost_us", [5, 510, 3000], ids=["winner", "runner-up", "far behind"])
def test_a_kernel_that_is_right_only_sometimes_is_rejected_wherever_it_ranks(bench, cost_us):
    flaky = {mode: (mode, cost_us) for mode in ("sometimes", "alternates")}
    bench.collect({f"good{i}": ("good", 500) for i in range(4)} | flaky)
    assert {label: status for label, status in bench.statuses().items() if status != "ok"} == dict.fromkeys(
        flaky, "wrong"
    )
    assert max(row["samples"] for row in bench.rows()) >= 5


def test_a_kernel_that_failed_on_reused_buffers_is_checked_so_on_every_problem(kernelrank):
    bench = Bench(kernelrank)
    with in_process():
        bench.collect({f"k{i}": ("good", 20) for i in range(4)} | {"slow": ("trusts_both", 90)}, shapes=3)
    assert [row["status"] for row in bench.rows() if row["instance"] == "slow"] == ["wrong"] * 3


def test_a_kernel_that_has_passed_cannot_replay_its_result_on_a_later_problem(kernelrank):
    bench = Bench(kernelrank)
    arguments = bench.arguments({"k": ("good", 20)})
    misbehave(arguments[2], "replays_first", "depth == 40")
    arguments[4].write_text("".join(json.dumps(matvec(groups=1, rows=1, depth=d)) + "\n" for d in (33, 40)))
    bench.run(*arguments)
    assert {json.loads(row["problem"])["depth"]: row["status"] for row in bench.rows()} == {
        33: "ok",
        40: "wrong",
    }


class Batching(ModelledDevice):
    synchronous = False  # so that instances are checked in batches, as on a GPU


@pytest.mark.parametrize(("launches", "blamed"), [({2}, []), ({2, 5}, ["wild"])])
def test_a_write_into_many_expected_values_harms_no_other_kernel(kernelrank, monkeypatch, launches, blamed):
    class Overwriting(Batching):
        count = 0

        def matvec_us(self, call):
            self.count += call.cost_us == 20.01
            if call.cost_us == 20.01 and self.count in launches:
                ctypes.memset(self.runner.rig.buffers["expected"], 0, 8)
            return call.cost_us

    monkeypatch.setattr(rig, "_SMALL_EXPECTED_BYTES", 0)
    bench = Bench(kernelrank)
    with in_process(Overwriting):
        bench.collect({f"good{i}": ("good", 20) for i in range(6)} | {"wild": ("good", 20.01)})
    assert list(failures(bench)) == blamed


def test_a_write_into_the_checks_own_results_fails_only_its_kernel(kernelrank):
    class Overwriting(Batching):
        def matvec_us(self, call):
            if call.cost_us == 21:
                self.fill(self.runner.rig._results, 0, 256, 0)
            return call.cost_us

    bench = Bench(kernelrank)
    with in_process(Overwriting):
        bench.collect({f"good{i}": ("good", 20) for i in range(6)} | {"wild": ("good", 21)})
    assert failures(bench) == {"wild": "it wrote outside its buffers"}


def test_a_plans_zero_fill_counts_in_its_time(kernelrank):
    bench = Bench(kernelrank)
    arguments = bench.arguments({"plain": ("good", 20), "filling": ("good", 20)})
    head, _, tail = arguments[2].read_text().rpartition("workspace = 64\npriority = -1\nsteps = [")
    fill = 'workspace = "2**24"\nsteps = [{ zero = "workspace", bytes = "2**24" }, '
    arguments[2].write_text(head + fill + tail)
    with in_process():
        bench.run(*arguments)
    rows = bench.by_label()
    assert rows["plain"]["time_us"] == pytest.approx(20)
    assert rows["filling"]["time_us"] == pytest.approx(20 + 2**24 / ModelledDevice.BYTES_PER_US, abs=0.01)
