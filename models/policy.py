"""Bans and pins: a TOML file that overrules a model for some devices and shapes, without retraining."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple
from weakref import finalize

import numpy as np

from kernelrank.core.errors import InputError, brief
from kernelrank.core.expr.expressions import KERNEL, Evaluator, evaluator, references
from kernelrank.core.expr.infix import parse
from kernelrank.core.expr.program import Floats, Indices
from kernelrank.core.files import check_format, digest
from kernelrank.core.records.catalog import Catalog
from kernelrank.core.records.device import DeviceInfo, is_description, is_generic, names_product
from kernelrank.core.records.problem import Problem
from kernelrank.core.toml_table import read_toml
from kernelrank.models.targets import differences, may_be_amd, parse_device, partition_modes, product_arch
from kernelrank.ops.lookup import BUILT_IN

FORMAT = "kernelrank-policy"
VERSION = 1

_KEYS = ("instance", "when", "device", "op", "reason")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Entry:
    """`patterns` are labels, kernel ids or shell patterns. `name` says where in the file the entry is.

    An entry is `quiet` in a dispatcher that has it from an endpoint, whose policy also covers other catalogs.
    """

    name: str
    pins: bool
    patterns: tuple[str, ...]
    when: Evaluator
    reads: frozenset[str]
    device: DeviceInfo | None
    op: str
    reason: str
    quiet: bool = False


@lru_cache(maxsize=256)
def _covers(wanted: DeviceInfo, card: DeviceInfo, pins: bool) -> tuple[bool, str]:
    """Whether an entry for `wanted` holds on `card`, and why that is a guess, if it is one."""
    card = replace(card, arch=card.arch or product_arch(card.name))
    if differences(wanted, card) or (is_description(wanted.name) and names_product(card.name)):
        return False, ""
    if wanted.arch and not card.arch:
        return False, f"the arch of {card} is not known"
    if not partition_modes(wanted.partition).keys() <= partition_modes(card.partition).keys():
        return False, f"the partition mode of {card} is not known" if may_be_amd(card) else ""
    if is_generic(wanted.name) and may_be_amd(card):
        return True, f"ROCm calls many products {brief(wanted.name)}, so name the product or its arch"
    if wanted.name in ("", card.name) or names_product(card.name):
        return True, ""
    # A ban may guard against a hang, so it holds on a card that could be its product. A pin must be sure.
    return not pins and bool(product_arch(wanted.name)), f"it is not known whether {card} is a {wanted.name}"


class Effects(NamedTuple):
    """Instances by their index: why each banned one is banned, and the pinned ones in the file's order."""

    banned: Mapping[int, str]
    pinned: Sequence[int]


@dataclass(frozen=True, eq=False)
class Policy:
    """`tables` are the file's own, by kind, and `id` is their hash."""

    entries: tuple[Entry, ...]
    tables: Mapping[str, Any] = field(default_factory=dict)
    id: str = ""
    _matched: dict[int, list[list[int]]] = field(default_factory=dict, repr=False)
    _warned: set[str] = field(default_factory=set, repr=False)

    def _warn_once(self, entry: Entry, fault: str) -> None:
        if not entry.quiet and (message := f"{entry.name} {fault}") not in self._warned:
            self._warned.add(message)
            log.warning("%s", message)

    def _holds(self, entry: Entry, device: DeviceInfo) -> bool:
        if entry.device is None:
            return True
        holds, guess = _covers(entry.device, device, entry.pins)
        if guess:
            self._warn_once(entry, f"{'is applied, though' if holds else 'has no effect:'} {guess}")
        return holds

    def matches(self, catalog: Catalog) -> list[list[int]]:
        """For each entry, the instances that it names. One that names none is probably a typo, and warns."""
        if id(catalog) not in self._matched:
            found = [_instances(entry, catalog) for entry in self.entries]
            for entry, indices in zip(self.entries, found, strict=True):
                if not indices and entry.op in ("", catalog.op):
                    self._warn_once(entry, f"names no instance of {catalog.name}: check its spelling")
                elif _misspells(entry.op, catalog.op):
                    self._warn_once(entry, f"is for op {brief(entry.op)}: did you mean {catalog.op}?")
            self._matched[id(catalog)] = found
            finalize(catalog, self._matched.pop, id(catalog))
        return self._matched[id(catalog)]

    def effects(self, catalog: Catalog, problem: Problem, device: DeviceInfo) -> Effects:
        """A ban beats a pin."""
        banned: dict[int, str] = {}
        pinned: list[int] = []
        for entry, indices in zip(self.entries, self.matches(catalog), strict=True):
            if not indices or not self._holds(entry, device):
                continue
            applies = entry.when(problem.variables)
            if applies is None and (unknown := sorted(entry.reads - problem.variables.keys())):
                self._warn_once(entry, f"has no effect: a {catalog.op} problem has no {unknown[0]}")
            if applies and entry.pins:
                pinned += indices
            elif applies:
                banned |= dict.fromkeys(indices, entry.reason or entry.name)
        return Effects(banned, [i for i in dict.fromkeys(pinned) if i not in banned])

    def adjust(
        self,
        raw: Floats,
        catalog: Catalog,
        problems: Sequence[Problem],
        problem_index: Indices,
        instance_index: Indices,
        device: DeviceInfo,
    ) -> Floats:
        """Raw scores that order the pairs as a sort under this policy does. A banned pair gets -inf."""
        adjusted, top = raw.copy(), raw.max(initial=0)
        order = np.argsort(problem_index, kind="stable")
        bounds = np.searchsorted(problem_index[order], np.arange(len(problems) + 1))
        for problem, start, end in zip(problems, bounds, bounds[1:], strict=False):
            banned, pinned = self.effects(catalog, problem, device)
            rows = order[start:end]
            if banned:
                adjusted[rows[np.isin(instance_index[rows], list(banned))]] = -np.inf
            for lift, index in enumerate(reversed(pinned), 1):
                adjusted[rows[instance_index[rows] == index]] = top + lift
        return adjusted


def _misspells(written: str, op: str) -> bool:
    """As `DECODE` or `attention-decode` does `attention_decode`. An entry for another operation is no mistake."""
    return written not in ("", op, *BUILT_IN) and written.lower().replace("-", "_") in op.lower()


def _instances(entry: Entry, catalog: Catalog) -> list[int]:
    if entry.op not in ("", catalog.op):
        return []
    found = []
    for pattern in entry.patterns:
        # A label may itself hold brackets, which a pattern would misread.
        exact = [i for i, it in enumerate(catalog.instances) if pattern in (it.label, it.kernel_id)]
        found += exact or [int(i) for i in catalog.declared_order if fnmatchcase(catalog.labels[i], pattern)]
    return found


def _entry(name: str, pins: bool, table: Mapping[str, Any]) -> Entry:
    if unknown := sorted(table.keys() - set(_KEYS)):
        raise InputError(f"it has no key {brief(unknown[0])}: its keys are {', '.join(_KEYS)}")
    named = table.get("instance")
    patterns = tuple(named) if isinstance(named, list) else (named,)
    if not patterns or not all(isinstance(pattern, str) and pattern for pattern in patterns):
        raise InputError("instance must be a label, a pattern such as `splitk_*`, or a list of them")
    if not all(isinstance(table.get(key, ""), str) for key in ("when", "op", "reason")):
        raise InputError("when, op and reason must be text: put them in quotes")
    if not table.get("when", "true").strip():
        raise InputError("when is empty: write a condition such as `n >= 64`, or leave it out")
    when = parse(table.get("when", "true"))
    if any(read.startswith((KERNEL, "device.")) for read in references(when)):
        raise InputError("when reads only the problem: name kernels with instance, and cards with device")
    return Entry(
        name=name,
        pins=pins,
        patterns=patterns,
        when=evaluator(when),
        reads=frozenset(references(when)),
        device=parse_device(table.get("device")),
        op=table.get("op", ""),
        reason=table.get("reason", ""),
    )


def load_policy(path: str | PathLike[str]) -> Policy:
    stored = read_toml(Path(path))
    check_format({"format": FORMAT, "version": VERSION} | stored, FORMAT, VERSION, path)
    return parse_policy(stored, path)


def parse_policy(stored: Mapping[str, Any], path: str | PathLike[str], quiet: bool = False) -> Policy:
    """From a file's tables. `path` names it in messages."""
    kinds = {kind: tables for kind, tables in stored.items() if kind not in ("format", "version")}
    entries = []
    for kind, tables in kinds.items():
        if kind not in ("ban", "pin") or not (
            isinstance(tables, list) and all(type(t) is dict for t in tables)
        ):
            raise InputError(f"{path} has {brief(kind)}: start each entry with [[ban]] or [[pin]]")
        for number, table in enumerate(tables, 1):
            name = f"{kind} {number} of {Path(path).name}"
            try:
                entries.append(replace(_entry(name, kind == "pin", table), quiet=quiet))
            except InputError as error:
                raise InputError(f"{name}: {error}") from error
    return Policy(tuple(entries), kinds, digest(kinds) if entries else "")
