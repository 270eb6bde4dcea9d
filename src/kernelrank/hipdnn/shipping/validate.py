"""Before a model is installed: held-out graphs through hipdnn_bench, with the model and with what it replaces.

Both run on copies of the tree, and each process has an empty cache.
"""

import logging
import math
import re
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import chain, compress, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from kernelrank.core.errors import KernelrankError, counted
from kernelrank.core.expr.expressions import evaluate
from kernelrank.core.progress import Progress
from kernelrank.core.records.problem import Problem
from kernelrank.core.store.graphs import GraphFiles
from kernelrank.hipdnn.bench import trees
from kernelrank.hipdnn.bench.discovery import find_executable
from kernelrank.hipdnn.bench.process import DECLINED, Bench, BenchFailed
from kernelrank.hipdnn.graphs.graph import as_timed, is_row_major
from kernelrank.hipdnn.graphs.plain import exchanged
from kernelrank.hipdnn.graphs.schema import OPERATIONS
from kernelrank.hipdnn.rankers.runtime import Ranker
from kernelrank.hipdnn.shipping import validate_trees
from kernelrank.hipdnn.shipping.ship import Shipment
from kernelrank.hipdnn.shipping.validate_trees import Build, CannotValidate, Run
from kernelrank.ops import lookup
from kernelrank.training.data.dataset import Dataset

MOST_GRAPHS = 200
SLACK = 0.005  # upstream's allowance on the mean ratio of times

_ESTIMATES_CHECKED = 10
_FAILURES_BEFORE_GIVING_UP = 20
_TOO_OLD = re.compile(r"(?i)(unknown|unrecognized) (argument|option)")
_NO_DEVICE = re.compile(
    r"Failed to create a hipDNN handle|no ROCm-capable device|while loading shared libraries"
)
_INCUMBENTS = {"model": "the model shipped before", "native": "the native scorer"}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    """Without a `bench` by name, the one on PATH is used if there is one, and the model ships unvalidated if not."""

    bench: str | None = None
    plugin_dirs: Sequence[Path] = ()
    enabled: bool = True


@dataclass(frozen=True)
class Comparison:
    """`time_ratio` is the mean over the `graphs` of the time with this ranker over that with the `incumbent`."""

    uhd: str
    metric: str | None
    graphs: int
    decided: int
    incumbent: str
    time_ratio: float
    allowed: float


@dataclass(frozen=True)
class Validation:
    """`reason` says why there was none."""

    rankers: Sequence[Comparison] = ()
    held_out: bool = False
    reason: str = ""
    notes: Sequence[str] = ()

    def to_json(self) -> dict[str, Any]:
        return {"validated": bool(self.rankers), **asdict(self)}

    def __str__(self) -> str:
        if not self.rankers:
            return (
                f"Not validated, because {self.reason}. It was not shown that a hipDNN build loads this model, "
                "that the model decides there, or that its picks are as fast as those of today."
            )
        lines = [
            f"Validated through hipdnn_bench{f' for {c.metric}' if c.metric else ''} on "
            f"{counted(c.graphs, 'held-out graph' if self.held_out else 'graph')}: the model decided on all "
            f"{c.decided} that offer a choice, and its picks took {c.time_ratio:.3f} times as long as those of "
            f"{c.incumbent} (at most {c.allowed:.3f} is allowed)."
            for c in self.rankers
        ]
        return "\n".join([*lines, *self.notes])


class _Pair(NamedTuple):
    problem: Problem
    before: Run
    after: Run


class Validator:
    """`given` are the user's own problems. Without any, those of `data` that the model has not seen are used."""

    def __init__(
        self,
        options: Options,
        shipment: Shipment,
        files: GraphFiles,
        data: Dataset | None,
        given: Sequence[Problem],
    ) -> None:
        self._options, self._shipment, self._files, self._data, self._given = (
            options,
            shipment,
            files,
            data,
            given,
        )

    @cached_property
    def _build(self) -> Build:
        options, engine = self._options, self._shipment.engine
        if not options.bench and not shutil.which("hipdnn_bench"):
            raise CannotValidate("hipdnn_bench is not on PATH and --bench names none")
        executable = find_executable(options.bench or "hipdnn_bench")
        plugins = [folder.absolute() for folder in options.plugin_dirs]
        root, on_trial = trees.runnable_tree(engine, trees.loaded_tree(executable, plugins))
        return Build(
            Bench(executable, engine.name, plugins, slot=engine.slot, on_trial=on_trial), root, engine
        )

    @cached_property
    def _graphs(self) -> tuple[list[Problem], bool]:
        """The graphs to run, and whether the model has seen none of them."""
        model, data = self._shipment.model, self._data
        if self._given or data is None:
            samples = [p for d in self._shipment.check.decisions if d.pairs for p in d.pairs.problems]
            problems = as_timed(self._given, model.catalog, data.problems if data else ()) or samples
            unseen = [problem for problem in problems if not model.has_seen(problem)]
        else:
            problems = list(compress(data.problems, data.testable)) or list(data.problems)
            unseen = list(compress(data.problems, data.testable & ~data.seen_by(model)))
        chosen = [self._files.attached(problem) for problem in _spread(unseen or problems, self._shipment)]
        if data is not None and not self._given and is_row_major(data.catalog):
            chosen = list(map(exchanged, chosen))
        chosen = [problem for problem in chosen if problem.graph or problem.op in OPERATIONS]
        return chosen[:MOST_GRAPHS], bool(unseen) and model.trained_on is not None

    def selector_revision(self) -> str | None:
        """That of the engine with the new rankers, or None if no bench can say."""
        try:
            bench = self._build.with_files(self._shipment.promotion.files)
        except CannotValidate:
            return None
        return validate_trees.selector_revision(bench, self._graphs[0])

    def validate(self, shipment: Shipment) -> Validation:
        """Raises if the model fails, or if a bench was named and cannot judge it."""
        try:
            return self._validate(shipment)
        except CannotValidate as error:
            if self._options.bench and self._options.enabled:
                raise KernelrankError(f"not shipped, because it cannot be validated: {error}") from None
            log.warning("the model was not validated in a hipDNN build, because %s", error)
            return Validation(reason=str(error))

    def _validate(self, shipment: Shipment) -> Validation:
        if not self._options.enabled:
            raise CannotValidate("--no-validate was given")
        build, (graphs, held_out) = self._build, self._graphs
        if not graphs:
            raise CannotValidate(
                "no graph file is at hand: name some with --shapes, or the store with --store"
            )
        before, after = build.with_files({}), build.with_files(shipment.promotion.files)
        comparisons, notes = [], []
        for ranker in shipment.rankers:
            pairs = _run_both(before, after, graphs, ranker.metric or "")
            ran = [pair for pair in pairs if not pair.before.error]
            comparisons.append(_judge(ranker, ran, after))
            if failed := [pair for pair in pairs if pair.before.error]:
                notes.append(
                    f"Left out, since the engine fails without the model too: {len(failed)} ({failed[0].before.error})."
                )
        for estimator in shipment.check.estimators:
            if estimator.id in shipment.promotion.ids:
                _require_estimates(after, estimator, [pair.problem for pair in ran[:_ESTIMATES_CHECKED]])
                notes.append(f"The predict_engine model for {estimator.metric} gave estimates.")
        if not held_out:
            notes.append(
                "The model may have trained on these graphs, which flatters it: name others with --shapes."
            )
        return Validation(comparisons, held_out, notes=notes)


def _spread(problems: Sequence[Problem], shipment: Shipment) -> list[Problem]:
    """One from each regime and type in turn, so that the first few hundred cover them all."""
    catalog = shipment.model.catalog
    operation = lookup.describe(catalog.op, catalog.operation)
    tests = list(map(operation.expression, operation.regimes.values()))
    groups: dict[object, list[Problem]] = {}
    for problem in sorted(set(problems), key=lambda p: p.id):
        kind = [
            problem.fields.get("dtype"),
            problem.fields.get("graph.tensors[0].data_type"),
            len(problem.fields),
        ]
        groups.setdefault((*kind, *(evaluate(test, problem.variables) for test in tests)), []).append(problem)
    return [problem for problem in chain(*zip_longest(*groups.values())) if problem]


def _run_both(before: Bench, after: Bench, graphs: Sequence[Problem], metric: str) -> list[_Pair]:
    pairs: list[_Pair] = []
    with Progress("validating", len(graphs), "graphs") as progress:
        for turn, problem in enumerate(graphs):
            step = -1 if turn % 2 else 1  # each goes first in turn, since a card's clock drifts
            runs = [validate_trees.run(bench, problem, metric) for bench in (before, after)[::step]]
            pairs.append(_Pair(problem, *runs[::step]))
            progress.advance()
            if len(pairs) == min(len(graphs), _FAILURES_BEFORE_GIVING_UP) and all(
                p.before.error for p in pairs
            ):
                raise _nothing_ran(before, pairs)
    return pairs


def _nothing_ran(bench: Bench, pairs: Sequence[_Pair]) -> KernelrankError:
    """A bench that fails for no known reason stops the shipment. One that cannot work here is as good as none."""
    cause = pairs[0].before.error
    if _TOO_OLD.search(cause):
        return CannotValidate(f"this hipdnn_bench is too old to run an engine's own choice ({cause})")
    if _NO_DEVICE.search(cause):
        return CannotValidate(f"hipdnn_bench does not start on this machine ({cause})")
    if bench.on_trial:
        return CannotValidate(
            f"this is a source tree, and no packaged one was found: set {trees.TREE_VARIABLE}"
        )
    if all(DECLINED.search(pair.before.error) for pair in pairs):
        return CannotValidate(f"the engine serves none of the graphs on this machine ({cause})")
    return _failed(f"the engine ran none of {counted(len(pairs), 'graph')} even without it ({cause})")


def _failed(cause: str) -> KernelrankError:
    return KernelrankError(
        f"not shipped, because validation failed: {cause}. The tree is unchanged; --no-validate ships all the same"
    )


def _judge(ranker: Ranker, pairs: Sequence[_Pair], bench: Bench) -> Comparison:
    decided = 0
    for problem, before, after in pairs:
        if after.error:
            raise _failed(f"{problem} runs today and fails with this model ({after.error})")
        if before.from_record or after.from_record:
            raise _failed(
                f"a benchmark winner that comes with the build decided {problem}, in place of any ranker"
            )
        if after.decided_by(ranker.id):
            decided += 1
        elif _offers_a_choice(bench, problem):
            said = [line for line in after.complaints if line not in before.complaints] or after.complaints
            raise _failed(
                f"hipDNN did not use the model on {problem}: {said[0] if said else 'it logged no cause'}"
            )
    if not decided:
        raise _failed("none of the graphs offers a choice of kernels, so the model never decided")
    # Where both pick the same kernels, any difference is noise.
    differing = [p for p in pairs if not p.after.winners or p.after.winners != p.before.winners]
    ratios = [pair.after.time_ms / pair.before.time_ms for pair in differing]
    noise = math.hypot(
        *(r * math.hypot(p.before.noise, p.after.noise) for r, p in zip(ratios, differing, strict=True))
    )
    ratio, allowed = 1 + (sum(ratios) - len(ratios)) / len(pairs), 1 + SLACK + 2 * noise / len(pairs)
    incumbent = _incumbent(pairs, ranker)
    if ratio > allowed:
        worst = differing[ratios.index(max(ratios))].problem
        raise _failed(
            f"on {counted(len(pairs), 'graph')} its picks took {ratio:.3f} times as long as those of {incumbent}, "
            f"and at most {allowed:.3f} is allowed. The worst, at {max(ratios):.2f}, is {worst}"
        )
    return Comparison(ranker.id, ranker.metric or None, len(pairs), decided, incumbent, ratio, allowed)


def _offers_a_choice(bench: Bench, problem: Problem) -> bool:
    """Some builds ask no ranker about a lone kernel. A listing fails where two kernels share their knobs."""
    listing = bench.enumerate(problem)
    return listing.failed or len(listing.candidates) > 1


def _incumbent(pairs: Sequence[_Pair], ranker: Ranker) -> str:
    """The rankings of other slots are logged too, but those are the same with the model as without it."""
    kinds = Counter[str]()
    for _, before, after in pairs:
        kinds.update(trace["decided_by"] for trace in before.traces)
        kinds.subtract(
            trace["decided_by"] for trace in after.traces if trace.get("uhd", "").lower() != ranker.id
        )
    kind = next((kind for kind, uses in kinds.most_common() if uses > 0), "")
    return _INCUMBENTS.get(
        kind, "declared order" if kind == "declared_order" else "the engine as it is today"
    )


def _require_estimates(bench: Bench, estimator: Ranker, problems: Sequence[Problem]) -> None:
    for problem in problems:
        try:
            reply = validate_trees.ask(bench, problem, "--predict-engine", estimator.metric or "")[0]
        except BenchFailed as error:
            reply = {"reason": str(error)}
        if reply.get("status") != "available":
            raise _failed(f"the predict_engine model gives no estimate for {problem} ({reply.get('reason')})")
