"""A revision as one matrix of speeds, which is all that pruning needs and far less than a dataset takes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kernelrank.core.errors import InputError
from kernelrank.core.expr.program import Floats
from kernelrank.core.records.catalog import Catalog
from kernelrank.core.records.problem import Problem
from kernelrank.core.records.revision import Revision
from kernelrank.core.store.columns import numbered
from kernelrank.core.store.store import Store
from kernelrank.ops import lookup
from kernelrank.ops.parse import problem_from_key
from kernelrank.training.data.dataset import Dataset, Mask, Singles
from kernelrank.training.data.loading import COLUMNS, from_rows, load_dataset

# An instance that serves a partly timed problem, and was not timed on it, counts as this much of the slowest
# that was.
_UNTIMED = 0.9


@dataclass(frozen=True, eq=False)
class Speeds:
    """`speed` has a row for each instance and a column for each problem: best time over its time, or 0.

    `device` numbers each problem's device. `timed` marks the instances that were tried on any problem.
    """

    catalog: Catalog
    problems: Sequence[Problem]
    device: Sequence[int]
    speed: Singles
    best_us: Floats
    complete: Mask
    timed: Mask


def _finished(
    catalog: Catalog, problems: Sequence[Problem], device: Sequence[int], time_us: Singles, complete: Mask
) -> Speeds:
    """`time_us` is infinite for a failure, NaN where there is no row, and negative where it is only listed."""
    timed, untimed = np.asarray((time_us > 0).any(axis=1)), time_us < 0
    if catalog.checked and not complete.all():
        untimed[:, ~complete] = (
            np.isnan(time_us[:, ~complete])
            & catalog.serves([p for p, whole in zip(problems, complete, strict=True) if not whole]).T
        )
    time_us[~(time_us > 0)] = np.inf
    best_us = time_us.min(axis=0)
    if not (ran := np.isfinite(best_us)).any():
        raise InputError(f"no instance of {catalog.name} has a time: run `kernelrank collect` or `import`")
    speed = np.divide(np.where(ran, best_us, 0), time_us, out=time_us)
    if untimed.any():
        np.copyto(
            speed, _UNTIMED * speed.min(axis=0, where=speed > 0, initial=1), where=untimed & timed[:, None]
        )
    order = [i for i in np.argsort([problem.id for problem in problems], kind="stable") if ran[i]]
    problems, device = [problems[i] for i in order], [device[i] for i in order]
    speed = np.take(speed, order, axis=1)
    return Speeds(catalog, problems, device, speed, best_us[order].astype(np.float64), complete[order], timed)


def from_dataset(data: Dataset) -> Speeds:
    time_us = np.full((len(data.catalog.instances), len(data)), np.nan, np.float32)
    time_us[data.instance, data.case] = data.time_us
    return _finished(data.catalog, data.problems, data.device.tolist(), time_us, data.complete)


def _from_rows(revision: Revision, rows: pa.Table) -> Speeds:
    """Scatters the rows without sorting them. Only repeated pairs take the trainer's slower way."""
    catalog, (keys, problem), (labels, instance) = revision.catalog, *map(numbered, rows.columns[:2])
    problems = lookup.bind(catalog, [problem_from_key(key) for key in keys])[1]
    pair = np.array([catalog.index[label] for label in labels], np.intp)[instance] * len(keys) + problem
    time_us = np.full((len(catalog.instances), len(keys)), np.nan, np.float32)
    tried = pc.not_equal(rows["status"], "skipped").to_numpy()
    time_us.ravel()[pair[~tried]] = -1
    time_us.ravel()[pair[tried]] = pc.fill_null(rows["time_us"], np.inf).to_numpy()[tried]
    if np.count_nonzero(time_us > 0) < np.count_nonzero(tried):
        repeated = tried & (np.bincount(pair[tried], minlength=time_us.size) > 1)[pair]
        time_us.ravel()[pair[repeated]] = np.inf
        try:
            data = from_rows([(revision, rows.filter(repeated))])
        except InputError:  # they all failed
            pass
        else:
            place = {key: number for number, key in enumerate(keys)}
            time_us[data.instance, np.array([place[p.key] for p in data.problems])[data.case]] = data.time_us
    if catalog.checked:
        served = catalog.serves(problems).T
        time_us[~served] = np.nan
        expected = served.sum(axis=0)
    else:
        expected = (~np.isnan(time_us)).sum(axis=0)
        np.maximum.at(expected, problem, rows["candidates"].to_numpy().astype(expected.dtype))
    return _finished(catalog, problems, [0] * len(keys), time_us, (time_us > 0).sum(axis=0) >= expected)


def load_speeds(store: Store, names: Sequence[str], pool: bool = False) -> Speeds:
    revisions = {revision.id: revision for revision in map(store.revision, names)}
    if len(revisions) > 1:
        return from_dataset(load_dataset(store, names, pool))
    (revision,) = revisions.values()
    if not len(rows := store.read(revision.id, COLUMNS)):
        raise InputError(f"revision {revision.id} has no timings: run `kernelrank collect` or `import`")
    if pc.any(pc.equal(rows["status"], "winner")).as_py():  # which show nothing of the other instances
        return from_dataset(from_rows([(revision, rows)]))
    return _from_rows(revision, rows)
