"""What the sweep asks of a runner: our own device loop, or hipdnn_bench."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from kernelrank.core.records.measurement import Measurement, Status
from kernelrank.core.records.problem import Problem
from kernelrank.core.records.revision import Revision
from kernelrank.devices.base import Card

# A runner calls this before each thing that could crash or hang, with the label of the one instance that is
# about to run, or with one of the two marks below. Each call restarts the time-out.
Announce = Callable[[str], None]
SEVERAL = ""
PREPARING = "\npreparing"  # no instance is running, and ten time-outs are allowed
UNLISTED = "enumerate failed"  # starts the reason of the one row of a problem whose instances are unknown

HANGS_BEFORE_QUARANTINE = 5  # problems in a row, after which an instance is no longer tried


@dataclass(frozen=True)
class Task:
    """Time `labels`, the incumbent first, on `problem`.

    With an unchecked catalog `candidates` is 0: the runner finds out which labels serve, returns rows for
    those alone, and states their number in the whole catalog. `best_us` is the best time known from earlier.
    `suspects` must run alone, and first, so that a crash names them. `seconds` limits the problem's time.
    """

    problem: Problem
    labels: tuple[str, ...]
    candidates: int = 0
    best_us: float | None = None
    suspects: frozenset[str] = frozenset()
    seconds: float | None = None

    def untimed(self, label: str, status: Status, reason: str) -> Measurement:
        return Measurement(self.problem.key, label, status, candidates=self.candidates, reason=reason)


class Runner(Protocol):
    """Lives in a worker process, which is replaced if it dies, hangs or raises DeviceError."""

    def measure(self, task: Task, announce: Announce) -> list[Measurement]: ...

    def probe(self) -> float | None:
        """Run something known to be good, and return its microseconds. Raise DeviceError if it goes wrong."""

    def room_for(self, labels: Sequence[str]) -> int:
        """How many of `labels`, from the first, this process can still take. A new one must take at least 1."""


class Setup(Protocol):
    """A runner's description. It is pickled to each worker, which opens it on its own card."""

    @property
    def revision(self) -> Revision: ...

    @property
    def cards(self) -> Sequence[Card]: ...

    def open(self, card: Card) -> Runner: ...
