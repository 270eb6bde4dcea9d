"""A user's file, opened once, in the forms that readers ask for."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernelrank.formats import documents
from kernelrank.formats.cells import squash
from kernelrank.formats.text import PARQUET_MAGIC, decode, read_data
from kernelrank.formats.timings.headings import is_known
from kernelrank.hipdnn.graphs.binary import is_flatbuffer

if TYPE_CHECKING:
    from kernelrank.formats.tables import Sheet

HEAD = 100_000  # characters in which a file must show what it is


@dataclass(frozen=True)
class File:
    """`text` is empty if the file is `parquet`, or a hipDNN graph as a `flatbuffer`."""

    source: str
    text: str = ""
    parquet: bytes = b""
    flatbuffer: bytes = b""

    @property
    def name(self) -> str:
        return Path(self.source).name

    @cached_property
    def head(self) -> str:
        return self.text[:HEAD]

    @cached_property
    def is_json(self) -> bool:
        return documents.is_json(self.head)

    @cached_property
    def values(self) -> list[Any]:
        return documents.parse_json_values(self.text)

    @cached_property
    def sheet(self) -> "Sheet":
        from kernelrank.formats import tables  # pandas takes longer to load than most lists take to read

        if self.parquet:
            return tables.read_parquet(self.parquet, self.source)
        return tables.read_csv(self.text, self.source, is_known)

    @cached_property
    def _top_rows(self) -> list[set[str]]:
        if self.parquet:
            return [set(map(squash, self.sheet.names))]
        lines = [line[:4000] for line in self.head.split("\n") if line.strip()][: 0 if self.is_json else 20]
        return [
            set(map(squash, re.split(r"[,;\t|]" if re.search(r"[,;\t|]", line) else " ", line)))
            for line in lines
        ]

    def header_with(self, *headings: str) -> set[str]:
        """All the headings of a header near the top that has these, or none. Both are as `squash` gives them."""
        return next((row for row in self._top_rows if row.issuperset(headings)), set())

    def lines(self) -> Iterator[tuple[str, str]]:
        """The place and the text of each line that holds something."""
        numbered = enumerate(map(str.strip, self.text.split("\n")), 1)
        return ((f"line {number}", line) for number, line in numbered if line)


def open_file(path: Path) -> File:
    data = read_data(path)
    if is_flatbuffer(data):
        return File(str(path), flatbuffer=data)
    return (
        File(str(path), parquet=data)
        if data.startswith(PARQUET_MAGIC)
        else File(str(path), decode(data, path))
    )
