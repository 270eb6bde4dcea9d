"""Slurm's own commands. Jobs are found by name, which needs no accounting database and no record of ids."""

import os
import shutil
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from kernelrank.collector.slurm.submission import Submission
from kernelrank.core.errors import InputError, KernelrankError, brief, require

_ANSWER_S = 120
_ENDED = (
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED",
    "TIMEOUT",
)  # fmt: skip

# A job inherits the environment, and these would describe the submitter's allocation or override our script.
_NOT_INHERITED = (
    "SLURM_", "SLURMD_", "SRUN_", "SBATCH_", "SUBMITIT_", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES",
    "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL",
)  # fmt: skip
_USERS_DEFAULTS = ("partition", "account", "constraint", "qos", "reservation")


class SlurmError(KernelrankError):
    pass


class Queued(NamedTuple):
    """One task. `place` is its node, or why it waits."""

    id: str
    state: str
    place: str

    @property
    def live(self) -> bool:
        return self.state not in _ENDED

    @property
    def running(self) -> bool:
        return self.live and self.state != "PENDING"


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2][:300]


def _run(*command: str) -> str:
    # The user's own defaults for these commands would hide jobs, or ask before cancelling them.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, env=env, timeout=_ANSWER_S
        )
    except FileNotFoundError:
        raise KernelrankError(f"{command[0]} is not on PATH: run this on a Slurm login node") from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{command[0]} gave no answer in {_ANSWER_S} s: try again later") from None
    if done.returncode:
        raise SlurmError(f"{command[0]} failed ({_last_line(done.stderr)}): check Slurm with `sinfo`")
    return done.stdout


def queued(submission: Submission) -> list[Queued]:
    """Its tasks, with those that ended in the last few minutes."""
    flags = ("--noheader", "--array", "--all", "--states=all", "--format=%i|%T|%R")
    lines = _run("squeue", *flags, f"--name={submission.job_name}").splitlines()
    return [Queued(*line.strip().split("|", 2)) for line in lines if line.count("|") >= 2]


def cancel(submission: Submission, only_pending: bool = False) -> None:
    _run("scancel", f"--name={submission.job_name}", *(["--state=PENDING"] if only_pending else []))


def requeue(task_id: str) -> None:
    _run("scontrol", "requeue", task_id)


@contextmanager
def _environment(parameters: dict[str, Any]) -> Iterator[None]:
    kept = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT"}
    kept |= {f"SBATCH_{name.upper()}" for name in _USERS_DEFAULTS if name not in parameters}
    hidden = {name: os.environ.pop(name) for name in {*os.environ} - kept if name.startswith(_NOT_INHERITED)}
    try:
        yield
    finally:
        os.environ.update(hidden)


def check_can_submit(folder: os.PathLike[str]) -> None:
    require("submitit", "slurm")
    if missing := next((name for name in ("sbatch", "srun") if not shutil.which(name)), None):
        raise KernelrankError(f"{missing} is not on PATH: run this on a Slurm login node, or use --shard")
    if not (path := os.fspath(folder)).isprintable() or {"%", "\\"} & set(path):
        raise InputError(
            f"Slurm cannot write logs under {brief(path, 200)}: use a --store with no %, \\ or line break in its path"
        )


def submit(submission: Submission, tasks: int, function: Callable[..., None], *arguments: object) -> str:
    """Run `function(*arguments)` in each task of an array, and return the job's id."""
    submitit, request = require("submitit", "slurm"), submission.manifest.request
    asked = request.resources
    options: dict[str, Any] = {
        "partition": asked.partition,
        "account": asked.account,
        "constraint": asked.constraint,
        "gres": "" if request.options.device == "cpu" else f"gpu:{asked.gpus_per_task}",
        "cpus_per_task": asked.gpus_per_task,
        "requeue": True,
    } | {name.replace("-", "_"): value for name, value in asked.sbatch.items()}
    options = {name: value for name, value in options.items() if value != "" and value is not False}
    executor = submitit.SlurmExecutor(submission.logs)
    executor.update_parameters(
        job_name=submission.job_name,
        time=asked.minutes,
        array_parallelism=tasks,
        stderr_to_stdout=True,
        wckey=None,
        # From Slurm 22.05 on, srun does not inherit the job's CPUs.
        setup=['export SRUN_CPUS_PER_TASK="${SLURM_CPUS_PER_TASK:-1}"', *asked.setup],
        additional_parameters=options,
    )
    try:
        with _environment(options):
            jobs = executor.map_array(function, *([argument] * tasks for argument in arguments))
    except submitit.core.utils.UncompletedJobError as error:
        said = "; ".join(
            line.removeprefix("sbatch: ").removeprefix("error: ") for line in str(error).splitlines()[:3]
        )
        raise SlurmError(
            f"sbatch refused the job ({said}): check --partition, --account and the like"
        ) from None
    return str(jobs[0].job_id).partition("_")[0]


def last_words(submission: Submission) -> str:
    """The end of the newest log, for tasks that ended without a report."""
    logs = [path for path in submission.logs.glob("*.out") if path.stat().st_size]
    if not logs:
        return "they left no log, so the nodes may not share this store's folder"
    newest = max(logs, key=lambda path: path.stat().st_mtime_ns)
    lines = newest.read_text(errors="replace").splitlines()
    return _last_line(
        "\n".join([line for line in lines if not line.startswith(("srun:", "submitit"))] or lines)
    )
