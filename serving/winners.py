"""Timed winners on disk: a small file each, so that processes and nodes share a folder without locks."""

import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from kernelrank.core.errors import KernelrankError
from kernelrank.core.files import digest, read_json, write_json
from kernelrank.core.records.problem import Problem
from kernelrank.models import policy

FORMAT = "kernelrank-winner"
VERSION = 1

_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{16}\.json")

log = logging.getLogger(__name__)


class Winner(NamedTuple):
    """`model` drew up the shortlist, and is empty if none did. A shortlist of one has no `times_us`.

    `banned` could not take part.
    """

    instance: str
    model: str
    times_us: dict[str, float]
    banned: list[str]
    out_of_range: bool


class Winners:
    """The folder keeps at most `capacity` winners, of all revisions together. The longest unused give way."""

    def __init__(self, folder: Path, revision: str, constraints: object, capacity: int) -> None:
        self._folder, self._capacity = folder, capacity
        self._revision, self._constraints = revision, constraints
        self._warned = False

    def _path(self, problem: Problem) -> Path:
        return self._folder / f"{self._revision}-{digest([problem.key, self._constraints])}.json"

    def _files(self) -> list[Path]:
        return [path for path in self._folder.glob("*.json") if _NAME.fullmatch(path.name)]

    def get(self, problem: Problem) -> Winner | None:
        path = self._path(problem)
        try:
            if not path.exists():
                return None
            stored = read_json(path, FORMAT, VERSION)
            winner = Winner(
                str(stored["instance"]),
                str(stored["model"]),
                {label: float(time_us) for label, time_us in dict(stored["times_us"]).items()},
                [*map(str, stored.get("banned", ()))],
                bool(stored.get("out_of_range")),
            )
        except (KernelrankError, KeyError, OSError, TypeError, ValueError):
            log.warning("%s is unreadable, so its shape is ranked again", path)
            return None
        with suppress(OSError):
            path.touch()
        return winner

    def put(self, problem: Problem, winner: Winner) -> None:
        record = {"revision": self._revision, "problem": problem.to_json(), **winner._asdict()}
        try:
            write_json(self._path(problem), {"format": FORMAT, "version": VERSION, **record})
        except KernelrankError as error:
            if not self._warned:
                log.warning("timed winners will last only as long as this process: %s", error)
            self._warned = True
            return
        with suppress(OSError):  # another process is clearing out too
            if len(files := self._files()) > self._capacity:
                files.sort(key=lambda path: path.stat().st_mtime_ns)
                for path in files[: len(files) - self._capacity + self._capacity // 10]:
                    path.unlink(missing_ok=True)

    def _policy_path(self, url: str) -> Path:
        return self._folder / f"policy-{digest(url)}.json"

    def last_policy(self, url: str) -> Mapping[str, Any]:
        """The tables that the endpoint last gave, so that its bans hold for a process that starts while it is down."""
        with suppress(KernelrankError):
            return read_json(self._policy_path(url), policy.FORMAT, policy.VERSION)
        return {}

    def keep_policy(self, url: str, tables: Mapping[str, Any]) -> None:
        with suppress(KernelrankError, OSError):  # `put` warns of a folder that cannot be written
            if tables:
                write_json(
                    self._policy_path(url), {"format": policy.FORMAT, "version": policy.VERSION, **tables}
                )
            else:
                self._policy_path(url).unlink(missing_ok=True)

    def clear(self) -> None:
        for path in self._files():
            if path.name.startswith(self._revision):
                path.unlink(missing_ok=True)
