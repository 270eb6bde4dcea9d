"""Tell a shape list's format from its content, and read it."""

import re
from collections.abc import Callable, Collection, Iterable
from functools import cache, partial
from os import PathLike
from pathlib import Path

from kernelrank.core.errors import InputError
from kernelrank.core.progress import Progress
from kernelrank.formats import documents
from kernelrank.formats.file import open_file
from kernelrank.formats.problems import Defaults
from kernelrank.formats.reading import Reading
from kernelrank.formats.shapes import commands
from kernelrank.formats.shapes.record import Shapes
from kernelrank.formats.shapes.suites import Suite
from kernelrank.formats.text import about, parse_json
from kernelrank.formats.tools import tool_of
from kernelrank.hipdnn.graphs.graph import graph_to_problem, is_graph, parse_graph

_SUFFIXES = (
    ".json",
    ".jsonl",
    ".txt",
    ".log",
    ".csv",
    ".tsv",
    ".yaml",
    ".yml",
    ".parquet",
    ".sh",
    ".fb",
    ".bin",
)
_FLOW_ENTRY = re.compile(r"- *\{.*\}$")
_PROFILE_ENTRY = re.compile(r"- \{ *(rocblas_)?function:")  # a launcher may put a rank before it
_NO_COMMAND = "no command there"


def read_shapes(
    paths: Iterable[str | PathLike[str]],
    op: str | None = None,
    dtype: str | None = None,
    layout: str | None = None,
    *,
    fields: Collection[str] = (),
    own: bool = False,
) -> Shapes:
    """`op`, `dtype` and `layout` fill in what a file leaves out. A folder stands for the shape lists in it.

    `fields` are those that the operation is known to have, which tells a size named `count` from a repeat count.
    `own` says that `op` is a catalog's name, and no spelling of a convolution or a GEMM.
    What cannot be read is listed in the result, but a path that gives no problem at all is an error.
    """
    shapes = Shapes()
    for path in map(Path, paths):
        files = sorted(p for p in path.rglob("*") if p.suffix in _SUFFIXES) if path.is_dir() else [path]
        readings = [
            _read_file(file, Defaults(op, dtype, layout, fields, own), file != path) for file in files
        ]
        unread = [entry for reading in readings for entry in reading.unread]
        if not any(reading.counts for reading in readings):
            first = min(unread, key=lambda entry: entry.reason == _NO_COMMAND, default=None)
            raise InputError(
                f"no problem could be read from {first}" if first else f"{path} holds no problems"
            )
        shapes.unread += unread
        for reading in readings:
            shapes.notes += [f"{reading.source}: {note}" for note in reading.defaults.remarks()]
            for problem, count in reading.counts.items():
                shapes.counts[problem] = shapes.counts.get(problem, 0) + count
    return shapes


def _read_file(path: Path, defaults: Defaults, among_others: bool) -> Reading:
    reading = Reading(str(path), defaults)
    try:
        file = open_file(path)
        if file.flatbuffer:
            reading.count([graph_to_problem(parse_graph(file.flatbuffer), file.flatbuffer, defaults.op)])
        elif tool := tool_of(file):
            tool.read(file, reading)
        else:
            _read_content(file.parquet or file.text, reading)
    except InputError as error:
        if not among_others:
            raise about(path, error) from None
        reading.refuse("all of it", error)
    return reading


def _read_content(content: bytes | str, reading: Reading) -> None:
    if isinstance(content, str):
        if not content.strip():
            raise InputError(f"{reading.source} is empty")
        if documents.is_json(content):
            return _read_json(content, reading)
        if commands.has_commands(content):
            return _read_lines(content, reading)
    # Tables need pyarrow, which takes longer to load than most lists take to read.
    from kernelrank.formats.shapes.sheets import read_table
    from kernelrank.formats.timings.read import is_tool_output, open_sheet

    if isinstance(content, bytes) or is_tool_output(content) or not _is_yaml(content):
        return read_table(open_sheet(content, reading.source), reading)
    try:
        parsed = documents.parse_yaml(content)
    except InputError:
        if not _PROFILE_ENTRY.search(content) and not re.search(r"(?m)^- *\{.*\}[ \t]*$", content):
            raise
        return _read_lines(content, reading)  # a profile among a program's other output
    suite = Suite(reading, lambda node: getattr(node, "line", None))
    return suite.read(parsed[0] if len(parsed) == 1 else parsed)


def _is_yaml(text: str) -> bool:
    """A title such as `Shapes:` above a table looks like YAML, so the last line must not look like a row."""
    last = text.rstrip().rpartition("\n")[2]
    ends_in_row = re.search(r"\d[,;\t|]", last) and not re.search(r"[:\[\]{}]", last)
    return bool(_PROFILE_ENTRY.search(text)) or (documents.is_yaml(text) and not ends_in_row)


def _read_json(text: str, reading: Reading) -> None:
    texts = list(documents.json_texts(text))
    with Progress("reading shapes", len(texts), "lines") as progress:
        for first, document in texts:
            progress.advance()
            try:
                value = parse_json(document)
            except InputError as error:
                if len(texts) == 1:
                    raise
                reading.refuse(f"line {first}", error)
                continue
            if len(texts) == 1 and is_graph(value):  # hipdnn_bench is given the file as it is
                reading.count(
                    [graph_to_problem(value, text.encode(), reading.defaults.op)], value.get("count")
                )
                return
            lines = cache(partial(documents.json_lines, document, value))
            Suite(reading, partial(_json_line, first, lines), first).read(value)


def _json_line(first: int, lines: Callable[[], dict[int, int]], node: object) -> int:
    return first + lines().get(id(node), 0)


def _read_lines(text: str, reading: Reading) -> None:
    # A log repeats a few hundred commands many times over.
    read_line = cache(partial(commands.read_line, defaults=reading.defaults))
    chatter: list[list[int]] = []
    lines = list(commands.logical_lines(text))
    with Progress("reading shapes", len(lines), "lines") as progress:
        for number, line in lines:
            progress.advance()
            try:
                if entry := _FLOW_ENTRY.match(line) or _PROFILE_ENTRY.search(line):
                    parsed = documents.parse_yaml(line[entry.start() :])
                    Suite(reading, lambda node: None, number).read(parsed[0])
                elif found := read_line(line):
                    reading.count(*found)
                elif chatter and chatter[-1][1] == number - 1:
                    chatter[-1][1] = number
                elif not line.startswith("#"):
                    chatter.append([number, number])
            except InputError as error:
                reading.refuse(f"line {number}", error)
    for first, last in chatter:
        reading.refuse(f"line {first}" + f"-{last}" * (last > first), _NO_COMMAND)
