"""The decorator's arguments that Triton's lacks."""

from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING

from kernelrank.core.errors import InputError, brief

if TYPE_CHECKING:
    from kernelrank.models.model import Model


@dataclass(frozen=True)
class Options:
    """See `autotune`."""

    op: str | None = None
    model: "Model | str | PathLike[str] | None" = None
    shortlist: int = 1
    tolerance: float | None = None
    scratch: tuple[str, ...] = ()
    policy: str | PathLike[str] | None = None
    report: str | PathLike[str] | None = None
    audit: float | None = None

    def __post_init__(self) -> None:
        if self.op is not None and not (isinstance(self.op, str) and self.op.isprintable() and self.op):
            raise InputError(f"op must be a name, not {brief(self.op)}", "op")
        if type(self.shortlist) is not int or self.shortlist < 1:
            raise InputError(
                f"shortlist must be a whole number from 1, not {brief(self.shortlist)}", "shortlist"
            )
        if self.shortlist > 1 and self.model is None:
            raise InputError(
                "shortlist counts a model's first picks: give model= too, or leave it out", "shortlist"
            )
        if self.tolerance is not None and not (
            isinstance(self.tolerance, int | float) and 0 <= self.tolerance < 1
        ):
            raise InputError(
                f"tolerance must be a number from 0 to below 1, not {brief(self.tolerance)}", "tolerance"
            )
