"""A model as one Python file."""

from collections.abc import Mapping, Sequence

from kernelrank.core.expr.program import Floats, Indices
from kernelrank.core.records.problem import Scalar
from kernelrank.models.export.listing import Listing, identifiers, number
from kernelrank.models.export.template import fill, indented, prefixed, wrapped
from kernelrank.models.model import Model

_PREFIX = "_"


def _array(name: str, values: Floats | Indices) -> str:
    """As text, which loads many times faster than a list of as many literals."""
    whole = values.dtype.kind == "i"
    spelled = (str(v) if whole else "nan" if v != v else number(v) for v in values.tolist())
    return f'{name} = N_numbers({"int" if whole else "float"}, """\n{wrapped(spelled, " ")}""")'


def _by_label(model: Model, rows: Sequence[Mapping[str, Scalar]]) -> list[str]:
    return [f"{label!a}: {dict(row)!a}," for label, row in zip(model.catalog.labels, rows, strict=False)]


def _knobs(model: Model) -> str:
    """The names are written once, since they would be most of the file."""
    names = model.catalog.knob_names
    rows = [
        f"{i.label!a}: ({''.join(f'{i.knobs.get(name)!a},' for name in names)}),"
        for i in model.catalog.instances
    ]
    head = f"    label: {{name: value for name, value in zip({names!a}, values) if value is not None}}"
    return "\n".join([head, "    for label, values in {", *rows, "    }.items()"])


def module(model: Model) -> str:
    listing = Listing(model, typed=False)
    signature = listing.signature
    fields = [
        f"    {f.name!a}: ({f.kind!r}, {f.least}, {f.axes > 0}, {listing.slots(f)}, "
        f"{f'_spellings{listing.spelled[f.name]}' if f.spellings else None}, {f.open}),"
        for f in signature.fields
    ]
    rules = [
        indented([f"def N_rule{r}(q, s, i):", *["t = {}"] * bool(lines), *lines, f"return {value}\n\n\n"], 4)
        for r, (lines, value) in enumerate(listing.rules)
    ]
    code = {
        **listing.flags,
        "constants": "\n".join(f"N_{key} = {value}" for key, value in listing.constants.items()),
        "arrays": "\n".join(_array(name, values) for name, values in listing.arrays.items()),
        "problem_lines": indented(listing.problem_lines, 4),
        "pair_lines": indented(listing.pair_lines, 4),
        "rules": "".join(rules) + f"N_rules = [{wrapped((f'N_rule{r}' for r in range(len(rules))), ', ')}]",
    }
    about = {
        "MODEL": model.id,
        "REVISION": model.revisions[0],
        "OP": signature.op,
        "DEVICE": str(model.devices[0]),
    }
    parts = {key: prefixed(text, _PREFIX) for key, text in code.items()} | {
        "about": "\n".join(f"{key} = {value!a}" for key, value in about.items()),
        "knobs": _knobs(model),
        "ids": "{" + "".join(f"\n{row}" for row in _by_label(model, identifiers(model))) + "}",
        "texts": ascii(listing.texts),
        "spellings": "\n".join(
            f"_spellings{n} = {tuple(usual)!a}, {{\n{wrapped((f'{a!a}:{b!a}' for a, b in table.items()), ',')}}}"
            for n, (usual, table) in enumerate(listing.spellings)
        ),
        "fields": "\n".join(fields),
    }
    return fill("module.py.in", listing.sections, _PREFIX, parts, model)
