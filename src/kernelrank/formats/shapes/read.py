"""Tell a shape list's format from its content, and read it."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from os import PathLike
from pathlib import Path

from kernelrank.core.errors import InputError
from kernelrank.core.progress import Progress
from kernelrank.formats import documents
from kernelrank.formats.fields import Defaults
from kernelrank.formats.file import File, open_files
from kernelrank.formats.reading import Reading
from kernelrank.formats.shapes.record import Shapes
from kernelrank.formats.shapes.suites import Suite
from kernelrank.formats.spellings import family_of_names, names_commands
from kernelrank.formats.text import about, parse_json
from kernelrank.formats.timings.headings import role_of
from kernelrank.formats.tools import (
    ck_profiler,
    commands,
    hipblaslt,
    inductor,
    tool_of,
    tracelens,
    triton_cache,
)
from kernelrank.hipdnn.graphs.graph import graph_to_problem, is_graph, parse_graph

_SUFFIXES = "json jsonl txt log csv tsv yaml yml parquet sh fb bin xlsx gz".split()  # noqa: SIM905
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
        readings = list(
            _readings(path, lambda source: Reading(source, Defaults(op, dtype, layout, fields, own)))
        )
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


def _readings(path: Path, new: Callable[[str], Reading]) -> Iterator[Reading]:
    """Among a folder's files or a workbook's sheets, one that cannot be read is only reported."""
    listed = [path]
    if path.is_dir():
        # hipdnn_corpus_gen's manifests and commands only describe its graphs.
        generated = (path / "manifest.json").is_file() and (path / "graphs").is_dir()
        folder = path / "graphs" if generated else path
        listed = [*folder.rglob(triton_cache.FILES)] or [
            p for p in folder.rglob("*") if p.suffix[1:] in _SUFFIXES
        ]
    for name in tracelens.without_repeats(sorted(map(str, listed))):
        files: dict[str, File] = {}
        with _trying(reading := new(name), alone=not path.is_dir()):
            files = {file.source: file for file in open_files(Path(name))}
        yield reading
        for source in tracelens.without_repeats([*files]):
            with _trying(reading := new(source), alone=not path.is_dir() and len(files) == 1):
                read_file(files[source], reading)
            yield reading


@contextmanager
def _trying(reading: Reading, alone: bool) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if alone:
            raise about(Path(reading.source), error) from None
        reading.refuse("all of it", str(error))


def read_file(file: File, reading: Reading) -> None:
    if file.flatbuffer:
        return reading.count(
            [graph_to_problem(parse_graph(file.flatbuffer), file.flatbuffer, reading.defaults.op)]
        )
    if file.table is None and not file.text.strip():
        raise InputError(f"{file.source} is empty")
    tool = tool_of(file)
    # A job's log may hold a tool's output among its commands, which are then the fuller list.
    if tool and not (tool in (inductor, hipblaslt, ck_profiler) and commands.names_program(file.text)):
        return tool.read(file, reading)
    if file.is_json and not _holds_timings(file):
        return _read_json(file.text, reading)
    in_column = any(len(cells) > 1 and any(map(names_commands, cells[:200])) for cells in file.top[1][:10])
    if not (file.is_json or (in_column and file.top[0] != " ")) and commands.has_commands(file.text):
        return _read_lines(file.text, reading)
    if file.is_json or not _is_yaml(file.text):
        from kernelrank.formats.shapes.sheets import read_table  # which loads pandas

        return read_table(file.sheet, reading)
    try:
        parsed = documents.parse_yaml(file.text)
    except InputError:
        if not _PROFILE_ENTRY.search(file.text) and not re.search(r"(?m)^- *\{.*\}[ \t]*$", file.text):
            raise
        return _read_lines(file.text, reading)  # a profile among a program's other output
    suite = Suite(reading, lambda node: getattr(node, "line", None))
    return suite.read(parsed[0] if len(parsed) == 1 else parsed)


def _holds_timings(file: File) -> bool:
    """Whether JSON is a table of timings in which only the values can tell the problems from the rest."""
    keys = tuple(re.findall(r'"([^"]{1,40})" *:', file.head.partition("}")[0]))
    return (
        {"time", "instance"} <= {*map(role_of, keys)} and not family_of_names(keys) and "problem" not in keys
    )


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
    lines = commands.logical_lines(text)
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
