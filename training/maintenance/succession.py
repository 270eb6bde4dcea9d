"""The promoted model that a round would replace, and what its successor keeps of it."""

import logging
from dataclasses import replace
from pathlib import Path

from kernelrank.core.errors import InputError
from kernelrank.core.files import write_bytes
from kernelrank.core.records.catalog import Catalog
from kernelrank.core.records.revision import Revision
from kernelrank.core.store.store import Store
from kernelrank.formats.timings.rules import rules_text
from kernelrank.models import load
from kernelrank.models.model import Model
from kernelrank.models.targets import resolve
from kernelrank.training.data.dataset import Dataset
from kernelrank.training.ranker.cost import Limits
from kernelrank.training.registry import model_store, promotion
from kernelrank.training.rules.attaching import document_of
from kernelrank.training.train import Settings

# Shares of a model's training problems whose timings may be missing before its trees must stand in for them.
# Where all of its revisions are at hand, the missing ones were withdrawn or only reported, and are best forgotten.
_MISSING, _MISSING_WITHDRAWN = 0.05, 0.5

log = logging.getLogger(__name__)


def predecessor(store: Store, revision: Revision) -> tuple[str, Model | None]:
    """The name to promote under, and the model that has it now.

    An import seldom states its device as fully as a card does, and a file may have been copied in. So where
    the device's own name is free, the only promoted model that fits the device and the catalog is taken.
    """
    catalog, device = revision.catalog, revision.conditions.device
    own = model_store.slot(store, catalog.op, device)
    try:
        if model := model_store.promoted(store, catalog.op, device):
            return own, model
    except InputError as error:
        raise InputError(
            f"the promoted model cannot be used ({error}): replace it with `kernelrank promote MODEL --force`"
        ) from error
    fitting = []
    for name in promotion.slots(store):
        try:
            model = load(model_store.promoted_path(store, name))
        except InputError as error:
            log.warning("%s", error)
            continue
        shares_instances = model.catalog.op == catalog.op and model.catalog.index.keys() & catalog.labels
        if shares_instances and not resolve(device, model.devices)[2]:
            fitting.append((name, model))
    return fitting[0] if len(fitting) == 1 else (own, None)


def with_statements(catalog: Catalog, model: Model) -> Catalog:
    """A catalog without rules, such as a recorded table's, with what `import --rules` stated for the model's.

    An instance that the model lacks gets the rules that bind all the others.
    """
    if catalog.checked:
        return catalog
    stated, instances = model.catalog, []
    general = tuple(rule for rule in stated.rules if all(rule in i.rules for i in stated.instances))
    for new in catalog.instances:
        if new.label in stated.index:
            old = stated[new.label]
            blocks = new.blocks or (old.blocks if old.digest == new.digest else None)
            instances.append(replace(new, rules=new.rules or old.rules, blocks=blocks))
        else:
            instances.append(replace(new, rules=new.rules or general))
    declared = [op for op in (catalog.operation, stated.operation) if op and not op.only_names]
    return replace(
        catalog,
        instances=tuple(instances),
        checked=stated.checked and stated.index.keys() >= catalog.index.keys(),
        operation=declared[0] if declared else catalog.operation,
    )


def _rules(model: Model, catalog: Catalog, scratch: Path) -> Path | bool:
    """What `train --rules` or `--no-rules` gave the model."""
    if catalog.checked or model.catalog.checked:
        return True
    if "file" not in (record := model.training.get("rules", {})):
        return bool(record)
    document = document_of(model)
    for rule in document["rules"]:
        if "instances" in rule:
            rule["instances"] = [label for label in rule["instances"] if label in catalog.index]
    write_bytes(path := scratch / Path(record["file"]).name, rules_text(document, "").encode())
    return path


def _lacks_timings(model: Model, data: Dataset) -> bool:
    elsewhere = bool(model.training.get("warm_from")) or not set(model.revisions) <= set(data.revisions)
    if model.trained_on is None:
        return elsewhere
    at_hand = len(set(data.everything.ids[data.everything.seen_by(model)]))
    return at_hand < (1 - (_MISSING if elsewhere else _MISSING_WITHDRAWN)) * len(model.trained_on)


def settings_after(model: Model, path: Path, data: Dataset, settings: Settings, scratch: Path) -> Settings:
    """For the successor of `model`, whose file is `path`. They may name a file in the folder `scratch`."""
    settings = replace(
        settings,
        never_held_out=settings.never_held_out | (model.trained_on or frozenset()),
        rules=_rules(model, data.catalog, scratch),
    )
    lacking, is_baseline = _lacks_timings(model, data), settings.recipe == "uhd_gen"
    if lacking:
        log.warning(
            "timings that model %s learned from are not in the store, so %sthe gate cannot check its shapes: "
            "import them and train once by hand",
            *(model.id, "" if is_baseline else "training starts from its trees, and "),
        )
    if is_baseline:
        return settings
    roles = {**model.catalog.roles, **model.training.get("roles", {})}
    return replace(
        settings,
        roles={role: knob for role, knob in roles.items() if knob in data.catalog.knob_names},
        limits=Limits(**model.training.get("limits", {})),
        warm_from=str(path) if lacking else None,
    )
