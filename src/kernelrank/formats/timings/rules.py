"""Rules, and a declared operation, that a user attaches to an imported catalog, which has neither."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tomli_w

from kernelrank.core.errors import InputError, brief
from kernelrank.core.expr.scope import Scope
from kernelrank.core.files import check_format
from kernelrank.core.records.catalog import Catalog, Rule
from kernelrank.core.records.operation import Operation
from kernelrank.core.records.problem import Problem
from kernelrank.core.records.revision import Revision
from kernelrank.core.store import rows as row_format
from kernelrank.core.toml_table import get, only, read_toml, suggestion, within
from kernelrank.formats.timings.record import Imported
from kernelrank.ops import lookup
from kernelrank.ops.parse import problem_from_key

FORMAT = "kernelrank-rules"
VERSION = 2  # adds the `instances` of a rule. A file that lists none is still written as version 1

log = logging.getLogger(__name__)


def attach_rules(path: Path, revision: Revision, imports: Sequence[Imported]) -> Revision:
    """The revision with the rules of the file at `path`, which are checked against the imports' timings."""
    rows = pa.concat_tables(row_format.conform(imported.rows) for imported in imports).combine_chunks()
    keys, labels = rows["problem"].combine_chunks(), rows["instance"].combine_chunks()
    problems = [problem_from_key(key) for key in keys.dictionary.to_pylist()]
    catalog = _with_rules(path, revision.catalog, problems)
    if not catalog.checked:
        return replace(revision, catalog=catalog)

    served = catalog.serves(problems)
    pairs = (
        keys.indices.to_numpy(),
        np.array([catalog.index[x] for x in labels.dictionary.to_pylist()])[labels.indices],
    )
    refused = np.flatnonzero(~served[pairs] & pc.equal(rows["status"].cast(pa.string()), "ok").to_numpy())
    if len(refused):
        problem, instance = problems[pairs[0][refused[0]]], catalog.instances[pairs[1][refused[0]]]
        example = f"{brief(instance.label)} on {problem} ({instance.refusal(problem)})"
        log.warning("%s refuses %s rows that have times, such as %s", path, f"{len(refused):,}", example)
    served[pairs] = False
    if served.any():
        row, column = np.argwhere(served)[0]
        example = f"{brief(catalog.labels[column])} on {problems[row]}"
        log.warning(
            "%s allows %s pairs that have no row, such as %s: is a rule missing?",
            path,
            f"{served.sum():,}",
            example,
        )
    return replace(revision, catalog=catalog)


def read_document(path: Path) -> dict[str, Any]:
    document = {"format": FORMAT, "version": 1} | read_toml(path)
    check_format(document, FORMAT, VERSION, path)
    return document


def declared_fields(path: Path, op: str | None) -> list[str]:
    """The fields of the operation that the file declares, if any, which tell a table's columns apart."""
    table = read_document(path).get("operation", {})
    with within(path):
        return list(Operation.from_table(op or "the operation", table).fields)


def parse_rules(
    document: Mapping[str, Any], catalog: Catalog, problems: Sequence[Problem]
) -> tuple[Scope, list[Rule], list[tuple[Rule, ...]]]:
    """The names that the document may read, its rules, and for each instance those that bind it."""
    variables = {name for problem in problems for name in problem.variables}
    shorthands = lookup.shorthands(catalog.op, catalog.operation) if catalog.operation else {}
    scope = Scope(variables, catalog.knob_names, get(document, "define", dict, {}), shorthands)
    rules, bound = [], [list[Rule]() for _ in catalog.instances]
    for number, entry in enumerate(get(document, "rules", list, []), 1):
        with within(f"rule {number}"):
            text = get(only(entry, "require", "reason", "instances"), "require", str)
            rules.append(Rule(scope.parse(text), get(entry, "reason", str, f"a rule requires {text}")))
            for label in dict.fromkeys(map(str, get(entry, "instances", list, list(catalog.labels)))):
                if label not in catalog.index:
                    raise InputError(f"unknown instance {brief(label)}: {suggestion(label, catalog.labels)}")
                bound[catalog.index[label]].append(rules[-1])
    return scope, rules, [tuple(own) for own in bound]


def rules_text(document: Mapping[str, Any], comment: str) -> str:
    """A rules file, below a `comment`."""
    version = VERSION if any("instances" in entry for entry in document["rules"]) else 1
    head = {"format": FORMAT, "version": version, **({} if document["rules"] else {"rules": []})}
    parts = ["".join(f"# {line}\n" for line in comment.splitlines()) + tomli_w.dumps(head)]
    parts += [tomli_w.dumps({"define": document["define"]})] if document.get("define") else []
    return "\n".join([*parts, *(f"[[rules]]\n{tomli_w.dumps(entry)}" for entry in document["rules"])])


def _with_rules(path: Path, catalog: Catalog, problems: Sequence[Problem]) -> Catalog:
    document = read_document(path)
    with within(path):
        only(document, "format", "version", "define", "roles", "rules", "blocks", "operation")
        if "operation" in document:
            catalog = replace(catalog, operation=lookup.declare(catalog.op, document["operation"]))
        else:
            get(document, "rules", list)
        catalog = lookup.bind(catalog, problems)[0]
        scope, _, bound = parse_rules(document, catalog, problems)
        with within("blocks"):
            blocks = scope.parse(document["blocks"]) if "blocks" in document else None
        roles = get(document, "roles", dict, {})
        for role, knob in roles.items():
            if knob not in catalog.knob_names:
                raise InputError(f"role {role}: unknown knob: {suggestion(str(knob), catalog.knob_names)}")
    instances = tuple(
        replace(i, rules=i.rules + own, blocks=blocks or i.blocks)
        for i, own in zip(catalog.instances, bound, strict=True)
    )
    return replace(
        catalog,
        instances=instances,
        checked=catalog.checked or "rules" in document,
        roles={**catalog.roles, **roles},
    )
