"""The endpoint's client, on the standard library alone."""

import copy
import encodings.idna  # noqa: F401  (else the first look-up imports it, and a fork then would copy a held lock)
import http.client
import io
import json
import os
import socket
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlencode, urlsplit

from kernelrank.core.errors import InputError, KernelrankError, brief

TOKEN_VARIABLE = "KERNELRANK_TOKEN"

_IDLE_CONNECTIONS = 8
_MALFORMED = (ValueError, LookupError, TypeError, RecursionError)


class EndpointError(KernelrankError):
    """The endpoint is down or slow, refused the token, or did not answer as kernelrank does."""


class _UntilDeadline(io.RawIOBase):
    """A socket's timeout starts again with every byte, so it would not bound a reply that trickles in."""

    def __init__(self, connection: socket.socket, deadline: float) -> None:
        self._socket, self._deadline = connection, deadline
        self._reader = connection.makefile("rb", buffering=0)  # keeps the socket open until the reply is read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int | None:
        left_s = self._deadline - time.monotonic()
        if left_s <= 0:
            raise TimeoutError
        self._socket.settimeout(left_s)
        return self._reader.readinto(buffer)

    def makefile(self, mode: str) -> "io.BufferedReader[_UntilDeadline]":
        return io.BufferedReader(self)

    def close(self) -> None:
        self._reader.close()
        super().close()


def check_token(token: str) -> str:
    token = token.strip()
    if not token or not token.isascii() or not token.isprintable():
        raise InputError(
            "a token must be one line of ASCII text: make one with `openssl rand -hex 16`", "token"
        )
    return token


def _plain(value: Any) -> Any:
    """NumPy's numbers and arrays, and mappings that are not dicts, as JSON has them."""
    if isinstance(value, Mapping):
        return dict(value)
    for method in ("tolist", "to_json"):
        if hasattr(value, method):
            return getattr(value, method)()
    if isinstance(value, Iterable) and not isinstance(value, bytes):
        return list(value)
    raise InputError(f"{brief(value)} cannot be sent as JSON: use numbers, text and lists")


class Client:
    """Safe across threads and forks. `timeout_s` bounds a whole call. `token` defaults to `$KERNELRANK_TOKEN`.

    A request that the endpoint refuses raises InputError; any other failure, EndpointError.
    """

    def __init__(self, url: str, *, token: str | None = None, timeout_s: float = 2.0) -> None:
        try:
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
                raise ValueError
            self._address = parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)
        except (ValueError, AttributeError):
            raise InputError(f"{brief(url)} is not an endpoint: write http://HOST:PORT", "endpoint") from None
        if not timeout_s > 0:
            raise InputError(f"timeout_s must be above 0, not {brief(timeout_s)}", "timeout_s")
        self.url, self._timeout_s = url, timeout_s
        self._kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        self._path = parts.path.rstrip("/").removesuffix("/v1/sort") + "/v1/"
        self._headers = {"Content-Type": "application/json"}
        if token := token or os.environ.get(TOKEN_VARIABLE):
            self._headers["Authorization"] = f"Bearer {check_token(token)}"
        self._idle: list[http.client.HTTPConnection] = []
        self._pid = os.getpid()

    @property
    def identity(self) -> tuple[str, str]:
        """Equal for clients of one endpoint with one token."""
        return self.url, self._headers.get("Authorization", "")

    def with_timeout(self, timeout_s: float) -> "Client":
        """A copy with connections of its own."""
        other = copy.copy(self)
        other._timeout_s, other._idle = timeout_s, []
        return other

    def __call__(self, problem: Mapping[str, Any], candidates: Iterable[str] | None = None) -> list[str]:
        """The labels that serve `problem`, best first. Candidates that the model does not know come last."""
        labels = candidates if candidates is None or isinstance(candidates, str) else list(candidates)
        reply, asked = self.sort(problem, labels), set(labels or ())
        ranked = [e["kernel_id"] if e.get("kernel_id") in asked else e["instance"] for e in reply["ranked"]]
        return [*ranked, *reply.get("unknown", ())]

    def sort(
        self,
        problem: Mapping[str, Any],
        candidates: Iterable[str] | None = None,
        limit: int | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        """The endpoint's whole reply. `options` are further keys of the request, such as `device`."""
        request = {"problem": problem, "candidates": candidates, "limit": limit, **options}
        status, data = self._send("sort", json.dumps(request, default=_plain).encode())
        with suppress(*_MALFORMED):
            reply: dict[str, Any] = json.loads(data)
            if status == 200 and all(type(entry["instance"]) is str for entry in reply["ranked"]):
                return reply
        raise self._failure(status, data)

    def report(self, batch: Mapping[str, Any]) -> bool:
        """Send a batch of reports. False says that the endpoint had stored it before."""
        status, data = self._send(
            "reports", json.dumps(batch, default=_plain, separators=(",", ":")).encode()
        )
        with suppress(*_MALFORMED):
            if status == 200:
                return bool(json.loads(data)["stored"])
        raise self._failure(status, data)

    def state(self, op: str = "", device: Mapping[str, Any] | None = None) -> dict[str, Any] | None:
        """The ids of the `models` that would answer, and the `policy`. None from a server without the route."""
        query = {"op": op, "device": json.dumps(device)} if op else {}
        status, data = self._send(f"state?{urlencode(query)}", None)
        if status in (404, 405, 501):
            return None
        with suppress(*_MALFORMED):
            reply: dict[str, Any] = json.loads(data)
            if status == 200 and type(reply["models"]) is list and type(reply["policy"]) is dict:
                return reply
        raise self._failure(status, data)

    def _failure(self, status: int, data: bytes) -> KernelrankError:
        if status == 401:
            return EndpointError(f"{self.url} refused the token: pass its own, or set {TOKEN_VARIABLE}")
        with suppress(*_MALFORMED):
            refusal = json.loads(data)
            message, field = str(refusal["error"]), refusal["field"]
            if status in (400, 413, 422):
                return InputError(message, field)
            if field == "reports":
                return EndpointError(f"{self.url}: {message}")
        return EndpointError(f"{self.url} answered {status} {brief(data)}: is it `kernelrank serve`?")

    def _send(self, route: str, body: bytes | None) -> tuple[int, bytes]:
        deadline = time.monotonic() + self._timeout_s
        if self._pid != os.getpid():  # a forked child must not read its parent's replies
            self._idle, self._pid = [], os.getpid()
        try:
            # The server may have closed an idle connection. Every request is safe to repeat.
            with suppress(IndexError, ConnectionError):
                return self._exchange(self._idle.pop(), route, body, deadline)
            left_s = max(deadline - time.monotonic(), 0.001)
            return self._exchange(self._kind(*self._address, timeout=left_s), route, body, deadline)
        except TimeoutError as error:
            raise EndpointError(f"{self.url} did not answer within {self._timeout_s:g} s") from error
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "strerror", None) or brief(error)
            raise EndpointError(f"no answer from {self.url} ({cause}): is `kernelrank serve` up?") from error

    def _exchange(
        self, connection: http.client.HTTPConnection, route: str, body: bytes | None, deadline: float
    ) -> tuple[int, bytes]:
        def open_response(sock: socket.socket, method: str) -> http.client.HTTPResponse:
            return http.client.HTTPResponse(_UntilDeadline(sock, deadline), method=method)  # type: ignore[arg-type]

        connection.response_class = open_response  # type: ignore[assignment]
        try:
            connection.request("GET" if body is None else "POST", self._path + route, body, self._headers)
            response = connection.getresponse()
            data = response.read()
        except BaseException:
            connection.close()
            raise
        if connection.sock is not None and len(self._idle) < _IDLE_CONNECTIONS:
            connection.sock.settimeout(self._timeout_s)
            self._idle.append(connection)
        else:
            connection.close()
        return response.status, data

    def close(self) -> None:
        idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
