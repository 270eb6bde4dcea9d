"""Reading a user's TOML file, with errors that say where in it the mistake is."""

import difflib
import tomllib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from kernelrank.core.errors import InputError, brief
from kernelrank.core.files import read_bytes
from kernelrank.core.text import decode

T = TypeVar("T")

_KINDS = {str: "text", int: "a whole number", bool: "true or false", list: "a list", dict: "a table"}


def read_toml(path: Path) -> dict[str, Any]:
    # Text copied from a web page has no-break spaces, which look like any other and which TOML refuses.
    text = decode(read_bytes(path), path).replace("\xa0", " ")
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML ({error}): correct it") from error


@contextmanager
def within(place: object) -> Iterator[None]:
    """Put `place` in front of any input error from the block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}", error.field) from error


def suggestion(name: str, known: Collection[str]) -> str:
    if close := difflib.get_close_matches(name, known, 1):
        return f"did you mean {close[0]}?"
    more = f", or {len(known) - 40} more" if len(known) > 40 else ""
    return f"use one of {', '.join(sorted(known)[:40])}{more}" if known else "none is defined"


def only(table: object, *keys: str) -> dict[str, Any]:
    """`table`, if it is one and has no keys but these."""
    if not isinstance(table, dict):
        raise InputError(f"expected a table, not {brief(table)}")
    for key in table:
        if key not in keys:
            raise InputError(f"unknown key {brief(key)}: {suggestion(key, keys)}")
    return table


def get(table: Mapping[str, Any], key: str, kind: type[T], default: T | None = None) -> T:
    """The value of `key`, which is required unless there is a `default`."""
    value = table.get(key, default)
    if value is None:
        raise InputError(f"{key} is missing: add it")
    if type(value) is not kind:
        raise InputError(f"{key} must be {_KINDS[kind]}, not {brief(value)}")
    return value
