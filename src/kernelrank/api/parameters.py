"""The parameters of the Python functions: checking them, and naming them in messages in place of flags."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral

from kernelrank.core.errors import InputError, KernelrankError, brief
from kernelrank.core.records.dtypes import canonical_dtype
from kernelrank.core.records.operation import Operation
from kernelrank.core.terminal import escaped
from kernelrank.formats.timings.record import Options

_FLAGS = (
    "again|budget|cache|catalog|device|dtype|holdout|inherit|layout|max-nodes|max-terms|max-trees"
    "|op|pool|rules|store|unit|warm-from"
)
_COLUMN = r"""--column (['"])(.+?)="""
# Readers, devices and the trainer word their advice for the command line. In order of application.
_REWORDINGS = (
    (_COLUMN + r"knob\1", r"\1\2\1 in knobs="),
    (_COLUMN + r"problem\1", r"\1\2\1 in problem="),
    (_COLUMN + r"([num]?s)\1", r"time=\1\2\1, unit='\3'"),
    (_COLUMN + r"(\w+)\1", r"columns={\1\2\1: '\3'}"),
    (r"--column NAME=us", "time=NAME"),
    (r"--column NAME=instance", "instance=NAME, or pass knobs="),
    (r"--column NAME=problem", "problem=[NAME, ...]"),
    (r"--column NAME=(\w+)", r"columns={NAME: '\1'}"),
    (r"--(column|role|instance)\b", r"--\1s"),
    (r"--(device|dtype|inherit) (cpu|bf16|[0-9a-f]{16})\b", r"\1='\2'"),
    (r"frame\.revision\.json is missing", "it has only the columns of an export"),
    (r"pass --winners", "add a column status='winner'"),
    (r"--op NAME", "op=NAME"),
    (r"--pool\b", "pool=True"),
    (r"--arch or |(?<=correct the )flag", lambda found: "argument" * (found[0] == "flag")),
    (rf"(?<!\S)--({_FLAGS}|columns|roles|instances)\b", lambda found: found[1].replace("-", "_") + "="),
)


def reworded(message: str) -> str:
    for pattern, replacement in _REWORDINGS:
        message = re.sub(pattern, replacement, message)
    return escaped(message)


class _Rewording(logging.Handler):
    """Rewords each record before the caller's own handlers get it."""

    def emit(self, record: logging.LogRecord) -> None:
        record.msg, record.args = reworded(record.getMessage()), ()
        handlers = logging.getLogger("kernelrank").handlers + logging.getLogger().handlers
        last = logging.lastResort  # which logging itself uses only if it finds no handler at all
        alone = handlers[:1] == [self] and all(isinstance(handler, _Rewording) for handler in handlers)
        if alone and last and record.levelno >= last.level:
            last.handle(record)


@contextmanager
def naming_parameters() -> Iterator[None]:
    """Within the block, errors and warnings name parameters where a command's would name flags."""
    log, handler = logging.getLogger("kernelrank"), _Rewording()
    log.handlers = [handler, *log.handlers]
    try:
        yield
    except KernelrankError as error:
        error.args = (reworded(str(error)),)
        raise
    finally:
        log.removeHandler(handler)


def refused(parameter: str, expected: str, value: object) -> InputError:
    shown = brief(value) if isinstance(value, str | float | int | None) else f"a {type(value).__name__}"
    return InputError(f"{parameter} must be {expected}, not {shown}", parameter)


def operation(op: object) -> Operation | None:
    """What `op=` gives. A name stands for an operation that declares nothing. Every `op` passes through here."""
    if not isinstance(op, str | Operation | None) or op == "":
        raise refused("op", "an operation's name or a kernelrank.Operation", op)
    return Operation(op) if isinstance(op, str) else op


def defaults(op: object, dtype: object, layout: object) -> Options:
    """What fills in for a frame or a file that does not state it."""
    name = None if dtype is None else canonical_dtype(str(dtype).removeprefix("torch."))
    if dtype is not None and not name:
        raise refused("dtype", "a data type, such as 'bf16'", dtype)
    stated = operation(op)
    return Options(
        op=stated.name if stated else None, dtype=name, layout=None if layout is None else str(layout)
    )


def one_of(parameter: str, value: object, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise refused(parameter, f"one of {', '.join(map(repr, choices))}", value)
    return value


def whole(parameter: str, value: object, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) < 10**9:
        raise refused(parameter, f"a whole number from {least} to 999,999,999", value)
    return int(value)


def names(parameter: str, value: object) -> list[str] | None:
    """One name, or several."""
    if value is not None and not isinstance(value, Iterable):
        raise refused(parameter, "a list of names", value)
    return None if value is None else [value] if isinstance(value, str) else list(map(str, value))
