"""What is gathered while one file is read: problems with their counts, timings, and what was not read."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.catalog import Instance
from kernelrank.core.records.measurement import Status
from kernelrank.core.records.problem import Problem
from kernelrank.formats.cells import parse_number, squash
from kernelrank.formats.fields import Defaults, Record
from kernelrank.formats.file import File
from kernelrank.formats.layouts import SOLUTION_NUMBERS
from kernelrank.formats.problems import count_key, known_fields
from kernelrank.formats.text import Unread
from kernelrank.ops.parse import has_parser

MAX_COUNT = 2**53

Row = dict[str, Any]


class Ambiguous(InputError):
    """A doubt about a whole file, which therefore stops its reading."""


@contextmanager
def expecting(layout: str) -> Iterator[None]:
    """In the block, a missing key or a value of another type means that the file is not as its tool writes it."""
    try:
        yield
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise InputError(f"expected {layout}: is the file damaged?") from error


@dataclass
class Reading:
    """`unit` is that of the `timings`. `columns` says how each column was taken, and `chosen` what the user asked.

    `ids` hold for all the instances, such as the version of the library that numbered them.
    `lacks` says why there are no timings, if there are none.
    """

    source: str
    defaults: Defaults
    unit: str = ""
    chosen: Mapping[str, str] = field(default_factory=dict)
    columns: dict[str, str] = field(default_factory=dict)
    counts: dict[Problem, int] = field(default_factory=dict)
    timings: list[Row] = field(default_factory=list)
    instances: dict[str, Instance] = field(default_factory=dict)
    ids: dict[str, str] = field(default_factory=dict)
    lacks: str = "holds no timings: `kernelrank shapes` lists its problems"
    unread: list[Unread] = field(default_factory=list)
    _stated: dict[Problem, Any] = field(default_factory=dict)
    _bare_labels: dict[str, str] = field(default_factory=dict)

    def refuse(self, place: str, reason: object) -> None:
        if isinstance(reason, Ambiguous):
            raise reason
        self.unread.append(Unread(self.source, place, str(reason)))

    @contextmanager
    def at(self, place: str) -> Iterator[None]:
        """An input error in the block leaves this part of the file unread."""
        try:
            yield
        except InputError as error:
            self.refuse(place, error)

    def rows(self, file: File, roles: Mapping[str, str]) -> Iterator[tuple[str, Row]]:
        """The place and the filled cells of each row of a tool's table, for the columns that `roles` describes."""
        sheet, own = file.sheet, {squash(name): name for name in roles}
        names = {name: name if name in roles else own.get(squash(name), "") for name in sheet.names}
        names = {name: "" if self.chosen.get(name) == "ignore" else known for name, known in names.items()}
        self.columns |= {name: roles.get(known, "ignore") for name, known in names.items()}
        self.unread += sheet.unread
        used = [(known, *sheet.parsed(name)) for name, known in names.items() if known]
        columns = {known: [values[code] for code in codes.tolist()] for known, codes, values in used}
        for place, *cells in zip(sheet.raw.index, *columns.values(), strict=True):
            row = {name: cell for name, cell in zip(columns, cells, strict=True) if cell is not None}
            yield f"{sheet.raw.index.name} {place}", row

    def time(
        self,
        problem: Problem,
        label: str,
        time: Any,
        knobs: Mapping[str, Any] | None = None,
        ids: Mapping[str, str] | None = None,
        **stated: Any,
    ) -> None:
        """Add a timing. `stated` holds more of a long table's columns, such as `status`, `err_ratio` and `arch`."""
        if not label:
            raise InputError("it names no instance")
        numbers = "".join(f",{name}={ids[name]}" for name in SOLUTION_NUMBERS if ids and name in ids)
        self._bare_labels[label + numbers] = label
        label += numbers
        if label not in self.instances:
            self.instances[label] = Instance(label, knobs or {}, ids=ids or {})
        time = "inf" if time == float("inf") else time  # which is how tuners mark a failure
        time = str(time) if isinstance(time, list | dict) else time
        self.timings.append({"problem": problem, "instance": label, "time": time, **stated})
        self.counts.setdefault(problem, 1)

    def labelled(self) -> dict[str, Instance]:
        """The `instances`. A label keeps its library's number only where others share its name."""
        uses = Counter(self._bare_labels.values())
        return {
            key: replace(self.instances[key], label=bare if uses[bare] == 1 else key)
            for key, bare in self._bare_labels.items()
        }

    def take_as_winners(self, rows_each: float = 1) -> None:
        """Where a tool writes its winners and all its timings alike, the winners have one row for each problem."""
        problems = {(t["problem"], t.get("arch"), t.get("cu_count"), t.get("inputs")) for t in self.timings}
        for timing in self.timings if len(self.timings) <= len(problems) * rows_each else ():
            timing |= {"status": timing.get("status") or Status.WINNER, "err_ratio": None}

    def add(self, record: Record, problems: Sequence[Problem]) -> None:
        """Count the problems of a record as often as it says."""
        key = count_key(record, self.defaults)
        if key in ("count", "freq", "frequency") and not has_parser(op := problems[0].op):
            unsure = not known_fields(op, problems[0].fields, self.defaults)
            if unsure and self._stated.setdefault(problems[0], record[key]) != record[key]:
                raise Ambiguous(
                    f"two problems differ only in {key}, which may be a size or a repeat count: "
                    f"name it problem.{key} if it is a size, and otherwise calls"
                )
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
