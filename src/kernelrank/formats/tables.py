"""CSV as people save it, and parquet, behind one record that gives each column as its distinct values."""

import csv
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from kernelrank.core.errors import InputError, brief
from kernelrank.formats.cells import decimal_mark, parse_cells, parse_number, unguard
from kernelrank.formats.text import Unread

MAX_ROWS = 50_000_000
MAX_COLUMNS = 100_000  # a wide table has one for each instance
_HEADER_WITHIN = 100  # lines
_BATCH_CELLS = 2**20
CELLS = b"kernelrank-cells"  # marks a parquet column whose text is spelled as in CSV

Codes = NDArray[np.integer[Any]]


@dataclass(frozen=True)
class Column:
    """Row `i` holds `values[codes[i]]`. The values are distinct, and None is a gap."""

    codes: Codes
    values: list[Any]

    @classmethod
    def of(cls, codes: Codes, values: Sequence[Any]) -> "Column":
        """From `values` that may repeat."""
        places: dict[Any, int] = {}
        keys = (tuple(v) if isinstance(v, list) else v for v in values)
        renumbered = np.array([places.setdefault(key, len(places)) for key in keys], dtype=np.int32)
        return cls(renumbered[codes], list(places))

    def map(self, function: Callable[[Any], Any]) -> "Column":
        return Column.of(self.codes, [function(value) for value in self.values])

    def take(self, rows: Codes) -> "Column":
        """These rows, in order, with only the values that they hold."""
        if len(rows) == len(self.codes):
            return self
        used = pc.dictionary_encode(self.codes[rows])
        return Column(used.indices.to_numpy(), [self.values[code] for code in used.dictionary.to_pylist()])

    def at(self, rows: Codes) -> list[Any]:
        return [self.values[code] for code in self.codes[rows].tolist()]

    def as_text(self) -> pa.Array:
        """In the store's form for text, where a gap is empty."""
        texts = self.map(lambda value: "" if value is None else str(value))
        return pa.DictionaryArray.from_arrays(
            texts.codes.astype(np.int32), pa.array(texts.values, pa.string())
        )


def group(*codes: Codes) -> tuple[Codes, Codes]:
    """Number the distinct combinations in order of appearance: each row's number, and each one's first row."""
    key, size = np.zeros(len(codes[0]), dtype=np.int64), 1
    for column in codes:
        width = int(column.max(initial=0)) + 1
        if size * width >= 2**62:
            key = pc.dictionary_encode(key).indices.to_numpy().astype(np.int64)
            size = int(key.max()) + 1
        key, size = key * width + column, size * width
    numbers = pc.dictionary_encode(key).indices.to_numpy()
    return numbers, np.flatnonzero(np.diff(np.maximum.accumulate(numbers), prepend=-1))


@dataclass(frozen=True)
class Sheet:
    """A table from a file. From CSV every cell of `table` is text, and `lines` has each row's line number.

    `headed` is false if the file has no header: the names are then `column 1` and so on.
    `unread` lists the lines that do not fit the header. `added` has the columns that a reader worked out.
    """

    source: str
    table: pa.Table
    lines: Codes | None = None
    delimiter: str = ""
    headed: bool = True
    unread: list[Unread] = field(default_factory=list)
    added: Mapping[str, Column] = field(default_factory=dict)
    _columns: dict[tuple[str, bool], Column] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def names(self) -> list[str]:
        return list(self.table.column_names)

    def __len__(self) -> int:
        return len(self.table)

    def place(self, row: int) -> str:
        return f"row {row + 1}" if self.lines is None else f"line {self.lines[row]}"

    @cached_property
    def _mark(self) -> str:
        cells = (
            cell for column in self.table.slice(0, 1000).columns[:200] for cell in column.to_pylist() if cell
        )
        # Where commas divide cells, one inside a cell is more often a list, as in "3,3", than a decimal.
        return "." if self.delimiter == "," else decimal_mark(cells) or {";": ","}.get(self.delimiter, "")

    def column(self, name: str, text: bool = False) -> Column:
        """Numbers and booleans in CSV are parsed, unless `text` asks for the cells as they are."""
        if name in self.added:
            return self.added[name]
        if (name, text) not in self._columns:
            codes, values = _distinct(self.table[name])
            spelled = self.delimiter or CELLS in (self.table.schema.field(name).metadata or {})
            if spelled and not text:
                try:
                    values = parse_cells([v or "" for v in values], self._mark if self.delimiter else ".")
                except InputError as error:
                    raise InputError(f"{self.source}, column {brief(name)}: {error}", name) from None
            if spelled:
                values = [(unguard(v) if v else None) if isinstance(v, str) else v for v in values]
            self._columns[name, text] = Column.of(codes, values)
        return self._columns[name, text]

    def part(self, names: Sequence[str], rows: Codes) -> "Sheet":
        """These columns of these rows, which may repeat. Each keeps its place in the file."""
        lines = rows + 1 if self.lines is None else self.lines[rows]
        added = {name: Column(c.codes[rows], c.values) for name, c in self.added.items() if name in names}
        return replace(self, table=self.table.select(names).take(rows), lines=lines, added=added)

    def adding(self, columns: Mapping[str, Column]) -> "Sheet":
        """This sheet with more columns, which are parsed already."""
        table = self.table
        for name, column in columns.items():
            table = table.append_column(name, pa.nulls(len(column.codes)))
        return replace(self, table=table, added={**self.added, **columns})

    def records(self, text: Iterable[str] = ()) -> Iterator[dict[str, Any]]:
        """Each row by column name. The columns named in `text` are not parsed."""
        raw, rows = set(text), np.arange(len(self))
        columns = [self.column(name, name in raw).at(rows) for name in self.names]
        return (dict(zip(self.names, row, strict=True)) for row in zip(*columns, strict=True))


def _distinct(column: pa.ChunkedArray) -> tuple[Codes, list[Any]]:
    if pa.types.is_nested(column.type):
        cells = column.to_pylist()
        return np.arange(len(cells)), [c if _flat(c) else str(c) for c in cells]
    if pa.types.is_null(column.type):
        return np.zeros(len(column), dtype=np.int32), [None]
    if pa.types.is_decimal(column.type) or pa.types.is_float16(column.type):
        column = column.cast(pa.float64())
    if not pa.types.is_dictionary(column.type):
        column = column.dictionary_encode()
    array = column.combine_chunks()
    indices = array.indices.cast(pa.int32()).fill_null(len(array.dictionary))
    used = indices.dictionary_encode()  # a stored dictionary may hold values that no row uses
    known = [*array.dictionary.to_pylist(), None]
    values = [known[index] for index in used.dictionary.to_pylist()]
    return used.indices.to_numpy(), [None if isinstance(v, float) and math.isnan(v) else v for v in values]


def _flat(cell: object) -> bool:
    return cell is None or (isinstance(cell, list) and all(isinstance(v, int | float | str) for v in cell))


def read_parquet(data: bytes, source: object) -> Sheet:
    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        check_header(file.schema_arrow.names, file.metadata.num_rows, source)
        texts = [f.name for f in file.schema_arrow if f.type in (pa.string(), pa.large_string())]
        table = pq.ParquetFile(pa.BufferReader(data), read_dictionary=texts).read(use_threads=False)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{source} is a damaged or incomplete parquet file: copy it again") from error
    return Sheet(str(source), table)


def _check_size(rows: int, columns: int, source: object) -> None:
    if rows > MAX_ROWS or columns > MAX_COLUMNS:
        raise InputError(
            f"{source} is over the limit of {MAX_ROWS:,} rows or {MAX_COLUMNS:,} columns: split it"
        )


def check_header(names: Sequence[str], rows: int, source: object) -> None:
    _check_size(rows, len(names), source)
    for name, uses in Counter(names).most_common(1):
        if uses > 1:
            raise InputError(f"{source} has {uses} columns named {brief(name)}: rename or remove one", name)


def _rows(text: str, delimiter: str, source: object) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold something, each with the number of its first line."""
    if delimiter == " ":
        text = re.sub(r"[ \t]+", " ", text)
    lines = (line[0] for line in re.finditer(r".*\n|.+", text))  # StringIO would hold four bytes a character
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if cells and (cells[0].strip() or "".join(cells).strip()):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{source}, line {line}: {error}. Is a closing quote missing?") from None


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _numbers(cells: Sequence[str]) -> int:
    return sum(parse_number(cell.strip().replace(",", ".")) is not None for cell in cells[:200])


def _delimiter(head: str, known: Callable[[str], bool], source: object) -> str:
    if stated := re.match(r'"?sep=(.)"?\n', head):  # Excel's own hint
        return stated[1]

    def fit(delimiter: str) -> tuple[int, int]:
        try:
            rows = [cells for _, cells in _rows(head, delimiter, source) if len(cells) > 1]
        except InputError:
            return 0, 0
        names = max((sum(map(known, cells[:200])) for cells in rows), default=0)
        return names * (names > 1), max(Counter(map(len, rows)).values(), default=0)

    best = max("\t;|,", key=fit)
    return best if fit(best)[1] else " "


def read_csv(text: str, source: object, known: Callable[[str], bool] = lambda name: False) -> Sheet:
    """Find the delimiter and the header, and read the rows below it.

    The header is the row near the top with the most names that the caller says are `known`, else the widest.
    Titles above it, blank rows, comments and repeats of the header are passed over.
    """
    head = "\n".join(text[: 2**24].lstrip("\n").split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN])
    delimiter = _delimiter(head, known, source)
    rows = _rows(text, delimiter, source)
    top = list(itertools.islice(rows, _HEADER_WITHIN))
    if not top:
        raise InputError(f"{source} is empty")
    start, header = _find_header([cells for _, cells in top], known)
    width = len(header) or Counter(len(cells) for _, cells in top[start:]).most_common(1)[0][0]
    _check_size(0, width, source)
    names = [unguard(cell.strip()) for cell in header] or [""] * width
    if names[0].startswith("#") and len(names[0]) > 1:
        names[0] = names[0].lstrip("# ")
    check_header([name for name in names if name], 0, source)

    lines, batches, cells_so_far, unread = [], [], [], []
    for line, cells in itertools.chain(top[start:], rows):
        if cells == header or (cells[0].startswith("#") and (len(cells) != width or _filled(cells) == 1)):
            continue
        if len(cells) != width:
            if _filled(cells[width:]) or _filled(names[len(cells) :]):
                reason = (
                    f"it has {len(cells)} cells, and the {'header has' if header else 'others have'} {width}"
                )
                unread.append(Unread(str(source), f"line {line}", reason))
                continue
            cells = cells[:width] + [""] * (width - len(cells))
        lines.append(line)
        cells_so_far += cells
        if len(cells_so_far) >= _BATCH_CELLS:
            batches.append(_encode(cells_so_far))
            cells_so_far = []
            _check_size(len(lines), width, source)
    cells_array = pa.chunked_array([*batches, _encode(cells_so_far)]).combine_chunks()
    codes, columns = cells_array.indices.to_numpy().reshape(-1, width), {}
    for index, name in enumerate(names):
        used = pc.dictionary_encode(np.ascontiguousarray(codes[:, index]))
        values = cells_array.dictionary.take(used.dictionary)
        if name or any(values.to_pylist()):
            columns[name or f"column {index + 1}"] = pa.DictionaryArray.from_arrays(used.indices, values)
    return Sheet(str(source), pa.table(columns), np.array(lines, np.int64), delimiter, bool(header), unread)


def _encode(cells: list[str]) -> pa.Array:
    return pc.utf8_trim_whitespace(pa.array(cells, pa.string())).dictionary_encode()


def _find_header(top: Sequence[list[str]], known: Callable[[str], bool]) -> tuple[int, list[str]]:
    """Where the data starts among the `top` rows, and the header, which is empty if there is none."""
    names = [sum(map(known, cells[:200])) for cells in top]
    if max(names) > 1:
        index = names.index(max(names))
        return index + 1, top[index]
    widths = Counter(map(_filled, top))
    usual = max(widths, key=lambda width: (widths[width], width))
    index = next(i for i, cells in enumerate(top) if _filled(cells) >= usual or _numbers(cells) > 1)
    headed = _filled(top[index][:200]) > max(1, 2 * _numbers(top[index]))
    return (index + 1, top[index]) if headed else (index, [])
