"""The endpoint as an ASGI application.

The routes that clients call are answered before FastAPI sees them: its routing and validation cost as much as a sort.
"""

import asyncio
import hmac
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any
from urllib.parse import parse_qsl

import orjson
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from kernelrank.core.errors import InputError, KernelrankError, brief
from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.records.problem import Problem
from kernelrank.models.targets import parse_device
from kernelrank.serving import protocol
from kernelrank.serving.metrics import Metrics
from kernelrank.serving.protocol import (
    MAX_BATCH,
    MAX_BODY_BYTES,
    MAX_DEPTH,
    BatchReply,
    NoModel,
    Refusal,
    Refused,
    SortReply,
    State,
)
from kernelrank.serving.registry import Registry, Served
from kernelrank.serving.shape_log import ShapeLog
from kernelrank.serving.traffic.intake import Intake
from kernelrank.serving.traffic.journal import Journal
from kernelrank.serving.traffic.schema import Batch, Receipt

_SORT, _BATCH, _REPORTS, _STATE = "/v1/sort", "/v1/sort/batch", "/v1/reports", "/v1/state"
_METHODS = {_SORT: "POST", _BATCH: "POST", _REPORTS: "POST", _STATE: "GET"}
_OPEN_PATHS = ("/healthz", "/docs", "/openapi.json")  # probes and browsers send no token
_JSON = (b"content-type", b"application/json")
_REFUSALS = {
    400: "The body is not JSON",
    401: "The server has a token, and the request lacks it",
    413: f"Over {MAX_BODY_BYTES:,} bytes or {MAX_BATCH:,} requests or shapes",
    422: f"A field is wrong, or the body nests over {MAX_DEPTH} deep",
    431: "The headers are too large or too many",
}
_MAX_BATCH_ENTRIES = 500_000  # ranked instances in one reply, which bounds its memory
_MAX_LOGGED_OPS = 64

log = logging.getLogger(__name__)


class Endpoint:
    def __init__(
        self,
        registry: Registry,
        token: str | None = None,
        shapes: ShapeLog | None = None,
        journal: Journal | None = None,
    ) -> None:
        self._registry, self._shapes = registry, shapes
        self._intake = Intake(journal) if journal else None
        self._writer = ThreadPoolExecutor(
            1
        )  # sorts need not wait for the disk, and more threads would only contend
        self._token = token.encode() if token else None
        self._metrics = Metrics(registry, journal)
        self._other_routes = _other_routes(registry, self._metrics)
        self._unranked_ops: set[str] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path", "")
        method = _METHODS.get(path) if scope["type"] == "http" else None
        if not method and (scope["type"] != "http" or path in _OPEN_PATHS or self._admits(scope)):
            await self._other_routes(scope, receive, send)
            return
        started, headers = time.perf_counter(), [_JSON]
        reply: SortReply | BatchReply | Receipt | State | Refusal
        try:
            if not self._admits(scope):
                headers.append((b"www-authenticate", b"Bearer"))
                raise Refused(401, "send the server's token as `Authorization: Bearer TOKEN`", "token")
            if scope["method"] != method:
                headers.append((b"allow", str(method).encode()))
                raise Refused(405, f"{path} takes {method}" + ", with a JSON body" * (method == "POST"), None)
            body = await _read_body(scope, receive)
            if body is None:
                return
            status, started = 200, time.perf_counter()
            if path == _SORT:
                reply = self._sort(_parse(body))
            elif path == _BATCH:
                reply = await self._sort_batch(_parse(body))
            else:
                reply = self._state(scope) if path == _STATE else await self._store(body)
        except InputError as error:
            status, reply = getattr(error, "status", 422), protocol.refusal(error)
        data = orjson.dumps(reply)
        self._metrics.request(path if method else "other", status, time.perf_counter() - started)
        headers.append((b"content-length", b"%d" % len(data)))
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": data})

    def _admits(self, scope: Scope) -> bool:
        if self._token is None:
            return True
        scheme, _, token = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(token.strip(), self._token)

    def _sort(self, request: object) -> SortReply:
        try:
            reply, problem = protocol.answer(self._registry.models, request, self._registry.policy)
        except NoModel as error:
            self._log_unranked(error.problem)
            raise
        self._metrics.sorted(reply)
        if self._shapes is not None:
            self._shapes.add(problem)
        if self._intake is not None:
            self._intake.remember(problem)
        return reply

    def _log_unranked(self, problem: Problem) -> None:
        self._metrics.unranked()
        if self._shapes is not None:
            self._shapes.add(problem)
        if problem.op not in self._unranked_ops and len(self._unranked_ops) < _MAX_LOGGED_OPS:
            self._unranked_ops.add(problem.op)
            log.warning("clients ask for %s, which no model here ranks", brief(problem.op))

    def _state(self, scope: Scope) -> State:
        return protocol.state(self._registry.models, self._registry.policy, *_query(scope["query_string"]))

    async def _store(self, body: bytes) -> Receipt:
        if self._intake is None:
            raise Refused(404, "this server keeps no reports: start it with --reports STORE", "reports")
        try:
            return {"stored": await asyncio.wrap_future(self._writer.submit(self._intake.store, body))}
        except KernelrankError as error:
            if getattr(error, "field", None):  # the batch is at fault, and not the store
                raise
            raise Refused(503, str(error), "reports") from error

    async def _sort_batch(self, batch: object) -> BatchReply:
        if not (isinstance(batch, dict) and batch.keys() == {"requests"} and type(batch["requests"]) is list):
            raise InputError(f'a batch must be {{"requests": [...]}}, not {brief(batch)}', "requests")
        if len(batch["requests"]) > MAX_BATCH:
            message = f"a batch may hold {MAX_BATCH:,} requests, not {len(batch['requests']):,}: split it"
            raise Refused(413, message, "requests")
        replies, entries = list[SortReply | Refusal](), 0
        for request in batch["requests"]:
            try:
                replies.append(reply := self._sort(request))
                entries += len(reply["ranked"])
            except InputError as error:
                replies.append(protocol.refusal(error))
            if entries > _MAX_BATCH_ENTRIES:
                message = (
                    f"the replies would list over {_MAX_BATCH_ENTRIES:,} instances: set limit, or split it"
                )
                raise Refused(413, message, "requests")
            if len(replies) % 8 == 0:
                await asyncio.sleep(0)  # single sorts need not wait for the whole batch
        return {"replies": replies}


async def _read_body(scope: Scope, receive: Receive) -> bytes | None:
    """None if the client went away. A stated length over the limit is refused unread."""
    size = next((int(value) for name, value in scope["headers"] if name == b"content-length"), 0)
    body = bytearray()
    while max(size, len(body)) <= MAX_BODY_BYTES:
        message = await receive()
        if message["type"] != "http.request":
            return None
        body += message.get("body", b"")
        if not message.get("more_body") and len(body) <= MAX_BODY_BYTES:
            return bytes(body)
    raise Refused(413, f"a body may have {MAX_BODY_BYTES:,} bytes: split the batch", "body")


def _parse(body: bytes) -> object:
    try:
        request = orjson.loads(body.removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError as error:
        raise Refused(400, f"the body is not JSON in UTF-8: {error}", "body") from error
    if body.count(b"[") + body.count(b"{") > MAX_DEPTH:
        protocol.check_depth(request)
    return request


@lru_cache(maxsize=256)
def _query(text: bytes) -> tuple[str | None, DeviceInfo | None]:
    """The op and the device, which a fleet of dispatchers sends again and again."""
    query = dict(parse_qsl(text.decode("latin-1")))
    device = query.get("device", "null")
    return query.get("op"), parse_device(
        _parse(device.encode()) if device[0] == "{" or device == "null" else device
    )


def _describe(served: Served) -> dict[str, Any]:
    model = served.model
    return {
        "model": model.id,
        "file": served.name,
        "loaded_at": datetime.fromtimestamp(served.loaded_at, UTC).isoformat(timespec="seconds"),
        "op": model.catalog.op,
        "catalog": model.catalog.name,
        "instances": len(model.catalog.instances),
        "checked": model.catalog.checked,
        "unmeasured": model.unmeasured,
        "revisions": model.revisions,
        "devices": [asdict(device) for device in model.devices],
        "calibrated": model.calibrated,
        "trees": len(model.trees.roots),
        "features": len(model.features),
        "scorer": model.scorer,
        "ranges": model.ranges,
        "evaluation": model.evaluation,
    }


def _other_routes(registry: Registry, metrics: Metrics) -> FastAPI:
    app = FastAPI(title="kernelrank", version="1", redoc_url=None)
    refusals: Any = {status: {"model": Refusal, "description": why} for status, why in _REFUSALS.items()}

    # These four are here for the document alone: `Endpoint` answers them itself.
    @app.post(_SORT, response_model=SortReply, responses=refusals)
    def sort(request: protocol.SortRequest) -> None:
        """The instances that serve a problem, best first."""

    @app.post(_BATCH, response_model=BatchReply, responses=refusals)
    def sort_batch(batch: protocol.BatchRequest) -> None:
        """Many sorts in one call. A bad request gets a refusal in its place, and the rest are answered."""

    @app.post(_REPORTS, response_model=Receipt, responses=refusals)
    def reports(batch: Batch) -> None:
        """Store launch counts and timings. A batch that is sent again is stored once."""

    @app.get(_STATE, response_model=State)
    def state(op: str | None = None, device: str | None = None) -> None:
        """What dispatchers poll, to learn of a promotion, a rollback or a ban. `device` may be JSON."""

    @app.get("/healthz")
    async def health(response: Response) -> dict[str, str | int]:
        """200 while a model is served. `unloadable` counts files whose newest version would not load."""
        response.status_code = 200 if registry.models else 503
        status = "ok" if registry.models else "no model"
        return {"status": status, "models": len(registry.models), "unloadable": len(registry.errors)}

    @app.get("/v1/models")
    async def models() -> dict[str, list[Any]]:
        """The models being served, and why any file could not be loaded."""
        return {"models": [*map(_describe, registry.served)], "errors": list(registry.errors.values())}

    scraper = ThreadPoolExecutor(1)  # a scrape reads the new reports

    @app.get("/metrics", response_class=Response)
    async def prometheus() -> Response:
        """Prometheus metrics, summed over all workers."""
        return Response(
            await asyncio.wrap_future(scraper.submit(metrics.render)), media_type=CONTENT_TYPE_LATEST
        )

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: sort with POST {_SORT}, and see /docs for the other routes"
        return JSONResponse({"error": message, "field": None}, error.status_code, error.headers)

    document = app.openapi()  # the app keeps it
    document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{"token": []}, {}]
    return app
