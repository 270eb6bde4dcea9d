"""Reports on disk: a line for each batch in `<store>/traffic/source=<name>/<UTC day>.jsonl`.

They are kept apart from `datasets/`, so that no revision and no `latest` ever holds a reported time. Writers lock
one source's folder, so nodes that write their own need no lock across nodes. Readers take no lock.
"""

import fcntl
import logging
import os
import re
import secrets
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, cast

import orjson

from kernelrank.core.errors import InputError, KernelrankError, brief
from kernelrank.core.files import check_format, read_json, write_bytes, write_json
from kernelrank.core.records.device import DeviceInfo

if TYPE_CHECKING:
    from kernelrank.serving.traffic.schema import Batch

FORMAT = "kernelrank-traffic"
VERSION = 1

SOURCE = "[A-Za-z0-9][A-Za-z0-9._:@-]{0,127}"
BATCH_ID = "[A-Za-z0-9._:-]{1,64}"
MAX_SHAPES = 1000  # in one batch
MAX_TIMINGS = 1000  # of one shape in one batch
DAYS = 7  # how far back readers look

_WITHDRAWAL_FORMAT = "kernelrank-source-withdrawal"
_WITHDRAWAL = "withdrawn.json"
_DAY_FILES = "????-??-??.jsonl"
_LEADING_ID = re.compile(f'{{"batch":"({BATCH_ID})"'.encode())
_MERGE_ABOVE_BYTES = 4 * 2**20
_REMEMBERED_SOURCES = 4096

log = logging.getLogger(__name__)


def check_source(source: object) -> str:
    if not (isinstance(source, str) and re.fullmatch(SOURCE, source)):
        raise InputError(
            f"{brief(source)} cannot name a source: use up to 128 letters, digits and `._:@-`, as in a host name",
            "source",
        )
    return source


def device_of(batch: "Batch") -> DeviceInfo:
    return DeviceInfo(**batch["device"])  # type: ignore[arg-type]


def _day(days_ago: int = 0) -> str:
    return f"{datetime.now(UTC) - timedelta(days=days_ago):%Y-%m-%d}"


def _header(merged_bytes: int) -> bytes:
    """`id` tells readers that the file was replaced."""
    header = {"format": FORMAT, "version": VERSION, "id": secrets.token_hex(8), "merged_bytes": merged_bytes}
    return orjson.dumps(header) + b"\n"


class Cursor:
    """A reader's place in one file. `restarts` counts how often the file was new, and so read from its start."""

    def __init__(self, path: Path) -> None:
        self.path, self.offset, self.restarts, self.merged_bytes = path, 0, 0, 0
        self._header = b""

    @contextmanager
    def new_lines(self) -> Iterator[Iterator[bytes]]:
        with self.path.open("rb") as file:
            if not self._header or file.readline() != self._header:
                file.seek(0)
                self._restart(file.readline())
            file.seek(self.offset)
            yield self._whole_lines(file)

    def _restart(self, line: bytes) -> None:
        try:
            header = orjson.loads(line)
        except orjson.JSONDecodeError:
            raise InputError(f"{self.path} is damaged: restore it, or move it away") from None
        check_format(header, FORMAT, VERSION, self.path)
        self._header, self.offset, self.merged_bytes = line, len(line), int(header.get("merged_bytes", 0))
        self.restarts += 1

    def _whole_lines(self, file: BinaryIO) -> Iterator[bytes]:
        for line in file:
            if line.endswith(b"\n"):  # else a writer is at work, or was killed
                self.offset += len(line)
                yield line


def batches(lines: Iterable[bytes], path: Path) -> Iterator["Batch"]:
    for line in lines:
        try:
            batch = orjson.loads(line)
        except orjson.JSONDecodeError:
            batch = None
        if isinstance(batch, dict) and batch.keys() >= {"source", "op", "device", "protocol", "shapes"}:
            yield cast("Batch", batch)
        elif not (isinstance(batch, dict) and batch.keys() == {"batch"}):  # a merged batch leaves only its id
            log.warning("a damaged line of %s is left out", path)


def _merged(path: Path, ids: Iterable[bytes]) -> bytes:
    """The file with the launches of each shape added up. Every timing stays, and so does every batch's id."""
    totals: dict[bytes, dict[bytes, Any]] = {}
    parts = [b'{"batch":"%s"}\n' % batch_id for batch_id in sorted(ids)]
    with Cursor(path).new_lines() as lines:
        for batch in batches(lines, path):
            head = {
                name: value for name, value in batch.items() if name not in ("batch", "digests", "shapes")
            }
            shapes, timed = totals.setdefault(orjson.dumps(head), {}), []
            for shape in batch["shapes"]:
                if timings := shape.pop("timings", None):
                    timed.append({"problem": shape["problem"], "launches": 0, "timings": timings})
                if shape["launches"]:
                    none = shape | {"launches": 0}
                    shapes.setdefault(orjson.dumps(none), none)["launches"] += shape["launches"]
            if timed:
                parts.append(
                    orjson.dumps(head | {"digests": batch.get("digests", {}), "shapes": timed}) + b"\n"
                )
    for text, shapes in totals.items():
        summed = list(shapes.values())
        for start in range(0, len(summed), MAX_SHAPES):
            parts.append(
                orjson.dumps(orjson.loads(text) | {"shapes": summed[start : start + MAX_SHAPES]}) + b"\n"
            )
    return _header(sum(map(len, parts))) + b"".join(parts)


def _version(status: os.stat_result) -> object:
    return status.st_ino, status.st_size, status.st_mtime_ns


class _Ids(Cursor):
    """The ids of the batches in a file."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.ids: set[bytes] = set()
        self.version: object = None  # of the file, when it was last read to its end

    def catch_up(self) -> None:
        if (version := _version(self.path.stat())) == self.version:
            return
        restarts = self.restarts
        with self.new_lines() as lines:
            found = {match[1] for line in lines if (match := _LEADING_ID.match(line))}
        if restarts != self.restarts:
            self.ids.clear()
        self.ids |= found
        self.version = version


class Journal:
    """The reports of the store at `root`. Safe across threads and processes."""

    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.root, self.folder = Path(root), Path(root) / "traffic"
        self._ids: dict[str, list[_Ids]] = {}

    def _folder_of(self, source: str) -> Path:
        return self.folder / f"source={check_source(source)}"

    def create(self) -> None:
        """Refuse now a store that cannot be written."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.folder).close()
        except OSError as error:
            raise InputError(
                f"cannot keep reports in {self.root}: {error.strerror}. Name another store"
            ) from error

    def append(self, batch: "Batch") -> bool:
        """The batch is on the disk when this returns. False says that it was there before.

        Its problems must be canonical keys. An id is looked for in the source's two newest files.
        """
        folder = self._folder_of(batch["source"])
        try:
            if not folder.is_dir():
                folder.mkdir(parents=True, exist_ok=True)
            with (folder / ".lock").open("ab", buffering=0) as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                try:
                    return self._append(folder, batch)
                finally:
                    fcntl.flock(
                        lock, fcntl.LOCK_UN
                    )  # closing would leave it held by a child forked meanwhile
        except OSError as error:
            raise KernelrankError(
                f"cannot write reports to {folder}: {error.strerror}. Free some space or name another store"
            ) from error

    def _append(self, folder: Path, batch: "Batch") -> bool:
        path = folder / f"{_day()}.jsonl"
        if not path.exists():
            write_bytes(path, _header(0))
        files = self._ids.get(batch["source"])
        if files is None or files[0].path != path:
            others = sorted(set(folder.glob(_DAY_FILES)) - {path})
            if len(self._ids) >= _REMEMBERED_SOURCES:
                self._ids.clear()
            files = self._ids[batch["source"]] = [_Ids(path), *map(_Ids, others[-1:])]
        for file in files:
            with suppress(FileNotFoundError):  # old days may be deleted at any time
                file.catch_up()
        batch_id, today = batch["batch"].encode(), files[0]
        if any(batch_id in file.ids for file in files):
            return False
        line = orjson.dumps({"batch": batch["batch"]} | batch, option=orjson.OPT_APPEND_NEWLINE)
        with path.open("r+b") as out:
            if out.seek(0, os.SEEK_END) > today.offset:  # the half line of a writer that was killed
                out.truncate(out.seek(today.offset))
            out.write(line)
            out.flush()
            os.fsync(out.fileno())
            today.version = _version(os.fstat(out.fileno()))
        today.ids.add(batch_id)
        today.offset += len(line)
        if today.offset > max(_MERGE_ABOVE_BYTES, 2 * today.merged_bytes):
            write_bytes(path, _merged(path, today.ids))
        return True

    def sources(self) -> list[str]:
        names = (path.name.removeprefix("source=") for path in self.folder.glob("source=*"))
        return sorted(name for name in names if re.fullmatch(SOURCE, name))

    def files(self, source: str, days: int | None = DAYS) -> list[Path]:
        """Those of today and the `days` before, oldest first. None is no limit."""
        since = "" if days is None else _day(min(days, 100_000))
        return sorted(path for path in self._folder_of(source).glob(_DAY_FILES) if path.stem >= since)

    def counted_files(self, days: int | None = DAYS) -> list[Path]:
        """Those of every source that is not withdrawn."""
        sources = [source for source in self.sources() if self.withdrawal(source) is None]
        return [path for source in sources for path in self.files(source, days)]

    def read(self, days: int | None = DAYS, source: str | None = None) -> Iterator["Batch"]:
        """The batches of the sources that are not withdrawn, or of `source` whether it is or not."""
        for path in self.counted_files(days) if source is None else self.files(source, days):
            with suppress(FileNotFoundError), Cursor(path).new_lines() as lines:
                yield from batches(lines, path)

    def withdrawal(self, source: str) -> str | None:
        """The reason for which the source is withdrawn, which may be empty, or None if it is not."""
        path = self._folder_of(source) / _WITHDRAWAL
        return str(read_json(path, _WITHDRAWAL_FORMAT, 1).get("reason", "")) if path.exists() else None

    def known(self, source: str) -> str:
        if source not in (known := self.sources()):
            choices = f"use one of {', '.join(known[:8])}" if known else "it holds no reports"
            raise InputError(f"unknown source {brief(source)} in {self.root}: {choices}", "source")
        return source

    def withdraw(self, source: str, reason: str = "") -> None:
        """Readers pass over all that it has sent and all that it sends, until `restore`."""
        record = {"format": _WITHDRAWAL_FORMAT, "version": 1, "reason": reason}
        write_json(self._folder_of(self.known(source)) / _WITHDRAWAL, record)

    def restore(self, source: str) -> None:
        if self.withdrawal(self.known(source)) is None:
            raise InputError(f"source {source} is not withdrawn: see `kernelrank traffic`", "source")
        (self._folder_of(source) / _WITHDRAWAL).unlink(missing_ok=True)
