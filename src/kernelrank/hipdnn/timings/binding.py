"""Which kernel of a descriptor tree each imported row timed."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.catalog import Catalog, Instance
from kernelrank.core.records.dtypes import canonical_dtype
from kernelrank.core.records.problem import Problem
from kernelrank.core.records.revision import Conditions, Revision
from kernelrank.formats.categorical import as_text, categorical, distinct, first_rows, groups, map_cells
from kernelrank.formats.timings.record import Imported
from kernelrank.hipdnn.descriptors.catalog import engine_revision, labelled
from kernelrank.hipdnn.descriptors.engine import DEFAULT_ARCH, Engine, Kernel, flatten, load_slots
from kernelrank.hipdnn.descriptors.tree import Tree
from kernelrank.hipdnn.graphs.graph import is_row_major, problem_variables
from kernelrank.hipdnn.graphs.schema import DTYPE_NAMES, NODE, OPERATIONS
from kernelrank.hipdnn.timings import outcomes
from kernelrank.ops.parse import problem_from_key

log = logging.getLogger(__name__)


def baked_values(problem: Problem) -> dict[str, Any]:
    """The problem under the names of the fields in which AMD's engines record what a kernel is built for."""
    names = problem_variables(problem) if problem.op not in OPERATIONS else {}
    code = names.get("graph.tensors[0].data_type", names.get(NODE + "w.data_type"))
    values: dict[str, Any] = {k.removeprefix("q."): v for k, v in names.items() if k.startswith("q.")}
    values |= {"dtype": DTYPE_NAMES.get(code)} if isinstance(code, int) else {}
    ours = problem.variables
    values |= {name: ours[name] for name in ("dtype", "layout") if name in ours}
    if "groups" in ours:
        values |= {"cpg": int(ours["c"]) // int(ours["groups"]), "kpg": int(ours["k"]) // int(ours["groups"])}
        values |= {"filter_d": ours["z"], "filter_h": ours["y"], "filter_w": ours["x"]}
        values |= {
            f"{n}_{axis}": ours[f"{n}_{axis}"] for n in ("stride", "pad", "dilation") for axis in "dhw"
        }
    return values


def could_serve(kernel: Kernel, baked: Mapping[str, Any]) -> bool:
    """False if the kernel is built for another type or geometry. A field of 0 bakes nothing."""
    for name, wanted in baked.items():
        built = kernel.metadata.get(name)
        if isinstance(built, str):
            built = canonical_dtype(built) if name == "dtype" else built.upper()
            built = built if name != "layout" or sorted(built or "") == sorted(wanted) else None
            wanted = wanted if name == "dtype" else str(wanted).upper()
        elif name in ("dtype", "layout"):
            continue  # a code that only the engine can read
        if built and wanted is not None and built != wanted:
            return False
    return True


class Matcher:
    """Finds an engine's kernels for instances that were named elsewhere."""

    def __init__(self, engine: Engine, arch: str) -> None:
        self.engine = engine
        self.kernels = labelled(engine.selectable(arch))
        self._by_id = {kernel.id: label for label, kernel in self.kernels.items()}
        self._values = {label: flatten(kernel.metadata) for label, kernel in self.kernels.items()}
        self._indexes: dict[tuple[str, ...], dict[tuple[Any, ...], list[str]]] = {}
        self._fields = {name for values in self._values.values() for name in values}
        # hipDNN sets a text knob by the value's place among that field's sorted values.
        self._ordinals = {
            name: dict(enumerate(sorted({kernel.metadata[name] for kernel in engine.kernels})))
            for name, kind in engine.types.items()
            if kind == "string"
        }

    def stated(self, instance: Instance) -> dict[str, Any]:
        """The instance's knobs that are fields of the engine."""
        values: dict[str, Any] = {
            name: value for name, value in instance.knobs.items() if name in self._fields
        }
        for name in values.keys() & self._ordinals.keys():
            if not isinstance(value := values[name], str):
                texts = self._ordinals[name]
                values[name] = str(value) if str(value) in texts.values() else texts.get(value, value)
        return values

    def named(self, instance: Instance) -> str | None:
        by_label = instance.label if instance.label in self.kernels else None
        return self._by_id.get(instance.kernel_id or instance.label.lower(), by_label)

    def difference(self, instance: Instance, label: str) -> str:
        """How the kernel's metadata contradicts the instance's knobs, if it does."""
        for name, value in self.stated(instance).items():
            if (actual := self._values[label].get(name)) != value:
                return f"{name} {brief(actual)} in the descriptors and {brief(value)}"
        return ""

    def alike(self, instance: Instance) -> list[str]:
        """The kernels with the instance's knob values."""
        stated = self.stated(instance)
        names = tuple(stated)
        if names not in self._indexes:
            index = self._indexes[names] = {}
            for label, values in self._values.items():
                index.setdefault(tuple(values.get(name) for name in names), []).append(label)
        return self._indexes[names].get(tuple(stated.values()), []) if names else []

    def resolve(self, labels: list[str], baked: Mapping[str, Any]) -> list[str]:
        fitting = [label for label in labels if could_serve(self.kernels[label], baked)]
        # Padding of 0 may be baked or open. Beside a twin that bakes this graph's, it is taken as baked.
        pads = {name: value for name, value in baked.items() if name.startswith("pad_")}
        exact = [k for k in fitting if all(self._values[k].get(n, v) == v for n, v in pads.items())]
        return exact or fitting


class Binder:
    """Binds imports to the descriptors under `root`, which are read once for all of them.

    `engine` names the one that was timed, where the tree has several and the timings do not say.
    """

    def __init__(self, root: str | Path, engine: str | None = None) -> None:
        self._tree, self._engine = Tree(Path(root)), engine
        self._engines: dict[str | None, list[Engine]] = {}
        self._bound: dict[tuple[str, str, str, Conditions], tuple[Matcher, Revision]] = {}

    def __call__(self, imported: Imported) -> Imported:
        matcher, revision = self._revision(imported.revision)
        timed = imported.rows.select(["instance", "problem"]).to_pandas().astype("category")
        catalog, source = imported.revision.catalog, imported.source
        named = {label: matcher.named(catalog[label]) for label in distinct(timed["instance"])}
        for label, found in named.items():
            if found and (difference := matcher.difference(catalog[label], found)):
                raise InputError(
                    f"{source}: kernel {brief(found, 100)} has {difference} in the timings. "
                    "Use the descriptors that were timed"
                )
        # Where a file names its kernels, an unknown name is one that the catalog has dropped.
        by_name = any(named.values()) or any(instance.kernel_id for instance in catalog.instances)
        if by_name:
            if not any(named.values()):
                raise InputError(f"{source} times no kernel of {matcher.engine.name}: check --descriptors")
            labels = map_cells(timed["instance"], named.get)
        else:
            labels = _by_knobs(matcher, catalog, timed, source)
        kept = labels.notna()
        if not kept.all():
            gone = [label for label, found in named.items() if not found]
            log.warning(
                "%s: left out %d rows of %d kernels that %s does not offer, such as %s",
                *(source, (~kept).sum(), len(gone), matcher.engine.name, brief(gone[0], 100)),
            )
        notes = [note for note in imported.notes if "--descriptors" not in note]
        if hidden := [name for name in catalog.knob_names if name not in revision.catalog.knob_names]:
            notes.append(f"the engine has no knob, and so a ranker cannot read: {', '.join(hidden)}")
        rows = imported.rows.filter(kept)
        rows = rows.set_column(rows.column_names.index("instance"), "instance", as_text(labels[kept]))
        return replace(imported, revision=revision, rows=rows, notes=notes)

    def _revision(self, unbound: Revision) -> tuple[Matcher, Revision]:
        conditions, op = unbound.conditions, unbound.catalog.op
        from_bench = conditions.protocol.startswith(outcomes.PROTOCOL)
        name = unbound.catalog.name if from_bench and ":" in unbound.catalog.name else self._engine
        if name not in self._engines:
            self._engines[name] = load_slots(self._tree, name)
        timed = {*unbound.catalog.labels, *(instance.kernel_id for instance in unbound.catalog.instances)}
        engine = max(
            self._engines[name], key=lambda slot: sum(k.id in timed or k.name in timed for k in slot.kernels)
        )
        key = (engine.name, engine.slot, op, conditions)
        if key not in self._bound:
            device = conditions.device
            if from_bench and not device.arch and len(engine.arches) == 1:  # the CSV does not state it
                device = replace(device, arch=engine.arches[0])
            arch = device.arch if device.arch in engine.arches else DEFAULT_ARCH
            if device.arch and not engine.selectable(device.arch):
                log.warning(
                    "%s has kernels for %s, but these timings are from %s",
                    engine.name,
                    ", ".join(engine.arches),
                    device,
                )
            revision = engine_revision(engine, op, arch, replace(conditions, device=device))
            catalog = replace(revision.catalog, operation=unbound.catalog.operation)
            if is_row_major(unbound.catalog):  # an export of an earlier release's timings
                catalog = replace(
                    catalog, engine={k: v for k, v in catalog.engine.items() if k != "matrices"}
                )
            self._bound[key] = Matcher(engine, arch), replace(revision, catalog=catalog)
        return self._bound[key]


def _by_knobs(matcher: Matcher, catalog: Catalog, timed: pd.DataFrame, source: str) -> pd.Categorical:
    """Each row's kernel. Problems that bake alike are resolved together."""
    alike = {label: matcher.alike(catalog[label]) for label in distinct(timed["instance"])}

    def bakes(key: str) -> tuple[tuple[str, Any], ...]:
        return tuple(
            item for item in baked_values(problem_from_key(key)).items() if item[0] in matcher.engine.types
        )

    def kernel(row: dict[str, Any]) -> str:
        labels = matcher.resolve(alike[row["instance"]], dict(row["baked"]))
        return _only(matcher, catalog[row["instance"]], labels, row["problem"], source)

    timed = timed.assign(baked=map_cells(timed["problem"], bakes))
    numbers = groups(timed[["instance", "baked"]])
    return categorical(numbers, map(kernel, first_rows(timed, numbers)))


def _only(matcher: Matcher, instance: Instance, labels: list[str], problem: str, source: str) -> str:
    if len(labels) == 1:
        return labels[0]
    row = f"{source}: the row of {brief(instance.label, 120)} on {problem_from_key(problem)}"
    if labels:
        raise InputError(
            f"{row} could be {brief(labels[0], 100)} or {brief(labels[1], 100)}, which share their knobs. "
            "Import the output of `hipdnn_bench --sweep --json`, which names each kernel"
        )
    cause = "is built for this graph and has" if matcher.alike(instance) else "has that name or"
    raise InputError(
        f"{row} fits no kernel: none of {matcher.engine.name} that can be selected {cause} these knobs. "
        "Use the descriptors that were timed"
    )
