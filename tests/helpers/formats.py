"""Strategies for problems, and the ways that people save a table."""

import bz2
import gzip
import re

from hypothesis import strategies as st

from kernelrank.ops.conv.problem import CONV_OPS
from kernelrank.ops.parse import parse_problem


@st.composite
def convolutions(draw, symmetric=False, ranks=(1, 2, 3)):
    rank, groups = draw(st.sampled_from(ranks)), draw(st.integers(1, 4))

    def axes(least, most):
        return draw(st.lists(st.integers(least, most), min_size=rank, max_size=rank))

    window, dilation, pad = axes(1, 5), axes(1, 3), axes(0, 3)
    return parse_problem(
        {
            "op": draw(st.sampled_from(CONV_OPS)),
            "dtype": draw(st.sampled_from(["fp32", "fp16", "bf16", "int8"])),
            "layout": draw(st.sampled_from(["NHWC", "NCHW"])),
            "n": draw(st.integers(1, 2000)),
            "c": groups * draw(st.integers(1, 600)),
            "k": groups * draw(st.integers(1, 600)),
            "groups": groups,
            "input": [d * (f - 1) + more for f, d, more in zip(window, dilation, axes(1, 99), strict=True)],
            "filter": window,
            "stride": axes(1, 4),
            "pad": pad,
            "pad_end": pad if symmetric else axes(0, 3),
            "dilation": dilation,
        }
    )


def _european(text):
    return re.sub(r"(?<=\d)\.(?=\d)", ",", text.replace(",", ";"))


def _padded_title(text):
    commas = "," * text.partition("\n")[0].count(",")
    return f"Sweep of 3 May{commas}\nnode:,a7{commas[1:]}\n{commas}\n{text}{commas}\n"


# For any text file, then for CSV only.
SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf16": lambda text: text.encode("utf-16"),
    "utf16-unmarked": lambda text: text.encode("utf-16-be"),
    "blank-rows": lambda text: ("\n" + text.replace("\n", "\n\n")).encode(),
    "no-last-newline": lambda text: text.rstrip().encode(),
    "code-fence": lambda text: f"```text\n{text}```\n".encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "bz2": lambda text: bz2.compress(text.encode()),
}
SAVED_TABLES = SAVED | {
    "semicolons": lambda text: _european(text).encode(),
    "excel-hint": lambda text: ("sep=;\n" + _european(text)).encode(),
    "tabs": lambda text: text.replace(",", "\t").encode(),
    "spaces": lambda text: text.replace(",", "   ").encode(),
    "padded": lambda text: text.replace(",", " , ").encode(),
    "quoted": lambda text: re.sub(r"[^,\n]+", r'"\g<0>"', text).encode(),
    "trailing-comma": lambda text: text.replace("\n", ",\n").encode(),
    "title": lambda text: ("Results, May: node 7\n\n" + text).encode(),
    "short-title": lambda text: ("Results:\n" + text).encode(),
    "padded-title": lambda text: _padded_title(text).encode(),
    "comment": lambda text: ("# made by sweep.py\n" + text).encode(),
    "capitals": lambda text: (text.partition("\n")[0].upper() + "\n" + text.partition("\n")[2]).encode(),
}
