"""Real servers on loopback."""

import json
import os
import signal
import socket
import threading
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
from pydantic import TypeAdapter

from helpers.serving import H100, codes, ensemble, eventually, gemm, labels, serving, tile_catalog, tile_model
from kernelrank.core.records.catalog import Instance
from kernelrank.formats.shapes import read_shapes
from kernelrank.hipdnn.graphs.graph import problem_to_graph
from kernelrank.models.file import save
from kernelrank.ops.parse import parse_problem
from kernelrank.serving import Client, EndpointError
from kernelrank.serving.protocol import MAX_BATCH, MAX_BODY_BYTES, MAX_DEPTH, BatchReply, SortReply

CONV = {
    "op": "conv_dgrad",
    "dtype": "bf16",
    "layout": "NHWC",
    "n": 2,
    "c": 8,
    "k": 8,
    "input": [8, 8],
    "filter": [3, 3],
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Two gemm models for the MI355X, one for the H100, and a convolution's from hipDNN descriptors."""
    folder = tmp_path_factory.mktemp("models")
    kernels = (Instance("k1", {"tile": 16}, kernel_id="id-1"), Instance("k2", {"tile": 64}, kernel_id="id-2"))
    conv = tile_model(catalog=tile_catalog(op="conv_dgrad", instances=kernels, checked=False), ranges={})
    models = {
        "old": tile_model(revisions=("bbbb000000000000",)),
        "new": tile_model(),
        "h100": tile_model(devices=(H100,), revisions=("aaab000000000000",)),
        "conv": replace(conv, features={"m": "$n", "tile": "$kernel.tile"}, unmeasured=("k2",)),
    }
    ids = {}
    for age, (name, model) in enumerate(models.items()):
        ids[name] = save(model, folder / f"{name}.krm").id
        os.utime(folder / f"{name}.krm", (age, age))
    with serving(folder) as running:
        running.ids = ids
        yield running


def test_a_reply_has_the_documented_form(server):
    reply = server.sort(gemm(), limit=2, device="MI355X")
    assert reply == {
        "ranked": [{"instance": "t128", "score": 5}, {"instance": "t64", "score": 4.75}],
        "model": server.ids["new"],
        "revision": "aaaa000000000000",
        "shortlist": 2,
        "warnings": [],
    }
    TypeAdapter(SortReply).validate_python(server.sort(CONV, candidates=["k1", "k2", "gone"], digests=True))
    TypeAdapter(SortReply).validate_python(server.sort(gemm(1), device="MI355X", workspace_limit=0))


def test_a_model_is_chosen_by_operation_device_and_revision(server):
    assert server.sort(CONV)["model"] == server.ids["conv"]
    assert server.sort(gemm(), device="sm_90")["model"] == server.ids["h100"]
    assert server.sort(gemm(), revision="bb")["model"] == server.ids["old"]
    nearest = server.sort(gemm(), device={"name": "H200", "arch": "sm_90"})
    assert nearest["model"] == server.ids["h100"] and codes(nearest) == ["device_mismatch"]


def test_a_graph_stands_for_a_problem_and_hipdnn_kernels_carry_their_ids(server):
    status, reply = server.call("/v1/sort", {"graph": problem_to_graph(parse_problem(CONV))})
    assert status == 200 and codes(reply) == ["unchecked"]
    assert reply["ranked"] == [
        {"instance": "k1", "score": 4, "kernel_id": "id-1", "knobs": {"tile": 16}},
        {"instance": "k2", "score": 2, "kernel_id": "id-2", "knobs": {"tile": 64}, "unmeasured": True},
    ]
    with Client(server.url) as rank:
        assert rank(CONV, ["gone", "id-2", "k1"]) == ["k1", "id-2", "gone"]


def test_a_batch_answers_each_request_in_its_place(server):
    requests = [{"problem": CONV}, {"problem": gemm(m=0)}, 7, {"problem": gemm(64), "device": "H100"}]
    status, batch = server.call("/v1/sort/batch", {"requests": requests})
    assert status == 200 and batch["replies"] == [server.call("/v1/sort", r)[1] for r in requests]
    TypeAdapter(BatchReply).validate_python(batch)


@pytest.mark.parametrize(
    ("body", "status", "field"),
    [
        (b"", 400, "body"),
        (b"{", 400, "body"),
        (b"\xff\xfe{}", 400, "body"),
        (b'{"problem": {"op": "gemm", "m": NaN}}', 400, "body"),
        (b"[" * 5000, 400, "body"),
        (b'{"problem":' + b"[" * MAX_DEPTH + b"]" * MAX_DEPTH + b"}", 422, "body"),
        ([], 422, "body"),
        ({}, 422, "problem"),
        (gemm(), 422, "problem"),
        ({"problem": CONV | {"groups": 3}}, 422, "groups"),
        ({"problem": CONV | {"n": 10**30}}, 422, "n"),
        ({"problem": CONV, "graph": {}}, 422, "graph"),
        ({"graph": {"nodes": 3}}, 422, "graph"),
        ({"problem": CONV, "limt": 3}, 422, "limt"),
        ({"problem": CONV, "limit": 0}, 422, "limit"),
        ({"problem": CONV, "digests": 1}, 422, "digests"),
        ({"problem": {"op": "attention"}}, 422, "op"),
        ({"problem": gemm()}, 422, "device"),
        ({"problem": gemm(), "device": {"cu_count": "many"}}, 422, "device.cu_count"),
        ({"problem": gemm(), "revision": "cc"}, 422, "revision"),
        ({"problem": gemm(), "revision": "aaa"}, 422, "revision"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_is_a_4xx_that_names_the_field(server, body, status, field):
    got, refusal = server.call("/v1/sort", body)
    assert (got, refusal["field"]) == (status, field) and refusal["error"]


def test_limits_are_refused_without_reading_or_sorting(server):
    connection = server.connect()
    connection.request("POST", "/v1/sort", headers={"Content-Length": str(MAX_BODY_BYTES + 1)})
    assert connection.getresponse().status == 413  # although not one byte of the body was sent
    connection.close()
    connection.request("POST", "/v1/sort", iter([b" " * MAX_BODY_BYTES, b"{}"]))
    assert connection.getresponse().status == 413
    connection.close()
    before = server.metric("kernelrank_sorts_total")
    assert server.call("/v1/sort/batch", {"requests": [{"problem": CONV}] * (MAX_BATCH + 1)})[0] == 413
    assert server.metric("kernelrank_sorts_total") == before
    assert server.call("/v1/sort/batch", {"requests": [{"problem": CONV}] * MAX_BATCH})[0] == 200
    assert server.metric("kernelrank_sorts_total") == before + MAX_BATCH


def test_the_other_routes(server):
    assert server.call("/healthz") == (200, {"status": "ok", "models": 4, "unloadable": 0})
    assert {m["model"] for m in server.call("/v1/models")[1]["models"]} == set(server.ids.values())
    document = server.call("/openapi.json")[1]
    routes = ("sort", "sort/batch", "models", "reports", "state")
    assert set(document["paths"]) == {"/healthz", "/metrics", *(f"/v1/{route}" for route in routes)}
    assert document["security"] == [{"token": []}, {}]
    (example,) = document["components"]["schemas"]["SortRequest"]["examples"]
    assert server.call("/v1/sort", example)[0] == 200
    every_key = dict.fromkeys(document["components"]["schemas"]["SortRequest"]["properties"])
    assert server.call("/v1/sort", every_key | example)[0] == 200
    assert server.call("/docs")[0] == 200 and server.call("/v1/sort")[0] == 405
    assert "/v1/sort" in server.call("/sort")[1]["error"]
    assert server.metric('kernelrank_warnings_total{code="unchecked"}') > 0


@contextmanager
def steady_load(server):
    """Sorts on new connections, so that every worker gets some. Yields the statuses and models seen."""
    seen, stop = [], threading.Event()

    def run():
        while not stop.wait(0.005):
            try:
                status, reply = server.call("/v1/sort", {"problem": gemm()})
                seen.append((status, reply.get("model")))
            except OSError as error:
                seen.append((error, None))

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield seen
    finally:
        stop.set()
        thread.join()


def children(server):
    pid = server.process.pid
    return [int(x) for x in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def test_workers_follow_promotion_and_outlive_a_damaged_model(tmp_path):
    path, log = tmp_path / "promoted" / "gemm.krm", tmp_path / "shapes.jsonl"
    first = save(tile_model(), path).id
    with serving(tmp_path, "--workers", 2, "--log-shapes", log) as server:
        with steady_load(server) as seen:
            eventually(lambda: seen)
            second = save(tile_model(trees=ensemble([1.0])), path).id
            eventually(lambda: seen[-30:] == [(200, second)] * 30)
            path.write_bytes(path.read_bytes()[:500])
            eventually(lambda: server.call("/healthz")[1]["unloadable"] == 1)
            count = len(seen)
            eventually(lambda: len(seen) > count + 30)
        assert set(seen) == {(200, first), (200, second)} and seen[-1] == (200, second)
        assert server.metric("kernelrank_sorts_total") == len(seen)
        eventually(lambda: read_shapes([log]).counts if log.stat().st_size else False)
    assert read_shapes([log]).counts == {parse_problem(gemm()): len(seen)}
    assert server.log.count("is damaged") == 1


def test_a_worker_that_dies_is_replaced_with_the_last_good_model(tmp_path):
    model = save(tile_model(), tmp_path / "m.krm")
    with serving(tmp_path / "m.krm", "--workers", 2) as server:
        eventually(lambda: len(children(server)) == 2)
        (tmp_path / "m.krm").write_text("damaged")
        old = children(server)
        for pid in old:
            os.kill(pid, signal.SIGKILL)
        eventually(lambda: len(set(children(server)) - set(old)) == 2)
        assert server.sort(gemm())["model"] == model.id
        new = children(server)
    assert not any(Path(f"/proc/{pid}").exists() for pid in new)


def test_a_policy_is_followed_and_a_token_is_required(tmp_path):
    save(tile_model(), tmp_path / "m.krm")
    policy, token = tmp_path / "policy.toml", tmp_path / "token"
    policy.write_text("")
    token.write_text("s3cret\r\n")
    with serving(tmp_path / "m.krm", "--policy", policy, "--token-file", token) as server:
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "s3cret"}):
            assert server.call("/v1/sort", {"problem": gemm()}, headers)[0] == 401
        assert [server.call(path)[0] for path in ("/metrics", "/v1/models", "/healthz")] == [401, 401, 200]
        with pytest.raises(EndpointError, match="refused the token"):
            Client(server.url, token="wrong")(gemm())
        with Client(server.url, token="s3cret", timeout_s=30) as client:
            assert client(gemm())[0] == "t128"
            policy.write_text('[[ban]]\ninstance = "t128"\n[[pin]]\ninstance = "t16"')
            eventually(lambda: labels(client.sort(gemm())) == ["t16", "t64", "t32", "split"])
            assert client.sort(gemm())["ranked"][0] == {"instance": "t16", "score": 2, "pinned": True}


def test_serve_refuses_to_start_with_one_line(kernelrank, tmp_path):
    save(tile_model(), tmp_path / "m.krm")
    (tmp_path / "bad.krm").write_text("not a model")
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes.txt").write_text(json.dumps(gemm()))
    no_token = {"KERNELRANK_TOKEN": ""}
    assert "needs a token" in kernelrank.error("serve", "m.krm", "--host", "0.0.0.0", env=no_token)
    assert "damaged" in kernelrank.error("serve", "m.krm", "bad.krm")
    assert "holds no model" in kernelrank.error("serve", "empty")
    assert "not a shape log" in kernelrank.error("serve", "m.krm", "--port", 0, "--log-shapes", "notes.txt")
    assert json.loads((tmp_path / "notes.txt").read_text()) == gemm()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in kernelrank.error("serve", "m.krm", "--port", taken.getsockname()[1], code=1)
