"""JSON, JSON Lines and YAML as plain lists and dicts that remember their lines."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from kernelrank.core.errors import InputError, brief
from kernelrank.formats.cells import parse_number
from kernelrank.formats.text import parse_json

MAX_DEPTH = 64
MAX_MERGED_KEYS = 10_000

_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*([{\["\]]|\d+\s*,))')
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_COMMENT = re.compile(r"^[ \t]*(#|//).*", re.MULTILINE)
_JSON_TOKEN = re.compile(r'"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+"?|[{\n]')
_YAML_LINE = re.compile(r"^(---|[ \t]*- *\{.*|[ \t]*- +\w+:.*|\w+:[ \t]*)$", re.MULTILINE)


class Located(dict[str, Any]):
    """A YAML mapping and the line where it starts."""

    line = 0


@dataclass(frozen=True)
class Undefined:
    """A YAML alias whose anchor is in another file."""

    name: str


def is_json(text: str) -> bool:
    head = [line for line in text[:100_000].split("\n") if line.strip()][:20]
    return (
        bool(_JSON_START.match(_COMMENT.sub("", text[:100_000])))
        or 2 * sum(line.startswith('{"') for line in head) >= len(head) > 0
    )


def is_yaml(text: str) -> bool:
    return bool(_YAML_LINE.search(text, 0, 100_000))


def json_texts(text: str) -> Iterator[tuple[int, str]]:
    """The documents in `text`, each with its first line: one, a line each, or several as `jq` prints them."""
    text = _COMMENT.sub("", text)
    lines = text.split("\n")
    filled = list(itertools.islice(filter(None, map(str.strip, lines)), 200))
    whole = sum(line.startswith("{") and line.endswith("}") for line in filled)
    if not filled or (not text.lstrip().startswith("[") and filled[0] != "{" and 2 * whole >= len(filled)):
        numbered = enumerate(map(str.strip, lines), 1)
        yield from ((n, line) for n, line in numbered if line)
        return
    line = 1
    for document in re.split(r"(?<=\n[}\]]\n)(?=\s*[{\[])", text) if filled[0] == "{" else [text]:
        yield line, document
        line += document.count("\n")


def json_lines(text: str, value: Any) -> dict[int, int]:
    """For the `id` of each object in `value`, how many lines into `text` it starts."""
    starts, line = [], 0
    for token in _JSON_TOKEN.finditer(text):
        line += token[0] == "\n"
        if token[0] == "{":
            starts.append(line)
    objects, pending = [], [value]
    while pending:
        node = pending.pop()
        if isinstance(node, dict):
            objects.append(id(node))
        if isinstance(node, dict | list):
            pending += reversed(node.values() if isinstance(node, dict) else node)
    return dict(zip(objects, starts, strict=False))


def parse_json_values(text: str) -> list[Any]:
    """Every document's value, with top-level lists laid end to end."""
    values = []
    for line, document in json_texts(text):
        try:
            value = parse_json(document)
        except InputError as error:
            raise InputError(f"line {line}: {error}" if line > 1 else str(error)) from None
        values += value if isinstance(value, list) else [value]
    return values


def parse_yaml(text: str) -> list[Any]:
    """The documents of `text`. Only `true` and `false` are booleans, so that `transA: N` stays text.

    It is built from the parser's events because AMD's files use anchors from files that they include, which
    `yaml.safe_load` refuses.
    """
    anchors: dict[str, Any] = {}
    stack: list[tuple[Any, list[Any]]] = [(None, [])]
    try:
        for event in yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader)):
            value: Any
            if isinstance(event, yaml.CollectionStartEvent):
                if len(stack) > MAX_DEPTH:
                    raise InputError(f"the YAML nests over {MAX_DEPTH} deep: flatten it")
                stack.append((event, []))
                continue
            if isinstance(event, yaml.CollectionEndEvent):
                event, value = stack.pop()
                if isinstance(event, yaml.MappingStartEvent):
                    value = _mapping(value, event.start_mark.line + 1 if event.start_mark else 0)
            elif isinstance(event, yaml.ScalarEvent):
                value = event.value if event.style else _plain(event.value)
            elif isinstance(event, yaml.AliasEvent):
                stack[-1][1].append(anchors.get(str(event.anchor), Undefined(str(event.anchor))))
                continue
            else:
                continue
            if event.anchor:
                anchors[event.anchor] = value
            stack[-1][1].append(value)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or "it holds a control character"
        raise InputError(f"invalid YAML{f' at line {mark.line + 1}' if mark else ''}: {cause}") from None
    return stack[0][1]


def _plain(text: str) -> Any:
    number = parse_number(text) if "," not in text else None
    return _WORDS.get(text.lower(), text) if number is None else number


def _mapping(items: list[Any], line: int) -> Located:
    mapping = Located()
    mapping.line = line
    for key, value in zip(items[::2], items[1::2], strict=True):
        if isinstance(key, dict | list):
            raise InputError(f"line {line}: a YAML key must be text, not {brief(type(key).__name__)}")
        if key != "<<":
            mapping[str(key)] = value
            continue
        for merged in value if isinstance(value, list) else [value]:
            for name, inherited in merged.items() if isinstance(merged, dict) else [("<<", merged)]:
                mapping.setdefault(name, inherited)
            if len(mapping) > MAX_MERGED_KEYS:
                raise InputError(
                    f"line {line}: a YAML merge makes over {MAX_MERGED_KEYS:,} keys: simplify it"
                )
    return mapping
