"""Real C kernels that take a stated time, under a model whose order is known."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from helpers.dispatching import KERNELS, build, launch, liking
from helpers.faults import matvec
from helpers.serving import ensemble, eventually, http_reply, scripted, serving
from kernelrank.backends.compiled.timer import Timer
from kernelrank.core.errors import InputError
from kernelrank.core.expr.infix import parse
from kernelrank.core.records.catalog import Instance, Rule
from kernelrank.devices.base import DeviceError, OutOfMemory
from kernelrank.models.file import save
from kernelrank.serving import Dispatcher, choices, ranker
from kernelrank.serving.protocol import answer


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return build(tmp_path_factory.mktemp("catalog"), KERNELS)


@pytest.fixture(scope="module")
def model(built):
    return liking(built)


@pytest.fixture
def dispatcher(built):
    return lambda **options: Dispatcher(built.folder, device="cpu", **{"timeout_s": 30} | options)


@pytest.fixture
def clock(monkeypatch):
    """It stands still until `now` is changed."""
    clock = SimpleNamespace(now=1000.0, monotonic=lambda: clock.now)
    for module in (ranker, choices):
        monkeypatch.setattr(module, "time", clock)
    return clock


def variant(built, folder, change):
    """The same kernels, with each instance changed."""
    folder.mkdir(exist_ok=True)
    (folder / "objects").symlink_to(built.folder / "objects")
    catalog = replace(built.catalog, instances=tuple(map(change, built.catalog.instances)))
    replace(built, folder=folder, catalog=catalog).save()
    return folder


def like(*models):
    """Answers as the endpoint does, from the last of `models`."""
    return lambda request, write: write(http_reply(answer([models[-1]], request).reply))


def test_the_endpoints_pick_is_launched_and_a_repeat_makes_no_call(dispatcher, model, tmp_path):
    saved = save(model, tmp_path / "m.krm")
    with serving(tmp_path / "m.krm") as server:
        d = dispatcher(endpoint=server.url)
        assert {launch(d, seed=seed) for seed in range(3)} == {("liked", "endpoint", saved.id, False, (), ())}
        assert server.metric("kernelrank_sorts_total") == 1
    assert launch(d).source == "endpoint"
    fallback = launch(d, rows=10)
    assert fallback[:2] == ("first", "declared") and "Connection refused" in fallback.warnings[0]


def test_a_slow_endpoint_costs_one_wait_and_is_used_again_once_it_recovers(
    dispatcher, model, monkeypatch, caplog
):
    slow = [True]

    def respond(request, write):
        time.sleep(1.5 * len(slow))
        like(model)(request, write)

    with scripted(respond) as server:
        d = dispatcher(endpoint=server.url, model=model, timeout_s=0.5)
        assert [launch(d, rows)[:2] for rows in (1, 2, 3)] == [("liked", "model")] * 3
        assert len(server.requests) == 1 and caplog.text.count("using the local model") == 1
        slow.clear()
        later = time.monotonic() + ranker.RETRY_S
        monkeypatch.setattr(ranker, "time", type("Clock", (), {"monotonic": lambda: later}))
        assert [launch(d, rows).source for rows in (4, 1)] == ["endpoint"] * 2


def outage(kind, model):
    if kind == "other kernels":
        instances = tuple(replace(i, digest="old") for i in model.catalog.instances)
        return like(replace(model, catalog=replace(model.catalog, instances=instances)))
    return lambda _, write: write(http_reply({"error": "no model here", "field": "op"}, kind))


@pytest.mark.parametrize("new_shape", [True, False], ids=["new shape", "repeats alone"])
@pytest.mark.parametrize("kind", [422, 401, 503, "other kernels"])
def test_a_fallback_ends_when_the_endpoint_is_back(dispatcher, model, clock, tmp_path, kind, new_shape):
    respond = [outage(kind, model)]
    with scripted(lambda *exchange: respond[-1](*exchange)) as server:
        d = dispatcher(endpoint=server.url, model=replace(model, id="local"), tune=True, cache=tmp_path)
        assert {launch(d).model for _ in range(3)} == {"local"} and len(server.requests) == 1
        respond.append(like(model))
        clock.now += ranker.RETRY_S
        assert launch(d, 5).model == "m1" if new_shape else launch(d).model == "local"
        if not new_shape:
            eventually(lambda: launch(d).model == "m1")
        assert launch(d)[:4] == ("fast", "endpoint", "m1", True)
        clock.now += 1000
        launch(d)
    assert len(server.requests) == 2 + new_shape


def test_a_shape_that_the_endpoint_always_refuses_does_not_unsettle_the_others(dispatcher, model, clock):
    def respond(request, write):
        (outage(422, model) if request["problem"]["rows"] == 1 else like(model))(request, write)

    with scripted(respond) as server:
        d = dispatcher(endpoint=server.url)
        for rows in (1, 2, 3) * 4:
            assert launch(d, rows).source == ("declared" if rows == 1 else "endpoint")
    assert [request["problem"]["rows"] for request in server.requests] == [1, 2, 3, 1]


@pytest.mark.parametrize("tune", [False, True])
def test_a_shortage_of_memory_is_not_held_against_a_shape(
    dispatcher, model, clock, tmp_path, monkeypatch, tune
):
    d = dispatcher(model=model, tune=tune, cache=tmp_path)
    real, shortages = d.device.allocate, [OutOfMemory("full")] * (1 if tune else 2)

    def allocate(size):
        if shortages:
            raise shortages.pop()
        return real(size)

    monkeypatch.setattr(d.device, "allocate", allocate)
    assert launch(d).instance == launch(d).instance == ("liked" if tune else "atomic")
    clock.now += ranker.RETRY_S
    assert launch(d) == ("fast" if tune else "liked", "model", "m1", tune, (), ())


SKIPPING = """
void k(float *x, float *y, int *workspace, int n) {
    if (SKIP == 1 && workspace[0] == 1) return;
    if (SKIP == 2 && y[n - 1] >= 1) return;
    if (SKIP == 3 && *(float **)workspace == x) return;
    if (SKIP == 4 && workspace[0]) return;
    for (int i = 0; i < n; i++) y[i] = 2 * x[i] + 1;
    if (SKIP == 3) *(float **)workspace = x;
    else workspace[0] = 1;
    for (volatile int i = 0; i < 100000 * !SKIP; i++) {}
}
"""
SKIPPING_CATALOG = """
format = "kernelrank-catalog"
version = 1
op = "scale"
variables = ["dtype", "n"]
tensors = { x.shape = ["n"], y = { shape = ["n"], output = true } }
references = [{ label = "reference", steps = ["reference"] }]
families = [{ label = "skip{skip}", knobs = { skip = [0, 1, 2, 3, 4] }, workspace = 64, steps = ["k"] }]
[kernels.k]
c = "k.c:k"
args = ["*fp32 x", "*fp32 y", "*int32 workspace", "i32 n"]
constants = { SKIP = "skip" }
[kernels.reference]
c = "reference.c:r"
args = ["*fp32 x", "*fp32 expected", "i32 n"]
"""


def test_a_kernel_that_skips_its_work_cannot_win_a_tuning(tmp_path):
    (tmp_path / "k.c").write_text(SKIPPING)
    (tmp_path / "reference.c").write_text(
        "void r(float *x, float *y, int n) { while (n--) y[n] = 2 * x[n] + 1; }"
    )
    (tmp_path / "scale.toml").write_text(SKIPPING_CATALOG)
    d = Dispatcher(tmp_path / "scale.toml", device="cpu", tune=True, cache=tmp_path / "winners")
    x, y = np.ones(64, np.float32), np.zeros(64, np.float32)
    for _ in range(2):
        x += 1
        record = d.launch({"op": "scale", "dtype": "fp32", "n": 64}, x=x, y=y)
        assert (y == 2 * x + 1).all()
    assert record.instance == "skip0" and list(dict(record.skipped)) == ["skip1", "skip2", "skip3", "skip4"]


def test_a_newly_promoted_model_reaches_shapes_that_were_seen_before(dispatcher, model):
    models = [model]
    with scripted(lambda *exchange: like(*models)(*exchange)) as server:
        d = dispatcher(endpoint=server.url)
        assert launch(d).instance == "liked"
        models.append(replace(model, trees=ensemble([(0, 1000, 1.0, 0.0)]), id="m2"))
        assert [launch(d, rows)[:3] for rows in (5, 9)] == [("fast", "endpoint", "m2")] * 2


def test_a_rollback_reaches_seen_shapes_but_a_worker_that_lags_does_not(dispatcher, model, monkeypatch):
    served = [model]
    with scripted(lambda request, write: like(served[-1])(request, write)) as server:
        d = dispatcher(endpoint=server.url)
        launch(d, 1)
        served.append(replace(model, id="m2"))
        launch(d, 2)
        served.append(model)
        assert [launch(d, rows).model for rows in (3, 2)] == ["m1", "m2"]
        monkeypatch.setattr(ranker, "_CHANGEOVER_S", 0)
        assert [launch(d, rows).model for rows in (4, 2)] == ["m1", "m1"]


def test_it_never_launches_what_its_own_rules_refuse(built, tmp_path):
    even = (Rule(parse("divisible(rows, 2)"), "rows is odd"),)
    folder = variant(built, tmp_path, lambda i: i if i.label == "fast" else replace(i, rules=even))
    reply = {"ranked": [{"instance": x, "score": 0} for x in ("gone", "liked", "fast")], "model": "x"}
    with scripted(lambda _, write: write(http_reply(reply))) as server:
        d = Dispatcher(folder, endpoint=server.url, device="cpu", timeout_s=30)
        record = launch(d, rows=9)
    assert server.requests[0]["candidates"] == ["fast"]
    assert (
        record.instance == "fast"
        and "'gone', 'liked' are ranked but cannot be launched" in record.warnings[0]
    )
    replace(built, folder=folder, catalog=replace(built.catalog, checked=False)).save()
    with pytest.raises(InputError, match="add rules"):
        Dispatcher(folder, device="cpu")


def test_stale_labels_and_rebuilt_kernels_are_passed_over_with_a_warning(dispatcher, model, caplog):
    instances = [replace(i, digest="old") if i.label == "liked" else i for i in model.catalog.instances]
    gone = Instance("gone", {"cost_ns": 10**9}, priority=9)
    old = replace(model, catalog=replace(model.catalog, instances=(*instances, gone)))
    with scripted(like(old)) as server:
        for record in (launch(dispatcher(model=old)), launch(dispatcher(endpoint=server.url))):
            assert record.instance == "atomic" and "'liked' is new or rebuilt" in record.warnings[0]
    assert "'gone' is in the model but not in the built catalog" in caplog.text
    foreign = replace(model.catalog, instances=tuple(replace(i, digest="old") for i in instances))
    with scripted(like(stranger := replace(model, catalog=foreign))) as server:
        record = launch(dispatcher(model=stranger, endpoint=server.url))
    assert record[:2] == ("first", "declared")
    assert len(record.warnings) == len(set(record.warnings)) == 2


def test_it_walks_on_when_an_instance_refuses_and_records_it(dispatcher, model, monkeypatch, caplog):
    d = dispatcher(model=model)
    real, refusals = d.device.launch, [DeviceError("too much LDS")] * 4

    def launch_or_refuse(*args):
        if refusals:
            raise refusals.pop()
        real(*args)

    monkeypatch.setattr(d.device, "launch", launch_or_refuse)
    with pytest.raises(DeviceError, match=r"all 4 instances refused .* liked: too much LDS"):
        launch(d)
    assert launch(d).instance == "liked"  # a failure of them all is not held against any
    refusals += [DeviceError("too much LDS")] * 2
    assert launch(d) == launch(d) == ("atomic", "model", "m1", False, (("liked", "too much LDS"),), ())
    assert "liked refused to launch" in caplog.text


def test_constraints_and_a_policy_hold_whatever_the_source(built, model, tmp_path):
    def constrained(i):
        return replace(i, workspace=4096 if i.label == "liked" else 64, deterministic=i.label != "atomic")

    folder, policy = variant(built, tmp_path / "built", constrained), tmp_path / "policy.toml"

    def pick(**options):
        return launch(Dispatcher(folder, device="cpu", **{"model": model} | options)).instance

    assert pick(workspace_limit=64) == "atomic"
    assert pick(workspace_limit=64, deterministic=True) == "fast"
    policy.write_text('[[ban]]\ninstance = ["liked", "first"]')
    assert pick(policy=policy) == "atomic" and pick(policy=policy, model=None) == "fast"
    policy.write_text('[[pin]]\ninstance = "first"')
    assert pick(policy=policy, tune=True, cache=tmp_path) == "first"
    with pytest.raises(InputError, match="more than 0 bytes of workspace"):
        pick(workspace_limit=0)


def test_the_shortlist_is_timed_once_on_scratch_memory(dispatcher, model, tmp_path, monkeypatch):
    d = dispatcher(model=model, tune=True, cache=tmp_path)
    a, b, out = np.ones((2, 9, 33), np.float32), np.ones((2, 33), np.float32), np.full((2, 9), 7, np.float32)
    real, outputs = d.device.launch, []
    monkeypatch.setattr(d.device, "launch", lambda *args: (outputs.append(out.copy()), real(*args)))
    assert d.launch(matvec(), a=a, b=b, out=out)[:4] == ("fast", "model", "m1", True)
    assert len(outputs) > 9 and (np.array(outputs) == 7).all() and (out == 33).all()
    outputs.clear()
    launch(d)
    assert len(outputs) == 1


def test_readings_that_the_timer_discards_are_taken_again(dispatcher, model, tmp_path, monkeypatch):
    real, spoiled = Timer.time, [True] * 3

    def time_or_give_up(timer, shots):
        return [float("nan")] * len(shots) if spoiled and spoiled.pop() else real(timer, shots)

    monkeypatch.setattr(Timer, "time", time_or_give_up)
    assert launch(dispatcher(model=model, tune=True, cache=tmp_path / "a"))[:4] == (
        "fast",
        "model",
        "m1",
        True,
    )
    spoiled += [True] * 99
    record = launch(dispatcher(model=model, tune=True, cache=tmp_path / "b"))
    assert record[:4] == ("liked", "model", "m1", False) and "could not be timed" in record.warnings[0]
    assert not (tmp_path / "b").exists()


def test_winners_outlive_the_process_but_not_a_rebuild_or_a_ban(dispatcher, model, tmp_path, caplog):
    cache = tmp_path / "winners"
    launch(dispatcher(model=model, tune=True, cache=cache))
    with scripted(like(model)) as server:
        assert launch(dispatcher(endpoint=server.url, cache=cache))[:4] == ("fast", "cache", "m1", True)
    assert not server.requests
    rebuilt = build(tmp_path, KERNELS | {"first": ("good", 800)})
    assert launch(Dispatcher(rebuilt.folder, device="cpu", cache=cache)).source == "declared"
    (tmp_path / "policy.toml").write_text('[[ban]]\ninstance = "fast"')
    assert launch(dispatcher(model=model, cache=cache, policy=tmp_path / "policy.toml")).instance == "liked"
    (winner,) = cache.iterdir()
    winner.write_text("{")
    d = dispatcher(model=model, tune=True, cache=cache)
    assert launch(d)[:2] == ("fast", "model") and "is unreadable" in caplog.text
    d.forget()
    assert not list(cache.iterdir())


def test_the_caches_are_bounded(dispatcher, model, tmp_path):
    (tmp_path / "mine.json").write_text("{}")
    with scripted(like(replace(model, shortlist_gap=0))) as server:
        d = dispatcher(endpoint=server.url, tune=True, cache=tmp_path, capacity=3)
        for rows in (1, 2, 3, 4, 5, 6, 6, 5, 1):
            launch(d, rows)
    assert [request["problem"]["rows"] for request in server.requests] == [1, 2, 3, 4, 5, 6, 1]
    assert len(list(tmp_path.iterdir())) == 3 + 1 and (tmp_path / "mine.json").exists()


def test_threads_share_one_dispatcher_and_each_shape_is_asked_for_once(dispatcher, model, tmp_path):
    with scripted(like(model)) as server, ThreadPoolExecutor(8) as pool:
        d = dispatcher(endpoint=server.url, tune=True, cache=tmp_path)
        records = list(pool.map(lambda i: launch(d, rows=1 + i % 3, seed=i), range(400)))
    assert {record.instance for record in records} == {"fast"} and len(server.requests) == 3


def test_it_imports_nothing_heavy(built, model, tmp_path):
    save(model, tmp_path / "m.krm")
    script = f"""
import json, sys, numpy as np
before = set(sys.modules)
from kernelrank.serving import Dispatcher
buffers = {{n: np.ones(s, "f4") for n, s in (("a", (2, 9, 33)), ("b", (2, 33)), ("out", (2, 9)))}}
Dispatcher(sys.argv[1], model=sys.argv[2], device="cpu").launch({matvec()}, **buffers)
print(json.dumps(sorted({{m.split(".")[0] for m in set(sys.modules) - before}} - sys.stdlib_module_names)))
"""
    command = [sys.executable, "-c", script, built.folder, tmp_path / "m.krm"]
    imported = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert {name for name in imported if not name.startswith("_")} <= {"kernelrank", "numpy"}


def test_only_the_first_few_are_asked_for_until_they_have_all_refused(dispatcher, model, monkeypatch):
    def prepare(label, problem):
        if label != "fast":
            raise DeviceError("too much LDS")
        return real(label, problem)

    monkeypatch.setattr(ranker, "_FIRST_FEW", 2)
    with scripted(like(replace(model, shortlist_gap=0))) as server:
        d = dispatcher(endpoint=server.url)
        assert launch(d, 1).instance == "liked"
        real, d._members.prepare = d._members.prepare, prepare
        assert launch(d, 2).instance == "fast"
    assert [request["limit"] for request in server.requests] == [2, 2, None]
