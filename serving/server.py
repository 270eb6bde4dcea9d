"""Runs the endpoint."""

import socket
from collections.abc import Callable

import orjson
import uvicorn
from fastapi import FastAPI, Request, Response

from kernelrank.core.errors import InputError
from kernelrank.models import load
from kernelrank.serving.protocol import answer


def serve(path: str, port: int, announce: Callable[[str], None]) -> None:
    model, app = load(path), FastAPI()

    @app.post("/v1/sort")
    async def sort(request: Request) -> Response:
        try:
            reply, status = answer(model, orjson.loads(await request.body())), 200
        except (InputError, orjson.JSONDecodeError) as error:
            reply, status = {"error": str(error), "field": getattr(error, "field", None)}, 422
        return Response(orjson.dumps(reply), status, media_type="application/json")

    @app.get("/healthz")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    with socket.create_server(("127.0.0.1", port)) as listener:
        announce(f"http://127.0.0.1:{listener.getsockname()[1]}")
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
