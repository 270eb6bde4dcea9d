"""One check of the served traffic and, if it has drifted, one round: collect, train, pass the gate, promote.

The round's record is saved after each step, and each step can be repeated. So a round that was killed continues.
"""

import logging
import tempfile
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from kernelrank.api.collection import Collection, CollectOptions
from kernelrank.collector import cost
from kernelrank.core.errors import InputError
from kernelrank.core.records.problem import Problem
from kernelrank.core.records.revision import Revision
from kernelrank.core.store.store import Store
from kernelrank.models import load
from kernelrank.ops import lookup
from kernelrank.ops.parse import problem_from_key
from kernelrank.serving.traffic.rows import run_of
from kernelrank.serving.traffic.served import read_served
from kernelrank.training.data import splits
from kernelrank.training.data.dataset import Dataset
from kernelrank.training.evaluation.inputs import EvaluationInputs
from kernelrank.training.maintenance import drift, records, succession, timings
from kernelrank.training.maintenance.records import Round
from kernelrank.training.maintenance.traffic import recent_launches
from kernelrank.training.registry import model_store, promotion, tracking
from kernelrank.training.registry.gate import Traffic
from kernelrank.training.train import Settings, train_on

_ALWAYS_TRAINED = 0.02  # a shape with this share of the served time is too costly to keep as a test problem

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MaintainOptions:
    collect: CollectOptions
    train: Settings = field(default_factory=Settings)
    threshold: float = drift.THRESHOLD
    dry_run: bool = False
    mlflow: bool = True


@dataclass(frozen=True)
class Checked:
    """`round` is None if no round ran. `due` says that one would have, but for `dry_run`."""

    shapes: int
    drift: float = 0.0
    reason: str = ""
    due: bool = False
    round: Round | None = None


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


class _Maintenance:
    def __init__(self, store: Store, revision: Revision, options: MaintainOptions) -> None:
        self._store, self._revision, self._options = store, revision, options
        self._name, self._current = succession.predecessor(store, revision)
        train = options.train
        self._settings = f"{options.collect.budget} {train.recipe} nodes={train.max_nodes} seed={train.seed}"

    def check(self, logged: Mapping[Problem, int]) -> Checked:
        store, options, revision, current = self._store, self._options, self._revision, self._current
        reported = read_served(store=store.root, op=revision.catalog.op, device=revision.conditions.device)
        # The same client may be behind both, so a shape gets the larger count.
        counts = Counter(logged) | Counter({shape.problem: shape.launches for shape in reported})
        if not (problems := self._servable(list(counts))):
            return Checked(0)
        launches = {problem: counts[problem] for problem in problems}
        self._launches = recent_launches(store, self._name, launches, remember=not options.dry_run)
        every_round = records.rounds(store)
        rounds = [done for done in every_round if done.name == self._name]
        if rounds and not (last := rounds[-1]).finished:
            if options.dry_run:
                return Checked(len(problems), last.drift, last.reason, due=True)
            log.info("round %d was interrupted while %s, and continues", last.number, last.state)
            return Checked(len(problems), last.drift, last.reason, True, self._run(last))

        shares = self._shares({shape.problem: shape.time_us for shape in reported if shape.time_us})
        regrets = {shape.problem: shape.regrets.get(current.id, 0.0) for shape in reported if current}
        data = timings.gather(store, revision, current)
        found = drift.measure(shares, current, revision.catalog, data, self._taken_up(rounds), regrets)
        result = Checked(
            len(problems), found.share, found.reason, due=found.share >= options.threshold - 1e-9
        )
        if not result.due and rounds and rounds[-1].objections:
            log.warning(
                "round %d promoted nothing, and its shapes wait for another --budget or --recipe: %s",
                *(rounds[-1].number, rounds[-1].objections[0]),
            )
        if options.dry_run or not result.due:
            return result
        started = Round(
            number=every_round[-1].number + 1 if every_round else 1,
            name=self._name,
            started=_now(),
            reason=found.reason,
            drift=found.share,
            shapes=len(found.open),
            revision=self._revision.id,
            settings=self._settings,
            replaces=current.id if current else None,
        )
        started.save_shapes(store, {problem.key: share for problem, share in found.open.items()})
        log.info(
            "round %d: %.0f%% of the served time is on %s", started.number, 100 * found.share, found.reason
        )
        return replace(result, round=self._run(started.save(store)))

    def _servable(self, problems: list[Problem]) -> list[Problem]:
        """Those that can be timed, with the operation's derived values."""
        catalog, replay = self._revision.catalog, self._options.collect.replay
        problems, declared = [problem for problem in problems if problem.op == catalog.op], catalog.operation
        if replay:
            recorded, cause = set(replay.problems), "the recorded table lacks"
            found = [problem for problem in problems if problem in recorded]
        else:  # any client may have sent any problem, and one that does not fit must not stop the round
            cause = "no instance of the catalog serves"
            found = [p for p in problems if not (declared and declared.objection(p.fields))]
        found = lookup.bind(catalog, found)[1]
        found = [problem for problem, row in zip(found, catalog.serves(found), strict=True) if row.any()]
        if missing := len(problems) - len(found):
            log.warning("%s %d of the %d served shapes, which are left out", cause, missing, len(problems))
        return found

    def _taken_up(self, rounds: list[Round]) -> dict[str, float]:
        """A round that promoted nothing is not tried again, unless the budget, the recipe or the revision changes.

        A model that was promoted by hand has learned nothing from the rounds before it.
        """
        shares, lineage = dict[str, float](), set[str | None]()
        for done in rounds:
            if done.replaces not in lineage:
                shares, lineage = {}, set()
            lineage |= {done.replaces, done.model or done.replaces}
            if done.revision == self._revision.id and (
                self._current if done.state == "promoted" else done.settings == self._settings
            ):
                shares |= done.read_shapes(self._store)
        return shares if (self._current and self._current.id) in lineage else {}

    def _shares(self, reported_us: Mapping[Problem, float]) -> dict[Problem, float]:
        """Each shape's share of the served time. Where no time is known, one is estimated from other shapes."""
        store, revision = self._store, self._revision
        problems = list(self._launches)
        sources = [revision, *timings.earlier_revisions(store, revision, self._current)]
        rows = max((store.read(source.id, cost.COLUMNS) for source in sources), key=len)
        best_us = cost.forecast(rows, problems, revision.conditions.device).best_us
        times = np.array(
            [self._launches[p] * reported_us.get(p, us) for p, us in zip(problems, best_us, strict=True)]
        )
        return dict(zip(problems, (times / times.sum()).tolist(), strict=True))

    def _run(self, done: Round) -> Round:
        shapes = {problem_from_key(key): share for key, share in done.read_shapes(self._store).items()}
        if done.revision != self._revision.id:
            done = replace(done, revision=self._revision.id, state="collecting")
            shapes = {problem: shapes[problem] for problem in self._servable(list(shapes))}
        try:
            if done.state == "collecting":
                done = self._collect(done, shapes).save(self._store)
            if (data := timings.gather(self._store, self._revision, self._current)) is None:
                raise InputError("no instance ran on any of the shapes: see `kernelrank revisions show`")
            shares = self._shares({})  # the gate sees no reported time, so that no client can sway it
            traffic = Traffic(shares, shapes)
            if done.state == "training":
                done = self._train(done, shares, with_reported=True)
            done = self._promote(done, data, traffic)
            runs = load(model_store.model_path(self._store, done.model or "")).training["runs"]
            if done.objections and done.comparison and any(run.startswith(run_of("")) for run in runs):
                log.warning("the gate refused a model that learned from reported times, so they are left out")
                done = self._promote(self._train(done, shares, with_reported=False), data, traffic)
        except InputError as error:  # it would fail in the same way again, and hold up every later round
            done = replace(done, state="failed", objections=[str(error)])
        return replace(done, finished=_now()).save(self._store)

    def _collect(self, done: Round, shapes: dict[Problem, float]) -> Round:
        options = replace(self._options.collect, traffic=shapes)
        result = Collection(self._store, list(shapes), options).run()
        spent_s = result.budget.spent_s if result.budget else None
        return replace(
            done, state="training", timed=result.summary.timed, spent_s=spent_s, settings=self._settings
        )

    def _train(self, done: Round, shares: Mapping[Problem, float], with_reported: bool) -> Round:
        store, current = self._store, self._current
        data = timings.gather(store, self._revision, current, with_reported)
        assert data is not None
        kept = frozenset(problem.id for problem, share in shares.items() if share >= _ALWAYS_TRAINED)
        settings = replace(self._options.train, never_held_out=kept)
        with tempfile.TemporaryDirectory() as scratch:
            if current:
                path = model_store.promoted_path(store, self._name)
                settings = succession.settings_after(current, path, data, settings, Path(scratch))
            log.info("training on %d problems", len(set(data.problems)))
            model, path = train_on(store, data, splits.HOLDOUT, settings)
        if self._options.mlflow:
            from kernelrank.training.evaluation.report import training_page

            tracking.record_run(store, model, path, training_page(model, data))
        return replace(done, model=model.id, state="promoting", comparison={}, objections=[]).save(store)

    def _promote(self, done: Round, data: Dataset, traffic: Traffic) -> Round:
        store, current = self._store, self._current
        model = load(path := model_store.model_path(store, done.model or ""))
        if model.id == done.replaces:
            return replace(
                done, state="refused", objections=["the round's timings changed nothing in the model"]
            )
        events = promotion.history(store, self._name).events
        if current and current.id != model.id and any(event["model"] == model.id for event in events):
            return replace(done, state="refused", objections=["somebody has replaced this very model before"])
        inputs = EvaluationInputs(store, path, model, data, np.ones(len(data), bool))
        result = promotion.promote(inputs, mlflow=False, traffic=traffic, name=self._name)
        return replace(
            done,
            state="promoted" if result.promoted else "refused",
            comparison=result.comparisons[self._name],
            objections=result.objections,
        )


def maintain(
    store: Store, op: str | None, logged: Mapping[Problem, int], options: MaintainOptions
) -> Checked:
    """`logged` counts the launches of each shape, of any operation. Call this within `records.only_one`."""
    result, problems = Checked(0), [problem for problem in logged if op in (None, problem.op)]
    if problems := problems or [shape.problem for shape in read_served(store=store.root, op=op)]:
        revision = Collection(store, problems, options.collect).revision
        result = _Maintenance(store, revision, options).check(logged)
    if options.mlflow and not options.dry_run:
        for done in records.rounds(store):  # earlier ones too, which MLflow may have missed
            if done.finished and not done.mlflow_run:
                if done.state == "promoted" and not promotion.align_alias(store, done.name):
                    break
                if not (run := records.log_to_mlflow(store, done)):
                    break
                done = replace(done, mlflow_run=run).save(store)
                if result.round and result.round.number == done.number:
                    result = replace(result, round=done)
    return result
