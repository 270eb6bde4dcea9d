"""The flags that make timing everything optional: budgets, replay and carry-over."""

import argparse
from contextlib import suppress
from pathlib import Path

from kernelrank.core.errors import InputError
from kernelrank.training.budget.amount import Budget, parse_budget


def _budget(text: str) -> Budget:
    try:
        return parse_budget(text)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def duration(text: str) -> float:
    with suppress(InputError):
        if seconds := parse_budget(text).seconds:
            return seconds
    raise argparse.ArgumentTypeError(f"expected a time with its unit, such as 90s, 15m or 6h, not {text!r}")


def configure(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("timing less")
    group.add_argument(
        "--budget",
        type=_budget,
        metavar="B",
        help="spend a share of the exhaustive cost (10%%) or GPU time over all cards (2h), where it helps most",
    )
    group.add_argument("--replay", type=Path, metavar="TABLE", help="recorded timings stand in for the GPU")
    group.add_argument(
        "--inherit",
        default="auto",
        metavar="FROM",
        help="auto (the default) keeps the rows of unchanged binaries; none; or a revision whose rows you know to hold",
    )
