"""Collecting through a real Slurm: spreading, detaching, cancelling, pre-emption and what users get wrong."""

import json
import os
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import hipdnn_tree
from helpers.faults import Bench, pairs, processes_in, stored_rows, wait_until
from helpers.hipdnn_graphs import attentions, write_graphs
from helpers.slurm import local_slurm
from kernelrank.collector.collect import Settings
from kernelrank.collector.options import RunnerOptions
from kernelrank.collector.slurm.resources import Resources, read_resources
from kernelrank.collector.slurm.submission import ABANDONED, JobRequest, Manifest, Submission
from kernelrank.core.errors import InputError
from kernelrank.core.store.store import Store

TWO = {"a": ("good", 20), "b": ("good", 30)}


@pytest.fixture(scope="module")
def daemons(tmp_path_factory):
    with local_slurm(tmp_path_factory.mktemp("slurm")) as slurm:
        yield slurm


@pytest.fixture
def slurm(daemons, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", daemons.env["SLURM_CONF"])
    yield daemons
    daemons.clear()


@pytest.fixture
def cpu(kernelrank, slurm):
    return Bench(kernelrank)


def result_of(process):
    output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return json.loads(output)


def test_tasks_use_the_cards_they_were_granted_and_a_broken_card_loses_no_work(
    kernelrank, slurm, hip_env, tmp_path
):
    # The login node has no runtime, and a mask of its own. The first card is another job's, the second broken.
    (tmp_path / "broken1").touch()
    on_nodes = hip_env | {"STANDIN_CARDS": "4", "STANDIN_BROKEN": str(tmp_path / "broken")}
    setup = json.dumps([f"export {name}={value}" for name, value in on_nodes.items()])
    (tmp_path / "slurm.toml").write_text(
        f'partition = "main"\nconstraint = "mi355x"\ngpus = 8\nsetup = {setup}'
    )
    slurm("sbatch", "--gres=gpu:1", "--output=/dev/null", "--wrap=sleep 600")
    wait_until(lambda: slurm.jobs("--states=RUNNING"))
    store = tmp_path / 'it\'s $(touch oops) `touch oops` #1; "é"'
    flags = [
        "--slurm",
        "slurm.toml",
        "--gpus",
        "2",
        "--store",
        store,
        "--sbatch",
        "comment=$(touch oops) 'x'",
    ]
    summary = Bench(kernelrank, "hip").collect(TWO, *flags, shapes=6, env={"HIP_VISIBLE_DEVICES": "7"})
    assert (summary["timed"], summary["requested"]["measured"]) == (12, 12)
    assert pairs(store) == [(9 + i, label, "ok") for i in range(6) for label in "ab"]
    assert {row["card"] for row in stored_rows(store)} == {"0000:a2:00.0"}
    assert [card.split()[-1] for card in summary["retired"]] == ["(0000:a1:00.0)"]
    assert len(slurm.jobs()) == 1
    assert not (tmp_path / "oops").exists()


def test_a_detached_run_is_found_again_cancelled_and_continued(cpu, slurm):
    arguments = [*cpu.held(shapes=4, at=2), "--slurm", "--gpus", "1"]
    run = cpu.run(*arguments, "--detach")["run"]
    cpu.wait_for_hold()
    assert cpu.run(*arguments, "--detach")["run"] == run
    assert cpu.run("collect", "--cancel") == {"run": run, "cancelled": 1}
    assert not slurm.jobs()
    wait_until(lambda: not processes_in(cpu.command.folder), 10)
    assert "2 of 4 chunks were not finished (the jobs were cancelled)" in cpu.command.error(
        "collect", "--attach", run, code=1
    )
    cpu.release()
    run = cpu.run(*arguments, "--detach")["run"]
    summary = cpu.run("collect", "--attach")
    assert (summary["run"], summary["timed"], summary["requested"]["measured"]) == (run, 4, 8)
    cpu.assert_whole(4)


def test_a_python_catalog_is_timed_on_the_nodes(kernelrank, slurm, tmp_path):
    (tmp_path / "own.py").write_text(
        "import numpy as np, kernelrank as kr\n"
        "inputs, run = lambda p: (np.random.rand(p['n']),), lambda x, power: x**power\n"
        "catalog = kr.PythonCatalog('square', [{'power': 2}, {'power': 3}], inputs, run, np.square)\n"
    )
    (tmp_path / "shapes.jsonl").write_text('{"n": 5}\n{"n": 9}\n')
    flags = ["--catalog", "own.py:catalog", "--shapes", "shapes.jsonl", "--device", "cpu"]
    summary = kernelrank.json("collect", *flags, "--slurm", "--gpus", "1")
    assert (summary["timed"], summary["failed"]) == (4, 2)
    assert kernelrank.json("collect", *flags)["timed"] == 0


def test_a_refused_job_and_a_failing_setup_line_give_one_line(cpu):
    arguments = [*cpu.built(cpu.arguments(TWO)), "--slurm"]
    assert "invalid partition specified: nowhere" in cpu.command.error(
        *arguments, "--partition", "nowhere", code=1
    )
    assert "(no such module)" in cpu.command.error(
        *arguments, "--setup", "echo no such module; exit 3", code=1
    )


@pytest.mark.exhaustive
def test_a_preempted_task_is_requeued_and_times_nothing_twice(cpu, slurm):
    cpu.run(*cpu.held(shapes=24, at=4), "--slurm", "--gpus", "1", "--detach")  # in chunks of 3
    cpu.wait_for_hold()
    (task,) = slurm.jobs()
    slurm.preempt()
    cpu.wait_for_hold()
    slurm("scancel", "--signal=USR2", task)  # as Slurm warns of the time limit
    wait_until(lambda: "Restarts=2" in slurm("scontrol", "show", "job", task))
    cpu.release()
    assert cpu.run("collect", "--attach")["timed"] == 48
    cpu.assert_whole(24)


@pytest.mark.exhaustive
def test_tasks_that_preemption_cancels_are_replaced_and_retries_are_bounded(cpu, slurm):
    flags = ["--slurm", "--gpus", "1", "--partition", "spare", "--retries", "1"]
    with cpu.started(*cpu.held(shapes=2, at=1), *flags) as process:
        for _ in range(2):
            cpu.wait_for_hold()
            slurm.preempt()
        errors = process.communicate(timeout=300)[1]
    assert (process.returncode, errors.count("takes over")) == (1, 1), errors
    assert "1 were interrupted 2 times" in errors
    assert not slurm.jobs()
    cpu.assert_whole(1)


@pytest.mark.exhaustive
def test_a_lost_login_leaves_the_jobs_running_and_ctrl_c_cancels_them(cpu, slurm):
    arguments = [*cpu.held(shapes=3, at=1), "--slurm", "--gpus", "1", "--json"]
    with cpu.started(*arguments) as process:
        cpu.wait_for_hold()
        process.send_signal(signal.SIGINT)
        assert process.wait(120) == 130
    assert not slurm.jobs()
    with cpu.started(*arguments) as process:
        cpu.wait_for_hold()
        process.send_signal(signal.SIGHUP)
    (task,) = slurm.jobs()
    with cpu.started(*arguments) as process:
        assert "is still in Slurm" in process.stderr.readline()
        assert slurm.jobs() == [task]
        cpu.release()
        assert result_of(process)["timed"] == 4
    cpu.assert_whole(3)


@pytest.mark.exhaustive
def test_a_node_that_would_make_another_revision_times_nothing(kernelrank, slurm, hip_env):
    bench = Bench(kernelrank, "hip", hip_env | {"STANDIN_CARDS": "4"})
    upgrade = "[ -e surveyed ] && export STANDIN_VERSION=70300000; touch surveyed"
    line = kernelrank.error(
        *bench.built(bench.arguments(TWO)), "--slurm", "--setup", upgrade, env=bench.env, code=1
    )
    assert "another revision (runtime HIP 7.3.0, unfenced events, not HIP 7.2.26015, unfenced events)" in line
    assert bench.rows() == []


@pytest.mark.exhaustive
def test_the_bench_runner_collects_through_slurm(kernelrank, slurm, tmp_path):
    tree, bad = hipdnn_tree.Descriptors(tmp_path, packaged=True), "bf16_mem_128x32_v8"
    bench = hipdnn_tree.Bench(tmp_path, tree.root, faults={bad: "crash"})
    (tmp_path / "shapes.jsonl").write_text("".join(f"{problem.key}\n" for problem in hipdnn_tree.problems(4)))
    arguments = [
        "collect",
        "--runner",
        "hipdnn-bench",
        "--engine",
        hipdnn_tree.NAME,
        "--shapes",
        "shapes.jsonl",
    ]
    arguments += ["--bench", os.path.relpath(bench.executable, tmp_path), "--descriptors", tree.root]
    there = kernelrank.json(*arguments, "--slurm", "--gpus", "2", "--gpus-per-task", "2")
    rows = stored_rows(tmp_path / "kernelrank-store")
    assert {(row["instance"], row["status"]) for row in rows if not row["time_us"]} == {(bad, "crashed")}
    assert {row["card"] for row in rows} == {"gpu-0", "gpu-1"}
    here = kernelrank.json(*arguments, env={"ROCR_VISIBLE_DEVICES": "0"})
    assert (here["revision"], here["timed"], there["timed"]) == (there["revision"], 0, len(rows))


@pytest.mark.exhaustive
def test_graph_files_of_a_slotted_engine_are_collected_through_slurm(kernelrank, slurm, tmp_path):
    tree = hipdnn_tree.Descriptors(tmp_path, packaged=True).serve("SdpaBackwardAttributes").split_into_slots()
    bench = hipdnn_tree.Bench(tmp_path, tree.root)
    arguments = ["collect", "--runner", "hipdnn-bench", "--slot", "dq", "--bench", bench.executable]
    arguments += [
        "--descriptors",
        tree.root,
        "--shapes",
        write_graphs(tmp_path / "graphs", attentions(2, True)),
    ]
    run = kernelrank.json(*arguments, "--slurm", "--gpus", "1", "--detach")["run"]
    there = kernelrank.json("collect", "--attach", run)
    here = kernelrank.json(*arguments, env={"ROCR_VISIBLE_DEVICES": "0"})
    assert (here["revision"], here["timed"], there["requested"]["measured"]) == (there["revision"], 0, 12)
    row = stored_rows(tmp_path / "kernelrank-store")[0]
    assert "example.mask_class" in row["problem"]
    assert kernelrank.json("collect", "--row", row["row_id"], env={"ROCR_VISIBLE_DEVICES": "0"})["kept"]


def test_a_submission_is_read_and_written_under_version_1s_keys(tmp_path):
    options = {"catalog": "/c.toml", "runner": "device", "device": "cpu", "cache": "cold", "seed": 3}
    options |= {"timeout": 9.0, "max_modules": 900, "engine": None, "descriptors": None}
    options |= {"bench": "hipdnn_bench", "plugin_dir": ["/plugins"]}
    order = {"key": "k", "options": options, "problems": [], "asked": [], "instances": None}
    order["resources"] = vars(Resources()) | {"setup": []}
    settings = {"run": "r", "timeout_s": 9.0, "shape_seconds": None, "again": False}
    content = {"order": order, "settings": settings, "revision": "a", "chunks": [4], "timed_before": 0}
    old, new = (Submission(Store(tmp_path), name) for name in ("old", "new"))
    old.folder.mkdir(parents=True)
    stored = {"format": "kernelrank-slurm-plan", "version": 1, "content": content}
    (old.folder / "plan.json").write_text(json.dumps(stored))
    assert (old.manifest.request.options.cache, old.manifest.request.options.seed) == ("cold", 3)
    new.create(old.manifest)
    assert json.loads((new.folder / "plan.json").read_text()) == stored


def test_a_chunk_has_one_holder_and_a_bounded_number_of_tries(tmp_path):
    request = JobRequest("key", RunnerOptions(), Resources(retries=2), [], [], None)
    Submission(Store(tmp_path), "run").create(Manifest(request, Settings(), "revision", [0]), [[]])
    submission = Submission(Store(tmp_path), "run")
    for tries in range(3):
        chunk = submission.take("1_0-aa")
        assert (chunk.tries, submission.take("1_1-bb"), submission.settled) == (tries, None, False)
        submission.give_back(chunk)
        submission.give_back(chunk)  # as when two tasks find its holder dead
    assert submission.settled and [chunk.tries for chunk in submission.chunks(ABANDONED)] == [3]


@pytest.mark.parametrize(
    ("time", "minutes"),
    [("90", 90), ("90:30", 91), ("4:00:00", 240), ("1-2", 1560), ("1-2:03", 1563), ("1-02:03:01", 1564)],
)
def test_times_read_as_slurm_reads_them(time, minutes):
    assert Resources(time=time).minutes == minutes


@given(st.sampled_from(["partition", "account", "constraint", "time"]), st.text())
def test_no_flag_can_add_a_line_to_the_job_script(name, text):
    with pytest.raises(InputError, match=name):
        read_resources(None, {name: f"{text}\ntouch oops"})


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('partion = "a"', "did you mean partition"),
        ('gpus = "8"', "gpus must be a whole number"),
        ("gpus = 4\ngpus_per_task = 8", "must be from gpus_per_task"),
        ('time = "4:00"', "four hours are 4:00:00"),
        ("setup = [1]", "shell lines"),
        ('[sbatch]\narray = "0-9"', "--array would upset how kernelrank runs its jobs"),
        ("[sbatch]\nmem = [1]", "one line of text"),
        ("version = 2", "upgrade"),
    ],
)
def test_mistakes_in_the_file_are_named(tmp_path, text, complaint):
    (tmp_path / "slurm.toml").write_text(text)
    with pytest.raises(InputError, match=complaint):
        read_resources(tmp_path / "slurm.toml", {})


def test_slurm_flags_alone_never_start_a_local_run(kernelrank):
    assert "--partition needs --slurm" in kernelrank.error(
        *Bench(kernelrank).arguments(TWO), "--partition", "a"
    )


@pytest.mark.exhaustive
def test_a_rebuilt_catalog_inherits_on_slurm_too(cpu):
    first = cpu.collect(TWO, shapes=3)
    more = cpu.collect(
        TWO | {"c": ("good", 40)}, "--slurm", "--gpus", "2", "--inherit", first["revision"], shapes=3
    )
    assert more["revision"] != first["revision"]
    assert (more["requested"]["measured"], more["requested"]["pairs"]) == (9, 9)
    assert "inheritance" in more


@pytest.mark.exhaustive
def test_a_budget_runs_its_rounds_on_slurm(cpu):
    instances = {f"k{i}": ("good", 20 + 30 * i) for i in range(8)}
    summary = cpu.collect(instances, "--slurm", "--gpus", "2", "--budget", "50%", shapes=40)
    assert 0 < summary["timed"] == len(set(pairs(cpu.store))) == len(cpu.rows()) < 8 * 40


@pytest.mark.exhaustive
def test_maintain_times_the_served_shapes_on_the_cluster(cpu):
    collecting = cpu.arguments({"a": ("good", 20), "b": ("good", 200)}, 6)
    # The two trade costs on half of the shapes, since only a model that beats a fixed order is promoted.
    catalog = collecting[2]
    catalog.write_text(
        catalog.read_text().replace('"i32 cost_ns"', '"i32 cost_ns if rows < 12 else 220000 - cost_ns"')
    )
    arguments = ["--served" if word == "--shapes" else word for word in collecting[1:]]
    flags = ("--slurm", "--gpus", "1", "--once", "--recipe", "quick", "--no-mlflow", "--budget", "100%")
    result = cpu.run("maintain", *arguments, *flags)
    assert result["promoted"] and result["timed"] == 12
    assert list(cpu.store.glob("slurm/*")) and list(cpu.store.glob("promoted/*.krm"))
    cpu.assert_whole(6)
