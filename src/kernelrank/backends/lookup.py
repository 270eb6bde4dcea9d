"""Finding any catalog that a user means: a compiled one, `FILE.py:NAME`, or several with `+` between."""

import re
from os import PathLike, fspath
from pathlib import Path

from kernelrank.backends.compiled import lookup as compiled
from kernelrank.backends.compiled.builtin import builtin_names
from kernelrank.backends.joining import AnyCatalog, Joined, Member, is_catalog, joint
from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.catalog import Catalog

VENDOR = "torch"

_PYTHON = re.compile(r"(.*\.py)(?::(\w*))?", re.DOTALL)


def _is_one(name: str) -> bool:
    found = _PYTHON.fullmatch(name)
    return name in (*builtin_names(), VENDOR) or (bool(name) and Path(found[1] if found else name).exists())


def split(name: str) -> list[str]:
    """The names that are joined in this one. A path may have a `+` of its own."""
    pieces = name.split("+")
    for count in range(len(pieces), 0, -1):
        if _is_one(head := "+".join(pieces[:count])):
            return [head, *(split("+".join(pieces[count:])) if pieces[count:] else ())]
    return [name]


def absolute(name: str) -> str:
    """With paths that hold in any working folder."""
    return "+".join(
        str(Path(part).absolute()) if _is_one(part) and part not in (*builtin_names(), VENDOR) else part
        for part in split(name)
    )


def check_exists(name: str) -> None:
    """This runs no Python file."""
    for part in split(name):
        if not _is_one(part):
            compiled.check_exists(found[1] if (found := _PYTHON.fullmatch(part)) else part)


def _from_file(path: Path, variable: str | None) -> AnyCatalog:
    from kernelrank.backends.python.transport import load_file

    defined = vars(load_file(path))
    catalogs = {n: v for n, v in defined.items() if is_catalog(v) and not isinstance(v, str | PathLike)}
    if variable not in catalogs:
        fix = (
            f"write {path}:{' or :'.join(catalogs)}"
            if catalogs
            else "assign a kr.PythonCatalog to a variable there"
        )
        raise InputError(
            f"{path} has no catalog named {brief(variable)}: {fix}"
            if variable
            else f"name the catalog: {fix}"
        )
    found: AnyCatalog = catalogs[variable]
    return found


def _expand(catalog: AnyCatalog) -> list[Member]:
    if isinstance(catalog, Joined):
        return [member for part in catalog.members for member in _expand(part)]
    if not isinstance(catalog, str | PathLike):
        return [catalog]
    check_exists(fspath(catalog))
    found: list[Member] = []
    for part in split(fspath(catalog)):
        python = _PYTHON.fullmatch(part)
        found += _expand(_from_file(Path(python[1]), python[2])) if python else [part]
    return found


def members(catalog: AnyCatalog) -> list[Member]:
    """Compiled ones come first."""
    if not is_catalog(catalog):
        raise InputError(
            f"catalog must be a name, a path or a kr.PythonCatalog, not {brief(catalog)}", "catalog"
        )
    listed = _expand(catalog)
    found = sorted((m for m in listed if m != VENDOR), key=lambda member: not isinstance(member, str))
    if len(found) < len(listed):
        if not found:
            raise InputError(f"{VENDOR} takes its operation from another catalog: write CATALOG+{VENDOR}")
        from kernelrank.backends.vendor import torch_catalog

        first = found[0]
        found.append(torch_catalog(first if first in builtin_names() else describe(first, "cpu").op))
    return found


def describe(member: Member, arch: str) -> Catalog:
    return compiled.read_catalog(member, arch) if isinstance(member, str) else member.describe()


def read_catalog(catalog: AnyCatalog, arch: str) -> Catalog:
    """The instances and their rules, without compiling anything."""
    found = members(catalog)
    catalogs = [describe(member, arch) for member in found]
    return joint(found, catalogs).catalog if found[1:] else catalogs[0]
