"""CSV as people save it, and parquet, as a pandas frame whose columns are parsed when they are asked for."""

import itertools
import json
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date, time, timedelta
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from kernelrank.core.errors import InputError, brief
from kernelrank.formats.categorical import Codes, categorical
from kernelrank.formats.cells import decimal_mark, parse_cells, parse_number, unguard
from kernelrank.formats.rows import TOP, split_rows, top_rows
from kernelrank.formats.text import Unread
from kernelrank.formats.timings.headings import time_heading

MAX_ROWS = 50_000_000
MAX_COLUMNS = 100_000  # a wide table has one for each instance
_BATCH_CELLS = 2**20
_SCALARS = (str, int, float, bytes, date, time, timedelta)
_SUMMARIES = {"total", "sum", "average", "avg", "mean", "geomean", "median"}
CELLS = "kernelrank-cells"  # marks a parquet column whose text is spelled as in CSV; in `attrs`, lists them
PANDAS_ATTRS = "PANDAS_ATTRS"  # the parquet metadata that pandas reads into `attrs`, and writes from them


@dataclass(frozen=True)
class Sheet:
    """A file's table, with what is needed to parse its cells and to name its lines in errors.

    The index of `raw` has each row's line or number. The `spelled` columns hold numbers as text, as CSV does.
    `headed` is false if the file has no header: the names are then `column 1` and so on.
    `unread` lists the lines that do not fit the header.
    """

    source: str
    raw: pd.DataFrame
    delimiter: str = ""
    headed: bool = True
    unread: list[Unread] = field(default_factory=list)
    spelled: Set[str] = frozenset()
    metadata: Mapping[str, object] = field(default_factory=dict)
    _parsed: dict[tuple[str, bool], tuple[Codes, list[Any]]] = field(
        default_factory=dict, init=False, repr=False
    )

    @cached_property
    def names(self) -> list[str]:
        return list(self.raw)

    def __len__(self) -> int:
        return len(self.raw)

    def place(self, row: int | np.integer[Any]) -> str:
        return f"{self.raw.index.name} {self.raw.index[row]}"

    @cached_property
    def _mark(self) -> str:
        # Where commas divide cells, one inside a cell is more often a list, as in "3,3", than a decimal.
        if self.delimiter in (",", ""):
            return "."
        top = (self.raw[name].iloc[:1000] for name in self.names[:200] if name in self.spelled)
        return decimal_mark(itertools.chain(*top)) or {";": ","}.get(self.delimiter, "")

    def parsed(self, name: str, text: bool = False) -> tuple[Codes, list[Any]]:
        """Row `i` holds `values[codes[i]]`. Spelled cells are parsed, unless `text` asks for them as they are."""
        if (name, text) not in self._parsed:
            raw = self.raw[name].array
            try:
                codes, found = raw.factorize(use_na_sentinel=False)
            except (TypeError, NotImplementedError):  # lists have no hash
                codes, found = np.arange(len(raw)), raw
            values = [*map(plain, found)]
            if name in self.spelled:
                values = ["" if v is None else str(v) for v in values]
                # A column of sizes may have thousands separators where one of times has decimal commas.
                mark = (
                    ""
                    if self._mark == "," and not time_heading(name) and "," in "".join(values)
                    else self._mark
                )
                try:
                    values = values if text else parse_cells(values, mark)
                except InputError as error:
                    raise InputError(f"{self.source}, column {brief(name)}: {error}", name) from None
                values = [(unguard(v) if v else None) if isinstance(v, str) else v for v in values]
            self._parsed[name, text] = codes.astype(np.min_scalar_type(len(values))), values
        return self._parsed[name, text]

    def values(self, name: str, text: bool = False) -> list[Any]:
        """What a column holds. A wide table has too many columns to make a `Categorical` of each."""
        return self.parsed(name, text)[1]

    def column(self, name: str, text: bool = False) -> pd.Categorical:
        return categorical(*self.parsed(name, text))

    def frame(self, names: Iterable[str], text: Collection[str] = ()) -> pd.DataFrame:
        """These columns, indexed from 0, and parsed unless they are named in `text`."""
        columns = {name: self.column(name, name in text) for name in names}
        return pd.DataFrame(columns, range(len(self)), copy=False)

    def part(self, names: list[str], rows: Codes, added: Mapping[str, pd.Categorical]) -> "Sheet":
        """These columns of these rows, which may repeat, and more columns that are parsed already."""
        return replace(
            self, raw=self.raw[names].iloc[rows].assign(**added), spelled=self.spelled - added.keys()
        )


def plain(cell: Any) -> Any:
    """A cell as one of the values that a file can hold. A list of scalars is a tuple."""
    if type(cell) in (str, int, float):
        return cell if cell == cell else None  # NaN differs from itself
    cell = cell.tolist() if isinstance(cell, np.generic | np.ndarray) else cell
    if isinstance(cell, list | tuple):
        items = tuple(map(plain, cell))
        return items if all(isinstance(item, int | float | str) for item in items) else str(cell)
    if pd.isna(cell) is True:
        return None
    return cell if isinstance(cell, _SCALARS) else float(cell) if isinstance(cell, Decimal) else str(cell)


def from_arrow(table: pa.Table) -> pd.DataFrame:
    """The columns keep their Arrow types, in which a gap does not turn integers into floats."""
    frame = table.replace_schema_metadata().to_pandas(
        types_mapper=lambda kind: None if pa.types.is_dictionary(kind) else pd.ArrowDtype(kind)
    )
    return frame.set_axis(pd.RangeIndex(1, len(frame) + 1, name="row"))


def read_parquet(data: bytes, source: object) -> Sheet:
    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        check_header(file.schema_arrow.names, file.metadata.num_rows, source)
        texts = [f.name for f in file.schema_arrow if f.type in (pa.string(), pa.large_string())]
        table = pq.ParquetFile(pa.BufferReader(data), read_dictionary=texts).read(use_threads=False)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{source} is a damaged or incomplete parquet file: copy it again") from error
    stored = (table.schema.metadata or {}).items()
    metadata: dict[str, Any] = {
        key.decode(errors="replace"): value.decode(errors="replace") for key, value in stored
    }
    with suppress(KeyError, TypeError, ValueError, RecursionError):  # another program's metadata is no fault
        metadata = json.loads(metadata[PANDAS_ATTRS]) | metadata
    spelled = {*spelled_columns(table), *metadata.get(CELLS, ())}
    return Sheet(str(source), from_arrow(table), spelled=spelled, metadata=metadata)


def spelled_columns(table: pa.Table) -> list[str]:
    return [column.name for column in table.schema if CELLS.encode() in (column.metadata or {})]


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


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _numbers(cells: Sequence[str]) -> int:
    return sum(parse_number(cell.strip().replace(",", ".")) is not None for cell in cells[:200])


def read_csv(text: str, source: object, known: Callable[[str], bool] = lambda name: False) -> Sheet:
    """Find the delimiter and the header, and read the rows below it.

    The header is the row near the top with the most names that the caller says are `known`, else the widest.
    Titles above it, blank rows, comments and repeats of the header are passed over.
    """
    delimiter, _ = top_rows(text, known)
    rows = split_rows(text, delimiter)
    top = list(itertools.islice(rows, TOP))
    if not top:
        raise InputError(f"{source} is empty")
    start, header = _find_header([cells for _, cells in top], known)
    if header and top[start:] and all("=" in cells[0] for cells in (header, top[start][1])):
        raise InputError(
            f"{source} looks like a log of settings, such as {brief(header[0].strip())}, and is no table"
        )
    width = len(header) or Counter(len(cells) for _, cells in top[start:]).most_common(1)[0][0]
    _check_size(0, width, source)
    names = [unguard(cell.strip()) for cell in header] or [""] * width
    if names[0].startswith("#") and len(names[0]) > 1:
        names[0] = names[0].lstrip("# ")
    check_header([name for name in names if name], 0, source)

    lines, batches, cells_so_far, unread = [], [], [], []
    sized = any(_numbers(cells[:1]) for _, cells in top[start : start + 2])
    for line, cells in itertools.chain(top[start:], rows):
        if cells == header or (cells[0].startswith("#") and (len(cells) != width or _filled(cells) == 1)):
            continue
        if len(cells) != width:  # AITER leaves out an empty last `_tag`
            if _filled(cells[width:]) or _filled([name for name in names[len(cells) :] if name != "_tag"]):
                reason = (
                    f"it has {len(cells)} cells, and the {'header has' if header else 'others have'} {width}"
                )
                unread.append(Unread(str(source), f"line {line}", reason))
                continue
            cells = cells[:width] + [""] * (width - len(cells))
        if sized and cells[0].strip().lower() in _SUMMARIES:
            unread.append(Unread(str(source), f"line {line}", "it sums up the other rows"))
            continue
        lines.append(line)
        cells_so_far += cells
        if len(cells_so_far) >= _BATCH_CELLS:
            batches.append(_encode(cells_so_far))
            cells_so_far = []
            _check_size(len(lines), width, source)
    if len(unread) > max(len(lines), 1):
        raise InputError(
            f"{source} looks like a log or a report of a tool that we do not know, as most of its lines are no rows "
            f"of one table ({unread[0].place}: {unread[0].reason}). Save the table alone, as CSV"
        )
    encoded = pa.chunked_array([*batches, _encode(cells_so_far)]).combine_chunks()
    texts = pd.Index(encoded.dictionary.to_numpy(zero_copy_only=False), dtype=object)
    every = pd.Categorical.from_codes(encoded.indices.to_numpy(), texts)
    columns = {
        name or f"column {index + 1}": every[index::width]
        for index, name in enumerate(names)
        if name or any(every[index::width].unique())
    }
    raw = pd.DataFrame(columns, pd.Index(lines, np.int64, name="line"), copy=False)
    return Sheet(str(source), raw, delimiter, bool(header), unread, set(columns))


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
    headed = _filled(top[index][:200]) > max(len(top[index]) > 1, 2 * _numbers(top[index]))
    return (index + 1, top[index]) if headed else (index, [])
