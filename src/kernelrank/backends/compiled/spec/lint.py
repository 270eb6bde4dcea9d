"""Likely mistakes in a catalog file that are not errors. The build warns of each."""

import json
from collections.abc import Iterator

from kernelrank.backends.compiled.compilers import compile_c, triton_settings
from kernelrank.backends.compiled.spec.catalog_file import CatalogFile
from kernelrank.backends.compiled.spec.catalog_kernels import pointer_types
from kernelrank.core.errors import brief
from kernelrank.core.expr.expressions import Expr, split
from kernelrank.core.records.dtypes import ELEMENT_BITS, canonical_dtype
from kernelrank.core.records.plan import expected_buffers
from kernelrank.core.toml_table import suggestion
from kernelrank.ops.parse import has_parser


def unwritten(file: CatalogFile) -> dict[str, str]:
    """The warning for each plan that never gets one of its outputs. `file` has its tensors and references."""
    assert file.references is not None
    stands_for, warnings = expected_buffers(file.tensors), {}
    outputs = [name for name, tensor in file.tensors.items() if tensor.output]
    for label in (*file.references.labels, *file.catalog.labels):
        given = {arg.buffer for step in file.plans[label] if step.kernel for arg in step.args}
        for output in outputs:
            # A label that is both counts as an instance, as in doctor's probe catalog.
            names = (
                [output] if label in file.catalog.index else [b for b, o in stands_for.items() if o == output]
            )
            if given.isdisjoint(names):
                warnings[label] = f"no kernel is given {names[0]}, so nothing writes it: add it to args"
    return warnings


def _compared_with_dtype(expr: Expr) -> Iterator[str]:
    if isinstance(expr, dict):
        op, args = split(expr)
        if op in ("==", "!=", "in") and "$dtype" in args:
            for arg in args:
                yield from (
                    text for text in (arg if isinstance(arg, list) else [arg]) if isinstance(text, str)
                )
        for arg in args:
            yield from _compared_with_dtype(arg)


def _misspelt_types(file: CatalogFile) -> Iterator[str]:
    if not has_parser(file.catalog.op):  # other operations' problems keep the user's spelling
        return
    rules = {rule.key: rule for instance in file.catalog.instances for rule in instance.rules}
    for text in sorted({text for rule in rules.values() for text in _compared_with_dtype(rule.require)}):
        if (name := canonical_dtype(text)) not in (None, text):
            yield f"a rule compares dtype with {brief(text)}, which no problem has: write '{name}'"


def _mistyped_pointers(file: CatalogFile) -> Iterator[str]:
    """An integer pointer may stand for raw bits, but one float type is never read as another."""
    fixed = {
        name: dtype
        for name, t in file.tensors.items()
        for dtype in ELEMENT_BITS
        if t.dtype == json.dumps(dtype)
    }
    given = (
        {pair for plan in file.plans.values() for pair in pointer_types(plan, file.sources)} if fixed else ()
    )
    for name, dtype in sorted(given):
        if fixed.get(name, dtype) != dtype and not dtype.startswith("int"):
            yield f"{name} is {fixed[name]}, and a kernel takes it as *{dtype}: make them agree"


def _narrowed(file: CatalogFile) -> Iterator[str]:
    calls = {(s.path, s.function, s.types): s for s in file.sources.values() if s.language == "c"}
    for source in calls.values():
        if change := compile_c.narrowing(source):
            yield f"{source.function} takes other types of number than its args state: make them agree ({change})"


def _unknown_options(file: CatalogFile) -> Iterator[str]:
    used = {(s.function, name) for s in file.sources.values() if s.language == "triton" for name in s.options}
    for function, name in sorted(used):
        if name not in triton_settings.OPTIONS:
            yield f"{function}: unknown Triton option {brief(name)}: {suggestion(name, triton_settings.OPTIONS)}"


def file_warnings(file: CatalogFile) -> list[str]:
    """The warnings about the file as a whole, where `unwritten` has those about single plans."""
    return [*_misspelt_types(file), *_mistyped_pointers(file), *_narrowed(file), *_unknown_options(file)]
