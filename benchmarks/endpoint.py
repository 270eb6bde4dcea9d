"""One worker's rate of sorts beside an empty async FastAPI route, and its memory under that load.

python benchmarks/endpoint.py MODEL

MODEL is a model of the H100 table. Both servers run here on loopback, on uvloop and httptools, and take turns
under 64 connections. Each sort has limit 10, and no problem is sent twice. A rate is requests for each second
of the server's CPU time, so that the load generator's share of the machine does not count.
"""

import argparse
import asyncio
import json
import os
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, islice, repeat
from pathlib import Path
from urllib.parse import urlsplit

import orjson
import uvloop
from scorer import table_requests

from kernelrank.models import load

CONNECTIONS = 64
ROUND = 10_000

EMPTY_SERVER = """
import json, socket, fastapi, uvicorn
app = fastapi.FastAPI()
@app.get("/")
async def empty():
    return {}
listener = socket.create_server(("127.0.0.1", 0))
print(json.dumps({"url": f"http://127.0.0.1:{listener.getsockname()[1]}"}), flush=True)
config = uvicorn.Config(app, loop="uvloop", http="httptools", log_level="warning", access_log=False)
uvicorn.Server(config).run([listener])
"""


class Server:
    def __init__(self, process: subprocess.Popen) -> None:
        self._proc = Path(f"/proc/{process.pid}")
        self.port = urlsplit(json.loads(process.stdout.readline())["url"]).port

    def cpu_s(self) -> float:
        user, system = (self._proc / "stat").read_text().rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    def resident_mib(self) -> float:
        return round(
            int((self._proc / "statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20, 1
        )


@contextmanager
def running(*arguments: object) -> Iterator[Server]:
    environment = {name: value for name, value in os.environ.items() if name != "KERNELRANK_TOKEN"}
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, env=environment
    ) as process:
        try:
            yield Server(process)
        finally:
            process.terminate()


class Connection(asyncio.Protocol):
    """Sends the next request as each reply ends."""

    def __init__(self, requests: Iterator[bytes], statuses: Counter) -> None:
        self._requests, self._statuses, self._received = requests, statuses, b""
        self.done = asyncio.get_running_loop().create_future()

    def connection_made(self, transport: asyncio.Transport) -> None:
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._transport = transport
        self._send()

    def _send(self) -> None:
        if request := next(self._requests, None):
            self._request = request
            self._transport.write(request)
        else:
            self._transport.close()

    def data_received(self, data: bytes) -> None:
        self._received += data
        head, _, body = self._received.partition(b"\r\n\r\n")
        if body and len(body) == int(head.partition(b"content-length: ")[2].partition(b"\r")[0]):
            self._statuses[int(head[9:12])] += 1
            self._received = b""
            if head[9:12] == b"200":
                self.answered(self._request, body)
            self._send()

    def answered(self, request: bytes, reply: bytes) -> None:
        """For a subclass that reads the replies."""

    def connection_lost(self, error: Exception | None) -> None:
        self.done.set_result(None)


async def send_all(port: int, requests: list[bytes]) -> int:
    """How many were answered with 200."""
    loop, pending, statuses = asyncio.get_running_loop(), iter(requests), Counter()
    opened = [
        await loop.create_connection(lambda: Connection(pending, statuses), "127.0.0.1", port)
        for _ in range(CONNECTIONS)
    ]
    await asyncio.wait_for(asyncio.gather(*(connection.done for _, connection in opened)), 300)
    return statuses[200]


def sorts(requests: list[dict], with_candidates: bool) -> Iterator[bytes]:
    """The table's problems, again and again with larger batches."""
    seen = set()
    for extra in count():
        for request in requests:
            problem = request["problem"] | {"n": request["problem"]["n"] + extra}
            if (key := hash(orjson.dumps(problem))) not in seen:
                seen.add(key)
                candidates = request["candidates"] if with_candidates else None
                body = orjson.dumps({"problem": problem, "candidates": candidates, "limit": 10})
                yield b"POST /v1/sort HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (
                    len(body),
                    body,
                )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--requests", type=int, default=200_000, help="of each kind (default: %(default)s)")
    args = parser.parse_args()
    requests = table_requests(load(args.model))
    ours = ("-m", "kernelrank.cli", "serve", args.model, "--port", 0, "--json")
    with running("-c", EMPTY_SERVER) as empty, running(*ours) as server:
        loads = {
            "empty route": (empty, repeat(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")),
            "sort, with candidates": (server, sorts(requests, True)),
            "sort, whole catalog": (server, sorts(requests, False)),
        }
        cpu_s, wall_s, answered, memory = Counter(), Counter(), Counter(), []
        for target, stream in loads.values():
            uvloop.run(send_all(target.port, list(islice(stream, 500))))
        for done in range(0, args.requests, ROUND):
            for name, (target, stream) in loads.items():
                batch = list(islice(stream, min(ROUND, args.requests - done)))
                cpu, wall = target.cpu_s(), time.perf_counter()
                answered[name] += uvloop.run(send_all(target.port, batch))
                cpu_s[name] += target.cpu_s() - cpu
                wall_s[name] += time.perf_counter() - wall
            memory.append(server.resident_mib())
    result = {
        name: {
            "errors": args.requests - answered[name],
            "rate": round(args.requests / cpu_s[name]),
            "share_of_empty": round(cpu_s["empty route"] / cpu_s[name], 3),
            "wall_rate": round(args.requests / wall_s[name]),
            "wall_share_of_empty": round(wall_s["empty route"] / wall_s[name], 3),
        }
        for name in loads
    }
    print(
        json.dumps(result | {"resident_mib": {"first_round": memory[0], "last_round": memory[-1]}}, indent=1)
    )


if __name__ == "__main__":
    main()
