"""Choosing the config for a new key: from the store, from a model, or by timing some."""

import logging
import math
import os
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from kernelrank.backends.python.arrays import arrays
from kernelrank.backends.python.cards import card_of, torch_card
from kernelrank.backends.python.comparison import TOLERANCES
from kernelrank.backends.python.configs import Config, knobs, settings
from kernelrank.backends.python.configs import label as config_label
from kernelrank.backends.python.source import source_digest
from kernelrank.backends.python.timing import GatedTimer, Synchronises, Timer, WallTimer, capturing
from kernelrank.core.errors import InputError, brief, counted
from kernelrank.core.files import cache_dir, digest
from kernelrank.core.records.catalog import Catalog, Instance
from kernelrank.core.records.measurement import Measurement, Status
from kernelrank.core.records.problem import Problem
from kernelrank.core.records.revision import Conditions, Revision
from kernelrank.core.store.store import Store
from kernelrank.devices.base import Card
from kernelrank.formats.spellings import parse_op
from kernelrank.models.ranking import Ranking
from kernelrank.ops.parse import parse_problem
from kernelrank.serving.traffic import audits
from kernelrank.serving.traffic.reporter import Origin, Reporter, Tally, reporter_for
from kernelrank.serving.updates import Updates
from kernelrank.tuner import naming
from kernelrank.tuner.call import Call
from kernelrank.tuner.history import History
from kernelrank.tuner.learner import Search
from kernelrank.tuner.options import Options
from kernelrank.tuner.trained import TrainedRanker
from kernelrank.tuner.trial import NoMajority, Trial

UNCHECKED = "unchecked"  # flags the rows of a key on which not all outputs could be compared

log = logging.getLogger(__name__)

Source = Literal["timed", "store", "model", "pruning", "policy", "capture", "fallback"]


@dataclass(frozen=True)
class Choice:
    """`tried` labels the configs that ran, if only to be checked. `seconds` includes `compile_seconds`."""

    config: Config
    source: Source
    timings: Sequence[tuple[Config, float]] = ()
    tried: Sequence[str] = ()
    seconds: float = 0.0
    compile_seconds: float = 0.0
    tally: Tally | None = None

    def __str__(self) -> str:
        how = f"{counted(len(self.tried), 'config')} tried" if self.tried else f"from the {self.source}"
        return f"finished after {self.seconds:.2f}s, {how}, best config selected: {self.config}"


def _memory_errors() -> tuple[type[Exception], ...]:
    return MemoryError, getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError)


def _reporting(options: Options) -> tuple[Reporter | None, float]:
    """Where reports go, and the share of the keys that is audited."""
    destination = os.environ.get("KERNELRANK_REPORT") if options.report is None else options.report
    share = options.audit
    if share is None:
        stated = destination and os.environ.get("KERNELRANK_AUDIT")
        try:
            share = float(stated or 0)
        except ValueError:
            raise InputError(f"KERNELRANK_AUDIT must be a share such as 0.02, not {brief(stated)}") from None
    share = audits.check_share(share, bool(destination))
    return reporter_for(destination, None, audits.REPORT_S) if destination else None, share


class Tuner:
    """One decorated function's. Only one thread uses it at a time."""

    def __init__(self, options: Options, call: Call, updates: Updates) -> None:
        owner, self._options, self._updates = call.owner, options, updates
        self._reporter, self._audit_share = _reporting(options)
        function = owner.base_fn.func if isinstance(owner.base_fn, partial) else owner.base_fn
        self.name = options.op or getattr(function, "__name__", type(function).__name__)
        # Readers take a name such as `matmul` or `forward` for a built-in operation, whose fields are fixed.
        self._op = self.name + "_kernel" * bool(parse_op(self.name)[0])
        folder = os.environ.get("KERNELRANK_STORE") or (owner.cache_results and cache_dir() / "autotune")
        self._store = Store(os.path.abspath(folder)) if folder else None  # noqa: PTH100 (links stay)
        self._source = source_digest(owner.fn) if self._store or self._reporter else ""
        deprecated = [getattr(owner, name, None) for name in ("num_warmups", "num_reps", "use_cuda_graph")]
        self._own_timer = owner._do_bench is None or deprecated not in (
            [None, None, None],
            [None, None, False],
        )
        self._bench_protocol = (
            "" if self._own_timer else f"do_bench-{source_digest(owner.fn, owner._do_bench)}"
        )
        self._instances: dict[str, Instance] = {}
        self._catalog: Catalog
        self._trained: TrainedRanker | None = None
        self._refused_model: object = None
        self._histories: dict[object, History] = {}
        self._synchronises: bool | None = None
        self._warned: set[str] = set()

    def _warn_once(self, message: str, *values: object) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(f"%s: {message}", self.name, *values)

    def choose(self, call: Call) -> Choice:
        start = time.perf_counter()
        candidates = self._candidates(call)
        problem = parse_problem({"op": self._op, **naming.problem_fields(call)})
        settle = self._choose_and_report if self._reporter else self._choose
        candidates, ruled = self._under_policy(call, problem, candidates)
        try:
            choice = settle(call, problem, candidates)
        except Synchronises:
            self._warn_once("it waits for the GPU, so its times include the host's")
            self._synchronises = True
            choice = settle(call, problem, candidates)
        source = "policy" if ruled and choice.source == "pruning" else choice.source
        return replace(choice, source=source, seconds=time.perf_counter() - start)

    def _under_policy(
        self, call: Call, problem: Problem, candidates: dict[str, Config]
    ) -> tuple[dict[str, Config], bool]:
        """The pinned config, or else those that are not banned, and whether that left any out."""
        if (policy := self._updates.policy) is None:
            return candidates, False
        index = self._catalog.index
        banned, pinned = policy.effects(self._catalog, problem, self._place(call)[0].info)
        kept = [label for i in pinned if (label := self._catalog.labels[i]) in candidates][:1]
        if not (kept := kept or [label for label in candidates if index[label] not in banned]):
            raise InputError(f"every config is banned on {problem} ({next(iter(banned.values()))})", "policy")
        return {label: candidates[label] for label in kept}, len(kept) < len(candidates)

    def _rank(self, problem: Problem, labels: Iterable[str], card: Card) -> Ranking:
        """A model that was promoted while the program runs, and does not suit this function, is not taken."""
        model = self._updates.model
        assert model is not None
        if self._trained is None or not (model is self._trained.model or model is self._refused_model):
            try:
                ranking = (trained := TrainedRanker(model, self._catalog)).rank(
                    problem.fields, labels, card.info
                )
            except InputError as error:
                if self._trained is None:
                    raise
                self._refused_model = model
                log.warning("%s: the earlier model is still used, and not %s: %s", self.name, model.id, error)
            else:
                self._trained = trained
                return ranking
        return self._trained.rank(problem.fields, labels, card.info)

    def _choose_and_report(self, call: Call, problem: Problem, candidates: dict[str, Config]) -> Choice:
        assert self._reporter is not None
        choice = self._choose(call, problem, candidates)
        if choice.source == "capture":
            return choice
        card, _, history = self._place(call)
        label = next(label for label, config in candidates.items() if config is choice.config)
        order = [other for other in candidates if other not in history.barred(problem)]
        model, outside = "", False
        if self._updates.model is not None:
            with suppress(InputError):  # the model may refuse a key that the store or the pruning has settled
                ranking = self._rank(problem, order, card)
                order, model = (
                    [entry.instance for entry in ranking],
                    self._trained.model.id if self._trained else "",
                )
                outside = any(code == "out_of_range" for code, _ in ranking.warnings)
        audit = {}
        if audits.covers(self._audit_share, problem, model) and not capturing():
            audit = self._audit(call, problem, candidates, list(dict.fromkeys([label, *order])))
        conditions = history.revision.conditions
        origin = Origin(
            self._op, card.info, f"autotune-{conditions.protocol}", (conditions.compiler, card.runtime)
        )
        tally = self._reporter.tally(
            *(origin, self._catalog, problem, label),
            model=model,
            out_of_range=outside,
            times_us=audit or history.times_us(problem),
            new_times=bool(audit) or choice.source == "timed",
            audited=bool(audit),
        )
        return replace(choice, tally=tally)

    def _audit(
        self, call: Call, problem: Problem, candidates: Mapping[str, Config], order: Sequence[str]
    ) -> dict[str, float]:
        """The times of the chosen config, which is first in `order`, and of others. They change no choice."""
        index, (card, timer, history) = self._catalog.index, self._place(call)
        configs = {index[label]: candidates[label] for label in order}
        trial = Trial(call, configs, card, timer, self._options)
        unusable: tuple[type[Exception], ...] = NoMajority, *_memory_errors()
        try:
            with trial:
                trial.add([index[label] for label in audits.candidates(order)])
                trial.finish()
        except unusable as error:
            self._warn_once("%s could not be audited: %r", problem, error)
            return {}
        finally:
            self._after_trial(problem, trial, history, len(configs), card)
        if failure := trial.failures.get(index[order[0]]):
            self._warn_once(
                "an audit found that %s, which is in use, fails on %s: %s", order[0], problem, failure[1]
            )
            return {}
        return {self._catalog.labels[config]: time_us for config, time_us in trial.times_us.items()}

    def _after_trial(
        self, problem: Problem, trial: Trial, history: History, candidates: int, card: Card
    ) -> None:
        trial.errors.clear()  # their tracebacks would keep the arguments and their copies alive
        # The GPU is then lost to this process, and the next must not try that config again.
        if crashed := trial.crashed:
            history.record(problem, self._rows(problem, trial, crashed, candidates), {}, card.address)

    def _candidates(self, call: Call) -> dict[str, Config]:
        """By label. Pruning may make configs of its own, which then join the catalog."""
        owner = call.owner
        listed = {id(config): (config_label(config), config) for config in owner.configs}
        self._enlist(call, dict(listed.values()))
        candidates: dict[str, Config] = {}
        for config in call.candidates():
            if both := sorted(settings(config).keys() & call.kwargs.keys()):
                raise InputError(f"{both[0]} is set by a config and by the call: leave it out of one")
            pruned = owner.early_config_prune or id(config) not in listed  # it may have edited the config
            candidates.setdefault(config_label(config) if pruned else listed[id(config)][0], config)
        self._enlist(call, candidates)
        return candidates

    def _enlist(self, call: Call, configs: Mapping[str, Config]) -> None:
        new = {label: config for label, config in configs.items() if label not in self._instances}
        for label, config in new.items():
            code = [
                value
                for value in [*settings(config).values(), getattr(config, "pre_hook", None)]
                if callable(value)
            ]
            identity = digest([self._source, source_digest(*code) if code and self._source else ""])
            self._instances[label] = Instance(label, knobs(config), digest=identity)
        if new:
            checked = not (call.owner.early_config_prune or call.owner.perf_model)
            self._catalog = Catalog(self._op, self._op, tuple(self._instances.values()), checked)
            self._trained = None

    def _history(self, call: Call, card: Card, protocol: str) -> History:
        place = card.info.identity, protocol
        earlier = self._histories.get(place)
        if earlier is None or earlier.revision.catalog is not self._catalog:
            check = digest(
                ["agreement-1", TOLERANCES, self._options.tolerance, sorted(self._options.scratch)]
            )
            cache = "warm" if self._own_timer else ""
            conditions = Conditions(
                card.info, call.compiler, card.runtime, protocol, cache, "the caller's", check
            )
            self._histories[place] = History(Revision(self._catalog, conditions), self._store, call.sizes)
            if earlier:
                self._histories[place].carry_over(earlier)
        return self._histories[place]

    def _place(self, call: Call) -> tuple[Card, Timer | None, History]:
        found, torch = arrays(call.named).values(), sys.modules.get("torch")
        # Without an array to tell by, a function may run anywhere, and only the wall clock suits both.
        unknown = bool(not found and torch and torch.cuda.is_initialized())
        card = torch_card(sys.modules["torch"].cuda.current_device()) if unknown else card_of(found)
        if not self._own_timer:
            return card, None, self._history(call, card, self._bench_protocol)
        timer: Timer = WallTimer(gpu=card.kind != "cpu")
        if card.kind != "cpu" and not unknown:
            if self._synchronises is None:  # an earlier run may have found that out
                revision = self._history(call, card, timer.protocol).revision
                self._synchronises = bool(self._store and self._store.folder(revision.id).is_dir())
            timer = timer if self._synchronises else GatedTimer()
        return card, timer, self._history(call, card, timer.protocol)

    def _choose(self, call: Call, problem: Problem, candidates: dict[str, Config]) -> Choice:
        if len(candidates) == 1:
            return Choice(next(iter(candidates.values())), "pruning")
        card, timer, history = self._place(call)
        history.refresh()
        barred = history.barred(problem)
        candidates = {
            label: config for label, config in candidates.items() if label not in barred
        } or candidates
        measured, shortlist = history.times_us(problem), self._options.shortlist
        ran = [label for label in candidates if math.isfinite(measured.get(label, math.inf))]
        winner = min(ran, key=measured.__getitem__, default=None)
        if winner and shortlist == 1:
            return Choice(candidates[winner], "store")

        def untimed(order: Sequence[str], source: Source) -> Choice:
            configs = [candidates[label] for label in order]
            return Choice(next(filter(call.loads, configs), configs[0]), source)

        catalog = self._catalog
        if self._updates.model is not None:
            order = [entry.instance for entry in self._rank(problem, candidates, card)]
            if shortlist == 1:
                return untimed(order, "capture" if capturing() else "model")
            if winner and measured.keys() >= set(order[:shortlist]):
                return Choice(candidates[winner], "store")
            if winner:  # it won another model's shortlist, and now meets this one's
                shortlist += winner not in order[:shortlist]
                order = list(dict.fromkeys([winner, *order]))
        configs = {catalog.index[label]: config for label, config in candidates.items()}
        blocks = np.array([call.blocks(config) for config in configs.values()])
        search = history.learner.search(problem, np.array(list(configs)), blocks)
        if self._trained is None:  # an untimed pick is one that has been right before, or else the first
            known = [catalog.labels[config] for config in search.ranking()]
            order = [*(label for label in known if label in history.proven), *candidates]
        if capturing():
            self._warn_once(
                "a new key was met during graph capture, so the graph holds a config that was neither timed nor "
                "checked on it. Call it once before capturing"
            )
            return untimed(order, "capture")
        trial = Trial(call, configs, card, timer, self._options)
        try:
            with trial:
                numbered = catalog.index.__getitem__
                proven = set(map(numbered, history.proven))
                self._explore(trial, search, list(map(numbered, order)), proven, shortlist)
            return self._conclude(problem, trial, configs, history, card)
        except NoMajority as tie:
            self._warn_once(
                "on %s no result has a majority of the configs (%s), so the first in the list is used and no timing "
                "is kept. Correct or prune the wrong configs, or give autotune scratch= or tolerance=",
                *(problem, tie),
            )
            return Choice(configs[tie.config], "fallback", tried=[catalog.labels[i] for i in trial.checked])
        except _memory_errors():
            self._warn_once("there is no room for copies of its outputs on %s, so nothing was timed", problem)
            return untimed(order, "fallback")
        finally:
            self._after_trial(problem, trial, history, len(configs), card)

    def _explore(
        self, trial: Trial, search: Search, order: list[int], proven: set[int], shortlist: int
    ) -> None:
        while True:
            times = trial.times_us
            if self._trained:
                wanted = shortlist - sum(map(math.isfinite, times.values()))
                batch = [config for config in order if config not in times][: max(wanted, 0)]
            else:
                batch = search.next(times)
            if batch:
                trial.add(batch)
            elif (
                self._trained
                or trial.checked - times.keys()
                or (other := search.contrast(times, proven)) is None
            ):
                return trial.finish()
            else:
                trial.check([other])

    def _rows(
        self, problem: Problem, trial: Trial, configs: Sequence[int], candidates: int
    ) -> list[Measurement]:
        rows = []
        for config in configs:
            row = partial(Measurement, problem.key, self._catalog.labels[config], candidates=candidates)
            if config in trial.failures:
                rows.append(row(trial.failures[config][0], reason=trial.failures[config][1]))
                continue
            own = trial.race.readings[str(config)]
            hopeless, flags = self._own_timer and not own.samples, "" if trial.verified else UNCHECKED
            rows.append(row(Status.OK, own.time_us, len(own.samples) or 1, own.spread, hopeless, flags=flags))
        return rows

    def _conclude(
        self, problem: Problem, trial: Trial, configs: Mapping[int, Config], history: History, card: Card
    ) -> Choice:
        times, labels = trial.times_us, self._catalog.labels
        best = min(times, key=times.__getitem__)
        if not math.isfinite(times[best]):  # the call is at fault rather than a config, so no row is kept
            error = trial.errors[0] if trial.errors else InputError(trial.failures[best][1])
            error.add_note(
                f"kernelrank.autotune: none of the {len(times)} configs of {self.name} could be timed"
            )
            raise error
        for config, (status, reason) in trial.failures.items():
            if status == Status.WRONG:
                self._warn_once("%s is not used on %s: %s", labels[config], problem, reason)
        if trial.unrepeatable:
            paths = ", ".join(sorted(trial.unrepeatable))
            self._warn_once("%s differs from call to call, so the configs are not compared in it", paths)
        launches = {labels[config]: trial.launches.get(config, []) for config in times}
        history.record(problem, self._rows(problem, trial, list(times), len(configs)), launches, card.address)
        timings = [(configs[config], time_us) for config, time_us in times.items()]
        return Choice(
            configs[best],
            "timed",
            timings,
            [labels[i] for i in trial.checked],
            compile_seconds=trial.compile_seconds,
        )
