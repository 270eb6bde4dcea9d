"""CUTLASS's profiler: its CSV, alone or at the end of what it prints, else the blocks that it prints."""

import re
from collections.abc import Iterator

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.measurement import Status
from kernelrank.core.records.problem import Problem
from kernelrank.formats.cells import squash, unquoted
from kernelrank.formats.convolutions import conv_problems
from kernelrank.formats.fields import Defaults
from kernelrank.formats.file import File
from kernelrank.formats.gemms import gemm_problem
from kernelrank.formats.reading import Reading, Row
from kernelrank.formats.tools.kernel_names import knobs_in_name

NAME = "the output of CUTLASS's profiler"

_HEADER = re.compile(r"(?im)^.{0,300}OperationKind\W{1,5}Operation\W{1,5}Disposition.*")
_BLOCK = re.compile(r"Problem ID: \d+\s+Provider: ")
_GEMM = {name: name for name in ("m", "n", "k", "lda", "ldb", "ldc")} | {"batch_count": "batch"}
_CONV = {
    "g": "groups",
    "d": "di",
    "h": "hi",
    "w": "wi",
    "t": "z",
    "r": "y",
    "s": "x",
    "z": "do",
    "p": "ho",
    "q": "wo",
}
_CONV |= {f"{name}_{axis}": f"{name}_{axis}" for name in ("pad", "stride", "dilation") for axis in "dhw"}
_CONV |= {"n": "n", "c": "c", "k": "k", "conv_kind": "direction"}
_BUILT_IN: tuple[str, ...] = ("op_class", "accum", "stages", "iterator_algorithm")
_BUILT_IN += tuple(f"{name}_{axis}" for name in ("cta", "cluster", "warps", "inst") for axis in "mnk")
# One kernel runs with any of these, so they join its label unless they have these values.
_AT_LAUNCH = {"split_k_slices": 1, "split_k_mode": "serial", "raster_order": "heuristic", "swizzle_size": 1}
_ROLES = dict.fromkeys((*_BUILT_IN, *_AT_LAUNCH), "knob") | dict.fromkeys(
    ("OperationKind", "beta"), "problem"
)
_ROLES |= dict.fromkeys(("Operation", "Provider"), "instance") | dict.fromkeys(
    ("Disposition", "Status"), "status"
)
_ROLES |= {"Runtime": "time_ms"}
_NOT_RUN = re.compile(
    "notrun|notsupported|invalidproblem|misaligned|archmismatch|invalidlayout|invaliddatatype"
)


def recognises(file: File) -> bool:
    if file.header_with("operationkind", "disposition", "runtime"):
        return True
    return "OperationKind" in file.text and bool(_BLOCK.search(file.text) or _HEADER.search(file.text))


def _table(file: File, reading: Reading) -> Iterator[tuple[str, Row]]:
    sizes = (*_GEMM, *"ABCD") if file.header_with("m") else (*_CONV, "Activation", "Output")
    return reading.rows(file, _ROLES | dict.fromkeys(sizes, "problem"))


def _rows(file: File, reading: Reading) -> Iterator[tuple[str, Row]]:
    """Each run, and each kind of operation, has a header of its own. A table in a log ends at an empty line."""
    starts, printed = [header.start() for header in _HEADER.finditer(file.text)], _BLOCK.search(file.text)
    for start, end in zip(starts, [*starts[1:], None], strict=False):
        log = re.search(r"\n\s*(=====|Problem ID:)", file.text[start:end])
        yield from _table(file.part(start, start + log.start() if log else end), reading)
    if not starts and not printed:
        yield from _table(file, reading)
    blocks: list[tuple[str, Row]] = []
    for place, line in file.lines() if printed and not starts else ():
        blocks += [(place, {})] * line.startswith("Problem ID:")
        for name, value in (
            re.findall(r"^(\w+): +(.+?)(?: +ms)?$", line) + re.findall(r"--(\w+)=(\S+)", line)
            if blocks
            else ()
        ):
            blocks[-1][1][name] = unquoted(value)
    yield from blocks


def _tensor(row: Row, name: str) -> tuple[str, str]:
    dtype, colon, layout = str(row.get(name, "")).partition(":")
    if not colon:
        raise InputError(f"its {name} is not a type and a layout, such as f16:row")
    return dtype.replace("tf32", "f32"), layout


def _problem(row: Row, defaults: Defaults) -> tuple[Problem, str]:
    """Also what no problem states, but changes the work."""
    kind, added = str(row.get("OperationKind")).lower(), f"beta={row['beta']}" if row.get("beta") else ""
    if kind in ("conv2d", "conv3d"):
        fields = {ours: row[theirs] for theirs, ours in _CONV.items() if theirs in row}
        dtype, layout = _tensor(row, "Output" if row.get("conv_kind") == "dgrad" else "Activation")
        return conv_problems(
            fields | {"dtype": dtype, "layout": layout, "spatial_dims": int(kind[4])}, defaults
        )[0], added
    if kind != "gemm":
        raise InputError(f"{brief(kind)} is not a dense GEMM or a convolution")
    fields = {ours: row[theirs] for theirs, ours in _GEMM.items() if theirs in row}
    fields["dtype"], a_order = _tensor(row, "A")
    fields["dtype_b"], b_order = _tensor(row, "B")
    fields["dtype_c"], order = _tensor(row, "D" if "D" in row else "C")
    fields["trans"] = "".join({"row": "T", "column": "N"}.get(side, side) for side in (a_order, b_order))
    return gemm_problem(fields, defaults), " ".join(
        filter(None, [added, "row-major output" * (order == "row")])
    )


def _status(row: Row) -> tuple[Status | None, str]:
    disposition, status = (squash(str(row.get(name, ""))) for name in ("Disposition", "Status"))
    if disposition in ("passed", "notverified") and status in ("success", ""):
        return None, ""
    reason = f"Disposition is {row.get('Disposition')}, and Status is {row.get('Status')}"
    if _NOT_RUN.search(disposition + status):
        return Status.SKIPPED, reason
    if disposition not in ("incorrect", "failed", "passed", "notverified"):
        raise InputError(f"its Disposition {brief(row.get('Disposition'))} is not known")
    return Status.WRONG if disposition == "incorrect" else Status.FAILED, reason


def read(file: File, reading: Reading) -> None:
    reading.unit = "ms"
    for place, row in _rows(file, reading):
        with reading.at(place):
            (problem, inputs), (status, reason) = _problem(row, reading.defaults), _status(row)
            provider = str(row.get("Provider", "CUTLASS"))
            if re.match(
                "(?i)cublas|cudnn|reference", provider
            ):  # the row keeps the name of the kernel that it is compared with
                label, knobs = provider, {}
            else:
                name = str(row.get("Operation", ""))
                knobs = knobs_in_name(name) | {
                    key: row[key] for key in (*_BUILT_IN, *_AT_LAUNCH) if key in row
                }
                unusual = [
                    f"{key}={row[key]}" for key, usual in _AT_LAUNCH.items() if row.get(key, usual) != usual
                ]
                label = ",".join([name, *unusual])
            reading.time(
                problem, label, row.get("Runtime"), knobs, status=status, reason=reason, inputs=inputs
            )
