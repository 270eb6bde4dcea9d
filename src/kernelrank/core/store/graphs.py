"""The hipDNN graph files that a store's problems were read from, and the names that a build binds for each."""

import json
import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kernelrank.core.errors import InputError
from kernelrank.core.files import digest, read_bytes, read_json, write_bytes, write_json
from kernelrank.core.records.problem import Problem, Scalar
from kernelrank.core.records.revision import Revision

_FORMAT = "kernelrank-graph-names"


@dataclass(frozen=True)
class GraphFiles:
    """A file is named by its problem's id. With it, a Slurm node or a later run needs only the problem's key."""

    folder: Path

    def get(self, problem_id: str) -> bytes:
        """Empty if the problem has no file."""
        path = self.folder / f"{problem_id}.graph"
        return read_bytes(path) if path.is_file() else b""

    def put(self, problem_id: str, graph: bytes) -> None:
        if graph and graph != self.get(problem_id):
            write_bytes(self.folder / f"{problem_id}.graph", graph)

    def keep(self, problems: Iterable[Problem]) -> None:
        for problem in problems:
            self.put(problem.id, problem.graph)

    def attached(self, problem: Problem) -> Problem:
        return problem if problem.graph else replace(problem, graph=self.get(problem.id))

    def packed(self, problem_keys: Iterable[str]) -> str:
        """The files of these problems as one compressed text, for an export. Empty if they have none."""
        ids = (digest(key.encode()) for key in problem_keys) if self.folder.is_dir() else ()
        files = {name: graph.decode("latin-1") for name in ids if (graph := self.get(name))}
        return b64encode(zlib.compress(json.dumps(files).encode())).decode() if files else ""

    def unpack(self, packed: str, problem_keys: Iterable[str]) -> None:
        try:
            files = json.loads(zlib.decompress(b64decode(packed)))
            for name in (digest(key.encode()) for key in problem_keys):
                self.put(name, files.get(name, "").encode("latin-1"))
        except (ValueError, AttributeError, zlib.error):
            raise InputError("the graph files in the export are damaged: export it again") from None

    def _names_path(self, revision: Revision, graph: bytes) -> Path:
        return (
            self.folder / digest([revision.catalog.name, revision.conditions.key]) / f"{digest(graph)}.json"
        )

    def names(self, revision: Revision, graph: bytes) -> dict[str, Any] | None:
        path = self._names_path(revision, graph)
        return read_json(path, _FORMAT, 1).get("names") if path.is_file() else None

    def record_names(self, revision: Revision, graph: bytes, names: Mapping[str, Scalar]) -> None:
        write_json(self._names_path(revision, graph), {"format": _FORMAT, "version": 1, "names": dict(names)})
