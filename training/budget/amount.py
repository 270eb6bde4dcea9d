"""The size of a budget, and how people write it."""

import re
from dataclasses import dataclass

from kernelrank.core.errors import InputError, brief

_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "hr": 3600, "d": 86400}


@dataclass(frozen=True)
class Budget:
    """One of the two: a `share` of the exhaustive cost, which counts launches, or `seconds` of one card."""

    share: float | None = None
    seconds: float | None = None


def parse_budget(text: str) -> Budget:
    """A share, as `10%` or `0.1`, or a time, as `90s`, `45m` or `1h30m`."""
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
    raise InputError(
        "expected a share above 0 and up to 100%, such as 10%, or GPU time, such as 90s, 45m or 2h, "
        f"not {brief(text)}",
        "budget",
    )
