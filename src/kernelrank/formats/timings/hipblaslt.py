"""What hipblaslt-bench prints: for each solution a header, a line of values, and lines that name it."""

import re

import pandas as pd

from kernelrank.core.errors import InputError
from kernelrank.formats.tables import Sheet
from kernelrank.formats.text import Unread

_HEADER = re.compile(r"^[ \t]*\[\d+\]:?(transA,transB,.*)", re.MULTILINE)
_SOLUTION = re.compile(r"--Solution (index|name): +(\S+)")
_DEVICE = re.compile(r"Device ID \d+ : (.*) (gfx\w+)\S*")


def is_output(text: str) -> bool:
    return bool(_HEADER.search(text, 0, 100_000))


def require_solutions(text: str) -> None:
    if not _SOLUTION.search(text):
        raise InputError("it does not name the solutions that it timed: run with --print_kernel_info")


def read_output(text: str, source: str) -> Sheet:
    """The block after `Winner:` repeats an earlier one, and is passed over."""
    records: list[dict[str, str]] = []
    lines, unread, devices = [], [], set()
    header: list[str] = []
    record: dict[str, str] = {}
    repeat = False
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if found := _HEADER.match(line):
            header, record = found[1].split(","), {"solution": ""}
        elif header and line:
            cells = [cell.strip() for cell in line.split(",")]
            if len(cells) != len(header):
                reason = f"it has {len(cells)} cells, and the header has {len(header)}"
                unread.append(Unread(source, f"line {number}", reason))
            elif not repeat:
                record.update(zip(header, cells, strict=True))
                records.append(record)
                lines.append(number)
            header, repeat = [], False
        elif found := _SOLUTION.fullmatch(line):
            record["solution"] = found[2]  # the name follows the index, and so replaces it
        elif found := _DEVICE.fullmatch(line):
            devices.add(found.groups())
        elif line.startswith("Winner"):
            repeat = True
        elif line.startswith("Is supported"):  # the next problem starts
            repeat = False
    raw = pd.DataFrame(records, pd.Index(lines, name="line")).fillna("")
    if len(devices) == 1:
        raw["device"], raw["arch"] = devices.pop()
    return Sheet(source, raw, ",", unread=unread, spelled=set(raw))
