"""One training run: hold problems out, fit, judge, and keep the model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kernelrank.core.files import digest, write_bytes
from kernelrank.core.store import Store
from kernelrank.models.file import SUFFIX, encode
from kernelrank.models.model import Model
from kernelrank.training import splits
from kernelrank.training.evaluation import evaluate
from kernelrank.training.fit import fit
from kernelrank.training.loading import load_dataset


def train(store: Store, revisions: Sequence[str], holdout: float = 0.2) -> tuple[Model, Path]:
    """The model, with its held-out figures in `evaluation`, and its file in the store."""
    data = load_dataset(store, revisions)
    held = splits.holdout(data, holdout)
    model = fit(data.cases(~held))
    if (held & data.judgeable).any():
        model = replace(model, evaluation=evaluate(model, data))
    content = encode(model)
    path = store.root / "models" / (digest(content) + SUFFIX)
    write_bytes(path, content)
    return replace(model, id=digest(content)), path
