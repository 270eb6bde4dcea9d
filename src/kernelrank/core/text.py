"""The one place where a user's bytes become text."""

import logging
import re

from kernelrank.core.errors import InputError

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")

log = logging.getLogger(__name__)


def decode(data: bytes, source: object) -> str:
    """`data` as text without byte-order marks, and with `\\n` for every line end."""
    import chardet  # which most commands never need

    # chardet names no encoding for what has many control characters, as a log in colour does.
    encoding = (
        chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)["encoding"] or "utf-8"
    )
    try:
        text = data.decode(encoding)
    except UnicodeError:
        raise InputError(
            f"{source} is not text, or is damaged: check the path, or save it as UTF-8"
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(
            f"{source} is not text, as line {line} holds a zero byte: check the path, or remove it"
        )
    if "1252" in encoding and not text.isascii():
        log.warning("%s is not UTF-8, so it was read as Windows-1252", source)
    # Files joined with `cat` have a mark at the start of each part, and DOS tools end a file with Ctrl-Z.
    text = text.replace("\ufeff", "").removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")
    # Text copied from a page or a chat may come with its code fence.
    return re.sub(r"(?m)^```\w*$", "", text) if text.startswith("```") else text
