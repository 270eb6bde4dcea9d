"""Between rocKE's requests and our problems."""

from collections.abc import Mapping
from typing import Any

from kernelrank.core.errors import InputError

_CONV = "conv_grouped"
_AXES = {
    "input": ("Di", "Hi", "Wi"),
    "filter": ("Z", "Y", "X"),
    **{name: tuple(f"{name}_{axis}" for axis in "dhw") for name in ("stride", "pad", "dilation")},
}
_TOTALS = {"n": "N", "c": "C", "k": "K", "groups": "G"}
_LAYOUTS = {2: "NHWC", 3: "NDHWC"}  # rocKE calls both NHWC
# These choose among kernels, and do not describe the work.
_SELECTORS = {"arch", "algorithm", "spec_id", "llvm_flavor", "tuning_id", "tuning_knobs"}


def problem_of(request: Any) -> dict[str, Any]:
    """A convolution becomes one of ours. Another request gives its scalars, `dims()` and `features()`."""
    stated = request.normalized()
    if stated.get("op") != _CONV:
        own = {k: v for k, v in stated.items() if k not in _SELECTORS and isinstance(v, int | float | str)}
        return {
            "op": type(request).__name__,
            **own,
            **request.dims(),
            **dict.fromkeys(request.features(), True),
        }
    rank = 2 if stated.get("Di") is None else 3
    return {
        "op": f"conv_{stated['direction']}",
        "dtype": stated["dtype"],
        "layout": _LAYOUTS[rank] if stated["layout"] == "NHWC" else stated["layout"],
        **{ours: stated[theirs] for ours, theirs in _TOTALS.items()},
        **{ours: [stated[name] for name in theirs[-rank:]] for ours, theirs in _AXES.items()},
    }


def conv_request_fields(problem: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of a `ConvGroupedRequest`, except `arch`. Raises InputError if it cannot describe the problem."""
    rank = len(problem["input"])
    if problem["layout"] != _LAYOUTS.get(rank) or problem["pad"] != problem["pad_end"]:
        raise InputError("rocKE takes 2-D and 3-D channels-last convolutions with symmetric padding")
    fields = {"direction": problem["op"].removeprefix("conv_"), "dtype": problem["dtype"], "layout": "NHWC"}
    fields |= {theirs: problem[ours] for ours, theirs in _TOTALS.items()}
    for ours, theirs in _AXES.items():
        fields |= zip(theirs[-rank:], problem[ours], strict=True)
    return fields
