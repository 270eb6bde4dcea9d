"""Pruning a store's revisions: search for an exclude list or measure a given one, and apply it."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from kernelrank.backends.compiled.spec.exclusions import read_exclusions
from kernelrank.collector import carry_over
from kernelrank.core.errors import InputError, KernelrankError
from kernelrank.core.store.store import Store
from kernelrank.training.data.dataset import Mask
from kernelrank.training.pruning import files, selection
from kernelrank.training.pruning.selection import Requirements
from kernelrank.training.pruning.speeds import load_speeds

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Search:
    """`loss` and `curve` are from held-out problems. `limits` is None if a size was asked for instead."""

    loss: dict[str, Any]
    limits: dict[str, float] | None
    curve: Mapping[str, Sequence[float]]
    out: str
    plot: str


class Pruner:
    """`labels` is a file that gives the user's own label for each instance."""

    def __init__(self, store: Store, names: Sequence[str], pool: bool, labels: Path | None = None) -> None:
        self._store = store
        self.revisions = {revision.id: revision for revision in map(store.revision, names)}
        self.speeds = load_speeds(store, list(self.revisions), pool)
        self._names = files.read_names(labels, self.speeds.catalog) if labels else {}
        if partial := int((~self.speeds.complete).sum()):
            message = "%d problems are timed only in part: they keep an instance, but cannot measure the loss"
            log.warning(message, partial)

    def search(self, asked: Requirements, out: Path | None, plot: Path | None) -> tuple[Mask, Search]:
        """The instances to keep. It writes the exclude list and the plot, by default into the store."""
        folder, speeds, names = (
            self._store.root / "prunings" / "+".join(self.revisions),
            self.speeds,
            self._names,
        )
        out, plot = out or folder / "exclude.json", plot or folder / "loss.png"
        if plot.suffix.lower() not in files.PLOT_SUFFIXES:
            raise InputError(f"cannot draw {plot}: end its name in {', '.join(files.PLOT_SUFFIXES)}")
        found = selection.prune(speeds, replace(asked, names=names))
        if found.untimed:
            log.warning("kept %d instances that were never timed: --drop-untimed drops them", found.untimed)
        reasons = {
            names.get(label, label): why for label, why in selection.reasons(speeds, found.kept).items()
        }
        considered = {names.get(label, label) for label in speeds.catalog.labels}
        if earlier := files.write_exclusions(out, reasons, considered):
            log.info("%s also keeps its %d entries for instances that this catalog lacks", out, earlier)
        files.write_plot(plot, found.curve, int(found.kept.sum()), None if asked.size else asked.mean)
        limits = None if asked.size else {"mean": asked.mean, "worst": asked.worst}
        return found.kept, Search(selection.figures(found.held_out), limits, found.curve, str(out), str(plot))

    def kept_by(self, exclude: Path) -> Mask:
        """The instances that an existing list leaves, which must serve every problem."""
        speeds, listed = self.speeds, read_exclusions(exclude).keys()
        known = [{i.label, i.kernel_id, self._names.get(i.label)} for i in speeds.catalog.instances]
        if unknown := sorted(listed - set().union(*known)):
            log.warning(
                "%d labels of %s are not in the catalog, such as %r", len(unknown), exclude, unknown[0]
            )
        kept = np.array([listed.isdisjoint(each) for each in known])
        if len(uncovered := np.flatnonzero(selection.losses(speeds, kept) == 1)):
            raise KernelrankError(
                f"{exclude} leaves {len(uncovered):,} problems without an instance, such as "
                f"{speeds.problems[uncovered[0]]}: take one that serves them off the list"
            )
        return kept

    def loss(self, kept: Mask) -> dict[str, Any] | None:
        """On all the fully timed problems, if there are any."""
        complete = self.speeds.complete
        return selection.figures(selection.losses(self.speeds, kept)[complete]) if complete.any() else None

    def excluded(self, kept: Mask) -> list[str]:
        return [label for label, stays in zip(self.speeds.catalog.labels, kept, strict=True) if not stays]

    def apply(self, kept: Mask) -> list[str]:
        """Make the smaller catalog's revision from each of the old ones. Returns their ids."""
        excluded = set(self.excluded(kept))
        return [carry_over.without(self._store, old, excluded).id for old in self.revisions.values()]
