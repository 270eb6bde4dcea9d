"""What `evaluate`, `report` and `promote` start from: a model, timings, and its test problems."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from kernelrank.core.errors import InputError, brief
from kernelrank.core.files import canonical_json
from kernelrank.core.records.dtypes import canonical_dtype
from kernelrank.core.records.problem import Problem
from kernelrank.core.store.store import Store
from kernelrank.formats.shapes import read_shapes
from kernelrank.hipdnn.graphs.graph import as_timed
from kernelrank.models import load
from kernelrank.models.model import Model
from kernelrank.models.policy import load_policy
from kernelrank.training.data import splits
from kernelrank.training.data.dataset import Dataset, Mask
from kernelrank.training.data.loading import load_dataset
from kernelrank.training.evaluation import baselines
from kernelrank.training.evaluation.evaluation import Comparison, compare
from kernelrank.training.registry import model_store

log = logging.getLogger(__name__)


def _spelled(problem: Problem) -> str:
    """The same for problems that differ only in how they spell a type."""
    fields = problem.fields.items()
    return canonical_json({n: (isinstance(v, str) and canonical_dtype(v)) or v for n, v in fields})


def _listed(data: Dataset, path: Path) -> dict[Problem, int]:
    """A shape list's problems and counts. What the file leaves out is taken from the timings, if they agree."""
    agreed = [{problem.fields.get(name) for problem in data.problems} for name in ("dtype", "layout")]
    usual = (v.pop() if len(v) == 1 else None for v in agreed)
    shapes = read_shapes([path], data.catalog.op, *usual, fields=data.problems[0].fields)
    shapes.report()
    timed, counts = {_spelled(problem): problem for problem in data.problems}, Counter[Problem]()
    listed = as_timed(shapes.counts, data.catalog, data.problems)
    for problem, count in zip(listed, shapes.counts.values(), strict=True):
        if problem.op == data.catalog.op:
            counts[timed.get(_spelled(problem), problem)] += count
    return counts


def select(data: Dataset, file: Path | None, region: str | None) -> Mask:
    """The cases, followed by the winners, that are in the shape list `file` and in `region`. None stands for all."""
    data = data.everything
    chosen = np.ones(len(data), bool)
    if file is not None:
        listed = _listed(data, file)
        chosen = data.among(problem.id for problem in listed)
        if not chosen.any():
            raise InputError(f"none of the problems in {file} is timed in this revision: collect them first")
        if missing := len(listed) - len(set(data.ids[chosen])):
            log.warning(
                "%d of the %d problems in %s are not timed in this revision", missing, len(listed), file
            )
    if region is not None and not (chosen := chosen & splits.region(data, region)).any():
        raise InputError(f"no timed problem is in the region {brief(region)}: widen it")
    return chosen


@dataclass(frozen=True, eq=False)
class EvaluationInputs:
    store: Store
    path: Path
    model: Model
    data: Dataset
    only: Mask

    @classmethod
    def open(
        cls,
        store: Store,
        model_name: str,
        revisions: Sequence[str] | None = None,
        pool: bool = False,
        file: Path | None = None,
        region: str | None = None,
    ) -> "EvaluationInputs":
        model = load(path := model_store.find(store, model_name))
        if not revisions and not (model.revisions and set(model.revisions) <= set(store.ids())):
            raise InputError(f"the model's own timings are not in {store.root}: name some with --revision")
        data = load_dataset(store, revisions or model.revisions, pool or not revisions, winners=True)
        if model.catalog.op != data.catalog.op:
            raise InputError(
                f"the model ranks {model.catalog.op} and the revision holds {data.catalog.op}: name another"
            )
        only, chosen_winners = np.split(select(data, file, region), [len(data)])
        if winners := data.winners:  # those that it trained on stay, for the baselines to learn from
            data = replace(data, winners=winners.cases(chosen_winners | winners.seen_by(model)) or None)
        return cls(store, path, model, data, only)

    def workload(self, file: Path | None) -> dict[Problem, int] | None:
        return None if file is None else _listed(self.data.everything, file)

    def compare(self, against: Path | None, policy: Path | None, fit_baseline: bool) -> Comparison:
        bans = None if policy is None else load_policy(policy)
        unseen = self.only & self.data.testable & ~self.data.seen_by(self.model)
        learned = baselines.training_data(self.store, self.model, self.data)
        others = baselines.gather(
            self.store, self.model, self.data, learned, against, fit_baseline and bool(unseen.any())
        )
        return compare(self.model, self.data, others, self.only, bans, learned)
