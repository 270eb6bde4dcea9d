"""The signature of an operation that has a parser of its own."""

from collections.abc import Iterable

from kernelrank.core.records.signature import Signature
from kernelrank.ops.conv import signature as conv
from kernelrank.ops.conv.problem import CONV_OPS
from kernelrank.ops.gemm import signature as gemm


def built_in_signature(op: str, texts: Iterable[str]) -> Signature | None:
    """`texts` are those that its reader tells apart."""
    if op in CONV_OPS:
        return conv.signature(op)
    return gemm.signature(texts) if op == "gemm" else None
