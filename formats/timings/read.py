"""Tell a timing file's format from its content, and read it."""

from pathlib import Path

from kernelrank.core.errors import InputError
from kernelrank.formats.tables import read_csv, read_parquet
from kernelrank.formats.text import PARQUET_MAGIC, decode, read_data
from kernelrank.formats.timings.headings import is_known
from kernelrank.formats.timings.long import read_long
from kernelrank.formats.timings.record import Imported, Options


def read_timings(path: Path, options: Options | None = None) -> list[Imported]:
    """One record for each operation and device in the file."""
    data = read_data(path)
    if data.startswith(PARQUET_MAGIC):
        sheet = read_parquet(data, path)
    else:
        sheet = read_csv(decode(data, path), path, is_known)
    try:
        return read_long(sheet, options or Options())
    except InputError as error:
        raise InputError(f"{path}: {error}", error.field) from None
