"""What the compilers made, kept under a hash of everything that went into it.

A compile's entry holds the compiler's own output and nothing that we conclude from it, and does not depend on
where the source lies. So the cache stays right when kernelrank changes, and serves checkouts in different folders.
"""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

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


def _record_path(ingredients: object) -> Path:
    return cache_dir() / "kernels" / f"{digest([_VERSION, ingredients])}.json"


def recall(ingredients: object) -> dict[str, Any]:
    """The record that `remember` saved, or an empty one if it is missing or damaged."""
    with suppress(OSError, ValueError, TypeError):
        record, checksum = json.loads(_record_path(ingredients).read_bytes())
        if checksum == digest(record):
            return dict(record)
    return {}


def remember(ingredients: object, **record: object) -> None:
    write_json(_record_path(ingredients), [record, digest(record)])


def cached(ingredients: object, compile_it: Callable[[], Binary]) -> tuple[Binary, bool]:
    """The binary, and whether it had to be compiled. A damaged entry is compiled again."""
    if "error" in (record := recall(ingredients)):
        raise CompileError(record["error"])
    with suppress(OSError, KeyError):
        image = object_path(record["file"]).read_bytes()
        if record["file"].startswith(digest(image)):
            return Binary(record["file"], image, record["metadata"]), False
    try:
        binary = compile_it()
    except RepeatableCompileError as error:
        remember(ingredients, error=str(error))
        raise
    remember(ingredients, file=binary.file, metadata=binary.metadata)
    return binary, True
