"""Whether the shapes and strides of a call's tensors mean what its kernels will take them to mean.

A packed tensor shows its axes in memory order, or in its operation's framework view. Its shape usually says
which. Where equal extents hide that, the other tensors of the call decide, and its strides must agree.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from kernelrank.core.errors import InputError
from kernelrank.ops.view import View

Axes = list[tuple[int, float]]  # the extent and the stride of each


class AxisOrder(NamedTuple):
    """`viewed` is false for memory order. `certain` says that the shape shows it, and not the strides alone."""

    viewed: bool
    certain: bool


def _packed(shape: Sequence[int]) -> Axes:
    return [(extent, math.prod(shape[axis + 1 :])) for axis, extent in enumerate(shape)]


def _squeezed(axes: Axes) -> Axes:
    return [axis for axis in axes if axis[0] != 1]


def axis_order(
    name: str, needed: Sequence[int], view: View, shape: Sequence[int], strides: Sequence[float] | None
) -> AxisOrder | None:
    """None if the tensor is right in any call. `strides` are in elements, and None for a packed array."""
    given = _packed(shape) if strides is None else list(zip(shape, strides, strict=True))
    axes = _squeezed(given)
    if len(shape) == 1 and axes == _squeezed([(math.prod(needed), 1)]):
        return None
    forms = [_squeezed(_packed(needed)), _squeezed(view.show(_packed(needed)))]
    by_strides = [axes == form for form in forms]
    usual = view.with_rank(needed, len(shape))
    by_shape = [list(shape) == usual, usual is not None and list(shape) == view.show(usual)]
    if not any(by_shape):
        by_shape = [[extent for extent, _ in axes] == [extent for extent, _ in form] for form in forms]
    plain, viewed = (a and b for a, b in zip(by_shape, by_strides, strict=True))
    if plain != viewed:
        return (
            None
            if viewed and all(by_strides) and not view.customary
            else AxisOrder(viewed, not all(by_shape))
        )
    if plain:
        return None
    if not any(by_shape):  # a view that was taken after axes of 1 were added or left out
        places = view.show(range(len(given)))
        if _squeezed([axis for _, axis in sorted(zip(places, given, strict=True))]) == forms[0]:
            return None
    stated = "" if strides is None else f" and strides ({', '.join(f'{s:.15g}' for s in strides)})"
    raise InputError(
        f"{name} has shape {tuple(shape)}{stated}, and the kernels need {tuple(needed)} packed in that order in "
        f"memory (axes of 1 aside): check the extents, and make it {view.packing}",
        name,
    )


def check_agreement(orders: dict[str, AxisOrder], leading: dict[str, object], view: View) -> None:
    """Refuse a tensor whose shape hides its axis order, unless its strides have the order of the others.

    Tensors with the same `leading` axis are asked first, since activations and weights often differ.
    """
    certain = {name: order.viewed for name, order in orders.items() if order.certain}
    for name, order in orders.items():
        if order.certain:
            continue
        alike = {other: viewed for other, viewed in certain.items() if leading[other] == leading[name]}
        others = alike or certain or {other: each.viewed for other, each in orders.items()}
        expected = all(others.values())  # memory order, where they disagree
        if order.viewed != expected:
            witness = next(other for other, viewed in others.items() if viewed == expected)
            words = ["in memory order", view.name]
            raise InputError(
                f"{witness} has its axes {words[expected]}, but the strides of {name} are those of a tensor "
                f"{words[order.viewed]}, and its equal extents hide which is meant: "
                f"copy {name} to the layout of {witness}{'' if expected else ', which is contiguous'}. "
                f"If its memory is already what the kernels need, permute its axes like those of {witness}",
                name,
            )
