"""What buffer loads and the MFMA options change in the gfx950 machine code. It needs no GPU and times nothing.

    python benchmarks/buffer_loads.py

Each built-in variant below is compiled as the catalog has it, and again without its three AMD options, so that a
pair shares its tile, warps and stages. It needs llvm-objdump 20 or newer. The exit status is 1 if a variant still
has a plain load.
"""

import re
import shutil
import subprocess
import sys
from dataclasses import replace
from typing import NamedTuple

from kernelrank.backends.compiled.builtin import builtin_path
from kernelrank.backends.compiled.compilers.compile_pool import compile_all
from kernelrank.backends.compiled.compilers.object_cache import object_path
from kernelrank.backends.compiled.spec.catalog_file import read_catalog_file
from kernelrank.backends.compiled.targets import find_target
from kernelrank.core.records.plan import Kernel

GFX950 = find_target("gfx950")
AMD_OPTIONS = ("buffer_loads", "matrix_instr_nonkdim", "waves_per_eu")
OBJDUMP = next(
    filter(
        shutil.which, [*(f"llvm-objdump-{n}" for n in range(25, 19, -1)), "/opt/rocm/llvm/bin/llvm-objdump"]
    ),
    None,
)
VARIANTS = {
    "gemm": [
        "gemm_bf16_t10_m128_n128_k64_w4_s2_v8x8_b1_i32_o2",
        "gemm_bf16_t10_m128_n128_k64_w4_s2_v8x8_b1_i16_o2",
        "gemm_bf16_t10_m128_n128_k64_w4_s2_v8x8_b1_i16_o1",
    ],
    "conv_fwd": ["igemm_bf16_m128_n128_k64_w4_s2_v8x8_f0_d0_b1_i16_o2"],
    "conv_dgrad": ["igemm_bf16_m128_n128_k64_w4_s2_v8_f0_d0_b1_i16_o2", "strip_bf16_m32_n64_r4_w2_v8_f3_b1"],
    "conv_wgrad": ["igemm_bf16_m128_n128_k64_w4_s2_v8x8_f0_d0_sk1_b1_i16_o2"],
}


class Counts(NamedTuple):
    """Instructions in the whole kernel. `vgprs` includes the accumulation registers."""

    buffer_loads: int
    plain_loads: int
    exec_branches: int
    vgprs: int
    mfma: str


def count(kernel: Kernel) -> Counts:
    text = subprocess.check_output([str(OBJDUMP), "-d", object_path(kernel.file)], text=True)
    names = re.findall(r"(?m)^\t(\w+)", text)
    return Counts(
        buffer_loads=sum(name.startswith("buffer_load") for name in names),
        plain_loads=sum(name.startswith(("global_load", "flat_load")) for name in names),
        exec_branches=sum(name.startswith("s_cbranch_exec") for name in names),
        vgprs=kernel.registers,
        mfma=", ".join(sorted({name for name in names if name.startswith("v_mfma")})),
    )


def pairs(op: str) -> dict[str, tuple[Counts, Counts]]:
    """For each of the operation's `VARIANTS`, its kernel without the AMD options and with them."""
    file, found = read_catalog_file(builtin_path(op, GFX950)), {}
    for label in VARIANTS[op]:
        variant = file.sources[file.plans[label][0].kernel]
        plain = replace(variant, options={n: v for n, v in variant.options.items() if n not in AMD_OPTIONS})
        kernels = compile_all([plain, variant], GFX950, jobs=1).kernels
        found[label] = count(kernels[plain.key]), count(kernels[variant.key])
    return found


def main() -> int:
    if OBJDUMP is None:
        sys.exit("error: no llvm-objdump that knows gfx950: install ROCm, or LLVM 20 or newer")
    print("| Operation | Variant | Buffer loads | Plain loads | Exec-mask branches | VGPRs | MFMA |")
    print("|---|---|---|---|---|---|---|")
    missed = False
    for op in VARIANTS:
        for label, (plain, variant) in pairs(op).items():
            cells = [f"{a} → {b}" if a != b else str(a) for a, b in zip(plain, variant, strict=True)]
            print(f"| `{op}` | `{label}` | {' | '.join(cells)} |".replace("v_mfma_f32_", ""))
            missed |= variant.plain_loads > 0
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
