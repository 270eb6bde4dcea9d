"""The labels, knobs and ids of a long table's instances."""

import math
import re
from collections import Counter
from dataclasses import replace
from typing import Any

import pandas as pd

from kernelrank.core.errors import brief
from kernelrank.core.records.catalog import Instance
from kernelrank.core.records.problem import Scalar
from kernelrank.formats.categorical import (
    constant_within,
    factorized,
    first_rows,
    map_cells,
    map_rows,
)
from kernelrank.formats.cells import has_unit, unquoted
from kernelrank.formats.fields import Defaults
from kernelrank.formats.timings import columns as column_roles
from kernelrank.formats.timings import headings
from kernelrank.formats.timings.parts import LIST, Part
from kernelrank.formats.tools.kernel_names import knobs_in_name, spread

# What AITER and hipBLASLt select a kernel by, whatever else these columns are taken for.
_LIBRARY_IDS = re.compile(
    "kernelName|kernel_name|kernelId|solidx|solution_index|libtype|splitK|block_m|ksplit"
)
_SETTING = re.compile(r""" *['"]?([A-Za-z]\w*)['"]? ?[:=] ?['"]?([-\w.]+)['"]? *""")


def _knob(value: Any) -> Scalar | None:
    """A float column is how pandas stores integers with gaps."""
    if isinstance(value, float):
        return None if not math.isfinite(value) else int(value) if value.is_integer() else value
    return value if value is None or isinstance(value, int | str) else str(value)


def of_one_kind(instances: list[Instance], defaults: Defaults) -> tuple[Instance, ...]:
    """A knob that is text in one instance is text in all."""
    texts = {name: value for i in instances for name, value in i.knobs.items() if isinstance(value, str)}
    mixed = {
        name for i in instances for name in texts.keys() & i.knobs if type(i.knobs[name]) in (int, float)
    }
    for name in sorted(mixed.union(name for name in texts if has_unit(texts[name]))):
        defaults.notes[
            f"the knob {brief(name)} is taken as text, because {brief(texts[name])} is not a number: "
            "if it is a size, write numbers alone, so that features can use it"
        ] += 1
    return tuple(
        replace(i, knobs={n: str(v) if n in texts else v for n, v in i.knobs.items()}) for i in instances
    )


def _knobs(part: Part, names: list[str]) -> pd.DataFrame:
    return pd.DataFrame({name: map_cells(part.columns[name], _knob) for name in names}, part.columns.index)


def labels_of(part: Part) -> pd.Categorical:
    """Each row's label, or None. Knobs make it up where the table has none, or where it hides a setting."""
    named = part.roles.of("instance")
    spelled = [*(() if named else part.roles.of("knob")), *part.roles.in_label]
    knobs = {name: part.stored_name(name) for name in spelled}

    def label(row: dict[str, Any]) -> str | None:
        given = ["" if row[name] is None else str(_knob(row[name])).strip() for name in named]
        settings = [f"{knob}={row[name]}" for name, knob in knobs.items() if row[name] is not None]
        return None if "" in given else ",".join(given + settings) or None

    return map_rows(_knobs(part, [*knobs]).join(part.columns[named]), label)


def _inner_knobs(name: str, value: Any) -> dict[str, Scalar]:
    """Those in a list, such as `128x64`, or in settings as Triton prints them: `BLOCK_M: 64, num_warps: 4`."""
    if not isinstance(value, str):
        return {}
    if LIST.fullmatch(value):
        return spread(name, [*map(int, re.findall(r"\d+", value))])
    settings = [_SETTING.fullmatch(part) for part in re.split("[,;]", value.strip("{};"))]
    if len(settings) < 2 or not all(settings):
        return {}
    return {found[1]: unquoted(found[2]) for found in settings if found and found[2] != "None"}


def _listed_knobs(knobs: dict[str, Any]) -> dict[str, Scalar]:
    inner = (_inner_knobs(name, value) or {name: value} for name, value in knobs.items())
    return {name: value for some in inner for name, value in some.items()}


def instances_of(part: Part, labels: pd.Categorical) -> list[Instance]:
    """Knobs in a kernel's name add to those in columns. Beside those, only the ones that vary do."""
    knobs = {name: part.stored_name(name) for name in part.roles.of("knob")}
    numbers, found = factorized(labels)
    stated = [
        {knobs[n]: v for n, v in row.items() if v is not None}
        for row in first_rows(_knobs(part, [*knobs]), numbers)
    ]
    if not column_roles.is_export(part.sheet.names):
        named = [knobs_in_name(label) or ({} if knobs else _inner_knobs("config", label)) for label in found]
        uses = Counter(item for some in named for item in some.items()) if knobs else Counter()
        stated = [
            {n: v for n, v in some.items() if n not in knobs.values() and uses[n, v] < len(found)}
            | _listed_knobs(row)
            for some, row in zip(named, stated, strict=True)
        ]
    names = [n for n in part.columns if part.roles.role[n] == "id" or _LIBRARY_IDS.fullmatch(n)]
    ids = first_rows(
        part.columns[[name for name in names if constant_within(part.columns[name], numbers)]], numbers
    )
    return [
        Instance(label, some, ids={headings.bare(n): str(_knob(v)) for n, v in row.items() if v is not None})
        for label, some, row in zip(found, stated, ids, strict=True)
    ]
