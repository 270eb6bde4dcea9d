"""What reading shape lists gives."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from kernelrank.core.errors import InputError, brief
from kernelrank.core.problem import Problem
from kernelrank.formats.text import Unread

MAX_COUNT = 2**53


@dataclass
class Shapes:
    """`counts` has each distinct problem in the order of the files. `notes` says what was assumed."""

    counts: dict[Problem, int] = field(default_factory=dict)
    unread: list[Unread] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, source: str, place: str, read: Callable[[], Iterable[Problem]], count: object = 1) -> None:
        """Count the problems that `read` gives, or keep the reason why it gave none."""
        try:
            if type(count) not in (int, float) or not 1 <= count <= MAX_COUNT or count % 1:  # type: ignore[operator]
                raise InputError(f"count must be a whole number of 1 or more, not {brief(count)}", "count")
            for problem in read():
                self.counts[problem] = self.counts.get(problem, 0) + int(count)  # type: ignore[call-overload]
        except InputError as error:
            self.unread.append(Unread(source, place, str(error)))
