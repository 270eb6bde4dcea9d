"""Triton functions compiled ahead of time, with no GPU.

This runs as a child process: LLVM aborts on some kernels, and the caller may have another Triton loaded.
"""

import importlib.util
import re
import sys
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from kernelrank.backends.compiled.built import ALIGNMENT
from kernelrank.backends.compiled.compilers.code_objects import read_facts
from kernelrank.backends.compiled.compilers.object_cache import CompileError, cached, keep
from kernelrank.backends.compiled.spec.catalog_kernels import Source
from kernelrank.backends.compiled.targets import Target
from kernelrank.core.child import parent_connection
from kernelrank.core.errors import InputError, KernelrankError, require
from kernelrank.core.files import digest
from kernelrank.core.records.plan import POINTER, Kernel, layout

_SCRATCH_POINTERS = 2
_TRITON_TYPES = {"f32": "fp32", "f64": "fp64", "*int32": "*i32", "*int8": "*i8"}


@cache
def _module(path: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"kernel_source_{digest(path)}", path)
    if spec is None or spec.loader is None:
        raise InputError(f"{path} is not a Python file")
    sys.path.append(str(Path(path).parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise InputError(f"{path} cannot be imported: {type(error).__name__}: {error}") from error
    return module


def _signature(function: Any, source: Source) -> dict[str, str]:
    passed = [p.name for p in function.params if not p.is_constexpr]
    fixed = {p.name for p in function.params if p.is_constexpr}
    if len(passed) != len(source.types):
        raise InputError(
            f"{source.function} takes {len(passed)} arguments ({', '.join(passed)}) "
            f"and the catalog file lists {len(source.types)}"
        )
    if odd := fixed ^ set(source.constants):
        raise InputError(f"the constants of {source.function} and of the catalog file differ in {min(odd)}")
    types = dict(zip(passed, source.types, strict=True))
    return {
        n: _TRITON_TYPES.get(types[n], types[n]) if n in types else "constexpr" for n in function.arg_names
    }


def _symbol(source: Source) -> str:
    """A name that tells the instances apart in a profiler."""
    element = [kind[1:] for kind in source.types if kind.startswith("*")][:1]
    parts = [source.function, *element, *(f"{name}_{value}" for name, value in source.constants.items())]
    return re.sub(r"\W", "_", "__".join(parts), flags=re.ASCII)


def compile_kernel(source: Source, target: Target) -> tuple[Kernel, bool]:
    triton = require("triton", "build")
    function = getattr(_module(source.path), source.function, None)
    if not isinstance(function, triton.JITFunction):
        raise InputError(f"{source.path} has no @triton.jit function named {source.function}")
    signature, symbol = _signature(function, source), _symbol(source)

    def compile_it() -> Kernel:
        # Without the promise of alignment there are no vector loads.
        aligned = {
            (i,): [["tt.divisibility", ALIGNMENT]] for i, t in enumerate(signature.values()) if t[0] == "*"
        }
        arch = int(target.arch.removeprefix("sm_")) if target.kind == "cuda" else target.arch
        try:
            compiled = triton.compile(
                triton.compiler.ASTSource(
                    triton.jit(function.fn, repr=lambda _: symbol), signature, dict(source.constants), aligned
                ),
                target=triton.backends.compiler.GPUTarget(target.kind, arch, target.warp_size),
                options=dict(source.options),
            )
        except Exception as error:
            cause = error
            while isinstance(cause.__cause__, Exception):
                cause = cause.__cause__
            raise CompileError((str(cause).strip() or repr(cause)).splitlines()[-1]) from error
        image, metadata = compiled.asm[target.suffix[1:]], compiled.metadata
        facts = read_facts(image, symbol)
        if getattr(metadata, "global_scratch_size", 0) or getattr(metadata, "num_ctas", 1) != 1:
            raise CompileError("it needs global scratch memory or clusters, which the launcher does not give")
        if facts.arguments != layout(source.argument_types + [POINTER] * _SCRATCH_POINTERS):
            raise CompileError(f"its arguments lie at {facts.arguments}, not where the launcher puts them")
        return Kernel(
            file=keep(image, target.suffix),
            symbol=symbol,
            block=metadata.num_warps * target.warp_size,
            shared_bytes=metadata.shared,
            registers=facts.registers,
            spill_bytes=facts.spill_bytes,
            null_pointers=_SCRATCH_POINTERS,
        )

    # cache_key covers the function's text and that of every function and constant that it uses.
    ingredients = [triton.__version__, target.arch, function.cache_key, signature, symbol, source.options]
    return cached([*ingredients, source.constants], compile_it)


def main() -> None:
    connection = parent_connection()
    while True:
        source, target = connection.recv()
        try:
            connection.send(compile_kernel(source, target))
        except (CompileError, KernelrankError) as error:
            connection.send(error)


if __name__ == "__main__":
    main()
