"""Several catalogs of one operation as one, so that their instances compete."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike, fspath
from typing import TYPE_CHECKING, NamedTuple, Union

from kernelrank.core.errors import InputError, brief
from kernelrank.core.files import digest
from kernelrank.core.records.catalog import Catalog, Instance

if TYPE_CHECKING:
    from kernelrank.backends.python.catalog import PythonCatalog

Member = Union[str, "PythonCatalog"]  # a compiled catalog goes by its name or its path
AnyCatalog = Union[str, PathLike[str], "PythonCatalog", "Joined"]

MEMBER_KNOB = "catalog"


@dataclass(frozen=True)
class Joined:
    members: tuple[Member, ...]


def is_catalog(value: object) -> bool:
    return isinstance(value, str | PathLike | Joined) or any(
        k.__name__ == "PythonCatalog" for k in type(value).__mro__
    )


def join(*catalogs: AnyCatalog) -> Joined:
    """One catalog with the instances of all these, which may be compiled or Python. `"torch"` is PyTorch's own call."""
    members: list[Member] = []
    for catalog in catalogs:
        if not is_catalog(catalog):
            raise InputError(f"only catalogs can be joined, not {brief(catalog)}", "catalogs")
        if isinstance(catalog, Joined):
            members += catalog.members
        else:
            members.append(fspath(catalog) if isinstance(catalog, PathLike) else catalog)
    if len(members) < 2:
        raise InputError("join needs two catalogs or more", "catalogs")
    return Joined(tuple(members))


class Joint(NamedTuple):
    """`owners` gives, for each label, its member's number and the label that it has there."""

    catalog: Catalog
    owners: Mapping[str, tuple[int, str]]


def joint(members: Sequence[Member], catalogs: Sequence[Catalog]) -> Joint:
    """The first member's instances stay as they are. The others' get the knob `catalog`, and come after them."""
    first, instances, owners, names = catalogs[0], list[Instance](), {}, list[str]()
    for number, (member, catalog) in enumerate(zip(members, catalogs, strict=True)):
        if catalog.op != first.op:
            raise InputError(f"a catalog for {first.op} cannot be joined with one for {catalog.op}")
        names.append(f"{catalog.name}{number + 1}" if catalog.name in names else catalog.name)
        below = (
            min((i.priority for i in instances), default=0) - 1 - max(i.priority for i in catalog.instances)
        )
        check = "" if isinstance(member, str) or not number else member.check_digest()
        for own in catalog.instances:
            label = f"{names[-1]}/{own.label}" if own.label in owners else own.label
            owners[label] = number, own.label
            if number:
                own = replace(
                    own,
                    label=label,
                    knobs={**own.knobs, MEMBER_KNOB: names[-1]},
                    priority=own.priority + below,
                    digest=digest([own.digest, check]) if check else own.digest,
                )
            instances.append(own)
    joined = replace(
        first,
        name="+".join(names),
        instances=tuple(instances),
        checked=all(catalog.checked for catalog in catalogs),
        operation=first.operation or next((c.operation for c in catalogs if c.operation), None),
    )
    return Joint(joined, owners)
