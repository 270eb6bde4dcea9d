"""From a catalog file to a built catalog for one architecture."""

import json
import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, replace
from pathlib import Path
from typing import NamedTuple

from kernelrank.backends.compiled.built import CHECK, OBJECTS, BuiltCatalog
from kernelrank.backends.compiled.builtin import builtin_path
from kernelrank.backends.compiled.compilers.compile_pool import (
    Compiled,
    check_languages,
    compile_all,
    compiler_version,
)
from kernelrank.backends.compiled.compilers.object_cache import object_path, write_if_changed
from kernelrank.backends.compiled.spec.catalog_file import CatalogFile, read_catalog_file
from kernelrank.backends.compiled.spec.lint import file_warnings, unwritten
from kernelrank.backends.compiled.spec.tensor_types import (
    check_expected_type,
    expected_types,
    uses_other_types,
)
from kernelrank.backends.compiled.targets import Target
from kernelrank.core.errors import InputError, KernelrankError
from kernelrank.core.files import digest
from kernelrank.core.records.catalog import Instance
from kernelrank.core.records.dtypes import ELEMENT_BITS
from kernelrank.core.records.plan import Kernel, Plan

# Past this the accumulators themselves live in memory. In our H100 table no winner spills as much.
MAX_SPILL_BYTES = 1024

_WRITERS = 16  # each code object is synced to disk, and syncs that overlap share the wait

# The knobs that the build adds, with the field of Kernel that gives each.
_RESOURCES = {"shared_bytes": "lds_bytes", "registers": "registers", "spill_bytes": "spill_bytes"}

log = logging.getLogger(__name__)


class Build(NamedTuple):
    """`compiled` counts kernels that were not in the cache. `failed` lists instances that do not compile."""

    built: BuiltCatalog
    compiled: int
    failed: list[str]


def build(file: CatalogFile, target: Target, folder: Path, jobs: int | None = None) -> Build:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, and a built catalog is a folder: choose another --out")
    file = file.for_arch(target.arch)
    check_languages(file.sources.values(), target)
    file = _with_references(file, target)
    assert file.references is not None
    _warn_of(unwritten(file))
    for warning in file_warnings(file):
        log.warning("%s", warning)
    expected = _expected(file)
    checks = _checks(file, bool(expected), target)
    ranked = (step.kernel for label in file.catalog.labels for step in file.plans[label] if step.kernel)
    compiler = ", ".join(map(compiler_version, sorted({file.sources[key].language for key in ranked})))
    compiled = compile_all({**file.sources, **checks.sources}.values(), target, jobs)

    helpers = {label: file.plans[label] for label in file.references.labels}
    helpers |= {CHECK + label: plan for label, plan in checks.plans.items()}
    for label, plan in helpers.items():
        if failure := _failure(plan, compiled):
            raise KernelrankError(f"nothing can be checked without {label}: {failure}")

    dropped, failed, plans = dict(file.excluded), list[str](), {}
    for label in file.catalog.labels:
        plan = file.plans[label]
        if failure := _failure(plan, compiled):
            failed.append(label)
        if reason := failure or _unfit(plan, compiled.kernels, target):
            dropped[label] = reason
        else:
            plans[label] = plan
    if not plans:
        raise KernelrankError(f"no instance is left for {target.arch}: {dropped[file.catalog.labels[0]]}")
    _warn_of({label: dropped[label] for label in failed})

    # Source keys hold paths of this machine, so the built catalog names kernels by their content.
    names = {key: digest(astuple(kernel)) for key, kernel in compiled.kernels.items()}
    plans, helpers = (
        {
            label: tuple(s._replace(kernel=names.get(s.kernel, "")) for s in plan)
            for label, plan in group.items()
        }
        for group in (plans, helpers)
    )
    used = {step.kernel for plan in (*plans.values(), *helpers.values()) for step in plan}
    kernels = {
        names[k]: compiled.kernels[k] for k in sorted(names, key=names.__getitem__) if names[k] in used
    }
    instances = tuple(_described(file.catalog[label], plan, kernels, target) for label, plan in plans.items())
    built = BuiltCatalog(
        folder=folder.resolve(),
        arch=target.arch,
        compiler=compiler,
        catalog=replace(file.catalog, instances=instances),
        references=file.references,
        tensors=file.tensors,
        kernels=kernels,
        plans=plans,
        helpers=helpers,
        tolerance=file.tolerance,
        dropped=dropped,
        expected=expected,
    )

    def copy(name: str) -> None:
        write_if_changed(folder / OBJECTS / name, object_path(name).read_bytes())

    with ThreadPoolExecutor(_WRITERS) as pool:
        list(pool.map(copy, {kernel.file for kernel in kernels.values()}))
    built.save()  # last, so that an interrupted build leaves the old catalog whole
    return Build(built, compiled.fresh, failed)


def _with_references(file: CatalogFile, target: Target) -> CatalogFile:
    """A file with neither tensors nor references takes both from the built-in catalog of its operation."""
    if not file.tensors and file.references is None:
        standard = read_catalog_file(builtin_path(file.catalog.op, target)).for_arch(target.arch)
        plans = {label: standard.plans[label] for label in standard.plans.keys() - standard.catalog.index}
        sources = {step.kernel: standard.sources[step.kernel] for plan in plans.values() for step in plan}
        if clash := plans.keys() & file.plans:
            raise InputError(f"{min(clash)} is the label of a built-in reference: rename that instance")
        plans, sources = {**file.plans, **plans}, {**file.sources, **sources}
        return replace(
            file, references=standard.references, tensors=standard.tensors, plans=plans, sources=sources
        )
    if file.references is None or not any(tensor.output for tensor in file.tensors.values()):
        raise InputError(
            f"catalog {file.catalog.name} needs [[references]] and a tensor with output = true. "
            "For a built-in operation, leave out both [tensors] and [[references]] to use ours"
        )
    return file


def _expected(file: CatalogFile) -> dict[str, dict[str, str]]:
    assert file.references is not None
    found = {x: expected_types(file.plans[x], file.sources, file.tensors) for x in file.references.labels}
    for label, types in found.items():
        for name, tensor in file.tensors.items():
            if tensor.output and (dtype := json.loads(tensor.dtype)) in list(ELEMENT_BITS):
                try:
                    check_expected_type(name, dtype, types.get(name, "fp32"))
                except InputError as error:  # it can still be launched
                    log.warning("%s: %s", label, error)
    return {label: types for label, types in found.items() if types}


def _checks(file: CatalogFile, other_expected_types: bool, target: Target) -> CatalogFile:
    """The checking kernels, with those for any type only if the file needs them."""
    checks, tensors = read_catalog_file(builtin_path("checks", target)), file.tensors.values()
    known = [label.removeprefix("fill_") for label in checks.plans if label.startswith("fill_")]
    instances = ((instance, file.plans[instance.label]) for instance in file.catalog.instances)
    if not (
        other_expected_types
        or sum(tensor.output for tensor in tensors) > 1
        or any(tensor.range or tensor.tolerance for tensor in tensors)
        or uses_other_types(known, file.tensors, instances, file.sources)
    ):
        return checks
    typed = read_catalog_file(builtin_path("typed_checks", target))
    return replace(checks, plans={**checks.plans, **typed.plans}, sources={**checks.sources, **typed.sources})


def _failure(plan: Plan, compiled: Compiled) -> str | None:
    return next((compiled.failures[s.kernel] for s in plan if s.kernel in compiled.failures), None)


def _warn_of(failures: Mapping[str, str]) -> None:
    """One line for each cause, since one mistake in a source can cost thousands of instances."""
    labels: dict[str, list[str]] = {}
    for label, failure in failures.items():
        labels.setdefault(failure, []).append(label)
    for failure, (first, *others) in labels.items():
        log.warning("%s%s: %s", first, f" and {len(others):,} more" if others else "", failure)


def _unfit(plan: Plan, kernels: Mapping[str, Kernel], target: Target) -> str | None:
    for kernel in (kernels[step.kernel] for step in plan if step.kernel):
        if kernel.lds_bytes > target.lds_bytes:
            return f"it needs {kernel.lds_bytes} bytes of LDS and {target.arch} has {target.lds_bytes}"
        if kernel.spill_bytes > MAX_SPILL_BYTES:
            return f"it spills {kernel.spill_bytes} bytes a thread, and the limit is {MAX_SPILL_BYTES}"
    return None


def _described(instance: Instance, plan: Plan, kernels: Mapping[str, Kernel], target: Target) -> Instance:
    """The instance with its digest, and with what its kernels use as further knobs."""
    own = [kernels[step.kernel] for step in plan if step.kernel]
    resources = {
        knob: max(getattr(kernel, name) for kernel in own)
        for knob, name in _RESOURCES.items()
        if target.kind != "cpu"
    }
    return replace(instance, knobs={**instance.knobs, **resources}, digest=digest([plan, instance.workspace]))
