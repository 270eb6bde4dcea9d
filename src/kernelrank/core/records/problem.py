"""A problem: one graph shape, validated and in one canonical form."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral, Real
from typing import Any

from kernelrank.core.errors import InputError, brief
from kernelrank.core.files import canonical_json, digest
from kernelrank.core.records.dtypes import ELEMENT_BYTES, canonical_dtype

Scalar = bool | int | float | str

CONV_OPS = ("conv_fwd", "conv_dgrad", "conv_wgrad")
MAX_EXTENT = 2**31 - 1
MAX_ELEMENTS = 2**53  # expressions compute in float64, which counts exactly up to here
MAX_FIELDS = 1024
MAX_TEXT = 256

_CONV_KEYS = ("op", "dtype", "layout", "n", "c", "k", "input", "filter")
_CONV_OPTIONS = ("groups", "stride", "pad", "pad_end", "dilation")
_LEADING_DIMENSIONS = ("lda", "ldb", "ldc", "ldd")
_GEMM_KEYS = ("op", "dtype", "m", "n", "k", "batch", "trans", *_LEADING_DIMENSIONS)
_CONV_KNOWN = frozenset(_CONV_KEYS + _CONV_OPTIONS)
_SEQUENCES = (list, tuple)
_CHANNELS_LAST = ("NWC", "NHWC", "NDHWC")
_CHANNELS_FIRST = ("NCW", "NCHW", "NCDHW")


@dataclass(frozen=True)
class Problem:
    """Made by `parse_problem`. `key` is the canonical JSON text: equal problems have equal keys."""

    key: str
    fields: Mapping[str, Any] = field(compare=False, repr=False)

    @property
    def op(self) -> str:
        return str(self.fields["op"])

    @cached_property
    def id(self) -> str:
        """A stable hash of the problem, for splits and for naming it in short."""
        return digest(self.key.encode())

    def to_json(self) -> dict[str, Any]:
        return {name: list(v) if isinstance(v, list) else v for name, v in self.fields.items()}

    @cached_property
    def variables(self) -> Mapping[str, Scalar]:
        """The names that expressions may read. `flops` and `bytes` are there where they are known."""
        if self.op in CONV_OPS:
            return _conv_variables(self.fields)
        if self.op == "gemm":
            return _gemm_variables(self.fields)
        return self.fields

    def __str__(self) -> str:
        shown = {
            name: "x".join(map(str, v)) if isinstance(v, list) else v
            for name, v in self.fields.items()
            if name != "op" and not (name == "pad_end" and v == self.fields.get("pad"))
        }
        return " ".join([self.op, *(f"{name}={v}" for name, v in shown.items())])


def parse_problem(raw: object) -> Problem:
    """Validate a problem in JSON form and fill in its defaults. A `count` key is ignored."""
    if isinstance(raw, Problem):
        return raw
    if not isinstance(raw, Mapping):
        raise InputError(f"a problem must be a JSON object, not {brief(raw)}", "problem")
    op = _text(raw, "op")
    fields = _conv(raw) if op in CONV_OPS else _gemm(raw) if op == "gemm" else _named_scalars(raw)
    return Problem(_conv_key(fields) if op in CONV_OPS else canonical_json(fields), fields)


def problem_from_key(key: str) -> Problem:
    return parse_problem(json.loads(key))


def _required(raw: Mapping[str, Any], name: str) -> Any:
    if raw.get(name) is None:
        raise InputError(f"the problem has no {name}: add it", name)
    return raw[name]


def _text(raw: Mapping[str, Any], name: str) -> str:
    value = _required(raw, name)
    if not isinstance(value, str) or not 0 < len(value) <= MAX_TEXT or not value.isprintable():
        raise InputError(f"{name} must be text of 1 to {MAX_TEXT} characters, not {brief(value)}", name)
    return value


def _whole(value: Any, name: str, least: int = 1) -> int:
    if type(value) is not int and not isinstance(value, bool):
        integral = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
        value = int(value) if integral else value
    if type(value) is not int or not least <= value <= MAX_EXTENT:
        raise InputError(
            f"{name} must be a whole number from {least} to {MAX_EXTENT}, not {brief(value)}", name
        )
    return value


def _per_axis(value: Any, name: str, rank: int, least: int = 1) -> list[int]:
    if not isinstance(value, _SEQUENCES) or len(value) != rank:
        raise InputError(
            f"{name} must list {rank} numbers, one for each extent of input, not {brief(value)}", name
        )
    for item in value:
        if type(item) is not int or not least <= item <= MAX_EXTENT:
            return [_whole(item, name, least) for item in value]
    return list(value)


def _dtype(raw: Mapping[str, Any]) -> str:
    spelling = _text(raw, "dtype")
    if name := canonical_dtype(spelling):
        return name
    raise InputError(f"unknown dtype {brief(spelling)}: use one of {', '.join(ELEMENT_BYTES)}", "dtype")


def _layout(raw: Mapping[str, Any], rank: int) -> str:
    layout = _text(raw, "layout").upper()
    for family in (_CHANNELS_LAST, _CHANNELS_FIRST):
        if layout in family:
            return family[rank - 1]
    if sorted(layout) != sorted(_CHANNELS_FIRST[rank - 1]):
        usual = f"{_CHANNELS_LAST[rank - 1]} or {_CHANNELS_FIRST[rank - 1]}"
        raise InputError(f"unknown layout {brief(layout)}: use {usual}", "layout")
    return layout


def _refuse_unknown(raw: Mapping[str, Any], known: tuple[str, ...]) -> None:
    for name in raw:
        if name not in known and name != "count":
            message = f"a {raw['op']} problem has no key {brief(name)}: its keys are {', '.join(known)}"
            raise InputError(message, str(name)[:MAX_TEXT])


def _refuse_oversized(name: str, *sizes: int) -> None:
    if max(sizes) > MAX_ELEMENTS:
        raise InputError(
            f"a tensor of {max(sizes):.3g} elements is over the limit of 2^53: check the extents", name
        )


def _outputs(conv: Mapping[str, Any]) -> list[int]:
    taps = conv["filter"], conv["stride"], conv["pad"], conv["pad_end"], conv["dilation"]
    return list(map(_output, conv["input"], *taps))


def _output(extent: int, taps: int, stride: int, pad: int, pad_end: int, dilation: int) -> int:
    return (extent + pad + pad_end - dilation * (taps - 1) - 1) // stride + 1


def _conv_key(conv: Mapping[str, Any]) -> str:
    """What `canonical_json` gives, in half the time: parsing a convolution is a part of every sort."""
    return (
        f'{{"c":{conv["c"]},"dilation":{conv["dilation"]},"dtype":"{conv["dtype"]}","filter":{conv["filter"]},'
        f'"groups":{conv["groups"]},"input":{conv["input"]},"k":{conv["k"]},"layout":"{conv["layout"]}",'
        f'"n":{conv["n"]},"op":"{conv["op"]}","pad":{conv["pad"]},"pad_end":{conv["pad_end"]},'
        f'"stride":{conv["stride"]}}}'
    ).replace(" ", "")


def _conv(raw: Mapping[str, Any]) -> dict[str, Any]:
    if not _CONV_KNOWN.issuperset(raw):
        _refuse_unknown(raw, _CONV_KEYS + _CONV_OPTIONS)
    extents = _required(raw, "input")
    if not isinstance(extents, _SEQUENCES) or not 1 <= len(extents) <= 3:
        raise InputError(
            f"input must list 1 to 3 spatial extents, such as [56, 56], not {brief(extents)}", "input"
        )
    rank = len(extents)
    pad = _per_axis(raw.get("pad", [0] * rank), "pad", rank, 0)
    conv: dict[str, Any] = {
        "op": CONV_OPS[CONV_OPS.index(raw["op"])],  # plain text, where the caller's may be an enum
        "dtype": _dtype(raw),
        "layout": _layout(raw, rank),
        "n": _whole(_required(raw, "n"), "n"),
        "c": _whole(_required(raw, "c"), "c"),
        "k": _whole(_required(raw, "k"), "k"),
        "input": _per_axis(extents, "input", rank),
        "filter": _per_axis(_required(raw, "filter"), "filter", rank),
        "groups": _whole(raw.get("groups", 1), "groups"),
        "stride": _per_axis(raw.get("stride", [1] * rank), "stride", rank),
        "pad": pad,
        "pad_end": _per_axis(raw.get("pad_end", pad), "pad_end", rank, 0),
        "dilation": _per_axis(raw.get("dilation", [1] * rank), "dilation", rank),
    }
    n, c, k, groups = conv["n"], conv["c"], conv["k"], conv["groups"]
    if c % groups or k % groups:
        raise InputError(
            f"groups ({groups}) must divide both c ({c}) and k ({k}), which are totals", "groups"
        )
    outputs = _outputs(conv)
    if min(outputs) < 1:
        padded = [sum(axis) for axis in zip(conv["input"], pad, conv["pad_end"], strict=True)]
        raise InputError(
            f"filter {conv['filter']} with dilation {conv['dilation']} is larger than the padded input "
            f"{padded}: add padding or use a smaller filter",
            "filter",
        )
    weights = k * (c // groups) * math.prod(conv["filter"])
    _refuse_oversized("input", n * c * math.prod(conv["input"]), n * k * math.prod(outputs), weights)
    return conv


def _gemm(raw: Mapping[str, Any]) -> dict[str, Any]:
    _refuse_unknown(raw, _GEMM_KEYS)
    trans = raw.get("trans", "NN")
    if not isinstance(trans, str) or trans.upper() not in ("NN", "NT", "TN", "TT"):
        raise InputError(f"trans must be NN, NT, TN or TT, not {brief(trans)}", "trans")
    m, n, k = (_whole(_required(raw, name), name) for name in "mnk")
    batch = _whole(raw.get("batch", 1), "batch")
    _refuse_oversized("m", batch * m * n, batch * m * k, batch * n * k)
    strides = {name: _whole(raw[name], name) for name in _LEADING_DIMENSIONS if name in raw}
    gemm = {
        "op": "gemm",
        "dtype": _dtype(raw),
        "m": m,
        "n": n,
        "k": k,
        "batch": batch,
        "trans": trans.upper(),
    }
    return gemm | strides


def _named_scalars(raw: Mapping[str, Any]) -> dict[str, Any]:
    if len(raw) > MAX_FIELDS:
        raise InputError(f"a problem may have {MAX_FIELDS} keys, not {len(raw)}", "problem")
    fields: dict[str, Any] = {"op": raw["op"]}
    for name, value in raw.items():
        if not isinstance(name, str) or len(name) > MAX_TEXT or name.startswith(("kernel.", "device.")):
            raise InputError(f"{brief(name)} cannot name a problem's value: rename it", "problem")
        if name == "count":
            continue
        if isinstance(value, str):
            fields[name] = _text(raw, name) if value else value
        elif isinstance(value, bool):
            fields[name] = value
        elif isinstance(value, Real) and -1e300 < value < 1e300:  # type: ignore[operator]
            number = float(value)
            fields[name] = int(number) if number.is_integer() and abs(number) <= MAX_ELEMENTS else number
        else:
            raise InputError(f"{name} must be a finite number, text or a boolean, not {brief(value)}", name)
    return fields


def _conv_variables(conv: Mapping[str, Any]) -> dict[str, Scalar]:
    """Every convolution reads as 3-D: the axes that it lacks come first and have extent 1."""
    n, c, k, groups, rank = conv["n"], conv["c"], conv["k"], conv["groups"], len(conv["input"])
    ones, zeros = [1] * (3 - rank), [0] * (3 - rank)
    di, hi, wi = ones + conv["input"]
    do, ho, wo = ones + _outputs(conv)
    z, y, x = ones + conv["filter"]
    stride, dilation = ones + conv["stride"], ones + conv["dilation"]
    pad, pad_end = zeros + conv["pad"], zeros + conv["pad_end"]
    outputs, per_output, size = n * k * do * ho * wo, c // groups * z * y * x, ELEMENT_BYTES[conv["dtype"]]
    return {
        "op": conv["op"], "dtype": conv["dtype"], "layout": conv["layout"],
        "n": n, "c": c, "k": k, "groups": groups,
        "di": di, "hi": hi, "wi": wi,
        "do": do, "ho": ho, "wo": wo,
        "z": z, "y": y, "x": x,
        "stride_d": stride[0], "stride_h": stride[1], "stride_w": stride[2],
        "pad_d": pad[0], "pad_h": pad[1], "pad_w": pad[2],
        "pad_end_d": pad_end[0], "pad_end_h": pad_end[1], "pad_end_w": pad_end[2],
        "dilation_d": dilation[0], "dilation_h": dilation[1], "dilation_w": dilation[2],
        "spatial_dims": rank,
        "channels_last": conv["layout"] in _CHANNELS_LAST,
        "element_bytes": size,
        "flops": 2 * outputs * per_output,
        "bytes": size * (n * c * di * hi * wi + outputs + k * per_output),
    }  # fmt: skip


def _gemm_variables(gemm: Mapping[str, Any]) -> dict[str, Scalar]:
    m, n, k, batch, size = gemm["m"], gemm["n"], gemm["k"], gemm["batch"], ELEMENT_BYTES[gemm["dtype"]]
    return {
        **gemm,
        "trans_a": gemm["trans"][0] == "T",
        "trans_b": gemm["trans"][1] == "T",
        "element_bytes": size,
        "flops": 2 * batch * m * n * k,
        "bytes": size * batch * (m * k + k * n + m * n),
    }
