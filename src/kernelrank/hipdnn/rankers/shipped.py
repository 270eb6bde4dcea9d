"""The ranker that a hipDNN descriptor tree ships today, as one of our models."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from kernelrank.core.errors import InputError
from kernelrank.core.expr.expressions import DEVICE, KERNEL, references
from kernelrank.core.expr.program import Floats, Indices
from kernelrank.core.records.catalog import Catalog
from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.records.problem import Problem, Scalar
from kernelrank.hipdnn.descriptors.catalog import engine_catalog
from kernelrank.hipdnn.descriptors.dvc import require_pulled
from kernelrank.hipdnn.descriptors.engine import DEFAULT_ARCH, Engine, flatten, load_engine
from kernelrank.hipdnn.descriptors.tree import RANKER_ROLE, Tree
from kernelrank.hipdnn.descriptors.uhd import TFLOPS, Uhd
from kernelrank.hipdnn.graphs.graph import (
    as_ranked,
    graph_to_problem,
    is_graph,
    is_row_major,
    problem_variables,
)
from kernelrank.hipdnn.graphs.plain import exchanged
from kernelrank.hipdnn.graphs.schema import NODE, NODE_TYPES, OPERATIONS
from kernelrank.hipdnn.rankers.gbdt import NO_TREES
from kernelrank.hipdnn.rankers.provenance import remembered
from kernelrank.hipdnn.rankers.runtime import (
    DAMAGE,
    PRIORITY,
    Cause,
    Ranker,
    candidates,
    load_ranker,
    load_rankers,
)
from kernelrank.hipdnn.rankers.scoring import Scorer
from kernelrank.hipdnn.timings.binding import Matcher
from kernelrank.models.model import Model
from kernelrank.models.ranking import Ranking
from kernelrank.ops.parse import parse_problem

# Nominal values. They stand in for what a device's record leaves out, since hipDNN binds every one.
_TYPICAL = {
    "gfx950": DeviceInfo("MI355X", "gfx950", 256, "", 64, 160 << 10, 288 << 30, 8192, 2_000_000),
    "gfx942": DeviceInfo("MI300X", "gfx942", 304, "", 64, 64 << 10, 192 << 30, 8192, 2_600_000),
}
_NO_SCORE = -1000.0  # its exponential is 0, which is what hipDNN reports

log = logging.getLogger(__name__)


def _as_graph(problem: Problem) -> Problem:
    """The problem with hipDNN's variables among its own."""
    return replace(problem, derive=lambda _: {**problem.variables, **problem_variables(problem)})


@dataclass(frozen=True, eq=False)
class ShippedModel(Model):
    """Scores as hipDNN does: a score may depend on the other candidates. With no `hipdnn` all are equal.

    `kernel_values` gives, by label, the `kernel.` values that an instance's own knobs may lack.
    """

    lowers = False

    hipdnn: Scorer | None = None
    kernel_values: Mapping[str, Mapping[str, Scalar]] = field(default_factory=dict)
    _null_features: set[str] = field(default_factory=set, repr=False)

    @cached_property
    def _plain(self) -> Model | None:
        """The same ranker as an ordinary model, which the native scorer takes, where there is one."""
        if self.hipdnn is None or not self.hipdnn.is_plain or is_row_major(self.catalog):
            return None
        read = {name for name in references(self.hipdnn.features) if name.startswith(KERNEL)}
        if not all(read <= instance.variables.keys() for instance in self.catalog.instances):
            return None
        settings = {f.name: getattr(self, f.name) for f in fields(Model)}
        settings["features"] = dict(zip(self.features, self.hipdnn.features, strict=True))
        return Model(**settings)

    @cached_property
    def knobs(self) -> list[dict[str, Scalar]]:
        """Every `kernel.` value of each instance."""
        return [
            {KERNEL + PRIORITY: i.priority, **self.kernel_values.get(i.label, {}), **i.variables}
            for i in self.catalog.instances
        ]

    @property
    def scorer(self) -> str:
        return self._plain.scorer if self._plain else super().scorer

    def sort(
        self,
        problem: Mapping[str, Any] | Problem,
        candidates: Iterable[str] | None = None,
        limit: int | None = None,
        **constraints: Any,
    ) -> Ranking:
        if self._plain is None:
            return super().sort(problem, candidates, limit, **constraints)
        asked = graph_to_problem(problem) if is_graph(problem) else parse_problem(problem)
        parsed = self._as_trained(as_ranked(asked, self.catalog))
        return self._plain.sort(_as_graph(parsed), candidates, limit, **constraints)

    def feature_rows(
        self,
        problems: Sequence[Problem],
        problem_index: Indices,
        instance_index: Indices,
        device: DeviceInfo | None = None,
    ) -> Floats:
        if self.hipdnn is None:
            return np.zeros((len(problem_index), 0))
        problems = list(map(exchanged, problems)) if is_row_major(self.catalog) else problems
        return self.hipdnn.rows(problems, self.knobs, problem_index, instance_index, self._completed(device))

    def _completed(self, device: DeviceInfo | None) -> DeviceInfo:
        stated = {name: value for name, value in asdict(device or self.devices[0]).items() if value}
        return replace(self.devices[0], **stated)

    def raw_scores(
        self,
        problems: Sequence[Problem],
        problem_index: Indices,
        instance_index: Indices,
        device: DeviceInfo | None = None,
    ) -> Floats:
        if self.hipdnn is None:
            return np.zeros(len(problem_index))
        rows = self.feature_rows(problems, problem_index, instance_index, device)
        # Only these rows show a null feature. The native scorer works the features out again for itself,
        # and is still several times faster than walking the trees over these rows with NumPy.
        if self._plain is not None and not np.isnan(rows).any():
            graphs = list(map(_as_graph, problems))
            return self._plain.raw_scores(graphs, problem_index, instance_index, self._completed(device))
        scores = self.hipdnn.scores(rows, problem_index, self.catalog.tie_rank[instance_index])
        if scores.fell_back.any():
            self._warn_of_null(rows, problems, problem_index, instance_index)
        usable, sign = ~np.isnan(scores.result), self.hipdnn.sign
        if self.transform == "identity":
            merit = sign * scores.result
        else:
            merit = sign * (scores.raw if self.hipdnn.uhd.transform == "log" else np.log(scores.result))
        # The others follow in hipDNN's order: those that left early, by stage and sum, then the unusable.
        pairs = np.stack([-scores.tier, -sign * scores.raw], axis=1)[~usable]
        behind = np.unique(pairs, axis=0, return_inverse=True)[1].ravel()
        floor = min(_NO_SCORE, 2 * merit[usable].min(initial=0))
        merit[~usable] = floor * (1 + behind / max(len(behind), 1))
        return merit

    def _warn_of_null(
        self, rows: Floats, problems: Sequence[Problem], problem_index: Indices, instance_index: Indices
    ) -> None:
        row, column = np.argwhere(np.isnan(rows))[0]
        if (name := list(self.features)[column]) not in self._null_features:
            self._null_features.add(name)
            log.warning(
                "the shipped model's feature %s has no value for %s on %s: "
                "hipDNN uses declared order on such problems, and so do we",
                *(name, self.catalog.labels[instance_index[row]], problems[problem_index[row]]),
            )


def load_shipped(
    root: str | PathLike[str], catalog: Catalog | None = None, engine_name: str | None = None
) -> ShippedModel:
    """The model that hipDNN would rank with, over the tree's own kernels or over those of `catalog`.

    With a `catalog` this is for comparison: where hipDNN would use no model, the result is declared order.
    A changed UED id is overlooked, since that is how a changed catalog is announced.
    """
    engine = open_engine(Tree(Path(root)), catalog, engine_name)
    rankers = load_rankers(engine, None)
    arch = _arch(engine, rankers, catalog)
    if missing := [r for r in rankers if r.metric is None and r.arch in (arch, DEFAULT_ARCH)]:
        raise InputError(missing[0].faults[0].text)
    tried = candidates(rankers, arch)
    if not any(ranker.uhd is None or ranker.uhd.signature for ranker in tried):
        tried += _unlisted(engine, arch)
    why = f"{engine.ued.path} lists no model for {arch}"
    for ranker in tried:
        if damage := [fault.text for fault in ranker.faults if fault.cause in DAMAGE]:
            raise InputError(damage[0])
        if faults := [fault.text for fault in ranker.faults if fault.cause != Cause.ENGINE_ID]:
            why = f"hipDNN disables {ranker}: {faults[0]}"
        elif ranker.model is not None:
            if ranker.faults:
                log.warning(
                    "hipDNN no longer loads %s, as the UED's id has changed; it is scored all the same",
                    ranker,
                )
            return as_model(engine, ranker, arch, catalog)
        elif ranker.uhd and ranker.uhd.adapter not in ("native", "static_order"):
            raise InputError(f"hipDNN uses {ranker}, and kernelrank scores only tree_data models")
    if catalog is None:
        raise InputError(why)
    native = any(r.uhd and r.uhd.adapter == "native" and not r.faults for r in tried)
    log.warning(
        "%s. The comparison is therefore with the kernels' declared order, by priority and then id%s",
        why,
        ". hipDNN would use the engine's compiled ranker, which kernelrank cannot score" * native,
    )
    return ShippedModel(
        catalog, {}, NO_TREES, (), (DeviceInfo("any"),), id="declared-order", trained_on=frozenset()
    )


def open_engine(
    tree: Tree, catalog: Catalog | None, name: str | None = None, slot: str | None = None
) -> Engine:
    """The engine of that name, else the tree's only one, else the catalog's. Its models must be pulled."""
    if name is None and catalog is not None and len({ued.id for ued in tree.all("ued")}) > 1:
        name = catalog.engine.get("name")
    engine = load_engine(tree, name, slot or (catalog.engine.get("slot") if catalog else None))
    require_pulled(engine.ued.path.parent)
    return engine


def as_model(engine: Engine, ranker: Ranker, arch: str, catalog: Catalog | None = None) -> ShippedModel:
    assert ranker.uhd is not None and ranker.model is not None
    uhd, scorer = ranker.uhd, Scorer(ranker.uhd, ranker.model)
    known = remembered(uhd, catalog is not None and is_row_major(catalog))
    # What a model reads cannot tell, for example, a convolution from one fused with a bias.
    passed_through = catalog.op if catalog and catalog.op not in OPERATIONS else None
    op = (
        known.pop("op", None)
        or passed_through
        or _operation(engine, uhd)
        or (catalog.op if catalog else "graph")
    )
    if catalog is not None and catalog.op != op:
        raise InputError(f"{ranker} ranks {op}, and these timings are of {catalog.op}: check the folder")
    if not known.get("devices"):
        known["devices"] = (_assumed_device(uhd, [arch, *ranker.model.arches, *engine.arches]),)
    catalog = catalog or engine_catalog(engine, op, arch)
    matcher = Matcher(engine, arch)
    labels = {instance.label: matcher.named(instance) for instance in catalog.instances}
    # Timings bound to other descriptors remember the fields that were not knobs there.
    metadata = {label: kept["metadata"] for label, kept in catalog.engine.get("kernels", {}).items()}
    kernels = {label: matcher.kernels[found] for label, found in labels.items() if found}
    metadata |= {label: {**kernel.metadata, PRIORITY: kernel.priority} for label, kernel in kernels.items()}
    physical = bool(uhd.metric) or uhd.transform in ("log", "log1p", "sqrt")
    return ShippedModel(
        **{"revisions": (uhd.descriptor.id,), **known},
        catalog=catalog,
        features={f"{i} ({e})" if isinstance(e, str) else str(i): e for i, e in enumerate(uhd.signature)},
        trees=ranker.model.trees,
        transform="log" if physical else "identity",
        calibrated=uhd.calibrated and uhd.metric == TFLOPS,
        id=ranker.id,
        hipdnn=scorer,
        kernel_values={
            k: {KERNEL + n: v for n, v in flatten(values).items()} for k, values in metadata.items()
        },
    )


def _arch(engine: Engine, rankers: list[Ranker], catalog: Catalog | None) -> str:
    if catalog is not None and catalog.engine.get("arch", DEFAULT_ARCH) in engine.arches:
        return str(catalog.engine["arch"])
    if len(engine.arches) == 1:
        return engine.arches[0]
    with_models = sorted({r.arch for r in rankers if r.uhd is None or r.uhd.signature})
    if len(with_models) > 1 and DEFAULT_ARCH not in with_models:
        raise InputError(
            f"{engine.name} has models for {' and '.join(with_models)}: use a tree packaged for one of them, "
            "or timings that were imported with --descriptors"
        )
    return with_models[0] if len(with_models) == 1 else DEFAULT_ARCH


def _unlisted(engine: Engine, arch: str) -> list[Ranker]:
    """The model left under an earlier UED id, where a change of catalog has also taken it off the list."""
    for key in (arch, DEFAULT_ARCH):
        left = {
            uhd.id
            for uhd in engine.tree.all("uhd")
            if uhd.path.is_relative_to(engine.ued.path.parent)
            and uhd.path.parts[-4:-1] == (RANKER_ROLE, key, TFLOPS)
            and uhd.path.parts[-5] != engine.ued.id
        }
        if len(left) == 1:
            return [load_ranker(engine, left.pop(), key)]
    return []


def _operation(engine: Engine, uhd: Uhd) -> str | None:
    """Descriptors do not state the operation, so it is told from what the model reads, or from the name."""
    names = references(list(uhd.signature))
    roles = {name.removeprefix(NODE).partition(".")[0] for name in names if name.startswith(NODE)}
    kinds = {name.rpartition(".")[2] for name in names if name.startswith("graph.flops_by_type.")}
    fitting = [
        op
        for op, operation in OPERATIONS.items()
        if roles & set(operation.roles)
        and not roles & ({r for other in OPERATIONS.values() for r in other.roles} - set(operation.roles))
    ]
    if len(fitting) == 1:
        return fitting[0]
    if len(kinds) == 1 and (kind := kinds.pop()) in NODE_TYPES:
        return next((op for op, operation in OPERATIONS.items() if operation.node_type == kind), kind)
    return engine.op


def _assumed_device(uhd: Uhd, arches: Sequence[str]) -> DeviceInfo:
    device = next((_TYPICAL[arch] for arch in arches if arch in _TYPICAL), DeviceInfo("unknown"))
    if read := sorted(name for name in references(list(uhd.signature)) if name.startswith(DEVICE)):
        assumed = f"those of an {device.name} are used" if device.arch else "they count as 0"
        log.info(
            "the shipped model reads %s; where a device does not state them, %s", ", ".join(read), assumed
        )
    return device
