"""Generated code for a model, with its size, speed and regret."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kernelrank.backends.compiled.compilers import compile_c
from kernelrank.core.errors import InputError, KernelrankError
from kernelrank.core.records.problem import Problem
from kernelrank.core.store.store import Store
from kernelrank.models.export import c, python, running
from kernelrank.models.export.running import Request
from kernelrank.models.model import Model
from kernelrank.models.targets import resolve
from kernelrank.training.data.dataset import Dataset
from kernelrank.training.data.loading import load_dataset
from kernelrank.training.evaluation.metrics import summary

_TIMED = {"c": 200, "python": 20}  # problems
_SECONDS = 0.1

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Timings:
    """A model's timings on its first device. `test` is the problems that it never saw, if it is `held_out`."""

    learned: Dataset
    test: Dataset
    held_out: bool


def source(model: Model, target: str, name: str) -> str:
    return c.header(model, name) if target == "c" else python.module(model)


def load_timings(store: Store, revisions: Sequence[str], model: Model) -> Timings:
    data = load_dataset(store, revisions, pool=True)
    if data.catalog.op != model.catalog.op:
        raise InputError(f"the model ranks {model.catalog.op}, but the timings are of {data.catalog.op}")
    own = np.array(
        [resolve(device, model.devices)[1] == model.devices[0].variables for device in data.devices]
    )
    instance = np.array([model.catalog.index.get(label, -1) for label in data.catalog.labels])[data.instance]
    keep = (instance >= 0) & (own | ~own.any())[data.device[data.case]]
    keep &= np.bincount(data.case, keep & np.isfinite(data.time_us), len(data))[data.case] > 0
    if not keep.any():
        raise InputError("the timings hold none of the model's instances: name its own with --revision")
    data = replace(data, catalog=model.catalog, instance=instance, devices=model.devices[:1])
    data = replace(data, device=np.zeros_like(data.device)).rows(keep)
    unseen = data.testable & ~data.seen_by(model)
    held_out = bool(unseen.any() and not unseen.all())
    return Timings(
        data.cases(~unseen) if held_out else data, data.cases(unseen if held_out else data.testable), held_out
    )


def make_small(model: Model, timings: Timings) -> Model:
    from kernelrank.training.ranker.small import fit_small  # which loads LightGBM

    return fit_small(model, timings.learned, timings.test if timings.held_out else None)


def requests(model: Model, timings: Timings | None, problems: Sequence[Problem], count: int) -> list[Request]:
    """Up to `count` of `problems`, or else of the test set. With no rules, its timed instances are the candidates."""
    if problems or timings is None:
        own = [problem for problem in problems if problem.op == model.catalog.op]
        return [Request(problem.to_json()) for problem in own[:: -(-len(own) // count) or 1]]
    test, found = timings.test, []
    for case in range(0, len(test), -(-len(test) // count) or 1):
        timed = test.instance[test.starts[case] :][: test.sizes[case]].tolist()
        found.append(Request(test.problems[case].to_json(), None if model.catalog.checked else timed))
    return found


def measure(
    model: Model, text: str, target: str, name: str, timings: Timings | None, problems: Sequence[Problem] = ()
) -> dict[str, Any]:
    """`text` is the model's source. It is run, and refused if it gives another order than `sort`."""
    figures: dict[str, Any] = {"bytes": len(text.encode()), "first_us": None, "sort_us": None, "regret": None}
    if timings and len(timings.test):
        figures["regret"] = summary(timings.test.regret(timings.test.scores(model)))
    if not (asked := requests(model, timings, problems, _TIMED[target])):
        return figures
    orders: Sequence[list[int] | int]
    if target == "python":
        orders, figures["sort_us"] = running.run_python(text, model, asked)
        figures["first_us"] = figures["sort_us"]
    else:
        try:
            compiler = [*compile_c.compiler(), "-O2"]
        except KernelrankError as error:
            log.warning("the header was neither compiled nor timed: %s", error)
            return figures
        results = running.run_c(text, name, model, asked, _SECONDS, compiler)
        _, orders, _, figures["first_us"], figures["sort_us"] = results
    labels = model.catalog.labels
    logging.disable(logging.WARNING)  # sort's warnings are about requests that the user never made
    try:
        wanted = [
            model.sort(problem, None if some is None else [labels[i] for i in some])
            for problem, some in asked
        ]
    finally:
        logging.disable(logging.NOTSET)
    for request, order, ranking in zip(asked, orders, wanted, strict=True):
        if order != [model.catalog.index[entry.instance] for entry in ranking]:
            raise KernelrankError(
                f"the generated code does not give sort's order for {dict(request.problem)}, so nothing was "
                "written. If a rule reads text as a number, compare it as text instead"
            )
    return figures | {"compared": len(asked)}
