"""Which shapes get more candidates timed than their launch needs, so that the regret of live traffic is known."""

from collections.abc import Sequence

from kernelrank.core.errors import InputError, brief
from kernelrank.core.files import digest
from kernelrank.core.records.problem import Problem

REPORT_S = 30.0
CANDIDATES = 32  # the most that an audit times


def check_share(share: object, reports: bool) -> float:
    if isinstance(share, bool) or not (isinstance(share, int | float) and 0 <= share <= 1):
        raise InputError(f"audit must be a share from 0 to 1, such as 0.02, not {brief(share)}", "audit")
    if share and not reports:
        raise InputError("an audit's times go into reports: give report= too, or leave audit out", "audit")
    return float(share)


def covers(share: float, problem: Problem, model: str) -> bool:
    """Every node audits the same shapes, so that their times can be compared. Each model gets a new sample."""
    return bool(share) and int(digest([problem.key, model]), 16) < share * 2**64


def candidates(ranked: Sequence[str]) -> list[str]:
    """Half are the first of the ranking. The others are spread over the rest, where a misled model puts the best."""
    half, rest = CANDIDATES // 2, ranked[CANDIDATES // 2 :]
    spread = rest if len(rest) <= half else [rest[(2 * i + 1) * len(rest) // CANDIDATES] for i in range(half)]
    return [*ranked[:half], *spread]
