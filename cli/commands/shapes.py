"""Read shape lists, and print each distinct problem with its count as JSON Lines.

The format is told from the content: MIOpenDriver, hipblaslt-bench and rocblas-bench commands, alone or in logs
and scripts; their YAML; JSON; hipDNN graphs; CSV; and timing tables. What is not read is reported on stderr.
"""

import argparse
import json
from pathlib import Path

from kernelrank.core.dtypes import ELEMENT_BYTES, canonical_dtype


EXAMPLE = """kernelrank shapes miopen.log > shapes.jsonl
kernelrank shapes sizes.csv --op gemm --dtype bf16"""


def add_defaults(parser: argparse.ArgumentParser) -> None:
    """The flags that fill in what a file leaves out, for every command that reads problems."""
    parser.add_argument(
        "--op", help="if a file states none: conv_fwd, conv_dgrad, conv_wgrad, gemm or your own"
    )
    parser.add_argument("--dtype", type=_dtype, help="if a file states none: bf16, fp16, fp32, ...")
    parser.add_argument("--layout", help="if a file states none (default: NHWC)")


def _dtype(text: str) -> str:
    if name := canonical_dtype(text):
        return name
    raise argparse.ArgumentTypeError(f"expected one of {', '.join(ELEMENT_BYTES)}, not {text!r}")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", metavar="FILE", nargs="+", type=Path, help="`-` is standard input")
    add_defaults(parser)


def run(args: argparse.Namespace) -> None:
    from kernelrank.formats.shapes import read_shapes

    shapes = read_shapes(args.files, args.op, args.dtype, args.layout)
    shapes.report(limit=None)
    for problem, count in shapes.counts.items():
        print(json.dumps(problem.to_json() | {"count": count}))
