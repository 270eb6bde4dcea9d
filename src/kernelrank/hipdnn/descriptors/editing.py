"""Change one list in a JSON file's text and leave every other byte as it is."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder()


class _Member(NamedTuple):
    """`lead` is the white space before it. Its value is `text[start:end]`."""

    key: str | None
    lead: str
    start: int
    end: int


def set_in_list(text: str, path: Sequence[str | int], new: str, old: str | None) -> str:
    """In the list at `path`, put `new` in place of `old`, or else at the end.

    A lone text there becomes a list, and missing keys are added in the style of their neighbours.
    """
    start = text.index("{")
    for depth, key in enumerate(path):
        members = _members(text, start)
        member = _member(members, key)
        if member is None:
            value: Any = [new]
            for inner in reversed(path[depth + 1 :]):
                value = {inner: value}
            return _append(text, start, members, f"{json.dumps(key)}: ", value)
        start = member.start
    assert member is not None
    if text[start] != "[":
        lone = json.loads(text[start : member.end])
        listed = _rendered(text, [new] if lone.lower() == old else [lone, new], member.lead)
        return text[:start] + listed + text[member.end :]
    items = _members(text, start)
    for item in items:
        if json.loads(text[item.start : item.end]).lower() == old:
            return text[: item.start] + json.dumps(new) + text[item.end :]
    return _append(text, start, items, "", new)


def sort_list(text: str, path: Sequence[str | int], key: Callable[[str], str]) -> str:
    """The texts of the list at `path` change places, and the white space between them stays."""
    start = text.index("{")
    for step in path:
        member = _member(_members(text, start), step)
        assert member is not None
        start = member.start
    items = _members(text, start)
    ordered = sorted((text[item.start : item.end] for item in items), key=lambda item: key(json.loads(item)))
    for item, written in reversed(list(zip(items, ordered, strict=True))):
        text = text[: item.start] + written + text[item.end :]
    return text


def _member(members: list[_Member], step: str | int) -> _Member | None:
    return members[step] if isinstance(step, int) else next((m for m in members[::-1] if m.key == step), None)


def _after_space(text: str, at: int) -> int:
    match = _SPACE.match(text, at)
    return match.end() if match else at


def _members(text: str, opening: int) -> list[_Member]:
    """Of the object or array that opens there. The text is valid JSON."""
    members, at = [], opening + 1
    while text[start := _after_space(text, at)] not in "]}":
        key, lead = None, text[at:start]
        if text[opening] == "{":
            key, end = _DECODER.raw_decode(text, start)
            start = _after_space(text, _after_space(text, end) + 1)
        end = _DECODER.raw_decode(text, start)[1]
        members.append(_Member(key, lead, start, end))
        at = _after_space(text, end)
        at += text[at] == ","
    return members


def _append(text: str, opening: int, members: list[_Member], prefix: str, value: Any) -> str:
    if not members:
        return text[: opening + 1] + prefix + json.dumps(value) + text[opening + 1 :]
    last = members[-1]
    lead = last.lead or (" " if ": " in text else "")
    return text[: last.end] + "," + lead + prefix + _rendered(text, value, lead) + text[last.end :]


def _rendered(text: str, value: Any, lead: str) -> str:
    """`value` on one line, or if it follows a line break, indented as the file is."""
    line = re.search(r"\r?\n[ \t]*\Z", lead)
    unit = re.search(r'\n([ \t]+)"', text)
    return json.dumps(value, indent=unit[1]).replace("\n", line[0]) if line and unit else json.dumps(value)
