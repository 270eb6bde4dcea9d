"""The runner against the stand-in bench, whose kernels really crash and hang."""

import gc
import os
from collections import Counter
from dataclasses import replace

import pytest

from helpers.hipdnn_tree import NAME, Bench, Descriptors, dgrad, id_of
from kernelrank.collector.runner import Task
from kernelrank.core.errors import InputError, KernelrankError
from kernelrank.devices.base import DeviceError, Unavailable
from kernelrank.hipdnn.bench.discovery import find_bench, make_setup

BAD = "bf16_mem_128x32_v8"
PROBE = dgrad(n=1, c=4, k=4)


@pytest.fixture
def tree(tmp_path):
    return Descriptors(tmp_path, packaged=True)


@pytest.fixture
def bench(tree, tmp_path, monkeypatch):
    def no_runtime(choice):
        raise Unavailable("no HIP runtime")

    monkeypatch.setattr("kernelrank.hipdnn.bench.discovery.find_cards", no_runtime)  # on a GPU machine too
    for name in ("HIP", "ROCR", "CUDA"):
        monkeypatch.delenv(f"{name}_VISIBLE_DEVICES", raising=False)
    bench = Bench(tmp_path, tree.root)
    for name, value in bench.env.items():
        monkeypatch.setenv(name, value)
    return bench


def set_up(device="auto", root=None, timeout_s=30, problems=(PROBE,)):
    return make_setup(*find_bench("hipdnn_bench", NAME, root, (), timeout_s), device, problems)


class Worker:
    def __init__(self, bench, **options):
        self.bench, self.setup = bench, set_up(**options)
        self.runner = self.setup.open(self.setup.cards[0])

    def measure(self, problem=None, labels=None, **behaviour):
        self.bench.set_up(**behaviour)
        task = Task(problem or dgrad(), labels or self.setup.revision.catalog.labels)
        rows = self.runner.measure(task, lambda label: None)
        assert len(rows) == len({row.instance for row in rows})
        return {row.instance: row for row in rows}

    @property
    def sweeps(self):
        return sum("--sweep" in entry["arguments"] and not entry["kernel"] for entry in self.bench.log)


def not_ok(rows):
    return {label: row.status for label, row in rows.items() if row.status != "ok"}


def test_one_process_times_a_graph_whatever_the_candidate_limit(bench, monkeypatch):
    monkeypatch.setenv("HIPDNN_INGESTOR_CANDIDATE_LIMIT", "2")
    worker = Worker(bench)
    rows = worker.measure(page=5)
    assert (len(rows), not_ok(rows), worker.sweeps) == (18, {}, 1)
    assert {(row.candidates, row.samples, row.flags) for row in rows.values()} == {(18, 5, "")}
    assert worker.measure(dgrad(layout="NCHW")) == {}


def test_with_no_time_kernels_are_only_listed(bench):
    worker = Worker(bench)
    rows = worker.runner.measure(Task(dgrad(), (BAD, "bf16_dw3_w4"), seconds=0), lambda label: None)
    assert [(row.instance, row.status, row.candidates) for row in rows] == [(BAD, "skipped", 18)]
    assert not bench.launched


def test_a_subset_is_pinned_and_a_new_kernel_keeps_company_until_it_has_agreed(bench):
    worker, wanted = Worker(bench), (BAD, "bf16_compv3_32x32_v8")
    rows = worker.measure(labels=wanted, faults={BAD: "wrong"})
    assert set(rows) == set(wanted) and not_ok(rows) == {BAD: "wrong"} and len(bench.launched) < 18
    worker.measure(labels=wanted)
    rows = worker.measure(dgrad(n=2), wanted)
    assert sorted(bench.launched) == sorted(wanted)
    assert {(row.flags, row.candidates) for row in rows.values()} == {("unchecked", 18)}


@pytest.mark.parametrize(
    ("fault", "status"),
    [
        ("crash", "crashed"),
        ("sticky", "refused"),
        ("decline", "refused"),
        ("killed", "killed"),
        ("wrong", "wrong"),
    ],
)
def test_one_kernel_is_blamed_and_the_rest_are_timed(bench, fault, status):
    rows = Worker(bench).measure(faults={BAD: fault})
    assert len(rows) == 18 and not_ok(rows) == {BAD: status}
    assert rows[BAD].reason and sum(not row.flags for row in rows.values()) > 12


def test_a_kernel_that_crashed_runs_alone_from_then_on(bench):
    worker = Worker(bench)
    assert "Memory access fault" in worker.measure(faults={BAD: "crash"})[BAD].reason
    assert not_ok(worker.measure(dgrad(n=2), faults={BAD: "crash"})) == {BAD: "crashed"}
    assert Counter(bench.launched)[BAD] == 1
    worker.measure(dgrad(n=3))
    worker.measure(dgrad(n=4))
    assert worker.sweeps == 1


def test_a_hang_is_cut_off_and_leaves_no_process(bench):
    worker = Worker(bench, timeout_s=1.5)
    wanted = ("bf16_dw3_w4", "bf16_dw3_w16")
    rows = worker.measure(dgrad(groups=64), wanted, faults={wanted[0]: "hang"})
    assert set(rows) == set(wanted) and not_ok(rows) == {wanted[0]: "timeout"}
    for pid in {entry["pid"] for entry in bench.log}:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_a_graph_that_does_not_fit_is_skipped_after_a_few_tries_and_blames_no_kernel(bench):
    worker = Worker(bench)
    rows = worker.measure(memory=100_000)
    assert len(rows) == 18 and worker.sweeps < 18
    assert all(row.status == "skipped" and "Out of device memory" in row.reason for row in rows.values())


def test_a_card_on_which_nothing_runs_fails_its_probe(bench):
    with pytest.raises(DeviceError, match="runs no kernel on this card"):
        Worker(bench).measure(broken=["0"])


def test_each_worker_uses_the_card_that_it_was_granted(bench, monkeypatch):
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "0,3,4,5")
    assert [card.address for card in set_up().cards] == ["gpu-0", "gpu-3", "gpu-4", "gpu-5"]
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "1,3")
    setup = set_up("hip:1")
    bench.set_up()
    setup.open(setup.cards[0]).probe()
    assert setup.cards[0].address == "gpu-5" and {entry["card"] for entry in bench.log} == {"5"}
    with pytest.raises(InputError, match="no hip:2"):
        set_up("hip:2")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "")
    with pytest.raises(KernelrankError, match="leaves no GPU"):
        set_up()


def test_a_source_tree_must_describe_the_build_that_the_bench_loads(bench, tmp_path):
    source = Descriptors(tmp_path / "source")
    assert len(set_up(root=source.root).revision.catalog.instances) == 22
    source.remove_kernels(["bf16_mem_32x32_v1"])
    with pytest.raises(InputError, match="not a selectable kernel"):
        set_up(root=source.root)
    source.renew_engine_id()
    with pytest.raises(InputError, match="build hipDNN again"):
        set_up(root=source.root)


def test_a_source_tree_is_tried_if_no_packaged_one_is_known(tree, bench, tmp_path, monkeypatch):
    source = Descriptors(tmp_path / "source")
    with source.edit("ued") as ued:
        del ued["knobs"]
    monkeypatch.delenv("HIPDNN_DESCRIPTOR_DIR")
    assert len(set_up(root=source.root).bench.enumerate(dgrad()).candidates) == 18
    bench.set_up(installed=str(tree.root), packaged_only=True)
    assert find_bench("hipdnn_bench", NAME, source.root)[0].serves([dgrad()]) == [True]
    assert not set_up(root=source.root).bench.env


def test_without_descriptors_the_catalog_is_what_the_bench_lists(bench):
    found, _ = find_bench("hipdnn_bench", NAME, None)
    catalog = make_setup(found, None, "auto", [PROBE, dgrad(groups=64)]).revision.catalog
    assert len(catalog.instances) == 8 and catalog[id_of("bf16_dw3_w4")].knobs["block_w"] == 4


def test_what_cannot_work_is_said_at_the_start(bench):
    found, engine = find_bench("hipdnn_bench", None, None)
    assert found.serves([dgrad(), dgrad(dtype="fp16")]) == [True, False]
    with pytest.raises(InputError, match=r"serves none.*not applicable"):
        set_up(problems=[dgrad(dtype="fp16")])
    with pytest.raises(InputError, match="did not print hipdnn_bench's JSON"):
        make_setup(replace(found, executable="echo"), engine, "auto", [PROBE])
    with pytest.raises(InputError, match="--bench"):
        find_bench("no_such_bench", NAME, None)
    with pytest.raises(InputError, match="runs on HIP"):
        set_up("cpu")


def test_kernels_that_share_their_knobs_are_timed_from_a_copy_of_the_tree(tree, bench, caplog):
    with tree.edit("ued") as ued:
        ued["knobs"].remove("tile_n")
        ued["knobs"].remove("tile_m")
    before, worker = tree.snapshot(), Worker(bench)
    rows = worker.measure(faults={BAD: "crash"})
    assert (len(rows), not_ok(rows)) == (18, {BAD: "crashed"})
    assert "list tile_m, tile_n among the knobs" in caplog.text and tree.snapshot() == before
    assert "tile_n" not in worker.setup.revision.catalog.knob_names
    with pytest.raises(InputError, match=r"lists no kernel.*Ambiguous.*--descriptors"):
        make_setup(replace(worker.setup.bench, env={}), None, "auto", [dgrad(dtype="fp16"), PROBE])
    copy = worker.setup.bench.tree.root
    del worker
    gc.collect()
    assert not copy.exists()
