"""Element types, under one spelling each.

`fp8` and `bf8` are the OCP formats E4M3 and E5M2, which gfx950 and NVIDIA's GPUs have. The `_fnuz` ones are
gfx942's: the same bits stand for half the value. `fp4` (E2M1) and `int4` are packed, two to a byte.
"""

ELEMENT_BITS = {
    "fp64": 64, "fp32": 32, "fp16": 16, "bf16": 16,
    "fp8": 8, "bf8": 8, "fp8_fnuz": 8, "bf8_fnuz": 8, "fp4": 4,
    "int64": 64, "int32": 32, "int8": 8, "int4": 4,
}  # fmt: skip
PACKED = ("fp4", "int4")
OCP_FORMS = {"fp8_fnuz": "fp8", "bf8_fnuz": "bf8"}

_SPELLINGS = {
    "fp64": "f64 f64_r float64 double",
    "fp32": "f32 f32_r float32 float single",
    "fp16": "f16 f16_r float16 half",
    "bf16": "bf16_r bfloat16 bfp16",
    "fp8": "f8 f8_r fp8_e4m3 float8_e4m3fn",
    "bf8": "bf8_r fp8_e5m2 float8_e5m2",
    "fp8_fnuz": "f8_fnuz_r fp8_e4m3_fnuz float8_e4m3fnuz",
    "bf8_fnuz": "bf8_fnuz_r fp8_e5m2_fnuz float8_e5m2fnuz",
    "fp4": "f4 f4_r fp4_e2m1 fp4x2 float4_e2m1fn_x2",
    "int64": "i64",
    "int32": "i32 i32_r",
    "int8": "i8 i8_r",
    "int4": "i4",
}
CANONICAL = {other: name for name, others in _SPELLINGS.items() for other in (name, *others.split())}


def canonical_dtype(spelling: str) -> str | None:
    """Our name for a type as other tools spell it (`torch.bfloat16`, `half`, `f16_r`), or None."""
    return CANONICAL.get(spelling.strip().lower().removeprefix("torch."))


def element_bytes(dtype: str) -> int | float:
    return 0.5 if dtype in PACKED else ELEMENT_BITS[dtype] // 8


def size_in_bytes(dtype: str, count: int) -> int:
    """Of `count` elements in a row."""
    return -(-count * ELEMENT_BITS[dtype] // 8)


def spellings_by_bits() -> dict[int, list[str]]:
    """For expressions, which compare text as it is: each spelling, PyTorch's, and our names in capitals."""
    found: dict[int, list[str]] = {}
    for spelling, name in CANONICAL.items():
        in_torch = spelling.startswith(("float", "bfloat", "int", "half"))
        forms = [spelling, *[f"torch.{spelling}"] * in_torch, *[name.upper()] * (spelling == name)]
        found.setdefault(ELEMENT_BITS[name], []).extend(forms)
    return found
