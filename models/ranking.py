"""What a sort returns, the checks on what it is asked, and the warnings that go with an order."""

import math
import sys
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import NamedTuple

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.problem import Problem
from kernelrank.models.native.scorer import Ranked

# The least shortlist where the model's own estimate cannot be trusted.
WIDE_SHORTLIST = 8
# The shortlist of a model that has no estimate of its own.
UNCALIBRATED_SHORTLIST = 3
# A training range ends at the extremes of a sample, which shapes of the same kind often pass by a little.
_RANGE_MARGIN = 0.1


class Notice(NamedTuple):
    code: str
    message: str


UNCHECKED = Notice(
    "unchecked",
    "applicability was not checked, because the model's catalog states no rules: "
    "send `candidates`, or attach a catalog that has rules",
)
INFERRED = Notice(
    "inferred_rules",
    "the instances were filtered by rules that were inferred from the timings, and may be wrong: "
    "`kernelrank rules MODEL` shows them",
)
UNCHECKED_CONSTRAINTS = Notice(
    "unchecked_constraints",
    "the model's catalog may not state each instance's workspace or determinism, so "
    "workspace_limit and deterministic may have had no effect: attach a catalog that does",
)
DECLARED_ORDER = Notice(
    "declared_order",
    "the model cannot compute one of its features for this problem, so the instances are in the catalog's "
    "declared order (by priority, then by name) and every score is 0",
)
OCP_STANDS_IN = Notice(
    "type_substituted",
    "the model has seen no FNUZ type, so the problem is ranked as if its 8-bit floats were the OCP ones",
)


class Ranking(list[Ranked]):
    """The instances, best first.

    `shortlist` is how many leading ones are worth timing, whatever the limit; None if the model cannot say.
    `unknown` holds the candidates that the model's catalog lacks. `reason` says why the list is empty.
    """

    shortlist: int | None = None
    warnings: Sequence[Notice] = ()
    unknown: Sequence[str] = ()
    pinned: Sequence[str] = ()
    reason: str = ""

    def lift(self, pins: Sequence[str], limit: int) -> None:
        """Move the pinned instances that are in the list to its front, and cut it to `limit`."""
        place = {label: number for number, label in enumerate(pins)}
        self.sort(key=lambda entry: place.get(entry.instance, len(place)))
        self.pinned = [entry.instance for entry in self[: len(place)] if entry.instance in place]
        if self.pinned:
            self.shortlist = 1
        del self[limit:]


def whole_number(value: object, name: str, least: int) -> int:
    if type(value) is not int and not isinstance(value, bool):
        integral = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
        value = int(value) if integral else value  # type: ignore[call-overload]
    if type(value) is not int or value < least:
        raise InputError(f"{name} must be a whole number of {least} or more, not {brief(value)}", name)
    return min(value, 2**62)


def check_options(limit: object, workspace_limit: object, deterministic: object) -> tuple[int, float]:
    """The most instances to return, and the most bytes of workspace that one may need."""
    if type(deterministic) is not bool:
        raise InputError(f"deterministic must be true or false, not {brief(deterministic)}", "deterministic")
    most = sys.maxsize if limit is None else whole_number(limit, "limit", 1)
    return most, math.inf if workspace_limit is None else whole_number(workspace_limit, "workspace_limit", 0)


def find_candidates(candidates: object, index: Mapping[str, int]) -> tuple[list[int] | None, list[str]]:
    """The indices of the known labels, or None for the whole catalog, and the unknown labels."""
    if candidates is None:
        return None, []
    if type(candidates) is not list:
        if isinstance(candidates, str | bytes | Mapping) or not hasattr(candidates, "__iter__"):
            raise InputError(f"candidates must be a list of labels, not {brief(candidates)}", "candidates")
        candidates = list(candidates)
    try:
        return list(map(index.__getitem__, candidates)), []
    except (KeyError, TypeError):
        for label in candidates:
            if not isinstance(label, str):
                raise InputError(
                    f"each candidate must be a label, not {brief(label)}", "candidates"
                ) from None
    unknown = dict.fromkeys(label for label in candidates if label not in index)
    return [index[label] for label in candidates if label in index], list(unknown)


def unknown_notice(unknown: Sequence[str]) -> Notice:
    shown = ", ".join(map(brief, unknown[:3])) + (f" and {len(unknown) - 3} more" if unknown[3:] else "")
    return Notice("unknown_candidates", f"left out, because the model's catalog lacks them: {shown}")


def options_notice(unknown: Sequence[str]) -> Notice:
    return Notice(
        "unseen_options",
        f"no training problem stated {' or '.join(unknown)}, so it is ranked as if this one did not, "
        f"and the shortlist is widened to {WIDE_SHORTLIST}",
    )


def accepted_range(low: float, high: float) -> tuple[float, float]:
    """A value that never varied in training has no margin: nothing shows what a change in it does."""
    margin = _RANGE_MARGIN * (low < high)
    return low - margin * abs(low), high + margin * abs(high)


def _within_margin(value: float, low: float, high: float) -> bool:
    least, most = accepted_range(low, high)
    return least <= value <= most


def range_notice(
    problem: Problem, ranges: Sequence[tuple[str, float, float]], choices: Mapping[str, Sequence[str]]
) -> Notice | None:
    values, outside = problem.variables, []
    for name, low, high in ranges:
        value = values.get(name)
        if (
            value is None
            or isinstance(value, str)
            or not (low <= value <= high or _within_margin(value, low, high))
        ):
            shown = "missing" if value is None else brief(value)
            trained = f"{low:.15g} to {high:.15g}" if low < high else f"{low:.15g}"
            outside.append(f"{name} is {shown}, trained on {trained}")
    for name, seen in choices.items():
        if values.get(name) not in seen:
            shown = brief(values[name]) if name in values else "missing"
            outside.append(f"{name} is {shown}, trained on {', '.join(seen[:5])}")
    if not outside:
        return None
    outside.sort(key=lambda text: text.split()[0] not in problem.fields)  # the caller's own words first
    more = f"; {len(outside) - 3} more" if outside[3:] else ""
    return Notice(
        "out_of_range",
        f"outside the training range ({'; '.join(outside[:3])}{more}): "
        f"it is ranked like the nearest trained shapes, and the shortlist is widened to {WIDE_SHORTLIST}",
    )
