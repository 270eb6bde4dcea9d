"""The knobs that Tensile, Composable Kernel (CK), AITER and CUTLASS spell in a kernel's name."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from kernelrank.core.records.problem import Scalar
from kernelrank.formats.cells import unquoted, words
from kernelrank.formats.fields import whole

Knobs = dict[str, Scalar]

_TENSILE = re.compile(r"(?:CUSTOM_)?CIJK?_A(IL|LI)K?_B(LJ|JL)K?_(F8|B8|I8|[SDHB])\w*?(?=_MT|$)")
_TENSILE_TYPES = {"S": "fp32", "D": "fp64", "H": "fp16", "B": "bf16", "I8": "int8", "F8": "fp8", "B8": "bf8"}
_TENSILE_SETTING = re.compile(r"_(1LDSB|[A-Z]+)(n?\d{1,9}(?:[x_]n?\d{1,9}(?![A-Z\d]))*)(?=_|$)")

_CUTLASS = re.compile(
    r"(?P<family>cutlass\w*?)_(?P<tile_m>\d{1,4})x(?P<tile_n>\d{1,4})"
    r"(?:_(?P<tile_k>\d{1,4})(?:x(?P<stages>\d\d?))?|x(?P<k3>\d{1,4})(?:_(?P<cluster>\d+x\d+x\d+))?(?:_(?P<s3>\d\d?))?)"
    r"(?:_[a-z\d]+)*?_align(?P<align>\d{1,3})(?:_(?P<schedule>\w+))?"
)
_CK = re.compile(r"(?:[\w:]*::)?(?P<family>Device\w+)<(?P<arguments>[^>]*)>(?P<rest>.*)")
_CK_NAMES = {"BlkSize": "block_size", "BlkTile": "tile", "KBatch": "split_k", "SplitK": "split_k"}

# The names that AITER's and CK Tile's generators make: words and lists such as 256x128x64, between underscores.
_GENERATED = re.compile(
    r"(?:_ZN5aiter\d+|aiter::)(\w+?)E?\b|((?:a\d+w\d+|bf16_batched|moe_ck\w*?|flydsl|opus|fmoe|cktile|"
    r"grouped_conv|gemm_\w+?_[rc]{3})_\w+)"
)
_LIST = re.compile(r"t?\d{1,6}(x\d{1,6})+")
_TYPE = re.compile(r"(?i)[aw]?(b?fp?|b|i|int|mxfp)(4|8|16|32)(x2)?|gfx\w+|a\d+w\d+")
_CHOICES = re.compile(
    r"(?P<elementwise>(MulAB|TypeCast)\w*)|(?P<pipeline>compv\d|mem)|(?P<scheduler>int(ra|er)wave|default)"
)
_ROCKE_LISTS = {"": "tile", "t": "tile", "w": "warp", "a": "atom", "v": "vector", "vec": "vector"}
_SEVERAL_WORDS = re.compile(
    r"(split_k|block_[mnk]_warp|async_copy|[bc]_to_lds|b_preshuffle)(?=\d|True|False)"
)
# What the lists after the tile hold, by the name's start. Others are numbered.
_AFTER_TILE = (
    (r"moe_cktile|\w*cktile|gemm_|grouped_conv|opus", ("waves", "mfma")),
    (r"moe_ck", ("waves",)),
    (r"a8w8_blockscale_(?!bpre)", ("k1", "mfma", "wave_map")),
    (r"a\dw\d_\w*(blockscale|bpreshuffle)", ("k1", "mfma")),
    (r"a8w8|bf16_batched", ("mfma", "wave_map")),
)


def tensile_problem(label: str) -> dict[str, str]:
    """The `trans` and `dtype` in a solution's name. Empty for any other label."""
    if not (found := _TENSILE.match(label.upper())):
        return {}
    return {"trans": "NT"[found[1] == "LI"] + "NT"[found[2] == "JL"], "dtype": _TENSILE_TYPES[found[3]]}


def _tensile(name: str) -> Knobs:
    """Knobs keep Tensile's abbreviations: `MT256x32x16` is `mt0`, `mt1` and `mt2`."""
    head = _TENSILE.match(name.upper())
    knobs: Knobs = {}
    for setting, values in _TENSILE_SETTING.findall(name[head.end() :] if head else ""):
        numbers = [int(value.replace("n", "-")) for value in re.split("[x_]", values)]
        stem = setting.lower().replace("1ldsb", "one_ldsb")
        knobs |= {stem + str(i) * (len(numbers) > 1): number for i, number in enumerate(numbers)}
    return knobs


def spread(stem: str, numbers: Sequence[Scalar], axes: str = "") -> Knobs:
    """A list as a knob for each place: `tile_m`, `tile_n` if it runs along `axes`, else `tile_0`, `tile_1`."""
    places = axes if len(numbers) <= len(axes) else map(str, range(len(numbers)))
    return {f"{stem}_{place}": number for place, number in zip(places, numbers, strict=False)}


def configured(settings: Mapping[str, Any]) -> tuple[str, Knobs]:
    """The label and the knobs of an instance that has only settings."""
    knobs: Knobs = {}
    for name, value in settings.items():
        if value is not None:
            listed = isinstance(value, list) and all(isinstance(item, int | float) for item in value)
            knobs |= (
                spread(name, value)
                if listed
                else {name: whole(value) if isinstance(value, int | float) else unquoted(str(value))}
            )
    return ",".join(f"{name}={value}" for name, value in knobs.items()), knobs


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d{1,9}", text)]


def _cutlass(name: str) -> Knobs:
    if not (found := _CUTLASS.fullmatch(name.partition(",")[0])):
        return {}
    stated = found.groupdict() | {
        "tile_k": found["tile_k"] or found["k3"],
        "stages": found["stages"] or found["s3"],
    }
    knobs: Knobs = {k: int(v) if v.isdecimal() else v for k, v in stated.items() if v and k[-1] != "3"}
    return knobs | spread("cluster", _numbers(str(knobs.pop("cluster", ""))), "mnk")


def _ck(name: str) -> Knobs:
    """`DeviceGemmXdl<256, 128, 128, 4, 8> LoopScheduler: Default`. The numbers start with threads and the tile."""
    if not (found := _CK.fullmatch(name)):
        return {}
    arguments = [part.strip() for part in found["arguments"].split(",")]
    numbers = [int(part) for part in arguments if part.isdecimal() and len(part) < 10]
    names = ["block_size", "tile_m", "tile_n", "tile_k", *(f"argument_{i}" for i in range(4, len(numbers)))]
    knobs: Knobs = {"family": found["family"], **dict(zip(names, numbers, strict=False))}
    if re.fullmatch("Device(Batched)?Gemm(Xdl|Dl|Wmma)", found["family"]) and len(numbers) > 4:
        knobs["tile_k"] = numbers[3] * numbers[4]  # these list K as K0 by K1
    if specializations := [part for part in arguments if part.isidentifier()]:
        knobs["specialization"] = " ".join(specializations)
    for setting, value in re.findall(
        r"([A-Z]\w+)(?:: ?| (?=\d))(\w+)", f"{found['arguments']}, {found['rest']}"
    ):
        stem = _CK_NAMES.get(setting) or "_".join(words(setting.removeprefix("BlkGemm")))
        if _LIST.fullmatch(value):
            knobs |= spread(stem, _numbers(value), "mnk")
        else:
            knobs[stem] = int(value.lstrip("v")) if re.fullmatch(r"v?\d{1,9}", value) else value
    return knobs


def _generated(name: str) -> Knobs:
    """The tile is the first list of likely sizes. `w2` is then `w` = 2, and a word such as `atomic` is 1."""
    if not (found := _GENERATED.match(name)):
        return {}
    name = found[1] or found[2]
    tokens = _SEVERAL_WORDS.sub(lambda several: several[0].replace("_", "-"), name).split("_")
    lists = {i: _numbers(token) for i, token in enumerate(tokens) if _LIST.fullmatch(token)}
    at = next((i for i, sizes in lists.items() if len(sizes) < 5 and min(sizes) >= 4), None)
    if at is None:
        return {}
    knobs: Knobs = {"family": "_".join(token for i, token in enumerate(tokens[:at]) if i not in lists)}
    if len(lists[at]) == 4:
        knobs["block_size"] = lists[at].pop(0)
    knobs |= spread("tile", lists.pop(at), "mnk")
    named = iter(next((stems for start, stems in _AFTER_TILE if re.match(start, name)), ()))
    for place, (i, numbers) in enumerate(lists.items()):
        stem = next(named, "") if i > at else ""
        knobs |= (
            spread(stem, numbers, "ab" if stem == "k1" else "mnk")
            if stem
            else spread(f"list{place}", numbers)
        )
    for i, token in enumerate(tokens):
        if (i < at and not token[:1].isdigit()) or i == at or i in lists or _TYPE.fullmatch(token):
            continue
        if choice := _CHOICES.fullmatch(token):
            knobs[str(choice.lastgroup)] = token
            continue
        token = token.replace("True", "1").replace("False", "0").replace("-", "_").lower()
        for setting, number in re.findall(r"([a-z_]+)(\d{0,9})", re.sub(r"^(\d+)(\D+)$", r"\2\1", token)):
            knobs.setdefault({"v": "pipeline_version"}.get(setting, setting), int(number or 1))
    return knobs


def knobs_in_words(name: str) -> Knobs:
    """rocKE's styles: `t128x64x32-w2x2-compv4-sk2`, the same with underscores, or `tile=128x64x32 warp=2x2`."""
    knobs: Knobs = {}
    name = re.sub(r"(?<=\d)/(?=\d)", "x", name)  # as in `vec=8/8/4`
    for token in re.split(r"[-\s/@]+" if re.search(r"[- ]", name) else "_", name):
        stem, value = re.split(r"=|(?=\d)|$", token, maxsplit=1)
        if _LIST.fullmatch(value):
            stem = _ROCKE_LISTS.get(stem, stem)
            knobs |= spread(
                stem, _numbers(value), "abc" if stem == "vector" else "mnk" * (stem in _ROCKE_LISTS.values())
            )
        elif stem and not _TYPE.fullmatch(token):
            knobs[stem] = unquoted(value) if value else 1
    return knobs


@lru_cache(maxsize=4096)
def knobs_in_name(name: str) -> Knobs:
    """Empty unless the name is in one of these libraries' styles. The result is shared, so do not change it."""
    return _tensile(name) or _ck(name) or _cutlass(name) or _generated(name)
