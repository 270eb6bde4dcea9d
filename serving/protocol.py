"""Sort requests and replies, shared by the endpoint and the `sort` command."""

from typing import Any

from kernelrank.core.errors import InputError
from kernelrank.models.model import Model


def answer(model: Model, request: object) -> dict[str, Any]:
    if not isinstance(request, dict) or "problem" not in request:
        raise InputError("a request must be a JSON object with a problem", "problem")
    ranked = model.sort(request["problem"], request.get("candidates"), request.get("limit"))
    return {
        "ranked": [entry._asdict() for entry in ranked],
        "model": model.id,
        "revision": model.revisions[0],
    }
