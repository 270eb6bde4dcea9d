"""What decides Triton's output besides a kernel's source: its installed files, and environment variables.

The compiler runs without the caller's Triton variables, so a catalog builds the same in any shell. Catalog
options stand for those that tune a kernel. Nothing here imports Triton.
"""

import importlib.util
import logging
import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from kernelrank.core.errors import require
from kernelrank.core.files import digest
from kernelrank.core.records.problem import Scalar

# The catalog options that Triton takes as variables.
OPTION_VARIABLES = {
    "async_copy": "TRITON_HIP_USE_ASYNC_COPY",
    "block_pingpong": "TRITON_HIP_USE_BLOCK_PINGPONG",
    "in_thread_transpose": "TRITON_HIP_USE_IN_THREAD_TRANSPOSE",
    "buffer_atomics": "AMDGCN_USE_BUFFER_ATOMICS",
    "analyze_small_tensor_range": "AMDGCN_ANALYZE_SMALL_TENSOR_RANGE",
    "scalarize_packed_fops": "AMDGCN_SCALARIZE_PACKED_FOPS",
    "disable_mma_v3": "DISABLE_MMA_V3",
    "disable_ptxas_opt": "DISABLE_PTXAS_OPT",
    "disable_llvm_opt": "DISABLE_LLVM_OPT",
    "f32_default": "TRITON_F32_DEFAULT",
    "allow_non_constexpr_globals": "TRITON_ALLOW_NON_CONSTEXPR_GLOBALS",
}
# Those and Triton's own, for either vendor. Triton ignores any other in silence.
OPTIONS = (
    *OPTION_VARIABLES, "buffer_loads", "num_warps", "num_stages", "num_ctas", "enable_fp_fusion", "debug",
    "sanitize_overflow", "default_dot_input_precision", "max_num_imprecise_acc_default", "instrumentation_mode",
    "launch_cooperative_grid", "waves_per_eu", "matrix_instr_nonkdim", "kpack", "allow_flush_denorm",
    "schedule_hint", "maxnreg", "ptx_version", "ptx_options", "ir_override", "enable_reflect_ftz", "launch_pdl",
)  # fmt: skip
# Every variable that is known to change a binary, with the option that replaces it, if there is one.
_REPLACEMENTS = {variable: option for option, variable in OPTION_VARIABLES.items()} | {
    "AMDGCN_USE_BUFFER_OPS": "buffer_loads",
    "TRITON_DEFAULT_FP_FUSION": "enable_fp_fusion",
    "TRITON_DEBUG": "debug",
    "PTXAS_OPTIONS": "ptx_options",
    "TRITON_MOCK_PTX_VERSION": "ptx_version",
    "TRITON_OVERRIDE_ARCH": "",
    "TRITON_KERNEL_OVERRIDE": "",
    "TRITON_ENABLE_ASAN": "",
    "LLVM_PASS_PLUGIN_PATH": "",
}
# These cover every variable that Triton 3.6 reads while it compiles, and leave room for later ones.
_PREFIXES = (
    "TRITON_", "AMDGCN_", "NVPTX_", "PTXAS_", "MLIR_", "LLVM_", "DISABLE_LLVM_", "DISABLE_MMA_",
    "DISABLE_PTXAS_", "USE_IR_LOC", "ALLOW_LHS_TMEM_", "STORE_TMEM_",
)  # fmt: skip
# Some installations cannot compile without these, so they are passed on and their files count as Triton's.
_TOOLS = ("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH", "TRITON_LIBDEVICE_PATH", "TRITON_HIP_LLD_PATH")
_SAMPLE_BYTES = 2**19

log = logging.getLogger(__name__)


def variables() -> dict[str, str]:
    """Those of this process that Triton may read, but for the paths of its tools."""
    return {n: value for n, value in os.environ.items() if n.startswith(_PREFIXES) and n not in _TOOLS}


def set_variables(wanted: Mapping[str, str]) -> None:
    for name in variables():
        del os.environ[name]
    os.environ.update(wanted)


def variables_for(options: Mapping[str, Scalar]) -> dict[str, str]:
    return {
        OPTION_VARIABLES[name]: str(int(value) if isinstance(value, bool) else value)
        for name, value in options.items()
        if name in OPTION_VARIABLES
    }


def warn_of_ignored_variables() -> None:
    for name in sorted(_REPLACEMENTS.keys() & os.environ.keys()):
        option = _REPLACEMENTS[name]
        advice = f": set the option {option} in a catalog file instead" if option else ""
        log.warning("%s is ignored when kernels are built%s", name, advice)


def _sample(path: Path) -> str:
    """A hash of the file's size and both ends. libtriton.so is too large to read for every build, and its
    ends hold its tables of symbols and sections, which a rebuild moves."""
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        head, size = file.read(_SAMPLE_BYTES), file.seek(0, os.SEEK_END)
        file.seek(max(len(head), size - _SAMPLE_BYTES))
        return f"{size}:{digest(head + file.read())}"


@cache
def _installation() -> str:
    spec = importlib.util.find_spec("triton")
    root = Path(spec.origin).parent if spec and spec.origin else Path(require("triton", "build").__path__[0])
    paths = (Path(top, name) for top, _, names in os.walk(root, followlinks=True) for name in names)
    used = (p for p in paths if p.suffix in (".py", ".bc") or p.name in ("libtriton.so", "ptxas"))
    return digest({str(path.relative_to(root)): _sample(path) for path in used})


def identity() -> list[object]:
    """Tells Tritons apart. The version does not: forks, source builds and patched copies share one."""
    return [_installation(), {name: _sample(Path(os.environ[name])) for name in _TOOLS if name in os.environ}]
