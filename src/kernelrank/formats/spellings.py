"""The names that other tools give to a problem's fields, and to operations."""

import difflib
import re
from collections.abc import Collection, Mapping
from functools import lru_cache

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.dtypes import canonical_dtype
from kernelrank.formats.cells import squash, words
from kernelrank.ops.conv.problem import CONV_OPS
from kernelrank.ops.gemm.problem import OPTION_DEFAULTS

FWD, DGRAD, WGRAD = CONV_OPS
GEMM_OPTIONS = ("dtype_a", *OPTION_DEFAULTS, "scale_a", "scale_b")

# For each list in a convolution, the flat columns that hold it, depth first.
AXES = {
    "input": ("di", "hi", "wi"),
    "output": ("do", "ho", "wo"),
    "filter": ("z", "y", "x"),
    "stride": ("stride_d", "stride_h", "stride_w"),
    "pad": ("pad_d", "pad_h", "pad_w"),
    "pad_end": ("pad_end_d", "pad_end_h", "pad_end_w"),
    "dilation": ("dilation_d", "dilation_h", "dilation_w"),
    "output_pad": ("output_pad_d", "output_pad_h", "output_pad_w"),
}
# Stems that take an axis before or after them: `kh`, `filter_height`, `hin`.
_STEMS = {
    "input": "i in input img image",
    "output": "o out output",
    "filter": "k f fil filter kernel",
    "stride": "s stride convstride",
    "pad": "p pad padding padbegin padbefore prepad leftpad",
    "pad_end": "padend paddingend padafter postpad rightpad",
    "dilation": "d dil dilation",
    "output_pad": "outputpad outputpadding transoutputpad",
}
_AXIS_WORDS = ("d depth", "h height vertical", "w width horizontal l length")

_COMMON = {
    "op": "operation operator optype opname",
    "dtype": "datatype precision indtype inputdtype atype intype dtypea adtype",
    "count": "counts calls callcount numcalls ncalls occurrences frequency freq",
}
_CONV = {
    "direction": "dir convdirection",
    "forw": "",
    "grads": "gradients",
    "layout": "inlayout inputlayout outlayout outputlayout dataformat memoryformat",
    "spatial_dims": "spatialdim ndim",
    "n": "batch batchsize minibatch mb bs",
    "c": "cin ci ic inc inchannels inputchannels channels channelsin",
    "k": "cout co oc outc outchannels outputchannels channelsout filters numfilters",
    "groups": "g group groupcount numgroups ngroups",
    "input": "inputsize inputshape inputspatial insize inshape xshape spatial imagesize hw",
    "weight": "weights weightshape weightsize wshape filtershape",
    "output": "outputsize outputshape outputspatial outsize",
    "filter": "filtersize kernel kernelsize kernelshape ksize",
    "stride": "strides",
    "pad": "pads padding paddings padsbefore padbefore prepadding padbegin padsbegin",
    "pad_end": "padsend padsafter padafter postpadding paddingend",
    "dilation": "dilations",
    "output_pad": "outputpadding",
    "transposed": "transpose istransposed",
    "pad_mode": "autopad paddingmode",
    "causal": "",
    "dtype_dw": "dwdtype dwtype",
    "di": "d depth",
    "hi": "h height",
    "wi": "w width l length",
    "z": "t",
    "y": "r",
    "pad_h": "padtop paddingtop",
    "pad_w": "padleft paddingleft",
    "pad_end_h": "padbottom paddingbottom",
    "pad_end_w": "padright paddingright",
    "stride_h": "u",
    "stride_w": "v",
}
_GEMM = {
    "m": "sizem",
    "n": "sizen",
    "k": "sizek",
    "batch": "b batchcount batchsize batches nbatch numbatch numbatches",
    "trans": "transab transpose",
    "trans_a": "transposea ta at atrans atranspose atransposed opa layouta alayout amajor transposelhs lhstransposed",
    "trans_b": "transposeb tb bt btrans btranspose btransposed opb layoutb blayout bmajor transposerhs rhstransposed",
    "dtype_a": "qdtypea mat1dtype lhstype lhsdtype xdtype activationdtype",
    "dtype_b": "btype bdtype qdtypew mat2dtype rhstype rhsdtype wdtype wtype weightdtype",
    "dtype_c": "ctype cdtype outtype outdtype outputdtype outputtype outdatatype dtypeout",
    "bias": "biasvector hasbias usebias",
    "activation": "activationtype act actfn",
    **dict.fromkeys(("lda", "ldb", "ldc", "ldd", "scaling", "scale_a", "scale_b"), ""),
}


def _index(aliases: Mapping[str, str]) -> dict[str, str]:
    return {other: name for name, others in aliases.items() for other in (squash(name), *others.split())}


_PER_AXIS = {
    spelling: flat
    for name, stems in _STEMS.items()
    for flat, axis_words in zip(AXES[name], _AXIS_WORDS, strict=True)
    for stem in stems.split()
    for axis in axis_words.split()
    for spelling in (stem + axis, *[axis + stem] * (len(stem) > 1))
    if spelling not in ("id", "sd", "kdepth")
} | {squash(flat): flat for flats in AXES.values() for flat in flats}
_FIELDS = {"conv": _PER_AXIS | _index(_COMMON | _CONV), "gemm": _index(_COMMON | _GEMM), "": _index(_COMMON)}

_DIRECTIONS = _index(
    {
        FWD: "f fwd forward fprop inference",
        DGRAD: "b dgrad bwd bwddata bwdd backwarddata backwardinput bwdinput dinput dx gradinput datagrad",
        WGRAD: "w wgrad wrw bwdweight bwdweights bwdw backwardweight backwardweights backwardfilter "
        "bwdfilter dweight dw gradweight weightgrad",
    }
)
_CONV_NAME = re.compile(
    r"(?:aten|grouped|depthwise)?(de|transposed?)?conv(?:olution)?(?:[123]d)?(transposed?)?(?:[123]d)?(.*)"
)
_GEMM_NAMES = ("gemm", "matmul", "mm", "bmm", "batchedgemm", "batchmatmul")
_GEOMETRY = re.compile("pad|strid|dilat|group|transpos")
# Composable Kernel names an axis for the filter's: Sy is the stride in height.
_BY_FILTER_AXIS = {
    stem + axis: flat
    for stem, name in (("s", "stride"), ("d", "dilation"), ("leftp", "pad"), ("rightp", "pad_end"))
    for axis, flat in zip("zyx", AXES[name], strict=True)
}
_VAGUE = ("mode", "type", "kind", "stage", "phase", "pass", "convmode", "convtype", "layout")
_TYPED = re.compile("type|prec|format|quant")
_WORKING_TYPE = re.compile("acc|compute|scale|bias|aux|index|mfma|lds|kernel|workspace")  # not an operand's
_TYPE = re.compile(
    r"(torch|c10)?(u?int|[ui]|b?fp?|bf|tf|b?float|mxfp|nvfp)(4|6|8|16|32|64)(e\dm\d\w*|r|t|fnuz)?"
)
# Headings and values that tell of a type, a transpose, a layout, a scale or an epilogue.
_MEANING = re.compile(
    r"trans(?!form|fer|la)|layout|major|channels(last|first)|backward|scal(e|ing)(?!type)|quant|qtype|activation|"
    r"epilogue|bias(?!type|source)|spars|shuffle"
)
_OPERANDS = re.compile(r"bits|bit ?width|elem\w* (bytes|size)|prec|[abcdwx] order|order [abcdwx]|[a-z]+ bits")
_OF_OPERANDS = re.compile(
    rf"{_TYPE.pattern}|w\d+a\d+|a\d+w\d+|[sdh]gemm|half|double|nt|tn|tt|[rc]{{3}}|nc?d?hwc?"
)
_TELLING = re.compile(rf"{_OF_OPERANDS.pattern}|(row|col(umn)?)(major)?")
# Words that tell of a convolution's field, which matters unless that field is stated too.
_OF_CONVS = {"depthwise": "groups", "same": "pad", "deconv": "transposed"}
_OF_CONVS |= dict.fromkeys(("dgrad", "wgrad", "wrw", "bwd"), "direction")
_OFF = ("", "dense", "0", "n", "no", "none", "false", "default", "quanttypeno")
_COMMANDS = re.compile(r"(miopen|bench)?(driver)?(cmd|command)(s|line)?|(miopen)?driver|testvector")
_TYPE_AFFIXES = re.compile(r"^(\w+(\.|::)|hip_r_|r_)|_r$")
_MORE_TYPES = _index(
    {
        "fp32": "32f",
        "int8": "s8 8i signedchar",
        "int32": "s32 32i",
        "int4": "s4",
        "fp4": "e2m1 4f_e2m1",
        "fp16": "16f",
        "bf16": "16bf",
        "fp8": "e4m3 fe4m3 8f_e4m3 f8e4m3 f8e4m3fn float8_e4m3",
        "bf8": "e5m2 fe5m2 8f_e5m2 f8e5m2",
    }
)


@lru_cache(maxsize=256)
def parse_dtype(text: str) -> str | None:
    """Our name for a type as a file spells it, or None."""
    name, fnuz = re.subn("_?fnuz", "", _TYPE_AFFIXES.sub("", text.lower().replace(" ", "")))
    found = canonical_dtype(name) or _MORE_TYPES.get(name)
    return canonical_dtype(f"{found}_fnuz") if fnuz else found


def names_commands(name: str) -> bool:
    """Whether a heading or a key says that its values are benchmark commands."""
    return bool(_COMMANDS.fullmatch(squash(name)))


def names_count(name: str) -> bool:
    """Whether a heading or a key usually says how often a problem occurs."""
    return _FIELDS[""].get(squash(name)) == "count"


def is_option(name: str) -> bool:
    """Whether it names what a GEMM may state beside its sizes. Knobs and other operations use these words too."""
    return _FIELDS["gemm"].get(squash(name)) in GEMM_OPTIONS


def is_field(name: str) -> bool:
    key = squash(name)
    return key in _FIELDS["conv"] or key == "s" or (key in _FIELDS["gemm"] and not is_option(name))


@lru_cache(maxsize=256)
def fields_of(names: tuple[str, ...], family: str) -> dict[str, str]:
    """For those of `names` that a problem of `family` (`conv`, `gemm` or empty) has, the field each holds."""
    known, squashed = _FIELDS[family], [squash(name) for name in names]
    if family == "conv":
        # Single letters depend on their company: cuDNN's R, S and P, Q, or MIOpen's -p -q and -l -j.
        if "r" in squashed:
            known = known | {"s": "x", "p": "ho", "q": "wo"}
        elif "y" in squashed:
            known = known | {"p": "pad_h", "q": "pad_w"}
        if "j" in squashed:
            known = known | {"l": "dilation_h", "j": "dilation_w"}
        if "F" in names and "y" in squashed:
            known = known | {"f": "forw"}
        if "sx" in squashed:
            known = known | _BY_FILTER_AXIS
    elif family == "gemm" and "c" not in squashed and "batch" not in map(known.get, squashed):
        known = known | {"g": "batch"}
    fields = {name: known[key] for name, key in zip(names, squashed, strict=True) if key in known}
    if (
        family == "gemm" and "a_type" in fields and "d_type" in fields
    ):  # hipBLASLt's D is the output, and C is added
        fields = {name: field for name, field in fields.items() if name != "c_type"} | {"d_type": "dtype_c"}
    elif "dtype" in fields:
        of_a = [name for name in fields if squash(name) in ("dtypea", "adtype")]
        fields = {name: field for name, field in fields.items() if name not in of_a}
        fields |= dict.fromkeys(of_a if family == "gemm" else (), "dtype_a")
    if not {"dtype", "dtype_a"} & {*fields.values()}:  # AITER's weights have the type of its activations
        fields |= {name: "dtype" for name in fields if squash(name) == "qdtypew"}
    return fields


@lru_cache(maxsize=256)
def family_of_names(names: tuple[str, ...]) -> str:
    if {"e", "expert", "experts", "numexperts"} & set(map(squash, names)):  # a MoE layer has M, N and K too
        return ""
    conv = set(fields_of(names, "conv").values())
    gemm = {"m", "n", "k"} <= set(fields_of(names, "gemm").values())
    if conv & ({"c", "weight"} if gemm else {"c", "k", "weight"}) and conv & {"input", "hi", "wi"}:
        return "conv"
    return "gemm" if gemm else ""


@lru_cache(maxsize=256)
def parse_op(text: str) -> tuple[str, str, bool]:
    """The family that an operation's name belongs to, the direction in it, and whether it is transposed."""
    name = squash(text)
    if name in _GEMM_NAMES:
        return "gemm", "", False
    found = _CONV_NAME.fullmatch(name)
    direction = found[3] if found else name
    if direction in _DIRECTIONS or (found and direction in ("", "backward")):
        return "conv", direction, bool(found and (found[1] or found[2]))
    return "", "", False


def is_direction(name: str) -> bool:
    return squash(name) in _DIRECTIONS


def is_vague(name: str) -> bool:
    """Whether only the values can tell which field a heading, such as `mode` or `stage`, stands for."""
    return squash(name) in _VAGUE or bool(
        _TYPED.search(squash(name)) and not _WORKING_TYPE.search(squash(name))
    )


@lru_cache(maxsize=1024)
def field_by_value(name: str, value: str, family: str) -> str | None:
    """The field that a vague heading turns out to hold."""
    if not is_vague(name):
        return None
    if squash(name) == "layout":
        return "trans" if re.fullmatch("[nt]{2}|[rc]{3}", value.lower()) else None
    if parse_dtype(value) or _TYPE.fullmatch(squash(value)):
        return "dtype"
    if family == "conv" and re.fullmatch("nc?d?hwc?", value.lower()):
        return "layout"
    if family != "conv" or squash(name) not in _VAGUE:
        return None
    if squash(value) in (*_DIRECTIONS, "backward") and len(value) > 1:
        return "direction"
    return "variant" if squash(value) == "trans" or parse_op(value)[0] else None


def parse_direction(text: object) -> tuple[str, ...]:
    """`bwd` is the data gradient, as in MIOpen; `backward` is both gradients, as in PyTorch."""
    name = squash(str(text))
    if name in ("all", "training", "backward"):
        return (DGRAD, WGRAD) if name == "backward" else CONV_OPS
    if name not in _DIRECTIONS:
        raise InputError(f"unknown direction {brief(text)}: use fwd, dgrad or wgrad", "direction")
    return (_DIRECTIONS[name],)


def parse_mask(mask: object) -> tuple[str, ...]:
    """MIOpenDriver's `-F`."""
    if type(mask) is not int or not 0 <= mask <= 7:
        raise InputError(f"-F must be 0 to 7 (1 fwd, 2 dgrad, 4 wgrad, 0 all), not {brief(mask)}", "forw")
    return tuple(op for bit, op in enumerate(CONV_OPS) if (mask or 7) >> bit & 1)


@lru_cache(maxsize=4096)
def _may_be_geometry(name: str) -> bool:
    key = squash(name)
    near = difflib.get_close_matches(key, ("stride", "strides", "padding", "dilation", "groups"), 1, 0.8)
    return len(key) == 1 or bool(_GEOMETRY.search(key) or near)


def tells_of_operands(name: str, value: object) -> bool:
    """Whether a value is an operand's type or layout, whatever its heading."""
    return bool(_OF_OPERANDS.fullmatch(squash(str(value))) and not _WORKING_TYPE.search(squash(name)))


def may_change(family: str, name: str, value: object, fields: Collection[str] = ()) -> bool:
    """Whether a value under a name that we do not know may change a problem that has these `fields` already."""
    key, text = squash(name), squash(str(value))
    if value is None or (text.removesuffix("0") in _OFF and "channels" not in key):
        return False
    told = [text, *(words(name) if value == 1 else ())]  # a flag, such as `use_fp8`
    if family == "conv":
        if _may_be_geometry(name) or key in ("atrous", "cardinality"):
            return value != 1 or bool(re.search("pad|trans", key))
        if re.search("bias|activation|^act|epilogue|scal", key):  # another kernel's work
            return False
        if any(word in _OF_CONVS and _OF_CONVS[word] not in fields for word in told):
            return True
    if key in ("l", "groups") or (key.endswith("scale") and type(value) is float):
        return value != 1
    return bool(
        (any(map(_TELLING.fullmatch, told)) and not _WORKING_TYPE.search(key))
        or is_option(name)
        or _MEANING.search(key)
        or _OPERANDS.fullmatch(" ".join(words(name)))
    )
