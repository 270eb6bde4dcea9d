"""What hipblaslt-bench prints, and its tuning file: for each solution a header, a line of values, and its name."""

import re
from typing import Any

from kernelrank.formats.cells import unquoted
from kernelrank.formats.file import File
from kernelrank.formats.reading import Reading
from kernelrank.formats.rows import split_rows
from kernelrank.formats.timings.columns import STATUS_ROLES
from kernelrank.formats.timings.headings import leaning, role_of
from kernelrank.formats.tools.blas import bench_problem
from kernelrank.formats.tools.kernel_names import knobs_in_name

NAME = "hipBLASLt's output"

_HEADER = re.compile(r"(?m)^[ \t]*(?:\[\d+\]:?(?=transA,transB,)|(?=transA,transB,.*,sou?lution_index))")
_SOLUTION = re.compile(r"--(Solution index|Solution name|kernel name): +(\S+)")
_DEVICE = re.compile(r"Device ID \d+ : (.*) (gfx\w+)\S*")
_VERSION = re.compile(r"(?i)(?:hipBLASLt )?Git Version: *(\S+)")
_IDS = ("solution_index", "solution_name", "kernel_name")


def recognises(file: File) -> bool:
    """A table with columns that the tool never writes, such as a status or a knob, is somebody's own."""
    if not (found := _HEADER.search(file.head)):
        return False
    names = {*file.head[found.end() :].partition("\n")[0].strip().split(",")} - {"splitK"}
    return "[" in found[0] or not any(
        name in ("dtype", "time_us") or role_of(name) in STATUS_ROLES or leaning(name) == "knob"
        for name in names
    )


def read(file: File, reading: Reading) -> None:
    """The block after `Winner:` repeats an earlier one, and is passed over."""
    records: list[tuple[str, dict[str, Any]]] = []
    header: list[str] = []
    record: dict[str, Any] = {}
    devices, repeat, reading.unit = set(), False, "us"
    for number, cells in split_rows(file.text, ","):
        cells, place = [cell.strip() for cell in cells], f"line {number}"
        if cells[0].endswith("transA"):
            header = [
                "transA",
                *(cell.replace("soulution", "solution") for cell in cells[1:]),
            ]  # a release's typo
        elif header and cells[0].upper() in ("N", "T", "C"):
            record = dict(zip(header, map(unquoted, cells), strict=False))
            if len(cells) != len(header):
                reading.refuse(place, f"it has {len(cells)} cells, and the header has {len(header)}")
            elif not repeat:
                records.append((place, record))
            repeat = False
        elif found := _SOLUTION.fullmatch(cells[0]):
            record[found[1].lower().replace(" ", "_")] = found[2]
        elif found := _DEVICE.fullmatch(cells[0]):
            devices.add(found.groups())
        elif found := _VERSION.match(cells[0]):
            reading.ids["Git Version"] = found[1]
        elif cells[0].startswith(("Winner", "Is supported")):  # the second starts the next problem
            repeat = cells[0].startswith("Winner")
    device, arch = devices.pop() if len(devices) == 1 else (None, None)
    for place, record in records:
        with reading.at(place):
            problem, ids = (
                bench_problem(record, reading.defaults),
                {n: str(record[n]) for n in _IDS if n in record},
            )
            if not ids:
                reading.counts.setdefault(problem, 1)
                reading.lacks = "does not name the solutions that it timed: run with --print_kernel_info"
                continue
            label = ids.get("solution_name") or ids.get("kernel_name") or ids["solution_index"]
            ids |= {"kernel_name": ids.get("kernel_name", label)} if "solution_name" in ids else {}
            reading.ids |= {name: str(record[name]) for name in ("compute_type",) if name in record}
            error = record.get("norm_error")
            stated = {
                "device": device,
                "arch": record.get("gcnArchName", arch),
                "cu_count": record.get("CUs"),
            }
            reading.time(
                problem, label, record.get("us"), knobs_in_name(label), ids, err_ratio=error, **stated
            )
    if "solution_index" in header:
        reading.take_as_winners()
