"""Excel workbooks, whose sheets are then read as CSV is."""

import csv
import io
import warnings
import zipfile
from typing import Any

import openpyxl

from kernelrank.core.errors import InputError

MAX_UNPACKED = 2**28
MAX_CELLS = 10_000_000


def read_workbook(data: bytes, source: object) -> dict[str, str]:
    """The text of each visible sheet that holds something, by its name."""
    try:
        if sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(data)).infolist()) > MAX_UNPACKED:
            raise InputError(f"{source} unpacks to over {MAX_UNPACKED >> 20} MiB: save the sheet as CSV")
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions that it does not keep
            book = openpyxl.load_workbook(io.BytesIO(data), data_only=True)
    except InputError:
        raise
    except Exception as error:  # a damaged workbook can fail anywhere in the zip, XML and cell parsers
        raise InputError(
            f"{source} is a zip archive, but no readable .xlsx workbook: unpack it, or save the sheet as CSV"
        ) from error
    texts = {
        sheet.title: _as_csv(sheet, source) for sheet in book.worksheets if sheet.sheet_state == "visible"
    }
    return {name: text for name, text in texts.items() if text.strip(',\n" ')}


def _as_csv(sheet: Any, source: object) -> str:
    if sheet.max_row * sheet.max_column > MAX_CELLS:
        raise InputError(f"{source} has a sheet of over {MAX_CELLS:,} cells: save it as CSV")
    rows = [[_shown(cell) for cell in row] for row in sheet.iter_rows(min_row=1, min_col=1)]
    for merged in sheet.merged_cells.ranges:  # pandas merges an index's repeats downwards
        for row in rows[merged.min_row : merged.max_row]:
            row[merged.min_col - 1] = rows[merged.min_row - 1][merged.min_col - 1]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()


def _shown(cell: Any) -> Any:
    """A cell that shows 96% holds 0.96."""
    percent = type(cell.value) in (int, float) and "%" in cell.number_format
    return f"{cell.value * 100:g}%" if percent else cell.value
