"""From a model to a library's files, and the check of those that are there."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kernelrank.core.errors import InputError
from kernelrank.core.files import uninterrupted, write_bytes
from kernelrank.core.progress import Progress
from kernelrank.core.records.problem import Problem
from kernelrank.tables import aiter_csv, aiter_triton, blas, vllm
from kernelrank.tables.format import Format, Group, Layer, Source, Table, read_text
from kernelrank.tables.lookups import Key
from kernelrank.tables.planning import Plan, Planner
from kernelrank.tables.timings import Timings

FORMATS: dict[str, type[Format]] = {
    "vllm-moe": vllm.VllmMoe,
    "vllm-gemm": vllm.VllmGemm,
    "sglang-moe": vllm.SglangMoe,
    "sglang-gemm": vllm.SglangGemm,
    "aiter-moe": aiter_csv.AiterMoe,
    "aiter-gemm": aiter_csv.AiterGemm,
    "aiter-triton-moe": aiter_triton.AiterTritonMoe,
    "aiter-triton-gemm": aiter_triton.AiterTritonGemm,
    "tunableop": blas.TunableOp,
    "hipblaslt": blas.Hipblaslt,
}

Counts = dict[Layer, Counter[int]]


@dataclass
class Shipment:
    """`texts` has each file that would change. `skipped` counts the shapes that get no entry, by reason."""

    format: Format
    tables: dict[Path, Table] = field(default_factory=dict)
    plans: dict[tuple[Path, Group], Plan] = field(default_factory=dict)
    texts: dict[Path, str] = field(default_factory=dict)
    skipped: Counter[str] = field(default_factory=Counter)

    def write(self) -> None:
        with uninterrupted():
            for path, text in self.texts.items():
                write_bytes(path.resolve(), text.encode())


def _place(format: Format, counts: Mapping[Problem, int], skipped: Counter[str]) -> Counts:
    layers: Counts = defaultdict(Counter)
    for problem, count in counts.items():
        try:
            for layer in format.layers(problem):
                size = problem.fields[layer.size]
                # The stages of one call may each be listed, and do not add up.
                layers[layer][size] = max(layers[layer][size], count)
        except InputError as error:
            skipped[str(error)] += 1
    return layers


def prepare(
    target: str,
    source: Source,
    timings: Timings,
    workload: Mapping[Problem, int] | None = None,
    replacing: bool = False,
    most_keys: int | None = None,
) -> Shipment:
    """The tables for the workload's layers, or without one for all that were timed. Nothing is written yet."""
    problems = [*timings.cases, *(workload or ())]
    if not problems:
        raise InputError("without timings, nothing says which layers to write: pass --shapes FILE")
    facts: dict[str, Any] = {"catalog": timings.catalog, "device": timings.device, "problems": problems}
    format = FORMATS[target](replace(source, preshuffled=timings.preshuffled, **facts))
    if not format.index:
        raise InputError(f"--to {target} needs instances with {format.NEEDS}, and the model has none")
    shipment = Shipment(format)
    layers = _place(format, dict.fromkeys(timings.cases, 0), Counter() if workload else shipment.skipped)
    asked = _place(format, workload, shipment.skipped) if workload else layers
    groups: dict[tuple[Path, Group], Counts] = {(layer.path, layer.group): {} for layer in asked}
    for layer in layers | asked:
        if (layer.path, layer.group) in groups:
            groups[layer.path, layer.group][layer] = Counter(
                {**layers.get(layer, {}), **asked.get(layer, {})}
            )
    tables = {path: format.read(path) for path in sorted({path for path, _ in groups})}
    with Progress("choosing keys", len(groups), "layers") as progress:
        for path, group in sorted(groups, key=_natural):
            try:
                planner = Planner(format, timings, tables[path], group, groups[path, group])
                shipment.plans[path, group] = planner.plan(replacing, most_keys)
                shipment.tables[path] = tables[path]
            except InputError as error:
                shipment.skipped[str(error)] += sum(map(len, groups[path, group].values()))
            progress.advance()
    if not shipment.plans:
        raise InputError(f"no shape can be written for {target}: {shipment.skipped.most_common(1)[0][0]}")
    changes: dict[Path, dict[Group, Any]] = defaultdict(dict)
    for (path, group), plan in shipment.plans.items():
        if plan.changes or tables[path].faults:
            changes[path][group] = plan.changes
    for path, changed in changes.items():
        texts = format.write(tables[path], changed)
        shipment.texts |= {path: text for path, text in texts.items() if text != read_text(path)}
    return shipment


def _natural(place: tuple[Path, Group]) -> tuple[Path, list[tuple[int, str]]]:
    return place[0], [(len(value), value) for _, value in place[1]]


@dataclass
class Check:
    """`landings` has the file and the key that serve each shape, or None where the library's default does."""

    tables: list[Table]
    landings: list[tuple[Problem, Path, Key | None]]


def check(target: str, source: Source, problems: Collection[Problem] = ()) -> Check:
    """Read the files at `source.out` as the library would, with no model."""
    format = FORMATS[target](replace(source, problems=problems))
    tables = {}
    for path in format.files():
        try:
            tables[path] = format.read(path)
        except InputError as error:
            tables[path] = Table(path, "", faults=[str(error).removeprefix(f"{path}: ")])
    if not tables:
        raise InputError(f"there is no file for {target} at {source.out}: check the path and --to")
    return Check(list(tables.values()), list(_landings(format, dict(tables), problems)))


def _landings(
    format: Format, tables: dict[Path, Table], problems: Iterable[Problem]
) -> Iterable[tuple[Problem, Path, Key | None]]:
    for problem in problems:
        for layer in format.layers(problem):
            if layer.path not in tables:
                tables[layer.path] = format.read(layer.path)
            entries = format.consulted(tables[layer.path], layer.group)
            yield problem, layer.path, format.lookup(layer.group).find(problem.fields[layer.size], entries)
