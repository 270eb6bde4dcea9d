"""MIOpenDriver's commands, with the dialects of rocMLIR and IREE: read, and written back.

Their GEMMs are row-major.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.problem import Problem
from kernelrank.formats.convolutions import conv_problems, flatten
from kernelrank.formats.fields import Defaults, is_true
from kernelrank.formats.gemms import gemm_problem, row_major
from kernelrank.formats.spellings import AXES, parse_op
from kernelrank.ops.conv.problem import CONV_OPS

Flags = Sequence[tuple[str, str | None]]

_TYPES = {
    "": "fp32",
    "fp16": "fp16",
    "bfp16": "bf16",
    "int8": "int8",
    "fp64": "fp64",
    "fp8": "fp8",
    "bfp8": "bf8",
}
_ALSO_TYPES = {"fp32": "fp32", "bf16": "bf16", "fp8_fp8": "fp8"}

# A field, then its flags; the first is the one that we write.
_CONV_FLAGS = """
    n -n --batchsize; c -c --in_channels; k -k --out_channels; groups -g --group_count --groupsize;
    di --in_d -!; hi -H --in_h; wi -W --in_w; z --fil_d -@; y -y --fil_h; x -x --fil_w;
    pad_d --pad_d -$ --padding_d --padding_d_l; pad_h -p --pad_h --padding_h --padding_h_l;
    pad_w -q --pad_w --padding_w --padding_w_l;
    pad_end_d --padding_d_r; pad_end_h --padding_h_r; pad_end_w --padding_w_r;
    stride_d --conv_stride_d -#; stride_h -u --conv_stride_h; stride_w -v --conv_stride_w;
    dilation_d --dilation_d -^; dilation_h -l --dilation_h; dilation_w -j --dilation_w;
    output_pad_d --trans_output_pad_d -%; output_pad_h -Y --trans_output_pad_h;
    output_pad_w -X --trans_output_pad_w;
    spatial_dims --spatial_dim -_; forw -F --forw; mode -m --mode; dtype --fp16 --bf16; pad_mode -z --pad_mode;
    in_layout --in_layout -I; fil_layout --fil_layout -f; out_layout --out_layout -O;
    tensor_vect -Z --tensor_vect; vector_length -L --vector_length; pad_val -r --pad_val;
    in_cast_type -U --in_cast_type; wei_cast_type -R --wei_cast_type; out_cast_type -T --out_cast_type;
    run -i --iter -V --verify -t --time -w --wall -s --search -S --solution -P --printconv -o --dump_output -C
    --verification_cache -G --gpualloc -N --init_output_nan -d --in_data -e --weights -a --in_bias -D
    --dout_data -& --tuning_policy --gpubuffer_check --use_hip_graph --perf_config -b --bias -M --math_type
    -supportsSplitK --splat-input-value --verify-numerics
"""
_GEMM_FLAGS = """
    m -m --a_h; n -n --b_w; k -k --a_w; batch -b --batch_count -g; trans_a -u --transA -transA;
    trans_b -v --transB -transB; trans_out -transO -transC; column_major -C --isColMajor; dtype_c -out_datatype;
    run -F --forw -A --alpha -B --beta -i --iter -V --verify -t --time -supportsSplitK
"""
_MATMUL_FLAGS = """
    m -M --m; n -N --n; k -K --k; batch -B --b; dtype --a_type; dtype_b --b_type; dtype_c --out_type;
    trans_a --transA; trans_b --transB; bias --bias; run --bias_type
"""
# In the driver of IREE's Fusilli these take no value.
_SWITCHES = {"--fp16": "fp16", "--bf16": "bf16", "--transA": "1", "--transB": "1", "--bias": "1"}
# Those of rocmlir-gen that say how to build and check a problem, without their dashes.
_GENERATOR_FLAGS = re.compile(
    r"arch|num_cu|num_chiplets|perf_config|kernel-repeats|ph|pr|pv\w*|rand\w*|mfma|wmma"
)
_CONV_DEFAULTS = {"n": 100, "c": 3, "k": 32, "hi": 32, "wi": 32, "y": 3, "x": 3, "di": 32, "z": 3}
_PLAIN = {"tensor_vect": "0", "vector_length": "1", "pad_val": "0"} | {
    f"{tensor}_cast_type": "-1" for tensor in ("in", "wei", "out")
}


def _table(text: str) -> dict[str, list[str]]:
    return {field: flags for field, *flags in map(str.split, text.split(";"))}


_WRITTEN = {field: flags[0] for field, flags in _table(_CONV_FLAGS).items()}
_CONV, _GEMM, _MATMUL = (
    {flag: field for field, flags in _table(text).items() for flag in flags}
    for text in (_CONV_FLAGS, _GEMM_FLAGS, _MATMUL_FLAGS)
)


def _fields(flags: Flags, known: Mapping[str, str], defaults: Defaults) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for flag, value in flags:
        if flag not in known:
            raise InputError(f"unknown flag {brief(flag)}")
        if known[flag] != "run":
            if (value := _SWITCHES.get(flag) if value is None else value) is None:
                raise InputError(f"{flag} has no value: is the line cut short?")
            parsed = int(value) if value.isdecimal() and len(value) < 20 else value
            if fields.get(known[flag], parsed) != parsed:
                defaults.notes[f"{flag} is given twice on a line, so the last value was taken"] += 1
            fields[known[flag]] = parsed
    return fields


def _fill(fields: dict[str, Any], standard: Mapping[str, int], named: bool, defaults: Defaults) -> None:
    """The driver's own defaults apply only to what is clearly its command, and is not cut short."""
    missing = [name for name in standard if name not in fields]
    if len(missing) == len(standard):
        raise InputError("the command has no sizes: is the line cut short?")
    if not named and set(missing) - {"y", "x", "z"}:
        raise InputError(f"the flags give no {', '.join(missing)}: is the line cut short?")
    for name in missing:
        fields[name] = standard[name]
        defaults.notes[
            f"a command gives no {name}, so MIOpenDriver's default of {standard[name]} was taken"
        ] += 1


def read_driver(word: str | None, flags: Flags, defaults: Defaults) -> list[Problem]:
    """`word` is the driver's first argument, such as `convfp16`, or None on a line of bare flags."""
    if word is None:
        return _conv(_fields(flags, _CONV, defaults), False, defaults)
    if word == "matmul":
        return _gemm(_fields(flags, _MATMUL, defaults), False, defaults)
    kind, dtype = word[:4].lower(), (_TYPES | _ALSO_TYPES).get(word[4:].lower())
    if kind not in _READERS or dtype is None:
        raise InputError(f"{brief(word)} is not a convolution or a GEMM")
    known, read = _READERS[kind]
    return read({"dtype": dtype} | _fields(flags, known, defaults), True, defaults)


def read_rocmlir(flags: Flags, defaults: Defaults) -> list[Problem]:
    """The flags of rocmlir-gen, which take one dash or two. Here `-t` is the type, and not a switch."""
    settings = {flag.lstrip("-"): value for flag, value in flags}
    operation, dtype = settings.pop("operation", None) or "conv", settings.pop("t", None)
    kind, direction, _ = parse_op(operation)
    if kind not in _READERS:
        raise InputError(f"{brief(operation)} is not a convolution or a GEMM")
    known, read = _READERS[kind]
    own = [
        (f"--{name}" if f"--{name}" in known else f"-{name}", value)
        for name, value in settings.items()
        if not _GENERATOR_FLAGS.fullmatch(name)
    ]
    fields = _fields(own, known, defaults) | {"dtype": dtype, "direction": direction or "fwd"}
    return read(fields, False, defaults)


def _gemm(fields: dict[str, Any], named: bool, defaults: Defaults) -> list[Problem]:
    if str(fields.get("trans_out", "false")).lower() not in ("false", "0"):
        raise InputError("a problem cannot describe a transposed output")
    _fill(fields, dict.fromkeys("mnk", 256), named, defaults)
    for name in ("trans_a", "trans_b"):
        transposed = is_true(fields.get(name, 0), name)
        fields[name] = transposed if is_true(fields.get("column_major", 0), "-C") else row_major(transposed)
    return [gemm_problem(fields, defaults)]


def _conv(fields: dict[str, Any], named: bool, defaults: Defaults) -> list[Problem]:
    rank = fields.setdefault("spatial_dims", 2)
    if rank not in (2, 3):
        raise InputError(f"--spatial_dim must be 2 or 3, not {brief(rank)}")
    if rank == 2 and any(fields.get(name, 1) not in (0, 1) for name in ("di", "z")):
        defaults.notes["depth flags were passed over without --spatial_dim 3, as MIOpenDriver does"] += 1
    _fill(
        fields,
        {k: v for k, v in _CONV_DEFAULTS.items() if rank == 3 or k not in ("di", "z")},
        named,
        defaults,
    )
    for name, plain in _PLAIN.items():
        if str(fields.get(name, plain)) != plain:
            raise InputError(f"a problem cannot describe --{name} {brief(fields[name])}")
    if type(fields.get("mode")) is int:  # Fusilli's long name for -F
        fields["forw"] = fields.pop("mode")
    if (mode := str(fields.get("mode", "conv")).lower()) not in ("conv", "trans"):
        raise InputError(f"-m must be conv or trans, not {brief(mode)}")
    if "direction" not in fields and (named or not defaults.op):
        fields.setdefault("forw", 0)
    fields |= {"transposed": mode == "trans", "layout": _layout(fields, defaults, named)}
    _apply_pad_mode(fields, defaults)
    return conv_problems(fields, defaults)


_READERS = {"conv": (_CONV, _conv), "gemm": (_GEMM, _gemm)}


def _layout(fields: Mapping[str, Any], defaults: Defaults, named: bool) -> str:
    stated = {name: str(fields[name]) for name in ("in_layout", "fil_layout", "out_layout") if name in fields}
    layouts = {_plain_layout(name, text, fields.get("groups", 1) != 1) for name, text in stated.items()}
    if len(layouts) > 1:
        raise InputError(
            f"its tensors have different layouts ({brief(' '.join(stated.values()))}), and a problem has one"
        )
    if layouts - {"NCHW", "NCDHW"} and len(stated) < 3:
        defaults.notes["a layout that is given for only some of a command's tensors was taken for all"] += 1
    return layouts.pop() if layouts else "NCHW" if named else defaults.layout or "NCHW"


def _plain_layout(name: str, text: str, grouped: bool) -> str:
    """rocMLIR numbers the spatial axes and names the group: `NGC01`, and `GKC01` or `GNC01` for the filter."""
    layout = text.upper().translate(str.maketrans("012", "DHW" if "2" in text else "HW2"))
    is_filter = name == "fil_layout"
    layout = layout.translate(str.maketrans("KZYX", "NDHW") if is_filter else str.maketrans("K", "C"))
    if grouped and not is_filter and "G" in layout and "GC" not in layout:
        raise InputError(
            f"a problem cannot describe the layout {brief(text)}, whose groups are apart from its channels"
        )
    return layout.replace("G", "")


def _apply_pad_mode(fields: dict[str, Any], defaults: Defaults) -> None:
    """Unlike TensorFlow's, the driver's `same` pads both sides alike, and rounds down."""
    mode = str(fields.pop("pad_mode", "default")).lower()
    if mode not in ("default", "same", "valid"):
        raise InputError(f"-z must be default, same or valid, not {brief(mode)}")
    if mode == "default":
        return
    rank = fields["spatial_dims"]
    lists = [
        [fields.get(flat, 1) for flat in AXES[name][-rank:]]
        for name in ("input", "filter", "stride", "dilation")
    ]
    if any(type(value) is not int or value < 1 for values in lists for value in values):
        return  # refused later, by name
    if fields["transposed"] or (set(lists[3]) != {1} and set(lists[1]) != {1}):
        defaults.notes[f"-z {mode} was passed over with dilation or -m trans, as MIOpenDriver does"] += 1
        return
    for flat, extent, size, stride in zip(AXES["pad"][-rank:], *lists[:3], strict=True):
        total = max(size - (extent % stride or stride), 0) if mode == "same" else 0
        fields[flat] = total // 2
        if total % 2:
            defaults.notes[
                "-z same needs asymmetric padding, which MIOpenDriver rounds down on both sides"
            ] += 1


def to_command(problem: Problem) -> str:
    """A 1-D convolution is written with a height of 1. The command holds only numbers and our own words."""
    if problem.op not in CONV_OPS:
        raise InputError(
            f"MIOpenDriver commands are written only for convolutions, not for {brief(problem.op)}"
        )
    word = next((suffix for suffix, dtype in _TYPES.items() if dtype == problem.fields["dtype"]), None)
    if word is None:
        raise InputError(f"MIOpenDriver has no {problem.fields['dtype']} convolution")
    if problem.fields["pad"] != problem.fields["pad_end"]:
        raise InputError("MIOpenDriver cannot pad the two sides differently")
    flat = flatten(problem)
    if flat["spatial_dims"] == 1:
        flat |= {"spatial_dims": 2, "hi": 1, "y": 1, "layout": str(flat["layout"]).replace("W", "HW")}
    flat |= {"mode": "conv", "forw": 1 << CONV_OPS.index(problem.op)}
    flat |= dict.fromkeys(("in_layout", "fil_layout", "out_layout"), flat["layout"])
    flags = [
        f"{flag} {flat[field]}" for field, flag in _WRITTEN.items() if field in flat and "_end" not in field
    ]
    return f"MIOpenDriver conv{word} {' '.join(flags)} -t 1"
