"""From a table of timings to its rules, and to a verdict on the gaps that they leave.

A gap is a pair of an instance and a problem that failed or has no row. It may mean that the instance cannot
run there, or only that nobody timed it. So the search has two passes:

1. Equalities that hold for every instance. Choosing what to time hardly produces those by accident, so all
   rows count, winners and partly timed problems included.
2. Every other kind, from the gaps of the problems that are not known to be partly timed. These rules are kept
   only if they leave few gaps, or random ones. Otherwise the rows were chosen by speed, and an instance that is
   missing from a region was merely slow there.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal
from weakref import WeakKeyDictionary

from kernelrank.core.records.catalog import Catalog
from kernelrank.training.data.dataset import Dataset, Mask
from kernelrank.training.rules.pairs import Found, excluded_by
from kernelrank.training.rules.table import FEW_LEFT, FEWEST_ROWS, Table
from kernelrank.training.rules.terms import Scope, Terms, requirement
from kernelrank.training.rules.thresholds import joined

# What the gaps mean that the rules leave: the instance cannot run, or at least is not known to;
# it was not timed, at random; or only the leading instances were timed.
Verdict = Literal["cannot_run", "random", "leaders"]

_FULL, _SPARSE = 0.9, 0.5  # shares of the allowed pairs that have a row


@dataclass(frozen=True)
class Inference:
    """`rules` are entries of a rules file. `gaps` counts the allowed pairs without a row, of `pairs` looked at.

    `misread` names a knob that seems to be a field of the problem.
    """

    rules: list[dict[str, Any]]
    verdict: Verdict
    gaps: int
    pairs: int
    misread: str | None


_inferred = WeakKeyDictionary[Dataset, Inference]()


def _needed(rules: Sequence[Found], shape: tuple[int, ...]) -> list[Found]:
    """Without the rules, and the listed instances, that only repeat what others exclude."""
    count, kept = excluded_by(rules, shape), dict[int, Found]()
    for number, rule in sorted(enumerate(rules), key=lambda item: (item[1].excludes.sum(), -item[0])):
        alone = ((count[rule.members] == 1) & rule.excludes).any(axis=1)
        alone |= not rule.listed and alone.any()
        count[rule.members[~alone]] -= rule.excludes[~alone]
        if alone.any():
            kept[number] = replace(rule, members=rule.members[alone], excludes=rule.excludes[alone])
    return [kept[number] for number in sorted(kept)]


def _entries(rules: Sequence[Found], catalog: Catalog, terms: Terms, excluded: Mask) -> list[dict[str, Any]]:
    """A condition on one knob replaces a list of instances, where the two exclude the same pairs."""
    scopes = terms.scopes() if any(rule.listed for rule in rules) else []
    entries, lists = [], dict[str, list[int]]()

    def fits(scope: Scope, rule: Found) -> bool:
        if rule.valid is None or not scope.members[rule.members].all() or not rule.valid[scope.members].all():
            return False
        return len(rule.members) > 2 and bool(excluded[scope.members][:, rule.excludes[0]].all())

    for rule in rules:
        scope = next((scope for scope in scopes if rule.listed and fits(scope, rule)), None)
        if scope or not rule.listed:
            entries.append({"require": requirement(rule.text, (), scope)})
        else:
            lists.setdefault(rule.text, []).extend(rule.members.tolist())
    return entries + [
        {"require": text, "instances": [catalog.labels[i] for i in sorted(members)]}
        for text, members in sorted(lists.items(), key=lambda item: -len(item[1]))
    ]


def _cautious(table: Table, certain: list[Found], found: list[Found]) -> tuple[list[Found], Verdict]:
    """The rules of a table whose rows may have been chosen by speed. `found` are those that its gaps suggest."""
    known, has_row = table.known, table.has_row
    certain = certain + [rule for rule in found if rule.typed]
    allowed = known & table.allowed(certain)
    fuller = known & (has_row | ((allowed & has_row).sum(axis=0) >= _SPARSE * allowed.sum(axis=0)))
    if table.filled(allowed) < _SPARSE:  # a few problems may have been timed in full
        rules = table.search(fuller, certain)
        filled = table.filled(fuller & table.allowed(rules) & (fuller & ~has_row).any(axis=0))
        if filled > 1 - FEW_LEFT and not any(rule.listed for rule in rules[len(certain) :]):
            return rules, "leaders"
    plain = certain + [
        r for r in found if r.plain and not r.typed and has_row[r.members].sum() >= FEWEST_ROWS
    ]
    if table.filled(known & table.allowed(plain)) >= _SPARSE:
        return table.search(known & has_row, plain), "cannot_run"
    return table.search(known & has_row, certain), "leaders"


def _infer(table: Table, catalog: Catalog) -> Inference:
    certain = table.equalities()
    rules = table.search(table.known, certain)
    allowed = table.known & table.allowed(rules)
    random, full = table.is_random(allowed, table.has_row), table.filled(allowed) >= _FULL
    verdict: Verdict = "cannot_run"
    misleading = random and not full and table.is_uneven(allowed)
    if misleading or (not random and (not full or table.lacks_the_slowest(allowed))):
        found = [rule for rule in rules[len(certain) :] if rule.listed or full]
        rules, verdict = _cautious(table, certain, found)
    if verdict == "cannot_run" and not random:
        rules = rules + table.only_as_seen(rules)
    rules = _needed(rules + table.never_running(rules), allowed.shape)
    allowed = table.allowed(rules)
    if misread := table.misread_field(table.known & allowed):
        random, verdict = False, "cannot_run"
    return Inference(
        _entries(joined(rules, allowed.shape), catalog, table.terms, ~allowed),
        "random" if random else verdict,
        int((table.known & allowed & ~table.has_row).sum()),
        int((table.known & allowed).sum()),
        misread,
    )


def infer(data: Dataset) -> Inference:
    """The rules of an unchecked catalog's timings and winners. The same timings give the same rules."""
    if data not in _inferred:
        _inferred[data] = _infer(Table(data), data.catalog)
    return _inferred[data]
