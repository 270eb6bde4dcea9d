"""Sort requests and replies as JSON, shared by the endpoint and the `sort` command."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.records.problem import Problem
from kernelrank.hipdnn.graphs.graph import graph_to_problem
from kernelrank.models.model import Model
from kernelrank.models.policy import Policy
from kernelrank.models.ranking import Ranking
from kernelrank.models.targets import distance, parse_device
from kernelrank.ops.parse import parse_problem

MAX_BODY_BYTES = 4 * 2**20  # room for 20,000 candidates with long labels
MAX_BATCH = 1000
MAX_DEPTH = 32

_KEYS = (
    "problem", "graph", "candidates", "limit", "workspace_limit", "deterministic", "device", "revision",
    "digests",
)  # fmt: skip
_KEY_SET = frozenset(_KEYS)


class Answer(NamedTuple):
    reply: dict[str, Any]
    problem: Problem


def refusal(error: InputError) -> dict[str, Any]:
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
    if not request.keys() <= _KEY_SET:
        if "op" in request:
            raise InputError('a request holds its problem under a key: send {"problem": {...}}', "problem")
        name = next(key for key in request if key not in _KEY_SET)
        raise InputError(f"a request has no key {brief(name)}: its keys are {', '.join(_KEYS)}", name[:64])
    get = request.get
    problem = _problem(get("problem"), get("graph"))
    device = parse_device(get("device"))
    model, revision = _choose(models, problem.op, device, get("revision"))
    ranking = model.sort(
        problem,
        get("candidates"),
        get("limit"),
        workspace_limit=get("workspace_limit"),
        deterministic=_flag(request, "deterministic"),
        device=device,
        policy=policy,
    )
    reply: dict[str, Any] = {
        "ranked": _entries(model, ranking, _flag(request, "digests")),
        "model": model.id,
        "revision": revision,
        "shortlist": ranking.shortlist,
        "warnings": [{"code": code, "message": message} for code, message in ranking.warnings],
    }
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


def _choose(
    models: Sequence[Model], op: str, device: DeviceInfo | None, revision: object
) -> tuple[Model, str]:
    """The first model for `op` and `revision` among those nearest to `device`, and the revision's full id."""
    fitting = [model for model in models if model.catalog.op == op]
    if not fitting:
        ops = ", ".join(sorted({model.catalog.op for model in models})) or "nothing"
        raise InputError(f"no model here ranks {brief(op)}: they rank {ops}", "op")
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


def _entries(model: Model, ranking: Ranking, digests: bool) -> list[dict[str, Any]]:
    entries: list[dict[str, Any]] = [{"instance": label, "score": score} for label, score in ranking]
    for entry in entries[: len(ranking.pinned)]:
        entry["pinned"] = True
    if digests or model.unmeasured or model.catalog.engine or model.catalog.instances[0].kernel_id:
        unmeasured = frozenset(model.unmeasured)
        for entry in entries:
            instance = model.catalog[entry["instance"]]
            if instance.label in unmeasured:
                entry["unmeasured"] = True
            if instance.kernel_id:
                entry.update(kernel_id=instance.kernel_id, knobs=dict(instance.knobs))
            if digests:
                entry["digest"] = instance.digest
    return entries
