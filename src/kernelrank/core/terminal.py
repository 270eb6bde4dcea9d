"""Text for a terminal: tables, and escapes for what users' files and kernels put into it."""

import io
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import TextIO

# Control codes other than tabs and line ends, marks that reorder text, and halves of surrogate pairs.
_UNSAFE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]|\r(?!\n)")


def printable(text: str) -> str:
    """On one line, with each control character as its escape."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def table(rows: Sequence[Sequence[str]], align: str = "<>") -> str:
    """`align` has `<` or `>` for each column, and its last holds for the rest."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [
        side + str(width) for side, width in zip(align.ljust(len(widths), align[-1]), widths, strict=False)
    ]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in rows)


def escaped(text: str) -> str:
    """With its lines and tabs, but with nothing that a terminal would take for a command."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


class _Escaping(io.TextIOBase):
    """It denies being a terminal, so that libraries add no colours, which would be escaped too."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        self.stream.write(escaped(text))
        return len(text)

    def flush(self) -> None:
        self.stream.flush()

    def close(self) -> None:
        """The stream is not ours to close."""


@contextmanager
def escaped_output() -> Iterator[None]:
    """Escape all that the block writes to stdout and stderr, whichever module or library writes it."""
    with redirect_stdout(_Escaping(sys.stdout)), redirect_stderr(_Escaping(sys.stderr)):
        yield


def raw_stderr() -> TextIO:
    """For a progress bar, which moves the cursor."""
    return sys.stderr.stream if isinstance(sys.stderr, _Escaping) else sys.stderr
