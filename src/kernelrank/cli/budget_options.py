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
        help="time only what helps the ranker most, within a share of the cost of timing everything (10%%) or "
        "a GPU time summed over all cards (2h)",
    )
    group.add_argument(
        "--replay",
        type=Path,
        metavar="TABLE",
        help="look times up in this table of recorded timings, instead of running kernels",
    )
    group.add_argument(
        "--inherit",
        default="auto",
        metavar="FROM",
        help="which earlier timings to copy: auto (the default) for those of unchanged kernels, none, or the "
        "id of a revision whose timings you know are still valid",
    )
