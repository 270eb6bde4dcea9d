"""Why one instance came first, and why others were not in the running."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelrank.core.errors import InputError, brief
from kernelrank.core.expr.program import Floats
from kernelrank.core.records.problem import Problem
from kernelrank.core.records.trees import Ensemble
from kernelrank.models.model import Model
from kernelrank.models.policy import Policy
from kernelrank.models.targets import parse_device, resolve
from kernelrank.training.data.dataset import Dataset


def contributions(trees: Ensemble, winner: Floats, other: Floats) -> Floats:
    """The winner's lead in raw score, by feature. The parts add up to the lead.

    Both rows go down each tree together until a split parts them. The difference between the leaves that
    they then reach is put down to that split's feature.
    """

    def step(node: int, row: Floats) -> int:
        return int(trees.left[node] if row[trees.feature[node]] <= trees.value[node] else trees.right[node])

    def leaf(node: int, row: Floats) -> float:
        while trees.feature[node] >= 0:
            node = step(node, row)
        return float(trees.value[node])

    parts = np.zeros(len(winner))
    for node in trees.roots.tolist():
        while trees.feature[node] >= 0 and step(node, winner) == step(node, other):
            node = step(node, winner)
        if trees.feature[node] >= 0:
            parts[trees.feature[node]] += leaf(node, winner) - leaf(node, other)
    return parts


def _measured(data: Dataset | None, problem: Problem) -> dict[str, float | str]:
    if data is None or problem not in data.problems:
        return {}
    rows = data.take(np.array([data.problems.index(problem)]))
    times = zip(rows.instance.tolist(), rows.time_us.tolist(), strict=True)
    return {data.catalog.labels[i]: time if np.isfinite(time) else "failed" for i, time in times}


def explain(
    model: Model,
    problem: Problem,
    versus: str | None = None,
    candidates: Sequence[str] | None = None,
    workspace_limit: int | None = None,
    deterministic: bool = False,
    device: str | None = None,
    policy: Policy | None = None,
    data: Dataset | None = None,
) -> dict[str, Any]:
    """The ranking, the winner's lead over `versus` or the runner-up, and what was filtered out.

    Where `data` holds the problem its times are shown, and they stand in for rules that the catalog lacks.
    """
    catalog, measured, absent = model.catalog, _measured(data, problem), "it is not among the candidates"
    if versus is not None and versus not in catalog.index:
        raise InputError(f"the model's catalog has no instance {brief(versus)}: check --versus")
    if candidates is None and measured and not catalog.checked:
        candidates, absent = [label for label in measured if label in catalog.index], "it was not timed here"
    ranking = model.sort(
        problem,
        candidates,
        workspace_limit=workspace_limit,
        deterministic=deterministic,
        device=device,
        policy=policy,
    )
    card = resolve(parse_device(device) if device else None, model.devices)[0]
    banned = policy.effects(catalog, problem, card).banned if policy else {}
    ranked, named, filtered = {r.instance for r in ranking}, set(candidates or ()), defaultdict(list)
    for index, instance in enumerate(catalog.instances):
        if instance.label in ranked:
            continue
        if refusal := (catalog.presumed.instances[index] if candidates is None else instance).refusal(
            problem
        ):
            reason = refusal
        elif candidates is not None and not {instance.label, instance.kernel_id} & named:
            reason = absent
        elif index in banned:
            reason = f"it is banned ({banned[index]})"
        elif deterministic and not instance.deterministic:
            reason = "its result can differ from run to run"
        else:
            reason = f"it needs more than {workspace_limit} bytes of workspace"
        filtered[reason].append(instance.label)

    other = versus or (ranking[1].instance if len(ranking) > 1 else None)
    reasons = []
    if ranking and other and other != ranking[0].instance:
        pair = np.array([catalog.index[ranking[0].instance], catalog.index[other]])
        rows = np.nan_to_num(model.feature_rows([problem], np.zeros(2, np.intp), pair, card))
        parts, names = contributions(model.trees, *rows), list(model.features)
        reasons = [
            {"feature": names[i], "winner": rows[0, i], "other": rows[1, i], "lead": float(parts[i])}
            for i in np.argsort(-np.abs(parts), kind="stable")
            if parts[i]
        ]
    return {
        "problem": problem.to_json(),
        "model": model.id,
        "calibrated": model.calibrated,
        "trained_on": None if model.trained_on is None else model.has_seen(problem),
        "ranked": [
            {"instance": r.instance, "score": r.score, "measured_us": measured.get(r.instance)}
            for r in ranking
        ],
        "shortlist": ranking.shortlist,
        "pinned": list(ranking.pinned),
        "unmeasured": [label for label in model.unmeasured if label in ranked],
        "versus": other,
        "lead": sum(reason["lead"] for reason in reasons),
        "reasons": reasons,
        "filtered": [
            {"reason": reason, "instances": labels}
            for reason, labels in sorted(filtered.items(), key=lambda item: -len(item[1]))
        ],
        "warnings": [notice.message for notice in ranking.warnings],
    }
