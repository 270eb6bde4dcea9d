"""Tables with a line or two of text for each entry. Merging leaves every other line as it is."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path

from kernelrank.core.errors import InputError
from kernelrank.formats.cells import parse_number
from kernelrank.tables.format import Changes, Entry, Format, Group, Table, read_text
from kernelrank.tables.lookups import Key

Row = tuple[range, Group, Key, Entry]  # the first is its lines' numbers, from 0


class RowFormat(Format):
    TIMED = True

    @property
    @abstractmethod
    def file_name(self) -> str:
        """The name that the file gets where `out` is a folder."""

    @abstractmethod
    def rows(self, lines: Sequence[str], table: Table) -> Iterator[Row]:
        """The entries, with faults noted in `table`. An InputError says that nothing can be merged into the file."""

    @abstractmethod
    def opening(self) -> list[str]:
        """The first lines of a new file."""

    @abstractmethod
    def spell(self, lines: Sequence[str], rows: Sequence[tuple[Group, Key, Entry]]) -> list[list[str]]:
        """The lines of each entry, in the style of the file that has `lines`."""

    @property
    def file(self) -> Path:
        out = self.source.out
        return out / self.file_name if out.is_dir() or not (out.suffix or out.exists()) else out

    def files(self) -> list[Path]:
        return [self.file] if self.file.is_file() else []

    def read(self, path: Path) -> Table:
        table = Table(path, read_text(path))
        try:
            for place, group, key, entry in self.rows(_bare(table.text), table) if table.text.strip() else ():
                if earlier := table.places[group, key]:
                    table.faults.append(f"line {place.stop} repeats the key of line {earlier[0].stop}")
                earlier.append(place)
                table.groups[group].setdefault(key, entry)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        return table

    def write(self, table: Table, changes: Changes) -> dict[Path, str]:
        """An entry that changes keeps its place, and loses its repeats. New ones go at the end."""
        text = table.text if table.text.strip() else "".join(f"{line}\n" for line in self.opening())
        end = "\r\n" if "\r\n" in text else "\n"
        lines = [f"{line}\n" for line in (text if text.endswith("\n") else text + end).split("\n")[:-1]]
        entries = [(group, key, e) for group, found in changes.items() for key, e in found.items() if e]
        for group, found in changes.items():
            for number in (n for key in found for place in table.places[group, key] for n in place):
                lines[number] = ""
        for (group, key, _), spelled in zip(entries, self.spell(_bare(text), entries), strict=True):
            if places := table.places[group, key]:
                lines[places[0].start] = end.join(spelled) + end
            else:
                lines.append(end.join(spelled) + end)
        return {table.path: "".join(lines)}


def _bare(text: str) -> list[str]:
    return [line.removesuffix("\r") for line in text.removeprefix("\ufeff").split("\n")]


def recorded(cell: str, us_per_unit: float = 1) -> list[float]:
    """The time in a cell, if it holds one."""
    time = parse_number(cell.strip())
    return [time * us_per_unit] if isinstance(time, int | float) and 0 < time < math.inf else []


def joined(cells: Sequence[object]) -> str:
    """For the libraries that split a line at every comma."""
    if bad := [str(cell) for cell in cells if {*str(cell)} & {*",\r\n"}]:
        raise InputError(f"{bad[0]!r} cannot be a cell of this file, as it holds a comma or a line break")
    return ",".join(map(str, cells))
