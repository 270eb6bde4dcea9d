"""What reports cost the endpoint: its CPU time for a sort with 64 reporting clients, beside the same without them.

python benchmarks/reports.py MODEL

MODEL is a model of the H100 table. Two servers get the same sorts at the same time, each on 64 connections, and no
problem is sent twice. For the second, each connection also has a client's real reporter. It reports every sort as a
tuned shape with 3 timings, or 32 for the 2% that are audited, and one batch in ten is sent twice. The clients poll
/v1/state every 2 s, and /metrics is scraped every 15 s. Nothing is launched, so the reported times are placeholders.
At the end, every launch and every row must be in the store once.
"""

import argparse
import asyncio
import json
import tempfile
import threading
import time
import urllib.request
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict
from itertools import islice
from pathlib import Path

import orjson
import uvloop
from endpoint import CONNECTIONS, Connection, running, sorts
from scorer import table_requests

from kernelrank.core.errors import KernelrankError
from kernelrank.models import load
from kernelrank.models.model import Model
from kernelrank.ops.parse import parse_problem
from kernelrank.serving import Client
from kernelrank.serving.following import REFRESH_S
from kernelrank.serving.traffic import audits
from kernelrank.serving.traffic.journal import Journal
from kernelrank.serving.traffic.reporter import Origin, Reporter

ROUND = 1000  # the servers wait for each other after this many, so that both meet the same machine
SCRAPE_S = 15
AUDIT = 0.02
LAUNCHES = 5


class Fleet:
    """The reporting side of the clients. `rows` and `launches` count what they have reported."""

    def __init__(self, url: str, model: Model) -> None:
        self._model, self._url = model, url
        self._origin = Origin(model.catalog.op, model.devices[0], "load-test", ("", ""))
        self._clients = [Client(url, timeout_s=120) for _ in range(CONNECTIONS)]
        self.reporters = [
            Reporter(self._sender(client), f"node{i}", audits.REPORT_S)
            for i, client in enumerate(self._clients)
        ]
        self.rows, self.launches, self.events = Counter(), Counter(), []
        self.stop = threading.Event()

    def _call(self, kind: str, call: Callable[[], object]) -> None:
        try:
            self.events.append(kind if call() else "errors")
        except (KernelrankError, OSError):
            self.events.append("errors")

    def _sender(self, client: Client) -> Callable[[dict], None]:
        def send(batch: dict) -> None:
            self._call("batches", lambda: client.report(batch))
            if int(batch["batch"], 16) % 10 == 0:
                self._call("retries", lambda: not client.report(batch))

        return send

    def report(self, number: int, request: bytes, reply: bytes) -> None:
        problem = parse_problem(orjson.loads(request.partition(b"\r\n\r\n")[2])["problem"])
        labels = [entry["instance"] for entry in orjson.loads(reply)["ranked"][:3]]
        if audited := audits.covers(AUDIT, problem, self._model.id):
            labels = list(dict.fromkeys([*labels, *self._model.catalog.labels]))[: audits.CANDIDATES]
        times_us = {label: 10 + hash((label, problem.key)) % 1000 / 7 for label in labels}
        facts = {"model": self._model.id, "times_us": times_us, "audited": audited}
        tally = self.reporters[number].tally(self._origin, self._model.catalog, problem, labels[0], **facts)
        for _ in range(LAUNCHES):
            tally.count()
        self.launches[hash((f"node{number}", problem.key))] += LAUNCHES
        self.rows.update(hash((f"node{number}", problem.key, *row)) for row in times_us.items())

    def poll(self) -> None:
        scraped, device = time.monotonic(), asdict(self._origin.device)
        while not self.stop.wait(REFRESH_S):
            for client in self._clients:
                self._call("polls", lambda client=client: client.state(self._origin.op, device))
            if time.monotonic() - scraped >= SCRAPE_S:
                scraped = time.monotonic()
                self.scrape()

    def scrape(self) -> None:
        self._call("scrapes", lambda: urllib.request.urlopen(f"{self._url}/metrics", timeout=120).read())


class Recording(Connection):
    def __init__(self, requests: Iterator[bytes], statuses: Counter) -> None:
        super().__init__(requests, statuses)
        self.exchanges: list[tuple[bytes, bytes]] = []

    def answered(self, request: bytes, reply: bytes) -> None:
        self.exchanges.append((request, reply))


async def send_to_both(ports: list[int], requests: list[bytes], fleet: Fleet, statuses: Counter) -> None:
    """The clients count their launches afterwards. A client that is slow to send its next request would cost its
    server more for each, and so count against one side."""
    loop, streams = asyncio.get_running_loop(), [iter(requests) for _ in ports]
    opened = [[Recording(stream, statuses) for stream in streams] for _ in range(CONNECTIONS)]
    for pair in opened:
        for port, connection in zip(ports, pair, strict=True):
            await loop.create_connection(lambda connection=connection: connection, "127.0.0.1", port)
    await asyncio.wait_for(asyncio.gather(*(one.done for pair in opened for one in pair)), 300)
    for number, (_, reporting) in enumerate(opened):
        for request, reply in reporting.exchanges:
            fleet.report(number, request, reply)


def stored(store: str) -> tuple[Counter, Counter]:
    rows, launches = Counter(), Counter()
    for batch in Journal(store).read():
        for shape in batch["shapes"]:
            place = batch["source"], shape["problem"]
            launches[hash(place)] += shape["launches"]
            rows.update(hash((*place, *row)) for row in shape.get("timings", {}).items())
    return rows, launches


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--sorts", type=int, default=200_000, help="for each server (default: %(default)s)")
    args = parser.parse_args()
    model, statuses = load(args.model), Counter()
    stream = sorts(table_requests(model), with_candidates=True)
    command = ("-m", "kernelrank.cli", "serve", args.model, "--port", 0, "--json")
    with (
        tempfile.TemporaryDirectory() as store,
        running(*command) as plain,
        running(*command, "--reports", store) as ours,
    ):
        fleet, servers = Fleet(f"http://127.0.0.1:{ours.port}", model), (plain, ours)
        for server in servers:  # they announce themselves before they take requests
            urllib.request.urlopen(f"http://127.0.0.1:{server.port}/metrics", timeout=120).read()
        before, started = [server.cpu_s() for server in servers], time.monotonic()
        (poller := threading.Thread(target=fleet.poll, daemon=True)).start()
        for done in range(0, args.sorts, ROUND):
            requests = list(islice(stream, min(ROUND, args.sorts - done)))
            uvloop.run(send_to_both([server.port for server in servers], requests, fleet, statuses))
        fleet.stop.set()
        poller.join()
        for reporter in fleet.reporters:
            reporter.flush()
        fleet.scrape()
        plain_us, ours_us = (
            1e6 * (s.cpu_s() - cpu) / args.sorts for s, cpu in zip(servers, before, strict=True)
        )
        memory, seconds = [server.resident_mib() for server in servers], time.monotonic() - started
        rows, launches = stored(store)
    events = Counter(fleet.events)
    result = {
        "sorts": args.sorts,
        "seconds": round(seconds),
        **events,
        "errors": 2 * args.sorts - statuses[200] + events["errors"],
        "rows": fleet.rows.total(),
        "rows_lost": (fleet.rows - rows).total(),
        "rows_doubled": (rows - fleet.rows).total(),
        "launches_lost": (fleet.launches - launches).total(),
        "launches_doubled": (launches - fleet.launches).total(),
        "cpu_us_a_sort": {"without_reports": round(plain_us, 1), "with_reports": round(ours_us, 1)},
        "added": round(ours_us / plain_us - 1, 3),
        "resident_mib": {"without_reports": memory[0], "with_reports": memory[1]},
    }
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
