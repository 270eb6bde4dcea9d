"""Whether two results of a Python kernel agree, up to the rounding of their types."""

import math
from collections.abc import Iterable, Set
from numbers import Number
from typing import NamedTuple

import numpy as np

from kernelrank.backends.python.arrays import (
    Array,
    bits,
    chunks,
    dtype_name,
    is_array,
    is_tensor,
    leaves,
    library,
    same_bits,
)
from kernelrank.core.errors import brief


class Tolerance(NamedTuple):
    """An element may be off by `relative` * |itself| + `absolute` * the root mean square of its row or its array.

    Of those two, the larger counts: the first rows of causal attention are far larger than the rest.
    """

    relative: float
    absolute: float


# Wider than those of compiled catalogs: both sides are rounded, and fused kernels round their intermediate values too.
_FP8, _BF8 = Tolerance(2**-3, 2**-5), Tolerance(2**-2, 2**-5)
TOLERANCES = {
    "fp64": Tolerance(2**-32, 2**-32),
    "fp32": Tolerance(2**-14, 2**-12),
    "fp16": Tolerance(2**-9, 2**-8),
    "bf16": Tolerance(2**-6, 2**-5),
    "fp8": _FP8,
    "fp8_fnuz": _FP8,
    "bf8": _BF8,
    "bf8_fnuz": _BF8,
}
TOLERANCES |= {"complex64": TOLERANCES["fp32"], "complex128": TOLERANCES["fp64"]}


def working_tolerance(inputs: Iterable[Array]) -> Tolerance:
    """What the narrowest input allows any output: an fp32 sum of bf16 products has the errors of bf16.

    Products of fp8 are summed in a wider type, so they count as bf16. A GPU may multiply fp32 as TF32, which
    has the precision of fp16.
    """
    found = [TOLERANCES["fp64"]]
    for array in inputs:
        name = dtype_name(array.dtype)
        if name == "fp32" and is_tensor(array) and array.is_cuda:
            name = "fp16"
        found.append(min(TOLERANCES.get(name, found[0]), TOLERANCES["bf16"]))
    return max(found)


def disagreement(
    got: object, wanted: object, least: Tolerance = TOLERANCES["fp64"], *, stated: Tolerance | None = None
) -> str | None:
    """How two nests of outputs differ, or None. Arrays, numbers and text are compared, and other objects are not.

    Each array has its type's tolerance, or `least` if that is wider, and integers must be equal. `stated`
    replaces all of those. NaNs and infinities must be in the same places.
    """
    ours, theirs = dict(leaves(got, "result")), dict(leaves(wanted, "result"))
    if odd := ours.keys() ^ theirs.keys():
        return f"only one of the results has {min(odd)}"
    for path, leaf in ours.items():
        if found := leaf_disagreement(leaf, theirs[path], least, stated=stated):
            return f"{path}: {found}"
    return None


def leaf_disagreement(
    got: object, wanted: object, least: Tolerance, *, stated: Tolerance | None = None, before: Array = None
) -> str | None:
    """`before` is what an output held before the call. What it still holds, perhaps garbage, sets no scale."""
    if not all(is_array(leaf) or isinstance(leaf, Number | np.generic) for leaf in (got, wanted)):
        plain = any(is_array(x) or isinstance(x, Number | str | bytes | Set | None) for x in (got, wanted))
        same = not plain or (type(got) is type(wanted) and got == wanted)
        return None if same else f"{brief(got)} is not {brief(wanted)}"
    ours: Array = got.detach() if is_tensor(got) else np.asarray(got)  # type: ignore[attr-defined]
    theirs: Array = wanted.detach() if is_tensor(wanted) else np.asarray(wanted)  # type: ignore[attr-defined]
    if tuple(ours.shape) != tuple(theirs.shape):
        return f"its shape is {tuple(ours.shape)}, not {tuple(theirs.shape)}"
    own = TOLERANCES.get(dtype_name(ours.dtype))
    if is_tensor(ours):
        theirs = library(ours).as_tensor(theirs, device=ours.device)
    elif is_tensor(theirs):
        theirs = _widened(theirs).cpu().numpy()
    if ours.dtype == theirs.dtype and same_bits(bits(ours), bits(theirs)):
        return None
    limit = stated or (own and max(own, least))
    if limit:
        wrong, worst = _count_wrong(ours, theirs, limit, before)
    else:
        pair = (bits(ours), bits(theirs)) if ours.dtype == theirs.dtype else (ours, theirs)
        wrong, worst = sum(int((a != b).sum()) for a, b in chunks(*pair)), 0.0
    if not wrong:
        return None
    return f"{wrong:,} of {math.prod(ours.shape):,} elements differ" + (
        f", by up to {worst:.3g}" if worst else ""
    )


def _widened(array: Array) -> Array:
    if not is_tensor(array):
        return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)
    return array if array.is_complex() or dtype_name(array.dtype) == "fp64" else array.float()


def _magnitudes(wanted: Array, before: Array = None) -> tuple[Array, Array]:
    """The absolute values of the finite elements that were written, with 0 elsewhere, and where those are."""
    xp, values = library(wanted), _widened(wanted)
    counted = xp.isfinite(values)
    if before is not None:
        counted &= values != _widened(before.to(wanted.device) if is_tensor(before) else before)
    magnitudes = xp.where(counted, abs(values), 0)
    return magnitudes.double() if is_tensor(wanted) else magnitudes, counted


@np.errstate(all="ignore")
def _count_wrong(got: Array, wanted: Array, limit: Tolerance, before: Array) -> tuple[int, float]:
    xp = library(got)
    whole = [xp.atleast_1d(array) for array in (got, wanted, *([] if before is None else [before]))]
    energy, count = 0.0, 0
    for _, *others in chunks(*whole):
        magnitudes, counted = _magnitudes(*others)
        energy, count = energy + (magnitudes**2).sum(), count + counted.sum()
    overall = (float(energy) / max(int(count), 1)) ** 0.5
    wrong, worst = 0, 0.0
    for part, *others in chunks(*whole):
        magnitudes = _magnitudes(*others)[0]
        scale = ((magnitudes**2).mean(-1)[..., None] ** 0.5).clip(min=overall)
        ours, theirs = _widened(part), _widened(others[0])
        error = abs(ours - theirs)
        close = error <= limit.relative * magnitudes + limit.absolute * scale
        close |= (ours == theirs) | (xp.isnan(ours) & xp.isnan(theirs))
        if misses := int((~close).sum()):
            wrong, worst = wrong + misses, max(float(error[~close].max()), worst)
    return wrong, worst


class QuickCheck:
    """Bounds for the elements of one tensor, so that a right result takes two operations to recognise.

    They are a little narrower than the tolerance. What does not pass goes to `leaf_disagreement`.
    """

    def __init__(self, wanted: Array, dtype: object, least: Tolerance, stated: Tolerance | None) -> None:
        self._wanted, self._bounds = wanted, None
        torch, name = library(wanted), dtype_name(dtype)
        if name not in ("fp64", "fp32", "fp16", "bf16") or wanted.is_complex() or not wanted.numel():
            return
        limit, rounding = stated or max(TOLERANCES[name], least), torch.finfo(dtype)
        values = wanted.double() if name == "fp64" else _widened(wanted)
        sizes = torch.atleast_1d(values.abs())
        rows = sizes.square().mean(-1, keepdim=True)
        scale = torch.maximum(rows, rows.mean()).sqrt()
        slack = (limit.relative - rounding.eps) * sizes + (1 - 2 * rounding.eps) * limit.absolute * scale
        slack = (slack - rounding.tiny * rounding.eps).reshape(values.shape)
        slack = slack.where(slack.isfinite() & (slack >= 0), math.nan)  # NaN bounds pass nothing
        self._bounds = (values - slack).to(dtype), (values + slack).to(dtype)

    def passes(self, got: Array) -> bool:
        if got.shape != self._wanted.shape:
            return False
        if self._bounds is None:
            return got.dtype == self._wanted.dtype and same_bits(bits(got), bits(self._wanted))
        return bool(got.detach().clamp(*self._bounds).equal(got))
