"""Kernels that lie: each is rejected at the timed shape, and harms no other."""

from helpers.faults import Bench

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


def test_a_winner_that_is_right_only_once_is_rejected(kernelrank):
    bench = Bench(kernelrank)
    bench.collect({"good": ("good", 500), "sometimes": ("sometimes", 5)})
    assert bench.statuses() == {"good": "ok", "sometimes": "wrong"}
    assert bench.by_label()["good"]["samples"] >= 5


def test_a_plans_zero_fill_counts_in_its_time(kernelrank):
    bench = Bench(kernelrank)
    arguments = bench.arguments({"plain": ("good", 20), "filling": ("good", 20)})
    head, _, tail = arguments[2].read_text().rpartition("workspace = 64\npriority = -1\nsteps = [")
    fill = 'workspace = "2**24"\nsteps = [{ zero = "workspace", bytes = "2**24" }, '
    arguments[2].write_text(head + fill + tail)
    bench.run(*arguments)
    rows = bench.by_label()
    assert rows["filling"]["time_us"] > 3 * rows["plain"]["time_us"]
