"""What the compilers made, kept under a hash of everything that went into it.

An entry holds a compiler's own output and nothing that we conclude from it, and no key holds the path of a
source. So the cache stays right when kernelrank changes, and serves checkouts in different folders.
"""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kernelrank.core.files import cache_dir, digest, write_bytes, write_json

_VERSION = 2  # raise it when the same ingredients start to give another record


class CompileError(Exception):
    """One kernel did not compile. The build goes on without the instances that need it."""


class RepeatableCompileError(CompileError):
    """The source is at fault and not the machine, so the cache keeps the failure."""


class Binary(NamedTuple):
    """`file` is its name in the cache, and `metadata` is what the compiler said beside it."""

    file: str
    image: bytes
    metadata: Mapping[str, int]


def object_path(file: str) -> Path:
    return cache_dir() / "objects" / file


def keep(image: bytes, suffix: str, **metadata: int) -> Binary:
    """Put a code object in the cache."""
    file = digest(image) + suffix
    write_if_changed(object_path(file), image)
    return Binary(file, image, metadata)


def write_if_changed(path: Path, image: bytes) -> None:
    if not path.is_file() or path.read_bytes() != image:
        write_bytes(path, image)


def cached(ingredients: object, compile_it: Callable[[], Binary]) -> tuple[Binary, bool]:
    """The binary, and whether it had to be compiled. A damaged entry is compiled again."""
    path = cache_dir() / "kernels" / f"{digest([_VERSION, ingredients])}.json"
    with suppress(OSError, ValueError, TypeError, LookupError):
        record, checksum = json.loads(path.read_bytes())
        if checksum == digest(record):
            if "error" in record:
                raise CompileError(record["error"])
            image = object_path(record["file"]).read_bytes()
            if record["file"].startswith(digest(image)):
                return Binary(record["file"], image, record["metadata"]), False

    def save(**record: object) -> None:
        write_json(path, [record, digest(record)])

    try:
        binary = compile_it()
    except RepeatableCompileError as error:
        save(error=str(error))
        raise
    save(file=binary.file, metadata=binary.metadata)
    return binary, True
