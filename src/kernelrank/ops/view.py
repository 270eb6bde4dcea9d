"""A second way to show a packed tensor: the same memory, with its fastest axis in another place."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class View(NamedTuple):
    """`place` is where the fastest axis is shown. Axes of 1 after the `leading` ones may be left out.

    `customary` says that the operation's users know this view, so that a shape alone is a sign of it.
    `name` and `packing` are for messages: what the view is called, and what a tensor must be to fit.
    """

    name: str
    packing: str
    place: int = -2
    leading: int = 0
    customary: bool = False

    def show(self, axes: Sequence[T]) -> list[T]:
        """From memory order to this view's."""
        shown = list(axes)
        if len(shown) > 1:
            shown.insert(self.place % len(axes), shown.pop())
        return shown

    def with_rank(self, shape: Sequence[int], rank: int) -> list[int] | None:
        """A shape in memory order as it is usually written with `rank` axes, if it can be."""
        head, tail, spare = list(shape[: self.leading]), list(shape[self.leading :]), len(shape) - rank
        if min(rank, len(shape)) < 2 or any(extent != 1 for extent in tail[: max(spare, 0)]):
            return None
        return head + [1] * -spare + tail[max(spare, 0) :]
