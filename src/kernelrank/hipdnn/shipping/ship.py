"""From one of our models to the files that hipDNN loads. They are checked before anything is written."""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kernelrank.core.errors import InputError, KernelrankError, brief
from kernelrank.core.expr.expressions import KERNEL, Expr
from kernelrank.core.expr.simplify import term_count
from kernelrank.core.records.catalog import Catalog, Instance
from kernelrank.core.records.problem import Problem, Scalar
from kernelrank.hipdnn.descriptors.catalog import fingerprint, labelled, source_kind
from kernelrank.hipdnn.descriptors.engine import DEFAULT_ARCH, Engine, load_engine
from kernelrank.hipdnn.descriptors.tree import RANKER_ROLE, Tree
from kernelrank.hipdnn.descriptors.uhd import TFLOPS
from kernelrank.hipdnn.graphs.graph import is_row_major
from kernelrank.hipdnn.graphs.plain import exchanged, exchanged_features
from kernelrank.hipdnn.rankers.metric import per_millisecond
from kernelrank.hipdnn.rankers.provenance import estimator_provenance, provenance, remembered
from kernelrank.hipdnn.rankers.runtime import (
    ESTIMATOR_ROLE,
    TIME,
    Ranker,
    is_generic,
    knobs_read,
    load_rankers,
)
from kernelrank.hipdnn.rankers.scoring import LARGEST_RAW, reach
from kernelrank.hipdnn.rankers.shipped import ShippedModel, open_engine
from kernelrank.hipdnn.rankers.signature import MOST_TERMS, Translator, bound_in_training, fixed_in_training
from kernelrank.hipdnn.shipping import install, loader, oracle
from kernelrank.hipdnn.shipping.check import Check, Decision, check, load_estimators
from kernelrank.hipdnn.shipping.install import Entry, Form, Promotion
from kernelrank.hipdnn.timings.binding import Matcher
from kernelrank.models.model import Model
from kernelrank.training.ranker.boosting import scaled

log = logging.getLogger(__name__)


class Estimator(NamedTuple):
    """A `predict_engine` model, the graphs that it learned from, and its median relative error on test graphs."""

    metric: str
    model: Model
    graphs: int
    error: float | None


class _DifferentScores(KernelrankError):
    pass


@dataclass(frozen=True)
class Shipment:
    """`labels` gives the model's instance for each of the tree's kernels. `check` is of the tree to be.

    `fixed` is what the signatures take for granted of a graph.
    """

    model: Model
    engine: Engine
    promotion: Promotion
    labels: Mapping[str, str]
    check: Check
    form: Form
    translate: Translator
    fixed: Mapping[str, Scalar]
    estimators: Sequence[Estimator] = ()

    @property
    def rankers(self) -> list[Ranker]:
        return [ranker for new in self.promotion.ids for ranker in self.check.rankers if ranker.id == new]

    @property
    def ranker(self) -> Ranker:
        return self.rankers[0]

    @property
    def pruned(self) -> list[str]:
        """The model's instances that the tree no longer has."""
        return sorted(set(self.model.catalog.labels) - set(self.labels.values()))

    @property
    def changes(self) -> dict[Path, bytes]:
        return install.changes(self.engine.tree, self.promotion.files)

    @property
    def changes_rankers(self) -> bool:
        return any(self.promotion.ids[ranker.id] != ranker.id for ranker in self.rankers)

    @property
    def outdated(self) -> list[str]:
        """predict_engine models are tied to a selector revision, and that hashes the engine's rankers."""
        if not self.changes_rankers:
            return []
        return sorted({found.id for found in self.check.estimators} - set(self.promotion.ids))

    def offered(self, catalog: Catalog) -> np.typing.NDArray[np.bool_]:
        """Which instances of `catalog` the tree has."""
        return np.isin(catalog.labels, [*self.labels, *self.labels.values()])

    @property
    def _estimator_arch(self) -> str:
        arch = self.ranker.arch
        return _arch(self.model, self.engine, ESTIMATOR_ROLE) if arch == DEFAULT_ARCH else arch

    def estimated_metrics(self, every: bool) -> list[str]:
        """Those of the shipped rankers, or unless `every`, those of them that have a predict_engine model now."""
        keys = (self._estimator_arch, DEFAULT_ARCH)
        listed = {found.metric for found in self.check.estimators if found.arch in keys}
        return [r.metric for r in self.rankers if r.metric and (every or r.metric in listed)]

    def with_estimators(self, estimators: Sequence[Estimator], selector_revision: str) -> "Shipment":
        engine, entries = self.check.engine, []
        record = estimator_provenance(self.model, engine.bindings(RANKER_ROLE))
        for metric, model, *_ in estimators:
            entry = _entry(model, self._estimator_arch, metric, self.translate)
            against = {"selector_revision": selector_revision}
            entries.append(replace(entry, role=ESTIMATOR_ROLE, provenance=record, also_against=against))
        added = install.prepare(engine, entries, self.form)
        earlier = {path: data for path, data in self.promotion.files.items() if path not in added.files}
        promotion = Promotion({**self.promotion.ids, **added.ids}, {**earlier, **added.files})
        engine = _loaded(self.engine, promotion)
        after = replace(self.check, engine=engine, estimators=load_estimators(engine, self.check.semantics))
        _require_no_fault(
            [f.text for found in after.estimators if found.id in added.ids for f in found.faults]
        )
        return replace(self, promotion=promotion, check=after, estimators=estimators)

    def write(self) -> None:
        install.write_all(self.changes)


def prepare(
    model: Model,
    root: Path,
    engine_name: str | None = None,
    arch: str | None = None,
    problems: Sequence[Problem] = (),
    *,
    slot: str | None = None,
    metrics: Sequence[str] = (),
    compact: bool = False,
    semantics_revision: int | None = None,
    bench: str | None = None,
) -> Shipment:
    """Raises if hipDNN would drop the model, pass it over, or score differently from it.

    Without `metrics` the ranker is for tflops, and also for time where an earlier model of ours ranks by that.
    """
    if isinstance(model, ShippedModel):
        raise InputError("ship takes a model file, not a descriptor tree: name the file that train wrote")
    engine = open_engine(Tree(root), model.catalog, engine_name, slot)
    if engine.slot and metrics:
        raise InputError(f"the ranker of {engine} may name no metric: leave --metric out")
    _require_no_fault(loader.engine_faults(engine))
    arch = arch or _arch(model, engine)
    if not re.fullmatch(r"\w[\w-]*", arch) or is_generic(arch) or not engine.selectable(arch):
        cause = (
            "hipDNN matches no generic target such as"
            if is_generic(arch)
            else f"{engine.name} has no kernels for"
        )
        choices = ", ".join([*(a for a in engine.arches if not is_generic(a)), DEFAULT_ARCH])
        raise InputError(f"{cause} {brief(arch)}: use one of {choices}", "arch")
    labels, semantics = _same_kernels(model, engine, arch), oracle.semantics(semantics_revision, bench)
    _require_both_gradient_types(model, engine, arch, labels)
    form = Form(semantics.revision, compact, sorted({device.arch for device in model.devices if device.arch}))
    models = {metric: _for_metric(model, metric) for metric in metrics or _default_metrics(engine, arch)}

    def attempt(fixed: Mapping[str, Scalar]) -> Shipment:
        translate = _translator(model, engine, arch, labels, fixed)
        entries = [_entry(own, arch, metric, translate) for metric, own in models.items()]
        planned = install.prepare(engine, entries, form)
        after = check(_loaded(engine, planned), problems, semantics)
        shipment = Shipment(model, engine, planned, labels, after, form, translate, fixed)
        for ranker, own in zip(shipment.rankers, models.values(), strict=True):
            _require_deciding(own, labels, ranker, after)
        return shipment

    fixed = _worth_fixing(model, _translator(model, engine, arch, labels, {}))
    try:
        shipment = attempt(fixed)
    except _DifferentScores:
        if not fixed:
            raise
        shipment = attempt({})
        log.warning(
            "the engine's graphs vary more than the training graphs did, so the features take more terms"
        )
    _warn(shipment)
    return shipment


def _warn(shipment: Shipment) -> None:
    after = shipment.check
    for fault in replace(after, estimators=()).faults:
        log.warning("apart from this model, %s", fault)
    if not after.semantics.source:
        log.warning("the model is stamped with %s", after.semantics)
    ranker = shipment.ranker
    if ranker.uhd and not knobs_read(ranker.uhd.signature) and len(shipment.labels) > 1:
        log.warning(
            "the model reads no knob, so hipDNN will take the kernels in declared order, also in place of a native "
            "scorer: list the fields that tell them apart among the knobs in %s, then collect and train again",
            shipment.engine.ued.path,
        )
    if unmeasured := sorted(set(shipment.model.unmeasured) & set(shipment.labels.values())):
        log.warning(
            "kernels that were never timed are ranked by their knobs alone (%d, such as %s)",
            len(unmeasured),
            unmeasured[0],
        )


def _loaded(engine: Engine, promotion: Promotion) -> Engine:
    return load_engine(Tree(engine.tree.root, promotion.files), engine.ued.id, engine.slot)


def _arch(model: Model, engine: Engine, role: str = RANKER_ROLE) -> str:
    """`default` where the model covers every kernel, unless the UED already has a key that would beat it."""
    devices = {arch for arch in engine.arches if not is_generic(arch)}
    trained = {model.catalog.engine.get("arch"), *(device.arch for device in model.devices)} & devices
    own = list(trained or engine.arches)
    if len(own) == 1 and own[0] in devices and (len(engine.arches) > 1 or own[0] in engine.bindings(role)):
        return str(own[0])
    return DEFAULT_ARCH


def _default_metrics(engine: Engine, arch: str) -> list[str]:
    if engine.slot:
        return [""]
    ours = (r for r in load_rankers(engine) if r.arch == arch and r.uhd and remembered(r.uhd))
    return [TFLOPS, *[TIME] * any(ranker.metric == TIME for ranker in ours)]


def _same_kernels(model: Model, engine: Engine, arch: str) -> dict[str, str]:
    """hipDNN does not notice a changed catalog, and would rank kernels that the model has never seen."""
    matcher, found = Matcher(engine, arch), {}
    for instance in model.catalog.instances:
        if named := matcher.named(instance):
            found[named] = instance
    if not found and "kernels" not in model.catalog.engine:  # timings that knew kernels only by their knobs
        found = {label: i for i in model.catalog.instances for label in matcher.alike(i)}
    if not found:
        raise KernelrankError(
            f"not shipped, because the model knows no kernel of {engine.name}: "
            "train on timings that were collected for it, or imported with --descriptors"
        )
    again = "Time the present catalog, and train again"
    if added := [label for label in matcher.kernels if label not in found]:
        raise KernelrankError(
            f"not shipped, because {engine.name} has kernels that were added since the model was trained "
            f"({len(added)}, such as {added[0]}). {again}"
        )
    for label, instance in found.items():
        if change := _alteration(model, instance, matcher, label):
            raise KernelrankError(
                f"not shipped, because kernel {label} was altered since training: {change}. {again}"
            )
    return {label: instance.label for label, instance in found.items()}


def _require_both_gradient_types(model: Model, engine: Engine, arch: str, labels: Mapping[str, str]) -> None:
    """A ranker replaces the engine's scorer on every graph, though the type of dW divides its kernels in two."""
    kernels, direct = (
        labelled(engine.selectable(arch)),
        {kernel.id for kernel in engine.fp32_dw_kernels(arch)},
    )
    timed = {kernels[label].id in direct for label, ours in labels.items() if ours not in model.unmeasured}
    if direct and (untimed := {kernel.id in direct for kernel in kernels.values()} - timed):
        kind = "an fp32 dW, which the direct kernels serve" if True in untimed else "a 16-bit dW"
        raise KernelrankError(
            f"not shipped, because the model would also decide on graphs with {kind}, and none was timed. "
            "Collect such graphs too, as `collect` does for the shapes from `corpus --engine`, and train again"
        )


def _alteration(model: Model, instance: Instance, matcher: Matcher, label: str) -> str:
    engine, kernel = matcher.engine, matcher.kernels[label]
    then = model.catalog.engine.get("kernels", {}).get(instance.label, {})
    known = {**then.get("metadata", {}), **instance.knobs}
    if difference := matcher.difference(replace(instance, knobs=known), label):
        return f"it has {difference} in the model"
    if not then:
        return ""
    stated = {name.partition("[")[0] for name in known}
    for name, value in kernel.metadata.items():
        if name not in stated and value not in ([], engine.defaults.get(name)):
            return f"it has the new field {name} at {brief(value)}, which is not a default"
    # Models are trained on a packaged tree and shipped into its source, where only metadata can be compared.
    if then["source"] == source_kind(kernel) and then["fingerprint"] != fingerprint(engine, kernel):
        return "its kernel_source or its metadata differs"
    return ""


def _absent_values(model: Model, engine: Engine, arch: str, labels: Mapping[str, str]) -> dict[str, Scalar]:
    """A table may leave a knob blank, but every kernel has each field. The value that means blank, if one does."""
    blank: dict[str, set[Scalar]] = {}
    stated: dict[str, set[Scalar]] = {}
    for label, kernel in labelled(engine.selectable(arch)).items():
        for name, value in engine.knob_values(kernel).items():
            seen = stated if name in model.catalog[labels[label]].knobs else blank
            seen.setdefault(name, set()).add(value)
    return {
        KERNEL + name: values.pop()
        for name, values in blank.items()
        if len(values) == 1 and not values & stated.get(name, set())
    }


def _translator(
    model: Model, engine: Engine, arch: str, labels: Mapping[str, str], fixed: Mapping[str, Scalar]
) -> Translator:
    device_names = {name for device in model.devices for name in device.variables}
    kernels = [{KERNEL + n: v for n, v in engine.knob_values(k).items()} for k in engine.selectable(arch)]
    absent, bound = (
        _absent_values(model, engine, arch, labels),
        bound_in_training(model.ranges, model.choices),
    )
    return Translator(model.catalog.op, fixed, device_names, kernels, absent, bound)


def _worth_fixing(model: Model, translate: Translator) -> dict[str, Scalar]:
    """Nothing, for a small signature that was not trained to a limit: it can be right for every graph."""
    if "limits" not in model.training:
        general = translate(model.features.values())
        if sum(map(term_count, general)) <= MOST_TERMS:
            return {}
    return fixed_in_training(model.ranges, model.choices)


def _for_metric(model: Model, metric: str) -> Model:
    """The same order, by a raw score that is ln(TFLOPS) or -ln(ms) if calibrated, and whose exponential is finite."""
    calibrated = model.calibrated and model.transform == "log"
    if calibrated:
        return per_millisecond(model) if metric == TIME else replace(model, calibrated=bool(metric))
    if (halvings := math.ceil(math.log2(max(reach(model.trees) / LARGEST_RAW, 1)))) == 0:
        return replace(model, calibrated=False)
    return replace(model, trees=scaled(model.trees, 2.0**-halvings), calibrated=False, shortlist_gap=None)


def _entry(model: Model, arch: str, metric: str, translate: Translator) -> Entry:
    """A ranker, of the features that a tree reads."""
    named = exchanged_features(model.features) if is_row_major(model.catalog) else model.features
    trees, features = model.trees, list(named.values())
    split = trees.feature >= 0
    used = np.unique(trees.feature[split])
    signature: list[Expr] = translate(features[i] for i in used) or ["$graph.node_count"]
    trees = replace(trees, feature=np.where(split, np.searchsorted(used, trees.feature), -1).astype(np.int32))
    trees = scaled(trees, -1) if metric == TIME else trees
    return Entry(RANKER_ROLE, arch, metric, signature, trees, model.calibrated, provenance(model))


def _require_no_fault(faults: Sequence[str]) -> None:
    if faults:
        raise KernelrankError(f"not shipped, because hipDNN would drop the model: {faults[0]}")


def _require_deciding(model: Model, labels: Mapping[str, str], ranker: Ranker, after: Check) -> None:
    asked = [decision for decision in after.decisions if decision.metric == ranker.metric]
    decided = [decision for decision in asked if decision.ranker is ranker]
    _require_no_fault([fault.text for fault in ranker.faults] + [f for d in decided for f in d.faults])
    if not decided:
        raise KernelrankError(
            f"not shipped, because {asked[0].ranker} would still decide: pass --arch {asked[0].arch} to replace it"
        )
    for decision in decided:
        _require_same_scores(model, labels, decision)


def _require_same_scores(model: Model, labels: Mapping[str, str], decision: Decision) -> None:
    if decision.model is None or decision.pairs is None:
        log.warning("no sample problem could be scored for %s: give some with --shapes", decision.arch)
        return
    problems, problem_index, kernel_index = decision.pairs
    ours = np.array([model.catalog.index[labels[label]] for label in decision.model.catalog.labels])
    asked = list(map(exchanged, problems)) if is_row_major(model.catalog) else problems
    expected = model.raw_scores(asked, problem_index, ours[kernel_index])
    for row in np.flatnonzero(decision.model.raw_scores(*decision.pairs) != expected)[:1]:
        raise _DifferentScores(
            f"not shipped, because hipDNN would score {decision.model.catalog.labels[kernel_index[row]]} on "
            f"{problems[problem_index[row]]} differently from the model: "
            "train on timings that were imported with --descriptors"
        )
