"""The endpoint's side of reports: checking a batch, and storing it."""

import json

from pydantic import TypeAdapter, ValidationError

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.problem import Problem
from kernelrank.models.targets import parse_device
from kernelrank.ops.parse import parse_problem
from kernelrank.serving.protocol import Refused
from kernelrank.serving.traffic.journal import Journal
from kernelrank.serving.traffic.schema import Batch

_BATCH = TypeAdapter(Batch)
_REMEMBERED_PROBLEMS = 2**17
_OF_AN_AUDIT = {"best", "best_us", "time_us"}
_STATUSES = {"json_invalid": 400, "too_long": 413}


class Intake:
    """Parsing a problem costs more than the rest of its report, so those that are known to be valid are remembered."""

    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self._valid, self._older = set[int](), set[int]()

    def remember(self, problem: Problem) -> None:
        """The older half is forgotten first, since the problems that were just sorted have yet to be reported."""
        if len(self._valid) >= _REMEMBERED_PROBLEMS // 2:
            self._older, self._valid = self._valid, set()
        self._valid.add(hash((problem.op, problem.key)))

    def _is_valid(self, op: str, key: object) -> bool:
        return type(key) is str and ((code := hash((op, key))) in self._valid or code in self._older)

    def store(self, body: bytes) -> bool:
        """All of the batch or none of it. False says that it was stored before."""
        try:
            batch = _BATCH.validate_json(body.removeprefix(b"\xef\xbb\xbf"))
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            field = ".".join(map(str, first["loc"]))[:64] or "body"
            message = f"{field}: {first['msg']}. /docs describes a batch"
            raise Refused(_STATUSES.get(first["type"], 422), message, field) from error
        device = parse_device(batch["device"])
        assert device is not None
        batch["device"], op = dict(vars(device)), batch["op"]
        for number, shape in enumerate(batch["shapes"]):
            if not self._is_valid(op, shape["problem"]):
                shape["problem"] = self._key(shape["problem"], op, f"shapes.{number}.problem")
            if ("best" in shape or "best_us" in shape) and (lacking := sorted(_OF_AN_AUDIT - shape.keys())):
                field = f"shapes.{number}.{lacking[0]}"
                raise InputError(f"{field} is missing: an audited shape has best, best_us and time_us", field)
        return self.journal.append(batch)

    def _key(self, given: object, op: str, field: str) -> str:
        try:
            problem = parse_problem(json.loads(given) if isinstance(given, str) else given)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{field} is not a problem: {error}", field) from error
        if problem.op != op:
            raise InputError(f"{field} is of {brief(problem.op)}: send a batch for each op", field)
        self.remember(problem)
        return problem.key
