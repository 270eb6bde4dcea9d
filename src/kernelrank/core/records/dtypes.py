"""Element types, under one spelling each."""

ELEMENT_BYTES = {"fp64": 8, "fp32": 4, "fp16": 2, "bf16": 2, "fp8": 1, "bf8": 1, "int32": 4, "int8": 1}

_SPELLINGS = {
    "fp64": "f64 f64_r float64 double",
    "fp32": "f32 f32_r float32 float single",
    "fp16": "f16 f16_r float16 half",
    "bf16": "bf16_r bfloat16 bfp16",
    "fp8": "f8 f8_r fp8_e4m3 float8_e4m3fn",
    "bf8": "bf8_r fp8_e5m2 float8_e5m2",
    "int32": "i32 i32_r",
    "int8": "i8 i8_r",
}
_CANONICAL = {other: name for name, others in _SPELLINGS.items() for other in (name, *others.split())}


def canonical_dtype(spelling: str) -> str | None:
    """Our name for a type as other tools spell it (`torch.bfloat16`, `half`, `f16_r`), or None."""
    return _CANONICAL.get(spelling.strip().lower().removeprefix("torch."))
