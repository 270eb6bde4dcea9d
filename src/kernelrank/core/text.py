"""The one place where a user's bytes become text."""

import logging
import re

from kernelrank.core.errors import InputError

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252", "latin-1")
# To chardet, the control characters of a log in colour would mean that it is no text.
_BLANK_CONTROLS = bytes.maketrans(bytes(range(1, 32)), b" " * 31)

log = logging.getLogger(__name__)


def decode(data: bytes, source: object) -> str:
    """`data` as text without byte-order marks, and with `\\n` for every line end."""
    import chardet  # which most commands never need

    encoding = chardet.detect(
        data.translate(_BLANK_CONTROLS), max_bytes=len(data) + 1, include_encodings=_ENCODINGS
    )["encoding"]
    try:
        text = data.decode(str(encoding))
    except (UnicodeError, LookupError):
        raise InputError(
            f"{source} is not text, or is damaged: check the path, or save it as UTF-8"
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(
            f"{source} is not text, as line {line} holds a zero byte: check the path, or remove it"
        )
    if "utf" not in str(encoding).lower() and not text.isascii():
        log.warning("%s is not UTF-8, so it was read as %s", source, encoding)
    # Files joined with `cat` have a mark at the start of each part, and DOS tools end a file with Ctrl-Z.
    text = text.replace("\ufeff", "").removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")
    # Text copied from a page or a chat may come with its code fence.
    return re.sub(r"(?m)^```\w*$", "", text) if text.startswith("```") else text
