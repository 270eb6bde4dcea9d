"""Read shape lists, and print each distinct problem with its count as JSON Lines.

The format is told from the content: a PyTorch profiler trace or a TraceLens report; benchmark commands, alone or
in logs and scripts; TunableOp's and AITER's CSVs; hipDNN graphs; JSON, YAML, CSV and Excel; and timings. Lines
that are not read are reported on stderr.
"""

import argparse
import json
import logging
from pathlib import Path

from kernelrank.cli import options
from kernelrank.core.errors import InputError, brief
from kernelrank.ops import EXAMPLE_OP

EXAMPLE = f"""kernelrank shapes miopen.log --only {EXAMPLE_OP} > shapes.jsonl
kernelrank shapes sizes.csv --op rmsnorm --dtype bf16
kernelrank shapes shapes.jsonl --to miopen"""

log = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", metavar="FILE", nargs="+", type=Path, help="or a folder, or - for stdin")
    options.add_defaults(parser)
    parser.add_argument("--only", metavar="OP", help="print only the problems of this operation")
    parser.add_argument(
        "--to", choices=("jsonl", "miopen"), default="jsonl", help="miopen writes MIOpenDriver commands"
    )
    parser.add_argument("--json", action="store_true", help="accepted; the output is JSON Lines already")


def run(args: argparse.Namespace) -> int:
    from kernelrank.formats.shapes import read_shapes
    from kernelrank.formats.tools.miopen import to_command

    shapes = read_shapes(args.files, args.op, args.dtype, args.layout)
    shapes.report(limit=None)
    counts = {problem: count for problem, count in shapes.counts.items() if args.only in (None, problem.op)}
    if not counts:
        ops = brief(", ".join(dict.fromkeys(problem.op for problem in shapes.counts)))
        raise InputError(f"no problem is a {brief(args.only)}: the files hold {ops}", "only")
    written = 0
    for problem, count in counts.items():
        try:
            if args.to == "miopen":
                print(to_command(problem) + f"  # count={count}" * (count > 1))
            else:
                print(json.dumps(problem.listed(count)))
            written += 1
        except InputError as error:
            log.warning("not written: %s: %s", problem, error)
    return int(not written)
