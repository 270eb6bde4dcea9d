"""Finding the catalog that a user means: a built-in name, a catalog file or a built folder."""

import logging
from contextlib import suppress
from os import PathLike
from pathlib import Path

from kernelrank.backends.compiled.built import BuiltCatalog, load_built
from kernelrank.backends.compiled.builtin import KERNELS, builtin_names, builtin_path
from kernelrank.backends.compiled.spec.catalog_file import read_catalog_file
from kernelrank.backends.compiled.targets import Target, find_target
from kernelrank.core.errors import InputError, brief
from kernelrank.core.files import cache_dir, digest
from kernelrank.core.records.catalog import Catalog

log = logging.getLogger(__name__)


def is_built(name: str | PathLike[str]) -> bool:
    return name not in builtin_names() and Path(name).is_dir()


def check_exists(name: str | PathLike[str]) -> None:
    if name not in builtin_names() and not Path(name).is_file() and not Path(name).is_dir():
        raise InputError(
            f"there is no catalog {brief(str(name), 200)}: give a catalog file, a built folder, "
            f"or one of {', '.join(builtin_names())}"
        )


def catalog_file(name: str | PathLike[str], arch: str) -> Path:
    """The catalog file for a built-in name, or the path itself."""
    check_exists(name)
    if is_built(name):
        raise InputError(f"{name} is a folder: give a catalog file, or one of {', '.join(builtin_names())}")
    return builtin_path(str(name), find_target(arch)) if name in builtin_names() else Path(name)


def read_catalog(name: str | PathLike[str], arch: str) -> Catalog:
    """The instances and their rules, without compiling anything."""
    if is_built(name):
        return load_built(Path(name)).catalog
    return read_catalog_file(catalog_file(name, arch)).for_arch(arch).catalog


def open_built(name: str | PathLike[str], arch: str) -> BuiltCatalog:
    """The catalog, ready to launch on `arch`. A name or a file is built first, in the cache."""
    if is_built(name):
        built = load_built(Path(name))
        if built.arch != arch:
            raise InputError(
                f"{name} was built for {built.arch} and the device is {arch}: "
                f"build it with --arch {arch}, or choose another device"
            )
        return built
    # A built folder needs none of the compilers' code, which keeps the dispatcher light.
    from kernelrank.backends.compiled.build import build
    from kernelrank.backends.compiled.compilers.triton_settings import warn_of_ignored_variables

    path, target = catalog_file(name, arch).resolve(), find_target(arch)
    if path.parent == KERNELS.resolve():
        folder = cache_dir() / "built" / f"{path.stem}-{target.arch}-{_builtin_key(target)}"
        with suppress(InputError):  # a folder that is missing or damaged is built again
            built = load_built(folder)
            for kernel in built.kernels.values():
                built.code_object(kernel)
            if target.kind != "cpu":
                warn_of_ignored_variables()
            return built
        log.info("building %s for %s; later runs reuse the build", name, target.arch)
    else:
        folder = cache_dir() / "built" / f"{path.stem}-{target.arch}-{digest(str(path))}"
    return build(read_catalog_file(path), target, folder).built


def _builtin_key(target: Target) -> str:
    """A hash of all that a built-in catalog is made from: the compiler, its files, and the code that reads them."""
    from kernelrank.backends.compiled.compilers import compile_c, triton_settings

    package = KERNELS.parents[2]
    files = {
        str(path.relative_to(package)): digest(path.read_bytes())
        for folder in (KERNELS.parent, package / "core", package / "ops")
        for path in folder.rglob("*")
        if path.suffix in (".py", ".c", ".h", ".toml")
    }
    return digest([compile_c.identity() if target.kind == "cpu" else triton_settings.identity(), files])
