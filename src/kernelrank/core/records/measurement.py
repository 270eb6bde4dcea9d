"""A measurement: what happened when one instance ran on one problem."""

import math
import re
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any


class Status(StrEnum):
    OK = "ok"
    WRONG = "wrong"  # a wrong result, or a write outside its output
    REFUSED = "refused"  # the driver would not load or launch it
    CRASHED = "crashed"  # it ended the worker or left the device in an error state
    TIMEOUT = "timeout"
    KILLED = "killed"  # the worker was killed from outside on every try
    INVALID = "invalid"  # the timer's readings were impossible
    FAILED = "failed"  # an imported failure of no stated kind
    SKIPPED = "skipped"  # never tried, so it says nothing about the instance
    WINNER = "winner"  # another tuner chose it over instances that it does not list; it may have no time


# How the reason of a `refused` row starts if the driver's state, and not the kernel, may be the cause.
RETRIED = "it could not be loaded, and the next run tries again"
# Rows of protocols before kernelrank-3 have only the driver's words.
_OLDER_LOAD_FAILURE = re.compile(r" while (loading a|finding the kernel|reserving shared memory)")


def is_retried(reason: str) -> bool:
    """Whether a `refused` row with this reason leaves its pair to be timed again."""
    return reason.startswith(RETRIED) or bool(_OLDER_LOAD_FAILURE.search(reason))


@dataclass(frozen=True)
class Measurement:
    """Only the status `ok` has a time; any other has a `reason`. Rows of a `winner` come only from imports.

    `problem` is the problem's key. `spread` is the samples' median absolute deviation over their median.
    `lower_bound` marks a hopeless instance timed once: trust only that it is far behind.
    `candidates` is how many instances serve the problem, 0 if unknown; a problem with fewer is partial.
    `flags` holds warnings, such as `slow-device`, with commas between.
    `launches` are the Triton launches that a Python function made. They are stored beside the rows.
    """

    problem: str
    instance: str
    status: Status
    time_us: float | None = None
    samples: int = 0
    spread: float | None = None
    lower_bound: bool = False
    candidates: int = 0
    reason: str = ""
    flags: str = ""
    launches: tuple[Any, ...] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        timed = self.time_us is not None and 0 < self.time_us < math.inf
        if not (timed if self.status == Status.OK else self.time_us is None):
            raise ValueError(f"a measurement with status {self.status} cannot have time {self.time_us}")
