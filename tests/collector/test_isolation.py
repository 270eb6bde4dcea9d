"""Kernels and cards that crash or hang: the right one is blamed, and the sweep goes on."""

import os
import re
import resource
from contextlib import chdir, closing
from dataclasses import replace
from pathlib import Path

import pytest

from helpers.faults import Bench, matvec, misbehave, processes_in, stored_rows, wait_until
from helpers.modelled_device import ModelledDevice, in_process
from kernelrank.backends.compiled.built import load_built
from kernelrank.collector.device_runner import DeviceSetup
from kernelrank.collector.runner import Task
from kernelrank.collector.supervisor import Supervisor
from kernelrank.core.child import Child
from kernelrank.core.errors import InputError
from kernelrank.core.store.store import Store
from kernelrank.devices.base import DeviceError, OutOfMemory
from kernelrank.devices.discovery import find_cards
from kernelrank.ops.parse import parse_problem
from kernelrank.training.data.loading import load_dataset


@pytest.fixture
def standin(kernelrank, hip_env):
    return Bench(kernelrank, "hip", hip_env)


def twenty(mode):
    return {f"k{i}": (mode if i == 7 else "good", 20 + i) for i in range(1, 21)}


@pytest.mark.parametrize("mode", ["abort", "sticky"])
def test_one_crash_blames_one_instance(bench, mode):
    summary = bench.collect(twenty(mode), shapes=2)
    assert {(row["instance"], row["status"]) for row in bench.rows() if not row["time_us"]} == {
        ("k7", "crashed")
    }
    assert (summary["rows"], summary["failed"], summary["retired"]) == (40, 2, {})


def test_a_hang_ends_in_a_timeout_and_leaves_no_process(bench):
    bench.collect(twenty("hang"), "--timeout", "4")
    assert bench.statuses() == {label: "timeout" if label == "k7" else "ok" for label in twenty("hang")}
    assert not processes_in(bench.command.folder)


@pytest.mark.exhaustive
def test_default_settings_tell_a_hang_from_a_killed_worker(kernelrank):
    bench = Bench(kernelrank)
    bench.collect({"good": ("good", 20), "hang": ("hang", 0), "killed": ("killed", 0)})
    assert bench.statuses() == {"good": "ok", "hang": "timeout", "killed": "killed"}
    assert not processes_in(kernelrank.folder)


def test_a_kernel_that_keeps_hanging_is_skipped_and_tried_again_by_the_next_run(kernelrank):
    bench, instances = Bench(kernelrank), {"good": ("good", 20), "hang": ("hang", 0)}
    asked = bench.collect(instances, "--timeout", "1", shapes=6)["requested"]
    assert (asked["pairs"], asked["measured"], asked["failed"], asked["skipped"]) == (12, 6, 5, 1)
    again = bench.collect(instances, "--timeout", "1", shapes=6)
    assert (again["timed"], again["requested"]["failed"], again["requested"]["skipped"]) == (1, 6, 0)


def test_a_card_that_fails_the_probe_is_retired_and_no_kernel_is_blamed(standin, tmp_path):
    env = {"STANDIN_CARDS": "2", "STANDIN_BROKEN": str(tmp_path / "broken")}
    summary = standin.collect_on_all(2, twenty("break_card") | {"k1": ("held", 20)}, 4, env)
    assert list(summary["retired"]) == ["hip:0 (0000:a0:00.0)"]
    assert (summary["rows"], summary["failed"]) == (80, 0)
    assert {row["card"] for row in standin.rows()} == {"0000:a1:00.0"}


def test_rows_since_the_last_good_probe_are_set_aside(standin, tmp_path):
    arguments = standin.arguments({"good": ("good", 20), "late": ("good", 20)}, shapes=3)
    misbehave(arguments[2], "break_card", "rows == 11")
    env = standin.env | {"STANDIN_BROKEN": str(tmp_path / "broken")}
    assert "no card passes the probe" in standin.command.error(*standin.built(arguments), env=env, code=1)
    assert len(list(standin.store.glob("datasets/*/part-*"))) == 2
    assert standin.rows() == []


def test_each_worker_uses_exactly_a_granted_card(standin):
    env = {"STANDIN_CARDS": "8", "ROCR_VISIBLE_DEVICES": "0,3,4,5"}
    standin.collect_on_all(4, {"good": ("held", 20)}, 4, env)
    assert {row["card"] for row in standin.rows()} == {f"0000:a{i}:00.0" for i in (0, 3, 4, 5)}


def test_a_mask_that_leaves_no_card_is_an_error_even_unasked(standin):
    arguments = standin.arguments({"good": ("good", 20)})[:-2]
    line = standin.command.error(*arguments, env=standin.env | {"ROCR_VISIBLE_DEVICES": "9"}, code=1)
    assert "ROCR_VISIBLE_DEVICES='9' leaves no card" in line
    assert not standin.store.exists()


def test_other_products_and_runtimes_get_their_own_revisions_and_are_not_pooled_unasked(standin):
    settings = [{}, {"STANDIN_CUS": "128"}, {"STANDIN_VERSION": "70300000"}, {}]
    results = [standin.collect({"good": ("good", 20)}, env=env) for env in settings]
    assert len({result["revision"] for result in results}) == 3
    assert [result["timed"] for result in results] == [1, 1, 1, 0]
    with pytest.raises(InputError, match=r"different devices.*128 CUs.*256 CUs"):
        load_dataset(Store(standin.store), [result["revision"] for result in results[:2]])


@pytest.mark.exhaustive
def test_a_sweep_of_more_kernels_than_a_process_may_load_blames_none(standin, tmp_path):
    arguments = standin.built(standin.arguments({"good": ("good", 1)}))
    built = load_built(tmp_path / "built")
    (step,), instance = built.plans["good"], built.catalog["good"]
    labels = [f"k{i}" for i in range(5000)]
    replace(
        built,
        catalog=replace(built.catalog, instances=tuple(replace(instance, label=label) for label in labels)),
        kernels={**built.kernels, **dict.fromkeys(labels, built.kernels[step.kernel])},
        plans={label: (step._replace(kernel=label),) for label in labels},
    ).save()
    standin.command(*arguments, env=standin.env | {"STANDIN_MODULE_LIMIT": "1000"})
    assert [row["status"] for row in stored_rows(standin.store)] == ["ok"] * 5000


@pytest.mark.parametrize(
    ("step", "error"),
    [
        ("load", DeviceError("hipErrorInvalidImage while loading a code object")),
        ("load", OutOfMemory("hipErrorOutOfMemory while loading a code object")),
        ("launch", OutOfMemory("hipErrorOutOfMemory while launching")),
    ],
)
def test_a_kernel_that_fails_to_load_is_tried_again_by_each_run_until_it_does(kernelrank, step, error):
    class Failing(ModelledDevice):
        def load(self, path, kernel):
            if step == "load" and self.name_of(kernel) == "matvec":
                raise error
            return super().load(path, kernel)

        def matvec_us(self, call):
            raise error

    bench, two = Bench(kernelrank), {"a": ("good", 20), "b": ("good", 30)}
    with in_process(Failing):
        for _ in range(2):
            summary = bench.collect(two, shapes=2, code=1)
            assert (summary["timed"], summary["failed"], summary["requested"]["failed"]) == (4, 4, 4)
    assert {(row["status"], row["reason"].partition(": ")[2]) for row in bench.rows()} == {
        ("refused", str(error))
    }
    with in_process():
        later = [bench.collect(two, shapes=2) for _ in range(2)]
    assert [(run["timed"], run["failed"], run["requested"]["measured"]) for run in later] == [
        (4, 0, 4),
        (0, 0, 4),
    ]
    data = load_dataset(Store(bench.store), ["latest"])
    assert data.complete.all() and sorted(data.time_us) == pytest.approx([20, 20, 30, 30])


def test_a_launch_that_the_driver_refuses_is_not_tried_again(kernelrank):
    class Refusing(ModelledDevice):
        def matvec_us(self, call):
            if call.cost_us == 30:
                raise DeviceError("hipErrorInvalidValue while launching")
            return call.cost_us

    bench = Bench(kernelrank)
    with in_process(Refusing):
        assert [bench.collect({"a": ("good", 20), "b": ("good", 30)})["timed"] for _ in range(2)] == [2, 0]
    assert bench.statuses() == {"a": "ok", "b": "refused"}


@pytest.mark.parametrize("module", ["worker", "doctor.readings"])
def test_a_child_that_runs_kernels_may_not_dump_core(module):
    soft, hard = resource.getrlimit(resource.RLIMIT_CORE)
    if hard == 0:
        pytest.skip("needs a machine that allows core dumps")
    resource.setrlimit(resource.RLIMIT_CORE, (hard, hard))
    try:
        child = Child(f"kernelrank.collector.{module}")
    finally:
        resource.setrlimit(resource.RLIMIT_CORE, (soft, hard))
    with closing(child):
        wait_until(lambda: resource.prlimit(child._process.pid, resource.RLIMIT_CORE)[0] == 0, 120)


def test_a_problem_too_large_for_memory_is_skipped_with_the_reason(standin):
    asked = standin.collect({"good": ("good", 1)}, rows=2**28, code=1)["requested"]
    assert asked["reasons"] == {"skipped: the problem could not be set up": 1}
    assert "allocating" in standin.rows()[0]["reason"]


@pytest.mark.parametrize("shapes", [300, pytest.param(3000, marks=pytest.mark.exhaustive)])
def test_a_workers_memory_modules_and_files_stay_flat_over_a_long_sweep(kernelrank, shapes):
    bench = Bench(kernelrank)
    arguments = bench.built(bench.arguments({f"k{i}": ("good", 1 + 5 * i) for i in range(10)}))
    setup = DeviceSetup(arguments[2], find_cards("cpu"))
    supervisor, labels, sizes = Supervisor(setup, setup.cards[0]), setup.revision.catalog.labels, []
    with chdir(kernelrank.folder), closing(supervisor):
        for i in range(shapes):
            problem = parse_problem(matvec(rows=9 + i % 20, scale=1 + i / shapes))
            assert all(row.time_us for row in supervisor.measure(Task(problem, labels)))
            if i in (50, shapes - 1):
                (worker,) = (Path(f"/proc/{pid}") for pid in processes_in(kernelrank.folder))
                pages = int((worker / "statm").read_text().split()[1])
                libraries = set(re.findall(r"/\S+", (worker / "maps").read_text()))
                sizes.append((pages, worker, libraries, len([*worker.glob("fd/*")])))
    (early, *before), (late, *after) = sizes
    assert before == after
    assert (late - early) * os.sysconf("SC_PAGE_SIZE") < 2**20
