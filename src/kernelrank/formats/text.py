"""Users' files as bytes and as text: compression, JSON, and the limit on size."""

import bz2
import gzip
import io
import json
import logging
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelrank.core.errors import InputError, brief
from kernelrank.core.text import decode

MAX_BYTES = 2**30  # a CSV of five million measurements; parquet has no such limit
PARQUET_MAGIC = b"PAR1"

_OPENERS: dict[bytes, Callable[[io.BytesIO], io.BufferedIOBase]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\x00": lzma.open,
}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a workbook: unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an older or encrypted Excel workbook: save it as .xlsx or CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd: unpack it",
    b"SQLite format 3": "an SQLite database: export the table as CSV",
    b"version https://git-lfs": "a Git LFS pointer: run `git lfs pull`",
}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Unread:
    """A part of a file that was not read. `place` is, for example, `line 7` or `row 12`."""

    source: str
    place: str
    reason: str

    def __str__(self) -> str:
        return f"{self.source}, {self.place}: {self.reason}"


def about(path: Path, error: InputError) -> InputError:
    """`error`, naming the file once."""
    named = re.search(rf"(^|\s){re.escape(str(path))}[\s,:./]", str(error))
    return error if named else InputError(f"{path}: {error}", error.field)


def read_data(path: Path) -> bytes:
    """The file's content, unpacked if it is gzip, bzip2 or xz. `-` is standard input."""
    try:
        if str(path) == "-":
            data = sys.stdin.buffer.read(MAX_BYTES + 1)
        else:
            with path.open("rb") as file:
                if file.peek(4).startswith(PARQUET_MAGIC):
                    return file.read()
                _check_size(path.stat().st_size, path)
                data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path") from error
    for magic, opener in _OPENERS.items():
        if data.startswith(magic):
            try:
                data = opener(io.BytesIO(data)).read(MAX_BYTES + 1)
            except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
                raise InputError(f"{path} is a damaged archive ({error}): copy it again") from error
    _check_size(len(data), path)
    return data


def _check_size(size: int, path: Path) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"{path} is over the limit of {MAX_BYTES >> 20:,} MiB of text: split it, or use parquet"
        )


def as_text(data: bytes, source: object) -> str:
    for magic, what in _OTHER_FORMATS.items():
        if data.startswith(magic):
            raise InputError(f"{source} is {what}")
    return decode(data, source)


def read_text(path: Path) -> str:
    return as_text(read_data(path), path)


def _distinct_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for name, value in pairs:
        if record.setdefault(name, value) is not value and record[name] != value:
            raise InputError(f"the key {brief(name)} is given twice, with different values: remove one")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_distinct_keys)


def parse_json(text: str) -> Any:
    """Like `json.loads`, but a key with two values is an error, and every error is an InputError."""
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, " * ("\n" in text.strip()) + f"column {error.colno}"
        raise InputError(f"invalid JSON at {place}: {error.msg}") from None
    except RecursionError:
        raise InputError("the JSON nests too deeply: flatten it") from None
    except InputError:
        raise
    except ValueError:
        raise InputError("the JSON holds a number of thousands of digits: correct it") from None


def report_unread(unread: Sequence[Unread], limit: int | None = 20) -> None:
    """Warn of what was not read: a line for each reason, with its places. None lists every reason."""
    places: dict[tuple[str, str], list[str]] = {}
    for entry in unread:
        places.setdefault((entry.source, entry.reason), []).append(entry.place)
    for (source, reason), where in list(places.items())[:limit]:
        unit = where[0].partition(" ")[0] + " "
        shown = [place.removeprefix(unit) for place in where[:limit]]
        several = len(where) > 1 or "-" in where[0]
        shown[0] = where[0].replace(" ", "s ", 1) if several and unit in ("line ", "row ") else where[0]
        more = f" and {len(where) - len(shown):,} more" * (len(where) > len(shown))
        log.warning("%s, %s%s: not read: %s", source, ", ".join(shown), more, reason)
    if limit is not None and len(places) > limit:
        rest = sum(map(len, list(places.values())[limit:]))
        log.warning("%s more were not read, for other reasons", f"{rest:,}")
