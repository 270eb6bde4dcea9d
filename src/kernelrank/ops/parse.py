"""From a problem in JSON form to its canonical record."""

import json
from base64 import b64decode
from collections.abc import Mapping
from numbers import Real
from typing import Any

from kernelrank.core.errors import InputError, brief
from kernelrank.core.files import canonical_json
from kernelrank.core.records.problem import GRAPH_FILE, MAX_ELEMENTS, MAX_FIELDS, MAX_TEXT, OWN_COUNT, Problem
from kernelrank.ops.conv import problem as conv
from kernelrank.ops.conv.problem import CONV_OPS
from kernelrank.ops.fields import text
from kernelrank.ops.gemm import problem as gemm

_MAX_GRAPH_FIELDS = 16 * MAX_FIELDS  # hipDNN binds about 60 names for each node


def parse_problem(raw: object) -> Problem:
    """Validate a problem in JSON form and fill in its defaults.

    A convolution or a GEMM ignores a `count` key. For any other operation it is a field, unless `problem.count` is.
    """
    if isinstance(raw, Problem):
        return raw
    if not isinstance(raw, Mapping):
        raise InputError(f"a problem must be a JSON object, not {brief(raw)}", "problem")
    op = text(raw, "op")
    if op in CONV_OPS:
        return conv.parse(raw)
    if op == "gemm":
        return gemm.parse(raw)
    graph = b""
    if GRAPH_FILE in raw and "graph.node_count" in raw:
        try:
            graph = b64decode(str(raw[GRAPH_FILE]), validate=True)
        except ValueError:
            raise InputError(f"{GRAPH_FILE} is not base64: list the shapes again", GRAPH_FILE) from None
        raw = {name: value for name, value in raw.items() if name != GRAPH_FILE}
    fields = _named_scalars(raw)
    return Problem(canonical_json(fields), fields, graph=graph)


def has_parser(op: str) -> bool:
    """Whether its problems get a canonical form. Those of any other operation keep the user's spelling."""
    return op in CONV_OPS or op == "gemm"


def problem_from_key(key: str) -> Problem:
    return parse_problem(json.loads(key))


def _named_scalars(raw: Mapping[str, Any]) -> dict[str, Any]:
    if len(raw) > (most := _MAX_GRAPH_FIELDS if "graph.node_count" in raw else MAX_FIELDS):
        raise InputError(f"a problem may have {most} keys, not {len(raw)}", "problem")
    fields: dict[str, Any] = {"op": raw["op"]}
    for name, value in raw.items():
        if not isinstance(name, str) or len(name) > MAX_TEXT or name.startswith(("kernel.", "device.")):
            raise InputError(f"{brief(name)} cannot name a problem's value: rename it", "problem")
        if name == "count" and OWN_COUNT in raw:
            continue
        name = "count" if name == OWN_COUNT else name
        if isinstance(value, str):
            fields[name] = text({name: value}, name) if value else value
        elif isinstance(value, bool):
            fields[name] = value
        elif isinstance(value, Real) and -1e300 < value < 1e300:  # type: ignore[operator]
            number = float(value)
            fields[name] = int(number) if number.is_integer() and abs(number) <= MAX_ELEMENTS else number
        else:
            raise InputError(f"{name} must be a finite number, text or a boolean, not {brief(value)}", name)
    return fields
