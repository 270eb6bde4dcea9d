"""What reading shape lists gives."""

import logging
from dataclasses import dataclass, field

from kernelrank.core.records.problem import Problem
from kernelrank.formats.text import Unread, report_unread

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
