"""Tables that give each problem as a benchmark command, spread into columns."""

from dataclasses import replace

import numpy as np

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.problem import Problem
from kernelrank.formats import spellings
from kernelrank.formats.categorical import categorical, factorized, map_cells
from kernelrank.formats.convolutions import flatten
from kernelrank.formats.fields import Defaults
from kernelrank.formats.tables import Sheet
from kernelrank.formats.text import Unread
from kernelrank.formats.timings.record import Options
from kernelrank.formats.tools.commands import has_commands, problems_in


def unpack(sheet: Sheet, options: Options) -> tuple[Sheet, list[str]]:
    """The sheet with a column for each of the problem's fields, and notes on what was assumed."""
    named = filter(spellings.names_commands, sheet.names)
    command = next(
        (n for n in named if any(has_commands(str(c)) for c in sheet.values(n, text=True)[:10])), None
    )
    if not command or len(sheet.names) == 1 or spellings.family_of_names(tuple(sheet.names)):
        return sheet, []
    defaults = Defaults(options.op, options.dtype, options.layout)

    def attempt(cell: object) -> Problem | str:
        try:
            problem, *others = problems_in(cell, defaults)
        except InputError as error:
            return str(error)
        return (
            "its command runs several directions, but a time is for one: add -F 1, 2 or 4"
            if others
            else problem
        )

    codes, found = factorized(map_cells(sheet.column(command, text=True), attempt))
    refused = np.array([isinstance(problem, str) for problem in found])[codes]
    unread = [Unread(sheet.source, sheet.place(row), found[codes[row]]) for row in np.flatnonzero(refused)]
    if refused.all():
        raise InputError(f"no row could be read; {unread[0].place}: {unread[0].reason}")
    flat = [{} if isinstance(problem, str) else flatten(problem) for problem in found]
    fields = dict.fromkeys(name for values in flat for name in values)
    added = {name: categorical(codes[~refused], [values.get(name) for values in flat]) for name in fields}
    unused = [name for name in sheet.names if spellings.is_field(name)]
    note = (
        f"the problem's fields come from {brief(command)}"
        + f"; not used: {brief(', '.join(unused), 200)}" * bool(unused)
    )
    part = sheet.part(
        [n for n in sheet.names if n not in (command, *unused)], np.flatnonzero(~refused), added
    )
    return replace(part, unread=sheet.unread + unread), [note, *defaults.notes]
