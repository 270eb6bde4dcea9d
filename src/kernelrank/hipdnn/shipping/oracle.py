"""`hipdnn_uhd_features`, the tool of a hipDNN build that evaluates a signature as that build's runtime does."""

import json
import logging
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kernelrank.core.errors import KernelrankError, brief
from kernelrank.core.expr.expressions import references
from kernelrank.core.expr.operators import Value
from kernelrank.core.expr.program import Floats
from kernelrank.hipdnn.descriptors.uhd import SEMANTICS_REVISION, Uhd

NAME = "hipdnn_uhd_features"
FLAG = "--semantics-revision"

_TIMEOUT_S = 120

log = logging.getLogger(__name__)


class Semantics(NamedTuple):
    """A build's feature semantics revision. `source` is `FLAG` or `NAME`, or empty where it is only assumed.

    `tool` is the build's own evaluator of features, if it was found.
    """

    revision: int = SEMANTICS_REVISION
    source: str = ""
    tool: str | None = None

    def __str__(self) -> str:
        if self.source:
            return f"feature semantics revision {self.revision}, from {self.source}"
        return (
            f"feature semantics revision {self.revision}, assumed. A build at another revision drops the model: "
            f"put your build's {NAME} on PATH, or pass {FLAG}"
        )


def _find(bench: str | None) -> str | None:
    """A bench that the user names is of the build that they mean, whatever is on PATH."""
    named = bench and shutil.which(bench)
    return (named and shutil.which(NAME, path=Path(named).absolute().parent)) or shutil.which(NAME)


def _ask(tool: str, request: Mapping[str, Any]) -> dict[str, Any]:
    try:
        done = subprocess.run(
            [tool],
            input=json.dumps(request),
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_S,
        )
        if done.returncode:
            raise KernelrankError(
                f"{tool} refuses the features: {done.stderr.strip()[-300:] or done.returncode}"
            )
        return dict(json.loads(done.stdout))
    except (OSError, subprocess.TimeoutExpired, ValueError, TypeError) as error:
        raise _unusable(tool, error) from None


def _unusable(tool: str, cause: object) -> KernelrankError:
    return KernelrankError(f"{tool} gave no usable answer ({cause}): repair it, or take it off PATH")


def _revision(tool: str, reply: Mapping[str, Any]) -> int:
    revision = reply.get("feature_semantics_revision", SEMANTICS_REVISION)  # older builds do not say
    if type(revision) is not int or revision < 1:
        raise _unusable(tool, f"feature_semantics_revision {brief(revision)}")
    return revision


def semantics(stated: int | None = None, bench: str | None = None) -> Semantics:
    """The user's word goes before the tool's, since a model may be meant for another build than this machine's."""
    found = Semantics(tool=_find(bench))
    if tool := found.tool:
        try:
            reply = _ask(tool, {"signature": ["$graph.node_count"], "rows": [{"graph.node_count": 1}]})
            found = Semantics(_revision(tool, reply), NAME, tool)
        except KernelrankError as error:
            log.warning("%s", error)
    if stated is None:
        return found
    if found.source and found.revision != stated:
        log.warning("%s says %d, but the build of %s is at %d", FLAG, stated, tool, found.revision)
    return Semantics(stated, FLAG, tool)


def disagreement(
    tool: str, uhd: Uhd, bound: Sequence[Mapping[str, Value]], rows: Floats, stamped: Semantics
) -> tuple[str, int | None] | None:
    """Where the tool's hash or values differ from `rows`, our features for `bound`: what, and any row at fault."""
    read = references(list(uhd.signature))
    request = {
        "signature": uhd.signature,
        **({"categorical_encoding": uhd.encoding} if uhd.encoding else {}),
        "rows": [{name: value for name, value in values.items() if name in read} for values in bound],
    }
    try:
        reply = _ask(tool, request)
        revision, features_hash = _revision(tool, reply), reply["features_hash"]
        values = np.array(reply["values"], dtype=np.float64).reshape(rows.shape)
    except KernelrankError as error:
        return str(error), None
    except (ValueError, LookupError, TypeError) as error:
        return str(_unusable(tool, error)), None
    if revision != stamped.revision and stamped.source != FLAG:
        return f"{tool} is at feature semantics revision {revision}: pass {FLAG} {revision}", None
    if features_hash != uhd.descriptor.data["features_hash"]:
        return f"{tool} gives features_hash {features_hash}, not the UHD's, so that build would drop it", None
    for row, column in np.argwhere(~np.isclose(values, rows, rtol=1e-12, atol=0))[:1]:
        return (
            f"{tool} gives {values[row, column]} for feature {column} where we give {rows[row, column]}",
            row,
        )
    return None
