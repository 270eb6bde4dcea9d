"""Timings as arrays, with one time for each pair. A *case* is one problem on one device."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelrank.core.expr.expressions import Expr
from kernelrank.core.expr.program import Floats, Indices, Program
from kernelrank.core.records.catalog import Catalog
from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.records.problem import Problem, Scalar
from kernelrank.hipdnn.graphs.graph import is_row_major
from kernelrank.hipdnn.graphs.plain import exchanged
from kernelrank.models.model import Model
from kernelrank.models.policy import Policy
from kernelrank.models.targets import resolve

Mask = NDArray[np.bool_]

Singles = NDArray[np.float32]

_CASE_ARRAYS = ("device", "complete")
_ROW_ARRAYS = ("instance", "time_us", "fastest_us", "repeats_us")
_CHUNK_ROWS = 2**17


@dataclass(frozen=True, eq=False)
class Dataset:
    """Cases are sorted by problem id and rows by case and instance, so the order of the input never shows.

    For each case: `problems`, `device` (an index into `devices`) and `complete`, which is false where a
    candidate is untimed. For each row: `case`, `instance` and `time_us`, the median of its repeats, which is
    infinite for a failure. `fastest_us` is the least of them, and `repeats_us` holds two of them, or NaN.
    Every case has a row that ran. `counts` says what the source held, including what is not here.

    `winners` are the problems of which only the best instance is known. Each has one row, whose time is NaN.
    `skipped` has, by problem id, the untimed candidates of the partly timed problems whose candidates are all known.
    A selection of cases or rows leaves both as they are.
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
    winners: "Dataset | None" = None
    skipped: Mapping[str, Indices] = field(default_factory=dict)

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
    def best_instances(self) -> Indices:
        """For each case. That of a winner is its only row, whatever its time."""
        return self.instance[self.picks(np.nan_to_num(self.speed))]

    @property
    def everything(self) -> "Dataset":
        """The cases, followed by the winners."""
        return replace(self.followed_by(self.winners), winners=None) if self.winners else self

    @cached_property
    def true_places(self) -> Indices:
        return self.places(self.speed)

    @cached_property
    def testable(self) -> Mask:
        """The cases that can test a ranker: the best is known, and there is a choice."""
        return self.complete & (self.sizes > 1)

    @cached_property
    def ids(self) -> NDArray[np.str_]:
        return np.array([problem.id for problem in self.problems], dtype=str)

    def among(self, ids: Iterable[str]) -> Mask:
        wanted = set(ids)
        return np.array([problem.id in wanted for problem in self.problems], dtype=bool)

    def seen_by(self, model: Model) -> Mask:
        alike = is_row_major(model.catalog) == is_row_major(self.catalog)
        return np.array([model.has_seen(p if alike else exchanged(p)) for p in self.problems], dtype=bool)

    def variable(self, name: str) -> Floats:
        """A problem variable for each case, NaN where it is not a number."""
        values = [problem.variables.get(name) for problem in self.problems]
        return np.array([v if isinstance(v, int | float) else None for v in values], dtype=np.float64)

    def cases(self, keep: Mask) -> "Dataset":
        return self.rows(keep[self.case])

    def rows(self, keep: Mask) -> "Dataset":
        """Those rows, and the cases that still have one."""
        kept, case = np.unique(self.case[keep], return_inverse=True)
        return self._select(kept, case, keep)

    def take(self, cases: Indices) -> "Dataset":
        """Those cases, in that order. A case may come more than once."""
        sizes = self.sizes[cases]
        case = np.repeat(np.arange(len(cases)), sizes)
        rows = np.arange(len(case)) + (self.starts[cases] - (np.cumsum(sizes) - sizes))[case]
        return self._select(cases, case, rows)

    def thinned(self, leaders: int, others: int, random: np.random.Generator) -> "Dataset":
        """Each case's fastest `leaders` rows, and about `others` more at random."""
        sampled = random.random(len(self.case)) * np.maximum(self.sizes - leaders, 1)[self.case] < others
        return self.rows(sampled | (self.true_places < leaders))

    def chunks(self, rows: int) -> Iterator["Dataset"]:
        """Whole cases, about `rows` rows at a time."""
        for cases in np.split(np.arange(len(self)), np.flatnonzero(np.diff(self.starts // rows)) + 1):
            yield self.take(cases)

    def followed_by(self, other: "Dataset") -> "Dataset":
        joined: dict[str, Any] = {
            name: np.concatenate([getattr(self, name), getattr(other, name)])
            for name in _CASE_ARRAYS + _ROW_ARRAYS
        }
        case = np.concatenate([self.case, other.case + len(self)])
        return replace(self, problems=self.problems + other.problems, case=case, **joined)

    def with_failures(self, case: Indices, instance: Indices) -> "Dataset":
        """With a failed row for each of these pairs that has no row."""
        width = len(self.catalog.instances)
        pairs = np.concatenate([self.case * width + self.instance, case * width + instance])
        pairs, first = np.unique(pairs, return_index=True)
        old, rows = first < len(self.case), first.clip(max=len(self.case) - 1)
        return replace(
            self,
            case=pairs // width,
            instance=pairs % width,
            time_us=np.where(old, self.time_us[rows], np.inf),
            fastest_us=np.where(old, self.fastest_us[rows], np.inf),
            repeats_us=np.where(old[:, None], self.repeats_us[rows], np.nan),
        )

    def with_catalog(self, catalog: Catalog) -> "Dataset":
        """Over a catalog of the same instances."""
        return replace(self, catalog=catalog, winners=self.winners and self.winners.with_catalog(catalog))

    def allowed(self, catalog: Catalog) -> Iterator[tuple[Indices, Indices]]:
        """The pairs of a case and an instance that the catalog's stated and inferred rules allow, in parts."""
        step = max(1, 2**22 // len(catalog.instances))
        for start in range(0, len(self), step):
            case, instance = np.nonzero(catalog.presumed.serves(self.problems[start : start + step]))
            yield case + start, instance

    def served_by(self, catalog: Catalog) -> Mask:
        """For each row, whether the catalog's stated and inferred rules allow it."""
        width, served = len(catalog.instances), np.zeros(len(self.case), bool)
        for case, instance in self.allowed(catalog):
            served |= np.isin(self.case * width + self.instance, case * width + instance, kind="table")
        return served

    def _select(self, cases: Indices, case: Indices, rows: Indices | Mask) -> "Dataset":
        arrays: dict[str, Any] = {name: getattr(self, name)[cases] for name in _CASE_ARRAYS}
        arrays |= {name: getattr(self, name)[rows] for name in _ROW_ARRAYS}
        return replace(self, problems=tuple(self.problems[i] for i in cases.tolist()), case=case, **arrays)

    def provenance(self) -> dict[str, Any]:
        """The fields of a model that say what it has seen, if it learns from this dataset."""
        values: dict[str, set[Scalar]] = {}
        for problem in self.problems:
            for name, value in problem.variables.items():
                values.setdefault(name, set()).add(value)
        # A request does not bring the derived values, and need not state an option that some problems left out.
        options = Counter(name for problem in self.problems for name in problem.options)
        derived = self.catalog.operation.expressions if self.catalog.operation else ()
        for name in [*derived, *(name for name, uses in options.items() if uses < len(self))]:
            values.pop(name, None)
        numbers = {n: [float(v) for v in seen if not isinstance(v, str)] for n, seen in values.items()}
        texts = {n: sorted(v for v in seen if isinstance(v, str)) for n, seen in values.items() if n != "op"}
        timed = set(self.instance.tolist())
        return {
            "trained_on": frozenset(problem.id for problem in self.problems),
            "ranges": {name: [min(seen), max(seen)] for name, seen in sorted(numbers.items()) if seen},
            "choices": {name: seen for name, seen in sorted(texts.items()) if seen},
            "unmeasured": tuple(label for i, label in enumerate(self.catalog.labels) if i not in timed),
        }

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
        """For each case. A score of minus infinity is a ban, and a case with nothing left costs 1."""
        picks = self.picks(scores)
        return np.where(np.isneginf(scores[picks]), 1, 1 - self.speed[picks])

    def matrix(self, features: Sequence[Expr]) -> Singles:
        """A row of feature values for each row, in single precision, which is enough to learn from."""
        cards = [device.variables for device in self.devices]
        knobs = [instance.variables for instance in self.catalog.instances]
        program, result, done = Program(features), np.empty((len(self.case), len(features)), np.float32), 0
        for part in self.chunks(_CHUNK_ROWS):
            values = [{**p.variables, **cards[d]} for p, d in zip(part.problems, part.device, strict=True)]
            rows = program.run(values, knobs, part.case, part.instance)
            result[done : done + len(rows)] = np.clip(rows, -1e37, 1e37, out=rows)
            done += len(rows)
        return result

    def scores(self, model: Model, policy: Policy | None = None) -> Floats:
        """The raw score of each row, as serving computes it. New instances are scored from their knobs.

        A model of winners has seen no slow instance and so cannot judge a new one, which gets minus infinity.
        """
        new = np.array([label not in model.catalog.index for label in self.catalog.labels])
        if model.catalog is not self.catalog:
            model = model.with_catalog(self.catalog)
        scores = np.empty(len(self.case))
        for number, device in enumerate(self.devices):
            card, here = resolve(device, model.devices)[0], self.device == number
            if not here.any():
                continue
            parts = []
            for part in self.take(np.flatnonzero(here)).chunks(_CHUNK_ROWS):
                pairs = part.problems, part.case, part.instance, card
                raw = model.raw_scores(*pairs)
                parts.append(raw if policy is None else policy.adjust(raw, model.catalog, *pairs))
            scores[here[self.case]] = np.concatenate(parts)
        if model.training.get("winners") and not new.all():
            scores[new[self.instance]] = -np.inf
        return scores
