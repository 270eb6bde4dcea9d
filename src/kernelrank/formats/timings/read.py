"""Tell a timing file's format from its content, and read it."""

from dataclasses import replace
from pathlib import Path

from kernelrank.core.errors import InputError
from kernelrank.formats.file import File, open_file, open_files
from kernelrank.formats.tables import Sheet
from kernelrank.formats.text import Unread, about
from kernelrank.formats.timings import export, packed, wide
from kernelrank.formats.timings.columns import is_export
from kernelrank.formats.timings.headings import is_known
from kernelrank.formats.timings.known import read_with
from kernelrank.formats.timings.long import read_long
from kernelrank.formats.timings.record import Imported, Options
from kernelrank.formats.tools import tool_of, triton_cache
from kernelrank.hipdnn.timings import read as hipdnn


def read_timings(path: Path, options: Options | None = None) -> list[Imported]:
    """One record for each operation and device in the file. A folder is a uhd_gen store or Triton's cache."""
    options = options or Options()
    try:
        if not path.is_dir():
            return _read_files(open_files(path), options)
        if hipdnn.is_store(path):
            return hipdnn.read_store(path, options)
        if not (cached := sorted(path.rglob(triton_cache.FILES))):
            raise InputError(
                f"{path} is a folder, but no uhd_gen store or Triton cache: name the files in it"
            )
        return read_with(triton_cache, str(path), map(open_file, cached), options)
    except UnicodeEncodeError:  # JSON can spell half of a surrogate pair, which parquet cannot store
        raise InputError(f"{path} holds text that is not valid Unicode: correct its \\u escapes") from None
    except InputError as error:
        raise about(path, error) from None


def _read_files(files: list[File], options: Options) -> list[Imported]:
    """A workbook's sheets of notes are reported, but a doubt about a column stops it."""
    imports, errors = [], {}
    for file in files:
        try:
            imports += _read_file(file, options)
        except InputError as error:
            errors[file.source] = about(Path(file.source), error)
    for doubt in errors.values():
        if doubt.field or not imports:
            raise doubt
    unread = [Unread(source, "all of it", str(error)) for source, error in errors.items()]
    return [replace(imports[0], unread=[*imports[0].unread, *unread]), *imports[1:]]


def _read_file(file: File, options: Options) -> list[Imported]:
    if file.flatbuffer:
        raise InputError("it looks like a hipDNN graph, which has no timings: give it to `collect --shapes`")
    if tool := tool_of(file):
        return read_with(tool, file.source, [file], options)
    if file.is_json and hipdnn.is_json(file.values):
        return hipdnn.read_json(file.values, Path(file.source), options)
    return read_sheet(file.sheet, options)


def read_sheet(sheet: Sheet, options: Options) -> list[Imported]:
    """A table of no tool that we know."""
    if not sheet.headed:
        raise InputError(
            "it has no header: add a line that names the columns, such as m,n,k,instance,time_us"
        )
    if not len(sheet) and not any(map(is_known, sheet.names)):
        raise InputError("it is neither a timing table nor the output of a tool that we know. Check the path")
    if not len(sheet):
        raise InputError(f"no row could be read from {sheet.unread[0]}" if sheet.unread else "it has no rows")
    if is_export(sheet.names):
        return export.restore(sheet, read_long(sheet, options), options)
    if hipdnn.is_table(sheet.names):
        return hipdnn.read_table(sheet, options)
    sheet, notes = packed.unpack(sheet, options)
    names = wide.instance_columns(sheet, options)
    imports = wide.read_wide(sheet, names, options) if names else read_long(sheet, options)
    return [replace(imported, notes=[*notes, *imported.notes]) for imported in imports]
