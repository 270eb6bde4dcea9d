"""What reading shape lists gives."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.problem import Problem
from kernelrank.formats.cells import parse_number
from kernelrank.formats.problems import Defaults, Record, count_key
from kernelrank.formats.text import Unread, report_unread
from kernelrank.ops.parse import has_parser

MAX_COUNT = 2**53

log = logging.getLogger(__name__)


@dataclass
class Shapes:
    """`counts` has each distinct problem, in the order of the files. `notes` says what was assumed."""

    counts: dict[Problem, int] = field(default_factory=dict)
    unread: list[Unread] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def report(self, limit: int | None = 10) -> None:
        """Warn of what was assumed, and of what was not read, for at most `limit` reasons."""
        for note in self.notes:
            log.warning("%s", note)
        report_unread(self.unread, limit)


@dataclass
class Reading:
    """One file on its way into `Shapes`."""

    source: str
    defaults: Defaults
    counts: dict[Problem, int] = field(default_factory=dict)
    unread: list[Unread] = field(default_factory=list)
    _stated: dict[Problem, Any] = field(default_factory=dict)

    def refuse(self, place: str, reason: object) -> None:
        self.unread.append(Unread(self.source, place, str(reason)))

    def add(self, record: Record, problems: Sequence[Problem]) -> None:
        """Count the problems of a record as often as it says."""
        key = count_key(record, self.defaults)
        unsure = key and not self.defaults.fields and not has_parser(problems[0].op)
        if key and unsure and self._stated.setdefault(problems[0], record[key]) != record[key]:
            self.defaults.notes[
                f"problems that differ only in {key} were merged, since it was taken as a repeat count: "
                f"if it is a size, name it problem.{key}, or list it among the catalog's variables"
            ] += 1
        self.count(problems, record[key] if key else None)

    def count(self, problems: Iterable[Problem], times: Any = None) -> None:
        number = 1 if times is None else parse_number(times) if isinstance(times, str) else times
        if (
            isinstance(number, bool)
            or not isinstance(number, int | float)
            or not 1 <= number <= MAX_COUNT
            or number % 1
        ):
            raise InputError(f"count must be a whole number of 1 or more, not {brief(times)}", "count")
        for problem in problems:
            self.counts[problem] = self.counts.get(problem, 0) + int(number)
