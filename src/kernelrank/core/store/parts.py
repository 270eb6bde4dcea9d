"""A revision's parquet files, and merging them while others read and write.

A file holds one part, or several if it is a merged one, whose metadata then lists each part with its number of
rows. Readers take every part once, from whichever file has it. A file is deleted only after another holds all
its parts and more. So any number of writers, readers and compactors may run, or be killed, without a lock.
"""

import errno
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from kernelrank.core.errors import InputError, KernelrankError
from kernelrank.core.files import atomic_path, check_format, digest
from kernelrank.core.records.measurement import Status
from kernelrank.core.store.rows import FORMAT, SCHEMA, VERSION

MERGED_ROWS = 2**20  # what a compactor holds in memory, about 200 MB

_PREFIX, _MERGED, _SUFFIX = "part-", "part-merged-", ".parquet"
_HOLDS = b"parts"
_NEVER_NULL = ("row_id", "problem", "instance", "status")
_FILES_AT_ONCE = 256  # small tables waste memory until they are joined
_READERS = 4  # a shared file system is slow to open a file, and not to read it
_LISTINGS = 20
_ABANDONED_AFTER_S = 3600  # no write takes this long, and no node's clock is this far off


class _File(NamedTuple):
    """`holds` gives the rows of each part, in the file's order. `rows` is None if no column was asked for."""

    name: str
    holds: dict[str, int]
    rows: pa.Table | None


@dataclass(frozen=True)
class Compaction:
    """`leftovers` counts the unfinished files of killed writers that were removed."""

    files_before: int
    files_after: int
    leftovers: int


def _listing(folder: Path) -> set[str]:
    try:
        names = os.listdir(folder)  # noqa: PTH208 (thousands of Paths are slow to make)
    except (FileNotFoundError, NotADirectoryError):
        return set()
    return {name for name in names if name.startswith(_PREFIX) and name.endswith(_SUFFIX)}


def _part_of(name: str) -> str:
    return name[len(_PREFIX) : -len(_SUFFIX)]


def _validate(rows: pa.Table, columns: Sequence[str], count: int) -> None:
    """Checksums cover the pages' data. Damage to a page's header or to the footer shows only in what is read."""
    if len(rows) != count or list(rows.schema) != [SCHEMA.field(name) for name in columns]:
        raise ValueError("its rows are not as it describes them")
    rows.validate(full=True)
    if any(rows[name].null_count for name in _NEVER_NULL if name in columns):
        raise ValueError("values are missing")


def _open(path: Path, columns: Sequence[str]) -> _File | None:
    """None if the file is no longer there."""
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            stated, count = file.metadata.metadata or {}, file.metadata.num_rows
            header = {
                "format": stated.get(b"format", b"").decode(),
                "version": int(stated.get(b"version", 0)),
            }
            if header["format"] != FORMAT or header["version"] == 0:
                raise ValueError("it does not name its format")
            check_format(header, FORMAT, VERSION, path)
            merged = path.name.startswith(_MERGED)
            holds = dict(json.loads(stated[_HOLDS])) if merged else {_part_of(path.name): count}
            rows = file.read(columns, use_threads=False).replace_schema_metadata() if columns else None
        if sum(holds.values()) != count:
            raise ValueError("its parts are not as it describes them")
        if rows is not None:
            _validate(rows, columns, count)
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError, LookupError, TypeError) as error:
        code = getattr(error, "errno", None)
        if code in (errno.ENOENT, errno.ESTALE):
            return None
        if code:
            raise KernelrankError(
                f"cannot read {path}: {os.strerror(code)}. Fix that and run it again"
            ) from error
        raise InputError(
            f"{path} is damaged: restore it, or move it away and collect its rows again"
        ) from error
    return _File(path.name, holds, rows)


def _visit(folder: Path, opener: Callable[[Path], _File | None]) -> Iterator[list[_File]]:
    """Batches of files that hold every part written before the call, whatever compactors do meanwhile."""
    listed, seen = _listing(folder), set[str]()
    with ThreadPoolExecutor(_READERS) as pool:
        for _ in range(_LISTINGS):
            names = sorted(listed - seen, key=lambda name: (not name.startswith(_MERGED), name))
            for start in range(0, len(names), _FILES_AT_ONCE):
                paths = [folder / name for name in names[start : start + _FILES_AT_ONCE]]
                files = [file for file in pool.map(opener, paths) if file]
                seen.update(file.name for file in files)
                yield files
            # A listing made during a compaction can miss both a merged file and the files that it replaced.
            gone, listed = listed - seen, _listing(folder)
            if not gone and not any(name.startswith(_MERGED) for name in listed - seen):
                return
            if gone & listed:  # a network file system may still list it
                time.sleep(0.1)
    raise KernelrankError(
        f"{folder / min(gone or listed)} is listed but cannot be opened: restore it, or run the command again"
    )


def _new_rows(files: Iterable[_File], taken: dict[str, int]) -> Iterator[pa.Table]:
    """The rows of those parts that are not in `taken`, to which they are added."""
    for _, holds, rows in files:
        assert rows is not None
        if taken.keys().isdisjoint(holds):
            yield rows
        else:
            start = 0
            for part, count in holds.items():
                if part not in taken:
                    yield rows.slice(start, count)
                start += count
        taken.update(holds)


def _joined(tables: Iterable[pa.Table], columns: Sequence[str]) -> pa.Table:
    empty = SCHEMA.remove_metadata().empty_table().select(columns)
    return pa.concat_tables([empty, *tables]).unify_dictionaries().combine_chunks()


def read(folder: Path, columns: Sequence[str]) -> pa.Table:
    taken: dict[str, int] = {}
    batches = _visit(folder, lambda path: _open(path, columns))
    rows = _joined([_joined(_new_rows(files, taken), columns) for files in batches], columns)
    return rows.replace_schema_metadata(SCHEMA.metadata)


def locate(folder: Path) -> dict[str, str]:
    """For each part, a file that holds it. Only merged files are opened."""

    def opener(path: Path) -> _File | None:
        return (
            _open(path, ())
            if path.name.startswith(_MERGED)
            else _File(path.name, {_part_of(path.name): 0}, None)
        )

    return {part: file.name for files in _visit(folder, opener) for file in files for part in file.holds}


def read_part(folder: Path, part: str) -> pa.Table | None:
    for _ in range(_LISTINGS):
        if (name := locate(folder).get(part)) is None:
            break
        if file := _open(folder / name, SCHEMA.names):
            return _joined(_new_rows([file], {p: 0 for p in file.holds if p != part}), SCHEMA.names)
    return None


def count_files(folder: Path) -> int:
    return len(_listing(folder))


def write(folder: Path, part: str, rows: pa.Table) -> None:
    if Status.WINNER in pc.unique(rows["status"].cast(pa.string())).to_pylist():
        rows = rows.replace_schema_metadata({**rows.schema.metadata, b"version": str(VERSION)})
    with atomic_path(folder / f"{_PREFIX}{part}{_SUFFIX}") as scratch:
        pq.write_table(rows, scratch, compression="zstd", write_page_checksum=True)


def compact(folder: Path, most_rows: int = MERGED_ROWS) -> Compaction:
    """Merge small files into files of up to `most_rows`. Every row stays, with its id, withdrawn or not."""
    before = count_files(folder)
    files = [file for batch in _visit(folder, lambda path: _open(path, ())) for file in batch]
    for group in _groups(files, most_rows):
        if len(group) > 1:
            _merge(folder, group)
    leftovers = 0
    for path in folder.glob(".*.tmp"):
        with suppress(FileNotFoundError):
            if time.time() - path.stat().st_mtime > _ABANDONED_AFTER_S:
                path.unlink()
                leftovers += 1
    return Compaction(before, count_files(folder), leftovers)


def _groups(files: Iterable[_File], most_rows: int) -> list[list[str]]:
    """Files that share a part, as a killed or a concurrent compactor leaves them, go together."""
    groups: list[list[str]] = []
    group_of: dict[str, list[str]] = {}
    room = -1
    for name, holds, _ in sorted(files, key=lambda file: (-len(file.holds), file.name)):
        group = next((group_of[part] for part in holds if part in group_of), None)
        if group is None:
            if (count := sum(holds.values())) > room:
                groups.append([])
                room = most_rows
            group, room = groups[-1], room - count
        group.append(name)
        group_of |= dict.fromkeys(holds, group)
    return groups


def _merge(folder: Path, names: Sequence[str]) -> None:
    taken: dict[str, int] = {}
    tables, sources = [], []
    for start in range(0, len(names), _FILES_AT_ONCE):
        opened = (_open(folder / name, SCHEMA.names) for name in names[start : start + _FILES_AT_ONCE])
        files = [file for file in opened if file]  # another compactor has taken the others
        tables.append(_joined(_new_rows(files, taken), SCHEMA.names))
        sources += [file.name for file in files]
    if len(taken) < 2:
        return
    # Equal sets of parts get one name, so two compactors never delete each other's only copy.
    part = f"{_MERGED.removeprefix(_PREFIX)}{digest(sorted(taken))}"
    metadata = {**SCHEMA.metadata, _HOLDS: json.dumps(list(taken.items()))}
    write(folder, part, _joined(tables, SCHEMA.names).replace_schema_metadata(metadata))
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)  # or a power cut could keep the deletions and lose the new name
    finally:
        os.close(descriptor)
    for name in sources:
        if _part_of(name) != part:
            (folder / name).unlink(missing_ok=True)
