"""Clients that send too much, too little or too slowly, against servers of our own on loopback."""

import http.client
import json
import os
import socket
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from helpers.serving import eventually, gemm, serving, tile_model
from kernelrank.models.file import save
from kernelrank.serving.connections import MAX_HEAD_BYTES, MAX_HEADERS

POST = b"POST /v1/sort HTTP/1.1\r\nAuthorization: Bearer t\r\n"
CHUNKED = POST + b"Transfer-Encoding: chunked\r\n\r\n"
HEALTH = b"GET /healthz HTTP/1.1\r\n\r\n"
LARGE_REPLY = b"GET /openapi.json HTTP/1.1\r\n\r\n"
STALLS = {
    "silent": b"",
    "half a head": POST,
    "half a body": POST + b"Content-Length: 1000000\r\n\r\n{",
    "half a chunk": CHUNKED + b"ffff\r\n{",
    "a refused body": b"POST /v1/sort HTTP/1.1\r\nContent-Length: 1000000\r\n\r\n",
    "idle": HEALTH,
    "never reading": LARGE_REPLY * 1000,
}


@contextmanager
def limited(folder, files=None, **limits):
    save(tile_model(), folder / "m.krm")
    before = f"from kernelrank.serving import connections; vars(connections).update({limits})"
    if files:
        before += f"; import resource; resource.setrlimit(resource.RLIMIT_NOFILE, ({files}, {files}))"
    with serving(folder / "m.krm", env={"KERNELRANK_TOKEN": "t"}, before=before) as server:
        assert server.call("/healthz")[0] == 200
        yield server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It closes nothing for being late."""
    limits = {"HEAD_S": 900, "TRANSFER_S": 900, "IDLE_S": 900, "_LINGER_S": 900, "MAX_HELD_BYTES": 2**24}
    with limited(tmp_path_factory.mktemp("patient"), files=64, **limits) as running:
        yield running


def connect(server, data=b""):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(60)
    client.connect(("127.0.0.1", urlsplit(server.url).port))
    with suppress(ConnectionError):
        client.sendall(data)
    return client


def replies(client, count=1):
    with client, client.makefile("rb") as stream:
        for _ in range(count):
            status, headers = int(stream.readline().split()[1]), http.client.parse_headers(stream)
            yield status, json.loads(stream.read(int(headers["content-length"])))


def resident_mib(server):
    return (
        int(Path(f"/proc/{server.process.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        >> 20
    )


def held_by_server(server, client):
    """A socket that no process holds has the inode 0."""
    ends = [f"0100007F:{port:04X}" for port in (urlsplit(server.url).port, client.getsockname()[1])]
    rows = map(str.split, Path("/proc/net/tcp").read_text().splitlines())
    return any(row[1:3] == ends and row[9] != "0" for row in rows)


def head(size):
    return HEALTH[:-2] + b"X: ".ljust(size - len(HEALTH) - 2, b"a") + b"\r\n\r\n"


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (head(MAX_HEAD_BYTES), 200),
        (head(MAX_HEAD_BYTES + 1), 431),
        (HEALTH[:-2] + b"a: b\r\n" * MAX_HEADERS + b"\r\n", 200),
        (HEALTH[:-2] + b"a: b\r\n" * (MAX_HEADERS + 1) + b"\r\n", 431),
        (b"GET /" + b"a" * 2**20, 431),
        (b"\r\n" * 2**19, 431),
        (b"POST /v1/sort HTTP/1.1\r\n" + b"a" * 2**20, 431),
        (CHUNKED + b"1;" + b"a" * 2**20, 431),
        (CHUNKED + b"0\r\nX: " + b"a" * 2**20, 431),
        (CHUNKED + b"0\r\n" + b"a: b\r\n" * MAX_HEADERS + b"\r\n", 431),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_everything_but_the_body_is_limited_before_the_token_is_checked(server, data, status):
    ((got, reply),) = replies(connect(server, data))
    assert got == status and (status == 200 or reply["field"] == "headers")


def test_small_chunks_and_pipelined_requests_are_answered_in_order(server):
    sizes, data = [64, 1024] * 100, b""
    for number, m in enumerate(sizes):
        body = json.dumps({"problem": gemm(m)}).encode().ljust(0 if number % 99 else 20_000)
        data += CHUNKED + b"".join(b"1\r\n%c\r\n" % byte for byte in body) + b"0\r\nX: y\r\n\r\n"
    picks = [reply["ranked"][0]["instance"] for _, reply in replies(connect(server, data), len(sizes))]
    assert picks == ["split", "t128"] * 100


@pytest.mark.parametrize(
    ("start", "piece"),
    [
        (POST, b"X: " + b"a" * 1000 + b"\r\n"),
        (CHUNKED, b"400\r\n" + b" " * 1024 + b"\r\n"),
        (CHUNKED + b"0\r\n", b"X: " + b"a" * 1000 + b"\r\n"),
        (b"", LARGE_REPLY),
    ],
    ids=["headers", "chunks", "trailers", "pipelining"],
)
def test_memory_stays_flat_while_a_client_keeps_sending(server, start, piece):
    before, mebibyte = resident_mib(server), piece * (2**20 // len(piece))
    with connect(server, start) as client:
        client.settimeout(1)
        with suppress(ConnectionError, TimeoutError):
            for _ in range(64):
                client.sendall(mebibyte)
        assert server.call("/healthz")[0] == 200 and resident_mib(server) - before < 20


def test_unfinished_bodies_share_one_limit(server):
    data = POST + b"Content-Length: 4000000\r\n\r\n" + b" " * 3_000_000
    with ExitStack() as stack:
        clients = [stack.enter_context(connect(server, data)) for _ in range(12)]
        eventually(lambda: sum(held_by_server(server, client) for client in clients) == 2**24 // len(data))


@pytest.mark.parametrize("stall", STALLS)
def test_stalled_connections_cannot_use_up_the_file_descriptors(server, stall):
    with ExitStack() as stack:
        for _ in range(3):
            for _ in range(35):
                stack.enter_context(connect(server, STALLS[stall][:3000]))
            probe = connect(server, HEALTH)
            for _ in range(5):
                stack.enter_context(connect(server, STALLS[stall]))
            assert next(replies(probe))[0] == 200


def test_every_stalled_connection_is_closed_even_if_it_drips(tmp_path):
    drips = {
        POST + b"X: ": b"a",
        STALLS["half a body"]: b" ",
        STALLS["a refused body"]: b" ",
        HEALTH: b"\r\n",
    }
    with limited(tmp_path, HEAD_S=2, TRANSFER_S=2, IDLE_S=2) as server, ExitStack() as stack:
        dripping = {stack.enter_context(connect(server, data)): byte for data, byte in drips.items()}
        clients = [*dripping, *(stack.enter_context(connect(server, data)) for data in STALLS.values())]
        assert server.call("/healthz")[0] == 200  # so the others have been accepted

        def all_closed():
            for client, byte in dripping.items():
                with suppress(ConnectionError):
                    client.send(byte)
            return not any(held_by_server(server, client) for client in clients)

        eventually(all_closed)
