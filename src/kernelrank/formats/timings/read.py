"""Tell a timing file's format from its content, and read it."""

from dataclasses import replace
from pathlib import Path

from kernelrank.core.errors import InputError
from kernelrank.formats import documents
from kernelrank.formats.file import open_file
from kernelrank.formats.tables import Sheet, read_csv, read_parquet
from kernelrank.formats.text import about
from kernelrank.formats.timings import export, find_db, hipblaslt, packed, wide
from kernelrank.formats.timings.columns import is_export
from kernelrank.formats.timings.headings import is_known
from kernelrank.formats.timings.json_records import json_sheet
from kernelrank.formats.timings.known import read_with
from kernelrank.formats.timings.long import read_long
from kernelrank.formats.timings.record import Imported, Options
from kernelrank.formats.tools import tool_of
from kernelrank.hipdnn.timings import read as hipdnn


def read_timings(path: Path, options: Options | None = None) -> list[Imported]:
    """One record for each operation and device in the file, or in the uhd_gen store if it is a folder."""
    options = options or Options()
    try:
        if path.is_dir():
            if not hipdnn.is_store(path):
                raise InputError(f"{path} is a folder, and not a uhd_gen store: name the files in it")
            return hipdnn.read_store(path, options)
        file = open_file(path)
        if tool := tool_of(file):
            return read_with(tool, [file], options)
        content = file.parquet or file.text
        if isinstance(content, str) and documents.is_json(content):
            values = documents.parse_json_values(content)
            if hipdnn.is_json(values):
                return hipdnn.read_json(values, path, options)
            return read_sheet(json_sheet(values, str(path)), options)
        if isinstance(content, str) and hipblaslt.is_output(content):
            hipblaslt.require_solutions(content)
        return read_sheet(open_sheet(content, str(path)), options)
    except UnicodeEncodeError:  # JSON can spell half of a surrogate pair, which parquet cannot store
        raise InputError(f"{path} holds text that is not valid Unicode: correct its \\u escapes") from None
    except InputError as error:
        raise about(path, error) from None


def is_tool_output(text: str) -> bool:
    """Whether `text` holds timings in a tool's own format."""
    return find_db.is_find_db(text) or hipblaslt.is_output(text)


def open_sheet(content: bytes | str, source: str) -> Sheet:
    """Parquet bytes, or text that is a tool's output or CSV."""
    if isinstance(content, bytes):
        return read_parquet(content, source)
    if find_db.is_find_db(content):
        return find_db.read_find_db(content, source)
    if hipblaslt.is_output(content):
        return hipblaslt.read_output(content, source)
    return read_csv(content, source, is_known)


def read_sheet(sheet: Sheet, options: Options) -> list[Imported]:
    if not sheet.headed:
        raise InputError(
            "it has no header: add a line that names the columns, such as m,n,k,instance,time_us"
        )
    if not len(sheet) and not any(map(is_known, sheet.names)):
        raise InputError("it is not a timing table, a find-db or hipdnn_bench's output. Check the path")
    if not len(sheet):
        raise InputError(f"no row could be read from {sheet.unread[0]}" if sheet.unread else "it has no rows")
    if is_export(sheet.names):
        return export.restore(sheet, read_long(sheet, options))
    if hipdnn.is_table(sheet.names):
        return hipdnn.read_table(sheet, options)
    sheet, notes = packed.unpack(sheet, options)
    names = wide.instance_columns(sheet, options)
    imports = wide.read_wide(sheet, names, options) if names else read_long(sheet, options)
    return [replace(imported, notes=[*notes, *imported.notes]) for imported in imports]
