"""Compiled kernels, kept under a hash of everything that went into them."""

import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from kernelrank.core.files import cache_dir, digest, write_bytes, write_json
from kernelrank.core.records.plan import Kernel

_VERSION = 1  # raise it when the same ingredients start to give another record


class CompileError(Exception):
    """One kernel did not compile. The build goes on without the instances that need it."""


def object_path(file: str) -> Path:
    return cache_dir() / "objects" / file


def keep(image: bytes, suffix: str) -> str:
    """Put a code object in the cache, and return its file name."""
    file = digest(image) + suffix
    write_bytes(object_path(file), image)
    return file


def cached(ingredients: object, compile_it: Callable[[], Kernel]) -> tuple[Kernel, bool]:
    """The kernel, and whether it had to be compiled. A damaged entry is compiled again."""
    record = cache_dir() / "kernels" / f"{digest([_VERSION, ingredients])}.json"
    try:
        kernel = Kernel(**json.loads(record.read_bytes()))
        path = object_path(kernel.file)
        if digest(path.read_bytes()) == path.stem:
            return kernel, False
    except (OSError, ValueError, TypeError):
        pass
    kernel = compile_it()
    write_json(record, asdict(kernel))
    return kernel, True
