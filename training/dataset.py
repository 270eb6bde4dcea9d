"""Timings as arrays, with one time for each pair. A *case* is one problem on one device."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelrank.core.catalog import Catalog
from kernelrank.core.device import DeviceInfo
from kernelrank.core.expressions import Expr
from kernelrank.core.problem import Problem
from kernelrank.core.program import Floats, Indices, Program
from kernelrank.models.model import Model

log = logging.getLogger(__name__)

Mask = NDArray[np.bool_]

_CHUNK_ROWS = 2**17


@dataclass(frozen=True, eq=False)
class Dataset:
    """Cases are sorted by problem id and rows by case and instance, so the order of the input never shows.

    For each case: `problems`, `device` (an index into `devices`) and `complete`, which is false where a
    candidate is untimed. For each row: `case`, `instance` and `time_us`, the median of its repeats, which is
    infinite for a failure. `fastest_us` is the least of them, and `repeats_us` holds two of them, or NaN.
    Every case has a row that ran. `counts` says what the source held, including what is not here.
    """

    catalog: Catalog
    devices: tuple[DeviceInfo, ...]
    problems: tuple[Problem, ...]
    device: Indices
    complete: Mask
    case: Indices
    instance: Indices
    time_us: Floats
    fastest_us: Floats
    repeats_us: Floats
    revisions: tuple[str, ...] = ()
    runs: tuple[str, ...] = ()
    counts: Mapping[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.problems)

    @cached_property
    def sizes(self) -> Indices:
        return np.bincount(self.case, minlength=len(self))

    @cached_property
    def starts(self) -> Indices:
        return np.cumsum(self.sizes) - self.sizes

    @cached_property
    def best_us(self) -> Floats:
        return np.minimum.reduceat(self.time_us, self.starts)

    @cached_property
    def speed(self) -> Floats:
        """Each row's speed as a share of its case's best: 1 for the winner, 0 for a failure."""
        return self.best_us[self.case] / self.time_us

    @cached_property
    def judgeable(self) -> Mask:
        """The cases that can judge a ranker: the best is known, and there is a choice."""
        return self.complete & (self.sizes > 1)

    @cached_property
    def ids(self) -> NDArray[np.str_]:
        return np.array([problem.id for problem in self.problems], dtype=str)

    def among(self, ids: Iterable[str]) -> Mask:
        wanted = set(ids)
        return np.array([problem.id in wanted for problem in self.problems], dtype=bool)

    def variable(self, name: str) -> Floats:
        """A problem variable for each case, NaN where it is not a number."""
        values = [problem.variables.get(name) for problem in self.problems]
        return np.array([v if isinstance(v, int | float) else None for v in values], dtype=np.float64)

    def cases(self, keep: Mask) -> "Dataset":
        return self.rows(keep[self.case])

    def rows(self, keep: Mask) -> "Dataset":
        """Those rows, and the cases that still have one."""
        kept, case = np.unique(self.case[keep], return_inverse=True)
        return replace(
            self,
            problems=tuple(self.problems[i] for i in kept),
            device=self.device[kept],
            complete=self.complete[kept],
            case=case,
            instance=self.instance[keep],
            time_us=self.time_us[keep],
            fastest_us=self.fastest_us[keep],
            repeats_us=self.repeats_us[keep],
        )

    def order(self, scores: Floats) -> Indices:
        """Row numbers, case by case, best score first. Ties go as they do in serving."""
        return np.lexsort((self.catalog.tie_rank[self.instance], -scores, self.case))

    def places(self, scores: Floats) -> Indices:
        """Each row's place in its case by `scores`, from 0."""
        places = np.empty(len(scores), dtype=np.intp)
        places[self.order(scores)] = np.arange(len(scores)) - self.starts[self.case]
        return places

    def picks(self, scores: Floats) -> Indices:
        """The row that each case would launch: `order(scores)[starts]`, without the sort."""
        leading = scores == np.maximum.reduceat(scores, self.starts)[self.case]
        rank = np.where(leading, self.catalog.tie_rank[self.instance], len(self.catalog.instances))
        return np.flatnonzero(rank == np.minimum.reduceat(rank, self.starts)[self.case])

    def regret(self, scores: Floats) -> Floats:
        return 1 - self.speed[self.picks(scores)]

    def matrix(self, features: Sequence[Expr]) -> Floats:
        """A row of feature values for each row."""
        cards = [device.variables for device in self.devices]
        values = [{**p.variables, **cards[d]} for p, d in zip(self.problems, self.device, strict=True)]
        knobs = [instance.variables for instance in self.catalog.instances]
        return Program(features).run(values, knobs, self.case, self.instance)

    def scores(self, model: Model) -> Floats:
        """The raw score of each row, as serving computes it. New instances are scored from their knobs."""
        if model.catalog is not self.catalog:
            model = replace(model, catalog=self.catalog)
        scores = np.empty(len(self.case))
        for number, device in enumerate(self.devices):
            # What this table does not state of the device, the model's own record of it may.
            known = next((d for d in model.devices if d.identity == device.identity), None)
            stated = {name: value for name, value in vars(device).items() if value}
            card = replace(known or model.devices[0], **stated) if model.devices else device
            rows = np.flatnonzero(self.device[self.case] == number)
            for start in range(0, len(rows), _CHUNK_ROWS):
                part = rows[start : start + _CHUNK_ROWS]
                cases, index = np.unique(self.case[part], return_inverse=True)
                problems = [self.problems[i] for i in cases]
                scores[part] = model.raw_scores(problems, index, self.instance[part], card)
        return scores
