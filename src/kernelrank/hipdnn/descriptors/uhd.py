"""A UHD, the descriptor of a ranker."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from kernelrank.core.errors import InputError, brief
from kernelrank.core.expr.expressions import MAX_NODES, Expr, reference, validate
from kernelrank.hipdnn.descriptors.tree import ADAPTERS, Descriptor, is_uuid, parse_revision, unknown_keys

TFLOPS = "tflops"
SEMANTICS_REVISION = 1
MAX_BYTES = 8 * 2**20
MAX_DOCUMENT_NODES = 131_072
MAX_FEATURES = 16_384

_OBJECTIVES = {TFLOPS: "max", "time": "min"}
_TRANSFORMS = ("identity", "log", "log1p", "sqrt", "exp")


@dataclass(frozen=True)
class Uhd:
    """`metric` is empty if the ranker names none. The last five fields are for `tree_data` only."""

    descriptor: Descriptor
    adapter: str
    metric: str
    objective: str
    calibrated: bool
    transform: str
    signature: Sequence[Expr]
    encoding: Mapping[str, Mapping[str, int]]
    trained_against: Mapping[str, Any]
    artifact: Path | None
    artifact_hash: str


def features_hash(signature: Sequence[Expr], encoding: Mapping[str, Any] | None = None) -> str:
    parts = (signature, encoding) if encoding else (signature,)
    text = "|".join(
        json.dumps(part, separators=(",", ":"), sort_keys=True, ensure_ascii=False) for part in parts
    )
    return "sha256:" + hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]


def json_nodes(value: object) -> Iterator[object]:
    pending = [value]
    while pending:
        yield (node := pending.pop())
        pending += node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()


def stated_metric(descriptor: Descriptor) -> str:
    score = descriptor.data.get("score")
    return str(score.get("metric", "")) if isinstance(score, dict) else ""


def parse_uhd(descriptor: Descriptor, size: int) -> Uhd:
    """Raises InputError, with a cause to follow the file's name, for whatever hipDNN would refuse."""
    data = descriptor.data
    if size > MAX_BYTES or sum(1 for _ in json_nodes(data)) > MAX_DOCUMENT_NODES:
        raise InputError(f"it is over hipDNN's limit of 8 MiB or {MAX_DOCUMENT_NODES:,} JSON nodes")
    adapter = data["adapter"]
    if [name for name in ADAPTERS if name in data] != [adapter]:
        raise InputError(f"it needs exactly one body, under the name of its adapter {brief(adapter)}")
    score = _object(data, "score", ("metric", "calibrated", "transform"))
    metric, transform = stated_metric(descriptor), score.get("transform", "identity")
    objective = data.get("objective", "max" if adapter == "static_order" else None)
    if objective not in ("max", "min") or (metric and _OBJECTIVES.get(metric) != objective):
        raise InputError("its objective must be max for the metric tflops, min for time, and either for none")
    if transform not in _TRANSFORMS:
        raise InputError(f"its transform {brief(transform)} is not one of {', '.join(_TRANSFORMS)}")
    calibrated = score.get("calibrated", False)
    if type(calibrated) is not bool or (calibrated and not metric):
        raise InputError("calibrated must be true or false, and true needs a metric")
    trees = adapter == "tree_data"
    signature = _signature(data.get("features_signature")) if trees or "features_signature" in data else []
    body = _object(data, "tree_data", ("artifact", "hash"))
    if "hash" in body and not re.fullmatch("[0-9a-f]{64}", str(body["hash"])):
        raise InputError("its artifact's hash must be 64 lowercase hex digits, with no prefix")
    return Uhd(
        descriptor,
        adapter,
        metric,
        objective,
        calibrated,
        transform,
        signature,
        _encoding(data.get("categorical_encoding", {})),
        _trained_against(data) if signature else {},
        descriptor.path.parent / _contained(body.get("artifact")) if trees else None,
        body.get("hash", ""),
    )


def _object(data: Mapping[str, Any], key: str, known: Sequence[str]) -> Mapping[str, Any]:
    value = data.get(key, {})
    if not isinstance(value, dict) or unknown_keys(value, known):
        raise InputError(f"its {key} must be an object with no other keys than {', '.join(known)}")
    return value


def _contained(name: object) -> str:
    if (
        not isinstance(name, str)
        or not re.fullmatch(r"[^/\\:\0][^\\:\0]*", name)
        or ".." in PurePosixPath(name).parts
    ):
        raise InputError(f"its artifact {brief(name)} must be a path inside the UHD's folder")
    return name


def _signature(entries: object) -> list[Expr]:
    if not isinstance(entries, list) or not 0 < len(entries) <= MAX_FEATURES:
        raise InputError(f"its features_signature must list 1 to {MAX_FEATURES:,} features")
    if (nodes := sum(1 for _ in json_nodes(entries))) > MAX_NODES:
        raise InputError(f"its features hold {nodes:,} JSON nodes, over hipDNN's limit of {MAX_NODES:,}")
    for entry in entries:
        validate(entry)
        if not isinstance(entry, dict) and reference(entry) is None:
            raise InputError(f"the feature {brief(entry)} is neither a reference nor an expression")
    return entries


def _encoding(encoding: Any) -> Mapping[str, Mapping[str, int]]:
    if not isinstance(encoding, dict) or not all(
        name.startswith("$")
        and isinstance(codes, dict)
        and codes
        and all(type(code) is int and -(2**31) <= code < 2**31 for code in codes.values())
        for name, codes in encoding.items()
    ):
        raise InputError("its categorical_encoding must map each reference to texts with 32-bit codes")
    return encoding


def _trained_against(data: Mapping[str, Any]) -> Mapping[str, Any]:
    optional = ("slot", "feature_semantics_revision", "selector_revision", "codegen_revision")
    against = _object(data, "trained_against", ("ued", "kmd", "kmds", "umd", *optional))
    matchers, schemas = against.get("umd"), against.get("kmds", [against.get("kmd")])
    if not (isinstance(matchers, list) and isinstance(schemas, list)) or not all(
        isinstance(link, dict) and is_uuid(link.get("id")) and parse_revision(link.get("revision"))
        for link in (against.get("ued"), *schemas, *matchers)
    ):
        raise InputError(
            "its trained_against needs a ued, a kmd and a umd list, each with an id and a revision"
        )
    if len({link["id"].lower() for link in matchers}) < len(matchers):
        raise InputError("its trained_against repeats a matcher")
    return against


def render(document: Mapping[str, Any]) -> bytes:
    """Indented JSON with one feature a line: indenting expressions too would take megabytes."""
    members = []
    for key, value in document.items():
        text = json.dumps(value, indent=2, allow_nan=False)
        if key == "features_signature":
            text = "[\n" + ",\n".join("  " + json.dumps(e, separators=(",", ":")) for e in value) + "\n]"
        members.append(f'"{key}": {text}'.replace("\n", "\n  "))
    return ("{\n  " + ",\n  ".join(members) + "\n}\n").encode()
