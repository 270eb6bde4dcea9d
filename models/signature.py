"""The fields of a model's problems, and the kind of value that each holds."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Literal

from kernelrank.core.expr.expressions import DEVICE, KERNEL, Expr, literal
from kernelrank.core.expr.operators import Value
from kernelrank.core.expr.program import Program, Scope
from kernelrank.core.records.dtypes import CANONICAL
from kernelrank.core.records.signature import GIVEN, Field, Signature
from kernelrank.ops.signature import built_in_signature

if TYPE_CHECKING:
    from kernelrank.models.model import Model


def _compared(program: Program, model: "Model") -> dict[str, set[type]]:
    """Each name that the program reads, with the types of the constants and knobs that it is compared with."""
    terms = program.terms
    columns = program.columns(Scope.KNOB, [instance.variables for instance in model.catalog.instances])

    def values(index: int) -> Iterator[Value]:
        if terms[index].op == "array":
            for member in terms[index].args:
                yield from values(member)
        elif index in columns:
            yield from columns[index].items()

    found: dict[str, set[type]] = {str(term.value): set() for term in terms if term.op == "name"}
    for term in terms:
        if term.op in ("==", "!=", "in", "<", "<=", ">", ">=", "value_or_default"):
            for own, other in (term.args[:2], term.args[1::-1]):
                if terms[own].op == "name":
                    types = set(map(type, values(other))) - {type(None)}
                    # Only equality tells true from 1.
                    found[str(terms[own].value)] |= (
                        types if term.op in ("==", "!=", "in") else types & {str, bool}
                    )
    return {name: types for name, types in found.items() if not name.startswith((KERNEL, DEVICE))}


def _kind(
    name: str, declared: str, model: "Model", compared: set[type]
) -> Literal["whole", "number", "flag", "text", "mixed"]:
    if name in model.choices and name in model.ranges:
        return "mixed"
    numeric = name in model.ranges or declared in ("size", "number", "flag")
    if name in model.choices or declared in ("type", "text") or (str in compared and not numeric):
        return "text"
    if compared == {bool} or (declared == "flag" and not compared):
        return "flag"
    return "whole" if declared in ("size", "flag") else "number"


def signature_of(model: "Model") -> Signature:
    catalog = model.catalog
    texts = (text for seen in model.choices.values() for text in seen)
    knobs = {v: None for instance in catalog.instances for v in instance.knobs.values() if isinstance(v, str)}
    rules = Program(rule.require for rule in catalog.presumed.rules)
    constants = (term.value for term in rules.terms if term.op == "constant" and isinstance(term.value, str))
    if found := built_in_signature(catalog.op, [*texts, *knobs, *constants]):
        return found

    exprs = [*model.features.values(), *(rule.require for rule in catalog.presumed.rules)]
    compared = _compared(Program(exprs), model)
    declared: Mapping[str, str] = catalog.operation.kinds if catalog.operation else {}
    names = [n for n in dict.fromkeys([*declared, *sorted({*model.field_names, *compared})]) if n != "op"]
    fields = []
    for name in names:
        kind, trained = (
            _kind(name, declared.get(name, ""), model, compared.get(name, set())),
            model.type_spellings,
        )
        spellings = {text: trained[name][t] for text, t in CANONICAL.items() if t in trained.get(name, ())}
        fields.append(Field(name, kind, spellings=spellings, open=True, usual=model.choices.get(name, ())))
    variables: dict[str, Expr] = {name: f"${GIVEN}{name}" for name in names}
    return Signature(catalog.op, fields, variables | {"op": literal(catalog.op)}, built_in=False)
