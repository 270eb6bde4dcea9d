"""Sort requests and replies as JSON, shared by the endpoint and the `sort` command.

The types here define the keys that are accepted, the replies that mypy allows, and the OpenAPI document.
"""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple, NotRequired, Required

from pydantic import ConfigDict, Field, with_config
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.records.problem import Problem
from kernelrank.hipdnn.graphs.graph import as_ranked, graph_to_problem
from kernelrank.models.model import Model
from kernelrank.models.policy import Policy
from kernelrank.models.ranking import Ranking
from kernelrank.models.targets import distance, parse_device
from kernelrank.ops.example import EXAMPLE_PROBLEM
from kernelrank.ops.parse import parse_problem

MAX_BODY_BYTES = 4 * 2**20  # room for 20,000 candidates with long labels
MAX_BATCH = 1000
MAX_DEPTH = 32

_CLOSED = ConfigDict(extra="forbid")


def _doc(text: str, **limits: Any) -> Any:
    return Field(description=text, **limits)


@with_config(_CLOSED | {"json_schema_extra": {"examples": [{"problem": EXAMPLE_PROBLEM, "limit": 10}]}})
class SortRequest(TypedDict, total=False):
    problem: Annotated[dict[str, Any] | None, _doc("Required, unless `graph` stands in its place")]
    graph: Annotated[dict[str, Any] | None, _doc("A hipDNN graph as JSON")]
    candidates: Annotated[list[str] | None, _doc("Labels or kernel ids. Default: the whole catalog")]
    limit: Annotated[int | None, _doc("The most instances to return", ge=1)]
    workspace_limit: Annotated[int | None, _doc("Bytes of workspace that the caller has", ge=0)]
    deterministic: Annotated[bool | None, _doc("Leave out instances whose results can vary")]
    device: Annotated[str | dict[str, str | int] | None, _doc("A product, an arch, or a device's fields")]
    revision: Annotated[str | None, _doc("Use a model of this revision: its id, or the start of it")]
    digests: Annotated[bool | None, _doc("Give each instance's digest")]


@with_config(_CLOSED)
class RankedInstance(TypedDict, total=False):
    instance: Required[str]
    score: Required[Annotated[float, _doc("Higher is better. For a calibrated model, predicted TFLOPS")]]
    pinned: Annotated[bool, _doc("The policy put it first, whatever its score")]
    unmeasured: Annotated[bool, _doc("Scored from its knobs: no training row timed it")]
    kernel_id: Annotated[str, _doc("hipDNN's id for the kernel, given with its `knobs`")]
    knobs: dict[str, Any]
    digest: Annotated[str, _doc("The hash of its binaries and plan; empty if unknown")]


class ReplyWarning(TypedDict):
    code: str
    message: str


@with_config(_CLOSED)
class SortReply(TypedDict):
    ranked: Annotated[list[RankedInstance], _doc("Best first")]
    model: str
    revision: str
    shortlist: Annotated[int | None, _doc("How many to time for a 95% chance of one within 1% of the best")]
    warnings: list[ReplyWarning]
    policy: NotRequired[Annotated[str, _doc("The id of the bans and pins in force, if there are any")]]
    unknown: NotRequired[Annotated[Sequence[str], _doc("Candidates that the model's catalog lacks")]]
    reason: NotRequired[Annotated[str, _doc("Why `ranked` is empty")]]


class Refusal(TypedDict):
    error: Annotated[str, _doc("The cause and the fix")]
    field: Annotated[str | None, _doc("The part of the request that is at fault")]


@with_config(_CLOSED)
class BatchRequest(TypedDict):
    requests: Annotated[list[SortRequest], Field(max_length=MAX_BATCH)]


class BatchReply(TypedDict):
    replies: list[SortReply | Refusal]


class State(TypedDict):
    models: Annotated[
        list[str], _doc("The ids of all models, or of the one that answers for `op` and `device`")
    ]
    policy: Annotated[dict[str, Any], _doc("The `ban` and `pin` tables of the policy file")]


class Refused(InputError):
    """A refusal whose status is not 422."""

    def __init__(self, status: int, message: str, field: str | None) -> None:
        super().__init__(message, field)
        self.status = status


class NoModel(InputError):
    """A valid request for an operation that no model ranks."""

    def __init__(self, message: str, problem: Problem) -> None:
        super().__init__(message, "op")
        self.problem = problem


class Answer(NamedTuple):
    reply: SortReply
    problem: Problem


def refusal(error: InputError) -> Refusal:
    return {"error": str(error), "field": error.field}


def check_depth(value: object) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        groups = [
            item.values() if type(item) is dict else item for item in level if type(item) in (dict, list)
        ]
        if not groups:
            return
        level = [item for group in groups for item in group]  # type: ignore[attr-defined]
    raise InputError(f"the request nests more than {MAX_DEPTH} deep: flatten it", "body")


def answer(models: Sequence[Model], request: object, policy: Policy | None = None) -> Answer:
    """A key that is null counts as absent."""
    if not isinstance(request, dict):
        raise InputError(f"a request must be a JSON object with a problem, not {brief(request)}", "body")
    if not request.keys() <= (keys := SortRequest.__annotations__.keys()):
        if "op" in request:
            raise InputError('a request holds its problem under a key: send {"problem": {...}}', "problem")
        name = next(key for key in request if key not in keys)
        raise InputError(f"a request has no key {brief(name)}: its keys are {', '.join(keys)}", name[:64])
    get = request.get
    problem = _problem(get("problem"), get("graph"))
    if all(model.catalog.op != problem.op for model in models):  # a graph has several forms as a problem
        forms = ((as_ranked(problem, model.catalog), model.catalog.op) for model in models)
        problem = next((form for form, op in forms if form.op == op), problem)
    device = parse_device(get("device"))
    if not (fitting := [model for model in models if model.catalog.op == problem.op]):
        ops = ", ".join(sorted({model.catalog.op for model in models})) or "nothing"
        raise NoModel(f"no model here ranks {brief(problem.op)}: they rank {ops}", problem)
    model, revision = _choose(fitting, device, get("revision"))
    if (
        "count" in problem.fields and "count" not in model.field_names
    ):  # a shape list's line, with its repeat count
        problem = parse_problem({name: value for name, value in problem.fields.items() if name != "count"})
    ranking = model.sort(
        problem,
        get("candidates"),
        get("limit"),
        workspace_limit=get("workspace_limit"),
        deterministic=_flag(request, "deterministic"),
        device=device,
        policy=policy,
    )
    reply: SortReply = {
        "ranked": _entries(model, ranking, _flag(request, "digests")),
        "model": model.id,
        "revision": revision,
        "shortlist": ranking.shortlist,
        "warnings": [{"code": code, "message": message} for code, message in ranking.warnings],
    }
    if policy is not None and policy.id:
        reply["policy"] = policy.id
    if ranking.unknown:
        reply["unknown"] = ranking.unknown
    if ranking.reason:
        reply["reason"] = ranking.reason
    return Answer(reply, problem)


def _flag(request: dict[str, Any], name: str) -> bool:
    value = request.get(name)
    if value is not None and type(value) is not bool:
        raise InputError(f"{name} must be true or false, not {brief(value)}", name)
    return bool(value)


def _problem(problem: object, graph: object) -> Problem:
    if graph is None and problem is None:
        raise InputError("the request has no problem: add one, or a hipDNN graph", "problem")
    if graph is not None and problem is not None:
        raise InputError("the request has both a problem and a graph: send one of them", "graph")
    return parse_problem(problem) if graph is None else graph_to_problem(graph)


def state(models: Sequence[Model], policy: Policy | None, op: str | None, device: DeviceInfo | None) -> State:
    if op and (models := [model for model in models if model.catalog.op == op]):
        models = [_choose(models, device, None)[0]]
    return {"models": [model.id for model in models], "policy": dict(policy.tables) if policy else {}}


def _choose(fitting: Sequence[Model], device: DeviceInfo | None, revision: object) -> tuple[Model, str]:
    """The first of one op's models for `revision` among those nearest to `device`, and the revision's full id."""
    op = fitting[0].catalog.op
    if revision is None or revision == "latest":
        pairs = [(model, model.revisions[0]) for model in fitting]
    elif isinstance(revision, str) and revision:
        pairs = [(model, full) for model in fitting for full in model.revisions if full.startswith(revision)]
        if len({full for _, full in pairs}) != 1:
            known = ", ".join(sorted({full for model in fitting for full in model.revisions})[:8])
            cause = "ambiguous" if pairs else "unknown"
            raise InputError(f"{cause} revision {brief(revision)}: the {op} models have {known}", "revision")
    else:
        raise InputError(f"revision must be an id or the start of one, not {brief(revision)}", "revision")
    if len(pairs) == 1:
        return pairs[0]
    if device is not None:
        return min(pairs, key=lambda pair: min(distance(device, known) for known in pair[0].devices))
    cards = {model.devices[0].identity: str(model.devices[0]) for model, _ in pairs}
    if len(cards) > 1:
        raise InputError(f"there are {op} models for {' and '.join(cards.values())}: name a device", "device")
    return pairs[0]


def _entries(model: Model, ranking: Ranking, digests: bool) -> list[RankedInstance]:
    entries: list[RankedInstance] = [{"instance": label, "score": score} for label, score in ranking]
    for entry in entries[: len(ranking.pinned)]:
        entry["pinned"] = True
    if digests or model.unmeasured or model.catalog.engine or model.catalog.instances[0].kernel_id:
        unmeasured = frozenset(model.unmeasured)
        for entry in entries:
            instance = model.catalog[entry["instance"]]
            if instance.label in unmeasured:
                entry["unmeasured"] = True
            if instance.kernel_id:
                entry["kernel_id"], entry["knobs"] = instance.kernel_id, dict(instance.knobs)
            if digests:
                entry["digest"] = instance.digest
    return entries
