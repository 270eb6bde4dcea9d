"""Text for a terminal: tables, and escapes for what users' files and kernels put into it."""

from collections.abc import Sequence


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
