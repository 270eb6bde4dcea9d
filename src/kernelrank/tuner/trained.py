"""Ranking a decorator's configs with a trained model, whose instances may have other labels and further knobs."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from kernelrank.core.errors import InputError
from kernelrank.core.expr.expressions import DEVICE, KERNEL, references
from kernelrank.core.records.catalog import Catalog, Instance
from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.records.problem import Scalar
from kernelrank.models.model import Model
from kernelrank.models.ranking import Ranking
from kernelrank.ops import lookup
from kernelrank.ops.parse import has_parser, parse_problem


def _twin(own: Instance, known: Catalog) -> Instance | None:
    """The model's instance with this label, or else the first that agrees in every knob that both have."""
    if own.label in known.index:
        return known[own.label]
    for other in known.instances:
        shared = own.knobs.keys() & other.knobs.keys()
        if shared and all(own.knobs[name] == other.knobs[name] for name in shared):
            return other
    return None


class TrainedRanker:
    def __init__(self, model: Model, catalog: Catalog) -> None:
        self.model = model
        known, instances = model.catalog, []
        if not {*catalog.knob_names} & {*known.knob_names} and not {*catalog.labels} & {*known.labels}:
            raise InputError(
                f"the model ranks {known.op}, whose knobs are not those of {catalog.op} "
                f"({', '.join(catalog.knob_names)}): train one on this function's timings",
                "model",
            )
        for own in catalog.instances:
            if twin := _twin(own, known):
                priority = len(known.labels) - int(known.tie_rank[known.index[twin.label]])
                own = replace(twin, label=own.label, knobs={**twin.knobs, **own.knobs}, priority=priority)
            instances.append(own)
        self._model = model.with_catalog(replace(known, instances=tuple(instances)))
        read = set[str]().union(*map(references, model.features.values())) & {*model.ranges, *model.choices}
        self._needed = {name for name in read if not name.startswith((KERNEL, DEVICE))} - {"dtypes"}

    def rank(self, fields: Mapping[str, Scalar], labels: Iterable[str], device: DeviceInfo) -> Ranking:
        """Those of `labels` that the model's rules allow, best first. Names may differ in case, as `M` and `m` do."""
        op = self._model.catalog.op
        names = {name.lower(): name for name in [*self._needed, *lookup.standard_variables(op)]}
        stated = {names.get(name.lower(), name): value for name, value in fields.items()}
        stated |= {name: value for name, value in fields.items() if name in self._needed}
        if has_parser(op):
            stated = {name: value for name, value in stated.items() if name in lookup.standard_variables(op)}
        problem = parse_problem({**stated, "op": op})
        if lacking := sorted(self._needed - problem.variables.keys()):
            raise InputError(
                f"the model reads {', '.join(lacking)}, which this call does not state: "
                "add an argument of that name to the key, or train a model on this function's timings",
                "model",
            )
        if not (ranked := self._model.sort(problem, list(labels), device=device)):
            raise InputError(f"the model's rules allow no config for {problem}: {ranked.reason}", "model")
        return ranked
