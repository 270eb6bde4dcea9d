"""Rules on a dataset's catalog before a fit, inferred or from the user's file, and back from a model as a file."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from kernelrank.core.errors import InputError, brief
from kernelrank.core.files import digest
from kernelrank.core.records.catalog import Rule
from kernelrank.core.toml_table import only, within
from kernelrank.formats.timings.rules import parse_rules, read_document
from kernelrank.models.model import Model
from kernelrank.training.data.dataset import Dataset
from kernelrank.training.rules.inference import infer

log = logging.getLogger(__name__)


def _key(rule: Rule) -> str:
    return digest(rule.key.encode())


def _attached(data: Dataset, document: Mapping[str, Any]) -> tuple[Dataset, dict[str, Any]]:
    """The record has each rule's text, since the catalog keeps only its parsed form."""
    _, rules, bound = parse_rules(document, data.catalog, data.everything.problems)
    instances = tuple(replace(i, inferred=own) for i, own in zip(data.catalog.instances, bound, strict=True))
    entries = [
        {
            "require": entry["require"],
            "instances": len(entry.get("instances", instances)),
            "key": _key(rule),
            "first": next(iter(entry.get("instances", ())), ""),
        }
        for entry, rule in zip(document["rules"], rules, strict=True)
    ]
    record = {"rules": entries, "instances": len(instances), "define": document.get("define", {})}
    return data.with_catalog(replace(data.catalog, instances=instances)), record


def with_inferred(data: Dataset) -> tuple[Dataset, dict[str, Any]]:
    """`data` with the rules that its rows show, and the record of them that a model keeps."""
    found = infer(data)
    if found.misread:
        log.warning(
            "each problem was timed with only one value of the knob %s, and no field says which: "
            "if it is part of the problem, import with --column %s",
            *(found.misread, brief(f"{found.misread}=problem")),
        )
    rules = [{**entry, "reason": f"an inferred rule requires {entry['require']}"} for entry in found.rules]
    data, record = _attached(data, {"rules": rules})
    if data.catalog.engine:  # hipDNN names the candidates, so nothing is made of the pairs that have no row
        return data, record
    return data, record | {"verdict": found.verdict, "gaps": found.gaps, "pairs": found.pairs}


def with_gaps_as_failures(data: Dataset, record: Mapping[str, Any]) -> Dataset:
    """Where the rules allow pairs that seem unable to run, the ranker learns to put those last."""
    if record.get("verdict") != "cannot_run" or not record["gaps"]:
        return data
    filled, tried = data, np.isin(np.arange(len(data.catalog.instances)), data.instance)
    for case, instance in data.allowed(data.catalog):
        gaps = data.complete[case] & tried[instance]
        filled = filled.with_failures(case[gaps], instance[gaps])
    return filled


def with_file(data: Dataset, path: Path) -> tuple[Dataset, dict[str, Any]]:
    """The same with the rules of a file, which take the place of inferred ones."""
    if data.catalog.checked:
        raise InputError(f"catalog {data.catalog.name} has rules of its own: leave out --rules")
    document = read_document(path)
    with within(path):
        if others := document.keys() & {"roles", "blocks", "operation"}:
            raise InputError(f"{min(others)} belongs to the timings: pass this file to `import` instead")
        if "rules" not in only(document, "format", "version", "define", "rules"):
            raise InputError("it has no [[rules]]: add some, or write rules = [] for none")
        data, record = _attached(data, document)
    ran = data.rows(np.isfinite(data.time_us))
    if len(refused := np.flatnonzero(~ran.served_by(data.catalog))):
        problem, label = ran.problems[ran.case[refused[0]]], data.catalog.labels[ran.instance[refused[0]]]
        example = f"{brief(label)} on {problem} ({data.catalog.presumed[label].refusal(problem)})"
        log.warning("%s excludes %s pairs that ran, such as %s", path, f"{len(refused):,}", example)
    return data, record | {"file": path.name}


def document_of(model: Model) -> dict[str, Any]:
    """The model's inferred rules, as a rules file holds them."""
    record, catalog = model.training.get("rules", {}), model.catalog
    texts = {entry["key"]: entry["require"] for entry in record.get("rules", ())}
    members: dict[str, list[str]] = {rule.key: [] for rule in catalog.inferred}
    for instance in catalog.instances:
        for rule in instance.inferred:
            members[rule.key].append(instance.label)
    entries = [
        {"require": texts[_key(rule)], "reason": rule.reason}
        | ({"instances": members[rule.key]} if len(members[rule.key]) < len(catalog.instances) else {})
        for rule in sorted(catalog.inferred, key=lambda rule: list(texts).index(_key(rule)))
    ]
    return {"define": record.get("define", {}), "rules": entries}
