"""Triton functions compiled ahead of time, with no GPU.

This runs as a child process: LLVM aborts on some kernels, and the caller may have another Triton loaded.
"""

import ast
import dataclasses
import importlib.util
import os
import re
import sys
import traceback
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from kernelrank.backends.compiled.built import ALIGNMENT
from kernelrank.backends.compiled.builtin import KERNELS
from kernelrank.backends.compiled.compilers import triton_settings
from kernelrank.backends.compiled.compilers.code_objects import read_facts
from kernelrank.backends.compiled.compilers.object_cache import (
    Binary,
    CompileError,
    RepeatableCompileError,
    cached,
    keep,
)
from kernelrank.backends.compiled.spec.catalog_kernels import Source
from kernelrank.backends.compiled.targets import Target
from kernelrank.core.child import parent_connection
from kernelrank.core.errors import InputError, KernelrankError, require
from kernelrank.core.files import digest, read_bytes
from kernelrank.core.records.plan import POINTER, Kernel, layout

_SCRATCH_POINTERS = 2
_TRITON_TYPES = {
    "f32": "fp32", "f64": "fp64", "*int64": "*i64", "*int32": "*i32", "*int8": "*i8", "*int4": "*u8", "*fp4": "*u8",
    "*fp8": "*fp8e4nv", "*bf8": "*fp8e5", "*fp8_fnuz": "*fp8e4b8", "*bf8_fnuz": "*fp8e5b16",
}  # fmt: skip
_FIXED_VARIABLES = {
    "TRITON_DISABLE_LINE_INFO": "1",  # line tables would put this machine's paths in the binary
    "TRITON_ALWAYS_COMPILE": "1",  # Triton's own cache misses some of what our key has
    "TRITON_STORE_BINARY_ONLY": "1",
}
_STAGES_THAT_RUN_TOOLS = {"make_hsaco", "make_cubin"}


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


def _named(node: ast.AST, scope: Mapping[str, Any]) -> Any:
    if isinstance(node, ast.Attribute):
        return getattr(_named(node.value, scope), node.attr, None)
    return scope.get(node.id) if isinstance(node, ast.Name) else None


def _values_read(value: Any, seen: set[int]) -> Iterator[str]:
    """The global values that a function and its callees read.

    Triton's `cache_key` misses a `module.CONSTANT`, a global that holds a type, and an argument's default.
    """
    triton = require("triton", "build")
    if isinstance(value, triton.language.constexpr):
        value = value.value
    if isinstance(value, triton.runtime.jit.JITCallable):
        if id(value) not in seen and not value.__module__.startswith("triton."):
            seen.add(id(value))
            # A function that is not inlined leaves its module's name in the binary.
            yield value.cache_key + (value.__module__ if getattr(value, "noinline", False) else "")
            scope = value.get_capture_scope()
            for node in ast.walk(value.parse()):
                yield from _values_read(_named(node, scope), seen)
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _values_read(item, seen)
    elif isinstance(value, int | float | str | triton.language.dtype):
        yield repr(value)


@cache
def _source_key(function: Any) -> str:
    try:
        return digest(list(_values_read(function, set())))
    except Exception as error:  # Triton refuses a call of a plain Python function here
        raise CompileError(str(error)) from error


def _gpu_target(target: Target) -> Any:
    arch = int(target.arch.removeprefix("sm_")) if target.kind == "cuda" else target.arch
    return require("triton", "build").backends.compiler.GPUTarget(target.kind, arch, target.warp_size)


@cache
def _default_options(target: Target, path: str) -> dict[str, Any]:
    """For each source file, since one may set variables that change them."""
    backend = require("triton", "build").compiler.make_backend(_gpu_target(target))
    return dataclasses.asdict(backend.parse_options({}))


def _failure(error: Exception) -> CompileError:
    cause = error
    while isinstance(cause.__cause__, Exception):
        cause = cause.__cause__
    stages = {frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)}
    may_pass = isinstance(cause, OSError | MemoryError) or stages & _STAGES_THAT_RUN_TOOLS
    message = (str(cause).strip() or repr(cause)).splitlines()[-1]
    return CompileError(message) if may_pass else RepeatableCompileError(message)


def compile_kernel(source: Source, target: Target, identity: object) -> tuple[Kernel, bool]:
    triton = require("triton", "build")
    function = getattr(_module(source.path), source.function, None)
    if not isinstance(function, triton.JITFunction):
        raise InputError(f"{source.path} has no @triton.jit function named {source.function}")
    signature, symbol = _signature(function, source), _symbol(source)
    # Without the promise of alignment there are no vector loads.
    promises = [["tt.divisibility", ALIGNMENT]]
    if source.buffer_loads and target.kind == "hip":
        promises.append(["tt.pointer_range", 32])
    attributes = {(i,): promises for i, kind in enumerate(signature.values()) if kind[0] == "*"}
    # Options that this target lacks, or that repeat its defaults, must not cost a second compile.
    defaults = _default_options(target, source.path)
    for kind in source.types:
        name = _TRITON_TYPES.get(kind, kind)[1:]
        if name.startswith("fp8") and name not in defaults["supported_fp8_dtypes"]:
            raise CompileError(
                f"Triton has no {kind[1:]} on {target.arch}: limit the family with archs, "
                "or take the buffer as *int8 and decode its bits"
            )
    inherited = triton_settings.variables()
    options = {name: v for name, v in source.options.items() if v != defaults.get(name, v)}
    variables = inherited | triton_settings.variables_for(source.options)

    def compile_it() -> Binary:
        triton_settings.set_variables(variables)
        try:
            renamed = triton.jit(function.fn, repr=lambda _: symbol)
            compiled = triton.compile(
                triton.compiler.ASTSource(renamed, signature, dict(source.constants), attributes),
                target=_gpu_target(target),
                options=options,
            )
        except Exception as error:
            raise _failure(error) from error
        finally:
            triton_settings.set_variables(inherited)
        wanted = ("num_warps", "num_ctas", "shared", "global_scratch_size")
        metadata = {name: getattr(compiled.metadata, name, 0) for name in wanted}
        return keep(compiled.asm[target.suffix[1:]], target.suffix, **metadata)

    ingredients = {
        "compiler": [identity, target.arch, variables | {"TRITON_CACHE_DIR": ""}, options],
        "source": [_source_key(function), source.constants, list(signature.items()), promises, symbol],
        "path": options.get("debug") and source.path,  # assertions name their file
        "override": [digest(read_bytes(Path(str(v)))) for n, v in options.items() if n == "ir_override"],
    }
    binary, fresh = cached(ingredients, compile_it)
    return _inspected(binary, symbol, source, target), fresh


def _inspected(binary: Binary, symbol: str, source: Source, target: Target) -> Kernel:
    facts, metadata = read_facts(binary.image, symbol), binary.metadata
    if metadata["global_scratch_size"] or metadata["num_ctas"] > 1:
        raise CompileError("it needs global scratch memory or clusters, which the launcher does not give")
    if facts.arguments != layout(source.argument_types + [POINTER] * _SCRATCH_POINTERS):
        raise CompileError(f"its arguments lie at {facts.arguments}, not where the launcher puts them")
    return Kernel(
        file=binary.file,
        symbol=symbol,
        block=metadata["num_warps"] * target.warp_size,
        shared_bytes=metadata["shared"],
        registers=facts.registers,
        spill_bytes=facts.spill_bytes,
        null_pointers=_SCRATCH_POINTERS,
    )


def main() -> None:
    """Answers each request with a result, an error, or None if only a new process can serve it."""
    connection = parent_connection()
    clean = _FIXED_VARIABLES | {"TRITON_CACHE_DIR": os.environ["TRITON_CACHE_DIR"]}
    triton_settings.set_variables(clean)
    previous, folders = None, set[Path]()
    while True:
        source, target, identity = connection.recv()
        # A source file may set Triton's variables, or import a neighbour whose name another folder uses too.
        # Neither may reach the kernels of the next file.
        path = Path(source.path)
        folders |= {path.parent} - {KERNELS.resolve()}  # the built-in kernels import by their full names
        if len(folders) > 1 or (path != previous and triton_settings.variables() != clean):
            connection.send(None)
            continue
        previous = path
        try:
            require("triton", "build")
            sys.dont_write_bytecode = True  # a .pyc hides an edit of the same size within the same second
            connection.send(compile_kernel(source, target, identity))
        except (CompileError, KernelrankError) as error:
            connection.send(error)


if __name__ == "__main__":
    main()
