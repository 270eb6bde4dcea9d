"""What a table format has to say: its files and keys, its lookup, and how to read and write its entries."""

import json
import logging
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from kernelrank.core.errors import InputError, brief
from kernelrank.core.files import canonical_json, read_bytes
from kernelrank.core.records.catalog import Catalog, Instance
from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.records.problem import Problem
from kernelrank.formats.cells import parse_number, squash
from kernelrank.ops.parse import parse_problem
from kernelrank.tables.lookups import Key, Lookup

log = logging.getLogger(__name__)

Config = Mapping[str, Any]  # what a file holds of one instance
Group = tuple[tuple[str, str], ...]  # a key's parts other than the size; empty where the file's name has them
WHOLE = ""  # the only stage of a call that is one problem


@dataclass(frozen=True)
class Series:
    """The problems that differ only in the field `size`. `rest` is the JSON of their other fields."""

    size: str
    rest: str

    @classmethod
    def of(cls, fields: Mapping[str, Any], size: str) -> "Series":
        return cls(size, canonical_json({name: value for name, value in fields.items() if name != size}))

    @cached_property
    def fields(self) -> dict[str, Any]:
        return dict(json.loads(self.rest))

    def at(self, size: int) -> Problem:
        return parse_problem({**self.fields, self.size: size})


@dataclass(frozen=True)
class Layer:
    """Calls that differ only in size, and where the library looks them up. A call has a problem for each stage."""

    path: Path
    group: Group
    stages: tuple[tuple[str, Series], ...]

    @property
    def size(self) -> str:
        return self.stages[0][1].size


@dataclass(frozen=True)
class Entry:
    """What a key holds: a config for each stage, and their times if they were measured at the key's size.

    `elsewhere` is another file that holds the entry, and that the library merges with this one.
    """

    configs: Mapping[str, Config]
    times_us: Sequence[float] = ()
    elsewhere: Path | None = None


@dataclass
class Table:
    """A file as the library would read it. `text` is empty for a new one.

    `faults` are what the library would refuse or misread, and `unused` says which keys it never tries.
    """

    path: Path
    text: str
    groups: dict[Group, dict[Key, Entry]] = field(default_factory=lambda: defaultdict(dict))
    faults: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    places: dict[tuple[Group, Key], list[range]] = field(default_factory=lambda: defaultdict(list))


Changes = Mapping[Group, Mapping[Key, Entry | None]]  # None removes a key


@dataclass(frozen=True)
class Source:
    """`stated` holds the user's `--set`, and `problems` all that are known. A check may have no catalog."""

    out: Path
    name: str | None = None
    stated: Mapping[str, str] = field(default_factory=dict)
    catalog: Catalog | None = None
    device: DeviceInfo = field(default_factory=lambda: DeviceInfo("unknown"))
    problems: Collection[Problem] = ()
    preshuffled: bool = False


class Format(ABC):
    """`FACTS` lists what `--set` may state, each with the names of the problem's fields that may hold it.

    A call runs the stages of one of the `ROUTES`. The entries of a `TIMED` format record a measured time.
    """

    FACTS: ClassVar[Mapping[str, str]] = {}
    ROUTES: ClassVar[tuple[tuple[str, ...], ...]] = ((WHOLE,),)
    TIMED: ClassVar[bool] = False
    NEEDS: ClassVar[str]  # what an instance must have for `config` to give one

    def __init__(self, source: Source) -> None:
        self.source, self._warned = source, set[str]()
        self.instances = source.catalog.instances if source.catalog else ()
        knobs = source.catalog.knob_names if source.catalog else ()
        known = {squash(name): name for name in (*knobs, *self.FACTS)}
        if unknown := [name for name in source.stated if squash(name) not in known]:
            raise InputError(
                f"--set cannot state {brief(unknown[0])} here: use {', '.join([*self.FACTS, 'or a knob'])}"
            )
        self.stated = {known[squash(name)]: value for name, value in source.stated.items()}

    @abstractmethod
    def layers(self, problem: Problem) -> list[Layer]:
        """Those that the problem is a stage of. An InputError says why the format has no place for it."""

    @abstractmethod
    def lookup(self, group: Group) -> Lookup: ...

    @abstractmethod
    def config(self, instance: Instance) -> Config | None:
        """None if the library cannot select the instance."""

    @abstractmethod
    def files(self) -> list[Path]:
        """The files of this format that are at `source.out` now."""

    @abstractmethod
    def read(self, path: Path) -> Table: ...

    @abstractmethod
    def write(self, table: Table, changes: Changes) -> dict[Path, str]:
        """The new text of the table's files."""

    @abstractmethod
    def usage(self, path: Path) -> str:
        """How to make the library load the file."""

    def consulted(self, table: Table, group: Group) -> Mapping[Key, Entry]:
        """The entries that the library looks among, with any that it falls back on."""
        return table.groups[group]

    def joint(self, instance: Instance) -> Hashable:
        """What the instances of a call's two stages must have in common. By default they are the same one."""
        return instance.label

    def partner(self, first: Hashable, offered: Collection[Hashable]) -> Hashable:
        """The `joint` of the second stage that goes with that of the first."""
        return first

    def identity(self, config: Config) -> str:
        return json.dumps(config, sort_keys=True)

    @cached_property
    def configs(self) -> list[Config | None]:
        """Each instance's config. `--set KNOB=VALUE` leaves out those with another value."""
        only = {name: plain(value) for name, value in self.stated.items() if name not in self.FACTS}
        return [
            self.config(i) if all(plain(i.knobs.get(name)) == value for name, value in only.items()) else None
            for i in self.instances
        ]

    @cached_property
    def index(self) -> dict[str, int]:
        """The instance of each config's `identity`."""
        index: dict[str, int] = {}
        for number, config in enumerate(self.configs):
            if config is not None and (twin := index.setdefault(self.identity(config), number)) != number:
                one, other = self.instances[twin], self.instances[number]
                knob = min((name for name, _ in one.knobs.items() ^ other.knobs.items()), default="KNOB")
                raise InputError(
                    f"this format cannot tell {brief(one.label)} from {brief(other.label)}: keep one kind, "
                    f"as with --set {knob}={one.knobs.get(knob, 'VALUE')}"
                )
        return index

    @cached_property
    def joints(self) -> dict[int, Hashable]:
        return {number: self.joint(self.instances[number]) for number in self.index.values()}

    def field_of(self, problem: Problem, fact: str) -> str | None:
        """The problem's field that holds `fact`."""
        names = {squash(name): name for name in problem.fields}
        wanted = [self.stated[fact]] if fact in self.stated else self.FACTS[fact].split()
        return next((names[squash(name)] for name in wanted if squash(name) in names), None)

    def fact(self, problem: Problem, fact: str, default: Any = None) -> Any:
        """From the field or the value that `--set` names, else from the problem, else `default`."""
        if name := self.field_of(problem, fact):
            return problem.fields[name]
        if (value := self.stated.get(fact, default)) is None:
            raise InputError(f"the problem states no {fact}: pass --set {fact}=VALUE, or name its field so")
        return value

    def whole(self, problem: Problem, fact: str, default: int | None = None) -> int:
        text = plain(self.fact(problem, fact, default))
        if not text.isdecimal() or not int(text):
            raise InputError(
                f"{fact} must be a whole number of 1 or more, or a field's name, not {brief(text)}"
            )
        return int(text)

    def series(self, problem: Problem, fact: str = "M", **changes: Any) -> Series:
        if not (size := self.field_of(problem, fact)):
            raise InputError(
                f"no field of the problem is known as {fact}: name it, as in --set {fact}=tokens"
            )
        self.whole(problem, fact)
        return Series.of({**problem.fields, **changes}, size)

    def arch(self) -> str:
        arch = self.stated.get("gfx", self.source.device.arch).lower()
        if not (arch.startswith("gfx") and arch.isalnum()):
            raise InputError(
                f"this table is for an AMD GPU, and the timings are from {self.source.device}: "
                "import them with --device, or pass --set gfx=gfx950"
            )
        return arch

    def warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s", message)


def plain(value: object) -> str:
    """One spelling for what a library reads as one value: 16, 16.0 and ` 16`; True and 1; None and nothing."""
    text = str(value).strip()
    number = parse_number(text)
    if isinstance(number, float) and number.is_integer():
        return str(int(number))
    return {"true": "1", "false": "0", "none": "", "null": "", "nan": ""}.get(text.lower(), text)


def named(instance: Instance, *names: str) -> str:
    """The first of these ids or knobs that the instance has, in any spelling."""
    known = {squash(name): value for name, value in [*instance.knobs.items(), *instance.ids.items()]}
    return next((plain(known[squash(name)]) for name in names if squash(name) in known), "")


def read_text(path: Path) -> str:
    """With its line ends as they are, and empty if there is no file."""
    try:
        return read_bytes(path).decode() if path.exists() else ""
    except UnicodeDecodeError:
        raise InputError(
            f"{path}: it is not UTF-8 text, so the library cannot read it: save it as UTF-8"
        ) from None
