"""What the text of a cell or of a heading stands for, as people and spreadsheets write it."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.problem import Scalar

MISSING = frozenset({"", "-", "--", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "\\n", "\u2014"})
_BOOLEANS = {"true": True, "false": False, "wahr": True, "falsch": False, "vrai": True, "faux": False}

_PLAIN = re.compile(r"[-+]?(\d{1,30}(\.\d*)?|\.\d+)([eE][-+]?\d{1,3})?", re.ASCII)
_GAPS = " '\u2019"  # between thousands, besides the other mark
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}([{other}{_GAPS}]\d{{2,3}})*[{other}{_GAPS}]\d{{3}}([{mark}]\d*)?")
    for mark, other in ((".", ","), (",", "."))
}
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 and 1.234 read both ways
# As NumPy, PyTorch, Excel, Markdown and people decorate a number.
_DECORATED = re.compile(
    r"(?:(?:np|numpy)\.\w+|tensor|array|Decimal)\([\[']?([^,\]']+)[\]']?(?:, \w+=.*)?\)"
    r"|[~\u2248] ?(.+)|\*+([^*]+)\*+|=?[`\"'](.+)[`\"']"
)
_FORMULA = re.compile(r"'*[-=+@\s]")


def parse_number(text: str, mark: str = ".") -> int | float | None:
    """The number that `text` spells with the decimal `mark`, with or without thousands separators."""
    if len(text) > 64:
        return None
    if not text[:1].isdigit() and (decorated := _DECORATED.fullmatch(text)):
        text = decorated[decorated.lastindex or 0]
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).replace("\u2212", "-")
    if not text.isdecimal() and _GROUPED[mark].fullmatch(text):
        text = re.sub(rf"[^-\d{mark}]", "", text)
    text = text.replace(mark, ".")
    if not _PLAIN.fullmatch(text):
        return None
    return int(text) if text.lstrip("+-").isdecimal() else float(text)


def is_gap(value: object) -> bool:
    return str(value).lower() in MISSING  # as `None` is


def has_unit(value: object) -> bool:
    """Whether it is a number and a word, such as `64 px`, which stays text since the word may scale it."""
    return isinstance(value, str) and bool(re.fullmatch(r"[\d.,]+( [^\W\d]+|[kK])", value))


def unquoted(value: Any) -> Any:
    """The number that a JSON or YAML string spells, if it does. `007` is a name."""
    number = parse_number(value.strip()) if isinstance(value, str) and not re.match(r"0\d", value) else None
    return value if number is None else number


def decimal_mark(texts: Iterable[str]) -> str:
    """The decimal mark that `texts` prove, or empty text if they prove none."""
    for text in texts:
        if ("." in text or "," in text) and not _EITHER.fullmatch(text):
            for mark, other in ((".", ","), (",", ".")):
                if (mark in text or text.count(other) > 1) and parse_number(text, mark) is not None:
                    return mark
    return ""


def parse_cells(texts: Sequence[str], mark: str) -> list[Scalar | None]:
    """The values of one column's cells. `mark` is the file's decimal mark, or empty if that is unknown."""
    mark = decimal_mark(texts) or mark
    if not mark and (ambiguous := next((t for t in texts if "," in t and _EITHER.fullmatch(t)), None)):
        raise InputError(
            f"{brief(ambiguous)} may have a decimal comma or a thousands separator: save it with neither"
        )
    values: list[Scalar | None] = []
    for text in texts:
        number = parse_number(text, mark or ".")
        values.append(_BOOLEANS.get(text.lower(), text or None) if number is None else number)
    # `none` is a gap among numbers, but a value among words such as `relu`.
    if all(value.lower() in MISSING for value in values if isinstance(value, str)) and any(
        isinstance(value, int | float) for value in values
    ):
        return [None if isinstance(value, str) else value for value in values]
    return values


def guard(text: str) -> str:
    """`text` as a CSV cell that no spreadsheet runs as a formula. `unguard` undoes it."""
    return "'" + text if _FORMULA.match(text) or unguard(text) != text else text


def spell(value: Scalar) -> str:
    """A cell that `parse_cells` and `unguard` read back as `value`: text such as `1` is marked as text."""
    if not isinstance(value, str):
        return str(value)
    return "'" + value if _needs_mark(value) else value


def unguard(text: str) -> str:
    return text[1:] if text.startswith("'") and _needs_mark(text[1:]) else text


def _needs_mark(text: str) -> bool:
    bare = text.lstrip("'")
    special = bare.lower() in MISSING or bare.lower() in _BOOLEANS or _FORMULA.match(text)
    return bool(special) or parse_number(bare) is not None or parse_number(bare, ",") is not None


@lru_cache(maxsize=4096)
def words(name: str) -> tuple[str, ...]:
    """The words of a heading in lower case: `avgTimeMs`, `avg_time_ms` and `Avg time (ms)` have the same."""
    name = re.sub("[µ\u03bc]", "u", name).replace("%", " pct ")
    name = re.sub(r"(?i)([gt]flop)(?:/s|s)?", lambda unit: f" {unit[1].lower()}s ", name)
    return tuple(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def squash(name: str) -> str:
    """A heading without case, spaces and punctuation."""
    return "".join(words(name))
