"""What runs on a node: one task of the array, which takes chunks until none is left."""

import logging
import os
import secrets
import signal
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import pyarrow.compute as pc

from kernelrank.collector.options import RunnerOptions
from kernelrank.collector.runner import Setup
from kernelrank.collector.slurm import commands
from kernelrank.collector.slurm.commands import SlurmError
from kernelrank.collector.slurm.submission import DONE, TAKEN, Chunk, Report, Submission
from kernelrank.collector.sweep import Job, NoCardLeft, Sweep
from kernelrank.core.errors import InputError, KernelrankError
from kernelrank.core.records.differences import differences
from kernelrank.core.records.measurement import Status
from kernelrank.core.records.problem import Problem
from kernelrank.core.store.store import Store

# Makes the runner on a node, from `JobRequest.options`. It is pickled by name.
MakeSetup = Callable[[RunnerOptions, Sequence[Problem]], Setup]

_WARNINGS = (signal.SIGTERM, signal.SIGUSR2)  # of pre-emption or cancelling, and of the time limit

log = logging.getLogger(__name__)


class _Interrupted(BaseException):
    pass


def _ignore_warnings() -> None:
    for warning in _WARNINGS:
        signal.signal(warning, lambda number, frame: None)


def _interrupt(number: int, frame: object) -> None:
    _ignore_warnings()
    raise _Interrupted


def reclaim(submission: Submission) -> list[Chunk]:
    """Give back the chunks of tasks that no longer run."""
    taken = submission.chunks(TAKEN)  # first, so that a task which starts meanwhile is not taken for dead
    running = {task.id for task in commands.queued(submission) if task.running} if taken else set()
    orphans = [chunk for chunk in taken if chunk.task not in running]
    for chunk in orphans:
        submission.give_back(chunk)
    return orphans


def run_task(root: str, name: str, make_setup: MakeSetup) -> None:
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("kernelrank").setLevel(logging.INFO)
    _Task(Submission(Store(root), name), make_setup).run()


class _Task:
    def __init__(self, submission: Submission, make_setup: MakeSetup) -> None:
        self._submission, self._make_setup = submission, make_setup
        array, place = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
        self._id = f"{array}_{place}" if array else os.environ["SLURM_JOB_ID"]
        self._holder = f"{self._id}-{secrets.token_hex(4)}"
        self._report = Report(socket.gethostname())

    def run(self) -> None:
        submission, unfinished = self._submission, False
        for warning in _WARNINGS:
            signal.signal(warning, _interrupt)
        try:
            self._give_back()  # what this task held when it was last killed
            if self._restarts_left() < 0:
                raise KernelrankError("it was restarted too often without finishing a chunk")
            if not submission.cancelled and not self._all_done():
                self._work(self._setup())
        except _Interrupted:
            unfinished = True
        except (KernelrankError, OSError) as error:
            log.error("error: %s", error)
            self._report = replace(self._report, error=str(error), bad_input=isinstance(error, InputError))
            unfinished = isinstance(error, NoCardLeft)  # its next start may be granted another card
        finally:
            _ignore_warnings()
            self._give_back()
        submission.report(self._holder, self._report)
        if unfinished:
            self._requeue()
        if self._report.error:
            raise SystemExit(1)

    def _all_done(self) -> bool:
        return bool(self._submission.manifest.revision) and self._submission.settled

    def _give_back(self) -> None:
        for chunk in self._submission.chunks(TAKEN):
            if chunk.task == self._id:
                self._submission.give_back(chunk)

    def _restarts_left(self) -> int:
        """Each finished chunk earns one, so a long collection outlasts any number of time limits."""
        earned = sum(chunk.task == self._id for chunk in self._submission.chunks(DONE))
        return (
            self._submission.manifest.request.resources.retries
            + earned
            - int(os.environ.get("SLURM_RESTART_COUNT", 0))
        )

    def _requeue(self) -> None:
        """A task that Slurm is already cancelling or requeueing is no longer listed as running."""
        submission = self._submission
        if self._restarts_left() <= 0 or submission.cancelled or self._all_done():
            return
        if any(t.id == self._id and t.state == "RUNNING" for t in commands.queued(submission)):
            log.info("requeueing")
            commands.requeue(self._id)

    def _setup(self) -> Setup:
        request = self._submission.manifest.request
        setup = self._make_setup(request.options, self._submission.problems)
        if setup.cards[0].kind == "cpu" and request.options.device != "cpu":
            raise KernelrankError("it found no GPU: load ROCm with --setup, or use --device cpu")
        if len(setup.cards) > request.resources.gpus_per_task:
            raise KernelrankError(
                f"it sees {len(setup.cards)} cards and was granted {request.resources.gpus_per_task}, so it cannot "
                "tell which are its own: check that no --setup line changes a *_VISIBLE_DEVICES variable, or "
                "raise --gpus-per-task"
            )
        return setup

    def _work(self, setup: Setup) -> None:
        submission, manifest, store = self._submission, self._submission.manifest, self._submission.store
        if not manifest.revision:
            self._report = replace(self._report, revision=setup.revision.to_json())
            return
        if setup.revision.id != manifest.revision:
            changes = differences(store.revision(manifest.revision), setup.revision)
            raise KernelrankError(
                f"its timings would belong to another revision ({changes}): use --constraint to select "
                "nodes that are alike"
            )
        with Sweep(setup, store, manifest.settings.run, manifest.settings.timeout_s) as sweep:
            self._report = replace(self._report, retired=sweep.retired)
            sweep.probe()  # first, so that a broken card costs no chunk a try
            while not submission.cancelled and (chunk := self._next_chunk()):
                jobs = submission.jobs(chunk, setup.revision.catalog)
                sweep.run(self._unfinished(jobs) if chunk.tries else jobs)
                submission.finish(chunk)
                log.info("finished chunk %d", chunk.number)
        if submission.settled:
            with suppress(SlurmError):  # they would start, find nothing and end
                commands.cancel(submission, only_pending=True)

    def _next_chunk(self) -> Chunk | None:
        if chunk := self._submission.take(self._holder):
            return chunk
        with suppress(SlurmError):
            reclaim(self._submission)
        return self._submission.take(self._holder)

    def _unfinished(self, jobs: Sequence[Job]) -> list[Job]:
        """A job's rows are stored all at once, so one that this run has measured shows that the job is done."""
        manifest, by_key = self._submission.manifest, {job.task.problem.key: job for job in jobs}
        rows = self._submission.store.read(manifest.revision, ["problem", "instance", "status", "run"])
        rows = rows.filter(
            (pc.field("run") == manifest.settings.run) & pc.field("problem").isin(list(by_key))
        )
        found: dict[str, dict[bool, set[str]]] = {key: {False: set(), True: set()} for key in by_key}
        for row in rows.to_pylist():
            found[row["problem"]][row["status"] == Status.SKIPPED].add(row["instance"])
        return [
            job._replace(skipped=job.skipped | found[key][True])
            for key, job in by_key.items()
            if found[key][False].isdisjoint(job.task.labels)
        ]
