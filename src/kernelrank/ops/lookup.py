"""What is known of an operation: its declaration, and for convolutions and GEMMs what only code can say."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from types import ModuleType

from kernelrank.core.errors import InputError
from kernelrank.core.expr.expressions import Expr
from kernelrank.core.records.catalog import Catalog
from kernelrank.core.records.operation import Formulas, Operation
from kernelrank.core.records.problem import Problem
from kernelrank.ops import language_models, tiling
from kernelrank.ops.conv import operation as conv
from kernelrank.ops.conv.problem import CONV_OPS
from kernelrank.ops.gemm import operation as gemm
from kernelrank.ops.sampling import DeclaredSampler, Sampler

# Each has `declared(name)`, `baseline_features(name)`, `sampler(name)`, `TENSORS`, `OPTIONS` and `UNRANKED`.
_CODED: dict[str, ModuleType] = dict.fromkeys(CONV_OPS, conv) | {"gemm": gemm}
BUILT_IN = (*_CODED, *language_models.NAMES)


def declare(name: str, table: object) -> Operation:
    """From the `[operation]` of a user's file."""
    operation = Operation.from_table(name, table)
    _refuse_coded(operation)
    return operation


def _refuse_coded(operation: Operation) -> None:
    if operation.name in _CODED and not operation.only_names:
        raise InputError(
            f"{operation.name} is built in and cannot be declared again: give yours another name", "op"
        )


def _language_model(name: str, names: Collection[str] | None) -> Operation | None:
    """The built-in operation, if it has exactly the fields `names`. Only the type may be left out."""
    if name not in language_models.NAMES:
        return None
    found = language_models.declared(name)
    if names is None or {*names} - {"op"} == {*found.fields}:
        return found
    if {*names, "dtype"} - {"op"} != {*found.fields}:
        return None
    return replace(
        found,
        fields={field: kind for field, kind in found.kinds.items() if field != "dtype"},
        derived={"element_bytes": "2", **found.derived},
        vary={field: entry for field, entry in found.vary.items() if field != "dtype"},
    )


def settle(name: str, stated: Operation | None, problems: Sequence[Problem] = ()) -> Operation | None:
    """What a catalog should record of its operation, given what it has `stated` and some of its problems.

    A user's declaration comes first, and the problems must fit it. A built-in one is taken only where all of
    them fit: with other fields, the name is that of an operation of the user's own.
    """
    if stated is not None and not stated.only_names:
        _refuse_coded(stated)
        for problem in problems:
            if objection := stated.objection(problem.fields):
                raise InputError(
                    f"the problem {problem} does not fit the declaration of {name}: {objection}. Correct either"
                )
        return stated
    listed = set(stated.fields if stated else ())
    if name in _CODED:
        return stated
    names = {*problems[0].fields} if problems else listed or None
    found = _language_model(name, names) if all({*p.fields} == names for p in problems) else None
    if found and listed <= {*found.fields} and not any(found.objection(p.fields) for p in problems):
        return found
    return stated


def bind(catalog: Catalog, problems: Sequence[Problem]) -> tuple[Catalog, list[Problem]]:
    """The catalog with its operation settled, and the problems with its derived values, such as `flops`."""
    operation = settle(catalog.op, catalog.operation, problems)
    if options := sorted({name for problem in problems for name in problem.options if not catalog.checked}):
        operation = Operation(catalog.op, sorted({*options, *(operation.fields if operation else ())}))
    if operation is None:
        return catalog, list(problems)
    catalog = catalog if operation is catalog.operation else replace(catalog, operation=operation)
    return catalog, list(map(operation.bind, problems))


def describe(name: str, stated: Operation | None) -> Operation:
    """The declaration to work with, after `settle`. An operation that nobody declared gets an empty one."""
    if name in _CODED:
        found: Operation = _CODED[name].declared(name)
        return found
    return stated or Operation(name)


def feature_formulas(catalog: Catalog) -> Formulas:
    """An operation without features is tried as a matrix product, in case it has an m, an n and a k."""
    return describe(catalog.op, catalog.operation).features or tiling.BY_NAME


def baseline_features(name: str) -> Formulas:
    """What AMD's uhd_gen derives from a problem of this operation."""
    return _CODED[name].baseline_features(name) if name in _CODED else {}


def unranked(catalog: Catalog) -> set[str]:
    """The variables that are no features as they stand, because others say the same."""
    derived = catalog.operation.expressions if catalog.operation else ()
    return {"op", *derived, *(_CODED[catalog.op].UNRANKED if catalog.op in _CODED else ())}


def standard_tensors(name: str) -> tuple[str, ...]:
    """The tensors of an operation whose catalog files need not list them."""
    return _CODED[name].TENSORS[name] if name in _CODED else ()


def standard_variables(name: str) -> set[str]:
    """The variables that every problem of this name has."""
    return {"op", *(describe(name, None).fields if name in _CODED else ())}


def shorthands(name: str, stated: Operation | None) -> Mapping[str, Expr]:
    """The further names that a catalog's expressions may read, where they mean nothing else there."""
    if name in _CODED:
        return {k: v for k, v in _CODED[name].OPTIONS.items() if stated and k in stated.fields}
    if (operation := settle(name, stated)) is None:
        return {}
    return {field: f"${field}" for field in operation.fields} | operation.expressions


def sampler(operation: Operation) -> Sampler:
    if operation.name in _CODED:
        found: Sampler = _CODED[operation.name].sampler(operation.name)
        return found
    return DeclaredSampler(operation)
