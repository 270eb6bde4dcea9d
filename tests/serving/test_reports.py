"""Launch counts and real times, from dispatchers to a store and to a real endpoint."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from helpers.dispatching import CPU, KERNELS, build, launch, liking
from helpers.faults import matvec
from helpers.serving import eventually, gemm, http_reply, scripted, serving
from helpers.traffic import batch, shape
from kernelrank.core.errors import InputError
from kernelrank.core.records.revision import Conditions, Revision
from kernelrank.models.file import save
from kernelrank.ops.parse import parse_problem
from kernelrank.serving import Client, Dispatcher, EndpointError
from kernelrank.serving.traffic import audits, reporter
from kernelrank.serving.traffic.journal import MAX_SHAPES, Journal
from kernelrank.serving.traffic.rows import trusted_rows
from kernelrank.serving.traffic.served import read_served

TOKEN = {"Authorization": "Bearer s3cret"}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return build(tmp_path_factory.mktemp("catalog"), KERNELS)


@pytest.fixture(scope="module")
def server(built, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    model = save(replace(liking(built), ranges={"rows": (1, 8)}), folder / "m.krm")
    flags = "--reports", folder, "--workers", 2, "--log-shapes", folder / "served.jsonl"
    with serving(folder / "m.krm", *flags, env={"KERNELRANK_TOKEN": "s3cret"}) as running:
        running.store, running.model = folder, model.id
        yield running


def counts(store, op="matvec", field="rows"):
    return {entry.problem.fields[field]: entry.launches for entry in read_served(store, op=op)}


def metrics(server, name):
    lines = server.call("/metrics", headers=TOKEN)[1].splitlines()
    return [
        float(line.split()[-1]) for line in lines if line.startswith(name + "{") and 'op="matvec"' in line
    ]


def test_live_regret_comes_back_from_real_timings(server, built, kernelrank):
    client = Client(server.url, token="s3cret", timeout_s=30)
    with Dispatcher(built.folder, device="cpu", endpoint=client, report=True, source="a", audit=1) as d:
        assert {launch(d, rows).instance for rows in (2, 2, 2, 50)} == {"liked"}  # an audit changes no pick
    assert counts(server.store) == {2: 3, 50: 1}
    (low,), (regret,), (high,) = (
        metrics(server, f"kernelrank_production_regret{x}") for x in ("_low", "", "_high")
    )
    assert 0.5 < low < regret <= high  # liked takes 3,000 µs, and fast 1
    assert metrics(server, "kernelrank_production_out_of_range_ratio") == [0.25]
    assert len(metrics(server, "kernelrank_production_lost_seconds")) == 2

    shown = kernelrank.json("traffic", "--store", server.store)
    (figures,) = [one for one in shown["production"] if one["op"] == "matvec"]
    assert (figures["model"], figures["regret"], figures["worst"][0]["best"]) == (
        server.model,
        regret,
        "fast",
    )
    rows = [
        json.loads(x) for x in kernelrank("traffic", "rows", "a", "--store", server.store).stdout.splitlines()
    ]
    assert len(rows) == 8 and {(row["source"], row["protocol"]) for row in rows} == {
        ("a", "reported-dispatcher-1")
    }
    assert trusted_rows(server.store, Revision(built.catalog, Conditions(CPU))) == []

    assert "use one of" in kernelrank.error("traffic", "withdraw", "nobody", "--store", server.store)
    kernelrank("traffic", "withdraw", "a", "--reason", "throttled", "--store", server.store)
    assert metrics(server, "kernelrank_production_regret") == [] and counts(server.store) == {}
    assert "throttled" in kernelrank("traffic", "--store", server.store).stdout
    kernelrank("traffic", "withdraw", "a", "--undo", "--store", server.store)
    assert '"rows": 2' in kernelrank("traffic", "shapes", "--store", server.store).stdout.splitlines()[0]


def test_the_route_needs_the_token_and_stores_a_retried_batch_once(server):
    body = batch(shape(128, 5) | {"problem": gemm(128)}, source="curl")
    assert server.call("/v1/reports", body)[0] == server.call("/v1/state")[0] == 401
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda _: server.call("/v1/reports", body, TOKEN), range(16)))
    assert sorted(reply["stored"] for _, reply in replies) == [False] * 15 + [True]
    assert counts(server.store, "gemm", "m") == {128: 5}


@pytest.mark.parametrize(
    ("body", "status", "field"),
    [
        (b"{", 400, "body"),
        ([], 422, "body"),
        (batch(shape(64), source="../up"), 422, "source"),
        (batch(shape(64), batch="a\n"), 422, "batch"),
        (batch(shape(64), host="x"), 422, "host"),
        (batch(shape(64)) | {"device": {"cu_count": "many"}}, 422, "device.cu_count"),
        (batch(*[shape(64)] * (MAX_SHAPES + 1)), 413, "shapes"),
        (batch(shape(64), shape(64, -1)), 422, "shapes.1.launches"),
        (batch(shape(64, 1, time_us=0)), 422, "shapes.0.time_us"),
        (batch(shape(64, 1, best="t16", best_us=1.0)), 422, "shapes.0.time_us"),
        (batch(shape(64), shape(64, problem=gemm(0))), 422, "shapes.1.problem"),
        (batch(shape(64, problem="{")), 422, "shapes.0.problem"),
        (batch(shape(64), op="other"), 422, "shapes.0.problem"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_batch_is_refused_whole(server, body, status, field):
    got, refusal = server.call("/v1/reports", body, TOKEN)
    assert (got, refusal["field"]) == (status, field) and 64 not in counts(server.store, "gemm", "m")


def test_requests_for_an_operation_with_no_model_are_logged(server):
    problem = {"op": "softmax", "n": 7}
    assert server.call("/v1/sort", {"problem": problem}, TOKEN)[0] == 422
    assert "kernelrank_no_model_total 1.0" in server.call("/metrics", headers=TOKEN)[1]
    eventually(lambda: '{"count":1,"n":7,"op":"softmax"}' in (server.store / "served.jsonl").read_text())


def test_threads_lose_no_launch_and_a_cached_winner_keeps_its_time(built, tmp_path):
    options = {"model": liking(built), "tune": True, "cache": tmp_path / "winners", "report_s": 0.001}
    for _ in range(2):
        with (
            Dispatcher(built.folder, device="cpu", report=tmp_path, **options) as d,
            ThreadPoolExecutor(4) as pool,
        ):
            list(pool.map(lambda i: launch(d, 1 + i % 2), range(400)))
    assert counts(tmp_path) == {1: 400, 2: 400}
    shapes = [one for sent in Journal(tmp_path).read() for one in sent["shapes"]]
    assert all("time_us" in one and "best" not in one for one in shapes)
    assert sum(len(one.get("timings", ())) for one in shapes) == 2 * 3


def test_an_endpoint_that_hangs_or_fails_holds_up_no_launch_and_loses_nothing(built, monkeypatch, caplog):
    monkeypatch.setattr(reporter, "MAX_QUEUED", 3)
    released, stored = threading.Event(), {}

    def respond(request, write):
        stored[request["batch"]] = request
        released.wait()
        write(http_reply({"stored": True}, 200 if len(server.requests) > 2 else 503))

    with scripted(respond) as server:
        d = Dispatcher(built.folder, device="cpu", report=server.url, report_s=0.01)
        try:
            launch(d, 1)
            eventually(lambda: server.requests)
            for rows in (1, 2, 3, 4, 5) * 2:
                launch(d, rows)
        finally:
            released.set()
        eventually(lambda: len(stored) > 1)
        for rows in (4, 5):  # the queue had no room for these two
            launch(d, rows)
        d.close()
    assert server.requests[0] == server.requests[1] == server.requests[2]
    assert sum(one["launches"] for sent in stored.values() for one in sent["shapes"]) == 13
    assert caplog.text.count("held back") == 1 and "wait to be reported" in caplog.text


def test_every_process_reports_its_own_launches_as_it_ends(built, tmp_path):
    script = f"""
import multiprocessing, os, sys, numpy as np
from kernelrank.serving import Dispatcher
d = Dispatcher(sys.argv[1], device="cpu", report=sys.argv[2])
buffers = {{n: np.ones(s, "f4") for n, s in (("a", (2, 9, 33)), ("b", (2, 33)), ("out", (2, 9)))}}
def work(times):
    for _ in range(times):
        d.launch({matvec()}, **buffers)
work(1)
child = multiprocessing.get_context("fork").Process(target=work, args=(10,))
child.start(), child.join()
if os.fork():
    os.wait()
work(20)
assert not {{"pyarrow", "pydantic", "mlflow"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, built.folder, tmp_path], check=True, timeout=120)
    assert counts(tmp_path) == {9: 51}


def test_audits_take_the_stated_share_and_reach_the_end_of_a_ranking():
    problems = [parse_problem(gemm(m)) for m in range(1, 4001)]
    first, second = ({p for p in problems if audits.covers(0.05, p, model)} for model in ("m1", "m2"))
    assert 160 < len(first) < 240 and len(first & second) < 30
    chosen = audits.candidates(range(500))
    assert chosen[:16] == [*range(16)] and len(set(chosen)) == 32 and chosen[-1] > 480


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"report": True}, "needs an endpoint"),
        ({"audit": 0.1}, "give report="),
        ({"report": "x", "audit": 2}, "share from 0 to 1"),
        ({"report": "ranker:8321"}, "write http://"),
        ({"report": "x", "source": "a b"}, "cannot name a source"),
        ({"report": "x", "report_s": 0}, "seconds above 0"),
        ({"refresh_s": "2s"}, "seconds above 0"),
    ],
)
def test_bad_options_are_named(built, options, message):
    with pytest.raises(InputError, match=message):
        Dispatcher(built.folder, device="cpu", **options)


def test_a_server_that_keeps_no_reports_says_so():
    refusal = {"error": "start it with --reports", "field": "reports"}
    with (
        scripted(lambda _, write: write(http_reply(refusal, 404))) as server,
        pytest.raises(EndpointError, match="start it with --reports"),
    ):
        Client(server.url).report(batch())
