"""Work handed to Slurm, as files under `<store>/slurm/<name>/`, so that any process can follow or finish it.

The problems lie in small chunks. A chunk's file name, `<index>.<tries>.<state>.json`, says where it stands:
`waiting`, `taken-<holder>`, `done-<task>` or `abandoned`. Tasks take chunks by renaming them, which only one
can do. So a slow or broken card just takes fewer, and a task that dies holds up one chunk.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from kernelrank.collector.collect import Settings
from kernelrank.collector.options import RunnerOptions
from kernelrank.collector.runner import Task
from kernelrank.collector.slurm.resources import Resources
from kernelrank.collector.sweep import Job
from kernelrank.core.errors import InputError, brief
from kernelrank.core.files import read_json, write_json
from kernelrank.core.records.catalog import Catalog
from kernelrank.core.records.problem import Problem
from kernelrank.core.store.store import Store
from kernelrank.ops.parse import problem_from_key

VERSION = 1
WAITING, TAKEN, DONE, ABANDONED = "waiting", "taken", "done", "abandoned"

_MANIFEST, _CHUNK, _REPORT = (f"kernelrank-slurm-{kind}" for kind in ("plan", "chunk", "report"))
_CHUNK_NAME = re.compile(r"(\d+)\.(\d+)\.([a-z]+)(?:-([\w-]+))?\.json")


@dataclass(frozen=True)
class JobRequest:
    """What a `collect` command asked for. `options` describe the runner, and `key` is equal for equal commands.

    `problems` has the keys of all shards' problems, and `asked` the places there of this shard's.
    """

    key: str
    options: RunnerOptions
    resources: Resources
    problems: Sequence[str]
    asked: Sequence[int]
    instances: Sequence[str] | None


@dataclass(frozen=True)
class Manifest:
    """`chunks` counts each one's pairs, and `timed_before` the rows that the run had measured by then.

    A survey, which only finds out what revision the nodes make, has no `revision` yet and no chunks.
    """

    request: JobRequest
    settings: Settings
    revision: str = ""
    chunks: Sequence[int] = ()
    timed_before: int = 0


class Chunk(NamedTuple):
    """`holder` is a task's id in Slurm, and for a taken chunk also a mark of that start of the task."""

    number: int
    tries: int
    state: str
    holder: str = ""

    @property
    def task(self) -> str:
        return self.holder.partition("-")[0]

    @property
    def name(self) -> str:
        return f"{self.number:06}.{self.tries}.{self.state}{'-' if self.holder else ''}{self.holder}.json"


@dataclass(frozen=True)
class Report:
    """What a task leaves when it ends: why it gave up, the cards it retired, or a survey's revision."""

    host: str
    error: str = ""
    bad_input: bool = False
    retired: Mapping[str, str] | None = None
    revision: Mapping[str, Any] | None = None


class Submission:
    def __init__(self, store: Store, name: str) -> None:
        self.store, self.name = store, name
        self.folder = store.root.absolute() / "slurm" / name
        self.logs = self.folder / "logs"
        self.job_name = f"kernelrank-{name}"

    def create(
        self, manifest: Manifest, chunks: Iterable[Sequence[Job]] = (), catalog: Catalog | None = None
    ) -> None:
        place = catalog.index if catalog else {}
        for number, jobs in enumerate(chunks):
            stored = [
                {
                    "problem": task.problem.key,
                    "instances": [place[label] for label in task.labels],
                    "skipped": [place[label] for label in task.labels if label in skipped],
                    "candidates": task.candidates,
                    "best_us": task.best_us,
                    "seconds": task.seconds,
                }
                for task, skipped in jobs
            ]
            self._write(self._path(Chunk(number, 0, WAITING)), _CHUNK, {"jobs": stored})
        content = {"order" if key == "request" else key: value for key, value in asdict(manifest).items()}
        content["order"]["options"] = manifest.request.options.to_json()
        self._write(self.folder / "plan.json", _MANIFEST, content)

    @staticmethod
    def _write(path: Path, kind: str, content: Mapping[str, Any]) -> None:
        write_json(path, {"format": kind, "version": VERSION, "content": content})

    @staticmethod
    def _read(path: Path, kind: str, parse: Callable[[Any], Any]) -> Any:
        stored = read_json(path, kind, VERSION)
        try:
            return parse(stored["content"])
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(
                f"{path} is damaged: delete its submission's folder, and collect again"
            ) from error

    @cached_property
    def manifest(self) -> Manifest:
        def parse(stored: Mapping[str, Any]) -> Manifest:
            asked = stored["order"]
            options, resources = RunnerOptions.from_json(asked["options"]), Resources(**asked["resources"])
            request = JobRequest(**{**asked, "options": options, "resources": resources})
            rest = {key: value for key, value in stored.items() if key not in ("order", "settings")}
            return Manifest(request, Settings(**stored["settings"]), **rest)

        manifest: Manifest = self._read(self.folder / "plan.json", _MANIFEST, parse)
        return manifest

    @cached_property
    def problems(self) -> list[Problem]:
        return [problem_from_key(key) for key in self.manifest.request.problems]

    def _path(self, chunk: Chunk) -> Path:
        return self.folder / "chunks" / chunk.name

    def jobs(self, chunk: Chunk, catalog: Catalog) -> list[Job]:
        def parse(job: Mapping[str, Any]) -> Job:
            labels, skipped = ([catalog.labels[i] for i in job[key]] for key in ("instances", "skipped"))
            problem = problem_from_key(job["problem"])
            task = Task(problem, tuple(labels), job["candidates"], job["best_us"], seconds=job["seconds"])
            return Job(task, frozenset(skipped))

        jobs: list[Job] = self._read(self._path(chunk), _CHUNK, lambda stored: [*map(parse, stored["jobs"])])
        return jobs

    def chunks(self, *states: str) -> list[Chunk]:
        """Those in one of `states`. A chunk that is being renamed may be left out."""
        names = (_CHUNK_NAME.fullmatch(path.name) for path in self.folder.glob("chunks/*.json"))
        return sorted(Chunk(int(m[1]), int(m[2]), m[3], m[4] or "") for m in names if m and m[3] in states)

    @property
    def settled(self) -> bool:
        return len(self.chunks(DONE, ABANDONED)) == len(self.manifest.chunks)

    def _move(self, chunk: Chunk, moved: Chunk) -> bool:
        try:
            self._path(chunk).rename(self._path(moved))
        except FileNotFoundError:  # NFS says so too when it repeats a rename whose reply was lost
            return self._path(moved).exists()
        return True

    def take(self, holder: str) -> Chunk | None:
        while waiting := self.chunks(WAITING):
            for chunk in waiting:
                if self._move(chunk, taken := chunk._replace(state=TAKEN, holder=holder)):
                    return taken
        return None

    def finish(self, chunk: Chunk) -> None:
        self._move(chunk, chunk._replace(state=DONE, holder=chunk.task))

    def give_back(self, chunk: Chunk) -> None:
        """Each interruption costs a try, or a problem that kills tasks or cards would go through them all."""
        state = WAITING if chunk.tries < self.manifest.request.resources.retries else ABANDONED
        self._move(chunk, Chunk(chunk.number, chunk.tries + 1, state))

    def report(self, holder: str, report: Report) -> None:
        self._write(self.folder / "reports" / f"{holder}.json", _REPORT, asdict(report))

    def reports(self) -> dict[str, Report]:
        paths = sorted(self.folder.glob("reports/*.json"))
        return {path.stem: self._read(path, _REPORT, lambda stored: Report(**stored)) for path in paths}

    def mark_cancelled(self) -> None:
        (self.folder / "cancelled").touch()

    @property
    def cancelled(self) -> bool:
        return (self.folder / "cancelled").exists()


def submissions(store: Store) -> list[Submission]:
    """Oldest first."""
    paths = sorted(store.root.glob("slurm/*/plan.json"), key=lambda path: (path.stat().st_mtime_ns, path))
    return [Submission(store, path.parent.name) for path in paths]


def find_submission(store: Store, run: str) -> Submission:
    """The newest of the run with this id or unique prefix, or of any run for `latest`."""
    known = submissions(store)
    found = known[-1:] if run == "latest" else [s for s in known if run and s.name.startswith(run)]
    found = [s for s in found if s.name.partition(".")[0] == run] or found
    if len({s.name.partition(".")[0] for s in found}) != 1:
        runs = ", ".join([*dict.fromkeys(s.name.partition(".")[0] for s in found or known)][-5:])
        fix = f"use one of {runs}" if known else "start one with `collect --slurm`, or name another --store"
        raise InputError(f"{'ambiguous' if found else 'no'} Slurm run {brief(run)} in {store.root}: {fix}")
    return found[-1]
