"""The endpoint's client. It needs only the standard library and `core.errors`."""

import http.client
import json
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

from kernelrank.core.errors import InputError, KernelrankError, brief

TOKEN_VARIABLE = "KERNELRANK_TOKEN"


class EndpointError(KernelrankError):
    """The endpoint is down, slow, or did not answer as kernelrank does."""


class Client:
    """Keeps one connection for each thread. `token` defaults to `$KERNELRANK_TOKEN`."""

    def __init__(self, url: str, *, token: str | None = None, timeout_s: float = 2.0) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise InputError(f"{brief(url)} is not an endpoint: write it as http://HOST:PORT", "endpoint")
        self.url, self._parts, self._timeout_s = url, parts, timeout_s
        self._headers = {"Content-Type": "application/json"}
        if token := token or os.environ.get(TOKEN_VARIABLE):
            self._headers["Authorization"] = f"Bearer {token}"
        self._local = threading.local()

    def __call__(self, problem: Mapping[str, Any], candidates: Sequence[str] | None = None) -> list[str]:
        """The labels that serve `problem`, best first."""
        return [entry["instance"] for entry in self.sort(problem, candidates)["ranked"]]

    def sort(
        self,
        problem: Mapping[str, Any],
        candidates: Sequence[str] | None = None,
        limit: int | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        """The endpoint's whole reply. `options` are further keys of the request."""
        request = {"problem": problem, "candidates": candidates, "limit": limit, **options}
        return self._exchange("POST", "/v1/sort", json.dumps(request).encode())

    def _exchange(self, method: str, path: str, body: bytes | None) -> dict[str, Any]:
        kind = http.client.HTTPSConnection if self._parts.scheme == "https" else http.client.HTTPConnection
        connection = kind(self._parts.netloc, timeout=self._timeout_s)
        try:
            connection.request(method, self._parts.path.rstrip("/") + path, body, self._headers)
            response = connection.getresponse()
            reply: dict[str, Any] = json.loads(response.read())
        except (OSError, http.client.HTTPException, ValueError) as error:
            raise EndpointError(f"no answer from {self.url} ({error}): is `kernelrank serve` up?") from error
        finally:
            connection.close()
        if response.status != 200:
            raise InputError(str(reply.get("error")), reply.get("field"))
        return reply
