"""One HTML page about a model, which needs no network and no other file."""

from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np

from kernelrank.models.model import Model
from kernelrank.ops.parse import parse_problem
from kernelrank.serving.traffic.text import Table
from kernelrank.training.data.dataset import Dataset
from kernelrank.training.evaluation import plots, text
from kernelrank.training.evaluation.evaluation import Comparison, compare

_RULES_SHOWN = 60


def _about(model: Model) -> text.Rows:
    rows = [
        ["catalog", f"{model.catalog.name}, {len(model.catalog.instances):,} instances"],
        ["trained on", "unknown" if model.trained_on is None else f"{len(model.trained_on):,} problems"],
        ["revisions", ", ".join(model.revisions)],
        ["recipe", model.training.get("recipe", "")],
        ["knob roles", ", ".join(f"{role}={knob}" for role, knob in model.training.get("roles", {}).items())],
        ["size", f"{len(model.trees.roots):,} trees, {len(model.trees.feature):,} nodes"],
        ["never timed", f"{len(model.unmeasured):,} instances" if model.unmeasured else ""],
    ]
    return [row for row in rows if row[1]]


def _importance(model: Model) -> tuple[Mapping[str, float], str]:
    if shares := model.training.get("importance"):
        return shares, "the gain"
    uses = np.bincount(model.trees.feature[model.trees.feature >= 0], minlength=len(model.features))
    return dict(zip(model.features, uses / max(uses.sum(), 1), strict=True)), "the splits"


def _worst(result: Mapping[str, Any]) -> list[dict[str, Any]]:
    problems = [parse_problem(miss["problem"]) for miss in result["worst"]]
    return [
        miss | {"problem": str(problem).removeprefix(problem.op)}
        for miss, problem in zip(result["worst"], problems, strict=True)
    ]


def page(
    model: Model, comparison: Comparison | None, result: Mapping[str, Any], production: Sequence[Table] = ()
) -> str:
    """`result` is the comparison's figures, and may also hold `learning_curve` and `held_out_regions`."""
    figures, tables = dict[str, str](), dict[str, Any]()
    if result.get("agreement"):
        tables |= {
            "agreement": text.agreement_rows(result["agreement"]),
            "winners": text.agreement_lead(result),
        }
    if comparison is not None:
        tables |= {"facts": text.facts(result), "cautions": text.cautions(result)}
    if record := model.training.get("rules"):
        tables |= {"rules": text.rule_lines(record, _RULES_SHOWN), "gaps": text.gaps(record)}
    if comparison is not None and result["regret"]:
        regrets = {
            title: comparison.regret(name) for name, title in text.TITLES.items() if name in comparison.scores
        }
        figures |= {
            "Regret distribution": plots.distribution(regrets),
            "Best of the top k": plots.top_k(result),
        }
        if result["regimes"]:
            figures["Regimes"] = plots.regimes(result)
        if points := result.get("learning_curve"):
            figures["Learning curve"] = plots.learning_curve(
                points, len(model.trained_on or ()), result["regret"]
            )
        regions = [
            [r["region"], f"{r['problems']:,}", *text.regret_cells(r)]
            for r in result.get("held_out_regions", ())
        ]
        tables |= {
            "regret": text.regret_rows(result),
            "regimes": text.regime_rows(result),
            "regions": [["region", "problems", *text.REGRET_HEADINGS], *regions],
            "worst": _worst(result),
        }
    figures["Feature importance"] = plots.importance(*_importance(model))
    if curve := model.training.get("curve"):
        figures["Regret while boosting"] = plots.boosting_curve(curve)
    source = files("kernelrank.training.evaluation").joinpath("report.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return str(
        template.render(
            model=model, about=_about(model), result=result, figures=figures, production=production, **tables
        )
    )


def training_page(model: Model, data: Dataset) -> str:
    """The page for a run that has just ended, with no further fits."""
    return page(model, compare(model, data) if model.evaluation else None, model.evaluation)
