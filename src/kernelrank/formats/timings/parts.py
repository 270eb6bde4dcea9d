"""A long table split by operation and conditions, with the role of each part's columns settled."""

import re
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from kernelrank.core.errors import InputError
from kernelrank.formats import spellings
from kernelrank.formats.categorical import (
    Codes,
    factorized,
    groups,
    map_rows,
)
from kernelrank.formats.convolutions import conv_ops
from kernelrank.formats.fields import Defaults
from kernelrank.formats.problems import family_of
from kernelrank.formats.tables import Sheet
from kernelrank.formats.timings import columns as column_roles
from kernelrank.formats.timings import headings
from kernelrank.formats.timings.columns import CONDITIONS, Roles
from kernelrank.formats.timings.record import Options
from kernelrank.ops.conv.problem import CONV_OPS

MAX_REVISIONS = 256
LIST = re.compile(
    r"[\[(]?(?!0x)\d{1,9}( ?[xX×*,] ?(?!0\d)\d{1,9}){1,7}[\])]?|[\[(] *\d{1,9}(( +\d{1,9}){1,7}|,)[\])]"
)
_TEXT_ROLES = (
    "instance", "id", "revision", "device", "compiler", "runtime", "reason", "flags", "run", "host", "card", "toolchain"
)  # fmt: skip


@dataclass(frozen=True)
class Part:
    """The rows of a table that are of one operation under one set of conditions, indexed by their place in it."""

    sheet: Sheet
    family: str
    roles: Roles
    columns: pd.DataFrame

    def stored_name(self, heading: str) -> str:
        """A knob's or a value's name: `Tile M` is `tile_m`, and so is `TILE_M` in a header all of capitals."""
        if heading != headings.bare(heading) or column_roles.is_export(self.sheet.names):
            return headings.bare(heading)
        name = re.sub(r"[\s-]+", "_", heading.strip())
        return (
            name
            if name == heading and any(other[:1].islower() for other in self.sheet.names)
            else name.lower()
        )


def _is_text(sheet: Sheet, name: str, roles: Roles) -> bool:
    # In a column of tiles, 128,256 is a list, and has no thousands.
    tiles = re.search("tile|block|warp|wave|cluster", name.lower())
    if tiles and all(LIST.fullmatch(str(cell)) for cell in sheet.values(name, text=True)):
        return True
    return roles.role[name] in _TEXT_ROLES or roles.field.get(name) in spellings.AXES


def split(numbers: Codes) -> Iterator[NDArray[np.bool_]]:
    if numbers.max() >= MAX_REVISIONS:
        raise InputError(
            f"it mixes over {MAX_REVISIONS} operations and devices: check those columns, or split it"
        )
    return (numbers == number for number in range(numbers.max() + 1))


def parts(sheet: Sheet, options: Options) -> Iterator[Part]:
    """Split a table by operation and conditions, and settle each part's columns."""
    names = column_roles.renamed(sheet.names, options)
    named = [
        old
        for old, new in zip(sheet.names, names, strict=True)
        if spellings.fields_of((new,), "").get(new) == "op" and old == headings.bare(old)
    ]
    exported = column_roles.is_export(sheet.names)

    def family_in(row: dict[str, Any]) -> str | tuple[object]:
        """Operations of named scalars have no family, and are told apart by their names."""
        op = row[named[0]] if named else None
        if exported:  # there, `matmul` is an operation of named scalars
            return "conv" if op in CONV_OPS else "gemm" if op == "gemm" else (op,)
        return family_of(names, op, Defaults(options.op)) or (op,)

    numbers, families = factorized(map_rows(sheet.frame(named[:1], text=named), family_in))
    for found, rows in zip(families, split(numbers), strict=True):
        family = found if isinstance(found, str) else ""
        roles = column_roles.by_heading(sheet, family, options)
        column_roles.choose_time(sheet, roles, options)
        used = [name for name in sheet.names if roles.role[name] != "ignore"]
        whole = sheet.frame(used, text={name for name in used if _is_text(sheet, name, roles)})[rows]
        directions = _directions(whole, roles, family, options)
        for some in split(groups(whole[roles.of(*CONDITIONS, "revision")], directions.codes)):
            part = Part(sheet, family, deepcopy(roles), whole[some])
            column_roles.by_values(part.columns, part.roles, family, options.winners or exported)
            yield part


def _directions(columns: pd.DataFrame, roles: Roles, family: str, options: Options) -> pd.Categorical:
    """Rows that spell one direction in two ways get one value."""
    telling = ("op", "direction", "forw", "grads", "transposed", "variant") if family == "conv" else ()

    def direction(row: dict[str, Any]) -> tuple[str, ...] | None:
        fields = {roles.field[name]: value for name, value in row.items() if value is not None}
        try:
            return conv_ops(fields, Defaults(options.op))[0]
        except InputError:
            return None  # reported with its rows, when their problems are read

    return map_rows(columns[[name for name, field in roles.field.items() if field in telling]], direction)
