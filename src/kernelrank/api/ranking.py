"""`fit` and `evaluate`: from frames of timings to a model and its regret, with no store and no file."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from kernelrank.api import frames, parameters
from kernelrank.api.columns import Columns, frame_tool, read_frame, unrecognised
from kernelrank.api.parameters import naming_parameters, refused
from kernelrank.core.errors import InputError, brief
from kernelrank.core.expr.expressions import references
from kernelrank.core.records.operation import Operation
from kernelrank.formats.cells import squash
from kernelrank.formats.tables import Sheet
from kernelrank.formats.timings import headings
from kernelrank.formats.timings.devices import parse_device
from kernelrank.models import load
from kernelrank.models.file import with_id
from kernelrank.models.model import Model
from kernelrank.ops.parse import has_parser
from kernelrank.training.evaluation import text
from kernelrank.training.evaluation.evaluation import Comparison, compare, results


@dataclass(frozen=True)
class Regret:
    """1 - best time / picked time, over the test problems. `interval` is the mean's 95% bootstrap interval."""

    mean: float
    p95: float
    max: float
    interval: tuple[float, float]


@dataclass(frozen=True, eq=False)
class Evaluation:
    """`regret` is the model's on `problems` test problems, and `fixed_order` that of the best single list.

    `picks` has a row for each test problem, and `details` all that `kernelrank evaluate --json` prints.
    `agreement` is the share of held-out winners that it picks, if there are any. Where there are only winners,
    regret cannot be known, and its figures are NaN.
    """

    regret: Regret
    fixed_order: Regret
    problems: int
    picks: pd.DataFrame = field(repr=False)
    details: Mapping[str, Any] = field(repr=False)
    agreement: float | None = None

    def __str__(self) -> str:
        return text.evaluation(self.details)


def _columns(
    problem: object, knobs: object, instance: object, time: object, unit: object, other: object
) -> Columns:
    if not isinstance(other, Mapping | None):
        raise refused("columns", "a dictionary from columns to roles", other)
    return Columns(
        parameters.names("problem", problem),
        parameters.names("knobs", knobs),
        None if instance is None else str(instance),
        None if time is None else str(time),
        None if unit is None else parameters.one_of("unit", unit, headings.UNITS),
        {str(name): str(role).strip().lower() for name, role in (other or {}).items()},
    )


def _model(parameter: str, model: object) -> Model:
    if not isinstance(model, Model | str | PathLike):
        raise refused(parameter, "a model or its file", model)
    return model if isinstance(model, Model) else load(model)


@naming_parameters()
def fit(
    frame: pd.DataFrame,
    *,
    op: str | Operation | None = None,
    problem: Sequence[str] | None = None,
    knobs: Sequence[str] | None = None,
    instance: str | None = None,
    time: str | None = None,
    unit: str | None = None,
    columns: Mapping[str, str] | None = None,
    device: str | None = None,
    dtype: str | None = None,
    layout: str | None = None,
    recipe: str = "default",
    holdout: float = 0.0,
    seed: int = 0,
    max_nodes: int | None = None,
    warm_from: Model | str | PathLike[str] | None = None,
    roles: Mapping[str, str] | None = None,
    pool: bool = False,
    rules: bool | str | PathLike[str] = True,
    max_terms: int | None = None,
    max_trees: int | None = None,
) -> Model:
    """Fit a ranker to a frame with a row for each timing of one instance on one problem.

    `problem`, `knobs`, `instance` and `time` name columns, and those left out are recognised as
    `kernelrank import` does it. `columns` gives further roles, such as `{"passed": "correct"}`. A missing time
    is a failure. `op`, `device`, `dtype`, `layout` and `unit` fill in what the frame does not state.

    The other parameters are the flags of `kernelrank train`, except that by default no problem is held out.
    `rules` is a rules file, or says whether to infer which instances serve which problems.
    """
    from kernelrank.training.ranker.cost import Limits
    from kernelrank.training.ranker.recorded import with_launches
    from kernelrank.training.train import RECIPES, Settings, fit_model  # which loads LightGBM

    if not isinstance(holdout, Real) or not 0 <= holdout < 1:
        raise refused("holdout", "a share from 0 to below 1", holdout)
    if not isinstance(roles, Mapping | None):
        raise refused("roles", "a dictionary from roles to knobs", roles)
    if not isinstance(rules, bool | str | PathLike):
        raise refused("rules", "True, False or a rules file", rules)
    settings = Settings(
        recipe=parameters.one_of("recipe", recipe, RECIPES),
        seed=parameters.whole("seed", seed),
        max_nodes=None if max_nodes is None else parameters.whole("max_nodes", max_nodes, 1),
        roles=roles or {},
        rules=rules if isinstance(rules, bool) else Path(rules),
        limits=Limits(
            None if max_terms is None else parameters.whole("max_terms", max_terms, 1),
            None if max_trees is None else parameters.whole("max_trees", max_trees, 1),
        ),
    )
    older = None if warm_from is None else _model("warm_from", warm_from)
    sheet, given = frames.to_sheet(frame, "frame"), _columns(problem, knobs, instance, time, unit, columns)
    options = parameters.defaults(op, dtype, layout)
    options = replace(options, device=None if device is None else parse_device(str(device)))
    data = read_frame(sheet, given, options, pool, parameters.operation(op))
    if settings.recipe != "uhd_gen" and (folder := frame.attrs.get(frames.LAUNCHES)):
        data = with_launches(data, [Path(str(folder))])
    model = fit_model(data, float(holdout), settings, older)
    # `evaluate` must find the same columns again, also once the model has been saved and loaded.
    hints = {"columns": unrecognised(sheet, given), "unit": given.unit if given.time is None else None}
    hints["tool"] = tool.NAME if (tool := frame_tool(sheet, given)) else None
    if hints := {key: hint for key, hint in hints.items() if hint}:
        model = with_id(replace(model, training={**model.training, **hints}))
    return model


def _as_in_training(model: Model, sheet: Sheet, given: Columns) -> Columns:
    """`given`, with the model's own names for what it leaves out."""
    if "tool" in model.training:  # its reader knows the columns
        return given
    taken = given.stated(sheet)
    hints = {
        n: role
        for n, role in model.training.get("columns", {}).items()
        if n in sheet.names and n not in taken
    }

    def hinted(*roles: str) -> str | None:
        return next((name for name, role in hints.items() if role in roles), None)

    def matching(names: Sequence[str], role: str) -> list[str]:
        """For each name, the column with that heading under the role's prefix, else bare, else in another case."""
        free = [name for name in sheet.names if name not in taken and name not in hints]
        spelled = {squash(name): name for name in free} | {name: name for name in free}
        spelled |= {headings.bare(name): name for name in free if headings.role_of(name) == role}
        return [column for name in names if (column := spelled.get(name) or spelled.get(squash(name)))]

    lists = [name.removesuffix("_0") for name in model.catalog.knob_names if name.endswith("_0")]
    knobs, problem, time = matching([*model.catalog.knob_names, *lists], "knob"), [], hinted(*headings.UNITS)
    if not has_parser(model.catalog.op):  # else the reader knows the operation's fields
        fields = matching([*model.ranges, *model.choices], "problem")
        problem = [name for name in fields if headings.role_of(name) in ("", "problem") and name not in knobs]
    return Columns(
        given.problem or problem + [name for name, role in hints.items() if role == "problem"],
        given.knobs or knobs or None,
        given.instance or hinted("instance"),
        given.time or time,
        given.unit or (hints[time] if time and not given.time else model.training.get("unit")),
        {n: r for n, r in hints.items() if r not in ("problem", "instance", *headings.UNITS)}
        | {**given.other},
    )


def _regret(figures: Mapping[str, Any] | None) -> Regret:
    if figures is None:
        return Regret(math.nan, math.nan, math.nan, (math.nan, math.nan))
    return Regret(figures["mean"], figures["p95"], figures["max"], tuple(figures["interval"]))


def _picks(comparison: Comparison) -> pd.DataFrame:
    test, scores = comparison.test, comparison.scores["model"]
    picks, best, labels = test.picks(scores), test.picks(test.speed), pd.Index(test.catalog.labels)
    outcomes = {
        "picked": labels[test.instance[picks]],
        "picked_us": test.time_us[picks],
        "best": labels[test.instance[best]],
        "best_us": test.best_us,
        "regret": comparison.regret(),
    }
    if comparison.of_winners:
        outcomes |= dict.fromkeys(("picked_us", "best_us", "regret"), math.nan)
    return pd.DataFrame([problem.to_json() for problem in test.problems]).assign(**outcomes)


@naming_parameters()
def evaluate(
    model: Model | str | PathLike[str],
    frame: pd.DataFrame,
    *,
    problem: Sequence[str] | None = None,
    knobs: Sequence[str] | None = None,
    instance: str | None = None,
    time: str | None = None,
    unit: str | None = None,
    columns: Mapping[str, str] | None = None,
    device: str | None = None,
    dtype: str | None = None,
    layout: str | None = None,
    pool: bool = False,
) -> Evaluation:
    """The model's regret on those problems of `frame` that are timed in full and that it did not train on.

    The frame is read as the model's own was. The parameters, which are those of `fit`, say where it differs.
    """
    ranker, sheet = _model("model", model), frames.to_sheet(frame, "frame")
    given = _as_in_training(ranker, sheet, _columns(problem, knobs, instance, time, unit, columns))
    only = {name: values[0] for name, values in ranker.choices.items() if len(values) == 1}
    options = parameters.defaults(ranker.catalog.op, dtype, layout)
    options = replace(options, dtype=options.dtype or only.get("dtype"), layout=layout or only.get("layout"))
    options = replace(options, fields=[*ranker.ranges, *ranker.choices])
    if device is not None or not any(headings.role_of(name) in ("device", "arch") for name in sheet.names):
        options = replace(options, device=ranker.devices[0] if device is None else parse_device(str(device)))
    stated = ranker.catalog.operation
    data = read_frame(sheet, given, options, pool, None if not stated or stated.only_names else stated)
    read = set().union(*map(references, ranker.features.values())) & {*ranker.ranges, *ranker.choices}
    absent = read.difference(*(each.variables for each in data.everything.problems))
    if absent and not has_parser(ranker.catalog.op):
        raise InputError(f"frame has no column {brief(min(absent))}, which the model reads: add it", "frame")
    comparison = compare(ranker, data)
    details = {"model": ranker.id, **results(comparison)}
    ours, fixed = map(_regret, (details["regret"], details["beside"].get("fixed_order", {}).get("regret")))
    agreement = details["agreement"] and details["agreement"]["mean"]
    return Evaluation(ours, fixed, details["problems"], _picks(comparison), details, agreement)
