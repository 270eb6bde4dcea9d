"""A trained ranker: from a problem to the catalog's instances, best first."""

import logging
import math
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np

from kernelrank.core.errors import InputError, brief
from kernelrank.core.expr.expressions import KERNEL, Expr, evaluate, references
from kernelrank.core.expr.program import Floats, Indices, Program
from kernelrank.core.files import canonical_json
from kernelrank.core.records.catalog import Catalog
from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.records.dtypes import OCP_FORMS, canonical_dtype
from kernelrank.core.records.problem import Problem
from kernelrank.core.records.trees import Ensemble
from kernelrank.hipdnn.graphs.graph import as_ranked, graph_to_problem, is_graph, is_row_major
from kernelrank.hipdnn.graphs.plain import exchanged_features, exchanged_values
from kernelrank.models import ranking, targets
from kernelrank.models.native import scorer
from kernelrank.models.native.scorer import Ranked
from kernelrank.models.ranking import Notice, Ranking
from kernelrank.ops.parse import has_parser, parse_problem

if TYPE_CHECKING:
    from kernelrank.models.native.extension import Machine
    from kernelrank.models.policy import Policy

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Model:
    """`features` maps names to expressions, in the order that the trees index them.

    The score is the trees' raw sum, or its exponential if `transform` is `log`; it is TFLOPS if `calibrated`.
    `devices` are those of the training rows, and the first is assumed where a request names none.
    `trained_on` holds the id of every problem that it learned from, or is None if that is unknown.
    `ranges` gives the least and greatest training value of each numeric problem variable, and `choices` the
    training values of each text one.
    `unmeasured` lists the instances that no training row timed.
    `shortlist_gap` is the distance in raw score from the top pick within which instances are worth timing.
    `id` is a hash of the file's content, set on saving and on loading.
    """

    # Whether the features and trees alone give the scores, so that the native scorer can stand in for them.
    lowers: ClassVar[bool] = True

    catalog: Catalog
    features: Mapping[str, Expr]
    trees: Ensemble
    revisions: tuple[str, ...]
    devices: tuple[DeviceInfo, ...]
    transform: Literal["identity", "log"] = "identity"
    calibrated: bool = False
    trained_on: frozenset[str] | None = None
    ranges: Mapping[str, Sequence[float]] = field(default_factory=dict)
    unmeasured: tuple[str, ...] = ()
    shortlist_gap: float | None = None
    training: Mapping[str, Any] = field(default_factory=dict)
    evaluation: Mapping[str, Any] = field(default_factory=dict)
    id: str = ""
    choices: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self)}  # the native form cannot be pickled

    @cached_property
    def _program(self) -> Program:
        return Program(self.features.values())

    @cached_property
    def _native(self) -> tuple[str, "Machine | None"]:
        if not self.lowers:
            return scorer.NUMPY, None
        return scorer.build(self)

    @cached_property
    def _unchecked(self) -> list[Notice]:
        """The warnings of any request that names no candidates."""
        return [ranking.UNCHECKED] * (not self.catalog.checked) + [ranking.INFERRED] * bool(
            self.catalog.inferred
        )

    @cached_property
    def _ranges(self) -> list[tuple[str, float, float]]:
        return [(name, low, high) for name, (low, high) in self.ranges.items()]

    @cached_property
    def candidate_index(self) -> dict[str, int]:
        """A candidate is named by its label, or by hipDNN's id for it."""
        ids = {it.kernel_id: i for i, it in enumerate(self.catalog.instances) if it.kernel_id}
        return ids | self.catalog.index

    @cached_property
    def _unrepeatable(self) -> dict[int, str]:
        reason = "its result can differ from run to run, and the request is deterministic"
        return {i: reason for i, instance in enumerate(self.catalog.instances) if not instance.deterministic}

    @cached_property
    def stand_ins(self) -> list[tuple[str, str, str]]:
        """Each field, FNUZ type and OCP type where the model knows only the last.

        Files used to be read with both forms as one type, so such a model may have learned from either.
        """
        rules = canonical_json([rule.require for rule in self.catalog.rules])
        return [
            (name, fnuz, ocp)
            for name, seen in self.choices.items()
            for fnuz, ocp in OCP_FORMS.items()
            if ocp in seen and fnuz not in seen and fnuz not in rules
        ]

    @cached_property
    def type_spellings(self) -> dict[str, dict[str, str]]:
        """For each named scalar that holds types, how the training problems spelled each of them."""
        choices = {} if has_parser(self.catalog.op) else self.choices
        spelled = {
            name: {t: text for text in seen if (t := canonical_dtype(text))} for name, seen in choices.items()
        }
        return {name: spellings for name, spellings in spelled.items() if spellings}

    def _respelled(self, problem: Problem) -> Problem:
        """`torch.float32` is `fp32` to a model that knows only the one, and the other way round."""
        changes = {}
        for name, spellings in self.type_spellings.items():
            text = problem.fields.get(name)
            if isinstance(text, str) and text not in self.choices[name] and (dtype := canonical_dtype(text)):
                changes[name] = spellings.get(dtype, text)
        return parse_problem({**problem.fields, **changes}) if changes else problem

    def _as_trained(self, problem: Problem) -> Problem:
        problem = self._respelled(problem)
        changes = {name: ocp for name, fnuz, ocp in self.stand_ins if problem.fields.get(name) == fnuz}
        return parse_problem({**problem.fields, **changes}) if changes else problem

    def has_seen(self, problem: Problem) -> bool:
        """Whether it is known to have trained on the problem, or on the OCP one that stands in for it."""
        known = self.trained_on or ()
        return problem.id in known or self._as_trained(problem).id in known

    @cached_property
    def _logged(self) -> set[str]:
        return set()

    @cached_property
    def field_names(self) -> set[str]:
        """The names that its problems are known to have."""
        return {
            *self.ranges,
            *self.choices,
            *(self.catalog.operation.fields if self.catalog.operation else ()),
        }

    @property
    def scorer(self) -> str:
        """The path that scores this model here, such as `avx2`. Asking prepares it."""
        return self._native[0]

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model's file, which `kernelrank.load` and every command read."""
        from kernelrank.models import file  # which imports this module

        file.save(self, Path(path))

    def with_catalog(self, catalog: Catalog) -> "Model":
        """This model over another catalog's instances and rules. New and rebuilt ones count as unmeasured.

        Inferred rules are kept unless that catalog has rules of its own. A new instance gets those that bind all.
        """
        if catalog.op != self.catalog.op:
            raise InputError(f"the model ranks {self.catalog.op}, but the catalog is for {catalog.op}")
        known, instances, unmeasured = self.catalog.index, [], []
        uses = Counter(rule.key for instance in self.catalog.instances for rule in instance.inferred)
        general = tuple(r for r in self.catalog.inferred if uses[r.key] == len(self.catalog.instances))
        for new in catalog.instances:
            old = self.catalog[new.label] if new.label in known else None
            if uses and not catalog.checked and not catalog.inferred:
                new = replace(new, inferred=general if old is None else old.inferred)
            rebuilt = old is None or bool(old.digest and new.digest and old.digest != new.digest)
            if rebuilt or new.label in self.unmeasured:
                unmeasured.append(new.label)
            # A catalog that is not built lacks the knobs that are read from binaries.
            instances.append(new if old is None else replace(new, knobs={**old.knobs, **new.knobs}))
        read = set().union(*map(references, self.features.values()))
        needed = {knob for knob in self.catalog.knob_names if KERNEL + knob in read}
        if needed and not any(needed & instance.knobs.keys() for instance in instances):
            raise InputError(
                f"catalog {catalog.name} shares no instance and no knob with the model: name its own catalog"
            )
        added = [instance for instance in instances if instance.label not in known]
        if added and (lacking := sorted(needed.difference(*(instance.knobs for instance in added)))):
            log.warning(
                "the new instances of %s lack knobs that the model reads (%s), so they may be ranked badly: "
                "name a built catalog, or collect and train again",
                *(catalog.name, ", ".join(lacking)),
            )
        model = replace(
            self, catalog=replace(catalog, instances=tuple(instances)), unmeasured=tuple(unmeasured)
        )
        if is_row_major(catalog) == is_row_major(self.catalog):
            return model
        features, (ranges, choices) = (
            exchanged_features(self.features),
            map(exchanged_values, (self.ranges, self.choices)),
        )
        return replace(model, features=features, ranges=ranges, choices=choices, trained_on=None)

    def feature_rows(
        self,
        problems: Sequence[Problem],
        problem_index: Indices,
        instance_index: Indices,
        device: DeviceInfo | None = None,
    ) -> Floats:
        device_values = (device or self.devices[0]).variables
        values = [{**self._as_trained(problem).variables, **device_values} for problem in problems]
        knobs = [instance.variables for instance in self.catalog.instances]
        return self._program.run(values, knobs, problem_index, instance_index)

    def raw_scores(
        self,
        problems: Sequence[Problem],
        problem_index: Indices,
        instance_index: Indices,
        device: DeviceInfo | None = None,
    ) -> Floats:
        """The raw score of each (problem, instance) pair. Equal scores go by the catalog's `tie_rank`."""
        if (machine := self._native[1]) is not None:
            device_values = (device or self.devices[0]).variables
            order = np.argsort(problem_index, kind="stable")
            present, starts = np.unique(np.asarray(problem_index)[order], return_index=True)
            instances, grouped = np.asarray(instance_index)[order].astype(np.int32), np.empty(len(order))
            parts = map(slice, starts.tolist(), [*starts[1:].tolist(), len(order)])
            if all(
                machine.score(
                    self._as_trained(problems[number]).variables,
                    device_values,
                    instances[part],
                    grouped[part],
                )
                for number, part in zip(present.tolist(), parts, strict=True)
            ):
                scores = np.empty_like(grouped)
                scores[order] = grouped
                return scores
        return self.trees.predict(self.feature_rows(problems, problem_index, instance_index, device))

    def sort(
        self,
        problem: Mapping[str, Any] | Problem,
        candidates: Iterable[str] | None = None,
        limit: int | None = None,
        *,
        workspace_limit: int | None = None,
        deterministic: bool = False,
        device: DeviceInfo | Mapping[str, Any] | str | None = None,
        policy: "Policy | None" = None,
    ) -> Ranking:
        """The instances that serve `problem`, or those among `candidates` that do, best first.

        Inferred rules apply only where there are no `candidates`.
        `workspace_limit` is in bytes. Each kind of warning is also logged, the first time that it occurs.
        """
        machine = self._native[1]
        # With cold caches the Python below takes as long as the trees, so the usual request never reaches it.
        plain = workspace_limit is None and device is None and policy is None and deterministic is False
        if plain and machine and (usual := machine.sort_usual(problem, candidates, limit)):
            return usual if candidates is not None else self._warned(usual, list(self._unchecked))

        catalog = self.catalog
        asked = graph_to_problem(problem) if is_graph(problem) else parse_problem(problem)
        if asked.graph or asked.op != catalog.op:
            asked = as_ranked(asked, catalog)
        parsed = self._as_trained(asked) if self.stand_ins or self.type_spellings else asked
        if parsed.op != catalog.op:
            raise InputError(f"this model ranks {catalog.op}, not {brief(parsed.op)}", "op")
        most, room = ranking.check_options(limit, workspace_limit, deterministic)
        card, card_values, mismatch = targets.resolve(targets.parse_device(device), self.devices)
        named, unknown = ranking.find_candidates(candidates, self.candidate_index)

        barred = self._unrepeatable if deterministic else {}
        pins: Sequence[int] = ()
        if policy is not None:
            banned, pins = policy.effects(catalog, parsed, card)
            if parsed is not asked:
                banned = {**banned, **policy.effects(catalog, asked, card)[0]}
            barred = barred | {i: f"it is banned ({why})" for i, why in banned.items()}
        allowed = named
        if barred:
            pool = range(len(catalog.instances)) if named is None else named
            allowed = [i for i in pool if i not in barred]
        unknown_options = parsed.options and catalog.unknown_options(parsed)
        if unknown_options and catalog.checked:
            allowed = []

        query = allowed, candidates is None, room, sys.maxsize if pins else most
        native = machine and machine.sort(parsed.variables, card_values, *query)
        ranked, served, near, declared = native or self._sort_with_numpy(parsed, card, *query)

        result, warnings = Ranking(ranked), []
        if declared:
            warnings.append(ranking.DECLARED_ORDER)
        if outside := ranking.range_notice(parsed, self._ranges, self.choices):
            warnings.append(outside)
        if unknown_options and not catalog.checked:
            warnings.append(ranking.options_notice(unknown_options))
        if mismatch:
            warnings.append(Notice("device_mismatch", mismatch))
        if warnings:
            result.shortlist = served if declared else min(served, max(near, ranking.WIDE_SHORTLIST))
        elif self.shortlist_gap is not None or served <= 1:
            result.shortlist = near
        if pins:
            result.lift([catalog.labels[i] for i in pins], most)
        if parsed is not asked and parsed != self._respelled(asked):
            warnings.append(ranking.OCP_STANDS_IN)
        if unknown:
            result.unknown = unknown
            warnings.append(ranking.unknown_notice(unknown))
        if candidates is None:
            warnings += self._unchecked
        if not catalog.checked and (deterministic or workspace_limit is not None):
            warnings.append(ranking.UNCHECKED_CONSTRAINTS)
        if not served:
            result.reason = self._why_none(parsed, named, barred, room)
        return self._warned(result, warnings)

    def _warned(self, result: Ranking, warnings: list[Notice]) -> Ranking:
        result.warnings = warnings
        for code, message in warnings:
            if code not in self._logged:
                self._logged.add(code)
                log.warning("%s", message)
        return result

    def _fits(self, problem: Problem, index: int, room: float) -> bool:
        instance = self.catalog.instances[index]
        size = evaluate(instance.workspace, {**problem.variables, **instance.variables})
        return isinstance(size, int | float) and size <= room

    def _sort_with_numpy(
        self,
        problem: Problem,
        device: DeviceInfo,
        allowed: list[int] | None,
        presume: bool,
        room: float,
        limit: int,
    ) -> tuple[list[Ranked], int, int, bool]:
        """What `Machine.sort` does: the records, how many are served, how many are near, and any null."""
        indices = self.catalog.declared_order
        keep = (self.catalog.presumed if presume else self.catalog).serves([problem])[0][indices]
        indices = indices[keep if allowed is None else keep & np.isin(indices, allowed)]
        if room < math.inf:
            indices = np.array([i for i in indices if self._fits(problem, i, room)], dtype=np.intp)
        if not len(indices):
            return [], 0, 0, False
        pairs = [problem], np.zeros_like(indices), indices, device
        declared = bool(np.isnan(self.feature_rows(*pairs)).any())
        raw = np.zeros(len(indices)) if declared else self.raw_scores(*pairs)
        order = np.argsort(-raw, kind="stable")[:limit]
        scores = map(_exponential if self.transform == "log" and not declared else float, raw[order])
        ranked = [
            Ranked(self.catalog.labels[i], score) for i, score in zip(indices[order], scores, strict=True)
        ]
        return ranked, len(indices), int((raw.max() - raw <= (self.shortlist_gap or 0)).sum()), declared

    def _why_none(
        self, problem: Problem, named: list[int] | None, barred: Mapping[int, str], room: float
    ) -> str:
        if named == []:
            return "the request names no candidate that the model's catalog has"
        catalog = self.catalog.presumed if named is None else self.catalog
        indices = np.flatnonzero(catalog.serves([problem])[0]).tolist()
        if named is not None:
            indices = sorted(set(indices) & set(named))
        if not indices:
            # Rules are slow to explain one instance at a time, and a sample finds the common reasons.
            pool = self.catalog.labels if named is None else [self.catalog.labels[i] for i in named]
            sample = pool[:: len(pool) // 32 + 1]
            return f"no instance serves this problem: {catalog.why_none(problem, sample)}"
        reasons = dict.fromkeys(
            barred.get(i, f"it needs more than {room} bytes of workspace") for i in indices
        )
        return f"each instance that serves this problem is ruled out: {'; or '.join(list(reasons)[:3])}"


def _exponential(raw: float) -> float:
    try:
        return math.exp(raw)
    except OverflowError:
        return sys.float_info.max
