"""Runs the endpoint: the socket, the workers, and following the files."""

import gc
import ipaddress
import logging
import multiprocessing
import os
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing.process import BaseProcess

import uvicorn

from kernelrank.core.errors import InputError, KernelrankError, brief
from kernelrank.serving.client import TOKEN_VARIABLE
from kernelrank.serving.connections import IDLE_S, Connection
from kernelrank.serving.following import REFRESH_S, Periodic
from kernelrank.serving.registry import Registry
from kernelrank.serving.shape_log import ShapeLog
from kernelrank.serving.traffic.journal import Journal

_POLL_S = 0.5
_FLUSH_S = 5
_DRAIN_S = 5
_BACKLOG = 2048
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

log = logging.getLogger(__name__)


def listen(host: str, port: int, token: str | None) -> socket.socket:
    if not 0 <= port <= 65535:
        raise InputError(f"--port must be from 0 to 65535, not {port}")
    try:
        found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    except (socket.gaierror, UnicodeError) as error:
        raise InputError(f"--host {brief(host)} is not an address of this machine: {error}") from error
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    if not token and not ipaddress.ip_address(address[0]).is_loopback:
        raise InputError(
            f"--host {brief(host)} opens the endpoint to other machines, so it needs a token: "
            f"set {TOKEN_VARIABLE}, or pass --token-file"
        )
    try:
        return socket.create_server(address[:2], family=family, backlog=_BACKLOG)
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise KernelrankError(
            f"cannot listen on {host}:{port}: {cause}. Choose another --port or --host"
        ) from error


def serve(
    registry: Registry,
    listener: socket.socket,
    *,
    token: str | None,
    workers: int,
    shapes: ShapeLog | None,
    journal: Journal | None,
    announce: Callable[[str], None],
) -> None:
    """Serve until SIGINT or SIGTERM. Requests under way are finished first."""
    stop = threading.Event()
    with ExitStack() as stack:
        if workers > 1:
            # prometheus_client reads this as it is imported, and then keeps each worker's counts in files.
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="kernelrank-metrics-"))
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
        from kernelrank.serving.app import Endpoint

        config = uvicorn.Config(
            Endpoint(registry, token, shapes, journal),
            loop="uvloop",
            http=Connection,
            ws="none",
            lifespan="off",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=IDLE_S,
            timeout_graceful_shutdown=_DRAIN_S,
        )
        for number in _STOP_SIGNALS:
            stack.callback(signal.signal, number, signal.signal(number, lambda *_: stop.set()))
        gc.freeze()  # or each full collection would walk all that was imported
        gc.set_threshold(20_000)  # a batch of reports is freed before it sets off a collection
        host, port = listener.getsockname()[:2]
        announce(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")

        if registry.aliases:
            stack.callback(Periodic(registry.refresh_aliases, REFRESH_S).start().stop)

        def work() -> None:
            _work(uvicorn.Server(config), listener, registry, shapes, stop)

        if workers == 1:
            work()
        else:
            _supervise(work, workers, registry, stop)


def _work(
    server: uvicorn.Server,
    listener: socket.socket,
    registry: Registry,
    shapes: ShapeLog | None,
    stop: threading.Event,
) -> None:
    parent = multiprocessing.parent_process()

    def follow() -> None:
        flushed, pause = time.monotonic(), _POLL_S
        while not stop.wait(pause) and (parent is None or os.getppid() == parent.pid):
            started = time.thread_time()
            registry.refresh(quiet=parent is not None)  # the supervisor reports changes, once
            if shapes is not None and (shapes.filling or time.monotonic() - flushed > _FLUSH_S):
                shapes.flush()
                flushed = time.monotonic()
            # A large tree is slow to scan, and may have a tenth of the time.
            pause = min(max(_POLL_S, 10 * (time.thread_time() - started)), _FLUSH_S)
        server.should_exit = True

    follower = threading.Thread(target=follow, daemon=True)
    follower.start()
    try:
        server.run([listener])
    finally:
        stop.set()
        follower.join(_DRAIN_S)
        if shapes is not None:
            shapes.flush()


def _supervise(work: Callable[[], None], count: int, registry: Registry, stop: threading.Event) -> None:
    """Workers are forked, so one that replaces another starts with the last good models, whatever is on disk."""

    def start() -> BaseProcess:
        process = multiprocessing.get_context("fork").Process(target=work)
        process.start()
        return process

    workers = [start() for _ in range(count)]
    try:
        while True:
            time.sleep(_POLL_S)  # not stop.wait: a signal handler sets it from this same thread
            if stop.is_set():
                break
            registry.refresh()
            for number, worker in enumerate(workers):
                if not worker.is_alive() and not stop.is_set():
                    log.warning("worker %s ended with code %s: starting another", worker.pid, worker.exitcode)
                    workers[number] = start()
    finally:
        for worker in workers:
            worker.terminate()
        for worker in workers:
            worker.join(3 * _DRAIN_S)
            worker.kill()
