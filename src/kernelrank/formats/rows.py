"""The rows of delimited text, as the `csv` module splits them."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress

from kernelrank.core.errors import InputError
from kernelrank.formats.text import MAX_BYTES

TOP = 100  # lines among which a table's header is
_END = "\uffff"  # a last line, which a quote that is never closed takes into its cell

csv.field_size_limit(MAX_BYTES)  # a profiler's report lists a thousand kernels in one cell


def split_rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold something, each with the number of its first line."""
    if delimiter == " ":
        text = re.sub(r"(?m)[ \t]+$", "", text).replace("\t", " ")
    lines = (line[0] for line in re.finditer(r".*\n|.+", text))  # StringIO would hold four bytes a character
    reader = csv.reader(itertools.chain(lines, [_END]), delimiter=delimiter, skipinitialspace=True)
    line = 1
    for cells in reader:
        if cells and cells[-1].endswith(_END):
            if cells != [_END]:
                raise InputError(f"line {line} opens a quote that is never closed: close it")
        elif cells and (cells[0].strip() or "".join(cells).strip()):
            yield line, cells
        line = reader.line_num + 1


def top_rows(text: str, known: Callable[[str], bool]) -> tuple[str, list[list[str]]]:
    """The delimiter and the first rows. It is the one that gives the most `known` headings, then equal rows."""
    head = "\n".join(text[: 2**22].lstrip("\n").split("\n", TOP)[:TOP])
    stated = re.match(r'"?sep=(.)"?\n', head)  # Excel's own hint
    tops: dict[str, list[list[str]]] = {delimiter: [] for delimiter in (stated[1] if stated else "\t;|, ")}
    for delimiter, rows in tops.items():
        with suppress(InputError):  # the head may end inside a cell
            rows.extend(cells for _, cells in split_rows(head, delimiter))

    def fit(delimiter: str) -> tuple[int, int]:
        rows = [cells for cells in tops[delimiter] if len(cells) > 1]
        names = max((sum(map(known, cells[:200])) for cells in rows), default=0)
        return names * (names > 1), max(Counter(map(len, rows)).values(), default=0)

    best = stated[1] if stated else max("\t;|,", key=fit)
    best = best if stated or fit(best)[1] else " "
    return best, tops[best]
