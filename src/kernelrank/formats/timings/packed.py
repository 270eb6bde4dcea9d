"""Tables that pack a whole problem into one cell, as a command or as Tensile's sizes, spread into columns."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.problem import Problem
from kernelrank.formats import spellings
from kernelrank.formats.categorical import categorical, factorized, map_rows
from kernelrank.formats.problems import Defaults, flatten, gemm_problem
from kernelrank.formats.shapes.commands import has_commands, read_line
from kernelrank.formats.tables import Sheet
from kernelrank.formats.text import Unread
from kernelrank.formats.timings.record import Options
from kernelrank.formats.tools.kernel_names import tensile_problem

# Of the log that Tensile's client prints. Its other columns are counters, sensors and estimates.
_TENSILE_PROBLEM = ("problem-sizes", "solution")
_TENSILE_KEPT = ("solution", "validation", "time-us", "num-cus")


def unpack(sheet: Sheet, options: Options) -> tuple[Sheet, list[str]]:
    """The sheet with a column for each of the problem's fields, and notes on what was assumed."""
    defaults = Defaults(options.op, options.dtype, options.layout)
    if set(_TENSILE_PROBLEM) <= set(sheet.names):
        names, read = list(_TENSILE_PROBLEM), partial(_from_sizes, defaults)
        kept = [name for name in sheet.names if name in _TENSILE_KEPT]
    elif command := _command_column(sheet):
        names, read = [command], partial(_from_command, defaults)
        kept = [name for name in sheet.names if name != command and not spellings.is_field(name)]
    else:
        return sheet, []
    note = f"the problem's fields come from {' and '.join(map(brief, names))}"
    if unused := [name for name in sheet.names if name not in names + kept]:
        note += f"; not used: {brief(', '.join(unused), 200)}"
    return _spread(sheet, names, kept, read), [note, *defaults.notes]


def _command_column(sheet: Sheet) -> str | None:
    if len(sheet.names) == 1 or spellings.family_of_names(tuple(sheet.names)):
        return None
    for name in filter(spellings.names_commands, sheet.names):
        if any(has_commands(str(cell)) for cell in sheet.values(name, text=True)[:10]):
            return name
    return None


def _from_command(defaults: Defaults, command: str) -> Problem:
    if not (found := read_line(command, defaults)):
        raise InputError(f"{brief(command)} is not a command")
    if len(found[0]) > 1:
        raise InputError("its command runs several directions, but a time is for one: add -F 1, 2 or 4")
    return found[0][0]


def _from_sizes(defaults: Defaults, sizes: str, solution: str) -> Problem:
    extents = sizes.strip("()").split(",")
    if len(extents) not in (3, 4):
        raise InputError(f"{brief(sizes)} are not the sizes of a GEMM")
    names = ("m", "n", "batch", "k") if len(extents) == 4 else ("m", "n", "k")
    return gemm_problem(dict(zip(names, extents, strict=True)) | tensile_problem(solution), defaults)


def _spread(sheet: Sheet, names: Sequence[str], kept: list[str], read: Callable[..., Problem]) -> Sheet:
    """`read` takes the cells of `names`. The rows that it refuses are left out, and listed as unread."""

    def attempt(row: dict[str, Any]) -> Problem | str:
        try:
            return read(*(str(cell or "") for cell in row.values()))
        except InputError as error:
            return str(error)

    codes, found = factorized(map_rows(sheet.frame(names, text=names), attempt))
    refused = np.array([isinstance(problem, str) for problem in found])[codes]
    unread = [Unread(sheet.source, sheet.place(row), found[codes[row]]) for row in np.flatnonzero(refused)]
    if refused.all():
        raise InputError(f"no row could be read; {unread[0].place}: {unread[0].reason}")
    flat = [{} if isinstance(problem, str) else flatten(problem) for problem in found]
    fields = dict.fromkeys(name for values in flat for name in values)
    added = {name: categorical(codes[~refused], [values.get(name) for values in flat]) for name in fields}
    return replace(sheet.part(kept, np.flatnonzero(~refused), added), unread=sheet.unread + unread)
