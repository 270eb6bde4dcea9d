"""Errors that users read: one line with the cause and the fix, shown without a traceback."""

import importlib
from types import ModuleType


class KernelrankError(Exception):
    """A run failed or a gate refused."""

    exit_code = 1


class InputError(KernelrankError, ValueError):
    """The caller's input is at fault. `field` names the part of it, where one part is."""

    exit_code = 2

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise KernelrankError(
            f"{module} is not installed: run `pip install '.[{extra}]'` in the kernelrank checkout"
        ) from error


def brief(value: object, limit: int = 60) -> str:
    """A user's value as it should appear in a message: quoted, on one line, and short."""
    try:
        text = repr(value)
    except (ValueError, RecursionError):  # an integer of thousands of digits, or deep nesting
        return f"an oversized {type(value).__name__}"
    return text if len(text) <= limit else text[: limit - 3] + "..."


def counted(count: int, noun: str) -> str:
    """`1 row`, or `2,048 rows`."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
