"""The flags of `collect` that make timing everything optional: budgets, replay, carry-over and the dry run."""

import argparse
import re
from pathlib import Path
from typing import TYPE_CHECKING

from kernelrank.core.errors import InputError

if TYPE_CHECKING:
    from kernelrank.training.budget.rounds import Budget

_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "hr": 3600, "d": 86400}


def parse_budget(text: str) -> "Budget":
    """A share, as `10%` or `0.1`, or a time, as `90s`, `45m` or `1h30m`."""
    from kernelrank.training.budget.rounds import Budget

    number, spelled = r"(\d{1,9}(?:\.\d*)?|\.\d+)", text.lower().replace(" ", "")
    part = number + f"({'|'.join(sorted(_SECONDS, key=len, reverse=True))})"
    if match := re.fullmatch(number + "(%?)", spelled):
        share = float(match[1]) / (100 if match[2] else 1)
        # A bare 1 could be one per cent, one hour or everything.
        if share > 0 and (share <= 1 if match[2] else share < 1):
            return Budget(share=share)
    seconds = sum(float(value) * _SECONDS[unit] for value, unit in re.findall(part, spelled))
    if seconds and re.fullmatch(f"({part})+", spelled):
        return Budget(seconds=seconds)
    raise argparse.ArgumentTypeError(
        f"expected a share above 0 and up to 100%, such as 10%, or GPU time, such as 90s, 45m or 2h, not {text!r}"
    )


def configure(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("timing less")
    group.add_argument(
        "--budget",
        type=parse_budget,
        metavar="B",
        help="spend a share of the exhaustive cost (10%%) or GPU time over all cards (2h), where it helps most",
    )
    group.add_argument("--replay", type=Path, metavar="TABLE", help="recorded timings stand in for the GPU")
    group.add_argument("--dry-run", action="store_true", help="estimate the cost, and time nothing")
    group.add_argument(
        "--inherit",
        default="auto",
        metavar="FROM",
        help="auto (the default) keeps the rows of unchanged binaries; none; or a revision whose rows you know to hold",
    )


def check(args: argparse.Namespace) -> None:
    for flag in ("catalog", "again", "instance") if args.replay else ():
        if getattr(args, flag):
            raise InputError(f"--replay times its table's own instances, once: leave out --{flag}")
    for flag in ("again", "instance") if args.budget else ():
        if getattr(args, flag):
            raise InputError(f"--budget chooses what to time by itself: leave out --{flag}")
