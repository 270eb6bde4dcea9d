"""Benchmark commands, a line each: alone, or among the other lines of a log or a script."""

import re
import shlex

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.problem import Problem
from kernelrank.formats.fields import Defaults
from kernelrank.formats.tools.blas import read_bench
from kernelrank.formats.tools.miopen import Flags, read_driver, read_rocmlir
from kernelrank.formats.tools.torch_calls import problems_of

MAX_LINE = 100_000

_START = re.compile(
    r"(?i:MIOpenDriver(?:\.exe)?)[\"']?[ \t]+(?P<driven>\w+)"
    r"|(?P<bench>(?i:hipblaslt|hipblas|rocblas))[-_](?i:bench)(?:\.exe)?[\"']?(?=[ \t]+-|[ \t]*$)"
    r"|(?P<rocmlir>rocmlir-gen)(?=[ \t]+-)"
    r"|(?<![^\s\"'])(?P<word>(?i:conv|gemm)\w{0,8}|matmul)(?=[ \t]+-\S+[ \t])"
    r"|^[ \t]*(?P<other>(?!echo|set|cd|rm|ls|mkdir|export|make)[a-z]\w{2,30})(?=[ \t]+--?[a-zA-Z]\w*[ \t]+\d)",
    re.MULTILINE,
)
_PROGRAMS = ("driven", "bench", "rocmlir")
_BARE = re.compile(r"^[ \t]*--?[a-zA-Z]\w*[ \t=]+[^\s-]\S*[ \t]+-", re.MULTILINE)
# `-#` and `-&` are MIOpenDriver's own flags.
_END = re.compile(r"(?<![-\\])(?:[;|&<>#`]|\s\d>)|[\"')],?\s*$")
# As `sort | uniq -c` writes it, before the program's folder or the start of MIOpen's log line.
_LEADING_COUNT = re.compile(r"\s*(\d{1,15})\s+(?:MIOpen\S*: Command \[\w+\] )?(?:[^\s:\]]*/)?")
_COMMENT = re.compile(r"(^|\s)#(?!\d)|^//")  # logs number their steps and lines as #12
_TRAILING_COUNT = re.compile(r"#\s*count\s*[=:]?\s*(\d{1,15})\s*$")
_FLAG = re.compile(r"(?<!\S)--?[a-zA-Z]\w*")
_REST = re.compile(r"(\w +)?((\d{1,12}|N[A-Z]+|conv|trans|true|false|\w+_r|[NT]) +)?--?[a-zA-Z]\w*([ =]|$)")
_OPERATOR = re.compile(
    r"\s*(aten::\w+) +([\"'].*)"
)  # IREE's driver takes a call as PyTorch's profiler records it
_TYPED = str.maketrans(
    {"\u2013": "-", "\u2212": "-", "\u2014": "--", "\u201c": '"', "\u201d": '"', "\u00a0": " "}
)


def names_program(text: str) -> bool:
    return any(found.lastgroup in _PROGRAMS for found in _START.finditer(text))


def has_commands(text: str) -> bool:
    text = text.replace("\xa0", " ")
    named = any(found.lastgroup != "other" for found in _START.finditer(text))
    return named or bool(_BARE.search(text) or _OPERATOR.match(text))


def _continues(command: str, line: str) -> bool:
    """Whether a paste wrapped `line` off the end of `command`, which then has none of its flags."""
    lacks_value = re.fullmatch(r"\d{1,12}|N[A-Z]+", line) and _FLAG.fullmatch(command.rpartition(" ")[2])
    if not (lacks_value or _REST.match(line)) or any(start.lastgroup != "other" for start in _starts(line)):
        return False
    flags = _FLAG.findall(command)
    return (
        len(flags) > 2
        and not _END.search(command, command.rfind(flags[-1]))
        and {*flags}.isdisjoint(_FLAG.findall(line))
    )


def logical_lines(text: str) -> list[tuple[int, str]]:
    """The lines that hold something, each with its number. One joins the last after a backslash, or if wrapped."""
    lines: list[tuple[int, str]] = []
    held: list[str] = []
    for number, line in enumerate([*text.split("\n"), ""], 1):
        held.append(line.rstrip().removesuffix("\\"))
        if not line.rstrip().endswith("\\"):
            joined = " ".join(held).strip()
            joined = joined if joined.isascii() else joined.translate(_TYPED)
            if lines and joined and len(lines[-1][1]) < MAX_LINE and _continues(lines[-1][1], joined):
                lines[-1] = lines[-1][0], f"{lines[-1][1]} {joined}"
            elif joined:
                lines.append((number + 1 - len(held), joined))
            held = []
    return lines


def _flags(text: str) -> Flags:
    end = _END.search(text)
    flags: list[tuple[str, str | None]] = []
    for token in text[: end.start() if end else None].split():
        token = token.strip("\"'").replace("\\", "")
        if token.startswith("-") and not token[1:2].isdigit():
            flag, _, value = token.partition("=")
            flags.append((flag, value or None))
        elif flags and flags[-1][1] is None:
            flags[-1] = (flags[-1][0], token)
        else:
            raise InputError(f"{brief(token)} follows no flag")
    return flags


def _starts(line: str) -> list[re.Match[str]]:
    """A word such as `conv` starts a command only if no program is named, and it is not a flag's value."""
    found = list(_START.finditer(line))
    if named := [start for start in found if start.lastgroup in _PROGRAMS]:
        return named
    words = [
        s
        for s in found
        if s["word"] and not re.search(r"(^|\s)-(?!-dump)\S+\s+$", line[max(s.start() - 40, 0) : s.start()])
    ]
    return words or [start for start in found if start["other"]]


def read_line(line: str, defaults: Defaults) -> tuple[list[Problem], int] | None:
    """The problems of the line's commands and their count. None if it holds no command."""
    if len(line) > MAX_LINE:
        raise InputError(f"it is longer than {MAX_LINE:,} characters")
    if call := _OPERATOR.fullmatch(line):
        try:
            return problems_of(call[1], [*shlex.split(call[2]), "", "", ""][:4], defaults), 1
        except ValueError as error:
            raise InputError(str(error)) from None
    starts = _starts(line)
    if not starts:
        if _BARE.match(line):
            return _bare(_flags(line), defaults), 1
        if re.search(r"(\s-[a-zA-Z] \d+){3}", line):
            raise InputError("it has flags, but not the start of a command: is the line cut short?")
        return None
    if _COMMENT.search(line, 0, starts[0].start()):
        raise InputError("it is commented out")
    problems = []
    for start, following in zip(starts, [*starts[1:], None], strict=True):
        flags = line[start.end() : following.start() if following else None]
        if start["bench"]:
            problems += read_bench(start["bench"].lower(), _flags(flags), defaults)
        elif start["rocmlir"]:
            problems += read_rocmlir(_flags(flags), defaults)
        else:
            problems += read_driver(start[str(start.lastgroup)], _flags(flags), defaults)
    if leading := _LEADING_COUNT.fullmatch(line, 0, starts[0].start()):
        defaults.notes["a number before a command was taken as its count, as from `uniq -c`"] += 1
    count = leading or _TRAILING_COUNT.search(line)
    return problems, int(count[1]) if count else 1


def problems_in(cell: object, defaults: Defaults) -> list[Problem]:
    """Those of a table's cell that must hold a command."""
    if not (found := read_line(str(cell or ""), defaults)) or not found[0]:
        raise InputError(f"{brief(cell or '')} is not a command")
    return found[0]


def _bare(flags: Flags, defaults: Defaults) -> list[Problem]:
    """Flags with no program: which one they are for shows in the flags that only it has."""
    names = {flag for flag, _ in flags}
    if not {"-m", "--sizem"} & names or {"-c", "-H", "-W", "--in_channels"} & names:
        return read_driver(None, flags, defaults)
    if {"-transA", "-transB", "-g", "-t", "-out_datatype"} & names:
        return read_rocmlir([("--operation", "gemm"), *flags], defaults)
    return read_bench("hipblaslt", flags, defaults)
