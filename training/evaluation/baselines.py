"""The rankers that a model is shown beside: uhd_gen's recipe, the promoted model and the shipped one."""

import logging
from dataclasses import replace
from pathlib import Path

from kernelrank.core.errors import KernelrankError
from kernelrank.core.files import digest
from kernelrank.core.store.store import Store
from kernelrank.models import load
from kernelrank.models.file import SUFFIX, save
from kernelrank.models.model import Model
from kernelrank.training.data.dataset import Dataset
from kernelrank.training.data.loading import load_dataset
from kernelrank.training.data.preparation import with_twins
from kernelrank.training.registry import model_store

log = logging.getLogger(__name__)


def training_data(store: Store, model: Model, data: Dataset) -> Dataset | None:
    """The cases and winners that `model` learned from, if the store still has them. `data` may be them already."""
    if not model.revisions or not set(model.revisions) <= set(store.ids()):
        return None
    if data.revisions != model.revisions:
        data = load_dataset(store, model.revisions, pool=True, winners=True)
    winners = data.winners and data.winners.cases(data.winners.seen_by(model))
    learned = replace(data.cases(data.seen_by(model)), winners=winners or None)
    return learned if learned or winners else None


def _baseline(store: Store, model: Model, learned: Dataset | None, fit: bool) -> Model | None:
    """uhd_gen's recipe on the model's own training problems, fitted once and then kept in the store."""
    if model.training.get("recipe") == "uhd_gen":
        return None
    if not learned:  # it needs times, which winners lack
        if fit and learned is None:
            log.warning("no baseline: the model's training timings are not in %s", store.root)
        return None
    learned = with_twins(learned)
    times, knobs = digest(learned.fastest_us.tobytes()), learned.catalog.knob_names
    key = digest([learned.revisions, learned.ids.tolist(), times, knobs])
    path = store.root / "baselines" / (key + SUFFIX)
    if path.exists():
        return load(path)
    if not fit:
        return None
    from kernelrank.training.ranker.baseline import fit_baseline, shortcut

    log.info("fitting uhd_gen's recipe to the same problems, once; --no-baseline skips it")
    baseline = fit_baseline(learned, rounds=shortcut(learned))
    try:
        return save(baseline, path)
    except KernelrankError as error:  # a read-only store can still be evaluated
        log.warning("%s", error)
        return baseline


def shipped(folder: Path, data: Dataset) -> Model:
    from kernelrank.hipdnn.rankers.shipped import load_shipped

    return load_shipped(folder, data.catalog)


def gather(
    store: Store,
    model: Model,
    data: Dataset,
    learned: Dataset | None,
    against: Path | None,
    fit_baseline: bool,
) -> dict[str, Model]:
    """Those that exist, by name. `against` is a hipDNN descriptor tree."""
    found = {"shipped": shipped(against, data) if against else None}
    try:
        if (
            current := model_store.promoted(store, data.catalog.op, data.devices[0])
        ) and current.id != model.id:
            found["promoted"] = current.with_catalog(data.catalog)
    except KernelrankError as error:
        log.warning("not comparing with the promoted model: %s", error)
    found["baseline"] = _baseline(store, model, learned, fit_baseline)
    return {name: other for name, other in found.items() if other is not None}
