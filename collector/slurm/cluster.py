"""Collecting on a Slurm cluster, seen from the login node: submit, follow and cancel."""

import logging
import math
import secrets
import shutil
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import pyarrow.compute as pc

from kernelrank.collector.collect import Outcome, Settings
from kernelrank.collector.slurm import commands
from kernelrank.collector.slurm.commands import Queued, SlurmError
from kernelrank.collector.slurm.submission import (
    ABANDONED,
    DONE,
    JobRequest,
    Manifest,
    Submission,
    submissions,
)
from kernelrank.collector.slurm.task import MakeSetup, reclaim, run_task
from kernelrank.collector.sweep import Job
from kernelrank.core.errors import InputError, KernelrankError
from kernelrank.core.progress import Progress
from kernelrank.core.records.measurement import Status
from kernelrank.core.records.revision import Revision
from kernelrank.core.store.store import Store
from kernelrank.core.terminal import escaped_output

_CHUNKS_PER_TASK = 8  # so that the last to finish is not far behind the rest
_MOST_PROBLEMS_PER_CARD = 16
_POLL_S = (0.25, 15.0)  # at first, and once the job has proved long: the controller serves a whole cluster
_OUTAGE_S = 1800
_CANCEL_WAIT_S = 90
_RECENT = 20
_LOST = {"PREEMPTED", "NODE_FAIL", "BOOT_FAIL", "TIMEOUT", "OUT_OF_MEMORY"}

log = logging.getLogger(__name__)


class Cluster:
    """The site whose cards are on other machines. Those see the store, the catalog and this Python."""

    def __init__(self, store: Store, request: JobRequest, settings: Settings, make_setup: MakeSetup) -> None:
        commands.check_can_submit(store.root.absolute())
        self._store, self._request, self._settings, self._make_setup = store, request, settings, make_setup
        self._cards = request.resources.tasks * request.resources.gpus_per_task

    def _new(self, run: str) -> Submission:
        return Submission(self._store, f"{run}.{secrets.token_hex(2)}")

    @cached_property
    def revision(self) -> Revision:
        """A login node has no GPU, or another kind, so a short job asks a node."""
        survey = self._new(self._settings.run)
        survey.create(Manifest(self._request, self._settings))
        with _cancelled_if_interrupted(survey):
            log.info("job %s asks a node for its device and runtime", _submit(survey, 1, self._make_setup))
            for _ in _watch(survey):
                pass
        for report in survey.reports().values():
            if report.revision:
                shutil.rmtree(survey.folder, ignore_errors=True)
                return Revision.from_json(report.revision)
            if report.error:
                raise (InputError if report.bad_input else KernelrankError)(
                    f"on {report.host}: {report.error}"
                )
        raise KernelrankError(
            f"the job ended with no result ({commands.last_words(survey)}): see {survey.logs}"
        )

    def running(self) -> Submission | None:
        """The submission that the same command made, if Slurm still has it. Others on these problems get a warning."""
        same = None
        mine = {self._request.problems[i] for i in self._request.asked}
        for submission in submissions(self._store)[-_RECENT:]:
            if not any(task.live for task in commands.queued(submission)) or submission.cancelled:
                continue
            manifest = submission.manifest
            if manifest.revision and manifest.request.key == self._request.key:
                same = submission
            elif manifest.revision and not mine.isdisjoint(
                manifest.request.problems[i] for i in manifest.request.asked
            ):
                log.warning(
                    "run %s is still timing some of these shapes, so pairs may be timed twice: end it with --cancel",
                    manifest.settings.run,
                )
        return same

    def submit(self, jobs: Sequence[Job], settings: Settings) -> Submission:
        asked, revision = self._request.resources, self.revision
        share = math.ceil(len(jobs) / (self._cards * _CHUNKS_PER_TASK))
        size = asked.gpus_per_task * min(share, _MOST_PROBLEMS_PER_CARD)
        chunks = [jobs[start : start + size] for start in range(0, len(jobs), size)]
        pairs = [sum(len(job.task.labels) for job in chunk) for chunk in chunks]
        manifest = Manifest(
            self._request, settings, revision.id, pairs, _timed(self._store, revision.id, settings.run)
        )
        submission, tasks = self._new(settings.run), min(asked.tasks, len(chunks))
        submission.create(manifest, chunks, revision.catalog)
        with _cancelled_if_interrupted(submission):
            job_id = _submit(submission, tasks, self._make_setup)
        log.info(
            "job %s shares %d chunks of shapes among %d tasks. Logs are in %s",
            job_id,
            len(chunks),
            tasks,
            submission.logs,
        )
        return submission

    def time(self, store: Store, jobs: Sequence[Job], settings: Settings) -> Outcome:
        submission = self.submit(jobs, settings)
        with _cancelled_if_interrupted(submission):
            return follow(submission, self._make_setup)


def _run_on_node(root: str, name: str, make_setup: MakeSetup) -> None:
    with escaped_output():  # people read a task's log on a terminal
        run_task(root, name, make_setup)


def _submit(submission: Submission, tasks: int, make_setup: MakeSetup) -> str:
    root = str(submission.store.root.absolute())
    return commands.submit(submission, tasks, _run_on_node, root, submission.name, make_setup)


def _timed(store: Store, revision_id: str, run: str) -> int:
    rows = store.read(revision_id, ["run", "status"])
    return len(rows.filter((pc.field("run") == run) & (pc.field("status") != Status.SKIPPED.value)))


@contextmanager
def _cancelled_if_interrupted(submission: Submission) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        cancel(submission)
        raise


def cancel(submission: Submission) -> int:
    """End its tasks, and return how many there were. What they have timed stays."""
    submission.mark_cancelled()  # first, so that no task requeues itself
    count = sum(task.live for task in commands.queued(submission))
    deadline = time.monotonic() + _CANCEL_WAIT_S
    while any(task.live for task in commands.queued(submission)):
        if time.monotonic() > deadline:
            raise SlurmError(f"Slurm has not ended them all yet: see `squeue --name={submission.job_name}`")
        commands.cancel(submission)
        time.sleep(1)
    return count


def _watch(submission: Submission) -> Iterator[list[Queued]]:
    """Yield its tasks now and then, until none is left. Says so when their number or their reasons change."""
    started = answered = time.monotonic()
    told, told_at = "", started
    while True:
        now = time.monotonic()
        try:
            tasks, answered = commands.queued(submission), now
        except SlurmError as error:  # the jobs go on while a controller restarts
            if now - answered > _OUTAGE_S:
                raise
            state = f"waiting for Slurm: {error}"
        else:
            yield tasks
            if not any(task.live for task in tasks):
                return
            state = _describe(tasks)
        if state != told and now - told_at > 5:
            log.info("%s", state)
            told, told_at = state, now
        time.sleep(min(max(_POLL_S[0], (now - started) / 20), _POLL_S[1]))


def _describe(tasks: Sequence[Queued]) -> str:
    nodes = Counter(task.place for task in tasks if task.running)
    waiting = Counter(task.place for task in tasks if task.live and not task.running)
    places = ", ".join(f"{node}: {count}" for node, count in sorted(nodes.items())[:12])
    running = f"tasks: {nodes.total()} running" + (
        f" ({places}{', ...' * (len(nodes) > 12)})" if nodes else ""
    )
    return ", ".join([running, *(f"{count} waiting {reason}" for reason, count in waiting.items())])


def follow(submission: Submission, make_setup: MakeSetup) -> Outcome:
    """Wait for it, and replace tasks that Slurm lost. Raises unless every chunk was done."""
    manifest, heard, shown = submission.manifest, set[str](), 0
    with Progress("timing", sum(manifest.chunks), "pairs") as progress:
        for resubmissions in range(manifest.request.resources.retries + 1):
            states: dict[str, str] = {}
            for tasks in _watch(submission):
                states |= {task.id: task.state for task in tasks}
                done = sum(manifest.chunks[chunk.number] for chunk in submission.chunks(DONE))
                progress.advance(done - shown)
                shown = done
                _pass_on_reports(submission, heard)
                if submission.settled and "PENDING" in states.values():
                    commands.cancel(submission, only_pending=True)
            lost = bool(reclaim(submission) or _LOST.intersection(states.values()))
            stopped = submission.cancelled or "CANCELLED" in states.values()
            if (
                submission.settled
                or stopped
                or not lost
                or resubmissions == manifest.request.resources.retries
            ):
                break
            left = len(manifest.chunks) - len(submission.chunks(DONE, ABANDONED))
            job_id = _submit(submission, min(manifest.request.resources.tasks, left), make_setup)
            log.warning("Slurm ended the tasks with %d chunks left, so job %s takes over", left, job_id)
    if left := len(manifest.chunks) - len(submission.chunks(DONE)):
        raise KernelrankError(
            f"{left} of {len(manifest.chunks)} chunks were not finished ({_why_unfinished(submission, stopped)}): "
            f"run the collection's command again to continue. Logs are in {submission.logs}"
        )
    reports = submission.reports().values()
    retired = {f"{r.host} {card}": reason for r in reports for card, reason in (r.retired or {}).items()}
    return Outcome(
        _timed(submission.store, manifest.revision, manifest.settings.run) - manifest.timed_before, retired
    )


def _pass_on_reports(submission: Submission, heard: set[str]) -> None:
    for report in submission.reports().values():
        retired = [f"{card} is retired ({reason})" for card, reason in (report.retired or {}).items()]
        for text in retired or ([f"a task gave up, because {report.error}"] if report.error else []):
            if (line := f"on {report.host}: {text}") not in heard:
                heard.add(line)
                log.warning("%s", line)


def _why_unfinished(submission: Submission, stopped: bool) -> str:
    if stopped and not submission.settled:
        return "the jobs were cancelled"
    if errors := [f"on {r.host}: {r.error}" for r in submission.reports().values() if r.error]:
        return errors[0]
    if abandoned := submission.chunks(ABANDONED):
        return f"{len(abandoned)} were interrupted {abandoned[0].tries} times, which is more than --retries allows"
    return commands.last_words(submission)
