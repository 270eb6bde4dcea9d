"""What every stored format shares: whole-or-nothing writes, canonical hashes and a version check."""

import hashlib
import json
import os
import secrets
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from kernelrank.core.errors import InputError, KernelrankError, brief


def canonical_json(value: object) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False)


def digest(value: object) -> str:
    """64 bits of SHA-256, as hex, over bytes or over the canonical JSON of anything else."""
    data = value if isinstance(value, bytes) else canonical_json(value).encode()
    return hashlib.sha256(data).hexdigest()[:16]


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a hidden name to write to. It is synced and renamed to `path` only if the block succeeds."""
    scratch = path.with_name(f".{path.name}.{secrets.token_hex(6)}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        with scratch.open("rb") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else str(error)
        raise KernelrankError(
            f"cannot write {path}: {cause}. Free some space or choose a writable place, then run it again"
        ) from error
    finally:
        with suppress(OSError):
            scratch.unlink()


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C and requests to end until the block is over, so that several files change together.

    A signal mask would not do: the signal would go to another thread, such as one of Arrow's.
    """
    if threading.current_thread() is not threading.main_thread():
        yield  # only the main thread may set a handler
        return
    held: list[int] = []
    try:
        with ExitStack() as restore:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                before = signal.signal(number, lambda number, frame: held.append(number))
                restore.callback(signal.signal, number, signal.SIG_DFL if before is None else before)
            yield
    finally:
        for arrived in held:
            signal.raise_signal(arrived)


def write_bytes(path: Path, data: bytes) -> None:
    with atomic_path(path) as scratch:
        scratch.write_bytes(data)


def write_json(path: Path, value: object) -> None:
    write_bytes(path, json.dumps(value, allow_nan=False).encode() + b"\n")


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path") from error


def check_format(header: object, kind: str, newest: int, source: object) -> None:
    """Refuse `header` unless it holds `"format": kind` and a `"version"` that this release reads."""
    if not isinstance(header, Mapping) or header.get("format") != kind:
        raise InputError(f"{source} is not a {kind} file. Check the path")
    version = header.get("version")
    if type(version) is not int or version < 1:
        raise InputError(
            f"{source} must state its version as a number, such as {newest}, not {brief(version)}"
        )
    if version > newest:
        raise InputError(
            f"{source} has format version {brief(version)} and this release reads up to {newest}: "
            "upgrade kernelrank"
        )


def read_json(path: Path, kind: str, newest: int) -> dict[str, Any]:
    """Read one of our versioned JSON files."""
    data = read_bytes(path)
    try:
        value: dict[str, Any] = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({error}): restore it from a copy, or make it again") from error
    check_format(value, kind, newest, path)
    return value


def cache_dir() -> Path:
    """Where rebuildable files go: `$KERNELRANK_CACHE`, else `kernelrank` in the user's cache folder."""
    if chosen := os.environ.get("KERNELRANK_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kernelrank"
