"""A user's file, opened once, in the forms that readers ask for."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernelrank.core.errors import InputError, brief
from kernelrank.formats import documents
from kernelrank.formats.cells import squash
from kernelrank.formats.rows import top_rows
from kernelrank.formats.text import PARQUET_MAGIC, as_text, read_data
from kernelrank.formats.timings.headings import is_known
from kernelrank.hipdnn.graphs.binary import is_flatbuffer

if TYPE_CHECKING:
    from kernelrank.formats.tables import Sheet

_COLOURS = re.compile(r"\x1b\[[\d;]*m")


@dataclass(frozen=True)
class File:
    """Text, or a `table` from parquet or from a frame, or a hipDNN graph as a `flatbuffer`."""

    source: str
    text: str = ""
    table: "Sheet | None" = None
    flatbuffer: bytes = b""

    @property
    def name(self) -> str:
        return Path(self.source).name

    @cached_property
    def head(self) -> str:
        return self.text[:100_000]

    @cached_property
    def is_json(self) -> bool:
        return documents.is_json(self.head)

    @cached_property
    def values(self) -> list[Any]:
        return documents.parse_json_values(self.text)

    @cached_property
    def sheet(self) -> "Sheet":
        # pandas takes longer to load than most lists take to read.
        from kernelrank.formats.tables import read_csv
        from kernelrank.formats.timings.json_records import json_sheet

        if self.table is not None:
            return self.table
        return (
            json_sheet(self.values, self.source)
            if self.is_json
            else read_csv(self.text, self.source, is_known)
        )

    @cached_property
    def top(self) -> tuple[str, list[list[str]]]:
        """The delimiter and the first rows, if it is taken as a table."""
        return (
            top_rows("" if self.is_json else self.head, is_known)
            if self.table is None
            else ("", [self.table.names])
        )

    @cached_property
    def _squashed(self) -> list[set[str]]:
        return [{squash(cell[:80]) for cell in cells[:200]} for cells in self.top[1][:20]]

    def header_with(self, *headings: str) -> set[str]:
        """All the headings of a header near the top that has these, or none. Both are as `squash` gives them."""
        return next((row for row in self._squashed if row.issuperset(headings)), set())

    def lines(self) -> Iterator[tuple[str, str]]:
        """The place and the text of each line that holds something."""
        numbered = enumerate(map(str.strip, self.text.replace("\xa0", " ").split("\n")), 1)
        return ((f"line {number}", line) for number, line in numbered if line)

    def part(self, start: int, end: int | None = None) -> "File":
        """These characters, on the lines that they have here."""
        return File(self.source, "\n" * self.text.count("\n", 0, start) + self.text[start:end])


def _opened(data: bytes, source: str) -> File:
    if is_flatbuffer(data):
        return File(source, flatbuffer=data)
    if data.startswith(PARQUET_MAGIC):
        from kernelrank.formats.tables import read_parquet

        return File(source, table=read_parquet(data, source))
    return File(source, _COLOURS.sub("", as_text(data, source)))


def open_file(path: Path) -> File:
    return _opened(read_data(path), str(path))


def open_files(path: Path) -> list[File]:
    """The file, or the sheets of a workbook. `BOOK.xlsx#SHEET` names one."""
    book, _, wanted = str(path).partition("#") if ".xlsx#" in str(path) else (str(path), "", "")
    if not (data := read_data(Path(book))).startswith(b"PK\x03\x04"):
        return [_opened(data, book)]
    from kernelrank.formats.workbooks import read_workbook

    sheets = read_workbook(data, book)
    if wanted not in ("", *sheets) or not sheets:
        raise InputError(
            f"{book} has no filled sheet {brief(wanted)}: it has {brief(', '.join(sheets), 200)}"
        )
    return [File(book + f"#{n}" * (len(sheets) > 1), text) for n, text in sheets.items() if wanted in ("", n)]
