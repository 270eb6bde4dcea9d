"""From one of our models to the files that hipDNN loads. They are checked before anything is written."""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from kernelrank.core.errors import InputError, KernelrankError, brief
from kernelrank.core.expr.expressions import KERNEL, MAX_NODES, Expr
from kernelrank.core.records.catalog import Instance
from kernelrank.core.records.problem import Problem, Scalar
from kernelrank.core.records.trees import Ensemble
from kernelrank.hipdnn.descriptors.catalog import fingerprint, labelled, source_kind
from kernelrank.hipdnn.descriptors.engine import DEFAULT_ARCH, Engine, load_engine
from kernelrank.hipdnn.descriptors.tree import RANKER_ROLE, Tree
from kernelrank.hipdnn.descriptors.uhd import json_nodes
from kernelrank.hipdnn.rankers.provenance import provenance
from kernelrank.hipdnn.rankers.runtime import Ranker
from kernelrank.hipdnn.rankers.scoring import LARGEST_RAW, reach
from kernelrank.hipdnn.rankers.shipped import ShippedModel, open_engine
from kernelrank.hipdnn.rankers.signature import Translator
from kernelrank.hipdnn.shipping import install
from kernelrank.hipdnn.shipping.check import Check, Decision, check
from kernelrank.hipdnn.shipping.install import Promotion
from kernelrank.hipdnn.timings.binding import Matcher
from kernelrank.models.model import Model

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Shipment:
    """`labels` gives the model's instance for each of the tree's kernels. `check` is of the tree to be."""

    model: Model
    engine: Engine
    promotion: Promotion
    ranker: Ranker
    labels: Mapping[str, str]
    check: Check

    @property
    def pruned(self) -> list[str]:
        """The model's instances that the tree no longer has."""
        return sorted(set(self.model.catalog.labels) - set(self.labels.values()))

    @property
    def changes(self) -> dict[Path, bytes]:
        return install.changes(self.engine.tree, self.promotion.files)

    @property
    def outdated(self) -> list[str]:
        """predict_engine models are tied to a selector revision, and that hashes the engine's rankers."""
        if self.promotion.id == self.promotion.replaces:
            return []
        return sorted({i for ids in self.engine.bindings("predict_engine").values() for i in ids})

    def write(self) -> None:
        install.write_all(self.changes)


def prepare(
    model: Model,
    root: Path,
    engine_name: str | None = None,
    arch: str | None = None,
    problems: Sequence[Problem] = (),
) -> Shipment:
    """Raises if hipDNN would drop the model, pass it over, or score differently from it."""
    if isinstance(model, ShippedModel):
        raise InputError("ship takes a model file, not a descriptor tree: name the file that train wrote")
    engine = open_engine(Tree(root), model.catalog, engine_name)
    arch = arch or _arch(model, engine)
    if not re.fullmatch(r"\w[\w-]*", arch) or not engine.selectable(arch):
        choices = ", ".join([*engine.arches, DEFAULT_ARCH])
        raise InputError(f"{engine.name} has no kernels for {brief(arch)}: use one of {choices}", "arch")
    labels = _same_kernels(model, engine, arch)
    signature, trees, scale = _translated(model, _absent_values(model, engine, arch, labels))
    planned = install.prepare(
        engine,
        arch,
        signature,
        trees,
        calibrated=model.calibrated and model.transform == "log" and scale == 1,
        trained_on_arches=sorted({device.arch for device in model.devices if device.arch}),
        provenance=provenance(model if scale == 1 else replace(model, shortlist_gap=None)),
    )
    after = check(load_engine(Tree(root, planned.files), engine.ued.id), problems)
    (ranker,) = [r for r in after.rankers if r.id == planned.id]
    decided = [decision for decision in after.decisions if decision.ranker is ranker]
    faults = [fault.text for fault in ranker.faults] + [f for decision in decided for f in decision.faults]
    if faults:
        raise KernelrankError(f"not shipped, because hipDNN would drop the model: {faults[0]}")
    if not decided:
        raise KernelrankError(
            f"not shipped, because {after.decisions[0].ranker} would still decide: "
            f"pass --arch {after.decisions[0].arch} to replace it"
        )
    for decision in decided:
        _require_same_scores(model, scale, labels, decision)
    for fault in after.faults:
        log.warning("apart from this model, %s", fault)
    if unmeasured := sorted(set(model.unmeasured) & set(labels.values())):
        log.warning(
            "kernels that were never timed are ranked by their knobs alone (%d, such as %s)",
            len(unmeasured),
            unmeasured[0],
        )
    return Shipment(model, engine, planned, ranker, labels, after)


def _arch(model: Model, engine: Engine) -> str:
    """`default` where the model covers every kernel, unless the UED already has a key that would beat it."""
    trained = {model.catalog.engine.get("arch"), *(device.arch for device in model.devices)} & set(
        engine.arches
    )
    own = list(trained or engine.arches)
    if len(own) == 1 and (len(engine.arches) > 1 or own[0] in engine.bindings(RANKER_ROLE)):
        return str(own[0])
    return DEFAULT_ARCH


def _same_kernels(model: Model, engine: Engine, arch: str) -> dict[str, str]:
    """hipDNN does not notice a changed catalog, and would rank kernels that the model has never seen."""
    matcher, found = Matcher(engine, arch), {}
    for instance in model.catalog.instances:
        if named := matcher.named(instance):
            found[named] = instance
    if not found and not model.catalog.engine:  # timings that knew kernels only by their knobs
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


def _translated(model: Model, absent: Mapping[str, Scalar]) -> tuple[list[Expr], Ensemble, float]:
    """The features that a tree reads, the trees over those, and the power of two that scaled the leaves."""
    trees, features = model.trees, list(model.features.values())
    split = trees.feature >= 0
    used = np.unique(trees.feature[split])
    device_names = {name for device in model.devices for name in device.variables}
    fewest, most = model.ranges.get("spatial_dims", (1, 3))
    # Right for any number of spatial axes, or where that is more than hipDNN takes, for the number in training.
    for spatial_dims in (None, int(most) if fewest == most else None):
        translate = Translator(model.catalog.op, spatial_dims, device_names, absent)
        signature = [translate(features[i]) for i in used] or ["$graph.node_count"]
        if sum(1 for _ in json_nodes(signature)) <= MAX_NODES:
            break
    halvings = 0 if model.calibrated else math.ceil(math.log2(max(reach(trees) / LARGEST_RAW, 1)))
    scale = 2.0**-halvings
    trees = replace(
        trees,
        feature=np.where(split, np.searchsorted(used, trees.feature), -1).astype(np.int32),
        value=np.where(split, trees.value, trees.value * scale),
        base=trees.base * scale,
    )
    return signature, trees, scale


def _require_same_scores(model: Model, scale: float, labels: Mapping[str, str], decision: Decision) -> None:
    if decision.model is None or decision.pairs is None:
        log.warning("no sample problem could be scored for %s: give some with --shapes", decision.arch)
        return
    problems, problem_index, kernel_index = decision.pairs
    ours = np.array([model.catalog.index[labels[label]] for label in decision.model.catalog.labels])
    expected = scale * model.raw_scores(problems, problem_index, ours[kernel_index])
    for row in np.flatnonzero(decision.model.raw_scores(*decision.pairs) != expected)[:1]:
        raise KernelrankError(
            f"not shipped, because hipDNN would score {decision.model.catalog.labels[kernel_index[row]]} on "
            f"{problems[problem_index[row]]} differently from the model: "
            "train on timings that were imported with --descriptors"
        )
