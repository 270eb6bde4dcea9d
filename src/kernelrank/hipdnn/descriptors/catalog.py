"""An engine as a catalog and a revision.

Instances hold only the UED's knobs, so a model trained on them can be shipped. `Catalog.engine` keeps
`name`, `id`, `kmd`, `arch`, any `slot`, a matmul's order of `matrices`, and in `kernels`, by label, each
kernel's `fingerprint` and other `metadata`.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from kernelrank.core.errors import InputError
from kernelrank.core.files import digest
from kernelrank.core.records.catalog import Catalog, Instance
from kernelrank.core.records.revision import Conditions, Revision
from kernelrank.hipdnn.descriptors.engine import DEFAULT_ARCH, Engine, Kernel, admits, load_slots

PROVIDER = "libhip_kernel_provider.so"
_PROVIDER_ABOVE = 5  # an install keeps descriptors a few folders below the library


def fingerprint(engine: Engine, kernel: Kernel) -> str:
    """A hash of what the descriptors say of a kernel, less its ids, its priority and fields at their default.

    Packaging moves a kernel's recipe from `kernel_source` to `provenance`, so this differs between a source
    tree and its package.
    """

    def stated(values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {k: v for k, v in values.items() if k not in engine.defaults or engine.defaults[k] != v}

    sources = {
        role: {key: stated(value) for key, value in source.items() if key not in ("library", "toc_key")}
        for role, source in kernel.sources.items()
    }
    return digest([stated(dict(kernel.metadata)), sources])


def source_kind(kernel: Kernel) -> str:
    return "+".join(sorted({str(source.get("kind")) for source in kernel.sources.values()}))


def labelled(kernels: Iterable[Kernel]) -> dict[str, Kernel]:
    """A kernel's label is its name, followed by its id where names repeat."""
    distinct = {kernel.id: kernel for kernel in kernels}.values()
    uses = Counter(kernel.name for kernel in distinct)
    return {k.name if uses[k.name] == 1 else f"{k.name}@{k.id}": k for k in distinct}


def engine_catalog(engine: Engine, op: str, arch: str = DEFAULT_ARCH) -> Catalog:
    """The selectable kernels for `arch`, without digests."""
    kernels = labelled(engine.selectable(arch))
    if not kernels:
        raise InputError(f"{engine.name} has kernels for {', '.join(engine.arches)}, not for {arch}")
    instances = tuple(
        Instance(label, engine.knob_values(kernel), priority=kernel.priority, kernel_id=kernel.id)
        for label, kernel in kernels.items()
    )
    remembered = {
        label: {
            "fingerprint": fingerprint(engine, kernel),
            "source": source_kind(kernel),
            "metadata": {k: v for k, v in kernel.metadata.items() if k not in engine.knobs},
        }
        for label, kernel in kernels.items()
    }
    identity = {"name": engine.name, "id": engine.ued.id, "kmd": engine.kmd.id, "arch": arch}
    identity |= {"slot": engine.slot} if engine.slot else {}
    identity |= {"matrices": "column-major"} if op == "gemm" else {}
    return Catalog(engine.name, op, instances, engine=identity | {"kernels": remembered})


def engine_revision(
    engine: Engine, op: str, arch: str, conditions: Conditions, plugin_dirs: Sequence[Path] = ()
) -> Revision:
    """Instances get digests, and so can inherit rows, only where their code and the provider are known.

    Otherwise the conditions hash all the descriptors, and any change to a kernel starts a revision afresh.
    """
    catalog, kernels = engine_catalog(engine, op, arch), labelled(engine.selectable(arch))
    if engine.slot:  # a time is that of all the slots together, so it holds only while the others stay
        others = [slot for slot in load_slots(engine.tree, engine.ued.id) if slot.slot != engine.slot]
        beside = sorted(
            fingerprint(slot, k) for slot in others for k in slot.kernels if admits(k.arches, arch)
        )
        compiler = f"{conditions.compiler} slot {engine.slot} beside {digest(beside)}".strip()
        conditions = replace(conditions, compiler=compiler)
    libraries: dict[Path, str] = {}
    code = {(k.id, k.arches): _code(engine, k, libraries) for k in engine.kernels}
    provider = _provider(engine.tree.root, plugin_dirs)
    if provider is None or not all(code.values()):
        every = sorted(fingerprint(engine, k) for k in engine.kernels if admits(k.arches, arch))
        compiler = f"{conditions.compiler} descriptors {digest(every)}".strip()
        return Revision(catalog, replace(conditions, compiler=compiler))
    # Descriptors do not say which kernels launch a helper, so it counts for every kernel of its pack.
    helpers: dict[str, list[str]] = {}
    for helper in (kernel for kernel in engine.kernels if kernel.helper):
        helpers.setdefault(helper.pack.descriptor.id, []).append(code[helper.id, helper.arches])
    digests = {
        label: digest([code[k.id, k.arches], sorted(helpers.get(k.pack.descriptor.id, []))])
        for label, k in kernels.items()
    }
    instances = tuple(replace(instance, digest=digests[instance.label]) for instance in catalog.instances)
    runtime = f"{conditions.runtime} {PROVIDER} {_file_digest(provider)}".strip()
    return Revision(replace(catalog, instances=instances), replace(conditions, runtime=runtime))


def _code(engine: Engine, kernel: Kernel, libraries: dict[Path, str]) -> str:
    """A hash that covers the kernel's machine code, or empty where the descriptor names only source."""
    hashes = []
    for source in kernel.sources.values():
        library = kernel.path.parent / str(source.get("library"))
        if source.get("kind") != "kpack" or not (source.get("sha256") or library.is_file()):
            return ""
        if not source.get("sha256"):  # older packages state no hash for each kernel
            if library not in libraries:
                libraries[library] = _file_digest(library)
            hashes.append([libraries[library], source.get("toc_key")])
    return digest([fingerprint(engine, kernel), hashes])


def _provider(root: Path, plugin_dirs: Sequence[Path]) -> Path | None:
    folders = plugin_dirs or [root, *root.resolve().parents[:_PROVIDER_ABOVE]]
    return next((folder / PROVIDER for folder in folders if (folder / PROVIDER).is_file()), None)


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
