"""The sort routes as OpenAPI describes them. `protocol` does the checking, and tests hold the two together."""

from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field

from kernelrank.serving.protocol import MAX_BATCH, MAX_BODY_BYTES, MAX_DEPTH

_EXAMPLE: dict[str, Any] = {
    "op": "conv_dgrad", "dtype": "bf16", "layout": "NHWC", "n": 32, "c": 64, "k": 128, "input": [56, 56],
    "filter": [3, 3], "pad": [1, 1],
}  # fmt: skip


class _Closed(BaseModel):
    model_config = ConfigDict(extra="forbid")


class SortRequest(_Closed):
    model_config = ConfigDict(json_schema_extra={"examples": [{"problem": _EXAMPLE, "limit": 10}]})

    problem: dict[str, Any] | None = Field(None, description="Required, unless `graph` stands in its place")
    graph: dict[str, Any] | None = Field(None, description="A hipDNN graph as JSON")
    candidates: list[str] | None = Field(None, description="Labels or kernel ids. Default: the whole catalog")
    limit: int | None = Field(None, ge=1, description="The most instances to return")
    workspace_limit: int | None = Field(None, ge=0, description="Bytes of workspace that the caller has")
    deterministic: bool | None = Field(None, description="Leave out instances whose results can vary")
    device: str | dict[str, str | int] | None = Field(
        None, description="A product name, an arch, or an object with `name`, `arch`, `cu_count`, `partition`"
    )
    revision: str | None = Field(None, description="Use a model of this revision: its id, or the start of it")
    digests: bool | None = Field(None, description="Give each instance's digest")


class RankedInstance(_Closed):
    instance: str
    score: float = Field(description="Higher is better. For a calibrated model, predicted TFLOPS")
    pinned: bool = Field(False, description="The policy put it first, whatever its score")
    unmeasured: bool = Field(False, description="Scored from its knobs: no training row timed it")
    kernel_id: str | None = Field(None, description="hipDNN's id for the kernel")
    knobs: dict[str, Any] | None = Field(None, description="Given with `kernel_id`")
    digest: str | None = Field(None, description="The hash of its binaries and plan; empty if unknown")


class ReplyWarning(_Closed):
    code: str = Field(examples=["out_of_range", "device_mismatch", "unchecked"])
    message: str


class SortReply(_Closed):
    ranked: list[RankedInstance] = Field(description="Best first")
    model: str
    revision: str
    shortlist: int | None = Field(
        description="How many leading instances to time for a 95% chance of one within 1% of the best"
    )
    warnings: list[ReplyWarning]
    unknown: list[str] | None = Field(None, description="Candidates that the model's catalog lacks")
    reason: str | None = Field(None, description="Why `ranked` is empty")


class Refusal(_Closed):
    error: str = Field(description="The cause and the fix")
    field: str | None = Field(description="The part of the request that is at fault")


class BatchRequest(_Closed):
    requests: list[SortRequest] = Field(max_length=MAX_BATCH)


class BatchReply(_Closed):
    replies: list[SortReply | Refusal] = Field(description="One for each request, in order")


_REFUSALS: dict[int | str, dict[str, Any]] = {
    400: {"model": Refusal, "description": "The body is not JSON"},
    401: {"model": Refusal, "description": "The server has a token, and the request lacks it"},
    413: {"model": Refusal, "description": f"Over {MAX_BODY_BYTES:,} bytes or {MAX_BATCH:,} requests"},
    422: {"model": Refusal, "description": f"A field is wrong, or the body nests over {MAX_DEPTH} deep"},
}


def sort_routes() -> APIRouter:
    """For the document alone: `app.Endpoint` answers these routes itself."""

    def sort(request: SortRequest) -> None:
        """The instances that serve a problem, best first."""

    def sort_batch(batch: BatchRequest) -> None:
        """Many sorts in one call. A bad request gets a refusal in its place, and the rest are answered."""

    router = APIRouter(responses=_REFUSALS)
    router.post("/v1/sort", response_model=SortReply)(sort)
    router.post("/v1/sort/batch", response_model=BatchReply)(sort_batch)
    return router
