"""One training run: hold problems out, fit, evaluate, and keep the model."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from kernelrank.core.errors import InputError, brief
from kernelrank.core.store.store import Store
from kernelrank.models import load
from kernelrank.models.file import SUFFIX, with_id
from kernelrank.models.model import Model
from kernelrank.training.data import splits
from kernelrank.training.data.dataset import Dataset, Mask
from kernelrank.training.data.loading import load_dataset
from kernelrank.training.data.preparation import with_twins
from kernelrank.training.evaluation.evaluation import NoTestProblems, evaluate, fits_better_than_fixed_order
from kernelrank.training.evaluation.inputs import select
from kernelrank.training.ranker import warm
from kernelrank.training.ranker.baseline import fit_baseline
from kernelrank.training.ranker.cost import Limits
from kernelrank.training.ranker.fit import fit
from kernelrank.training.ranker.hyperparameters import FEWEST_NODES
from kernelrank.training.ranker.recorded import with_launches
from kernelrank.training.ranker.winners import fit_winners
from kernelrank.training.registry import model_store
from kernelrank.training.rules import attaching

log = logging.getLogger(__name__)

RECIPES = ("default", "quick", "uhd_gen")

_FEW = 20


@dataclass(frozen=True)
class Settings:
    """The flags of `kernelrank train`. The problems of `holdout_file` and `holdout_region` are held out too.

    Those whose ids are in `never_held_out` are trained on, whatever share is held out.
    `rules` is a file of them, or says whether to infer them.
    """

    recipe: str = "default"
    seed: int = 0
    holdout_file: Path | None = None
    holdout_region: str | None = None
    max_nodes: int | None = None
    warm_from: str | None = None
    roles: Mapping[str, str] = field(default_factory=dict)
    pool: bool = False
    never_held_out: frozenset[str] = frozenset()
    rules: Path | bool = True
    limits: Limits = field(default_factory=Limits)


def _held_out(data: Dataset, share: float, settings: Settings) -> Mask:
    """For each case, and then for each winner."""
    # A partial problem cannot be tested on, but it stays held out, to be tested on once it is complete.
    held = splits.holdout(data.everything, share) & ~data.everything.among(settings.never_held_out)
    for file, region in ((settings.holdout_file, None), (None, settings.holdout_region)):
        if file is not None or region is not None:
            held |= select(data, file, region)
    if held.all():
        raise InputError(
            f"all {len(held)} problems are held out, which leaves none to learn from: lower --holdout"
        )
    return held


def _older_model(store: Store, name: str, settings: Settings, share: float, held: Sequence[str]) -> Model:
    """A model file, or one fitted to a revision without the problems that are held out here."""
    if Path(name).is_file() or name.endswith(SUFFIX):
        return load(name)
    if len(name) > 3 and any(path.stem.startswith(name) for path in store.root.glob(f"models/*{SUFFIX}")):
        return load(model_store.find(store, name))
    data = load_dataset(store, [name])
    if (unseen := splits.holdout(data, share) | data.among(held)).all():
        raise InputError(f"every problem of --warm-from {brief(name)} is held out: leave it out")
    log.info("fitting to revision %s first", data.revisions[0])
    nodes = settings.max_nodes and settings.max_nodes * 2 // 3
    model = fit(data.cases(~unseen), settings.seed, settings.recipe == "quick", nodes)
    return with_id(model)


def _warn_of_limits(learning: Dataset) -> None:
    if (count := len(learning) + len(learning.winners or ())) < _FEW:
        log.warning("only %d problems to learn from: expect little from the model", count)
    if not (learning.sizes > 1).any() and not learning.winners:
        log.warning("no problem has two timed instances, so nothing shows which is better")
    if len({tuple(device.variables.items()) for device in learning.devices}) < len(learning.devices):
        log.warning("no stated number tells these devices apart, so the model will rank alike on them")


def _fit(learning: Dataset, settings: Settings, older: Model | None) -> Model:
    seed, quick, nodes = settings.seed, settings.recipe == "quick", settings.max_nodes
    if settings.recipe == "uhd_gen":
        if nodes or settings.warm_from or older or settings.roles:
            raise InputError("uhd_gen's recipe has no --max-nodes, --warm-from or --role: leave them out")
        if any(settings.limits):
            raise InputError("uhd_gen's recipe has no --max-terms or --max-trees: leave them out")
        if not learning:
            raise InputError(
                "uhd_gen's recipe needs every instance's time, and these are winners: use another"
            )
        return fit_baseline(with_twins(learning), seed)
    if not learning.winners:
        return fit(learning, seed, quick, nodes, older, settings.limits)
    if learning:
        older = fit(
            replace(learning, winners=None),
            seed,
            quick,
            nodes and max(FEWEST_NODES, nodes * 2 // 3),
            older,
            settings.limits,
        )
    elif older:
        warm.check(older, learning)
    return fit_winners(learning, seed, quick, nodes, older, settings.limits)


def fit_model(data: Dataset, holdout: float, settings: Settings, older: Model | None = None) -> Model:
    """The model, with its id and its held-out figures, started from `older` if that is given. No file is written."""
    held, held_winners = np.split(_held_out(data, holdout, settings), [len(data)])
    learning = replace(
        data.cases(~held), winners=(data.winners and data.winners.cases(~held_winners)) or None
    )
    learning = learning.with_catalog(replace(data.catalog, roles={**data.catalog.roles, **settings.roles}))
    _warn_of_limits(learning)
    record: dict[str, Any] = {
        "holdout": holdout,
        "holdout_region": settings.holdout_region,
        "runs": list(data.runs),
        "wrong_rows": int(data.counts.get("rows", {}).get("wrong", 0)),
    }
    taught = learning
    if isinstance(settings.rules, Path):
        taught, record["rules"] = attaching.with_file(learning, settings.rules)
    elif settings.rules and not data.catalog.checked:
        taught, record["rules"] = attaching.with_inferred(learning)
        if settings.recipe != "uhd_gen":
            taught = attaching.with_gaps_as_failures(taught, record["rules"])
    model = _fit(taught, settings, older)
    model = replace(model, training={**model.training, **record})
    try:
        if held.any() or held_winners.any() or holdout:
            model = replace(model, evaluation=evaluate(model, data))
    except NoTestProblems as error:
        log.warning("%s", error)
    if not model.evaluation and not fits_better_than_fixed_order(model, learning):
        log.warning("even on its training problems, the model is no better than one fixed order")
        model = replace(model, training={**model.training, "beats_fixed_order": False})
    return with_id(model)


def train_on(store: Store, data: Dataset, holdout: float, settings: Settings) -> tuple[Model, Path]:
    """The model and its file in the store."""
    older = None
    if settings.warm_from is not None and settings.recipe != "uhd_gen":
        held = data.everything.ids[_held_out(data, holdout, settings)].tolist()
        older = _older_model(store, settings.warm_from, settings, holdout, held)
    if settings.recipe != "uhd_gen":
        data = with_launches(data, [store.folder(revision) for revision in data.revisions])
    model = fit_model(data, holdout, settings, older)
    model.save(path := model_store.model_path(store, model.id))
    return model, path


def train(
    store: Store, revisions: Sequence[str], holdout: float = splits.HOLDOUT, settings: Settings | None = None
) -> tuple[Model, Path]:
    settings = settings or Settings()
    return train_on(store, load_dataset(store, revisions, settings.pool, winners=True), holdout, settings)
