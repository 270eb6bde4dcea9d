"""How callers' tensors may arrange an operation's axes, besides in the memory order that its catalog states."""

from kernelrank.core.records.problem import Problem
from kernelrank.ops.conv import tensors as conv
from kernelrank.ops.conv.problem import CONV_OPS
from kernelrank.ops.gemm import tensors as gemm
from kernelrank.ops.view import View

_TRANSPOSED = View("in Fortran order", "contiguous")


def framework_view(problem: Problem) -> View:
    if problem.op in CONV_OPS:
        return conv.view(problem)
    return gemm.VIEW if problem.op == "gemm" else _TRANSPOSED
