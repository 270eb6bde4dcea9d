"""Problems from records in other tools' spellings, and back to flat columns."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.dtypes import canonical_dtype
from kernelrank.core.records.problem import Problem, Scalar
from kernelrank.formats import spellings
from kernelrank.formats.cells import has_unit, parse_number, squash
from kernelrank.formats.spellings import AXES, DGRAD, FWD, WGRAD
from kernelrank.ops import language_models
from kernelrank.ops.conv.problem import CONV_OPS
from kernelrank.ops.parse import has_parser, parse_problem

Record = Mapping[str, Any]

# A transposed convolution's forward pass is the data gradient of the plain one with input and output swapped.
_TRANSPOSED = {FWD: DGRAD, DGRAD: FWD, WGRAD: WGRAD}
_LAYOUTS = {
    **dict.fromkeys(("NLC", "NWGC", "NHWGC", "NDHWGC", "CHANNELSLAST", "CHANNELSLAST3D"), "NHWC"),
    **dict.fromkeys(("NCL", "NGCW", "NGCHW", "NGCDHW", "CHANNELSFIRST", "CONTIGUOUSFORMAT"), "NCHW"),
}
_DEFAULTS = {"stride": 1, "pad": 0, "dilation": 1, "output_pad": 0}
_SCALAR_NAME = re.compile(r"(?=.{1,64}$)[#\w][\w.()\[\]/%-]*( [\w.()\[\]/%-]+){0,4}")
_PROSE = re.compile(r"[{}<>]|='|^\[[{(']|(\S+\s+){6}")
_CONV_SIZES = {"input", "hi", "wi", "filter", "weight"}
_YES, _NO = ("t", "c", "true", "1", "yes", "y"), ("n", "false", "0", "no", "f")
# BLAS is column-major, so to it a row-major matrix is a transposed one.
_ORDERS = dict.fromkeys(("r", "row", "rowmajor"), "T") | dict.fromkeys(
    ("col", "column", "colmajor", "columnmajor"), "N"
)
# hipBLASLt's numbers for what shares a scale. PyTorch's log of its calls gives the type of a single one.
_SCALES = {"0": "none", "false": "none", "1": "tensor", "true": "tensor", "f32_r": "tensor", "2": "row"}
_SCALES |= {"3": "1x32", "1001": "1x32"}


class UnclearField(InputError):
    """A value that may change a problem, and is not understood."""


@dataclass
class Defaults:
    """What fills in for a file. `notes` counts what had to be assumed or passed over, for the user to read.

    `fields` are those that the operation is known to have, from its catalog or its model.
    `own` says that `op` is a catalog's or a model's name, so that `matmul` is not taken as a spelling of `gemm`.
    """

    op: str | None = None
    dtype: str | None = None
    layout: str | None = None
    fields: Collection[str] = ()
    own: bool = False
    notes: Counter[str] = field(default_factory=Counter)
    ignored: Counter[str] = field(default_factory=Counter)

    def gap(self, field: str | None) -> None:
        """Note an empty cell. Those of depth and height are usual in a table of several ranks."""
        if field in ("groups", "batch", "stride", "pad", "dilation", "stride_w", "pad_w", "dilation_w"):
            self.notes[f"where {field} is empty, its default was taken"] += 1

    def remarks(self) -> list[str]:
        names = [name if name.isprintable() and len(name) < 40 else brief(name, 40) for name in self.ignored]
        listed = ", ".join(names[:20]) + ", ..." * (len(names) > 20)
        return [*self.notes, *[f"passed over, as not part of a problem: {listed}"] * bool(names)]

    def need_dtype(self) -> str:
        if self.dtype is None:
            raise InputError("it states no data type: pass --dtype, such as --dtype bf16", "dtype")
        return self.dtype


def family_of(names: tuple[str, ...], stated_op: object, defaults: Defaults) -> str:
    """`conv`, `gemm`, or empty for an operation of named scalars."""
    by_names = spellings.family_of_names(names)
    if (op := defaults.op if stated_op is None else str(stated_op)) and not has_parser(op):
        if op == defaults.op and (defaults.own or defaults.fields):
            return ""
        # Without a convolution's sizes, `forward` or `b` is the name of the user's own operation.
        sized = by_names or _CONV_SIZES.intersection(spellings.fields_of(names, "conv").values())
        if spellings.is_direction(op) and not sized:
            return ""
    if stated_op is not None:
        return spellings.parse_op(str(stated_op))[0]
    asked = spellings.parse_op(defaults.op)[0] if defaults.op else by_names
    return asked and (by_names or asked)


def key_for(record: Record, field: str) -> str:
    """The one key that gives `op` or `count`. Beside `count`, a `frequency` is a value of the problem."""
    if field in record:
        return field
    return next(
        (name for name, held in spellings.fields_of(tuple(record), "").items() if held == field), field
    )


def stated(record: Record, field: str) -> Any:
    return record.get(key_for(record, field))


def count_key(record: Record, defaults: Defaults) -> str | None:
    """The key that says how often the record occurs, if one does.

    An operation of the user's own may have a field of such a name. It is taken as one where the catalog has
    it, or where the problem would otherwise have no size at all.
    """
    if (key := key_for(record, "count")) not in record:
        return None
    if f"problem.{key}" in record or family_of(tuple(record), stated(record, "op"), defaults):
        return key
    if key in defaults.fields:
        return count_key({name: value for name, value in record.items() if name != key}, defaults)
    if not defaults.fields and not any(
        type(_whole(v)) in (int, float) for n, v in record.items() if n != key
    ):
        defaults.notes[f"{key} is the only number, so it was taken as a size and not as a repeat count"] += 1
        return None
    return key


def _own_name(key: str) -> str:
    bare = key.removeprefix("problem.")
    return bare if spellings.names_count(bare) else key


def _usual_type(name: str, value: Any) -> Any:
    typed = isinstance(value, str) and re.search("type|precision", name.lower())
    return (typed and canonical_dtype(value)) or value


def check_scalars(columns: Mapping[str, Sequence[Any]]) -> None:
    """Refuse a table's columns as named scalars if they look like pieces of a log or of a report."""
    for name, values in columns.items():
        stray = (
            name
            if not _SCALAR_NAME.fullmatch(name)
            else next((v for v in values if _PROSE.search(str(v))), None)
        )
        if stray is not None:
            raise InputError(
                f"it looks like a log or a report, since {brief(stray)} would be part of a problem: "
                "save a table with a plain heading for each size"
            )
    if columns and not any(isinstance(_whole(value), int) for values in columns.values() for value in values):
        raise InputError(
            f"it looks like a report, since no whole number is among {brief(', '.join(columns))}: add the sizes"
        )


def known_fields(op: str, record: Record, defaults: Defaults) -> Collection[str]:
    """Those of the catalog or model, or of a built-in operation unless `record` shows that it is the user's own."""
    if defaults.fields and defaults.op in (None, op):
        return defaults.fields
    built_in = language_models.declared(op).fields if op in language_models.NAMES else ()
    return built_in if {*record, "dtype"} == {*built_in, "op"} else ()


def scalar_problem(record: Record, defaults: Defaults) -> Problem:
    """A problem of named scalars. A flag would change its key, so it adds a value only to a known field."""
    if not (defaults.own or defaults.fields):  # else a kernel or a rule may compare a type's own spelling
        record = {name: _usual_type(name, value) for name, value in record.items()}
        for name in (name for name, value in record.items() if has_unit(value)):
            defaults.notes[f"{brief(name)} is taken as text, because it has a unit: write numbers alone"] += 1
    problem = parse_problem(record)
    for name, given in (("dtype", defaults.dtype), ("layout", defaults.layout)):
        if given is None or stated(record, name) is not None:
            continue
        if name in known_fields(problem.op, record, defaults):
            problem = parse_problem({**problem.fields, name: given})
        else:
            defaults.notes[
                f"--{name} was not used, because these problems of {brief(problem.op)} are not known to have a "
                f"{name}: if they do, state it beside their other values"
            ] += 1
    return problem


def problems_from_record(record: Record, defaults: Defaults) -> list[Problem]:
    """One problem for each direction that `record` asks for."""
    op = stated(record, "op")
    family = family_of(tuple(record), op, defaults)
    if not family:
        if op is None and defaults.op is None:
            names = brief(", ".join(record))
            raise InputError(
                f"{names} is neither a convolution nor a GEMM: name its operation with --op", "op"
            )
        used = key_for(record, "op"), count_key(record, defaults)
        scalars = {_own_name(k): v for k, v in record.items() if v is not None and k not in used}
        op = defaults.op if op is None else op
        if nested := [name for name, value in scalars.items() if isinstance(value, dict | list | tuple)]:
            raise InputError(
                f"{brief(op)} is not a convolution or a GEMM, so its values must be scalars, "
                f"and {brief(nested[0])} is not",
                nested[0],
            )
        return [scalar_problem({"op": op, **scalars}, defaults)]
    roles = spellings.fields_of(tuple(record), family)
    fields: dict[str, Any] = {}
    for name, value in record.items():
        value = value.strip() if isinstance(value, str) else value
        role = roles.get(name)
        if role is None and isinstance(value, str):
            role = spellings.field_by_value(name, value)
        if value is None:
            defaults.gap(role)
        elif role == "weight" and isinstance(value, int | float):  # a case's importance, not a tensor
            defaults.ignored[name] += 1
        elif role in fields and not same(role, fields[role], value):
            raise UnclearField(f"{brief(name)} gives {role} a second time, and they differ: remove one", name)
        elif role:
            fields[role] = value
        elif spellings.may_change(family, name, value):
            raise UnclearField(
                f"{brief(name)} may change the problem, but is not known: rename or remove it", name
            )
        else:
            defaults.ignored[name] += 1
    return conv_problems(fields, defaults) if family == "conv" else [gemm_problem(fields, defaults)]


def same(field: str, one: Any, other: Any) -> bool:
    return bool(_option(field, one) == _option(field, other))


def _whole(value: Any) -> Any:
    """Text that spells a number becomes one. `parse_problem` checks the result."""
    number = parse_number(value.strip()) if isinstance(value, str) else value
    number = value if number is None else number
    return int(number) if isinstance(number, float) and number.is_integer() else number


def is_true(value: Any, name: str) -> bool:
    if (text := str(_whole(value)).lower()) not in _YES + _NO:
        raise InputError(f"{name} must be true or false, not {brief(value)}", name)
    return text in _YES


def _dtype(fields: Record, defaults: Defaults) -> Any:
    return _option("dtype", fields.get("dtype") or fields.get("dtype_a") or defaults.need_dtype())


def _trans(fields: Record, defaults: Defaults) -> Any:
    """From `TN`, a flag for each operand, or their orders in memory: `rcr`, or RowMajor and ColumnMajor."""
    sides = {name: fields.get(name, "N") for name in ("trans_a", "trans_b")}
    # In a list of convolutions and GEMMs, a layout such as NHWC is for the convolutions.
    if (
        not sides.keys() & fields.keys()
        and defaults.layout
        and not re.search("[WL]", defaults.layout.upper())
    ):
        fields = {"trans": defaults.layout, **fields}
    if "trans" in fields:
        if not re.fullmatch("[rc]{3}", orders := str(fields["trans"]).lower()):
            return fields["trans"]
        sides = {
            name: "row" if order == "r" else "column" for name, order in zip(sides, orders, strict=False)
        }
    elif not sides.keys() & fields.keys():
        defaults.notes["no transposes are stated, so they were taken as NN: --layout TN names others"] += 1
    letters = ""
    for name, value in sides.items():
        if letter := _ORDERS.get(squash(str(value))):
            defaults.notes["a row-major A or B was taken as T, and a column-major one as N"] += 1
        letters += letter or "NT"[is_true(value, name)]
    return letters


def row_major(transposed: bool) -> str:
    """The `trans_a` or `trans_b` of an operand of a tool whose matrices are row-major unless transposed."""
    return "column" if transposed else "row"


def strided_operands(
    sizes: Sequence[Any], strides: Sequence[Sequence[Any]], defaults: Defaults
) -> dict[str, Any]:
    """The fields of A(m, k) times B(k, n), from `sizes` m, n and k and each operand's two strides, if known."""
    fields = dict(zip("mnk", sizes, strict=True))
    if not all(strides):
        defaults.notes["no strides are stated, so A and B were taken as row-major, which may be wrong"] += 1
    for side, (down, across) in zip("ab", (some or (0, 1) for some in strides), strict=True):
        fields |= {f"trans_{side}": row_major(across != 1), f"ld{side}": down if across == 1 else across}
    return fields


def _option(name: str, value: Any) -> Any:
    if name == "bias":
        return is_true(value, name)
    return (name.startswith("dtype") and spellings.parse_dtype(str(value))) or value


def is_option_value(name: str, value: Any) -> bool:
    try:
        return bool(gemm_problem({"dtype": "fp32", "m": 1, "n": 1, "k": 1, name: value}, Defaults()))
    except InputError:
        return False


def leading_dimensions(gemm: Record) -> dict[str, int]:
    """Those that a GEMM states, and otherwise the packed ones."""
    m, n, k, trans = (gemm[name] for name in ("m", "n", "k", "trans"))
    packed = {"lda": k if trans[0] == "T" else m, "ldb": n if trans[1] == "T" else k, "ldc": m, "ldd": m}
    return {name: gemm.get(name, value) for name, value in packed.items()}


def gemm_problem(fields: Record, defaults: Defaults) -> Problem:
    """From fields under our own flat names. Leading dimensions are kept only where they are not packed."""
    gemm = {name: _whole(fields[name]) for name in ("m", "n", "k", "batch") if name in fields}
    gemm |= {"op": "gemm", "trans": _trans(fields, defaults), "dtype": _dtype(fields, defaults)}
    gemm |= {n: _option(n, fields[n]) for n in spellings.GEMM_OPTIONS if fields.get(n) is not None}
    if "scale_a" in gemm or "scale_b" in gemm:
        sides = (str(_whole(gemm.pop(name, 0))).lower() for name in ("scale_a", "scale_b"))
        gemm["scaling"] = "/".join(_SCALES.get(side, side) for side in sides)
    problem = parse_problem(gemm)
    packed = leading_dimensions(problem.fields)
    strides = {name: _whole(fields[name]) for name in packed if name in fields}
    strides = {name: value for name, value in strides.items() if value not in (0, -1, packed[name])}
    return parse_problem(gemm | strides) if strides else problem


def conv_ops(fields: Record, defaults: Defaults) -> tuple[tuple[str, ...], bool]:
    """The operations that the fields ask for, and whether they describe a transposed convolution."""
    variant = str(fields.get("variant", ""))
    _, named, transposed = spellings.parse_op(str(fields.get("op", variant)))
    transposed = transposed or squash(variant) == "trans" or spellings.parse_op(variant)[2]
    transposed = transposed or ("transposed" in fields and is_true(fields["transposed"], "transposed"))
    if "grads" in fields:
        grads = fields["grads"]
        wanted = grads if isinstance(grads, list | tuple) else re.findall(r"\w+", str(grads))
        ops = tuple(
            op for grad in wanted if squash(str(grad)) != "dbias" for op in spellings.parse_direction(grad)
        )
    elif "forw" in fields:
        ops = spellings.parse_mask(_whole(fields["forw"]))
    elif named or "direction" in fields:
        ops = spellings.parse_direction(named or fields["direction"])
        if (
            named
            and "direction" in fields
            and not set(ops) & {*spellings.parse_direction(fields["direction"])}
        ):
            raise InputError(f"op {brief(named)} and direction {brief(fields['direction'])} disagree", "op")
    elif defaults.op and (asked := spellings.parse_op(defaults.op)[1]):
        return spellings.parse_direction(asked), transposed
    else:
        defaults.notes["no direction is stated, so it was taken as forward: --op names another"] += 1
        ops = (FWD,)
    if not ops:
        raise InputError("grads names no gradient of the input or the weights", "grads")
    return tuple(_TRANSPOSED[op] for op in ops) if transposed else ops, transposed


def _listed(value: Any, name: str) -> list[int]:
    """`3`, `[3, 3]`, `3x3` or `(3, 3)`."""
    items = re.split(r"[\sxX×,;]+", value.strip("[]() ,")) if isinstance(value, str) else value
    numbers = [_whole(item) for item in (items if isinstance(items, list | tuple) else [items])]
    if not numbers or any(type(number) is not int for number in numbers):
        raise InputError(f"{name} must be whole numbers, not {brief(value)}", name)
    return numbers


def _from_tensors(fields: Record) -> Record:
    """Whole shapes, as frameworks print them: N, C, H, W with K, C/g, R, S, or both with the channels last."""
    x, w = _listed(fields.get("input"), "input"), _listed(fields["weight"], "weight")
    groups, readings = _whole(fields.get("groups", 1)), []
    if len(x) == len(w) > 2 and type(groups) is int and not conv_ops(fields, Defaults())[1]:
        for channels, spatial in ((1, slice(2, None)), (-1, slice(1, -1))):
            if x[channels] == w[channels] * groups:
                readings.append(
                    {"n": x[0], "c": x[channels], "k": w[0], "input": x[spatial], "filter": w[spatial]}
                )
    if not readings:
        raise InputError(
            f"input {brief(x)} and weight {brief(w)} are not the tensors of a plain convolution", "weight"
        )
    if readings[0] != readings[-1]:
        raise InputError(
            "input and weight read with the channels first or last: give n, c, k and filter", "weight"
        )
    return {name: value for name, value in fields.items() if name != "output"} | readings[0]


def _rank(fields: Record) -> int:
    if "spatial_dims" in fields:
        if (rank := _whole(fields["spatial_dims"])) not in (1, 2, 3):
            raise InputError(f"spatial_dims must be 1, 2 or 3, not {brief(rank)}", "spatial_dims")
        return int(rank)
    if named := re.search("([123])d", str(fields.get("op", "")).lower()):
        return int(named[1])
    if "input" in fields:
        extents = _listed(fields["input"], "input")
        return len(extents) if len(extents) > 1 or isinstance(fields["input"], list | tuple) else 2
    # Tables that mix 2-D and 3-D give 2-D rows a depth of 1, or of 0.
    deep = any(_whole(fields.get(name, 1)) not in (0, 1) for name in ("di", "z"))
    if deep or ("di" in fields and "D" in str(fields.get("layout")).upper()):
        return 3
    return 2 if "hi" in fields else 1


def _axes(fields: Record, name: str, rank: int, default: list[int] | None) -> list[int] | None:
    """One list of a convolution, from the list, from one number for all axes, or from a column for each."""
    values: list[Any] = [None] * rank
    if name in fields:
        values = _listed(fields[name], name)
        if len(values) == 1 and not (name == "input" and isinstance(fields[name], list | tuple)):
            values = values * rank
        if len(values) != rank:
            fix = ": give the two sides as pad and pad_end" if name == "pad" else ""
            raise InputError(f"{name} must list {rank} numbers, not {brief(fields[name])}{fix}", name)
    for axis, flat in enumerate(AXES[name][-rank:]):
        if (value := fields.get(flat)) is not None:
            value = value if type(value) is int else _whole(value)
            if type(value) is not int:
                raise InputError(f"{flat} must be a whole number, not {brief(fields[flat])}", flat)
            if values[axis] not in (None, value):
                raise InputError(f"{name} and {flat} differ: remove one", flat)
            values[axis] = value
    if None not in values:
        return values
    if default is None and name != "output":
        raise InputError(f"it has no {AXES[name][values.index(None) - rank]} (an extent of the {name})", name)
    return default and [fill if value is None else value for value, fill in zip(values, default, strict=True)]


def _spans(conv: Record) -> list[int]:
    return [d * (f - 1) + 1 for f, d in zip(conv["filter"], conv["dilation"], strict=True)]


def _padding(fields: Record, conv: Record, defaults: Defaults) -> tuple[Any, Any]:
    rank = len(conv["input"])
    named = squash(fields["pad"]) if isinstance(fields.get("pad"), str) else ""
    mode = named if named.isalpha() else squash(str(fields.get("pad_mode", "default")))
    if mode == "valid":
        return [0] * rank, [0] * rank
    if mode in ("same", "sameupper", "samelower"):
        axes = zip(conv["input"], _spans(conv), conv["stride"], strict=True)
        totals = [max(span - (i % max(s, 1) or s), 0) for i, span, s in axes]
        less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
        return (more, less) if mode == "samelower" else (less, more)
    if mode not in ("default", "notset", "explicit", "zeros"):
        raise InputError(f"unknown padding {brief(mode)}: give pad and pad_end as numbers", "pad")
    pad = _axes(fields, "pad", rank, [0] * rank)
    pad_end = _axes(fields, "pad_end", rank, pad)
    ends = ("pad_end", *AXES["pad_end"])
    if (
        "causal" in fields
        and is_true(fields["causal"], "causal")
        and not any(name in fields for name in ends)
    ):
        assert pad is not None
        if rank > 1 or pad[0] not in (0, _spans(conv)[0] - 1):
            raise InputError(
                "it is causal, but does not say how each side is padded: give pad and pad_end", "pad"
            )
        defaults.notes["a causal 1-D convolution was padded only before its input"] += 1
        return [_spans(conv)[0] - 1], [0]
    return pad, pad_end


def _layout(fields: Record, defaults: Defaults) -> str:
    if "layout" not in fields and defaults.layout is None:
        defaults.notes["no layout is stated, so it was taken as channels-last: --layout names another"] += 1
    layout = str(fields.get("layout", defaults.layout or "NHWC"))
    return _LAYOUTS.get(squash(layout).upper().removeprefix("TORCH"), layout)


def conv_problems(fields: Record, defaults: Defaults) -> list[Problem]:
    """From fields under our own flat names, lists, or both."""
    fields = _from_tensors(fields) if "weight" in fields else fields
    rank = _rank(fields)
    conv: dict[str, Any] = {
        name: _whole(fields[name]) for name in ("n", "c", "k", "groups") if name in fields
    }
    for name in ("input", "filter", "stride", "dilation"):
        conv[name] = _axes(fields, name, rank, [_DEFAULTS[name]] * rank if name in _DEFAULTS else None)
    conv["pad"], conv["pad_end"] = _padding(fields, conv, defaults)
    ops, transposed = conv_ops(fields, defaults)
    if transposed:
        extra = _axes(fields, "output_pad", rank, [0] * rank) or []
        axes = zip(
            conv["input"], conv["stride"], conv["pad"], conv["pad_end"], _spans(conv), extra, strict=True
        )
        output, conv["input"] = conv["input"], [(i - 1) * s - p - e + f + o for i, s, p, e, f, o in axes]
        conv["c"], conv["k"] = conv.get("k"), conv.get("c")
    else:
        output = _axes(fields, "output", rank, None)
    conv |= {"layout": _layout(fields, defaults), "dtype": _dtype(fields, defaults)}
    gradient = {"dtype_dw": _option("dtype_dw", fields["dtype_dw"])} if "dtype_dw" in fields else {}
    problems = [parse_problem({"op": op, **conv, **(gradient if op == WGRAD else {})}) for op in ops]
    if output:
        axes = zip(conv["input"], conv["pad"], conv["pad_end"], _spans(conv), conv["stride"], strict=True)
        if output != (outputs := [(i + p + e - f) // s + 1 for i, p, e, f, s in axes]):
            fix = "check its output padding" if transposed else "if the padding is asymmetric, give pad_end"
            raise InputError(
                f"it states an output of {output}, but its extents give {outputs}: {fix}", "output"
            )
    return problems


def flatten(problem: Problem) -> dict[str, Scalar]:
    """A column for each number. A convolution has only the axes of its rank."""
    if problem.op not in CONV_OPS:
        return dict(problem.fields)
    rank = len(problem.fields["input"])
    flat: dict[str, Scalar] = {}
    for name, value in problem.fields.items():
        if name == "n":
            flat["spatial_dims"] = rank
        flat.update(zip(AXES[name][-rank:], value, strict=True) if name in AXES else [(name, value)])
    return flat
