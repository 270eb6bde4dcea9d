"""Bounds what a connection can hold before the application sees it: time, memory and a file descriptor.

uvicorn's httptools protocol limits none of these, and its h11 one is several times slower.
"""

import asyncio
import math
import resource
import time
from collections import OrderedDict
from functools import cache
from http import HTTPStatus
from itertools import chain
from pathlib import Path
from typing import Any

import orjson
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

MAX_HEAD_BYTES = 65_536  # the request line with the headers; also a chunk's extensions, or the trailers
MAX_HEADERS = 256
MAX_CONNECTIONS = 10_000
MAX_HELD_BYTES = 256 * 2**20  # of unfinished requests and unread replies, over all of a worker's connections
HEAD_S = 10.0
TRANSFER_S = 60.0  # for a body to arrive, or for a reply to be read
IDLE_S = 75  # over the 60 s after which load balancers commonly drop a connection themselves

_LINGER_S = 2.0  # closing while the client still sends would reset the connection, and lose the refusal
_SLICE_BYTES = 4096  # the parser takes in every request that it is fed, so it is fed little at a time
_QUEUED_REQUEST_BYTES = 4096  # about what uvicorn's objects for one take
_SPARE_FILES = 24  # for models, logs and metrics, and for connections that are being opened or closed


class _Pool:
    """A worker's connections, with the one that has waited longest for its client first."""

    def __init__(self) -> None:
        self.since: OrderedDict[Connection, float] = OrderedDict()
        self.pipelining: set[Connection] = set()  # these always look active, so they give way first
        self.held_bytes = 0
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - len([*Path("/dev/fd").iterdir()])
        self._capacity = min(max(files - _SPARE_FILES, 2), MAX_CONNECTIONS)
        self._close_overdue()

    def add(self, connection: "Connection") -> None:
        if len(self.since) >= self._capacity:
            waiting = (other for other in self.since if not other.busy)
            next(chain(self.pipelining, waiting, self.since)).drop()
        self.since[connection] = time.monotonic()

    def free_memory(self) -> None:
        while self.held_bytes > MAX_HELD_BYTES:
            max(self.since, key=lambda connection: connection.held_bytes).drop()

    def _close_overdue(self) -> None:
        asyncio.get_running_loop().call_later(HEAD_S / 10, self._close_overdue)
        now = time.monotonic()
        for connection, since in list(self.since.items()):
            if now - since > connection.allowance_s:
                connection.drop()


_pool = cache(_Pool)  # made on a worker's first connection, when its loop runs and its files are open


class _Flow(FlowControl):
    """uvicorn reads on after every reply, however many pipelined requests are waiting."""

    unparsed = memoryview(b"")

    def resume_reading(self) -> None:
        if self.read_paused and not self.unparsed:
            super().resume_reading()


class Connection(HttpToolsProtocol):
    flow: _Flow
    held_bytes = 0
    _running: RequestResponseCycle | None = None  # uvicorn's `cycle` is the last one parsed
    _part = "head"  # what the client owes: "head", "body", nothing (""), or its end once "refused"
    _unanswered = 0  # whole requests, less replies
    _head_bytes = 0  # parsed since the last end of a head, or piece of a body
    _request_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow, self._pool = _Flow(transport), _pool()
        self._pool.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._leave()
        super().connection_lost(exc)

    @property
    def busy(self) -> bool:
        """Whether the client is waiting for the server, and not the reverse."""
        return self._unanswered > 0 and not self.transport.get_write_buffer_size()

    @property
    def allowance_s(self) -> float:
        if self._part == "refused":
            return _LINGER_S
        if self.busy:
            return math.inf
        if self._part == "body" or self.transport.get_write_buffer_size():
            return TRANSFER_S
        return HEAD_S if self._part else IDLE_S

    def drop(self) -> None:
        self._leave()
        self.transport.abort()  # `close` would wait for the client to read

    def _leave(self) -> None:
        self._end_request()
        self._pool.since.pop(self, None)
        self._pool.pipelining.discard(self)
        self._pool.held_bytes -= self.held_bytes
        self.held_bytes = 0

    def _end_request(self) -> None:
        self.flow.unparsed = _Flow.unparsed
        self.pipeline.clear()
        if self._running is not None:
            self._running.disconnected = True
            self._running.message_event.set()

    def _advance(self, part: str) -> None:
        """Only a new part restarts the clock, so a request cannot be kept alive a byte at a time."""
        self._part = part
        if self in (since := self._pool.since):
            since[self] = time.monotonic()
            since.move_to_end(self)

    def _count_memory(self) -> None:
        held = self._request_bytes + len(self.flow.unparsed) + _QUEUED_REQUEST_BYTES * len(self.pipeline)
        if self.flow.write_paused:
            held += self.transport.get_write_buffer_size()
        if held != self.held_bytes and self in self._pool.since:
            self._pool.held_bytes += held - self.held_bytes
            self.held_bytes = held
            (self._pool.pipelining.add if self.pipeline else self._pool.pipelining.discard)(self)
            self._pool.free_memory()

    def data_received(self, data: bytes) -> None:
        flow = self.flow
        self._parse(memoryview(bytes(flow.unparsed) + data if flow.unparsed else data))

    def _parse(self, data: memoryview) -> None:
        while data and not self.pipeline and self._part != "refused" and not self.transport.is_closing():
            size = min(len(data), _SLICE_BYTES, MAX_HEAD_BYTES - self._head_bytes)
            self._head_bytes += size
            if self._part != "body" or not self.cycle.response_complete:  # else the body is being discarded
                self._request_bytes += size
            super().data_received(data[:size])  # type: ignore[arg-type]
            data = data[size:]
            if self._head_bytes >= MAX_HEAD_BYTES or len(self.headers or ()) > MAX_HEADERS:
                self._refuse()
        self.flow.unparsed = data if data and self.pipeline else _Flow.unparsed
        if self.flow.unparsed:
            self.flow.pause_reading()
        self._count_memory()

    def _refuse(self) -> None:
        if self._part == "refused" or self.transport.is_closing():
            return
        if self._unanswered or (self._part == "body" and self.cycle.response_started):
            self.drop()  # a refusal now would be taken for another request's reply
            return
        message = (
            f"the request line and headers may have {MAX_HEAD_BYTES:,} bytes and {MAX_HEADERS} fields, and so "
            "may trailers: put the request in the body"
        )
        body = orjson.dumps({"error": message, "field": "headers"})
        status = HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE
        head = f"HTTP/1.1 {status.value} {status.phrase}\r\ncontent-type: application/json\r\n"
        self.transport.write(
            f"{head}content-length: {len(body)}\r\nconnection: close\r\n\r\n".encode() + body
        )
        self.transport.write_eof()
        self._end_request()
        self._advance("refused")

    def send_400_response(self, *args: Any) -> None:
        if len(self.headers or ()) > MAX_HEADERS:
            self._refuse()
        else:
            super().send_400_response(*args)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        if not self._part:
            self._advance("head")

    def on_headers_complete(self) -> None:
        if len(self.headers) > MAX_HEADERS:
            raise ValueError  # it stops the parser, and `send_400_response` is called
        super().on_headers_complete()
        if not self.pipeline:
            self._running = self.cycle
        self._head_bytes = 0
        self._advance("body")

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if len(self.headers) > MAX_HEADERS:
            raise ValueError
        super().on_message_complete()
        self._head_bytes = self._request_bytes = 0
        self._unanswered += 1
        self._advance("")

    def on_response_complete(self) -> None:
        self._unanswered -= 1
        self._running = self.pipeline[-1][0] if self.pipeline else None
        self._advance(self._part)
        super().on_response_complete()
        if self.flow.unparsed and not self.pipeline:
            self._parse(self.flow.unparsed)
            self.flow.resume_reading()
        elif self.held_bytes or self.flow.write_paused:
            self._count_memory()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._count_memory()
