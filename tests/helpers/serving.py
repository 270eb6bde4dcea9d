"""Small models whose right order is plain to see, and real servers for them."""

import http.client
import json
import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit

import numpy as np

from kernelrank.core.expr.infix import parse
from kernelrank.core.records.catalog import Catalog, Instance, Rule
from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.records.trees import Ensemble
from kernelrank.models.model import Model

MI355X = DeviceInfo("AMD Instinct MI355X", "gfx950", 256, "SPX/NPS1")
H100 = DeviceInfo("NVIDIA H100 80GB HBM3", "sm_90", 132)


def ensemble(trees, base=0.0):
    """Each tree is a leaf's value, or (feature, threshold, left, right)."""
    roots, rows = [], []
    for tree in trees:
        roots.append(len(rows))
        pending = [(tree, None, 0)]
        while pending:
            node, parent, side = pending.pop()
            if parent is not None:
                rows[parent][side] = len(rows)
            if isinstance(node, tuple):
                pending += [(node[3], len(rows), 3), (node[2], len(rows), 2)]
            rows.append([*node[:2], -1, -1] if isinstance(node, tuple) else [-1, node, -1, -1])
    kinds = (np.int32, np.float64, np.int32, np.int32)
    columns = [np.array([row[i] for row in rows], kind) for i, kind in enumerate(kinds)]
    return Ensemble(np.array(roots, np.int32), *columns, base)


def steps(feature, values):
    """A tree that gives values[i] where the feature is i."""
    tree = values[-1]
    for i in reversed(range(len(values) - 1)):
        tree = (feature, i, values[i], tree)
    return tree


def gemm(m=1024, **fields):
    return {"op": "gemm", "dtype": "fp16", "m": m, "n": 256, "k": 512} | fields


def tile_catalog(**changes):
    divides = Rule(parse("divisible(m, kernel.tile)"), "its tile does not divide m")
    instances = [
        Instance(f"t{tile}", {"tile": tile}, (divides,), digest=f"d{tile}") for tile in (16, 32, 64, 128)
    ]
    half = Rule(parse("dtype == 'fp16'"), "it takes fp16")
    instances.append(Instance("split", {"tile": 1}, (half,), parse("4 * m * n"), deterministic=False))
    return Catalog(
        **{"name": "tiles", "op": "gemm", "instances": tuple(instances), "checked": True} | changes
    )


def tile_model(**changes):
    """Up to m = 256 the order is split, t16, t32, t64, t128. Above, it is the reverse, with t128 and t64 close."""

    def by_tile(a, b, c, d, e):
        return (1, 1, a, (1, 16, b, (1, 32, c, (1, 64, d, e))))

    settings = {
        "catalog": tile_catalog(),
        "features": {"m": "$m", "tile": "$kernel.tile"},
        "trees": ensemble([(0, 256, by_tile(5, 4, 3, 2, 1), by_tile(1, 2, 3, 4.75, 5))]),
        "revisions": ("aaaa000000000000",),
        "devices": (MI355X,),
        "ranges": {"m": (64, 4096)},
        "shortlist_gap": 0.5,
    }
    return Model(**settings | changes)


def labels(ranked):
    """From a reply, or from what `sort` returns."""
    return (
        [e["instance"] for e in ranked["ranked"]]
        if isinstance(ranked, dict)
        else [e.instance for e in ranked]
    )


def codes(ranked):
    return (
        [w["code"] for w in ranked["warnings"]]
        if isinstance(ranked, dict)
        else [w.code for w in ranked.warnings]
    )


def dlpack(array):
    return SimpleNamespace(__dlpack__=array.__dlpack__, __dlpack_device__=array.__dlpack_device__)


class LikeTorch:
    """The few members of a PyTorch tensor that the dispatcher reads."""

    def __init__(self, array):
        self.array, self.shape, self.dtype = array, array.shape, f"torch.{array.dtype}"

    def stride(self):
        return tuple(stride // self.array.itemsize for stride in self.array.strides)

    def data_ptr(self):
        return self.array.ctypes.data

    def get_device(self):
        return -1


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


class Server:
    def __init__(self, process, url):
        self.process, self.url = process, url

    def connect(self):
        return http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=60)

    def call(self, path, body=None, headers=None):
        """The status, and the body as JSON where it is."""
        connection = self.connect()
        try:
            data = body if body is None or isinstance(body, bytes) else json.dumps(body)
            connection.request("GET" if body is None else "POST", path, data, headers or {})
            response = connection.getresponse()
            text = response.read().decode()
        finally:
            connection.close()
        return response.status, json.loads(text) if "json" in response.getheader("content-type") else text

    def sort(self, problem, **request):
        status, reply = self.call("/v1/sort", {"problem": problem, **request})
        assert status == 200, reply
        return reply

    def metric(self, prefix):
        lines = self.call("/metrics")[1].splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(prefix))


@contextmanager
def serving(*args, env=None, port=0, before=""):
    """`kernelrank serve` on loopback. It must stop cleanly when asked; its stderr is then in `.log`.

    `before` is Python that its process runs first.
    """
    script = f"{before}\nimport runpy; runpy.run_module('kernelrank.cli', run_name='__main__')"
    command = [
        sys.executable,
        "-c",
        script,
        "serve",
        *map(str, args),
        "--port",
        str(port),
        "--json",
    ]
    clean = {name: value for name, value in os.environ.items() if name != "KERNELRANK_TOKEN"}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, env=clean | (env or {})) as process:
        try:
            line = process.stdout.readline()
            assert line, process.stderr.read()
            server = Server(process, json.loads(line)["url"])
            yield server
        finally:
            process.terminate()
            log = process.communicate(timeout=60)[1]
    server.log = log
    assert process.returncode == 0 and "Traceback" not in log, log


@contextmanager
def scripted(respond):
    """A server on loopback that calls `respond(request, write)` for each POST, and keeps the `.requests`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            with suppress(ConnectionError):
                respond(server.requests[-1], self.wfile.write)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


def http_reply(body, status=200):
    """It does not say that the connection will be closed, though it will."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return b"HTTP/1.1 %d X\r\nContent-Length: %d\r\n\r\n%s" % (status, len(data), data)
