"""The three kernels of this folder as Python catalogs.

kernelrank collect --catalog examples/triton/catalogs.py:gemm --shapes shapes.jsonl
"""

import attention
import block_scale_gemm
import fused_moe

import kernelrank as kr


def catalog(op, example):
    return kr.PythonCatalog(op, example.CONFIGS, example.inputs, example.run, example.reference)


gemm = catalog("block_scale_gemm", block_scale_gemm)
moe = catalog("fused_moe", fused_moe)
prefill = catalog("attention", attention)
