"""The runner of joined catalogs: in one worker, each member checks and races its own instances."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from kernelrank.backends.joining import Joint
from kernelrank.collector.runner import Announce, Setup, Task
from kernelrank.core.errors import InputError
from kernelrank.core.files import digest
from kernelrank.core.records.measurement import Measurement
from kernelrank.core.records.problem import Problem
from kernelrank.core.records.revision import Revision
from kernelrank.devices.base import Card


@dataclass(frozen=True)
class JoinedSetup:
    members: Sequence[Setup]
    joint: Joint

    def __post_init__(self) -> None:
        places = [[(card.kind, card.ordinal) for card in member.cards] for member in self.members]
        if other := next((m for m, own in zip(self.members, places, strict=True) if own != places[0]), None):
            raise InputError(
                f"one of the joined catalogs runs on {self.cards[0]} and another on {other.cards[0]}: "
                "make the inputs on the same device, or choose one with --device"
            )

    @property
    def cards(self) -> Sequence[Card]:
        return self.members[0].cards

    @cached_property
    def revision(self) -> Revision:
        """The conditions are the first member's where they can be, so that joining a catalog to it keeps its rows."""
        first, *others = (member.revision for member in self.members)
        conditions, cases = first.conditions, first.check_cases
        own = conditions.protocol
        for other in others:
            if "synchronised" in f"{own}{other.conditions.protocol}" and other.conditions.protocol != own:
                conditions = replace(
                    conditions, protocol=f"{conditions.protocol} and {other.conditions.protocol}"
                )
            # A Python member's check is in its instances' digests.
            if other.check_cases and other.conditions.check != first.conditions.check:
                conditions, cases = (
                    replace(conditions, check=digest([conditions.check, other.conditions.check])),
                    None,
                )
        return Revision(self.joint.catalog, conditions, cases)

    def open(self, card: Card) -> "JoinedRunner":
        return JoinedRunner(self, card)


def _announce_as(announce: Announce, names: Mapping[str, str], own: str) -> None:
    announce(names.get(own, own))


class JoinedRunner:
    def __init__(self, setup: JoinedSetup, card: Card) -> None:
        self._joint, self._runners = setup.joint, [member.open(card) for member in setup.members]
        self._catalogs = [member.revision.catalog for member in setup.members]

    def probe(self) -> float | None:
        return self._runners[0].probe()

    def _split(self, labels: Sequence[str]) -> list[dict[str, str]]:
        """For each member, the joined label by its own."""
        split: list[dict[str, str]] = [{} for _ in self._runners]
        for label in labels:
            member, own = self._joint.owners[label]
            split[member][own] = label
        return split

    def room_for(self, labels: Sequence[str]) -> int:
        room = len(labels)
        for runner, names in zip(self._runners, self._split(labels), strict=True):
            if (own := runner.room_for(list(names))) < len(names):
                room = min(room, labels.index(list(names.values())[own]))
        return room

    def _serving(self, member: int, problem: Problem) -> int:
        runner, catalog = self._runners[member], self._catalogs[member]
        return int(catalog.serves([problem]).sum()) if catalog.checked else len(runner.serving(problem))  # type: ignore[attr-defined]

    def measure(self, task: Task, announce: Announce) -> list[Measurement]:
        rows: list[Measurement] = []
        count = task.candidates or sum(self._serving(i, task.problem) for i in range(len(self._runners)))
        for runner, names in zip(self._runners, self._split(task.labels), strict=True):
            if not names:
                continue
            suspects = frozenset(own for own, label in names.items() if label in task.suspects)
            part = replace(task, labels=tuple(names), suspects=suspects)
            measured = runner.measure(part, partial(_announce_as, announce, names))
            rows += [replace(row, instance=names[row.instance], candidates=count) for row in measured]
        return rows
