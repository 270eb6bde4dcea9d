"""A selector revision: a hash of everything that makes timings comparable."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from kernelrank.core.files import digest
from kernelrank.core.records.catalog import Catalog
from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.records.problem import Problem

FORMAT = "kernelrank-revision"
VERSION = 2  # adds the check and column-major hipDNN matmuls. Any other is still written as version 1


@dataclass(frozen=True)
class Conditions:
    """How timings were taken. For imports, what the source states stands in, and the rest is empty.

    `protocol` names the timing loop and its version, `cache` is `warm` or `cold`, and `inputs` is the recipe
    that filled the input tensors. `check` is the backend's digest of all that decides whether a result passes,
    such as the reference and the tolerance.
    """

    device: DeviceInfo
    compiler: str = ""
    runtime: str = ""
    protocol: str = ""
    cache: str = ""
    inputs: str = ""
    check: str = ""

    @property
    def key(self) -> list[object]:
        """An unstated check is left out, so that revisions of version 1 keep their ids."""
        timing = [self.device.identity, self.compiler, self.runtime, self.protocol, self.cache, self.inputs]
        return [*timing, self.check] if self.check else [*timing]

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Conditions":
        return cls(**{**stored, "device": DeviceInfo(**stored["device"])})


def _identities(catalog: Catalog) -> list[object]:
    return [
        [i.label, i.digest, dict(i.knobs), sorted(digest(rule.require) for rule in i.rules)]
        for i in catalog.instances
    ]


def check_digest(cases: Catalog) -> str:
    """The `check` of the conditions that go with these `Revision.check_cases`."""
    return digest(_identities(cases))


@dataclass(frozen=True)
class Revision:
    """`check_cases` splits the check by problem, where a backend has several references or tolerances.

    A problem is checked by the first case that serves it. So a change to one case leaves the others' rows valid.
    """

    catalog: Catalog
    conditions: Conditions
    check_cases: Catalog | None = None

    @cached_property
    def id(self) -> str:
        """The catalog's name, order and priorities do not count: they change no timing."""
        return digest([FORMAT, 1, self.catalog.op, self.conditions.key, _identities(self.catalog)])

    def checks_of(self, problems: Sequence[Problem]) -> list[str]:
        """The digest of each problem's own check."""
        if (cases := self.check_cases) is None:
            return [self.conditions.check] * len(problems)
        return [cases.instances[row.argmax()].digest if row.any() else "" for row in cases.serves(problems)]

    def to_json(self) -> dict[str, Any]:
        conditions = asdict(self.conditions)
        if not self.conditions.check:
            del conditions["check"]
        return {
            "format": FORMAT,
            "version": VERSION if self.conditions.check or "matrices" in self.catalog.engine else 1,
            "id": self.id,
            "conditions": conditions,
            "catalog": self.catalog.to_json(),
            **({"check_cases": self.check_cases.to_json()} if self.check_cases else {}),
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Revision":
        conditions = Conditions.from_json(stored["conditions"])
        cases = Catalog.from_json(stored["check_cases"]) if "check_cases" in stored else None
        if cases and check_digest(cases) != conditions.check:
            raise ValueError("the check's cases do not match its digest")
        return cls(Catalog.from_json(stored["catalog"]), conditions, cases)
