"""Flags and output that commands share."""

import argparse
import json
import re
from collections.abc import Mapping

from kernelrank.collector.options import MOST_SECONDS
from kernelrank.core.records.dtypes import ELEMENT_BITS, canonical_dtype


def add_store(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--store",
        metavar="DIR",
        help="the folder of timings and models (default: $KERNELRANK_STORE, else ./kernelrank-store)",
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        default="auto",
        help="where kernels run: auto (the default), hip, cuda, cpu, or chosen cards as in hip:0,2",
    )


def add_defaults(parser: argparse.ArgumentParser) -> None:
    """The flags that fill in what a file leaves out, for every command that reads problems."""
    parser.add_argument("--op", help="the operation, if a file states none")
    parser.add_argument(
        "--dtype", type=_dtype, help="the element type, if a file states none: bf16, fp16, fp32, ..."
    )
    parser.add_argument(
        "--layout",
        help="the layout, if a file states none: NHWC (default), NCHW, or transposes such as TN",
    )


def _dtype(text: str) -> str:
    if name := canonical_dtype(text):
        return name
    raise argparse.ArgumentTypeError(f"expected one of {', '.join(ELEMENT_BITS)}, not {text!r}")


def above_zero(text: str) -> float:
    if not re.fullmatch(r"\d{1,9}(\.\d*)?|\.\d+", text) or not float(text):
        raise argparse.ArgumentTypeError(f"expected a number above 0, with no unit, not {text!r}")
    return float(text)


def seconds(text: str) -> float:
    if (value := above_zero(text)) >= MOST_SECONDS:
        raise argparse.ArgumentTypeError(f"expected under {MOST_SECONDS:,} seconds, not {text!r}")
    return value


def seed(text: str) -> int:
    if not re.fullmatch(r"\d{1,9}", text):
        raise argparse.ArgumentTypeError(f"expected a whole number of up to 9 digits, not {text!r}")
    return int(text)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, not {text!r}")
    return int(text)


def emit(args: argparse.Namespace, result: Mapping[str, object], text: str) -> None:
    """Print a command's result: `result` under --json, else `text`."""
    print(json.dumps(result, allow_nan=False) if args.json else text)
