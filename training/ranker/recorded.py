"""What the recorded launches of a Python catalog tell a fit: each instance's grid, registers and LDS.

They become an expression and knobs of the model's catalog, as in a catalog file, so a model still holds no code.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median_low

import numpy as np

from kernelrank.backends.python.launch_log import LaunchLog
from kernelrank.backends.python.launches import Launch
from kernelrank.core.errors import brief
from kernelrank.core.expr.expressions import KERNEL, Expr
from kernelrank.core.records.catalog import Catalog
from kernelrank.features import unnamed
from kernelrank.features.exact_grid import exact_side
from kernelrank.features.launch import knob_value, product
from kernelrank.training.data.dataset import Dataset

_RESOURCES = ("registers", "shared_bytes", "spill_bytes")
_SEARCHED_ROWS, _MOST_CORRECTIONS = 300, 4
_MOST_BUILDS = 8  # values of a field that a kernel is compiled for

log = logging.getLogger(__name__)


def _main_launches(data: Dataset, recorded: Mapping[tuple[str, str], Sequence[Launch]]) -> dict[int, Launch]:
    """By row. An instance's main kernel is the one whose grid depends most on the knobs, or else the largest."""
    keys, labels = [problem.key for problem in data.problems], data.catalog.labels
    pairs = enumerate(zip(data.case.tolist(), data.instance.tolist(), strict=True))
    calls = {row: some for row, (case, i) in pairs if (some := recorded.get((keys[case], labels[i])))}
    grids: dict[str, set[tuple[int, tuple[int, ...]]]] = defaultdict(set)
    for row, launches in calls.items():
        for launch in launches:
            grids[launch.kernel].add((data.case[row], launch.grid))
    rank = {
        kernel: (len(seen) / len({case for case, _ in seen}), sum(np.prod(grid) for _, grid in seen), kernel)
        for kernel, seen in grids.items()
    }
    main = {row: max(launches, key=lambda launch: rank[launch.kernel]) for row, launches in calls.items()}
    return {row: launch for row, launch in main.items() if launch.blocks > 0}


def _exact_blocks(data: Dataset, launches: Mapping[int, Launch]) -> Expr | None:
    """It is sought on a sample of the rows, which any row that it gets wrong then joins."""
    data = data.rows(np.isin(np.arange(len(data.case)), list(launches)))
    grids = np.array([(*launch.grid, 1, 1)[:3] for launch in launches.values()], dtype=np.float64)
    names, tiles = unnamed.size_fields(data.catalog, data.problems), unnamed.tile_knobs(data.catalog)
    sides = []
    for side in grids.T:
        rows = np.random.default_rng(0).permutation(len(side))[:_SEARCHED_ROWS]
        for _ in range(_MOST_CORRECTIONS):
            fields = {name: data.variable(name)[data.case[rows]] for name in names}
            knobs = dict(
                zip(tiles, data.matrix([*map(knob_value, tiles), 1])[rows].T.astype(float), strict=False)
            )
            if (found := exact_side(side[rows], fields, knobs)) is None:
                return None
            if not len(wrong := np.flatnonzero(data.matrix([found])[:, 0] != side.astype(np.float32))):
                break
            rows = np.concatenate([rows, wrong[:: len(wrong) // 50 + 1]])
        else:
            return None
        sides.append(found)
    return product(sides)


def _resource_knobs(data: Dataset, launches: Mapping[int, Launch], resource: str) -> list[dict[str, int]]:
    """For each instance, its usual value. A field that is compiled in, such as a head size, can change it: there is
    then a knob such as `registers[head_dim=64]` for each value of the field that explains the most."""
    rows, amounts = list(launches), [getattr(launch, resource) for launch in launches.values()]
    instance, case = data.instance[rows].tolist(), data.case[rows]

    def table(names: Sequence[str]) -> tuple[int, list[dict[str, int]]]:
        seen: list[dict[str, list[int]]] = [defaultdict(list) for _ in data.catalog.instances]
        for i, name, amount in zip(instance, names, amounts, strict=True):
            seen[i][name].append(amount)
        knobs = [{name: median_low(values) for name, values in own.items()} for own in seen]
        return sum(abs(knobs[i][n] - a) for i, n, a in zip(instance, names, amounts, strict=True)), knobs

    error, usual = table([resource] * len(rows))
    options = [
        table([f"{resource}[{field}={value:.0f}]" for value in values[case].tolist()])
        for field in unnamed.size_fields(data.catalog, data.problems)
        if error and len(set(values := data.variable(field))) <= _MOST_BUILDS
    ]
    least, by_field = min(options, key=lambda option: option[0], default=(error, usual))
    return [a | b for a, b in zip(usual, by_field, strict=True)] if least < error / 2 else usual


def resources(catalog: Catalog) -> dict[str, Expr]:
    """The registers and LDS that depend on a field, from the knobs that `with_launches` has added."""
    cases: dict[str, list[Expr]] = defaultdict(list)
    for knob in catalog.knob_names:
        if match := re.fullmatch(r"(registers|shared_bytes)\[(.+)=(\d+)\]", knob):
            value: Expr = {"value_or_default": [f"${KERNEL}{knob}", knob_value(match[1])]}
            cases[match[1]] += [{"==": [f"${match[2]}", int(match[3])]}, {"max": [value, 1]}]
    return {role: {"if": [*some, knob_value(role)]} for role, some in cases.items()}


def with_launches(data: Dataset, folders: Sequence[Path]) -> Dataset:
    """`data`, with what the launches in its revisions' `folders` add to its catalog. Nothing stated is replaced."""
    recorded: dict[tuple[str, str], list[Launch]] = {}
    for folder in reversed(folders):
        recorded |= LaunchLog(folder).read_new()
    if not recorded or not (launches := _main_launches(data, recorded)):
        return data
    catalog, instances = data.catalog, list(data.catalog.instances)
    by_kernel: dict[str, dict[int, Launch]] = defaultdict(dict)
    for row, launch in launches.items():
        by_kernel[launch.kernel][row] = launch
    for kernel, some in sorted(by_kernel.items(), key=lambda item: len(item[1])):
        if (blocks := _exact_blocks(data, some)) is None:
            log.warning(
                "no product of fields and knobs gives the recorded grids of %s, so its launch is sought from the times",
                brief(kernel),
            )
            continue
        for i in range(len(instances)) if len(by_kernel) == 1 else set(data.instance[list(some)].tolist()):
            if catalog.instances[i].blocks is None:
                instances[i] = replace(instances[i], blocks=blocks)
    # A model holds one value for each knob, and another device has other binaries.
    for resource in _RESOURCES if len(data.devices) == 1 else ():
        if resource not in catalog.knob_names and any(getattr(x, resource) for x in launches.values()):
            added = _resource_knobs(data, launches, resource)
            instances = [
                replace(i, knobs={**i.knobs, **more}) for i, more in zip(instances, added, strict=True)
            ]
    return replace(data, catalog=replace(catalog, instances=tuple(instances)))
