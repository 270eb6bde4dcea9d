"""Copies of a build's descriptor tree with a shipment in it, and what hipdnn_bench does on them."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from kernelrank.core.errors import KernelrankError
from kernelrank.core.records.problem import Problem
from kernelrank.hipdnn.bench import trees
from kernelrank.hipdnn.bench.process import Bench, BenchFailed
from kernelrank.hipdnn.descriptors.dvc import HEURISTICS
from kernelrank.hipdnn.descriptors.engine import Engine
from kernelrank.hipdnn.descriptors.tree import Descriptor, Tree
from kernelrank.hipdnn.timings.outcomes import number

_FROM_RECORD = re.compile(r"catalog entries from a benchmarked\s*record")
_COMPLAINT = re.compile(
    r"not used|degrades to|cannot be brought up|disabling model|is not loaded|reason=|failed while"
)

log = logging.getLogger(__name__)


class CannotValidate(KernelrankError):
    """Nothing here can run the engine, which says nothing against the model."""


class Run(NamedTuple):
    """One graph, with the engine left to choose. `error` is why it gave no time. `noise` is relative."""

    time_ms: float = 0.0
    noise: float = 0.0
    log: str = ""
    error: str = ""

    @property
    def traces(self) -> list[dict[str, str]]:
        """The `key=value` fields of each ranking that hipDNN logged."""
        return [
            dict(re.findall(r"(\w+)=(\S+)", line))
            for line in re.findall(r"uhd trace: (.*decided_by=.*)", self.log)
        ]

    @property
    def winners(self) -> set[str]:
        return {trace["winner"] for trace in self.traces if "winner" in trace}

    @property
    def from_record(self) -> bool:
        return bool(_FROM_RECORD.search(self.log))

    @property
    def complaints(self) -> list[str]:
        """What hipDNN said of models that it passed over, without the time and the level."""
        lines = (re.sub(r"^(\s*\[[^]]*\])*\s*", "", line) for line in self.log.splitlines())
        return [line[:400] for line in lines if _COMPLAINT.search(line)]

    def decided_by(self, ranker_id: str) -> bool:
        return any(
            (t.get("decided_by"), t.get("uhd", "").lower()) == ("model", ranker_id) for t in self.traces
        )


@dataclass(frozen=True)
class Build:
    """`root` is the packaged tree that can run the `engine`, which may itself come from a source tree."""

    bench: Bench
    root: Path
    engine: Engine

    def with_files(self, files: Mapping[Path, bytes]) -> Bench:
        """The bench on a copy of the tree that has the engine's UED and models, as they are with `files` written."""
        source, ued = Tree(self.engine.tree.root, files), self.engine.ued
        copy, text = trees.Copy(self.root), source.read(ued.path)
        built = Tree(copy.root)
        if not (places := [found.path for found in built.all("ued") if found.id == ued.id]):
            raise CannotValidate(
                f"{self.root} has no engine with the id in {ued.path}: build hipDNN again, or name the packaged "
                f"tree in {trees.TREE_VARIABLE}"
            )
        listed = {uhd.id: uhd for uhd in source.all("uhd") if uhd.id and uhd.id.encode() in text.lower()}
        for uhd in built.all("uhd"):
            if uhd.id in listed:  # two files that differ under one id would cancel each other
                uhd.path.unlink()
        for uhd in listed.values():
            inside = uhd.path.is_relative_to(ued.path.parent)
            folder = uhd.path.parent.relative_to(ued.path.parent) if inside else Path(HEURISTICS, uhd.id)
            for name in _file_names(uhd, source):
                copy.write(places[0].parent / folder / name, source.read(uhd.path.parent / name))
        for place in places:
            copy.write(place, text)
        return replace(self.bench, env={**trees.only(copy.root), "HIPDNN_LOG_LEVEL": "info"}, tree=copy)


def _file_names(uhd: Descriptor, tree: Tree) -> list[str]:
    body = uhd.data.get(str(uhd.data.get("adapter")))
    names = [uhd.path.name, *([str(body.get("artifact"))] if isinstance(body, dict) else [])]
    return [
        name
        for name in names
        if re.match("[^/]", name) and ".." not in name and tree.exists(uhd.path.parent / name)
    ]


def ask(bench: Bench, problem: Problem, mode: str, metric: str) -> tuple[dict[str, Any], str]:
    reply, errors = bench.ask(problem, [mode, "--json", *(["--ranking-metric", metric] if metric else [])])
    return dict(reply), errors


def run(bench: Bench, problem: Problem, metric: str) -> Run:
    try:
        reply, errors = ask(bench, problem, "--collect-immediate", metric)
    except BenchFailed as error:
        return Run(error=str(error))
    time_ms = number(reply.get("avg_time_ms", reply.get("avgTimeMs")))
    if not time_ms > 0:
        return Run(log=errors, error="hipdnn_bench gave no time")
    stddev_ms, samples = number(reply.get("stddev_ms")), number(reply.get("iterations"))
    return Run(time_ms, stddev_ms / time_ms / samples**0.5 if stddev_ms > 0 and samples > 0 else 0.0, errors)


def selector_revision(bench: Bench, problems: Sequence[Problem]) -> str | None:
    """What a `predict_engine` model must name for the bench's tree, if the bench says."""
    cause = "there is no graph to ask with"
    for problem in problems[:5]:
        try:
            return str(
                ask(bench, problem, "--describe-engine-prediction", "")[0]["binding"]["selector_revision"]
            )
        except (BenchFailed, LookupError, TypeError) as error:
            cause = str(error)
    log.warning("hipdnn_bench did not give the selector revision: %s", cause)
    return None
