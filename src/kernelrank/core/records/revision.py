"""A selector revision: a hash of everything that makes timings comparable."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from kernelrank.core.files import digest
from kernelrank.core.records.catalog import Catalog
from kernelrank.core.records.device import DeviceInfo

FORMAT = "kernelrank-revision"
VERSION = 1


@dataclass(frozen=True)
class Conditions:
    """How timings were taken. For imports, what the source states stands in, and the rest is empty.

    `protocol` names the timing loop and its version, `cache` is `warm` or `cold`, and `inputs` is the recipe
    that filled the input tensors.
    """

    device: DeviceInfo
    compiler: str = ""
    runtime: str = ""
    protocol: str = ""
    cache: str = ""
    inputs: str = ""

    @property
    def key(self) -> list[object]:
        return [self.device.identity, self.compiler, self.runtime, self.protocol, self.cache, self.inputs]

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Conditions":
        return cls(**{**stored, "device": DeviceInfo(**stored["device"])})


@dataclass(frozen=True)
class Revision:
    catalog: Catalog
    conditions: Conditions

    @cached_property
    def id(self) -> str:
        """The catalog's name, order and priorities do not count: they change no timing."""
        instances = [
            [i.label, i.digest, dict(i.knobs), sorted(digest(rule.require) for rule in i.rules)]
            for i in self.catalog.instances
        ]
        return digest([FORMAT, 1, self.catalog.op, self.conditions.key, instances])

    def to_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "version": VERSION,
            "id": self.id,
            "conditions": asdict(self.conditions),
            "catalog": self.catalog.to_json(),
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Revision":
        return cls(Catalog.from_json(stored["catalog"]), Conditions.from_json(stored["conditions"]))
